"""The numpy engine, which is the reference: it defines what a shader means.

A shader is an optional main op (`main_ops`) and then an elementwise epilogue (`elementwise`). The other
engines are tested against this one, and leave to it what they do not support. The host also folds constants
with it.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gpuspec.faults import ExceptionCode, Fault
from gpuspec.shaders import ITEM_SIZES, Shader, View
from simgpu.engine import Engine, JobBuffer, Kernel, check_views
from simgpu.engine.reference.dtypes import numpy_type
from simgpu.engine.reference.elementwise import Array, evaluate
from simgpu.engine.reference.main_ops import run_main_op


class NumpyEngine(Engine):
    """An engine that runs every shader with numpy, in place on the job's buffers."""

    def prepare(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
        return bind(shader, [buffer.data for buffer in buffers])


def bind(shader: Shader, buffers: Sequence[memoryview]) -> Kernel:
    """Returns a function that runs the shader on these buffers.

    A malformed shader raises `Fault`, either now or when the function runs.
    """
    check_views(shader, buffers)
    try:
        operands = [_as_array(view, buffers) for view in shader.operands]
        inputs = [_as_array(view, buffers) for view in shader.inputs]
        return partial(_run, shader, operands, inputs, _as_array(shader.output, buffers))
    except (ValueError, ArithmeticError) as error:
        raise Fault(ExceptionCode.BAD_OPERAND) from error


def _run(shader: Shader, operands: Sequence[Array], inputs: Sequence[Array], output: Array) -> None:
    try:
        with np.errstate(all="ignore"):
            result = run_main_op(shader.main_op, operands, output.shape) if shader.main_op else None
            np.copyto(output, evaluate(shader.program, result, inputs, output.shape), casting="no")
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise Fault(ExceptionCode.BAD_OPERAND) from error
    except MemoryError as error:
        raise Fault(ExceptionCode.OUT_OF_MEMORY) from error


def _as_array(view: View, buffers: Sequence[memoryview]) -> Array:
    """Returns the view as an array that shares its buffer's memory."""
    if 0 in view.shape:
        return np.empty(view.shape, numpy_type(view.dtype))
    item = ITEM_SIZES[view.dtype]
    strides = [step * item for step in view.strides]
    return np.ndarray(view.shape, numpy_type(view.dtype), buffers[view.buffer], view.offset * item, strides)
