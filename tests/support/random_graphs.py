"""Grows random graphs, a node at a time, and holds their results to onnxruntime's.

onnxruntime runs each node as it is drawn. That gives its shape and type, and drops a node whose operator
or type the opset lacks. It also tells which values are exact: only those may meet an operator that jumps,
such as Floor or ArgMax, since there two correct roundings would lead far apart.
"""

from typing import NamedTuple

import numpy as np
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from grt.model import Model
from support.networks import graph_model, oracle, run_on_engine

OPSETS = (9, 10, 11, 12, 13, 14, 16, 17, 18, 19, 20, 22, 23, 24, 26)
REFUSALS = (
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.NotImplemented,
    runtime.RuntimeException,
)
_MAX_ELEMENTS = 4000
_MAX_MAGNITUDE = 120


class Tensor(NamedTuple):
    name: str
    array: np.ndarray
    exact: bool

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype


class RandomGraph:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick(OPSETS)
        self.nodes, self.feeds, self.weights = [], {}, {}
        self.tensors, self.results = [], []  # all that a node may read, and what the nodes made

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def flag(self, since=0):
        """None leaves an attribute out."""
        return self.pick([None, 0, 1]) if self.opset >= since else None

    def axis(self, rank):
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.between(1, max(rank, 1))].tolist()
        return [axis - rank if self.opset >= 11 and self.chance() else axis for axis in chosen]

    def random(self, shape, dtype):
        """Few distinct values, so that there are ties."""
        kind = np.dtype(dtype).kind
        numbers = self.rng.integers(*{"b": (0, 2), "u": (0, 6), "i": (-5, 6), "f": (-8, 9)}[kind], shape)
        return np.asarray(numbers / 4 if kind == "f" else numbers).astype(dtype)

    def fixed(self, values, dtype=np.int64):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(values, dtype)
        return Tensor(name, self.weights[name], True)

    def fed(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = np.asarray(array)
        return Tensor(name, self.feeds[name], True)

    def data(self, array):
        return self.fed(array) if self.chance() else self.fixed(array, np.asarray(array).dtype)

    def partner(self, shape, dtype, exact=False):
        """A tensor of this shape and type, and if possible one that the graph has already."""
        fitting = [
            each
            for each in self.tensors
            if (each.shape, each.dtype) == (tuple(shape), dtype) and (each.exact or not exact)
        ]
        return self.pick(fitting) if fitting and self.chance(0.8) else self.data(self.random(shape, dtype))

    def add(self, op, *inputs, outputs=1, rounds=False, **attributes):
        """Returns the first result, or None if the node was dropped."""
        names = [f"t{len(self.nodes)}_{number}" for number in range(outputs)]
        attributes = {name: value for name, value in attributes.items() if value is not None}
        inputs = list(inputs)
        while inputs[-1] is None:
            inputs.pop()
        node = helper.make_node(op, [each.name if each else "" for each in inputs], names, **attributes)
        feeds = {each.name: each.array for each in inputs if each}
        try:
            arrays = oracle(graph_model([node], feeds, names, opset=self.opset), feeds)
        except REFUSALS:
            return None
        if not all(map(is_tame, arrays.values())):
            return None
        exact = not rounds and all(each.exact for each in inputs if each)
        made = [Tensor(name, array, exact and is_short(array)) for name, array in arrays.items()]
        self.nodes.append(node)
        self.tensors += made
        self.results += made
        return made[0]

    def finish(self):
        """Returns the model, its inputs and its outputs."""
        read = {name for node in self.nodes for name in node.input}
        outputs = [each for each in self.results if each.name not in read or self.chance(0.1)]
        feeds = {name: array for name, array in self.feeds.items() if name in read}
        weights = {name: array for name, array in self.weights.items() if name in read}
        model = graph_model(self.nodes, feeds, [each.name for each in outputs], weights, self.opset)
        return model, feeds, outputs

    def story(self):
        return f"opset {self.opset}\n" + "\n".join(map(helper.printable_node, self.nodes))

    def check(self):
        model, feeds, outputs = self.finish()
        computed, story = run_on_engine(Model.load(model).split(), feeds), self.story()
        for name, wanted, exact in outputs:
            assert_close(computed[name], wanted, exact, f"{name} in {story}")


def assert_close(have, wanted, exact, message):
    if exact or wanted.dtype.kind != "f":
        np.testing.assert_array_equal(have, wanted, message, strict=True)
    else:
        slack = 1e-2 if wanted.dtype == np.float16 else 5e-4
        np.testing.assert_allclose(have, wanted, slack, slack, err_msg=message, strict=True)


def is_tame(array):
    return array.size <= _MAX_ELEMENTS and array.ndim <= 6 and (abs(array * 1.0) <= _MAX_MAGNITUDE).all()


def is_short(array):
    """Whether so few bits are in use that a sum or a product cannot have been rounded."""
    return array.dtype.kind != "f" or not (array * 16 % 1).any()
