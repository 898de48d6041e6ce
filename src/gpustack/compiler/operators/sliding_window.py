"""How the window of a convolution or a pool slides, over any number of axes."""

from typing import NamedTuple

from gpuspec.shaders import Geometry, Shape
from gpustack.compiler.call import Call
from gpustack.compiler.ir import Value
from gpustack.compiler.views import select
from gpustack.skeleton import SkeletonError, tensor_size

_MAX_SETTING = 1 << 30  # of a window's size, stride, dilation or padding


class SlidingAxis(NamedTuple):
    """How a window slides along one axis. A negative `before` skips elements."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def slack(self) -> int:
        """How far the window can move within the padding."""
        return self.before + self.length + self.after - self.span

    def positions(self, ceil: bool) -> int:
        if not ceil:
            return self.slack // self.stride + 1
        last = -(-self.slack // self.stride)
        return last + 1 if last * self.stride < self.before + self.length else last

    def padded_to_same(self, extra_before: bool, spare: int | None) -> "SlidingAxis":
        """Strides that pass the window leave elements over, and the specification does not say where.

        Beyond the first `spare`, they are shared between the two ends. With None, all are at the far end.
        """
        total = (-(-self.length // self.stride) - 1) * self.stride - self.slack
        if total >= 0:
            before = (total + extra_before) // 2
        else:
            before = 0 if spare is None else -max(0, (-total - spare - extra_before) // 2)
        return self._replace(before=before, after=max(0, total - before))


class SlidingWindow(NamedTuple):
    axes: list[SlidingAxis]
    positions: Shape

    @property
    def geometry(self) -> Geometry:
        """For the images that `crop` gives."""
        _, size, strides, dilations, before, _ = zip(*self.axes, strict=True)
        return Geometry(size, strides, dilations, tuple(max(0, pad) for pad in before))

    @property
    def reach(self) -> Shape:
        """The lengths of the images with all the padding that the windows touch."""
        return tuple(
            max(axis.before + axis.length, (count - 1) * axis.stride + axis.span)
            for axis, count in zip(self.axes, self.positions, strict=True)
        )

    def crop(self, images: Value) -> Value:
        for number, axis in enumerate(self.axes, 2):
            if axis.before < 0:
                images = select(images, number, range(-axis.before, axis.length))
        return images


def settings(name: str, given: Shape | None, count: int, least: int) -> Shape:
    if given is None:
        return (least,) * count
    if len(given) != count or not all(least <= item <= _MAX_SETTING for item in given):
        raise SkeletonError(f"{name} must be {count} numbers from {least} to {_MAX_SETTING:,}")
    return given


def read_axes(call: Call, x: Value, size: Shape, dilations: Shape | None) -> tuple[list[SlidingAxis], str]:
    """The axes with their explicit pads, and the value of auto_pad."""
    rank = x.rank - 2
    size = settings("kernel_shape", size, rank, least=1)
    strides = settings("strides", call.integers("strides"), rank, least=1)
    dilations = settings("dilations", dilations, rank, least=1)
    pads = settings("pads", call.integers("pads"), 2 * rank, least=0)
    padding = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET"
    if padding != "NOTSET":  # old converters wrote both, and auto_pad wins
        pads = (0,) * len(pads)
    return list(map(SlidingAxis, x.shape[2:], size, strides, dilations, pads[:rank], pads[rank:])), padding


def place_windows(
    call: Call, x: Value, size: Shape, dilations: Shape | None, spare: int | None
) -> list[SlidingAxis]:
    axes, padding = read_axes(call, x, size, dilations)
    if padding.startswith("SAME"):
        return [axis.padded_to_same(padding == "SAME_LOWER", spare) for axis in axes]
    return axes


def slide(x: Value, axes: list[SlidingAxis], positions: Shape) -> SlidingWindow:
    """Refuses windows that do not fit, or whose padded images could not exist."""
    if min(positions) < 1:
        size = [axis.size for axis in axes]
        raise SkeletonError(f"a window of {size} does not fit in shape {list(x.shape)}")
    sliding = SlidingWindow(axes, positions)
    tensor_size(x.dtype, x.shape[:2] + sliding.reach)
    return sliding
