"""The numpy engine. It defines what a shader means, and runs whatever another engine leaves to it."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gpuspec.faults import ExceptionCode, Fault
from gpuspec.shaders import ITEM_SIZES, Shader, View
from simgpu.engine import Engine, JobBuffer, Kernel, check_views
from simgpu.engine.reference.elementwise import Array, evaluate
from simgpu.engine.reference.main_ops import run_head


class NumpyEngine(Engine):
    def prepare(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
        return bind(shader, [buffer.data for buffer in buffers])


def bind(shader: Shader, buffers: Sequence[memoryview]) -> Kernel:
    check_views(shader, buffers)
    try:
        operands = [_array(view, buffers) for view in shader.operands]
        inputs = [_array(view, buffers) for view in shader.inputs]
        return partial(_run, shader, operands, inputs, _array(shader.output, buffers))
    except (ValueError, ArithmeticError) as error:
        raise Fault(ExceptionCode.BAD_OPERAND) from error


def _run(shader: Shader, operands: Sequence[Array], inputs: Sequence[Array], output: Array) -> None:
    try:
        with np.errstate(all="ignore"):
            main_op = run_head(shader.main_op, operands, output.shape) if shader.main_op else None
            np.copyto(output, evaluate(shader.program, main_op, inputs, output.shape), casting="no")
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise Fault(ExceptionCode.BAD_OPERAND) from error
    except MemoryError as error:
        raise Fault(ExceptionCode.OUT_OF_MEMORY) from error


def _array(view: View, buffers: Sequence[memoryview]) -> Array:
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    item = ITEM_SIZES[view.dtype]
    strides = [step * item for step in view.strides]
    return np.ndarray(view.shape, view.dtype, buffers[view.buffer], view.offset * item, strides)
