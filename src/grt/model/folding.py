"""Computes, on the host, the tensors that do not depend on the model's inputs.

They are lowered like any others, and their shaders run on the GPU's own engine.
"""

import numpy as np

from gpuspec.faults import Code, Fault
from gpustack.compiler.emit import schedule
from gpustack.compiler.ir import BAD_INDEX, Buffer, Tensor, copy, placeholder
from grt.errors import InputError
from grt.model.constants import Constant
from grt.tensors import Array
from simgpu import engine


class Folder:
    def __init__(self) -> None:
        self._constants: dict[Buffer, Constant] = {}

    def add(self, constant: Constant) -> Tensor:
        tensor = placeholder(constant.dtype, constant.shape, known=True)
        self._constants[tensor.buffer] = constant
        return tensor

    def evaluate(self, tensor: Tensor, title: str) -> Array:
        """The contents of a known tensor, little-endian and in C order. `title` names it in errors."""
        dtype = np.dtype(tensor.dtype).newbyteorder("<")
        if not tensor.count:
            return np.empty(tensor.shape, dtype)
        result = tensor.buffer if tensor.whole else copy(tensor).buffer
        try:
            contents = self._compute(result, title) if result.kernels else self._fetch(result)
        except (Fault, MemoryError) as error:
            if isinstance(error, Fault) and error.code != Code.OUT_OF_MEMORY:
                raise
            raise InputError(f"there is not enough memory to compute {title}") from None
        return np.frombuffer(contents, dtype).reshape(tensor.shape)

    def _compute(self, result: Buffer, title: str) -> memoryview:
        steps = schedule([result], gpu_id=0, cores=1)
        last_step = {buffer: step for step in steps for buffer in step.buffers}
        flag = memoryview(bytearray(BAD_INDEX.buffer.size))
        memory = {BAD_INDEX.buffer: flag}
        for step in steps:
            memory |= {buffer: self._fetch(buffer) for buffer in step.buffers if buffer not in memory}
            engine.run(step.shader, [memory[buffer] for buffer in step.buffers])
            for buffer in step.buffers:
                if last_step[buffer] is step and buffer is not result:
                    del memory[buffer]
        if any(flag):
            raise InputError(f"an index is out of range in the constants that make {title}")
        return memory[result]

    def _fetch(self, buffer: Buffer) -> memoryview:
        """A stored tensor's bytes, or room for a computed one."""
        if buffer.kernels:
            return np.empty(buffer.size, np.uint8).data
        return self._constants[buffer].read().reshape(-1).view(np.uint8).data
