"""Holds one split for ranges of shapes against onnxruntime, at many sizes."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from grt.model import Model
from support.layers import real
from support.networks import OnEngine, assert_same_outputs, oracle


class Varying:
    """An input whose shape may name dimensions. `fill` takes the shape of a run, and the sizes by name."""

    def __init__(self, *shape, dtype=np.float32, fill=None):
        self.shape, self.dtype, self.fill = shape, np.dtype(dtype), fill

    def array(self, sizes, seed):
        shape = [sizes.get(size, size) for size in self.shape]
        if self.fill:
            return np.array(np.broadcast_to(self.fill(shape, sizes), shape), self.dtype)
        if self.dtype.kind == "f":
            return real(*shape, dtype=self.dtype, seed=seed)
        return np.random.default_rng(seed).integers(0, 2 if self.dtype == bool else 100, shape, self.dtype)


class RangedModel:
    """Nodes, with their `Varying` inputs and their weights by name."""

    def __init__(self, nodes, tensors, outputs=("y",), opset=22):
        self.inputs = {name: given for name, given in tensors.items() if isinstance(given, Varying)}
        weights = [
            numpy_helper.from_array(_weight(given), name)
            for name, given in tensors.items()
            if name not in self.inputs
        ]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(given.dtype), given.shape)
            for name, given in self.inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, "test", inputs, results, weights)
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, **sizes):
        return {name: given.array(sizes, seed) for seed, (name, given) in enumerate(self.inputs.items())}

    def split(self, **sizes):
        """Each dimension's range runs from the least to the greatest of its sizes."""
        dims = {name: range(min(values), max(values) + 1) for name, values in sizes.items()}
        return Model.load(self.model).split(dims=dims)

    def check(self, tolerance=1e-4, engine=None, judge=oracle, **sizes):
        """Runs every combination of the sizes that are listed for each dimension."""
        if engine:
            engine.scrub()  # The cuda engine may still mirror an earlier size table, at the same address.
        running = OnEngine(self.split(**sizes), engine)
        for values in itertools.product(*sizes.values()):
            feeds = self.feeds(**dict(zip(sizes, values, strict=True)))
            try:
                assert_same_outputs(running.run(feeds), judge(self.model, feeds), tolerance)
            except AssertionError as error:
                raise AssertionError(f"at {dict(zip(sizes, values, strict=True))}: {error}") from None
        return running


def ranged_node(op, *inputs, opset=22, outputs=1, **attributes):
    """A `Varying` is fed, None is left out, and anything else is stored in the model."""
    names = ["" if given is None else f"in{position}" for position, given in enumerate(inputs)]
    results = [f"out{position}" for position in range(outputs)]
    domain, _, op = op.rpartition(".")
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    tensors = {name: given for name, given in zip(names, inputs, strict=True) if name}
    return RangedModel([node], tensors, results, opset)


def _weight(given):
    array = np.asarray(given)
    return array.astype(np.float32) if isinstance(given, list | float) and array.dtype == float else array
