"""The [analysis] and [validation] tables of a job file."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

from unskew.analyses.terms import Term, parse_terms
from unskew.base.settings import Settings
from unskew.data.names import name_key
from unskew.data.spec import Text, Texts

MOST_TERMS = 100

_KEYS = {
    "describe": {"by"},
    "kaplan-meier": {"by"},
    "glm": {"family", "terms", "reference", "site_effects"},
    "cox": {"terms", "reference", "site_effects"},
}


class AnalysisSpec(Settings):
    """Statistics in place of a trained network."""

    name: Literal["describe", "kaplan-meier", "glm", "cox"] = Field(
        description="describe (Table 1), kaplan-meier, glm, or cox (stratified by site)."
    )
    by: Text | None = Field(None, description="describe, kaplan-meier: a column of groups.")
    family: Literal["binomial", "gaussian", "poisson"] | None = Field(
        None,
        description="glm: binomial (logistic), gaussian (linear) or poisson. Default: gaussian if data.task "
        "is regression, else binomial.",
    )
    terms: Texts = Field(
        (),
        max_length=MOST_TERMS,
        description="glm, cox: each is a column, `A:B` for a product, `A*B` for both and their product, or "
        "`spline(A)` for a restricted cubic spline with 4 knots; `spline(A, 5)` has 5.",
    )
    reference: dict[str, Text] = Field(
        default_factory=dict,
        description="glm, cox: by column, the level that the others are set against. Default: the commonest.",
    )
    site_effects: bool = Field(False, description="glm: an intercept for each site, which stays there.")
    overlap: bool = Field(
        False,
        description="Run on exactly these people, even if they differ from those of an earlier analysis by "
        "one to four. Each site's operator must then approve or accept this very job.",
    )

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        given = {key for key in self.model_fields_set - {"name", "overlap"} if getattr(self, key)}
        if spare := sorted(given - _KEYS[self.name]):
            raise ValueError(f"{self.name} has no `{spare[0]}`; remove it.")
        if self.is_fit and not self.parsed:
            raise ValueError(f'{self.name} needs `terms`, such as ["age", "sex"].')
        used = {name_key(name) for name in self.columns}
        if unused := [name for name in self.reference if name_key(name) not in used]:
            raise ValueError(f"`reference` names {unused[0]!r}, which is in no term.")
        curved = {name_key(factor.column) for term in self.parsed for factor in term if factor.knots}
        if both := [name for name in self.reference if name_key(name) in curved]:
            raise ValueError(f"{both[0]!r} has a spline, so it has no levels; take it out of `reference`.")
        return self

    @property
    def is_fit(self) -> bool:
        return self.name in ("glm", "cox")

    @property
    def is_survival(self) -> bool:
        return self.name in ("kaplan-meier", "cox")

    @property
    def parsed(self) -> tuple[Term, ...]:
        return parse_terms(self.terms)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that `by` and `terms` name, each once."""
        names = [*filter(None, [self.by]), *(factor.column for term in self.parsed for factor in term)]
        return tuple({name_key(name): name for name in names}.values())


class ValidationSpec(Settings):
    """How a model will do elsewhere, and for whom."""

    new_site: bool = Field(
        False,
        description="Score each site by a model that left it out, and pool the scores into the range that a "
        "new site can expect. It takes three sites of twenty people. A network or trees are trained up to "
        "five times more, which each site's operator must approve or accept.",
    )
    subgroups: Texts = Field(
        (),
        max_length=20,
        description="Columns within whose levels to score the model; a column of numbers is halved near its "
        "mean. `COLUMN=LEVEL` names one level, also of a column that the model does not use.",
    )

    @property
    def named(self) -> list[tuple[str, str]]:
        """Each of `subgroups` as its column and its level, which is empty for all."""
        return [
            (column.strip(), level.strip()) for column, _, level in (s.partition("=") for s in self.subgroups)
        ]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple({name_key(column): column for column, _ in self.named}.values())
