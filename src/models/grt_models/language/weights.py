"""Puts a model's weights into its graph in the types in which they are stored, and applies them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from grt_models.language.checkpoint import Checkpoint
from grt_models.language.settings import UnsupportedModel, shown
from grt_models.language.tensors import BLOCK_TYPES, StoredTensor, stacked
from grt_models.onnx_writer import OnnxWriter

QUANTISED_TYPES = ("q8_0", "q4_0")


def block_type(quantise: str | None) -> str | None:
    """Returns ggml's name for the type that the user asked for."""
    if quantise is not None and quantise.lower() not in QUANTISED_TYPES:
        raise UnsupportedModel(
            f"weights can be quantised to {' or '.join(QUANTISED_TYPES)}, not {shown(quantise)}; "
            "for another type, use a GGUF file that has it"
        )
    return quantise and quantise.upper()


class Matrix:
    """A matrix [outputs, inputs], or a table of rows. It is read only when the model is loaded or written."""

    def __init__(self, graph: OnnxWriter, name: str, tensor: StoredTensor, bias: str | None = None) -> None:
        self._g, self._type, self._bias = graph, tensor.type, [bias] if bias else []
        self._name = graph.stored(name, tensor.stored_shape, tensor.dtype, tensor.read)
        self._wide: str | None = None

    def product(self, x: str) -> str:
        """Returns `x` times the matrix's transpose, plus any bias."""
        g = self._g
        if self._type in BLOCK_TYPES:
            y = g("ai.grt.BlockMatMul", x, self._name, type=self._type)
            return g("Add", y, *self._bias) if self._bias else y
        self._wide = self._wide or self._widened(self._name)
        return g("Gemm", x, self._wide, *self._bias, transB=1)

    def look_up(self, indices: str) -> str:
        if self._type in BLOCK_TYPES:
            return self._g("ai.grt.BlockGather", self._name, indices, type=self._type)
        return self._widened(self._g("Gather", self._name, indices))

    def _widened(self, x: str) -> str:
        return x if self._type == "F32" else self._g("Cast", x, to=onnx.TensorProto.FLOAT)


class Projection(NamedTuple):
    """A matrix [outputs, inputs] and its bias, before they are added to the graph."""

    name: str
    weight: StoredTensor
    bias: StoredTensor | None

    def split(self, sizes: Sequence[int]) -> list["Projection"]:
        limits = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return [
            Projection(f"{self.name}.{n}", self.weight.rows(*rows), self.bias and self.bias.rows(*rows))
            for n, rows in enumerate(limits)
        ]

    def reordered(self, order: NDArray[np.intp]) -> "Projection":
        return Projection(self.name, self.weight.reordered(order), self.bias and self.bias.reordered(order))

    def bias_or_zeros(self) -> StoredTensor:
        zeros = StoredTensor("F32", self.weight.shape[:1], lambda first, end: iter([np.zeros(end - first)]))
        return self.bias or zeros


class Weights:
    """Takes a checkpoint's matrices, and quantises them to the block type `target`, if there is one."""

    def __init__(self, graph: OnnxWriter, checkpoint: Checkpoint, target: str | None) -> None:
        self._g, self.checkpoint, self._target = graph, checkpoint, target
        self._matrices: dict[str, Matrix] = {}
        self.quantised = False  # whether any matrix so far is in a block type

    def embedding_and_head(self, embedding: str, head: str, tied: bool, by_value: bool) -> tuple[str, str]:
        """As in transformers, either of two tied weights stands for both, unless the file's two differ.

        Without `by_value`, a file that has both is taken to have two that differ.
        """
        checkpoint, names = self.checkpoint, (f"{embedding}.weight", f"{head}.weight")
        if not tied:
            return embedding, head
        if not checkpoint.find(names[1]):
            return embedding, embedding
        if not checkpoint.find(names[0]):
            return head, head
        first, second = (checkpoint.tensor(name, None, None) for name in names)
        return embedding, embedding if by_value and first.equals(second) else head

    def projection(
        self,
        name: str,
        outputs: int | None,
        inputs: int | None,
        biased: bool = False,
        by_columns: bool = False,
    ) -> Projection:
        """A size of None stands for any. A bias that the checkpoint lacks is zero, as in transformers."""
        if by_columns:
            weight = self.checkpoint.tensor(f"{name}.weight", inputs, outputs).transposed()
        else:
            weight = self.checkpoint.tensor(f"{name}.weight", outputs, inputs)
        if self._target and weight.type != self._target:
            if weight.type in BLOCK_TYPES:
                raise UnsupportedModel(
                    f"{name}.weight is already quantised, to {weight.type}, and quantising it again "
                    "would lose accuracy; use the file as it is, or quantise one in F32, F16 or BF16"
                )
            weight = weight.quantised(self._target)
        biased = biased and self.checkpoint.find(f"{name}.bias") is not None
        return Projection(
            name, weight, self.checkpoint.vector(f"{name}.bias", weight.shape[0]) if biased else None
        )

    def matrix(self, parts: Sequence[Projection]) -> Matrix:
        """Adds projections of one type to the graph as one matrix, unless it is there already."""
        name = "+".join(part.name for part in parts)
        if name not in self._matrices:
            weight, bias = stacked([part.weight for part in parts]), None
            if any(part.bias for part in parts):
                biases = stacked([part.bias_or_zeros() for part in parts])
                bias = self._g.stored(f"{name}.bias", biases.shape, np.float32, biases.read)
            self._matrices[name] = Matrix(self._g, f"{name}.weight", weight, bias)
            self.quantised |= weight.type in BLOCK_TYPES
        return self._matrices[name]
