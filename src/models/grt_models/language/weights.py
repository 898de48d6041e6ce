"""Puts a model's weights into its graph in the types in which they are stored, and applies them."""

import onnx

from grt_models.language.settings import UnsupportedModel, shown
from grt_models.language.tensors import BLOCK_TYPES, Tensor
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

    def __init__(self, graph: OnnxWriter, name: str, tensor: Tensor, bias: str | None = None) -> None:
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
