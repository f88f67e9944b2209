"""From a job to what each simulated site holds: long tail, split, label noise, feature shift, attackers."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unskew.base.rng import seed_for, stream
from unskew.base.text import listed, printable
from unskew.census.guarded.figures import People
from unskew.census.guarded.holding import Named
from unskew.data.holdout import hold_back
from unskew.data.names import class_key, name_key
from unskew.data.raw import RawData
from unskew.data.read import read_data, read_test
from unskew.data.spec import BUILT_IN
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.simulation import READERS, SimulationSpec
from unskew.secagg.blind.counts import FIVE
from unskew.simulation import corruptions
from unskew.simulation.frames import Frames, Reader
from unskew.simulation.labels import Banding, Numbering, numbering
from unskew.simulation.names import site_names, stems
from unskew.simulation.partition import partition, require_site_count, rotate_test

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dealt:
    """Honest sites come first, then the attackers. `leftover` counts rows that the split gave to nobody.

    `job` is the job to run on these sites: its `data.holdout` is 0 if `test` was set aside from their rows,
    and its `data.ignore` has the column that names them.
    """

    job: Job
    sites: dict[str, RawData]
    attackers: frozenset[str]
    test: RawData | None
    classes: tuple[str, ...]
    leftover: int
    bands: Banding | None = None  # which stand in for `classes`

    def holdings(self) -> dict[str, dict[str, int]]:
        """Each site's rows of every class, zeros included, by the labels that it trains on."""
        classes = self.bands or Numbering(self.classes)
        counts = {
            name: np.bincount(classes.of(raw), minlength=len(classes)).tolist()
            for name, raw in self.sites.items()
        }
        return {name: dict(zip(self.classes, row, strict=True)) for name, row in counts.items()}

    def stored_holdings(self) -> dict[str, dict[str, int]] | None:
        """For the run's folder, which names no undeclared class that the census might not."""
        job, holdings = self.job, self.holdings()
        if job.privacy.blind_server:
            return None
        if not job.hides_rare_names or self.bands or job.data.classes:
            return holdings
        people = Counter[str]()
        for own in (raw for name, raw in self.sites.items() if name not in self.attackers):
            people.update(label.people(People.of(own)) if (label := Named.label_of(own, job.data)) else {})
        shown = {name for name in self.classes if people[class_key(name)] >= FIVE or name.isdecimal()}
        return {site: {name: n for name, n in own.items() if name in shown} for site, own in holdings.items()}

    @property
    def is_as_found(self) -> bool:
        """Whether the sites are real ones, from files or a column of their own, and nothing was spoilt."""
        spec, source = self.job.simulation, self.job.data.source
        are_real = not isinstance(source, str) or spec.chosen_split == "column"
        return are_real and not (self.attackers or spec.label_noise)


def deal(job: Job, frames: Frames | None = None) -> Dealt:
    """The same job and seed always give the same rows, in the same order, to the same sites."""
    spec, paths = job.simulation, _sources(job)
    _warn_of_unused_keys(job)
    read: Reader = frames.read if frames else lambda path, data: read_data(path, data, allow=[path])
    paths, sources = _read(list(frames.frames) if frames else paths, job, read)
    if keys := _keys_for_site_column(sources[0], job):
        job = _with_data(job, **keys)
        sources = [read(paths[0], job.data)]
    test = read_test(job.data, allow=[job.data.test or ""]) if job.has_test else None
    if test is not None:
        _check_apart(test, sources)
    # A Dataset's rows are held back by their position, which a written split does not keep.
    if test is None and (_needs_clean_test(job, sources[0]) or sources[0].kind == "dataset"):
        sources, test = _set_test_aside(sources, job)
        job = job if test is None else _with_data(job, holdout=0.0)
    classes = numbering(sources, job.data)
    if spec.long_tail < 1:
        sources = _thin(sources, classes, job)

    if isinstance(job.data.source, tuple):
        wishes, honest = paths if frames else stems(paths), sources
    else:
        wishes, honest = partition(sources[0], classes, spec, job.seed)
        if test is not None and spec.chosen_split == "rotations":
            test = rotate_test(test, spec, job.seed)
    leftover = sum(map(len, sources)) - sum(map(len, honest))
    if leftover:
        log.info("The split leaves %s of %s rows to nobody.", f"{leftover:,}", f"{sum(map(len, sources)):,}")

    honest = _corrupt(honest, classes, job)
    names = site_names([*wishes, *_attacker_names(job, len(honest))])
    sites = dict(zip(names, [*honest, *_attackers_data(honest, classes, spec)], strict=True))
    bands = classes if isinstance(classes, Banding) else None
    return Dealt(job, sites, frozenset(names[len(honest) :]), test, classes.names, leftover, bands)


