"""The job file that `unskew init` writes: the keys this data needs, and as comments those it may want."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import tomli_w
from pydantic import ValidationError

from unskew.base.text import listed, printable
from unskew.census.stages import plain_schema
from unskew.data.names import class_key, name_key
from unskew.data.raw import REASONS, RawData
from unskew.data.read import is_table, read_data
from unskew.data.scans.listing import holds_medical_scans
from unskew.data.schema import CategoryColumn, NumberColumn, Schema
from unskew.data.sources.tables import folder_of, read_cells
from unskew.data.spec import BUILT_IN, DataSpec, factory_of
from unskew.data.tables.cells import Unsettled, is_number
from unskew.data.tables.dates import holds_dates
from unskew.data.tables.outcomes.classes import LABEL_NAMES, could_be_label
from unskew.data.tables.review import review
from unskew.data.tables.roles import SAMPLE
from unskew.data.tables.table import Table
from unskew.errors import InputError
from unskew.job.init.file_guess import file_keys
from unskew.job.init.task_guess import task_keys
from unskew.job.reading.mistakes import describe
from unskew.models.spec import CAUSAL_MODEL, TEXT_MODEL

log = logging.getLogger(__name__)

LIKELY_LABELS = (*LABEL_NAMES, "outcome", "diagnosis", "species", "result", "survived", "churn")
_MODELS = "or linear, mlp, trees, cnn, resnet18, module:factory"
_ROWS_FOR_TEN_SITES = 50
_WIDTH = 100

Guessed = dict[str, str]  # why a key was set, or under "ignore NAME" why that column is listed


class Starter(NamedTuple):
    text: str
    summary: str


def starter_job(
    sources: Sequence[str],
    folder: Path,
    *,
    label: str | None,
    columns: Sequence[str] | None,
    task: str | None = None,
    time: str | None = None,
    text: str | None = None,
    dataset: str | None = None,
) -> Starter:
    """A job to be saved in `folder`. The data is read and surveyed just as a run would do it."""
    try:
        spec = DataSpec.model_validate({"label": label, "columns": columns, "dataset": dataset})
    except ValidationError:
        raise InputError("--columns needs a name of its own for each column, with commas between.") from None
    if text and label and name_key(text) == name_key(label):
        raise InputError("--text and --label name the same column.")
    told = {key: value for key, value in {"label": label, "task": task, "time": time}.items() if value}
    sites, schema, spec, guessed = _survey(sources, spec.model_copy(update={"text": text}), told)
    if (label or columns or time) and sites[0].kind != "table":
        raise InputError(f"--label, --time and --columns are for tables, and {sources[0]} is not one.")
    for site in sites:
        for warning in review(schema, site):
            log.warning("%s", warning)

    paths = [_relative(source, folder) for source in sources]
    rows = sum(map(len, sites))
    counts = [f"{name} ({n:,})" for name, n in zip(schema.classes, schema.counts or (), strict=False) if n]
    held = f"{len(counts):,} class{'es' * (len(counts) > 1)}"
    summary = f"{rows:,} rows of {held if counts else schema.target.title}"
    lines = [
        f"# {summary}: {listed(counts, 10) or schema.target.describe()}.",
        "# Try it with `unskew simulate`; the same file runs across machines with `unskew serve`.",
        hint_line("title", "My study", "shown to whoever approves the job at a site"),
        hint_line("purpose", "Why it is run, in a few plain sentences"),
        key_line("seed", 0),
        hint_line("passes", 20, "the budget; by default, one that suits the data's size"),
        "\n[data]",
        key_line("source", paths[0]) if len(paths) == 1 else list_lines("source", paths, "one for each site"),
        *_data_keys(sites, schema, spec, guessed),
        "\n[model]",
        *_model_keys(sites[0], spec),
        "\n[method]",
        hint_line("name", "fedavg", "`unskew methods` lists them, and when each helps"),
        *(_simulation_keys(sites[0], schema) if len(sites) == 1 else ()),
    ]
    names = listed(map(repr, spec.target_columns or filter(None, [schema.label])), 3)
    return Starter("\n".join(lines) + "\n", summary + (f" in {names}" if names else ""))


def _survey(
    sources: Sequence[str], spec: DataSpec, told: dict[str, str]
) -> tuple[list[RawData], Schema, DataSpec, Guessed]:
    """Read the data as a run would. Where that needs a key, guess it, say so, and begin again."""
    guessed: Guessed = {}
    while True:
        try:
            spec = _with_task(Path(sources[0]), spec, told)
            if is_table(Path(sources[0])) and not spec.label and spec.has_classes:
                spec = spec.model_copy(update={"label": _likely_label(Path(sources[0]), spec)})
            sites = [read_data(source, spec, allow=[source]) for source in sources]
            dates = [name for name in _dates(sites, spec) if name not in spec.dates]
            if dates and not _could_tell_outcome(dates, spec):
                spec = spec.model_copy(update={"dates": (*spec.dates, *dates)})
                continue
            if text := _only_text(sites[0]):
                spec = spec.model_copy(update={"text": text})
                continue
            return sites, _schema(sites, spec), spec, guessed
        except Unsettled as error:
            spec = _settled(spec, error, guessed)


def _settled(spec: DataSpec, error: Unsettled, guessed: Guessed) -> DataSpec:
    keys = spec.model_dump()
    for key, value in error.guess.items():
        guessed |= dict.fromkeys(
            [f"ignore {name}" for name in value] if key == "ignore" else [key], error.why
        )
        if key == "ignore":
            value = [*dict.fromkeys([*spec.ignore, *value])]
        elif isinstance(value, dict):
            value = _with_gaps(spec, value) if key == "missing" else keys[key] | value
        keys[key] = value
    if (settled := DataSpec.model_validate(keys)).model_dump() == spec.model_dump():
        raise error
    if error.is_safe:
        log.warning("%s For now the job sets data.%s; check it.", error, key)
    else:
        guessed[f"unsure {key}"] = error.why
        log.warning("%s The job has data.%s as a comment, and runs once you have settled it.", error, key)
    return settled


def _with_task(path: Path, spec: DataSpec, told: dict[str, str]) -> DataSpec:
    if not spec.has_classes:
        return spec
    keys: dict[str, Any] = told
    if path.is_dir() and holds_medical_scans(path):
        keys = told | {"files": ["scan"], "label": "label"}
    elif is_table(path):
        first = spec.model_copy(update={"label": None}) if "," in told.get("label", "") else spec
        cells = read_cells(path, first, labelled=True)[0].text
        files = {} if spec.text else file_keys(cells, folder_of(path, spec), told)
        keys = files if files.get("task") == "segmentation" else task_keys(cells, told) | files
    try:
        found = DataSpec.model_validate(spec.model_dump(exclude_unset=True) | keys)
    except ValidationError as error:
        raise InputError(describe(error, "init", {})) from None
    if not (found.has_classes or "task" in told):
        log.info("Taking this for %s; --task and --label choose otherwise.", found.task_name)
    return found


def _dates(sites: Sequence[RawData], spec: DataSpec) -> Iterator[str]:
    """The columns that every site's file has, and that can be read as dates wherever they have cells."""
    tables = [site for site in sites if isinstance(site, Table)]
    for name in tables[0].names if tables else ():
        columns = [(table, own) for table in tables if (own := table.find(name) or "") in table.roles]
        is_named = any(table.roles[own] == "date" for table, own in columns)
        filled = [t.stored.text[own] for t, own in columns if not np.isnan(t.stored.values[own]).all()]
        if filled and len(columns) == len(tables):
            yield from [name] * all(holds_dates(cells, spec, numbers=is_named) for cells in filled)


