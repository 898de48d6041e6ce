"""Builds the graph of a training step from a model's forward pass.

The step has three entry points, which `grt_trust.jobs.training_manifest` describes: the gradient of a share,
the update, and the scores of held-out examples. The trained tensors lie end to end in one, so the update is a
few jobs however deep the model is.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from onnx import TensorProto

from gpuspec.shaders import Shape
from gpustack.skeleton import MAX_LIST, FixedInput, SkeletonError
from grt.errors import InputError
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge, nodes_behind
from grt.model.flatten.walk import GraphWalker, refuse_oversized, refuse_unsupported
from grt.model.load.graph import OnnxGraph
from grt.model.split import GraphSplit
from grt.tensors.arrays import shape_text
from grt.training.autodiff.backward import Tape
from grt.training.autodiff.symbols import OPSET, Symbol, concat
from grt.training.losses import LOSSES
from grt.training.optimisers import MOMENTS, clipped, updated
from grt_trust.jobs.manifest import Recipe, Stage
from grt_trust.jobs.training_manifest import (
    FUSED_SETTING_NAMES,
    LOSS,
    SCORES,
    SETTING_NAMES,
    SETTINGS,
    SHARE,
    TOTAL,
    WEIGHTS,
)


class Trainee(NamedTuple):
    """A model that is ready to be differentiated."""

    graph: OnnxGraph
    inputs: Sequence[FixedInput]
    shapes: Mapping[str, Shape]  # of the stored tensors that change: the trained ones, then the statistics
    trained_count: int
    is_frozen: Callable[[str], bool]  # Any other stored weights that are not trained are refused.
    in_training_mode: Collection[str] = ()  # the results of the Dropouts that were exported in that mode
    keeps_narrow: bool = False  # whether frozen weights of 16 bits stay so, and are not widened ahead
    has_weights: bool = True  # If not, only the stored tensors that decide the skeleton are read.


class StepGraph(NamedTuple):
    recipe: Recipe  # with its number of classes
    split: GraphSplit
    stages: tuple[Stage, ...]


def derive(trainee: Trainee, recipe: Recipe, fused: bool = False) -> StepGraph:
    """Returns the step. A `fused` one has a single entry point, and is the one that release 0.1 recorded."""
    try:
        derivation = _Derivation(trainee, recipe)
        return derivation.fused() if fused else derivation.in_stages()
    except SkeletonError as error:
        raise InputError(f"the training step cannot be made: {error}") from None


class _Derivation:
    """The step's inputs are, in order: the model's, the labels or targets, the settings, and the state."""

    def __init__(self, trainee: Trainee, recipe: Recipe) -> None:
        """Adds the forward pass, in training mode."""
        self._trainee, self._loss = trainee, LOSSES[recipe.loss]
        self._builder = FlatGraphBuilder(OPSET)
        self._builder.keeps_narrow = trainee.keeps_narrow
        self._inputs: list[FixedInput] = []  # in the same order as the builder's
        self._fields = [
            self._input(info.name, fixed.dtype, fixed.shape)
            for info, fixed in zip(trainee.graph.inputs, trainee.inputs, strict=True)
        ]
        offsets = [0, *itertools.accumulate(map(math.prod, trainee.shapes.values()))]
        self._weight_count = offsets[trainee.trained_count]
        self._state = self._input(WEIGHTS, "float32", (offsets[-1],))
        self._tensors = [
            self._state.select({0: range(start, stop)}).op("Reshape", shape)
            for (start, stop), shape in zip(itertools.pairwise(offsets), trainee.shapes.values(), strict=True)
        ]
        self._prediction = self._predict()
        self._recipe = msgspec.structs.replace(recipe, classes=self._loss.classes(self._prediction))
        in_inference = nodes_behind([self._prediction.edge])
        self._tape = Tape(
            self._prediction,
            self._tensors[: trainee.trained_count],
            trainee.is_frozen,
            trainee.in_training_mode,
        )
        self._has_training_mode = nodes_behind([self._prediction.edge]) != in_inference
        self._truth = self._input(
            self._loss.field, self._loss.dtype, self._loss.truth_shape(self._prediction)
        )

    def in_stages(self) -> StepGraph:
        settings, moments = self._optimiser_inputs(SETTING_NAMES)
        terms = self._loss.terms(self._prediction, self._truth)
        sums = [_sum_of_all(terms.losses), _sum_of_all(terms.counted), self._state.constant([1])]
        gradients = map(_in_stored_order, self._tape.gradients(terms.gradient))
        share = _end_to_end([*gradients, *self._new_statistics(), *sums])

        total = self._input(TOTAL, "float32", share.shape)
        size, weight_count = self._state.count, self._weight_count
        loss_sum, count, shares = (total.select({0: range(size + n, size + n + 1)}) for n in range(3))
        count = count.op("Max", 1.0)  # All of a batch's labels may be ignored.
        gradient = clipped(total.select({0: range(weight_count)}) / count, settings["clip_norm"])
        statistics = [total.select({0: range(weight_count, size)}) / shares] if size > weight_count else []
        state = self._new_state(self._update(gradient, moments, settings), statistics)

        if self._has_training_mode:
            terms = self._loss.terms(self._predict(), self._truth)
        results = {SHARE: share, LOSS: (loss_sum / count).reshape(), **state, SCORES: terms.scores()}
        stages = (
            Stage(self._given_inputs(), state={SHARE: TOTAL}),
            Stage(outputs=(LOSS,), state=_feedback(state)),
            Stage(outputs=(SCORES,)),
        )
        return self._finish(results, stages)

    def fused(self) -> StepGraph:
        """Recordings of it are kept, so its nodes and their order can never change."""
        mean_loss = _fused_cross_entropy if self._recipe.classes else _fused_squared_error
        loss, output_gradient = mean_loss(self._prediction, self._truth)
        settings, moments = self._optimiser_inputs(FUSED_SETTING_NAMES)
        gradient = _end_to_end(self._tape.gradients(output_gradient))
        state = self._new_state(self._update(gradient, moments, settings), self._new_statistics())
        return self._finish({LOSS: loss, **state}, (Stage(self._given_inputs(), (LOSS,), _feedback(state)),))

    def _predict(self) -> Symbol:
        arguments = [*self._fields, *self._tensors]
        return self._loss.prediction(_forward(self._trainee.graph, self._trainee.shapes, arguments))

    def _optimiser_inputs(self, names: Sequence[str]) -> tuple[dict[str, Symbol], list[Symbol]]:
        """Adds the settings and the moments, and moves the weights between them."""
        vector = self._input(SETTINGS, "float32", (len(names),))
        settings = {name: vector.select({0: range(index, index + 1)}) for index, name in enumerate(names)}
        position = self._builder.inputs.index(self._state.edge)
        self._builder.inputs.append(self._builder.inputs.pop(position))
        self._inputs.append(self._inputs.pop(position))
        moments = MOMENTS[self._recipe.optimiser]
        return settings, [self._input(name, "float32", (self._weight_count,)) for name in moments]

    def _update(
        self, gradient: Symbol, moments: Sequence[Symbol], settings: Mapping[str, Symbol]
    ) -> list[Symbol]:
        weights = self._state.select({0: range(self._weight_count)})
        return updated(self._recipe.optimiser, weights, gradient, moments, settings)

    def _new_statistics(self) -> list[Symbol]:
        return [
            self._tape.statistics.get(old.edge, old) for old in self._tensors[self._trainee.trained_count :]
        ]

    def _new_state(self, update: Sequence[Symbol], statistics: Sequence[Symbol]) -> dict[str, Symbol]:
        """Returns the outputs that become the weights and the moments, by name."""
        weights, *moments = update
        names = [f"{name}.next" for name in (WEIGHTS, *MOMENTS[self._recipe.optimiser])]
        return dict(zip(names, [_end_to_end([weights, *statistics]), *moments], strict=True))

    def _given_inputs(self) -> tuple[str, ...]:
        """Returns the names of the inputs that are not state."""
        inputs = self._builder.inputs
        return tuple(edge.name for edge in inputs[: inputs.index(self._state.edge)])

    def _finish(self, results: Mapping[str, Symbol], stages: tuple[Stage, ...]) -> StepGraph:
        outputs = [(name, symbol.edge) for name, symbol in results.items()]
        entries = [stage.results for stage in stages]
        split = GraphSplit(
            self._builder,
            self._trainee.graph.opset(),
            tuple(self._inputs),
            outputs,
            entries,
            check_indices=self._trainee.has_weights,
        )
        return StepGraph(self._recipe, split, stages)

    def _input(self, name: str, dtype: str, shape: Shape) -> Symbol:
        """Adds an input to the step."""
        if any(edge.name == name for edge in self._builder.inputs):
            raise InputError(f"the input name {name!r} is reserved for training; rename the model's input")
        self._inputs.append(FixedInput(dtype, shape, None))
        return Symbol(self._builder, self._builder.input(name, self._inputs[-1]))


def _feedback(outputs: Iterable[str]) -> dict[str, str]:
    return {name: name.removesuffix(".next") for name in outputs}


def _sum_of_all(terms: Symbol) -> Symbol:
    return terms.sum(range(terms.rank))


def _in_stored_order(gradient: Symbol) -> Symbol:
    """Writes a transposed product as the product of its transposed factors, which needs no slow copy."""
    outer = gradient.edge.node
    if gradient.rank != 2 or not outer or outer.op != "Transpose" or outer.attributes.get("perm") != (1, 0):
        return gradient
    inner = outer.edges()[0].node
    if not inner or inner.op != "MatMul":
        return gradient
    left, right = (Symbol(gradient.builder, edge) for edge in inner.edges())
    return right.swap(0, 1) @ left.swap(0, 1)


def _end_to_end(tensors: Sequence[Symbol]) -> Symbol:
    """Joins tensors into one vector. It does so in groups, since a node can have only `MAX_LIST` inputs."""
    flat = [tensor.reshape(tensor.count) for tensor in tensors]
    return concat([concat(flat[start : start + MAX_LIST]) for start in range(0, len(flat), MAX_LIST)])


def _fused_cross_entropy(logits: Symbol, labels: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the mean loss, and its gradient."""
    batch, classes, *rest = logits.shape
    class_numbers = logits.constant(np.arange(classes).reshape((classes,) + (1,) * len(rest)))
    one_hot = labels.op("Cast", to=TensorProto.FLOAT).reshape(batch, 1, *rest).op("Equal", class_numbers)
    log_probabilities = logits.op("LogSoftmax", axis=1)
    loss = one_hot.where(log_probabilities).op("ReduceSum", keepdims=0) / -labels.count
    return loss, (log_probabilities.op("Exp") - one_hot.where(1)) / labels.count


