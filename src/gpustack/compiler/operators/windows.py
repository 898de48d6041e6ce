"""Convolution and pooling, over any number of axes."""

from typing import NamedTuple

from gpuspec.shaders import Convolution, Geometry, Shape, Window
from gpustack.compiler.call import Call, required
from gpustack.compiler.dtypes import FLOATS
from gpustack.compiler.ir import Value, accumulator, apply, cast, head, index, same_type, widened
from gpustack.compiler.table import operator
from gpustack.compiler.views import per_channel
from gpustack.skeleton import SkeletonError, tensor_size

_MAX_SETTING = 1 << 30  # of a window's size, stride, dilation or padding


class _Axis(NamedTuple):
    """How a window slides along one axis."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def slack(self) -> int:
        """How far the window can move within the padding."""
        return self.before + self.length + self.after - (self.size - 1) * self.dilation - 1

    def positions(self, ceil: bool) -> int:
        if not ceil:
            return self.slack // self.stride + 1
        last = -(-self.slack // self.stride)
        return last + 1 if last * self.stride < self.before + self.length else last

    def padded_to_same(self, extra_before: bool) -> "_Axis":
        total = max(0, (-(-self.length // self.stride) - 1) * self.stride - self.slack)
        before = (total + extra_before) // 2
        return self._replace(before=before, after=total - before)


class _Sliding(NamedTuple):
    axes: list[_Axis]
    geometry: Geometry
    positions: Shape
    auto_pad: str


def _slide(call: Call, x: Value, size: Shape, dilations: Shape | None, ceil: bool = False) -> _Sliding:
    rank = x.rank - 2
    size = _settings("kernel_shape", size, rank, least=1)
    strides = _settings("strides", call.integers("strides"), rank, least=1)
    dilations = _settings("dilations", dilations, rank, least=1)
    pads = _settings("pads", call.integers("pads"), 2 * rank, least=0)
    axes = list(map(_Axis, x.shape[2:], size, strides, dilations, pads[:rank], pads[rank:]))

    padding = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if padding != "NOTSET" and any(pads):
        raise SkeletonError("pads and auto_pad cannot both be given")
    if padding.startswith("SAME"):
        axes = [axis.padded_to_same(extra_before=padding == "SAME_LOWER") for axis in axes]
    positions = tuple(axis.positions(ceil) for axis in axes)
    if padding != "NOTSET" and positions != tuple(axis.positions(ceil=False) for axis in axes):
        # The specification's formula rounds down here, while its shape inference rounds up.
        raise SkeletonError(f"ceil_mode with auto_pad={padding} is ambiguous; export explicit pads")
    if min(positions) < 1:
        raise SkeletonError(f"a window of {list(size)} does not fit in shape {list(x.shape)}")
    tensor_size(x.dtype, x.shape[:2] + tuple(axis.before + axis.length + axis.after for axis in axes))
    geometry = Geometry(size, strides, dilations, tuple(axis.before for axis in axes))
    return _Sliding(axes, geometry, positions, padding)


def _settings(name: str, given: Shape | None, count: int, least: int) -> Shape:
    if given is None:
        return (least,) * count
    if len(given) != count or not all(least <= item <= _MAX_SETTING for item in given):
        raise SkeletonError(f"{name} must be {count} numbers from {least} to {_MAX_SETTING:,}")
    return given


def convolve(call: Call, x: Value, filters: Value) -> Value:
    """Takes Conv's attributes from the call. The result has the accumulator's type."""
    groups = call.integer("group", 1)
    fits = filters.rank == x.rank >= 3 and filters.shape[1] * groups == x.shape[1]
    if not (fits and 1 <= groups <= max(x.shape[1], 1)) or filters.shape[0] % groups:
        raise SkeletonError(
            f"filters of shape {list(filters.shape)} with group={groups} do not fit shape {list(x.shape)}"
        )
    if call.integers("kernel_shape") not in (None, filters.shape[2:]):
        raise SkeletonError(f"kernel_shape differs from that of the filters, {list(filters.shape[2:])}")
    sliding = _slide(call, x, filters.shape[2:], call.integers("dilations"))
    shape = (x.shape[0], filters.shape[0], *sliding.positions)
    return head(
        Convolution(sliding.geometry, groups), (x, filters), accumulator(same_type(x, filters)), shape
    )


@operator("Conv")
def conv(call: Call) -> Value:
    x, filters, bias = call.input(0, FLOATS, min_rank=3), call.input(1, min_rank=3), call.optional(2)
    y = convolve(call, x, filters)
    if bias is not None:
        same_type(x, bias)
        y += widened(per_channel(bias, y.shape))
    return cast(y, x.dtype)


def _slide_pool(call: Call, x: Value, dilations_since: int) -> _Sliding:
    size = required("kernel_shape", call.integers("kernel_shape"))
    dilations = call.integers("dilations") if call.opset >= dilations_since else None
    sliding = _slide(call, x, size, dilations, call.flag("ceil_mode", since=10))
    for axis in sliding.axes:
        straddles = axis.before and axis.dilation > axis.length
        if straddles or max(axis.before, axis.after) > (axis.size - 1) * axis.dilation:
            raise SkeletonError("with these pads, a window could hold nothing but padding")
        if sliding.auto_pad.startswith("SAME") and axis.slack % axis.stride > 1:
            # The formula gives a negative padding, which some runtimes crop by and others take as none.
            raise SkeletonError("auto_pad is ambiguous when strides pass the window; export explicit pads")
    return sliding


@operator("MaxPool")
def max_pool(call: Call) -> Value:
    x = call.input(0, FLOATS | {"int8", "uint8"}, min_rank=3)
    call.flag("storage_order")  # it orders only the second output, which is refused
    sliding = _slide_pool(call, x, dilations_since=10)
    return head(Window("max", sliding.geometry), (x,), x.dtype, x.shape[:2] + sliding.positions)


@operator("AveragePool")
def average_pool(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=3)
    count_pads = call.flag("count_include_pad")
    sliding = _slide_pool(call, x, dilations_since=19)
    sums = head(Window("sum", sliding.geometry), (x,), accumulator(x.dtype), x.shape[:2] + sliding.positions)
    divisor: Value | float = 1.0
    for number, axis in enumerate(sliding.axes):
        taps = _taps(axis, (sliding.positions[number], *[1] * (x.rank - number - 3)), count_pads)
        divisor = cast(taps, sums.dtype) * divisor if isinstance(taps, Value) else divisor * taps
    return cast(sums / divisor, x.dtype)


def _taps(axis: _Axis, shape: Shape, count_pads: bool) -> Value | int:
    """How many of a window's taps count, at each of its positions along the first axis of `shape`."""
    low, high = axis.before, axis.before + axis.length
    if count_pads:
        low, high = 0, high + axis.after
    if low == 0 and (shape[0] - 1) * axis.stride + (axis.size - 1) * axis.dilation < high:
        return axis.size
    start = index(shape, 0) * axis.stride

    def taps_before(edge: int) -> Value:
        return apply("min", apply("max", edge + axis.dilation - 1 - start, 0) / axis.dilation, axis.size)

    return taps_before(high) - taps_before(low)
