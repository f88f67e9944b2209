"""Which SQL expressions may run: those built wholly of parts that see one row and have no effect.

polars runs them, but it can't be the judge: it opens the files and addresses that a subquery names while it
is still parsing. So it only gets text that is written anew from a tree that has passed this list.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import ClassVar, Literal, NamedTuple

from sqlglot import exp
from sqlglot.dialects.dialect import Dialect
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.parser import Parser
from sqlglot.tokenizer_core import Token, TokenType

from unskew.base.text import listed, printable
from unskew.data.names import name_key

MAX_LENGTH = 10_000
MAX_DEPTH = 100

Kind = Literal["number", "date", "text", "truth"]
Node = exp.Expr


class Function(NamedTuple):
    """`takes` has each argument's kind, of which `least` are needed. With `gives` None, any one kind."""

    gives: Kind | None
    takes: tuple[Kind | Literal["whole"] | None, ...]
    least: int


_MANY = 100
_NUMBER: tuple[Kind, ...] = ("number",)
_TEXT: tuple[Kind, ...] = ("text",)
FUNCTIONS = {
    **dict.fromkeys(
        ("ABS", "CEIL", "EXP", "FLOOR", "LN", "LOG10", "LOG2", "SIGN", "SQRT"),
        Function("number", ("number",), 1),
    ),
    **dict.fromkeys(("POW", "POWER"), Function("number", ("number", "number"), 2)),
    "ROUND": Function("number", ("number", "whole"), 1),
    **dict.fromkeys(("GREATEST", "LEAST"), Function("number", _NUMBER * _MANY, 2)),
    "COALESCE": Function(None, (None,) * _MANY, 2),
    "NULLIF": Function(None, (None, None), 2),
    **dict.fromkeys(("LOWER", "TRIM", "UPPER"), Function("text", ("text",), 1)),
    **dict.fromkeys(("LEFT", "RIGHT"), Function("text", ("text", "whole"), 2)),
    **dict.fromkeys(("SUBSTR", "SUBSTRING"), Function("text", ("text", "whole", "whole"), 2)),
    "CONCAT": Function("text", _TEXT * _MANY, 2),
    "LENGTH": Function("number", ("text",), 1),
}
DATE_PARTS = ("YEAR", "QUARTER", "MONTH", "DAY", "DOY", "ISODOW", "HOUR")

ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.Neg)
EQUALITIES = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In)
ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
PATTERNS = (exp.Like, exp.ILike)
LOGIC = (exp.And, exp.Or, exp.Not)

_TWO = ("this", "expression")
_ALLOWED: dict[type[Node], tuple[str, ...]] = {  # each kind of node, and the fields that it may fill
    **dict.fromkeys((*ARITHMETIC, *EQUALITIES, *ORDERINGS, *LOGIC, exp.DPipe, exp.Extract), _TWO),
    **dict.fromkeys((*PATTERNS, exp.Is), _TWO),
    **dict.fromkeys((exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.Null), ("this",)),
    **dict.fromkeys((exp.Paren, exp.Var, exp.DataType), ("this",)),
    **dict.fromkeys((exp.Cast, exp.TryCast), ("this", "to")),
    exp.In: ("this", "expressions"),
    exp.Anonymous: ("this", "expressions"),
    exp.Between: ("this", "low", "high"),
    exp.Case: ("this", "ifs", "default"),
    exp.If: ("this", "true", "false"),
}


class _Parser(Parser):
    """Keeps each function under the name that was written, and its arguments in their order."""

    FUNCTIONS: ClassVar = {}
    FUNCTION_PARSERS: ClassVar = {
        name: Parser.FUNCTION_PARSERS[name] for name in ("CAST", "TRY_CAST", "EXTRACT")
    }


