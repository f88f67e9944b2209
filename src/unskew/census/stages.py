"""What a site adds to the census's sums, and the schema that every site derives from the totals.

The first stage settles the layout (see `layout`). The second counts classes and categories, and adds up
moments. Its words are `class:NAME` and `N:VALUE`, for a value of the layout's Nth category column, and
`far N:REACH` for the Nth column of numbers, if a few values lie far beyond that distance from its median. Its
numbers are a count for each word, a count for each of `data.classes`, three for each `Moments`, and last
how many classes the site holds in effect. A task without classes has, in place of that last number, the
site's rows and its target's own sums.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from unskew.base.text import listed, natural_key
from unskew.census.layout import InputLayout, agreed_layout, has_fixed_scaling, spoilt, survey_layout
from unskew.data.labels import usual_spellings
from unskew.data.limits import MAX_CATEGORIES, MAX_CLASSES, MAX_FEATURES, MAX_NAME_BYTES, MAX_ROWS
from unskew.data.moments import Bulk, Moments
from unskew.data.names import class_key, finding_last, missing_numbers, name_key, tidy_value
from unskew.data.raw import RawData
from unskew.data.scans.layout import N_FACTS, input_fields
from unskew.data.schema import CategoryColumn, Column, NumberColumn, Schema
from unskew.data.spec import DataSpec
from unskew.data.tables.date_parts import parts_of
from unskew.data.targets import TARGETS
from unskew.data.targets.target import Target
from unskew.errors import InputError
from unskew.secagg.survey import MAX_WORDS, Survey, Tally, plain_tally

if TYPE_CHECKING:
    from unskew.data.tables.table import Table

STAGES = ("layout", "totals")

_FIXED_SCALING = (127.5, 64.0)  # roughly what photographs have
_FLAG_FROM = 0.01, 5  # a share of the rows, or so many; fewer gaps would leave a flag's weights untrained

LEAST_LIMIT = 8.0  # deviations


def survey(stage: str, raw: RawData, spec: DataSpec, earlier: Mapping[str, Tally]) -> Survey:
    """This site's part in one stage, or InputError if its data does not fit what was settled before."""
    if stage == "layout":
        return survey_layout(raw, spec)
    layout = agreed_layout(earlier["layout"], spec)
    raw = fitted(raw, layout, spec)
    named = {} if spec.classes or not spec.has_classes else raw.class_counts()
    counts = {f"class:{name}": rows for name, rows in named.items()}
    words, table = list(counts), cast("Table", raw)
    bulks = [_bulk(table, name, layout, spec) for name in layout.numbers]
    words += [f"far {index}:{own.reach:.1g}" for index, own in enumerate(bulks) if own.jump > 1]
    columns = (numbers_of(table, name, layout) for name in layout.numbers)
    moments = [*map(_moments_within, bulks, columns), *raw.moments()]
    for index, name in enumerate(layout.categories):
        words += [f"{index}:{value}" for value in table.shareable(name)]
        counts |= {f"{index}:{value}": rows for value, rows in table.value_counts(name).items()}
    if len(words) > MAX_WORDS:
        raise too_wide()
    classes = listed_classes(spec)
    declared = np.bincount(raw.class_indices(classes), minlength=len(classes)).tolist() if classes else []
    rest = [*declared, *(number for column in moments for number in column), *_of_targets(raw, spec)]
    return Survey(words, lambda vocabulary: [*(counts.get(word, 0) for word in vocabulary), *rest], bits=256)


def _bulk(table: Table, name: str, layout: InputLayout, spec: DataSpec) -> Bulk:
    """Of the whole file, since the rows that are held back will be scored. An analysis takes all as it is."""
    if spec.is_analysed or not spec.detects:
        return Bulk(0.0)
    return Bulk.of(numbers_of(replace(table, rows=slice(None), targets=None), name, layout))


def _moments_within(bulk: Bulk, values: NDArray[np.float64]) -> Moments:
    return Moments.of(np.where(np.abs(values - bulk.median) > bulk.reach, bulk.median, values))


def fitted(raw: RawData, layout: InputLayout, spec: DataSpec) -> RawData:
    """The rows, once they are found to have the layout's form, columns and units."""
    layout.check(raw)
    if raw.kind != "table":
        return raw
    table = cast("Table", raw)
    if spec.is_described:
        table = table.with_gaps_for({n: layout.units.get(n) for n in layout.numbers}, layout.categories)
    table.require([*layout.numbers, *layout.categories])
    table.require_units(layout.units)
    return table


