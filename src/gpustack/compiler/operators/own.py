"""Lowers grt's own operators, into which the host rewrites what ONNX leaves to be decided while a model runs.

No ONNX model can name them. `DefineSize` is one too, and `lowering` handles it.
"""

import math

from gpuspec import shaders
from gpuspec.size_table import SEED
from gpuspec.sizes import Cell, if_positive, is_size, last_cell, minimum, only_atom
from gpustack.compiler import assumptions, views
from gpustack.compiler.call import Call, required
from gpustack.compiler.dtypes import FLOATS, INDICES
from gpustack.compiler.ir import (
    SIZE_TABLE,
    Kernel,
    Tensor,
    Value,
    assemble,
    cast,
    constant,
    dense_strides,
    main_op,
    same_type,
)
from gpustack.compiler.table import own_operator
from gpustack.skeleton import SkeletonError


@own_operator("Sizes", sizes=(0,))
def sizes_as_tensor(call: Call) -> Value:
    """Returns a tensor that holds the given sizes, for a model that computes with them."""
    given = call.structural(0, INDICES, may_vary=True)
    if given is None or not given.items:
        raise SkeletonError("it needs at least one size")
    if not all(map(is_size, given.items)):
        raise SkeletonError("sizes must be integers")
    parts = [constant(given.dtype, item, (1,)) for item in given.items]
    return views.reshape(views.concatenate(parts, 0), given.shape)


@own_operator("Require", sizes=(0,))
def require(call: Call) -> Value:
    """Checks that the first of three sizes lies from the second to the third."""
    given = required("the sizes", call.size_list("the sizes", 0))
    if len(given) != 3:
        raise SkeletonError("it takes a size and its two limits")
    if not assumptions.collecting():
        raise SkeletonError("the model has no size table")
    assumptions.current().check(*given)
    return constant("bool", 0, (0,))


@own_operator("Merge", sizes=(0,))
def merge(call: Call) -> Value:
    """Returns input 1 or input 2, whichever comes from the taken one of the branches in input 0."""
    branches = required("the branches", call.size_list("the branches", 0))
    first, second = call.input(1), call.input(2)
    if len(branches) != 2 or not all(isinstance(only_atom(branch), Cell) for branch in branches):
        raise SkeletonError("it needs two branches")
    if first.rank != second.rank:
        raise SkeletonError(f"its branches give shapes {list(first.shape)} and {list(second.shape)}")
    shape = tuple(if_positive(branches[0], *pair) for pair in zip(first.shape, second.shape, strict=True))
    kernels = [
        Kernel(part, dense_strides(part.shape), when=last_cell(branch))
        for part, branch in zip((first, second), branches, strict=True)
    ]
    return assemble(same_type(first, second), shape, kernels)


@own_operator("RandomDraw", sizes=(0,))
def random_draw(call: Call) -> Value:
    """Returns float64 random numbers of the given shape, as `shaders.Random` describes them."""
    shape = required("the shape", call.size_list("the shape", 0))
    seed = call.integers("seed")
    draw = shaders.Random(call.flag("normal"), call.integer("stream"), seed[0] if seed else None)
    return main_op(draw, (Tensor(SIZE_TABLE, "int64", (2,), (1,), SEED),), "float64", shape)


@own_operator("SuppressBoxes", sizes=(5,))
def suppress_boxes(call: Call) -> Value:
    """Applies `shaders.SuppressBoxes`. Input 5 bounds the number of boxes that input 2 may ask for."""
    boxes, scores = call.input(0, FLOATS), call.input(1, FLOATS)
    if not (
        boxes.rank == scores.rank == 3
        and assumptions.same_shape(boxes.shape, (scores.shape[0], scores.shape[2], 4))
    ):
        raise SkeletonError(f"boxes of shape {list(boxes.shape)} do not fit scores of {list(scores.shape)}")
    most = views.scalar(call.input(2, INDICES), "max_output_boxes_per_class")
    overlap = cast(views.scalar(call.input(3, FLOATS), "iou_threshold"), "float32")
    least_score = cast(views.scalar(call.input(4, FLOATS), "score_threshold"), "float32")
    limit = math.prod(required("the limit", call.size_list("the limit", 5)))
    operands = (cast(boxes, "float32"), cast(scores, "float32"), most, overlap, least_score)
    shape = (*scores.shape[:2], minimum(scores.shape[2], limit))
    return main_op(shaders.SuppressBoxes(call.flag("center_point_box")), operands, "int64", shape)
