"""Random main ops of language models: quantised blocks, attention, caches and sampling."""

import numpy as np

from gpuspec import shaders
from gpuspec.weight_blocks import FORMATS, block_shapes
from simgpu.engine.reference.blocks import expand
from support.random_shaders_main_ops import RandomMainOp, sizes


def _matrix(draft, rows, depth):
    """Any bytes are a matrix. Its scales keep every weight below about 1."""
    name, span = draft.choice(list(FORMATS)), draft.choice((1, 1, 2, 3, 1000))
    shapes = block_shapes(name, rows, depth, span)
    largest = {"q2": 4, "q4": 16, "q5": 32, "q8": 256}.get(name, 4096)
    scales = draft.numbers.uniform(-1, 1, shapes[1]) / largest
    parts = [draft.numbers.integers(0, 256, shapes[0], np.uint8), scales.astype(draft.choice(("f2", "f4")))]
    if draft.chance(0.2):  # the largest sums that the integers can meet
        parts[0][...] = draft.choice((0, 255))
    if shapes[2:] and draft.chance(0.4):
        parts.append(draft.numbers.integers(0, largest, shapes[2], np.uint8))
    views = [draft.holding(part, "dense" if draft.chance(0.95) else None) for part in parts]
    return name, span, views, expand(name, span, *parts)[:rows, :depth]


def block_product(draft, budget):
    count, rows, depth = sizes(draft, 3, budget * 30)
    outer = (count,) if draft.chance(0.8) else draft.choice(((), (1, count), (2, count)))
    x = draft.numbers.standard_normal((*outer, depth), np.float32)
    error = 8 * depth + 32
    if draft.chance(0.2):
        x = np.sign(x[..., :1]) * np.ones_like(x)
        error += depth * min(depth, 512) / 8  # Where the terms are all equal, their roundings do not cancel.
    name, span, views, plain = _matrix(draft, rows, depth)
    product = shaders.BlockProduct(name, span, draft.chance(0.6))
    operands = (draft.holding(x, draft.layout("dense", written=True)), *views)
    shape = (*outer, rows)
    return RandomMainOp(product, operands, "float32", shape, column=len(outer), error=error, plain=plain)


def transposed_block_product(draft, budget):
    count, rows, depth = sizes(draft, 3, budget * 30)
    outer = (count,) if draft.chance(0.8) else draft.choice(((), (1, count), (2, count)))
    x = draft.numbers.standard_normal((*outer, rows), np.float32)
    name, span, views, plain = _matrix(draft, rows, depth)
    operands = (draft.holding(x, draft.layout("dense", written=True)), *views)
    product, shape = shaders.TransposedBlockProduct(name, span), (*outer, depth)
    return RandomMainOp(
        product, operands, "float32", shape, column=len(outer), error=8 * rows + 32, plain=plain
    )


def block_lookup(draft, budget):
    rows, depth, count = sizes(draft, 3, budget * 30)
    name, span, (codes, *settings), plain = _matrix(draft, rows, depth)
    indices = draft.numbers.integers(-rows, rows, draft.choice(((), (min(count, 40),), (2, 3))))
    if draft.chance(0.3):
        indices.flat[0] = draft.choice((rows, -rows - 1, (1 << 63) - 1, -(1 << 63)))
    flag = draft.holding(np.array(draft.chance(0.2), np.uint32))
    operands = (codes, draft.holding(indices, draft.layout("dense", written=True)), flag, *settings)
    shape = (*indices.shape, depth)
    return RandomMainOp(
        shaders.BlockLookup(name, rows, span),
        operands,
        "float32",
        shape,
        column=indices.ndim,
        error=2,
        plain=plain,
    )


def attention(draft, budget):
    tokens, length = sizes(draft, 2, min(budget, 9000))
    groups, members = draft.randint(1, 3), draft.choice((1, 1, 2, 3, 8))
    size, width = (draft.choice((1, 6, 8, 20, 32, 64, 100, 128)) for _ in range(2))
    dtype = draft.choice(("float16", "float32"))
    ends = np.arange(tokens) + draft.randint(1, length)
    spans = np.stack([ends - draft.choice((1, 3, 130, 1 << 62)), ends], 1)
    if draft.chance(0.3):
        spans = np.sort(draft.numbers.integers(-2, length + 3, (tokens, 2)))[:, :: draft.choice((1, 1, -1))]
    shapes = [(tokens, groups * members, size), (groups, length, size), (groups, length, width)]
    operands = [
        draft.view(each, shape, "real", draft.layout("dense"), order=draft.choice(([0, 1, 2], [1, 0, 2])))
        for each, shape in zip(("float32", dtype, dtype), shapes, strict=True)
    ]
    scale = draft.choice((0.25, 1, 8)) / size**0.5
    shape = (*shapes[0][:2], width)
    return RandomMainOp(
        shaders.Attention(scale), (*operands, draft.holding(spans)), "float32", shape, column=2, error=600
    )


def sample(draft, budget):
    rows, words = draft.randint(1, 4), sizes(draft, 1, min(budget, 3000))[0]
    logits = draft.view("float32", (rows, words), draft.choice(("real", "real", "whole", "spiked")))
    choices = [
        (0, 0.3, 1, 1, 9, -1, np.nan),
        (0, 0, 1, 3, 40.5, -2),
        (0, 0, 0.31, 0.93, 1),
        (0, 0, 0.2, 7, np.nan),
    ]
    settings = np.float32([[draft.choice(values) for values in choices] for _ in range(rows)])
    draws = draft.numbers.integers(-(1 << 63), (1 << 63) - 1, (rows, 2))
    return RandomMainOp(
        shaders.Sample(), (logits, draft.holding(settings), draft.holding(draws)), "int64", (rows,), column=0
    )


def cache_update(draft, budget):
    """A scatter that the cpu engine's C can do, mostly of whole vectors."""
    shape, count = tuple(sizes(draft, 3, budget)), draft.randint(1, 6)
    dtype, op = draft.choice((("float16", "set"), ("float32", "set"), ("int64", "set"), ("float32", "sum")))
    axis = draft.choice((1, 1, 0, 2))
    extent = tuple(count if n == axis else size for n, size in enumerate(shape))
    positions = draft.numbers.integers(-shape[axis] - 1, shape[axis] + 1, count)
    indices = draft.holding(positions, "dense")
    strides = tuple(int(n == axis) for n in range(3))
    indices = shaders.View(indices.buffer, "int64", indices.offset, extent, strides)
    data, updates = (draft.view(dtype, each, "whole", draft.layout("dense")) for each in (shape, extent))
    operands = (data, indices, draft.holding(np.array(0, np.uint32)), updates)
    return RandomMainOp(shaders.Scatter(op, axis), operands, dtype, shape)


LANGUAGE_OPS = {
    "block multiplication": block_product,
    "transposed block multiplication": transposed_block_product,
    "block lookup": block_lookup,
    "attention": attention,
    "sample": sample,
    "cache update": cache_update,
}
