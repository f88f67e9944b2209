"""Which protection a job gets at a site: its guards, in order, and its kind of census."""

from __future__ import annotations

from typing import TYPE_CHECKING

from unskew.client.guards.analysis import NoDifferences
from unskew.client.guards.branches import PopulousBranches
from unskew.client.guards.consent import Explained, WithinPolicy
from unskew.client.guards.differential import Charged, DifferentialPrivacy
from unskew.client.guards.guard import Guard
from unskew.client.guards.left_out import AddsNothing
from unskew.client.guards.noise import NoiseGuard
from unskew.client.guards.people import FivePeople
from unskew.client.guards.tree_noise import TreeNoise
from unskew.queries.branches import counts_branches
from unskew.queries.census import ExactCensus, GuardedCensus, NoisyCensus

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData


def guards_of(site: SiteData) -> list[Guard]:
    job = site.job
    guards: list[Guard] = [WithinPolicy(site.policy, job), Explained(site.prospect), NoDifferences(site)]
    if job.guarantee:
        return [*guards, DifferentialPrivacy(site), Charged(site.policy, job, site.store)]
    if counts_branches(job):
        guards.append(PopulousBranches(site))
    if job.leaves_sites_out:
        guards.append(AddsNothing(site))
    if job.is_guarded:
        guards += [FivePeople(site), NoiseGuard(site), TreeNoise(site)]
    return guards


def census_of(site: SiteData) -> ExactCensus:
    job = site.job
    if GuardedCensus.is_for(job):
        return GuardedCensus(job, site.noise_secret, site.shared_secret, lambda: site.rows.held)
    return NoisyCensus(job, site.releases) if job.guarantee else ExactCensus(job)
