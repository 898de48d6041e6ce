"""The embedding and attention layers that onnxruntime's optimiser for transformers writes."""

from collections.abc import Callable, Sequence

from gpustack.skeleton import Attribute, UnsupportedOperator
from grt.model.flatten.ort_ops.quantised import rescaled
from grt.model.flatten.ort_ops.rewrite import Rewrite, rewrites
from grt.model.flatten.values import Edge


@rewrites("EmbedLayerNormalization", 9)
def embed(node: Rewrite) -> Sequence[Edge]:
    node.attributes.integer("mask_index_type", 1)  # it only says whether the second output is used
    return _embed(node, node.input, node.optional(8))


@rewrites("QEmbedLayerNormalization", 18)
def embed_quantised(node: Rewrite) -> Sequence[Edge]:
    def weight(at: int) -> Edge:
        return node("DequantizeLinear", node.input(at), node.input(at + 6), node.input(at + 11))

    return _embed(node, weight, None)[:2]


def _embed(node: Rewrite, weight: Callable[[int], Edge], positions: Edge | None) -> Sequence[Edge]:
    """The result, each item's length, and the sum of the embeddings."""
    tokens, mask = node.input(0, 2), node.optional(7)
    batch, length = tokens.tensor.shape
    places = node("Gather", weight(3), positions or node.count(length))
    total = node("Add", node("Gather", weight(2), tokens), places)
    if segments := node.optional(1):
        total = node("Add", total, node("Gather", weight(4), segments))
    epsilon = node.attributes.number("epsilon", 1e-12)
    if mask:
        ones = node.cast(node("Equal", mask, node.number(1, mask)), "int32")
        lengths = node("ReduceSum", ones, node.builder.literal([1]), keepdims=0)
    else:
        lengths = node.builder.literal([0] * batch, "int32")
    return node("LayerNormalization", total, weight(5), weight(6), epsilon=epsilon), lengths, total


@rewrites("Attention", 6)
def attention(node: Rewrite) -> Sequence[Edge]:
    node.require(rotary_embedding_dim=0)
    projected = node.plus(node("MatMul", node.input(0, 3), node.input(1, 2)), node.optional(2))
    return _self_attention(node, projected, node.optional(3), node.optional(5), node.optional(4))


@rewrites("QAttention", 9)
def quantised_attention(node: Rewrite) -> Sequence[Edge]:
    sums = node("MatMulInteger", node.input(0, 3), node.input(1, 2), node.optional(6), node.optional(7))
    projected = node("Add", rescaled(node, sums, node.input(3), node.input(4)), node.input(2))
    return _self_attention(node, projected, node.optional(5), None, node.optional(8))


@rewrites("MultiHeadAttention", 8)
def multi_head_attention(node: Rewrite) -> Sequence[Edge]:
    parts = [node.input(position, 3) for position in range(3)]
    if bias := node.optional(3):
        sizes = node.builder.literal([part.tensor.shape[2] for part in parts])
        parts = list(map(node.plus, parts, node.several("Split", 3, [bias, sizes], {})))
    past = [node.input(position, 4) for position in (6, 7)] if node.arity > 6 else []
    return _attend(node, parts, node.optional(4), node.optional(5), past)


def _self_attention(
    node: Rewrite, projected: Edge, mask: Edge | None, bias: Edge | None, past: Edge | None
) -> Sequence[Edge]:
    """Queries, keys and values lie side by side, and past keys and values in one stack."""
    node.require(do_rotary=0, past_present_share_buffer=0)
    sizes = node.attributes.integers("qkv_hidden_sizes") or (projected.tensor.shape[2] // 3,) * 3
    parts = node.several("Split", 3, [projected, node.builder.literal(sizes)], {"axis": 2})
    if past and (past.tensor.rank != 5 or past.tensor.shape[0] != 2):
        raise UnsupportedOperator(
            f"the past must stack keys and values, and has shape {list(past.tensor.shape)}"
        )
    earlier = [node.builder.cut(past, 0, at, at + 1, keep_axis=False) for at in (0, 1)] if past else []
    y, *present = _attend(node, parts, mask, bias, earlier)
    return [y, node.builder.join(present, 0, new_axis=True)] if sizes[1] == sizes[2] else [y]


def _attend(
    node: Rewrite, parts: Sequence[Edge], mask: Edge | None, bias: Edge | None, past: Sequence[Edge]
) -> list[Edge]:
    """The result, and all the keys and values so far."""
    heads, causal = node.attributes.integer("num_heads"), node.attributes.flag("unidirectional")
    settings: dict[str, Attribute] = {"q_num_heads": heads, "kv_num_heads": heads, "is_causal": int(causal)}
    if scale := node.attributes.number("scale", 0.0):
        settings["scale"] = scale
    (batch, queries, _), keys = parts[0].tensor.shape, parts[1].tensor.shape[1]
    if causal and queries != keys:
        raise UnsupportedOperator("unidirectional=1 needs as many keys as queries")
    penalty = node.attributes.number("mask_filter_value", -10000.0)
    if mask:
        visible = _visible(node, mask, batch, keys + (past[0].tensor.shape[2] if past else 0))
        bias = node.plus(
            node("Where", visible, *(node.number(each, parts[0]) for each in (0, penalty))), bias
        )
    return node.several("Attention", 3, [*parts, bias, *past], settings)


def _visible(node: Rewrite, mask: Edge, batch: int, keys: int) -> Edge:
    """The mask holds either each item's length, or a number for each key that is 0 if it is hidden."""
    shape = mask.tensor.shape
    if shape == (batch,):
        return node("Less", node.count(keys), node.reshape(node.cast(mask, "int64"), batch, 1, 1, 1))
    if len(shape) not in (2, 3) or shape[-1] != keys:
        raise UnsupportedOperator(
            f"a mask of shape {list(shape)} is not supported; use the model as it was exported"
        )
    return node("Greater", node.reshape(mask, shape[0], 1, -1, keys), node.number(0, mask))
