"""Derives one training step as an ordinary skeleton: forward pass, loss, gradients and update.

The trained tensors lie end to end in one, so the update is a few jobs however deep the model is.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
import onnx

from gpuspec.shaders import Shape
from gpustack.skeleton import MAX_LIST, FixedInput, SkeletonError
from grt.errors import InputError
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge
from grt.model.flatten.walk import GraphWalker, refuse_oversized, refuse_unsupported
from grt.model.load.graph import ModelSource, OnnxGraph, read_graph
from grt.model.load.io import resolve_inputs
from grt.model.split import Split
from grt.tensors.arrays import Array, listing, shape_text
from grt.training.autodiff.backward import Tape
from grt.training.autodiff.forward_node import ForwardNode
from grt.training.autodiff.gradients import softmax_axes
from grt.training.autodiff.symbols import OPSET, Symbol, joined
from grt.training.parameters import Parameters, filled
from grt_trust.jobs.manifest import NamedTensor, Recipe, Stage
from grt_trust.jobs.training_manifest import LOSS, SETTING_NAMES, SETTINGS, WEIGHTS

DEFAULT_BATCH = 32
MAX_BATCH = 1 << 16
LABELS, TARGETS = "labels", "targets"

_MOMENTS = {"sgd": ("grt.momentum",), "adam": ("grt.momentum", "grt.variance")}
_MAX_CLASSES = 1 << 24  # a float32 holds every integer up to this


class TrainingStep:
    """One step of training, derived from an ONNX model that has one output.

    The batch is the first axis of the model's inputs and of its output. `shapes` and `dims` fix the other
    axes.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        loss: str = "cross-entropy",
        optimiser: str = "sgd",
        batch: int | None = None,
        freeze: Sequence[str] = (),
        also_train: Sequence[str] = (),
        shapes: Mapping[str, Sequence[int]] | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        try:
            recipe = msgspec.convert({"loss": loss, "optimiser": optimiser, "classes": 0}, Recipe)
        except msgspec.ValidationError:
            raise InputError(
                "the loss must be cross-entropy or squared-error, and the optimiser sgd or adam"
            ) from None
        parameters = Parameters(model, _as_list(freeze), _as_list(also_train))
        self.trained: list[str] = parameters.trained  # the names of the tensors that are trained
        self.statistics: list[str] = parameters.statistics  # the names of the running means and variances
        # An exporter may have meant something else by these three, so the owner should look.
        self.fixed: list[str] = parameters.fixed  # untrained tensors, other than scalars and frozen ones
        self.tied: list[str] = parameters.tied  # weights that several layers share
        self.parted: list[str] = parameters.parted  # tensors that were copied for each use
        shapes_by_name = {name: parameters.shape(name) for name in (*self.trained, *self.statistics)}
        self.shapes: dict[str, tuple[int, ...]] = shapes_by_name  # the shapes of `trained` and `statistics`
        self.template: bytes = parameters.template()  # the ONNX model, with those tensors left empty
        graph = read_graph(parameters.model)
        values = [graph.body.constants[name].read().ravel() for name in self.shapes]
        self.initial: Array = np.concatenate(values)  # their values before training, end to end
        bindings = _bind(graph, batch, shapes or {}, dims or {})
        self._builder = FlatGraphBuilder(OPSET)
        self._bindings: list[FixedInput] = []
        try:
            recipe, results = self._derive(graph, bindings, parameters, recipe)
            split = Split(self._builder, graph.opset(), tuple(self._bindings), results)
        except SkeletonError as error:
            raise InputError(f"the training step cannot be made: {error}") from None
        self.recipe: Recipe = recipe  # the loss, the optimiser and the number of classes
        self.split: Split = split  # the step's skeleton and its constant weights
        names, state = [port.name for port in self.split.inputs], [WEIGHTS, *_MOMENTS[recipe.optimiser]]
        stage = Stage(tuple(names[: -len(state)]), (LOSS,), {f"{name}.next": name for name in state})
        self.stage: Stage = stage  # the step's inputs, its output and the state that it keeps
        self.batch: int = self._bindings[0].shape[0]  # the number of examples in a step
        batched = zip(stage.inputs[:-1], self._bindings, strict=False)
        fields = tuple(NamedTensor(name, binding.dtype, binding.shape[1:]) for name, binding in batched)
        self.fields: tuple[NamedTensor, ...] = fields  # the tensors that make up one example

    def model(self, weights: Array) -> onnx.ModelProto:
        """Returns the model for inference, with `weights` in place of `initial`."""
        return filled(self.template, weights)

    def _derive(
        self, graph: OnnxGraph, bindings: Sequence[FixedInput], parameters: Parameters, recipe: Recipe
    ) -> tuple[Recipe, list[tuple[str, Edge]]]:
        fields = [
            self._input(port.name, it.dtype, it.shape)
            for port, it in zip(graph.inputs, bindings, strict=True)
        ]
        state = self._input(WEIGHTS, "float32", self.initial.shape)
        ends = [0, *itertools.accumulate(map(math.prod, self.shapes.values()))]
        tensors = [
            state.select({0: range(*bounds)}).op("Reshape", shape)
            for bounds, shape in zip(itertools.pairwise(ends), self.shapes.values(), strict=True)
        ]
        trained, running = tensors[: len(self.trained)], tensors[len(self.trained) :]
        output = _forward(graph, self.shapes, [*fields, *tensors])
        if recipe.loss == "cross-entropy":
            output = _logits(output)
            recipe = msgspec.structs.replace(recipe, classes=output.shape[1])
        tape = Tape(output, trained, parameters.is_frozen)
        if recipe.classes:
            labels = self._input(LABELS, "int64", output.shape[:1] + _without_ones(output.shape[2:]))
            loss, slope = _cross_entropy(output, labels)
        else:
            error = output - self._input(TARGETS, "float32", output.shape)
            loss, slope = (error * error).op("ReduceMean", keepdims=0), error * (2 / error.count)

        vector = self._input(SETTINGS, "float32", (len(SETTING_NAMES),))
        settings = {name: vector.select({0: range(n, n + 1)}) for n, name in enumerate(SETTING_NAMES)}
        self._move_last(state)
        weights = state.select({0: range(ends[len(trained)])})
        names = _MOMENTS[recipe.optimiser]
        moments = [self._input(name, "float32", weights.shape) for name in names]
        weights, *moments = _update(weights, _end_to_end(tape.gradients(slope)), moments, settings)
        state = _end_to_end([weights, *(tape.statistics.get(each.edge, each) for each in running)])
        results = zip((WEIGHTS, *names), (state, *moments), strict=True)
        return recipe, [(LOSS, loss.edge), *((f"{name}.next", each.edge) for name, each in results)]

    def _input(self, name: str, dtype: str, shape: Shape) -> Symbol:
        if any(edge.name == name for edge in self._builder.inputs):
            raise InputError(f"training needs the name {name!r} for itself; rename the model's input")
        self._bindings.append(FixedInput(dtype, shape, None))
        return Symbol(self._builder, self._builder.input(name, self._bindings[-1]))

    def _move_last(self, given: Symbol) -> None:
        position = self._builder.inputs.index(given.edge)
        self._builder.inputs.append(self._builder.inputs.pop(position))
        self._bindings.append(self._bindings.pop(position))


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _bind(
    graph: OnnxGraph, batch: int | None, shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int]
) -> list[FixedInput]:
    """Fixes the inputs' shapes for the chosen batch size, even if the model was exported for another."""
    if graph.obstacles:
        raise InputError(graph.obstacles[0])
    if len(graph.outputs) != 1:
        raise InputError(
            f"the model has outputs {listing(it.name for it in graph.outputs)}; export it with one"
        )
    if not graph.inputs or any(port.shape == () or shapes.get(port.name) == () for port in graph.inputs):
        raise InputError("each input of a model to train needs a first axis of examples; export it so")
    ports = [port._replace(shape=port.shape and (None, *port.shape[1:])) for port in graph.inputs]
    firsts = [port.shape[0] for port in graph.inputs if port.shape]
    asked = {
        *(shape[0] for shape in shapes.values()),
        *(size for name, size in dims.items() if name in firsts),
    }
    if len(asked := asked | ({batch} if batch is not None else set())) > 1:
        raise InputError(f"the batch is given as {' and '.join(map(str, sorted(asked)))}; give one size")
    batch = min(asked or {it for it in firsts if isinstance(it, int) and it > 1} or {DEFAULT_BATCH})
    if not isinstance(batch, int) or not 1 <= batch <= MAX_BATCH:
        raise InputError(f"a batch must have from 1 to {MAX_BATCH:,} examples, not {batch}")
    ports = [port._replace(shape=port.shape and (batch, *port.shape[1:])) for port in ports]
    settled = resolve_inputs(
        ports, shapes, {name: size for name, size in dims.items() if name not in firsts}, {}
    )
    return list(map(settled.binding, ports))


