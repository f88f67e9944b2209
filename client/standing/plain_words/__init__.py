"""What a job discloses (queries/disclosures.py), in the words of someone who does not program.

Each kind of job is one subclass of `Asked`.
"""

from __future__ import annotations

from contextlib import suppress

from unskew.client.policy import Policy
from unskew.client.standing.approvals import OfferedRun
from unskew.client.standing.plain_words.asked import Asked
from unskew.client.standing.plain_words.kinds import ExactStatistics, LeftOut, ModelScoring
from unskew.client.standing.plain_words.rules import rules
from unskew.client.standing.plain_words.training import ModelTraining
from unskew.client.standing.setup import Setup
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.job import offer_hash

__all__ = ["Asked", "asked_by", "rules"]


def asked_by(run: OfferedRun, setup: Setup, policy: Policy) -> Asked:
    if offer_hash(run.job, run.model) != run.hash:
        raise InputError(f"Job {run.key} can be shown once this site has heard from the server again.")
    job = Job.from_wire(run.job, setup.folder)
    with suppress(InputError):  # the page then says that it has not run that code
        job = job.with_plug_ins(policy.allow, setup.folder)
    kind: type[Asked] = ModelScoring if run.model else ExactStatistics if job.analysis else ModelTraining
    if run.leaves_out(setup.site):
        kind = LeftOut
    return kind(job, run.hash, run.sites, setup, policy)
