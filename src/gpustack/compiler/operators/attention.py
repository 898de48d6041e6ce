"""Lowers ONNX's Attention and RotaryEmbedding operators to matrix products and elementwise expressions."""

import math
from collections.abc import Sequence
from functools import partial
from functools import reduce as fold

from gpuspec.shaders import Gather, Shape
from gpuspec.sizes import upper, varies
from gpustack.compiler.assumptions import at_most, equal, require_fixed, same_shape
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import ANY, BY_ONNX_CODE, FLOATS, LARGEST_FLOAT
from gpustack.compiler.ir import (
    BAD_INDEX,
    Tensor,
    Value,
    apply,
    cast,
    compare,
    constant,
    index,
    main_op,
    same_type,
    stored,
    where,
    widened,
)
from gpustack.compiler.operators.matmul import product, transpose_matrices
from gpustack.compiler.operators.reduction import reduce
from gpustack.compiler.table import operator
from gpustack.compiler.views import broadcasts_to, concatenate, flip, reshape, select, transpose
from gpustack.skeleton import SkeletonError

_SWAP_HEADS = (0, 2, 1, 3)


def _split_heads(x: Tensor, heads: int, attribute: str) -> Tensor:
    """Returns `x` as [batch, heads, sequence, head size].

    `heads` is the value of the node's `attribute`, or 0 if it has none.
    """
    require_fixed("the number and the size of the heads", *(x.shape[1::2] if x.rank == 4 else x.shape[2:]))
    if x.rank == 3 and heads > 0 and x.shape[2] % heads == 0:
        return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP_HEADS)
    if x.rank == 4 and heads in (0, x.shape[1]):
        return x
    raise SkeletonError(f"shape {list(x.shape)} cannot be divided into heads with {attribute}={heads}")


def _merge_heads(y: Value, rank: int) -> Value:
    """Undoes `_split_heads` for an input that had this rank."""
    batch, heads, length, size = y.shape
    return y if rank == 4 else reshape(transpose(y, _SWAP_HEADS), (batch, length, heads * size))


