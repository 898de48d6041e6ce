"""Turns the items of a structural input that depend on data into sizes, each in a cell of the size table.

Memory is planned for each cell's upper end. That end follows from the shapes where it can: TopK's K is at
most the length of its axis. Otherwise it is the node's *bound*, which has a default and which users can
raise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from gpuspec.sizes import lower, maximum, upper
from grt.model.flatten.items import Interval, Item, limits
from grt.model.flatten.values import Edge

if TYPE_CHECKING:
    from grt.model.flatten.builder import FlatGraphBuilder


DEFAULT_PRODUCT = 1 << 20  # of all the sizes that depend on data in one input, at their default bounds


def sizes_for(
    g: FlatGraphBuilder, op: str, edge: Edge, traced: Sequence[Item], data: Edge | None, zero_copies: bool
) -> list[int]:
    """Returns the items of `edge`, an integer input of `op`, with a new size in place of each `Interval`.

    `data` is the node's first input. `zero_copies` says whether a 0 in a Reshape's shape copies a size.
    """
    shape = data.tensor.shape if data else ()
    longest = max(map(upper, shape), default=0)
    flat = g.reshape(g.cast(edge, "int64"), len(traced))
    if op == "Reshape" and data:
        return _new_shape(g, data, flat, traced, zero_copies)
    open_items = {item for item in traced if isinstance(item, Interval)}
    default = int(DEFAULT_PRODUCT ** (1 / len(open_items)))
    result = []
    for position, item in enumerate(traced):
        if not isinstance(item, Interval):
            result.append(cast(int, item))
            continue
        value = g.slice(flat, 0, position, position + 1)
        if op == "Slice":  # Any start or end beyond the axis means the same.
            value = g("Min", g("Max", value, -longest - 1), longest + 1)
            result.append(g.size_from(value, -longest - 1, longest + 1))
        elif op in ("TopK", "Split"):
            result.append(g.size_from(value, 0, longest))
        else:
            result.append(g.size_from(value, -max(longest, default) if op == "Pad" else 0, None, default))
    return result


def _new_shape(
    g: FlatGraphBuilder, data: Edge, shape: Edge, traced: Sequence[Item], zero_copies: bool
) -> list[int]:
    """Has the GPU resolve each 0 and -1 of a Reshape's shape. The sizes multiply to `data`'s count."""
    own = (*data.tensor.shape, *[0] * len(traced))[: len(traced)]
    if zero_copies:
        shape = g("Where", g("Equal", shape, 0), own, shape)
    if any(limits(item)[0] < 0 for item in traced):
        others = g("Max", g("Neg", g("ReduceProd", shape)), 1)
        shape = g("Where", g("Equal", shape, -1), g("Div", g("Size", data), others), shape)
    is_open = [isinstance(item, Interval) or item == -1 for item in traced]
    settled = [
        1 if opened else cast(int, item) or (size if zero_copies else 0)
        for item, opened, size in zip(traced, is_open, own, strict=True)
    ]
    most = upper(math.prod(size or 1 for size in data.tensor.shape)) // max(lower(math.prod(settled)), 1)
    pool = g.lowerer.next_cell if sum(is_open) > 1 else 0
    cells = {
        position: g.define_size(g.slice(shape, 0, position, position + 1), 0, most, pool)
        for position, opened in enumerate(is_open)
        if opened
    }
    if pool:
        g.require(math.prod(maximum(size, 1) for size in cells.values()), 0, most)
    return [cells.get(position, cast(int, item)) for position, item in enumerate(traced)]
