"""One data set, cut into sites by the split that the job names."""

from __future__ import annotations

import logging

import numpy as np
from numpy.random import Generator

from unskew.base.rng import stream
from unskew.base.text import listed, printable
from unskew.data.raw import RawData
from unskew.errors import InputError
from unskew.job.simulation import DEFAULT_SITES, SimulationSpec
from unskew.simulation import splits
from unskew.simulation.corruptions import DEGREES_PER_DOMAIN, assign_domains, rotate
from unskew.simulation.labels import Banding, Numbering, distinct
from unskew.simulation.splits import Ints

log = logging.getLogger(__name__)

_BY_CLASS = ("dirichlet", "classes", "shards")


def partition(
    raw: RawData, classes: Numbering, spec: SimulationSpec, seed: int
) -> tuple[list[str], list[RawData]]:
    """The honest sites' names, not yet made safe, and their data."""
    if spec.chosen_split == "column":
        return _by_column(raw, spec)
    if spec.honest_sites < 1:
        raise InputError(
            f"The default of {DEFAULT_SITES} sites less {spec.attackers} attackers leaves no honest one. "
            f"Set simulation.sites, which includes the attackers, above {spec.attackers}."
        )
    if isinstance(classes, Banding) and len(classes) == 1 and spec.chosen_split in _BY_CLASS:
        raise InputError(
            f"The split {spec.chosen_split} skews the sites by class, and this task has no classes that"
            " unskew can see, so they would all be alike. List each site's own data in data.source, or name a"
            " table's column of sites with simulation.by."
        )
    y, rng = classes.of(raw), stream(seed, "split")
    by_person = spec.deal == "people" and raw.groups() is not None
    people = raw.people() if by_person else np.arange(len(raw))
    if by_person:  # people are dealt, each under the class of their first row
        used, y = np.unique(y[np.unique(people, return_index=True)[1]], return_inverse=True)
        classes = Numbering([classes.names[at] for at in used])
    if spec.chosen_split == "rotations":
        domain = assign_domains(y, _domains(spec), rng)
        rows = _by_domain(domain, spec, rng)
        raw = rotate(raw, domain[people])
    else:
        rows = _by_class(y, classes, spec, rng)
    if by_person:
        rows = [np.flatnonzero(np.isin(people, own)) for own in rows]
    return [f"site-{index}" for index in range(len(rows))], [raw.take(own) for own in rows]


def rotate_test(test: RawData, spec: SimulationSpec, seed: int) -> RawData:
    """The test set with every class spread evenly over all the domains."""
    y = Numbering(distinct([test.labels])).numbers(test.labels)
    return rotate(test, assign_domains(y, _domains(spec), stream(seed, "test domains")))


def require_site_count(spec: SimulationSpec, honest: int, what: str) -> None:
    """Refuse a `sites` that disagrees with the number that the data decides."""
    total = honest + spec.attackers
    if spec.sites not in (None, total):
        attackers = f" and {spec.attackers} attackers" if spec.attackers else ""
        raise InputError(
            f"simulation.sites is {spec.sites}, but {honest:,} {what}{attackers} make {total:,} sites. "
            f"Remove the key, or set it to {total}."
        )


def _by_class(y: Ints, classes: Numbering, spec: SimulationSpec, rng: Generator) -> list[Ints]:
    sites = spec.honest_sites
    match spec.chosen_split:
        case "iid":
            return splits.iid(y, sites, rng)
        case "classes":
            return splits.classes(y, sites, spec.classes_per_site or 2, rng, classes.names)
        case "shards":
            return splits.shards(y, sites, spec.shards_per_site or 2, rng)
    alpha = 0.5 if spec.alpha is None else spec.alpha
    if spec.chosen_split == "dirichlet" and spec.total_alpha is not None:
        alpha = spec.total_alpha / len(classes)
    if alpha == 0:
        return _one_class_each(y, classes, sites, rng)
    if spec.chosen_split == "dirichlet":
        return splits.dirichlet(y, sites, alpha, rng)
    return splits.dirichlet_unequal(y, sites, alpha, rng)


def _one_class_each(y: Ints, classes: Numbering, sites: int, rng: Generator) -> list[Ints]:
    if sites < len(classes):
        raise InputError(
            f"An alpha of 0 gives each site one class, so {len(classes)} classes need {len(classes)} honest "
            f"sites, and there are {sites}. Raise simulation.sites or the alpha."
        )
    return splits.classes(y, sites, 1, rng, classes.names)


def _domains(spec: SimulationSpec) -> int:
    if spec.domain_alpha is not None:
        return spec.domains or 6
    return spec.domains or min(6, spec.honest_sites * (spec.domains_per_site or 1))


def _by_domain(domain: Ints, spec: SimulationSpec, rng: Generator) -> list[Ints]:
    if spec.domain_alpha is not None:
        return splits.dirichlet_unequal(domain, spec.honest_sites, spec.domain_alpha, rng, "domain_alpha")
    names = [f"{DEGREES_PER_DOMAIN * index} degrees" for index in range(_domains(spec))]
    return splits.classes(domain, spec.honest_sites, spec.domains_per_site or 1, rng, names, "domains")


def _by_column(raw: RawData, spec: SimulationSpec) -> tuple[list[str], list[RawData]]:
    assert spec.by is not None
    column, by = raw.column(spec.by), printable(spec.by)
    values = Numbering([value for value in distinct([column]) if value])
    if len(values) < 2:
        raise InputError(
            f"Column {by!r} of {raw.name} holds only {listed(values.names) or 'blanks'}, so it cannot tell "
            "sites apart. Set simulation.by to a column with at least two values."
        )
    require_site_count(spec, len(values), f"values of {by!r}")
    owner = values.numbers(column)
    if blank := np.count_nonzero(owner < 0):
        log.warning("%s rows have no %r and go to no site.", f"{blank:,}", by)
    return list(values.names), [raw.take(rows) for rows in splits.rows_by(owner, len(values))]
