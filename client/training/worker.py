"""A briefed site's answers to the requests of training. It keeps nothing between them but caches."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.base.rng import seed_for, streams
from unskew.client.training.briefing import Briefing
from unskew.client.training.devices import Note, assistants
from unskew.client.training.rows import Sampler
from unskew.client.training.sharing import SharingTrainer
from unskew.client.training.sync_batchnorm import SyncBatchNorm
from unskew.client.training.trainer import Trainer
from unskew.client.training.words import UNLEARNT, WORD_INPUTS, Words, words_of
from unskew.client.visits import unevenness
from unskew.data.samples import Samples
from unskew.dp import clipping
from unskew.errors import BadMessage, InputError
from unskew.protos import requests
from unskew.protos.requests import ANY_CLASS, CYCLE, MAX_LOSS, Draw, InRound, Served
from unskew.secagg.secret import Secret
from unskew.strategies.parts.corrections import Steer
from unskew.strategies.parts.criterion import Criterion, Visit
from unskew.strategies.parts.curricula import Curriculum
from unskew.strategies.parts.loops import (
    LEAST_ROWS,
    Epochs,
    Gradient,
    Minibatch,
    Noised,
    Relay,
    Strata,
    Stratified,
    StratifiedRelay,
    Summed,
    rows_in_step,
)
from unskew.strategies.parts.objectives import Aligned, site_loss
from unskew.strategies.parts.weightings import ByRarity
from unskew.strategies.rounds.aggregate import Aggregator
from unskew.strategies.rounds.summed import Step
from unskew.strategies.rounds.uplink import (
    Hold,
    Upload,
    uplink_for,
)
from unskew.sums.share import Answer, Influence, Pause, Share
from unskew.tasks.loss import Loss, RowLoss


class Worker:
    state: Path | None = None  # the site's store, from which its other processes follow the run

    def __init__(
        self,
        name: str,
        briefing: Briefing,
        samples: Samples,
        hold: Hold,
        owners: NDArray[np.intp] | None = None,
    ) -> None:
        """`owners` numbers the person of each row, where people have several."""
        self.name, self.plan, self.model, self._hold = name, briefing.plan, briefing.model, hold
        if (most := briefing.job.train.micro_batch) and samples.inputs.most_rows:  # the job knows better
            samples = replace(samples, inputs=samples.inputs.at_most(most))
        self.method, self.samples = self.plan.method, samples.to(self.model.device)
        classes = samples.y if briefing.schema.classes else torch.zeros(len(samples), dtype=torch.long)
        self.counts = torch.bincount(classes, minlength=self.plan.facts.n_classes)
        self._needs, self.uplink = self.method.needs(), uplink_for(self.plan)
        self._factors = Aggregator(self.method, 0, self.plan.train.momentum).factors
        repeats = self.plan.train.batch_size if isinstance(self.method.loop, Stratified) else 0
        self._sampler = Sampler(classes, self.plan.seed, name, repeats)
        self._task, self._copy, self._owners = briefing.task, briefing.copy, owners
        self.people, self._briefing = len(samples) if owners is None else len(set(owners)), briefing
        self._trial = briefing.job.model.name if briefing.trial else None
        self._columns, self._uneven = len(briefing.schema.columns), unevenness(owners)
        self._loss: tuple[object, RowLoss] | None = None
        self._paused: SyncBatchNorm | None = None
        self.drawn: list[Tensor] = []  # the rows in its latest answer, for `unskew audit`

    @functools.cached_property
    def words(self) -> Words:
        return self._briefing.words or words_of(self._briefing.schema, self.model.whole, self.samples)

    def exposures_as_words(self, drawn: float) -> float:
        return max(self.plan.exposures(drawn), UNLEARNT)

    @property
    def _inputs(self) -> int:
        """Over how many the guard takes a row to be spread."""
        return self._briefing.inputs if self.words == "none" else min(self._briefing.inputs, WORD_INPUTS)

    def profile(self, counts: Sequence[int] | None = None) -> dict[str, Any]:
        """Only what the method's parts declare, of the site's own class counts unless others are given."""
        counts = self.counts.tolist() if counts is None else counts
        known: dict[str, Any] = {"size": sum(counts), "counts": counts}
        known["classes"] = self.method.loop.held(counts, self.plan.facts.prior)
        if isinstance(weighting := self.method.weighting, ByRarity):
            # A full-precision score would be a fingerprint of the counts.
            known["score"] = float(f"{weighting.site_score(counts, self.plan.facts.prior):.3g}")
        return {key: value for key, value in known.items() if key in self._needs}

    def coverage(self) -> float | None:
        """How much of an aligned objective's target this site's classes cover; None if there is none."""
        shares = torch.tensor(self.plan.facts.prior)
        aligned = (part for part in self.method.objective if isinstance(part, Aligned))
        return next((part.coverage(self.counts, shares) for part in aligned), None)

    def epochs(self, request: requests.EpochsRequest) -> Answer:
        self._expect(isinstance(self.method.loop, Epochs | Relay))
        trainer, start = self.prepare(request, request.params)
        params, warm, loss = start.clone(), request.warm, None
        if warm and self.method.curriculum.watches_loss:
            loss = float(trainer.score(start)[0].nan_to_num(MAX_LOSS).clamp(0, MAX_LOSS).mean())
        if whole := self.method.replacement:
            self.model.write(start)
            visit = Visit(self.model, self.samples, self.counts, trainer.rng(whole.name), request.memory)
            trainer.loss = whole.criterion(visit)
        sent = {name: Steer(gain, shift.to(start)) for name, (gain, shift) in request.steers.items()}
        steers = [(part, sent.get(part.name)) for part in self.method.corrections]
        batches = trainer.epochs(
            params, Curriculum() if warm else self.method.curriculum, self.plan.train.epochs
        )
        steps = trainer.descent(params, batches, itertools.repeat(request.lr), steers, not request.lockstep)
        finish = functools.partial(self._finish_epochs, request, trainer, steps, start, params, loss)
        if not request.lockstep:
            return finish()
        self._expect(self.plan.sync_batchnorm)
        return self._synced(lambda: next(steps), finish, own_mean=True)

    def _finish_epochs(
        self,
        request: requests.EpochsRequest,
        trainer: Trainer,
        steps: Iterator[None],
        start: Tensor,
        params: Tensor,
        loss: float | None,
    ) -> Answer:
        try:
            for _ in steps:
                pass
            if any(part.needs_loss for part in self.method.corrections):
                loss = float(trainer.score(params)[0].mean())
                loss = min(loss, MAX_LOSS) if math.isfinite(loss) else None
        finally:
            if request.lockstep:  # simulated sites share the model, and some are still in their first step
                self.model.write(start)
        delta, factors = torch.sub(start, params, out=params), self._factors(trainer.steps, request.lr)
        memory = trainer.loss.memory if isinstance(trainer.loss, Criterion) else None
        done = {"steps": trainer.steps, "samples": trainer.seen, "loss": loss}
        return self._reply(
            request, trainer, start, delta, factors, **done, memory=None if memory is None else memory.cpu()
        )

    def sequence(self, request: requests.Sequence) -> Answer:
        self._expect(isinstance(self.method.loop, StratifiedRelay))
        (trainer, start), rows = self.prepare(request, request.params), self._rows(request.draws)
        params = start.clone()
        trainer.descend(params, (row for row in rows if len(row)), itertools.repeat(request.lr))
        return self._reply(
            request, trainer, start, torch.sub(start, params, out=params), served=_served(rows)
        )

    def reserve(self, request: requests.Reserve) -> Served:
        self._expect(
            isinstance(self.method.loop, Stratified) and (self.plan.sync_batchnorm or self.plan.secure)
        )
        return Served(served=_served(self._rows(request.draws)))

    def gradient(self, request: requests.GradientRequest) -> Answer:
        loop = self.method.loop
        self._expect(
            isinstance(loop, Minibatch | Stratified | Gradient | Strata)
            and not isinstance(loop, StratifiedRelay)
        )
        (trainer, params), rows = self.prepare(request, request.params), self._rows(request.draws)
        if isinstance(loop, Strata):
            out = params.new_empty(len(rows), len(params))
            for row, batch in zip(out, rows, strict=True):
                trainer.gradient(params, batch, row, mean=True)
            return self._reply(request, trainer, params, out, served=_served(rows))
        out, batch = torch.empty_like(params), rows[0] if len(rows) == 1 else torch.cat(rows)
        reply = functools.partial(self._reply, request, trainer, params, out, served=_served(rows))
        if request.lockstep:
            self._expect(self.plan.sync_batchnorm)
            return self._synced(lambda: trainer.gradient(params, batch, out, mean=False, slices=1), reply)
        if len(batch):
            trainer.gradient(params, batch, out, mean=not loop.shares_batch)
        else:
            out.zero_()
        return reply()

    def step(self, query: Step) -> Answer:
        facts = self.plan.facts
        self._expect(isinstance(self.method.loop, Summed))
        self._expect(query.fraction * facts.rows > min(LEAST_ROWS, facts.rows) - 0.5)
        trainer, params = self.prepare(query, self._copy.rebuilt(query))
        count = rows_in_step(len(self.samples), query.fraction, query.slices)
        rows, out = self._sampler.window(query.position, count), torch.empty_like(params)
        slices = query.slices if self.plan.sync_batchnorm else 0
        work = functools.partial(trainer.gradient, params, rows, out, mean=False, slices=slices)
        losses = trainer.losses = list[Tensor]()

        def share() -> Share:
            upload = self._upload(query, trainer, params, out.cpu().div_(query.rows))
            weight = count / query.rows
            influences = [
                own.times(1 / query.rows)._replace(weight=weight * self.plan.secure)
                for own in upload.influences
            ]
            worth = None if upload.buffers_worth is None else upload.buffers_worth * weight
            upload = replace(
                upload, buffers=upload.buffers * weight, influences=influences, buffers_worth=worth
            )
            each = torch.cat(losses).nan_to_num(MAX_LOSS).clamp(-MAX_LOSS, MAX_LOSS)
            return upload.share().with_figure(self._by_person(trainer.drawn[-1], each) / query.rows)

        if slices:
            return self._synced(work, share)
        work()
        return share()

    def clipped_sum(self, params: Tensor, rate: float, secret: Secret) -> NDArray[np.float32]:
        """Of a secret sample at this rate, in units of the clip."""
        owners = self._owners if self.plan.private_budget.guarantee.unit == "group" else None
        rows, owners_drawn = clipping.poisson_sample(len(self.samples), owners, rate, secret)
        return self._clipper.total(params, rows, owners_drawn, secret).numpy()

    @functools.cached_property
    def _clipper(self) -> clipping.Clipper:
        """The loss is shaped by the federation's noisy class shares, and never by this site's own."""
        prior, loss = (
            torch.tensor(self.plan.facts.prior, device=self.model.device),
            self._task.training_loss(),
        )
        loss = site_loss(self.method.objective, prior, prior, loss) if isinstance(loss, Loss) else loss
        train, by_row = self.plan.train, not self._task.own.loss
        terms = train.clip, train.micro_batch or 256, by_row, self._slope_bound(loss)
        return clipping.Clipper(self.model, self.samples, loss, *terms)

    def _slope_bound(self, loss: RowLoss) -> clipping.SlopeBound | None:
        loop, width = self.method.loop, self._task.width
        if not (
            isinstance(loop, Noised) and loop.reach and (longest := loss.longest_slope(width, loop.reach))
        ):
            return None
        # A table's inputs are scaled. The less noise there is, the more of it equal weights may cost.
        return clipping.SlopeBound(longest, width, math.sqrt(self._columns * min(2.0, loop.reach / 4)))

    def _synced(
        self, work: Callable[[], None], done: Callable[[], Answer], *, own_mean: bool = False
    ) -> Answer:
        """Start work that pauses at each BatchNorm layer for the other sites' statistics."""
        step = self._paused = SyncBatchNorm(self.model, work, own_mean=own_mean, guarded=self.plan.noised)

        def after(sums: Tensor | None) -> Answer:
            if sums is None:
                self._paused = None
                return done()
            return Pause(
                Share(sums.numpy(), influence=self._on_statistics(step)),
                lambda total: after(step.resume(total)),
            )

        return after(step.start())

    def _on_statistics(self, step: SyncBatchNorm) -> Influence | None:
        """Each of a layer's sums is a figure of its own, so its noise is not spread over a row's inputs."""
        if step.worth is None:
            return None
        typical = step.worth.numpy() * math.sqrt(self._inputs)
        return Influence(typical, 1.0, self.people, len(self.drawn[-1]) / len(self.samples))

    def _expect(self, fits: bool) -> None:
        if not fits:
            raise BadMessage("the server asked for something that is no part of the job")

    def _rows(self, draws: list[Draw]) -> list[Tensor]:
        self._expect("classes" in self._needs or all(draw[0] == ANY_CLASS for draw in draws))
        return [self._sampler.indices(draw) for draw in draws]

    def prepare(self, request: InRound, params: Tensor) -> tuple[Trainer, Tensor]:
        if self._paused:
            self._paused.abandon()
            self._paused = None
        purpose = (request.round, self.name)
        if not self.model.is_dense:
            self.model.write_buffers(request.buffers)
            self.model.generator.manual_seed(seed_for(self.plan.seed, "dropout", *purpose))
        rng = streams(self.plan.seed, *purpose)
        trainer = Trainer(
            self.model, self.samples, self.plan.train, self.loss_for(request.prior), rng, self.plan.noised
        )
        if self.state and assistants:
            place = {"state": str(self.state), "trial": self._trial, "round": request.round}
            work = Note.model_validate({"kind": "work", "prior": request.prior} | place)
            trainer = SharingTrainer(**vars(trainer), peers=assistants, work=work)
        self.drawn = trainer.drawn
        return trainer, params.to(self.model.device, torch.float32)

    def loss_for(self, prior: list[float] | None) -> RowLoss:
        if not isinstance(plain := self._task.training_loss(), Loss):
            return plain
        if self._loss is None or self._loss[0] != prior:
            shares = torch.tensor(prior or self.plan.facts.prior, device=self.model.device)
            self._loss = (
                prior,
                site_loss(self.method.objective, self.counts.to(shares), shares, plain),
            )
        return self._loss[1]

    def _reply(
        self,
        request: InRound,
        trainer: Trainer,
        params: Tensor,
        delta: Tensor,
        factors: Sequence[float] = (1.0,),
        **values: Any,
    ) -> Answer:
        upload = self._upload(request, trainer, params, delta.cpu(), factors)
        return self.uplink.send(upload, self._hold, **values)

    def _upload(
        self,
        request: InRound,
        trainer: Trainer,
        params: Tensor,
        delta: Tensor,
        factors: Sequence[float] = (1.0,),
    ) -> Upload:
        upload = Upload(self.name, request.round, delta, self._moved(request), factors)
        if not trainer.guarded:
            return upload
        if name := self.model.unaveraged(upload.buffers):  # a running maximum, say, is one person's value
            problem = (
                f"training changes the model's buffer {name}, and no noise is sure to hide a row in that"
            )
            remedy = "keep it fixed, or register it with persistent=False, so that it stays at the site"
            raise InputError(f"Refused, since {problem}: {remedy}.", public=f"{problem}; {remedy}")
        if not trainer.drawn:
            return replace(upload, influences=[Influence.of(np.zeros(0), 0.0)])
        influences = self._influences(request, trainer.drawn, trainer.measured(params, delta))
        # One row of a batch is worth about that batch's stray from the mean, over the root of its rows.
        worth = upload.buffers.abs() * math.sqrt(self._inputs / max(map(len, trainer.drawn)))
        return replace(
            upload, influences=influences, buffers_worth=None if self.plan.sync_batchnorm else worth
        )

    def _influences(self, request: InRound, drawn: list[Tensor], lengths: Tensor) -> list[Influence]:
        """One for each vector. Where draws cycle through a class, a rare one's rows come far more often."""
        draws = request.draws if isinstance(request, requests.GradientRequest) else []
        turns = [
            min(1.0, count / max(int(self.counts[label]), 1))
            for label, _, count, lap in draws
            if label != ANY_CLASS and lap == CYCLE
        ]
        if not isinstance(loop := self.method.loop, Strata):
            whole = self.influence(torch.cat(drawn), lengths)
            return [whole._replace(drawn=max([whole.drawn, *turns]))]
        self._expect(len(turns) == len(drawn))
        refreshed = min(1.0, loop.classes_per_round / self.plan.facts.n_classes)
        exposures = self.plan.exposures if self.words == "none" else self.exposures_as_words
        return [
            self.influence(rows, own).repeated(exposures(turn * refreshed))
            for rows, own, turn in zip(drawn, lengths.split([*map(len, drawn)]), turns, strict=True)
        ]

    def influence(self, rows: Tensor, lengths: Tensor) -> Influence:
        """From the length of each drawn row's part. A person's parts add up, as like visits' would."""
        each = self._by_person(rows, torch.nan_to_num(lengths))
        found = Influence.of(each, len(each) / self.people)
        return found._replace(largest=found.largest * self._uneven)

    def _by_person(self, rows: Tensor, parts: Tensor) -> NDArray[np.float64]:
        drawn = rows.numpy()
        persons = np.unique(drawn if self._owners is None else self._owners[drawn], return_inverse=True)[1]
        return np.bincount(persons, parts.cpu().numpy()).astype(float)

    def _moved(self, request: InRound) -> Tensor:
        """The buffers before, less the buffers now."""
        return request.buffers - self.model.read_buffers().cpu() if len(request.buffers) else request.buffers


def _served(rows: list[Tensor]) -> list[int]:
    return [indices.numel() for indices in rows]
