"""Lowers grt's own operators for language models: quantised weights, a cache for attention, and sampling."""

from typing import cast as as_type

from gpuspec import shaders
from gpuspec.sizes import varies
from gpuspec.weight_blocks import FORMATS, FormatName, holds_matrix
from gpustack.compiler import views
from gpustack.compiler.assumptions import same_shape
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import INDICES
from gpustack.compiler.ir import BAD_INDEX, Tensor, Value, cast, copy, main_op, same_type
from gpustack.compiler.table import own_operator
from gpustack.skeleton import SkeletonError

_SINGLE = frozenset({"float32"})
_CACHED = frozenset({"float16", "float32"})


def _matrix(call: Call, rows: int, depth: int) -> tuple[FormatName, int, list[Tensor]]:
    """Takes a quantised matrix from input 1 on, and returns its format, its span and its tensors."""
    name, span = as_type(FormatName, call.choice("format", *FORMATS)), call.integer("span", 1)
    parts = [part for part in (call.input(1), call.input(2), call.optional(3)) if part is not None]
    described = [(part.dtype, part.shape) for part in parts]
    if varies(rows, depth) or not holds_matrix(described, name, rows, depth, span):
        raise SkeletonError(f"its weights are not a matrix of shape {[rows, depth]} in the format {name}")
    return name, span, parts


@own_operator("BlockProduct")
def block_product(call: Call) -> Value:
    """Applies `shaders.BlockProduct`, with a matrix of `rows` rows."""
    x, rows = call.input(0, _SINGLE, min_rank=1), call.integer("rows")
    name, span, matrix = _matrix(call, rows, x.shape[-1])
    product = shaders.BlockProduct(name, span, call.flag("rounds_inputs"))
    return main_op(product, (views.contiguous(x), *matrix), "float32", (*x.shape[:-1], rows))


@own_operator("TransposedBlockProduct")
def transposed_block_product(call: Call) -> Value:
    """Applies `shaders.TransposedBlockProduct`, with a matrix whose rows have this `depth`."""
    x, depth = call.input(0, _SINGLE, min_rank=1), call.integer("depth")
    name, span, matrix = _matrix(call, x.shape[-1], depth)
    product = shaders.TransposedBlockProduct(name, span)
    return main_op(product, (views.contiguous(x), *matrix), "float32", (*x.shape[:-1], depth))


@own_operator("BlockLookup")
def block_lookup(call: Call) -> Value:
    """Returns the rows that input 0 names, of a quantised matrix [rows, depth]."""
    indices, rows, depth = call.input(0, INDICES), call.integer("rows"), call.integer("depth")
    name, span, (codes, *settings) = _matrix(call, rows, depth)
    operands = (codes, cast(views.contiguous(indices), "int64"), BAD_INDEX, *settings)
    return main_op(shaders.BlockLookup(name, rows, span), operands, "float32", (*indices.shape, depth))


@own_operator("Remember")
def remember(call: Call) -> Value:
    """Returns a cache [G, C, D] with new vectors [T, G, D] at their positions [T].

    If the cache is an input and the result an output, the two may share their place in memory.
    """
    cache, new, positions = call.input(0, _CACHED), call.input(1, _CACHED), call.input(2, {"int64"})
    if not (cache.rank == 3 and positions.rank == 1 and cache.count) or not same_shape(
        new.shape, (*positions.shape, *cache.shape[::2])
    ):
        raise SkeletonError(f"vectors of shape {list(new.shape)} do not fit a cache of {list(cache.shape)}")
    updates = views.transpose(cast(new, cache.dtype), (1, 0, 2))
    indices = Tensor(positions.buffer, "int64", updates.shape, (0, *positions.strides, 0), positions.offset)
    updated = copy(
        main_op(shaders.Scatter("set", 1), (cache, indices, BAD_INDEX, updates), cache.dtype, cache.shape)
    )
    if cache.whole:
        updated.buffer.replaces = cache.buffer
    return updated


@own_operator("Attend")
def attend(call: Call) -> Value:
    """Applies `shaders.Attention`."""
    queries, keys, values = call.input(0, _SINGLE), call.input(1, _CACHED), call.input(2, _CACHED)
    spans = call.input(3, {"int64"})
    same_type(keys, values)
    if not (
        queries.rank == values.rank == 3
        and not varies(queries.shape[1], values.shape[0])
        and values.shape[0]
        and queries.shape[1] % values.shape[0] == 0
        and same_shape(keys.shape, (*values.shape[:2], queries.shape[2]))
        and same_shape(spans.shape, (queries.shape[0], 2))
    ):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (queries, keys, values, spans))
        raise SkeletonError(f"queries, keys, values and spans of shapes {shapes} do not fit together")
    shape = (*queries.shape[:2], values.shape[2])
    return copy(
        main_op(
            shaders.Attention(float(call.number("scale"))), (queries, keys, values, spans), "float32", shape
        )
    )


@own_operator("Sample")
def sample(call: Call) -> Value:
    """Applies `shaders.Sample`."""
    logits, settings, draws = call.input(0, _SINGLE), call.input(1, _SINGLE), call.input(2, {"int64"})
    rows = logits.shape[:1]
    if not (
        logits.rank == 2
        and logits.shape[1]
        and same_shape(settings.shape, (*rows, 4))
        and same_shape(draws.shape, (*rows, 2))
    ):
        raise SkeletonError("it needs rows of logits, each with four settings, a seed and a counter")
    return main_op(shaders.Sample(), (logits, settings, draws), "int64", rows)
