"""On the cpu engine, the bits of a row of attention or of a product depend on no other row."""

import numpy as np
import pytest
from onnx import helper

from grt.model import Model
from grt_models.language.batch import MAX_SLOTS
from support.engines import cpu_engine
from support.independent_rows import assert_attention_is_independent, assert_rounded_rows_are_independent
from support.networks import OnEngine, graph_model


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("members", "size"), [(1, 64), (2, 6), (3, 128), (4, 80), (7, 44)])
def test_a_token_attends_as_it_would_alone(members, size, dtype):
    assert_attention_is_independent(cpu_engine(3), members, size, dtype)


def test_rounded_rows_are_multiplied_as_each_would_be_alone():
    assert_rounded_rows_are_independent(cpu_engine(3))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("tied", [False, True])
def test_rows_of_floats_are_multiplied_as_each_would_be_alone(tied, dtype):
    numbers = np.random.default_rng(0)
    x, table = numbers.standard_normal((MAX_SLOTS, 301), np.float32), numbers.standard_normal((603, 301))
    nodes = [
        helper.make_node("Gather", ["table" if tied else "other", "token"], ["found"]),
        helper.make_node("Cast", ["table"], ["wide"], to=1),
        helper.make_node("Gemm", ["x", "wide"], ["y"], transB=1),
    ]
    token, weights = np.zeros(1, np.int64), {"table": table.astype(dtype), "other": table[:2]}
    model = graph_model(nodes, {"x": x, "token": token}, ["y", "found"], weights)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    split = Model.load(model).split(shapes={"x": (range(1, MAX_SLOTS + 1), 301)})
    on_engine = OnEngine(split, cpu_engine(3))
    alone = np.concatenate([on_engine.run({"x": row[None], "token": token})["y"] for row in x])
    np.testing.assert_allclose(alone, x @ weights["table"].T.astype(np.float64), atol=1e-4)
    for count in (*range(2, 15), MAX_SLOTS):
        np.testing.assert_array_equal(on_engine.run({"x": x[:count], "token": token})["y"], alone[:count])


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_tall_product_gives_the_rows_of_a_short_one(transposed):
    numbers = np.random.default_rng(0)
    a, b = numbers.standard_normal((803, 301), np.float32), numbers.standard_normal((301, 790), np.float32)

    def product(rows):
        feeds = {"a": rows.T.copy(), "b": b.T.copy()} if transposed else {"a": rows, "b": b}
        node = helper.make_node("Gemm", ["a", "b"], ["y"], transA=transposed, transB=transposed)
        return OnEngine(Model.load(graph_model([node], feeds)).split(), cpu_engine(3)).run(feeds)["y"]

    tall = product(a)
    np.testing.assert_allclose(tall, a.astype(np.float64) @ b, atol=1e-4)
    np.testing.assert_array_equal(tall[-20:], product(a[-20:]))
