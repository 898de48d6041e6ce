"""Implements ONNX's operators on sequences and optional values, as host operators.

The length of every sequence, and whether an optional has a value, must be the same in every run. The host
therefore resolves these operators while it flattens a model, and the skeleton has only their tensors.
`OPERATORS`, at the end, maps each operator to its handler.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import index

from gpuspec.sizes import varies
from gpustack.compiler.call import one_axis
from gpustack.compiler.dtypes import BY_ONNX_CODE, INDICES
from gpustack.skeleton import MAX_LIST, SkeletonError, UnsupportedOperator
from grt.model.flatten.host_call import HostCall, HostOperator
from grt.model.flatten.values import (
    Edge,
    GraphValue,
    TensorSequence,
    UncheckableNode,
    Unknown,
    require_sequence,
    require_tensor,
)
from grt.model.load.initializers import dtype_name

_SPLIT_OPSET = 13  # the first in which Split takes the sizes as an input


def empty(node: HostCall) -> Sequence[GraphValue]:
    code = node.attributes.integer("dtype", 1)
    if code not in BY_ONNX_CODE:
        raise UnsupportedOperator(f"tensors of type {dtype_name(code)} are not supported")
    return [TensorSequence(BY_ONNX_CODE[code], ())]


def construct(node: HostCall) -> Sequence[GraphValue]:
    return [_sequence(require_tensor(node.input(0)).tensor.dtype, map(require_tensor, node.inputs))]


def length(node: HostCall) -> Sequence[GraphValue]:
    return [node.builder.literal(len(require_sequence(node.input(0)).edges))]


def at(node: HostCall) -> Sequence[GraphValue]:
    edges = require_sequence(node.input(0)).edges
    return [edges[_position(node, require_tensor(node.input(1)), len(edges), len(edges) - 1)]]


def insert(node: HostCall) -> Sequence[GraphValue]:
    dtype, edges = require_sequence(node.input(0))
    position = _position(node, node.optional(2), len(edges), len(edges))
    return [_sequence(dtype, (*edges[:position], require_tensor(node.input(1)), *edges[position:]))]


def erase(node: HostCall) -> Sequence[GraphValue]:
    dtype, edges = require_sequence(node.input(0))
    position = _position(node, node.optional(1), len(edges), len(edges) - 1)
    return [TensorSequence(dtype, edges[:position] + edges[position + 1 :])]


def split(node: HostCall) -> Sequence[GraphValue]:
    """Splits a tensor along an axis. The second input is a list of the parts' sizes, or one size for all."""
    whole, given = require_tensor(node.input(0)), node.optional(1)
    axis = one_axis(node.attributes.integer("axis", 0), whole.tensor.rank)
    keep_axis = node.attributes.flag("keepdims", True) or given is not None
    total = whole.tensor.shape[axis]
    if given and given.tensor.rank == 1 and given.tensor.count and (varies(total) or not given.tensor.known):
        _check_length(count := index(given.tensor.count))
        with node.builder.expanding(node.operation.outputs[0], _SPLIT_OPSET):
            listed = node.builder.apply("Split", [whole, given], {"axis": axis}, outputs=count)
        return [_sequence(whole.tensor.dtype, listed)]
    sizes = node.builder.known_integers(given, INDICES, "the sizes of the parts") if given else [1]
    if given and given.tensor.rank:
        if given.tensor.rank > 1 or min(sizes, default=0) < 0 or sum(sizes) != total:
            raise SkeletonError(f"the sizes of the parts must be a list that adds up to {total}")
        bounds = list(accumulate(sizes, initial=0))
    elif sizes[0] < 1:
        raise SkeletonError(f"parts cannot have size {sizes[0]}")
    else:
        starts = range(0, total, sizes[0])
        _check_length(len(starts))
        bounds = [*starts, total]
    parts = (node.builder.slice(whole, axis, start, stop, keep_axis) for start, stop in pairwise(bounds))
    return [_sequence(whole.tensor.dtype, parts)]


def concatenate(node: HostCall) -> Sequence[GraphValue]:
    edges = require_sequence(node.input(0)).edges
    new_axis = node.attributes.flag("new_axis")
    if not edges:
        raise SkeletonError("the sequence is empty, so the result has no shape")
    axis = one_axis(node.attributes.integer("axis"), edges[0].tensor.rank + new_axis)
    return [node.builder.concat(edges, axis, new_axis)]


def pass_through(node: HostCall) -> Sequence[GraphValue]:
    """Returns the input unchanged. Only Identity accepts an optional that has no value."""
    if node.input(0) is None and (node.operation.op != "Identity" or not node.inputs):
        raise SkeletonError("its input has no value")
    return node.inputs


def optional(node: HostCall) -> Sequence[GraphValue]:
    return [node.input(0)]


def has_element(node: HostCall) -> Sequence[GraphValue]:
    if isinstance(node.input(0), Unknown):
        raise UncheckableNode()
    return [node.builder.literal(node.input(0) is not None, "bool")]


def _sequence(dtype: str, items: Iterable[Edge]) -> TensorSequence:
    """Makes a sequence, and checks its length and its tensors' type."""
    edges = tuple(items)
    _check_length(len(edges))
    for edge in edges:
        if edge.tensor.dtype != dtype:
            raise UnsupportedOperator(f"a sequence of {dtype} cannot hold {edge.tensor.dtype}")
    return TensorSequence(dtype, edges)


def _check_length(count: int) -> None:
    if count > MAX_LIST:
        raise SkeletonError(f"a sequence of {count:,} tensors is over the limit of {MAX_LIST:,}")


def _position(node: HostCall, given: Edge | None, count: int, last: int) -> int:
    """Returns a position in a sequence of `count`, from its front. `last` is the default and the highest."""
    position = node.builder.known_integer(given, INDICES, "a position in a sequence") if given else last
    if not -count <= position <= last:
        raise SkeletonError(f"a sequence of {count} tensors has no position {position}")
    return position + count if position < 0 else position


OPERATORS = {
    "SequenceEmpty": HostOperator(empty, max_inputs=0),
    "SequenceConstruct": HostOperator(construct),
    "SequenceLength": HostOperator(length, max_inputs=1),
    "SequenceAt": HostOperator(at, max_inputs=2),
    "SequenceInsert": HostOperator(insert, max_inputs=3),
    "SequenceErase": HostOperator(erase, max_inputs=2),
    "SplitToSequence": HostOperator(split, max_inputs=2),
    "ConcatFromSequence": HostOperator(concatenate, max_inputs=1),
    "Identity": HostOperator(pass_through, max_inputs=1),
    "OptionalGetElement": HostOperator(pass_through, max_inputs=1),
    "Optional": HostOperator(optional, max_inputs=1),
    "OptionalHasElement": HostOperator(has_element, max_inputs=1),
}
