"""The numpy engine: runs a shader on the buffers that its job names."""

import math
from collections.abc import Sequence

import numpy as np

from gpuspec.faults import Code, Fault
from gpuspec.shaders import ITEM_SIZES, Convolution, MatrixProduct, Reduction, Shader, View, Window
from simgpu.engine.elementwise import Array, evaluate
from simgpu.engine.heads import run_head


def run(shader: Shader, buffers: Sequence[memoryview]) -> None:
    """Faults on a malformed shader, but never on data: a dry run computes on zeros."""
    try:
        operands = [_array(view, buffers) for view in shader.operands]
        inputs = [_array(view, buffers) for view in shader.inputs]
        output = _array(shader.output, buffers)
        with np.errstate(all="ignore"):
            head = run_head(shader.head, operands, output.shape) if shader.head else None
            np.copyto(output, evaluate(shader.program, head, inputs, output.shape), casting="no")
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise Fault(Code.BAD_OPERAND) from error
    except MemoryError as error:
        raise Fault(Code.OUT_OF_MEMORY) from error


def operations(shader: Shader) -> int:
    """Roughly how much arithmetic a shader does, for the GPU's virtual clock."""
    per_output = len(shader.program)
    match shader.head:
        case Convolution():
            per_output += 2 * math.prod(shader.operands[1].shape[1:])
        case MatrixProduct():
            per_output += 2 * shader.operands[0].shape[-1]
        case Reduction(axes=axes):
            per_output += math.prod(shader.operands[0].shape[axis] for axis in axes)
        case Window(geometry=geometry):
            per_output += math.prod(geometry.size)
    return per_output * math.prod(shader.output.shape)


def _array(view: View, buffers: Sequence[memoryview]) -> Array:
    item = ITEM_SIZES[view.dtype]
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    reach = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    first = view.offset + sum(step for step in reach if step < 0)
    last = view.offset + sum(step for step in reach if step > 0)
    buffer = buffers[view.buffer]
    if first < 0 or (last + 1) * item > len(buffer):
        raise Fault(Code.ADDRESS_RANGE)
    return np.ndarray(
        view.shape, view.dtype, buffer, view.offset * item, [step * item for step in view.strides]
    )
