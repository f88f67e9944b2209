"""A whole federation in one process: the same payloads, census and checks, without sockets."""

from __future__ import annotations

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unskew.client.alone import train_alone
from unskew.client.app import site_app
from unskew.client.policy import Policy
from unskew.client.site import Site
from unskew.client.training.rows import Rows
from unskew.data.holdout import hold_back
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.errors import InputError, RunError
from unskew.job import Job
from unskew.job.guard import as_published
from unskew.job.settle import check_cohort, usual_passes
from unskew.kits.kit import Kit
from unskew.kits.provision import kits_in_memory
from unskew.models.flat import pick_device
from unskew.reports.page import leave_report
from unskew.server.run.folder import RunFolder, default_folder, run_folder
from unskew.server.run.run import Environment, Run, Watch
from unskew.server.serve import analysis_of, finished, run_job
from unskew.server.training.loop import Training
from unskew.server.transport.local_grid import LocalGrid
from unskew.simulation.attackers import Attacker, Forgery
from unskew.simulation.deal import Dealt, deal
from unskew.simulation.frames import Frames
from unskew.simulation.site_folders import seeded_secret
from unskew.strategies.method import Method
from unskew.strategies.parts.loops import Alone
from unskew.strategies.parts.objectives import Aligned
from unskew.tasks.measures import MEASURES, by_site

log = logging.getLogger(__name__)


def simulate(
    job: Job | str | os.PathLike[str],
    out: str | Path | None = None,
    *,
    data: Any = None,
    device: str = "auto",
    watch: Watch = lambda line: None,
    validate: bool = False,
    report: bool = True,
    secrets: Mapping[str, bytes] | None = None,
) -> dict[str, Any]:
    """Train with all sites in this process, into the run folder `out`. Returns what result.json holds.

    `job` may be a job file's path. `data` takes the place of its `data.source`: a pandas or polars data frame
    to be dealt out, or a dict of them by site name.

    An unfinished run in `out` is resumed. `watch` gets each round's metrics. With `validate`, the sites keep
    back `data.validation` of their training rows and the scores are on those: use it to choose settings.
    `report=False` saves the second or so that report.html takes.

    The sites' noise follows from the job's seed. Given their `secrets`, by name, it is a real run's.
    """
    job = (job if isinstance(job, Job) else Job.load(Path(job))).with_plug_ins()
    if frames := None if data is None else Frames.of(data):
        job = frames.as_source_of(job)
    job, mode = job if secrets else as_published(job), "validate" if validate else "simulate"
    _check_attack(job, job.method, masked=job.secure)
    pick_device(device)
    with run_folder(Path(out) if out else default_folder(job, mode), job, mode) as folder:
        if folder.result() is not None:
            _check_finished(folder)
        if (result := finished(folder)) is not None:
            return result
        stage = Simulation.of(folder.job, device, validate=validate, frames=frames)
        stage.describe(folder)
        for site in stage.sites.values():
            site.follows_server |= folder.started
            site.secret = (secrets or {}).get(site.name, site.secret)
        if not (
            folder.job.privacy.guard
            or "guard" in job.privacy.model_fields_set
            or job.method.loop.is_reference
        ):
            log.info(
                "This trains %s as published, with no noise. Real sites would be guarded.", job.method.name
            )
        env = replace(stage.env, publish=leave_report) if report else stage.env

        def play(run: Run) -> dict[str, Any]:
            if isinstance(analysis := analysis_of(run), Training):
                _check_attack(
                    stage.job, analysis.plan.method, masked=analysis.plan.secure
                )  # again, once settled
                stage.report_coverage(analysis)
                if isinstance(stage.job.method.loop, Alone):
                    return stage.each_alone(analysis)
            return analysis.carry_out(watch)

        try:
            with torch.random.fork_rng(devices=[]):
                return run_job(stage.job, env, folder, play)
        except RunError as error:
            raise next((site.mistake for site in stage.sites.values() if site.mistake), error) from None


