"""Picks the C kernel for a shader's main op, such as a convolution, and fills in that kernel's structure.

The cpu engine's planner calls this. The C trusts these structures, so its memory safety rests on the checks
of shapes here. Every function raises `UnsupportedInC` if a check fails. `shape` is always that of the result.
"""

import contextlib
import math
from collections.abc import Sequence

from gpuspec import shaders
from gpuspec.filter_packing import FILTER_TRANSFORMS, PANEL, packed_shape
from gpuspec.shaders import Geometry, Shape
from gpuspec.sizes import varies
from simgpu.engine.cpu import abi, attention, blocks, integers, recurrence
from simgpu.engine.cpu.abi import MainOpPlan
from simgpu.engine.cpu.address_spans import (
    AddressSpan,
    MergedAxis,
    UnsupportedInC,
    axes_of,
    merge_axes,
    outermost_first,
    repeating_strides,
    require,
    require_at_most,
    uniform_step,
)

_MAX_SETTING = 1 << 16  # of a window's stride, dilation or padding
_MAX_TAPS = 1 << 16
_MAX_CORRELATION_TAPS = 1 << 30  # That kernel keeps no window in scratch.
_MAX_DEPTH = 1 << 20  # of a product's sums; scratch grows with it


def describe(main_op: shaders.MainOp, operands: Sequence[AddressSpan], shape: Shape) -> MainOpPlan:
    """Returns the plan of any main op that has an epilogue."""
    match main_op:
        case shaders.Gather():
            require(len(operands) == 3)
            lookup = _describe_lookup(main_op.axis, *operands, shape=shape)
            return MainOpPlan(abi.CKind.LOOKUP, lookup, len(shape) - 1)
        case shaders.Recurrence():
            return recurrence.describe(main_op, operands, shape)
        case shaders.IntegerProduct():
            return integers.describe(main_op, operands, shape)
        case shaders.BlockProduct() | shaders.TransposedBlockProduct():
            return blocks.describe_product(main_op, operands, shape)
        case shaders.BlockLookup():
            return blocks.describe_lookup(main_op, operands, shape)
        case shaders.Attention():
            return attention.describe(main_op, operands, shape)
    require(all(operand.dtype in abi.FLOAT_TYPES for operand in operands))
    match main_op, operands:
        case shaders.Convolution(packed=True), [images, filters]:
            return MainOpPlan(
                abi.CKind.CONVOLUTION, _describe_convolution(main_op, images, filters, shape), 1
            )
        case shaders.Convolution(), [images, filters]:
            with contextlib.suppress(UnsupportedInC):
                return MainOpPlan(abi.CKind.WINDOW, _describe_depthwise(main_op, images, filters, shape), 1)
            return MainOpPlan(
                abi.CKind.CORRELATION, _describe_correlation(main_op, images, filters, shape), 1
            )
        case shaders.Window(), [images]:
            window = abi.CWindow(
                _describe_images(images, main_op.geometry, shape), abi.COMBINATIONS.index(main_op.op)
            )
            require(images.shape[1] == shape[1])
            return MainOpPlan(abi.CKind.WINDOW, window, 1)
        case shaders.MatrixProduct(), [a, b]:
            return MainOpPlan(abi.CKind.PRODUCT, _describe_product(main_op, a, b, shape), len(shape) - 1)
        case shaders.Reduction(op="sum" | "max" | "min"), [data]:
            return MainOpPlan(abi.CKind.REDUCTION, _describe_reduction(main_op, data, shape), None)
    raise UnsupportedInC


def describe_packing(main_op: shaders.Pack, filters: AddressSpan, result: AddressSpan) -> abi.CPacking:
    """Returns the structure of a `Pack`, which writes to `result` itself and has no epilogue."""
    require(filters.dtype == result.dtype and filters.dtype in abi.FLOAT_TYPES and len(filters.shape) >= 2)
    panels = _describe_panels(result, filters.shape, main_op)
    tap_step = uniform_step(filters.shape[2:], filters.strides[2:], 0)
    taps = math.prod(filters.shape[2:])
    transform = FILTER_TRANSFORMS.get(main_op.tile, ())
    return abi.CPacking(
        filters.address, filters.shape[1], taps, *filters.strides[:2], tap_step, transform, panels
    )


