"""Differentiates a flattened model in reverse mode (backpropagation), for `TrainingStep`.

It visits the forward pass's nodes from last to first, and each one's rule adds the nodes that compute its
inputs' gradients. Nothing is computed here. A model that cannot be trained raises InputError.
"""

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np

from gpustack.skeleton import SkeletonError
from grt.errors import InputError
from grt.model.flatten.values import Edge, FlatNode, nodes_behind
from grt.tensors.arrays import listing
from grt.training.autodiff import (
    attention_gradients,
    convolution_gradients,
    einsum_gradients,
    elementwise_gradients,
    fourier_gradients,
    gradients,
    grid_sample_gradients,
    indexing_gradients,
    normalisation_gradients,
    placement_gradients,
    recurrent_gradients,
    resampling_gradients,
)
from grt.training.autodiff.forward_node import ForwardNode, Gradients, JointRule, Rule
from grt.training.autodiff.symbols import Symbol
from grt.training.autodiff.training_forms import FORMS, TrainingForm, TrainingMode
from grt.training.autodiff.untrained_weights import LAYERS, holds_unfrozen_weights, possible_weights
from grt.training.transformer_layers import WAVES

RULES: dict[str, Rule] = {
    **gradients.RULES,
    **convolution_gradients.RULES,
    **attention_gradients.RULES,
    **einsum_gradients.RULES,
    **elementwise_gradients.RULES,
    **indexing_gradients.RULES,
    **normalisation_gradients.RULES,
    **resampling_gradients.RULES,
    **placement_gradients.RULES,
    **grid_sample_gradients.RULES,
    **fourier_gradients.RULES,
}
JOINT_RULES: dict[str, JointRule] = placement_gradients.JOINT_RULES | recurrent_gradients.JOINT_RULES
TRAINABLE = sorted({*RULES, *JOINT_RULES, *FORMS})


