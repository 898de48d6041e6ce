"""Describes a shader's head to the C. Its memory safety rests on the checks of shapes here."""

import contextlib
import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

from gpuspec import shaders
from gpuspec.filter_packing import FILTER_TRANSFORMS, PANEL, packed_shape
from gpuspec.shaders import Geometry, Shape
from simgpu.engine.cpu import abi
from simgpu.engine.cpu.address_spans import AddressSpan, Unplanned, axes_of, even_step, merged, require

_MAX_SETTING = 1 << 16  # of a window's stride, dilation or padding
_MAX_TAPS = 1 << 16
_MAX_DEPTH = 1 << 20  # of a product's sums; scratch grows with it


class MainOpPlan(NamedTuple):
    kind: abi.CKind
    fields: ctypes.Structure
    column_axis: int | None  # None leaves the order of the results to the caller


def describe(main_op: shaders.MainOp, operands: Sequence[AddressSpan], shape: Shape) -> MainOpPlan:
    """`shape` is the result's."""
    if isinstance(main_op, shaders.Gather):
        return MainOpPlan(abi.CKind.LOOKUP, _lookup(main_op.axis, *operands, shape=shape), len(shape) - 1)
    require(all(operand.dtype == "float32" for operand in operands))
    match main_op, operands:
        case shaders.Convolution(packed=True), [images, filters]:
            return MainOpPlan(abi.CKind.CONVOLUTION, _convolution(main_op, images, filters, shape), 1)
        case shaders.Convolution(), [images, filters]:
            with contextlib.suppress(Unplanned):
                return MainOpPlan(abi.CKind.WINDOW, _depthwise(main_op, images, filters, shape), 1)
            return MainOpPlan(abi.CKind.CORRELATION, _correlation(main_op, images, filters, shape), 1)
        case shaders.Window(), [images]:
            window = abi.CWindow(_images(images, main_op.geometry, shape), abi.COMBINATIONS.index(main_op.op))
            require(images.shape[1] == shape[1])
            return MainOpPlan(abi.CKind.WINDOW, window, 1)
        case shaders.MatrixProduct(), [a, b]:
            return MainOpPlan(abi.CKind.PRODUCT, _product(main_op, a, b, shape), len(shape) - 1)
        case shaders.Reduction(op="sum" | "max" | "min"), [data]:
            return MainOpPlan(abi.CKind.REDUCTION, _reduction(main_op, data, shape), None)
    raise Unplanned


def describe_packing(main_op: shaders.Pack, filters: AddressSpan, result: AddressSpan) -> abi.CPacking:
    require(filters.dtype == result.dtype == "float32" and len(filters.shape) >= 2)
    panels = _panels(result, filters.shape, main_op)
    tap_step = even_step(filters.shape[2:], filters.strides[2:], 0)
    taps, transform = math.prod(filters.shape[2:]), FILTER_TRANSFORMS.get(main_op.tile, ())
    return abi.CPacking(
        filters.address, filters.shape[1], taps, *filters.strides[:2], tap_step, transform, panels
    )


def _images(images: AddressSpan, geometry: Geometry, shape: Shape, most_taps: int = _MAX_TAPS) -> abi.CImages:
    rank = len(shape) - 2
    settings = (geometry.size, geometry.strides, geometry.dilations, geometry.pads_before)
    require(1 <= rank <= abi.SPATIAL and len(images.shape) == len(shape) and images.shape[0] == shape[0])
    for values, least in zip(settings, (1, 1, 1, 0), strict=True):
        require(len(values) == rank and all(least <= value <= _MAX_SETTING for value in values))
    require(math.prod(geometry.size) <= most_taps)
    axes = map(abi.CAxis, images.shape[2:], images.strides[2:], shape[2:], *settings)
    absent = [abi.CAxis(1, 0, 1, 1, 1, 1, 0)] * (abi.SPATIAL - rank)
    channel_step = images.strides[1] if images.shape[1] > 1 else 1
    return abi.CImages(
        images.address, shape[0], images.strides[0], images.shape[1], channel_step, (*absent, *axes)
    )


def _panels(packed: AddressSpan, filters: Shape, main_op: shaders.Pack | shaders.Convolution) -> abi.CPanels:
    groups, tile, keeps_taps = main_op.groups, main_op.tile, main_op.keeps_taps
    try:
        require(packed.shape == packed_shape(filters, groups, tile, keeps_taps))
    except ValueError:
        raise Unplanned from None
    dense = len(packed.shape) - 2 if tile else 2
    require(even_step(packed.shape[dense:], packed.strides[dense:], 1) == 1)
    position_step = even_step(packed.shape[2:dense], packed.strides[2:dense], 0)
    return abi.CPanels(
        packed.address, groups, filters[0] // groups, tile, keeps_taps, *packed.strides[:2], position_step
    )


