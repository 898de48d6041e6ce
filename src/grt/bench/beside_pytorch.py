"""Times a sealed job that learns one batch beside PyTorch's steps on it, for `lora` and `distilbert`."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grt.bench.parties import approved, record_in_one_chain
from grt.bench.turns import time_in_turns
from grt.sealed import SealedData, SealedModel, new_training_manifest
from grt.sealed.local_parties import gather
from grt.tensors.arrays import Array
from grt.training import Plan, TrainingStep


class Comparison(NamedTuple):
    """The median times of a step, after the warm-up."""

    sealed_seconds: float
    pytorch_seconds: list[float]  # of each baseline
    ratio: float  # to the fastest of those; the median within a turn
    loss_difference: float  # the greatest at any step, relative to PyTorch's loss


def compare(
    folder: Path,
    step: TrainingStep,
    batch: Mapping[str, Array],
    plan: Plan,
    baselines: Sequence[Iterator[float]],
    timed: range,
) -> Comparison:
    """Each baseline yields its steps' losses. The steps before those in `timed` are the warm-up."""
    host, parties = gather(folder, ["owner", "author"])
    owner, author = parties
    owner.seal_step(step, folder / "model")
    author.seal_data(model := SealedModel(folder / "model"), [batch], folder / "data")
    data, recording = [SealedData(folder / "data")], record_in_one_chain(host, model.skeleton)
    manifest = new_training_manifest(
        model,
        recording,
        data,
        plan,
        [author.name],
        checkpoint_steps=plan.epochs,
        show_loss=True,
        allow_unconfined=True,
        home=host,
    )
    losses: list[list[float]] = [[] for _ in range(1 + len(baselines))]
    with approved(manifest, recording, host, parties) as job:
        steps = job.train(model, data, {author.name: io.BytesIO()}, folder / "checkpoint")
        runners = zip(losses, ((progress.loss or 0.0 for progress in steps), *baselines), strict=True)
        times = time_in_turns([map(kept.append, runner) for kept, runner in runners], timed.stop)
    ours, *theirs = np.array(times)[:, timed.start :]
    return Comparison(
        float(np.median(ours)),
        np.median(theirs, axis=1).tolist(),
        float(np.median(ours / min(theirs, key=np.median))),
        float(np.abs(np.divide(losses[0], losses[1:]) - 1).max()),
    )
