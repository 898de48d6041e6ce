"""Random main ops. Sizes gather around the widths of vectors, panels, strips and blocks."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuspec import shaders
from gpuspec.filter_packing import packed_shape
from gpuspec.shaders import Geometry
from simgpu.engine.reference.packing import pack
from support.random_shaders_memory import DTYPES

_EDGES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 95, 96, 97, 127, 129)
_FAR_EDGES = (191, 193, 255, 256, 257, 511, 513, 1023, 1025, 2047, 2049, 4100, 8193)


class RandomMainOp(NamedTuple):
    main_op: object
    operands: tuple
    dtype: str
    shape: tuple
    layout: str = "dense"  # the usual one for the result
    column: int = 1  # the axis of a bias
    error: float = 0  # that the order of its sums may cause, in units of the precision
    plain: object = None  # the filters, if they were packed


def sizes(draft, count, budget, least=1):
    """Whose product is at most about `budget`."""
    found = []
    for left in range(count, 0, -1):
        most = budget if left == 1 or draft.chance(0.3) else budget ** (1.3 / left)
        fitting = [size for size in (*_EDGES, *_FAR_EDGES) if least <= size <= most] or [least]
        found.append(draft.choice(fitting[-4:] if draft.chance(0.5) else fitting))
        budget /= found[-1]
    return draft.sample(found, count)


def any_shape(draft, budget, least_rank=0):
    shape = sizes(draft, draft.randint(least_rank, 5), budget)
    if shape and draft.chance(0.03):
        shape[draft.randrange(len(shape))] = 0
    return tuple(shape)


def _dtype(draft, single=0.7):
    if draft.chance(single):
        return "float32"
    return draft.choice(shaders.NARROW_FLOATS if draft.chance(0.5) else DTYPES)


def _weight_type(draft, dtype):
    """Rows and images of float32 often meet narrower weights."""
    return draft.choice(shaders.NARROW_FLOATS) if dtype == "float32" and draft.chance(0.3) else dtype


def _values(draft, dtype, depth):
    """Of the first operand and the second, and the error that they allow."""
    if "float" in dtype and draft.chance(0.25):
        return "real", "real", 8 * (depth + 1) ** 0.5 + 2 * depth
    return draft.choice(("whole", "whole", "spiked", "tiny", "huge")), "whole", 0


def _geometry(draft, positions, kind=None):
    """Also returns the lengths of the images."""
    axes, pointwise = [], kind is None and draft.chance(0.2)
    for count in positions:
        size = 3 if kind else draft.choice((1, 2, 3, 3, 5) if len(positions) < 3 else (1, 2, 3))
        stride, dilation = (1, 1) if kind else (draft.choice((1, 1, 2, 3)), draft.choice((1, 1, 1, 2)))
        before = draft.choice((0, size // 2, size // 2, size + 1))
        after = draft.choice((before, before, 0, 1, -1))
        length = max(1, (count - 1) * stride + (size - 1) * dilation + 1 - before - after)
        axes.append((1, 1, 1, 0, count) if pointwise else (size, stride, dilation, before, length))
    *settings, lengths = zip(*axes, strict=True)
    return Geometry(*settings), lengths


def _packed(draft, filters, groups=1, tile=0, keeps_taps=False):
    packed = pack(filters, groups, tile, keeps_taps)
    by_position = (0, 2, 1, 3, 4) if keeps_taps else (0, 2, 3, 1, 4, 5)
    order = by_position if tile and draft.chance(0.5) else None
    return draft.holding(packed, "dense" if draft.chance(0.85) else None, order)


def convolution(draft, budget, kind, tile=0):
    dtype, rank = "float32" if tile else _dtype(draft), 2 if tile else draft.choice((1, 2, 2, 3))
    count, groups = draft.choice((1, 1, 2, 3)), draft.choice((1, 1, 1, 2, 3))
    if kind == "depthwise":
        groups, area = sizes(draft, 2, budget / count)
        channels = each = 1
    else:
        channels, each, area = sizes(draft, 3, 8 * budget / count / groups)
        channels = min(channels, 257) + (15 if tile and draft.chance(0.9) else 0)
    positions = sizes(draft, rank, min(area, 2000))
    geometry, lengths = _geometry(draft, positions, tile or None)
    if kind == "wide":  # the window and its positions change places
        size = tuple(length + 3 * (draft.chance(0.7) or rank < 3) for length in positions)
        count, channels, positions = min(channels, 33), count, geometry.size
        lengths = [length + 3 for length in lengths]
        geometry = Geometry(size, geometry.dilations, geometry.strides, geometry.pads_before)
    first, second, error = _values(draft, dtype, channels * math.prod(geometry.size))
    if tile:
        first, second, error = "real", "real", 60 * tile * channels**0.5
    images = draft.view(dtype, (count, groups * channels, *lengths), first, draft.layout("channels last"))
    shape, plain = (groups * each, channels, *geometry.size), None
    keeps_taps = bool(tile) and draft.chance(0.5)
    weights = dtype if tile or kind == "wide" else _weight_type(draft, dtype)
    if kind == "packed":
        plain = draft.values(weights, math.prod(shape), second).reshape(shape)
        filters = _packed(draft, plain, groups, tile, keeps_taps)
    elif kind == "depthwise" and draft.chance(0.8):
        filters = draft.view(weights, shape, second, "dense", order=(*range(1, len(shape)), 0))
    else:
        filters = draft.view(weights, shape, second)
    main_op, result = (
        shaders.Convolution(geometry, groups, kind == "packed", tile, keeps_taps),
        (count, shape[0], *positions),
    )
    return RandomMainOp(main_op, (images, filters), dtype, result, "channels last", 1, error, plain)


def product(draft, budget, kind):
    dtype = _dtype(draft)
    stack = sizes(draft, draft.randint(1, 3), 12) if kind == "stacked" or draft.chance(0.2) else []
    budget = 24 * budget / math.prod(stack)
    rows, depth, columns = sizes(draft, 3, budget)
    if kind == "thin":
        rows, (depth, columns) = draft.randint(1, 4), sizes(draft, 2, budget / 4)
    if kind == "large" and budget > 1000:  # enough for large_product.c, and at times for several tiles
        stack, depth = stack[:1] if math.prod(stack) < 3 else [], draft.randint(128, 300)
        rows, columns = draft.choice(((96, 1), (97, 70), (130, 16), (771, 5), (96, 790)))
    depth *= kind == "packed" or draft.chance(0.98)
    first, second, error = _values(draft, dtype, depth)
    stacks, plain = [stack, stack], None
    if draft.chance(0.6) and kind != "packed":
        stacks[draft.randrange(2)] = [draft.choice((1, n)) for n in stack[draft.randint(0, len(stack)) :]]
    a = draft.view(dtype, (*stacks[0], rows, depth), first, draft.layout("dense"))
    weights = _weight_type(draft, dtype)
    if kind == "packed":
        plain = draft.values(weights, columns * depth, second).reshape(columns, depth)
        b = _packed(draft, plain)
    else:
        b = draft.view(weights, (*stacks[1], depth, columns), second)
    main_op = shaders.MatrixProduct(kind == "packed")
    return RandomMainOp(main_op, (a, b), dtype, (*stack, rows, columns), "dense", -1, error, plain)


def packing(draft, budget):
    tile, groups = draft.choice((0, 0, 2, 4)), draft.choice((1, 1, 2, 3))
    dtype = "float32" if tile else _dtype(draft)
    each, channels = sizes(draft, 2, budget / 16)
    shape = (groups * each, channels, *((3, 3) if tile else sizes(draft, draft.randint(0, 3), 12)))
    filters = draft.view(dtype, shape, "real" if tile else "special", draft.layout("dense"))
    settings = (groups, tile, bool(tile) and draft.chance(0.5))
    return RandomMainOp(
        shaders.Pack(*settings), (filters,), dtype, packed_shape(shape, *settings), error=20 * tile
    )


def window(draft, budget):
    dtype, count, op = _dtype(draft), draft.choice((1, 1, 2)), draft.choice(("sum", "max"))
    channels, area = sizes(draft, 2, budget / count)
    positions = sizes(draft, draft.choice((1, 2, 2, 3)), min(area, 2000))
    geometry, lengths = _geometry(draft, positions)
    values, _, error = _values(draft, dtype, math.prod(geometry.size)) if op == "sum" else ("special", "", 0)
    images = draft.view(dtype, (count, channels, *lengths), values, draft.layout("channels last"))
    shape = (count, channels, *positions)
    return RandomMainOp(shaders.Window(op, geometry), (images,), dtype, shape, "channels last", 1, error)


def reduction(draft, budget, ops):
    dtype, op = _dtype(draft, 0.7 if "sum" in ops else 0.3), draft.choice(ops)
    shape = any_shape(draft, 4 * budget, 1)
    axes = draft.sample(range(len(shape)), draft.choice((1, 1, draft.randint(0, len(shape)))))
    if draft.chance(0.3):  # as in a softmax or a normalisation
        shape = (*any_shape(draft, 12), *sizes(draft, 1, budget, least=4))
        axes = [len(shape) - 1]
    values, error = "units" if op == "prod" else draft.choice(("special", "spiked", "real")), 0
    if op == "sum":
        depth = math.prod(shape[axis] for axis in axes)
        values, _, error = _values(draft, dtype, depth)
    if op.startswith("arg"):
        shape, axes = tuple(size or 1 for size in shape), [draft.randrange(len(shape))]
    result = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    layout = draft.layout("dense", written=op == "prod" or bool(error))  # errors of repeats do not cancel
    data, dtype = draft.view(dtype, shape, values, layout), "int64" if op.startswith("arg") else dtype
    return RandomMainOp(shaders.Reduction(op, tuple(axes)), (data,), dtype, result, error=error)


def indexing(draft, budget, kind, of_rows=False):
    """With `of_rows`, it is a look-up that the cpu engine's C can do."""
    dtype, shape = _dtype(draft, 0.3), tuple(size or 1 for size in any_shape(draft, budget / 4, 1))
    axis, op = draft.randrange(len(shape)), draft.choice(("set", "sum", "max", "min", "prod"))
    if of_rows:
        dtype, shape, axis = (
            _weight_type(draft, "float32"),
            (*shape[: axis + 1][-2:], draft.randint(1, 20)),
            min(axis, 1),
        )
    if kind is shaders.Gather:
        positions = any_shape(draft, 12)
        result = (*shape[:axis], *positions, *shape[axis + 1 :])
    else:
        positions = [
            draft.randint(0, 9) if n == axis else draft.randint(1, size) for n, size in enumerate(shape)
        ]
        result = shape if kind is shaders.Scatter else tuple(positions)
    index_type = draft.choice(("int32", "int64"))
    indices = draft.numbers.integers(-shape[axis], shape[axis], positions, index_type)
    if indices.size and draft.chance(0.4):
        limits = np.iinfo(index_type)
        bad = draft.choice((shape[axis], -shape[axis] - 1, limits.max, limits.min))
        indices.flat[draft.randrange(indices.size)] = bad
    values = {"sum": "spiked", "prod": "units"}.get(op, "special")
    raised, flag_type = draft.chance(0.2), "uint32" if of_rows else draft.choice(("int32", "uint32", "uint8"))
    flag = draft.holding(np.array(raised, flag_type))
    operands = (draft.view(dtype, shape, values), draft.holding(indices, "dense" if of_rows else None), flag)
    if kind is shaders.Scatter:
        return RandomMainOp(kind(op, axis), (*operands, draft.view(dtype, positions, values)), dtype, result)
    return RandomMainOp(kind(axis), operands, dtype, result)