def _sources(job: Job) -> Sequence[str]:
    source = job.data.source
    if source is None:
        raise InputError(
            f"A simulation needs data.source: one of {', '.join(BUILT_IN)}, a path, or a list of paths."
        )
    if isinstance(source, str):
        return [source]
    seen: set[Path] = set()
    for path in source:
        if Path(path).resolve() in seen:
            raise InputError(f"data.source lists {printable(path)} twice; each site needs its own data.")
        seen.add(Path(path).resolve())
    require_site_count(job.simulation, len(source), "files in data.source")
    return source


def _read(paths: Sequence[str], job: Job, read: Reader) -> tuple[list[str], list[RawData]]:
    """The sources that have rows. A site without any is left out, as it would be of a real run."""
    found, empty = {}, []
    for path in paths:
        try:
            found[path] = read(path, job.data)
        except InputError as error:
            if error.public != "its data has no rows":
                raise
            empty.append(error)
    if not found:
        raise empty[0]
    if not any(map(len, found.values())):
        from unskew.data.tables.views.view import nobody_meets

        raise nobody_meets(listed(found))
    for reason in empty:
        log.warning("%s That site is left out.", reason)
    return list(found), list(found.values())


def _warn_of_unused_keys(job: Job) -> None:
    spec = job.simulation
    if isinstance(job.data.source, tuple):
        unused, reason = ["split"] * bool(spec.split) + spec.split_keys(), "each file is a site"
    else:
        unused = [key for key in spec.split_keys() if spec.chosen_split not in READERS[key]]
        reason = f"the split is {spec.chosen_split}"
    for key in unused:
        log.warning("simulation.%s has no effect, since %s.", key, reason)


def _with_data(job: Job, **keys: object) -> Job:
    table = job.to_table()
    return Job.from_table(table | {"data": table["data"] | keys}, job.folder).with_defaults(job.defaults)


def _keys_for_site_column(raw: RawData, job: Job) -> dict[str, object]:
    """`by` is no feature unasked, since a model that read it could serve no new site. Nor is it a person."""
    by = job.simulation.by
    if by is None or job.simulation.chosen_split != "column" or isinstance(job.data.source, tuple):
        return {}
    from unskew.data.tables.roles import declared_roles
    from unskew.data.tables.table import Table

    if not isinstance(raw, Table) or name_key(by) in (
        *declared_roles(job.data),
        *map(name_key, job.data.use),
    ):
        return {}
    keys: dict[str, object] = {"ignore": [*job.data.ignore, by]} if raw.find(by) in raw.features else {}
    return keys | ({"group": False} if raw.person == raw.find(by) and not job.data.group else {})


def _check_apart(test: RawData, sources: Sequence[RawData]) -> None:
    for raw in (raw for raw in sources if raw.groups() is not None):
        from unskew.data.tables.table import Table

        scored = test
        if isinstance(raw, Table) and isinstance(test, Table) and raw.person:  # which may not repeat there
            scored = replace(test, person=test.find(raw.person))
        own, theirs = raw.groups(), scored.groups()
        if own is not None and theirs is not None and (shared := len(np.intersect1d(own, theirs))):
            raise InputError(
                f"{shared:,} people are in both {test.name} and {raw.name}, so the score would flatter. Give "
                "data.test other people; or, if the two only number their people alike, other IDs."
            )


def _sites_are_given(job: Job) -> bool:
    return isinstance(job.data.source, tuple) or job.simulation.chosen_split == "column"


