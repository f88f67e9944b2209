"""The round loop: one run of a job, over any Grid, that can be killed at any moment and resumed."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Collection, MutableMapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from unskew.base.folders import FORMAT, RESULT, write_json
from unskew.base.text import listed, natural_key
from unskew.errors import RunError, Stopped
from unskew.job import Job, disclosures
from unskew.job.epsilon import WARM
from unskew.protos.requests import Finish
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.encoding import MAX_CENSUS_REPLY
from unskew.server.run.accounts import Accounts
from unskew.server.run.exchange import Again, GridExchange
from unskew.server.run.folder import RunFolder
from unskew.server.run.refit import refitted
from unskew.server.run.scoring import Scorer
from unskew.server.run.selection import choose_model
from unskew.server.run.setup import Environment, Pick, count, set_up
from unskew.server.run.study import Ending
from unskew.server.transport.presence import Presence
from unskew.strategies.rounds.noised import CHARGED
from unskew.strategies.rounds.runners import rounds_for
from unskew.strategies.rounds.uplink import (
    is_finite,
)
from unskew.strategies.state import Outcome, State
from unskew.tasks import task_of
from unskew.tasks.measures import KEYS, by_site
from unskew.tasks.own import OwnCode
from unskew.tasks.study import Study
from unskew.trained.card import STUDY
from unskew.trained.model import save_model

log = logging.getLogger(__name__)

T = TypeVar("T")
Watch = Callable[[dict[str, Any]], None]  # gets each line of the metrics

MOST_IDLE = 100  # rounds in a row that change nothing
MOST_UNSAVED = 250  # rounds; sites remember the rosters of two such stretches of private sums
_IN_METRICS = tuple(
    key for key in (*KEYS, "metrics") if key != "brier"
)  # which only the calibrated model has


class Run:
    """Making one waits for the sites and takes the census, or picks up the folder's checkpoint."""

    def __init__(self, job: Job, env: Environment, folder: RunFolder, check_stop: Callable[[], None]) -> None:
        self.job, self.env, self.folder, self.accounts = job, env, folder, Accounts()
        self.presence = Presence(env.grid, check_stop, env.barred)
        self.exchange = GridExchange(
            job, env.kit, folder.mark["id"], self.presence, self.accounts, env.direct_calls
        )
        # No later process could open a simulation's census, so it is taken anew at each start.
        kept: MutableMapping[str, bytes] = {} if env.in_process else folder.store()
        env.grid.limit_replies(MAX_CENSUS_REPLY)
        self.counted = count(job, env, self.exchange, folder, kept)
        self.begin(choose_model(self) if job.model.name == "auto" else None)

    def begin(self, pick: Pick | None) -> None:
        """Build the model, and brief the sites for it."""
        env, self.pick = self.env, pick
        self.setup = setup = set_up(self.counted, pick, env, self.exchange, self.folder)
        self.job = job = setup.job
        self.plan, self.model, self.members, self.schema = (
            setup.plan,
            setup.model,
            setup.members,
            setup.census.schema,
        )
        test = None if setup.test is None else self.model.encode(self.schema, setup.test)
        roster = setup.census.sites if job.holds_back else []
        self.task = task_of(self.schema, OwnCode.of(job.model, job.model.to_allow, job.folder))
        self.score = Scorer(self.exchange, self.model, self.task, test, roster, job.guarantee)
        self.rounds = rounds_for(self.plan, self.members.profiles, env.attack, self.schema)
        self.rows = (
            self.plan.facts.rows * env.honest_share * (1 - job.data.validation * self.plan.method.refit)
        )
        self._clock, self._idle = time.monotonic(), 0
        env.grid.limit_replies(self.rounds.most_reply_bytes())
        self.state = self._start()
        self.state.shapes, self.state.names = self.model.shapes, self.model.names
        self.exchange.least = self.plan.least_sites()
        self._announce()

    def _start(self) -> State:
        saved, members = self.folder.load(), self.members
        if self.setup.fresh:
            members.pass_over(self.presence.present(), for_good=self.env.in_process)
        if saved:
            members.restore(saved[1]["members"])
            if not saved[0].values.get("finished"):
                log.info("Resuming after round %s.", f"{saved[0].round:,}")
        if self.setup.fresh or not saved:
            self.with_retries(members.found)
        elif "final" not in saved[0].values:
            self.presence.wait_for_return(members.profiles, self.exchange.patience)
            self.with_retries(lambda: members.admit(self.presence.present()))
        self.exchange.end()
        if saved:
            self.accounts.restore(saved[1]["ledger"])
            return saved[0]
        params, buffers = self.model.read()
        return State(params.cpu(), buffers.cpu())

    def _announce(self) -> None:
        plan, sites = self.plan, sorted(self.members.profiles, key=natural_key)
        self.folder.write_job(plan, self.job.model.name)
        warnings = list(dict.fromkeys([*plan.warnings, *self.rounds.warnings(self.schema.classes)]))
        self.folder.note(
            method=plan.method.name,
            task=self.schema.task,
            job_hash=self.counted.job.hash,
            sites=sites,
            classes=self.schema.classes,
            counts=self.schema.counts,
            reasons=plan.reasons,
            warnings=warnings,
            disclosed=[] if plan.method.loop.is_reference else disclosures.to_server(self.counted.job, plan),
        )
        budget = f"{plan.passes:g} passes" if plan.passes else f"{plan.rounds:,} rounds"
        shape = f"{len(sites)} site{'s' * (len(sites) > 1)}, {plan.facts.rows:,} rows"
        shape += f", {self.schema.target.title}"
        verb = "Trying" if self.pick and not self.pick.reasons else "Training"
        log.info("%s %s with %s for %s: %s.", verb, self.job.model.name, plan.method.name, budget, shape)
        for reason in plan.reasons if verb == "Training" else ():
            log.info("auto: %s", reason)
        for warning in warnings:
            log.warning("%s", warning)

    def with_retries(self, work: Callable[[], T]) -> T:
        """Do something that asks sites, and do it over if some must be briefed again or replaced."""
        forgetful: Collection[str] = ()
        while True:
            try:
                if forgetful:
                    self.members.admit(forgetful)
                return work()
            except Again as again:
                forgetful = again.forgetful

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        if self.state.values.get("finished"):  # stopped early
            return 1.0
        if self.plan.passes is not None:
            return min(1.0, self.state.seen / (self.plan.passes * self.rows))
        done = max(self.state.round, self.state.values.get(CHARGED, 0))
        return min(1.0, done / self.plan.rounds) if self.plan.rounds else 1.0

    def train(self, watch: Watch) -> None:
        self.save()
        try:
            while self.progress < 1:
                watch(self.step() | self._attendance())
                if self.folder.save_is_due or self._replays_cost or self.state.round % MOST_UNSAVED == 0:
                    self.save()
        except Stopped:
            self.save()
            raise

    @property
    def _replays_cost(self) -> bool:
        """A site is charged again for a private step, unless the model and the roster are just as before."""
        return self.plan.budget is not None and not self.env.in_process

    def _attendance(self) -> dict[str, int]:
        """Nothing in a simulation, whose sites cannot leave."""
        return {} if self.env.in_process else {"connected": len(self.env.grid.names())}

    def step(self) -> dict[str, Any]:
        """One round. Returns its line of the metrics."""
        state = self.state
        state.values["progress"] = self.progress
        outcome = self.with_retries(self._round)
        self._check_health(outcome)
        state.round += 1
        state.seen += sum(
            self.members.charged(site, count)
            for site, count in outcome.samples.items()
            if site not in self.env.attackers
        )
        line = {"round": state.round, "sites": sorted(outcome.samples), **outcome.notes}
        try:
            due = state.round % self.plan.evaluate_every == 0 or self.progress >= 1
            if due and not (self.pick and self.pick.trial):
                state.values["scores"] = scores = self.with_retries(partial(self.scores, str(state.round)))
                state.values["scored"] = state.round
                line |= {key: scores[key] for key in _IN_METRICS if scores.get(key) is not None}
        finally:  # a stop while scoring keeps the round
            self.folder.record(self._dated(line))
            self.exchange.end()
        return line

    def _round(self) -> Outcome:
        while self.env.breaches:
            self.exchange.reject(*self.env.breaches.popleft())
        if self.env.in_process:  # its sites neither come nor go
            self.exchange.begin(self.members.profiles)
        else:
            self.members.wait_for_quorum()
        self.exchange.news = self._attendance()
        try:
            return self.rounds.run(self.state, self.exchange, self.progress)
        except SumFailed as error:
            if not (error.needs or self.accounts.late_now or self.accounts.rejected_now):
                raise
            log.warning("Round skipped: %s", error)  # too few sites were left for a masked sum
            return Outcome({})

    def _check_health(self, outcome: Outcome) -> None:
        accounts, number = self.accounts, self.state.round + 1
        diverged = "Training has diverged: lower train.lr or, if sites may lie, set method.tolerate."
        if not (is_finite(self.state.params) and is_finite(self.state.buffers)):
            raise RunError(f"The model is not finite after round {number}. {diverged}")
        if outcome.samples:
            self._idle = 0
            accounts.causes.clear()
            return
        self._idle += 1
        untrained = number == self.plan.rounds and not self.state.seen
        if untrained or self._idle >= MOST_IDLE or accounts.causes.keys() >= set(self.exchange.sites()):
            cause = accounts.explain() or "too few sites answered, or hold what was asked for"
            hint = diverged if "not finite" in cause else "The last good checkpoint is kept."
            raise RunError(f"No usable update in round {number}. {cause}. {hint}")

    def scores(self, mark: str) -> dict[str, Any]:
        if self.env.test is None:
            self.members.wait_for_quorum()
        params = self.plan.method.optimizer.output(self.state)
        return self.score(
            params, self.state.buffers, mark, set(self.exchange.sites()) - self.accounts.late_now
        )

    def _dated(self, line: dict[str, Any]) -> dict[str, Any]:
        line |= {"progress": round(self.progress, 6), "passes": round(self.state.seen / self.rows, 4)}
        line |= {key: value for key, value in self.totals().items() if key != "rejected"}
        return line | self.accounts.of_round()

    def totals(self) -> dict[str, Any]:
        now = time.monotonic()
        self.accounts.seconds += now - self._clock
        self._clock = now
        nothing_sent = (
            dict.fromkeys(("bytes_up", "bytes_down", "exchanges"), 0)
            if self.plan.method.loop.is_reference
            else {}
        )
        return self.accounts.totals() | nothing_sent

    def save(self) -> None:
        self.folder.save(self.state, {"members": self.members.saved(), "ledger": self.totals()})

    def finish(self) -> dict[str, Any]:
        """Refit, score, calibrate, hand over the model, write the result. Each step is saved once done."""
        values = self.state.values
        if "final" not in values:
            self._conclude()
        if "study" not in values and "receipts" not in values:
            self._study()
        if study := values.get("study"):
            self.schema = self.schema.calibrated(Study.model_validate(study).calibration)
            write_json(self.folder.path / STUDY, study)
        result = self.result(values["final"]) | ({"refit": values["refit"]} if "refit" in values else {})
        self.write_model()
        if "receipts" not in values:
            values["receipts"] = self._deliver(result)
            self.save()
        return self.close(result | by_site(self.schema.task, values["receipts"]))

    def _conclude(self) -> None:
        state, values, refit = self.state, self.state.values, self.plan.method.refit
        scored = values.get("scored") == state.round and not refit
        if not scored:  # what follows waits for sites, and may be stopped
            self.save()
        state.params = self.plan.method.optimizer.output(state)
        state.tensors.clear()
        if refit:
            state.params, note = self.with_retries(self._refit)
            if not state.round and "after" not in note:
                raise RunError(
                    "With rounds = 0 the refit is all the training, and it could not be made (see the warning"
                    " above). Run the same command once every site is there, or raise `rounds`."
                )
            values["refit"] = note
        values["final"] = values["scores"] if scored else self.with_retries(partial(self.scores, "final"))
        self.save()

    def _study(self) -> None:
        values, roster = self.state.values, self.setup.census.sites
        tests = self.score.test, self.setup.test
        ending = Ending(self.job, self.plan, self.exchange, roster, self.model, self.state, *tests)
        self.members.refresh()
        self.exchange.begin(self.members.profiles.keys() & self.presence.present())
        schema = self.schema.calibrated(self.with_retries(partial(ending.calibration, self.schema)))
        values["final"], study = self.with_retries(partial(ending.study, schema, values["final"]))
        values["study"] = study.model_dump(mode="json")
        self.save()

    def _refit(self) -> tuple[Tensor, dict[str, Any]]:
        self.members.wait_for_quorum()
        counted, state, n_classes = self.setup.census.sites, self.state, self.plan.facts.n_classes
        return refitted(self.exchange, counted, self.model, state.params, state.buffers, n_classes)

    def result(self, scores: dict[str, Any]) -> dict[str, Any]:
        head = {"format": FORMAT, "method": self.plan.method.name, "rounds": self.state.round}
        head |= {"task": self.schema.task, "model": self.job.model.name}
        return (
            head
            | {"passes": round(self.state.seen / self.rows, 4), "classes": list(self.schema.classes)}
            | {"privacy": {"masked": self.plan.secure} | self.spent(self.state.values.get(CHARGED))}
            | scores
        )

    def spent(self, steps: int | None) -> dict[str, Any]:
        if self.plan.budget is None:
            return {}
        spent = self.plan.budget.summary(steps, scored=self.job.holds_back)
        return spent | (WARM if self.job.model.starts_warm else {})

    def write_model(self) -> None:
        job = self.job
        self.model.write(self.state.params, self.state.buffers)
        save_model(
            self.folder.path, self.model.whole, job.model, self.schema, job.data, source_folder=job.folder
        )

    def close(self, result: dict[str, Any]) -> dict[str, Any]:
        result |= self.totals()
        if shut_out := [
            site for site, count in result["rejected"].items() if count > self.state.round / 2 > 0
        ]:
            log.warning(
                "%s: rejected in most rounds, so the model has learnt little or nothing from the rows there."
                " metrics.jsonl has the causes.",
                listed(sorted(shut_out, key=natural_key)),
            )
        self.env.grid.close("done")
        self.env.publish(self.folder.path, result)
        write_json(self.folder.path / RESULT, result)
        return result

    def _deliver(self, result: dict[str, Any]) -> dict[str, float | None]:
        summary: dict[str, Any] = {
            key: result.get(key) for key in ("method", "rounds", "accuracy", "balanced_accuracy")
        }
        if study := self.state.values.get("study"):
            summary["study"] = json.dumps(study, separators=(",", ":"))
        summary["warm"] = self.job.model.starts_warm or None
        final = Finish(**summary, params=self.state.params, buffers=self.state.buffers)
        receipts: dict[str, float | None] = {}
        self.with_retries(partial(self.members.hand_over, final, receipts))
        if missed := sorted(self.members.profiles.keys() - receipts.keys()):
            log.warning(
                "%s may not have the model; if not, send them a copy of %s.", listed(missed), self.folder.path
            )
        return receipts