def _could_tell_outcome(dates: Sequence[str], spec: DataSpec) -> bool:
    """The last day of follow-up does, and a length of stay is one date less another."""
    return spec.task_name == "survival" or (spec.task_name == "regression" and len(dates) > 1)


def _only_text(site: RawData) -> str | None:
    """The longest column of free text, in a table that has nothing else to learn from."""
    if (
        not isinstance(site, Table)
        or site.spec.dates
        or site.spec.files
        or not set(site.roles.values()) <= {"text", "id"}
    ):
        return None
    words = {name: _spaces(site.stored.text[name]) for name in site.roles}
    texts = [name for name in words if site.roles[name] == "text" or words[name] >= 2 * len(site)]
    return max(texts, key=words.__getitem__, default=None)


def _model_keys(site: RawData, spec: DataSpec) -> Iterator[str]:
    if spec.task == "generation":
        yield key_line("name", CAUSAL_MODEL, "a causal language model on the Hugging Face Hub, or its folder")
        yield key_line("lora", 8, "the rank of the adapters, which alone train")
        return
    if spec.task == "segmentation":
        yield key_line("name", "unet", "or module:factory")
        return
    if spec.text:
        yield key_line("name", TEXT_MODEL, "a text encoder on the Hugging Face Hub, or its folder")
        yield key_line("freeze", "backbone", "train only a last layer; or, in its place, lora = 8")
        return
    yield key_line("name", "auto", _MODELS)
    if site.kind == "images":
        yield "# For a pretrained one, name timm:resnet18.a1_in1k and freeze its backbone."


def _with_gaps(spec: DataSpec, missing: dict[str, list[str]]) -> dict[str, Sequence[str]]:
    return {**spec.missing, **{name: sorted({*spec.missing_in(name), *new}) for name, new in missing.items()}}


