"""Nothing leaves a site but through its guards, whatever it is asked."""

import numpy as np
import pytest
from support import studies
from support.lab import Lab
from support.private_runs import staged, table_job
from support.studies import split
from support.tree_jobs import job_for, patients, simulated, thirds
from support.wiretap import Wiretap

from unskew import Job, simulate
from unskew.client.guards.guard import Guard
from unskew.client.site import KNOWN, Site
from unskew.errors import BadMessage
from unskew.job.sections import Privacy
from unskew.protos import census_pb2 as pb
from unskew.protos.requests import AskHoldings, Kind
from unskew.queries import ValidationScores

NOT_IN_A_SIMULATION = {
    Kind.VALIDATE,
    ValidationScores.kind,
}  # tests/deployment/standing reads their audit lines
COHORT = studies.patients(600, sites=(0.4, 0.3, 0.3))
COHORT["who"] = COHORT.site * 1000 + COHORT.groupby("site").cumcount() // 2
SURVIVAL = {"label": "died", "time": "days"}
ANALYSES = [
    {
        "analysis": {"name": "describe", "by": "sex"},
        "data": {"derive": {"old": "CASE WHEN age > 60 THEN 'yes' ELSE 'no' END"}},
    },
    {"analysis": {"name": "kaplan-meier", "by": "sex"}, "data": SURVIVAL},
    {"analysis": {"name": "cox", "terms": ["age"]}, "data": SURVIVAL | {"group": "who"}},
    {
        "analysis": {"name": "glm", "terms": ["age", "sex"], "site_effects": True},
        "data": {"label": "ill"},
    },
    {
        "analysis": {"name": "glm", "terms": ["age", "sex"]},
        "data": {"label": "ill"},
        "validation": {"new_site": True, "subgroups": ["stage"]},
    },
]


class Witness(Guard):
    """The last guard. For each reply, it notes what it had been shown since the request came."""

    def __init__(self):
        self.seen, self.passed = [], []

    def admit(self, request):
        self.seen = ["admit"]

    def share(self, request, share, peers):
        self.seen.append("share")
        return share

    def reply(self, request, reply):
        self.passed.append((self.seen, reply.payload()))
        return reply


def last_guard(monkeypatch, guard):
    usual = Site.guards.fget

    def guards(site):
        guard.site = site
        return [*usual(site), guard]

    monkeypatch.setattr(Site, "guards", property(guards))
    return guard


def holds_numbers(request, reply):
    if request.values.get("step") == "hello":
        return bool(pb.Greeting.FromString(reply.blobs["body"]).tokens)
    return bool(reply.tensors or "contribution" in reply.blobs) or request.values.get("step") == "contribute"


def test_every_kind_of_reply_and_all_its_numbers_pass_the_guards(tmp_path, monkeypatch):
    witness, tap, lab = last_guard(monkeypatch, Witness()), Wiretap(monkeypatch), Lab(tmp_path)
    lab.run("stratify", model={"name": "nets:normed"}, rounds=1)
    lab.run("stratify-relay", rounds=1)
    lab.run({"name": "fedavg", "refit": True}, privacy={"secure_aggregation": True}, rounds=1)
    simulated(job_for(tmp_path, thirds(patients(300)), model="auto", rounds=2))
    simulate(table_job(tmp_path / "private", "rounds=1"), tmp_path / "private" / "run", report=False)
    for number, keys in enumerate(ANALYSES):
        simulate(Job.from_table(keys), tmp_path / f"analysis-{number}", data=split(COHORT), report=False)
    witness.site.handle(Kind.HOLDINGS, AskHoldings().payload())  # as a server does that has restarted
    survival = Job.from_table({"data": SURVIVAL, "model": {"name": "linear"}, "rounds": 1, "validation": {}})
    simulate(
        survival, tmp_path / "survival", data=split(COHORT[["site", "age", "days", "died"]]), report=False
    )
    number = {"data": {"label": "days", "task": "regression"}, "model": {"name": "mlp"}, "rounds": 1}
    simulate(
        Job.from_table(number), tmp_path / "number", data=split(COHORT[["site", "age", "days"]]), report=False
    )
    with staged(table_job(tmp_path / "missing", rows=60).model_copy(update={"privacy": Privacy()})) as scene:
        state = scene.run.state
        scene.run.score(state.params, state.buffers, "1", present={"s0", "s1"})

    assert {kind for _, kind, _, _ in tap.messages} == KNOWN.keys() - NOT_IN_A_SIMULATION
    for (_, kind, request, sent), (seen, passed) in zip(tap.messages, witness.passed, strict=True):
        assert seen[0] == "admit" and ("share" in seen or not holds_numbers(request, sent)), kind
        assert (sent.values, sent.blobs) == (passed.values, passed.blobs), kind
        assert sent.tensors.keys() == passed.tensors.keys(), kind
        assert all(tensor is passed.tensors[name] for name, tensor in sent.tensors.items()), kind


@pytest.mark.parametrize("method", ["fedavg", "minibatch", "summed"])
@pytest.mark.parametrize("masked", [False, True])
def test_what_leaves_is_what_the_last_guard_returns(tmp_path, monkeypatch, method, masked):
    class Zeroing(Guard):
        def share(self, request, share, peers):
            return type(share)(np.zeros_like(share.values)) if request.kind.startswith("train.") else share

    last_guard(monkeypatch, Zeroing())
    method = {"name": method, "optimizer": "sgd"}
    ran = Lab(tmp_path).run(method, privacy={"secure_aggregation": masked}, train={"compression": "none"})
    fresh = ran.fresh_model().state_dict()
    assert all(weights.equal(fresh[name]) for name, weights in ran.weights.items())


def test_a_guard_that_refuses_stops_every_kind_of_request(tmp_path, monkeypatch):
    class Refusing(Guard):
        def admit(self, request):
            raise BadMessage("refused")

    with staged(table_job(tmp_path, rows=60).model_copy(update={"privacy": Privacy()})) as scene:
        site, hello = scene.sites["s0"], scene.heard[0][1]
    monkeypatch.setattr(Site, "guards", [Refusing()])
    for kind, request in KNOWN.items():
        with pytest.raises(BadMessage, match="refused"):
            site.answer(hello if kind == Kind.HELLO else request.model_construct())
