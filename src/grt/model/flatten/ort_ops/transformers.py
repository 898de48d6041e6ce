"""Rewrites the embedding and attention layers of onnxruntime's transformer optimiser as standard operators.

The numbers in the rules are the positions of inputs in onnxruntime's schemas.
"""

from collections.abc import Callable, Sequence

from gpuspec.sizes import varies
from gpustack.skeleton import Attribute, UnsupportedOperator
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.host_call import HostCall
from grt.model.flatten.ort_ops.quantised import rescaled
from grt.model.flatten.rewrite import add_optional, rewrite
from grt.model.flatten.values import Edge


def embed(g: FlatGraphBuilder, node: HostCall) -> Sequence[Edge]:
    node.attributes.integer("mask_index_type", 1)  # it only says whether the second output is used
    return _embed(g, node, node.tensor, node.optional(8))


def embed_quantised(g: FlatGraphBuilder, node: HostCall) -> Sequence[Edge]:
    def weight(position: int) -> Edge:
        return g(
            "DequantizeLinear", node.tensor(position), node.tensor(position + 6), node.tensor(position + 11)
        )

    return _embed(g, node, weight, None)[:2]


def _embed(
    g: FlatGraphBuilder, node: HostCall, weight: Callable[[int], Edge], positions: Edge | None
) -> Sequence[Edge]:
    """Returns the normalised embeddings, each sequence's length, and the embeddings before normalisation.

    `weight` returns the real values of the input at a position.
    """
    tokens, mask = node.tensor(0, rank=2), node.optional(7)
    batch, length = tokens.tensor.shape
    places = g("Gather", weight(3), positions or g.count_to(length))
    total = g("Add", g("Gather", weight(2), tokens), places)
    if segments := node.optional(1):
        total = g("Add", total, g("Gather", weight(4), segments))
    epsilon = node.attributes.number("epsilon", 1e-12)
    if mask:
        ones = g.cast(g("Equal", mask, 1), "int32")
        lengths = g("ReduceSum", ones, [1], keepdims=0)
    else:
        lengths = g("Expand", g.literal(0, "int32"), [batch])
    return g("LayerNormalization", total, weight(5), weight(6), epsilon=epsilon), lengths, total


def attention(g: FlatGraphBuilder, node: HostCall) -> Sequence[Edge]:
    node.require_defaults(rotary_embedding_dim=0)
    projected = add_optional(g, g("MatMul", node.tensor(0, rank=3), node.tensor(1, rank=2)), node.optional(2))
    return _self_attention(g, node, projected, node.optional(3), node.optional(5), node.optional(4))


def quantised_attention(g: FlatGraphBuilder, node: HostCall) -> Sequence[Edge]:
    sums = g(
        "MatMulInteger", node.tensor(0, rank=3), node.tensor(1, rank=2), node.optional(6), node.optional(7)
    )
    projected = g("Add", rescaled(g, sums, node.tensor(3), node.tensor(4)), node.tensor(2))
    return _self_attention(g, node, projected, node.optional(5), None, node.optional(8))


def multi_head_attention(g: FlatGraphBuilder, node: HostCall) -> Sequence[Edge]:
    parts = [node.tensor(position, rank=3) for position in range(3)]
    if bias := node.optional(3):
        sizes = [part.tensor.shape[2] for part in parts]
        biases = g.apply("Split", [bias, sizes], {}, outputs=3)
        parts = [g("Add", *pair) for pair in zip(parts, biases, strict=True)]
    past = [node.tensor(position, rank=4) for position in (6, 7)] if len(node.inputs) > 6 else []
    return _attend(g, node, parts, node.optional(4), node.optional(5), past)


