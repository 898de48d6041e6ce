"""Holds the gradient rule of Einsum: each operand's gradient is an Einsum of the result's and the others."""

import string
from collections.abc import Sequence

from gpustack.compiler.operators.einsum import Label, parse_equation
from gpustack.skeleton import UnsupportedOperator
from grt.training.autodiff.forward_node import ForwardNode, Gradients, Rule
from grt.training.autodiff.symbols import Symbol


def _einsum(node: ForwardNode, g: Symbol) -> Gradients:
    operands = [node.input(position) for position in range(len(node.inputs))]
    subscripts, output = parse_equation(node.call.text("equation"), [each.edge.tensor for each in operands])
    labels = dict.fromkeys(label for term in subscripts for label in term)
    if len(labels) > len(string.ascii_letters):
        raise UnsupportedOperator(f"only {len(string.ascii_letters)} different axes can be trained")
    letters = dict(zip(labels, string.ascii_letters, strict=False))

    def spelt(term: Sequence[Label]) -> str:
        return "".join(letters[label] for label in term)

    def gradient(position: int) -> Symbol:
        own, shape = subscripts[position], operands[position].shape
        if len(set(own)) < len(own):
            raise UnsupportedOperator("an operand that repeats a subscript cannot be trained")
        terms = [output, *subscripts[:position], *subscripts[position + 1 :]]
        # An axis that only this operand has was summed, and one of size 1 may have been broadcast.
        kept = [
            label
            for label, size in zip(own, shape, strict=True)
            if size > 1 and any(label in term for term in terms)
        ]
        equation = f"{','.join(map(spelt, terms))}->{spelt(kept)}"
        found = g.op("Einsum", *operands[:position], *operands[position + 1 :], equation=equation)
        sizes = dict(zip(kept, found.shape, strict=True))
        return found.reshape(*(sizes.get(label, 1) for label in own)).expand(shape)

    return [
        gradient(position) if node.needs_gradient(position) else None for position in range(len(operands))
    ]


RULES: dict[str, Rule] = {"Einsum": _einsum}
