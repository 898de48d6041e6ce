"""A small way to write ONNX graphs by hand."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Operand = str | int | float | Sequence[int] | NDArray[Any]  # a value's name, or a constant

_OPSET = 17


class Graph:
    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", _OPSET)]
        self.model = helper.make_model(
            helper.make_graph([], "language model", [], []), opset_imports=opsets, ir_version=8
        )
        self._graph = self.model.graph
        self._numbers = itertools.count()
        self._declared: set[str] = set()

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> str:
        """Python's integers become int64, and its floats float32."""
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        self._graph.node.append(helper.make_node(op, inputs, [name := self._fresh()], **attributes))
        return name

    def has(self, name: str) -> bool:
        return name in self._declared

    def weight(self, name: str, array: NDArray[Any]) -> str:
        self._declared.add(name)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def input(self, name: str, kind: int, *shape: int) -> str:
        if not self.has(name):
            self._declared.add(name)
            self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def counter(self, name: str) -> str:
        return self.input(name, onnx.TensorProto.INT64, 1)

    def floats(self, name: str, *shape: int) -> str:
        return self.input(name, onnx.TensorProto.FLOAT, *shape)

    def output(self, name: str, value: str) -> str:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(onnx.ValueInfoProto(name=name))
        return name

    def cut(self, value: str, axis: int, start: int, stop: int) -> str:
        return self("Slice", value, [start], [stop], [axis])

    def _constant(self, value: Operand) -> str:
        return self.weight(self._fresh(), np.asarray(value, np.float32 if isinstance(value, float) else None))

    def _fresh(self) -> str:
        return f"v{next(self._numbers)}"