def _convolution(
    main_op: shaders.Convolution, images: AddressSpan, filters: AddressSpan, shape: Shape
) -> abi.CConvolution:
    geometry, described = main_op.geometry, _images(images, main_op.geometry, shape)
    require(main_op.groups > 0 and described.channels % main_op.groups == 0)
    plain = (shape[1], described.channels // main_op.groups, *geometry.size)
    require(math.prod(plain[1:]) <= _MAX_DEPTH)
    if main_op.tile:
        require(geometry.strides == geometry.dilations == (1, 1))
        require(described.channel_step == 1 and plain[1] >= PANEL)
    return abi.CConvolution(described, _panels(filters, plain, main_op))


def _correlation(
    main_op: shaders.Convolution, images: AddressSpan, filters: AddressSpan, shape: Shape
) -> abi.CCorrelation:
    described = _images(images, main_op.geometry, shape, most_taps=1 << 30)  # it keeps no window in scratch
    require(main_op.geometry.is_wide(shape[2:]))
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


def _depthwise(
    main_op: shaders.Convolution, images: AddressSpan, filters: AddressSpan, shape: Shape
) -> abi.CWindow:
    described = _images(images, main_op.geometry, shape)
    require(
        main_op.groups == described.channels == shape[1]
        and filters.shape == (shape[1], 1, *main_op.geometry.size)
    )
    require(even_step((*filters.shape[1:], shape[1]), (*filters.strides[1:], filters.strides[0]), 1) == 1)
    return abi.CWindow(described, abi.COMBINATIONS.index("weighted sum"), filters.address)


def _product(main_op: shaders.MatrixProduct, a: AddressSpan, b: AddressSpan, shape: Shape) -> abi.CProduct:
    require(2 <= len(a.shape) <= len(shape) and a.shape[-2] == shape[-2] and a.shape[-1] <= _MAX_DEPTH)
    depth, columns = a.shape[-1], shape[-1]
    if main_op.packed:
        require(b.shape == packed_shape((columns, depth)) and even_step(b.shape, b.strides, 1) == 1)
        b = AddressSpan(b.address, b.dtype, (depth, columns), (0, 0))
    require(2 <= len(b.shape) <= len(shape) and b.shape[-2:] == (depth, columns))

    def stack_strides(matrices: AddressSpan) -> Shape:
        missing = len(shape) - len(matrices.shape)
        require(
            all(size in (1, wanted) for size, wanted in zip(matrices.shape, shape[missing:-2], strict=False))
        )
        return (0,) * missing + matrices.strides[:-2]

    # If all the matrices of `a` meet the same `b`, and lie evenly, they merge with the rows.
    stack = merged(axes_of(shape[:-1], [(*stack_strides(a), a.strides[-2]), (*stack_strides(b), 0)]))
    height, (row_step, _) = stack.pop() if stack and not stack[-1].steps[1] else (1, (0, 0))
    a_depth_step, b_depth_step = (a.strides[-1], b.strides[-2]) if depth > 1 else (1, 0)
    return abi.CProduct(
        *(a.address, b.address, main_op.packed, height, depth, row_step, a_depth_step, b_depth_step),
        *(b.strides[-1] if columns > 1 else 1, len(stack), tuple(axis.size for axis in stack)),
        *(tuple(axis.steps[side] for axis in stack) for side in (0, 1)),
    )


def _lookup(
    axis: int, data: AddressSpan, indices: AddressSpan, flag: AddressSpan, *, shape: Shape
) -> abi.CLookup:
    require(
        data.dtype == "float32" and indices.dtype in ("int32", "int64") and 0 <= axis == len(data.shape) - 2
    )
    require((flag.dtype, flag.shape) == ("uint32", ()))
    require(shape == (*data.shape[:axis], *indices.shape, data.shape[-1]))
    return abi.CLookup(
        *(data.address, indices.address, flag.address, indices.dtype == "int64", math.prod(indices.shape)),
        *(even_step(indices.shape, indices.strides, 0), data.shape[axis]),
        *(even_step(data.shape[:axis], data.strides[:axis], 0), *data.strides[axis:]),
    )


def _reduction(main_op: shaders.Reduction, data: AddressSpan, shape: Shape) -> abi.CReduction:
    """The caller fills in `data`, once it has put the results in order."""
    require(
        len(set(main_op.axes)) == len(main_op.axes)
        and all(axis in range(len(data.shape)) for axis in main_op.axes)
    )
    require(shape == tuple(1 if axis in main_op.axes else size for axis, size in enumerate(data.shape)))
    every = axes_of(data.shape, [data.strides])
    axes = merged(sorted((every[axis] for axis in main_op.axes), key=lambda axis: -abs(axis.steps[0])))
    require(len(axes) <= 2)
    (runs, (run_step,)), (length, (step,)) = [(1, (0,)), (1, (0,)), *axes][-2:]
    return abi.CReduction(abi.CView(), abi.COMBINATIONS.index(main_op.op), runs, run_step, length, step)