def _schema(sites: Sequence[RawData], spec: DataSpec) -> Schema:
    """Unlike a run, this may see only one site of a federation, and so only one class."""
    labels = {class_key(name): name for site in sites for name in site.class_counts()}
    if len(labels) == 1 and spec.has_classes:
        (only,) = labels.values()
        log.warning(
            "Every row has the label %r. The job can only train with sites that hold other classes.",
            printable(only),
        )
        spec = spec.model_copy(update={"classes": (only, f"not {only}")})
    return plain_schema(sites, spec)


def _likely_label(path: Path, spec: DataSpec) -> str | None:
    cells = read_cells(path, spec, labelled=True)[0].text.drop(spec.files)
    if not cells.width:
        raise InputError(f"{path} has only paths. Add a column to predict, or name the masks with --label.")
    named = [name for key in LIKELY_LABELS for name in cells.columns if name_key(name) == key]
    for name in [*named, cells.columns[-1], *cells.columns[:1] * (cells.columns[0] == "column 1")]:
        if could_be_label(cells[name]):
            log.info("Taking the column %r for the label; --label chooses another.", printable(name))
            return name
    if beside := _beside_text(cells):
        log.info("Taking the column %r for the label; --label chooses another.", printable(beside))
        return beside
    likely = [column.name for column in cells if could_be_label(column)] or cells.columns
    if not cells.height:
        return None  # reading it says that there are no rows
    raise InputError(
        f"Which column of {path} is to be predicted? Pass its name as --label, such as {listed(likely, 12)}."
    )


def _beside_text(cells: pl.DataFrame) -> str | None:
    """Of two columns, the one that repeats, however many values it has, if the other holds sentences."""
    repeating = [column.name for column in cells if 5 * column.n_unique() <= cells.height]
    if cells.width != 2 or len(repeating) != 1:
        return None
    return repeating[0] if _spaces(cells.drop(repeating).to_series()) >= 2 * cells.height else None


def _spaces(cells: pl.Series) -> float:
    return float(cells.cast(pl.String).str.count_matches(" ").sum())


def _data_keys(sites: Sequence[RawData], schema: Schema, spec: DataSpec, guessed: Guessed) -> Iterator[str]:
    first = sites[0]
    if not spec.has_classes:
        yield key_line(
            "task",
            schema.task,
            "or classification, regression, survival, multi-label, segmentation, generation",
        )
    if isinstance(first, Table):
        yield from _table_keys(first, schema, spec, guessed)
    if first.kind == "images" or (spec.files and spec.task != "segmentation"):
        yield key_line("image_size", spec.image_size, "pretrained models of flat images do best at 224")
    if schema.kind == "image":
        yield hint_line("augment", ["flip", "crop"], "random changes while training")
    if first.name not in BUILT_IN:
        test = {"table": "test.csv", "images": "test-images"}.get(first.kind, "test.npz")
        yield hint_line("test", test, "without it, each site keeps back a fifth of its rows")
    if schema.classes and "relabel" not in guessed:
        yield f'# relabel = {{ {spelt(schema.classes[0])} = "no", "*" = "yes" }}  # rename or join classes'


def _table_keys(table: Table, schema: Schema, spec: DataSpec, guessed: Guessed) -> Iterator[str]:
    if spec.dataset:
        yield key_line("dataset", spec.dataset)
    if spec.columns or table.names[0] == "column 1":
        yield list_lines("columns", table.names, "the file has no header, so these are yours to choose")
    yield from _target_keys(table, schema, spec)
    yield from (
        key_line(key, getattr(spec, key), guessed[key])
        for key in ("sheet", "decimal", "where")
        if key in guessed
    )
    if "relabel" in guessed:
        yield (hint_line if "unsure relabel" in guessed else key_line)(
            "relabel", spec.relabel, guessed["relabel"]
        )
    if dates := [name for name in spec.dates if name not in spec.ignore]:
        yield list_lines("dates", dates, "each gives its moment, day of the year, weekday and hour")
    elif found := list(_dates([table], spec)):
        yield hint_line(
            "dates", found[:8], "list only those known at the start; a later one gives the outcome away"
        )
    yield from (
        key_line(key, getattr(spec, key), guessed[key])
        for key in ("date_order", "first_year")
        if key in guessed
    )
    if table.person:
        yield key_line(
            "group", table.person, guessed.get("group", "whose each row is; no split parts their rows")
        )
    if spec.files:
        yield list_lines("files", list(spec.files), "columns of paths, which start at the table's folder")
        if others := [name for name in table.names if name not in (*spec.files, table.label, table.person)]:
            yield hint_line("use", others[:8], "columns to give the model beside the files")
        return
    if spec.text:
        yield key_line(
            "text", spec.text, "the model reads this column and no other; the text stays at its site"
        )
        return
    if texts := [name for name, why in schema.left_out.items() if why == REASONS["text"]]:
        yield f"# To learn from free text (data.text), run init again with --text {spelt(texts[0])}."
    unused = {
        name: why for name, why in schema.left_out.items() if why in REASONS.values() and name != table.person
    }
    if unused := unused | {
        name: guessed.get(f"ignore {name}", "it is another outcome") for name in spec.ignore
    }:
        yield "ignore = ["
        yield from (f"    {spelt(name)},  # {why}" for name, why in unused.items())
        yield "]"
    else:
        yield hint_line("ignore", [schema.columns[0].name], "leave out what is not known when you predict")
    numbers = [c.name for c in schema.file_columns if isinstance(c, NumberColumn) and not c.date]
    if coded := [name for name in numbers if _could_be_codes(table, name)]:
        yield hint_line("categorical", coded[:8], "keep those whose numbers stand for categories")
    for name, words in spec.missing.items():
        yield key_line(f"missing.{spelt(name)}", list(words), guessed["missing"])
    if numbers and not spec.missing:
        yield f'# missing = {{ {spelt(numbers[0])} = [-1] }}  # values that mean "not measured"'
    if not table.person:
        yield hint_line(
            "group", "patient", "if a person has several rows, the column that says whose each is"
        )


