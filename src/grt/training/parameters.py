"""Finds which of a model's stored tensors are trained, and makes the template that takes their new values.

ONNX does not distinguish parameters from other constants, so they are recognised by where they are used.
Exporters store equal tensors once, and a new model's biases and scales are often equal, so each use of such a
tensor gets its own copy.
"""

import fnmatch
import itertools
import math
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto

from gpuspec.shaders import ITEM_SIZES
from grt.errors import InputError
from grt.model.load.graph import ModelSource, read_graph
from grt.model.load.nodes import all_nodes, domain_of
from grt.tensors.arrays import Array, listing
from grt.training.graph_edits import switch_dropouts_off, tie_folded_heads
from grt.training.transformer_layers import NORMS, PRODUCTS, TransformerLayers
from grt.training.wiring import COPIES, VIEWS, Wiring

MAX_MODEL_SIZE = 1 << 30
BATCH_NORM = "BatchNormalization"
# The operators that are layers, and the positions of the inputs that may be their filters or matrices.
WEIGHTS_AT = {
    "Conv": (1,),
    "ConvTranspose": (1,),
    "Gemm": (0, 1),
    "MatMul": (0, 1),
    "PRelu": (),
    BATCH_NORM: (),
}

# The positions of a layer's *vectors*: its biases, scales, slopes and running statistics.
_VECTORS_AT = {"Conv": (2,), "ConvTranspose": (2,), "Gemm": (2,), "PRelu": (1,), BATCH_NORM: (1, 2, 3, 4)}
_MIN_IR_VERSION = 4  # the first in which an initializer need not be an input too


class _Use(NamedTuple):
    """One use of a bias, a scale or a running statistic. Uses with the same key share the tensor."""

    node: NodeProto
    position: int
    key: Hashable


