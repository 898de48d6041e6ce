"""Describes a model's inputs and outputs as onnxruntime does, which completes them by shape inference."""

import math
from typing import NamedTuple

import onnx
from onnx import helper, numpy_helper

from gpuspec.shaders import ITEM_SIZES
from gpustack.compiler.dtypes import ONNX_CODES
from grt.model import ValueInfo
from grt.model.load.graph import OnnxGraph
from grt.model.load.io import read_value_info, text

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}
_LARGEST_STRUCTURAL = 64  # items in a weight whose values may decide a shape, such as a Pad's amounts
_OVERRIDING_IR_VERSION = 4  # Before it, every initializer had to be listed among the inputs.


class NodeArg(NamedTuple):
    """A model's input or output, described as onnxruntime describes it."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]  # each size is a number, a dimension's name, or None if it is unknown


def describe(info: ValueInfo) -> NodeArg:
    element_type = _ONNX_TYPE_NAMES.get(info.dtype, info.dtype)
    return NodeArg(info.name, f"tensor({element_type})", list(info.shape or ()))


def overridable_initializers(graph: OnnxGraph) -> list[ValueInfo]:
    """Returns the weights that the model also lists as inputs."""
    if graph.model_proto.ir_version < _OVERRIDING_IR_VERSION:
        return []
    declared = map(read_value_info, graph.graph_proto.input)
    return [info for info in declared if info.name in graph.body.constants]


def inferred_outputs(graph: OnnxGraph) -> list[ValueInfo]:
    """Returns the outputs, with what ONNX's shape inference adds to their declared types and shapes."""
    if all(info.supported and info.is_fixed for info in graph.outputs):
        return list(graph.outputs)
    try:
        inferred = onnx.shape_inference.infer_shapes(_without_weights(graph)).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return list(graph.outputs)  # Recording says what is wrong with the model, if it matters.
    # An output that is an input or a weight has no node to infer it from.
    found = {info.name: info for info in map(read_value_info, (*inferred.output, *inferred.input))}
    found |= {
        name: ValueInfo(name, weight.dtype, weight.shape) for name, weight in graph.body.constants.items()
    }
    declared = (*graph.inputs, *graph.body.declared.values())
    names = {size for info in declared for size in info.shape or () if isinstance(size, str)}
    return [_without_invented_names(found[info.name], names) for info in graph.outputs]


def _without_invented_names(info: ValueInfo, names: set[str]) -> ValueInfo:
    """Drops the names, such as "unk__0", that inference gives to the sizes which it does not know."""
    if info.shape is None:
        return info
    return info._replace(
        shape=tuple(size if isinstance(size, int) or size in names else None for size in info.shape)
    )


def _without_weights(graph: OnnxGraph) -> onnx.ModelProto:
    """Returns the model with its large weights turned into inputs, so that none is read or copied."""
    inputs = [
        helper.make_tensor_value_info(info.name, ONNX_CODES[info.dtype], info.shape) for info in graph.inputs
    ]
    stored = []
    for name, weight in graph.body.constants.items():
        if weight.dtype not in ITEM_SIZES:
            continue
        if math.prod(weight.shape) <= _LARGEST_STRUCTURAL:
            stored.append(numpy_helper.from_array(weight.read(), name))
        else:
            inputs.append(helper.make_tensor_value_info(name, ONNX_CODES[weight.dtype], weight.shape))
    nodes = [operation.proto for operation in graph.body.operations]
    original, model = graph.graph_proto, graph.model_proto
    return helper.make_model(
        helper.make_graph(
            nodes, text(original.name), inputs, original.output, stored, None, original.value_info
        ),
        opset_imports=model.opset_import,
        functions=model.functions,
    )
