"""The round loop, which can be killed at any moment and resumed."""

from __future__ import annotations

import json
import logging
import time
from functools import partial
from typing import Any

from torch import Tensor

from unskew.base.folders import FORMAT, write_json
from unskew.base.text import listed, natural_key
from unskew.errors import RunError, Stopped
from unskew.job.epsilon import protection
from unskew.protos.requests import Finish, Receipt
from unskew.queries import disclosures
from unskew.secagg.coordinator import SumFailed
from unskew.server.run.run import Analysis, Run, Watch
from unskew.server.training.members import Members
from unskew.server.training.refit import refitted
from unskew.server.training.scoring import Scorer
from unskew.server.training.selection import choose_model
from unskew.server.training.setup import Pick, set_up
from unskew.server.training.study import Ending, check_ending
from unskew.server.training.traffic import Allowance, Traffic
from unskew.server.training.validation import check_validation, validated
from unskew.strategies.rounds.noised import CHARGED
from unskew.strategies.rounds.runners import rounds_for
from unskew.strategies.rounds.uplink import (
    is_finite,
)
from unskew.strategies.state import Outcome, State
from unskew.tasks.measures import KEYS, by_site
from unskew.tasks.study import Study
from unskew.trained.card import STUDY
from unskew.trained.model import copy_code, save_model

log = logging.getLogger(__name__)

Weights = tuple[Tensor, Tensor]  # what trains, and the buffers
MOST_IDLE = 100  # rounds in a row that change nothing
MOST_UNSAVED = 250  # rounds; sites remember the rosters of two such stretches of private sums
_IN_METRICS = tuple(
    key for key in (*KEYS, "metrics") if key != "brier"
)  # which only the calibrated model has


