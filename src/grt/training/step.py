"""Derives one training step as an ordinary skeleton: forward pass, loss, gradients and update.

The step is recorded and replayed like any model, with the weights and the optimiser's moments as its state.
`parameters` chooses the tensors to train, and `autodiff` writes their gradients. The trained tensors lie end
to end in one, so the update is a few jobs however deep the model is.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np
import onnx

from gpuspec.shaders import Shape
from gpuspec.size_formulas import varying_sizes
from gpustack.skeleton import MAX_LIST, FixedInput, SkeletonError
from grt.errors import InputError
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.values import Edge
from grt.model.flatten.walk import GraphWalker, refuse_oversized, refuse_unsupported
from grt.model.load.graph import ModelSource, OnnxGraph, read_graph
from grt.model.load.input_shapes import resolve_inputs
from grt.model.split import GraphSplit, Split
from grt.tensors.arrays import Array, listing, shape_text
from grt.training.autodiff.backward import Tape
from grt.training.autodiff.forward_node import ForwardNode
from grt.training.autodiff.gradients import softmax_axes
from grt.training.autodiff.symbols import OPSET, Symbol, concat
from grt.training.parameters import Parameters, filled
from grt_trust.jobs.manifest import NamedTensor, Recipe, Stage
from grt_trust.jobs.training_manifest import LOSS, SETTING_NAMES, SETTINGS, WEIGHTS

DEFAULT_BATCH = 32
MAX_BATCH = 1 << 16
LABELS, TARGETS = "labels", "targets"

_MOMENTS = {"sgd": ("grt.momentum",), "adam": ("grt.momentum", "grt.variance")}
_MAX_CLASSES = 1 << 24  # a float32 holds every integer up to this
_NEEDS_FIXED_SHAPES = "training needs fixed shapes; give each size as a number, and not as a range"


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
        shapes: Mapping[str, Sequence[int | range]] | None = None,
        dims: Mapping[str, int | range] | None = None,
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
        self.template: bytes = parameters.template()  # the ONNX model, less the values in `initial`
        graph = read_graph(parameters.model)
        values = [graph.body.constants[name].read().ravel() for name in self.shapes]
        self.initial: Array = np.concatenate(values)  # the initial `trained` and `statistics`, end to end
        model_inputs = _fix_inputs(graph, batch, shapes or {}, dims or {})
        self._builder = FlatGraphBuilder(OPSET)
        self._inputs: list[FixedInput] = []  # in the same order as the builder's
        try:
            recipe, results = self._derive(graph, model_inputs, parameters, recipe)
            split = GraphSplit(self._builder, graph.opset(), tuple(self._inputs), results)
        except SkeletonError as error:
            raise InputError(f"the training step cannot be made: {error}") from None
        self.recipe: Recipe = recipe  # the loss, the optimiser and the number of classes
        self.split: Split = split  # the step's skeleton and its constant weights
        names = [info.name for info in self.split.inputs]
        state = [WEIGHTS, *_MOMENTS[recipe.optimiser]]
        stage = Stage(tuple(names[: -len(state)]), (LOSS,), {f"{name}.next": name for name in state})
        self.stage: Stage = stage  # the step's inputs, its output and the state that it keeps
        self.batch: int = self._inputs[0].shape[0]  # the number of examples in a step
        batched = zip(stage.inputs[:-1], self._inputs, strict=False)  # all but the settings
        fields = tuple(NamedTensor(name, fixed.dtype, fixed.shape[1:]) for name, fixed in batched)
        self.fields: tuple[NamedTensor, ...] = fields  # the tensors that make up one example

    def model(self, weights: Array) -> onnx.ModelProto:
        """Returns the model for inference, with `weights` in place of `initial`."""
        return filled(self.template, weights)

    def _derive(
        self, graph: OnnxGraph, model_inputs: Sequence[FixedInput], parameters: Parameters, recipe: Recipe
    ) -> tuple[Recipe, list[tuple[str, Edge]]]:
        """Builds the step's graph. Returns the recipe with its number of classes, and the named outputs.

        The step's inputs are, in order: the model's, the labels or targets, the settings, and the state.
        """
        fields = [
            self._input(info.name, fixed.dtype, fixed.shape)
            for info, fixed in zip(graph.inputs, model_inputs, strict=True)
        ]
        state = self._input(WEIGHTS, "float32", self.initial.shape)
        offsets = [0, *itertools.accumulate(map(math.prod, self.shapes.values()))]
        tensors = [
            state.select({0: range(start, stop)}).op("Reshape", shape)
            for (start, stop), shape in zip(itertools.pairwise(offsets), self.shapes.values(), strict=True)
        ]
        trained, statistics = tensors[: len(self.trained)], tensors[len(self.trained) :]
        output = _forward(graph, self.shapes, [*fields, *tensors])
        if recipe.loss == "cross-entropy":
            output = _logits(output)
            recipe = msgspec.structs.replace(recipe, classes=output.shape[1])
        tape = Tape(output, trained, parameters.is_frozen)
        if recipe.classes:
            labels = self._input(LABELS, "int64", _labels_shape(output.shape))
            loss, output_gradient = _cross_entropy(output, labels)
        else:
            loss, output_gradient = _squared_error(output, self._input(TARGETS, "float32", output.shape))

        vector = self._input(SETTINGS, "float32", (len(SETTING_NAMES),))
        settings = {
            name: vector.select({0: range(index, index + 1)}) for index, name in enumerate(SETTING_NAMES)
        }
        self._move_input_last(state)
        weights = state.select({0: range(offsets[len(trained)])})
        moment_names = _MOMENTS[recipe.optimiser]
        moments = [self._input(name, "float32", weights.shape) for name in moment_names]
        gradient = _end_to_end(tape.gradients(output_gradient))
        new_weights, *new_moments = _update(weights, gradient, moments, settings)
        new_statistics = [tape.statistics.get(old.edge, old) for old in statistics]
        new_state = _end_to_end([new_weights, *new_statistics])
        results = [(LOSS, loss.edge), (f"{WEIGHTS}.next", new_state.edge)]
        for name, moment in zip(moment_names, new_moments, strict=True):
            results.append((f"{name}.next", moment.edge))
        return recipe, results

    def _input(self, name: str, dtype: str, shape: Shape) -> Symbol:
        """Adds an input to the step."""
        if any(edge.name == name for edge in self._builder.inputs):
            raise InputError(f"the input name {name!r} is reserved for training; rename the model's input")
        self._inputs.append(FixedInput(dtype, shape, None))
        return Symbol(self._builder, self._builder.input(name, self._inputs[-1]))

    def _move_input_last(self, symbol: Symbol) -> None:
        position = self._builder.inputs.index(symbol.edge)
        self._builder.inputs.append(self._builder.inputs.pop(position))
        self._inputs.append(self._inputs.pop(position))


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _fix_inputs(
    graph: OnnxGraph,
    batch: int | None,
    shapes: Mapping[str, Sequence[int | range]],
    dims: Mapping[str, int | range],
) -> list[FixedInput]:
    """Fixes the inputs' shapes for the chosen batch size, even if the model was exported for another."""
    if graph.obstacles:
        raise InputError(graph.obstacles[0])
    if len(graph.outputs) != 1:
        names = listing(info.name for info in graph.outputs)
        raise InputError(f"the model has outputs {names}, but training needs exactly one; export it with one")
    if not graph.inputs or any(info.shape == () or shapes.get(info.name) == () for info in graph.inputs):
        raise InputError(
            "training needs inputs whose first axis is the batch; export the model with such inputs"
        )
    batch_dims = [info.shape[0] for info in graph.inputs if info.shape]
    batch = _choose_batch(batch, batch_dims, shapes, dims)
    inputs = [info._replace(shape=(batch, *info.shape[1:])) if info.shape else info for info in graph.inputs]
    other_dims = {name: size for name, size in dims.items() if name not in batch_dims}
    resolved = resolve_inputs(inputs, shapes, other_dims, {})
    fixed = resolved.fix_all(inputs)
    if varying_sizes(fixed):
        raise InputError(_NEEDS_FIXED_SHAPES)
    return list(fixed)


