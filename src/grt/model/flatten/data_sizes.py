"""Turns the items of a structural input that depend on data into sizes, each in a cell of the size table.

Memory is planned for each cell's upper end. That end follows from the shapes where it can: TopK's K is at
most the length of its axis. Otherwise it is the node's *bound*, which has a default and which users can
raise.
"""

import math
from collections.abc import Mapping, Sequence
from typing import cast

from gpuspec.sizes import lower, maximum, upper, varies
from gpustack.compiler.dtypes import INDICES
from gpustack.compiler.operators.indexing import OPEN_ENDS
from gpustack.skeleton import OPSETS, Attribute, Structural
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.item_tracing import MAX_TRACED
from grt.model.flatten.items import Interval, Item, is_fixed, limits
from grt.model.flatten.values import Edge

DEFAULT_PRODUCT = 1 << 20  # of all the sizes that depend on data in one input, at their default bounds


_ENDS, _STEPS = 2, 4  # among a Slice's inputs


class SizeFollowingBuilder(FlatGraphBuilder):
    """A builder whose structural inputs may hold sizes that vary, or that depend on data."""

    follows_data = True

    def _can_vary(self, edge: Edge, takes_sizes: bool) -> bool:
        if edge.tensor.known:
            return False
        if not takes_sizes and not varies(*edge.tensor.shape):
            return edge.tensor.count <= MAX_TRACED and all(map(is_fixed, self.items(edge)))
        return takes_sizes and edge.tensor.dtype in INDICES and not varies(*edge.tensor.shape)

    def _structural_input(
        self,
        op: str,
        edge: Edge,
        position: int,
        inputs: Sequence[Edge | None],
        attributes: Mapping[str, Attribute],
    ) -> Structural:
        if edge.tensor.known:
            return self._structural(edge)
        traced = self.items(edge)
        if any(isinstance(item, Interval) for item in traced):
            with self.expanding(edge.name, OPSETS[-1]):
                flat = self.reshape(self.cast(edge, "int64"), len(traced))
                if op == "Slice" and position == _ENDS and (steps := next(iter(inputs[_STEPS:]), None)):
                    flat = _close_open_ends(self, flat, steps)
                data = inputs[0] if position else None
                traced = list(_sizes_for(self, op, flat, traced, data, not attributes.get("allowzero")))
        return Structural(edge.tensor.dtype, edge.tensor.shape, tuple(cast(list[float], traced)))


def _close_open_ends(g: FlatGraphBuilder, ends: Edge, steps: Edge) -> Edge:
    """Gives a backward Slice's open ends the value that means "to the start" after clamping too."""
    is_open = g("Or", *(g("Equal", ends, end) for end in OPEN_ENDS))
    return g("Where", g("And", is_open, g("Less", steps, 0)), -OPEN_ENDS[-1], ends)


def _sizes_for(
    g: FlatGraphBuilder, op: str, flat: Edge, traced: Sequence[Item], data: Edge | None, zero_copies: bool
) -> list[int]:
    """Returns the items of `flat`, an int64 input of `op`, with a new size in place of each `Interval`.

    `data` is the node's first input. `zero_copies` says whether a 0 in a Reshape's shape copies a size.
    """
    shape = data.tensor.shape if data else ()
    longest = max(map(upper, shape), default=0)
    if op == "Reshape" and data:
        return _new_shape(g, data, flat, traced, zero_copies)
    open_items = {item for item in traced if isinstance(item, Interval)}
    default = int(DEFAULT_PRODUCT ** (1 / len(open_items)))
    if op not in ("Slice", "TopK", "Split"):  # The node has one bound, which must suit its largest size.
        g.bound(default, max(item.high for item in open_items))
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
