"""A schema's preprocessing as ONNX nodes."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from unskew.data.names import class_key, name_key
from unskew.data.schema import CategoryColumn, NumberColumn, Schema
from unskew.trained.date_graph import DateInput
from unskew.trained.nodes import Nodes

OPSET = 20  # the first with RegexFullMatch

_SPACE = r"\s\p{Z}\x0b\x1c-\x1f\x85"
_EDGE = rf"[{_SPACE}\x{{200b}}\x{{feff}}\x{{ad}}\x{{200e}}\x{{200f}}]*"


def preprocessing(schema: Schema, output: str, takes: int = TensorProto.FLOAT) -> Nodes:
    """From raw columns or pixels to `output`, the batch that `schema.encode` gives, in the type `takes`."""
    graph = Nodes("unskew.before")
    if schema.dtype:
        stored = helper.np_dtype_to_tensor_dtype(np.dtype(schema.dtype))
        graph.op("Cast", graph.input("x", stored, schema.input_shape, "as stored"), to=takes, output=output)
        return graph
    if schema.kind != "table":
        graph.op("Cast", _scaled_array(graph, schema), to=TensorProto.FLOAT, output=output)
        return graph
    parts = [graph.op("Cast", part, to=TensorProto.FLOAT) for part in _table(graph, schema)]
    axis = graph.constant([1], np.int64)
    graph.op("Concat", *(graph.op("Unsqueeze", part, axis) for part in parts), axis=1, output=output)
    return graph


def _scaled_array(graph: Nodes, schema: Schema) -> str:
    if schema.kind == "image":
        scale = f"from 0 to {schema.white:g}" if schema.mean else "as the training Dataset gave them"
        pixels = graph.input("pixels", TensorProto.FLOAT, schema.input_shape, f"[C, H, W], {scale}")
        x = graph.op("Cast", pixels, to=TensorProto.DOUBLE)
    else:
        x = graph.input("x", TensorProto.DOUBLE, schema.input_shape, "unscaled; NaN where missing")
    by_channel = (-1, *[1] * (len(schema.input_shape) - 1))
    mean, std = np.reshape(schema.mean or 0.0, by_channel), np.reshape(schema.std or 1.0, by_channel)
    scaled = _standardised(graph, x, graph.op("IsNaN", x), mean, std)
    return _within(graph, scaled, np.reshape(schema.reach, by_channel)) if schema.limits else scaled


def _table(graph: Nodes, schema: Schema) -> Iterator[str]:
    named = [column for column in schema.columns if isinstance(column, NumberColumn) and column.date]
    dates = {name_key(column.name): DateInput(graph, column.name, column.zones) for column in named}
    for column in schema.columns:
        if isinstance(column, CategoryColumn):
            yield from _category(graph, column)
        elif date := dates.get(name_key(column.part_of or column.name)):
            yield from _scaled(graph, column, date.value(column.part), date.absent)
        else:
            yield from _number(graph, column)


def _number(graph: Nodes, column: NumberColumn) -> list[str]:
    # Doubles, or the differences between large values such as timestamps would be lost on the way in.
    x = graph.input(column.name, TensorProto.DOUBLE, doc="NaN where missing")
    absent = graph.op("IsNaN", x)
    for value in column.missing:
        absent = graph.op("Or", absent, graph.op("Equal", x, graph.constant(value, np.float64)))
    return _scaled(graph, column, x, absent)


def _scaled(graph: Nodes, column: NumberColumn, x: str, absent: str) -> list[str]:
    graph.gaps.append(absent)
    scaled = _standardised(graph, x, absent, column.mean, column.std)
    scaled = _within(graph, scaled, column.limit) if column.limit else scaled
    return [scaled, absent] if column.flag_missing else [scaled]


def _within(graph: Nodes, x: str, limit: Any) -> str:
    below = graph.op("Min", x, graph.constant(limit, np.float64))
    return graph.op("Max", below, graph.constant(-limit, np.float64))


def _standardised(graph: Nodes, x: str, absent: str, mean: Any, std: Any) -> str:
    centred = graph.op("Sub", x, graph.constant(mean, np.float64))
    scaled = graph.op("Div", centred, graph.constant(std, np.float64))
    return graph.op("Where", absent, graph.constant(0, np.float64), scaled)


def _category(graph: Nodes, column: CategoryColumn) -> list[str]:
    text = graph.input(column.name, TensorProto.STRING, doc="empty where missing")
    graph.gaps.append(graph.op("RegexFullMatch", text, pattern=_EDGE))
    return [graph.op("RegexFullMatch", text, pattern=_spellings(name)) for name in column.categories]


def _spellings(category: str) -> str:
    """An RE2 pattern for the texts with this category's `class_key`: any case and spacing, 1.0 for 1.

    A pattern, because ONNX's own case folding depends on a locale that slim images lack.
    """
    key = class_key(category)
    start = _EDGE + ("'?" if key[0] in "=+-@" else "")  # the apostrophe that keeps a spreadsheet's cell text
    if number := re.fullmatch(r"(-?)([0-9]+)(?:\.([0-9]+))?", key):
        return f"{start}{_numerals(*number.groups(default=''))}{_EDGE}"
    forms = {unicodedata.normalize(form, text) for form in ("NFC", "NFD") for text in (category, key)}
    choices = "|".join(f"[{_SPACE}]+".join(map(_literal, form.split())) for form in sorted(forms))
    return f"(?i){start}(?:{choices}){_EDGE}"


def _numerals(minus: str, whole: str, fraction: str) -> str:
    """1.5 is also +1.50 and 1,5; but not 1,500, which may be a thousand and a half."""
    is_zero = whole == "0" and not fraction
    sign = minus or ("[+-]?" if is_zero else r"\+?")
    to_three = 3 - len(fraction)
    zeros = "|".join(["0{4,}", *("0" * n for n in range(4) if n != to_three and (n or fraction))])
    decimals = rf"(?:\.{fraction}0{'*' if fraction else '+'}|,{fraction}(?:{zeros}))"
    with_decimals = f"{'0?' if whole == '0' else whole}{decimals}"
    return sign + (with_decimals if fraction else rf"(?:{with_decimals}|{whole}\.?)")


def _literal(word: str) -> str:
    escaped = "".join(char if char.isalnum() else rf"\x{{{ord(char):x}}}" for char in word)
    return escaped.replace("ss", "(?:ss|ß)")
