"""What a job would cost. Sites that work on a handful of rows rehearse it, and the messages are counted.

So the figures follow the real requests and replies, whatever the method, and no formula has to keep up.
"""

from __future__ import annotations

import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unskew.base.rng import stream
from unskew.base.wording import counted, size
from unskew.census.stages import plain_schema
from unskew.client.site import Site
from unskew.data.raw import RawData
from unskew.data.read import read_data, read_test
from unskew.dp.budget import Budget
from unskew.dp.census import TooSmall
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.epsilon import cautions
from unskew.job.guard import as_published
from unskew.job.models import CHOICES, tries_models
from unskew.job.settle import filled_in
from unskew.kits.kit import Kit
from unskew.protos import requests
from unskew.protos.payload import Body
from unskew.queries import Step, disclosures
from unskew.server.run.folder import run_folder
from unskew.server.run.run import Run
from unskew.server.serve import check_deployable, run_job
from unskew.server.training.loop import Training
from unskew.server.training.selection import candidates
from unskew.server.training.traffic import announcement
from unskew.simulation.deal import Dealt, deal
from unskew.simulation.dry_run import thinning
from unskew.simulation.run import Simulation
from unskew.strategies.auto.dp_sgd import pace
from unskew.strategies.rounds.downlink import KEPT
from unskew.trained.warm_start import default_norm

log = logging.getLogger(__name__)

HANDFUL, FEWER = 32, 8  # rows; for the small built-in models, and for all others
ROOMY = 500.0  # an ε whose noise hides next to nothing
WORKING_COPIES = 6  # of the trainable weights: the model, its gradient, and both on their way


def _handful(rows: RawData, job: Job) -> RawData:
    count = HANDFUL if job.model.name in (*CHOICES, "auto", "cnn") else FEWER
    return rows.take(np.sort(stream(0, "rehearsal").permutation(len(rows))[:count]))


class _CensusStops(BaseException):
    """Ends a rehearsal at the first site's TooSmall, which every site and the server would else log."""


class StandIn(Site):
    """Takes part in the census with all its rows, claims them all, and then works on a handful."""

    def answer(self, request: requests.Request[Any]) -> Body:
        if isinstance(request, Step) and self.briefing.plan.noised:  # a row alone has no statistics but noise
            request = request.model_copy(update={"slices": 1, "fraction": max(request.fraction, 0.5)})
        try:
            return super().answer(request)
        except TooSmall as fault:
            raise _CensusStops(fault) from None

    def brief(self, request: requests.Brief) -> requests.Claims:
        whole = self.rows
        needs_all = self.job.method.tolerate or self.job.model.name == "trees"  # whose nodes follow the rows
        if "classes" not in self.job.method.needs() and not needs_all:
            self.rows = replace(
                whole, train=_handful(whole.train, self.job), held=_handful(whole.held, self.job)
            )
        claims, self.rows_held = super().brief(request), len(whole.train)
        share = len(self.worker.samples) / len(self.rows.train)
        return claims.model_copy(update={"size": round(share * self.rows_held)} if claims.size else {})


def dry_run(job: Job, device: str = "auto") -> dict[str, Any]:
    """The cost of simulating `job`."""
    return _estimate(deal(as_published(job)), device)


def dry_run_for_sites(
    job: Job, kit: Kit | None, rows: int | None, data: str | None, device: str
) -> dict[str, Any]:
    """The cost of serving `job` to sites with `rows` rows in all, of which `data` is a sample."""
    check_deployable(job)
    if not (sites := job.federation.sites or (kit and len(kit.sites()))):
        raise InputError("A dry run needs the number of sites; give --kit, or --set federation.sites=N.")
    if not isinstance(source := data or job.data.source, str):
        raise InputError("A dry run needs rows like the sites'; give a sample of them with --data FILE.")
    sample = read_data(source, job.data, allow=[source])
    if (rows := rows or len(sample)) < sites:
        raise InputError(f"{sites} sites need more than {rows} rows; give the rows of all sites with --rows.")
    shares = np.array_split(np.resize(stream(0, "rehearsal").permutation(len(sample)), rows), sites)
    own = {f"site-{number}": sample.take(share) for number, share in enumerate(shares)}
    test = read_test(job.data, allow=[job.data.test or ""]) if job.has_test else None
    return _estimate(Dealt(job, own, frozenset(), test, (), 0), device)


