"""A site counts the guarded jobs that train on each row, and stops before their noise averages out."""

from dataclasses import replace

import numpy as np
import pytest
from support.audits import cancer, dealt, job_on
from support.puppets import SITES

import unskew
from unskew.client.guards.reruns import FewReruns, Trainings
from unskew.client.policy import Refusal, Rules
from unskew.client.site import Site
from unskew.errors import InputError


def test_runs_are_counted_for_each_row_and_once():
    trainings, keys = Trainings({}), np.arange(10, dtype=np.uint64)
    for run, rows in [("a", keys[:4]), ("a", keys[:4]), ("b", keys[3::-1]), ("c", keys[3:6])]:
        trainings.add(rows, run)
    assert [trainings.most(keys[[row]], "d") for row in (0, 3, 5, 6)] == [2, 3, 1, 0]
    assert trainings.most(keys, "c") == 2 and len(trainings.memory) == 2


def test_a_newer_count_is_not_misread():
    with pytest.raises(InputError, match="newer unskew"):
        Trainings({"rows": b'{"format": 2}\n'}).most(np.zeros(1, np.uint64), "a")


@pytest.mark.slow
def test_a_row_is_known_under_other_columns_seeds_and_neighbours(tmp_path, monkeypatch):
    usual, memories = Site.guards, {}

    def guards(site):
        site.policy = replace(site.policy, rules=Rules(reruns=2))
        return [*usual.fget(site), FewReruns(site, lambda name: memories.setdefault(site.name, {}))]

    def train(name, frame, data=(), **keys):
        job = job_on(tmp_path / "data", dealt(frame), data, model={"name": "linear"}, rounds=1, **keys)
        return unskew.simulate(job, tmp_path / name, report=False)

    monkeypatch.setattr(Site, "guards", property(guards))
    frame = cancer(300).select("x0", "x1", "x2", "label")
    train("first", frame[:90])
    train("second", frame[:120], {"ignore": ["x1"]}, seed=1)
    with pytest.raises(Refusal, match=r"in 2 guarded jobs.*privacy.epsilon.*`reruns = 4`"):
        train("third", frame[87:200], seed=2)
    train("others", frame[90:])
    train("private", frame, {"classes": [0, 1]}, privacy={"epsilon": 8.0})


@pytest.mark.slow
def test_a_real_site_remembers_under_any_out_and_its_operator_can_go_on(rig):
    def join(out, reruns):
        (policy := rig.folder / f"{reruns}.toml").write_text(f"reruns = {reruns}")
        return [rig.join(site, "--out", f"{site}.{out}", "--policy", policy) for site in SITES]

    quick = ("method.name=fedavg", "rounds=1", "privacy.guard=true")
    rig.succeed(rig.serve(*quick), *join("first", 1))
    server, sites = rig.serve(*quick, out="refused"), join("refused", 1)
    assert [site.wait() for site in sites] == [2, 2, 2] and "`reruns = 2`" in sites[0].log, rig.logs()
    server.says("have its operator raise `reruns`")
    server.stop()
    rig.succeed(rig.serve(*quick, out="second"), *join("second", 2))


@pytest.mark.slow
def test_a_real_site_scores_the_same_rows_until_five_more_are_held_back(own_rig):
    rig, rng, rows = own_rig, np.random.default_rng(0), []
    (rig.data / "job.toml").write_text('rounds = 2\n[model]\nname = "linear"\n[data]\nlabel = "y"\n')
    lines = {site: [f"{rng.normal():.4f},{row % 2}" for row in range(110)] for site in SITES}
    for out, count in ("first", 100), ("grown", 110):
        for site in SITES:
            (rig.folder / f"{site}.csv").write_text("\n".join(["x,y", *lines[site][:count]]))
        server = rig.serve(out=out)
        rig.succeed(
            server, *(rig.join(s, "--out", f"{s}.{out}", "--data", f"{s}.csv", plain=True) for s in SITES)
        )
        rows.append(rig.result(out)["rows"])
    assert rows[0] == rows[1] == pytest.approx(60, abs=6)
