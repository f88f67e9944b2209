"""What both apps need when Flower's runtime hosts them: settings from its configs, and a way into its log."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from unskew.base.settings import Settings
from unskew.errors import InputError
from unskew.job.reading.mistakes import describe

S = TypeVar("S", bound=Settings)


def read_config(kind: type[S], config: Mapping[str, Any], source: str) -> S:
    """Keys have hyphens, as is Flower's custom. Other apps' keys pass, but not a misspelling of ours."""
    fields = {name.replace("_", "-"): name for name in kind.model_fields}
    public = f"its {source} is wrong (its log has the details)"
    for key in config.keys() - fields.keys():
        if near := difflib.get_close_matches(key.lower(), fields.keys() - config.keys(), 1, 0.8):
            raise InputError(f"{source}: unknown key {key!r}; did you mean {near[0]!r}?", public=public)
    table = {name: config[key] for key, name in fields.items() if config.get(key, "") != ""}
    for key, name in fields.items():
        if name not in table and (field := kind.model_fields[name]).is_required():
            raise InputError(
                f"{source}: set `{key}`. {field.description}", public=f"its {source} has no {key}"
            )
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        raise InputError(describe(error, source, {}), public=public) from None


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("flwr").handle(record)


def log_through_flower(level: int = logging.INFO) -> None:
    """Unless somebody already listens to our log."""
    log = logging.getLogger("unskew")
    if not log.hasHandlers():
        log.addHandler(_Forward())
        log.setLevel(level)
        log.propagate = False
