"""A method is a recipe: one part, or a chain of them, in each slot."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import Field, PrivateAttr, SerializeAsAny, ValidationInfo, field_validator, model_validator

from unskew.base.settings import Part, Settings, Slot, Unloaded, suggestion
from unskew.strategies.parts.corrections import CORRECTIONS, Correction, SharedMomentum
from unskew.strategies.parts.curricula import CURRICULA, Curriculum
from unskew.strategies.parts.loops import LOOPS, Epochs, Loop, Relay
from unskew.strategies.parts.objectives import OBJECTIVES, Objective, Replacement
from unskew.strategies.parts.optimizers import OPTIMIZERS, Extrapolation, Optimizer
from unskew.strategies.parts.weightings import WEIGHTINGS, ByRarity, Weighting
from unskew.strategies.presets import PRESETS
from unskew.strategies.robust.defence import Defence
from unskew.strategies.robust.preaggregators import PREAGGREGATORS, Pre
from unskew.strategies.robust.rules import RULES, Rule, Vetted

SLOTS: dict[str, Slot[Any]] = {
    "loop": LOOPS,
    "objective": OBJECTIVES,
    "curriculum": CURRICULA,
    "corrections": CORRECTIONS,
    "weighting": WEIGHTINGS,
    "pre": PREAGGREGATORS,
    "rule": RULES,
    "optimizer": OPTIMIZERS,
}
NEUTRAL: dict[str, Any] = {
    "loop": "epochs",
    "objective": [],
    "curriculum": "all",
    "corrections": [],
    "weighting": "uniform",
    "pre": [],
    "rule": "mean",
    "optimizer": "sgd",
}
CHAINS = ("objective", "corrections", "pre")


class Method(Settings):
    """How the sites learn together. `name` picks a preset; each other key replaces one of its parts.

    A part is given by name, or as a table with its `name` and settings. A table without a name changes the
    settings of the preset's own part. A validation's context holds the classes of the plug-ins, by name.
    """

    name: str = Field("auto", description="A preset; `unskew methods` lists them.")
    loop: SerializeAsAny[Loop] = Field(description="The shape of a round.")
    objective: tuple[SerializeAsAny[Objective], ...] = Field(description="Changes to the cross-entropy.")
    curriculum: SerializeAsAny[Curriculum] = Field(description="Which samples a local epoch uses.")
    corrections: tuple[SerializeAsAny[Correction], ...] = Field(description="Terms against local drift.")
    weighting: SerializeAsAny[Weighting] = Field(description="Each site's weight in a mean.")
    pre: tuple[SerializeAsAny[Pre], ...] = Field(description="Steps before the rule.")
    rule: SerializeAsAny[Rule] = Field(description="How the updates are combined.")
    optimizer: SerializeAsAny[Optimizer] = Field(description="How the result moves the global model.")
    tolerate: int = Field(
        0,
        ge=0,
        description="How many of a round's sites may lie. With no rule named: nnm and trimmed-mean.",
    )
    refit: bool = Field(False, description="End by solving for the last layer as pooled data would.")
    max_bytes: float | None = Field(None, gt=0, description="For auto: the most to send in all, both ways.")

    _given: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _from_preset(cls, table: Any, build: Callable[[Any], Method]) -> Method:
        table = {"name": table} if isinstance(table, str) else table
        if not isinstance(table, Mapping):
            return build(table)
        name = table.get("name", "auto")
        if not isinstance(name, str) or name not in PRESETS:
            raise ValueError(f"unknown method {name!r}; {suggestion(str(name), PRESETS)}")
        parts = recipe(_auto_start(table) if name == "auto" else PRESETS[name].parts, table)
        _refuse_strays(parts)
        method = build(parts)
        method._given = dict(table)
        if method.is_loaded:
            method._refuse_misfits()
            method._refuse_rivals()
        return method

    @field_validator(*SLOTS, mode="before")
    @classmethod
    def _parts(cls, value: Any, info: ValidationInfo) -> Any:
        slot, loaded = SLOTS[str(info.field_name)], info.context or {}
        if info.field_name not in CHAINS:
            return slot.parse_any(value, loaded)
        parts = tuple(slot.parse_any(item, loaded) for item in _as_list(value))
        if len({part.name for part in parts}) < len(parts):
            raise ValueError(f"name each {slot.noun} only once.")
        return parts

    def _refuse_misfits(self) -> None:
        used = {
            "curriculum": type(self.curriculum) is not Curriculum,
            "corrections": bool(self.corrections),
            "weighting": type(self.weighting) is not Weighting,
            "rule": not self.defence.is_mean or self.tolerate > 0,
            "optimizer": self.optimizer != Optimizer(),
        }
        if misfit := next((slot for slot in used if used[slot] and slot not in self.loop.slots), None):
            raise ValueError(f"the {self.loop.name} loop of {self.name} {_NO_PLACE[misfit]}")
        if used["weighting"] and not self.defence.is_mean:
            raise ValueError(
                f"the {self.weighting.name} weighting rests on what sites claim, which robust aggregation"
                ' ignores; use weighting = "uniform" (fedcm in place of fedwcm), or the plain mean.'
            )
        if self.tolerate and self.defence.is_mean:
            raise ValueError("the plain mean tolerates no liar; leave `rule` out or name a robust one.")
        if self.pre and isinstance(self.rule, Vetted):
            raise ValueError("the vetted rule compares the sites' own updates; leave `pre` out.")
        if self.max_bytes and self.name != "auto":
            raise ValueError(f"only auto fits itself to max_bytes; remove it, or use auto, not {self.name}.")
        if self.tolerate and self.refit:
            raise ValueError("refit's masked sums cannot be screened for liars; drop refit or tolerate.")
        adaptive = any(isinstance(c, SharedMomentum) and c.adaptive for c in self.corrections)
        if adaptive and not isinstance(self.weighting, ByRarity):
            raise ValueError(
                'adaptive momentum follows the rarity scores; set weighting = "rarity", or use fedcm.'
            )
        if isinstance(self.optimizer, Extrapolation) and not isinstance(self.loop, Epochs):
            raise ValueError(
                "extrapolation measures the spread of local epochs; use the epochs loop with it."
            )

    def _refuse_rivals(self) -> None:
        if len(rivals := [part.name for part in self.corrections if part.exclusive]) > 1:
            raise ValueError(f"{rivals[0]} and {rivals[1]} each assume the other is absent; keep one.")
        for part in self.corrections:
            if part.bypasses_rule and not self.defence.is_mean:
                raise ValueError(
                    f"the {part.name} correction would carry a liar's values past the rule; leave out `rule`,"
                    " `pre` and `tolerate`, or use another method."
                )
            if part.needs_loss and self.curriculum.watches_loss:
                raise ValueError(
                    f"{part.name} and an auto warm-up need different losses; make curriculum.warmup a number."
                )
        if (whole := self.replacement) and len(self.objective) > 1:
            raise ValueError(f"the {whole.name} objective replaces the whole loss; name no other beside it.")
        if whole and not isinstance(self.loop, Epochs | Relay):
            raise ValueError(f"the {whole.name} objective works through local epochs; use the epochs loop.")

    @property
    def replacement(self) -> Replacement | None:
        return next((part for part in self.objective if isinstance(part, Replacement)), None)

    def why_not_maskable(self) -> str | None:
        """Why the server needs single updates, which secure aggregation would hide."""
        if not self.loop.maskable:
            return f"the {self.loop.name} loop"
        if not self.defence.is_mean:
            return " with ".join(part.name for part in (*self.pre, self.rule))
        if isinstance(self.optimizer, Extrapolation):
            return "extrapolation"
        if self.replacement and self.replacement.memory_rows:
            return self.replacement.name
        return next((c.name for c in self.corrections if c.needs_single_updates), None)

    @property
    def defence(self) -> Defence:
        return Defence(self.pre, self.rule, self.tolerate)

    def parts(self) -> Iterator[tuple[str, Part]]:
        for slot in SLOTS:
            for part in _as_list(getattr(self, slot)):
                yield slot, part

    @property
    def plug_ins(self) -> dict[str, type[Part]]:
        return {part.name: type(part) for _, part in self.parts() if part.is_plug_in}

    @property
    def is_loaded(self) -> bool:
        return not any(isinstance(part, Unloaded) for _, part in self.parts())

    @property
    def has_liars(self) -> bool:
        """Whether it is meant to withstand some, which rules out every sum that one could bend."""
        return bool(self.tolerate) or not self.defence.is_mean

    def needs(self) -> set[str]:
        """Whether the method needs the census's "totals", and which fields of each site's profile."""
        own = {"totals"} if self.refit or self.name == "auto" else set()
        return own.union(self.loop.needs(), self.weighting.needs(), self.objective_needs())

    def objective_needs(self) -> set[str]:
        return {need for part in self.objective for need in part.needs()}

    def given(self) -> dict[str, Any]:
        """The keys that were written out, rather than taken from the preset."""
        written = {"name": self.name} | {key: _plain(value) for key, value in self._given.items()}
        if self.loop.is_reference:  # it has ignored some, which another preset may want
            return written
        return written | self.model_dump(include=written.keys() - SLOTS.keys())


_NO_PLACE = {
    "curriculum": "has no local epochs for a curriculum; use a method with the epochs loop, such as fedavg.",
    "corrections": "has no local steps to correct; use a method with the epochs loop, such as fedavg.",
    "weighting": "decides by itself how much a site counts; leave `weighting` out.",
    "rule": "has no comparable updates for `rule`, `pre` or `tolerate` to screen; use strata or wola.",
    "optimizer": "hands the model on, so there is no server step; leave `optimizer` out.",
}


def _auto_start(given: Mapping[str, Any]) -> dict[str, Any]:
    """What `auto` stands for until the census is in: the loop that the given parts call for."""
    if "loop" in given and _has_name(given["loop"]):
        return PRESETS["summed"].parts if _name_of(given["loop"]) in ("summed", "noised") else {}
    if any(_plain(given.get(slot, NEUTRAL[slot])) != NEUTRAL[slot] for slot in ("curriculum", "corrections")):
        return {"weighting": "size"}
    if _tolerates(given):
        return {"loop": "strata"} | ({} if "pre" in given else {"rule": "vetted"})
    if {"weighting", "rule", "pre"} & given.keys():
        return {"weighting": "size" if "weighting" in given else "uniform"}
    return PRESETS["summed"].parts


def recipe(preset: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The preset's parts with the given keys laid over them."""
    parts = NEUTRAL | dict(preset)
    if _name_of(parts["loop"]) in ("pooled", "alone"):
        given = {key: value for key, value in given.items() if key not in _NOT_FOR_YARDSTICKS}
    if _tolerates(given) and "rule" not in preset and not _has_name(given.get("rule", {})):
        parts |= {"pre": ["nnm"], "rule": "trimmed-mean"}
    table = parts | dict(given)
    for slot in SLOTS.keys() & given.keys():
        if not _has_name(given[slot]) and len(own := _as_list(parts[slot])) == 1:
            table[slot] = ({"name": own[0]} if isinstance(own[0], str) else own[0]) | given[slot]
    robust = table["pre"] or _name_of(table["rule"]) != "mean"
    loop = LOOPS.members.get(_name_of(table["loop"]))
    unweighted = robust or (loop is not None and "weighting" not in loop.slots)
    if unweighted and "weighting" not in given and table["weighting"] == "size":
        table["weighting"] = "uniform"
    return table


def _refuse_strays(table: Mapping[str, Any]) -> None:
    """Say where a part's setting goes, when it stands directly under [method]. (`lr` means train.lr.)"""
    for key in (key for key in table if key not in Method.model_fields and key != "lr"):
        for slot, known in SLOTS.items():
            for part in _as_list(table[slot]):
                if (kind := known.members.get(_name_of(part))) and key in kind.model_fields:
                    raise ValueError(f"{key} is a setting of {_name_of(part)}; write method.{slot}.{key}.")


_NOT_FOR_YARDSTICKS = {"loop", "curriculum", "corrections", "weighting", "pre", "rule", "tolerate", "refit"}


def _tolerates(given: Mapping[str, Any]) -> bool:
    try:
        return float(given.get("tolerate", 0)) > 0
    except (TypeError, ValueError, OverflowError):  # the field's own check reports it
        return False


def _has_name(value: object) -> bool:
    return not isinstance(value, Mapping) or "name" in value


def _name_of(part: Any) -> str:
    part = _plain(part)
    return str(part.get("name") if isinstance(part, Mapping) else part)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _plain(value: Any) -> Any:
    """Parts that were given as objects, as the tables a job file would hold."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.model_dump(mode="json", exclude_none=True) if isinstance(value, Part) else value
