"""Translates ONNX nodes, one at a time, into the compiler's intermediate representation.

Each node goes to its operator's function in the table of operators. The recorder uses this to compile a
skeleton, and the host uses the same code to infer shapes.
"""

import contextlib
from collections.abc import Mapping, Sequence

from gpuspec.size_formulas import map_sizes, varying_sizes
from gpuspec.size_table import FIRST_SIZE
from gpuspec.sizes import Cell, SizeVaries, last_cell, only_atom, size_in
from gpustack.compiler.assumptions import ALWAYS, Assumptions, SizesUnified, not_negative
from gpustack.compiler.call import Argument, Call
from gpustack.compiler.ir import Buffer, Tensor, Value, placeholder, stored
from gpustack.compiler.operators import OPERATORS
from gpustack.compiler.table import OWN_OPERATORS
from gpustack.compiler.topological_order import dependencies_first
from gpustack.skeleton import (
    Attribute,
    NeedsFixedSize,
    SkeletonError,
    SkeletonTooLarge,
    TensorSlot,
    UnsupportedOperator,
)

MAX_KERNELS = 200_000  # before fusion
DEFINE_SIZE = "DefineSize"  # the operator that writes the int64 scalar, its input, to the next cell


class Lowerer:
    """Lowers the nodes of one model, and refuses it once they need too many kernels.

    The host `folds` the nodes that read only weights. One that it leaves in a skeleton widens a weight, so
    it runs in each inference, and the set-up keeps no wide copy.
    """

    def __init__(self, opset: int, folds: bool = False) -> None:
        self._opset = opset
        self._folds = folds
        self._kernels = 0
        self.stored_bytes = 0  # what the results would take with no fusion and no reuse
        self.assumptions = Assumptions()
        self.cells: list[Cell] = []  # those that have a value so far, in the order of their numbers
        self.written_cells: dict[int, Tensor] = {}  # what each cell that is not an input's is written from

    @property
    def next_cell(self) -> int:
        return FIRST_SIZE + len(self.cells)

    def input(self, slot: TensorSlot) -> Tensor:
        """Returns an input of the model. Each size that varies is a cell: an earlier input's, or the next."""
        for size in varying_sizes(slot):
            cell = only_atom(size)
            if not isinstance(cell, Cell) or cell.number > self.next_cell or cell.low < 0 or cell.pool:
                raise SkeletonError("an input's size must be a number or a range")
            if cell.number == self.next_cell:
                self.cells.append(cell)
        return placeholder(slot.dtype, slot.shape, known=False)

    def define_size(self, cell: Cell, value: Tensor, number: int, branch: int) -> int:
        """Has a job write `value` to `cell` and check its range. Returns the size that the cell holds."""
        if cell.number != self.next_cell or (value.dtype, value.shape) != ("int64", ()):
            raise SkeletonError("it must write an int64 scalar to the next cell")
        with self.assumptions.lowering(number, branch):
            self.assumptions.check(size_in(cell), cell.low, cell.high)
        self.cells.append(cell)
        self.written_cells[cell.number] = value
        self.assumptions.outer_branch[cell.number] = branch
        return size_in(cell)

    def lower(
        self,
        op: str,
        inputs: Sequence[Argument],
        attributes: Mapping[str, Attribute],
        outputs: int,
        opset: int | None = None,
        number: int = 0,
        branch: int = ALWAYS,
    ) -> list[Tensor]:
        """Returns the node's first `outputs` results, and labels the buffers that it creates with `op`.

        `opset` overrides the model's for this node. Its checks of sizes report `number` if they fail, and
        apply only in `branch`. Raises SkeletonError if the node is invalid or unsupported.
        """
        if op not in OPERATORS and op not in OWN_OPERATORS:
            raise UnsupportedOperator("the operator is not supported")
        opset = opset or self._opset
        tensors = [argument for argument in inputs if isinstance(argument, Tensor)]
        on_weights = not self._folds and bool(tensors) and all(tensor.known for tensor in tensors)
        if not self.cells:
            return self._lower(op, Call(opset, inputs, attributes, outputs), on_weights)
        try:
            with self.assumptions.lowering(number, branch):
                while True:  # Each round removes an atom from the formulas.
                    with contextlib.suppress(SizesUnified):
                        simplified = [self._simplify(argument) for argument in inputs]
                        return self._lower(op, Call(opset, simplified, attributes, outputs), on_weights)
        except SizeVaries as error:
            raise NeedsFixedSize(str(error)) from None

    def _simplify(self, argument: Argument) -> Argument:
        simplify = self.assumptions.simplify
        if not isinstance(argument, Tensor):
            if last_cell(*varying_sizes(argument)) >= self.next_cell:
                raise SkeletonError("it uses a size before that is defined")
            return map_sizes(argument, simplify)
        if not argument.varies:
            return argument
        shape, strides, offset = map_sizes((argument.shape, argument.strides, argument.offset), simplify)
        return Tensor(argument.buffer, argument.dtype, shape, strides, offset)

    def _lower(self, op: str, call: Call, on_weights: bool) -> list[Tensor]:
        made = (OPERATORS.get(op) or OWN_OPERATORS[op]).lowering(call)
        call.finish()
        values = [made] if isinstance(made, Value) else made
        if call.outputs > len(values):
            raise UnsupportedOperator(f"output {len(values)} is not supported")
        results = [stored(value) for value in values[: call.outputs]]
        created = list(
            dependencies_first(_unlabelled([result.buffer for result in results]), _unlabelled_sources)
        )
        if on_weights:
            for buffer in created:
                buffer.known = False
        if self.cells:
            self._follow_varying_sizes(created, results)
        for buffer in created:
            buffer.label = buffer.role or op
            self._kernels += len(buffer.kernels)
            self.stored_bytes += buffer.size
        if self._kernels > MAX_KERNELS:
            raise SkeletonTooLarge(f"the model exceeds the limit of {MAX_KERNELS:,} kernels at this node")
        return results

    def _follow_varying_sizes(self, created: Sequence[Buffer], results: Sequence[Tensor]) -> None:
        """Assumes that no size is negative, and marks what depends on a cell as unknown before the run."""
        shapes = [result.shape for result in results]
        for buffer in created:
            if buffer.known and not all(source.known for source in buffer.sources()):
                buffer.known = False
            for kernel in buffer.kernels:
                if kernel.when and kernel.when not in self.written_cells:
                    raise SkeletonError("it names a branch that is not defined")
                if kernel.when or kernel.varies:
                    buffer.known = False
                if not kernel.when:
                    shapes.append(kernel.term.shape)
        if not all(map(not_negative, shapes)):
            raise SkeletonError("a size of its result is negative")


def _unlabelled(buffers: list[Buffer]) -> list[Buffer]:
    return [buffer for buffer in buffers if buffer.kernels and not buffer.label]


def _unlabelled_sources(buffer: Buffer) -> list[Buffer]:
    return _unlabelled(buffer.sources())
