"""What `grt job` does for joint training."""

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
from grt.files import reading, whole_file

if TYPE_CHECKING:
    from grt.sealed import training_host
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
Decay = Annotated[float | None, Option(metavar="X", help="Training: an L2 penalty. [default: 0]")]
Beta2 = Annotated[float | None, Option(metavar="X", help="Training with Adam. [default: 0.999]")]
Epsilon = Annotated[float | None, Option(metavar="X", help="Training with Adam. [default: 1e-8]")]
Seed = Annotated[
    int | None, Option(metavar="N", help="Training: decides the order of the examples. [default: 0]")
]
CheckpointSteps = Annotated[
    int | None, Option(metavar="N", help="Training: steps between checkpoints. [default: an epoch]")
]
ShowLoss = Annotated[bool, Option("--show-loss", help="Training: let the host see each step's loss.")]

_SMOOTHING = 0.1  # of the loss that is shown


def refuse_options(kind: str, **given: object) -> None:
    """Those of the other kind of job, which would be ignored."""
    if used := [name for name, value in given.items() if value is not None and value is not False]:
        raise InputError(f"--{used[0].replace('_', '-')} is not for {kind}; leave it out")


def plan_of(settings: Mapping[str, Any]) -> "Plan":
    from grt_trust.jobs.training_manifest import Plan

    given = {name: value for name, value in settings.items() if value is not None}
    if not {"epochs", "learning_rate"} <= given.keys():
        raise InputError("the model is sealed for training; give --epochs and --learning-rate")
    kind, _, drops = given.pop("schedule", "cosine").partition(":")
    with contextlib.suppress(ValueError):
        if kind in ("cosine", "constant", "step") and bool(drops) == (kind == "step"):
            return Plan(schedule=kind, drops=tuple(map(int, drops.split(","))) if drops else (), **given)
    raise InputError("--schedule is cosine, constant, or like step:30,60")


def follow(
    steps: "Iterator[training_host.Progress]", epoch_steps: int, progress: ProgressDisplay
) -> dict[str, Any]:
    """Prints a line for each epoch, and returns what `--json` reports."""
    started, first, recent, losses, facts = time.monotonic(), 0, None, [], {}
    for step, total, loss, _ in steps:
        if not first:  # loading is no guide to the time that is left
            started, first = time.monotonic(), step
        text = f"epoch {-(-step // epoch_steps)} of {total // epoch_steps}, step {step:,} of {total:,}"
        left = (time.monotonic() - started) / max(1, step - first) * (total - step)
        wait = f", {timedelta(seconds=round(left))} left" * (first < step < total)
        if loss is not None:
            recent = loss if recent is None else recent + _SMOOTHING * (loss - recent)
            losses.append(loss)
        progress.stage(text + (f", loss {recent:.4g}" if losses else "") + wait)
        if step % epoch_steps == 0:
            mean = sum(losses) / len(losses) if losses else None
            progress.say(text + (f", mean loss {mean:.4g}" if losses else "") + wait)
            facts, losses = {"steps": total, "resumed_after": first - 1, "loss": _finite(mean)}, []
    return facts


def open_model(manifest: bytes, result: Path, output: Path) -> None:
    from grt.sealed import Party

    with reading(result, "trained model") as file:
        trained = Party().open_model(manifest, file)
    with whole_file(output) as target:
        target.write(trained.model.SerializeToString())
    emit(f"wrote {output}; the mean loss was {_course(trained.losses)}")
    if not trained.finite:
        print(
            "THE TRAINING DIVERGED: some weights are not finite; try a lower learning rate", file=sys.stderr
        )


def _course(losses: Sequence[float]) -> str:
    return ", and ".join(f"{losses[n - 1]:.4g} in epoch {n}" for n in sorted({1, len(losses)}))


def _finite(number: float | None) -> float | None:
    """JSON has no NaN."""
    return number if number is not None and math.isfinite(number) else None
