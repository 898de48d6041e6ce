"""Lays out the operands of products and windows as the GPU reads them fastest.

Only single precision is worth it. What is made from weights alone is made once, in the set-up.
"""

import math
from collections.abc import Callable, Hashable

from gpuspec.filter_packing import PANEL, packed_shape
from gpuspec.shaders import MAX_RANK, Geometry, Pack, Shape
from gpustack.compiler.ir import Tensor, Value, channels_last_strides, copy, dense_strides, main_op
from gpustack.compiler.views import transpose

THIN = 4  # a product with no more rows is bound by reading its weights, in whatever layout

_FEW_CHANNELS = 4  # too few to fill a vector
_MAX_PADDING = 1 << 22  # elements
_FETCH_COST = 12  # fetching a filter from memory takes about as long as using it on this many tiles


def channels_last(images: Value) -> Value:
    if images.dtype != "float32" or images.shape[1] < 2 or not images.count:
        return images
    strides = channels_last_strides(images.shape)
    if not isinstance(images, Tensor):
        return copy(images, strides)
    return images if images.strides[1] == 1 else _shared(images, "channels", lambda: copy(images, strides))


def for_windows(images: Value) -> Value:
    return channels_last(images) if images.shape[1] > _FEW_CHANNELS else images


def depthwise_filters(filters: Tensor) -> Tensor:
    """With the filters innermost, as the channels of the images are."""
    *window, count = dense_strides((*filters.shape[1:], filters.shape[0]))
    return _shared(filters, "depthwise", lambda: copy(filters, (count, *window)))


def worth_packing(filters: Tensor, groups: int = 1) -> bool:
    if filters.dtype != "float32" or not filters.count or filters.rank + 2 > MAX_RANK:
        return False
    return math.prod(packed_shape(filters.shape, groups)) - filters.count <= _MAX_PADDING


def packed(filters: Tensor, groups: int = 1, tile: int = 0) -> Tensor:
    def pack() -> Tensor:
        shape = packed_shape(filters.shape, groups, tile, keeps_taps=bool(tile))
        term = main_op(Pack(groups, tile, keeps_taps=bool(tile)), (filters,), filters.dtype, shape)
        if not tile:
            return copy(term)
        # Each of the transform's positions is a product of its own, so its panels lie together.
        group, position, panel, *inner = dense_strides((shape[0], shape[2], shape[1], *shape[3:]))
        return copy(term, (group, panel, position, *inner))

    return _shared(filters, (groups, tile), pack)


def packed_matrix(a: Value, b: Value) -> Tensor | None:
    """The right-hand side of a product, if it is a weight and packing pays.

    A thin product joins one that has packed the weight already, so that the set-up keeps a single copy.
    """
    if b.rank != 2:
        return None
    filters = transpose(b, (1, 0))
    if math.prod(a.shape[:-1]) <= THIN:
        return filters.buffer.rearranged.get(_key(filters, (1, 0)))
    return packed(filters) if filters.known and worth_packing(filters) else None


def winograd_tile(filters: Tensor, geometry: Geometry, groups: int, shape: Shape) -> int:
    """The cheapest for a convolution whose result has this shape; 0 for none.

    Computed filters get none, since they may hold integers, whose sums must stay exact.
    """
    plain = geometry.size == (3, 3) and geometry.strides == geometry.dilations == (1, 1)
    if not plain or filters.buffer.kernels or min(filters.shape[1], shape[1] // groups) < PANEL:
        return 0

    def cost(tile: int) -> int:
        tiles = shape[0] * math.prod(-(-length // max(tile, 1)) for length in shape[2:])
        return ((tile + 2) ** 2 if tile else 9) * (tiles + _FETCH_COST)

    return min((0, 2, 4), key=cost)


def _key(tensor: Tensor, layout: Hashable) -> Hashable:
    return layout, tensor.offset, tensor.shape, tensor.strides


def _shared(tensor: Tensor, layout: Hashable, make: Callable[[], Tensor]) -> Tensor:
    key = _key(tensor, layout)
    if key not in tensor.buffer.rearranged:
        tensor.buffer.rearranged[key] = made = make()
        made.buffer.role = "Layout"
    return tensor.buffer.rearranged[key]
