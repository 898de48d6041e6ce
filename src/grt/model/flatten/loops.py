"""Unrolls Loop and Scan. A trip that not every run makes becomes a branch; see `branching`."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial

from gpuspec.sizes import lower, varies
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


class _Carried:
    """What a loop's trips have left so far: the state for the next one, and the collected slices."""

    def __init__(self, body: Body, state: Sequence[GraphValue], skipped_outputs: int) -> None:
        if len(body.outputs) < skipped_outputs + len(state):
            raise SkeletonError(
                f"its body has {len(body.outputs)} outputs, and must carry {skipped_outputs + len(state)}"
            )
        self.state = list(state)
        self.scanned: list[list[Edge]] = [[] for _ in body.outputs[skipped_outputs + len(state) :]]

    def keep(self, results: list[GraphValue]) -> None:
        count = len(self.state)
        self.state = results[:count]
        for edges, result in zip(self.scanned, results[count:], strict=True):
            edges.append(require_tensor(result))


# Adds a trip, given its number and its state. Returns its condition, unless that always holds, and its
# results.
_Trip = Callable[[int, list[GraphValue]], tuple[Edge | None, list[GraphValue]]]


def loop(node: HostCall) -> Sequence[GraphValue]:
    g, count, first = node.builder, node.optional(0), node.optional(1)
    body = node.body("body", max(2, len(node.inputs)))
    carried = _Carried(body, node.inputs[2:], skipped_outputs=1)
    counted = count is None or count.tensor.known or not g.follows_data
    most = g.known_integer(count, INDICES, _TRIPS) if count and counted else None
    condition = first or g.literal(True, "bool")
    trips = 0
    going: bool | None = True
    while counted and (most is None or trips < most) and (going := branching.decide(g, condition, _TRIPS)):
        _check_trips(trips + 1)
        before = condition.tensor.buffer
        next_condition, *results = node.run(body, [g.literal(trips), condition, *carried.state])
        condition = require_tensor(next_condition)
        carried.keep(results)
        trips += 1
        if most is not None and condition.tensor.buffer is before:  # Then only the count will end it.
            _check_trips(most)
            node.expect((most - trips) * len(body.needed(body.outputs)))
    if not first and (count is None or not going):
        raise UnsupportedOperator(_NO_CONDITION)

    def trip_of(trip: int, state: list[GraphValue]) -> tuple[Edge | None, list[GraphValue]]:
        returned, *results = node.run(body, [g.literal(trip), g.literal(True, "bool"), *state])
        if branching.decide(g, require_tensor(returned), _TRIPS):
            return None, results
        if not first:
            raise UnsupportedOperator(_NO_CONDITION)
        return g.reshape(require_tensor(returned)), results

    made = None
    if going is None or not counted:
        made = _optional_trips(node, trip_of, trips, count, condition, carried)
    named = zip(node.operation.outputs[len(carried.state) :], carried.scanned, strict=False)
    return [*carried.state, *(_stack(g, edges, 0, made) if name else None for name, edges in named)]


