"""Resize and Upsample, one axis after another.

Shaders compute the tables of positions and weights. Coordinates are worked out in single precision, step
for step as in onnxruntime, because one that lands on an edge decides which element is nearest.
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
from gpustack.compiler.operators.interpolation import RADII, clamp, filter_weight, weighed, within
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.table import operator
from gpustack.compiler.views import reshape
from gpustack.skeleton import SkeletonError, tensor_size

_TIE = 1e-6  # a coordinate this near to a half counts as one
_TRACE = 1e-6  # a weight below this counts as zero
_CROP = "tf_crop_and_resize"
_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_ROUNDING = ("round_prefer_floor", "round_prefer_ceil")


class _Method(NamedTuple):
    """The defaults are what held before opset 11."""

    mode: str
    transform: str = "asymmetric"
    rounding: str = ""  # down when enlarging, and up when shrinking
    sharpness: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    outside: float = 0.0


class _Axis(NamedTuple):
    number: int
    length: int
    size: int
    scale: float
    start: float = 0.0
    end: float = 1.0

    @property
    def cropped(self) -> bool:
        return (self.start, self.end) != (0, 1)


def _single(number: float) -> float:
    return array("f", [number])[0]


def _upsample(call: Call) -> Value:
    """Also what Resize was in opset 10."""
    method = _Method(call.choice("mode", "nearest", "linear"))
    x = call.input(0, ANY if method.mode == "nearest" else NUMBERS)
    return _resample(x, _scaled(x, range(x.rank), _floats(call, 1)), method)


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
    listed, policy = None, "stretch"
    if call.opset >= 18:
        listed = call.integers("axes")
        policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    numbers = distinct_axes(listed or range(x.rank), x.rank)
    region, scales, sizes = _floats(call, 1), _floats(call, 2), call.integer_list("sizes", 3)
    if bool(scales) == bool(sizes):
        raise SkeletonError("exactly one of scales and sizes must be given")
    axes = _sized(x, numbers, sizes, policy) if sizes else _scaled(x, numbers, scales)
    if method.transform == _CROP and region:
        if len(region) != 2 * len(axes) or not all(map(math.isfinite, region)):
            raise SkeletonError(f"roi must be {2 * len(axes)} finite numbers")
        axes = [axis._replace(start=region[i], end=region[len(axes) + i]) for i, axis in enumerate(axes)]
    return _resample(x, axes, method)


def _floats(call: Call, position: int) -> list[float]:
    given = call.structural(position, FLOATS)
    return [] if given is None else list(map(_single, given.items))


def _scaled(x: Value, numbers: Sequence[int], scales: Sequence[float]) -> list[_Axis]:
    if len(scales) != len(numbers) or not all(0 < scale < 2**32 for scale in scales):
        raise SkeletonError(f"scales must be {len(numbers)} positive numbers, below 2**32")
    lengths = [x.shape[number] for number in numbers]
    return [
        _Axis(number, length, length if scale == 1 else int(_single(scale * length)), scale)
        for number, length, scale in zip(numbers, lengths, scales, strict=True)
    ]


def _sized(x: Value, numbers: Sequence[int], sizes: Sequence[int], policy: str) -> list[_Axis]:
    if len(sizes) != len(numbers) or min(sizes) < 0:
        raise SkeletonError(f"sizes must be {len(numbers)} numbers, none negative")
    lengths = [x.shape[number] for number in numbers]
    if any(size and not length for size, length in zip(sizes, lengths, strict=True)):
        raise SkeletonError(f"an empty axis of shape {list(x.shape)} cannot be enlarged")
    scales = [_single(size / length) if length else 1.0 for size, length in zip(sizes, lengths, strict=True)]
    if policy != "stretch":
        scales = [min(scales) if policy == "not_larger" else max(scales)] * len(scales)
        sizes = [int(_single(scales[0] * length) + 0.5) for length in lengths]
    return list(map(_Axis, numbers, lengths, sizes, scales))


def _resample(x: Tensor, axes: Sequence[_Axis], method: _Method) -> Value:
    sizes = {axis.number: axis.size for axis in axes}
    shape = tuple(sizes.get(number, length) for number, length in enumerate(x.shape))
    if not tensor_size(x.dtype, shape):
        return constant(x.dtype, 0, shape)
    if shape == x.shape and not any(axis.cropped for axis in axes):
        return x
    # Shrinking comes first, and the last axis, which is the dearest to index, while there is least of it.
    axes = [axis for axis in axes if axis.scale != 1 or axis.cropped]
    axes.sort(key=lambda axis: (axis.scale > 1, axis.number if axis.scale <= 1 else -axis.number))
    y: Value = x
    if method.mode == "nearest":
        for axis in axes:
            if not _repeats(axis, method):
                y = _take(y, axis, _nearest(axis, method))
        y = _repeated(y, [axis for axis in axes if _repeats(axis, method)])
    else:
        for axis in axes:
            y = _interpolated(y, axis, method, _working_type(x.dtype))
        y = _narrowed(y, x.dtype, method)
    for axis in axes:
        if axis.cropped:
            coordinates = _coordinates(axis, method.transform, trailing=x.rank - axis.number - 1)
            outside = cast(constant("float32", method.outside), x.dtype)
            y = where(within(coordinates, 0, axis.length - 1), y, outside)
    return y


def _coordinates(axis: _Axis, transform: str, trailing: int = 0) -> Value:
    """Where each output lies in the input, followed by `trailing` axes of size 1."""
    shape, last = (axis.size, *[1] * trailing), axis.length - 1
    position = cast(index(shape, 0), "float32")
    if axis.size == 1 and transform in ("pytorch_half_pixel", "align_corners", _CROP):
        return constant("float32", _single(axis.start + axis.end) * last / 2 * (transform == _CROP), shape)
    if transform in ("align_corners", _CROP):
        return position * (axis.end - axis.start) * last / (axis.size - 1) + axis.start * last
    if transform == "asymmetric":
        return position / axis.scale
    if transform == "tf_half_pixel_for_nn":
        return (position + 0.5) / axis.scale
    if transform == "half_pixel_symmetric":
        adjustment = _single(axis.size / _single(axis.scale * axis.length))
        offset = _single(axis.length / 2 * _single(1 - adjustment))
        return cast((cast(position, "float64") + 0.5) / axis.scale + offset - 0.5, "float32")
    return (position + 0.5) / axis.scale - 0.5


def _take(x: Value, axis: _Axis, positions: Value) -> Value:
    """Positions past an edge give the element at that edge."""
    shape = x.shape[: axis.number] + positions.shape + x.shape[axis.number + 1 :]
    indices = clamp(cast(positions, "int64"), 0, axis.length - 1)
    return main_op(Gather(axis.number), (x, indices, BAD_INDEX), x.dtype, shape)


def _rounding(axis: _Axis, method: _Method) -> str:
    return method.rounding or ("ceil" if axis.scale < 1 else "floor")


def _nearest(axis: _Axis, method: _Method) -> Value:
    coordinates, rounding = _coordinates(axis, method.transform), _rounding(axis, method)
    if rounding not in _ROUNDING:
        return apply(rounding, coordinates)
    below = apply("floor", coordinates)
    threshold = _TIE if rounding == "round_prefer_floor" else -_TIE
    return below + cast(compare("less", threshold, coordinates - below - 0.5), "float32")


def _repeats(axis: _Axis, method: _Method) -> bool:
    """Whether taking the nearest comes to repeating each element equally often."""
    if not axis.scale.is_integer() or axis.size != axis.length * axis.scale:
        return False
    if _rounding(axis, method) == "floor":
        return method.transform in ("asymmetric", "tf_half_pixel_for_nn")
    return method.rounding in _ROUNDING and method.transform in _CENTRED


def _repeated(x: Value, axes: Sequence[_Axis]) -> Value:
    if not axes:
        return x
    tensor = stored(x)
    shape, spread, strides = list(x.shape), list(x.shape), list(tensor.strides)
    for axis in sorted(axes, reverse=True):
        shape[axis.number] = axis.size
        spread.insert(axis.number + 1, axis.size // axis.length)
        strides.insert(axis.number + 1, 0)
    return reshape(Tensor(tensor.buffer, x.dtype, tuple(spread), tuple(strides), tensor.offset), tuple(shape))


def _working_type(dtype: str) -> str:
    return "float32" if dtype == "float32" or ITEM_SIZES[dtype] < 4 else "float64"


def _interpolated(x: Value, axis: _Axis, method: _Method, dtype: str) -> Value:
    """Takes all of each output's neighbours at once, weighs them, and sums."""
    squeeze = min(axis.scale, 1) if method.antialias else 1
    radius = math.ceil(RADII[method.mode] / squeeze)
    table = (2 * radius, axis.size)
    coordinates = cast(_coordinates(axis, method.transform), dtype)
    positions = apply("floor", coordinates) + cast(index(table, 0) - (radius - 1), dtype)
    weights = filter_weight(method.mode, (positions - coordinates) * squeeze, method.sharpness)
    if squeeze < 1:  # where the filter ends on an element, rounding can leave it a trace of a weight
        weights = stored(weights)
        weights = where(compare("less", apply("abs", weights), _TRACE), 0, weights)
    if method.exclude_outside:
        weights = where(within(positions, 0, axis.length - 1), weights, 0)
    if method.exclude_outside or squeeze < 1:
        weights = stored(weights)
        weights /= reduce("sum", weights, (0,))
    inner = x.shape[axis.number + 1 :]
    neighbours, weights = cast(_take(x, axis, positions), dtype), reshape(weights, table + (1,) * len(inner))
    # The commonest enlargement never samples an element's own position, so none of its weights is zero.
    between = method.transform in _CENTRED and axis.scale % 2 == 0 and axis.size == axis.length * axis.scale
    plain = between and method.mode == "linear" and not method.exclude_outside
    weighted = neighbours * weights if plain else weighed(neighbours, weights)
    return reshape(reduce("sum", weighted, (axis.number,)), (*x.shape[: axis.number], axis.size, *inner))


def _narrowed(y: Value, dtype: str, method: _Method) -> Value:
    """Plain linear interpolation truncates to integers, as in onnxruntime. The others round and saturate."""
    if dtype not in FLOATS and (method.mode == "cubic" or method.antialias):
        low, high = integer_range(dtype)
        y = clamp(apply("round", y), low, min(high, math.nextafter(high + 1, 0)))
    return cast(y, dtype)
