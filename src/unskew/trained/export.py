"""One ONNX file that goes from raw columns or pixels to predictions, and runs without unskew."""

from __future__ import annotations

import copy
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial, reduce
from io import StringIO
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper
from torch import nn

from unskew import __version__
from unskew.base.files import make_folder, write_atomically
from unskew.base.text import printable
from unskew.data.schema import Schema
from unskew.errors import InputError
from unskew.models.build import placement
from unskew.tasks import task_of
from unskew.tasks.task import Output
from unskew.trained.formula import Formula
from unskew.trained.graph import OPSET, preprocessing
from unskew.trained.nodes import BATCH, Nodes

_MOST_BYTES = 2_000_000_000  # a protobuf message ends at 2 GiB
_SCOPE = "unskew.model/"  # keeps the network's names apart from the columns'


def export_onnx(module: nn.Module, schema: Schema, path: Path) -> list[str]:
    """Returns the names of its outputs. The metadata names their columns: `classes`, `labels` or `times`."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the file to write, such as {path / 'model.onnx'}.")
    model = onnx.compose.add_prefix(_network(module, schema.input_shape), _SCOPE, rename_functions=False)
    _surround(model.graph, schema, fills_gaps=not isinstance(module, Formula))
    model.producer_name, model.producer_version = "unskew", __version__
    names = task_of(schema).names
    helper.set_model_props(model, {key: json.dumps(own, ensure_ascii=False) for key, own in names.items()})
    onnx.checker.check_model(model)
    make_folder(path.parent)
    write_atomically(path, model.SerializeToString())
    return [output.name for output in model.graph.output]


def _surround(graph: onnx.GraphProto, schema: Schema, *, fills_gaps: bool) -> None:
    before = preprocessing(schema, graph.input[0].name, graph.input[0].type.tensor_type.elem_type)
    after, outputs = Nodes("unskew.after"), []
    tail, taken, suffix = (
        task_of(schema).tail(after, graph.output[0].name),
        {v.name for v in before.inputs},
        "",
    )
    while taken & {output.name + suffix for output in tail}:
        suffix += "_"
    own = [side.dim_value or None for side in graph.output[0].type.tensor_type.shape.dim[1:]]
    for output in tail:
        value = output.value if fills_gaps else _blank_at(before.gaps, after, output)
        name = after.op("Identity", value, output=output.name + suffix)
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(output.dtype))
        outputs.append(
            helper.make_tensor_value_info(
                name, kind, [BATCH, *(own if output.shape is None else output.shape)]
            )
        )
    nodes = [*before.nodes, *graph.node, *after.nodes]
    for field in ("node", "input", "output", "value_info", "metadata_props"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.input.extend(before.inputs)
    graph.output.extend(outputs)
    for node in graph.node:  # the exporter's stack traces, which hold this machine's paths
        node.ClearField("metadata_props")


def _blank_at(gaps: Sequence[str], graph: Nodes, output: Output) -> str:
    """As in `predict`, a fit makes no value up for a row that lacks a term."""
    lacking = reduce(partial(graph.op, "Or"), gaps)
    if output.shape:
        lacking = graph.op("Unsqueeze", lacking, graph.constant([1], np.int64))
    blank = graph.constant("" if output.dtype is object else np.nan, output.dtype)
    return graph.op("Where", lacking, blank, output.value)


def _network(module: nn.Module, input_shape: tuple[int, ...]) -> onnx.ModelProto:
    """In float32 whatever it was trained in, because few runtimes compute in bf16 on a CPU."""
    if 4 * sum(parameter.numel() for parameter in module.parameters()) > _MOST_BYTES:
        raise InputError("The model is larger than the 2 GB of one ONNX file; use model.safetensors instead.")
    module = copy.deepcopy(module).cpu().float().eval()
    try:
        with _quiet():
            program = torch.onnx.export(
                module,
                (torch.ones(2, *input_shape, dtype=placement(module)[1]),),
                dynamic_shapes=({0: torch.export.Dim(BATCH)},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # a user's model can fail in any way while it is traced
        cause = error.__cause__ or error
        first_line = str(cause).strip().partition("\n")[0]
        raise _not_exportable(f"{type(cause).__name__}: {first_line}") from error
    assert program is not None
    network: onnx.ModelProto = program.model_proto
    if network.graph.input[0].type.tensor_type.shape.dim[0].HasField("dim_value"):
        raise _not_exportable("its code fixes the batch size")
    return network


def _not_exportable(reason: str) -> InputError:
    return InputError(
        f"This model can't be written as ONNX ({printable(reason)}). Its forward must use tensor operations "
        "only, with no branch on the data; `unskew predict` runs it as it is."
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks to its own developers, through warnings, logs and print."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(StringIO()),
            redirect_stderr(StringIO()),
        ):
            yield
    finally:
        logging.disable(level)
