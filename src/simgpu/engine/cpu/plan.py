"""The cpu engine's planner, which turns a shader and its buffers into a job that the C can run.

A shader is an optional main op and an elementwise epilogue. `main_ops` describes the first, and `epilogue`
translates the second. This module joins them, and arranges the result's axes as the rows and columns that
every kernel works on (see `kernels/job.h`).
"""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from gpuspec.shaders import (
    Gather,
    Indexing,
    Instruction,
    IntegerProduct,
    Pack,
    Reduction,
    Sample,
    Scatter,
    Shader,
)
from gpuspec.sizes import exceeds, varies
from simgpu.engine.cpu import abi, sampling, scatter
from simgpu.engine.cpu.address_spans import (
    AddressSpan,
    MergedAxis,
    UnsupportedInC,
    axes_of,
    locate,
    merge_axes,
    outermost_first,
    require,
    require_inside,
)
from simgpu.engine.cpu.epilogue import Epilogue, find_fast_path, translate
from simgpu.engine.cpu.main_ops import describe, describe_packing
from simgpu.engine.cpu.template import Template
from simgpu.engine.cpu.wide_program import WideProgram, translate_wide

MAIN_OP_ONLY = (Instruction("head", "float32"),)  # the epilogue that just stores the main op's result

_MIN_COLUMNS = 8  # fewer columns leave most of a vector idle
_CACHED_ELEMENTS = 4096  # so few that the order in which they are visited does not matter


class JobPlan(NamedTuple):
    """A job for the C. It holds raw pointers, so it is valid only while this tuple lives."""

    job: abi.CJob
    structures: tuple[object, ...]  # the others that hold its sizes: its main op's, and its inputs' views
    program: Epilogue | None
    buffers: Sequence[memoryview]


def plan(shader: Shader, buffers: Sequence[memoryview]) -> JobPlan:
    """Returns the shader's job, or raises `UnsupportedInC`. The views must lie inside their buffers."""
    output = locate(shader.output, buffers)
    require(len(output.shape) <= abi.MAX_AXES and not buffers[shader.output.buffer].readonly)
    operands = [locate(view, buffers) for view in shader.operands] if shader.main_op else []
    if isinstance(shader.main_op, Indexing):
        require(len(operands) >= 3 and not buffers[shader.operands[2].buffer].readonly)
    if isinstance(shader.main_op, Pack | Sample | Scatter):
        require(shader.program == (Instruction("head", output.dtype),))
        kind, fields = _describe_without_epilogue(shader.main_op, operands, output)
        return JobPlan(abi.CJob(kind, ctypes.addressof(fields)), (fields,), None, buffers)

    inputs = [locate(view, buffers) for view in shader.inputs]
    require(all(span.shape == output.shape for span in inputs))
    input_types = tuple(span.dtype for span in inputs)
    head = "int32" if isinstance(shader.main_op, IntegerProduct) else "float32" if shader.main_op else None
    if isinstance(shader.main_op, Gather) and operands[0].dtype in ("int8", "uint8"):
        head = operands[0].dtype
    try:
        program = translate(shader.program, input_types, output.dtype, head)
    except UnsupportedInC:
        require(not shader.main_op)
        return _plan_wide(
            translate_wide(shader.program, input_types, output.dtype, len(output.shape)),
            output,
            inputs,
            buffers,
        )
    main_op = describe(shader.main_op, operands, output.shape) if shader.main_op else None
    # A reduction's operand is walked along the same rows and columns as the output and the inputs.
    reduced = operands if isinstance(shader.main_op, Reduction) else []
    epilogue, views = _arrange(output, [*inputs, *reduced], main_op.column_axis if main_op else None)
    epilogue.length, epilogue.program = len(program.code), program.code
    if not main_op:
        return JobPlan(abi.CJob(abi.CKind.ELEMENTWISE, None, epilogue), (views,), program, buffers)
    if reduced:
        main_op.fields.data = views[-1]
    if output.dtype == head == "float32" and epilogue.output.column_step == 1:
        epilogue.fast_path = find_fast_path(program, views)
    job = abi.CJob(main_op.kind, ctypes.addressof(main_op.fields), epilogue)
    return JobPlan(job, (views, main_op.fields), program, buffers)


