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

MAX_MODEL_SIZE = 1 << 30
BATCH_NORM = "BatchNormalization"
WEIGHTS_AT = {
    "Conv": (1,),
    "ConvTranspose": (1,),
    "Gemm": (0, 1),
    "MatMul": (0, 1),
    "PRelu": (),
    BATCH_NORM: (),
}

_VECTORS_AT = {"Conv": (2,), "ConvTranspose": (2,), "Gemm": (2,), "PRelu": (1,), BATCH_NORM: (1, 2, 3, 4)}
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_VIEWS = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_FREE_INITIALIZERS = 4  # the IR version from which they need not be inputs too


class _Use(NamedTuple):
    """One use of a bias, a scale or a running statistic. Uses with the same key share the tensor."""

    node: NodeProto
    position: int
    key: Hashable


class Parameters:
    """A model's stored tensors, sorted by what training does with them.

    `freeze` and `also_train` hold names, or patterns such as "features.*". In `trained`, the last layer's
    tensors come first.
    """

    def __init__(
        self, source: ModelSource, freeze: Sequence[str] = (), also_train: Sequence[str] = ()
    ) -> None:
        self.model, self._frozen = _whole_copy(source), list(freeze)
        graph = self.model.graph
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._names = {*self._stored, *(name for node in all_nodes(graph.node) for name in node.output)}
        self._require_constants([*freeze, *also_train])
        self.parted: list[str] = []  # the tensors of which some uses get a copy
        literals = self._store_constants()
        self._makers = {name: node for node in graph.node for name in node.output}
        nodes = [node for node in graph.node if not domain_of(node.domain)]
        norms = [node for node in nodes if node.op_type == BATCH_NORM and len(node.input) == 5]
        for norm in norms:
            self._prepare(norm, literals)
        self._part([use for number, node in enumerate(nodes) for use in self._uses(number, node)])

        self.statistics = self._all_learnt(name for norm in norms for name in norm.input[3:])
        found = [name for node in nodes for name in (*self._weights(node), *self._vectors(node))]
        found += [
            name for name in sorted(self._names, key=str) if any(_matches(name, it) for it in also_train)
        ]
        self.trained = [name for name in self._all_learnt(reversed(found)) if name not in self.statistics]
        if not self.trained:
            raise InputError(
                "the model has nothing to train: no float32 weights of a dense or convolutional layer"
            )
        readers = Counter(name for node in nodes for name in self._weights(node))
        self.tied = [name for name, count in readers.items() if count > 1]
        changing = {*self.trained, *self.statistics}
        read = self._all_learnt(name for node in nodes for name in node.input)
        self.fixed = [name for name in read if name not in changing and math.prod(self.shape(name)) > 1]

    def is_frozen(self, name: str) -> bool:
        return any(_matches(each, pattern) for each in self._lineage(name) for pattern in self._frozen)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored[name].dims)

    def template(self) -> bytes:
        """Returns the model with the tensors that training changes left empty, as its first initializers."""
        model, changing = onnx.ModelProto(), dict.fromkeys([*self.trained, *self.statistics])
        model.CopyFrom(self.model)
        del model.graph.initializer[:]
        for name in changing:
            model.graph.initializer.add(name=name, data_type=TensorProto.FLOAT, dims=self.shape(name))
        model.graph.initializer.extend(it for name, it in self._stored.items() if name not in changing)
        return bytes(model.SerializeToString())

    def _require_constants(self, patterns: Sequence[str]) -> None:
        graph = self.model.graph
        varying = {value.name for value in graph.input} - self._stored.keys()
        for node in graph.node:
            if node.op_type != "Shape" and not varying.isdisjoint(node.input):
                varying.update(filter(None, node.output))
        if idle := [it for it in patterns if not any(_matches(name, it) for name in self._names - varying)]:
            raise InputError(
                f"no weights are called {listing(idle)}; the model stores {listing(self._stored)}"
            )

    def _store_constants(self) -> set[str]:
        """Turns Constant nodes into initializers, and returns their names.

        It does the same for an Identity of a tensor that is also read directly, which is how PyTorch writes
        two equal tensors.
        """
        graph, kept = self.model.graph, []
        read = {name for node in graph.node if node.op_type != "Identity" for name in node.input}
        literals = {name for node in graph.node if node.op_type == "Constant" for name in node.output}
        for node in graph.node:
            tensor = None
            if node.op_type == "Constant" and [it.name for it in node.attribute] == ["value"]:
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
                self.parted += set(node.input).difference(self.parted)
            else:
                kept.append(node)
        del graph.node[:]
        graph.node.extend(kept)
        return literals

    def _prepare(self, norm: NodeProto, literals: set[str]) -> None:
        """Sets a BatchNormalization to inference mode, and freezes its inputs that cannot be trained."""
        del norm.output[1:]
        for attribute in norm.attribute:
            if attribute.name == "training_mode":
                attribute.i = 0
        if any(map(self.is_frozen, norm.input[3:])):  # one is of no use without the other
            self._frozen += norm.input[3:]
        if literals.isdisjoint(norm.input[3:]):  # then a literal stands in for a scale that the layer lacks
            self._frozen += literals.intersection(norm.input[1:3])

    def _store(self, name: str, tensor: TensorProto) -> None:
        self.model.ir_version = max(self.model.ir_version, _FREE_INITIALIZERS)
        self._stored[name] = copy = self.model.graph.initializer.add()
        copy.CopyFrom(tensor)
        copy.name = name
        self._names.add(name)

    def _lineage(self, name: str) -> list[str]:
        """Returns the name, followed by the names of the tensors of which it is a view."""
        names = [name]
        while (node := self._makers.get(names[-1])) and node.op_type in _VIEWS and node.input:
            if node.input[0] in names:
                break
            names.append(node.input[0])
        return names

    def _learnt(self, name: str) -> str | None:
        """Returns the trainable stored tensor that `name` is, or is a view of, or else None."""
        tensor = self._stored.get(self._lineage(name)[-1])
        if tensor and tensor.data_type == TensorProto.FLOAT and all(tensor.dims) and not self.is_frozen(name):
            return str(tensor.name)
        return None

    def _all_learnt(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self._learnt, names))))

    def _vectors(self, node: NodeProto) -> list[str]:
        return [node.input[position] for position in self._vector_positions(node)]

    def _weights(self, node: NodeProto) -> list[str]:
        names = (node.input[at] for at in WEIGHTS_AT.get(node.op_type, ()) if at < len(node.input))
        return list(filter(None, map(self._learnt, names)))

    def _layer_behind(self, name: str) -> NodeProto | None:
        maker = self._makers.get(self._lineage(name)[-1])
        return maker if maker and maker.op_type in _PRODUCTS else None

    def _vector_positions(self, node: NodeProto) -> list[int]:
        if node.op_type == "Add" and len(node.input) == 2:  # a bias that stands apart from its product
            biases = (
                (at, self._learnt(node.input[at])) for at in (0, 1) if self._layer_behind(node.input[1 - at])
            )
            return [position for position, name in biases if name and self.shape(name)]
        return [position for position in _VECTORS_AT.get(node.op_type, ()) if position < len(node.input)]

    def _uses(self, number: int, node: NodeProto) -> Iterator[_Use]:
        for position in self._vector_positions(node):
            if self._learnt(node.input[position]) == node.input[position]:
                layer = self._layer_behind(node.input[1 - position]) if node.op_type == "Add" else node
                key: Hashable = tuple(self._weights(layer or node)) or (number, position)  # tied layers share
                if node.op_type == BATCH_NORM and len(set(node.input[1:])) == 4:  # so nothing was merged
                    key = (position, *node.input[1:])
                yield _Use(node, position, key)

    def _part(self, uses: Sequence[_Use]) -> None:
        """Copies shared tensors, so that the uses with each key have their own."""
        other_uses = Counter(name for node in all_nodes(self.model.graph.node) for name in node.input)
        other_uses.subtract(use.node.input[use.position] for use in uses)
        own: dict[tuple[str, Hashable], str] = {}
        for node, position, key in uses:
            name = node.input[position]
            if (name, key) not in own and other_uses[name]:
                own[name, key] = next(
                    f"{name}.{n}" for n in itertools.count(1) if f"{name}.{n}" not in self._names
                )
                self._store(own[name, key], self._stored[name])
                self.parted += {name}.difference(self.parted)
            node.input[position] = own.setdefault((name, key), name)
            other_uses[name] += 1


