"""One split of a random graph, for random ranges, must give onnxruntime's results at every size."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import random_sizes
from support.engines import ENGINES
from support.layers import examples
from support.random_nodes import DRAWS, TYPES, grow
from support.random_ranges import DIMENSIONS, RangedGraph

EXAMPLES = int(os.environ.get("GRT_RANDOM_GRAPHS", "30"))
COMMON = ("Add", "Mul", "Where", "Transpose", "Reshape", "Slice", "Expand", "Concat", "MatMul")
CHOICES = (*DRAWS, *COMMON * 4)


def ranged_graph(seed, size):
    graph = RangedGraph(seed)
    for _ in range(3):
        shape = [graph.pick([1, 2, 3, *DIMENSIONS, *DIMENSIONS]) for _ in range(graph.between(1, 4))]
        graph.tensors.append(graph.fed(graph.random(shape, graph.pick(TYPES))))
    while len(graph.nodes) < size:
        x = graph.pick(graph.tensors[-graph.pick([1, 1, 3, 99, 99]) :])
        if x.rank and x.array.size and graph.chance(0.25):
            graph.pick(random_sizes.DRAWS)(graph, x)
        else:
            grow(graph, graph.pick(CHOICES), x)
    return graph


@pytest.mark.parametrize("engine", ENGINES)
def test_random_graphs_with_random_ranges(engine):
    matches = []

    @examples(EXAMPLES)
    @given(seed=st.integers(0, 2**32), size=st.integers(2, 20))
    def check(seed, size):
        matches.append(ranged_graph([seed, *engine.encode()], size).check(ENGINES[engine]()))

    check()
    assert sum(matches) >= 4 * len(matches)  # Refusals, however well excused, must not be the rule.