def numbers_of(table: Table, name: str, layout: InputLayout) -> NDArray[np.float64]:
    """With NaN also for what any site has taken for the code of a gap."""
    values, codes = table.numbers(name), layout.codes.get(name)
    return np.where(np.isin(values, codes), np.nan, values) if codes else values


def listed_classes(spec: DataSpec) -> tuple[str, ...]:
    return spec.classes or () if spec.has_classes else ()


def _of_targets(raw: RawData, spec: DataSpec) -> list[int]:
    if spec.has_classes:
        return [variety(raw)]
    return [len(raw), *TARGETS[spec.task_name].sums(targets_of(raw, spec), spec)]


def targets_of(raw: RawData, spec: DataSpec) -> NDArray[Any]:
    if raw.target_values is None:
        raise InputError(
            f"{raw.name} has classes, and no targets for {spec.task_name}. Give a table, an .npz file or a "
            "Dataset that has them, or remove data.task.",
            public="its targets do not fit data.task",
        )
    return raw.target_values


def variety(raw: RawData) -> int:
    """In tenths, how many classes the site holds in effect: the exponential of its labels' entropy."""
    shares = np.array([rows for rows in raw.class_counts().values() if rows]) / len(raw)
    return round(10 * float(np.exp(-shares @ np.log(shares))))


def conclude(tallies: Mapping[str, Tally], spec: DataSpec, *, blind: bool) -> Schema:
    """The schema, the same at every site; RunError if no honest sites could have given these totals."""
    layout, tally = agreed_layout(tallies["layout"], spec), tallies["totals"]
    words, declared, moments, rest = _opened(tally, layout, spec)
    if spec.has_classes:
        counts = dict(zip(map(tidy_value, spec.classes or ()), declared, strict=True))
        found_counts = ordered(words["class"], spec) if layout.kind == "table" else merged(words["class"])
        fields = class_fields(counts or found_counts, rest[0], tally, spec, blind=blind)
    else:
        fields = {"classes": (), "counts": (rest[0],), "target": target_of(rest[1:], rest[0], spec)}
    if layout.kind != "table":
        return array_schema(layout, spec, fields, [(each.mean, each.std) for each in moments])
    rows, found = sum(fields["counts"]), dict[str, Column | str]()
    for index, (name, column) in enumerate(zip(layout.numbers, moments, strict=False)):
        found[name] = _limited(_exact_column(name, column, rows, spec, layout), words[f"far {index}"])
    for index, name in enumerate(layout.categories):
        found[name] = _category_column(name, merged(words.get(str(index), {})), rows)
    return table_schema(layout, spec, fields, found, moments[len(layout.numbers) :])


def array_schema(
    layout: InputLayout, spec: DataSpec, fields: dict[str, Any], scaling: Sequence[tuple[float, float]]
) -> Schema:
    """`fields` are the outcome's, and `scaling` has each channel's mean and deviation."""
    scaling = [_FIXED_SCALING] * layout.shape[0] if layout.fixed_scaling else scaling
    return Schema(
        kind=layout.kind,
        input_shape=layout.shape,
        mean=tuple(mean for mean, _ in scaling),
        std=tuple(std or 1.0 for _, std in scaling),
        augment=spec.augment if layout.kind == "image" else (),
        depth=layout.depth,
        dtype=layout.dtype,
        **fields,
    )


def table_schema(
    layout: InputLayout,
    spec: DataSpec,
    fields: dict[str, Any],
    found: Mapping[str, Column | str],
    scans: Sequence[Moments],
) -> Schema:
    """`found` has each column, or the reason to leave it out."""
    fields = fields | {"kind": "table"} | _columns(layout, found, spec)
    fields |= input_fields(scans, fields["columns"], spec) if spec.files else {}
    return Schema(label=spec.label_column or layout.label, **fields)


def class_fields(
    counts: Mapping[str, int], varieties: int, tally: Tally, spec: DataSpec, *, blind: bool
) -> dict[str, Any]:
    _check_classes(counts)
    fields: dict[str, Any] = {"classes": tuple(counts)}
    if blind and not spec.classes:
        placeholders = _placeholders(tally)
        fields["classes"] = tuple(sorted(counts, key=lambda name: placeholders[class_key(name)]))
        fields["placeholders"] = tuple(placeholders[class_key(name)] for name in fields["classes"])
    fields["counts"] = tuple(counts[name] for name in fields["classes"])
    fields["classes_per_site"] = float(min(max(varieties / (10 * len(tally.roster)), 1), len(counts)))
    return fields


