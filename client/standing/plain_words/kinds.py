"""The words for the jobs in which a site trains nothing."""

from __future__ import annotations

from collections.abc import Iterator

from unskew.base.wording import joined
from unskew.client.standing.plain_words.asked import CHEATING, FOR_GOOD, NO_ROW, SERVER, Asked
from unskew.queries import disclosures
from unskew.sums.query import Disclosed, Query

SITE_SCORES = (
    "With under about ten sites, the server can work out how well the model does at each, though it is not"
    " told which site that is."
)
_FIT = "sums from which the strength of each link, and its uncertainty, are worked out"
_ANALYSES = {  # what it works out, and from what
    "describe": ("counts and averages that describe the people", "counts, averages and spreads, by group"),
    "kaplan-meier": (
        "how many people are still without an event as time goes by",
        "how many people had the event, and how many were still followed, in each step of time",
    ),
    "glm": ("how strongly each of some columns is linked to the outcome", _FIT),
    "cox": ("how strongly each of some columns is linked to how soon an event happens", _FIT),
}


class ExactStatistics(Asked):
    does = "works out statistics"

    @property
    def _name(self) -> str:
        assert self.job.analysis
        return self.job.analysis.name

    def aim(self) -> Iterator[str]:
        yield f"It works out {_ANALYSES[self._name][0]}, as if all sites' rows were in one table."

    def leaves(self) -> Iterator[str]:
        yield NO_ROW
        yield from dict.fromkeys(self._of_queries())
        if self.job.is_guarded:
            yield (
                "Not the smallest groups: a result is withheld unless five people, over all sites, are"
                " behind it."
            )

    def _in_short(self, sent: type[Disclosed]) -> str:
        if not issubclass(sent, Query):
            return super()._in_short(sent)
        return f"Exact figures: {_ANALYSES[self._name][1]}."

    def seen_by(self) -> Iterator[str]:
        own = ["which earlier analyses it was in", *["its columns' names"] * (self._name == "describe")]
        own += ["whether one of these columns is wholly empty here"] * (self._name != "describe")
        own += ["whether a column's unit or coding is odd here"] * self.job.is_guarded
        yield (
            f"{SERVER}: the figures of all sites added up. This site's part is scrambled (masked), so that"
            f" only the sum can be read. About this site alone, it also learns {joined(own)}."
            if self.is_summed
            else f"{SERVER}: all of it as this site's own, since no other site takes part."
        )
        yield from self._other_sites("the totals of all sites together, and the result", "figures")
        yield (
            "Everyone who may submit jobs to that server, and anyone to whom they or a site pass it on: the"
            " result."
        )

    def risks(self) -> Iterator[str]:
        job = self.job
        assert job.analysis
        if not job.is_guarded:
            yield "This job turns the guard off, so a figure may be that of one person."
        elif job.analysis.overlap:
            yield (
                "Its people may differ from an earlier analysis's by one to four, who could then be singled"
                " out."
            )
        else:
            yield (
                "The figures are exact. The job stops if its people differ from an earlier analysis's by one"
                " to four, but three or more analyses together could still single out a person."
            )
        yield from [SITE_SCORES] * bool(job.validation and job.validation.new_site)
        yield CHEATING
        yield from self._standing_alone()
        yield FOR_GOOD


class ModelScoring(Asked):
    does = "tests a finished model"
    columns = "The columns that the model was trained on, from among"

    @property
    def _fewest(self) -> int:
        return max(2, self.policy.min_sites)

    @property
    def is_summed(self) -> bool:
        return not 0 < len(self.sites) < self._fewest

    def aim(self) -> Iterator[str]:
        yield "It tests how well a finished prediction model works on this site's rows, and trains nothing."
        yield from self._code()

    def leaves(self) -> Iterator[str]:
        yield NO_ROW
        if self.is_summed:
            yield "Scores: counts of the model's right and wrong answers, or sums of its errors."
        if self.job.validation and self.job.validation.columns and self.is_summed:
            yield f"The same by {joined(self.job.validation.columns)}, for groups of twenty people or more."
        when = (
            "always, as the site was started to share them"
            if self.setup.share_scores
            else "only if you agree"
        )
        yield f"This site's own scores: {when}."

    def seen_by(self) -> Iterator[str]:
        pooled = "the scores of all sites added up" if self.is_summed else "no sum, as the sites are too few"
        yield f"{SERVER}: {pooled}; and this site's own scores, if it shares them."
        yield "Everyone who may submit jobs to that server: the same scores."
        yield "The other sites: nothing, unless they are given the result."

    def risks(self) -> Iterator[str]:
        yield (
            "Whoever submits the job chooses the model, and one made for the purpose could reveal facts about"
            " single people through its errors."
        )
        yield from [SITE_SCORES] * self.job.leaves_sites_out
        yield from self._standing_alone()
        yield FOR_GOOD

    def details(self) -> str:
        return disclosures.evaluation_page(self.job, self.hash, self.sites, self._fewest)


class LeftOut(Asked):
    does = "leaves this site out"
    takes_part = False

    def request(self, operator: str) -> str:
        return (
            f"{operator} wants to run a job at {self.others}, without this site, {self.setup.site}. It needs"
            " this site's consent all the same, since an earlier job was run with it."
        )

    def aim(self) -> Iterator[str]:
        yield "To approve is only to give that consent. This site takes no part, and its data is not read."

    def leaves(self) -> Iterator[str]:
        yield "Nothing from the data: only this site's signed consent."

    def seen_by(self) -> Iterator[str]:
        yield (
            "The coordinator's server and the sites in both jobs: the totals with this site, and those"
            " without it. The difference is what this site put into the earlier job."
        )

    def risks(self) -> Iterator[str]:
        yield (
            "This site's own counts, averages and updates in the earlier job are then no longer hidden in a"
            " sum."
        )
        yield (
            "Consent cannot be called back once the job has run, and also covers later jobs at the same"
            " sites."
        )
