"""Branches and loops. A recording is a straight line, so the host takes the one and unrolls the other."""

from collections.abc import Sequence

from gpustack.compiler.call import one_axis
from gpustack.compiler.dtypes import BOOLEANS, INDICES
from gpustack.skeleton import MAX_LIST, SkeletonError, UnsupportedOperator
from grt.model.flatten.host_call import HostCall, HostOperator
from grt.model.flatten.values import Edge, GraphValue, require_tensor
from grt.model.load.nodes import Body

MAX_TRIPS = MAX_LIST  # the results of all of them are joined by one node
_TRIPS = "how often the loop runs"


def branch(node: HostCall) -> Sequence[GraphValue]:
    taken = node.builder.known_integer(require_tensor(node.input(0)), BOOLEANS, "the branch")
    return node.run(node.body("then_branch" if taken else "else_branch", 0), ())


def loop(node: HostCall) -> Sequence[GraphValue]:
    builder, count, first = node.builder, node.optional(0), node.optional(1)
    state = list(node.inputs[2:])
    body = node.body("body", 2 + len(state))
    scanned = _scan_outputs(body, 1 + len(state))
    most = builder.known_integer(count, INDICES, _TRIPS) if count else None
    condition = first or builder.literal(True, "bool")
    trips = 0
    while (most is None or trips < most) and builder.known_integer(condition, BOOLEANS, _TRIPS):
        _check_trips(trips + 1)
        before = condition.tensor.buffer
        going, *results = node.run(body, [builder.literal(trips), condition, *state])
        condition, state, trips = require_tensor(going), _keep(results, scanned), trips + 1
        if most is not None and condition.tensor.buffer is before:  # then only the count will end it
            _check_trips(most)
            node.expect((most - trips) * len(body.needed(body.outputs)))
    if not first and (most is None or trips < most):
        raise UnsupportedOperator(
            "its body asks to stop, but it has no condition, and runtimes differ on that; give it one"
        )
    named = zip(node.operation.outputs[len(state) :], scanned, strict=False)
    return [*state, *(_stack(node, edges, 0) if name else None for name, edges in named)]


def scan(node: HostCall) -> Sequence[GraphValue]:
    count = node.attributes.integer("num_scan_inputs")
    if not 0 < count <= len(node.inputs):
        raise SkeletonError(f"num_scan_inputs is {count}, and it has {len(node.inputs)} inputs")
    state, sources = list(node.inputs[:-count]), [require_tensor(each) for each in node.inputs[-count:]]
    body = node.body("body", len(node.inputs))
    scanned = _scan_outputs(body, len(state))
    reading = [
        (source, one_axis(axis, source.tensor.rank), backward)
        for source, (axis, backward) in zip(sources, _courses(node, "input", count), strict=True)
    ]
    writing = _courses(node, "output", len(scanned))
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


def _courses(node: HostCall, side: str, count: int) -> list[tuple[int, bool]]:
    """For each tensor, the axis that it is scanned along, and whether backward."""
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
