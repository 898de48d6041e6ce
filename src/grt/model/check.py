"""Finds every obstacle to recording a model, for `grt check`. A split would stop at the first."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from numpy.typing import ArrayLike

from gpustack.compiler.ir import placeholder
from gpustack.skeleton import FixedInput, SkeletonError, SkeletonTooLarge, UnsupportedOperator
from grt.errors import InputError
from grt.model.flatten import onnx_schemas
from grt.model.flatten.bounds import Bounds
from grt.model.flatten.data_sizes import SizeFollowingBuilder
from grt.model.flatten.flat_graph import DependsOnData
from grt.model.flatten.values import Edge, FlatNode, GraphValue, UncheckableNode, Unknown
from grt.model.flatten.walk import GraphWalker, Scope, explain_unsupported, is_supported
from grt.model.load.graph import ModelSource, OnnxGraph, read_graph
from grt.model.load.input_shapes import Dims, ResolvedInputs, Shapes, SizeRange, resolve_inputs
from grt.model.load.io import ValueInfo
from grt.model.load.nodes import Operation, all_nodes
from grt.model.model import NOTHING, Model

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
    bounds: Mapping[str, int] = NOTHING
    lacks_only_sizes: bool = False  # whether each obstacle is an input whose shape is still open


def survey(
    source: ModelSource,
    shapes: Shapes,
    dims: Dims,
    pins: Mapping[str, ArrayLike],
    bounds: Mapping[str, int] = NOTHING,
) -> Findings:
    """Checks a model. Raises InputError only if it cannot be read, or if the arguments do not fit it."""
    graph = read_graph(source)
    resolved = resolve_inputs(graph.inputs, shapes, dims, pins)
    obstacles = [Obstacle(None, None, message) for message in graph.obstacles]
    try:
        graph.opset()
    except SkeletonError as error:
        return _without_opset(graph, [Obstacle(None, None, str(error)), *obstacles])
    limits = Bounds(bounds)
    if not obstacles:
        try:
            split = Model(graph).split(shapes, dims, pins, bounds=bounds)
            return Findings([], 0, split.skeleton, split.bounds)
        except InputError as error:
            refusal = str(error)
    walk = _Survey(graph, resolved, limits, obstacles)
    found = list(walk.obstacles) or [Obstacle(None, None, refusal)]
    return Findings(found, sum(walk.unchecked.values()), None, lacks_only_sizes=found == walk.open_shapes)


def _without_opset(graph: OnnxGraph, obstacles: list[Obstacle]) -> Findings:
    """Checks only the operators' names, since without an opset the nodes have no meaning."""
    needed = graph.body.needed(graph.body.outputs)
    refused = [
        Obstacle(node.title, node.op, explain_unsupported(graph, node.op))
        for node in needed
        if not is_supported(graph, node)
    ]
    return Findings(obstacles + refused, len(needed) - len(refused), None)


class _Survey(GraphWalker):
    """A walk that notes each node that fails, and goes on past it."""

    def __init__(
        self, graph: OnnxGraph, resolved: ResolvedInputs, bounds: Bounds, obstacles: Sequence[Obstacle]
    ) -> None:
        super().__init__(graph, SizeFollowingBuilder(bounds=bounds))
        self.obstacles = dict.fromkeys(obstacles)
        self.open_shapes: list[Obstacle] = []  # those of the obstacles that a size would remove
        self.unchecked: dict[Operation, int] = {}
        self._sizes = {name: size for name, size in resolved.sizes.items() if isinstance(size, int)}
        self._cells: dict[SizeRange, int] = {}
        self._on_trial = False
        self._refused: set[tuple[Operation, ...]] = set()
        self._reached: set[Operation] = set()
        try:
            self.run([self._input(info, resolved) for info in graph.inputs])
        except (InputError, SkeletonError) as error:
            self.obstacles[Obstacle(None, None, str(error))] = None
        for operation in graph.body.needed(graph.body.outputs):
            if operation not in self._reached:
                self.unchecked[operation] = _count(operation)

    def _input(self, info: ValueInfo, resolved: ResolvedInputs) -> GraphValue:
        if not info.supported:
            return Unknown()
        try:
            fixed = resolved.fix(info, self._cells)
        except InputError as error:
            self.open_shapes.append(Obstacle(None, None, str(error)))
            self.obstacles[self.open_shapes[-1]] = None
            if info.shape is None:
                return Unknown()
            self._on_trial = True
            shape = tuple(self._trial_size(axis, size) for axis, size in enumerate(info.shape))
            fixed = FixedInput(info.dtype, shape, None)
        try:
            return self._builder.input(info.name, fixed)
        except SkeletonError as error:
            if not self._on_trial:
                self.obstacles[Obstacle(None, None, f"input {info.name!r}: {error}")] = None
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
        """Gives a failed node's outputs the shapes that ONNX infers, or else those that the model notes."""
        arguments = [self._value_of(scope, name) for name in operation.inputs]
        inferred: dict[str, ValueInfo] = {}
        with suppress(SkeletonError):
            inferred = onnx_schemas.inferred_outputs(operation, arguments)
        # This node only lets a later node find the inputs that these outputs depend on.
        node = FlatNode(operation.op, 0, [value for value in arguments if isinstance(value, Edge)], {}, 0)
        for name in operation.outputs:
            guesses = (self._guess(name, infos.get(name), node) for infos in (inferred, scope.body.declared))
            scope.values[name] = next(filter(None, guesses), Unknown())

    def _value_of(self, scope: Scope, name: str) -> GraphValue:
        try:
            return self._look_up(scope, name)
        except SkeletonError:
            return Unknown()

    def _guess(self, name: str, info: ValueInfo | None, node: FlatNode) -> Edge | None:
        if info is None or info.shape is None:
            return None
        sizes = [self._sizes.get(size) if isinstance(size, str) else size for size in info.shape]
        shape = tuple(size for size in sizes if size is not None)
        try:
            tensor = placeholder(info.dtype, shape, known=False)
        except SkeletonError:
            return None
        return Edge(name, tensor, node) if len(shape) == len(sizes) else None


def _count(operation: Operation) -> int:
    """Counts a node together with the nodes of its branches or its body."""
    return sum(node.op_type != "Constant" for node in all_nodes([operation.proto])) or 1
