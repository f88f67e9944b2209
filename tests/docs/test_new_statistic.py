"""The architecture page's statistic, added as the page says."""

import re

import numpy as np
import pytest
from support.pages import ROOT
from support.private_runs import staged, table_job

from unskew.client import app
from unskew.client.site import KNOWN
from unskew.job.sections import Privacy
from unskew.protos.census_pb2 import Contribution
from unskew.queries import QUERIES, disclosures
from unskew.secagg.roster import SumFailed
from unskew.sums.federation import Roster

PAGE = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## How to add a statistic")[2]
FILE, BOUND = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[:2]
NO_DOSE = [(40, 0, "east", f"z{number}", "well") for number in range(300)]


def add(monkeypatch, source):
    exec(source, names := {})
    for known in QUERIES, KNOWN:
        monkeypatch.setitem(known, "query.zeros", names["Zeros"])
    monkeypatch.setattr(app, "KINDS", (*app.KINDS, "query.zeros"))


@pytest.mark.parametrize("guard", [False, True])
def test_it_is_listed_masked_and_exact_but_for_the_guard(tmp_path, monkeypatch, guard):
    add(monkeypatch, FILE)
    job = table_job(tmp_path, "data.holdout=0", rows=60, extra=NO_DOSE).model_copy(
        update={"privacy": Privacy(guard=guard)}
    )
    assert "each number column's count of zeros" in disclosures.page(job)
    with staged(job) as scene:
        found, exact = scene.run.run.total("query.zeros"), {"age": 0, "dose": 300}
    assert found == pytest.approx(exact, abs=15) and (found != exact) == guard
    parts = [reply.contribution for _, request, reply in scene.heard if request.kind == "query.zeros"]
    words = np.array([np.frombuffer(Contribution.FromString(part).masked, "<u8") for part in parts])
    assert len(words) == 3 and words.min() > 10**6


def test_the_guard_refuses_a_share_that_it_cannot_cover(tmp_path, monkeypatch):
    add(monkeypatch, FILE.replace(", counts_rows=True", ""))
    with staged(table_job(tmp_path, rows=60).model_copy(update={"privacy": Privacy()})) as scene:
        with pytest.raises(SumFailed):
            scene.run.run.total("query.zeros")
        assert "keeps one person from showing" in scene.run.accounts.explain()


@pytest.mark.parametrize("bounded", [False, True])
def test_under_epsilon_it_is_refused_until_it_states_a_bound(tmp_path, monkeypatch, bounded):
    add(monkeypatch, FILE + "\n" + BOUND * bounded)
    job = table_job(tmp_path, "data.holdout=0", "privacy.epsilon=8", rows=200, extra=NO_DOSE)
    assert ("with noise, each number column's count of zeros" in disclosures.page(job)) == bounded
    with staged(job) as scene:
        scene.run.step()
        if not bounded:
            assert scene.run.run.total("query.zeros") is None
            with pytest.raises(SumFailed):
                scene.run.federation.sum(QUERIES["query.zeros"](), Roster(scene.sites))
            assert "states no bound" in scene.run.accounts.explain()
            return
        found = scene.run.run.total("query.zeros")
    assert found["dose"] == pytest.approx(300, abs=40) and found != {"age": 0, "dose": 300}
    assert "zeros" in scene.run.plan.budget.charged
