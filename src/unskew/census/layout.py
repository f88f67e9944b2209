"""The census's first stage: what kind of data the sites hold, and which columns of which type.

Every site has one vote, so that one odd site, however large, can't change the layout for the others.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, cast

from unskew.base.text import printable
from unskew.data.limits import MAX_COLUMNS, MAX_INPUTS, MAX_UNIT
from unskew.data.names import missing_numbers, name_key, nearest_name
from unskew.data.raw import REASONS, RawData, fingerprint
from unskew.data.schema import DTYPES, ZONES
from unskew.data.spec import DataSpec
from unskew.errors import InputError, RunError
from unskew.secagg.survey import Survey, Tally

if TYPE_CHECKING:
    from unskew.data.tables.table import Table

BALLOT = ("number", "category", "id", "text", "date", "unsure")
"""What a site can say of a column."""

LACKING = "most sites lack it"

_ORDERS = ("dmy", "mdy")
_FIXED = "fixed-scaling"
_DEPTHS: tuple[Literal[8, 16], ...] = (8, 16)


@dataclass(frozen=True)
class InputLayout:
    """`shape` is one sample's, and `scaled` says whether it is standardised. A table has the other fields."""

    shape: tuple[int, ...] = ()
    scaled: bool = False
    fixed_scaling: bool = False  # whether every site could have done without the census
    depth: Literal[8, 16] | None = None
    dtype: str | None = None
    label: str | None = None
    numbers: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    decimals: dict[str, str] = field(default_factory=dict)  # of the `numbers` whose mark any site knows
    units: dict[str, str] = field(default_factory=dict)  # likewise, the unit at most sites
    codes: dict[str, tuple[float, ...]] = field(default_factory=dict)  # that any site took for gaps
    dates: dict[str, str] = field(default_factory=dict)  # of `data.dates`, by name key: day or month first
    zones: dict[str, tuple[str, ...]] = field(
        default_factory=dict
    )  # likewise, all that the sites' times are in
    unheard_of: tuple[tuple[str, str], ...] = ()  # keys of the job, with a column that no site has

    @property
    def kind(self) -> Literal["table", "image", "array"]:
        return "table" if not self.shape else "image" if len(self.shape) == 3 else "array"

    def check(self, raw: RawData) -> None:
        """Tell a site that does not fit, before it adds anything to the totals."""
        ours = _form(raw)
        if ours != InputLayout(
            self.shape, self.scaled, dtype=self.dtype, label=self.label and name_key(self.label)
        ):
            raise InputError(
                f"{raw.name} holds {ours._described()}, but the federation has {self._described()}."
                + (" Set data.label." if ours.label and self.label else ""),
                public="its data is of another kind or shape than the other sites'",
            )
        if raw.kind == "table":
            cast("Table", raw).require_zones(self.zones)
        for key, name in self.unheard_of:
            problem = f"data.{key} names the column {name!r}, which no site has"
            raise InputError(f"{problem}; {nearest_name(name, cast('Table', raw).names)}", public=problem)

    def _described(self) -> str:
        if self.label:
            return f"a table with the label {printable(self.label)!r}"
        return f"{self.dtype or ('samples' if self.scaled else 'a Dataset')} of shape {list(self.shape)}"


def spoilt(problem: str) -> RunError:
    return RunError(
        f"The census is spoilt: {problem}. A site sent false numbers, and a private sum can't tell which.",
        public=f"the census is spoilt: {problem}",
    )


def has_fixed_scaling(raw: RawData, spec: DataSpec) -> bool:
    """Pixels whose classes the job lists. Some methods then skip the census, and all must scale alike."""
    return bool(spec.classes) and raw.is_bytes