def target_of(totals: Sequence[int], rows: int, spec: DataSpec) -> Target:
    if not 0 < rows <= MAX_ROWS:
        raise spoilt("the number of rows is zero or impossibly large")
    try:
        return TARGETS[spec.task_name].concluded(totals, rows, spec)
    except InputError:
        raise
    except (ValueError, OverflowError):
        raise spoilt("the sums of the targets are impossible") from None


def schema_without_census(raw: RawData, spec: DataSpec) -> Schema | None:
    """The schema when the job lists its classes and the data needs no statistics of its own."""
    if not listed_classes(spec) or not (has_fixed_scaling(raw, spec) or raw.kind == "dataset" or raw.dtype):
        return None
    kind, channels = InputLayout(raw.shape).kind, raw.shape[0] if raw.is_bytes else 0
    return Schema(
        kind=kind,
        classes=tuple(map(tidy_value, listed_classes(spec))),
        input_shape=raw.shape,
        mean=_FIXED_SCALING[:1] * channels,
        std=_FIXED_SCALING[1:] * channels,
        augment=spec.augment if kind == "image" else (),
        dtype=raw.dtype,
    )


def local_schema(raw: RawData, spec: DataSpec) -> Schema:
    """The schema of a federation of one."""
    return plain_schema([raw], spec)


def plain_schema(sites: Sequence[RawData], spec: DataSpec) -> Schema:
    """The census in clear, for sites' data that is all in one place."""
    tallies: dict[str, Tally] = {}
    for stage in STAGES:
        surveys = {str(index): survey(stage, raw, spec, tallies) for index, raw in enumerate(sites)}
        tallies[stage] = plain_tally(surveys)
    return conclude(tallies, spec, blind=False)


def _opened(
    tally: Tally, layout: InputLayout, spec: DataSpec
) -> tuple[dict[str, dict[str, int]], Sequence[int], list[Moments], Sequence[int]]:
    """The totals, checked: counts by prefix and word, the listed classes' counts, moments, and the rest."""
    n_words = len(tally.vocabulary)
    n_counts = n_words + len(listed_classes(spec))
    n_moments = layout.shape[0] if layout.scaled else len(layout.numbers) + N_FACTS * len(spec.files)
    rest = tally.totals[(end := n_counts + 3 * n_moments) :]
    if not rest or (spec.has_classes and len(rest) > 1):
        raise spoilt("it has the wrong number of totals")
    if not all(0 <= count <= MAX_ROWS for count in tally.totals[:n_counts]):
        raise spoilt("a count is negative or impossibly large")
    moments = [Moments(*tally.totals[at : at + 3]) for at in range(n_counts, end, 3)]
    if not all(column.possible for column in moments):
        raise spoilt("a variance or its number of values is negative")
    words: dict[str, dict[str, int]] = defaultdict(dict)
    for word, count in zip(tally.vocabulary, tally.totals, strict=False):
        prefix, _, value = word.partition(":")
        if not class_key(value) or len(value.encode()) > MAX_NAME_BYTES:
            raise spoilt("a name is empty or too long")
        words[prefix][value] = count
    return words, tally.totals[n_words:n_counts], moments, rest


def merged(rows_by_spelling: Mapping[str, int]) -> dict[str, int]:
    """Rows for each name, under its usual spelling and in natural order."""
    usual = usual_spellings(rows_by_spelling)
    rows: Counter[str] = Counter()
    for spelling, count in rows_by_spelling.items():
        rows[usual[class_key(spelling)]] += count
    return {name: rows[name] for name in sorted(rows, key=natural_key)}


def ordered(rows_by_spelling: Mapping[str, int], spec: DataSpec) -> dict[str, int]:
    """`merged`, for classes."""
    rows = merged(rows_by_spelling)
    return {name: rows[name] for name in finding_last(rows)} if spec.detect else rows


def _placeholders(tally: Tally) -> dict[str, str]:
    """By class key. A class with several spellings takes the first of their placeholders."""
    pairs = sorted(zip(tally.placeholders, tally.vocabulary, strict=True), reverse=True)
    return {class_key(word[6:]): placeholder for placeholder, word in pairs if word.startswith("class:")}


