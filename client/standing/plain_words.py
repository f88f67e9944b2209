"""What a job discloses (queries/disclosures.py), in the words of someone who does not program."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from unskew.base.text import listed, printable
from unskew.base.wording import joined
from unskew.client.policy import Policy
from unskew.job import Job, epsilon
from unskew.job.prospect import Prospect
from unskew.queries import disclosures

_AIMS = {
    "classification": "which group a person falls in",
    "multi-label": "which of several labels apply to a person",
    "regression": "a number for each person",
    "survival": "how soon an event happens to a person",
}
_ANALYSES = {
    "describe": "counts and averages that describe the people",
    "kaplan-meier": "how many people are still without an event as time goes by",
    "glm": "how strongly each of some columns goes with an outcome",
    "cox": "how strongly each of some columns goes with how soon an event happens",
}


@dataclass(frozen=True)
class Asked:
    """One run, as it would go at one site."""

    job: Job
    sites: tuple[str, ...]  # none, while the server has not said
    site: str
    policy: Policy
    scores_only: bool = False  # of a finished model
    shares_scores: bool = False  # whether the site then tells its own, unasked

    @property
    def others(self) -> str:
        names = [name for name in self.sites if name != self.site]
        return joined(names) if 0 < len(names) <= 30 else listed(names, 30)

    @property
    def is_summed(self) -> bool:
        """Whether the server gets this site's figures only within a sum over several sites."""
        if self.scores_only:
            return not 0 < len(self.sites) < max(2, self.policy.min_sites)
        return Prospect(self.job, sites=len(self.sites)).may_mask

    @cached_property
    def to_server(self) -> list[str]:
        return [] if self.scores_only else disclosures.to_server(self.job, sites=len(self.sites))

    @property
    def unusual(self) -> list[str]:
        """What the server learns beyond what it would under the default method, which the page describes."""
        usual = {
            key: Job.model_fields[key].get_default(call_default_factory=True) for key in ("method", "train")
        }
        model = self.job.model.model_copy(update={"train_embeddings": False})
        plain = self.job.model_copy(update=usual | {"model": model})
        known = disclosures.to_server(plain, sites=len(self.sites))
        return [line for line in self.to_server if line not in known]


def aim(asked: Asked) -> Iterator[str]:
    job = asked.job
    if asked.scores_only:
        yield "It tests how well a finished prediction model works on this site's rows, and trains nothing."
    elif job.analysis:
        yield f"It works out {_ANALYSES[job.analysis.name]}, as if all sites' rows were in one table."
    else:
        yield f"It trains a model that predicts {_AIMS.get(job.data.task_name, 'an outcome')}."
    if job.model.code:
        yield f"It runs program code at this site: the site's own copy of {joined(job.model.code)}."
    if job.model.hub:
        yield f"This site downloads {printable(job.model.name)} from huggingface.co, unless it has a copy."


def what_leaves(asked: Asked) -> Iterator[str]:
    yield "No row leaves: nobody's record is sent. Only figures worked out from the rows are."
    if asked.scores_only:
        if asked.is_summed:
            yield "Counts of the model's right and wrong answers, or sums of its errors."
        yield "This site's own scores" + (
            ", since the site was started to share them."
            if asked.shares_scores
            else ", only if you agree to that."
        )
        return
    yield (
        "Totals: the names of the columns, the outcomes and categories that occur and how often, and each"
        " column's average and spread."
    )
    if asked.job.analysis:
        yield "Exact counts and sums, for figures with five people or more behind them over all sites."
        return
    yield (
        "Updates, many times over: long lists of numbers that say how the model should change to fit this"
        " site's rows better."
    )
    yield "Scores: how well the model predicts, as counts of right and wrong answers or sums of errors."
    if asked.job.guarantee:
        yield "This site adds random noise to all of these before they leave."


def who_sees(asked: Asked) -> Iterator[str]:
    yield f"The coordinator's server, and whoever runs it: {' '.join(_server_sees(asked))}"
    if asked.scores_only:
        yield "The other sites: nothing. Those who submit jobs can download the scores that the server has."
        return
    if asked.job.analysis:
        yield "The other sites, and everyone who may submit jobs to that server: the totals and the result."
        return
    if len(asked.sites) == 2:
        yield (
            f"The other site, {asked.others}: the totals and the model. With only two sites it can subtract"
            " its own part, and is left with this site's own totals and updates."
        )
    elif len(asked.sites) != 1:
        yield (
            f"The other sites{asked.others and f' ({asked.others})'}: the totals and scores of all sites"
            " together, and the model as it learns. They do not get this site's own part."
        )
    yield (
        "Everyone who may submit jobs to that server, and whomever they or a site pass it on to: the finished"
        " model and its report, with the totals and scores."
    )


