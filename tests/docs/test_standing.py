"""The operator's page and the officer's, against a standing server and three sites on this machine."""

import json
import re

import pytest
from support.pages import ROOT, run, shell_blocks, steps

FEDERATION = """
printf 'passes = 3\\ndata.label = "diagnosis"\\nmodel.name = "linear"\\n' > job.toml
echo 'approve = false' > unasked.toml
unskew provision --host localhost --sites north,south,west --operators ann --out kits
env unskew serve --stay --kit kits/server --listen localhost:8443 --out server &
site() { env unskew join --stay --kit kits/$1 --server localhost:8443 --data $1.csv "${@:2}" & }
for name in south west; do site $name --out $name --policy unasked.toml; done
console() { rm -f link; env unskew console "$@" > link & until grep -s http link; do sleep 1; done; }
ask() { env unskew "$@" --kit kits/ann --server localhost:8443; }
until ask status; do sleep 1; done
"""

pytestmark = pytest.mark.slow


def follow(page, before, folder):
    blocks = [
        re.sub("(?m)^unskew console", "console", block).replace("fl.example.org", "localhost")
        for block in steps(ROOT / "docs" / page)
    ]
    samples = shell_blocks(ROOT / "docs/first-run.md")[0]
    return run([samples, FEDERATION, before, *blocks, "kill $(jobs -p)\n"], folder, 1200)


def test_running_jobs(tmp_path):
    said = follow("standing.md", "site north --out north --policy unasked.toml\n", tmp_path)

    assert json.loads((tmp_path / "runs/first/result.json").read_text())["accuracy"] > 0.85
    assert len(list(tmp_path.glob("server/*/compare.json"))) == 1
    assert "http://127.0.0.1" in said


def test_approving_and_refusing(tmp_path):
    two_jobs = """
    site north --out jobs
    ask submit job.toml
    ask submit job.toml --set seed=1
    until [ "$(env unskew approve --out jobs | grep -c 'Job hash')" = 2 ]; do sleep 1; done
    """
    follow("approve.md", two_jobs, tmp_path)

    decided = "".join(path.read_text() for path in (tmp_path / "jobs/approvals").iterdir())
    assert "Ethics approval 2026-114" in decided and "No ethics approval" in decided
