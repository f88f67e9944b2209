"""The census, whose totals only the sites see: exact, guarded, or under `privacy.epsilon`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

from unskew.base.text import listed, printable
from unskew.base.wording import counted
from unskew.census import stages
from unskew.census.guarded import agreement, ballot, headcount
from unskew.census.guarded.agreement import Doubt
from unskew.census.guarded.ballot import Ballot
from unskew.census.guarded.figures import COVER, Blur, People
from unskew.census.guarded.headcount import Headcount
from unskew.census.guarded.holding import Named, SiteHolding
from unskew.census.guarded.totals import NoisyTotals, Offer
from unskew.census.layout import InputLayout, agreed_layout, survey_layout
from unskew.census.scales import other_white, unlike_totals
from unskew.data.names import class_key, name_key
from unskew.data.raw import RawData
from unskew.data.schema import Schema
from unskew.data.tables.cells import Unsettled
from unskew.data.tables.date_parts import parts_of
from unskew.data.tables.review import review
from unskew.dp import census as noisy
from unskew.dp import units
from unskew.dp.charges import CENSUS
from unskew.dp.releases import Releases
from unskew.errors import BadMessage, InputError
from unskew.job import Job
from unskew.job.tasks import disclosed_by
from unskew.secagg.blind.counts import FIVE
from unskew.secagg.secret import Secret
from unskew.secagg.survey import Survey, Tally
from unskew.sums.query import Disclosed
from unskew.sums.share import Share, SurveyShares

if TYPE_CHECKING:
    from unskew.data.tables.table import Table
    from unskew.job.prospect import Prospect


def stages_of(job: Job) -> tuple[str, ...]:
    return ("layout", "people", "totals") if GuardedCensus.is_for(job) else stages.STAGES


class Remarks(NamedTuple):
    """What a site has to say once it has opened the totals."""

    has_left_out: bool = False  # whether any site has, for a rare class
    doubts: Sequence[Doubt] = ()


@dataclass(frozen=True)
class ExactCensus(Disclosed):
    """A site's side of it, and the rules by which that site's rows become those that are counted."""

    job: Job

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return not run.job.is_guarded

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        data = run.job.data
        if run.job.privacy.blind_server:
            counts = "count of each class by placeholder" if data.has_classes else "number of rows"
            yield f"the pooled {counts}, and the input's shape; no names or statistics"
        else:
            names, counts = ("class and ", "class counts, ") if data.has_classes else ("", "")
            yield f"the pooled totals: {names}column names, categories, {counts}means and variances"
            if data.files:
                yield "the scans' typical size, spacing and intensity, rounded; nothing else of their headers"
            if data.dates:
                yield "the mean and variance of each date, and of its day of the year, weekday and hour"
        yield disclosed_by(data.task_name, guarded=run.job.is_guarded).census
        yield "which sites share a label or category, as encrypted tokens that any site's kit can name"
        yield "any column whose unit or coding is odd at one site"

    @property
    def noise_tag(self) -> bytes:
        """It changes whenever the site would draw its noise anew."""
        return b""

    def split(self, raw: RawData, held: RawData) -> tuple[RawData, RawData]:
        """The rows to train on and those held back, from the two as `Rows.of` has parted them."""
        return raw, held

    def survey(self, stage: str, raw: RawData, earlier: Mapping[str, Tally]) -> SurveyShares:
        own = stages.survey(stage, raw, self.job.data, earlier)
        if stage == "layout" or not self._votes_on(layout := agreed_layout(earlier["layout"], self.job.data)):
            return _shares(own)
        holding = SiteHolding.of(raw, layout, self.job.data)

        def numbers(words: Sequence[str]) -> list[int]:
            return [*own.numbers(words), *_open_ballot(holding, words).numbers()]

        return _shares(Survey([*own.words, *ballot.words(holding)], numbers, own.bits))

    def _votes_on(self, layout: InputLayout) -> bool:
        return layout.kind == "table" and self.job.data.detect

    def _parted(self, tallies: Mapping[str, Tally]) -> tuple[InputLayout, Tally, Sequence[int]]:
        """The layout, the totals, and the sites' ballots that follow those."""
        layout, tally = agreed_layout(tallies["layout"], self.job.data), tallies["totals"]
        end = len(tally.totals) - ballot.length(layout, self.job.data, tally.vocabulary) * self._votes_on(
            layout
        )
        return layout, replace(tally, totals=tally.totals[:end]), tally.totals[end:]

    def conclude(self, tallies: Mapping[str, Tally]) -> Schema:
        totals = {**tallies, "totals": self._parted(tallies)[1]}
        return stages.conclude(totals, self.job.data, blind=self.job.privacy.blind_server)

    def usable(self, raw: RawData, schema: Schema) -> RawData:
        """The rows as the schema can encode them."""
        return raw

    def warnings(self, schema: Schema, raw: RawData) -> Iterable[str]:
        return review(schema, raw)

    def remarks(self, raw: RawData, tallies: Mapping[str, Tally], *, compares: bool) -> Remarks:
        (layout, tally, votes), schema = self._parted(tallies), self.conclude(tallies)
        if not votes:
            return Remarks(doubts=self._of_pixels(raw, tallies) if compares else ())
        holding = SiteHolding.of(raw, layout, self.job.data)
        apart = agreement.mix_apart(holding, dict(zip(schema.classes, schema.counts or (), strict=False)))
        own, has_liars = _open_ballot(holding, tally.vocabulary), bool(self.job.method.tolerate)
        found = agreement.doubts(own, votes, apart, has_liars=has_liars) if compares else ()
        return Remarks(doubts=[*agreement.slips(holding), *found])

    def _of_pixels(self, raw: RawData, tallies: Mapping[str, Tally]) -> list[Doubt]:
        if not (
            self.job.data.detect and raw.kind == "arrays" and other_white(self.conclude(tallies), raw) == 1
        ):
            return []
        problem = "pixels run from 0 to 1, and other sites' to 255. Store them alike"
        return [Doubt(f"the {problem}", f"its {problem}", f"its {problem}")]


