"""Turns each group of fused kernels into a job with a shader.

This compiler pass comes after fusion and before memory planning. A shader is an optional main op, such as a
convolution, followed by an elementwise epilogue. The host also runs this pass, to fold constants.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuspec.shaders import Instruction, Shader, Shape, View
from gpuspec.size_formulas import varying_sizes
from gpustack.compiler.fusion import FusedGroup, fuse
from gpustack.compiler.ir import BAD_INDEX, SIZE_TABLE, Buffer, Tensor, Term
from gpustack.compiler.views import broadcast_strides


class UnplacedJob(NamedTuple):
    """A job whose buffers have no place in GPU memory yet. It writes to the first buffer."""

    label: str
    shader: Shader
    buffers: tuple[Buffer, ...]


def schedule(
    results: Sequence[Buffer], gpu_id: int, cores: int, branches: Callable[[int], list[int]] | None = None
) -> list[UnplacedJob]:
    """Returns the jobs that fill the given buffers, one after another, in the order in which they must run.

    `branches` is as for `fuse`, and must be given if any size varies.
    """
    jobs = [_Emitter(group).emit_job(gpu_id, cores) for group in fuse(results, branches)]
    return list(map(_with_size_table, jobs)) if branches else jobs


def _with_size_table(job: UnplacedJob) -> UnplacedJob:
    """Gives the size table to a job that needs it."""
    shader, buffers = job.shader, job.buffers
    if buffers[0].is_table:
        return job._replace(shader=replace(shader, table=0))
    if not (shader.when or varying_sizes(shader)):
        return job
    return UnplacedJob(job.label, replace(shader, table=len(buffers)), (*buffers, SIZE_TABLE))


def split_off_setup(
    jobs: Sequence[UnplacedJob], results: Sequence[Buffer]
) -> tuple[list[UnplacedJob], list[UnplacedJob]]:
    """Separates the set-up jobs, which depend only on the weights, from those that run in each inference.

    A job that writes an output or can flag a bad index always runs in each inference.
    """
    inference_buffers = {BAD_INDEX.buffer, *results}
    setup: list[UnplacedJob] = []
    inference: list[UnplacedJob] = []
    for target, group in itertools.groupby(jobs, key=lambda job: job.buffers[0]):
        filling = list(group)
        if target.known and all(inference_buffers.isdisjoint(job.buffers) for job in filling):
            setup += filling
        else:
            inference += filling
            inference_buffers.add(target)
    return setup, inference


class _Emitter:
    """Builds the shader and the buffer table for one group."""

    def __init__(self, group: FusedGroup) -> None:
        self._group = group
        self._shape = group.kernel.term.shape
        self._buffers = {group.target: 0}
        self._inputs: dict[View, int] = {}
        self._epilogue: list[Instruction] = []
        self._numbers: dict[Term | Instruction, int] = {}

    def emit_job(self, gpu_id: int, cores: int) -> UnplacedJob:
        kernel = self._group.kernel
        call = self._group.call
        operands = tuple(self._view(operand, operand.shape) for operand in call.operands) if call else ()
        self._emit_term(kernel.term)
        output = View(0, kernel.term.dtype, kernel.offset, self._shape, kernel.strides)
        main_op = call.main_op if call else None
        inputs, epilogue = tuple(self._inputs), tuple(self._epilogue)
        shader = Shader(gpu_id, cores, main_op, operands, inputs, epilogue, output, when=self._group.when)
        return UnplacedJob(self._group.label, shader, tuple(self._buffers))

    def _view(self, tensor: Tensor, shape: Shape) -> View:
        """Returns the shader's view of a tensor, broadcast to `shape`, and adds its buffer to the table."""
        # An empty view is never fetched, and its buffer may have no address.
        entry = 0 if 0 in shape else self._buffers.setdefault(tensor.buffer, len(self._buffers))
        return View(entry, tensor.dtype, tensor.offset, shape, broadcast_strides(tensor, shape))

    def _emit_term(self, term: Term) -> int:
        """Emits a term, only once, and returns the number of the instruction that yields it."""
        if term not in self._numbers:
            self._numbers[term] = (
                self._emit_load(term.loads[0]) if term.op == "load" else self._emit_operation(term)
            )
        return self._numbers[term]

    def _emit_load(self, tensor: Tensor) -> int:
        if tensor.buffer in self._group.inlined:
            return self._emit_term(tensor.buffer.kernels[0].term)
        view = self._inputs.setdefault(self._view(tensor, self._shape), len(self._inputs))
        load = Instruction("load", tensor.dtype, (), view)
        if load not in self._numbers:
            self._numbers[load] = self._append(load)
        return self._numbers[load]

    def _emit_operation(self, term: Term) -> int:
        # An index term counts its axis from the end, which broadcasting leaves in place.
        immediate = term.immediate + len(self._shape) if term.op == "index" else term.immediate
        return self._append(
            Instruction(term.op, term.dtype, tuple(map(self._emit_term, term.args)), immediate)
        )

    def _append(self, instruction: Instruction) -> int:
        self._epilogue.append(instruction)
        return len(self._epilogue) - 1
