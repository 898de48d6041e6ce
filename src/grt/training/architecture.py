"""Defines a training step's *architecture*: its model as an ONNX file, without the weights.

A stored tensor keeps its name, type and shape. It keeps its values only if deriving the step reads them, as
it does a Reshape's shape. The metadata `grt.step` has the rest of what the derivation takes, so anyone can
derive the very skeleton that the owner sealed.
"""

import dataclasses
import math
from typing import Annotated, NamedTuple, cast

import msgspec
import onnx
from google.protobuf.message import Message
from onnx import TensorProto, helper

from gpuspec.shaders import Shape
from gpustack.compiler.dtypes import ONNX_CODES
from gpustack.skeleton import FixedInput
from grt.errors import InputError
from grt.model.load.graph import OnnxGraph, read_graph
from grt.model.load.initializers import Constant
from grt.tensors.arrays import Array
from grt.training.derivation import StepGraph, Trainee, derive
from grt_trust.jobs.documents import in_plain_words
from grt_trust.jobs.manifest import Recipe

STEP_KEY = "grt.step"
VERSION = 1
MAX_SIZE = 64 << 20

_STRUCTURAL_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)
_AGAIN = "get the file that `grt seal model --train --architecture` wrote"


class _Version(msgspec.Struct):
    version: int


class _StepSettings(_Version, forbid_unknown_fields=True):
    recipe: Recipe
    trained: Annotated[list[str], msgspec.Meta(min_length=1)]
    statistics: list[str]
    in_training_mode: list[str]
    keeps_narrow: bool


class DerivedStep(NamedTuple):
    derived: StepGraph
    trained: dict[str, Shape]


def encode(trainee: Trainee, recipe: Recipe) -> bytes:
    """Returns the architecture. To learn which values it must keep, this derives the step once more."""
    graph, changing, count = trainee.graph, list(trainee.shapes), trainee.trained_count
    kept = _values_that_decide(trainee, recipe)
    model = onnx.ModelProto(
        ir_version=max(graph.model_proto.ir_version, 4),  # In earlier ones, initializers must be inputs too.
        opset_import=graph.model_proto.opset_import,
        functions=graph.model_proto.functions,
    )
    model.graph.name = "architecture"
    model.graph.node.extend(operation.proto for operation in graph.body.operations)
    _scrub(model)
    for info, fixed in zip(graph.inputs, trainee.inputs, strict=True):
        model.graph.input.append(
            helper.make_tensor_value_info(info.name, ONNX_CODES[fixed.dtype], fixed.shape)
        )
    model.graph.output.add(name=graph.outputs[0].name)
    for name, constant in graph.body.constants.items():
        code = ONNX_CODES.get(
            constant.dtype, TensorProto.UNDEFINED
        )  # A step reads no tensor of another type.
        tensor = model.graph.initializer.add(name=name, data_type=code, dims=constant.shape)
        if name in kept:
            tensor.raw_data = kept[name].tobytes()
    in_training_mode = sorted(trainee.in_training_mode)
    settings = _StepSettings(
        VERSION, recipe, changing[:count], changing[count:], in_training_mode, trainee.keeps_narrow
    )
    helper.set_model_props(model, {STEP_KEY: msgspec.json.encode(settings).decode()})
    if model.ByteSize() > MAX_SIZE:
        raise InputError(
            f"the architecture is above {MAX_SIZE >> 20} MiB, since large tensors decide the model's shapes; "
            "export it with fixed shapes"
        )
    return bytes(model.SerializeToString())


def derive_from(architecture: bytes) -> DerivedStep:
    """Derives the step. Reading one of its weights raises InputError if that needs a withheld tensor."""
    if len(architecture) > MAX_SIZE:
        raise InputError(f"the architecture is above {MAX_SIZE >> 20} MiB; {_AGAIN}")
    graph = read_graph(architecture)
    settings, stored = _settings_of(graph), graph.body.constants
    changing = [*settings.trained, *settings.statistics]
    shapes = {name: stored[name].shape for name in changing if name in stored}
    if (
        graph.obstacles
        or len(graph.outputs) != 1
        or len(shapes) != len(changing)
        or any(stored[name].dtype != "float32" or min(stored[name].shape, default=1) < 1 for name in shapes)
        or not graph.inputs
        or not all(it.shape and all(isinstance(n, int) and n > 0 for n in it.shape) for it in graph.inputs)
    ):
        raise InputError(f"the architecture contradicts itself; {_AGAIN}")
    trainee = Trainee(
        graph,
        [FixedInput(info.dtype, cast(Shape, info.shape), None) for info in graph.inputs],
        shapes,
        len(settings.trained),
        lambda _: True,
        frozenset(settings.in_training_mode),
        settings.keeps_narrow,
        has_weights=False,
    )
    return DerivedStep(derive(trainee, settings.recipe), {name: shapes[name] for name in settings.trained})


def disclosed_values(architecture: bytes) -> int:
    """Returns how many of the model's stored numbers an architecture holds."""
    tensors = onnx.load_from_string(architecture).graph.initializer
    return sum(math.prod(tensor.dims) for tensor in tensors if tensor.raw_data)


def _settings_of(graph: OnnxGraph) -> _StepSettings:
    if (text := graph.metadata.custom_metadata_map.get(STEP_KEY)) is None:
        raise InputError(f"this ONNX model is not a training step's architecture; {_AGAIN}")
    try:
        if msgspec.json.decode(text, type=_Version).version > VERSION:
            raise InputError("the architecture is from a later release; upgrade grt")
        return msgspec.json.decode(text, type=_StepSettings)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"the architecture's {STEP_KEY} is unusable ({in_plain_words(error)}); {_AGAIN}"
        ) from None


def _values_that_decide(trainee: Trainee, recipe: Recipe) -> dict[str, Array]:
    values: dict[str, Array] = {}

    def watched(name: str, constant: Constant) -> Constant:
        return constant._replace(read=lambda: values.setdefault(name, constant.read()))

    body = trainee.graph.body
    body = dataclasses.replace(
        body, constants={name: watched(name, it) for name, it in body.constants.items()}
    )
    derive(trainee._replace(graph=trainee.graph._replace(body=body), has_weights=False), recipe)
    return values


def _scrub(part: Message) -> None:
    """Drops the exporter's notes, which quote source code, and the weights in branches, loops and functions.

    It visits every message, so that no place where ONNX can keep a tensor is overlooked.
    """
    if isinstance(part, onnx.SparseTensorProto):
        raise InputError("a branch or a loop of the model has a sparse tensor; export it with dense ones")
    if isinstance(part, TensorProto) and part.data_type not in _STRUCTURAL_TYPES:
        part.CopyFrom(TensorProto(name=part.name, data_type=part.data_type, dims=part.dims))
    if isinstance(part, onnx.AttributeProto) and part.name in ("value_float", "value_floats"):
        dims = [len(part.floats)] if part.name == "value_floats" else []
        part.CopyFrom(helper.make_attribute("value", TensorProto(data_type=TensorProto.FLOAT, dims=dims)))
    for field, value in part.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            part.ClearField(field.name)
        # The number of a ConstantOfShape is a part of the operator.
        elif field.message_type and getattr(part, "op_type", "") != "ConstantOfShape":
            for inner in [value] if isinstance(value, Message) else value:
                _scrub(inner)
