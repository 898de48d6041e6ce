"""Running one node, for the tests of the layers."""

import numpy as np
from hypothesis import HealthCheck, settings
from onnx import helper
from onnx.reference import ReferenceEvaluator

from grt.model import Model
from support.networks import assert_same_outputs, compiled, graph_model, oracle, run_on_engine


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def real(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng((seed, *shape)).standard_normal(shape)).astype(dtype)


class Node:
    """An array is fed as an input, a list is stored in the model, and None is left out."""

    def __init__(self, op, *inputs, opset=22, outputs=1, **attributes):
        given = {f"in{position}": value for position, value in enumerate(inputs)}
        self.feeds = {name: np.asarray(v) for name, v in given.items() if not isinstance(v, list | None)}
        stored = {
            name: np.array(v, np.int64 if v and isinstance(v[0], int) else np.float32)
            for name, v in given.items()
            if isinstance(v, list)
        }
        names = ["" if value is None else name for name, value in given.items()]
        results = [f"out{position}" for position in range(outputs)]
        node = helper.make_node(op, names, results, **attributes)
        self.model = graph_model([node], self.feeds, results, stored, opset)

    def run(self):
        return list(run_on_engine(Model.load(self.model).split(), self.feeds).values())

    def jobs(self):
        return len(compiled(Model.load(self.model).split()).jobs)

    def expected(self):
        return list(oracle(self.model, self.feeds).values())

    def check(self, wanted=None, tolerance=1e-4):
        """Against onnxruntime, unless the outputs are given."""
        wanted = self.expected() if wanted is None else wanted
        assert_same_outputs(dict(enumerate(self.run())), dict(enumerate(wanted)), tolerance)

    def check_with_reference(self):
        """For what onnxruntime lacks, or does otherwise than ONNX's node tests."""
        self.check(ReferenceEvaluator(self.model).run(None, self.feeds))
