"""A method's rounds without a Grid, against sites that a test scripts or against real workers."""

from dataclasses import dataclass, field

import torch

from unskew import Job
from unskew.client.site import Site
from unskew.client.training.briefing import Briefing
from unskew.client.training.worker import Worker
from unskew.data.samples import Dense, Samples
from unskew.data.schema import Schema
from unskew.errors import BadMessage
from unskew.models.flat import FlatModel
from unskew.protos.payload import Payload
from unskew.strategies.method import Method
from unskew.strategies.plan import Plan
from unskew.strategies.rounds.runners import rounds_for
from unskew.strategies.state import Facts, Profile, State
from unskew.strategies.train import Train
from unskew.tasks.classification import Classification


class Unguarded(Site):
    """A site that is only a worker behind a door."""

    guards = ()

    def __init__(self, worker):
        self.worker = worker


@dataclass
class Bench:
    """A `Federation`. `answer(site, kind, request)` gives a site's reply, or None for a site that is late."""

    plan: Plan
    members: dict
    state: State
    answer: object
    rejected: dict = field(default_factory=dict)  # in the last round
    asked: list = field(default_factory=list)

    def __post_init__(self):
        self.rounds = rounds_for(self.plan, self.members)

    def step(self):
        self.rejected = {}
        outcome = self.rounds.run(self.state, self, 0.0)
        self.state.round += 1
        return outcome

    @property
    def rejected_now(self):
        return len(self.rejected)

    def sites(self):
        return sorted(self.members)

    def reject(self, site, reason):
        self.rejected[site] = reason

    def each(self, requests, read, few=False):
        for site in sorted(requests):
            self.asked.append((site, kind := requests[site].kind))
            if (reply := self.answer(site, kind, requests[site].payload())) is None:
                continue
            try:
                yield site, read(site, requests[site].read_reply(reply))
            except BadMessage as error:
                self.reject(site, str(error))


def _plan(method, train, facts):
    train = Train(**{"lr": 1.0, "schedule": "constant", "clip": 0.0} | (train or {}))
    return Plan(Method.model_validate(method), train, facts, rounds=1000)


def scripted(method, members, answer, *, params=(0.0,), buffers=(), train=None, counts=None):
    """`members` maps a site to its size or its Profile; `answer(site, request)` gives `reply`'s arguments."""
    members = {site: Profile(own) if isinstance(own, int) else own for site, own in members.items()}
    rows = sum(profile.size for profile in members.values())
    facts = Facts(len(members), rows, len(counts or "ab"), counts, len(params), len(buffers))
    state = State(torch.tensor(params), torch.tensor(buffers), shapes=[(len(params),)])

    def respond(site, kind, request):
        keys = answer(site, request)
        return keys if keys is None or isinstance(keys, Payload) else reply(request, **keys)

    return Bench(_plan(method, train, facts), members, state, respond)


def reply(request, delta, buffers=None, **values):
    buffers = torch.zeros_like(request.tensors["buffers"]) if buffers is None else buffers
    usual = {"round": request.values["round"], "steps": 1, "samples": 1, "served": [1]}
    tensors = {"delta": delta, "buffers": buffers}
    return Payload(usual | values, {key: torch.as_tensor(t).float() for key, t in tensors.items()})


def working(method, module, data, *, train=None, counts=None):
    """Real workers that share `module`, on `data`: each site's inputs and labels. `counts` is the census."""
    model = FlatModel(module)
    params, buffers = model.read()
    counts = counts or tuple(torch.bincount(torch.cat([y for _, y in data.values()])).tolist())
    facts = Facts(len(data), sum(counts), len(counts), counts, len(params), len(buffers), bool(model.norms))
    plan = _plan(method, train, facts)
    classes = tuple(map(str, range(len(counts))))
    schema = Schema(kind="array", classes=classes, input_shape=(1,))
    briefing = Briefing(
        Job.from_table({}),
        schema,
        Classification(classes, counts),
        plan,
        model,
        False,
        (params, buffers),
        None,
    )
    workers = {site: Worker(site, briefing, Samples(Dense(x), y), None) for site, (x, y) in data.items()}
    members = {site: Profile(**worker.profile()) for site, worker in workers.items()}
    state, sites = State(params.clone(), buffers.clone()), {s: Unguarded(w) for s, w in workers.items()}
    bench = Bench(
        plan,
        members,
        state,
        lambda site, kind, request: sites[site].handle(kind, request),
    )
    bench.model = model
    return bench
