"""Walks through a model and into its functions, branches and loops, and adds its nodes to a flat graph."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import partial

from gpuspec.sizes import SizeVaries
from gpustack.compiler.call import Call
from gpustack.compiler.operators import OPERATORS
from gpustack.skeleton import NeedsFixedSize, OverMemoryLimit, SkeletonError, UnsupportedOperator
from grt.errors import InputError
from grt.model.flatten import onnx_schemas
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.data_operators import rewrite_for_data
from grt.model.flatten.flat_graph import DependsOnData, Origin, check_gpu_node_count
from grt.model.flatten.host_call import HostCall, HostOperator, UnfitShapes
from grt.model.flatten.host_ops import HOST_OPERATORS
from grt.model.flatten.values import Edge, GraphValue
from grt.model.load.functions import check_nesting
from grt.model.load.graph import OnnxGraph
from grt.model.load.nodes import Body, Operation, check_node_count
from grt.tensors.arrays import listing

_CALLERS_SHOWN = 4
_MAY_IGNORE_DATA = ("Shape", "Size", "EyeLike", "CastLike", "Identity")
# Exporters wrap these around a model's real work.
_COMPUTE_NOTHING = frozenset(
    ("Cast", "Concat", "Constant", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
)


class NeedsPins(InputError):
    """Something that must be the same in every run, such as an axis, depends on the data in these inputs."""

    def __init__(self, message: str, inputs: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


class TooLarge(InputError):
    """The model needs more GPU memory than there can be."""


_USER_ERRORS: dict[type[SkeletonError], type[InputError]] = {
    SkeletonError: UnfitShapes,
    OverMemoryLimit: TooLarge,
}


class Scope:
    """The names of one run of a body. A branch or a loop also sees those of the scope around it."""

    def __init__(self, body: Body, arguments: Sequence[GraphValue], outer: Scope | None) -> None:
        self.body, self.outer = body, outer
        self.values: dict[str, GraphValue] = dict.fromkeys(body.inputs)
        self.values.update(zip(body.inputs, arguments, strict=False))


def is_supported(graph: OnnxGraph, operation: Operation) -> bool:
    return (
        operation.op in OPERATORS
        or operation.op in HOST_OPERATORS
        or operation.op == "Constant"
        or graph.functions.defines(operation)
        or onnx_schemas.has_definition(operation)
    )


def refuse_unsupported(graph: OnnxGraph) -> None:
    """Refuses a model whose main graph has operators that are unsupported, and names all of them."""
    needed = graph.body.needed(graph.body.outputs)
    if refused := [operation for operation in needed if not is_supported(graph, operation)]:
        first = refused[0]
        others = sorted({operation.op for operation in refused} - {first.op})
        raise InputError(f"{first.title}: {explain_unsupported(graph, first.op, others)}")


def explain_unsupported(graph: OnnxGraph, op: str, others: Sequence[str] = ()) -> str:
    """Says that `op` and the `others` are not supported, and whether the model is of use without them."""
    needed = graph.body.needed(graph.body.outputs)
    refusal = f"operator {op} is not supported" + (f", nor is {listing(others)}" if others else "")
    if any(is_supported(graph, node) and node.op not in _COMPUTE_NOTHING for node in needed):
        return f"{refusal}; export the model without {'them' if others else 'it'}, or with other operators"
    return f"{refusal}, and the model computes nothing else; convert it to the operators in docs/models.md"


def refuse_oversized(graph: OnnxGraph, pinned: Container[str]) -> None:
    """Counts the nodes that are sure to be left for the GPU, which is much quicker than walking them."""
    varying = {info.name for info in graph.inputs if info.name not in pinned}
    count = 0
    for operation in graph.body.needed(graph.body.outputs):
        computes = operation.op in OPERATORS and operation.op not in _MAY_IGNORE_DATA
        if computes and not varying.isdisjoint(operation.inputs):
            varying.update(filter(None, operation.outputs))
            count += 1
    try:
        check_gpu_node_count(count)
    except SkeletonError as error:
        raise InputError(str(error)) from None


class GraphWalker:
    """Adds the nodes that a model's outputs need to a builder, in order."""

    def __init__(self, graph: OnnxGraph, builder: FlatGraphBuilder) -> None:
        self._graph, self._builder = graph, builder
        self._path: list[Operation] = []  # the node being visited, after those that it is inside
        self._visited = 0
        self._folded: dict[tuple[Operation, tuple[GraphValue, ...]], list[Edge]] = {}

    def run(self, inputs: Sequence[GraphValue]) -> list[GraphValue]:
        return self._run(self._graph.body, inputs)

    def _failed(self, operation: Operation, scope: Scope, error: SkeletonError) -> None:
        """Raises the user's error. A walk that goes on instead must give the node's outputs a value."""
        message = f"{self._where()}: {error}"
        if isinstance(error, DependsOnData):
            raise NeedsPins(message, error.inputs) from None
        if isinstance(error, NeedsFixedSize):
            message += "; give the inputs fixed shapes"
        raise _USER_ERRORS.get(type(error), InputError)(message) from None

    def _where(self) -> str:
        titles = [operation.title for operation in self._path]
        if len(titles) > _CALLERS_SHOWN:
            titles[1 : 1 - _CALLERS_SHOWN] = ["..."]
        return " > ".join(titles)

    def _run(
        self,
        body: Body,
        arguments: Sequence[GraphValue],
        outer: Scope | None = None,
        outputs: tuple[str, ...] | None = None,
    ) -> list[GraphValue]:
        check_nesting(len(self._path))
        outputs = body.outputs if outputs is None else outputs
        operations, scope = body.needed(outputs), Scope(body, arguments, outer)
        self._expect(sum(map(self._graph.functions.size, operations)))
        for operation in operations:
            self._visited += 1
            self._path.append(operation)
            outer_origin = self._builder.origin
            self._builder.origin = Origin(operation, next(iter(operation.outputs), ""), self._where)
            try:
                self._visit(operation, scope)
            except SizeVaries as error:
                self._failed(operation, scope, NeedsFixedSize(str(error)))
            except SkeletonError as error:
                if operation.reader.standard:
                    error.args = (f"ONNX defines it through {operation.op}, where {error}",)
                    raise
                self._failed(operation, scope, error)
            finally:
                self._path.pop()
                self._builder.origin = outer_origin
        return [self._look_up(scope, name) for name in outputs]

    def _expect(self, nodes: int) -> None:
        check_node_count(self._visited + nodes)

    def _look_up(self, scope: Scope | None, name: str) -> GraphValue:
        if not name:
            return None
        while scope:
            if name in scope.values:
                return scope.values[name]
            if name in scope.body.constants:
                return self._builder.constant(name, scope.body.constants[name])
            scope = None if name in scope.body.makers else scope.outer
        raise UnsupportedOperator(f"tensor {name!r} is never computed, or is computed from itself")

    def _visit(self, operation: Operation, scope: Scope) -> None:
        if not is_supported(self._graph, operation):
            raise UnsupportedOperator(explain_unsupported(self._graph, operation.op))
        arguments = [self._look_up(scope, name) for name in operation.inputs]
        results: Sequence[GraphValue]
        on_host = HOST_OPERATORS.get(operation.op)
        if self._builder.follows_data:
            on_host = on_host or rewrite_for_data(operation, arguments)
        if on_host:
            results = self._on_host(on_host, operation, arguments, scope)
        elif operation.op in OPERATORS or operation.op == "Constant":
            results = self._lower(operation, arguments)
        elif self._graph.functions.defines(operation):
            results = self._call(operation, self._graph.functions.body(operation), arguments)
        else:
            results = self._call(operation, onnx_schemas.definition(operation, arguments), arguments)
        if len(results) < len(operation.outputs):
            raise SkeletonError(f"it names {len(operation.outputs)} outputs, and has {len(results)}")
        scope.values.update(zip(operation.outputs, results, strict=False))

    def _on_host(
        self, on_host: HostOperator, operation: Operation, arguments: list[GraphValue], scope: Scope
    ) -> Sequence[GraphValue]:
        handler, max_inputs = on_host
        if operation.obstacle:
            raise UnsupportedOperator(operation.obstacle)
        if max_inputs is not None and len(arguments) > max_inputs:
            raise UnsupportedOperator(f"input {max_inputs} is not supported")
        attributes = Call(operation.reader.opset, (), operation.attributes)
        run = partial(self._run, outer=scope)
        results = handler(HostCall(operation, arguments, attributes, self._builder, run, self._expect))
        attributes.finish()
        return results

    def _lower(self, operation: Operation, arguments: list[GraphValue]) -> list[Edge]:
        if operation.obstacle:
            raise UnsupportedOperator(operation.obstacle)
        if operation.graphs:
            raise UnsupportedOperator(
                f"attribute {min(operation.graphs)!r} is of a kind that is not supported"
            )
        opset, key = operation.reader.opset, (operation, tuple(arguments))
        if key in self._folded:  # a weight that a loop computes is stored once, not once for each trip
            return self._folded[key]
        if operation.literal:
            arguments = [*arguments, self._builder.constant(operation.title, operation.literal)]
        results = self._builder.add_node(
            operation.op, opset, arguments, operation.attributes, operation.outputs
        )
        if len(self._path) > 1 and not any(edge.node for edge in results):
            self._folded[key] = results
        return results

    def _call(self, call: Operation, body: Body, arguments: list[GraphValue]) -> list[GraphValue]:
        if len(arguments) > len(body.inputs):
            raise SkeletonError(f"it is given {len(arguments)} inputs, and takes {len(body.inputs)}")
        # An output that the call leaves out is not computed.
        outputs = tuple(name and inner for name, inner in zip(call.outputs, body.outputs, strict=False))
        results = self._run(body, arguments, outputs=outputs)
        for name, result in zip(call.outputs, results, strict=False):
            if isinstance(result, Edge) and result.node and result not in arguments:
                result.name = name  # the user knows it by this one
        return results
