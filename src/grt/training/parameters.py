"""Which of a model's stored tensors are trained, and the *template* that takes their new values.

ONNX does not tell parameters from other constants, so they are known by where they are used. Exporters
store equal tensors once, as a new model's biases and scales are, so each use of those gets a copy.
"""

import fnmatch
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto

from gpuspec.shaders import ITEM_SIZES
from grt.errors import InputError
from grt.model.graph import ModelSource, read_graph
from grt.model.nodes import all_nodes, domain_of
from grt.tensors import Array, listing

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


class Parameters:
    """`freeze` holds names, or patterns such as "features.*". The last layer's tensors come first."""

    def __init__(self, source: ModelSource, freeze: Sequence[str] = ()) -> None:
        self.model, self._patterns = _whole_copy(source), freeze
        graph = self.model.graph
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._names = {
            *self._stored,
            *(name for node in all_nodes(graph.node) for name in (*node.input, *node.output)),
        }
        if idle := [it for it in freeze if not any(_matches(name, it) for name in self._names)]:
            raise InputError(f"no tensor is called {listing(idle)}; the model stores {listing(self._stored)}")
        self._store_constants()
        self._makers = {name: node for node in graph.node for name in node.output}
        self._uses = Counter(name for node in all_nodes(graph.node) for name in node.input)
        self._copies: dict[tuple[object, ...], str] = {}
        trained: list[str | None] = []
        statistics: list[str | None] = []
        for number, node in enumerate(graph.node):
            if not domain_of(node.domain):
                vectors = [self._vector(number, node, position) for position in self._vector_positions(node)]
                weights = (node.input[at] for at in WEIGHTS_AT.get(node.op_type, ()) if at < len(node.input))
                trained += [*map(self._learnt, weights), *vectors[:2]]
                if node.op_type == BATCH_NORM:
                    _make_inferring(node)
                    statistics += vectors[2:] if all(vectors[2:]) else []
        self.trained = list(dict.fromkeys(filter(None, reversed(trained))))
        self.statistics = list(dict.fromkeys(filter(None, statistics)))
        if not self.trained:
            raise InputError(
                "the model has nothing to train: no float32 weights of a dense or convolutional layer"
            )

    def is_frozen(self, name: str) -> bool:
        return any(_matches(each, pattern) for each in self._lineage(name) for pattern in self._patterns)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored[name].dims)

    def template(self) -> bytes:
        """The model with these tensors first among its initializers, in order, and empty."""
        model, changing = onnx.ModelProto(), dict.fromkeys([*self.trained, *self.statistics])
        model.CopyFrom(self.model)
        del model.graph.initializer[:]
        for name in changing:
            model.graph.initializer.add(name=name, data_type=TensorProto.FLOAT, dims=self.shape(name))
        model.graph.initializer.extend(it for name, it in self._stored.items() if name not in changing)
        return bytes(model.SerializeToString())

    def _store_constants(self) -> None:
        """Constant nodes become initializers, and so does an Identity of one, which stands for an equal."""
        graph, kept = self.model.graph, []
        for node in graph.node:
            tensor = None
            if node.op_type == "Constant" and [it.name for it in node.attribute] == ["value"]:
                tensor = node.attribute[0].t
            elif node.op_type == "Identity" and len(node.input) == 1:
                tensor = self._stored.get(node.input[0])
            if (
                tensor
                and tensor.data_type == TensorProto.FLOAT
                and len(node.output) == 1
                and not domain_of(node.domain)
            ):
                self._store(node.output[0], tensor)
            else:
                kept.append(node)
        del graph.node[:]
        graph.node.extend(kept)

    def _store(self, name: str, tensor: TensorProto) -> None:
        self.model.ir_version = max(self.model.ir_version, _FREE_INITIALIZERS)
        self._stored[name] = copy = self.model.graph.initializer.add()
        copy.CopyFrom(tensor)
        copy.name = name
        self._names.add(name)

    def _lineage(self, name: str) -> list[str]:
        """The name, and those of which it is a view."""
        names = [name]
        while (node := self._makers.get(names[-1])) and node.op_type in _VIEWS and node.input:
            if node.input[0] in names:
                break
            names.append(node.input[0])
        return names

    def _learnt(self, name: str) -> str | None:
        """The stored tensor that this is, or is a view of, unless it is frozen."""
        tensor = self._stored.get(self._lineage(name)[-1])
        if tensor and tensor.data_type == TensorProto.FLOAT and all(tensor.dims) and not self.is_frozen(name):
            return str(tensor.name)
        return None

    def _vector_positions(self, node: NodeProto) -> Iterable[int]:
        if node.op_type == "Add" and len(node.input) == 2:  # a bias that stands apart from its product
            makers = (self._makers.get(name) for name in reversed(node.input))
            return [
                position
                for position, maker in enumerate(makers)
                if maker
                and maker.op_type in _PRODUCTS
                and (name := self._learnt(node.input[position]))
                and self.shape(name)
            ]
        return [position for position in _VECTORS_AT.get(node.op_type, ()) if position < len(node.input)]

    def _vector(self, number: int, node: NodeProto, position: int) -> str | None:
        name = self._learnt(node.input[position])
        if name != node.input[position] or not name:
            return name
        layer = self._makers[node.input[1 - position]] if node.op_type == "Add" else node
        weights = [self._learnt(layer.input[at]) for at in WEIGHTS_AT[layer.op_type] if at < len(layer.input)]
        use = (name, *weights) if any(weights) else (name, number, position)  # tied layers share a bias too
        if use not in self._copies:
            self._copies[use] = name
            if self._uses[name] > 1:
                unused = (f"{name}.{n}" for n in itertools.count(1) if f"{name}.{n}" not in self._names)
                self._copies[use] = next(unused)
                self._store(self._copies[use], self._stored[name])
        self._uses[name] -= self._copies[use] != name
        node.input[position] = self._copies[use]
        return self._copies[use]


def filled(template: bytes, values: Array) -> onnx.ModelProto:
    """Raises ValueError if they do not fit."""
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
    """With external data read and functions expanded, once our own reader has found it sound."""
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


def _make_inferring(norm: NodeProto) -> None:
    """The template is for inference, whichever mode the model was exported in."""
    del norm.output[1:]
    for attribute in norm.attribute:
        if attribute.name == "training_mode":
            attribute.i = 0
