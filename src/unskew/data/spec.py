"""The [data] table of a job file."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from unskew.base.settings import Settings
from unskew.data.limits import (
    MAX_CLASSES,
    MAX_COLUMNS,
    MAX_IMAGE_SIDE,
    MAX_MAGNITUDE,
    MAX_MASK_LABELS,
    MAX_NAME_BYTES,
)
from unskew.data.names import class_key, name_key

BUILT_IN = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100")
DEFAULT_COLLATE = "default"
SCALE_KEYS = ("verbatim", "image_bits")  # a model's scaling holds only under those that it was trained with
ADDRESS_BELONGS = "a database's address belongs in a site's data file; docs/site-data.md has an example"

_FACTORY = re.compile(r"(?P<module>[A-Za-z_][\w.]*|.+\.py):(?P<name>[A-Za-z_]\w*)")
_ADDRESS = re.compile(r"^[\w+:.-]{2,}://|\b(password|pwd) ?=", re.IGNORECASE)


def factory_of(source: str) -> tuple[str, str] | None:
    """The two halves of `module:factory` or `path/module.py:factory`; None for any other source."""
    match = _FACTORY.fullmatch(source)
    return (match["module"], match["name"]) if match else None


def is_address(source: str) -> bool:
    """Whether this names a server and no file. It may hold a password, so it is never shown."""
    return bool(_ADDRESS.search(source))


def is_zone(name: str) -> bool:
    import polars as pl

    try:
        return bool(name) and pl.Series([0], dtype=pl.Datetime).dt.convert_time_zone(name).dtype is not None
    except pl.exceptions.PolarsError:
        return False


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | Path) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _allowed(expression: str) -> str:
    from unskew.data.expressions import parse

    parse(expression)
    return expression


def _derivable(derive: dict[str, str]) -> dict[str, str]:
    for name, expression in derive.items():
        if not re.fullmatch(r"\w.*", name) or len(name.encode()) > MAX_NAME_BYTES:
            raise ValueError(f"{name!r} is no name for a column")
        try:
            _allowed(expression)
        except ValueError as error:
            raise ValueError(f"for {name!r}, {error}") from None
    if len(set(map(name_key, derive))) < len(derive):
        raise ValueError("it has a name twice")
    if derive:
        from unskew.data.expressions import in_order

        in_order(derive)
    return derive


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
Expression = Annotated[str, AfterValidator(_allowed)]
Expressions = Annotated[dict[str, Text], AfterValidator(_derivable)]


class DataSpec(Settings):
    """Where the data is, and how to read it."""

    source: Text | tuple[Text, ...] | None = Field(
        None,
        description=f"What a simulation trains on: {', '.join(BUILT_IN)}; a table, a site's data file, an "
        ".npz file or a folder of images; `module:factory` for a torch Dataset; or a list of paths, one per "
        "site.",
    )
    dataset: Text | None = Field(
        None, description="Which data set of a site's data file to read. Needed only if it has several."
    )
    derive: Expressions = Field(
        default_factory=dict,
        description="Tables: columns to work out, each by an SQL expression over one row, as in "
        '{ bmi = "kg / '
        '(m * m)" }.',
    )
    where: Expression | None = Field(
        None,
        description="Tables: the cohort, as an SQL condition on one row. It may use what `derive` makes.",
    )
    test: Text | None = Field(
        None,
        description="Test data that the server holds. Default: a built-in set's test split; with none, "
        "each site keeps back `holdout` of its data.",
    )
    holdout: float = Field(
        0.2, ge=0, lt=1, description="Share of each class that a site keeps back when there is no test data."
    )
    validation: float = Field(
        0.1, gt=0, lt=1, description="Share of the training rows kept back when something must be chosen."
    )
    classes: Texts | None = Field(
        None,
        min_length=2,
        max_length=MAX_CLASSES,
        description="The classes, in order. Default: the union of the sites' labels, in natural order; "
        "of two such as ill and well, the finding comes second.",
    )
    relabel: dict[str, Text] = Field(
        default_factory=dict, description='New names for labels; `"*"` stands for all that are not listed.'
    )
    task: (
        Literal[
            "classification", "regression", "survival", "multi-label", "segmentation", "generation", "custom"
        ]
        | None
    ) = Field(
        None,
        description="What is predicted: classification, regression, survival, multi-label, "
        "segmentation (`label` is a column of masks' paths), "
        "generation (`text` is the prompt and `label` the response), or custom "
        "for `model.loss` on targets of any shape. Default: "
        "survival if `time` is given, multi-label if `label` is a list, else classification.",
    )
    label: Text | tuple[Text, ...] | None = Field(
        None,
        description="Tables: the column to predict, or a list of columns of 0 and 1. Default: the one named "
        "label, class, target or y, or else the last, if it plainly is one.",
    )
    time: Text | None = Field(
        None,
        description="Tables: for survival, the column that says how long a row was followed. `label` is "
        "then the event: 1 happened, 0 censored.",
    )
    text: Text | None = Field(
        None,
        description="Tables: the column of text that an `hf:` model reads. No other column is then an input.",
    )
    files: Texts = Field(
        (),
        max_length=16,
        description="Tables: columns of paths, from the table's folder, to images, DICOM files or series, "
        "NIfTI, NRRD or .npy files. Other columns are then inputs only if `use` lists them.",
    )
    intensity: Literal["shared", "own"] | None = Field(
        None,
        description="With `files`: standardise all scans alike, or each by its own mean and deviation. "
        "Default: alike for photographs, CT and arrays, and else each by its own.",
    )
    columns: Texts | None = Field(
        None, min_length=2, max_length=MAX_COLUMNS, description="Tables: names for a file with no header."
    )
    use: Texts = Field(
        (), description="Tables: the only columns to learn from. Default: all that are usable."
    )
    ignore: Texts = Field((), description="Tables: columns to leave out.")
    differs: Texts = Field(
        (), description="Tables: columns that really differ between sites, so that no check refuses them."
    )
    categorical: Texts = Field(
        (),
        description="Tables: columns of numbers that stand for categories, or of text with so many values "
        "that it would be taken for IDs. Other text columns are found without being named.",
    )
    numeric: Texts = Field((), description="Tables: columns to use as numbers, though they look like IDs.")
    dates: Texts = Field(
        (),
        description="Tables: columns to use as dates or times. Each gives the moment itself, the day of the "
        "year, the weekday and the hour. Dates that are not listed are left out.",
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = Field(
        None, description="Tables: how to read 01/02/24 in a file whose other dates don't show it."
    )
    first_year: dict[str, Annotated[int, Field(ge=1100, le=2800)]] = Field(
        default_factory=dict,
        description='Tables: by column (`"*"` for all), the earliest year that two digits can mean. Default: '
        "1940, unless that puts a date in the future.",
    )
    time_zone: str | None = Field(
        None,
        description="Tables: the zone, such as Europe/Berlin, to which times that state an offset or are in "
        "UTC are converted. Default: the clock counts as written.",
    )
    missing: dict[str, Texts] = Field(
        default_factory=dict,
        description='Tables: values that mean "not measured", by column (`"*"` for all), beside the '
        "usual spellings.",
    )
    bounds: dict[str, tuple[float, float]] = Field(
        default_factory=dict,
        description='Public ranges of numbers, by column (`"*"` for all others, or for an array), as in '
        "{ age = [0, 110] }. With `privacy.epsilon` they save the budget that finding them takes.",
    )
    group: Annotated[Literal[False] | Text | None, Field(union_mode="left_to_right")] = Field(
        None,
        description="The column that says whose each row is, so that no split parts a person's rows; false "
        "if each row is another person. Default: an ID that repeats, or the `groups` of an .npz file or "
        "Dataset.",
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="Tables: the decimal mark. Default: found in each file."
    )
    encoding: str | None = Field(
        None, description="Tables: the encoding of text files that are not Unicode. Default: found, if sure."
    )
    sheet: Text | None = Field(
        None, description="Tables: the sheet of a workbook. Default: the only one that has the label."
    )
    verbatim: bool = Field(
        False,
        description="Take values as they are stored: a workbook's 90% is 0.9, 52kg and <0.5 are words, "
        "and a wrapped Dataset's labels stay numbers.",
    )
    detect: bool = Field(
        True,
        description="Tables: find what a file does not declare: long numbers that are IDs, numbers and dates "
        "that stand for a gap, durations, and time zones.",
    )
    raw: bool = Field(
        False,
        description="Arrays and Datasets: samples reach the model as they are stored, with the same shape "
        "and type and no scaling. For signals, token ids and volumes.",
    )
    collate: str | None = Field(
        None,
        max_length=200,
        description='With `model.step`: your own "module:function", which makes a batch of a list of a '
        f"Dataset's items. Default: \"{DEFAULT_COLLATE}\", which is torch's.",
    )
    image_size: int = Field(
        64,
        ge=4,
        le=MAX_IMAGE_SIDE,
        description="Image files: the side of the square they are resized to. Volumes: the longest side. "
        "Segmentation: the longest side of a patch, by default what suits the scans.",
    )
    image_bits: Literal[8, 16] = Field(16, description="Image files: the most bits of a channel to keep.")
    augment: Annotated[tuple[Literal["flip", "crop"], ...], BeforeValidator(_as_list)] = Field(
        (),
        description="Images: random changes while training. `flip` mirrors left and right; `crop` shifts "
        "by up to an eighth of the side.",
    )

    _row_by_row: bool = PrivateAttr(False)
    _analysis: str | None = PrivateAttr(None)

    @field_validator("source", "test", mode="before")
    @classmethod
    def _no_address(cls, source: Any) -> Any:
        if any(is_address(str(each)) for each in (source if isinstance(source, list | tuple) else [source])):
            raise ValueError(ADDRESS_BELONGS)
        return source

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, zone: str | None) -> str | None:
        if zone is not None and not is_zone(zone):
            raise ValueError(f"unknown time zone {zone!r}; try UTC, Europe/Berlin or America/New_York")
        return zone

    @field_validator("source", mode="before")
    @classmethod
    def _paths(cls, source: Any) -> Any:
        paths = source if isinstance(source, list | tuple) else [source]
        if source is not None and not (paths and all(isinstance(p, str | Path) and p for p in paths)):
            raise ValueError("give a built-in set's name, a path, or a list of paths, one per site")
        return source

    @field_validator("label", mode="before")
    @classmethod
    def _names(cls, label: Any) -> Any:
        names = label if isinstance(label, list | tuple) else [label]
        if label is not None and not all(isinstance(_as_text(name), str) for name in names):
            raise ValueError("give a column's name, or a list of names")
        return label

    @field_validator("augment", mode="before")
    @classmethod
    def _switch(cls, augment: Any) -> Any:
        return (("flip", "crop") if augment else ()) if isinstance(augment, bool) else augment

    @field_validator("collate")
    @classmethod
    def _function(cls, name: str | None) -> str | None:
        if name not in (None, DEFAULT_COLLATE) and not re.fullmatch(r"\w+(\.\w+)*(?<!\.py):\w+", name or ""):
            raise ValueError('for the function collate in net.py beside the job, write "net:collate"')
        return name

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            if encoding is not None:
                "".encode(codecs.lookup(encoding).name)
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}; try cp1252, cp1251 or shift-jis") from None
        return encoding

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        for key, names, same in (
            ("classes", self.classes, class_key),
            ("columns", self.columns, name_key),
            ("dates", self.dates, name_key),
            ("use", self.use, name_key),
        ):
            seen: set[str] = set()
            for name in names or ():
                if not same(name) or same(name) in seen:
                    raise ValueError(f"`{key}` has {name!r} twice or empty; give each its own name")
                seen.add(same(name))
        others = {name_key(name) for name in (*self.ignore, self.group or "")}
        if unused := [name for name in self.target_columns if name_key(name) in others]:
            role = "time" if unused[0] == self.time else "label"
            raise ValueError(f"{unused[0]!r} is the {role}; take it out of `ignore` and `group`")
        others |= set(map(name_key, self.target_columns))
        if both := [name for name in self.use if name_key(name) in others]:
            raise ValueError(
                f"{both[0]!r} is in `use`, so it can't be the label, the group or in `ignore` too"
            )
        if self.group and name_key(self.group) in map(name_key, self.derive):
            raise ValueError(f"{self.group!r} says whose each row is, so a job can't derive it")
        if self.use and self.text:
            raise ValueError("a text model reads only `text`; remove `use`")
        for name, (low, high) in self.bounds.items():
            if not -MAX_MAGNITUDE < low < high < MAX_MAGNITUDE:
                raise ValueError(f"the bounds of {name!r} should be [lowest, highest], both below 4e18")
        others = {name_key(name) for name in (*self.categorical, *self.numeric)}
        if twice := [name for name in self.dates if name_key(name) in others]:
            raise ValueError(f"{twice[0]!r} is in `dates`; take it out of `categorical` and `numeric`")
        if self.text and name_key(self.text) in set(map(name_key, (*self.ignore, *self.target_columns))):
            raise ValueError(f"{self.text!r} is the text; it can't be the label or be in `ignore` too")
        return self

    @model_validator(mode="after")
    def _one_task(self) -> Self:
        task, is_list = self.task_name, isinstance(self.label, tuple)
        if self.label == () or len(set(map(name_key, self.target_columns))) < len(self.target_columns):
            raise ValueError("`label` and `time` must name at least one column, and each only once")
        if is_list and task not in ("multi-label", "custom"):
            raise ValueError(f"a list in `label` means multi-label; for {task}, name one column")
        if self.time is not None and not (task == "survival" and self.label):
            raise ValueError("`time` is for survival, and needs `label`, the column that has 1 for an event")
        if self.classes and (
            task in ("regression", "survival", "generation") or (task == "multi-label" and is_list)
        ):
            raise ValueError(f"{task} has no classes; remove `classes`")
        if self.relabel and task in ("regression", "generation", "custom"):
            raise ValueError(f"{task} has no classes; remove `relabel`")
        return self

    @model_validator(mode="after")
    def _files_and_texts(self) -> Self:
        task, files = self.task_name, set(map(name_key, self.files))
        others = set(map(name_key, (*self.ignore, *self.use, *self.target_columns)))
        paths = files | set(map(name_key, self.target_columns if task == "segmentation" else ()))
        problems = {
            "segmentation needs `files`, the column of scans, and `label`, that of masks": task
            == "segmentation"
            and not (files and self.label),
            "generation needs `text`, the column of prompts, and `label`, that of responses": task
            == "generation"
            and not (self.text and self.label),
            "`relabel` gives a mask's numbers other numbers; name them in `classes`": task == "segmentation"
            and not all(new.isdecimal() for new in self.relabel.values()),
            f"`classes` may name {MAX_MASK_LABELS} labels of masks": task == "segmentation"
            and len(self.classes or ()) > MAX_MASK_LABELS,
            "`files` goes with neither `text` nor `raw`": files and (self.text or self.raw),
            "`intensity` is for `files`": self.intensity and not files,
            "a column of `files` is named twice, or also in `label`, `use` or `ignore`": files & others
            or len(files) < len(self.files),
            # Or a job could have a site read any of its files.
            "`derive` can't make paths; a site may do that in its own data file": paths
            & set(map(name_key, self.derive)),
        }
        for problem in filter(problems.get, problems):
            raise ValueError(problem)
        return self

    @property
    def task_name(self) -> str:
        implied = "multi-label" if isinstance(self.label, tuple) else "classification"
        if self.is_described:
            return "custom"
        return self.task or ("survival" if self.time is not None else implied)

    @property
    def has_classes(self) -> bool:
        return self.task_name == "classification"

    @property
    def target_columns(self) -> tuple[str, ...]:
        """The time, if there is one, and then the labels, as far as the keys name them."""
        labels = self.label if isinstance(self.label, tuple) else (self.label,)
        return tuple(name for name in (self.time, *labels) if name is not None and not self.is_described)

    @property
    def lists_labels(self) -> bool:
        """Whether one column's cells each name any number of the `classes`."""
        return self.task_name == "multi-label" and bool(self.label and self.classes)

    @property
    def expressions(self) -> dict[str, str]:
        """By key."""
        derived = {f"data.derive.{name}": text for name, text in self.derive.items()}
        return derived | ({"data.where": self.where} if self.where else {})

    @property
    def expression_columns(self) -> list[str]:
        """Those that `derive` and `where` read."""
        return [name for text in self.expressions.values() for name in _columns_in(text)]

    def replaces(self, column: str) -> bool:
        """Whether this one of `derive` is made from the file's column of the same name."""
        return name_key(column) in map(name_key, _columns_in(self.derive[column]))

    def sources_of(self, names: Iterable[str]) -> set[str]:
        """By `name_key`, these columns and all that they are derived from."""
        derived = {name_key(name): text for name, text in self.derive.items()}
        found, new = set[str](), set(map(name_key, names))
        while new:
            found |= new
            new = {
                name_key(name) for key in new & derived.keys() for name in _columns_in(derived[key])
            } - found
        return found

    @property
    def row_by_row(self) -> bool:
        """Whether nothing is guessed, and no row may change how another is read, as ε needs."""
        return self._row_by_row

    def read_row_by_row(self, row_by_row: bool = True) -> DataSpec:
        spec = self.model_copy()
        spec._row_by_row = row_by_row
        return spec

    @property
    def detects(self) -> bool:
        return self.detect and not self.verbatim

    @property
    def is_analysed(self) -> bool:
        """Whether an analysis reads it, which can do without any input."""
        return self._analysis is not None

    @property
    def is_described(self) -> bool:
        """Whether that is `describe`, which has no outcome, and for which a site may lack any column."""
        return self._analysis == "describe"

    def analysed_by(self, analysis: str) -> DataSpec:
        spec = self.model_copy()
        spec._analysis = analysis
        return spec

    @property
    def label_column(self) -> str | None:
        """The label, or the first of several."""
        return self.label[0] if isinstance(self.label, tuple) else self.label

    @property
    def scale_keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in SCALE_KEYS}

    @property
    def finds_classes(self) -> bool:
        """Whether the classes' names have to come from the sites' rows."""
        return self.task_name == "classification" and not self.classes

    def bounds_of(self, column: str) -> tuple[float, float] | None:
        by_key = {name_key(name): bounds for name, bounds in self.bounds.items()}
        return by_key.get(name_key(column), by_key.get("*"))

    def first_year_of(self, column: str) -> int | None:
        by_key = {name_key(name): year for name, year in self.first_year.items()}
        return by_key.get(name_key(column), by_key.get("*"))

    def missing_in(self, column: str) -> tuple[str, ...]:
        """The values that `missing` lists for this column."""
        keys = ("*", name_key(column))
        return tuple(
            v for name, values in sorted(self.missing.items()) if name_key(name) in keys for v in values
        )

    def anchored(self, base: Path) -> DataSpec:
        """The same keys, with relative paths starting at `base`."""
        source: str | tuple[str, ...] | None
        if isinstance(self.source, tuple):
            source = tuple(_anchor(path, base) for path in self.source)
        else:
            source = self.source and _anchor(self.source, base)
        paths = {"source": source, "test": self.test and _anchor(self.test, base)}
        return self.model_copy(update={key: path for key, path in paths.items() if path})


def _columns_in(expression: str) -> list[str]:
    from unskew.data.expressions import columns_in

    return columns_in(expression)


def _anchor(source: str, base: Path) -> str:
    if source in BUILT_IN:
        return source
    if factory := factory_of(source):
        module, name = factory
        beside = base / (module if module.endswith(".py") else f"{module}.py")
        return f"{beside.absolute()}:{name}" if beside.is_file() else source
    return str((base / Path(source).expanduser()).absolute())