def filled(template: bytes, values: Array) -> onnx.ModelProto:
    """Returns the template's model with these weights. Raises ValueError if they do not fit."""
    try:
        model = onnx.ModelProto.FromString(template)
    except DecodeError:
        raise ValueError("it holds no ONNX model") from None
    for tensor in model.graph.initializer:
        if not len(values):
            break
        if not 0 < (count := math.prod(tensor.dims)) <= len(values):
            break
        tensor.raw_data, values = values[:count].astype(np.dtype("<f4")).tobytes(), values[count:]
    if len(values):
        raise ValueError("its weights do not fit its layers")
    return model


def _matches(name: str | bytes, pattern: str) -> bool:
    return isinstance(name, str) and (name == pattern or fnmatch.fnmatchcase(name, pattern))


def _whole_copy(source: ModelSource) -> onnx.ModelProto:
    """Checks a model, and returns a copy with its external data read and its functions inlined."""
    stored = read_graph(source).body.constants.values()
    if sum(math.prod(it.shape) * ITEM_SIZES.get(it.dtype, 1) for it in stored) > MAX_MODEL_SIZE:
        raise InputError(f"the model's weights pass {MAX_MODEL_SIZE >> 30} GiB, the limit for training")
    try:
        if isinstance(source, onnx.ModelProto):
            (model := onnx.ModelProto()).CopyFrom(source)
        else:
            model = (
                onnx.load_from_string(source)
                if isinstance(source, bytes)
                else onnx.load(os.fspath(source), "protobuf")
            )
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (OSError, ValueError, RuntimeError, DecodeError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"the model cannot be prepared for training ({error!s:.200}); export it again"
        ) from None
