"""Lowers ONNX's Resize and Upsample operators, by resampling one axis after another.

Shaders compute the tables of positions and weights, from the coordinates that `resize_axes` gives.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpuspec.shaders import ITEM_SIZES, Gather
from gpuspec.sizes import maximum
from gpustack.compiler.assumptions import equal
from gpustack.compiler.call import Call, distinct_axes, required
from gpustack.compiler.dtypes import ANY, FLOATS, NUMBERS, integer_range
from gpustack.compiler.ir import (
    BAD_INDEX,
    Tensor,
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
from gpustack.compiler.operators.interpolation import RADII, apply_weights, clamp, filter_weight, within
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.operators.resize_axes import (
    CROP,
    Axis,
    as_float32,
    axes_from_scales,
    axes_from_sizes,
    coordinates,
    keep_aspect_ratio,
    round_to_float32,
    unscaled_if_same_shape,
)
from gpustack.compiler.table import operator, own_operator
from gpustack.compiler.views import reshape, select
from gpustack.skeleton import SkeletonError, tensor_size

FIRST_WITH_SIZES = 11  # the opset; before it, Resize is the same as Upsample
POLICIES = ("stretch", "not_larger", "not_smaller")

_TIE = 1e-6  # a coordinate this near to a half counts as one
_NEGLIGIBLE_WEIGHT = 1e-6  # a weight below this counts as zero
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_ROUNDING = ("round_prefer_floor", "round_prefer_ceil")


class Method(NamedTuple):
    """The attributes that say how to resample. The defaults are the behaviour before opset 11."""

    mode: str
    transform: str = "asymmetric"
    rounding: str = ""  # "" rounds down when enlarging, and up when shrinking
    sharpness: float = -0.75  # the coefficient `a` of the cubic filter
    exclude_outside: bool = False
    antialias: bool = False
    outside: float = 0.0  # the value of samples that a crop puts outside the input


def _read_method(call: Call, like_upsample: bool) -> tuple[Tensor, Method]:
    """Takes the input, and the attributes that say how to resample it."""
    if like_upsample:
        method = Method(call.choice("mode", "nearest", "linear"))
    else:
        transforms = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", CROP)
        method = Method(
            call.choice("mode", "nearest", "linear", "cubic"),
            call.choice("coordinate_transformation_mode", *transforms),
            call.choice("nearest_mode", *_ROUNDING, "floor", "ceil"),
            call.number("cubic_coeff_a", -0.75),
            call.flag("exclude_outside"),
            call.flag("antialias", since=18),
            call.number("extrapolation_value", 0.0),
        )
    return call.input(0, ANY if method.mode == "nearest" else NUMBERS), method


@operator("Upsample", structural=(1,))
def upsample(call: Call) -> Value:
    return _resample(*read_resize(call, "Upsample"))


@operator("Resize", structural=(1, 2), sizes=(3,))
def resize(call: Call) -> Value:
    return _resample(*read_resize(call, "Resize"))


def read_resize(call: Call, op: str) -> tuple[Tensor, list[Axis], Method]:
    """Takes the input of a Resize or an Upsample, and returns it with how it is resampled."""
    like_upsample = op == "Upsample" or call.opset < FIRST_WITH_SIZES
    x, method = _read_method(call, like_upsample)
    if like_upsample:
        return x, axes_from_scales(x, range(x.rank), _read_floats(call, 1)), method
    listed = None
    policy = POLICIES[0]
    if call.opset >= 18:
        listed = call.integers("axes")
        policy = call.choice("keep_aspect_ratio_policy", *POLICIES)
    numbers = distinct_axes(listed or range(x.rank), x.rank)
    region = _read_floats(call, 1)
    scales = _read_floats(call, 2)
    sizes = call.size_list("sizes", 3)
    if bool(scales) == bool(sizes):
        raise SkeletonError("exactly one of scales and sizes must be given")
    axes = axes_from_sizes(x, numbers, sizes) if sizes else axes_from_scales(x, numbers, scales)
    if sizes and policy != POLICIES[0]:
        axes = keep_aspect_ratio(axes, policy)
    if method.transform == CROP and region:
        if len(region) != 2 * len(axes) or not all(map(math.isfinite, region)):
            raise SkeletonError(f"roi must be {2 * len(axes)} finite numbers")
        axes = _with_region(axes, region)
    return x, axes, method


@own_operator("Resample", sizes=(3,))
def resample(call: Call) -> Value:
    """Resizes as Resize does, but takes both scales and sizes, and the region and the scales are tensors.

    The attribute `fixed_scales` repeats each scale that is the same in every run, and has 0 for the others.
    """
    x, method = _read_method(call, like_upsample=call.opset < FIRST_WITH_SIZES)
    numbers = distinct_axes(required("axes", call.integers("axes")), x.rank)
    axes = axes_from_sizes(x, numbers, required("sizes", call.size_list("sizes", 3)))
    scales = _scalars(call.input(2, FLOATS), "scales", len(axes))
    fixed = call.numbers("fixed_scales")
    if len(fixed) != len(axes) or not all(0 <= scale < math.inf for scale in fixed):
        raise SkeletonError(f"scales must be {len(axes)} positive numbers")
    axes = [axis._replace(scale=fixed[i] or scales[i]) for i, axis in enumerate(axes)]
    if not all(equal(axis.size, axis.length) for axis in axes if axis.scale == 1):
        raise SkeletonError("an axis with a scale of 1 must keep its size")
    if region := call.optional(1, FLOATS):
        axes = _with_region(axes, _scalars(region, "roi", 2 * len(axes)))
    return _resample(x, axes, method)


def _read_floats(call: Call, position: int) -> list[float]:
    given = call.structural(position, FLOATS)
    return [] if given is None else list(map(round_to_float32, given.items))


def _scalars(given: Tensor, name: str, count: int) -> list[Value]:
    """Returns the items of a tensor that must have `count` of them."""
    if not equal(given.count, count):
        raise SkeletonError(f"{name} must be {count} numbers")
    items = reshape(cast(given, "float32"), (count,))
    return [reshape(select(items, 0, range(i, i + 1)), ()) for i in range(count)]


def _with_region(axes: Sequence[Axis], region: Sequence[float | Value]) -> list[Axis]:
    return [axis._replace(start=region[i], end=region[len(axes) + i]) for i, axis in enumerate(axes)]


def resampled_axes(x: Tensor, axes: Sequence[Axis]) -> list[Axis]:
    """Returns the axes that are not left as they are, in the order in which they are resampled."""
    if all(axis.size == x.shape[axis.number] and not axis.cropped for axis in axes):
        return []
    # Shrinking comes first. The last axis is the slowest to index, so it is done when the tensor is smallest.
    changed = (axis for axis in unscaled_if_same_shape(axes) if axis.scale != 1 or axis.cropped)
    return sorted(changed, key=lambda axis: (axis.enlarges, -axis.number if axis.enlarges else axis.number))


def axis_taps(axis: Axis, method: Method) -> tuple[Value, Value]:
    """Returns the input elements that each output element reads along an axis, and their float32 weights."""
    weights: Value
    if method.mode == "nearest":
        positions, weights = _nearest(axis, method), constant("float32", 1, (axis.size,))
    else:
        positions, weights = _filter_taps(axis, method, "float32")
    if axis.cropped:
        weights = where(within(coordinates(axis, method.transform), 0, axis.length - 1), weights, 0)
    return _indices(axis, positions), weights


def _resample(x: Tensor, axes: Sequence[Axis], method: Method) -> Value:
    sizes = {axis.number: axis.size for axis in axes}
    shape = tuple(sizes.get(number, length) for number, length in enumerate(x.shape))
    if not tensor_size(x.dtype, shape):
        return constant(x.dtype, 0, shape)
    if not (axes := resampled_axes(x, axes)):
        return x
    y: Value = x
    if method.mode == "nearest":
        for axis in axes:
            if not _only_repeats(axis, method):
                y = _take(y, axis, _nearest(axis, method))
        y = _repeat_elements(y, [axis for axis in axes if _only_repeats(axis, method)])
    else:
        for axis in axes:
            y = _interpolate(y, axis, method, _working_type(x.dtype))
        y = _cast_result(y, x.dtype, method)
    for axis in axes:
        if axis.cropped:
            places = coordinates(axis, method.transform, trailing=x.rank - axis.number - 1)
            outside = cast(constant("float32", method.outside), x.dtype)
            y = where(within(places, 0, axis.length - 1), y, outside)
    return y


def _take(x: Value, axis: Axis, positions: Value) -> Value:
    """Gathers the given positions along an axis. One past an edge gives the element at that edge."""
    shape = x.shape[: axis.number] + positions.shape + x.shape[axis.number + 1 :]
    return main_op(Gather(axis.number), (x, _indices(axis, positions), BAD_INDEX), x.dtype, shape)


def _indices(axis: Axis, positions: Value) -> Value:
    return clamp(cast(positions, "int64"), 0, axis.length - 1)


def _nearest(axis: Axis, method: Method) -> Value:
    """Returns the position of the input element that is nearest to each output element."""
    places = coordinates(axis, method.transform)
    if not method.rounding:
        shrinks = compare("less", as_float32(axis.scale), 1)
        return where(shrinks, apply("ceil", places), apply("floor", places))
    if method.rounding not in _ROUNDING:
        return apply(method.rounding, places)
    below = apply("floor", places)
    threshold = _TIE if method.rounding == "round_prefer_floor" else -_TIE
    return below + cast(compare("less", threshold, places - below - 0.5), "float32")


def _whole_factor(axis: Axis) -> int:
    """Returns the whole number by which the axis is enlarged in every run, or 0 if there is none."""
    if isinstance(axis.scale, Value) or not axis.scale.is_integer():
        return 0
    return int(axis.scale) if axis.size == axis.length * int(axis.scale) else 0


def _only_repeats(axis: Axis, method: Method) -> bool:
    """Returns whether nearest-neighbour resizing just repeats each element equally often."""
    if not _whole_factor(axis):
        return False
    if method.rounding in ("", "floor"):
        return method.transform in ("asymmetric", "tf_half_pixel_for_nn")
    return method.rounding in _ROUNDING and method.transform in _CENTRED


def _repeat_elements(x: Value, axes: Sequence[Axis]) -> Value:
    """Repeats each element along the given axes, in a single copy."""
    if not axes:
        return x
    tensor = stored(x)
    shape = list(x.shape)
    spread = list(x.shape)
    strides = list(tensor.strides)
    for axis in sorted(axes, key=lambda axis: -axis.number):
        shape[axis.number] = axis.size
        spread.insert(axis.number + 1, _whole_factor(axis))
        strides.insert(axis.number + 1, 0)
    return reshape(Tensor(tensor.buffer, x.dtype, tuple(spread), tuple(strides), tensor.offset), tuple(shape))


def _working_type(dtype: str) -> str:
    return "float32" if dtype == "float32" or ITEM_SIZES[dtype] < 4 else "float64"


def _filter_width(axis: Axis, method: Method, dtype: str) -> tuple[float | Value, int]:
    """Returns the factor by which antialiasing shrinks distances, and how far the filter may then reach."""
    radius = RADII[method.mode]
    if not method.antialias:
        return 1, radius
    if not isinstance(axis.scale, Value):
        return min(axis.scale, 1), math.ceil(radius / min(axis.scale, 1))
    # However the size was rounded, the scale is at least (size - 1/2) / length.
    reach = 2 * radius * axis.length // maximum(2 * axis.size - 1, 1) + 1
    return cast(apply("min", axis.scale, 1), dtype), maximum(reach, radius)


def _filter_taps(axis: Axis, method: Method, dtype: str) -> tuple[Value, Value]:
    """Returns the positions and the weights of every output element's neighbours, as [neighbours, size]."""
    squeeze, radius = _filter_width(axis, method, dtype)
    table = (2 * radius, axis.size)
    places = cast(coordinates(axis, method.transform), dtype)
    positions = apply("floor", places) + cast(index(table, 0) - (radius - 1), dtype)
    weights = filter_weight(method.mode, (positions - places) * squeeze, method.sharpness)
    if squeeze != 1:  # where the filter ends on an element, rounding can leave it a tiny weight
        weights = stored(weights)
        weights = where(compare("less", apply("abs", weights), _NEGLIGIBLE_WEIGHT), 0, weights)
    if method.exclude_outside:
        weights = where(within(positions, 0, axis.length - 1), weights, 0)
    if method.exclude_outside or squeeze != 1:
        weights = stored(weights)
        weights /= reduce("sum", weights, (0,))
    return positions, weights


