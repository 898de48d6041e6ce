"""Translates ONNX nodes, one at a time, into the compiler's intermediate representation.

Each node goes to its operator's function in the table of operators. The recorder uses this to compile a
skeleton, and the host uses the same code to infer shapes.
"""

from collections.abc import Mapping, Sequence

from gpustack.compiler.call import Argument, Call
from gpustack.compiler.ir import Buffer, Tensor, Value, dependencies_first, stored
from gpustack.compiler.operators import OPERATORS
from gpustack.skeleton import Attribute, SkeletonTooLarge, UnsupportedOperator

MAX_KERNELS = 200_000  # before fusion


class Lowerer:
    """Lowers the nodes of one model, and refuses it once they need too many kernels."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._kernels = 0
        self.stored_bytes = 0  # what the results would take with no fusion and no reuse

    def lower(
        self,
        op: str,
        inputs: Sequence[Argument],
        attributes: Mapping[str, Attribute],
        outputs: int,
        opset: int | None = None,
    ) -> list[Tensor]:
        """Returns the node's first `outputs` results, and labels the buffers that it creates with `op`.

        `opset` overrides the model's for this node. Raises SkeletonError if the node is invalid or
        unsupported.
        """
        if op not in OPERATORS:
            raise UnsupportedOperator("the operator is not supported")
        call = Call(opset or self._opset, inputs, attributes, outputs)
        made = OPERATORS[op].lowering(call)
        call.finish()
        values = [made] if isinstance(made, Value) else made
        if outputs > len(values):
            raise UnsupportedOperator(f"output {len(values)} is not supported")
        results = [stored(value) for value in values[:outputs]]
        for buffer in dependencies_first(
            _unlabelled([result.buffer for result in results]), _unlabelled_sources
        ):
            buffer.label = buffer.role or op
            self._kernels += len(buffer.kernels)
            self.stored_bytes += buffer.size
        if self._kernels > MAX_KERNELS:
            raise SkeletonTooLarge(f"the model exceeds the limit of {MAX_KERNELS:,} kernels at this node")
        return results


def _unlabelled(buffers: list[Buffer]) -> list[Buffer]:
    return [buffer for buffer in buffers if buffer.kernels and not buffer.label]


def _unlabelled_sources(buffer: Buffer) -> list[Buffer]:
    return _unlabelled(buffer.sources())
