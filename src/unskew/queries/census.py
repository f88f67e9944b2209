"""The census, which is the one sum whose total only the sites see: exactly, or under `privacy.epsilon`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from unskew.base.text import listed, printable
from unskew.census import stages
from unskew.data.raw import RawData
from unskew.data.schema import Schema
from unskew.data.tables.review import review
from unskew.dp import census as noisy
from unskew.dp import units
from unskew.dp.charges import CENSUS
from unskew.dp.releases import Releases
from unskew.job import Job
from unskew.job.tasks import DISCLOSED
from unskew.secagg.survey import Tally
from unskew.sums.query import Disclosed
from unskew.sums.share import Share, SurveyShares

if TYPE_CHECKING:
    from unskew.job.prospect import Prospect


@dataclass(frozen=True)
class ExactCensus(Disclosed):
    """A site's side of it, and the rules by which that site's rows become those that are counted."""

    job: Job

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        data = run.job.data
        if run.job.privacy.blind_server:
            yield (
                "the pooled count of each class by placeholder, and the input's shape; no names or statistics"
            )
        else:
            yield "the pooled totals: class and column names, categories, class counts, means and variances"
            if data.files:
                yield "the scans' typical size, spacing and intensity, rounded; nothing else of their headers"
            if data.dates:
                yield "the mean and variance of each date, and of its day of the year, weekday and hour"
        yield DISCLOSED[data.task_name].census
        yield "which sites share a label or category, as encrypted tokens that any site's kit can name"

    @property
    def noise_tag(self) -> bytes:
        """It changes whenever the site would draw its noise anew."""
        return b""

    def split(self, raw: RawData, held: RawData) -> tuple[RawData, RawData]:
        """The rows to train on and those held back, from the two as `Rows.of` has parted them."""
        return raw, held

    def survey(self, stage: str, raw: RawData, earlier: Mapping[str, Tally]) -> SurveyShares:
        own = stages.survey(stage, raw, self.job.data, earlier)
        return SurveyShares([Share.of(own.words)], lambda words: [Share.of(own.numbers(words))], own.bits)

    def conclude(self, tallies: Mapping[str, Tally]) -> Schema:
        return stages.conclude(tallies, self.job.data, blind=self.job.privacy.blind_server)

    def usable(self, raw: RawData, schema: Schema) -> RawData:
        """The rows as the schema can encode them."""
        return raw

    def warnings(self, schema: Schema, raw: RawData) -> Iterable[str]:
        return review(schema, raw)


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
            yield "with noise, the number of rows of each class by placeholder; no names or statistics"
        else:
            yield from (f"with noise, {CENSUS[name].what}" for name in names)
        if {"classes", "categories"} & set(names):
            yield "which sites have released which of those names, as tokens that any site's kit can read"

    @property
    def noise_tag(self) -> bytes:
        return self.releases.secret.branch("tag").key

    def split(self, raw: RawData, held: RawData) -> tuple[RawData, RawData]:
        """By the site's own secret, since `Rows.of` holds nothing back for such a job."""
        return units.split(raw, 0.0 if self.job.has_test else self.job.data.holdout, self.releases.secret)

    def survey(self, stage: str, raw: RawData, earlier: Mapping[str, Tally]) -> SurveyShares:
        return noisy.survey(stage, raw, self.job.data, earlier, self.releases.guarantee, self.releases.secret)

    def conclude(self, tallies: Mapping[str, Tally]) -> Schema:
        blind = self.job.privacy.blind_server
        return noisy.conclude(tallies, self.job.data, self.releases.guarantee, blind=blind)

    def usable(self, raw: RawData, schema: Schema) -> RawData:
        return units.fitted(raw, schema)

    def warnings(self, schema: Schema, raw: RawData) -> Iterable[str]:
        """Rare names are missing by design, and a fault in looking for them would be seen."""
        for reason in dict.fromkeys(schema.left_out.values()):
            names = listed(name for name, why in schema.left_out.items() if why == reason)
            yield f"Left out, as {printable(reason)}: {names}."