def _open_ballot(holding: SiteHolding, words: Sequence[str]) -> Ballot:
    """Without the guard, its noise need be no secret."""
    return Ballot.of(holding, words, Blur(Secret(bytes(32)), holding.people, 1))


def _shares(own: Survey, *, covered: bool = False) -> SurveyShares:
    def share(items: Sequence[str] | Sequence[int]) -> list[Share]:
        return [replace(Share.of(items), covered=covered)]

    return SurveyShares(share(own.words), lambda words: share(own.numbers(words)), own.bits)


@dataclass(frozen=True)
class GuardedCensus(ExactCensus):
    """`secret` is the site's own, and `common` all sites'. `held` gives the rows that it holds back."""

    secret: Secret
    common: Secret
    held: Callable[[], RawData]

    @classmethod
    def is_for(cls, job: Job) -> bool:
        return job.hides_rare_names and job.guarantee is None

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return run.job.is_guarded

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        (first, *rest), has_classes = super().lines(run), run.job.data.has_classes
        if run.job.privacy.blind_server:
            yield f"with noise, {first}"
        else:
            named = "classes and categories" if has_classes else "categories"
            yield f"the columns' names, and the names of {named} that five people have"
            yield f"with noise, the pooled {'class ' * has_classes}counts, means and variances"
        yield from rest
        yield from ["whether a rare class was left out"] * has_classes

    def survey(self, stage: str, raw: RawData, earlier: Mapping[str, Tally]) -> SurveyShares:
        if stage == "layout":
            votes, salt = survey_layout(raw, self.job.data), self.secret.seed(f"salt {len(raw)}") % 2**32
            own = replace(votes, numbers=lambda words: [*votes.numbers(words), salt])
        elif stage == "people":
            holding = replace(self._holding(raw, earlier), layout=self._counted(earlier))
            own = headcount.survey(holding, self._holding(self.held(), earlier), self.common)
        elif self._is_exact(earlier):
            own = stages.survey(stage, self._passing(raw, earlier), self.job.data, _unsalted(earlier))
        else:
            own = self._offer(raw, earlier).survey()
        return _shares(own, covered=True)

    def conclude(self, tallies: Mapping[str, Tally]) -> Schema:
        if self._is_exact(tallies):
            return super().conclude(_unsalted(tallies))
        return self._totals(tallies).schema(blind=self.job.privacy.blind_server)

    def usable(self, raw: RawData, schema: Schema) -> RawData:
        """A class that five people have even here, and that the schema lacks, is a latecomer's mistake."""
        if self.job.data.classes or not (label := Named.label_of(raw, self.job.data)):
            return raw
        known, people = set(map(class_key, schema.classes)), label.people(People.of(raw))
        return label.only(raw, [key for key, count in people.items() if key in known or count >= FIVE])

    def warnings(self, schema: Schema, raw: RawData) -> Iterable[str]:
        kept = self.usable(raw, schema)
        if rare := [name for name in raw.class_counts() if name not in kept.class_counts()]:
            yield (
                f"{printable(raw.name)}: left out {counted(len(raw) - len(kept), 'row')} of "
                f"{listed(rare)}, which fewer than five people have at all sites together. A class in "
                "data.classes always trains."
            )
        yield from review(schema, raw, slack=3 * COVER)

    def remarks(self, raw: RawData, tallies: Mapping[str, Tally], *, compares: bool) -> Remarks:
        if self._is_exact(tallies):
            return Remarks(
                len(self._passing(raw, tallies)) < len(raw), self._of_pixels(raw, tallies) * compares
            )
        offer, totals = self._offer(raw, tallies), self._totals(tallies)
        misfits = agreement.misfits(raw, self._layout(tallies), self.job.data)
        found = offer.disagreements(totals, has_liars=bool(self.job.method.tolerate)) if compares else ()
        pixels = self._of_pixels(raw, tallies) * compares
        return Remarks(
            totals.has_left_out, [*misfits.values(), *agreement.slips(offer.holding), *found, *pixels]
        )

    def _layout(self, tallies: Mapping[str, Tally]) -> InputLayout:
        return agreed_layout(_unsalted(tallies)["layout"], self.job.data)

    def _is_exact(self, tallies: Mapping[str, Tally]) -> bool:
        """A paper's method is simulated on arrays as published, but for its classes' names."""
        return not self.job.privacy.guard and self._layout(tallies).kind != "table"

    def _counted(self, tallies: Mapping[str, Tally]) -> InputLayout:
        """What people are counted in. Exact moments need no count."""
        layout = self._layout(tallies)
        return replace(layout, scaled=False) if self._is_exact(tallies) else layout

    def _holding(self, raw: RawData, tallies: Mapping[str, Tally]) -> SiteHolding:
        """A column that does not fit counts as empty, until the site's remarks stop the job for it."""
        layout, spec = self._layout(tallies), self.job.data
        if names := agreement.misfits(raw, layout, spec):
            numbers = {name: layout.units.get(name) for name in layout.numbers if name in names}
            parts = [part for part in layout.numbers if name_key(part) in parts_of(spec.dates)]
            raw = cast("Table", raw).with_gaps_for(numbers, [*(names.keys() - numbers.keys()), *parts])
        try:
            return SiteHolding.of(raw, layout, spec)
        except Unsettled as error:
            if not self.job.privacy.blind_server and (columns := error.guess.get("ignore")):
                error.public = f"{error.public} ({listed(columns)})"
            raise

    def _passed(self, tallies: Mapping[str, Tally]) -> Headcount:
        if "people" not in tallies:
            raise BadMessage("the census has not counted the people behind its names")
        return Headcount.of(tallies["people"], self._counted(tallies), self.job.data)

    def _passing(self, raw: RawData, tallies: Mapping[str, Tally]) -> RawData:
        """The rows whose class is declared or has passed. Where all is exact, a number is no name."""
        if self.job.data.classes or not (label := Named.label_of(raw, self.job.data)):
            return raw
        numbers = [key for key in label.keys if key.isdecimal()] * self._is_exact(tallies)
        if not (keys := [*numbers, *self._passed(tallies).keys_in(label, self.common)]) and len(raw):
            problem = "none of its classes has five people at all sites together; list them in data.classes"
            raise InputError(f"{raw.name}: {problem}, or check data.label.", public=problem)
        return label.only(raw, keys)

    def _offer(self, raw: RawData, tallies: Mapping[str, Tally]) -> Offer:
        """The salt gives every site other noise once any has other rows, so none cancels in two runs."""
        holding, first = self._holding(self._passing(raw, tallies), tallies), tallies["layout"]
        blur = Blur(self.secret.branch(f"census {first.totals[-1]}"), holding.people, len(first.roster))
        held, has_left_out = self._holding(self.held(), tallies), len(holding.raw) < len(raw)
        return Offer(holding, held, self._passed(tallies), self.common, blur, has_left_out)

    def _totals(self, tallies: Mapping[str, Tally]) -> NoisyTotals:
        return NoisyTotals(tallies["totals"], self._layout(tallies), self._passed(tallies), self.job.data)


