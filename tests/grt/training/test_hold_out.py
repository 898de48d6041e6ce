"""Holding out a share: which examples are chosen, and the scores that receivers get on them."""

import numpy as np
import pytest

import grt
from grt.sealed import SealedData, new_training_manifest
from grt.training import DataFile, Plan, Trainer
from grt.training.datasets import Dataset
from grt.training.hold_out import is_held_out, parse_share
from grt.training.readers.examples import ExampleKind
from support.commands import Device
from support.training import examples_of, opened, stored

NAMES = "owl", "cat", "dog"


@pytest.mark.parametrize("share", [0.1, "20%", "0,25", 0.101, 0.15, 0.3, 1 / 3, 0.5, 0.9])
@pytest.mark.parametrize("classes", [2, 3, 5, 10])
def test_each_class_gives_up_its_share_whether_classes_are_sorted_or_take_turns(share, classes):
    records, fraction = np.arange(1000 * classes), parse_share(share)
    held = is_held_out(records, fraction)
    assert abs(held.sum() - fraction * len(records)) <= 2
    for labels, slack in ((records // 1000, 2), (records % classes, 15)):
        assert np.abs(np.bincount(labels[held], minlength=classes) - 1000 * float(fraction)).max() <= slack


@pytest.mark.parametrize("share", [1, "10", -0.1, "nan", "inf", "some", "100%", 1e-9, 0.001])
def test_a_share_that_leaves_a_side_empty_is_refused(world, share):
    with pytest.raises(grt.InputError, match="share"):
        Dataset([world.examples[0]], ExampleKind(world.step.fields, 3), share)


def table(path, examples):
    rows = zip(examples["x"].tolist(), examples["labels"], strict=True)
    path.write_text("a;b;c;d;Kind\n" + "".join(f"{';'.join(map(str, x))};{NAMES[y]}\n" for x, y in rows))
    return DataFile(path, classes=NAMES)


def scores_by_numpy(model, x, labels):
    w = stored(model)
    normal = (x @ w["secret_name"] - w["m"]) / np.sqrt(w["v"] + 1e-5) * w["s"] + w["b"]
    logits = np.maximum(normal, 0) @ w["w"] + w["c"]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(x)), labels]
    return losses.mean(), np.mean(logits.argmax(1) == labels)


@pytest.mark.parametrize("plan", [Plan(3, 0.05), Plan(3, 0.05, shares=2)])
def test_receivers_get_the_trainers_scores_also_after_a_resume(venture, tmp_path, checkpoint, plan):
    sources = [table(tmp_path / f"{label}.csv", examples_of(label, 20)) for label in range(3)]
    shares, paths = [0.25, 0, 0.3], [tmp_path / party.name for party in venture.parties]
    for party, source, path, share in zip(venture.parties, sources, paths, shares, strict=True):
        party.seal_data(venture.model, [source], path, hold_out=share)
    data = list(map(SealedData, paths))
    assert [each.card.held_out for each in data] == [5, 0, 6]
    options = {"recording": venture.recording, "home": venture.host, "hold_out": shares}
    with Trainer(venture.step, sources, plan, **options) as plain:
        list(plain.run())
        scores, model, epoch = plain.held_out, plain.model(), plain.steps // 3
    sets = [Dataset([sources[at]], ExampleKind(venture.step.fields, 3), shares[at]) for at in (0, 2)]
    held = zip(*([array[-each.held_out :] for array in each.load()] for each in sets), strict=True)
    np.testing.assert_allclose(scores[-1], scores_by_numpy(model, *map(np.concatenate, held)), rtol=1e-4)
    assert len(scores) == 4 and scores[-1].loss < scores[0].loss
    options = {"checkpoint_steps": epoch // 2, "allow_unconfined": True, "home": venture.host}
    manifest = new_training_manifest(venture.model, venture.recording, data, plan, ["bob"], **options)
    results = [venture.train(manifest, checkpoint, data=data)[1]["bob"]]
    for stop in (epoch, epoch + epoch // 2):  # at the end of an epoch, and in the middle of one
        checkpoint.unlink(missing_ok=True)
        venture.train(manifest, checkpoint, until=stop, data=data)
        progress, files = venture.train(manifest, checkpoint, resume=True, data=data)
        assert progress[0].step == stop + 1
        results.append(files["bob"])
    for result in results:
        trained = opened(venture.bob, manifest, result)
        assert (trained.held_out, trained.model) == (scores, model)


@pytest.mark.slow
def test_the_commands_hold_out_a_share_and_print_its_scores(venture, tmp_path, checkpoint):
    bob, source = Device(tmp_path), table(tmp_path / "own.csv", examples_of(1, 20))
    bob.home = venture.folder / "bob"
    seal = (
        "seal",
        "data",
        "own.csv",
        "--model",
        venture.folder / "model.sealed",
        "-o",
        "own",
        "--hold-out=20%",
    )
    assert "list them all with --classes" in bob.refusal(2, *seal)
    assert bob.report(*seal, "--classes", "owl,cat,dog")["held_out"] == 4
    said = bob.run(*seal, "--classes", "owl,cat,dog")
    assert "learns 'kind' from 'a', 'b', 'c', 'd'" in said and "20 examples (4 held out)" in said
    data, plan = [venture.data[0], SealedData(tmp_path / "own"), venture.data[2]], venture.PLAN
    options = {"allow_unconfined": True, "home": venture.host}
    manifest = new_training_manifest(venture.model, venture.recording, data, plan, ["bob"], **options)
    (tmp_path / "job.json").write_bytes(manifest)
    (tmp_path / "result").write_bytes(venture.train(manifest, checkpoint, data=data)[1]["bob"])
    said = bob.run("job", "open", "job.json", "result", "-o", "trained.onnx")
    sources, options = [venture.examples[0], source, venture.examples[2]], {"home": venture.host}
    with Trainer(venture.step, sources, plan, hold_out=[0, 0.2, 0], **options) as plain:
        list(plain.run())
        first, *_, last = plain.held_out
    assert f"before training: loss {first.loss:.4g}, accuracy {first.accuracy:.1%}" in said
    assert f"after epoch 3: loss {last.loss:.4g}, accuracy {last.accuracy:.1%}" in said
