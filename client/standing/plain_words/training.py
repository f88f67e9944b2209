"""The words for a job that trains a model."""

from __future__ import annotations

import math
from collections.abc import Iterator

from unskew.base.wording import joined
from unskew.client.standing.plain_words.asked import CHEATING, FOR_GOOD, NO_ROW, SERVER, Asked
from unskew.client.standing.plain_words.kinds import SITE_SCORES
from unskew.dp.budget import Guarantee
from unskew.job import Job, epsilon
from unskew.queries import disclosures
from unskew.sums.query import Disclosed, Query

_AIMS = {
    "multi-label": "predicts which of several labels apply to a person",
    "survival": "predicts how soon an event happens to a person",
    "segmentation": "marks regions in images",
    "generation": "writes an answer to a text",
}
_BY_KIND = {
    "train": (
        "Updates: long lists of numbers, sent many times, that say how the model should change to fit this"
        " site's rows better."
    ),
    "evaluate": (
        "Scores: how well the model predicts, as counts of right and wrong answers or sums of errors."
    ),
}


class ModelTraining(Asked):
    does = "trains a model"

    def aim(self) -> Iterator[str]:
        aim = _AIMS.get(self.job.data.task_name, "predicts the outcome from the rest of a person's data")
        yield f"It trains a model, shared by the sites, that {aim}."
        yield from self._code()

    def leaves(self) -> Iterator[str]:
        yield NO_ROW
        # Updates without masks are no sum, and so no query.
        yield from sorted({*self._of_queries(), _BY_KIND["train"]}, key=_place)
        if self.job.guarantee:
            yield "Noise: this site adds random noise to all of these before they leave."
        elif self.job.is_guarded:
            yield (
                "Noise: this site adds random noise to every update, sized to defeat the known ways of"
                " rebuilding a record from it."
            )

    def _in_short(self, sent: type[Disclosed]) -> str:
        return (
            _BY_KIND.get(sent.kind.partition(".")[0], "")
            if issubclass(sent, Query)
            else super()._in_short(sent)
        )

    def seen_by(self) -> Iterator[str]:
        yield f"{SERVER}: {' '.join(self._server_sees())}"
        if unusual := self._unusual():
            yield f"Under this job's method, the server also learns: {'; '.join(unusual)}."
        yield from self._other_sites(
            "the totals and scores of all sites together, and the model as it learns", "totals and updates"
        )
        yield (
            "Everyone who may submit jobs to that server, and anyone to whom they or a site pass it on: the"
            " finished model and its report, with the totals and all that the server learns of the scores."
        )

    def _server_sees(self) -> Iterator[str]:
        job = self.job
        if len(self.sites) == 1:
            yield "all of it as this site's own, since no other site takes part."
            return
        if self.is_summed:
            yield "the totals, updates and scores of all sites added up."
            yield "This site's part is scrambled (masked), so that only the sum can be read."
        else:
            yield "this site's own updates, not mixed with any other site's; and all sites' totals added up."
        if job.privacy.blind_server:
            yield "It is not told the names of outcomes, or the columns' averages."
        own = ["how many rows it has"] * any(
            "number of training rows" in line for line in self._to_server(job)
        )
        if self.policy.share_score and job.holds_back and not job.guarantee:
            own.append("how well the model does here, and whether its answers are too low or too high")
        if not (job.guarantee or job.privacy.blind_server):
            own.append("whether a column's unit or coding is odd here")
        if own:
            yield f"About this site alone, it also learns {joined(own)}."

    def _to_server(self, job: Job) -> list[str]:
        return disclosures.to_server(job, sites=len(self.sites))

    def _unusual(self) -> list[str]:
        """What the server learns beyond what it would under the default method, which the rest describes."""
        usual = {key: getattr(Job.from_table({}), key) for key in ("method", "train")}
        model = self.job.model.model_copy(update={"train_embeddings": False})
        known = self._to_server(self.job.model_copy(update=usual | {"model": model}))
        return [line for line in self._to_server(self.job) if line not in known]

    def risks(self) -> Iterator[str]:
        promise = self.job.guarantee
        yield from self._with_epsilon(promise) if promise else self._without_epsilon()
        if self.job.leaves_sites_out:
            yield (
                "The model is trained up to five times more, each time without some of the sites. By"
                " comparing those trainings, the server can work out roughly what this site's rows together"
                " add. With three sites, only two then add their rows to a sum."
            )
            yield SITE_SCORES
        yield from self._standing_alone()
        if self.is_summed and not (self.prospect.masked or self.policy.rules.masked):
            yield (
                "If the server starts the job so that fewer than three sites are enough, it sees this site's"
                " own updates, unmasked. The rule masked = true in this site's policy would forbid that."
            )
        yield FOR_GOOD

    def _without_epsilon(self) -> Iterator[str]:
        if self.job.is_guarded:
            yield (
                "The noise is tested against known attacks, which is no proof, and it protects less with each"
                " job on the same rows. Several such jobs together, or a new attack, might rebuild a person's"
                " record."
            )
        else:
            yield (
                "This job turns the guard off, so no noise protects the rows. Whoever runs the server could"
                " rebuild people's records from the updates, and a rare value, such as a name, can end up in"
                " the model's files."
            )
        yield "Someone who already has a person's record may be able to tell that it was used."
        yield CHEATING

    def _with_epsilon(self, promise: Guarantee) -> Iterator[str]:
        sure = 100 * (1 + promise.delta * math.exp(-promise.epsilon)) / (1 + math.exp(-promise.epsilon))
        yield (
            "The noise sets a proven limit on what anyone can learn of one person, even a server that"
            " cheats, but the limit is not zero. Someone who knows all the other records, and guesses"
            f" whether one more was used, is right at most {min(sure, 100):.3g}% of the time; pure chance"
            " gives 50%."
        )
        if promise.unit == "row":
            yield "The limit is for one row. A person with several rows is protected less."
        if self.is_summed:
            yield (
                f"Each site adds a share of the noise. The limit fails if more than {promise.colluders} of"
                " the other sites side with the server."
            )
        yield "What is true of many people, such as a link between age and a disease, is not hidden."
        yield from epsilon.cautions(promise)


def _place(point: str) -> tuple[int, str]:
    order = ("Totals", "Updates", "Scores")
    return order.index(lead) if (lead := point.partition(":")[0]) in order else len(order), point
