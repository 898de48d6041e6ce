"""Differentiates a flattened model in reverse mode."""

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
    """Puts the model behind `output` into training mode. `is_frozen` judges a stored tensor's name."""

    def __init__(self, output: Symbol, trained: Sequence[Symbol], is_frozen: Callable[[str], bool]) -> None:
        self._output, self._trained = output, trained
        self._steps = nodes_behind([output.edge])
        used = [output.edge, *(edge for step in self._steps for edge in step.edges())]
        self._results = {edge.node: edge for edge in sorted(used, key=lambda it: it.position) if edge.node}
        self._varying = {each.edge for each in trained}  # the tensors that need a gradient
        for step in self._steps:
            if not self._varying.isdisjoint(step.edges()) and self._results[step].tensor.dtype != "bool":
                self._varying.add(self._results[step])
        self._refuse_unsupported(is_frozen)
        self.statistics: dict[Edge, Symbol] = {}  # what each running one becomes
        self._norms = {step: self._normalise(step) for step in self._steps if step.op == BATCH_NORM}

    def gradients(self, of_output: Symbol) -> list[Symbol]:
        """Returns the gradient of each trained tensor, given the gradient of the model's output."""
        found, leaves = {self._output.edge: of_output}, {each.edge for each in self._trained}
        for step in reversed(self._steps):
            if (result := self._results[step]) in leaves or result not in found:
                continue
            g = found.pop(result)
            with self._blaming(step):
                parts = (
                    self._norms[step].gradients(g)
                    if step in self._norms
                    else RULES[step.op](self._node(step), g)
                )
                for position, edge in enumerate(step.inputs):
                    if isinstance(edge, Edge) and edge in self._varying:
                        if position >= len(parts):
                            raise SkeletonError(
                                f"its input {edge.name!r} cannot be trained; make it a constant"
                            )
                        found[edge] = found[edge] + parts[position] if edge in found else parts[position]
        return [found.get(each.edge) or each.constant(np.zeros(each.shape)) for each in self._trained]

    def _refuse_unsupported(self, is_frozen: Callable[[str], bool]) -> None:
        """Refuses operators with no gradient, and weights that are neither trainable nor frozen."""
        varying = {step for step in self._steps if self._results[step] in self._varying}
        if refused := sorted({step.op for step in varying if step.op not in TRAINABLE}):
            raise InputError(
                f"operator {listing(refused)} cannot be trained; export the model without that, or --freeze "
                "all the weights before it"
            )
        for step in self._steps:
            with self._blaming(step):
                if self._results[step].position and not self._varying.isdisjoint(step.edges()):
                    raise SkeletonError("only its first output can be trained")
                for edge in step.edges() if step.op in WEIGHTS_AT or step.op not in TRAINABLE else ():
                    if _holds_weights(edge.tensor) and not is_frozen(edge.name):
                        raise SkeletonError(
                            f"its weights {edge.name!r} cannot be trained, unlike plain float32 ones of a "
                            "dense or convolutional layer; to keep them as they are, name them with --freeze"
                        )

    def _normalise(self, step: FlatNode) -> BatchNorm:
        with self._blaming(step):
            norm, result = BatchNorm(self._node(step), self.statistics), self._results[step]
        result.node = norm.y.edge.node  # whatever read the node's result now reads this
        self.statistics.update(zip(step.edges()[3:], norm.statistics, strict=False))
        return norm

    def _node(self, step: FlatNode) -> ForwardNode:
        return ForwardNode(self._output.builder, step, self._results[step])

    @contextlib.contextmanager
    def _blaming(self, step: FlatNode) -> Iterator[None]:
        try:
            yield
        except SkeletonError as error:
            raise InputError(f"the {step.op} that makes {self._results[step].name!r}: {error}") from None


def _holds_weights(tensor: Tensor) -> bool:
    """Returns whether a tensor holds stored weights.

    The zeros that an exporter broadcasts from one number, for a layer with no bias, do not count.
    """
    if not tensor.known or "float" not in tensor.dtype or tensor.count < 2:
        return False
    stored = (each for each in dependencies_first([tensor.buffer], Buffer.sources) if not each.kernels)
    one_number = max(ITEM_SIZES.values()) if tensor.buffer.kernels else ITEM_SIZES[tensor.dtype]
    return any(each.size > one_number for each in stored)
