"""Merges kernels into their elementwise consumers, so that fewer jobs run and fewer results are stored.

A kernel (see `ir`) stores one expression to a buffer. This compiler pass groups the kernels that the results
need and orders the groups. `emit` then turns each group into one job.
"""

from collections.abc import Callable, Sequence

from gpustack.compiler.ir import MAX_TERMS, Buffer, Kernel
from gpustack.compiler.topological_order import dependencies_first


class FusedGroup:
    """The work of one job: a kernel, and the buffers that it computes inline instead of loading them."""

    __slots__ = ("call", "inlined", "kernel", "size", "target", "when")

    def __init__(self, target: Buffer, kernel: Kernel, when: int) -> None:
        self.when = when  # the cell of the only branch that needs the job, or 0
        self.target = target
        self.kernel = kernel
        self.call = kernel.term.call  # the job's one main op, if it has any
        self.size = kernel.term.size  # an upper bound on its instructions
        self.inlined: list[Buffer] = []  # the latest first

    @property
    def label(self) -> str:
        """Returns the names of the operators that the job computes, such as "Conv+Relu"."""
        return "+".join(dict.fromkeys(buffer.label for buffer in (*reversed(self.inlined), self.target)))

    def absorb(self, buffer: Buffer) -> bool:
        """Inlines the kernel that fills `buffer` if one shader can hold both, and returns whether it did."""
        term = buffer.kernels[0].term
        if (
            len(buffer.kernels) > 1
            or buffer.kernels[0].when
            or term.shape != self.kernel.term.shape
            or (term.call and self.call)
            or self.size + term.size > MAX_TERMS
        ):
            return False
        self.call = self.call or term.call
        self.size += term.size
        self.inlined.append(buffer)
        return True


def fuse(results: Sequence[Buffer], branches: Callable[[int], list[int]] | None = None) -> list[FusedGroup]:
    """Returns the groups that compute `results`, in the order in which they must run.

    It works backward from the results, so that a value used twice is still inlined if both uses end up in one
    job. It also finds the innermost branch in which all uses of a buffer lie, since no other run needs it.
    `branches` is `Assumptions.branches`.
    """
    # Maps a buffer to the one group that reads it, element for element, or to None if it has to be stored.
    reader: dict[Buffer, FusedGroup | None] = dict.fromkeys(results)
    groups: list[FusedGroup] = []
    needed_in = dict.fromkeys(results, 0)

    def register_reads(kernel: Kernel, group: FusedGroup) -> None:
        term = kernel.term
        for source in kernel.reads:
            other = needed_in.setdefault(source, group.when)
            if branches and other != group.when:
                needed_in[source] = next(outer for outer in branches(other) if outer in branches(group.when))
        for tensor in term.loads:
            only_reader = reader.get(tensor.buffer, group) is group
            elementwise = tensor.shape == term.shape and tensor.as_written
            reader[tensor.buffer] = group if only_reader and elementwise else None
        for tensor in term.call.operands if term.call else ():
            reader[tensor.buffer] = None

    for buffer in reversed(list(dependencies_first(results, Buffer.sources))):
        if not buffer.kernels:
            continue
        consumer = reader[buffer]
        if consumer and consumer.absorb(buffer):
            register_reads(buffer.kernels[0], consumer)
            continue
        for kernel in reversed(buffer.kernels):
            groups.append(
                FusedGroup(buffer, kernel, kernel.when or (0 if buffer.known else needed_in[buffer]))
            )
            register_reads(kernel, groups[-1])
    return groups[::-1]