def _digests(dealt: Dealt, folder: RunFolder) -> dict[str, str | None]:
    """Refuses data that is not what the folder's run began with."""
    sites = hashlib.sha256("".join(raw.digest() for raw in dealt.sites.values()).encode()).hexdigest()
    digests = {"data": sites, "test": None if dealt.test is None else dealt.test.digest()}
    if folder.started and any(folder.mark.get(key, digest) != digest for key, digest in digests.items()):
        raise InputError(f"The data has changed since the run in {folder.path} began. Choose another --out.")
    return digests


def _check_finished(folder: RunFolder) -> None:
    """Its result must not pass for that of new data. Data that is gone leaves no doubt."""
    try:
        dealt = deal(folder.job)
    except InputError:
        return
    _digests(dealt, folder)


def _check_attack(job: Job, method: Method, *, masked: bool) -> None:
    spec = job.simulation
    if not spec.attackers or spec.attack.flips_labels or method.loop.is_reference:
        return
    has_rule = "rule" in method.loop.slots
    if masked or not has_rule:
        raise InputError(
            f"simulation.attack = {spec.attack.name} forges one update among comparable ones, which"
            f" {'secure aggregation hides' if has_rule else f'the {method.loop.name} loop does not have'}."
            ' Set method.tolerate, choose another method, or use attack = "label-flip".'
        )


@dataclass(frozen=True)
class Simulation:
    """The simulated sites of a job, and the environment in which the server meets them."""

    job: Job
    dealt: Dealt
    sites: dict[str, Site]
    env: Environment

    @classmethod
    def of(
        cls, job: Job, device: str = "auto", *, validate: bool = False, frames: Frames | None = None
    ) -> Simulation:
        return cls.dealt_to(deal(job, frames), device, validate=validate)

    @classmethod
    def dealt_to(
        cls, dealt: Dealt, device: str, *, validate: bool = False, role: type[Site] = Site
    ) -> Simulation:
        """`role` is the class of the honest sites."""
        job, test = dealt.job, dealt.test
        check_cohort(job, len(dealt.sites))
        rows = {name: Rows.of(raw, job) for name, raw in dealt.sites.items()}
        if validate:
            rows, test = _validation(rows, dealt, job)
        honest = {name: own for name, own in rows.items() if name not in dealt.attackers}
        if job.method.loop.is_reference:
            rows = honest if isinstance(job.method.loop, Alone) else {"pooled": _pooled(honest)}
        elif len(rows) < 3:
            log.warning(
                "With fewer than three sites, the census cannot hide one site's counts from the other."
            )
        job = _with_all_present(job)
        server_kit, sites = _cast(job, dealt, rows, device, role)
        app = site_app(lambda context: sites[str(context.node_config["name"])])
        attackers = dealt.attackers & set(rows)
        forges = attackers and not job.simulation.attack.flips_labels
        env = Environment(
            LocalGrid(dict.fromkeys(sites, app)),
            server_kit,
            test,
            lambda: tuple(sites),
            device=device,
            in_process=True,
            direct_calls={name: site.handle_directly for name, site in sites.items()},
            attack=Forgery(job.simulation.attack, attackers, job.seed) if forges else None,
            attackers=attackers,
            honest_share=_size(honest) / _size(rows),
        )
        return cls(job, dealt, sites, env)

    def describe(self, folder: RunFolder) -> None:
        holdings = self.dealt.stored_holdings()
        folder.note(**_digests(self.dealt, folder), holdings=holdings, attackers=sorted(self.dealt.attackers))

    def report_coverage(self, run: Training) -> None:
        """Record an aligned objective's target, and how much of it the honest sites' classes cover."""
        aligned = next((part for part in run.plan.method.objective if isinstance(part, Aligned)), None)
        honest = [name for name in run.members.profiles if name not in self.dealt.attackers]
        if aligned is None or not honest:
            return
        prior = torch.tensor(run.rounds.prior(run.state))
        shares = {name: aligned.coverage(self.sites[name].worker.counts, prior) for name in honest}
        run.folder.note(
            target=[round(share, 4) for share in aligned.shares(prior).tolist()],
            coverage={name: round(share, 4) for name, share in shares.items()},
        )
        if (mean := sum(shares.values()) / len(shares)) < 0.999:
            text = f"{mean:.0%} of the target on average, and at the least {min(shares.values()):.0%}"
            log.log(logging.WARNING if mean < 0.9 else logging.INFO, "The sites' classes cover %s.", text)

    def each_alone(self, run: Training) -> dict[str, Any]:
        """Every site's own model on the rows that score the others. The folder gets the largest site's."""
        sites, task = [self.sites[name] for name in run.members.profiles], run.task
        test = self.env.test
        rows = (
            Samples.concat([site.held for site in sites])
            if test is None
            else run.model.encode(run.schema, test)
        )
        start, tallies, metrics = (run.state.params, run.state.buffers), {}, {}
        passes = run.plan.passes or usual_passes(run.job.model, run.plan.facts.rows)
        for site in sorted(sites, key=lambda site: len(site.rows.train)):
            run.presence.check_stop()
            tallies[site.name], metrics[site.name] = task.tallies(
                train_alone(site, start, passes, self.job.train), rows
            )
        run.state.params, run.state.buffers = sites[0].briefing.model.read()  # the sites share one model
        run.write_model()
        where = "all held-back rows" if test is None else "the test set"
        own = {name: task.scores(vector) for name, vector in tallies.items()}
        scores = task.scores(np.sum(list(tallies.values()), 0)) | task.own.scores(
            np.sum(list(metrics.values()), 0)
        )
        scores |= task.averaged(own.values())
        main = MEASURES[task.name][0].key
        result = run.result(scores) | {
            "rows": len(rows),
            "passes": passes,
            "scored_on": f"{where}, averaged over the sites' own models",
            **by_site(task.name, {name: found[main] for name, found in own.items()}),
        }
        return run.close(result)