class Tape:
    """The forward pass that computes `output`, ready to be differentiated for the tensors in `trained`.

    Making a tape replaces the nodes that have a training form. `is_frozen` tells, from a stored tensor's
    name, whether the user has frozen it. `in_training_mode` becomes `TrainingMode.nodes`.
    """

    def __init__(
        self,
        output: Symbol,
        trained: Sequence[Symbol],
        is_frozen: Callable[[str], bool],
        in_training_mode: Container[str] = (),
    ) -> None:
        self._output, self._trained = output, trained
        self._leaves = {symbol.edge for symbol in trained}
        self._nodes = nodes_behind([output.edge])
        self._results: dict[FlatNode, dict[int, Edge]] = {node: {} for node in self._nodes}  # those in use
        for edge in (output.edge, *(edge for node in self._nodes for edge in node.edges())):
            if edge.node:
                self._results[edge.node][edge.position] = edge
        self._needs_gradient = set(self._leaves)
        for node in self._nodes:
            if self._depends_on_trained(node):
                self._needs_gradient.update(filter(_is_float, self._results[node].values()))
        self._refuse_missing_gradients()
        self._refuse_untrained_weights(is_frozen)
        mode = TrainingMode(in_training_mode)
        self._forms = {node: self._to_training_form(node, mode) for node in self._nodes if node.op in FORMS}
        self.statistics = mode.statistics  # the new value of each running mean and variance

    def gradients(self, output_gradient: Symbol) -> list[Symbol]:
        """Returns the gradient of each trained tensor, given the gradient of the model's output."""
        totals = {self._output.edge: output_gradient}  # each tensor's gradient, summed over its uses so far
        for node in reversed(self._nodes):
            of_results: list[Symbol | None] = [None] * node.outputs
            for position, result in self._results[node].items():
                if result in self._needs_gradient and result not in self._leaves:
                    of_results[position] = totals.pop(result, None)
            if not any(of_results):
                continue
            with self._naming_in_errors(node):
                parts = self._input_gradients(node, of_results)
                for position, edge in enumerate(node.inputs):
                    if not isinstance(edge, Edge) or edge not in self._needs_gradient:
                        continue
                    if position >= len(parts):
                        raise SkeletonError(f"its input {edge.name!r} cannot be trained; make it a constant")
                    if part := parts[position]:
                        totals[edge] = totals[edge] + part if edge in totals else part
        return [
            totals[symbol.edge] if symbol.edge in totals else symbol.constant(np.zeros(symbol.shape))
            for symbol in self._trained
        ]

    def _input_gradients(self, node: FlatNode, of_results: Gradients) -> Gradients:
        if node in self._forms:
            return self._forms[node].gradients(of_results)
        if node.op in JOINT_RULES:
            return JOINT_RULES[node.op](self._forward_node(node), of_results)
        first, *others = of_results
        if first is None or any(others):
            raise SkeletonError("only its first output can be trained")
        return RULES[node.op](self._forward_node(node), first)

    def _depends_on_trained(self, node: FlatNode) -> bool:
        return not self._needs_gradient.isdisjoint(node.edges())

    def _nodes_reached(self, passes: Callable[[FlatNode, Edge], bool]) -> list[FlatNode]:
        """Returns the nodes that a walk back from the output reaches, through the inputs that `passes`."""
        reached = {self._output.edge.node}
        for node in reversed(self._nodes):
            if node in reached:
                reached.update(edge.node for edge in node.edges() if passes(node, edge))
        return [node for node in self._nodes if node in reached]

    def _refuse_missing_gradients(self) -> None:
        """Refuses operators with no gradient, and trained tensors that reach the output only as integers."""
        reached = self._nodes_reached(lambda _, edge: edge in self._needs_gradient)
        differentiated = list(filter(self._depends_on_trained, reached))
        if refused := sorted({node.op for node in differentiated}.difference(TRAINABLE)):
            raise InputError(
                f"operator {listing(refused)} cannot be trained; export the model without it, or --freeze "
                "all the weights before it"
            )
        cut_off = self._leaves.difference(edge for node in differentiated for edge in node.edges())
        for node in self._nodes:
            if cut_off.isdisjoint(node.edges()):
                continue
            results = self._results[node].values()
            if self._needs_gradient.isdisjoint(results):
                with self._naming_in_errors(node):
                    raise SkeletonError(
                        "its result is no float, so no gradient reaches the weights before it; --freeze them"
                    )
            cut_off.update(results)

    def _refuse_untrained_weights(self, is_frozen: Callable[[str], bool]) -> None:
        """Refuses a layer's weights that are neither trainable nor frozen."""

        def may_follow_layer(node: FlatNode, edge: Edge) -> bool:
            return edge in self._needs_gradient or (edge.tensor.dtype != "bool" and node.op not in WAVES)

        on_main_path = set(self._nodes_reached(may_follow_layer))  # not just behind a mask or an angle
        for node in self._nodes:
            if node.op not in LAYERS and (node.op in TRAINABLE or node not in on_main_path):
                continue
            if node.op in ("MatMul", "Einsum") and node not in on_main_path:  # positions times frequencies
                continue
            with self._naming_in_errors(node):
                for edge in possible_weights(node):
                    if holds_unfrozen_weights(edge, is_frozen):
                        raise SkeletonError(
                            f"its weights {edge.name!r} cannot be trained, unlike a layer's plain float32 "
                            "ones; to keep them as they are, name them with --freeze"
                        )

    def _to_training_form(self, node: FlatNode, mode: TrainingMode) -> TrainingForm:
        """Writes a node's training form, and has whatever read the node's results read the form's."""
        with self._naming_in_errors(node):
            form = FORMS[node.op](self._forward_node(node), mode)
            for position, result in self._results[node].items() if form.outputs else ():
                if position >= len(form.outputs):
                    raise SkeletonError(f"its output {result.name!r} cannot be used in training")
                new = form.outputs[position].edge
                if not new.node:  # an input of the step
                    new = form.outputs[position].op("Identity").edge
                result.node, result.position = new.node, new.position
        return form

    def _forward_node(self, node: FlatNode) -> ForwardNode:
        return ForwardNode(self._output.builder, node, self._results[node], self._needs_gradient)

    @contextlib.contextmanager
    def _naming_in_errors(self, node: FlatNode) -> Iterator[None]:
        """Turns a SkeletonError in this block into an InputError that says which node caused it."""
        try:
            yield
        except SkeletonError as error:
            raise InputError(f"the {node.op} that makes {self._forward_node(node).name!r}: {error}") from None


def _is_float(edge: Edge) -> bool:
    return "float" in edge.tensor.dtype
