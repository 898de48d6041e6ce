"""Asks the installed `onnx` package about operators that grt does not implement itself.

ONNX defines many operators as functions of simpler ones, and `walk` expands such a definition in place of the
node. For an operator that cannot run at all, `grt check` uses ONNX's shape inference to go on past it.
"""

import re
from collections.abc import Mapping, Sequence

import onnx
from onnx import defs, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_node_outputs

from gpuspec.sizes import varies
from gpustack.compiler.dtypes import ONNX_CODES
from gpustack.skeleton import NeedsFixedSize, SkeletonError, UnsupportedOperator
from grt.model.flatten.values import Edge, GraphValue, TensorSequence, require_tensor
from grt.model.load.functions import instantiate
from grt.model.load.io import ValueInfo, read_value_info, text
from grt.model.load.nodes import Body, NodeReader, Operation, domain_of, read_opsets

_VERSIONS = range(1, 2**31)  # onnx takes them as C ints
_REJECTIONS = (InferenceError, ValidationError, defs.SchemaError, ValueError, RuntimeError, IndexError)


def has_definition(operation: Operation) -> bool:
    """Returns whether ONNX defines the operator in terms of others."""
    schema = _schema(operation)
    return schema is not None and bool(_body_versions(schema))


def definition(operation: Operation, arguments: Sequence[GraphValue]) -> Body:
    """Returns the body that defines the operator. It keeps its own opset, which may not be the model's."""
    schema, types = _schema(operation), _types(arguments)
    if schema is None or not _body_versions(schema):
        raise UnsupportedOperator(f"operator {operation.op} is not supported")
    imported = operation.reader.opsets[schema.domain]
    versions = _body_versions(schema)
    version = max((version for version in versions if version <= imported), default=min(versions))
    node = _plain_node(operation, arguments)
    # Check the node first: onnx builds a body without checking, and a body ignores unexpected attributes.
    _infer(schema, node, types, operation.reader)
    _check_modes(schema, operation)
    try:
        if version in schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
            input_types = [types.get(name, onnx.TypeProto()).SerializeToString() for name in node.input]
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, node.SerializeToString(), input_types
            )
        else:
            data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    except _REJECTIONS as error:
        raise SkeletonError(_reason(error)) from None
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        if any(isinstance(value, Edge) and varies(*value.tensor.shape) for value in arguments):
            raise NeedsFixedSize("ONNX does not define it for these attributes, types and sizes that vary")
        raise UnsupportedOperator("ONNX does not define it for these attributes and types")
    defaults = {
        name: attribute.default_value
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    opsets = {**operation.reader.opsets, **read_opsets(function.opset_import)}
    return NodeReader(opsets, None, standard=True).function(instantiate(function, operation, defaults))


def inferred_outputs(operation: Operation, arguments: Sequence[GraphValue]) -> dict[str, ValueInfo]:
    """Returns the types and shapes that ONNX can infer for an operation's outputs, by name."""
    schema = _schema(operation)
    if schema is None:
        return {}
    node = _plain_node(operation, arguments)
    del node.attribute[:]
    node.attribute.extend(
        attribute for attribute in operation.proto.attribute if attribute.name in schema.attributes
    )
    types = _infer(schema, node, _types(arguments), operation.reader)
    return {
        name: read_value_info(onnx.ValueInfoProto(name=plain, type=types[plain]))
        for name, plain in zip(operation.outputs, node.output, strict=True)
        if plain in types
    }


def _check_modes(schema: defs.OpSchema, operation: Operation) -> None:
    """Refuses an unknown value of a string attribute, which a body would silently treat as another mode.

    Only the prose of the schema lists the valid values.
    """
    for name, attribute in schema.attributes.items():
        mode = operation.attributes.get(name)
        words = re.findall(r"\w+", attribute.description)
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
    """Returns the opsets for which ONNX has a body that defines the operator."""
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]


def _plain_node(operation: Operation, arguments: Sequence[GraphValue]) -> onnx.NodeProto:
    """Returns the node with its tensors named by position, and without the inputs that have no value."""
    inputs = ["" if value is None else f"input {position}" for position, value in enumerate(arguments)]
    while inputs and not inputs[-1]:
        inputs.pop()
    return onnx.NodeProto(
        op_type=text(operation.proto.op_type),
        domain=domain_of(operation.proto.domain),
        input=inputs,
        output=[f"output {position}" if name else "" for position, name in enumerate(operation.outputs)],
        attribute=operation.proto.attribute,
    )


def _types(arguments: Sequence[GraphValue]) -> dict[str, onnx.TypeProto]:
    """Returns the arguments' ONNX types, under the names that `_plain_node` gives them."""
    return {
        f"input {position}": _type(value) for position, value in enumerate(arguments) if value is not None
    }


def _type(value: GraphValue) -> onnx.TypeProto:
    if isinstance(value, TensorSequence):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(ONNX_CODES[value.dtype], None))
    edge = require_tensor(value)
    shape = [None if varies(size) else size for size in edge.tensor.shape]
    return helper.make_tensor_type_proto(ONNX_CODES[edge.tensor.dtype], shape)


def _infer(
    schema: defs.OpSchema, node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto], reader: NodeReader
) -> dict[str, onnx.TypeProto]:
    """Checks the node against its schema, and returns the types of its outputs."""
    imports = [
        helper.make_opsetid(domain, version)
        for domain, version in reader.opsets.items()
        if version in _VERSIONS
    ]
    try:
        return infer_node_outputs(schema, node, dict(types), opset_imports=imports)
    except _REJECTIONS as error:
        raise SkeletonError(_reason(error)) from None


def _reason(error: Exception) -> str:
    return f"ONNX rejects it: {' '.join(str(error).split()):.200}"
