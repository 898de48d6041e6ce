"""Recognises the parameters that transformers and recurrent models have beside their dense layers.

An exporter writes some of them as plain arithmetic on a constant, such as a norm's gain or a class token. In
a convolutional network the same arithmetic is more often a fixed scaling. So these patterns count only in a
model that `is_transformer`, and what is trained of any other model does not depend on them.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Set

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from grt.training.wiring import COPIES, Wiring

NORMS = ("LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization")
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
WAVES = ("Sin", "Cos")  # What these make of constants and positions is a position encoding.

RECURRENT = ("RNN", "GRU", "LSTM")
_RECURRENT_WEIGHTS_AT = (1, 2, 3, 7)
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf")
_POSITION_TYPES = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
_WAVE_ROWS = slice(2, 34)  # Some tables have zeros in one of the first two rows, for padding.


class TransformerLayers:
    """The layers of one graph. `stored` are its initializers, of which `literals` were Constant nodes."""

    def __init__(
        self, graph: GraphProto, wiring: Wiring, stored: Mapping[str, TensorProto], literals: Set[str]
    ) -> None:
        self._wiring, self._stored = wiring, stored
        # Where the layers' weights are initializers, a Constant node is a factor, a mask or a placeholder.
        sources = {
            wiring.source(name) for node in wiring.nodes if node.op_type in PRODUCTS for name in node.input
        }
        self._literals = literals if sources & (stored.keys() - literals) else set()
        inputs = [value for value in graph.input if value.name not in stored]
        self._varying = wiring.after(value.name for value in inputs)
        features = [value.name for value in inputs if value.type.tensor_type.elem_type not in _POSITION_TYPES]
        features += [name for node in wiring.nodes if self._table(node) for name in node.output]
        self._features = wiring.after(features)
        self._needed, self._needed_directly = wiring.needed(), wiring.needed(skipped=WAVES)

    def is_transformer(self, trained: Sequence[str], is_trainable: Callable[[str], bool]) -> bool:
        """Returns whether more is to be trained than dense and convolutional layers on their own.

        That is so if the data passes a trainable table, norm, Einsum or recurrent layer, or if a norm comes
        after one of the tensors in `trained`.
        """
        downstream = self._wiring.after(trained, lambda node: node.op_type not in _COMPARISONS)
        for node in self._wiring.nodes:
            results = self._needed.intersection(node.output)
            if results & downstream and (
                node.op_type in (*NORMS, *WAVES) or self._divides_by_deviation(node)
            ):
                return True
            if results & self._varying and node.op_type in (*NORMS, *RECURRENT, "Gather", "Einsum"):
                vectors = [node.input[position] for position in self.vector_positions(node)]
                if any(map(is_trainable, [*self.weights(node), *vectors])):
                    return True
        return False

    def encodes_positions(self, node: NodeProto) -> bool:
        """Returns whether a node only makes angles for a position encoding, as with a rotary one's MatMul."""
        return self._features.isdisjoint(node.output) and self._needed_directly.isdisjoint(node.output)

    def placeholders(self) -> list[str]:
        """Returns the scales and biases that an exporter has made up for norms which lack them."""
        names = [name for node in self._wiring.nodes if node.op_type in NORMS for name in node.input[1:]]
        names = [name for name in names if self._wiring.source(name) in self._literals]
        # PyTorch writes a GroupNorm as an InstanceNormalization of the groups, with the real gain after it.
        for node in self._wiring.nodes:
            for position in self._gain_positions(node):
                if norm := self._wiring.maker(node.input[1 - position], "InstanceNormalization"):
                    names += norm.input[1:]
        return names

    def initial_states(self) -> list[str]:
        """Returns the constants that unrolled cells start from, which their first step takes for data."""
        operands = [node.input[:2] for node in self._wiring.nodes if node.op_type in ("Gemm", "MatMul")]
        pairs = [pair for pair in operands if len(pair) == 2]
        recurrent = {self._parameter(matrix) for state, matrix in pairs if state in self._varying} - {None}
        return [
            state
            for state, matrix in pairs
            if state in self._literals and self._parameter(matrix) in recurrent
        ]

    def wave_tables(self) -> list[str]:
        """Returns the tables of sines and cosines, which are read just as learnt positions are."""
        readers = (node for node in self._wiring.nodes if node.op_type in ("Add", "Gather"))
        tables = dict.fromkeys(name for node in readers for name in self.weights(node))
        return [name for name in tables if _holds_waves(self._stored[name])]

    def tables(self) -> list[str]:
        """Returns the stored tables of the embeddings."""
        return list(dict.fromkeys(filter(None, map(self._table, self._wiring.nodes))))

    def weights(self, node: NodeProto) -> list[str]:
        """Returns the stored tables, tokens and matrices that a node reads, other than a dense layer's."""
        if node.op_type == "Gather":
            return [table] if (table := self._table(node)) else []
        if node.op_type in RECURRENT:  # an exporter slices and joins them, to reorder the gates
            given = [name for position, name in enumerate(node.input) if position in _RECURRENT_WEIGHTS_AT]
            parts = (part for name in given for part in self._wiring.before(name, _rearranges))
            return [part for part in parts if self._parameter(part) == part]
        if node.op_type in NORMS:  # DeBERTa normalises its table of relative positions.
            return list(filter(None, map(self._parameter, node.input[:1])))
        if node.op_type == "Einsum":
            return list(filter(None, map(self._parameter, node.input)))
        if node.op_type == "Concat" and any(map(self._is_embedded, node.input)):  # class tokens and prompts
            return list(filter(None, map(self._for_every_example, node.input)))
        if node.op_type == "Add" and any(map(self._is_embedded, node.input)):  # positions
            tables = filter(None, map(self._for_every_example, map(self._before_resizing, node.input)))
            return [table for table in tables if not self._is_vector(table)]
        return []

    def vector_positions(self, node: NodeProto) -> list[int]:
        """Returns the positions of a node's gains, and of the biases of norms."""
        if node.op_type in NORMS:
            return [
                position for position, name in enumerate(node.input) if position and self._parameter(name)
            ]
        if node.op_type == "Add" and len(node.input) == 2:
            return [
                position
                for position in (0, 1)
                if self._is_vector(node.input[position])
                and (self._follows_gain(node.input[1 - position]) or self._offsets_gain(node, position))
            ]
        return [position for position in self._gain_positions(node) if self._is_vector(node.input[position])]

    def is_dense(self, product: NodeProto) -> bool:
        """Returns whether a product has weights, unlike that of queries and keys, which a mask follows."""
        return not self._features.issuperset(product.input[:2])

    def _parameter(self, name: str) -> str | None:
        """Returns the stored tensor that `name` copies, if that could be a parameter."""
        source = self._wiring.source(name)
        tensor = self._stored.get(source)
        if tensor and tensor.data_type == TensorProto.FLOAT and tensor.dims and source not in self._literals:
            return source
        return None

    def _before_resizing(self, name: str) -> str:
        """Returns the tensor from which positions are interpolated for the image's size, or else `name`."""
        joined = None if name in self._varying else self._wiring.maker(name, "Concat")
        resizes = (self._wiring.maker(part, "Resize") for part in (joined.input if joined else [name]))
        return next((node.input[0] for node in resizes if node), name)

    def _is_vector(self, name: str) -> bool:
        source = self._parameter(name)
        return source is not None and 1 < max(dims := self._stored[source].dims) == math.prod(dims)

    def _for_every_example(self, name: str) -> str | None:
        """Returns `_parameter`, unless an exporter has folded it into a copy for each example of a batch."""
        source = self._parameter(name)
        if source is None or math.prod(dims := self._stored[source].dims) < 2:
            return None
        is_folded = len(dims) > 2 and 1 not in dims[:2] and source == name
        return None if is_folded else source

    def _table(self, node: NodeProto) -> str | None:
        """Returns the table of an embedding. Constant rows count if they are added, joined or masked."""
        if node.op_type != "Gather" or len(node.input) != 2:
            return None
        table = self._parameter(self._before_resizing(node.input[0]))
        if table is None or math.prod(self._stored[table].dims) < 2:
            return None
        readers = (reader.op_type for name in node.output for reader in self._wiring.readers(name))
        is_used = not {"Add", "Concat", "Where"}.isdisjoint(readers)
        return table if is_used or node.input[1] in self._varying else None

    def _is_embedded(self, name: str) -> bool:
        """Returns whether a tensor holds results of tables or layers, perhaps summed, scaled or joined."""

        def combines(node: NodeProto) -> bool:
            scales = node.op_type == "Mul" and not self._features.issuperset(node.input)
            return scales or node.op_type in (*COPIES, "Add", "Concat")

        makers = (
            self._wiring.producer(part, "Gather", *PRODUCTS, *NORMS)
            for part in self._wiring.before(name, combines)
        )
        return name in self._features and any(
            self._table(node) if node.op_type == "Gather" else node.op_type in NORMS or self.is_dense(node)
            for node in filter(None, makers)
        )

    def _gain_positions(self, node: NodeProto) -> list[int]:
        """Returns the position of a Mul's factor, if it scales a norm's result or a residual branch."""
        if node.op_type != "Mul" or len(node.input) != 2:
            return []
        return [
            position
            for position in (0, 1)
            if (self._is_vector(node.input[position]) or self._is_offset(node.input[position]))
            and (self._is_normalised(node.input[1 - position]) or self._scales_branch(node, position))
        ]

    def _is_offset(self, name: str) -> bool:
        """Returns whether a tensor is a vector plus a constant, as Gemma's gains are."""
        node = self._wiring.maker(name, "Add")
        return node is not None and name not in self._varying and any(map(self._is_vector, node.input))

    def _offsets_gain(self, node: NodeProto, position: int) -> bool:
        if node.input[1 - position] in self._varying:
            return False
        return any(
            self._gain_positions(reader) for name in node.output for reader in self._wiring.readers(name)
        )

    def _follows_gain(self, name: str) -> bool:
        node = self._wiring.maker(name, "Mul")
        return node is not None and bool(self._gain_positions(node))

    def _scales_branch(self, node: NodeProto, position: int) -> bool:
        """Returns whether a Mul comes between a layer and a residual sum, as a LayerScale does."""
        branch = node.input[1 - position]
        biased = self._wiring.maker(branch, "Add")
        readers = (reader for name in node.output for reader in self._wiring.readers(name))
        return any(
            self._wiring.maker(name, *PRODUCTS) for name in (biased.input if biased else [branch])
        ) and any(reader.op_type == "Add" and self._features.issuperset(reader.input) for reader in readers)

    def _is_normalised(self, name: str) -> bool:
        node = self._wiring.maker(name, "Div", "Mul", "InstanceNormalization")
        return node is not None and (node.op_type in NORMS or self._divides_by_deviation(node))

    def _divides_by_deviation(self, node: NodeProto) -> bool:
        """Returns whether a node ends a norm that is written out: one operand is the root of a mean."""
        if node.op_type not in ("Div", "Mul"):
            return False

        def is_step(node: NodeProto) -> bool:  # of one operand, as in 1 / sqrt(mean + epsilon)
            single = len(self._features.intersection(node.input)) == 1
            return single and node.op_type in (*COPIES, "Add", "Div", "Mul", "Pow", "Reciprocal", "Sqrt")

        for name in node.input:
            steps = list(self._wiring.before(name, is_step))
            roots = [step for step in steps if self._wiring.producer(step, "Sqrt", "Pow")]
            if roots and any(self._wiring.producer(step, "ReduceMean") for step in steps):
                return True
        return False


def _rearranges(node: NodeProto) -> bool:
    return node.op_type in (*COPIES, "Concat", "Gather")


def _holds_waves(table: TensorProto) -> bool:
    """In a wave of any one frequency, the sum of each value's two neighbours is a fixed multiple of it."""
    rows = numpy_helper.to_array(table).reshape(-1, table.dims[-1])[_WAVE_ROWS]
    if len(rows) < 4 or not 0.9 < np.abs(rows).max() <= 1 or (rows == rows[0]).all():
        return False
    values, neighbours = rows[1:-1], rows[:-2] + rows[2:]
    multiples = (values * neighbours).sum(0) / np.maximum((values * values).sum(0), 1e-30)
    return np.allclose(values * multiples, neighbours, rtol=0, atol=5e-3)  # They may have had only 16 bits.
