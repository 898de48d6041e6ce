"""Lowers ONNX operators that select elements or join tensors, such as Gather, Slice and Concat.

A negative index counts from the end. One that is out of range is clamped and sets the `BAD_INDEX` flag, since
a shader must never fault on its data.
"""

import itertools
import math

from gpuspec import shaders
from gpuspec.shaders import Shape
from gpuspec.sizes import if_positive, maximum, minimum
from gpustack.compiler import views
from gpustack.compiler.assumptions import (
    at_most,
    equal,
    filled_unless_empty,
    is_multiple,
    not_negative,
    same_shape,
)
from gpustack.compiler.call import Call, distinct_axes, one_axis, required
from gpustack.compiler.dtypes import INDICES
from gpustack.compiler.ir import (
    BAD_INDEX,
    Value,
    apply,
    cast,
    compare,
    constant,
    index,
    main_op,
    stored,
    where,
)
from gpustack.compiler.narrow_weights import unwidened
from gpustack.compiler.spans import span
from gpustack.compiler.table import operator
from gpustack.skeleton import SkeletonError

OPEN_ENDS = (2**31 - 1, 2**63 - 1)  # what exporters write for a slice with no end


def gather(data: Value, indices: Value, axis: int) -> Value:
    """Selects whole slices along an axis, as ONNX's Gather does."""
    shape = data.shape[:axis] + indices.shape + data.shape[axis + 1 :]
    _check_not_empty(data, indices, axis)
    table = stored(unwidened(data))
    table.buffer.read_in_place = True
    return cast(main_op(shaders.Gather(axis), (table, indices, BAD_INDEX), table.dtype, shape), data.dtype)


def pick(data: Value, indices: Value, axis: int) -> Value:
    """Selects single elements, as GatherElements does: each index replaces one coordinate of its position."""
    check_positions(data, indices, axis)
    return main_op(shaders.Pick(axis), (data, indices, BAD_INDEX), data.dtype, indices.shape)


def check_positions(data: Value, indices: Value, axis: int) -> None:
    """Checks that on the other axes the indices are no larger than the data, since shaders do not."""
    sizes = enumerate(zip(indices.shape, data.shape, strict=False))
    if indices.rank != data.rank or not all(at_most(*pair) for number, pair in sizes if number != axis):
        raise SkeletonError(
            f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}"
        )
    _check_not_empty(data, indices, axis)


def _check_not_empty(data: Value, indices: Value, axis: int) -> None:
    if not filled_unless_empty(data.shape[axis], indices.count):
        raise SkeletonError("an indexed axis is empty, so every index is out of range")


