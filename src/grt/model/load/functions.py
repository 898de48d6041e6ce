"""The functions that a model defines for itself, and filling in a function's attributes."""

from collections.abc import Iterable, Mapping

import onnx
from onnx import AttributeProto

from gpustack.skeleton import SkeletonError, SkeletonTooLarge, UnsupportedOperator
from grt.model.load.nodes import Body, NodeReader, Operation, all_nodes, domain_of, read_opsets

MAX_NESTING = 64  # of functions, branches and loops in one another

_Key = tuple[str, str, str]


class Functions:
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
        return bool(self._protos) and not operation.reader.standard and _key(operation.proto) in self._protos

    def size(self, operation: Operation) -> int:
        """How many nodes it expands to, found without expanding it. Branches and loops count as one."""
        return self._size(_key(operation.proto), ()) if self.defines(operation) else 1

    def body(self, call: Operation) -> Body:
        """Calls share a body, and so its weights, only if they pass no attribute: never by value."""
        key = _key(call.proto)
        shared = call if call.proto.attribute else key
        if shared not in self._bodies:
            function = self._protos[key]
            reader = NodeReader(
                {**self._model.opsets, **read_opsets(function.opset_import)}, self._model.path
            )
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            self._bodies[shared] = reader.function(instantiate(function, call, defaults))
        return self._bodies[shared]

    def _size(self, key: _Key, callers: tuple[_Key, ...]) -> int:
        if key in callers:
            raise SkeletonTooLarge(
                f"function {key[1]!r} calls itself, which ONNX forbids; export the model again"
            )
        check_nesting(len(callers) + 1)
        if key not in self._sizes:
            called = [_key(node) for node in self._protos[key].node if node.op_type != "Constant"]
            inner = (self._size(each, (*callers, key)) if each in self._protos else 1 for each in called)
            self._sizes[key] = 1 + sum(inner)
        return self._sizes[key]


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise SkeletonTooLarge(
            f"functions, branches and loops are nested past the limit of {MAX_NESTING}; flatten the model"
        )


def instantiate(
    function: onnx.FunctionProto, call: Operation, defaults: Mapping[str, AttributeProto]
) -> onnx.FunctionProto:
    """The function with each reference to an attribute replaced by its value, or dropped if it has none."""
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
