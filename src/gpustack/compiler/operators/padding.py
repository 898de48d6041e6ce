"""Lowers ONNX's Pad and CenterCropPad operators, which grow or crop a tensor at its edges."""

from collections.abc import Mapping

from gpuspec.sizes import if_positive, maximum, minimum
from gpustack.compiler import views
from gpustack.compiler.assumptions import at_most, filled_unless_empty
from gpustack.compiler.call import Call, distinct_axes, required
from gpustack.compiler.ir import (
    Kernel,
    Value,
    apply,
    assemble,
    constant,
    index,
    remainder,
    same_type,
    spread,
    strides_like,
)
from gpustack.compiler.operators.indexing import gather
from gpustack.compiler.spans import span
from gpustack.compiler.table import operator
from gpustack.skeleton import SkeletonError

Margins = Mapping[int, tuple[int, int]]  # by axis, what to add before and after; a negative amount crops


@operator("Pad", structural=(3,), sizes=(1,))
def pad(call: Call) -> Value:
    x = call.input(0)
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    amounts = required("pads", call.size_list("pads", 1, since=11))
    listed = call.integer_list("axes", 3) if call.opset >= 18 else None
    axes = distinct_axes(range(x.rank) if listed is None else listed, x.rank)
    if len(amounts) != 2 * len(axes):
        raise SkeletonError(f"pads must hold {2 * len(axes)} amounts, and holds {len(amounts)}")
    margins = {axis: (amounts[place], amounts[len(axes) + place]) for place, axis in enumerate(axes)}
    filler = _read_filler(call, x.dtype)
    return pad_with_constant(x, margins, filler) if mode == "constant" else _pad_from_data(x, margins, mode)


def _read_filler(call: Call, dtype: str) -> Value:
    """Takes the value with which Pad's constant mode fills the margins."""
    if call.opset < 11:
        return constant(dtype, call.number("value", 0))
    given = call.optional(2)
    return views.scalar(given, "constant_value") if given and given.count else constant(dtype, 0)


@operator("CenterCropPad", sizes=(1,))
def center_crop_pad(call: Call) -> Value:
    x = call.input(0)
    sizes = required("shape", call.size_list("shape", 1))
    axes = distinct_axes(call.integers("axes") or range(x.rank), x.rank)
    if len(sizes) != len(axes):
        raise SkeletonError(f"shape must hold {len(axes)} sizes, and holds {len(sizes)}")
    margins = {}
    for axis, size in zip(axes, sizes, strict=True):
        growth = size - x.shape[axis]
        before = if_positive(growth, growth // 2, -(-growth // 2))  # an odd element falls at the end
        margins[axis] = (before, growth - before)
    return pad_with_constant(x, margins, constant(x.dtype, 0))


def pad_with_constant(x: Value, margins: Margins, filler: Value) -> Value:
    """Pads a value with the scalar `filler`, in two jobs whatever the rank."""
    dtype = same_type(x, filler)
    inside = _crop(x, margins)
    # `_crop` has ruled out a negative size. The maximum only makes one atom of a sum, which keeps formulas
    # short.
    shape = tuple(maximum(size + sum(margins.get(axis, ())), 0) for axis, size in enumerate(x.shape))
    if shape == inside.shape:
        return inside
    strides = strides_like(x, shape)
    start = sum(maximum(before, 0) * strides[axis] for axis, (before, _) in margins.items())
    background = spread(filler, shape)
    return assemble(dtype, shape, [Kernel(background, strides), Kernel(inside, strides, start)], strides)


def _pad_from_data(x: Value, margins: Margins, mode: str) -> Value:
    """Pads in the mode reflect, edge or wrap, from the elements that are left after cropping."""
    x = _crop(x, margins)
    for axis, amounts in margins.items():
        size = x.shape[axis]
        before, after = maximum(amounts[0], 0), maximum(amounts[1], 0)
        if not before + after:
            continue
        if not filled_unless_empty(size, before + after):
            raise SkeletonError(f"axis {axis} is empty, so mode {mode} has nothing to pad it with")
        place = index((before + size + after,), 0) - before
        last = size - 1
        if mode == "wrap":
            source = remainder(place, size)
        elif mode == "reflect" and last:
            period = maximum(2 * last, 1)  # In a run with a single element, every place then gives that one.
            source = last - apply("abs", remainder(apply("abs", place), period) - last)
        else:
            source = apply("min", apply("max", place, 0), last)
        x = gather(x, source, axis)
    return x


def _crop(x: Value, margins: Margins) -> Value:
    """Returns a view without the elements that negative margins remove."""
    for axis, (before, after) in margins.items():
        size = x.shape[axis]
        if not at_most(0, size + before + after):
            raise SkeletonError(f"{-before - after} elements cannot be cropped from an axis of size {size}")
        x = views.select(x, axis, span(maximum(-before, 0), size + minimum(after, 0)))
    return x
