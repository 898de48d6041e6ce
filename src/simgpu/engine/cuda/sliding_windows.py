"""Pads images and slides windows over them, for the cuda engine's convolutions and pools.

Images are [N, C, *spatial axes]. `shape` is that of the result, which has one element for each window. A
shader gives only the padding before each axis, and the padding after it follows from that shape.
"""

from torch import Tensor

from gpuspec.shaders import Geometry, Shape
from simgpu.engine.cuda.values import require

_MAX_SETTING = 1 << 30  # the libraries hold these in 32 bits


def fits_symmetric_padding(images: Tensor, geometry: Geometry, shape: Shape) -> bool:
    """Returns whether equal padding on both sides, which is all that PyTorch offers, gives this shape."""
    axes = zip(images.shape[2:], geometry.pads_before, geometry.spans, geometry.strides, strict=True)
    return shape[2:] == tuple((length + 2 * pad - span) // stride + 1 for length, pad, span, stride in axes)


def padded(images: Tensor, geometry: Geometry, shape: Shape, padding: float) -> Tensor:
    """Returns the images, padded or cropped to exactly what the windows reach."""
    axes = zip(shape[2:], geometry.strides, geometry.spans, strict=True)
    lengths = [max(count - 1, 0) * stride + span for count, stride, span in axes]
    reached = [slice(max(length - pad, 0)) for length, pad in zip(lengths, geometry.pads_before, strict=True)]
    kept = images[(..., *reached)]
    if list(kept.shape[2:]) == lengths:
        return kept
    result = images.new_full((len(images), *lengths, images.shape[1]), padding).movedim(-1, 1)
    inside = (
        slice(pad, pad + length) for pad, length in zip(geometry.pads_before, kept.shape[2:], strict=True)
    )
    result[(..., *inside)].copy_(kept)
    return result


def windows(images: Tensor, geometry: Geometry, shape: Shape, padding: float) -> Tensor:
    """Returns a view [N, C, *positions, *window] of the padded images."""
    result = padded(images, geometry, shape, padding)
    steps = zip(geometry.spans, geometry.strides, geometry.dilations, strict=True)
    for axis, (span, stride, dilation) in enumerate(steps, 2):
        result = result.unfold(axis, span, stride)[..., ::dilation].narrow(axis, 0, shape[axis])
    return result


def channels_last(tensor: Tensor) -> Tensor:
    """Returns the tensor with a dense, channels-last layout.

    Even axes of size 1 get the usual strides, since others can make PyTorch's convolution wrong.
    """
    moved = tensor.movedim(1, -1)
    return moved.contiguous().view(-1).view(moved.shape).movedim(-1, 1)


def check_geometry(images: Tensor, geometry: Geometry, shape: Shape) -> None:
    """Raises ValueError unless the window's settings fit the images and are within the libraries' limits."""
    require(images.ndim == len(shape) > 2 and len(images) == shape[0])
    settings = (geometry.size, geometry.strides, geometry.dilations, geometry.pads_before)
    for values, minimum in zip(settings, (1, 1, 1, 0), strict=True):
        require(len(values) == len(shape) - 2 and all(minimum <= value <= _MAX_SETTING for value in values))