def _choose_batch(
    batch: int | None,
    batch_dims: Sequence[int | str | None],
    shapes: Mapping[str, Sequence[int | range]],
    dims: Mapping[str, int | range],
) -> int:
    """Returns the batch size that the user gave, or else the model's own if that is over 1, or the default.

    `batch_dims` are the first dimensions of the model's inputs, as it declares them.
    """
    given = [shape[0] for shape in shapes.values()] + [
        size for name, size in dims.items() if name in batch_dims
    ]
    if any(isinstance(size, range) for size in given):
        raise InputError(_NEEDS_FIXED_SHAPES)
    requested = {size for size in given if not isinstance(size, range)}
    if batch is not None:
        requested.add(batch)
    if len(requested) > 1:
        raise InputError(f"the batch is given as {' and '.join(map(str, sorted(requested)))}; give one size")
    exported = {size for size in batch_dims if isinstance(size, int) and size > 1}
    batch = min(requested or exported, default=DEFAULT_BATCH)
    if not isinstance(batch, int) or not 1 <= batch <= MAX_BATCH:
        raise InputError(f"a batch must have from 1 to {MAX_BATCH:,} examples, not {batch}")
    return batch


def _forward(graph: OnnxGraph, changing: Iterable[str], arguments: Sequence[Symbol]) -> Symbol:
    """Adds the model's forward pass to the step, and returns its output.

    `arguments` are the model's inputs, followed by the values of the stored tensors named in `changing`.
    """
    refuse_oversized(graph, ())
    refuse_unsupported(graph)
    for operation in graph.body.needed(graph.body.outputs):
        if operation.op == "Dropout" and len(operation.inputs) > 2:  # the third input is `training_mode`
            raise InputError(
                "operator 'Dropout' cannot be trained; take it out of the model, to train without it"
            )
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


