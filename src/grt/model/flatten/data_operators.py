"""Rewrites the operators whose results have a size that depends on data, or that draw random numbers.

Each becomes ordinary nodes and, where it needs one, a size that a job computes. Most rest on
`true_positions`.
"""

import math
from collections.abc import Sequence

import numpy as np

from gpuspec.sizes import varies
from gpustack.compiler.call import one_axis, required
from gpustack.compiler.dtypes import BOOLEANS, FLOATS, INDICES, from_onnx
from gpustack.compiler.ir import dense_strides
from gpustack.skeleton import MAX_CELL_VALUE, NeedsFixedSize, SkeletonError, UnsupportedOperator
from grt.model.flatten import computed_resize
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.host_call import HostCall, HostOperator
from grt.model.flatten.items import is_fixed, limits
from grt.model.flatten.rewrite import rewrite
from grt.model.flatten.values import Edge, GraphValue
from grt.model.load.nodes import Operation

MAX_UNIQUE_ITEMS = 256  # in each slice that Unique compares, since it sorts once for each

_MAX_RANGE_REACH = 1 << 62


def true_positions(g: FlatGraphBuilder, mask: Edge) -> Edge:
    """Returns the positions, in C order, of a boolean tensor's true items. A stable sort finds them."""
    flat = g.reshape(mask, mask.tensor.count)
    count = g.size_from(g("ReduceSum", g.cast(flat, "int64")), 0, mask.tensor.count)
    return g.apply("TopK", [g.cast(flat, "uint8"), [count]], {}, outputs=2)[1]


def _coordinates(g: FlatGraphBuilder, positions: Edge, shape: Sequence[int]) -> list[Edge]:
    """Returns the coordinate along each axis, for positions in the C order of `shape`."""
    axes = zip(shape, dense_strides(tuple(shape)), strict=True)
    return [g("Mod", g("Div", positions, stride), size) for size, stride in axes]


def _sorting_order(g: FlatGraphBuilder, keys: Edge) -> Edge:
    """Returns the positions of a vector's items in ascending order. Equal ones keep their order."""
    sortable = g.cast(keys, "uint8") if keys.tensor.dtype == "bool" else keys
    return g.apply("TopK", [sortable, keys.tensor.shape], {"largest": 0}, outputs=2)[1]


def non_zero(g: FlatGraphBuilder, node: HostCall) -> Edge:
    x = node.tensor(0)
    if not x.tensor.rank:  # The specification and onnxruntime disagree on the result's shape.
        raise SkeletonError("the input must have at least one axis")
    positions = true_positions(g, g.cast(x, "bool"))
    return g.concat(
        [positions] if x.tensor.rank == 1 else _coordinates(g, positions, x.tensor.shape), 0, True
    )


def compress(g: FlatGraphBuilder, node: HostCall) -> Edge:
    x, condition = node.tensor(0), node.tensor(1, rank=1)
    if condition.tensor.dtype not in BOOLEANS or not x.tensor.rank:
        raise SkeletonError("it needs a tensor with at least one axis, and a condition of booleans")
    if "axis" not in node.operation.attributes:
        x = g.reshape(x, x.tensor.count)
    axis = one_axis(node.attributes.integer("axis", 0), x.tensor.rank)
    within = g("Slice", condition, [0], [x.tensor.shape[axis]])
    return g("Gather", x, true_positions(g, within), axis=axis)


def number_range(g: FlatGraphBuilder, node: HostCall) -> Edge:
    start, limit, delta = (g.reshape(node.tensor(position)) for position in range(3))
    dtype = start.tensor.dtype
    node.attributes.integer("stash_type", 1)
    if {limit.tensor.dtype, delta.tensor.dtype} != {dtype}:
        raise SkeletonError("start, limit and delta must be of one type")
    (step,) = g.items(delta)
    if not is_fixed(step):
        g.size_from(g.cast(g("Equal", delta, 0), "int64"), 0, 0, reason="delta must not be 0")
    elif not step:
        raise SkeletonError("delta must not be 0")
    if dtype == "int64":
        _refuse_overflow(g, start, limit, delta)
    wide = "float64" if dtype in FLOATS else "int64"
    start, limit, delta = (g.cast(edge, wide) for edge in (start, limit, delta))
    distance = g("Sub", limit, start)
    if dtype in FLOATS:
        steps = g.cast(g("Ceil", g("Div", distance, delta)), "int64")
    else:  # Division rounds toward zero, so this rounds a positive count up.
        steps = g("Div", g("Add", distance, g("Sub", delta, g("Sign", delta))), delta)
    positions = g.count_to(g.size_from(g("Max", steps, 0), 0, None))
    return g.cast(g("Add", g("Mul", g.cast(positions, wide), delta), start), dtype)