def _target_keys(table: Table, schema: Schema, spec: DataSpec) -> Iterator[str]:
    if isinstance(spec.label, tuple):
        yield list_lines("label", list(spec.label), "a row may have any number of these")
    elif spec.lists_labels:
        yield key_line("label", table.label, "a cell may name any number of the classes")
        yield list_lines("classes", list(spec.classes or ()), "other names are passed over")
    elif spec.time:
        yield key_line("time", spec.time, "how long each row was followed")
        yield key_line("label", table.label, "the event" + ": 1 happened, 0 censored" * (not spec.relabel))
    else:
        yield key_line("label", table.label, "the column to predict")
    if len(schema.classes) > 4 and all(map(is_number, schema.classes)):
        yield hint_line("task", "regression", "if the label is an amount, and not a name")


def _could_be_codes(table: Table, name: str) -> bool:
    values = np.unique(table.numbers(name)[:SAMPLE])
    values = values[~np.isnan(values)]
    return 3 <= len(values) <= 6 and not (values % 1).any()


def _simulation_keys(raw: RawData, schema: Schema) -> Iterator[str]:
    yield "\n[simulation]  # how `simulate` deals the rows out; by default evenly, to 10 sites"
    yield key_line("sites", min(3, len(raw))) if len(raw) < _ROWS_FOR_TEN_SITES else hint_line("sites", 10)
    yield hint_line(
        "split", "dirichlet", "iid, dirichlet, classes, shards" + ", column" * (raw.kind == "table")
    )
    yield hint_line("alpha", 0.5, "for dirichlet: smaller is more skewed")
    if natural := [c.name for c in schema.columns if isinstance(c, CategoryColumn) and 3 <= c.width <= 50]:
        yield hint_line("by", natural[0], "for column: a site for each of its values")


def _relative(source: str, folder: Path) -> str:
    """As seen from the job's folder, so that the two can move together; absolute if they are far apart."""
    if source in BUILT_IN or (factory_of(source) and not Path(source).exists()):
        return str(DataSpec(source=source).anchored(Path.cwd()).source)
    path = Path(source).expanduser().absolute()
    path = path.parent.resolve() / path.name
    relative = Path(os.path.relpath(path, folder.resolve())) if path.drive == folder.resolve().drive else path
    if relative.parts.count("..") > 1:
        return path.as_posix()
    return f"./{relative}" if str(relative) in BUILT_IN else relative.as_posix()


def spelt(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(spelt, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{spelt(key)} = {spelt(each)}' for key, each in value.items())} }}"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")


def key_line(name: str, value: Any, comment: str = "") -> str:
    return f"{name} = {spelt(value)}" + (f"  # {comment}" if comment else "")


def list_lines(name: str, values: list[str], comment: str) -> str:
    """Spread over several lines if one would be too long."""
    if len(line := key_line(name, values, comment)) <= _WIDTH:
        return line
    items = [f"{spelt(value)}," for value in values]
    step = max(1, _WIDTH // (2 + max(map(len, items))))
    rows = ["    " + " ".join(items[at : at + step]) for at in range(0, len(items), step)]
    return "\n".join([f"{name} = [  # {comment}", *rows, "]"])


def hint_line(name: str, value: Any, comment: str = "") -> str:
    return f"# {key_line(name, value, comment)}"
