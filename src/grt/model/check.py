"""Finds every obstacle to recording a model, where a split stops at the first."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from numpy.typing import ArrayLike

from gpustack.compiler.ir import placeholder
from gpustack.skeleton import FixedInput, SkeletonError, SkeletonTooLarge, UnsupportedOperator
from grt.errors import InputError
from grt.model.flatten import onnx_schemas
from grt.model.flatten.builder import DependsOnData, FlatGraphBuilder
from grt.model.flatten.values import Edge, FlatNode, GraphValue, UncheckableNode, Unknown
from grt.model.flatten.walk import GraphWalker, Scope, explain_unsupported, is_supported
from grt.model.load.graph import ModelSource, OnnxGraph, read_graph
from grt.model.load.io import ResolvedInputs, ValueInfo, resolve_inputs
from grt.model.load.nodes import Operation, all_nodes
from grt.model.split import split_graph

# An open dimension is given a size, so that the nodes' attributes and types can be checked all the same.
_TRIAL_BATCH, _TRIAL_SIZE = 1, 64


class Obstacle(NamedTuple):
    node: str | None  # with the nodes that it is inside; None if it is the model's as a whole
    op: str | None
    message: str
    pins: tuple[str, ...] = ()  # the inputs whose pinning would remove it


class Findings(NamedTuple):
    obstacles: list[Obstacle]
    unchecked: int  # nodes that an obstacle hides
    skeleton: bytes | None  # if there is no obstacle


def survey(
    source: ModelSource,
    shapes: Mapping[str, Sequence[int]],
    dims: Mapping[str, int],
    pins: Mapping[str, ArrayLike],
) -> Findings:
    """Raises InputError only for a file that cannot be read, or for arguments that do not fit it."""
    graph = read_graph(source)
    settled = resolve_inputs(graph.inputs, shapes, dims, pins)
    obstacles = [Obstacle(None, None, message) for message in graph.obstacles]
    try:
        graph.opset()
    except SkeletonError as error:
        return _without_opset(graph, [Obstacle(None, None, str(error)), *obstacles])
    walk = _Survey(graph, settled, obstacles)
    if walk.obstacles:
        return Findings(list(walk.obstacles), sum(walk.unchecked.values()), None)
    try:
        return Findings([], 0, split_graph(graph, tuple(map(settled.binding, graph.inputs))).skeleton)
    except (InputError, SkeletonError) as error:
        return Findings([Obstacle(None, None, str(error))], 0, None)


def _without_opset(graph: OnnxGraph, obstacles: list[Obstacle]) -> Findings:
    """With no opset to give the nodes a meaning, only their operators' names can be checked."""
    needed = graph.body.needed(graph.body.outputs)
    refused = [
        Obstacle(each.title, each.op, explain_unsupported(graph, each.op))
        for each in needed
        if not is_supported(graph, each)
    ]
    return Findings(obstacles + refused, len(needed) - len(refused), None)


class _Survey(GraphWalker):
    def __init__(self, graph: OnnxGraph, settled: ResolvedInputs, obstacles: Sequence[Obstacle]) -> None:
        super().__init__(graph, FlatGraphBuilder())
        self.obstacles = dict.fromkeys(obstacles)
        self.unchecked: dict[Operation, int] = {}
        self._sizes = dict(settled.sizes)
        self._on_trial = False
        self._refused: set[tuple[Operation, ...]] = set()
        self._reached: set[Operation] = set()
        try:
            self.run([self._input(port, settled) for port in graph.inputs])
        except (InputError, SkeletonError) as error:
            self.obstacles[Obstacle(None, None, str(error))] = None
        for operation in graph.body.needed(graph.body.outputs):
            if operation not in self._reached:
                self.unchecked[operation] = _count(operation)

    def _input(self, port: ValueInfo, settled: ResolvedInputs) -> GraphValue:
        if not port.supported:
            return Unknown()
        try:
            binding = settled.binding(port)
        except InputError as error:
            self.obstacles[Obstacle(None, None, str(error))] = None
            if port.shape is None:
                return Unknown()
            self._on_trial = True
            shape = tuple(self._trial_size(axis, size) for axis, size in enumerate(port.shape))
            binding = FixedInput(port.dtype, shape, None)
        try:
            return self._builder.input(port.name, binding)
        except SkeletonError as error:
            if not self._on_trial:
                self.obstacles[Obstacle(None, None, f"input {port.name!r}: {error}")] = None
            return Unknown()

    def _trial_size(self, axis: int, declared: int | str | None) -> int:
        size = _TRIAL_SIZE if axis else _TRIAL_BATCH
        if isinstance(declared, str):
            return self._sizes.setdefault(declared, size)
        return size if declared is None else declared

    def _visit(self, operation: Operation, scope: Scope) -> None:
        self._reached.add(operation)
        super()._visit(operation, scope)

    def _failed(self, operation: Operation, scope: Scope, error: SkeletonError) -> None:
        if isinstance(error, SkeletonTooLarge):
            super()._failed(operation, scope, error)
        for_any_shape = isinstance(error, UnsupportedOperator | DependsOnData)
        if isinstance(error, UncheckableNode) or (self._on_trial and not for_any_shape):
            self.unchecked[operation] = _count(operation)
        elif (path := tuple(self._path)) not in self._refused:  # once, however often a loop comes by
            self._refused.add(path)
            pins = error.inputs if isinstance(error, DependsOnData) else ()
            self.obstacles[Obstacle(self._where(), operation.op, str(error), pins)] = None
            self.unchecked[operation] = _count(operation) - 1
        self._guess_outputs(operation, scope)

    def _guess_outputs(self, operation: Operation, scope: Scope) -> None:
        """From ONNX's shape inference, or else from the exporter's notes."""
        arguments = [self._held(scope, name) for name in operation.inputs]
        inferred: dict[str, ValueInfo] = {}
        with suppress(SkeletonError):
            inferred = onnx_schemas.inferred_outputs(operation, arguments)
        # The step only lets a later node find the inputs that these outputs depend on.
        step = FlatNode(operation.op, 0, [held for held in arguments if isinstance(held, Edge)], {}, 0)
        for name in operation.outputs:
            guesses = (self._guess(name, ports.get(name), step) for ports in (inferred, scope.body.declared))
            scope.values[name] = next(filter(None, guesses), Unknown())

    def _held(self, scope: Scope, name: str) -> GraphValue:
        try:
            return self._look_up(scope, name)
        except SkeletonError:
            return Unknown()

    def _guess(self, name: str, port: ValueInfo | None, step: FlatNode) -> Edge | None:
        if port is None or port.shape is None:
            return None
        sizes = [self._sizes.get(size) if isinstance(size, str) else size for size in port.shape]
        shape = tuple(size for size in sizes if size is not None)
        try:
            tensor = placeholder(port.dtype, shape, known=False)
        except SkeletonError:
            return None
        return Edge(name, tensor, step) if len(shape) == len(sizes) else None


def _count(operation: Operation) -> int:
    """It, and the nodes of its branches or its body."""
    return sum(node.op_type != "Constant" for node in all_nodes([operation.proto])) or 1