class Parameters:
    """A model's stored tensors, sorted by what training does with them.

    `freeze` and `also_train` hold names, or patterns such as "features.*". In `trained`, the last layer's
    tensors come first. `TrainingStep` explains that list, and `statistics`, `fixed`, `tied` and `parted`.
    `model` is for inference, and `in_training_mode` names the results of the Dropouts that were not.
    """

    def __init__(
        self, source: ModelSource, freeze: Sequence[str] = (), also_train: Sequence[str] = ()
    ) -> None:
        self.model = _self_contained_copy(source)
        self._frozen = list(freeze)
        graph = self.model.graph
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._names = {*self._stored, *(name for node in all_nodes(graph.node) for name in node.output)}
        self._require_constants([*freeze, *also_train])
        self.parted: list[str] = []  # the tensors of which some uses get a copy
        literals = self._store_constants()
        self.in_training_mode = switch_dropouts_off(graph)
        self._wiring = Wiring(graph)
        self._transformer: TransformerLayers | None = None
        nodes = self._wiring.nodes
        norms = [node for node in nodes if node.op_type == BATCH_NORM and len(node.input) == 5]
        for norm in norms:
            self._prepare_batch_norm(norm, literals)
        asked = [name for name in sorted(self._names, key=str) if _matches_any(name, also_train)]
        layers = TransformerLayers(graph, self._wiring, self._stored, literals)
        self._frozen += set(layers.initial_states()).difference(asked)
        dense = self._trainable_sources([*self._candidates(nodes), *asked])
        waves: list[str] = []
        if layers.is_transformer(dense, lambda name: not self.is_frozen(name)):
            if tie_folded_heads(graph, self._stored, layers.tables(), self.is_frozen):
                self._wiring = Wiring(graph)
                layers = TransformerLayers(graph, self._wiring, self._stored, literals)
            self._transformer = layers
            nodes = [node for node in self._wiring.nodes if not layers.encodes_positions(node)]
            waves = [name for name in layers.wave_tables() if name not in asked and not self.is_frozen(name)]
            self._frozen += [*set(layers.placeholders()).difference(asked), *waves]
        self._readers = Counter(name for node in nodes for name in self._weights(node))
        self._copy_shared([use for number, node in enumerate(nodes) for use in self._uses(number, node)])

        self.statistics = self._trainable_sources(name for norm in norms for name in norm.input[3:])
        candidates = self._candidates(nodes)
        candidates += [name for name in sorted(self._names, key=str) if _matches_any(name, also_train)]
        self.trained = [
            name for name in self._trainable_sources(reversed(candidates)) if name not in self.statistics
        ]
        if not self.trained:
            raise InputError(
                "the model has nothing to train: no float32 weights of a layer, a norm or an embedding"
            )
        self.tied = [name for name, count in self._readers.items() if count > 1]
        changing = {*self.trained, *self.statistics}
        read = self._trainable_sources(name for node in self._wiring.nodes for name in node.input)
        self.fixed = [name for name in read if name not in changing and math.prod(self.shape(name)) > 1]
        self.fixed += waves

    def is_frozen(self, name: str) -> bool:
        """Returns whether the tensor is frozen, or is a view of one that is."""
        return any(_matches_any(source, self._frozen) for source in self._view_chain(name))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored[name].dims)

    def template(self) -> bytes:
        """Returns the model with the tensors that training changes left empty, as its first initializers."""
        changing = dict.fromkeys([*self.trained, *self.statistics])
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.initializer[:]
        for name in changing:
            model.graph.initializer.add(name=name, data_type=TensorProto.FLOAT, dims=self.shape(name))
        model.graph.initializer.extend(
            tensor for name, tensor in self._stored.items() if name not in changing
        )
        return bytes(model.SerializeToString())

    def _require_constants(self, patterns: Sequence[str]) -> None:
        """Refuses a name or pattern that matches no tensor which is independent of the model's inputs."""
        graph = self.model.graph
        varying = {value.name for value in graph.input} - self._stored.keys()
        for node in graph.node:
            if node.op_type != "Shape" and not varying.isdisjoint(node.input):
                varying.update(filter(None, node.output))
        constants = self._names - varying
        unmatched = [
            pattern for pattern in patterns if not any(_matches(name, pattern) for name in constants)
        ]
        if unmatched:
            raise InputError(
                f"no weights are called {listing(unmatched)}; the model stores {listing(self._stored)}"
            )

    def _store_constants(self) -> set[str]:
        """Turns Constant nodes into initializers, and returns their names.

        It does the same for an Identity of a tensor that is also read directly, which is how PyTorch writes
        two equal tensors.
        """
        graph = self.model.graph
        kept = []
        read = {name for node in graph.node if node.op_type != "Identity" for name in node.input}
        literals = {name for node in graph.node if node.op_type == "Constant" for name in node.output}
        for node in graph.node:
            tensor = None
            if node.op_type == "Constant" and [attribute.name for attribute in node.attribute] == ["value"]:
                tensor = node.attribute[0].t
            elif node.op_type == "Identity" and len(node.input) == 1 and node.input[0] in read:
                tensor = self._stored.get(node.input[0])
            if (
                tensor
                and tensor.data_type == TensorProto.FLOAT
                and len(node.output) == 1
                and not domain_of(node.domain)
            ):
                self._store(node.output[0], tensor)
                for name in node.input:
                    self._note_copied(name)
            else:
                kept.append(node)
        del graph.node[:]
        graph.node.extend(kept)
        return literals

    def _note_copied(self, name: str) -> None:
        if name not in self.parted:
            self.parted.append(name)

    def _prepare_batch_norm(self, norm: NodeProto, literals: set[str]) -> None:
        """Sets a BatchNormalization to inference mode, and freezes its inputs that cannot be trained."""
        del norm.output[1:]
        for attribute in norm.attribute:
            if attribute.name == "training_mode":
                attribute.i = 0
        scale_and_bias, statistics = norm.input[1:3], norm.input[3:]
        if any(map(self.is_frozen, statistics)):  # the mean and the variance can only be updated together
            self._frozen += statistics
        # Beside statistics that are initializers, a Constant node stands in for a scale or a bias that the
        # layer does not have.
        if literals.isdisjoint(statistics):
            self._frozen += literals.intersection(scale_and_bias)

    def _store(self, name: str, tensor: TensorProto) -> None:
        """Adds a copy of the tensor to the model's initializers, under this name."""
        self.model.ir_version = max(self.model.ir_version, _MIN_IR_VERSION)
        self._stored[name] = copy = self.model.graph.initializer.add()
        copy.CopyFrom(tensor)
        copy.name = name
        self._names.add(name)

    def _view_chain(self, name: str) -> list[str]:
        """Returns the name, followed by the names of the tensors of which it is a view."""
        if self._transformer:  # whose weights may be sliced or broadcast, unlike a placeholder's one number
            copied = self._wiring.chain(name, COPIES)
            if copied[-1] in self._stored and math.prod(self.shape(copied[-1])) > 1:
                return copied
        return self._wiring.chain(name, VIEWS)

    def _trainable_source(self, name: str) -> str | None:
        """Returns the trainable stored tensor that `name` is, or is a view of, or else None."""
        tensor = self._stored.get(self._view_chain(name)[-1])
        if tensor and tensor.data_type == TensorProto.FLOAT and all(tensor.dims) and not self.is_frozen(name):
            return str(tensor.name)
        return None

    def _trainable_sources(self, names: Iterable[str]) -> list[str]:
        """Returns the trainable stored tensors behind these names, in order and without repeats."""
        return list(dict.fromkeys(filter(None, map(self._trainable_source, names))))

    def _candidates(self, nodes: Iterable[NodeProto]) -> list[str]:
        return [name for node in nodes for name in (*self._weights(node), *self._vectors(node))]

    def _vectors(self, node: NodeProto) -> list[str]:
        return [node.input[position] for position in self._vector_positions(node)]

    def _weights(self, node: NodeProto) -> list[str]:
        """Returns the trainable filters, matrices or tables of a layer."""
        positions = WEIGHTS_AT.get(node.op_type, ())
        names = [node.input[position] for position in positions if position < len(node.input)]
        if self._transformer:
            names += self._transformer.weights(node)
        return list(filter(None, map(self._trainable_source, names)))

    def _layer_behind(self, name: str) -> NodeProto | None:
        """Returns the convolution or matrix product whose result `name` is, or is a view of, or else None."""
        product = self._wiring.producer(self._wiring.chain(name)[-1], *PRODUCTS)
        return None if product and self._transformer and not self._transformer.is_dense(product) else product

    def _vector_positions(self, node: NodeProto) -> list[int]:
        """Returns the positions of a node's vectors. What an Add adds to a layer's result is a bias too."""
        if self._transformer and (of_norm := self._transformer.vector_positions(node)):
            return of_norm
        if node.op_type != "Add" or len(node.input) != 2:
            return [position for position in _VECTORS_AT.get(node.op_type, ()) if position < len(node.input)]
        positions = []
        for position in (0, 1):
            bias = self._trainable_source(node.input[position])
            if bias and self.shape(bias) != () and self._layer_behind(node.input[1 - position]):
                positions.append(position)
        return positions

    def _uses(self, number: int, node: NodeProto) -> Iterator[_Use]:
        """Yields the node's direct uses of trainable vectors. `number` is the node's place in the graph."""
        for position in self._vector_positions(node):
            name = node.input[position]
            if self._trainable_source(name) != name:
                continue
            layer = self._layer_behind(node.input[1 - position]) if node.op_type == "Add" else node
            # Layers that share their weights share their vectors too.
            key: Hashable = tuple(self._weights(layer or node)) or (number, position)
            if not layer or node.op_type in (*NORMS, "Mul"):  # a norm runs twice if the layer before it does
                key = self._tied_before(node) or key
            # If its four vectors are distinct, the exporter merged none, so any sharing is deliberate.
            if node.op_type == BATCH_NORM and len(set(node.input[1:])) == 4:
                key = (position, *node.input[1:])
            yield _Use(node, position, key)

    def _tied_before(self, node: NodeProto) -> tuple[str, ...]:
        """Returns the node's operator and the weights of the last layer before it, if those are tied."""
        earlier = set(self._wiring.before(node.output[0]))  # The nearest may be across a residual sum.
        products = (it for it in reversed(self._wiring.nodes) if it.op_type in PRODUCTS)
        weights = next(filter(None, (self._weights(it) for it in products if earlier & set(it.output))), [])
        return (node.op_type, *weights) if any(self._readers[name] > 1 for name in weights) else ()

    def _copy_shared(self, uses: Sequence[_Use]) -> None:
        """Copies shared tensors, so that the uses with each key have their own."""
        other_uses = Counter(name for node in all_nodes(self.model.graph.node) for name in node.input)
        other_uses.subtract(use.node.input[use.position] for use in uses)
        assigned: dict[tuple[str, Hashable], str] = {}
        for node, position, key in uses:
            name = node.input[position]
            if (name, key) not in assigned:
                assigned[name, key] = self._copy(name) if other_uses[name] else name
            node.input[position] = assigned[name, key]
            other_uses[name] += 1

    def _copy(self, name: str) -> str:
        """Stores a copy of a tensor under an unused name, such as "bias.1", and returns that name."""
        numbered = (f"{name}.{number}" for number in itertools.count(1))
        new_name = next(candidate for candidate in numbered if candidate not in self._names)
        self._store(new_name, self._stored[name])
        self._note_copied(name)
        return new_name


