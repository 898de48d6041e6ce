"""Turns a shader into a job for the C."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

from gpuspec.shaders import Gather, Instruction, Pack, Shader
from simgpu.engine.cpu import abi
from simgpu.engine.cpu.address_spans import AddressSpan, MergedAxis, axes_of, locate, merged, require
from simgpu.engine.cpu.epilogue import find_shortcut, translate
from simgpu.engine.cpu.main_ops import describe, describe_packing

HEAD_ALONE = (Instruction("head", "float32"),)

_SHORT = 8  # fewer columns leave most of a vector idle


class JobPlan(NamedTuple):
    job: abi.CJob
    referents: object  # all that the job points to, which must live as long


def plan(shader: Shader, buffers: Sequence[memoryview]) -> JobPlan:
    """The views must lie inside their buffers. Raises Unplanned."""
    output = locate(shader.output, buffers)
    require(len(output.shape) <= abi.MAX_AXES and not buffers[shader.output.buffer].readonly)
    operands = [locate(view, buffers) for view in shader.operands] if shader.main_op else []
    if isinstance(shader.main_op, Gather):
        require(len(operands) == 3 and not buffers[shader.operands[2].buffer].readonly)
    if isinstance(shader.main_op, Pack):
        require(shader.program == HEAD_ALONE and len(operands) == 1)
        packing = describe_packing(shader.main_op, operands[0], output)
        return JobPlan(abi.CJob(abi.CKind.PACKING, ctypes.addressof(packing)), (packing, buffers))

    inputs = [locate(view, buffers) for view in shader.inputs]
    require(all(each.shape == output.shape for each in inputs))
    program = translate(
        shader.program, tuple(each.dtype for each in inputs), output.dtype, bool(shader.main_op)
    )
    main_op = describe(shader.main_op, operands, output.shape) if shader.main_op else None
    spans = [output, *inputs, *(operands if main_op and main_op.kind is abi.CKind.REDUCTION else ())]
    rows, column = _arrange(
        axes_of(output.shape, [each.strides for each in spans]), main_op and main_op.column_axis
    )
    rows = rows or [MergedAxis(1, (0,) * len(spans))]
    column = column or MergedAxis(1, (0,) * len(spans))

    def view(number: int, span: AddressSpan) -> abi.CView:
        require(span.dtype in abi.TYPES)
        row_steps = tuple(axis.steps[number] for axis in rows)
        return abi.CView(span.address, abi.TYPES[span.dtype], column.steps[number], row_steps)

    result, *others = (view(*each) for each in enumerate(spans))
    if main_op and main_op.kind is abi.CKind.REDUCTION:
        main_op.fields.data = others.pop()
    views, sizes = (abi.CView * len(others))(*others), tuple(axis.size for axis in rows)
    tail = abi.CEpilogue(
        math.prod(sizes), column.size, len(rows), sizes, result, views, len(program.code), program.code
    )
    if main_op and output.dtype == "float32" and result.column_step == 1:
        tail.shortcut = find_shortcut(program, views)
    job = abi.CJob(main_op.kind, ctypes.addressof(main_op.fields), tail) if main_op else abi.CJob(tail=tail)
    return JobPlan(job, (main_op, program, views, buffers))


def _arrange(axes: list[MergedAxis], column_axis: int | None) -> tuple[list[MergedAxis], MergedAxis | None]:
    """The axes of the rows, and that of the columns. If the order is free, it is the output's in memory."""
    if column_axis is not None:
        column = axes.pop(column_axis)
        return merged(axes), column
    axes = merged(sorted(axes, key=lambda axis: -abs(axis.steps[0])))
    if not axes:
        return [], None
    long_enough = [number for number, axis in enumerate(axes) if axis.size >= _SHORT]
    column = axes.pop(long_enough[-1] if long_enough else -1)
    return axes, column
