"""Dropout draws from the plan's seed and the batch's number, and only while the model learns."""

import msgspec
import numpy as np
import pytest

from grt.training import Plan, Trainer, TrainingStep
from support.networks import oracle
from support.tapes import model_gradients
from support.training import Venture, network, node, opened

RATIO = 0.25
MODE = {"r": np.float32(RATIO), "on": np.True_}


def dropping_classifier():
    nodes = [node("Gemm", "x u", "a"), node("Dropout", "a r on", "d", seed=7), node("Gemm", "d w")]
    return network(nodes, (4, 4), {"u": (4, 32), "w": (32, 3)} | MODE)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return Venture(tmp_path_factory.mktemp("dropout"), dropping_classifier())


def trainer_for(world, plan, data=None, **options):
    data = data or world.examples
    return Trainer(world.step, data, plan, recording=world.recording, home=world.host, **options)


def test_each_node_drops_its_own_share_and_the_gradient_follows_it():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    nodes = [node("MatMul", "x w", "a"), node("Dropout", "a r on", "b"), node("Dropout", "a r on", "c")]
    model = network([*nodes, node("Concat", "b c", axis=0)], (64, 4), {"w": np.ones((4, 128), "f4")} | MODE)
    rng = np.random.default_rng(0)
    x, direction = rng.uniform(1, 2, (64, 4)).astype("f4"), rng.standard_normal((128, 128), "f4")
    y, found = model_gradients(model, {"x": x}, direction, seed=3)
    first, second = np.split(y != 0, 2)
    assert np.mean(y == 0) == pytest.approx(RATIO, abs=0.02)
    assert np.mean(~first & ~second) == pytest.approx(RATIO**2, abs=0.01)

    w = torch.ones(4, 128, requires_grad=True)
    wanted = (torch.tensor(x) @ w).repeat(2, 1) * torch.tensor(y != 0) / (1 - RATIO)
    wanted.backward(torch.tensor(direction))
    np.testing.assert_allclose(y, wanted.detach(), rtol=1e-5)
    np.testing.assert_allclose(found["w"], w.grad, rtol=1e-4, atol=1e-4)


def test_the_draws_change_with_the_step_and_the_seed_alone(world):
    alike = [{name: array[:1].repeat(4, 0) for name, array in world.examples[0].items()}]

    def losses(seed):  # Neither the batch nor the weights change.
        with trainer_for(world, Plan(5, 1e-30, seed=seed), alike) as trainer:
            return list(trainer.run())

    first = losses(1)
    assert len({*first, *losses(2)}) == 10
    assert losses(1) == first


def test_a_random_operator_draws_from_the_plans_seed_too(world):
    nodes = [node("Gemm", "x w", "a"), node("RandomNormalLike", "a", "noise"), node("Add", "a noise")]
    step = TrainingStep(network(nodes, (4, 4), {"w": (4, 3)}))
    alike = [{name: array[:1].repeat(4, 0) for name, array in world.examples[0].items()}]

    def losses(seed):
        with Trainer(step, alike, Plan(3, 1e-30, seed=seed), home=world.host) as trainer:
            return list(trainer.run())

    first = losses(1)
    assert len({*first, *losses(2)}) == 6 and losses(1) == first


def test_held_out_examples_and_the_trained_model_have_no_dropout(world):
    examples = world.examples[1]
    with trainer_for(world, world.PLAN, held_out=[examples]) as trainer:
        list(trainer.run())
        score, model = trainer.held_out[-1], trainer.model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    logits = oracle(model, {"x": examples["x"]})["y"]
    assert score.loss == pytest.approx(np.mean(np.log(np.exp(logits).sum(1)) - logits[:, 1]), rel=1e-4)


@pytest.mark.parametrize("shares", [1, 2])
def test_a_resumed_sealed_run_with_dropout_is_the_same_bit_for_bit(venture, checkpoint, shares):
    plan = msgspec.structs.replace(venture.PLAN, seed=11, shares=shares)
    with trainer_for(venture, plan) as trainer:
        list(trainer.run())
        wanted = trainer.model().SerializeToString()
    manifest = venture.manifest(plan)
    venture.train(manifest, checkpoint, until=7)
    progress, files = venture.train(manifest, checkpoint, resume=True)
    assert progress[0].step == 5
    assert opened(venture.bob, manifest, files["bob"]).model.SerializeToString() == wanted


def test_a_dropout_in_inference_mode_draws_nothing():
    nodes = [node("Gemm", "x w", "a"), node("Dropout", "a r on")]
    steps = [
        TrainingStep(network(nodes, (4, 4), {"w": (4, 3)} | MODE | {"on": on})) for on in np.bool_([0, 1])
    ]
    assert [b"RandomDraw" in step.split.skeleton for step in steps] == [False, True]
