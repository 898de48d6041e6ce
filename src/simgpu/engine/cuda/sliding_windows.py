"""Sliding windows over images [N, C, ...]. `shape` is that of a result, with one element for each window."""

from torch import Tensor

from gpuspec.shaders import Geometry, Shape
from simgpu.engine.cuda.values import require

_MAX_SETTING = 1 << 30  # the libraries hold these in 32 bits


def pads_itself(images: Tensor, geometry: Geometry, shape: Shape) -> bool:
    """Whether equal padding on both sides, which is all that PyTorch offers, gives this many windows."""
    axes = zip(images.shape[2:], geometry.pads_before, _spans(geometry), geometry.strides, strict=True)
    return shape[2:] == tuple((length + 2 * pad - span) // stride + 1 for length, pad, span, stride in axes)


def padded(images: Tensor, geometry: Geometry, shape: Shape, padding: float) -> Tensor:
    """Exactly what the windows reach."""
    axes = zip(shape[2:], geometry.strides, _spans(geometry), strict=True)
    lengths = [max(count - 1, 0) * stride + span for count, stride, span in axes]
    kept = images[
        (..., *(slice(max(n - pad, 0)) for n, pad in zip(lengths, geometry.pads_before, strict=True)))
    ]
    if list(kept.shape[2:]) == lengths:
        return kept
    result = images.new_full((len(images), *lengths, images.shape[1]), padding).movedim(-1, 1)
    inside = (slice(pad, pad + n) for pad, n in zip(geometry.pads_before, kept.shape[2:], strict=True))
    result[(..., *inside)].copy_(kept)
    return result


def windows(images: Tensor, geometry: Geometry, shape: Shape, padding: float) -> Tensor:
    """A view [N, C, *positions, *window] of the padded images."""
    result = padded(images, geometry, shape, padding)
    steps = zip(_spans(geometry), geometry.strides, geometry.dilations, strict=True)
    for axis, (span, stride, dilation) in enumerate(steps, 2):
        result = result.unfold(axis, span, stride)[..., ::dilation].narrow(axis, 0, shape[axis])
    return result


def channels_last(tensor: Tensor) -> Tensor:
    """Dense, and with the usual strides even along axes of size 1: others can make a convolution wrong."""
    moved = tensor.movedim(1, -1)
    return moved.contiguous().view(-1).view(moved.shape).movedim(-1, 1)


def check(images: Tensor, geometry: Geometry, shape: Shape) -> None:
    require(images.ndim == len(shape) > 2 and len(images) == shape[0])
    settings = (geometry.size, geometry.strides, geometry.dilations, geometry.pads_before)
    for values, least in zip(settings, (1, 1, 1, 0), strict=True):
        require(len(values) == len(shape) - 2 and all(least <= value <= _MAX_SETTING for value in values))


def _spans(geometry: Geometry) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(geometry.size, geometry.dilations, strict=True)]
