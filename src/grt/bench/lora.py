"""Times a sealed LoRA step of a language model beside PyTorch's with PEFT, for `grt bench training`.

Both start from the same adapter and learn the same batch in single precision, so their losses must agree.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from grt import engine_build
from grt.bench.beside_pytorch import compare
from grt.bench.environment import scratch_folder
from grt.bench.table import ResultTable
from grt.errors import InputError
from grt.language.hub import fetch
from grt.tensors.arrays import Array
from grt.training import LoraStep, PeftAdapter, Plan
from grt_models import language

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, BATCH, LENGTH, TIMED_STEPS = 8, 4, 128, 10

_WARM_UP_STEPS = 2


@dataclass
class LoraTiming:
    """The median times of a step, or the reason why there are none."""

    model: str
    skipped: str = ""
    steps: int = 0
    sealed_seconds: float = 0
    pytorch_seconds: float = 0
    ratio: float = 0  # the median within a turn
    loss_difference: float = 0  # the greatest at any step, relative to PyTorch's loss


def measure(model: str = MODEL, timed_steps: int = TIMED_STEPS) -> LoraTiming:
    """`model` is a hub name or a folder."""
    if missing := [name for name in ("torch", "transformers", "peft") if not find_spec(name)]:
        return LoraTiming(model, f"it needs {', '.join(missing)}")
    try:
        source, step = step_of(model)
    except InputError as error:
        return LoraTiming(model, str(error))
    text = np.random.default_rng(0).integers(step.recipe.classes, size=(BATCH, LENGTH + 1))
    batch = {"tokens": text[:, :-1].copy(), "labels": text[:, 1:].copy()}
    plan = Plan(_WARM_UP_STEPS + timed_steps, 1e-4, "constant", weight_decay=0.01)
    with scratch_folder() as folder:
        PeftAdapter(step.model(step.initial)).save(start := folder / "adapter")
        baseline = _pytorch_steps(source, start, batch, plan)
        found = compare(folder, step, batch, plan, [baseline], range(_WARM_UP_STEPS, plan.epochs))
    return LoraTiming(
        model,
        steps=timed_steps,
        sealed_seconds=found.sealed_seconds,
        pytorch_seconds=found.pytorch_seconds[0],
        ratio=found.ratio,
        loss_difference=found.loss_difference,
    )


def step_of(model: str) -> tuple[Path, LoraStep]:
    """Returns the model's folder, and the step. Raises InputError if the model cannot be had."""
    try:
        source = fetch(model, language.find_files)
        return source, LoraStep(language.build_for_lora(source, RANK, length=LENGTH), batch=BATCH)
    except language.UnsupportedModel as error:
        raise InputError(str(error)) from None


def _pytorch_steps(source: Path, adapter: Path, batch: Mapping[str, Array], plan: Plan) -> Iterator[float]:
    import peft
    import torch
    import transformers

    torch.set_num_threads(engine_build.threads())
    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, plan.learning_rate, weight_decay=plan.weight_decay, fused=True)
    tokens, labels = (torch.from_numpy(batch[name]) for name in ("tokens", "labels"))
    while True:
        loss = torch.nn.functional.cross_entropy(
            model(tokens, use_cache=False).logits.flatten(0, 1), labels.flatten()
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def table(timing: LoraTiming) -> ResultTable:
    header = ["", "Steps", "Sealed", "PyTorch with PEFT", "Sealed / PyTorch"]
    times = (f"{seconds * 1e3:.0f}" for seconds in (timing.sealed_seconds, timing.pytorch_seconds))
    cells = [str(timing.steps), *times, f"{timing.ratio:.2f}"]
    note = (
        f"Medians of steps of AdamW on {BATCH} random texts of {LENGTH} tokens, with an adapter of rank "
        f"{RANK} in every projection. Both compute in single precision on the same threads, and take turns. "
        "PyTorch is eager, with its fused attention and optimiser. The two losses differ by at most "
        f"{timing.loss_difference:.0e} of their value."
    )
    if timing.skipped:
        cells, note = ["-"] * len(cells), f"Skipped: {timing.skipped}."
    return ResultTable("Milliseconds for a LoRA step", header, [[timing.model, *cells]], note)
