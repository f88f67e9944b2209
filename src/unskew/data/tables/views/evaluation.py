"""Running an expression over a table's cells, one operation at a time.

Cells have no types, so each operation says what it needs of them. `age > 65` reads numbers and `sex = 'F'`
reads text, whatever the other rows hold.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import polars as pl
from sqlglot import exp

from unskew.base.text import printable
from unskew.data import expressions
from unskew.data.expressions import (
    ARITHMETIC,
    EQUALITIES,
    FUNCTIONS,
    LOGIC,
    ORDERINGS,
    PATTERNS,
    Kind,
    Node,
)
from unskew.data.names import class_key
from unskew.data.tables.views.operands import Operands, as_moments, mapped

Branch = tuple[str, pl.Series]  # what it is called, and which rows take it

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:]+)?")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_CONDITIONS = (*EQUALITIES, *ORDERINGS, *PATTERNS, *LOGIC, exp.Is)


def evaluate(text: str, operands: Operands, kind: Kind | None = None) -> tuple[pl.Series, list[Branch]]:
    """Each row's value, null where it is unknown; and the ways in which the expression treats rows apart.

    The branches follow from the text alone, so that every site has the same. A row that has no value because
    one of its cells is empty takes none.
    """
    tree, run = expressions.parse(text), _Run(operands)
    values = run.value(tree, kind or _value_kind([tree], "text"), run.repeated(True))
    has_gap = run.repeated(False)
    for name in expressions.columns_in(text):
        has_gap |= operands.has_gap(name)
    counts = values.is_not_null() | ~has_gap
    branches = [
        *run.branches,
        ("no value", values.is_null()),
        *[("the rows that it keeps", values)] * (kind == "truth"),
    ]
    return values, [(name, rows.fill_null(False) & counts) for name, rows in branches]


class _Run:
    """`reach` is always the rows whose result depends on the node."""

    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self.branches: list[Branch] = []

    def repeated(self, value: bool | float | str | None) -> pl.Series:
        return pl.repeat(value, len(self._operands), eager=True)

    def value(self, node: Node, kind: Kind, reach: pl.Series) -> pl.Series:
        node = node.unnest()
        if isinstance(node, exp.Column):
            return self._operands.column(node.name, kind)
        values = self._computed(node, kind, reach)
        if values.dtype.is_numeric():  # 0 / 0 and LN(-1) are unknown, as in SQL
            values = values.cast(pl.Float64)
            values = values.set(~values.is_finite().fill_null(True), None)
        if isinstance(node, _CONDITIONS) and kind != "truth":
            self._branch(f"{_shown(node)} holds", reach & values)
            self._branch(f"{_shown(node)} does not hold", reach & ~values)
        if isinstance(node, exp.Mul):
            self._branch(f"{_shown(node)} is not 0", reach & (values != 0))
        return self._operands.converted(values.alias(_shown(node)), kind)

    def _computed(self, node: Node, kind: Kind, reach: pl.Series) -> pl.Series:
        match node:
            case exp.Null():
                return self.repeated(None)
            case exp.Literal() | exp.Boolean():
                return self.repeated(float(node.this) if node.is_number else node.this)
            case exp.Case() | exp.If():
                return self._case(node, kind, reach)
            case exp.Anonymous():
                return self._function(node, kind, reach)
            case exp.Cast():
                return self._cast(node, reach)
            case exp.Extract():
                moments = as_moments(self.value(node.expression, "date", reach))
                return _sql(f"EXTRACT({node.name.upper()} FROM c0)", [moments])
        parts = list(node.iter_expressions())
        if isinstance(node, (*EQUALITIES, *ORDERINGS)):
            return self._compared(node, parts, reach)
        if isinstance(node, PATTERNS):
            like = exp.ILike(this=exp.column("c0"), expression=exp.Literal.string(node.expression.this))
            found = _sql(like.sql(), [self.value(node.this, "text", reach)])
            return ~found if node.args.get("negate") else found
        if isinstance(node, exp.Is):
            own = _kind(node.this) or "text" if isinstance(node.expression, exp.Null) else "truth"
            return _applied(node, [self.value(node.this, own, reach)])
        taken: Kind = (
            "truth" if isinstance(node, LOGIC) else "text" if isinstance(node, exp.DPipe) else "number"
        )
        return _applied(node, [self.value(part, taken, reach) for part in parts])

    def _compared(self, node: Node, parts: Sequence[Node], reach: pl.Series) -> pl.Series:
        """Text is compared as categories are: F is f, and 1 is 1.0."""
        is_order = isinstance(node, ORDERINGS)
        words = [part.this for part in parts if part.is_string]
        kind = _value_kind(parts, "number" if is_order else "text")
        if words and all(map(_ISO_DATE.fullmatch, words)):
            kind = "date"
        elif words and is_order and all(map(_NUMBER.fullmatch, words)):
            kind = "number"
        values = [self.value(part, kind, reach) for part in parts]
        return _applied(node, [mapped(each, class_key) for each in values] if kind == "text" else values)

    def _case(self, node: Node, kind: Kind, reach: pl.Series) -> pl.Series:
        arms, otherwise = _arms(node)
        kind, operands = _value_kind([*(result for _, result in arms), otherwise], kind), []
        for condition, result in arms:
            holds = self.value(condition, "truth", reach).fill_null(False)
            self._branch(f"WHEN {_shown(condition)}", reach & holds)
            operands += [holds, self.value(result, kind, reach & holds)]
            reach = reach & ~holds
        self._branch(f"the ELSE after {_shown(arms[-1][0])}", reach)
        whens = " ".join(f"WHEN c{at} THEN c{at + 1}" for at in range(0, len(operands), 2))
        return _sql(
            f"CASE {whens} ELSE c{len(operands)} END", [*operands, self.value(otherwise, kind, reach)]
        )

    def _function(self, node: exp.Anonymous, kind: Kind, reach: pl.Series) -> pl.Series:
        name, given = node.name.upper(), node.expressions
        if name == "NULLIF":
            same = exp.EQ(this=given[0].copy(), expression=given[1].copy())
            return self._case(exp.If(this=same, true=exp.Null(), false=given[0].copy()), kind, reach)
        kind, values, written = _value_kind(given, kind), list[pl.Series](), []
        for part, takes in zip(given, FUNCTIONS[name].takes, strict=False):
            if takes == "whole":
                written.append(str(part.to_py()))
            else:
                written.append(f"c{len(values)}")
                values.append(self.value(part, takes or kind, reach))
        result = _sql(f"{name}({', '.join(written)})", values)
        if name in ("COALESCE", "GREATEST", "LEAST"):
            for part, own in zip(given, values, strict=True):
                chosen = (own == result).fill_null(False)
                self._branch(f"{name} gives {_shown(part)}", reach & chosen)
                reach = reach & ~chosen
        return result

    def _cast(self, node: exp.Cast, reach: pl.Series) -> pl.Series:
        kind = expressions.cast_kind(node) or "text"
        values = self.value(node.this, kind, reach)
        if node.to.this in exp.DataType.INTEGER_TYPES or node.to.this == exp.DType.DATE:
            return values.abs().floor() * values.sign()
        return values

    def _branch(self, name: str, rows: pl.Series) -> None:
        self.branches.append((name, rows))


def _arms(node: Node) -> tuple[list[tuple[Node, Node]], Node]:
    """Each condition with its result, and the result if none holds."""
    if isinstance(node, exp.If):
        return [(node.this, node.args["true"])], node.args.get("false") or exp.Null()
    arms = [(arm.this, arm.args["true"]) for arm in node.args["ifs"]]
    if node.this:
        arms = [(exp.EQ(this=node.this.copy(), expression=when.copy()), result) for when, result in arms]
    return arms, node.args.get("default") or exp.Null()


def _kind(node: Node) -> Kind | None:
    """What a node gives; None if it passes cells on, to be read as whoever gets them needs."""
    match node := node.unnest():
        case exp.Column() | exp.Null():
            return None
        case exp.Cast():
            return expressions.cast_kind(node)
        case exp.Case() | exp.If():
            arms, otherwise = _arms(node)
            return _shared_kind([*(result for _, result in arms), otherwise])
        case exp.Anonymous():
            return FUNCTIONS[node.name.upper()].gives or _shared_kind(node.expressions)
    if node.is_number or isinstance(node, (*ARITHMETIC, exp.Extract)):
        return "number"
    return "text" if node.is_string or isinstance(node, exp.DPipe) else "truth"


def _shared_kind(nodes: Sequence[Node]) -> Kind | None:
    kinds = set(map(_kind, nodes))
    ranked: tuple[Kind, ...] = ("date", "number", "truth", "text")
    return next((kind for kind in ranked if kind in kinds), None)


def _value_kind(nodes: Sequence[Node], otherwise: Kind) -> Kind:
    """As values, true and false are 1 and 0."""
    kind = _shared_kind(nodes) or otherwise
    return "number" if kind == "truth" else kind


def _applied(node: Node, values: Sequence[pl.Series]) -> pl.Series:
    """The node's own operation, on these values in place of its first parts."""
    node = node.copy()
    for at, part in enumerate(list(node.iter_expressions())[: len(values)]):
        part.replace(exp.column(f"c{at}"))
    return _sql(node.sql(comments=False), values)


def _sql(text: str, values: Sequence[pl.Series]) -> pl.Series:
    frame = pl.DataFrame([each.alias(f"c{at}") for at, each in enumerate(values)])
    return frame.select(pl.sql_expr(text)).to_series()


def _shown(node: Node) -> str:
    return printable(node.sql(comments=False), 60)
