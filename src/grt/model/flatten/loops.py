"""Flattens If, Loop and Scan into a straight line of nodes.

Loops are unrolled. A branch or a trip that depends on the run becomes a branch of the flat graph; see
`branching`.
"""

import contextlib
import math
from collections.abc import Sequence
from functools import partial

from gpuspec.size_formulas import Evaluator
from gpuspec.sizes import VaryingSize
from gpustack.compiler.call import one_axis
from gpustack.compiler.dtypes import BOOLEANS, INDICES
from gpustack.skeleton import MAX_LIST, SkeletonError, UnsupportedOperator
from grt.model.flatten import branching
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.host_call import HostCall, HostOperator, UnfitShapes
from grt.model.flatten.items import limits
from grt.model.flatten.values import Edge, GraphValue, require_tensor
from grt.model.load.nodes import Body

MAX_TRIPS = MAX_LIST  # the results of all of them are joined by one node
DEFAULT_TRIPS = 32  # the bound of a loop that only its data ends
MAX_INFERRED_TRIPS = 256  # A larger count is taken for a safeguard, and not for what the loop will need.

_TRIPS = "how often the loop runs"
_NO_CONDITION = "its body asks to stop, but it has no condition, and runtimes differ on that; give it one"


def branch(node: HostCall) -> Sequence[GraphValue]:
    """Flattens an If: only the branch that is taken, if that is the same in every run, and else both."""
    g, condition = node.builder, require_tensor(node.input(0))
    bodies = "then_branch", "else_branch"
    taken = branching.decide(g, condition, "the branch")
    if taken is not None:
        return node.run(node.body(bodies[not taken], 0), ())
    fork = branching.fork(g, condition)
    results: dict[int, list[GraphValue]] = {}
    refusal = None
    for cell, body in zip(fork, bodies, strict=True):
        try:
            with branching.inside(g, cell):
                results[cell] = node.run(node.body(body, 0), ())
        except UnfitShapes as error:  # Exporters guard with an If what works only for some shapes.
            if refusal:
                raise refusal from None
            refusal = error
    if refusal:
        return _insist_on(
            g, *results.popitem(), f"it takes a branch that fails for these shapes, at {refusal}"
        )
    pairs = list(zip(*results.values(), strict=False))
    try:
        for pair in pairs:
            branching.require_alike(*pair)
    except branching.CannotMerge as error:
        (item,) = g.items(g.reshape(condition))
        if not isinstance(item, VaryingSize):
            g.known_integer(condition, BOOLEANS, f"the branch ({error})")
            raise
        # This is how PyTorch exports a squeeze of a size that may be 1. Large sizes are the usual case.
        usual = fork[not Evaluator({cell.number: cell.high for cell in g.lowerer.cells})(item)]
        return _insist_on(g, usual, results[usual], f"one recording cannot follow both branches: {error}")
    return [branching.merge(g, fork, *pair) for pair in pairs]


def _insist_on(g: FlatGraphBuilder, taken: int, results: list[GraphValue], reason: str) -> list[GraphValue]:
    """Returns one branch's results, and has any run fail that takes the other."""
    g.require(taken, 1, 1, reason)
    return results


def loop(node: HostCall) -> Sequence[GraphValue]:
    """Unrolls a Loop. From the first trip that not every run makes, each trip is a branch."""
    g, count, first = node.builder, node.optional(0), node.optional(1)
    state = list(node.inputs[2:])
    body = node.body("body", 2 + len(state))
    scanned = _scan_outputs(body, 1 + len(state))
    counted = count is None or count.tensor.known or not g.follows_data
    most = g.known_integer(count, INDICES, _TRIPS) if count and counted else None
    condition = first or g.literal(True, "bool")
    trips = 0
    going: bool | None = True
    while counted and (most is None or trips < most) and (going := branching.decide(g, condition, _TRIPS)):
        _check_trips(trips + 1)
        before = condition.tensor.buffer
        next_condition, *results = node.run(body, [g.literal(trips), condition, *state])
        condition, state, trips = require_tensor(next_condition), _keep(results, scanned), trips + 1
        if most is not None and condition.tensor.buffer is before:  # Then only the count will end it.
            _check_trips(most)
            node.expect((most - trips) * len(body.needed(body.outputs)))
    if not first and (count is None or not going):
        raise UnsupportedOperator(_NO_CONDITION)
    made = None
    if going is None or not counted:
        state, made = _optional_trips(node, body, trips, condition, state, scanned)
    named = zip(node.operation.outputs[len(state) :], scanned, strict=False)
    stacks = [_stack(node, edges, 0) if name else None for name, edges in named]
    if made is not None:
        stacks = [stack and g("Slice", stack, [0], [made]) for stack in stacks]
    return [*state, *stacks]