@operator("Attention")
def attention(call: Call) -> Sequence[Value]:
    """Returns the output, the present keys and values, and the scores that qk_matmul_output_mode selects.

    Scores have the shape [batch, key heads, query heads per key head, queries, keys]. So the query heads of a
    group share their keys and values by broadcasting, with no copy.
    """
    given = [call.input(position, FLOATS) for position in range(3)]
    queries = _split_heads(given[0], call.integer("q_num_heads", 0), "q_num_heads")
    key_heads = call.integer("kv_num_heads", 0)
    keys = _split_heads(given[1], key_heads, "kv_num_heads")
    values = _split_heads(given[2], key_heads, "kv_num_heads")
    past_keys = call.optional(4)
    past_values = call.optional(5)
    if past_keys is not None and past_values is not None:
        keys = concatenate((past_keys, keys), 2)
        values = concatenate((past_values, values), 2)
    elif past_keys is not past_values:
        raise SkeletonError("past_key and past_value must be given together")
    batch, heads, _, size = queries.shape
    _, groups, total, _ = keys.shape
    fits = same_shape(keys.shape, (batch, groups, total, size)) and same_shape(
        values.shape[:3], keys.shape[:3]
    )
    if not (fits and groups * size):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (queries, keys, values))
        raise SkeletonError(f"queries, keys and values of shapes {shapes} do not fit together")
    if heads % groups:
        raise SkeletonError(f"{heads} heads of queries cannot share {groups} heads of keys")

    def grouped(x: Value) -> Tensor:
        return reshape(x, (batch, groups, x.shape[1] // groups, *x.shape[2:]))

    def ungrouped(x: Value) -> Tensor:
        return reshape(cast(x, queries.dtype), (batch, heads, *x.shape[3:]))

    raw = product(grouped(queries), transpose_matrices(grouped(keys))) * call.number("scale", size**-0.5)
    cap = call.number("softcap", 0.0)
    capped = apply("tanh", raw / cap) * cap if cap > 0 else raw
    masked = _apply_masks(call, capped, past=None if past_keys is None else past_keys.shape[2])
    powers, sums = _softmax_parts(call, masked)
    y = _merge_heads(ungrouped(product(powers, grouped(cast(values, powers.dtype))) / sums), given[0].rank)

    stages = (raw, capped, masked, powers / sums)
    stage = call.integer("qk_matmul_output_mode", 0)
    if stage not in range(len(stages)):
        raise SkeletonError(f"qk_matmul_output_mode must be from 0 to 3, not {stage}")
    return y, keys, values, ungrouped(stages[stage])


def _apply_masks(call: Call, scores: Value, past: int | None) -> Value:
    """Returns the scores with any bias added, and minus infinity wherever a query may not see a key."""
    visible = _visible_by_position(call, scores.shape, past)
    mask = call.optional(3, ANY)
    if mask is not None:
        mask = _fit_mask(mask, scores.shape, pads=call.opset >= 24)
        if mask.dtype == "bool":
            visible.append(mask)
        else:
            scores += cast(mask, scores.dtype)
    return where(fold(partial(apply, "and"), visible), scores, -math.inf) if visible else scores


def _visible_by_position(call: Call, shape: Shape, past: int | None) -> list[Value]:
    """Returns the conditions that valid lengths, windows and causality put on which keys a query sees."""
    batch, _, _, length, total = shape
    key = index((total,), 0)
    query = index((length, 1), 0) + (past or 0)
    conditions: list[Value] = []
    valid = call.optional(6, {"int64"}) if call.opset >= 24 else None
    if valid is not None:
        if past is not None or not same_shape(valid.shape, (batch,)):
            raise SkeletonError("nonpad_kv_seqlen must have one length per batch item, and excludes past_key")
        valid = reshape(valid, (batch, 1, 1, 1, 1))
        query += valid - length
        conditions.append(compare("less", key, valid))
    left = call.integer("left_window_size", -1) if call.opset >= 25 else -1
    right = call.integer("right_window_size", -1) if call.opset >= 25 else -1
    if min(left, right) < -1:
        raise SkeletonError(f"a window's size must be -1 or more, not {min(left, right)}")
    if call.flag("is_causal"):
        right = 0
    if left >= 0:
        conditions.append(compare("less_equal", query - key, left))
    if right >= 0:
        conditions.append(compare("less_equal", key - query, right))
    return conditions


def _fit_mask(mask: Tensor, shape: Shape, pads: bool) -> Tensor:
    """Returns the mask reshaped to broadcast over scores of `shape`.

    Keys past the end of a short mask are hidden. Without `pads`, a mask of one column broadcasts instead,
    and one whose length or whose keys vary must cover them all.
    """
    batch, groups, members, length, total = shape
    covered = mask.shape[-1] if mask.rank else total
    may_be_short = pads or (covered != 1 and not varies(covered, total))
    if may_be_short and upper(total - covered) > 0 and at_most(covered, total):
        hidden = -math.inf if mask.dtype in FLOATS else 0
        rest = constant(mask.dtype, hidden, (*mask.shape[:-1], total - covered))
        mask = concatenate((mask, rest), mask.rank - 1)
    full = (batch, groups * members, length, total)
    if not broadcasts_to(mask.shape, full):
        raise SkeletonError(f"a mask of shape {list(mask.shape)} does not fit scores of shape {list(full)}")
    items, heads, rows, columns = (1,) * (4 - mask.rank) + mask.shape
    return reshape(mask, (items, *((1, 1) if heads == 1 else (groups, members)), rows, columns))


def _softmax_parts(call: Call, scores: Value) -> tuple[Tensor, Tensor]:
    """Returns the numerators and denominators of the softmax. A row that sees no key comes out as zeros."""
    code = call.integer("softmax_precision", 0)
    if code:
        if BY_ONNX_CODE.get(code) not in FLOATS:
            raise SkeletonError(f"softmax_precision={code} is not supported, only floats of 16 to 64 bits")
        scores = widened(cast(scores, BY_ONNX_CODE[code]))
    scores = stored(scores)
    last = (scores.rank - 1,)
    peak = apply("max", reduce("max", scores, last), -LARGEST_FLOAT[scores.dtype])
    powers = stored(apply("exp", scores - stored(peak)))
    return powers, stored(apply("max", reduce("sum", powers, last), 1))  # the peak's own power is 1


@operator("RotaryEmbedding")
def rotary_embedding(call: Call) -> Value:
    given = call.input(0, FLOATS)
    x = _split_heads(given, call.integer("num_heads", 0), "num_heads")
    size = x.shape[3]
    rotary_size = call.integer("rotary_embedding_dim", 0) or size
    if rotary_size % 2 or not 0 < rotary_size <= size:
        raise SkeletonError(
            f"the rotated part of a head must be even and from 2 to {size}, not {rotary_size}"
        )
    positions = call.optional(3, {"int64"})
    cos = _look_up_angles(call.input(1), positions, x, rotary_size // 2)
    sin = _look_up_angles(call.input(2), positions, x, rotary_size // 2)
    if given.rank == 3:  # so that the result is stored in the order in which it is wanted
        x = transpose(x, _SWAP_HEADS)
        cos = transpose(cos, _SWAP_HEADS)
        sin = transpose(sin, _SWAP_HEADS)

    # Each pair lies along an axis of its own, so that one job rotates both of its members.
    pair_axis = 4 if call.flag("interleaved") else 3

    def paired(value: Value, members: int) -> Tensor:
        inner = (rotary_size // 2, members) if pair_axis == 4 else (members, rotary_size // 2)
        return reshape(value, value.shape[:3] + inner)

    pairs = paired(select(x, 3, range(rotary_size)), 2)
    partners = flip(pairs, pair_axis)
    sign = widened(cast(index((2, *[1] * (4 - pair_axis)), 0) * 2 - 1, x.dtype))
    rotated = widened(pairs) * widened(paired(cos, 1)) + widened(partners) * (widened(paired(sin, 1)) * sign)
    y = reshape(cast(rotated, x.dtype), (*x.shape[:3], rotary_size))
    if rotary_size < size:
        y = concatenate((y, select(x, 3, range(rotary_size, size))), 3)
    return reshape(y, given.shape)


def _look_up_angles(cache: Value, positions: Value | None, x: Value, pairs: int) -> Tensor:
    """Returns each token's cosines or sines from `cache`, as [batch or 1, 1, sequence or 1, pairs]."""
    same_type(cache, x)
    if positions is not None:
        if cache.rank != 2 or not at_most(1, cache.shape[0]):
            raise SkeletonError(
                f"with position_ids, a cache must be a matrix, not of shape {list(cache.shape)}"
            )
        # A negative position is moved out of range, so that it is flagged and does not count from the end.
        rows = where(compare("less", positions, 0), cache.shape[0], positions)
        cache = main_op(Gather(0), (cache, rows, BAD_INDEX), x.dtype, positions.shape + cache.shape[1:])
    wanted = (x.shape[0], x.shape[2], pairs)
    if cache.rank != 3 or not (equal(cache.shape[2], pairs) and broadcasts_to(cache.shape, wanted)):
        raise SkeletonError(f"the angles have shape {list(cache.shape)}, and should have {list(wanted)}")
    return reshape(cache, (cache.shape[0], 1, *cache.shape[1:]))