def _describe_without_epilogue(
    main_op: Pack | Sample | Scatter, operands: Sequence[AddressSpan], output: AddressSpan
) -> tuple[abi.CKind, ctypes.Structure]:
    """Returns the kernel and the structure of a main op that writes to the output itself."""
    if isinstance(main_op, Sample):
        return abi.CKind.SAMPLE, sampling.describe(operands, output)
    if isinstance(main_op, Scatter):
        return abi.CKind.SCATTER, scatter.describe(main_op, operands, output)
    require(len(operands) == 1)
    return abi.CKind.PACKING, describe_packing(main_op, operands[0], output)


def _plan_wide(
    program: WideProgram, output: AddressSpan, inputs: Sequence[AddressSpan], buffers: Sequence[memoryview]
) -> JobPlan:
    """Plans a job for `wide.c`. The position along an axis is a view with no data, and one step along it."""
    rank = len(output.shape)
    positions = [
        AddressSpan(0, "int64", output.shape, tuple(int(number == axis) for number in range(rank)))
        for axis in program.index_axes
    ]
    epilogue, views = _arrange(output, [*inputs, *positions], None)
    job = abi.CJob(abi.CKind.WIDE_PROGRAM, ctypes.addressof(program.fields), epilogue)
    return JobPlan(job, (views, program.fields), None, buffers)


def _arrange(
    output: AddressSpan, others: Sequence[AddressSpan], column_axis: int | None
) -> tuple[abi.CEpilogue, ctypes.Array[abi.CView]]:
    """Returns an epilogue with the rows and columns of the results but no program, and the other views."""
    spans = [output, *others]
    rows, column = _split_rows_and_columns(
        axes_of(output.shape, [span.strides for span in spans]), column_axis
    )
    rows = rows or [MergedAxis(1, (0,) * len(spans))]
    column = column or MergedAxis(1, (0,) * len(spans))

    def c_view(number: int, span: AddressSpan) -> abi.CView:
        require(span.dtype in abi.TYPES)
        row_steps = tuple(axis.steps[number] for axis in rows)
        return abi.CView(span.address, abi.TYPES[span.dtype], column.steps[number], row_steps)

    result, *other_views = (c_view(number, span) for number, span in enumerate(spans))
    views = (abi.CView * len(other_views))(*other_views)
    sizes = tuple(axis.size for axis in rows)
    return abi.CEpilogue(math.prod(sizes), column.size, len(rows), sizes, result, views), views


def plan_template(shader: Shader, buffers: Sequence[memoryview]) -> tuple[Template, JobPlan]:
    """Plans a shader whose sizes vary. Raises `UnsupportedInC` or `SizeVaries` if it needs their values."""
    require(not isinstance(shader.main_op, Pack))
    template = Template()
    with template.drafting():
        for view in (*shader.operands, *shader.inputs, shader.output):
            require_inside(view, buffers)
        job_plan = plan(shader, buffers)
    template.find_blanks(job_plan.job, *job_plan.structures)
    if program := job_plan.program:
        template.constants += [
            (instruction, cast(int, step.immediate))
            for instruction, step in zip(program.code, program.steps, strict=True)
            if varies(step.immediate)
        ]
    return template, job_plan


def _split_rows_and_columns(
    axes: list[MergedAxis], column_axis: int | None
) -> tuple[list[MergedAxis], MergedAxis | None]:
    """Returns the axes of the rows, and the axis of the columns, which vectors run along.

    Without a `column_axis`, the axes take the order that they have in the output's memory, and the innermost
    that is long enough gives the columns.
    """
    if column_axis is not None:
        column = axes.pop(column_axis)
        return merge_axes(axes), column
    axes = merge_axes(outermost_first(axes))
    if not axes:
        return [], None
    long_enough = [number for number, axis in enumerate(axes) if exceeds(axis.size, _MIN_COLUMNS - 1)]
    column = axes.pop(long_enough[-1] if long_enough else -1)
    # The epilogue takes several rows at a time only along their last axis, so that should not be the shorter.
    inner = [axis.size for axis in (*axes[-2:], column)]
    if (
        len(inner) == 3
        and not varies(*inner)
        and inner[0] > inner[1]
        and math.prod(inner) <= _CACHED_ELEMENTS
    ):
        axes[-2:] = axes[-1], axes[-2]
    return axes, column
