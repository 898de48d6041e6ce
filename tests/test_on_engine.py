"""`OnEngine` gives each model addresses of its own, since the tests of a process share one engine."""

import numpy as np
import pytest

from grt.model import Model
from support.engines import ENGINES
from support.networks import OnEngine, graph_model
from support.training import node


def first_rows(slices):
    """A model whose size table has a cell for each of `slices`."""
    feeds = {"x0": np.arange(9, dtype="f4"), **{f"n{n}": np.array([8 - n]) for n in range(slices)}}
    nodes = [node("Slice", f"x{n} zero n{n}", f"x{n + 1}") for n in range(slices)]
    return Model.load(graph_model(nodes, feeds, [f"x{slices}"], {"zero": [0]})).split(), feeds


@pytest.mark.parametrize("engine", ENGINES)
def test_models_with_size_tables_take_turns_on_one_engine(engine):
    models = {slices: first_rows(slices) for slices in (3, 1, 5)}
    runners = {slices: OnEngine(split, ENGINES[engine]()) for slices, (split, _) in models.items()}
    for slices in 2 * list(models):
        (rows,) = runners[slices].run(models[slices][1]).values()
        assert rows.tolist() == list(range(9 - slices))
