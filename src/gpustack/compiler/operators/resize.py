"""Lowers ONNX's Resize and Upsample operators, by resampling one axis after another.

Shaders compute the tables of positions and weights. Coordinates are computed in single precision, step for
step as in onnxruntime, because the rounding of one that lands on an edge decides which element is nearest.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from gpuspec.shaders import ITEM_SIZES, Gather
from gpustack.compiler.call import Call, distinct_axes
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
from gpustack.compiler.table import operator
from gpustack.compiler.views import reshape
from gpustack.skeleton import SkeletonError, tensor_size

_TIE = 1e-6  # a coordinate this near to a half counts as one
_NEGLIGIBLE_WEIGHT = 1e-6  # a weight below this counts as zero
_CROP = "tf_crop_and_resize"
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_ROUNDING = ("round_prefer_floor", "round_prefer_ceil")


class _Method(NamedTuple):
    """The attributes that say how to resample. The defaults are the behaviour before opset 11."""

    mode: str
    transform: str = "asymmetric"
    rounding: str = ""  # "" rounds down when enlarging, and up when shrinking
    sharpness: float = -0.75  # the coefficient `a` of the cubic filter
    exclude_outside: bool = False
    antialias: bool = False
    outside: float = 0.0  # the value of samples that a crop puts outside the input


class _Axis(NamedTuple):
    """How one axis is resized: from `length` elements to `size`, over the region from `start` to `end`."""

    number: int
    length: int
    size: int
    scale: float
    start: float = 0.0
    end: float = 1.0

    @property
    def cropped(self) -> bool:
        return (self.start, self.end) != (0, 1)


def _round_to_float32(number: float) -> float:
    return array("f", [number])[0]


def _upsample(call: Call) -> Value:
    """Lowers Upsample, and also Resize in opset 10, which is the same."""
    method = _Method(call.choice("mode", "nearest", "linear"))
    x = call.input(0, ANY if method.mode == "nearest" else NUMBERS)
    return _resample(x, _axes_from_scales(x, range(x.rank), _read_floats(call, 1)), method)


operator("Upsample", structural=(1,))(_upsample)


@operator("Resize", structural=(1, 2, 3))
def resize(call: Call) -> Value:
    if call.opset < 11:
        return _upsample(call)
    transforms = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", _CROP)
    method = _Method(
        call.choice("mode", "nearest", "linear", "cubic"),
        call.choice("coordinate_transformation_mode", *transforms),
        call.choice("nearest_mode", *_ROUNDING, "floor", "ceil"),
        call.number("cubic_coeff_a", -0.75),
        call.flag("exclude_outside"),
        call.flag("antialias", since=18),
        call.number("extrapolation_value", 0.0),
    )
    x = call.input(0, ANY if method.mode == "nearest" else NUMBERS)
    listed = None
    policy = "stretch"
    if call.opset >= 18:
        listed = call.integers("axes")
        policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    numbers = distinct_axes(listed or range(x.rank), x.rank)
    region = _read_floats(call, 1)
    scales = _read_floats(call, 2)
    sizes = call.integer_list("sizes", 3)
    if bool(scales) == bool(sizes):
        raise SkeletonError("exactly one of scales and sizes must be given")
    axes = _axes_from_sizes(x, numbers, sizes, policy) if sizes else _axes_from_scales(x, numbers, scales)
    if method.transform == _CROP and region:
        if len(region) != 2 * len(axes) or not all(map(math.isfinite, region)):
            raise SkeletonError(f"roi must be {2 * len(axes)} finite numbers")
        axes = [axis._replace(start=region[i], end=region[len(axes) + i]) for i, axis in enumerate(axes)]
    return _resample(x, axes, method)


def _read_floats(call: Call, position: int) -> list[float]:
    given = call.structural(position, FLOATS)
    return [] if given is None else list(map(_round_to_float32, given.items))


def _axes_from_scales(x: Value, numbers: Sequence[int], scales: Sequence[float]) -> list[_Axis]:
    if len(scales) != len(numbers) or not all(0 < scale < 2**32 for scale in scales):
        raise SkeletonError(f"scales must be {len(numbers)} positive numbers, below 2**32")
    lengths = [x.shape[number] for number in numbers]
    return [
        _Axis(number, length, length if scale == 1 else int(_round_to_float32(scale * length)), scale)
        for number, length, scale in zip(numbers, lengths, scales, strict=True)
    ]


def _axes_from_sizes(x: Value, numbers: Sequence[int], sizes: Sequence[int], policy: str) -> list[_Axis]:
    if len(sizes) != len(numbers) or min(sizes) < 0:
        raise SkeletonError(f"sizes must be {len(numbers)} numbers, none negative")
    lengths = [x.shape[number] for number in numbers]
    if any(size and not length for size, length in zip(sizes, lengths, strict=True)):
        raise SkeletonError(f"an empty axis of shape {list(x.shape)} cannot be enlarged")
    scales = [
        _round_to_float32(size / length) if length else 1.0
        for size, length in zip(sizes, lengths, strict=True)
    ]
    if policy != "stretch":
        scales = [min(scales) if policy == "not_larger" else max(scales)] * len(scales)
        sizes = [int(_round_to_float32(scales[0] * length) + 0.5) for length in lengths]
    return list(map(_Axis, numbers, lengths, sizes, scales))


def _resample(x: Tensor, axes: Sequence[_Axis], method: _Method) -> Value:
    sizes = {axis.number: axis.size for axis in axes}
    shape = tuple(sizes.get(number, length) for number, length in enumerate(x.shape))
    if not tensor_size(x.dtype, shape):
        return constant(x.dtype, 0, shape)
    if shape == x.shape and not any(axis.cropped for axis in axes):
        return x
    # Shrinking comes first. The last axis is the slowest to index, so it is done when the tensor is smallest.
    axes = [axis for axis in axes if axis.scale != 1 or axis.cropped]
    axes.sort(key=lambda axis: (axis.scale > 1, axis.number if axis.scale <= 1 else -axis.number))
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
            coordinates = _coordinates(axis, method.transform, trailing=x.rank - axis.number - 1)
            outside = cast(constant("float32", method.outside), x.dtype)
            y = where(within(coordinates, 0, axis.length - 1), y, outside)
    return y


def _coordinates(axis: _Axis, transform: str, trailing: int = 0) -> Value:
    """Returns where each output element lies in the input, followed by `trailing` axes of size 1."""
    shape = (axis.size, *[1] * trailing)
    last = axis.length - 1
    position = cast(index(shape, 0), "float32")
    if axis.size == 1 and transform in ("pytorch_half_pixel", "align_corners", _CROP):
        centre = _round_to_float32(axis.start + axis.end) * last / 2 if transform == _CROP else 0.0
        return constant("float32", centre, shape)
    if transform in ("align_corners", _CROP):
        return position * (axis.end - axis.start) * last / (axis.size - 1) + axis.start * last
    if transform == "asymmetric":
        return position / axis.scale
    if transform == "tf_half_pixel_for_nn":
        return (position + 0.5) / axis.scale
    if transform == "half_pixel_symmetric":
        adjustment = _round_to_float32(axis.size / _round_to_float32(axis.scale * axis.length))
        offset = _round_to_float32(axis.length / 2 * _round_to_float32(1 - adjustment))
        return cast((cast(position, "float64") + 0.5) / axis.scale + offset - 0.5, "float32")
    return (position + 0.5) / axis.scale - 0.5


def _take(x: Value, axis: _Axis, positions: Value) -> Value:
    """Gathers the given positions along an axis. One past an edge gives the element at that edge."""
    shape = x.shape[: axis.number] + positions.shape + x.shape[axis.number + 1 :]
    indices = clamp(cast(positions, "int64"), 0, axis.length - 1)
    return main_op(Gather(axis.number), (x, indices, BAD_INDEX), x.dtype, shape)


def _rounding(axis: _Axis, method: _Method) -> str:
    return method.rounding or ("ceil" if axis.scale < 1 else "floor")


def _nearest(axis: _Axis, method: _Method) -> Value:
    """Returns the position of the input element that is nearest to each output element."""
    coordinates = _coordinates(axis, method.transform)
    rounding = _rounding(axis, method)
    if rounding not in _ROUNDING:
        return apply(rounding, coordinates)
    below = apply("floor", coordinates)
    threshold = _TIE if rounding == "round_prefer_floor" else -_TIE
    return below + cast(compare("less", threshold, coordinates - below - 0.5), "float32")


def _only_repeats(axis: _Axis, method: _Method) -> bool:
    """Returns whether nearest-neighbour resizing just repeats each element equally often."""
    if not axis.scale.is_integer() or axis.size != axis.length * axis.scale:
        return False
    if _rounding(axis, method) == "floor":
        return method.transform in ("asymmetric", "tf_half_pixel_for_nn")
    return method.rounding in _ROUNDING and method.transform in _CENTRED


def _repeat_elements(x: Value, axes: Sequence[_Axis]) -> Value:
    """Repeats each element along the given axes, in a single copy."""
    if not axes:
        return x
    tensor = stored(x)
    shape = list(x.shape)
    spread = list(x.shape)
    strides = list(tensor.strides)
    for axis in sorted(axes, reverse=True):
        shape[axis.number] = axis.size
        spread.insert(axis.number + 1, axis.size // axis.length)
        strides.insert(axis.number + 1, 0)
    return reshape(Tensor(tensor.buffer, x.dtype, tuple(spread), tuple(strides), tensor.offset), tuple(shape))


def _working_type(dtype: str) -> str:
    return "float32" if dtype == "float32" or ITEM_SIZES[dtype] < 4 else "float64"


def _interpolate(x: Value, axis: _Axis, method: _Method, dtype: str) -> Value:
    """Resizes one axis: it gathers the neighbours of every output element, weights them, and sums."""
    squeeze = min(axis.scale, 1) if method.antialias else 1
    radius = math.ceil(RADII[method.mode] / squeeze)
    table = (2 * radius, axis.size)
    coordinates = cast(_coordinates(axis, method.transform), dtype)
    positions = apply("floor", coordinates) + cast(index(table, 0) - (radius - 1), dtype)
    weights = filter_weight(method.mode, (positions - coordinates) * squeeze, method.sharpness)
    if squeeze < 1:  # where the filter ends on an element, rounding can leave it a tiny weight
        weights = stored(weights)
        weights = where(compare("less", apply("abs", weights), _NEGLIGIBLE_WEIGHT), 0, weights)
    if method.exclude_outside:
        weights = where(within(positions, 0, axis.length - 1), weights, 0)
    if method.exclude_outside or squeeze < 1:
        weights = stored(weights)
        weights /= reduce("sum", weights, (0,))
    inner = x.shape[axis.number + 1 :]
    neighbours = cast(_take(x, axis, positions), dtype)
    weights = reshape(weights, table + (1,) * len(inner))
    # The commonest enlargement never samples an element's own position, so none of its weights is zero.
    between = method.transform in _CENTRED and axis.scale % 2 == 0 and axis.size == axis.length * axis.scale
    plain = between and method.mode == "linear" and not method.exclude_outside
    weighted = neighbours * weights if plain else apply_weights(neighbours, weights)
    return reshape(reduce("sum", weighted, (axis.number,)), (*x.shape[: axis.number], axis.size, *inner))


def _cast_result(y: Value, dtype: str, method: _Method) -> Value:
    """Casts the result back to `dtype`.

    Plain linear interpolation truncates to integers, as in onnxruntime. The other modes round and saturate.
    """
    if dtype not in FLOATS and (method.mode == "cubic" or method.antialias):
        low, high = integer_range(dtype)
        y = clamp(apply("round", y), low, min(high, math.nextafter(high + 1, 0)))
    return cast(y, dtype)
