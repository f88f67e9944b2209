import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(find_spec("atheris") is None, reason="needs atheris")
def test_no_ciphertext_crashes_the_checks(tmp_path):
    fuzzer = Path(__file__).parents[1] / "fuzz" / "fuzz_ciphertext.py"
    command = [sys.executable, fuzzer, "-runs=5000", "-seed=1", "-max_len=64", "-len_control=0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Done 5000 runs" in done.stderr, done.stderr[-3000:] + done.stdout[-3000:]
