"""Rewrites the operators that onnxruntime-genai's model builder adds to those of onnxruntime's optimisers.

GroupQueryAttention becomes `Remember` and `Attend`, as in grt's own language models, so its work follows the
tokens so far. The numbers in the rules are the positions of inputs in onnxruntime's schemas.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuspec.size_table import NO_LIMIT
from gpuspec.sizes import maximum, varies
from gpuspec.weight_blocks import GROUP
from gpustack.skeleton import SkeletonError, UnsupportedOperator
from grt.model.flatten.block_weights import FORMAT_BY_BITS, from_codes
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.host_call import HostCall
from grt.model.flatten.rewrite import rewrite
from grt.model.flatten.values import Edge

_SWAP_HEADS = (0, 2, 1, 3)
_OUT_OF_RANGE = 1 << 40  # an index that every look-up flags
_UNSUPPORTED_INPUTS = {12: "k_scale", 13: "v_scale", 16: "query_seqlens"}


class _Sizes(NamedTuple):
    """The sizes of a GroupQueryAttention node."""

    batch: int
    tokens: int  # that are new
    groups: int  # heads of keys and values
    past: int  # the length of the cache that comes in
    total: int  # tokens so far, in the longest sequence of the batch
    evicts: bool  # whether the cache keeps its length by dropping tokens that have left the window

    @property
    def room(self) -> int:
        """Returns the length of the cache with the new tokens. One that has room for them stays as it is."""
        return self.past + self.tokens if self.evicts else maximum(self.past, self.total)


class _Places(NamedTuple):
    """Where each new token stands, and which rows of the cache it sees. These are [batch, tokens]."""

    position: Edge  # in its sequence
    row: Edge  # in the cache
    first: Edge
    end: Edge  # after the last
    dropped: Edge  # how many rows each cache then loses from its start, as [batch, 1]


def group_query_attention(g: FlatGraphBuilder, node: HostCall) -> Sequence[Edge | None]:
    _refuse_options(node)
    queries, keys, values = _split_heads(g, node)
    batch, tokens, groups, size = keys.tensor.shape
    pasts = [node.tensor(position, rank=4) for position in (3, 4) if node.optional(3) or node.optional(4)]
    total = g.size_from(g.reshape(node.tensor(6)), 0, None)
    g.require(total - tokens, 0, NO_LIMIT, "total_sequence_length must count the new tokens too")
    evicts = node.attributes.flag("sliding_window_cache")
    sizes = _Sizes(batch, tokens, groups, pasts[0].tensor.shape[2] if pasts else 0, total, evicts)
    places = _find_places(g, node, sizes)

    interleaved = int(node.attributes.flag("rotary_interleaved"))
    if node.attributes.flag("do_rotary"):
        positions = _rotary_positions(g, node.optional(9), places, sizes)
        angles = [_angles(g, node.tensor(position, rank=2), positions) for position in (7, 8)]
        queries, keys = (_rotated(g, x, angles, interleaved) for x in (queries, keys))
    slots, spans = _shared(g, ("slots", places, sizes), lambda: _slots_and_spans(g, places, sizes))
    present = [
        _remember(g, past, new, slots, sizes)
        for past, new in zip(pasts or (None, None), (keys, values), strict=True)
    ]

    scale = node.attributes.number("scale", 0.0) or size**-0.5
    cap, sink = node.attributes.number("softcap", 0.0), node.optional(11)
    if node.attributes.integer("smooth_softmax", 0) == 1 and not sink:
        sink = g.literal([0] * queries.tensor.shape[2], queries.tensor.dtype)
    if cap > 0 or sink or node.optional(10):
        y = _attend_to_all(g, queries, present, _bias(g, node, places, sizes), sink, scale, cap)
    else:
        y = _attend_to_spans(g, queries, present, spans, scale)
    if evicts:
        present = [_evict(g, cache, places.dropped, sizes) for cache in present]
    return g.reshape(y, batch, tokens, queries.tensor.shape[2] * size), *present, None


def _refuse_options(node: HostCall) -> None:
    advice = "is not supported; export the model without it"
    for position, name in _UNSUPPORTED_INPUTS.items():
        if node.optional(position):
            raise UnsupportedOperator(f"the input {name} {advice}")
    for name in ("kv_cache_bit_width", "qk_output"):
        if node.attributes.integer(name, 0):
            raise UnsupportedOperator(f"{name} {advice}")
    for name in ("k_quant_type", "v_quant_type"):
        node.attributes.choice(name, "NONE")


def _split_heads(g: FlatGraphBuilder, node: HostCall) -> list[Edge]:
    """Returns the queries, keys and values as [batch, tokens, heads, size], normalised if the node asks."""
    heads, groups = node.attributes.integer("num_heads"), node.attributes.integer("kv_num_heads")
    if min(heads, groups) < 1 or heads % groups:
        raise SkeletonError(f"{heads} heads of queries cannot share {groups} heads of keys")
    first, packed = node.tensor(0, rank=3), not (node.optional(1) or node.optional(2))
    batch, tokens, width = first.tensor.shape
    count = heads + 2 * groups if packed else heads
    if varies(width) or not width or width % count:
        raise SkeletonError(f"shape {list(first.tensor.shape)} cannot be divided into {count} heads")
    size, counts = width // count, (heads, groups, groups)
    if packed:
        parts = g.apply("Split", [first, [count * size for count in counts]], {"axis": 2}, outputs=3)
    else:
        parts = [node.tensor(position, rank=3) for position in range(3)]
    parts = [g.reshape(part, batch, tokens, count, size) for part, count in zip(parts, counts, strict=True)]
    shared_epsilon = node.attributes.number("qk_norm_epsilon", 1e-6)
    for number, name in enumerate(("q_norm_epsilon", "k_norm_epsilon")):
        epsilon = node.attributes.number(name, shared_epsilon)
        if node.optional(14) or node.optional(15):
            parts[number] = g("RMSNormalization", parts[number], node.tensor(14 + number), epsilon=epsilon)
    return parts


def _shared(g: FlatGraphBuilder, key: tuple[object, ...], make: Callable[[], list[Edge]]) -> list[Edge]:
    """Returns what `make` does, and calls it only for the first of the layers that all need the same."""
    return g.shared((*key, g.branch), make)


def _find_places(g: FlatGraphBuilder, node: HostCall, sizes: _Sizes) -> _Places:
    """Reads seqlens_k, which holds the position of each sequence's last token.

    A first prompt may be padded on the right, and so be longer than its sequence. A length that does not fit
    the cache or the total gives positions that are out of range, so that the run is refused.
    """
    window, causal = node.attributes.integer("local_window_size", -1), node.attributes.flag("causal", True)
    if window != -1 and not (causal and window > 0):
        raise SkeletonError("local_window_size must be -1, or else positive in causal attention")

    if sizes.evicts:
        if window < 0 or node.optional(10):
            raise UnsupportedOperator("sliding_window_cache needs local_window_size, and no attention_bias")
        reason = f"the past keys and values must have room for the window of {window} tokens"
        g.require(sizes.past, window, NO_LIMIT, reason)

    def evicted(count: Edge) -> Edge:
        """Returns how many of this many tokens have left the cache. A full one drops all it can spare."""
        if not sizes.evicts:
            return g("Mul", count, 0)
        at_once = sizes.past - window + 1
        excess = g("Max", g("Sub", count, sizes.past), 0)
        return g("Mul", g("Div", g("Add", excess, at_once - 1), at_once), at_once)

    def make() -> list[Edge]:
        length = g("Add", g.cast(g.reshape(node.tensor(5), sizes.batch, 1), "int64"), 1)
        before = g("Max", g("Sub", length, sizes.tokens), 0)
        gone = evicted(before)
        held, filled = g("Sub", before, gone), g("Sub", length, gone)
        fits = g("And", g("Greater", length, 0), g("LessOrEqual", length, sizes.total))
        fits = g("And", fits, g("LessOrEqual", held, sizes.past))
        row = g("Add", g("Where", fits, held, _OUT_OF_RANGE), g.count_to(sizes.tokens))
        after = g("Add", row, 1)
        first = g("Max", g("Sub", after, window), 0) if window > 0 else g("Mul", after, 0)
        end = g("Min", after, filled) if causal else g("Expand", filled, [sizes.batch, sizes.tokens])
        return [g("Add", row, gone), row, first, end, g("Sub", evicted(length), gone)]

    return _Places(*_shared(g, ("places", node.tensor(5), sizes, window, causal), make))


def _slots_and_spans(g: FlatGraphBuilder, places: _Places, sizes: _Sizes) -> list[Edge]:
    """Returns the last operands of `Remember` and of `Attend`.

    Those take one sequence. So the caches of a batch count as one long cache of a single head, in which each
    head of each sequence has a stretch, and each token counts once for each head.
    """
    parts = [places.row, places.first, places.end]
    if sizes.batch != 1:
        starts = _stretches(g, sizes)
        parts = [g("Add", g.reshape(part, sizes.batch, 1, sizes.tokens), starts) for part in parts]
    slots, *limits = (g.reshape(part, part.tensor.count) for part in parts)
    return [slots, g.concat(limits, 1, new_axis=True)]


def _stretches(g: FlatGraphBuilder, sizes: _Sizes) -> Edge:
    """Returns where each head of each sequence starts in the one long cache, as [batch, groups, 1]."""
    numbers = g.reshape(g.count_to(sizes.batch * sizes.groups), sizes.batch, sizes.groups, 1)
    return g("Mul", numbers, sizes.room)


def _as_one_sequence(g: FlatGraphBuilder, x: Edge, groups: int) -> Edge:
    """Returns new vectors [batch, tokens, heads, size] in the order that `_slots_and_spans` describes."""
    batch, tokens, heads, size = x.tensor.shape
    if batch == 1:
        return g.reshape(x, tokens, heads, size)
    by_group = g("Transpose", g.reshape(x, batch, tokens, groups, heads // groups * size), perm=_SWAP_HEADS)
    return g.reshape(by_group, batch * groups * tokens, heads // groups, size)


def _as_one_cache(g: FlatGraphBuilder, cache: Edge) -> Edge:
    batch, groups, room, size = cache.tensor.shape
    return g.reshape(cache, *((groups, room) if batch == 1 else (1, batch * groups * room)), size)


def _remember(g: FlatGraphBuilder, past: Edge | None, new: Edge, slots: Edge, sizes: _Sizes) -> Edge:
    """Returns the cache with the new keys or values in their places, after making room for them."""
    batch, _, groups, size = new.tensor.shape
    parts = []
    if past:
        if past.tensor.dtype != new.tensor.dtype:
            raise UnsupportedOperator(f"the cache must be {new.tensor.dtype}, not {past.tensor.dtype}")
        parts.append(past)
    added = g("Expand", g.literal(0, new.tensor.dtype), [batch, groups, sizes.room - sizes.past, size])
    extended = g.concat([*parts, added], 2, new_axis=False)  # This also checks the shape of the past.
    cache = past if past and sizes.room == sizes.past else extended
    cache = g.reshape(cache, batch, groups, sizes.room, size)
    updated = g("Remember", _as_one_cache(g, cache), _as_one_sequence(g, new, groups), slots)
    return g.reshape(updated, *cache.tensor.shape)


def _evict(g: FlatGraphBuilder, cache: Edge, dropped: Edge, sizes: _Sizes) -> Edge:
    """Returns the cache without its dropped rows, and at the length at which it came in."""

    def make() -> list[Edge]:
        kept = g(
            "Min", g("Add", g.reshape(dropped, sizes.batch, 1, 1), g.count_to(sizes.past)), sizes.room - 1
        )
        return [g("Add", kept, _stretches(g, sizes))]

    rows = g.reshape(cache, sizes.batch * sizes.groups * sizes.room, cache.tensor.shape[3])
    return g("Gather", rows, *_shared(g, ("kept", dropped, sizes), make))


def _attend_to_spans(
    g: FlatGraphBuilder, queries: Edge, caches: Sequence[Edge], spans: Edge, scale: float
) -> Edge:
    (batch, tokens, heads, size), groups = queries.tensor.shape, caches[0].tensor.shape[1]
    listed = _as_one_sequence(g, g.cast(queries, "float32"), groups)
    y = g("Attend", listed, *(_as_one_cache(g, cache) for cache in caches), spans, scale=scale)
    if batch != 1:
        y = g("Transpose", g.reshape(y, batch, groups, tokens, heads // groups * size), perm=_SWAP_HEADS)
    return g.cast(y, queries.tensor.dtype)


def _bias(g: FlatGraphBuilder, node: HostCall, places: _Places, sizes: _Sizes) -> Edge:
    """Returns what to add to the scores: any attention_bias, or minus infinity for a key that is hidden."""
    key = g.count_to(sizes.room if sizes.evicts else sizes.total)
    first, end = (g.reshape(limit, sizes.batch, 1, sizes.tokens, 1) for limit in (places.first, places.end))
    seen = g("And", g("LessOrEqual", first, key), g("Less", key, end))
    if not node.optional(10):
        return g("Where", seen, g.literal(0, node.tensor(0).tensor.dtype), -math.inf)
    given = node.tensor(10, rank=4)
    g.require(given.tensor.shape[3] - sizes.total, 0, NO_LIMIT, "attention_bias must cover all the keys")
    return g("Where", seen, _first(g, given, 3, sizes.total), -math.inf)


def _first(g: FlatGraphBuilder, x: Edge, axis: int, count: int) -> Edge:
    return g("Slice", x, [0], [count], [axis])


def _attend_to_all(
    g: FlatGraphBuilder,
    queries: Edge,
    caches: Sequence[Edge],
    bias: Edge,
    sink: Edge | None,
    scale: float,
    cap: float,
) -> Edge:
    """Attends through ONNX's operator, which stores the scores, for the options that change them.

    A sink acts as one more key, whose score is the sink and whose value is zero.
    """
    (batch, tokens, heads, _), total = queries.tensor.shape, bias.tensor.shape[3]
    caches = [_first(g, cache, 2, total) for cache in caches]
    if sink:
        caches = [g("Pad", cache, [0, 1], None, [2]) for cache in caches]
        columns = ((bias, total), (g.reshape(sink, heads, 1, 1), 1))
        bias = g.concat(
            [g("Expand", x, [batch, heads, tokens, width]) for x, width in columns], 3, new_axis=False
        )
    y = g("Attention", g("Transpose", queries, perm=_SWAP_HEADS), *caches, bias, scale=scale, softcap=cap)
    return g("Transpose", y, perm=_SWAP_HEADS)


def _rotary_positions(g: FlatGraphBuilder, given: Edge | None, places: _Places, sizes: _Sizes) -> Edge:
    """Returns the positions by which to rotate. In a first prompt, they count on from the first one given."""
    if not given:
        return places.position

    def make() -> list[Edge]:
        start = _first(g, g.reshape(given, given.tensor.count), 0, 1)
        counted = g("Add", start, g.count_to(sizes.tokens))
        is_first_prompt = g("Equal", g("Add", g.literal(0), sizes.total), sizes.tokens)
        return [g("Where", is_first_prompt, counted, g.reshape(given, sizes.batch, sizes.tokens))]

    return _shared(g, ("positions", given, sizes), make)[0]


def _angles(g: FlatGraphBuilder, table: Edge, positions: Edge) -> Edge:
    """Returns the rows of a table of cosines or sines. A negative position does not count from the end."""

    def make() -> list[Edge]:
        return [g("Gather", table, g("Where", g("Less", positions, 0), _OUT_OF_RANGE, positions))]

    return _shared(g, ("angles", table, positions), make)[0]


def _rotated(g: FlatGraphBuilder, x: Edge, angles: Sequence[Edge], interleaved: int) -> Edge:
    batch, tokens, heads, size = x.tensor.shape
    settings = {
        "num_heads": heads,
        "interleaved": interleaved,
        "rotary_embedding_dim": 2 * angles[0].tensor.shape[2],
    }
    y = g("RotaryEmbedding", g.reshape(x, batch, tokens, heads * size), *angles, **settings)
    return g.reshape(y, *x.tensor.shape)


def rotary_embedding(g: FlatGraphBuilder, node: HostCall) -> Edge:
    """Applies ONNX's operator of this name. Here a single position is that of the first token."""
    node.require_defaults(is_packed_batching=0)
    if node.attributes.number("scale", 1.0) != 1:
        raise UnsupportedOperator("a scale other than 1 is not supported")
    x, positions, cos = node.tensor(0), node.tensor(1), node.tensor(2, rank=2)
    if x.tensor.rank not in (3, 4):
        raise SkeletonError(f"input 0 must have 3 or 4 axes, not shape {list(x.tensor.shape)}")
    if positions.tensor.rank < 2:
        positions = g("Add", g.reshape(positions, 1, 1), g.count_to(x.tensor.shape[-2]))
    heads = node.attributes.integer("num_heads", 0)
    if x.tensor.rank == 3 and not heads:
        heads = x.tensor.shape[2] // max(1, 2 * cos.tensor.shape[1])
    angles = [_angles(g, table, positions) for table in (cos, node.tensor(3, rank=2))]
    return g("RotaryEmbedding", x, *angles, num_heads=heads, **node.attributes.rest())


