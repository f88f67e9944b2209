"""The census under `privacy.epsilon`: the same two encrypted sums, of noisy and bounded numbers.

The first stage is in `layout`. The second sums the class counts and the moments. Its one word is a hash of
the layout, so that a sum can only be completed by sites that mean the same by each number.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from unskew.base.text import listed, natural_key
from unskew.census.layout import spoilt
from unskew.data.limits import MAX_CATEGORIES, MAX_CLASSES, MAX_FEATURES, MAX_ROWS
from unskew.data.names import class_key, finding_last, missing_numbers, name_key, nearest_name
from unskew.data.raw import RawData
from unskew.data.schema import CategoryColumn, NumberColumn, Schema
from unskew.data.spec import DataSpec
from unskew.data.targets import TARGETS
from unskew.data.targets.regression import Quantity
from unskew.data.targets.target import Target
from unskew.dp import layout, sums
from unskew.dp.budget import Guarantee
from unskew.dp.layout import Form, PrivateLayout
from unskew.dp.noise import opened
from unskew.dp.units import one_row_each
from unskew.errors import BadMessage, Objection
from unskew.secagg.secret import Secret
from unskew.secagg.survey import Tally
from unskew.sums.share import Bounded, Share, SurveyShares

if TYPE_CHECKING:
    from unskew.data.tables.table import Table

_NUMERALS = 32  # that are tried as classes, at the least
_STANDS_OUT = 4.5  # deviations of the noise


class Unfit(Objection):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem[0].upper()}{problem[1:]}.", public=problem)


class TooSmall(Unfit):
    def __init__(self, problem: str) -> None:
        super().__init__(f"the data is too small for privacy.epsilon: {problem}")


def survey(
    stage: str,
    raw: RawData,
    spec: DataSpec,
    earlier: Mapping[str, Tally],
    guarantee: Guarantee,
    secret: Secret,
    *,
    pools: bool = False,
) -> SurveyShares:
    """This site's part in one stage. If it `pools`, numbered classes are judged by all sites' rows."""
    if guarantee.unit == "group":
        raw = raw.take(one_row_each(raw, "group", secret.branch("census")))
    if stage == "layout":
        return layout.survey(raw, spec)
    if "layout" not in earlier:
        raise BadMessage("the census has had no first stage")
    agreed = _checked(earlier["layout"], spec, guarantee, pools)
    classes = (*agreed.classes, *_numerals(agreed, spec, pools))
    if Form.of(raw, spec).essence != agreed.form.essence:
        raise Unfit("its data is of another kind or shape than the other sites', or has another label")
    if raw.kind == "table" and (lacking := _lacking(cast("Table", raw), agreed)):
        raise Unfit(f"it lacks the column {listed(lacking)}; add it with empty cells, or use data.ignore")
    fields = repr(agreed).removeprefix(type(agreed).__name__)  # the noise follows from these, so not the name
    word = hashlib.sha256(f"Layout{fields}".encode()).hexdigest()

    def moments(secret: Secret) -> sums.Floats:
        if raw.kind == "table":
            values = layout.column_values(cast("Table", raw), list(agreed.ranges))
        else:
            values = layout.channel_values(raw, secret) if agreed.ranges else np.zeros((len(raw), 0))
        return sums.moments(np.hstack([layout.target_values(raw, spec), values]), agreed.measured).ravel()

    def request(peers: bytes) -> bytes:
        return peers + word.encode()

    def numbers(vocabulary: Sequence[str]) -> list[Bounded]:
        if list(vocabulary) != [word]:
            raise BadMessage("the sites have concluded different things from the census's first stage")
        counts = Bounded("counts", lambda _: _counts(raw, classes), request)
        return [counts, Bounded(_scaling(agreed), moments, request)] if agreed.measured else [counts]

    return SurveyShares([Share.of([word], public=True)], numbers)


def _lacking(table: Table, agreed: PrivateLayout) -> list[str]:
    return [name for name in agreed.ranges | agreed.categories if table.find(name) not in table.features]


def _scaling(agreed: PrivateLayout) -> str:
    return "pixels" if agreed.form.bytes and not agreed.targets else "moments"


def _counts(raw: RawData, classes: Sequence[str]) -> sums.Floats:
    """The rows of each class, and last those of any other."""
    places, counts = {class_key(name): i for i, name in enumerate(classes)}, np.zeros(len(classes) + 1)
    for name, rows in raw.class_counts().items():
        if class_key(name) in places:
            counts[places[class_key(name)]] += rows
    counts[-1] = len(raw) - counts.sum()
    return counts


def _numerals(agreed: PrivateLayout, spec: DataSpec, pools: bool) -> list[str]:
    """Small whole numbers are no secret, so they are counted though no site has named them."""
    if not (pools and spec.finds_classes and all(name.isdecimal() for name in agreed.classes)):
        return []
    end = min(max(_NUMERALS, 2 * max(map(int, agreed.classes), default=0)), MAX_CLASSES)
    return [name for name in map(str, range(end)) if name not in agreed.classes]


def _too_few(found: int, guarantee: Guarantee) -> TooSmall:
    return TooSmall(
        f"no site has the {6 * guarantee.noise('classes'):,.0f} or so {guarantee.unit}s of a"
        f" {'second ' * found}class that it takes to name one. List them in data.classes"
    )


def _checked(tally: Tally, spec: DataSpec, guarantee: Guarantee, pools: bool) -> PrivateLayout:
    agreed = PrivateLayout.of(tally, spec, guarantee)
    if spec.finds_classes and len(agreed.classes) < 2 and not _numerals(agreed, spec, pools):
        raise _too_few(len(agreed.classes), guarantee)
    if len(agreed.targets) < agreed.form.targets:
        raise TooSmall("the target's range does not stand out. Give it in data.bounds")
    if len(agreed.classes) > MAX_CLASSES:
        raise spoilt("there are too many classes")
    if agreed.form.kind == "table":
        columns = [*agreed.ranges, *agreed.categories, *agreed.left_out]
        for key in ("categorical", "numeric", "bounds"):
            for name in set(getattr(spec, key)) - {"*", *spec.ignore, *spec.target_columns}:
                if name_key(name) not in map(name_key, columns):
                    raise Unfit(
                        f"data.{key} names {name!r}, which no site uses; {nearest_name(name, columns)}"
                    )
        if not (agreed.ranges or agreed.categories or spec.text):
            if spec.finds_classes and len(agreed.classes) < 2:
                raise _too_few(len(agreed.classes), guarantee)
            raise TooSmall("no column's range or categories stand out. Give ranges in data.bounds")
    return agreed


def _with_numerals(
    agreed: PrivateLayout, numerals: Sequence[str], counts: sums.Floats, noise: float
) -> tuple[PrivateLayout, sums.Floats]:
    """Those that stand out of the noise become classes, and the rest are taken for empty."""
    rows = dict(zip((*agreed.classes, *numerals), counts, strict=False))
    found = [name for name in numerals if rows[name] > _STANDS_OUT * noise]
    classes = tuple(sorted((*agreed.classes, *found), key=natural_key)) if found else agreed.classes
    return replace(agreed, classes=classes), np.array([*map(rows.__getitem__, classes), counts[-1]])


def _require_classes(counts: sums.Floats, noise: float, guarantee: Guarantee) -> None:
    """A model that lacked a class as common as its others would be wrong for all those rows."""
    if len(counts) < 3:
        raise _too_few(len(counts) - 1, guarantee)
    if counts[-1] > max(_STANDS_OUT * noise, counts[:-1].mean() / 2):
        raise TooSmall(
            f"about {counts[-1]:,.0f} {guarantee.unit}s are of classes that no site has enough of to name."
            " List the classes in data.classes"
        )


def conclude(
    tallies: Mapping[str, Tally], spec: DataSpec, guarantee: Guarantee, *, blind: bool, pools: bool = False
) -> Schema:
    """The schema, the same at every site. Its counts are noisy, and count units."""
    agreed, tally = _checked(tallies["layout"], spec, guarantee, pools), tallies["totals"]
    numerals, form, sites = _numerals(agreed, spec, pools), agreed.form, len(tally.roster)
    if len(tally.totals) != (cells := len(agreed.classes) + len(numerals) + 1) + 3 * len(agreed.measured):
        raise spoilt("it has the wrong number of totals")
    counts, noise = opened(tally.totals[:cells], "counts", guarantee, sites)
    agreed, counts = _with_numerals(agreed, numerals, counts, noise)
    if pools and spec.finds_classes:
        _require_classes(counts, noise, guarantee)
    # A count within the noise would pass for a very rare class, which training would then lift.
    known = dict(
        zip(agreed.classes, counts.clip(max(noise, 1), MAX_ROWS / cells).round().tolist(), strict=False)
    )
    others = min(max(counts[-1], noise, 1), MAX_ROWS) if counts[-1] > 3 * noise or not known else 0
    units = sum(known.values()) + others
    noisy, noise = opened(tally.totals[cells:], _scaling(agreed), guarantee, sites)
    found = sums.estimates(noisy.reshape(-1, 3), agreed.measured, units, noise)
    of_targets, found = found[: len(agreed.targets)], found[len(agreed.targets) :]
    fields: dict[str, Any] = _classes(agreed, tallies["layout"], hidden=blind and spec.finds_classes)
    if spec.finds_classes and spec.detect and not blind:
        fields["classes"] = finding_last(fields["classes"])
    fields["counts"] = tuple(int(known[name]) for name in fields["classes"]) or (round(units),)
    if not spec.has_classes:
        fields["target"] = _target(spec, of_targets, round(units), noise)
    fields["charged"] = (*agreed.charged, "counts", *[_scaling(agreed)] * bool(agreed.measured))
    if spec.text:
        return Schema(
            kind="table", text=spec.text, input_shape=(1,), label=spec.label_column or form.label, **fields
        )
    if form.kind == "table":
        columns = _columns(agreed, dict(zip(agreed.ranges, found, strict=True)), spec)
        if (width := sum(column.width for column in columns)) > MAX_FEATURES:
            raise Unfit(f"the columns come to more than {MAX_FEATURES:,} inputs; list some in data.ignore")
        fields |= {"columns": columns, "left_out": agreed.left_out, "label": spec.label_column or form.label}
        return Schema(kind="table", input_shape=(width,), **fields)
    return Schema(
        kind=form.kind,
        input_shape=form.shape,
        mean=tuple(each.mean for each in found),
        std=tuple(each.std for each in found),
        augment=spec.augment if form.kind == "image" else (),
        depth=form.depth,
        dtype=form.dtype,
        **fields,
    )


def _target(spec: DataSpec, found: Sequence[sums.Estimate], units: int, noise: float) -> Target:
    if spec.task_name == "regression":
        return Quantity(mean=found[0].mean, std=found[0].std)
    known = [max(2, round(units * (1 - each.gaps))) for each in found]
    positives = [
        round(min(max(each.mean * n, noise, 1), n - 1)) for each, n in zip(found, known, strict=True)
    ]
    return TARGETS[spec.task_name].concluded([*positives, *known], max(known, default=units), spec)


def _classes(agreed: PrivateLayout, tally: Tally, *, hidden: bool) -> dict[str, Any]:
    if not hidden:
        return {"classes": agreed.classes}
    pairs = sorted(zip(tally.placeholders, tally.vocabulary, strict=True), reverse=True)
    by_key = {class_key(word[6:]): placeholder for placeholder, word in pairs if word.startswith("class:")}
    classes = tuple(sorted(agreed.classes, key=lambda name: by_key[class_key(name)]))
    return {"classes": classes, "placeholders": tuple(by_key[class_key(name)] for name in classes)}


def _columns(
    agreed: PrivateLayout, found: Mapping[str, sums.Estimate], spec: DataSpec
) -> tuple[NumberColumn | CategoryColumn, ...]:
    """A column with both numbers and common words is what most of its cells are."""
    columns: list[NumberColumn | CategoryColumn] = []
    for name in sorted(agreed.ranges | agreed.categories, key=lambda name: natural_key(name_key(name))):
        if name in found and (name not in agreed.categories or found[name].gaps < 0.5):
            (mean, std, gaps), missing = found[name], missing_numbers(spec.missing_in(name))
            columns.append(
                NumberColumn(name=name, mean=mean, std=std, missing=missing, flag_missing=gaps > 0.01)
            )
        else:
            columns.append(CategoryColumn(name=name, categories=agreed.categories[name][:MAX_CATEGORIES]))
    return tuple(columns)
