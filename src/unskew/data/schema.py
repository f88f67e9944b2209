"""What all sites agree on: the classes, and how a raw row becomes the model's input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from unskew.base.text import listed
from unskew.data.limits import MAX_CATEGORIES, MAX_CLASSES, MAX_COLUMNS, MAX_INPUTS, MAX_ROWS, MAX_UNIT
from unskew.data.names import class_key, name_key
from unskew.data.spec import DataSpec
from unskew.data.targets import AnyTarget
from unskew.data.targets.classification import Classes
from unskew.errors import BadMessage, InputError

if TYPE_CHECKING:
    from unskew.data.raw import RawData
    from unskew.data.samples import Samples

FORMAT = 1

Name = Annotated[str, Field(min_length=1, max_length=500)]
Spread = Annotated[float, Field(gt=0)]
ZONES = r"UTC|none|[+-]\d\d:\d\d"  # see `tables.times.zones`
DTYPES = r"bool|u?int(8|16|32|64)|float(16|32|64)"  # that both NumPy and torch have
# The cycles of a date. Each counts from 0; Monday is 0.
PERIODS = {"day of year": 365.25, "weekday": 7.0, "hour": 24.0}


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class NumberColumn(_Frozen):
    """One input, (value - mean) / std, which is 0 where the value is absent or one of `missing`.

    A column with values far beyond all others has a `limit`, at which the input is cut off on both sides.
    With `flag_missing` a second input follows it: 1 in those rows, and 0 in the others. `decimal` is
    the mark that the sites' files have in this column, and `unit` what their cells carry, such as kg or %.

    A column of dates has `date`, the order in which the sites write 01/02/2024, and its value is the
    moment, on the clocks of its `zones`. The columns that follow from it name it in `part_of`.
    """

    type: Literal["number"] = "number"
    name: Name
    mean: float
    std: Spread
    missing: tuple[float, ...] = ()
    flag_missing: bool = False
    limit: Spread | None = None
    decimal: Literal[".", ",", "both"] | None = None
    unit: str | None = Field(None, min_length=1, max_length=MAX_UNIT)
    date: Literal["dmy", "mdy", "both", "neither"] | None = None
    zones: tuple[Annotated[str, Field(pattern=f"^({ZONES})$")], ...] | None = Field(None, max_length=200)
    part_of: Name | None = None
    part: str | None = Field(None, pattern=f"^({'|'.join(PERIODS)})(, (sin|cos))?$")

    @property
    def width(self) -> int:
        return 1 + self.flag_missing


class CategoryColumn(_Frozen):
    """One input per category, 1 for the row's own. All are 0 where the value is absent or unseen.

    A value matches a category when `names.class_key` of the two is equal.
    """

    type: Literal["category"] = "category"
    name: Name
    categories: tuple[Name, ...] = Field(min_length=1, max_length=MAX_CATEGORIES)

    @property
    def width(self) -> int:
        return len(self.categories)


Column = Annotated[NumberColumn | CategoryColumn, Field(discriminator="type")]


class Files(_Frozen):
    """The columns of paths. Their channels come first in the input, and then one for each other input.

    A scan that `is_own` is standardised by its own mean and deviation. Scans are resampled to `spacing`, in
    millimetres. With none, an image is stretched to the input, or for segmentation left as it is.
    """

    names: tuple[Name, ...] = Field(min_length=1)
    channels: tuple[Annotated[int, Field(ge=1)], ...]
    is_own: tuple[bool, ...]
    spacing: tuple[Spread, ...] | None = None

    def fit(self, shape: tuple[int, ...], columns: Sequence[Column]) -> bool:
        is_whole = len(self.names) == len(self.channels) == len(self.is_own) and len(shape) in (3, 4)
        width = sum(self.channels) + sum(column.width for column in columns)
        return is_whole and shape[0] == width and len(self.spacing or shape[1:]) == len(shape) - 1


class Calibration(_Frozen):
    """Answers come from scale * outputs + shift. `fitted_on` is None if this only undoes training's lift.

    A survival model's `baseline` is the cumulative hazard at a risk of 1: at 0, and at the target's ends.
    A regression's `bend` comes first: an exponential's rate, and the outputs beyond which it runs straight.
    """

    scale: float = Field(1.0, ge=0.01, le=100)
    shift: tuple[Annotated[float, Field(ge=-200, le=200)], ...] = Field(max_length=MAX_CLASSES)
    fitted_on: Literal["validation", "held-back", "training"] | None = None
    threshold: float | None = Field(None, gt=0, lt=1)  # the user's, in place of the model's own
    baseline: tuple[Annotated[float, Field(ge=0, le=1e6)], ...] | None = Field(
        None, max_length=100, exclude_if=lambda baseline: baseline is None
    )
    bend: tuple[float, float, float] | None = Field(None, exclude_if=lambda bend: bend is None)

    @model_validator(mode="after")
    def _bends_within_reach(self) -> Self:
        rate, low, high = self.bend or (1, 0, 0)
        if not (rate and low <= high and abs(rate) * max(-low, high) < 50):
            raise ValueError("its bend is out of range")
        return self


class Schema(_Frozen):
    """The classes and the preprocessing of one federation.

    A table's input is its `columns`' inputs side by side, in that order; `left_out` gives the reason for
    each column that is not used. The input of an image [C, H, W] or an array [C, ...] is
    (x - mean[c]) / std[c], with x as stored: 0 to 255 for image files, which are first resized to H x W.
    NaN becomes 0. With no `mean`, as for a Dataset, x is used as it is: in `dtype` under `data.raw`,
    and else in float32. `depth` is the sites' greatest `RawData.depth`.

    The `target` of a classification follows from `classes` and `counts`, so it is not written. Any other
    task has one count: that of all rows. Only a finished model has a `calibration`.
    """

    format: Literal[1] = 1
    kind: Literal["table", "image", "array"]
    classes: tuple[Name, ...] = Field(max_length=MAX_CLASSES)
    counts: tuple[Annotated[int, Field(ge=0, le=MAX_ROWS)], ...] | None = None
    classes_per_site: Annotated[float, Field(ge=1, le=MAX_CLASSES)] | None = None  # in effect, on average
    input_shape: tuple[Annotated[int, Field(ge=1)], ...] = Field(min_length=1, max_length=8)
    label: Name | None = None
    text: Name | None = None  # the one column that a text model reads
    files: Files | None = None
    columns: tuple[Column, ...] = Field((), max_length=MAX_COLUMNS)
    left_out: dict[Name, Name] = Field(default_factory=dict)
    mean: tuple[float, ...] = ()
    std: tuple[Spread, ...] = ()
    limits: tuple[Spread | None, ...] | None = None  # for each channel, as a column's `limit`
    augment: tuple[Literal["flip", "crop"], ...] = ()
    placeholders: tuple[Name, ...] = ()
    is_blind: bool = False
    charged: tuple[Name, ...] | None = None  # the noisy releases that a private census was made from
    depth: Literal[8, 16] | None = None
    dtype: str | None = Field(None, pattern=f"^({DTYPES})$")

    target: AnyTarget = Field(
        default_factory=lambda fields: Classes(classes=fields.get("classes", ()), counts=fields["counts"]),
        exclude_if=lambda target: isinstance(target, Classes),
    )
    calibration: Calibration | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        n_classes = len(self.classes)
        has_columns = self.kind == "table" and not (self.is_blind or self.text)
        numbers = [column for column in self.columns if isinstance(column, NumberColumn)]
        dates = {name_key(column.name) for column in numbers if column.date}
        checks = {
            "classes do not suit the task": self.target.suits(self.classes),
            "classes repeat": len({class_key(name) for name in self.classes}) == n_classes,
            "counts do not match the classes": self.counts is None or len(self.counts) == (n_classes or 1),
            "counts are all zero": self.counts is None or any(self.counts),
            "placeholders do not match the classes": len(self.placeholders) in (0, n_classes),
            "input is too large": math.prod(self.input_shape) <= MAX_INPUTS,
            "image is not [C, H, W]": self.kind != "image" or len(self.input_shape) == 3,
            "scaling does not match the input": len(self.mean) == len(self.std) in (0, self.input_shape[0]),
            "limits do not match the scaling": self.limits is None or len(self.limits) == len(self.mean),
            "columns repeat": len({name_key(column.name) for column in self.columns}) == len(self.columns),
            "parts of dates have no date": all(
                bool(c.part) == bool(c.part_of) and (not c.part_of or name_key(c.part_of) in dates)
                for c in numbers
            ),
            "columns do not match the input": self.input_shape == (sum(c.width for c in self.columns),)
            if has_columns
            else self.files.fit(self.input_shape, self.columns) and bool(self.mean)
            if self.files
            else not self.columns,
        }
        if failed := [problem for problem, passed in checks.items() if not passed]:
            raise ValueError(f"its {failed[0]}")
        return self

    @property
    def task(self) -> str:
        return self.target.task

    def calibrated(self, calibration: Calibration | None) -> Schema:
        return self.model_copy(update={"calibration": calibration})

    @property
    def white(self) -> float:
        """Whether an image's pixels run to 255 or to 1, going by their statistics."""
        return 255.0 if self.depth or max(self.mean, default=0) + max(self.std, default=0) > 2 else 1.0

    @property
    def reach(self) -> list[float]:
        """`limits`, with infinity for none."""
        return [limit or math.inf for limit in self.limits or ()]

    @property
    def file_columns(self) -> tuple[Column, ...]:
        """The `columns` that a file must have: all but those that follow from a date."""
        return tuple(c for c in self.columns if not (isinstance(c, NumberColumn) and c.part))

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)

    @classmethod
    def from_json(cls, text: str | bytes) -> Schema:
        try:
            return cls.model_validate_json(text, strict=True)
        except ValidationError as error:
            first = error.errors()[0]
        if first["loc"] == ("format",):
            raise BadMessage(f"the schema is not in format {FORMAT}; upgrade unskew to read it")
        # Only our own words: pydantic's would quote what the peer sent.
        field = next((part for part in first["loc"] if part in cls.model_fields), None)
        problem = first["ctx"]["error"] if first["type"] == "value_error" else first["type"].replace("_", " ")
        raise BadMessage(f"the schema is malformed: {problem}" + (f" in `{field}`" if field else ""))

    def blinded(self) -> Schema:
        """What a blind server may know: the counts by placeholder, and the input's shape."""
        names = self.placeholders or tuple(f"class-{index}" for index in range(len(self.classes)))
        public = {
            "kind",
            "counts",
            "classes_per_site",
            "input_shape",
            "placeholders",
            "target",
            "charged",
            "dtype",
        }
        return Schema(**self.model_dump(include=public), classes=names, is_blind=True)

    def adopt(self, earlier: Schema) -> Schema:
        """An earlier run's classes and preprocessing, which its weights depend on, with our counts."""
        if earlier.is_blind or self.is_blind:
            raise InputError(
                "model.weights: going on from an earlier run needs its class names, which a blind server "
                "lacks. Use a site's folder of that run, and turn privacy.blind_server off."
            )
        if earlier.kind != self.kind:
            raise InputError(
                f"model.weights: the earlier run's data was of kind {earlier.kind}, and this is {self.kind}."
            )
        if not self.target.matches(earlier.target):
            raise InputError(
                f"model.weights: the earlier run was for {earlier.task}, with other targets than this job's. "
                "Start from that run's model.safetensors, which brings only the weights."
            )
        if bool(earlier.dtype) != bool(self.dtype):
            raise InputError(f"model.weights: set data.raw = {str(not self.dtype).lower()}, as in that run.")
        keys = dict.fromkeys(map(class_key, earlier.classes))
        if new := [name for name in self.classes if class_key(name) not in keys]:
            raise InputError(
                f"model.weights: the earlier run has no class {listed(new)}. Rename with data.relabel, or "
                "start from that run's model.safetensors, which brings no classes with it."
            )
        ours = dict(zip(map(class_key, self.classes), self.counts or (), strict=False))
        counts = tuple(ours.get(key, 0) for key in keys) if ours else self.counts
        own = {name_key(column.name): column for column in self.columns}
        return earlier._with(
            columns=[_as_written_in(own.get(name_key(column.name)), column) for column in earlier.columns],
            counts=counts,
            classes_per_site=self.classes_per_site,
            augment=self.augment,
            placeholders=(),
            calibration=None,
            charged=self.charged,
            depth=earlier.depth if self.depth else None,
        )

    def with_scaling(self, mean: Sequence[float], std: Sequence[float]) -> Schema:
        """Take the statistics that pretrained weights expect, given for pixels from 0 to 1."""
        if self.is_blind or self.kind != "image" or not self.mean or self.depth == 16:
            return self  # 16-bit scans seldom fill their range, so a photograph's scaling leaves them black
        channels = self.input_shape[0]

        def per_channel(values: Sequence[float]) -> tuple[float, ...]:
            fitted = values if len(values) == channels else [sum(values) / len(values)] * channels
            return tuple(self.white * value for value in fitted)

        return self._with(mean=per_channel(mean), std=per_channel(std))

    def encode(self, raw: RawData) -> Samples:
        """The model's inputs and targets for these rows; -1 for rows with no labels."""
        from unskew.data.samples import Samples

        if self.is_blind:
            raise InputError("A blind server's folder has no class names or scaling; use a site's folder.")
        if (raw.kind == "table") != (is_table := self.kind == "table" or bool(self.files)):
            wanted = "a table with named columns" if is_table else "images or arrays"
            raise InputError(f"{raw.name}: this model takes {wanted}.", public=f"its data is not {wanted}")
        return Samples.of(raw.inputs(self), self.target.of_rows(raw), self.augment)

    def _with(self, **changes: Any) -> Schema:
        return Schema.model_validate({**self.model_dump(), **changes})