def _interpolate(x: Value, axis: Axis, method: Method, dtype: str) -> Value:
    """Resizes one axis: it gathers the neighbours of every output element, weights them, and sums."""
    positions, weights = _filter_taps(axis, method, dtype)
    inner = x.shape[axis.number + 1 :]
    neighbours = cast(_take(x, axis, positions), dtype)
    weights = reshape(weights, positions.shape + (1,) * len(inner))
    # The commonest enlargement never samples an element's own position, so none of its weights is zero.
    between = method.transform in _CENTRED and _whole_factor(axis) > 0 and _whole_factor(axis) % 2 == 0
    plain = between and method.mode == "linear" and not method.exclude_outside
    weighted = neighbours * weights if plain else apply_weights(neighbours, weights)
    return reshape(reduce("sum", weighted, (axis.number,)), (*x.shape[: axis.number], axis.size, *inner))


def _cast_result(y: Value, dtype: str, method: Method) -> Value:
    """Casts the result back to `dtype`.

    Plain linear interpolation truncates to integers, as in onnxruntime. The other modes round and saturate.
    """
    if dtype not in FLOATS and (method.mode == "cubic" or method.antialias):
        low, high = integer_range(dtype)
        y = clamp(apply("round", y), low, min(high, math.nextafter(high + 1, 0)))
    return cast(y, dtype)
