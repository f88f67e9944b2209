"""The language of `analysis.terms`. It is parsed here, and never evaluated as code.

    term    = product ("*" product)*      a * b is a, b and a:b
    product = factor (":" factor)*
    factor  = name | "spline(" name ["," knots] ")"

A name that holds one of these signs goes between backticks.
"""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from unskew.data.names import name_key

MOST_FACTORS = 3
USUAL_KNOTS = 4
KNOTS = range(3, 8)

_NAME = r"`[^`]+`|[^`:*(),]*[^`:*(),\s]"
_FACTOR = re.compile(
    rf"\s*(?:spline\(\s*(?P<curved>{_NAME})\s*(?:,\s*(?P<knots>[0-9]{{1,3}})\s*)?\)|(?P<plain>{_NAME}))"
    r"\s*(?P<sign>[:*]|\Z)"
)


class Factor(NamedTuple):
    """A column, as it is, or with `knots` as a restricted cubic spline."""

    column: str
    knots: int = 0

    def __str__(self) -> str:
        return f"spline({self.column})" if self.knots else self.column


Term = tuple[Factor, ...]


def title(term: Term) -> str:
    return ":".join(map(str, term))


def columns_of(term: Term) -> frozenset[str]:
    return frozenset(name_key(factor.column) for factor in term)


@lru_cache(16)
def parse_terms(texts: tuple[str, ...]) -> tuple[Term, ...]:
    """Each term once, with main effects before interactions. ValueError names a text that is no term."""
    found: dict[frozenset[tuple[str, int]], Term] = {}
    for text in texts:
        products = _products(text)
        if sum(map(len, products)) > MOST_FACTORS:
            raise ValueError(f"the term {text!r} has more than {MOST_FACTORS} columns")
        for size in range(1, len(products) + 1):
            for chosen in combinations(products, size):
                term = tuple(factor for product in chosen for factor in product)
                if len(columns_of(term)) < len(term):
                    raise ValueError(f"the term {text!r} has a column twice; for a curve, use spline(COLUMN)")
                found.setdefault(frozenset((name_key(f.column), f.knots) for f in term), term)
    return tuple(sorted(found.values(), key=len))


def _products(text: str) -> list[list[Factor]]:
    products: list[list[Factor]] = [[]]
    position = 0
    while match := _FACTOR.match(text, position):
        knots = int(match["knots"] or USUAL_KNOTS) if match["curved"] else 0
        if match["curved"] and knots not in KNOTS:
            raise ValueError(f"the spline in {text!r} needs {KNOTS[0]} to {KNOTS[-1]} knots")
        products[-1].append(Factor((match["curved"] or match["plain"]).strip("`"), knots))
        if not match["sign"]:
            return products
        products += [[]] * (match["sign"] == "*")
        position = match.end()
    raise ValueError(
        f"{text!r} is not a term. Write a column, A:B, A*B or spline(A); make any other in data.derive, and"
        " put a name with brackets or commas between backticks"
    )
