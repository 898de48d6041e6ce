"""Times a sealed step on all of DistilBERT beside PyTorch's, for `grt bench training`.

grt trains PyTorch's own export of the module that PyTorch trains. Its weights are random, since the time does
not depend on them, and so nothing is downloaded.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from grt import engine_build
from grt.bench.beside_pytorch import compare
from grt.bench.environment import scratch_folder
from grt.bench.table import ResultTable
from grt.tensors.arrays import Array
from grt.training import Plan, TrainingStep

BATCH, LENGTH, TIMED_STEPS = 16, 128, 6

_WARM_UP_STEPS = 1
_ATTENTIONS = ("sdpa", "eager")  # The first is transformers' default, and is the one that is exported.


@dataclass
class DistilBertTiming:
    """The median times of a step, or the reason why there are none."""

    skipped: str = ""
    parameters: int = 0
    steps: int = 0
    sealed_seconds: float = 0
    pytorch_seconds: dict[str, float] = field(default_factory=dict)  # by the kind of attention
    ratio: float = 0  # to the faster of those; the median within a turn
    loss_difference: float = 0  # the greatest at any step, relative to PyTorch's loss; Dropout's draws differ


def measure(timed_steps: int = TIMED_STEPS, **configuration: float) -> DistilBertTiming:
    """`configuration` changes the model from DistilBERT's base one."""
    if missing := [name for name in ("torch", "transformers") if not find_spec(name)]:
        return DistilBertTiming(f"it needs {', '.join(missing)}")
    model, generator = _classifier(configuration), np.random.default_rng(0)
    mask = np.arange(LENGTH) < generator.integers(LENGTH // 2, LENGTH, (BATCH, 1), endpoint=True)
    batch = {
        "input_ids": generator.integers(1, model.config.vocab_size, mask.shape) * mask,
        "attention_mask": mask.astype(np.int64),
        "labels": generator.integers(model.config.num_labels, size=BATCH),
    }
    count = _WARM_UP_STEPS + timed_steps
    plan = Plan(count + 1, 2e-5, "constant", weight_decay=0.01, clip_norm=1.0)  # The last step saves.
    baselines = [_pytorch_steps(copy.deepcopy(model), attention, batch, plan) for attention in _ATTENTIONS]
    with scratch_folder() as folder:
        step = TrainingStep(_export(model, batch, folder / "model.onnx"), optimiser="adamw")
        found = compare(folder, step, batch, plan, baselines, range(_WARM_UP_STEPS, count))
    return DistilBertTiming(
        parameters=step.initial.size,
        steps=timed_steps,
        sealed_seconds=found.sealed_seconds,
        pytorch_seconds=dict(zip(_ATTENTIONS, found.pytorch_seconds, strict=True)),
        ratio=found.ratio,
        loss_difference=found.loss_difference,
    )


def _classifier(configuration: Mapping[str, float]) -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(engine_build.threads())
    config = transformers.AutoConfig.for_model("distilbert", **configuration)
    return transformers.AutoModelForSequenceClassification.from_config(config).train()


def _export(model: Any, batch: Mapping[str, Array], path: Path) -> Path:
    import torch

    names = ["input_ids", "attention_mask"]
    with warnings.catch_warnings(action="ignore"):  # of tracing, and of this exporter's age
        torch.onnx.export(
            model,
            tuple(torch.from_numpy(batch[name]) for name in names),
            path,
            input_names=names,
            opset_version=20,
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
        )
    return path


def _pytorch_steps(model: Any, attention: str, batch: Mapping[str, Array], plan: Plan) -> Iterator[float]:
    import torch

    model.set_attn_implementation(attention)
    weights = list(model.parameters())
    optimiser = torch.optim.AdamW(weights, plan.learning_rate, weight_decay=plan.weight_decay, fused=True)
    tensors = {name: torch.from_numpy(array) for name, array in batch.items()}
    while True:
        loss = model(**tensors).loss
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, plan.clip_norm or np.inf, foreach=True)
        optimiser.step()
        yield loss.item()


def table(timing: DistilBertTiming) -> ResultTable:
    header = ["", "Steps", "Sealed", "PyTorch", "with eager attention", "Sealed / faster PyTorch"]
    times = (f"{seconds * 1e3:.0f}" for seconds in (timing.sealed_seconds, *timing.pytorch_seconds.values()))
    cells = [str(timing.steps), *times, f"{timing.ratio:.2f}"]
    note = (
        f"Medians of steps of AdamW on all {timing.parameters:,} parameters, with Dropout and clipping, "
        f"on {BATCH} random texts padded to {LENGTH} tokens. All compute in single precision on the same "
        "threads, and take turns. PyTorch is eager, with its fused optimiser, and is given a ready batch."
    )
    if timing.skipped:
        cells, note = ["-"] * (len(header) - 1), f"Skipped: {timing.skipped}."
    return ResultTable("Milliseconds for a step of DistilBERT", header, [["DistilBERT", *cells]], note)