def _fused_squared_error(output: Symbol, targets: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the mean loss, and its gradient."""
    error = output - targets
    return (error * error).op("ReduceMean", keepdims=0), error * (2 / error.count)


def _forward(graph: OnnxGraph, changing: Iterable[str], arguments: Sequence[Symbol]) -> Symbol:
    """Adds the model's forward pass to the step, and returns its output.

    `arguments` are the model's inputs, followed by the values of the stored tensors named in `changing`.
    """
    refuse_oversized(graph, ())
    refuse_unsupported(graph)
    batch, builder = arguments[0].shape[0], arguments[0].builder
    batch_dims = [info.shape[0] for info in graph.inputs if info.shape]
    other_batches = [size for size in batch_dims if isinstance(size, int) and size != batch]
    advice = ""
    if other_batches:
        advice = f" (the model is for batches of {min(other_batches)}: export it with an open batch size)"
    body = dataclasses.replace(graph.body, inputs=(*graph.body.inputs, *changing))
    try:
        (result,) = GraphWalker(graph._replace(body=body), builder).run([symbol.edge for symbol in arguments])
    except InputError as error:
        raise InputError(f"{error}{advice}") from None
    if not isinstance(result, Edge) or result.tensor.dtype != "float32":
        raise InputError("only a model whose output is float32 can be trained; export it in float32")
    shape = result.tensor.shape
    if shape[:1] != (batch,) or 0 in shape:
        raise InputError(
            f"the model's output has shape {shape_text(shape)}, "
            f"but must hold a result for each of the batch's {batch} examples{advice}"
        )
    return Symbol(builder, result)
