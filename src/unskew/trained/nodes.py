"""Building an ONNX graph node by node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

BATCH = "batch"


class Nodes:
    """A piece of graph under construction. Its own values are named `scope`/number."""

    def __init__(self, scope: str) -> None:
        self.scope = scope
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.gaps: list[str] = []  # for each column of a table, whether a row lacks it

    def input(self, name: str, dtype: int, shape: Sequence[int] = (), doc: str = "") -> str:
        self.inputs.append(helper.make_tensor_value_info(name, dtype, [BATCH, *shape], doc))
        return name

    def op(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"{self.scope}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, value: Any, dtype: Any) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))