def scan(draft, budget):
    dtype, shape, op = _dtype(draft, 0.3), any_shape(draft, budget, 1), draft.choice(("sum", "prod"))
    data = draft.view(dtype, shape, "spiked" if op == "sum" else "units", draft.layout(written=op == "prod"))
    return RandomMainOp(shaders.Scan(op, draft.randrange(len(shape))), (data,), dtype, shape)


def sort(draft, budget):
    shape = any_shape(draft, budget, 1)
    axis, data = draft.randrange(len(shape)), draft.view(_dtype(draft, 0.3), shape, "special")
    result = (*shape[:axis], draft.randint(min(1, shape[axis]), shape[axis]), *shape[axis + 1 :])
    return RandomMainOp(shaders.Sort(axis, draft.chance(0.5)), (data,), "int64", result)


BASIC_OPS = {
    "plain convolution": partial(convolution, kind="plain"),
    "depthwise convolution": partial(convolution, kind="depthwise"),
    "packed convolution": partial(convolution, kind="packed"),
    "wide convolution": partial(convolution, kind="wide"),
    "winograd 2": partial(convolution, kind="packed", tile=2),
    "winograd 4": partial(convolution, kind="packed", tile=4),
    **{f"{kind} product": partial(product, kind=kind) for kind in ("plain", "thin", "stacked", "packed")},
    "large product": partial(product, kind="large"),
    "packing": packing,
    "window": window,
    "reduction": partial(reduction, ops=("sum", "sum", "max", "min")),
    "other reduction": partial(reduction, ops=("prod", "argmax", "argmin")),
    **{
        kind.__name__.lower(): partial(indexing, kind=kind)
        for kind in (shaders.Gather, shaders.Pick, shaders.Scatter)
    },
    "lookup": partial(indexing, kind=shaders.Gather, of_rows=True),
    "scan": scan,
    "sort": sort,
}
