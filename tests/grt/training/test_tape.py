"""Where gradients flow, and which constants count as a layer's weights."""

import numpy as np
import pytest
from onnx import TensorProto

import grt
from grt.training import TrainingStep
from support.training import assert_gradients, network, node


def dense(*nodes, **weights):
    """The nodes lead from "a", a batch of vectors of 4, to "y"."""
    return network([node("Gemm", "x w", "a"), *nodes], (2, 4), {"w": (4, 4)} | weights)


def test_no_gradient_flows_through_integers():
    place = [node("ArgMax", "a", "n", axis=1), node("CastLike", "n x", "f")]
    assert_gradients(dense(*place, node("Add", "a f")))


def test_weights_that_only_integers_lead_from_are_refused():
    place = [node("ArgMax", "a", "n", axis=1), node("Cast", "n", "f", to=TensorProto.FLOAT)]
    model = dense(*place, node("Gemm", "f u"), u=(1, 3))
    with pytest.raises(grt.InputError, match=r"ArgMax that makes 'n': .* no gradient reaches"):
        TrainingStep(model)
    assert TrainingStep(model, freeze=["w"]).trained == ["u"]


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Less", "a table", "below"), node("Where", "below a table")],
        [node("Cos", "square", "waves"), node("MatMul", "a waves")],
        [
            node("Neg", "square", "rates"),
            node("MatMul", "x rates", "angles"),
            node("Cos", "angles", "waves"),
            node("Mul", "a waves"),
        ],
    ],
)
def test_masks_and_position_encodings_are_no_weights(nodes):
    assert TrainingStep(dense(*nodes, table=(4,), square=(4, 4))).trained == ["w"]


def test_narrow_weights_are_refused_unless_frozen_by_the_name_they_are_stored_under():
    layer = [node("DequantizeLinear", "codes step", "u"), node("MatMul", "a u")]
    model = dense(*layer, codes=np.eye(4, dtype=np.int8), step=np.float32(0.5))
    with pytest.raises(grt.InputError, match="weights 'u' cannot be trained"):
        TrainingStep(model)
    assert TrainingStep(model, freeze=["codes"]).trained == ["w"]