def _logits(output: Symbol) -> Symbol:
    """Returns the output without the model's last softmax, if it has one, since the loss applies its own."""
    if output.rank < 2 or not 2 <= output.shape[1] <= _MAX_CLASSES:
        raise InputError(
            f"cross-entropy needs a second axis of classes, and the output is {shape_text(output.shape)}; "
            "give it two or more classes, or use squared-error"
        )
    edge = output.edge
    while edge.node and edge.node.op in ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        edge = edge.node.edges()[0]
    if not edge.node or edge.node.op not in ("Softmax", "LogSoftmax"):
        return output
    node = ForwardNode(output.builder, edge.node, edge)
    axes = softmax_axes(node)
    examples = math.prod(node.x.shape[: axes[0]])
    classes = math.prod(node.x.shape[axis] for axis in axes)
    if (examples, classes) != output.shape[:2]:
        raise InputError(
            f"the model's last {node.op} is not over the output's second axis; put the classes there"
        )
    return node.x.reshape(*output.shape)


def _labels_shape(logits_shape: Shape) -> Shape:
    """Returns the logits' shape without the classes. If an example has one label, that is a scalar."""
    batch, _, *rest = logits_shape
    return (batch, *rest) if math.prod(rest) > 1 else (batch,)


def _cross_entropy(logits: Symbol, labels: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the mean loss, and its gradient."""
    batch, classes, *rest = logits.shape
    class_numbers = logits.constant(np.arange(classes).reshape((classes,) + (1,) * len(rest)))
    one_hot = labels.op("Cast", to=onnx.TensorProto.FLOAT).reshape(batch, 1, *rest).op("Equal", class_numbers)
    log_probabilities = logits.op("LogSoftmax", axis=1)
    loss = one_hot.where(log_probabilities).op("ReduceSum", keepdims=0) / -labels.count
    return loss, (log_probabilities.op("Exp") - one_hot.where(1)) / labels.count


def _squared_error(output: Symbol, targets: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the mean loss, and its gradient."""
    error = output - targets
    return (error * error).op("ReduceMean", keepdims=0), error * (2 / error.count)


def _end_to_end(tensors: Sequence[Symbol]) -> Symbol:
    """Joins tensors into one vector. It does so in groups, since a node can have only `MAX_LIST` inputs."""
    flat = [tensor.reshape(tensor.count) for tensor in tensors]
    return concat([concat(flat[start : start + MAX_LIST]) for start in range(0, len(flat), MAX_LIST)])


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
