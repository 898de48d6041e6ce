"""Steps that add up several shares, clipping, AdamW, the losses, and held-out scores."""

import json
import math
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grt
from client_tee.protocol.training_loop import TrainingLoop
from grt.errors import InputError
from grt.home.folder import Home
from grt.sealed import SealedData, SealedModel, describe, new_training_manifest
from grt.training import Plan, Trainer, TrainingStep
from support.networks import oracle
from support.training import by_name, classifier, examples_of, network, node, opened, stored, take_steps

KEPT = Path(__file__).with_name("release_0_1")


def dense(last=None, shape=(6, 5, 4)):
    nodes = [node("MatMul", "x w", "a"), node("Tanh", "a", "t"), node("MatMul", "t v", "z" if last else "y")]
    return network([*nodes, *([node(last, "z")] if last else [])], shape, {"w": (4, 7), "v": (7, 5)})


def truth(loss, rng, count=6):
    if "cross" not in loss or "binary" in loss:
        return {"targets": rng.random((count, 5, 5), np.float32)}
    return {"labels": np.where(rng.random((count, 5)) < 0.4, -100, rng.integers(0, 5, (count, 5)))}


@pytest.mark.parametrize(
    ("loss", "last", "optimiser", "clip_norm"),
    [
        ("token-cross-entropy", None, "adamw", 0.05),
        ("token-cross-entropy", "Softmax", "sgd", 1000.0),
        ("cross-entropy", None, "sgd", 0.05),
        ("binary-cross-entropy", None, "adamw", 0.01),
        ("binary-cross-entropy", "Sigmoid", "adam", 0.01),
        ("squared-error", None, "sgd", 0.1),
    ],
)
def test_losses_and_optimisers_are_pytorchs(loss, last, optimiser, clip_norm):
    torch = pytest.importorskip("torch")
    functions, rng = torch.nn.functional, np.random.default_rng(0)
    step = TrainingStep(dense(last), loss=loss, optimiser=optimiser)
    batches = [{"x": rng.standard_normal((6, 5, 4), np.float32)} | truth(loss, rng) for _ in range(4)]
    plan = Plan(1, 0.05, "constant", weight_decay=0.3, clip_norm=clip_norm)
    losses, (weights, *_) = take_steps(step, batches, plan)

    tensors = {name: torch.tensor(it, requires_grad=True) for name, it in stored(dense()).items()}
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optimiser]
    theirs = kind(tensors.values(), 0.05, weight_decay=0.3, **{"momentum": 0.9} if optimiser == "sgd" else {})
    function = {
        "token-cross-entropy": lambda y, labels: functions.cross_entropy(y.transpose(1, 2), labels),
        "cross-entropy": functions.cross_entropy,
        "binary-cross-entropy": functions.binary_cross_entropy_with_logits,
        "squared-error": functions.mse_loss,
    }[loss]
    for batch, found in zip(batches, losses, strict=True):
        x, answers = map(torch.tensor, batch.values())
        theirs.zero_grad()
        wanted = function((x @ tensors["w"]).tanh() @ tensors["v"], answers)
        wanted.backward()
        torch.nn.utils.clip_grad_norm_(tensors.values(), clip_norm)
        theirs.step()
        assert found == pytest.approx(wanted.item(), rel=1e-5)
    for name, tensor in by_name(step, weights).items():
        np.testing.assert_allclose(tensor, tensors[name].detach(), atol=2e-5)


def test_the_norm_covers_a_long_gradient():
    step = TrainingStep(network([node("MatMul", "x w")], (2, 100), {"w": (100, 101)}), loss="squared-error")
    batch = {"x": np.ones((2, 100), np.float32), "targets": np.zeros((2, 101), np.float32)}
    _, (_, momentum) = take_steps(step, [batch], Plan(1, 0.1, clip_norm=0.25))
    assert np.linalg.norm(momentum) == pytest.approx(0.25, rel=1e-5)


def test_a_batch_whose_labels_are_all_ignored_changes_nothing():
    step = TrainingStep(dense(), loss="token-cross-entropy")
    batch = {"x": np.ones((6, 5, 4), np.float32), "labels": np.full((6, 5), -100)}
    losses, (weights, _) = take_steps(step, [batch], Plan(1, 0.1))
    assert losses == [0] and np.array_equal(weights, step.initial)


def test_shares_give_the_step_of_one_large_batch_and_held_out_data_is_scored(venture):
    rng = np.random.default_rng(0)
    data, held = (
        {"x": rng.standard_normal((count, 5, 4), np.float32), "labels": rng.integers(0, 5, (count, 5))}
        for count in (12, 7)
    )
    runs = []
    for batch, shares in ((6, 1), (2, 3)):
        step = TrainingStep(dense(shape=(batch, 5, 4)), loss="token-cross-entropy")
        with Trainer(
            step, [data], Plan(2, 0.1, shares=shares), home=venture.host, held_out=[held]
        ) as trainer:
            runs.append((list(trainer.run()), trainer.weights(), trainer.held_out))
    for whole, in_shares in zip(*runs, strict=True):
        np.testing.assert_allclose(in_shares, whole, rtol=1e-5, atol=1e-6)
    assert len(runs[0][0]) == 4 and len(runs[0][2]) == 3
    for weights, score in ((step.initial, runs[1][2][0]), (runs[1][1], runs[1][2][-1])):
        tensors = by_name(step, weights)
        logits = np.tanh(held["x"] @ tensors["w"]) @ tensors["v"]
        logs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        assert score.loss == pytest.approx(
            -np.take_along_axis(logs, held["labels"][..., None], -1).mean(), 1e-5
        )
        assert score.accuracy == pytest.approx(np.mean(logits.argmax(-1) == held["labels"]))


