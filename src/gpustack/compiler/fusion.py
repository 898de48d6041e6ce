"""Orders the kernels that the results need, and merges producers into their elementwise consumers."""

from collections.abc import Sequence

from gpustack.compiler.ir import MAX_TERMS, Buffer, Kernel, dependencies_first


class Group:
    """One job: a kernel, and the buffers that it computes on the way instead of loading them."""

    __slots__ = ("call", "inlined", "kernel", "size", "target")

    def __init__(self, target: Buffer, kernel: Kernel) -> None:
        self.target, self.kernel = target, kernel
        self.call, self.size = kernel.term.call, kernel.term.size
        self.inlined: list[Buffer] = []  # the latest first

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys(buffer.label for buffer in (*reversed(self.inlined), self.target)))

    def absorb(self, buffer: Buffer) -> bool:
        term = buffer.kernels[0].term
        if (
            len(buffer.kernels) > 1
            or term.shape != self.kernel.term.shape
            or (term.call and self.call)
            or self.size + term.size > MAX_TERMS
        ):
            return False
        self.call = self.call or term.call
        self.size += term.size
        self.inlined.append(buffer)
        return True


def fuse(results: Sequence[Buffer]) -> list[Group]:
    """Works backward, so that a value used twice is still inlined if both uses end up in one job."""
    # The one group that reads a buffer, element for element; None if the buffer has to be stored.
    reader: dict[Buffer, Group | None] = dict.fromkeys(results)
    groups: list[Group] = []

    def note_reads(kernel: Kernel, group: Group) -> None:
        term = kernel.term
        for tensor in term.loads:
            alone = reader.get(tensor.buffer, group) is group
            in_step = tensor.shape == term.shape and tensor.as_written
            reader[tensor.buffer] = group if alone and in_step else None
        for tensor in term.call.operands if term.call else ():
            reader[tensor.buffer] = None

    for buffer in reversed(list(dependencies_first(results, Buffer.sources))):
        if not buffer.kernels:
            continue
        consumer = reader[buffer]
        if consumer and consumer.absorb(buffer):
            note_reads(buffer.kernels[0], consumer)
            continue
        for kernel in reversed(buffer.kernels):
            groups.append(Group(buffer, kernel))
            note_reads(kernel, groups[-1])
    return groups[::-1]