def timed(cost: dict[str, Any], megabits: float, round_trip_ms: float) -> dict[str, Any]:
    """With the time spent on the links. Each site has its own, so they send side by side."""
    sending = 8 * cost["bytes"] / cost["sites"] / (megabits * 1e6)
    seconds = round(cost["exchanges"] * round_trip_ms / 1000 + sending, 1)
    log.info(
        "The job would send about %s in %s: at %g Mbit/s and a round trip of %g ms, %s s on the links.",
        *(size(cost["bytes"]), counted(cost["exchanges"], "exchange")),
        *(megabits, round_trip_ms, f"{seconds:,}"),
    )
    return {"link_seconds": seconds} | cost


def _estimate(dealt: Dealt, device: str) -> dict[str, Any]:
    """For the model `auto`: the trials side by side, and then the dearest network once more."""
    (job := dealt.job).require_training("--dry-run")
    schema = plain_schema(list(dealt.sites.values()), job.data) if tries_models(job) else None
    names = candidates(job, schema, sum(map(len, dealt.sites.values())))[0] if schema else []
    if len(names) < 2:
        return _estimate_one(dealt, device)
    each = {name: _estimate_one(replace(dealt, job=job.with_model(name)), device) for name in names}
    runs, costs = [*each.values(), each["mlp"]], ("exchanges", "bytes", "bytes_up", "bytes_down")
    found = each["mlp"] | {key: sum(run[key] for run in runs) for key in costs}
    found["exchanges"] = max(run["exchanges"] for run in each.values()) + each["mlp"]["exchanges"]
    found |= {key: max(run[key] for run in runs) for key in ("memory", "memory_server", "memory_site")}
    found["trials"] = {name: {key: run[key] for key in ("rounds", *costs)} for name, run in each.items()}
    found["reasons"] = ["At most: every trial, and then the mlp.", *each["mlp"]["reasons"][:-1]]
    return found | {"server_learns": disclosures.to_server(job)}


def _estimate_one(dealt: Dealt, device: str) -> dict[str, Any]:
    try:
        with _unlogged(logging.INFO):  # it trains nothing
            return _whole(dealt, device)
    except _CensusStops as stop:
        (fault,) = stop.args
    if (promise := dealt.job.guarantee) is None or promise.epsilon >= ROOMY:
        raise fault
    # A private census that finds too little is what a dry run should warn of. A roomy one gives the costs.
    rate, steps = pace(dealt.job.method, promise, dealt.job.passes, dealt.job.rounds)
    privacy = dealt.job.privacy.model_copy(update={"epsilon": ROOMY})
    roomy = dealt.job.model_copy(update={"privacy": privacy, "rounds": steps, "passes": None})
    with _unlogged(logging.WARNING):  # its budget and noise are not the job's
        found = _estimate(replace(dealt, job=roomy), device)
    spent = Budget(promise, tuple(found["privacy"]["census_noise"]), rate, steps).summary()
    warnings = [f"The run would stop at its census. {fault}", *cautions(promise)]
    log.warning("%s", warnings[0])
    return found | {"privacy": found["privacy"] | spent, "reasons": [], "warnings": warnings}


@contextmanager
def _unlogged(up_to: int) -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(max(level, up_to))
    try:
        yield
    finally:
        logging.disable(level)


def _whole(dealt: Dealt, device: str) -> dict[str, Any]:
    found = _rehearsed(dealt, device, thinning.POINTS[0])
    if left_out := found.pop("left_out"):
        with _unlogged(logging.WARNING):  # the same again
            found = thinning.extrapolated(found, _rehearsed(dealt, device, thinning.POINTS[1]), left_out)
    sent, rounds = found["bytes_up"] + found["bytes_down"], found["rounds"]
    found |= {"bytes": sent, "memory": max(found["memory_server"], found["memory_site"])}
    return found | {
        "reasons": [*found["reasons"], *[announcement(sent, rounds)] * bool(found["reasons"] and rounds)]
    }