def _with_all_present(job: Job) -> Job:
    """Simulated sites are all there from the start, and a reference has other sites than the job's."""
    unset = {"sites": None} | ({"quorum": None} if job.method.loop.is_reference else {})
    return job.model_copy(update={"federation": job.federation.model_copy(update=unset)})


def _size(rows: Mapping[str, Rows]) -> int:
    return sum(len(own.train) for own in rows.values())


def _pooled(honest: Mapping[str, Rows]) -> Rows:
    return Rows(
        *(RawData.concat([getattr(own, part) for own in honest.values()]) for part in ("train", "held"))
    )


def _validation(rows: Mapping[str, Rows], dealt: Dealt, job: Job) -> tuple[dict[str, Rows], RawData]:
    if job.privacy.blind_server:
        raise InputError("Tuning scores validation rows at the server; turn privacy.blind_server off for it.")
    parts = {
        name: hold_back(own.train, job.data.validation, job.seed, "validation") for name, own in rows.items()
    }
    held = RawData.concat([held for name, (_, held) in parts.items() if name not in dealt.attackers])
    return {name: Rows(kept, kept.take([])) for name, (kept, _) in parts.items()}, held


def _cast(
    job: Job, dealt: Dealt, rows: Mapping[str, Rows], device: str, honest: type[Site]
) -> tuple[Kit, dict[str, Site]]:
    server_kit, kits = kits_in_memory(list(rows), job.seed)
    policy = Policy(
        allow=job.to_allow,
        folder=job.folder,
        min_sites=1,
        share_counts=True,
        device=device,
        unguarded=True,
        asks=True,
    )
    sites, shared = dict[str, Site](), dict[str, Any]()
    for name, own in rows.items():
        role = Attacker if name in dealt.attackers else honest
        sites[name] = site = role(kits[name], lambda _, own=own: own, {}, policy, shared)  # type: ignore[misc]
        site.secret, site.follows_server = seeded_secret(job, name), bool(job.defaults)
        site.compares = dealt.is_as_found
        if isinstance(site, Attacker):
            site.forges = not job.simulation.attack.flips_labels
            site.claims = _rarest(dealt) if job.simulation.false_counts else None
    return server_kit, sites


def _rarest(dealt: Dealt) -> str:
    counts: Counter[str] = Counter()
    for name, raw in dealt.sites.items():
        counts.update({} if name in dealt.attackers else raw.class_counts())
    return min(counts, key=lambda name: counts[name])
