"""The [simulation] keys: how many sites there are, who holds what, and who lies."""

from __future__ import annotations

from typing import Any, Literal, Self, get_args

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from unskew.base.settings import Settings, suggestion
from unskew.strategies.robust.attacks import ATTACKS, Attack

Split = Literal["iid", "dirichlet", "dirichlet-unequal", "classes", "shards", "column", "rotations"]

DEFAULT_SITES = 10

# The splits that read each key. Given without `split`, a key implies the first of them.
READERS: dict[str, tuple[Split, ...]] = {
    "by": ("column",),
    "alpha": ("dirichlet", "dirichlet-unequal"),
    "total_alpha": ("dirichlet",),
    "classes_per_site": ("classes",),
    "shards_per_site": ("shards",),
    "domains": ("rotations",),
    "domains_per_site": ("rotations",),
    "domain_alpha": ("rotations",),
}


class SimulationSpec(Settings):
    """How a simulation deals one data set to its sites. `serve` ignores it."""

    sites: int | None = Field(
        None,
        ge=1,
        description="How many sites, attackers included. Default: 10, or one for each value of `by` "
        "or each file of `data.source`, plus the attackers.",
    )
    split: Split | None = Field(
        None,
        description="Who gets which rows: iid, dirichlet (equal sizes), dirichlet-unequal, classes, shards, "
        "column or rotations. Default: the split whose keys are given, else iid.",
    )
    alpha: float | None = Field(
        None,
        ge=0,
        description="Both Dirichlet splits: the concentration per class. Smaller is more skewed; "
        "0 gives each site one class. Default: 0.5.",
    )
    total_alpha: float | None = Field(
        None,
        ge=0,
        description="dirichlet: the concentration summed over the classes, as in Hsu et al. (2019), "
        "in place of `alpha`. With 10 classes, 1 here is `alpha` = 0.1.",
    )
    classes_per_site: int | None = Field(
        None, ge=1, description="classes: how many classes each site holds. Default: 2."
    )
    shards_per_site: int | None = Field(
        None, ge=1, description="shards: how many slices of the label-sorted rows each site gets. Default: 2."
    )
    by: str | None = Field(None, description="column: the table column whose values are the sites.")
    domains: int | None = Field(
        None,
        ge=1,
        le=24,
        description="rotations: how many domains; domain j is turned by 15 j degrees. "
        "Default: 6, or as many as the sites can hold.",
    )
    domains_per_site: int | None = Field(
        None, ge=1, description="rotations: how many domains each site holds. Default: 1."
    )
    domain_alpha: float | None = Field(
        None,
        gt=0,
        description="rotations: share each domain among the sites by a Dirichlet of this concentration, "
        "in place of `domains_per_site`.",
    )
    deal: Literal["people", "rows"] = Field(
        "people",
        description="Whether a person's rows all go to one site, or each its own way. Then a test set of "
        "other people is set aside first.",
    )
    long_tail: float = Field(
        1.0, gt=0, description="Thin the classes until the rarest is this share of the commonest; 1 is off."
    )
    label_noise: float = Field(0.0, ge=0, le=1, description="The chance that a training label is wrong.")
    label_noise_kind: Literal["symmetric", "pair"] = Field(
        "symmetric", description="What a wrong label becomes: any other class (symmetric) or the next (pair)."
    )
    feature_noise: float = Field(
        0.0,
        ge=0,
        description="Gaussian noise on arrays: none at the first site, rising evenly to this deviation, "
        "as a share of the range of the values, at the last.",
    )
    attackers: int = Field(
        0, ge=0, description="How many of the sites lie. They come last, with copies of honest sites' data."
    )
    attack: SerializeAsAny[Attack] = Field(
        default_factory=lambda: ATTACKS.parse("sign-flip"),
        description="What the attackers do: a name, or a table with a `name` and the attack's settings.",
    )
    false_counts: bool = Field(
        False, description="Attackers tell the census that all their rows are of the rarest class."
    )

    @property
    def chosen_split(self) -> Split:
        """`split`, or the one that the other keys imply."""
        return self.split or next(iter(self._fitting_splits()))

    @property
    def honest_sites(self) -> int:
        """How many sites share the data, where neither a column nor a list of files decides it."""
        return (self.sites or DEFAULT_SITES) - self.attackers

    def split_keys(self) -> list[str]:
        """The given keys that only some splits read."""
        return [key for key in READERS if getattr(self, key) is not None]

    def _fitting_splits(self) -> list[Split]:
        return [split for split in get_args(Split) if all(split in READERS[key] for key in self.split_keys())]

    @field_validator("attack", mode="before")
    @classmethod
    def _named_attack(cls, value: object) -> Attack:
        return ATTACKS.parse(value)

    @field_validator("split", mode="before")
    @classmethod
    def _known_split(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in get_args(Split):
            raise ValueError(f"unknown split {value!r}; {suggestion(value, get_args(Split))}")
        return value

    @field_validator("long_tail")
    @classmethod
    def _rarest_over_commonest(cls, value: float) -> float:
        if value > 1:
            raise ValueError(
                f"this is the rarest class over the commonest, at most 1; "
                f"for an imbalance of {value:g} to 1, write {1 / value:.3g}."
            )
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for one, other in (("alpha", "total_alpha"), ("domains_per_site", "domain_alpha")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"`{one}` and `{other}` set the same thing in two ways; keep one.")
        if self.split is None and not self._fitting_splits():
            keys = " and ".join(f"`{key}`" for key in self.split_keys())
            raise ValueError(f"{keys} belong to different splits; choose one with `split`.")
        if self.split == "column" and self.by is None:
            raise ValueError('split = "column" needs `by`, the column whose values are the sites.')
        if self.sites is not None and self.attackers >= self.sites:
            raise ValueError(
                f"`sites` includes the attackers, and {self.sites} sites less {self.attackers} attackers "
                "leaves no honest one; raise `sites` or lower `attackers`."
            )
        if self.false_counts and not self.attackers:
            raise ValueError("`false_counts` needs someone to report them; set `attackers` to 1 or more.")
        return self