def _refuse_overflow(g: FlatGraphBuilder, start: Edge, limit: Edge, delta: Edge) -> None:
    """Fails a run of Range whose count would overflow while it is computed, and so come out too small."""
    items = [item for edge in (start, limit, delta) for item in g.items(edge)]
    if all(abs(end) < _MAX_RANGE_REACH // 4 for item in items for end in limits(item)):
        return
    start, limit, delta = (g.cast(edge, "float64") for edge in (start, limit, delta))
    reach = g("Add", g("Abs", g("Sub", limit, start)), g("Abs", delta))
    too_far = g.cast(g("Greater", reach, float(_MAX_RANGE_REACH)), "int64")
    g.size_from(too_far, 0, 0, reason="delta plus the distance from start to limit must be at most 2**62")


def unique(g: FlatGraphBuilder, node: HostCall) -> list[Edge]:
    x = node.tensor(0)
    if "axis" not in node.operation.attributes:
        x = g.reshape(x, x.tensor.count)
    axis = one_axis(node.attributes.integer("axis", 0), x.tensor.rank)
    others = [number for number in range(x.tensor.rank) if number != axis]
    count, width = x.tensor.shape[axis], math.prod(x.tensor.shape[number] for number in others)
    if varies(width):
        raise NeedsFixedSize("the slices that it compares must have a fixed size")
    if width > MAX_UNIQUE_ITEMS:
        raise SkeletonError(f"it compares slices of {width:,} items, and the limit is {MAX_UNIQUE_ITEMS}")
    rows = g.reshape(g("Transpose", x, perm=(axis, *others)), count, width)

    order = places = g.count_to(count)
    for column in reversed(range(width)):  # Stable sorts, last column first, give the lexicographic order.
        keys = g("Gather", g.slice(rows, 1, column, column + 1, keep_axis=False), order)
        order = g("Gather", order, _sorting_order(g, keys))
    ordered = g("Gather", rows, order)
    previous = g("Gather", ordered, g("Max", g("Sub", places, 1), 0))
    differences = g.cast(g("Not", g("Equal", ordered, previous)), "int64")
    starts_group = g(
        "Or", g.cast(g("ReduceSum", differences, [1], keepdims=0), "bool"), g("Equal", places, 0)
    )
    groups = g("Sub", g("CumSum", g.cast(starts_group, "int64"), g.literal(0)), 1)

    first = g("Gather", order, true_positions(g, starts_group))
    inverse = g("ScatterElements", places, order, groups)
    ones = g("Expand", g.literal(1), [count])
    counts = g("ScatterElements", g("Mul", first, 0), groups, ones, reduction="add")
    if not node.attributes.flag("sorted", True):
        by_appearance = _sorting_order(g, first)
        first, counts = g("Gather", first, by_appearance), g("Gather", counts, by_appearance)
        inverse = g("Gather", _sorting_order(g, by_appearance), inverse)
    return [g("Gather", x, first, axis=axis), first, inverse, counts]


def non_max_suppression(g: FlatGraphBuilder, node: HostCall) -> Edge:
    most = node.optional(2) or g.literal(0)
    overlap = node.optional(3) or g.literal(0, "float32")
    least_score = node.optional(4) or g.literal(-math.inf, "float32")
    limit = MAX_CELL_VALUE
    if most.tensor.known:
        limit = min(max(g.known_integer(most, INDICES, "the result's size"), 0), limit)
    operands = (node.tensor(0), node.tensor(1), most, overlap, least_score, [limit])
    kept = g("SuppressBoxes", *operands, center_point_box=node.attributes.integer("center_point_box", 0))
    positions = true_positions(g, g("GreaterOrEqual", kept, 0))
    image, category, _ = _coordinates(g, positions, kept.tensor.shape)
    box = g("Gather", g.reshape(kept, kept.tensor.count), positions)
    return g.concat([image, category, box], 1, new_axis=True)


def _draw(g: FlatGraphBuilder, node: HostCall, shape: Sequence[int], normal: bool) -> Edge:
    """Returns float64 random numbers. They follow the node's `seed`, if it has one, and else the run's."""
    attributes = {"normal": int(normal), "stream": g.new_random_stream()}
    if "seed" not in node.operation.attributes:
        return g("RandomDraw", shape, **attributes)
    bits = np.array(node.attributes.number("seed"), np.float64).view(np.int64).item()
    return g("RandomDraw", shape, seed=(bits,), **attributes)


def _result_type(node: HostCall, default: str) -> str:
    return from_onnx(node.attributes.integer("dtype")) if "dtype" in node.operation.attributes else default


def _random_layout(node: HostCall) -> tuple[Sequence[int], str]:
    """Returns the shape and the type of the result of a Random operator, with or without "Like"."""
    if node.operation.op.endswith("Like"):
        shape, dtype = node.tensor(0).tensor.shape, _result_type(node, node.tensor(0).tensor.dtype)
    else:
        shape, dtype = required("shape", node.attributes.integers("shape")), _result_type(node, "float32")
    if dtype not in FLOATS:
        raise UnsupportedOperator(f"it draws only floats, not {dtype}; set its dtype")
    return shape, dtype


def random_normal(g: FlatGraphBuilder, node: HostCall) -> Edge:
    shape, dtype = _random_layout(node)
    mean, scale = node.attributes.number("mean", 0.0), node.attributes.number("scale", 1.0)
    return g.cast(g("Add", g("Mul", _draw(g, node, shape, normal=True), scale), mean), dtype)


def random_uniform(g: FlatGraphBuilder, node: HostCall) -> Edge:
    shape, dtype = _random_layout(node)
    low, high = node.attributes.number("low", 0.0), node.attributes.number("high", 1.0)
    drawn = g.cast(g("Add", g("Mul", _draw(g, node, shape, normal=False), high - low), low), dtype)
    return g("Where", g("Equal", drawn, high), low, drawn)  # Rounding must not reach the open end.


def bernoulli(g: FlatGraphBuilder, node: HostCall) -> Edge:
    chances = node.tensor(0)
    drawn = _draw(g, node, chances.tensor.shape, normal=False)
    return g.cast(g("Less", drawn, g.cast(chances, "float64")), _result_type(node, chances.tensor.dtype))


def multinomial(g: FlatGraphBuilder, node: HostCall) -> Edge:
    logits = node.tensor(0, rank=2)
    batch, classes = logits.tensor.shape
    totals = g("CumSum", g("Softmax", g.cast(logits, "float64")), g.literal(1))
    drawn = _draw(g, node, (batch, node.attributes.integer("sample_size", 1), 1), normal=False)
    # Scaling by the last total, which rounding can leave below 1, keeps every draw within the classes.
    thresholds = g("Mul", drawn, g.reshape(g("Slice", totals, [-1], [classes], [1]), batch, 1, 1))
    passed = g("LessOrEqual", g.reshape(totals, batch, 1, classes), thresholds)
    return g.cast(g("ReduceSum", g.cast(passed, "int64"), [2], keepdims=0), _result_type(node, "int32"))


OPERATORS = {
    "Unique": rewrite(unique, 1),
    "NonMaxSuppression": rewrite(non_max_suppression, 5),
    "RandomNormal": rewrite(random_normal, 0),
    "RandomNormalLike": rewrite(random_normal, 1),
    "RandomUniform": rewrite(random_uniform, 0),
    "RandomUniformLike": rewrite(random_uniform, 1),
    "Bernoulli": rewrite(bernoulli, 1),
    "Multinomial": rewrite(multinomial, 1),
}
# The compiler lowers these itself if it is given the inputs at these positions as structural values.
_UNLESS_STRUCTURAL = {
    "NonZero": (rewrite(non_zero, 1), (0,)),
    "Compress": (rewrite(compress, 2), (1,)),
    "Range": (rewrite(number_range, 3), (0, 1, 2)),
    "Resize": (rewrite(computed_resize.resize, 4), (1, 2)),
    "Upsample": (rewrite(computed_resize.resize, 2), (1,)),
}


def rewrite_for_data(operation: Operation, arguments: Sequence[GraphValue]) -> HostOperator | None:
    """Returns the rewrite that a node needs because an input that decides its size is not known, if any."""
    handler, positions = _UNLESS_STRUCTURAL.get(operation.op, (None, ()))
    if computed_resize.has_computed_ratio(operation, arguments):
        return handler
    deciding = [value for position, value in enumerate(arguments) if position in positions]
    return handler if any(isinstance(edge, Edge) and not edge.tensor.known for edge in deciding) else None