def _as_written_in(ours: Column | None, earlier: Column) -> Column:
    """An earlier run's column, with the conventions of the sites that go on from it."""
    if not isinstance(earlier, NumberColumn):
        return earlier
    decimal, unit, date = (
        (ours.decimal, ours.unit, ours.date) if isinstance(ours, NumberColumn) else [None] * 3
    )
    if bool(date) != bool(earlier.date):
        raise InputError(
            f"model.weights: in the earlier run, {listed([earlier.name])} was {'not ' * bool(date)}in "
            "data.dates. Do the same here."
        )
    if unit and earlier.unit and unit != earlier.unit:
        raise InputError(
            f"model.weights: the earlier run has {listed([earlier.name])} in {listed([earlier.unit])}, "
            f"and the sites have it in {listed([unit])}. Convert that column."
        )
    zones = ours.zones if isinstance(ours, NumberColumn) else None
    if zones and earlier.zones and (zones == ("UTC",)) != (earlier.zones == ("UTC",)):
        raise InputError(
            f"model.weights: {listed([earlier.name])} is in UTC in only one of the two runs. Set "
            "data.time_zone."
        )
    return earlier.model_copy(update={"decimal": decimal, "unit": unit, "date": date, "zones": zones})


class TrainedSpec(DataSpec):
    """The keys for reading a trained model's input. What `trained` holds is not guessed again."""

    trained: Schema


def trained_columns(spec: DataSpec) -> dict[str, Column]:
    """By `name_key`; none while a model is still to be trained."""
    columns = spec.trained.file_columns if isinstance(spec, TrainedSpec) else ()
    return {name_key(column.name): column for column in columns}
