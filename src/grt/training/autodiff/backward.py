"""Differentiates a flattened model in reverse mode (backpropagation), for `TrainingStep`.

It visits the forward pass's nodes from last to first, and each one's rule adds the nodes that compute its
inputs' gradients. Nothing is computed here. A model that cannot be trained raises InputError.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpuspec.shaders import ITEM_SIZES
from gpustack.compiler.ir import Buffer, Tensor, dependencies_first
from gpustack.skeleton import SkeletonError
from grt.errors import InputError
from grt.model.flatten.values import Edge, FlatNode, nodes_behind
from grt.tensors.arrays import listing
from grt.training.autodiff import convolution_gradients, gradients
from grt.training.autodiff.batch_norm import BatchNorm
from grt.training.autodiff.forward_node import ForwardNode
from grt.training.autodiff.symbols import Symbol
from grt.training.parameters import BATCH_NORM, WEIGHTS_AT

RULES = gradients.RULES | convolution_gradients.RULES
TRAINABLE = sorted([*RULES, BATCH_NORM])


class Tape:
    """The forward pass that computes `output`, ready to be differentiated for the tensors in `trained`.

    Making a tape puts the batch normalisations into training mode. `is_frozen` tells, from a stored tensor's
    name, whether the user has frozen it.
    """

    def __init__(self, output: Symbol, trained: Sequence[Symbol], is_frozen: Callable[[str], bool]) -> None:
        self._output, self._trained = output, trained
        self._nodes = nodes_behind([output.edge])
        used = [output.edge, *(edge for node in self._nodes for edge in node.edges())]
        used.sort(key=lambda edge: edge.position)
        self._results = {edge.node: edge for edge in used if edge.node}  # each node's last output in use
        self._needs_gradient = {symbol.edge for symbol in trained}
        for node in self._nodes:
            if self._depends_on_trained(node) and self._results[node].tensor.dtype != "bool":
                self._needs_gradient.add(self._results[node])
        self._refuse_unsupported(is_frozen)
        self.statistics: dict[Edge, Symbol] = {}  # the new value of each running mean and variance
        self._norms = {node: self._to_training_mode(node) for node in self._nodes if node.op == BATCH_NORM}

    def gradients(self, output_gradient: Symbol) -> list[Symbol]:
        """Returns the gradient of each trained tensor, given the gradient of the model's output."""
        totals = {self._output.edge: output_gradient}  # each tensor's gradient, summed over its uses so far
        leaves = {symbol.edge for symbol in self._trained}
        for node in reversed(self._nodes):
            result = self._results[node]
            if result in leaves or result not in totals:
                continue
            with self._naming_in_errors(node):
                parts = self._input_gradients(node, totals.pop(result))
                for position, edge in enumerate(node.inputs):
                    if not isinstance(edge, Edge) or edge not in self._needs_gradient:
                        continue
                    if position >= len(parts):
                        raise SkeletonError(f"its input {edge.name!r} cannot be trained; make it a constant")
                    totals[edge] = totals[edge] + parts[position] if edge in totals else parts[position]
        return [
            totals[symbol.edge] if symbol.edge in totals else symbol.constant(np.zeros(symbol.shape))
            for symbol in self._trained
        ]

    def _input_gradients(self, node: FlatNode, result_gradient: Symbol) -> Sequence[Symbol]:
        if node in self._norms:
            return self._norms[node].gradients(result_gradient)
        return RULES[node.op](self._forward_node(node), result_gradient)

    def _depends_on_trained(self, node: FlatNode) -> bool:
        return not self._needs_gradient.isdisjoint(node.edges())

    def _refuse_unsupported(self, is_frozen: Callable[[str], bool]) -> None:
        """Refuses operators with no gradient, and weights that are neither trainable nor frozen."""
        differentiated = {node.op for node in self._nodes if self._results[node] in self._needs_gradient}
        if refused := sorted(differentiated.difference(TRAINABLE)):
            raise InputError(
                f"operator {listing(refused)} cannot be trained; export the model without it, or --freeze "
                "all the weights before it"
            )
        for node in self._nodes:
            with self._naming_in_errors(node):
                if self._results[node].position > 0 and self._depends_on_trained(node):
                    raise SkeletonError("only its first output can be trained")
                if node.op in TRAINABLE and node.op not in WEIGHTS_AT:
                    continue  # its constants, such as the factor of a Mul, are not a layer's weights
                for edge in node.edges():
                    if _holds_weights(edge.tensor) and not is_frozen(edge.name):
                        raise SkeletonError(
                            f"its weights {edge.name!r} cannot be trained, unlike plain float32 ones of a "
                            "dense or convolutional layer; to keep them as they are, name them with --freeze"
                        )

    def _to_training_mode(self, node: FlatNode) -> BatchNorm:
        """Replaces a BatchNormalization with its training form, and notes its new running statistics."""
        with self._naming_in_errors(node):
            norm = BatchNorm(self._forward_node(node), self.statistics)
        self._results[node].node = norm.y.edge.node  # whatever read the node's result now reads this
        self.statistics.update(zip(node.edges()[3:], norm.statistics, strict=False))
        return norm

    def _forward_node(self, node: FlatNode) -> ForwardNode:
        return ForwardNode(self._output.builder, node, self._results[node])

    @contextlib.contextmanager
    def _naming_in_errors(self, node: FlatNode) -> Iterator[None]:
        """Turns a SkeletonError in this block into an InputError that says which node caused it."""
        try:
            yield
        except SkeletonError as error:
            raise InputError(f"the {node.op} that makes {self._results[node].name!r}: {error}") from None


def _holds_weights(tensor: Tensor) -> bool:
    """Returns whether a tensor holds stored weights.

    The zeros that an exporter broadcasts from one number, for a layer with no bias, do not count.
    """
    if not tensor.known or "float" not in tensor.dtype or tensor.count < 2:
        return False
    stored = (buffer for buffer in dependencies_first([tensor.buffer], Buffer.sources) if not buffer.kernels)
    scalar_size = max(ITEM_SIZES.values()) if tensor.buffer.kernels else ITEM_SIZES[tensor.dtype]
    return any(buffer.size > scalar_size for buffer in stored)
