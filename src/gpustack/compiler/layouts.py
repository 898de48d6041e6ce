"""Chooses the memory layouts in which convolutions, pools and matrix products read their operands fastest.

Images get their channels innermost, and weights are packed as `gpuspec.filter_packing` describes. Only
floats of up to 32 bits are worth this, and they keep their width. A copy that is made from weights alone is
computed once, by the set-up jobs, and all of its readers share it.
"""

import math
from collections.abc import Callable, Hashable

from gpuspec.filter_packing import PANEL, packed_shape
from gpuspec.shaders import MAX_RANK, NARROW_FLOATS, Geometry, Pack, Shape
from gpuspec.sizes import exceeds, upper, varies
from gpustack.compiler.ir import (
    Tensor,
    Value,
    accumulator,
    channels_last_strides,
    copy,
    dense_strides,
    main_op,
)
from gpustack.compiler.views import transpose

THIN = 4  # up to this many rows, a product's speed is limited by reading its weights, in whatever layout

_FEW_CHANNELS = 4  # too few to fill a vector
_MAX_PADDING = 1 << 22  # elements
_FETCH_COST = 12  # fetching a filter from memory takes about as long as using it on this many tiles


def channels_last(images: Value) -> Value:
    """Returns images of floats with their channels innermost, copying them if needed.

    Doubles and integers stay as they are.
    """
    if accumulator(images.dtype) != "float32" or not exceeds(images.shape[1], 1) or not images.count:
        return images
    strides = channels_last_strides(images.shape)
    if not isinstance(images, Tensor):
        return copy(images, strides)
    return (
        images if images.strides[1] == 1 else _shared_copy(images, "channels", lambda: copy(images, strides))
    )


def for_windows(images: Value) -> Value:
    """Lays out images for a pool or a depthwise convolution: channels last, unless there are very few."""
    return channels_last(images) if exceeds(images.shape[1], _FEW_CHANNELS) else images


def depthwise_filters(filters: Tensor) -> Tensor:
    """Returns a depthwise convolution's filters with axis 0 innermost, to match the images' channels."""
    *window, count = dense_strides((*filters.shape[1:], filters.shape[0]))
    return _shared_copy(filters, "depthwise", lambda: copy(filters, (count, *window)))


def worth_packing(filters: Tensor, groups: int = 1) -> bool:
    """Returns whether the filters can be packed, without too much padding."""
    if (
        accumulator(filters.dtype) != "float32"
        or not filters.count
        or varies(*filters.shape)
        or filters.rank + 2 > MAX_RANK
    ):
        return False
    return math.prod(packed_shape(filters.shape, groups)) - filters.count <= _MAX_PADDING


def packed(filters: Tensor, groups: int = 1, tile: int = 0) -> Tensor:
    """Returns the filters packed into panels, after Winograd's transform if `tile` is not 0."""

    def pack() -> Tensor:
        shape = packed_shape(filters.shape, groups, tile, keeps_taps=bool(tile))
        term = main_op(Pack(groups, tile, keeps_taps=bool(tile)), (filters,), filters.dtype, shape)
        if not tile:
            return copy(term)
        # Each of the transform's positions is a product of its own, so its panels lie together.
        group, position, panel, *inner = dense_strides((shape[0], shape[2], shape[1], *shape[3:]))
        return copy(term, (group, panel, position, *inner))

    return _shared_copy(filters, (groups, tile), pack)


def packed_matrix(a: Value, b: Value) -> Tensor | None:
    """Returns `b` packed for the product of `a` and `b`, or None unless it is a weight and packing pays.

    The set-up should keep a single copy of a weight. So none is packed that a look-up reads in place, and a
    product of at most `THIN` rows with float32 uses a packed copy only if another product has made one
    already. Weights of 16 bits are packed for any number of rows, since they are read faster that way.
    """
    if b.rank != 2:
        return None
    filters = transpose(b, (1, 0))
    if made := filters.buffer.rearranged.get(_copy_key(filters, (1, 0))):
        return made
    is_thin = upper(math.prod(a.shape[:-1])) <= THIN and filters.dtype not in NARROW_FLOATS
    if is_thin or filters.buffer.read_in_place:
        return None
    return packed(filters) if filters.known and worth_packing(filters) else None


def winograd_tile(filters: Tensor, geometry: Geometry, groups: int, shape: Shape) -> int:
    """Returns the cheapest Winograd tile size for a convolution whose result has `shape`, or 0 for none.

    Filters that a job computes never use Winograd, since they may hold integers, whose sums must stay exact.
    Nor do filters of 16 bits, whose transform would take up to ten times their memory.
    """
    plain = geometry.size == (3, 3) and geometry.strides == geometry.dilations == (1, 1)
    stored_as_float32 = filters.dtype == "float32" and not filters.buffer.kernels
    if not (plain and stored_as_float32) or min(filters.shape[1], shape[1] // groups) < PANEL:
        return 0

    def cost(tile: int) -> int:
        tiles = upper(shape[0]) * math.prod(-(-upper(length) // max(tile, 1)) for length in shape[2:])
        return ((tile + 2) ** 2 if tile else 9) * (tiles + _FETCH_COST)

    return min((0, 2, 4), key=cost)


def _copy_key(tensor: Tensor, layout: Hashable) -> Hashable:
    return layout, tensor.offset, tensor.shape, tensor.strides


def _shared_copy(tensor: Tensor, layout: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """Returns the copy of `tensor` in `layout`, and calls `make` only if there is none yet."""
    key = _copy_key(tensor, layout)
    if key not in tensor.buffer.rearranged:
        made = make()
        made.buffer.role = "Layout"
        tensor.buffer.rearranged[key] = made
    return tensor.buffer.rearranged[key]