def filled(template: bytes, values: Array) -> onnx.ModelProto:
    """Returns the template's model with these weights. Raises ValueError if they do not fit."""
    try:
        model = onnx.ModelProto.FromString(template)
    except DecodeError:
        raise ValueError("it holds no ONNX model") from None
    for tensor in model.graph.initializer:
        count = math.prod(tensor.dims)
        if not 0 < count <= len(values):
            break
        tensor.raw_data = values[:count].astype(np.dtype("<f4")).tobytes()
        values = values[count:]
    if len(values):
        raise ValueError("its weights do not fit its layers")
    return model


def _matches(name: str | bytes, pattern: str) -> bool:
    return isinstance(name, str) and (name == pattern or fnmatch.fnmatchcase(name, pattern))


def _matches_any(name: str | bytes, patterns: Iterable[str]) -> bool:
    return any(_matches(name, pattern) for pattern in patterns)


def _self_contained_copy(source: ModelSource) -> onnx.ModelProto:
    """Checks a model, and returns a copy with its external data read and its functions inlined."""
    stored = read_graph(source).body.constants.values()
    size = sum(math.prod(constant.shape) * ITEM_SIZES.get(constant.dtype, 1) for constant in stored)
    if size > MAX_MODEL_SIZE:
        raise InputError(f"the model's weights are over {MAX_MODEL_SIZE >> 30} GiB, the limit for training")
    try:
        if isinstance(source, onnx.ModelProto):
            model = onnx.ModelProto()
            model.CopyFrom(source)
        elif isinstance(source, bytes):
            model = onnx.load_from_string(source)
        else:
            model = onnx.load(os.fspath(source), "protobuf")
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (OSError, ValueError, RuntimeError, DecodeError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"the model cannot be prepared for training ({error!s:.200}); export it again"
        ) from None
