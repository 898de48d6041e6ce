"""Holds the parts of the `grt job` commands that concern joint training.

These are the training options of `grt job new`, the progress that `grt job run` and `grt job resume` show,
and the losses that `grt job open` prints.
"""

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from grt.cli.output import ProgressDisplay, emit
from grt.errors import InputError
from grt.files import read_file

if TYPE_CHECKING:
    from grt.sealed import training_host
    from grt.sealed.results import Trained
    from grt_trust.jobs.training_manifest import Plan

Data = Annotated[
    list[Path] | None, Option(metavar="FILE", help="Training: a party's sealed data; one for each.")
]
Epochs = Annotated[int | None, Option(metavar="N", help="Training: passes over all the data.")]
Rate = Annotated[float | None, Option(metavar="X", help="Training: the learning rate at its highest.")]
Schedule = Annotated[
    str | None,
    Option(
        metavar="KIND",
        help="Training: cosine (default), constant, or step:30,60 for a tenth after those epochs.",
    ),
]
Warmup = Annotated[int | None, Option(metavar="N", help="Training: steps over which the rate first rises.")]
Momentum = Annotated[float | None, Option(metavar="X", help="Training: also Adam's beta1. [default: 0.9]")]
Decay = Annotated[
    float | None, Option(metavar="X", help="Training: an L2 penalty, or AdamW's decay. [default: 0]")
]
Beta2 = Annotated[float | None, Option(metavar="X", help="Training with Adam. [default: 0.999]")]
Epsilon = Annotated[float | None, Option(metavar="X", help="Training with Adam. [default: 1e-8]")]
Seed = Annotated[
    int | None,
    Option(metavar="N", help="Training: decides the order of the examples, and Dropout. [default: 0]"),
]
Shares = Annotated[
    int | None,
    Option(
        "--shares", "--accumulate", metavar="N", help="Training: batches that each step adds up. [default: 1]"
    ),
]
ClipNorm = Annotated[
    float | None, Option(metavar="X", help="Training: the greatest norm of a step's gradient.")
]
CheckpointSteps = Annotated[
    int | None, Option(metavar="N", help="Training: steps between checkpoints. [default: an epoch]")
]
ShowLoss = Annotated[bool, Option("--show-loss", help="Training: let the host see each step's loss.")]
Architecture = Annotated[
    Path | None,
    Option(metavar="FILE", help="Training: derive the step from this weightless model, and check it."),
]

_SMOOTHING = 0.1  # the weight of a new step in the moving average of the loss that is shown


def refuse_options(kind: str, **given: object) -> None:
    """Refuses any of these options that was given, since this `kind` of job would ignore it."""
    if used := [name for name, value in given.items() if value is not None and value is not False]:
        raise InputError(f"--{used[0].replace('_', '-')} is not for {kind}; leave it out")


def parse_plan(settings: Mapping[str, Any]) -> "Plan":
    """Returns the training plan that the options describe. A setting of None takes its default."""
    from grt_trust.jobs.training_manifest import Plan

    given = {name: value for name, value in settings.items() if value is not None}
    if not {"epochs", "learning_rate"} <= given.keys():
        raise InputError("the model is sealed for training; give --epochs and --learning-rate")
    schedule = given.pop("schedule", "cosine")
    kind, _, drops = schedule.partition(":")
    with contextlib.suppress(ValueError):
        if kind in ("cosine", "constant", "step") and bool(drops) == (kind == "step"):
            return Plan(schedule=kind, drops=tuple(map(int, drops.split(","))) if drops else (), **given)
    raise InputError(f"--schedule must be cosine, constant, or like step:30,60, not {schedule[:60]!a}")


def check_step(manifest: bytes, architecture: Path | None) -> str:
    """Checks the manifest's step if there is an architecture, and returns the lines that say so."""
    from grt.sealed import step_check
    from grt.training.architecture import MAX_SIZE

    if architecture is None:
        return step_check.UNCHECKED
    with ProgressDisplay() as progress:
        progress.stage("deriving the step")
        return step_check.check_step(manifest, read_file(architecture, MAX_SIZE, "architecture"))


def show_progress(
    steps: "Iterator[training_host.Progress]", epoch_steps: int, progress: ProgressDisplay
) -> dict[str, Any]:
    """Runs the steps, showing progress and a line for each epoch. Returns what `--json` reports."""
    started = time.monotonic()
    first_step = 0
    smoothed_loss: float | None = None
    epoch_losses: list[float] = []
    facts: dict[str, Any] = {}
    for step, total, loss, _ in steps:
        if not first_step:  # loading is no guide to the time that is left
            started = time.monotonic()
            first_step = step
        epoch = (step + epoch_steps - 1) // epoch_steps
        position = f"epoch {epoch} of {total // epoch_steps}, step {step:,} of {total:,}"
        time_left = ""
        if first_step < step < total:
            seconds = (time.monotonic() - started) / (step - first_step) * (total - step)
            time_left = f", {timedelta(seconds=round(seconds))} left"
        if loss is not None:
            if smoothed_loss is None:
                smoothed_loss = loss
            else:
                smoothed_loss += _SMOOTHING * (loss - smoothed_loss)
            epoch_losses.append(loss)
        progress.stage(position + (f", loss {smoothed_loss:.4g}" if epoch_losses else "") + time_left)
        if step % epoch_steps == 0:
            mean = sum(epoch_losses) / len(epoch_losses) if epoch_losses else None
            progress.say(position + (f", mean loss {mean:.4g}" if epoch_losses else "") + time_left)
            facts = {"steps": total, "resumed_after": first_step - 1, "loss": _finite_or_none(mean)}
            epoch_losses = []
    return facts


def show_outcome(trained: "Trained", output: Path) -> None:
    """Prints the losses and the scores of a trained model, which has been saved to `output`."""
    emit(f"wrote {output}; the mean loss was {_first_and_last_loss(trained.losses)}")
    for epoch, score in enumerate(trained.held_out):
        accuracy = "" if score.accuracy is None else f", accuracy {score.accuracy:.1%}"
        when = f"after epoch {epoch}" if epoch else "before training"
        emit(f"held out, {when}: loss {score.loss:.4g}{accuracy}")
    if not trained.finite:
        print(
            "THE TRAINING DIVERGED: some weights are not finite; try a lower learning rate", file=sys.stderr
        )


def _first_and_last_loss(losses: Sequence[float]) -> str:
    epochs = sorted({1, len(losses)})
    return ", and ".join(f"{losses[epoch - 1]:.4g} in epoch {epoch}" for epoch in epochs)


def _finite_or_none(number: float | None) -> float | None:
    """Replaces NaN and infinity, which JSON lacks, by None."""
    return number if number is not None and math.isfinite(number) else None