def _forward(graph: OnnxGraph, changing: Mapping[str, Shape], given: Sequence[Symbol]) -> Symbol:
    refuse_oversized(graph, ())
    refuse_unsupported(graph)
    if any(each.op == "Dropout" and each.inputs[2:] for each in graph.body.needed(graph.body.outputs)):
        raise InputError(
            "operator 'Dropout' cannot be trained; take it out of the model, to train without it"
        )
    batch, builder = given[0].shape[0], given[0].builder
    fixed = {port.shape[0] for port in graph.inputs if port.shape and isinstance(port.shape[0], int)} - {
        batch
    }
    way_out = (
        f" (the model is for batches of {min(fixed)}: export it with an open batch size)" if fixed else ""
    )
    body = dataclasses.replace(graph.body, inputs=(*graph.body.inputs, *changing))
    try:
        (result,) = GraphWalker(graph._replace(body=body), builder).run([each.edge for each in given])
    except InputError as error:
        raise InputError(f"{error}{way_out}") from None
    if not isinstance(result, Edge) or result.tensor.dtype != "float32":
        raise InputError("only a model whose output is float32 can be trained; export it so")
    if (shape := result.tensor.shape)[:1] != (batch,) or 0 in shape:
        raise InputError(
            f"the model's output is {shape_text(shape)}, not one for each of {batch} examples{way_out}"
        )
    return Symbol(builder, result)