class Training(Analysis):
    """Making one briefs the sites, and picks up the folder's checkpoint."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        check_validation(run)
        self.begin(choose_model(self) if run.job.model.name == "auto" else None)

    def carry_out(self, watch: Watch) -> dict[str, Any]:
        self.train(watch)
        return self.finish()

    def begin(self, pick: Pick | None) -> None:
        """Build the model, and brief the sites for it."""
        env, self.pick = self.env, pick
        context, brief = set_up(self.run, pick, self.folder)
        check_ending(context)
        self.job = job = context.job
        self.plan, self.model, self.schema, self.task = (
            context.plan,
            context.model,
            context.schema,
            context.task,
        )
        self.members = Members(self.run, self.plan, brief)
        self.federation.context, self.federation.remind = context, self.members.admit
        test = None if env.test is None else self.model.encode(self.schema, env.test)
        self.score = Scorer(self.federation, context, test, self.run.census.sites if job.holds_back else [])
        self.rounds = rounds_for(self.plan, self.members.profiles, env.attack, self.schema)
        self.rows = (
            self.plan.facts.rows * env.honest_share * (1 - job.data.validation * self.plan.method.refit)
        )
        self._traffic = Traffic(self.plan, self.accounts, job.holds_back)
        self.clock, self._idle = time.monotonic(), 0
        self.federation.limit_replies(self.rounds.most_reply_bytes())
        self.state = self._start()
        self.state.shapes, self.state.names = self.model.shapes, self.model.names
        self.allowance = Allowance.of(
            context, self.state.values.setdefault("sent before", self.accounts.sent)
        )
        self.federation.least = self.plan.least_sites()
        self._announce()

    def _start(self) -> State:
        saved, members = self.folder.load(), self.members
        if self.run.fresh:
            members.pass_over(self.presence.present(), for_good=self.env.in_process)
        if saved:
            members.restore(saved[1]["members"])
            if not saved[0].values.get("finished"):
                log.info("Resuming after round %s.", f"{saved[0].round:,}")
        if self.run.fresh or not saved:
            self.federation.with_retries(members.found)
        elif "study" not in saved[0].values:
            self.presence.wait_for_return(members.profiles, self.federation.patience)
            self.federation.with_retries(lambda: members.admit(self.presence.present()))
        self.federation.end()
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
            job_hash=self.run.job.hash,
            sites=sites,
            classes=self.schema.classes,
            counts=self.schema.counts,
            reasons=plan.reasons,
            warnings=warnings,
            disclosed=[] if plan.method.loop.is_reference else disclosures.to_server(self.run.job, plan),
        )
        budget = f"{plan.passes:g} passes" if plan.passes else f"{plan.rounds:,} rounds"
        shape = f"{len(sites)} site{'s' * (len(sites) > 1)}, {plan.facts.rows:,} rows"
        shape += f", {self.schema.target.title}"
        if self.pick and self.pick.without:  # the run's own training has said it all
            return
        verb = "Trying" if self.pick and not self.pick.reasons else "Training"
        log.info("%s %s with %s for %s: %s.", verb, self.job.model.name, plan.method.name, budget, shape)
        for reason in plan.reasons if verb == "Training" else ():
            log.info("auto: %s", reason)
        for warning in warnings:
            log.warning("%s", warning)

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        if self.state.values.get("finished"):  # stopped early
            return 1.0
        if self.plan.passes is not None:
            done = self.state.seen / (self.plan.passes * self.rows)
        else:
            done = self.rounds.done(self.state) / self.plan.rounds if self.plan.rounds else 1.0
        return min(1.0, max(done, self.allowance.used(self.accounts.sent)))

    def train(self, watch: Watch) -> None:
        self.save()
        always = self.rounds.replays_cost and not self.env.in_process
        try:
            while self.progress < 1:
                for line in self._steps():
                    watch(line | self._attendance())
                self._announce_traffic()
                if self.folder.save_is_due or always or self.state.round % MOST_UNSAVED == 0:
                    self.save()
        except Stopped:
            self.save()
            raise

    def _announce_traffic(self) -> None:
        """A trial is only a part of its run, and trees stop when they have stopped gaining."""
        is_whole = not (self.pick and self.pick.is_aside) and self.job.model.name != "trees"
        if self.job.method.name == "auto" and is_whole and (line := self._traffic.forecast(self.state.round)):
            log.info("auto: %s", line)
            self.folder.note(reasons=[*self.plan.reasons, line])

    def _attendance(self) -> dict[str, int]:
        """Nothing in a simulation, whose sites cannot leave."""
        return {} if self.env.in_process else {"connected": len(self.env.grid.names())}

    def step(self) -> dict[str, Any]:
        """One round. Returns its line of the metrics."""
        return self._closed(self._advance())

    def _steps(self) -> list[dict[str, Any]]:
        """One round; or two, if the first one's scores can share an exchange with the second."""
        line, following = self._advance(), list[dict[str, Any]]()
        if self.progress >= 1 or not self.scores_can_wait(self.state.round):
            return [self._closed(line)]
        model = self.plan.method.optimizer.output(self.state).clone(), self.state.buffers.clone()
        self._dated(line)
        self.federation.end()
        try:
            self.federation.together(
                partial(self._add_scores, line, model, interim=True),
                lambda: following.append(self._advance()),
            )
        except BaseException:  # a stop while scoring keeps the rounds
            for own in line, *map(self._dated, following):
                self.folder.record(own)
            raise
        self.folder.record(line)
        return [line, self._closed(*following)]

    def scores_can_wait(self, round_: int) -> bool:
        """Not where each round is worth showing at once, or is needed alone: to be timed, saved or paused."""
        plan, at_sites = self.plan, self.env.test is None and self.job.holds_back
        is_timed = round_ <= self._traffic.enough or not self.federation.expects_all
        is_alone = plan.evaluate_every == 1 or is_timed or round_ % MOST_UNSAVED == 0 or plan.sync_batchnorm
        return at_sites and self._is_due(round_) and not (is_alone or self.rounds.replays_cost)

    def _is_due(self, round_: int) -> bool:
        is_aside = self.pick and self.pick.is_aside
        return (round_ % self.plan.evaluate_every == 0 or self.progress >= 1) and not is_aside

    def _advance(self) -> dict[str, Any]:
        state = self.state
        state.values["progress"] = self.progress
        before, outcome = self._traffic.sent, self.federation.with_retries(self._round)
        self._traffic.note_round(self._traffic.sent - before)
        self._check_health(outcome)
        state.round += 1
        state.seen += sum(
            self.members.charged(site, count)
            for site, count in outcome.samples.items()
            if site not in self.env.attackers
        )
        return {"round": state.round, "sites": sorted(outcome.samples), **outcome.notes}

    def _add_scores(self, line: dict[str, Any], model: Weights | None, *, interim: bool) -> None:
        scores = self.federation.with_retries(
            partial(self.scores, str(line["round"]), model, interim=interim)
        )
        self.state.values |= {"scores": scores, "scored": line["round"]}
        line |= {key: scores[key] for key in _IN_METRICS if scores.get(key) is not None}

    def _closed(self, line: dict[str, Any]) -> dict[str, Any]:
        try:
            if self._is_due(line["round"]):
                self._add_scores(line, None, interim=self.progress < 1)
        finally:  # a stop while scoring keeps the round
            self.folder.record(self._dated(line))
            self.federation.end()
        return line

    def _round(self) -> Outcome:
        while self.env.breaches:
            self.federation.reject(*self.env.breaches.popleft())
        if self.env.in_process:  # its sites neither come nor go
            self.federation.begin(self.members.profiles)
        else:
            self.members.wait_for_quorum()
            if (fewest := min(3, self.federation.fewest())) > self.federation.least:  # as the sites say
                self.federation.least = fewest
                self.members.wait_for_quorum()
        self.federation.news = self._attendance()
        try:
            return self.rounds.run(self.state, self.federation, self.progress)
        except SumFailed as error:
            revoked = set(self.federation.sites()).intersection(self.presence.barred())
            if not (error.needs or revoked or self.accounts.late_now or self.accounts.rejected_now):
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
        if untrained or self._idle >= MOST_IDLE or accounts.causes.keys() >= set(self.federation.sites()):
            cause = accounts.explain() or "too few sites answered, or hold what was asked for"
            hint = diverged if "not finite" in cause else "The last good checkpoint is kept."
            raise RunError(f"No usable update in round {number}. {cause}. {hint}")

    def scores(self, mark: str, model: Weights | None = None, *, interim: bool = False) -> dict[str, Any]:
        if self.env.test is None:
            self.members.wait_for_quorum()
        params, buffers = model or (self.plan.method.optimizer.output(self.state), self.state.buffers)
        present = set(self.federation.sites()) - self.accounts.late_now
        return self.score(params, buffers, mark, present, interim=interim)

    def _dated(self, line: dict[str, Any]) -> dict[str, Any]:
        line |= {"progress": round(self.progress, 6), "passes": round(self.state.seen / self.rows, 4)}
        line |= {key: value for key, value in self.totals().items() if key != "rejected"}
        return line | self.accounts.of_round()

    def totals(self) -> dict[str, Any]:
        now = time.monotonic()
        self.accounts.seconds += now - self.clock
        self.clock = now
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
        if self.job.validation and "receipts" not in values and "validation" not in values["study"]:
            found = validated(self, Study.model_validate(values["study"]).calibration)
            values["study"]["validation"], values["final"] = found, values["final"] | found
            self.save()
        if study := values.get("study"):
            self.schema = self.schema.calibrated(Study.model_validate(study).calibration)
            write_json(self.folder.path / STUDY, study)
        result = self.result(values["final"]) | ({"refit": values["refit"]} if "refit" in values else {})
        self.write_model()
        if "receipts" not in values:
            receipts = self._deliver(result)
            values["receipts"] = {site: own.score for site, own in receipts.items()}
            values["off_level"] = {site: own.off_level for site, own in receipts.items() if own.off_level}
            self.save()
        result |= {"off_level": values["off_level"]} if values.get("off_level") else {}
        return self.close(result | by_site(self.schema.task, values["receipts"]))

    def _conclude(self) -> None:
        state, values, refit = self.state, self.state.values, self.plan.method.refit
        scored = values.get("scored") == state.round and not refit
        if not scored:  # what follows waits for sites, and may be stopped
            self.save()
        self.settle_weights()
        values["final"] = (
            values["scores"] if scored else self.federation.with_retries(partial(self.scores, "final"))
        )
        self.save()

    def settle_weights(self) -> None:
        """From the last round's to the model's."""
        state = self.state
        state.params = self.plan.method.optimizer.output(state)
        state.tensors.clear()
        if self.plan.method.refit:
            state.params, note = self.federation.with_retries(self._refit)
            if not state.round and "after" not in note:
                raise RunError(
                    "With rounds = 0 the refit is all the training, and it could not be made (see the warning"
                    " above). Run the same command once every site is there, or raise `rounds`."
                )
            state.values["refit"] = note

    def _study(self) -> None:
        values, roster = self.state.values, self.run.census.sites
        tests = self.score.test, self.env.test
        ending = Ending(self.federation, roster, self.state, *tests)
        self.members.wait_for_quorum()
        schema = self.schema.calibrated(
            self.federation.with_retries(partial(ending.calibration, self.schema))
        )
        values["final"], study = self.federation.with_retries(partial(ending.study, schema, values["final"]))
        values["study"] = study.model_dump(mode="json")
        self.save()

    def _refit(self) -> tuple[Tensor, dict[str, Any]]:
        self.members.wait_for_quorum()
        counted, state, n_classes = self.run.census.sites, self.state, self.plan.facts.n_classes
        return refitted(self.federation, counted, self.model, state.params, state.buffers, n_classes)

    def result(self, scores: dict[str, Any]) -> dict[str, Any]:
        head = {"format": FORMAT, "method": self.plan.method.name, "rounds": self.state.round}
        head |= {"task": self.schema.task, "model": self.job.model.name}
        return (
            head
            | {"passes": round(self.state.seen / self.rows, 4), "classes": list(self.schema.classes)}
            | {"privacy": self.protection(self.state.values.get(CHARGED))}
            | scores
        )

    def protection(self, steps: int | None) -> dict[str, Any]:
        return protection(self.job, self.plan, steps, warm=self.job.model.starts_warm)

    def write_model(self) -> None:
        job = self.job
        self.model.write(self.state.params, self.state.buffers)
        save_model(
            self.folder.path, self.model.whole, job.model, self.schema, job.data, source_folder=job.folder
        )
        copy_code(list(job.method.plug_ins), job.folder, self.folder.path)  # for its job.toml to run again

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
        return self.run.close(result)

    def _deliver(self, result: dict[str, Any]) -> dict[str, Receipt]:
        summary: dict[str, Any] = {
            key: result.get(key) for key in ("method", "rounds", "accuracy", "balanced_accuracy")
        }
        if study := self.state.values.get("study"):
            summary["study"] = json.dumps(study, separators=(",", ":"))
        summary["warm"] = self.job.model.starts_warm or None
        final = Finish(**summary, params=self.state.params, buffers=self.state.buffers)
        receipts: dict[str, Receipt] = {}
        self.federation.with_retries(partial(self.members.hand_over, final, receipts))
        if missed := sorted(self.members.profiles.keys() - receipts.keys()):
            log.warning(
                "%s may not have the model; if not, send them a copy of %s.", listed(missed), self.folder.path
            )
            self.folder.note(without_model=missed)
        return receipts
