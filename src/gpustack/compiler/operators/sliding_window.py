"""Works out how the window of a convolution or a pool slides, from a node's strides, pads and dilations.

`convolution` and `pooling` use it. Images have the shape [N, C, ...], with any number of spatial axes.
"""

from typing import NamedTuple

from gpuspec.shaders import Geometry, Shape
from gpuspec.sizes import if_positive, lower, maximum
from gpustack.compiler.assumptions import at_most, require_fixed
from gpustack.compiler.call import Call
from gpustack.compiler.ir import Value
from gpustack.compiler.spans import span
from gpustack.compiler.views import select
from gpustack.skeleton import SkeletonError, tensor_size

_MAX_SETTING = 1 << 30  # of a window's size, stride, dilation or padding


class SlidingAxis(NamedTuple):
    """How a window of `size` elements slides along one axis of `length` elements.

    `before` and `after` are the padding at the two ends. A negative `before` skips elements.
    """

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        """Returns the distance that the dilated window covers."""
        return (self.size - 1) * self.dilation + 1

    @property
    def slack(self) -> int:
        """Returns how far the window can move within the padded axis."""
        return self.before + self.length + self.after - self.span

    def positions(self, ceil: bool) -> int:
        """Returns the number of places at which the window stops. With `ceil`, the last may overhang."""
        if not ceil:
            return self.slack // self.stride + 1
        last = -(-self.slack // self.stride)
        return if_positive(self.before + self.length - last * self.stride, last + 1, last)

    def padded_to_same(self, extra_before: bool, spare: int | None) -> "SlidingAxis":
        """Returns the axis with auto_pad's SAME padding. With `extra_before`, an odd element goes first.

        A stride longer than the window leaves elements over, and the specification does not say where. Beyond
        the first `spare`, they are shared between the two ends. If `spare` is None, all are at the far end.
        """
        total = (-(-self.length // self.stride) - 1) * self.stride - self.slack
        skipped = 0 if spare is None else maximum(0, (-total - spare - extra_before) // 2)
        before = if_positive(-total, -skipped, (total + extra_before) // 2)
        return self._replace(before=before, after=maximum(0, total - before))


class SlidingWindow(NamedTuple):
    """How a window slides along every spatial axis, and the number of its positions on each."""

    axes: list[SlidingAxis]
    positions: Shape

    @property
    def geometry(self) -> Geometry:
        """Returns the shader's description of the window, which applies to the images that `crop` returns."""
        _, size, strides, dilations, before, _ = zip(*self.axes, strict=True)
        return Geometry(size, strides, dilations, tuple(maximum(0, pad) for pad in before))

    @property
    def reach(self) -> Shape:
        """Returns the lengths of the images with all the padding that the windows touch."""
        return tuple(
            maximum(axis.before + axis.length, (count - 1) * axis.stride + axis.span)
            for axis, count in zip(self.axes, self.positions, strict=True)
        )

    def crop(self, images: Value) -> Value:
        """Returns a view of the images without the elements that a negative `before` skips."""
        for number, axis in enumerate(self.axes, 2):
            if lower(axis.before) < 0:
                images = select(images, number, span(maximum(-axis.before, 0), axis.length))
        return images


def check_window_attribute(name: str, given: Shape | None, count: int, least: int) -> Shape:
    """Checks an attribute that lists `count` integers, and returns it. If omitted, each is `least`."""
    if given is None:
        return (least,) * count
    require_fixed(name, *given)
    if len(given) != count or not all(least <= item <= _MAX_SETTING for item in given):
        raise SkeletonError(f"{name} must be {count} numbers from {least} to {_MAX_SETTING:,}")
    return given


def read_axes(call: Call, x: Value, size: Shape, dilations: Shape | None) -> tuple[list[SlidingAxis], str]:
    """Takes a node's strides and padding, and returns the axes with their explicit pads, and auto_pad."""
    rank = x.rank - 2
    size = check_window_attribute("kernel_shape", size, rank, least=1)
    strides = check_window_attribute("strides", call.integers("strides"), rank, least=1)
    dilations = check_window_attribute("dilations", dilations, rank, least=1)
    pads = check_window_attribute("pads", call.integers("pads"), 2 * rank, least=0)
    padding = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "") or "NOTSET"
    if padding != "NOTSET":  # old converters wrote both, and auto_pad wins
        pads = (0,) * len(pads)
    return list(map(SlidingAxis, x.shape[2:], size, strides, dilations, pads[:rank], pads[rank:])), padding


def place_windows(
    call: Call, x: Value, size: Shape, dilations: Shape | None, spare: int | None
) -> list[SlidingAxis]:
    """Returns the axes as `read_axes` does, with auto_pad applied. `padded_to_same` explains `spare`."""
    axes, padding = read_axes(call, x, size, dilations)
    if padding.startswith("SAME"):
        return [axis.padded_to_same(padding == "SAME_LOWER", spare) for axis in axes]
    return axes


def slide(x: Value, axes: list[SlidingAxis], positions: Shape, least: int = 1) -> SlidingWindow:
    """Returns the sliding window, which must stop at `least` positions or more along each axis.

    It also refuses one whose padded images are too large.
    """
    if not all(at_most(least, count) for count in positions):
        size = [axis.size for axis in axes]
        raise SkeletonError(f"a window of {size} does not fit in shape {list(x.shape)}")
    sliding = SlidingWindow(axes, positions)
    tensor_size(x.dtype, x.shape[:2] + sliding.reach)
    return sliding
