"""Random buffers, and views of them in every layout."""

import math
import random

import ml_dtypes
import numpy as np

from gpuspec.shaders import ITEM_SIZES, View

DTYPES = tuple(ITEM_SIZES)
LAYOUTS = ("dense", "channels last", "permuted", "sliced", "reversed", "broadcast")


def array_of(view, buffers):
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    item = ITEM_SIZES[view.dtype]
    strides = [step * item for step in view.strides]
    return np.ndarray(view.shape, view.dtype, buffers[view.buffer], view.offset * item, strides)


class Draft(random.Random):
    """A source of chance that collects the buffers of one job."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(self.getrandbits(64))
        self.buffers = []

    def chance(self, probability):
        return self.random() < probability

    def layout(self, usual=None, written=False):
        return usual if usual and self.chance(0.7) else self.choice(LAYOUTS[:-1] if written else LAYOUTS)

    def view(self, dtype, shape, values, layout=None, repeated=(), order=None):
        """In a new buffer that ends where the view does. `order` lists the axes from the outermost."""
        layout, axes = layout or self.layout(), list(range(len(shape)))
        if order is None:
            last = axes[:1] + axes[2:] + axes[1:2]
            mixed = self.sample(axes, len(axes))
            order = {"dense": axes, "channels last": last, "permuted": mixed}.get(layout)
            order = order or self.choice((axes, last, mixed))
        strides, step = [0] * len(shape), 1
        for axis in reversed(order):
            if axis in repeated or (layout == "broadcast" and self.chance(0.4)):
                continue
            gaps = layout == "sliced" and self.chance(0.5) and step * shape[axis] < 1 << 18
            step *= 2 if gaps and self.chance(0.3) else 1
            strides[axis] = -step if layout == "reversed" and self.chance(0.5) else step
            step *= max(shape[axis], 1) + (self.randint(1, 3) if gaps else 0)
        reach = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
        offset = (self.randint(0, 5) if layout == "sliced" else 0) - sum(min(each, 0) for each in reach)
        count = offset + sum(max(each, 0) for each in reach) + 1 if math.prod(shape) else 0
        self.buffers.append(self.values(dtype, count, values).view(np.uint8))
        return View(len(self.buffers) - 1, dtype, offset, tuple(shape), tuple(strides))

    def holding(self, array, layout=None, order=None):
        view = self.view(
            str(array.dtype), array.shape, "whole", layout or self.layout(written=True), (), order
        )
        array_of(view, self.buffers)[...] = array
        return view

    def values(self, dtype, count, kind):
        """Sums of `whole` values and products of `units` are exact in any order, also when `spiked`."""
        numbers, is_float = self.numbers, "float" in dtype
        if dtype == "bool":
            return numbers.random(count) < self.choice((0.03, 0.5, 0.97))
        if not is_float:
            limits = np.iinfo(dtype)
            values = numbers.integers(limits.min, limits.max, count, dtype, endpoint=True)
            if kind == "units":
                return values | 1
            small = numbers.integers(-3, 9, count).astype(dtype)
            edges = [0, 1, limits.bits - 1, limits.bits, limits.min, limits.max, limits.max // 2 + 1]
            return self._spiked(np.where(numbers.random(count) < 0.5, small, values), edges, 0.2)
        limits = ml_dtypes.finfo(dtype)
        if kind == "units":
            return self._spiked(numbers.choice([-1, 1], count).astype(dtype), [2, 0.5], 6 / (count + 6))
        if kind in ("real", "special"):
            values = numbers.standard_normal(count).astype(dtype)
            if kind == "real":
                return values
            values *= numbers.choice([1e-3, 1, 1, 4, 40], count).astype(dtype)
            edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 88.6, 103, 1e4, np.inf, np.nan]
            edges += [1 + 2**-11 + 2**-40]  # rounding it twice to half precision gives another number
            most, tiny = float(limits.max), float(limits.tiny)
            edges += [most, most**0.5, tiny, tiny / 8, float(limits.smallest_subnormal)]
            edges += [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 3 * 2**-25]  # ties, in 16 bits
            return self._spiked(values, edges + [-each for each in edges], 0.3)
        values = numbers.integers(-4, 5, count).astype(dtype)
        if kind == "spiked":
            return self._spiked(values, [np.nan, np.inf, -np.inf, -0.0], 3 / (count + 3))
        scales = {"whole": 1, "tiny": limits.smallest_subnormal, "huge": 2.0 ** (limits.maxexp // 2)}
        return values * np.asarray(scales[kind], dtype)

    def _spiked(self, values, spikes, share):
        where = np.flatnonzero(self.numbers.random(len(values)) < share)
        values[where] = self.numbers.choice(np.array(spikes, values.dtype), len(where))
        return values
