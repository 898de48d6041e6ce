"""Rewrites a Resize or an Upsample whose scales or region only the run decides.

Ordinary nodes compute the scales and the sizes, in single precision as onnxruntime does. grt's own operator
`Resample` then takes both.
"""

import math
from collections.abc import Sequence

from gpuspec.sizes import varies
from gpustack.compiler.call import distinct_axes
from gpustack.compiler.dtypes import FLOATS, INDICES
from gpustack.compiler.operators.resize import FIRST_WITH_SIZES, POLICIES
from gpustack.compiler.operators.resize_axes import CROP, MAX_SCALE
from gpustack.skeleton import SkeletonError, UnsupportedOperator
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.data_sizes import DEFAULT_PRODUCT
from grt.model.flatten.host_call import HostCall
from grt.model.flatten.items import Interval, is_fixed
from grt.model.flatten.values import Edge, GraphValue
from grt.model.load.nodes import Operation


def has_computed_ratio(operation: Operation, arguments: Sequence[GraphValue]) -> bool:
    """Returns whether a Resize keeps the aspect ratio, and so derives its scale, from sizes that vary."""
    if operation.attributes.get("keep_aspect_ratio_policy", POLICIES[0]) == POLICIES[0] or len(arguments) < 4:
        return False
    x, sizes = arguments[0], arguments[3]
    if not (isinstance(x, Edge) and isinstance(sizes, Edge)):
        return False
    return varies(*x.tensor.shape) or not sizes.tensor.known


def resize(g: FlatGraphBuilder, node: HostCall) -> Edge:
    x, opset = node.tensor(0), node.operation.reader.opset
    if node.operation.op == "Upsample" or opset < FIRST_WITH_SIZES:
        if len(node.inputs) > 2:
            raise UnsupportedOperator("input 2 is not supported")
        opset, region, scales, wanted = FIRST_WITH_SIZES - 1, None, _filled(node, 1), None
    else:
        region, scales, wanted = (_filled(node, position) for position in (1, 2, 3))
    listed = node.attributes.integers("axes") if opset >= 18 else None
    policy = node.attributes.choice("keep_aspect_ratio_policy", *POLICIES) if opset >= 18 else POLICIES[0]
    numbers = distinct_axes(listed or range(x.tensor.rank), x.tensor.rank)
    lengths = g.cast(g("Gather", g("Shape", x), numbers), "float32")
    if scales and not wanted:
        scales = _as_list(g, scales, "scales", FLOATS, len(numbers))
        valid = g("And", g("Greater", scales, 0), g("Less", scales, MAX_SCALE))
        faults = g("ReduceSum", g.cast(g("Not", valid), "int64"))
        g.size_from(faults, 0, 0, reason="scales must be positive numbers, below 2**32")
        sizes = g("Mul", scales, lengths)
    elif wanted and not scales:
        sizes = _as_list(g, wanted, "sizes", INDICES, len(numbers))
        scales = g("Where", g("Equal", lengths, 0), 1, g("Div", sizes, lengths))
        if policy != POLICIES[0]:
            common = g("ReduceMin" if policy == "not_larger" else "ReduceMax", scales)
            scales = g("Expand", common, [len(numbers)])
            sizes = g("Add", g.cast(g("Mul", scales, lengths), "float64"), 0.5)
    else:
        raise SkeletonError("exactly one of scales and sizes must be given")
    attributes = node.attributes.rest()
    attributes["axes"] = numbers
    attributes["fixed_scales"] = tuple(
        item if isinstance(item, float) and is_fixed(item) else 0.0 for item in g.items(scales)
    )
    cropped = attributes.get("coordinate_transformation_mode") == CROP
    operands = [x, region if cropped else None, scales, _sizes(g, g.cast(sizes, "int64"))]
    return g.apply("Resample", operands, attributes, opset=opset)[0]


def _filled(node: HostCall, position: int) -> Edge | None:
    """Returns an input, or None if it is empty, which is how exporters leave it out."""
    given = node.optional(position)
    return given if given and given.tensor.count else None


def _as_list(g: FlatGraphBuilder, given: Edge, name: str, types: frozenset[str], count: int) -> Edge:
    """Checks that an input has a number for each axis, and returns it as float32."""
    if given.tensor.dtype not in types:
        raise UnsupportedOperator(f"{name} is {given.tensor.dtype}, not one of {', '.join(sorted(types))}")
    g.require(given.tensor.count, count, count, f"{name} must be {count} numbers")
    return g.cast(g.reshape(given, count), "float32")


def _sizes(g: FlatGraphBuilder, computed: Edge) -> list[int]:
    """Returns each item as a size.

    A large limit that follows from the ranges is not used, since it pairs the greatest length with the
    greatest scale, and a scale is usually large only for a short axis.
    """
    traced = g.items(computed)
    highs = [item.high for item in traced if isinstance(item, Interval)]
    if highs:
        default = int(DEFAULT_PRODUCT ** (1 / len(highs)))
        g.bound(default, max(highs) if max(highs) <= default else math.inf)
    return [g.size_from(g.slice(computed, 0, at, at + 1), 0, None) for at in range(len(traced))]