def survey_layout(raw: RawData, spec: DataSpec) -> Survey:
    form = _form(raw)
    votes: dict[str, tuple[str, str | None]] = {}
    units: list[str] = []
    orders: dict[str, bool] = {}  # every site lists the same words, so that only the sum tells anything
    present = [0] * len(_named(spec))
    if raw.kind == "table":
        table = cast("Table", raw)
        form_word = f"table:{form.label or ''}"
        for name, role in table.roles.items():
            found = table.convention(name)
            votes[f"column:{name}"] = role, found.decimal if role in ("number", "unsure") else None
            units += [_prefix("unit", name) + found.unit] if found.unit and role == "number" else []
            units += [f"{_prefix('code', name)}{code:.15g}" for code in found.codes]
        for name in spec.dates:
            order = table.convention(name).date_order if table.find(name) else None
            orders |= {_order_word(name, each): each == order for each in _ORDERS}
            units += (
                [_prefix("zone", name) + zone for zone in table.convention(name).zones]
                if table.find(name)
                else []
            )
        present = [int(table.find(name) is not None) for _, name in _named(spec)]
    else:
        form_word = (
            f"{form.dtype or ('scaled' if form.scaled else 'dataset')}:{','.join(map(str, form.shape))}"
        )

    claims = [form_word, _FIXED] if has_fixed_scaling(raw, spec) else [form_word]
    claims += [f"depth:{raw.depth}"] if raw.depth else units
    choices, claimed = _choices(spec), {*claims, *filter(orders.get, orders)}

    def numbers(vocabulary: Sequence[str]) -> list[int]:
        ballots = list(present)
        for word in vocabulary:
            if word.startswith("column:"):
                ballots += [int(choice in votes.get(word, ())) for choice in choices]
            else:
                ballots.append(int(word in claimed))
        return ballots

    return Survey([*claims, *orders, *votes], numbers)


def _choices(spec: DataSpec) -> tuple[str, ...]:
    """A column's ballot also has its decimal mark, unless no conventions are kept."""
    return BALLOT if spec.verbatim else (*BALLOT, ".", ",")


def agreed_layout(tally: Tally, spec: DataSpec) -> InputLayout:
    named = _named(spec)
    choices = _choices(spec)
    widths = [len(choices) if word.startswith("column:") else 1 for word in tally.vocabulary]
    if len(tally.totals) != len(named) + sum(widths) or not all(
        0 <= n <= len(tally.roster) for n in tally.totals
    ):
        raise spoilt("a number of votes is impossible")
    totals = iter(tally.totals[len(named) :])
    votes = {word: [next(totals) for _ in range(n)] for word, n in zip(tally.vocabulary, widths, strict=True)}
    fixed = votes.pop(_FIXED, [0]) == [len(tally.roster)]
    depth = max((bits for bits in _DEPTHS if votes.pop(f"depth:{bits}", [0])[0]), default=None)
    units = {word: votes.pop(word)[0] for word in sorted(votes) if word.startswith("unit:")}
    dates = {name_key(name): _date_order(name, votes) for name in spec.dates}
    stated = [word for word in sorted(votes) if word.startswith(("zone:", "code:")) and votes.pop(word)[0]]
    zones = {name_key(name): _said_of("zone", name, stated, ZONES) for name in spec.dates}
    forms = {word: votes.pop(word)[0] for word in sorted(votes) if not word.startswith("column:")}
    winner = max(forms, key=forms.__getitem__, default="")
    kind, _, detail = winner.partition(":")
    if kind == "table" and (detail or spec.is_described):
        unheard_of = tuple(entry for entry, sites in zip(named, tally.totals, strict=False) if not sites)
        ballots = {word: dict(zip(choices, counts, strict=True)) for word, counts in votes.items()}
        layout = _table_layout(ballots, units, forms[winner])
        codes = {
            name: _said_of("code", name, stated, r"-?\d{1,10}(\.\d\d?)?") for name in layout.numbers if stated
        }
        return replace(
            layout,
            codes={name: missing_numbers(found) for name, found in codes.items()},
            label=detail or None,
            dates=dates,
            zones=zones,
            unheard_of=unheard_of,
        )
    sides = detail.split(",")
    dtype = kind if re.fullmatch(DTYPES, kind) else None
    if kind not in ("scaled", "dataset", dtype) or not all(side.isdecimal() for side in sides):
        raise spoilt("the sites' data is of no known kind")
    shape = tuple(map(int, sides))
    if not 0 < math.prod(shape) <= MAX_INPUTS or len(shape) > 8:
        raise spoilt("the shape of a sample is impossible")
    return InputLayout(
        shape, scaled=kind == "scaled", fixed_scaling=fixed, depth=None if fixed else depth, dtype=dtype
    )