def flat_positions(tuples: Value, sizes: Shape, batches: int = 1) -> Value:
    """Turns tuples of coordinates into a vector of positions in the C order of [batches, *sizes].

    The tuples lie along the last axis, in `batches` equal groups. A tuple with a coordinate out of range gets
    a position out of range, since it would otherwise select some other element.
    """
    count = math.prod(tuples.shape[:-1])
    if len(sizes) == 1 and batches == 1:
        return views.reshape(tuples, (count,))
    shape = (batches, count // (batches or 1), 1)
    table = views.reshape(tuples, views.resized(shape, 2, len(sizes)))
    position: Value = index(shape, 0)
    valid: Value = constant("bool", 1)
    for axis, size in enumerate(sizes):
        given = cast(views.select(table, 2, range(axis, axis + 1)), "int64")
        position = position * size + where(compare("less", given, 0), given + size, given)
        inside = apply("and", compare("less_equal", -size, given), compare("less", given, size))
        valid = apply("and", valid, inside)
    return views.reshape(where(valid, position, batches * math.prod(sizes)), (count,))


@operator("Concat")
def concat(call: Call) -> Value:
    parts = [call.input(position) for position in range(max(call.arity, 1))]
    return views.concatenate(parts, one_axis(call.integer("axis"), parts[0].rank))


@operator("Split", sizes=(1,))
def split(call: Call) -> list[Value]:
    x = call.input(0)
    axis = one_axis(call.integer("axis", 0), x.rank)
    length = x.shape[axis]
    parts = call.outputs
    sizes = call.size_list("split", 1, since=13)
    if not sizes:
        if call.opset >= 18 and call.integer("num_outputs", parts) != parts:
            raise SkeletonError(f"num_outputs differs from the node's {parts} outputs")
        if call.opset < 18 and not is_multiple(length, parts):
            raise SkeletonError(f"an axis of size {length} does not divide into {parts} equal parts")
        most = -(-length // parts)
        sizes = tuple(minimum(most, maximum(length - part * most, 0)) for part in range(parts))
    if len(sizes) != parts or not (equal(sum(sizes), length) and not_negative(sizes)):
        raise SkeletonError(f"split must give {parts} sizes that add up to {length}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [views.select(x, axis, span(start, end)) for start, end in bounds]


@operator("Slice", structural=(3, 4), sizes=(1, 2))
def take_slice(call: Call) -> Value:
    x = call.input(0)
    for axis, positions in sliced(call, x.shape).items():
        x = views.select(x, axis, positions)
    return x


def sliced(call: Call, shape: Shape) -> dict[int, range]:
    """Takes a Slice node's bounds from `call`, and returns the positions that it selects, by axis."""
    starts = required("starts", call.size_list("starts", 1, since=10))
    ends = required("ends", call.size_list("ends", 2, since=10))
    axes = call.integer_list("axes", 3, since=10) or range(len(starts))
    steps = (call.integer_list("steps", 4) if call.opset >= 10 else None) or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise SkeletonError("starts, ends, axes and steps differ in length")
    listed = zip(distinct_axes(axes, len(shape)), starts, ends, steps, strict=True)
    return {axis: _axis_positions(shape[axis], *bounds) for axis, *bounds in listed}


def _axis_positions(size: int, start: int, end: int, step: int) -> range:
    if step == 0:
        raise SkeletonError("a step is 0, which is not allowed")
    start = if_positive(-start, start + size, start)
    end = if_positive(-end, end + size, end)
    if step > 0:
        return span(maximum(start, 0), minimum(end, size), step)
    # By the specification an open end selects nothing, but exporters and onnxruntime mean "to the start".
    return span(minimum(maximum(start, 0), size - 1), -1 if end in OPEN_ENDS else maximum(end, -1), step)


@operator("Gather")
def gather_slices(call: Call) -> Value:
    data = call.input(0)
    return gather(data, call.input(1, INDICES), one_axis(call.integer("axis", 0), data.rank))


@operator("GatherElements")
def gather_elements(call: Call) -> Value:
    data = call.input(0)
    return pick(data, call.input(1, INDICES), one_axis(call.integer("axis", 0), data.rank))


@operator("GatherND")
def gather_nd(call: Call) -> Value:
    data = call.input(0, min_rank=1)
    indices = call.input(1, INDICES, min_rank=1)
    shared = call.integer("batch_dims", 0) if call.opset >= 12 else 0
    if not 0 <= shared < min(data.rank, indices.rank) or not same_shape(
        data.shape[:shared], indices.shape[:shared]
    ):
        raise SkeletonError(
            f"shapes {list(data.shape)} and {list(indices.shape)} do not share {shared} batch axes"
        )
    indexed = shared + indices.shape[-1]
    if indexed > data.rank:
        raise SkeletonError(f"the indices name {indexed} axes, and the data has {data.rank}")
    positions = flat_positions(indices, data.shape[shared:indexed], math.prod(data.shape[:shared]))
    rows = views.reshape(data, (math.prod(data.shape[:indexed]), *data.shape[indexed:]))
    return views.reshape(gather(rows, positions, 0), indices.shape[:-1] + data.shape[indexed:])


@operator("ReverseSequence")
def reverse_sequence(call: Call) -> Value:
    x = call.input(0, min_rank=2)
    lengths = call.input(1, INDICES)
    batch_axis = call.integer("batch_axis", 1)
    time_axis = call.integer("time_axis", 0)
    if {batch_axis, time_axis} != {0, 1}:
        raise SkeletonError("one of batch_axis and time_axis must be 0, and the other 1")
    if not same_shape(lengths.shape, (x.shape[batch_axis],)):
        raise SkeletonError(f"sequence_lens must hold {x.shape[batch_axis]} lengths, one for each sequence")
    length = cast(views.along(lengths, batch_axis, x.rank), "int64")
    time = index(x.shape[:2] + (1,) * (x.rank - 2), time_axis)
    source = where(compare("less", time, length), length - 1 - time, time)
    # A length that is too great gives an index out of range. A negative one must be flagged too.
    source = where(compare("less", length, 0), x.shape[time_axis], source)
    return pick(x, views.broadcast(source, x.shape), time_axis)