def _check_classes(counts: Mapping[str, int]) -> None:
    if not 0 < sum(counts.values()) <= MAX_ROWS:
        raise spoilt("the number of rows is zero or impossibly large")
    if len(counts) < 2:
        raise InputError(
            f"Every row has the label {listed(counts)}, so there is nothing to learn. Check data.label and "
            "data.relabel.",
            public="all sites together hold only one class",
        )
    if len(counts) > MAX_CLASSES:
        problem = f"the sites hold {len(counts):,} classes together, and the limit is {MAX_CLASSES:,}"
        raise InputError(f"Check data.label: {problem}.", public=problem)


def _columns(layout: InputLayout, found: Mapping[str, Column | str], spec: DataSpec) -> dict[str, Any]:
    if spec.text:
        return {"text": spec.text, "input_shape": (1,)}
    left_out = layout.left_out | {name: why for name, why in found.items() if isinstance(why, str)}
    parts = parts_of(spec.dates)  # nobody need be told that dates with no time have no hour
    left_out = {name: why for name, why in left_out.items() if name_key(name) not in parts}
    columns = [found[name] for name in sorted(found, key=lambda name: natural_key(name_key(name)))]
    used = tuple(column for column in columns if not isinstance(column, str))
    if not used and spec.is_analysed:
        return {"kind": "array", "left_out": left_out, "input_shape": (1,)}
    if not (used or spec.files):
        reasons = listed(f"{name} ({why})" for name, why in left_out.items())
        raise InputError(
            f"No column is left to learn from{': ' if reasons else ''}{reasons}. Check the sites' headers, "
            "or name columns in data.numeric, data.categorical or data.text.",
            public="the sites have no usable column in common",
        )
    if (width := sum(column.width for column in used)) > MAX_FEATURES:
        raise too_wide()
    return {"columns": used, "left_out": left_out, "input_shape": (width,)}


def _exact_column(
    name: str, moments: Moments, rows: int, spec: DataSpec, layout: InputLayout
) -> NumberColumn | str:
    """The column, or the reason to leave it out."""
    if moments.n > rows:
        raise spoilt("a column has more values than there are rows")
    if not moments.n:
        return "it is empty"
    share, count = _FLAG_FROM
    has_gaps = rows - moments.n >= min(share * rows, count if spec.detects else rows)
    return number_column(name, (moments.mean, moments.std), has_gaps, spec, layout) or "it is constant"


def _limited(column: NumberColumn | str, reaches: Iterable[str]) -> NumberColumn | str:
    if isinstance(column, str) or not (reach := max(missing_numbers(reaches), default=0)):
        return column
    return column.model_copy(update={"limit": float(f"{max(LEAST_LIMIT, 2 * reach / column.std):.1g}")})


def number_column(
    name: str, spread: tuple[float, float], has_gaps: bool, spec: DataSpec, layout: InputLayout
) -> NumberColumn | None:
    """From its mean and deviation; None if it is constant."""
    part_of, part = parts_of(spec.dates).get(name_key(name), (None, None))
    (mean, std), flag = spread, has_gaps and not part  # a date's own flag serves its parts
    if not (std or flag):
        return None
    scaling = {"mean": mean, "std": std or 1.0}
    gaps = {
        "missing": (*missing_numbers(spec.missing_in(name)), *layout.codes.get(name, ())),
        "flag_missing": flag,
    }
    written = {"decimal": layout.decimals.get(name), "unit": layout.units.get(name)}
    if (date := layout.dates.get(name_key(name))) or part:
        gaps["missing"], written = (), {"date": date, "part_of": part_of, "part": part}
        gaps["zones"] = layout.zones.get(name_key(name)) or None
    return NumberColumn.model_validate({"name": name, **scaling, **gaps, **written})


def _category_column(name: str, counts: Mapping[str, int], rows: int) -> CategoryColumn | str:
    if sum(counts.values()) > rows:
        raise spoilt("a column has more values than there are rows")
    if not counts:
        return "it is empty, or no value repeats"
    if len(counts) > MAX_CATEGORIES:
        return f"it has more than {MAX_CATEGORIES:,} categories"
    if max(counts.values()) == rows:
        return "it is constant"
    return CategoryColumn(name=name, categories=tuple(counts))


def too_wide() -> InputError:
    problem = f"the columns and their categories come to more than {MAX_FEATURES:,} inputs"
    return InputError(f"List some columns in data.ignore: {problem}.", public=problem)