def _table_layout(votes: dict[str, dict[str, int]], units: dict[str, int], sites: int) -> InputLayout:
    ballots: dict[str, Counter[str]] = defaultdict(Counter)
    spellings: dict[str, dict[str, int]] = defaultdict(dict)
    for word, counts in votes.items():
        name = word.removeprefix("column:")
        ballots[name_key(name)].update(counts)
        spellings[name_key(name)][name] = sum(counts[role] for role in BALLOT)
    ballots.pop("", None)
    verdicts = {
        max(sorted(spellings[key]), key=spellings[key].__getitem__): _verdict(ballots[key], sites)
        for key in sorted(ballots)
    }
    numbers = tuple(name for name, verdict in verdicts.items() if verdict == "number")
    categories = tuple(name for name, verdict in verdicts.items() if verdict == "category")
    if len(numbers) + len(categories) > MAX_COLUMNS:
        raise spoilt("there are more columns than any site may have")
    left_out = {name: why for name, why in verdicts.items() if why not in ("number", "category")}
    marks = {name: [mark for mark in ".," if ballots[name_key(name)][mark]] for name in numbers}
    decimals = {name: found[0] if len(found) == 1 else "both" for name, found in marks.items() if found}
    usual = {word[: word.rindex(":") + 1]: word for word in sorted(units, key=units.__getitem__)}
    in_units = {name: usual.get(_prefix("unit", name), "").rpartition(":")[2] for name in numbers}
    in_units = {name: unit for name, unit in in_units.items() if 0 < len(unit) <= MAX_UNIT}
    return InputLayout(
        numbers=numbers, categories=categories, left_out=left_out, decimals=decimals, units=in_units
    )


def _prefix(kind: str, column: str) -> str:
    return f"{kind}:{fingerprint(name_key(column).encode()):x}:"  # a long name would leave no room


def _said_of(kind: str, column: str, words: Sequence[str], pattern: str) -> tuple[str, ...]:
    """What any site has found in this column."""
    prefix = _prefix(kind, column)
    found = (word.removeprefix(prefix) for word in words if word.startswith(prefix))
    return tuple(each for each in found if re.fullmatch(pattern, each))[:200]


def _order_word(column: str, order: str) -> str:
    return f"order:{fingerprint(name_key(column).encode()):x}:{order}"


def _date_order(column: str, votes: dict[str, list[int]]) -> str:
    """Takes this column's words out of `votes`."""
    used = [order for order in _ORDERS if votes.pop(_order_word(column, order), [0])[0]]
    return used[0] if len(used) == 1 else "both" if used else "neither"


def _verdict(votes: Counter[str], sites: int) -> str:
    """ "number", "category", or the reason to leave the column out. A tie goes the more private way."""
    if 2 * (voters := sum(votes[role] for role in BALLOT)) <= sites:
        return LACKING if 2 * voters < sites else "half of the sites lack it"
    private = sum(votes[role] for role in REASONS)
    if private and private >= votes["number"] + votes["category"]:
        return REASONS[max(REASONS, key=votes.__getitem__)]
    return "number" if votes["number"] >= max(votes["category"], 1) else "category"


def _form(raw: RawData) -> InputLayout:
    if raw.kind == "table":
        return InputLayout(label=name_key(cast("Table", raw).label or "") or None)
    return InputLayout(raw.shape, scaled=raw.kind != "dataset" and not raw.dtype, dtype=raw.dtype)


def _named(spec: DataSpec) -> list[tuple[str, str]]:
    """The columns that the job mentions. A site may lack one, but if all do, it is a typing error."""
    keys = {"ignore": spec.ignore, "categorical": spec.categorical, "numeric": spec.numeric}
    keys["dates"] = spec.dates
    keys["missing"] = tuple(sorted(set(spec.missing) - {"*"}))
    return [(key, name) for key, names in keys.items() for name in names]