def _unsalted(tallies: Mapping[str, Tally]) -> dict[str, Tally]:
    if "layout" not in tallies:
        raise BadMessage("the census has had no first stage")
    return {**tallies, "layout": replace(tallies["layout"], totals=tallies["layout"].totals[:-1])}


@dataclass(frozen=True)
class NoisyCensus(ExactCensus):
    releases: Releases

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return run.job.guarantee is not None

    @classmethod
    def has_charge(cls) -> bool:
        return True

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        job, blind = run.job, run.job.privacy.blind_server
        names = [name for name in CENSUS if name != "classes" or job.data.finds_classes]
        names = [name for name in names if not run.plan or name in run.plan.facts.charged]
        yield "the input's shape" + ("" if blind else ", and a table's header")
        if blind:
            by_class = " of each class by placeholder" * job.data.has_classes
            yield f"with noise, the number of rows{by_class}; no names or statistics"
        else:
            by_class = "" if job.data.has_classes else " of each class"
            yield from (f"with noise, {CENSUS[name].what.removesuffix(by_class)}" for name in names)
        if {"classes", "categories"} & set(names):
            yield "which sites have released which of those names, as tokens that any site's kit can read"

    @property
    def noise_tag(self) -> bytes:
        return self.releases.secret.branch("tag").key

    def split(self, raw: RawData, held: RawData) -> tuple[RawData, RawData]:
        """By the site's own secret, since `Rows.of` holds nothing back for such a job."""
        return units.split(raw, 0.0 if self.job.has_test else self.job.data.holdout, self.releases.secret)

    def survey(self, stage: str, raw: RawData, earlier: Mapping[str, Tally]) -> SurveyShares:
        guarantee, secret = self.releases.guarantee, self.releases.secret
        return noisy.survey(stage, raw, self.job.data, earlier, guarantee, secret, pools=self._pools)

    @property
    def _pools(self) -> bool:
        """A blind server knows a class by the token that some site has sent for it."""
        return self.job.is_guarded and not self.job.privacy.blind_server

    def conclude(self, tallies: Mapping[str, Tally]) -> Schema:
        blind = self.job.privacy.blind_server
        return noisy.conclude(tallies, self.job.data, self.releases.guarantee, blind=blind, pools=self._pools)

    def usable(self, raw: RawData, schema: Schema) -> RawData:
        return units.fitted(raw, schema)

    def warnings(self, schema: Schema, raw: RawData) -> Iterable[str]:
        """Rare names are missing by design, and a fault in looking for them would be seen."""
        for reason in dict.fromkeys(schema.left_out.values()):
            names = listed(name for name, why in schema.left_out.items() if why == reason)
            yield f"Left out, as {printable(reason)}: {names}."
        with suppress(ArithmeticError, ValueError):
            yield from unlike_totals(schema, raw)

    def remarks(self, raw: RawData, tallies: Mapping[str, Tally], *, compares: bool) -> Remarks:
        """None, since no charge would cover them."""
        return Remarks()
