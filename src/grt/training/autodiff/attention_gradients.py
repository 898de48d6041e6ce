"""Writes the gradients of ONNX's Attention and RotaryEmbedding.

Attention's gradients need its probabilities, so its training form is the same node with those as a further
output. A query that sees no key has only zeros there, and so passes no gradient.
"""

from gpustack.compiler.call import Call
from gpustack.skeleton import UnsupportedOperator
from grt.training.autodiff.forward_node import ForwardNode, Gradients, Rule
from grt.training.autodiff.symbols import Symbol

_PROBABILITIES = 3  # both the position of that output, and the qk_matmul_output_mode that selects them


class AttentionForm:
    """One Attention, with any mask, cache, cap or groups of heads. Among frozen layers it stays as it is."""

    def __init__(self, node: ForwardNode) -> None:
        self.outputs: list[Symbol] = []
        if not any(map(node.needs_gradient, range(len(node.inputs)))):
            return
        self._node, builder = node, node.x.builder
        mode = node.call.integer("qk_matmul_output_mode", 0)
        attributes = node.call.rest() | {"qk_matmul_output_mode": _PROBABILITIES}
        operands = [symbol.edge if symbol else None for symbol in node.inputs]
        edges = builder.apply(node.op, operands, attributes, _PROBABILITIES + 1, node.opset)
        self._y, self._keys, self._values, self._probabilities = (Symbol(builder, edge) for edge in edges)
        settings = Call(node.opset, (), attributes)
        self._scale = settings.number("scale", self._keys.shape[-1] ** -0.5)
        self._cap = settings.number("softcap", 0.0)
        self.outputs = [self._y, self._keys, self._values]
        if mode == _PROBABILITIES:
            self.outputs.append(self._probabilities)

    def gradients(self, of_outputs: Gradients) -> Gradients:
        """Returns the gradients of the queries, keys, values and mask, and of the past keys and values."""
        g, *others = of_outputs
        if g is None or any(others):
            raise UnsupportedOperator("only its first output can be trained")
        node, keys, values = self._node, self._keys, self._values
        batch, heads, length, total = self._probabilities.shape
        # The heads that share their keys become one long head, so that a product sums over them all.
        rows = (batch, keys.shape[1], heads // keys.shape[1] * length)

        def by_group(x: Symbol) -> Symbol:
            if x.rank == 3:
                x = x.reshape(batch, length, heads, x.shape[2] // heads).swap(1, 2)
            return x.reshape(*rows, x.shape[3])

        queries, g, probabilities = by_group(node.x), by_group(g), by_group(self._probabilities)
        of_values = probabilities.swap(2, 3) @ g
        of_masked = probabilities * (g @ values.swap(2, 3) - (g * by_group(self._y)).sum([3]))
        of_scores = of_masked
        if self._cap > 0:
            capped = (queries @ keys.swap(2, 3) * (self._scale / self._cap)).op("Tanh")
            of_scores = of_scores * (1 - capped * capped)
        of_queries = (of_scores @ keys * self._scale).reshape(batch, heads, length, keys.shape[3])
        of_keys = of_scores.swap(2, 3) @ queries * self._scale

        past = node.input(4).shape[2] if node.optional(4) else 0
        of_mask = None
        if node.needs_gradient(3):
            of_mask = self._mask_gradient(of_masked.reshape(batch, heads, length, total))
        return [
            _laid_out_as(node.x, of_queries),
            _laid_out_as(node.input(1), of_keys.select({2: range(past, total)})),
            _laid_out_as(node.input(2), of_values.select({2: range(past, total)})),
            of_mask,
            *(each.select({2: range(past)}) if past else None for each in (of_keys, of_values)),
        ]

    def _mask_gradient(self, of_masked: Symbol) -> Symbol:
        """A mask may cover only the first keys. Before opset 24, one column is broadcast to them all."""
        mask = self._node.input(3)
        if mask.rank and (mask.shape[-1] > 1 or self._node.opset >= 24):
            of_masked = of_masked.select({3: range(mask.shape[-1])})
        return of_masked.summed_to(mask.shape)


def _laid_out_as(given: Symbol, by_head: Symbol) -> Symbol:
    """Puts the heads side by side again, if the node's input had them so."""
    return by_head if given.rank == 4 else by_head.swap(1, 2).reshape(*given.shape)


def _rotation(node: ForwardNode, g: Symbol) -> Gradients:
    """Rotates the gradient back by the same angles."""
    positions = node.optional(3)
    operands = [g.edge, node.input(1).edge, (-node.input(2)).edge, positions.edge if positions else None]
    return [Symbol(g.builder, g.builder.apply(node.op, operands, node.call.rest(), opset=node.opset)[0])]


RULES: dict[str, Rule] = {"RotaryEmbedding": _rotation}