def _server_sees(asked: Asked) -> Iterator[str]:
    job = asked.job
    if asked.scores_only:
        yield "the scores of all sites added up." if asked.is_summed else "no sum, as the sites are too few."
        return
    if len(asked.sites) == 1:
        yield "all of it as this site's own, since no other site takes part."
        return
    if job.analysis:
        yield "the figures of all sites added up. This site's part is scrambled (masked)."
        yield "Of this site by name, it learns which earlier analyses it was in" + (
            ", and its columns' names." if job.analysis.name == "describe" else "."
        )
        return
    if asked.is_summed:
        yield "the totals, updates and scores of all sites added up."
        yield "This site's part is scrambled (masked), so that only the sum can be read."
    else:
        yield "this site's own updates, not mixed with any other site's; and all sites' totals added up."
    if job.privacy.blind_server:
        yield "It is not told the names of outcomes, or the columns' averages."
    own = ["how many rows it has"] * any("number of training rows" in line for line in asked.to_server)
    own += ["how well the model does here"] * (
        asked.policy.share_score and job.holds_back and not job.guarantee
    )
    if own:
        yield f"Of this site by name, it also learns {joined(own)}."


def risks(asked: Asked) -> Iterator[str]:
    if asked.scores_only:
        yield (
            "No noise is added. Whoever submits the job chooses the model, and one made for the purpose could"
            " reveal facts about single people through its errors."
        )
    elif asked.job.analysis:
        yield "The figures are exact. Several analyses of nearly the same people may together show one."
        yield "The server must be trusted to follow the rules. One that was tampered with could learn more."
    else:
        yield from _with_epsilon(asked) if asked.job.guarantee else _without_epsilon(asked)
    yield from _of_company(asked)
    yield "What has left cannot be called back. Refusing later stops only what has not yet been sent."


def _without_epsilon(asked: Asked) -> Iterator[str]:
    seen = "the sums" if asked.is_summed else "this site's own updates"
    yield f"No noise protects the rows. Someone who studies {seen} may be able to rebuild people's records."
    yield "Someone who already has a person's record may be able to tell that it was used."
    yield "The server must be trusted to follow the rules. One that was tampered with could learn more."


def _with_epsilon(asked: Asked) -> Iterator[str]:
    promise = asked.job.guarantee
    assert promise is not None
    sure = 100 * (1 + promise.delta * math.exp(-promise.epsilon)) / (1 + math.exp(-promise.epsilon))
    yield (
        "The noise sets a proven limit on what anyone can learn of one person, even a server that cheats, but"
        " the limit is not zero. Someone who knows all the other records, and guesses whether one more was"
        f" used, is right at most {min(sure, 100):.3g}% of the time; pure chance gives 50%."
    )
    if promise.unit == "row":
        yield "The limit is for one row. A person with several rows is protected less."
    if asked.is_summed:
        yield (
            f"Each site adds a share of the noise. The limit fails if more than {promise.colluders} of the"
            " other sites side with the server."
        )
    yield "What is true of many people, such as a link between age and a disease, is not hidden."
    yield from epsilon.cautions(promise)


def _of_company(asked: Asked) -> Iterator[str]:
    """How this site's part could come to stand alone."""
    if not asked.is_summed or 0 < len(asked.sites) < 3:
        return
    if not asked.job.guarantee:
        yield "If all the other sites work together, they can subtract their parts and see this site's."
    if asked.policy.min_sites < 3:
        yield (
            "This site's rules let the job go on with fewer than three sites. If it does, the one other site"
            " can subtract its part and see this site's."
        )
    if not (asked.scores_only or asked.job.analysis or asked.job.secure or asked.policy.rules.masked):
        yield (
            "If the server starts the job so that fewer than three sites are enough, it sees this site's own"
            " updates, unmasked. The rule `masked = true` in this site's policy would forbid that."
        )


def rules(policy: Policy) -> Iterator[str]:
    """A site's own, which hold for every job."""
    kept = policy.rules
    yield (
        "Each job waits for approval." if kept.approve else "A job that keeps to these rules starts unasked."
    )
    yield f"This site adds its part to a masked sum only if {policy.min_sites} sites or more are in it."
    yield (
        "Its updates leave only under a mask, so that the server can read only their sum with other sites'."
        if kept.masked
        else "A job may have it send its updates without a mask. The job's page then says so."
    )
    if kept.epsilon is None:
        yield "A job need not use differential privacy."
    else:
        yield (
            f"Every job must use differential privacy. Together they may spend ε = {kept.epsilon:g} and"
            f" δ = {kept.delta:g} for each {printable(kept.group or 'row')}."
        )
    yield f"Columns that no job may use: {listed(kept.never, len(kept.never)) or 'none are named'}."
    allowed = list(dict.fromkeys(policy.allow))
    yield f"Code that a job may run, and models that it may fetch: {listed(allowed, len(allowed)) or 'none'}."