def _self_attention(
    g: FlatGraphBuilder,
    node: HostCall,
    projected: Edge,
    mask: Edge | None,
    bias: Edge | None,
    past: Edge | None,
) -> Sequence[Edge]:
    """Attends with the queries, keys and values that lie side by side in `projected`.

    `past` stacks the earlier keys and values, and so does the second result.
    """
    node.require_defaults(do_rotary=0, past_present_share_buffer=0)
    sizes = node.attributes.integers("qkv_hidden_sizes") or (projected.tensor.shape[2] // 3,) * 3
    parts = g.apply("Split", [projected, sizes], {"axis": 2}, outputs=3)
    if past and (past.tensor.rank != 5 or past.tensor.shape[0] != 2):
        raise UnsupportedOperator(
            f"the input `past` must have 5 axes, the first of size 2, not shape {list(past.tensor.shape)}"
        )
    earlier = [g.slice(past, 0, row, row + 1, keep_axis=False) for row in (0, 1)] if past else []
    y, *present = _attend(g, node, parts, mask, bias, earlier)
    return [y, g.concat(present, 0, new_axis=True)] if sizes[1] == sizes[2] else [y]


def _attend(
    g: FlatGraphBuilder,
    node: HostCall,
    parts: Sequence[Edge],
    mask: Edge | None,
    bias: Edge | None,
    past: Sequence[Edge],
) -> list[Edge]:
    """Returns the attention's result, and all keys and values so far.

    `parts` are the queries, keys and values, and `past` is empty or the earlier keys and values.
    """
    heads = node.attributes.integer("num_heads")
    causal = node.attributes.flag("unidirectional")
    settings: dict[str, Attribute] = {"q_num_heads": heads, "kv_num_heads": heads, "is_causal": int(causal)}
    if scale := node.attributes.number("scale", 0.0):
        settings["scale"] = scale
    batch, queries, _ = parts[0].tensor.shape
    keys = parts[1].tensor.shape[1]
    if causal:
        _require_equal(g, queries, keys, "unidirectional=1 needs as many keys as queries")
    penalty = node.attributes.number("mask_filter_value", -10000.0)
    if mask:
        visible = _visible(g, mask, batch, keys + (past[0].tensor.shape[2] if past else 0))
        penalties = g("Where", visible, 0, g.literal(penalty, parts[0].tensor.dtype))
        bias = add_optional(g, penalties, bias)
    return g.apply("Attention", [*parts, bias, *past], settings, outputs=3)


def _visible(g: FlatGraphBuilder, mask: Edge, batch: int, keys: int) -> Edge:
    """Returns a boolean tensor that tells which keys can be attended to.

    The mask holds either each sequence's length, or a number for each key that is 0 if the key is hidden.
    """
    shape = mask.tensor.shape
    refusal = f"a mask of shape {list(shape)} is not supported; use the model as it was exported"
    if len(shape) not in (1, 2, 3):
        raise UnsupportedOperator(refusal)
    _require_equal(g, shape[-1], batch if len(shape) == 1 else keys, refusal)
    if len(shape) == 1:
        return g("Less", g.count_to(keys), g.reshape(g.cast(mask, "int64"), batch, 1, 1, 1))
    return g("Greater", g.reshape(mask, shape[0], 1, -1, shape[-1]), 0)


def _require_equal(g: FlatGraphBuilder, size: int, other: int, reason: str) -> None:
    """Refuses the node if two sizes differ, or if that depends on the run, each run in which they do."""
    if size != other and not varies(size, other):
        raise UnsupportedOperator(reason)
    g.require(size - other, 0, 0, reason)


OPERATORS = {
    "com.microsoft.EmbedLayerNormalization": rewrite(embed, max_inputs=9),
    "com.microsoft.QEmbedLayerNormalization": rewrite(embed_quantised, max_inputs=18),
    "com.microsoft.Attention": rewrite(attention, max_inputs=6),
    "com.microsoft.QAttention": rewrite(quantised_attention, max_inputs=9),
    "com.microsoft.MultiHeadAttention": rewrite(multi_head_attention, max_inputs=8),
}