def _logits(output: Symbol) -> Symbol:
    """Returns the output without the model's last softmax, if it has one, since the loss applies its own."""
    if output.rank < 2 or not 2 <= output.shape[1] <= _MAX_CLASSES:
        raise InputError(
            f"cross-entropy needs a second axis of classes, and the output is {shape_text(output.shape)}; "
            "give it two or more, or use squared-error"
        )
    edge = output.edge
    while edge.node and edge.node.op in ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        edge = edge.node.edges()[0]
    if not edge.node or edge.node.op not in ("Softmax", "LogSoftmax"):
        return output
    node = ForwardNode(output.builder, edge.node, edge)
    axes = softmax_axes(node)
    before, over = math.prod(node.x.shape[: axes[0]]), math.prod(node.x.shape[axis] for axis in axes)
    if (before, over) != output.shape[:2]:
        raise InputError(
            f"the model's last {node.op} is not over the output's second axis; put the classes there"
        )
    return node.x.reshape(*output.shape)


def _without_ones(shape: Shape) -> Shape:
    return shape if math.prod(shape) > 1 else ()


def _cross_entropy(logits: Symbol, labels: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the mean loss, and its gradient."""
    batch, classes, *rest = logits.shape
    numbers = logits.constant(np.arange(classes).reshape(classes, *[1] * len(rest)))
    right = labels.op("Cast", to=onnx.TensorProto.FLOAT).reshape(batch, 1, *rest).op("Equal", numbers)
    logarithms = logits.op("LogSoftmax", axis=1)
    loss = right.choose(logarithms).op("ReduceSum", keepdims=0) / -labels.count
    return loss, (logarithms.op("Exp") - right.choose(1)) / labels.count


def _end_to_end(tensors: Sequence[Symbol]) -> Symbol:
    flat = [each.reshape(each.count) for each in tensors]
    return joined([joined(flat[start : start + MAX_LIST]) for start in range(0, len(flat), MAX_LIST)])


def _update(
    weights: Symbol, gradient: Symbol, moments: Sequence[Symbol], settings: Mapping[str, Symbol]
) -> list[Symbol]:
    """Returns the new weights, followed by the new moments: one for SGD, and two for Adam."""
    gradient += weights * settings["weight_decay"]
    beta1, beta2 = settings["momentum"], settings["beta2"]
    if len(moments) == 1:
        velocity = moments[0] * beta1 + gradient
        return [weights - velocity * settings["rate"], velocity]
    mean = moments[0] * beta1 + gradient * (1 - beta1)
    variance = moments[1] * beta2 + gradient * gradient * (1 - beta2)
    scale = (variance * settings["correction2"]).op("Sqrt") + settings["epsilon"]
    return [weights - mean * (settings["correction1"] * settings["rate"]) / scale, mean, variance]