def _describe_images(
    images: AddressSpan, geometry: Geometry, shape: Shape, max_taps: int = _MAX_TAPS
) -> abi.CImages:
    rank = len(shape) - 2
    settings = (geometry.size, geometry.strides, geometry.dilations, geometry.pads_before)
    require(1 <= rank <= abi.SPATIAL and len(images.shape) == len(shape) and images.shape[0] == shape[0])
    require(not varies(images.shape[1], shape[1]))  # The callers compute with the number of channels.
    for values, minimum in zip(settings, (1, 1, 1, 0), strict=True):
        require(len(values) == rank)
        for value in values:
            require_at_most(minimum, value)
            require_at_most(value, _MAX_SETTING)
    require(math.prod(geometry.size) <= max_taps)
    axes = map(abi.CAxis, images.shape[2:], images.strides[2:], shape[2:], *settings)
    absent = [abi.CAxis(1, 0, 1, 1, 1, 1, 0)] * (abi.SPATIAL - rank)
    channel_step = images.strides[1] if images.shape[1] > 1 else 1
    return abi.CImages(
        images.address,
        abi.TYPES[images.dtype],
        shape[0],
        images.strides[0],
        images.shape[1],
        channel_step,
        (*absent, *axes),
    )


def _describe_panels(
    packed: AddressSpan, filters: Shape, main_op: shaders.Pack | shaders.Convolution
) -> abi.CPanels:
    """Describes packed filters, whose shape before packing was `filters`."""
    groups, tile, keeps_taps = main_op.groups, main_op.tile, main_op.keeps_taps
    try:
        require(packed.shape == packed_shape(filters, groups, tile, keeps_taps))
    except ValueError:
        raise UnsupportedInC from None
    require(packed.dtype == "float32" or not tile)
    # The axes from this one on must be dense.
    dense = len(packed.shape) - 2 if tile else 2
    require(uniform_step(packed.shape[dense:], packed.strides[dense:], 1) == 1)
    position_step = uniform_step(packed.shape[2:dense], packed.strides[2:dense], 0)
    return abi.CPanels(
        packed.address,
        abi.TYPES[packed.dtype],
        groups,
        filters[0] // groups,
        tile,
        keeps_taps,
        *packed.strides[:2],
        position_step,
    )


