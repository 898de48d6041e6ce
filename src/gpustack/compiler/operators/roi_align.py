"""Lowers ONNX's RoiAlign operator, which resamples regions of images to one size."""

from gpuspec.shaders import AlignRegions
from gpustack.compiler.assumptions import filled_unless_empty, same_shape
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import FLOATS
from gpustack.compiler.ir import BAD_INDEX, Value, accumulator, cast, main_op, same_type
from gpustack.compiler.table import operator
from gpustack.skeleton import SkeletonError

_MAX_SAMPLES = 64  # along each side of an output element


@operator("RoiAlign")
def roi_align(call: Call) -> Value:
    images, regions, chosen = call.input(0, FLOATS), call.input(1, FLOATS), call.input(2, {"int64"})
    if images.rank != 4 or chosen.rank != 1 or not same_shape(regions.shape, (*chosen.shape, 4)):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (images, regions, chosen))
        raise SkeletonError(f"images, regions and their indices of shapes {shapes} do not fit together")
    if not filled_unless_empty(images.count, chosen.count):
        raise SkeletonError("the images are empty")
    sides = call.integer("output_height", 1), call.integer("output_width", 1)
    samples = call.integer("sampling_ratio", 0)
    if min(sides) < 1 or not 0 <= samples <= _MAX_SAMPLES:
        raise SkeletonError(
            f"the output's sides must be positive, and sampling_ratio from 0 to {_MAX_SAMPLES}"
        )
    half_pixel = (
        call.opset >= 16
        and call.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel") == "half_pixel"
    )
    takes_maximum = call.choice("mode", "avg", "max") == "max"
    align = AlignRegions(
        "max" if takes_maximum else "avg", samples, call.number("spatial_scale", 1.0), half_pixel
    )
    dtype = accumulator(same_type(images, regions))
    shape = (chosen.count, images.shape[1], *sides)
    return cast(main_op(align, (images, chosen, BAD_INDEX, regions), dtype, shape), images.dtype)
