"""Reads the functions that an ONNX model defines for itself, so that a call can be expanded in place.

A function is a list of nodes that the model uses like an operator. Its nodes may refer to attributes of the
call, which `instantiate` fills in. `flatten.walk` asks for a function's body whenever it meets a call.
"""

from collections.abc import Iterable, Mapping

import onnx
from onnx import AttributeProto

from gpustack.skeleton import SkeletonError, SkeletonTooLarge, UnsupportedOperator
from grt.model.load.nodes import Body, NodeReader, Operation, all_nodes, domain_of, read_opsets

MAX_NESTING = 64  # of functions, branches and loops in one another

_Key = tuple[str, str, str]  # a function's domain, name and overload


class Functions:
    """A model's own functions. `model` is the reader of its main graph, whose opsets they inherit."""

    def __init__(self, functions: Iterable[onnx.FunctionProto], model: NodeReader) -> None:
        self._model = model
        self._protos: dict[_Key, onnx.FunctionProto] = {}
        self._sizes: dict[_Key, int] = {}
        self._bodies: dict[_Key | Operation, Body] = {}
        for function in functions:
            key = (domain_of(function.domain), function.name, function.overload)
            if self._protos.setdefault(key, function) != function:
                raise SkeletonError(f"function {function.name!r} is defined twice; export the model again")

    def defines(self, operation: Operation) -> bool:
        """Returns whether the operation is a call of one of these functions."""
        return bool(self._protos) and not operation.reader.standard and _key(operation.proto) in self._protos

    def size(self, operation: Operation) -> int:
        """Counts the nodes that an operation would expand to. A branch or a loop counts as one."""
        return self._size(_key(operation.proto), ()) if self.defines(operation) else 1

    def body(self, call: Operation) -> Body:
        """Returns the called function's body, with the call's attributes filled in.

        Calls share a body, and so its weights, only if they pass no attributes. An attribute may hold a
        weight, so sharing on equal values would let the skeleton reveal that two weights are equal.
        """
        key = _key(call.proto)
        cache_key = call if call.proto.attribute else key
        if cache_key not in self._bodies:
            function = self._protos[key]
            opsets = {**self._model.opsets, **read_opsets(function.opset_import)}
            reader = NodeReader(opsets, self._model.path)
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            self._bodies[cache_key] = reader.function(instantiate(function, call, defaults))
        return self._bodies[cache_key]

    def _size(self, key: _Key, callers: tuple[_Key, ...]) -> int:
        if key in callers:
            raise SkeletonTooLarge(
                f"function {key[1]!r} calls itself, which ONNX forbids; export the model again"
            )
        check_nesting(len(callers) + 1)
        if key not in self._sizes:
            size = 1  # the call itself
            for node in self._protos[key].node:
                if node.op_type != "Constant":
                    callee = _key(node)
                    size += self._size(callee, (*callers, key)) if callee in self._protos else 1
            self._sizes[key] = size
        return self._sizes[key]


def check_nesting(depth: int) -> None:
    """Refuses functions, branches and loops that are nested too deeply."""
    if depth > MAX_NESTING:
        raise SkeletonTooLarge(
            f"functions, branches and loops are nested past the limit of {MAX_NESTING}; flatten the model"
        )


def instantiate(
    function: onnx.FunctionProto, call: Operation, defaults: Mapping[str, AttributeProto]
) -> onnx.FunctionProto:
    """Returns a copy of the function in which references to the call's attributes have become their values.

    A reference is dropped if neither the call nor `defaults` has that attribute.
    """
    for name, graph in call.graphs.items():
        if graph.captures:
            raise UnsupportedOperator(
                f"attribute {name!r} reads {graph.captures[0]!r} from outside; pass it as an input"
            )
    given = {**defaults, **{attribute.name: attribute for attribute in call.proto.attribute}}
    instance = onnx.FunctionProto()
    instance.CopyFrom(function)
    for node in list(all_nodes(instance.node)):
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            name, reference = attribute.name, attribute.ref_attr_name
            if reference and reference in given and isinstance(name, str):
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                del node.attribute[position]
    return instance


def _key(node: onnx.NodeProto) -> _Key:
    return domain_of(node.domain), node.op_type, node.overload
