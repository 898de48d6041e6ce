"""Traces the items of small tensors through the compiler's kernels, without running them.

A model computes a Reshape's shape with ordinary operators, from the shapes of other tensors or from data. The
host follows that arithmetic here, one item at a time, to learn which items are numbers, which are formulas of
sizes, and which only the run decides. Since it reads kernels, it needs no rule for any ONNX operator.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator

from gpuspec import shaders
from gpuspec.shaders import ITEM_SIZES, Shape
from gpuspec.sizes import upper, varies
from gpustack.compiler.ir import Buffer, Kernel, MainOpCall, Tensor, Term
from gpustack.compiler.topological_order import dependencies_first
from gpustack.compiler.views import broadcast_strides
from grt.model.flatten import items
from grt.model.flatten.constant_folding import ConstantFolder
from grt.model.flatten.items import Interval, Item

MAX_TRACED = 128  # items of one buffer; a larger one gets a single interval for all of them

_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


class ItemTracer:
    """Remembers what is known of the items in each buffer that it has been asked about."""

    def __init__(self, folder: ConstantFolder) -> None:
        self._folder = folder
        self._constants: dict[Buffer, list[Item]] = {}
        self._contents: dict[Buffer, dict[int, Item] | Interval] = {}  # by offset, or for all items
        self._inputs: dict[tuple[Buffer, int], Interval] = {}

    def items(self, tensor: Tensor) -> list[Item]:
        """Returns the items of a tensor of fixed shape, in C order."""
        for buffer in dependencies_first([tensor.buffer], self._untraced_sources):
            if self._is_untraced(buffer):
                self._contents[buffer] = self._trace(buffer)
        return [self._load(tensor, tensor.shape, place) for place in _places(tensor.shape)]

    def _is_untraced(self, buffer: Buffer) -> bool:
        return bool(buffer.kernels) and not buffer.known and buffer not in self._contents

    def _untraced_sources(self, buffer: Buffer) -> list[Buffer]:
        return buffer.sources() if self._is_untraced(buffer) else []

    def _trace(self, buffer: Buffer) -> dict[int, Item] | Interval:
        dtype = buffer.kernels[0].term.dtype
        if (
            not all(map(_is_small, buffer.kernels))
            or varies(buffer.count)
            or (buffer.count or 0) > MAX_TRACED
        ):
            return items.hull([self._term(kernel.term, (), None, {}) for kernel in buffer.kernels], dtype)
        return {
            _offset(kernel.offset, kernel.strides, place): self._term(
                kernel.term, kernel.term.shape, place, {}
            )
            for kernel in buffer.kernels
            for place in _places(kernel.term.shape)
        }

    def _load(self, tensor: Tensor, shape: Shape, place: Shape | None) -> Item:
        """Returns the item at `place` of a tensor that is broadcast to `shape`, or with None any item."""
        buffer, dtype = tensor.buffer, tensor.dtype
        offset = None
        if place is not None and not tensor.varies:
            offset = _offset(tensor.offset, broadcast_strides(tensor, shape), place)
        if buffer.known:
            constants = self._constant_items(buffer, dtype)
            if offset is not None and constants:
                return constants[offset]
            return items.hull(constants, dtype) if constants else items.anything(dtype)
        contents = self._contents.get(buffer)
        if isinstance(contents, Interval):
            return Interval(contents.low, contents.high)
        if contents:
            return items.hull(list(contents.values()), dtype) if offset is None else contents[offset]
        if offset is None:
            return items.anything(dtype)
        return self._inputs.setdefault((buffer, offset), items.anything(dtype))

    def _constant_items(self, buffer: Buffer, dtype: str) -> list[Item]:
        """Returns all the items of a known buffer, or none if it is large."""
        count = buffer.size // ITEM_SIZES[dtype]
        if buffer not in self._constants and count <= MAX_TRACED:
            whole = Tensor(buffer, dtype, (count,), (1,))
            self._constants[buffer] = self._folder.evaluate_now(whole, "a constant").tolist()
        return self._constants.get(buffer, [])

    def _term(self, term: Term, shape: Shape, place: Shape | None, done: dict[Term, Item]) -> Item:
        if term not in done:
            if term.op == "load":
                done[term] = self._load(term.loads[0], shape, place)
            elif term.op == "constant":
                kind = "int64" if varies(term.immediate) else type(term.immediate).__name__
                done[term] = items.compute("cast", [term.immediate], [kind], term.dtype)
            elif term.op == "index":
                axis = int(term.immediate)
                done[term] = Interval(0, upper(term.shape[axis])) if place is None else place[axis]
            elif term.op == "head" and term.call:
                done[term] = self._main_op(term.call, term.dtype, place)
            else:
                arguments = [self._term(argument, shape, place, done) for argument in term.args]
                types = [argument.dtype for argument in term.args]
                done[term] = items.compute(term.op, arguments, types, term.dtype)
        return done[term]

    def _main_op(self, call: MainOpCall, dtype: str, place: Shape | None) -> Item:
        match call:
            case shaders.Gather(axis=axis), (data, indices, _):
                return self._gather(data, indices, axis, place)
            case shaders.Pick(), (data, *_):
                return self._load(data, (), None)
            case shaders.Sort(axis=axis) | shaders.Reduction("argmax" | "argmin", (axis,)), (data,):
                return Interval(0, upper(data.shape[axis]))
            case shaders.Reduction(op=op, axes=axes), (data,):
                return self._reduce(_COMBINERS[op], data, axes, dtype, place)
            case shaders.Scan(op="sum", axis=axis), (data,):
                return self._reduce("add", data, (axis,), dtype, None)
        return items.anything(dtype)

    def _gather(self, data: Tensor, indices: Tensor, axis: int, place: Shape | None) -> Item:
        if place is not None and not data.varies:
            end = axis + indices.rank
            index = self._load(indices, indices.shape, place[axis:end])
            if type(index) is int and -data.shape[axis] <= index < data.shape[axis]:
                return self._load(data, data.shape, (*place[:axis], index % data.shape[axis], *place[end:]))
        return self._load(data, (), None)

    def _reduce(self, op: str, data: Tensor, axes: Shape, dtype: str, place: Shape | None) -> Item:
        count = math.prod(data.shape[axis] for axis in axes)
        if place is not None and not data.varies and 0 < count <= MAX_TRACED:
            along = [range(size) if axis in axes else (place[axis],) for axis, size in enumerate(data.shape)]
            parts = [self._load(data, data.shape, where) for where in itertools.product(*along)]
            return functools.reduce(lambda a, b: items.compute(op, [a, b], [dtype, dtype], dtype), parts)
        some = self._load(data, (), None)
        if op == "add":
            return items.compute("mul", [some, Interval(0, upper(count))], [dtype, dtype], dtype)
        return items.anything(dtype) if op == "mul" else items.hull([some], dtype)


def _is_small(kernel: Kernel) -> bool:
    """Returns whether a kernel always writes the same few items."""
    return not (kernel.when or varies(kernel.offset, *kernel.strides, *kernel.term.shape))


def _places(shape: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, shape))


def _offset(start: int, strides: Shape, place: Shape) -> int:
    return start + sum(map(operator.mul, strides, place))