def _needs_clean_test(job: Job, raw: RawData) -> bool:
    """Whether rows kept back at the sites would be mislabelled, unbalanced, or trained on elsewhere."""
    spec = job.simulation
    return spec.label_noise > 0 or spec.long_tail < 1 or spec.attackers > 0 or _are_at_two_sites(job, raw)


def _are_at_two_sites(job: Job, raw: RawData) -> bool:
    """Whether the deal parts some person's rows."""
    if isinstance(job.data.source, tuple) or raw.groups() is None:
        return False
    if job.simulation.chosen_split != "column":
        return job.simulation.deal == "rows"
    people, sites = raw.people(), np.unique(raw.column(job.simulation.by or ""), return_inverse=True)[1]
    return len(np.unique(people * (sites.max() + 1) + sites)) > int(people.max()) + 1


def _set_test_aside(sources: list[RawData], job: Job) -> tuple[list[RawData], RawData | None]:
    if job.privacy.blind_server:
        log.warning("A blind server holds no test set: scores come from the sites' own rows, flaws and all.")
        return sources, None
    parts = [hold_back(raw, job.data.holdout, job.seed, "test") for raw in sources]
    held = [held for _, held in parts if len(held)]
    if not held:
        return sources, None
    log.info("Set %s rows aside as a clean test set before dealing.", f"{sum(map(len, held)):,}")
    return [kept for kept, _ in parts], RawData.concat(held)


def _thin(sources: list[RawData], classes: Numbering, job: Job) -> list[RawData]:
    """One long tail over all the sources together."""
    y = np.concatenate([classes.numbers(raw.labels) for raw in sources])
    keep = np.zeros(len(y), dtype=bool)
    keep[corruptions.long_tail(y, job.simulation.long_tail, stream(job.seed, "long tail"))] = True
    masks = np.split(keep, np.cumsum([len(raw) for raw in sources])[:-1])
    for raw, mask in zip(sources, masks, strict=True):
        if not mask.any():
            raise InputError(
                f"simulation.long_tail = {job.simulation.long_tail:g} keeps {keep.sum():,} of {len(y):,} "
                f"rows, and none of {raw.name}. Raise it, or leave that file out."
            )
    log.info("The long tail keeps %s of %s rows.", f"{keep.sum():,}", f"{len(y):,}")
    return [raw.take(np.flatnonzero(mask)) for raw, mask in zip(sources, masks, strict=True)]


def _corrupt(honest: list[RawData], classes: Numbering, job: Job) -> list[RawData]:
    spec = job.simulation
    if spec.label_noise:
        _check_label_noise(spec, len(classes))
    corrupted = []
    for index, raw in enumerate(honest):
        if spec.label_noise:
            rng = stream(job.seed, "label noise", index)
            y = corruptions.label_noise(
                classes.numbers(raw.labels), len(classes), spec.label_noise, spec.label_noise_kind, rng
            )
            raw = raw.with_labels(classes.named(y))
        if spec.feature_noise and index:
            deviation = spec.feature_noise * index / (len(honest) - 1)
            raw = raw.noisy(deviation, seed_for(job.seed, "feature noise", index))
        corrupted.append(raw)
    return corrupted


def _check_label_noise(spec: SimulationSpec, classes: int) -> None:
    if classes < 2:
        raise InputError("simulation.label_noise needs at least two classes, and the data has one.")
    limit = 0.5 if spec.label_noise_kind == "pair" else (classes - 1) / classes
    if spec.label_noise >= limit:
        log.warning(
            "At simulation.label_noise = %g the true label is not the commonest; that needs less than %g.",
            spec.label_noise,
            limit,
        )


def _attacker_names(job: Job, honest: int) -> list[str]:
    count = job.simulation.attackers
    if _sites_are_given(job):
        return [f"attacker-{index}" for index in range(count)]
    return [f"site-{honest + index}" for index in range(count)]


def _attackers_data(honest: list[RawData], classes: Numbering, spec: SimulationSpec) -> list[RawData]:
    copies = [honest[index % len(honest)] for index in range(spec.attackers)]
    if not spec.attack.flips_labels:
        return copies
    flipped = [corruptions.flip_labels(classes.numbers(raw.labels), len(classes)) for raw in copies]
    return [raw.with_labels(classes.named(y)) for raw, y in zip(copies, flipped, strict=True)]
