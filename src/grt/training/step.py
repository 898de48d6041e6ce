"""Defines `TrainingStep`, one step of training as an ordinary skeleton: forward pass, gradients and update.

The step is recorded and replayed like any model, with the weights and the optimiser's moments as its state.
`parameters` chooses the tensors to train, and `derivation` writes the graph.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import msgspec
import numpy as np
import onnx

from gpuspec.shaders import Shape
from gpuspec.size_formulas import varying_sizes
from gpustack.skeleton import FixedInput
from grt.errors import InputError
from grt.model.load.graph import ModelSource, OnnxGraph, read_graph
from grt.model.load.input_shapes import resolve_inputs
from grt.model.split import Split
from grt.tensors.arrays import Array, listing
from grt.training import architecture
from grt.training.derivation import Trainee, derive
from grt.training.losses import LOSSES
from grt.training.optimisers import MOMENTS
from grt.training.parameters import Parameters, filled
from grt_trust.jobs.manifest import NamedTensor, Recipe, Stage

DEFAULT_BATCH = 32
MAX_BATCH = 1 << 16

_NEEDS_FIXED_SHAPES = "training needs fixed shapes; give each size as a number, and not as a range"


class TrainingStep:
    """One step of training, derived from an ONNX model that has one output.

    The batch is the first axis of the model's inputs and of its output. `shapes` and `dims` fix the other
    axes. `tokeniser` is the result of `Tokeniser.pack`, with which the parties' texts become examples.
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
        tokeniser: bytes = b"",
    ) -> None:
        recipe = checked_recipe(loss, optimiser)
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
        self.tokeniser: bytes = tokeniser  # a packed one, for the parties' texts
        model_inputs = fix_inputs(graph, batch, shapes or {}, dims or {})
        self._derive(
            Trainee(
                graph,
                model_inputs,
                self.shapes,
                len(self.trained),
                parameters.is_frozen,
                parameters.in_training_mode,
            ),
            recipe,
        )

    def _derive(self, trainee: Trainee, recipe: Recipe) -> None:
        values = [trainee.graph.body.constants[name].read().ravel() for name in trainee.shapes]
        self.initial: Array = np.concatenate(values)  # the initial `trained` and `statistics`, end to end
        self._trainee, derived = trainee, derive(trainee, recipe)
        self.recipe: Recipe = derived.recipe  # the loss, the optimiser and the number of classes
        self.split: Split = derived.split  # the step's skeleton and its constant weights
        self.stages: tuple[Stage, ...] = derived.stages  # the gradient of a share, the update, and the scores
        self.stage: Stage = self.stages[0]  # the one that names the step's inputs
        self.batch: int = trainee.inputs[0].shape[0]  # the number of examples in a share of a step
        batched = self.split.inputs[: len(self.stage.inputs) - 1]  # all but the settings
        fields = tuple(NamedTensor(info.name, info.dtype, cast(Shape, info.shape)[1:]) for info in batched)
        self.fields: tuple[NamedTensor, ...] = fields  # the tensors that make up one example

    def model(self, weights: Array) -> onnx.ModelProto:
        """Returns the model for inference, with `weights` in place of `initial`."""
        return filled(self.template, weights)

    def architecture(self) -> bytes:
        """Returns the model without its weights, as an ONNX file from which a party can derive this step.

        It has the model's names, and the values of those stored tensors that decide the skeleton.
        """
        return architecture.encode(self._trainee, self.recipe)

    def fused(self) -> tuple[Split, tuple[Stage, ...]] | None:
        """Returns the step with one entry point, as release 0.1 recorded it, if that had this recipe."""
        if self.recipe.loss not in ("cross-entropy", "squared-error") or self.recipe.optimiser == "adamw":
            return None
        return derive(self._trainee, self.recipe, fused=True)[1:]


def checked_recipe(loss: str, optimiser: str) -> Recipe:
    try:
        return msgspec.convert({"loss": loss, "optimiser": optimiser, "classes": 0}, Recipe)
    except msgspec.ValidationError:
        raise InputError(
            f"the loss must be one of {', '.join(LOSSES)}, and the optimiser one of {', '.join(MOMENTS)}"
        ) from None


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def fix_inputs(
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
