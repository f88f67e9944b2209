"""The scripts whose figures docs/reference/results.md gives, at a small size."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(script, *arguments):
    done = subprocess.run([sys.executable, SCRIPTS / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavgm", "scaffold", "wola", "stratify"])
def test_random_kills_change_no_weight(method):
    assert "1 of 1 exact" in run("kill_and_resume.py", "--times=1", f"--methods={method}")


@pytest.mark.slow
@linux_only
def test_a_job_finishes_over_a_cut_link():
    if os.geteuid() or not shutil.which("ip") or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs root and iproute2, to make network namespaces")
    delay = 50 if shutil.which("wirefilter") and shutil.which("vde_switch") else 0
    rounds = 40 if delay else 1000  # long enough for the cut to fall inside the run
    assert f"{rounds} rounds" in run("bad_network.py", f"--delay={delay}", "--cut=3", f"--rounds={rounds}")


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(
    ("case", "size", "said"),
    [("model", 40, "A 41 MB model"), ("sites", 20, "20 sites, 20 rounds"), ("rounds", 100, "100 rounds")],
)
def test_scale(case, size, said):
    assert said in run("scale.py", case, f"--size={size}")