def _rehearsed(dealt: Dealt, device: str, weights: int) -> dict[str, Any]:
    """So many `weights` stand in for those of a large model."""
    job = dealt.job.with_defaults(default_norm(dealt.job.model, dealt.job.method.name))
    stage = Simulation.dealt_to(replace(dealt, job=job), device, role=StandIn)
    env = replace(stage.env, test=dealt.test and _handful(dealt.test, job))

    def rehearse(run: Run) -> dict[str, Any]:
        training = Training(run)
        site = max(
            (s for s in stage.sites.values() if isinstance(s, StandIn)), key=lambda site: site.rows_held
        )
        left_out = thinning.can_thin(training) and thinning.thin(training, site.briefing, weights)
        return _rehearse(site, training) | {"left_out": left_out}

    with (
        tempfile.TemporaryDirectory() as scratch,
        run_folder(Path(scratch, "run"), stage.job, "simulate") as folder,
        torch.random.fork_rng(devices=[]),
    ):
        return run_job(stage.job, env, folder, rehearse)


def _rehearse(largest: StandIn, run: Training) -> dict[str, Any]:
    plan, rounds = run.plan, run.plan.round_count()
    shared = sum(map(run.scores_can_wait, range(1, rounds)))
    run.plan = replace(plan, passes=None, rounds=rounds + 1, evaluate_every=rounds + 1)
    total = _spent(run)
    if rounds:
        # Where a round leaves sites out, it takes some rounds to find how many have fallen behind.
        length = 3 if plan.cohort_size == plan.facts.sites and plan.least_sites() > 1 else 3 * KEPT
        first, *later = (_cost(run, partial(_step, run)) for _ in range(min(rounds, length)))
        total += first + (rounds - 1) * _usual(later or [first])
    memory = _memory(largest, run)
    scores = math.ceil(rounds / plan.evaluate_every) - (rounds > 0 and not plan.method.refit)
    if scores:  # a private job's sites would not score twice
        total += scores * _cost(run, partial(run.scores, "rehearsal", interim=True)) - (shared, 0, 0)
    total += _cost(run, run.finish)
    exchanges, up, down = (0 if plan.method.loop.is_reference else round(value) for value in total)
    recipe = filled_in(run.job, plan)
    return {
        "rounds": rounds,
        "exchanges": exchanges,
        "bytes": up + down,
        "bytes_up": up,
        "bytes_down": down,
        "memory": max(memory.values()),
        **memory,
        "sites": plan.facts.sites,
        "rows": plan.facts.rows,
        "privacy": run.protection(rounds),
        "recipe": {key: recipe[key] for key in ("model", "method", "train")},
        "reasons": list(plan.reasons),
        "warnings": list(plan.warnings),
        "server_learns": [] if plan.method.loop.is_reference else disclosures.to_server(run.job, plan),
    }


def _step(run: Training) -> None:
    """A handful's gradient is fickle, and would outgrow its words where a real one does not."""
    run.step()
    if peaks := run.state.values.get("peaks"):
        run.state.values["peaks"] = [1e6] * len(peaks)


def _spent(run: Training) -> NDArray[np.float64]:
    return np.array([run.accounts.exchanges, run.accounts.bytes_up, run.accounts.bytes_down], float)


def _cost(run: Training, work: Callable[[], object]) -> NDArray[np.float64]:
    before = _spent(run)
    work()
    return _spent(run) - before


def _usual(rounds: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Of those that took no more exchanges than most."""
    late = np.array(rounds[len(rounds) // 3 :])
    usual: NDArray[np.float64] = late[late[:, 0] <= np.median(late[:, 0])].mean(0)
    return usual


def _memory(site: StandIn, run: Training) -> dict[str, int]:
    """Bytes at the server and at the largest site, beyond what Python and torch take by themselves."""
    plan, module = run.plan, run.model.module
    samples, kept = site.worker.samples, dict[int, int]()
    batch = samples.take(torch.arange(2) % len(samples))

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module.eval()(batch)
    weights = {weight.data_ptr(): weight.nbytes for weight in module.parameters()}
    activations = sum(size for place, size in kept.items() if place not in weights) / len(batch)
    at_once = min(plan.train.micro_batch or plan.train.batch_size, plan.train.batch_size, site.rows_held)
    row = sum(part.nbytes for part in vars(samples.inputs).values() if torch.is_tensor(part)) / len(samples)
    model = sum(weights.values()) + 4 * WORKING_COPIES * plan.facts.n_params
    return {
        "memory_server": model + sum(tensor.nbytes for tensor in run.state.tensors.values()),
        "memory_site": round(model + 2 * activations * at_once + row * site.rows_held),
    }
