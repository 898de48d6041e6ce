"""Which tensors of a transformer are trained, and that the same patterns count for nothing elsewhere."""

import numpy as np
import pytest

from gpustack import skeleton
from grt.training import TrainingStep
from support.networks import graph_model, oracle
from support.training import ints, network, node

_RNG = np.random.default_rng(0)
TABLE = _RNG.standard_normal((9, 4), np.float32)
TOKENS = {"x": _RNG.integers(0, 9, (2, 3))}


def decoder(head):
    """One attention, with a rotary table, a scale and a mask, before a norm that is written out."""
    nodes = [
        node("Gather", "table x", "e"),
        node("MatMul", "e w", "q"),
        node("Mul", "q cosines", "turned"),
        node("Transpose", "turned", "k", perm=[0, 2, 1]),
        node("MatMul", "turned k", "scores"),
        node("Mul", "scores scale", "scaled"),
        node("Add", "scaled mask", "masked"),
        node("Softmax", "masked", "p"),
        node("MatMul", "p e", "a"),
        node("Mul", "a a", "squares"),
        node("ReduceMean", "squares last", "mean"),
        node("Sqrt", "mean", "root"),
        node("Div", "a root", "unit"),
        node("Mul", "gain unit", "n"),
        node("MatMul", "n head"),
    ]
    weights = {
        "table": TABLE,
        "head": head,
        "w": np.eye(4, dtype="f4"),
        "gain": np.ones(4, "f4"),
        "cosines": np.cos(np.arange(12, dtype="f4")).reshape(3, 4),
        "scale": np.float32(0.5),
        "mask": np.triu(np.full((3, 3), -np.inf, "f4"), 1),
        "last": ints(-1),
    }
    return graph_model(nodes, TOKENS, weights=weights, opset=18)


def test_tables_and_gains_are_trained_but_not_masks_scales_or_rotary_tables():
    step = TrainingStep(decoder(TABLE.T + 1), loss="token-cross-entropy")
    assert (step.trained, step.fixed, step.tied) == (["head", "gain", "w", "table"], ["cosines", "mask"], [])


def test_a_head_that_an_exporter_folded_is_tied_to_its_table_again():
    step = TrainingStep(model := decoder(TABLE.T), loss="token-cross-entropy")
    assert (sorted(step.trained), step.tied) == (["gain", "table", "w"], ["table"])
    np.testing.assert_array_equal(oracle(step.model(step.initial), TOKENS)["y"], oracle(model, TOKENS)["y"])


@pytest.mark.parametrize(("frozen", "other"), [("table", "head"), ("head", "table")])
def test_freezing_a_table_or_its_folded_head_leaves_the_other_to_be_trained(frozen, other):
    step = TrainingStep(decoder(TABLE.T), loss="token-cross-entropy", freeze=[frozen])
    assert (sorted(step.trained), step.tied) == (sorted(["gain", other, "w"]), [])


def test_the_scaling_of_a_residual_branch_stays_fixed_in_a_model_without_norms():
    nodes = [node("MatMul", "x w", "a"), node("Mul", "a factors", "b"), node("Add", "x b")]
    step = TrainingStep(network(nodes, (2, 4), {"w": (4, 4), "factors": (4,)}))
    assert (step.trained, step.fixed) == (["w"], ["factors"])


def test_an_attention_before_all_that_is_trained_keeps_no_probabilities():
    nodes = [node("Attention", "x x x", "a"), node("MatMul", "a w")]
    step = TrainingStep(network(nodes, (2, 2, 3, 4), {"w": (4, 4)}, opset=23), loss="squared-error")
    assert [it.outputs for it in skeleton.decode(step.split.skeleton).nodes if it.op == "Attention"] == [1]


ANGLES = np.arange(8, dtype="f4")[:, None] * np.float32([1, 0.01])
SINUSOIDS = np.concatenate([np.sin(ANGLES), np.cos(ANGLES)], axis=1)


@pytest.mark.parametrize("read", [node("Identity", "positions", "p"), node("Gather", "positions x", "p")])
@pytest.mark.parametrize(
    ("positions", "also_train", "is_trained"),
    [
        (SINUSOIDS, [], False),
        (SINUSOIDS, ["positions"], True),
        (SINUSOIDS[_RNG.permutation(8)], [], True),
        (np.ones((8, 4), "f4"), [], True),
    ],
)
def test_a_table_of_sines_and_cosines_is_not_taken_for_learnt_positions(
    read, positions, also_train, is_trained
):
    nodes = [node("Gather", "table x", "e"), read, node("Add", "e p")]
    weights = {"table": TABLE, "positions": positions}
    model = graph_model(nodes, {"x": np.zeros((2, 8), np.int64)}, weights=weights, opset=18)
    step = TrainingStep(model, also_train=also_train)
    assert ("positions" in step.trained, step.fixed) == (is_trained, [] if is_trained else ["positions"])
