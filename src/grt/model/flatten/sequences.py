"""Sequences and optional values inside a model. Once shapes are fixed, so are their lengths."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from gpustack.compiler.call import one_axis
from gpustack.compiler.dtypes import BY_ONNX_CODE, INDICES
from gpustack.skeleton import MAX_LIST, SkeletonError, UnsupportedOperator
from grt.model.flatten.host_call import HostCall, on_host
from grt.model.flatten.values import Edge, Held, TensorSequence, Unknowable, Unknown, edge_of, items_of
from grt.model.load.initializers import dtype_name


@on_host("SequenceEmpty", most_inputs=0)
def empty(site: HostCall) -> Sequence[Held]:
    code = site.attributes.integer("dtype", 1)
    if code not in BY_ONNX_CODE:
        raise UnsupportedOperator(f"tensors of type {dtype_name(code)} are not supported")
    return [TensorSequence(BY_ONNX_CODE[code], ())]


@on_host("SequenceConstruct")
def construct(site: HostCall) -> Sequence[Held]:
    return [_sequence(edge_of(site.input(0)).tensor.dtype, map(edge_of, site.inputs))]


@on_host("SequenceLength", most_inputs=1)
def length(site: HostCall) -> Sequence[Held]:
    return [site.builder.literal(len(items_of(site.input(0)).edges))]


@on_host("SequenceAt", most_inputs=2)
def at(site: HostCall) -> Sequence[Held]:
    edges = items_of(site.input(0)).edges
    return [edges[_position(site, edge_of(site.input(1)), len(edges), len(edges) - 1)]]


@on_host("SequenceInsert", most_inputs=3)
def insert(site: HostCall) -> Sequence[Held]:
    dtype, edges = items_of(site.input(0))
    position = _position(site, site.optional(2), len(edges), len(edges))
    return [_sequence(dtype, (*edges[:position], edge_of(site.input(1)), *edges[position:]))]


@on_host("SequenceErase", most_inputs=2)
def erase(site: HostCall) -> Sequence[Held]:
    dtype, edges = items_of(site.input(0))
    position = _position(site, site.optional(1), len(edges), len(edges) - 1)
    return [TensorSequence(dtype, edges[:position] + edges[position + 1 :])]


@on_host("SplitToSequence", most_inputs=2)
def split(site: HostCall) -> Sequence[Held]:
    whole, given = edge_of(site.input(0)), site.optional(1)
    axis = one_axis(site.attributes.integer("axis", 0), whole.tensor.rank)
    keep_axis = site.attributes.flag("keepdims", True) or given is not None
    total = whole.tensor.shape[axis]
    sizes = site.builder.integers(given, INDICES, "the sizes of the parts") if given else [1]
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
    parts = (site.builder.cut(whole, axis, start, stop, keep_axis) for start, stop in pairwise(bounds))
    return [_sequence(whole.tensor.dtype, parts)]


@on_host("ConcatFromSequence", most_inputs=1)
def concatenate(site: HostCall) -> Sequence[Held]:
    edges, new_axis = items_of(site.input(0)).edges, site.attributes.flag("new_axis")
    if not edges:
        raise SkeletonError("the sequence is empty, so the result has no shape")
    axis = one_axis(site.attributes.integer("axis"), edges[0].tensor.rank + new_axis)
    return [site.builder.join(edges, axis, new_axis)]


@on_host("Identity", most_inputs=1)
@on_host("OptionalGetElement", most_inputs=1)
def same(site: HostCall) -> Sequence[Held]:
    """Identity also passes on an optional that has no value."""
    if site.input(0) is None and (site.operation.op != "Identity" or not site.inputs):
        raise SkeletonError("its input has no value")
    return site.inputs


@on_host("Optional", most_inputs=1)
def optional(site: HostCall) -> Sequence[Held]:
    return [site.input(0)]


@on_host("OptionalHasElement", most_inputs=1)
def has_element(site: HostCall) -> Sequence[Held]:
    if isinstance(site.input(0), Unknown):
        raise Unknowable()
    return [site.builder.literal(site.input(0) is not None, "bool")]


def _sequence(dtype: str, items: Iterable[Edge]) -> TensorSequence:
    edges = tuple(items)
    _check_length(len(edges))
    for edge in edges:
        if edge.tensor.dtype != dtype:
            raise UnsupportedOperator(f"a sequence of {dtype} cannot hold {edge.tensor.dtype}")
    return TensorSequence(dtype, edges)


def _check_length(count: int) -> None:
    if count > MAX_LIST:
        raise SkeletonError(f"a sequence of {count:,} tensors passes the limit of {MAX_LIST:,}")


def _position(site: HostCall, given: Edge | None, count: int, last: int) -> int:
    """Counted from the front. If none is given, it is the last that is allowed."""
    position = site.builder.integer(given, INDICES, "a position in a sequence") if given else last
    if not -count <= position <= last:
        raise SkeletonError(f"a sequence of {count} tensors has no position {position}")
    return position + count if position < 0 else position
