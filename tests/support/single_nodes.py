"""Models of one node. An array is fed as an input, a list is stored as int64, and None is left out."""

import numpy as np
from onnx import helper

from grt.model import Model
from support.networks import assert_matches_oracle, graph_model, run_on_engine


def single(op, *inputs, opset=18, outputs=("y",), **attributes):
    """The model and its feeds. A numpy scalar is stored too, in its own type."""
    given = {f"in{position}": value for position, value in enumerate(inputs)}
    feeds = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
    weights = {name: np.array(value, np.int64) for name, value in given.items() if isinstance(value, list)}
    weights |= {name: value for name, value in given.items() if isinstance(value, np.generic)}
    names = ["" if value is None else name for name, value in given.items()]
    node = helper.make_node(op, names, outputs, **attributes)
    return graph_model([node], feeds, outputs, weights, opset), feeds


def computed(op, *inputs, **options):
    model, feeds = single(op, *inputs, **options)
    return run_on_engine(Model.load(model).split(), feeds)["y"]


def assert_agrees(op, *inputs, **options):
    assert_matches_oracle(*single(op, *inputs, **options))


def counting(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape, dtype=int) + 1).astype(dtype).reshape(shape)