def _optional_trips(
    node: HostCall, trip_of: _Trip, first_trip: int, count: Edge | None, condition: Edge, carried: _Carried
) -> int:
    """Adds the trips that depend on the run, and returns the size that counts all trips."""
    g = node.builder
    count = count and g.cast(g.reshape(count), "int64")
    inferred = limits(g.items(count)[0])[1] if count else math.inf
    most = max(g.bound(DEFAULT_TRIPS) if inferred > MAX_INFERRED_TRIPS else int(inferred), first_trip)
    _check_trips(most)
    made = g.literal(first_trip)

    def goes_on(trip: int) -> Edge:
        holds = g.reshape(condition)
        return g("And", holds, g("Less", g.literal(trip), count)) if count else holds

    for trip in range(first_trip, most):
        going = goes_on(trip)
        fork = branching.split_on(g, going)
        try:
            with branching.inside(g, fork.taken):
                next_condition, results = trip_of(trip, carried.state)
                state, collected = results[: len(carried.state)], results[len(carried.state) :]
                slices = list(map(partial(_shaped_as_first, g), collected, carried.scanned))
        except UnfitShapes as error:  # Then the loop is meant to end before, as it is at the end of a table.
            if trip == 0:
                raise
            g.require(fork.taken, 0, 0, f"its trip {trip} fails for these shapes, at {error}")
            return g.size_from(made, 0, trip)
        if next_condition:
            condition = g("Merge", fork, next_condition, g.literal(False, "bool"))
        try:
            state = [branching.merge(g, fork, *pair) for pair in zip(state, carried.state, strict=True)]
        except branching.CannotMerge as error:
            g.known_integer(going, BOOLEANS, f"{_TRIPS} ({error})")
            raise
        # A trip that is not made collects zeros.
        zeros = [g("Expand", g.literal(0, edge.tensor.dtype), edge.tensor.shape) for edge in slices]
        carried.keep([*state, *(g("Merge", fork, *pair) for pair in zip(slices, zeros, strict=True))])
        made = g("Add", made, g.cast(going, "int64"))
    if inferred > most:
        g.define_size(g("Add", made, g.cast(goes_on(most), "int64")), 0, most, bound=g.origin.name)
    return g.size_from(made, 0, most)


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
    g, sources = node.builder, list(map(require_tensor, node.inputs[-count:]))
    body = node.body("body", len(node.inputs))
    carried = _Carried(body, node.inputs[:-count], skipped_outputs=0)
    reading = [
        (source, one_axis(axis, source.tensor.rank), backward)
        for source, (axis, backward) in zip(sources, _scan_directions(node, "input", count), strict=True)
    ]
    writing = _scan_directions(node, "output", len(carried.scanned))
    trips, *others = (source.tensor.shape[axis] for source, axis, _ in reading)
    for other in others:
        g.require(other - trips, 0, 0, "the inputs that it scans differ in length")

    def slice_of(trip: int, source: Edge, axis: int, backward: bool) -> Edge:
        position = trips - 1 - trip if backward else trip
        if varies(trips, source.tensor.shape[axis]):
            return g("Gather", source, g.reshape(g("Identity", [position])), axis=axis)
        return g.slice(source, axis, position, position + 1, keep_axis=False)

    def trip_of(trip: int, state: list[GraphValue]) -> tuple[None, list[GraphValue]]:
        return None, node.run(body, [*state, *(slice_of(trip, *source) for source in reading)])

    certain = lower(trips)
    _check_trips(certain)
    node.expect(certain * len(body.needed(body.outputs)))
    for trip in range(certain):
        carried.keep(trip_of(trip, carried.state)[1])
    made = None
    if varies(trips):
        _optional_trips(
            node, trip_of, max(certain, 0), g("Identity", [trips]), g.literal(True, "bool"), carried
        )
        made = trips
    stacks = (
        _stack(g, edges, axis, made, backward)
        for edges, (axis, backward) in zip(carried.scanned, writing, strict=True)
    )
    return [*carried.state, *stacks]


def _scan_directions(node: HostCall, side: str, count: int) -> list[tuple[int, bool]]:
    """Returns, for each tensor, the axis that it is scanned along and whether that goes backward."""
    axes = node.attributes.integers(f"scan_{side}_axes") or (0,) * count
    directions = node.attributes.integers(f"scan_{side}_directions") or (0,) * count
    if len(axes) != count or len(directions) != count or not set(directions) <= {0, 1}:
        raise UnsupportedOperator(
            f"each of its {count} scanned {side}s needs one axis, and a direction of 0 or 1"
        )
    return list(zip(axes, map(bool, directions), strict=True))


def _stack(
    g: FlatGraphBuilder, edges: Sequence[Edge], axis: int, made: int | None, backward: bool = False
) -> Edge:
    """Stacks what the trips have collected. If their number varies, `made` is the size that counts them."""
    if not edges:
        raise SkeletonError("it never runs, so what it collects has no shape; let it run at least once")
    axis = one_axis(axis, edges[0].tensor.rank + 1)
    stack = g.concat(edges[::-1] if backward else edges, axis, new_axis=True)
    if made is None:
        return stack
    start = len(edges) - made if backward else 0
    return g("Slice", stack, [start], [start + made], [axis])


def _check_trips(trips: int) -> None:
    if trips > MAX_TRIPS:
        raise SkeletonError(
            f"it runs more than {MAX_TRIPS:,} times, the limit for unrolling; run the loop outside the model"
        )


OPERATORS = {
    "Loop": HostOperator(loop),
    "Scan": HostOperator(scan),
}