@lru_cache(256)
def parse(text: str) -> Node:
    """The tree, which must not be changed; ValueError for all that is not allowed."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it has over {MAX_LENGTH:,} characters; derive it in several steps")
    dialect = Dialect()
    try:
        trees = _Parser(dialect=dialect).parse_into(exp.Condition, _tokens(dialect, text), f"({text})")
    except (SqlglotError, RecursionError) as error:
        near = error.errors[0].get("highlight") if isinstance(error, ParseError) and error.errors else None
        raise ValueError(
            f"it is no SQL expression{f' (near {printable(near, 30)!r})' if near else ''}. Put text in "
            "'single quotes', and a column's name in \"double quotes\" if it has spaces or signs"
        ) from None
    if len(trees) != 1 or trees[0] is None:
        raise ValueError("it must be one SQL expression")
    for node in trees[0].walk():
        if problem := _problem(node):
            raise ValueError(problem)
    return trees[0]


def _tokens(dialect: Dialect, text: str) -> list[Token]:
    """Alter is German for age, and set, use and comment are as likely to be columns."""
    tokens = dialect.tokenize(f"({text}\n)")[1:-1]  # at the start, such a word would swallow the rest
    for token in tokens:
        if token.token_type in (*Parser.STATEMENT_PARSERS, *dialect.tokenizer_class.COMMANDS):
            token.token_type = TokenType.VAR
    return tokens


def columns_in(text: str) -> list[str]:
    return list(dict.fromkeys(column.name for column in parse(text).find_all(exp.Column, bfs=False)))


def in_order(derive: Mapping[str, str]) -> list[str]:
    """Each name after those that it reads, since a job's keys have no order. Its own name is the file's."""
    own = {name_key(name): name for name in sorted(derive)}
    reads = {
        name: sorted({own[key] for key in map(name_key, columns_in(derive[name])) if key in own} - {name})
        for name in own.values()
    }
    try:
        return list(TopologicalSorter(reads).static_order())
    except CycleError as error:
        raise ValueError(f"{listed(error.args[1][1:])} are derived from each other") from None


def cast_kind(node: exp.Cast) -> Kind | None:
    kinds: dict[Kind, set[exp.DType]] = {
        "number": exp.DataType.NUMERIC_TYPES,
        "text": exp.DataType.TEXT_TYPES,
        "date": {exp.DType.DATE, exp.DType.TIMESTAMP, exp.DType.DATETIME},
        "truth": {exp.DType.BOOLEAN},
    }
    return next((kind for kind, types in kinds.items() if node.to.this in types), None)


def _problem(node: Node) -> str | None:
    if node.depth > MAX_DEPTH:
        return f"it nests more than {MAX_DEPTH} deep; derive it in several steps"
    if isinstance(node, exp.Column) and node.table:
        return f'put the name "{printable(node.sql(), 60)}" in double quotes'
    if isinstance(node, exp.Interval):
        return "a date is a number of days here, so write `+ 30` for an interval"
    filled = {key for key, value in node.args.items() if value and isinstance(value, exp.Expr | list)}
    if type(node) not in _ALLOWED or not filled <= set(_ALLOWED[type(node)]) or not _is_sound(node):
        return (
            f"`{printable(node.sql(), 60)}` is not allowed. An expression sees one row at a time, and may "
            f"use arithmetic, comparisons, CASE, CAST, EXTRACT and {', '.join(sorted(FUNCTIONS))}"
        )
    return None


def _is_sound(node: Node) -> bool:
    match node:
        case exp.Anonymous():
            known, given = FUNCTIONS.get(node.name.upper()), node.expressions
            if not (known and isinstance(node.this, str) and known.least <= len(given) <= len(known.takes)):
                return False
            return all(each.is_int for each, kind in zip(given, known.takes, strict=False) if kind == "whole")
        case exp.Like() | exp.ILike():
            return bool(node.expression.is_string)
        case exp.Is():
            return isinstance(node.expression, exp.Null | exp.Boolean)
        case exp.In():
            return bool(node.expressions)
        case exp.Extract():
            return node.name.upper() in DATE_PARTS
        case exp.Cast():
            return cast_kind(node) is not None
        case exp.Var():
            return isinstance(node.parent, exp.Extract) and node.arg_key == "this"
    return True
