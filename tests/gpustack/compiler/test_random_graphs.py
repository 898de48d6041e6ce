"""Random graphs exercise what single operators cannot: views of views, fusion and the arena's reuse."""

import os

from hypothesis import given, settings
from hypothesis import strategies as st

from support.random_graphs import RandomGraph
from support.random_nodes import DRAWS, grow, new_input

EXAMPLES = int(os.environ.get("GRT_RANDOM_GRAPHS", "120"))
# Fusion and strides go wrong where arithmetic and views meet, so those are drawn more often.
COMMON = ("Add", "Sub", "Mul", "Where", "Relu", "Transpose", "Reshape", "Slice", "Expand", "Concat", "MatMul")
CHOICES = (*DRAWS, *COMMON * 8)


@settings(derandomize=True, deadline=None, database=None, max_examples=EXAMPLES)
@given(seed=st.integers(0, 2**32), size=st.integers(2, 30))
def test_random_graph_matches_onnxruntime(seed, size):
    graph = RandomGraph(seed)
    for _ in range(3):
        new_input(graph)
    while len(graph.nodes) < size:
        recent = graph.tensors[-graph.pick([1, 1, 1, 3, 99]) :]
        grow(graph, graph.pick(CHOICES), graph.pick(recent))
    graph.check()
