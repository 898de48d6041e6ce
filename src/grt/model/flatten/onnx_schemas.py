"""What the installed onnx knows of an operator: its definition by simpler ones, and its results' shapes."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import defs, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_node_outputs

from gpustack.skeleton import SkeletonError, UnsupportedOperator
from grt.model.flatten.values import GraphValue, TensorSequence, require_tensor
from grt.model.load.functions import instantiate
from grt.model.load.io import ValueInfo, read_port, text
from grt.model.load.nodes import Body, NodeReader, Operation, domain_of, read_opsets

_VERSIONS = range(1, 2**31)  # onnx takes them as C ints
_REJECTIONS = (InferenceError, ValidationError, defs.SchemaError, ValueError, RuntimeError, IndexError)


def has_definition(operation: Operation) -> bool:
    schema = _schema(operation)
    return schema is not None and bool(_body_versions(schema))


def definition(operation: Operation, arguments: Sequence[GraphValue]) -> Body:
    """The operator's function body. It may be written for another opset than the model's, and keeps that."""
    schema, types = _schema(operation), _types(arguments)
    if schema is None or not _body_versions(schema):
        raise UnsupportedOperator(f"operator {operation.op} is not supported")
    imported = operation.reader.opsets[schema.domain]
    versions = _body_versions(schema)
    version = max((each for each in versions if each <= imported), default=min(versions))
    node = _plain_node(operation, arguments)
    # The builders of bodies trust the node, and a body ignores any attribute that it does not expect.
    _infer(schema, node, types, operation.reader)
    _check_modes(schema, operation)
    try:
        if version in schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
            typed = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, node.SerializeToString(), typed
            )
        else:
            data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    except _REJECTIONS as error:
        raise SkeletonError(_reason(error)) from None
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise UnsupportedOperator("ONNX does not define it for these attributes and types")
    defaults = {
        name: each.default_value for name, each in schema.attributes.items() if each.default_value.type
    }
    opsets = {**operation.reader.opsets, **read_opsets(function.opset_import)}
    return NodeReader(opsets, None, standard=True).function(instantiate(function, operation, defaults))


def inferred_outputs(operation: Operation, arguments: Sequence[GraphValue]) -> dict[str, ValueInfo]:
    """What ONNX's shape inference can tell of an operator's outputs, by name."""
    schema = _schema(operation)
    if schema is None:
        return {}
    node = _plain_node(operation, arguments)
    del node.attribute[:]
    node.attribute.extend(each for each in operation.proto.attribute if each.name in schema.attributes)
    types = _infer(schema, node, _types(arguments), operation.reader)
    return {
        name: read_port(onnx.ValueInfoProto(name=plain, type=types[plain]))
        for name, plain in zip(operation.outputs, node.output, strict=True)
        if plain in types
    }


def _check_modes(schema: defs.OpSchema, operation: Operation) -> None:
    """A body takes a mode that it does not know for another. Only the schema's prose lists the valid ones."""
    for name, attribute in schema.attributes.items():
        mode, words = operation.attributes.get(name), re.findall(r"\w+", attribute.description)
        if isinstance(mode, str) and words and mode not in words:
            raise UnsupportedOperator(f"{name}={mode!r:.60} is not a mode that ONNX describes")


def _schema(operation: Operation) -> defs.OpSchema | None:
    domain = domain_of(operation.proto.domain)
    version = operation.reader.opsets.get(domain, 0)
    if version not in _VERSIONS:
        return None
    try:
        return defs.get_schema(text(operation.proto.op_type), version, domain)
    except defs.SchemaError:
        return None


def _body_versions(schema: defs.OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]


def _plain_node(operation: Operation, arguments: Sequence[GraphValue]) -> onnx.NodeProto:
    """The node under names of our own, less any input that its caller left out."""
    inputs = ["" if held is None else f"input {position}" for position, held in enumerate(arguments)]
    while inputs and not inputs[-1]:
        inputs.pop()
    return onnx.NodeProto(
        op_type=text(operation.proto.op_type),
        domain=domain_of(operation.proto.domain),
        input=inputs,
        output=[name and f"output {position}" for position, name in enumerate(operation.outputs)],
        attribute=operation.proto.attribute,
    )


def _types(arguments: Sequence[GraphValue]) -> dict[str, onnx.TypeProto]:
    return {f"input {position}": _type(held) for position, held in enumerate(arguments) if held is not None}


def _type(held: GraphValue) -> onnx.TypeProto:
    if isinstance(held, TensorSequence):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(_code(held.dtype), None))
    edge = require_tensor(held)
    return helper.make_tensor_type_proto(_code(edge.tensor.dtype), edge.tensor.shape)


def _code(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _infer(
    schema: defs.OpSchema, node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto], reader: NodeReader
) -> dict[str, onnx.TypeProto]:
    """Also holds the node to its schema."""
    imports = [helper.make_opsetid(*each) for each in reader.opsets.items() if each[1] in _VERSIONS]
    try:
        return infer_node_outputs(schema, node, dict(types), opset_imports=imports)
    except _REJECTIONS as error:
        raise SkeletonError(_reason(error)) from None


def _reason(error: Exception) -> str:
    return f"ONNX rejects it: {' '.join(str(error).split()):.200}"