def _describe_convolution(
    main_op: shaders.Convolution, images: AddressSpan, filters: AddressSpan, shape: Shape
) -> abi.CConvolution:
    geometry = main_op.geometry
    described = _describe_images(images, geometry, shape)
    require(main_op.groups > 0 and described.channels % main_op.groups == 0)
    unpacked_shape = (shape[1], described.channels // main_op.groups, *geometry.size)
    require(math.prod(unpacked_shape[1:]) <= _MAX_DEPTH)
    if main_op.tile:
        require(images.dtype == "float32" and geometry.strides == geometry.dilations == (1, 1))
        require(described.channel_step == 1 and unpacked_shape[1] >= PANEL)
    return abi.CConvolution(described, _describe_panels(filters, unpacked_shape, main_op))


def _describe_correlation(
    main_op: shaders.Convolution, images: AddressSpan, filters: AddressSpan, shape: Shape
) -> abi.CCorrelation:
    """Describes a convolution with unpacked filters, a wide window and few positions."""
    described = _describe_images(images, main_op.geometry, shape, _MAX_CORRELATION_TAPS)
    require(images.dtype == filters.dtype == "float32" and main_op.geometry.is_wide(shape[2:]))
    require(main_op.groups > 0 and described.channels % main_op.groups == shape[1] % main_op.groups == 0)
    require(filters.shape == (shape[1], described.channels // main_op.groups, *main_op.geometry.size))
    tap_steps = (0, 0, *filters.strides[2:])[-abi.SPATIAL :]
    return abi.CCorrelation(
        described,
        filters.address,
        main_op.groups,
        shape[1] // main_op.groups,
        *filters.strides[:2],
        tap_steps,
    )


def _describe_depthwise(
    main_op: shaders.Convolution, images: AddressSpan, filters: AddressSpan, shape: Shape
) -> abi.CWindow:
    """Describes a convolution with one filter for each channel, as a weighted pool."""
    described = _describe_images(images, main_op.geometry, shape)
    require(
        main_op.groups == described.channels == shape[1]
        and filters.shape == (shape[1], 1, *main_op.geometry.size)
    )
    require(uniform_step((*filters.shape[1:], shape[1]), (*filters.strides[1:], filters.strides[0]), 1) == 1)
    return abi.CWindow(
        described, abi.COMBINATIONS.index("weighted sum"), filters.address, abi.TYPES[filters.dtype]
    )


def _describe_product(
    main_op: shaders.MatrixProduct, a: AddressSpan, b: AddressSpan, shape: Shape
) -> abi.CProduct:
    require(2 <= len(a.shape) <= len(shape) and a.shape[-2] == shape[-2])
    depth, columns = a.shape[-1], shape[-1]
    require_at_most(depth, _MAX_DEPTH)
    if main_op.packed:
        # Counting the panels takes a division, and its laws fail for a formula whose value is clamped.
        require(not varies(columns))
        require(b.shape == packed_shape((columns, depth)) and b.is_contiguous)
        b = AddressSpan(b.address, b.dtype, (depth, columns), (0, 0))
    require(2 <= len(b.shape) <= len(shape) and b.shape[-2:] == (depth, columns))

    a_steps, b_steps = (repeating_strides(span, (*shape[:-2], *span.shape[-2:])) for span in (a, b))
    # If all the matrices of `a` meet the same `b`, and are evenly spaced, they merge into one tall matrix.
    stack = merge_axes(axes_of(shape[:-1], [a_steps[:-1], (*b_steps[:-2], 0)]))
    has_row_axis = bool(stack) and stack[-1].steps[1] == 0
    rows = stack.pop() if has_row_axis else MergedAxis(1, (0, 0))
    by_table = varies(rows.size) and not stack and not varies(depth, columns) and b.strides[-2] == 1
    return abi.CProduct(
        a=a.address,
        b=b.address,
        a_type=abi.TYPES[a.dtype],
        b_type=abi.TYPES[b.dtype],
        packed=main_op.packed,
        height=rows.size,
        depth=depth,
        a_row_step=rows.steps[0],
        a_depth_step=1 if depth == 1 else a.strides[-1],
        b_depth_step=0 if depth == 1 else b.strides[-2],
        b_column_step=1 if columns == 1 else b.strides[-1],
        axes=len(stack),
        sizes=tuple(axis.size for axis in stack),
        a_steps=tuple(axis.steps[0] for axis in stack),
        b_steps=tuple(axis.steps[1] for axis in stack),
        by_table=by_table,
    )


def _describe_lookup(
    axis: int, data: AddressSpan, indices: AddressSpan, flag: AddressSpan, *, shape: Shape
) -> abi.CLookup:
    """Describes a `Gather` of whole rows, which is one along the last axis but one."""
    require(
        data.dtype in (*abi.FLOAT_TYPES, "int8", "uint8")
        and indices.dtype in ("int32", "int64")
        and 0 <= axis == len(data.shape) - 2
    )
    require((flag.dtype, flag.shape) == ("uint32", ()))
    require(shape == (*data.shape[:axis], *indices.shape, data.shape[-1]))
    return abi.CLookup(
        data=data.address,
        indices=indices.address,
        flag=flag.address,
        type=abi.TYPES[data.dtype],
        wide=indices.dtype == "int64",
        count=math.prod(indices.shape),
        index_step=uniform_step(indices.shape, indices.strides, 0),
        length=data.shape[axis],
        table_step=uniform_step(data.shape[:axis], data.strides[:axis], 0),
        row_step=data.strides[axis],
        column_step=data.strides[axis + 1],
    )


def _describe_reduction(main_op: shaders.Reduction, data: AddressSpan, shape: Shape) -> abi.CReduction:
    """Describes a reduction, except for `data`, which the caller sets once it has ordered the axes."""
    require(
        len(set(main_op.axes)) == len(main_op.axes)
        and all(axis in range(len(data.shape)) for axis in main_op.axes)
    )
    require(shape == tuple(1 if axis in main_op.axes else size for axis, size in enumerate(data.shape)))
    all_axes = axes_of(data.shape, [data.strides])
    axes = merge_axes(outermost_first(all_axes[axis] for axis in main_op.axes))
    require(len(axes) <= 2)
    absent = MergedAxis(1, (0,))
    outer, inner = [absent, absent, *axes][-2:]
    return abi.CReduction(
        combine=abi.COMBINATIONS.index(main_op.op),
        runs=outer.size,
        run_step=outer.steps[0],
        length=inner.size,
        step=inner.steps[0],
    )