def test_held_out_examples_are_scored_with_the_running_statistics(venture):
    held = examples_of(1, 4)
    with Trainer(venture.step, venture.examples, Plan(1, 0.1), home=venture.host, held_out=[held]) as trainer:
        list(trainer.run())
        logits = oracle(trainer.model(), {"x": held["x"]})["y"]
        wanted = np.mean(np.log(np.exp(logits).sum(1)) - logits[:, 1])
        assert trainer.held_out[-1].loss == pytest.approx(wanted, 1e-4)


def test_a_sealed_job_in_shares_is_the_plain_one_even_if_resumed(venture, tmp_path):
    plan = Plan(3, 0.1, shares=3, clip_norm=0.5)
    manifest = venture.manifest(plan, checkpoint_steps=1)
    assert "batches of 12, in 3 shares of 4" in describe(manifest) and "norm of 0.5" in describe(manifest)
    venture.train(manifest, tmp_path / "checkpoint", until=3)
    progress, files = venture.train(manifest, tmp_path / "checkpoint", resume=True)
    assert [each.step for each in progress] == [4, 5, 6]
    with Trainer(
        venture.step, venture.examples, plan, recording=venture.recording, home=venture.host
    ) as trainer:
        list(trainer.run())
        assert opened(venture.bob, manifest, files["bob"]).model == trainer.model()


@given(
    st.lists(st.tuples(st.integers(4, 20), st.integers(0, 9)), min_size=3, max_size=4),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_each_held_out_example_is_scored_once_an_epoch_and_never_trained_on(sets, batch, shares):
    loop = TrainingLoop(Plan(2, 0.1, shares=shares), [kept for kept, _ in sets], batch, list(map(sum, sets)))
    held = [(number, kept + extra) for number, (kept, count) in enumerate(sets) for extra in range(count)]
    rounds = list(loop.rounds_from(0))
    for epoch in range(3):
        scored = [each for each in rounds if each.settings is None and each.epoch == epoch]
        assert [
            it for each in scored for part in each.batches for it in part.examples[: part.counted]
        ] == held
    trained = {
        it for each in rounds if each.settings is not None for part in each.batches for it in part.examples
    }
    assert trained.isdisjoint(held)
    assert [each.step for each in rounds if each.ends_step] == list(range(loop.steps))
    batches = [part for each in rounds for part in each.batches]
    assert len({part.number for part in batches}) == len(batches)
    assert {len(part.examples) for part in batches} == {batch}
    resumed = [each.batches for each in loop.rounds_from(1)]
    assert resumed == [each.batches for each in rounds if each.step >= 1]


def test_a_plan_that_uses_nothing_new_has_the_keys_that_it_had():
    assert (
        msgspec.to_builtins(Plan(1, 0.1)).keys()
        == json.loads((KEPT / "job.json").read_bytes())["plan"].keys()
    )


@pytest.mark.parametrize(
    "setting", [{"shares": 0}, {"shares": 5000}, {"clip_norm": 0}, {"clip_norm": math.nan}]
)
def test_a_bad_setting_is_named(venture, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        venture.manifest(Plan(1, 0.1, **setting))


def test_too_many_shares_for_the_data_are_refused(venture):
    with pytest.raises(InputError, match="only 26 examples for a batch size of 28; give fewer --shares"):
        venture.manifest(Plan(1, 0.1, shares=7))


def test_a_recording_by_release_0_1_still_trains_but_not_in_shares(venture, tmp_path):
    home, recording = (
        Home(shutil.copytree(KEPT / "host", tmp_path / "host")),
        grt.Recording.load(KEPT / "recording"),
    )
    step, runs = TrainingStep(classifier(), optimiser="adam"), []
    for options in ({"recording": recording, "home": home}, {"home": venture.host}):
        with Trainer(step, venture.examples, Plan(1, 0.1), **options) as trainer:
            runs.append(list(trainer.run()))
    np.testing.assert_allclose(*runs, rtol=1e-4)
    with pytest.raises(InputError, match="no shares"):
        Trainer(step, venture.examples, Plan(1, 0.1, shares=2), recording=recording, home=home)
    data = [SealedData(KEPT / "bob.data")]
    with pytest.raises(InputError, match="no shares"):
        new_training_manifest(
            SealedModel(KEPT / "model.sealed"), recording, data, Plan(1, 0.1, shares=2), ["bob"], home=home
        )