def _optional_trips(
    node: HostCall,
    body: Body,
    first_trip: int,
    condition: Edge,
    state: list[GraphValue],
    scanned: list[list[Edge]],
) -> tuple[list[GraphValue], int]:
    """Adds the trips that depend on the run. Returns the final state, and the size that counts all trips."""
    g, count = node.builder, node.optional(0)
    count = count and g.cast(g.reshape(count), "int64")
    inferred = limits(g.items(count)[0])[1] if count else math.inf
    most = g.bound(DEFAULT_TRIPS) if inferred > MAX_INFERRED_TRIPS else int(inferred)
    _check_trips(most)
    node.expect((most - first_trip) * len(body.needed(body.outputs)))
    made = g.literal(first_trip)

    def goes_on(trip: int) -> Edge:
        holds = g.reshape(condition)
        return g("And", holds, g("Less", g.literal(trip), count)) if count else holds

    for trip in range(first_trip, most):
        going = goes_on(trip)
        fork = branching.fork(g, going)
        try:
            with branching.inside(g, fork.taken):
                returned, *results = node.run(body, [g.literal(trip), g.literal(True, "bool"), *state])
                next_condition = g.reshape(require_tensor(returned))
                results[len(state) :] = map(partial(_shaped_as_first, g), results[len(state) :], scanned)
        except UnfitShapes as error:  # Then the loop is meant to end before, as it is at the end of a table.
            if trip == 0:
                raise
            g.require(fork.taken, 0, 0, f"its trip {trip} fails for these shapes, at {error}")
            return state, g.size_from(made, 0, trip)
        if branching.decide(g, next_condition, _TRIPS) is not True:
            if node.input(1) is None:
                raise UnsupportedOperator(_NO_CONDITION)
            condition = g("Merge", fork, next_condition, g.literal(False, "bool"))
        for position in range(len(state), len(results)):  # A trip that is not made collects zeros.
            collected = require_tensor(results[position])
            zeros = g("Expand", g.literal(0, collected.tensor.dtype), collected.tensor.shape)
            results[position] = g("Merge", fork, collected, zeros)
        state = [branching.merge(g, fork, *pair) for pair in zip(_keep(results, scanned), state, strict=True)]
        made = g("Add", made, g.cast(going, "int64"))
    if inferred > most:
        wanted = g("Add", made, g.cast(goes_on(max(most, first_trip)), "int64"))
        g.define_size(wanted, 0, max(most, first_trip), bound=g.origin.name)
    return state, g.size_from(made, 0, max(most, first_trip))


def _shaped_as_first(g: FlatGraphBuilder, value: GraphValue, collected: list[Edge]) -> Edge:
    """Returns what a trip collects, with the shape of the first trip's, which it must have."""
    edge = require_tensor(value)
    first = collected[0].tensor if collected else edge.tensor
    if edge.tensor.rank == first.rank:
        with contextlib.suppress(SkeletonError):
            for size, wanted in zip(edge.tensor.shape, first.shape, strict=True):
                g.require(size - wanted, 0, 0, "its trips collect tensors of different shapes")
            return g.reshape(edge, *first.shape)
    raise UnfitShapes(f"{edge.name!r}, which has shape {list(edge.tensor.shape)} and not {list(first.shape)}")


def scan(node: HostCall) -> Sequence[GraphValue]:
    count = node.attributes.integer("num_scan_inputs")
    if not 0 < count <= len(node.inputs):
        raise SkeletonError(f"num_scan_inputs is {count}, and it has {len(node.inputs)} inputs")
    state, sources = list(node.inputs[:-count]), list(map(require_tensor, node.inputs[-count:]))
    body = node.body("body", len(node.inputs))
    scanned = _scan_outputs(body, len(state))
    reading = [
        (source, one_axis(axis, source.tensor.rank), backward)
        for source, (axis, backward) in zip(sources, _scan_directions(node, "input", count), strict=True)
    ]
    writing = _scan_directions(node, "output", len(scanned))
    trips, *others = {source.tensor.shape[axis] for source, axis, _ in reading}
    if others:
        raise SkeletonError("the inputs that it scans differ in length")
    _check_trips(trips)
    node.expect(trips * len(body.needed(body.outputs)))
    for trip in range(trips):
        slices = []
        for source, axis, backward in reading:
            position = trips - 1 - trip if backward else trip
            slices.append(node.builder.slice(source, axis, position, position + 1, keep_axis=False))
        state = _keep(node.run(body, [*state, *slices]), scanned)
    stacks = (
        _stack(node, edges[::-1] if backward else edges, axis)
        for edges, (axis, backward) in zip(scanned, writing, strict=True)
    )
    return [*state, *stacks]


def _scan_directions(node: HostCall, side: str, count: int) -> list[tuple[int, bool]]:
    """Returns, for each tensor, the axis that it is scanned along and whether that goes backward."""
    axes = node.attributes.integers(f"scan_{side}_axes") or (0,) * count
    directions = node.attributes.integers(f"scan_{side}_directions") or (0,) * count
    if len(axes) != count or len(directions) != count or not set(directions) <= {0, 1}:
        raise UnsupportedOperator(
            f"each of its {count} scanned {side}s needs one axis, and a direction of 0 or 1"
        )
    return list(zip(axes, map(bool, directions), strict=True))


def _scan_outputs(body: Body, carried: int) -> list[list[Edge]]:
    if len(body.outputs) < carried:
        raise SkeletonError(f"its body has {len(body.outputs)} outputs, and must carry {carried}")
    return [[] for _ in body.outputs[carried:]]


def _keep(results: list[GraphValue], scanned: list[list[Edge]]) -> list[GraphValue]:
    """Adds one trip's last results to those scanned so far, and returns the others, which are carried."""
    carried = len(results) - len(scanned)
    for edges, result in zip(scanned, results[carried:], strict=True):
        edges.append(require_tensor(result))
    return results[:carried]


def _stack(node: HostCall, edges: Sequence[Edge], axis: int) -> Edge:
    if not edges:
        raise SkeletonError("it never runs, so what it collects has no shape; let it run at least once")
    return node.builder.concat(edges, one_axis(axis, edges[0].tensor.rank + 1), new_axis=True)


def _check_trips(trips: int) -> None:
    if trips > MAX_TRIPS:
        raise SkeletonError(
            f"it runs more than {MAX_TRIPS:,} times, the limit for unrolling; run the loop outside the model"
        )


OPERATORS = {
    "If": HostOperator(branch, max_inputs=1),
    "Loop": HostOperator(loop),
    "Scan": HostOperator(scan),
}
