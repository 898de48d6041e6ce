"""Works out, for `resize`, how long each resized axis is and where its elements lie in the input.

Both are computed in single precision, step for step as in onnxruntime, because the rounding of a number that
lands on an edge decides a length, or which element is nearest.
"""

from array import array
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from gpuspec.sizes import SizeVaries, if_positive, upper, varies
from gpustack.compiler.assumptions import at_most, filled_unless_empty, not_negative
from gpustack.compiler.ir import Value, cast, compare, constant, index, stored, where
from gpustack.skeleton import SkeletonError

CROP = "tf_crop_and_resize"
MAX_SCALE = 2**32

_PRECISION = 24  # the bits of a float32's significand
_SIMPLE_DENOMINATOR = 4096


class Axis(NamedTuple):
    """How one axis is resized: from `length` elements to `size`, over the region from `start` to `end`.

    A setting that only the run decides is a float32 scalar.
    """

    number: int
    length: int
    size: int
    scale: float | Value
    start: float | Value = 0.0
    end: float | Value = 1.0

    @property
    def cropped(self) -> bool:
        return (self.start, self.end) != (0, 1)

    @property
    def enlarges(self) -> bool:
        """Returns whether the axis grows. If the run decides that, this is a guess."""
        return upper(self.size) > upper(self.length) if isinstance(self.scale, Value) else self.scale > 1


def round_to_float32(number: float) -> float:
    return array("f", [number])[0]


def as_float32(number: float | Value) -> Value:
    """Returns a number, a size or a setting as a scalar."""
    return number if isinstance(number, Value) else constant("float32", number)


def axes_from_scales(x: Value, numbers: Sequence[int], scales: Sequence[float]) -> list[Axis]:
    if len(scales) != len(numbers) or not all(0 < scale < MAX_SCALE for scale in scales):
        raise SkeletonError(f"scales must be {len(numbers)} positive numbers, below 2**32")
    return [
        Axis(number, x.shape[number], _scaled_length(x.shape[number], scale), scale)
        for number, scale in zip(numbers, scales, strict=True)
    ]


def axes_from_sizes(x: Value, numbers: Sequence[int], sizes: Sequence[int]) -> list[Axis]:
    if len(sizes) != len(numbers) or not not_negative(tuple(sizes)):
        raise SkeletonError(f"sizes must be {len(numbers)} numbers, none negative")
    lengths = [x.shape[number] for number in numbers]
    if not all(map(filled_unless_empty, lengths, sizes)):
        raise SkeletonError(f"an empty axis of shape {list(x.shape)} cannot be enlarged")
    return list(map(Axis, numbers, lengths, sizes, map(_scale_between, lengths, sizes)))


def keep_aspect_ratio(axes: Sequence[Axis], policy: str) -> list[Axis]:
    """Gives all axes one scale, the least or the greatest. The host rewrites a node whose sizes vary."""
    scales = [axis.scale for axis in axes if not isinstance(axis.scale, Value)]
    if len(scales) < len(axes) or varies(*(axis.length for axis in axes)):
        raise SizeVaries
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [
        axis._replace(size=int(round_to_float32(scale * axis.length) + 0.5), scale=scale) for axis in axes
    ]


def _scale_between(length: int, size: int) -> float | Value:
    if length in (0, size):
        return 1.0
    if not varies(length, size):
        return round_to_float32(size / length)
    if not varies(times := size // length) and times * length == size:
        return round_to_float32(times)
    if size and not varies(times := length // size) and times * size == length:
        return round_to_float32(1 / times)
    return stored(as_float32(size) / as_float32(length))


def _scaled_length(length: int, scale: float) -> int:
    """Returns the product of a length and a scale, rounded to single precision and then down."""
    if scale == 1:
        return length
    if not varies(length):
        return int(round_to_float32(scale * length))
    size = _scaled_by_fraction(length, Fraction(scale))
    # Beyond this a float32 no longer holds every whole number, and the formula would be wrong.
    if not (at_most(length, 1 << _PRECISION) and at_most(size, 1 << _PRECISION)):
        raise SizeVaries
    return size


def _scaled_by_fraction(length: int, scale: Fraction) -> int:
    # A simple formula, such as n // 3, lets later nodes see that two sizes are equal.
    simple = scale.limit_denominator(_SIMPLE_DENOMINATOR)
    size = length * simple.numerator // simple.denominator
    divides = size * simple.denominator == length * simple.numerator
    gap = Fraction(1, 1 if divides else simple.denominator)  # at least, up to the next whole number
    error = (scale - simple) / scale
    rounding = Fraction(1, 1 << _PRECISION)
    never_short = error > -rounding / 2 + rounding**2
    never_over = (divides and not error) or upper(length) * scale * (abs(error) + rounding) < gap
    if never_short and never_over:
        return size
    # A product rounds up to a whole number from half a unit in the last place below it. That unit doubles at
    # each power of two.
    product = length * scale.numerator
    half_unit = sum(
        if_positive(product + 1 - (1 << bit), 1 << max(bit - _PRECISION - 1, 0), 0)
        for bit in range(_PRECISION, upper(product).bit_length())
    )
    return (product + half_unit) // scale.denominator


def unscaled_if_same_shape(axes: Sequence[Axis]) -> list[Axis]:
    """Makes every scale 1 in a run in which no size changes, since onnxruntime then copies the input."""
    changes = [abs(axis.size - axis.length) for axis in axes]
    never = any(not isinstance(axis.scale, Value) and not 1 <= axis.scale < 2 for axis in axes)
    if never or any(axis.cropped for axis in axes) or not all(varies(size) or not size for size in changes):
        return list(axes)
    same = compare("equal", constant("int64", sum(changes)), 0)
    return [
        axis if axis.scale == 1 else axis._replace(scale=stored(where(same, 1, as_float32(axis.scale))))
        for axis in axes
    ]


def coordinates(axis: Axis, transform: str, trailing: int = 0) -> Value:
    """Returns where each output element lies in the input, followed by `trailing` axes of size 1."""
    position = cast(index((axis.size, *[1] * trailing), 0), "float32")
    found = _transformed(position, axis, transform)
    if transform in ("pytorch_half_pixel", "align_corners", CROP) and (varies(axis.size) or axis.size == 1):
        centre = (as_float32(axis.start) + axis.end) * (axis.length - 1) / 2 if transform == CROP else 0.0
        found = where(compare("equal", constant("int64", axis.size), 1), centre, found)
    if isinstance(axis.scale, Value) and not axis.cropped:
        found = where(compare("equal", axis.scale, 1), position, found)
    return found


def _transformed(position: Value, axis: Axis, transform: str) -> Value:
    scale, last = as_float32(axis.scale), axis.length - 1
    if transform in ("align_corners", CROP):
        start = as_float32(axis.start)
        return position * (as_float32(axis.end) - start) * last / (axis.size - 1) + start * last
    if transform == "asymmetric":
        return position / scale
    if transform == "tf_half_pixel_for_nn":
        return (position + 0.5) / scale
    if transform == "half_pixel_symmetric":
        offset = as_float32(axis.length) / 2 * (1 - as_float32(axis.size) / (scale * axis.length))
        wide = (cast(position, "float64") + 0.5) / cast(scale, "float64") + cast(offset, "float64")
        return cast(wide - 0.5, "float32")
    return (position + 0.5) / scale - 0.5
