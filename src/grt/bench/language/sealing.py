"""Answers prompts of several lengths sealed and plain, from one recording in two TEEs.

Both run the same kernels on the same numbers, and their time varies by far more than sealing costs. So the
cost is taken from the time outside the kernels.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from grt.bench.language.memory import PeakMemory
from grt.bench.sealed_generation import SealedGenerator
from grt.language.generation import Generator
from grt.model import Model
from grt.tee.client import Tee
from grt_models import language

NEW_TOKENS = 64
CONTEXT = 2048


@dataclass
class _TimedAnswer:
    """The seconds of one request, in all and inside the GPU's kernels."""

    seconds: float
    kernel_seconds: float
    tokens: list[int]


@dataclass
class Length:
    prompt_tokens: int
    new_tokens: int
    plain_seconds: float
    sealed_seconds: float
    overhead: float  # sealing's extra seconds outside the kernels, over the plain request's seconds


@dataclass
class SealedRuns:
    file_bytes: int
    peak_bytes: int | None = None  # of the host and its TEE; None where only root can see the TEE's
    seal_seconds: float = 0
    sealed_load_seconds: float = 0  # up to the end of a request of one token, like the next
    plain_load_seconds: float = 0
    tokens_equal: bool = True
    lengths: list[Length] = field(default_factory=list)


def measure(path: Path, prompts: Sequence[Sequence[int]]) -> SealedRuns:
    runs = SealedRuns(path.stat().st_size)
    network = language.build_lazily(path, CONTEXT, at_most=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent)))
        sealed = stack.enter_context(SealedGenerator(folder, network))
        runs.seal_seconds = sealed.seal_seconds
        with PeakMemory(os.getpid()) as memory:
            runs.sealed_load_seconds = _seconds(lambda: list(sealed.generate([0], 1)))
            list(sealed.generate([0], 2))
        runs.peak_bytes = memory.peak if os.geteuid() == 0 else None

        plain, tee = Generator(Model.load(network)), stack.enter_context(Tee(sealed.host))
        tee.open(sealed.recording.data)
        runs.plain_load_seconds = _seconds(lambda: plain.load(tee))
        runs.plain_load_seconds += _seconds(lambda: list(plain.generate([0], 1)))
        plain.warm_up()
        for prompt in prompts:
            ours = _timed(sealed.generate(prompt, NEW_TOKENS), lambda: sealed.job.kernel_seconds)
            baseline = _timed(plain.generate(prompt, NEW_TOKENS), lambda: plain.kernel_seconds)
            runs.tokens_equal &= ours.tokens == baseline.tokens
            extra = (ours.seconds - ours.kernel_seconds) - (baseline.seconds - baseline.kernel_seconds)
            runs.lengths.append(
                Length(
                    len(prompt), len(ours.tokens), baseline.seconds, ours.seconds, extra / baseline.seconds
                )
            )
    return runs


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _timed(answer: Iterable[int], kernel_seconds: Callable[[], float]) -> _TimedAnswer:
    before, started = kernel_seconds(), time.perf_counter()
    tokens = list(answer)
    return _TimedAnswer(time.perf_counter() - started, kernel_seconds() - before, tokens)