def gather_block_quantized(g: FlatGraphBuilder, node: HostCall) -> Edge:
    """Looks up rows of a table that is quantised as MatMulNBits' weights are, and may be those weights."""
    codes, scales, zeros = node.tensor(0, rank=2), node.tensor(2), node.optional(3)
    bits, block = node.attributes.integer("bits", 4), node.attributes.integer("block_size", 128)
    axes = node.attributes.integer("gather_axis", 0), node.attributes.integer("quantize_axis", 1)
    advice = "export the model with its embeddings left in floats"
    if axes not in ((0, 1), (0, -1), (-2, 1), (-2, -1)):
        raise UnsupportedOperator(f"only gather_axis=0 with quantize_axis=1 is supported; {advice}")
    if bits not in FORMAT_BY_BITS or block < 1 or block % GROUP:
        raise UnsupportedOperator(f"bits must be 2, 4 or 8, and block_size a multiple of {GROUP}; {advice}")
    typed = ((codes, ("uint8",)), (scales, ("float16", "float32")), (zeros, ("uint8",)))
    if not all(x.tensor.known and x.tensor.count and x.tensor.dtype in types for x, types in typed if x):
        raise UnsupportedOperator(
            f"the table must be stored as uint8, with float16 or float32 scales; {advice}"
        )
    rows, depth = codes.tensor.shape[0], codes.tensor.shape[1] * 8 // bits
    blocks = -(-depth // block)
    zeros = zeros and g.reshape(zeros, rows, (blocks * bits + 7) // 8)
    matrix = from_codes(g, bits, depth, block, codes, g.reshape(scales, rows, blocks), zeros)
    return g.cast(matrix.look_up(g, node.tensor(1)), scales.tensor.dtype)


OPERATORS = {
    "com.microsoft.GroupQueryAttention": rewrite(group_query_attention, max_inputs=17),
    "com.microsoft.RotaryEmbedding": rewrite(rotary_embedding, max_inputs=4),
    "com.microsoft.GatherBlockQuantized": rewrite(gather_block_quantized, max_inputs=4),
}
