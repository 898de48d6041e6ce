"""Turns fused kernels into shaders."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from gpuspec.shaders import Instruction, Shader, Shape, View
from gpustack.compiler.fusion import Group, fuse
from gpustack.compiler.ir import BAD_INDEX, Buffer, Tensor, Term
from gpustack.compiler.views import broadcast_strides


class UnplacedJob(NamedTuple):
    """A job whose buffers have no place yet. It writes to the first."""

    label: str
    shader: Shader
    buffers: tuple[Buffer, ...]


def schedule(results: Sequence[Buffer], gpu_id: int, cores: int) -> list[UnplacedJob]:
    """The steps that fill the given buffers, in order."""
    return [_Emitter(group).step(gpu_id, cores) for group in fuse(results)]


def split_off_setup(
    steps: Sequence[UnplacedJob], results: Sequence[Buffer]
) -> tuple[list[UnplacedJob], list[UnplacedJob]]:
    """The steps that depend only on the weights, and the rest. Bad indices are flagged in each inference."""
    each_time = {BAD_INDEX.buffer, *results}
    setup: list[UnplacedJob] = []
    rest: list[UnplacedJob] = []
    for target, group in itertools.groupby(steps, key=lambda step: step.buffers[0]):
        filling = list(group)
        if target.known and all(each_time.isdisjoint(step.buffers) for step in filling):
            setup += filling
        else:
            rest += filling
            each_time.add(target)
    return setup, rest


class _Emitter:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._shape = group.kernel.term.shape
        self._buffers = {group.target: 0}
        self._inputs: dict[View, int] = {}
        self._program: list[Instruction] = []
        self._numbers: dict[Term | Instruction, int] = {}

    def step(self, gpu_id: int, cores: int) -> UnplacedJob:
        kernel, call = self._group.kernel, self._group.call
        operands = tuple(self._view(each, each.shape) for each in call.operands) if call else ()
        self._number(kernel.term)
        output = View(0, kernel.term.dtype, kernel.offset, self._shape, kernel.strides)
        main_op = call.main_op if call else None
        shader = Shader(gpu_id, cores, main_op, operands, tuple(self._inputs), tuple(self._program), output)
        return UnplacedJob(self._group.label, shader, tuple(self._buffers))

    def _view(self, tensor: Tensor, shape: Shape) -> View:
        # An empty view is never fetched, and its buffer may have no address.
        entry = 0 if 0 in shape else self._buffers.setdefault(tensor.buffer, len(self._buffers))
        return View(entry, tensor.dtype, tensor.offset, shape, broadcast_strides(tensor, shape))

    def _number(self, term: Term) -> int:
        """Emits a term, once, and returns the number of its value."""
        if term not in self._numbers:
            self._numbers[term] = self._load(term.loads[0]) if term.op == "load" else self._compute(term)
        return self._numbers[term]

    def _load(self, tensor: Tensor) -> int:
        if tensor.buffer in self._group.inlined:
            return self._number(tensor.buffer.kernels[0].term)
        view = self._inputs.setdefault(self._view(tensor, self._shape), len(self._inputs))
        load = Instruction("load", tensor.dtype, (), view)
        if load not in self._numbers:
            self._numbers[load] = self._append(load)
        return self._numbers[load]

    def _compute(self, term: Term) -> int:
        # An index term counts its axis from the end, which broadcasting leaves in place.
        immediate = term.immediate + len(self._shape) if term.op == "index" else term.immediate
        return self._append(Instruction(term.op, term.dtype, tuple(map(self._number, term.args)), immediate))

    def _append(self, instruction: Instruction) -> int:
        self._program.append(instruction)
        return len(self._program) - 1
