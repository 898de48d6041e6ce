"""The part of `grt bench replay` with inputs whose shapes change in every call, through a `Session`.

One workload is a stream of mixed batches and lengths through MiniLM. The others are the decoding loops of
Whisper and T5, whose key-value caches pass through the caller, as they do with optimum.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grt.bench.environment import onnxruntime_session
from grt.home.folder import Home
from grt.inference.session import Session
from grt.tensors.arrays import Array

# This variable names a folder from `optimum-cli export onnx`, which then replaces the download.
T5_VARIABLE = "GRT_BENCH_T5"

_MERGED_DECODER = "decoder_model_merged.onnx"
_CALLS = 40  # in a round
_QUIET_SECONDS = 0.3  # Idle threads of the other runner stop spinning within this time.

_Feeds = dict[str, Array]
_Run = Callable[[_Feeds], _Feeds]


class Workload(NamedTuple):
    """A model on the Hugging Face hub, and a function that makes the calls of one round, given its number."""

    repository: str
    file: str
    play: Callable[[_Run, Sequence[str], int], None]  # also given the names of the model's inputs


@dataclass
class StreamTiming:
    """The median over the rounds of each runner's mean seconds for a call, and of their ratio in a round."""

    replay: float
    onnxruntime: float
    ratio: float
    recordings: int  # that the session made, all of them before the timed rounds
    error: float  # the largest in any first output, relative to that output's largest value


def _sentences(run: _Run, _: Sequence[str], number: int) -> None:
    """Runs batches of 1 to 4 sentences of 8 to 128 tokens. In twelve rounds no shape comes twice."""
    shapes = np.random.default_rng(0).permutation([(b, n) for b in range(1, 5) for n in range(8, 129)])
    random = np.random.default_rng(number)
    for shape in shapes.take(range(number * _CALLS, (number + 1) * _CALLS), axis=0, mode="wrap"):
        ids = random.integers(1000, 30000, tuple(shape))
        run({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})


def _decode(run: _Run, inputs: Sequence[str], prompt: Sequence[int], heads: int, context: _Feeds) -> None:
    """Generates tokens greedily with a merged decoder, whose first call computes the encoder's keys."""
    feeds = {name: np.zeros((1, heads, 0, 64), np.float32) for name in inputs if name.startswith("past")}
    feeds |= {"input_ids": np.array([prompt]), "use_cache_branch": np.array([False]), **context}
    for step in range(_CALLS):
        outputs = run(feeds)
        for name, value in outputs.items():
            if name.startswith("present") and (step == 0 or ".decoder." in name):
                feeds[name.replace("present", "past_key_values")] = value
        token = outputs["logits"][:, -1:].argmax(-1)
        feeds |= {"input_ids": token, "use_cache_branch": np.array([True])}


def _whisper(run: _Run, inputs: Sequence[str], number: int) -> None:
    audio = np.random.default_rng(number).standard_normal((1, 1500, 384), np.float32)
    _decode(run, inputs, (50258, 50259, 50359, 50363), 6, {"encoder_hidden_states": audio})


def _t5(run: _Run, inputs: Sequence[str], number: int) -> None:
    text = np.random.default_rng(number).standard_normal((1, 20 + number, 512), np.float32) / 10
    mask = np.ones(text.shape[:2], np.int64)
    _decode(run, inputs, (0,), 8, {"encoder_hidden_states": text, "encoder_attention_mask": mask})


WORKLOADS = {
    "minilm, mixed shapes": Workload("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", _sentences),
    "whisper-tiny, decoding": Workload("Xenova/whisper-tiny", f"onnx/{_MERGED_DECODER}", _whisper),
    "t5-small, decoding": Workload("Xenova/t5-small", f"onnx/{_MERGED_DECODER}", _t5),
}
_WARM_ROUNDS = 2  # in which the session finds its ranges


def local_copy(workload: Workload) -> Path | None:
    """Returns the model's file if the user has exported it, and otherwise None."""
    folder = os.environ.get(T5_VARIABLE)
    return Path(folder, _MERGED_DECODER) if folder and workload.play is _t5 else None


def time_stream(
    workload: Workload, model: Path, home: Home, engine: str, threads: int, rounds: int
) -> StreamTiming:
    """Times a session and onnxruntime in alternate rounds. Call it in a process of its own."""
    os.environ["GRT_HOME"] = str(home.folder)
    peer = onnxruntime_session(model, threads)
    with Session(model, engine=engine) as session:
        reports = []
        pairs = []
        errors: list[float] = []
        for number in range(_WARM_ROUNDS + rounds):
            own, have = _play(workload, session, number, lambda: reports.append(session.last_report))
            theirs, want = _play(workload, peer, number, lambda: None)
            pairs.append((own, theirs))
            errors += _relative_errors(have, want)
    replay, baseline = zip(*pairs[_WARM_ROUNDS:], strict=True)
    ratio = statistics.median(a / b for a, b in pairs[_WARM_ROUNDS:])
    recordings = len({id(report) for report in reports if report})
    return StreamTiming(
        statistics.median(replay), statistics.median(baseline), ratio, recordings, max(errors)
    )


def _play(
    workload: Workload, session: Any, number: int, after_call: Callable[[], None]
) -> tuple[float, list[Array]]:
    """Plays one round. Returns the mean seconds of a call, and each call's first output."""
    names = [output.name for output in session.get_outputs()]
    seconds = []
    first_outputs = []

    def run(feeds: Mapping[str, Array]) -> _Feeds:
        started = time.perf_counter()
        outputs = session.run(None, feeds)
        seconds.append(time.perf_counter() - started)
        first_outputs.append(outputs[0])
        after_call()
        return dict(zip(names, outputs, strict=True))

    time.sleep(_QUIET_SECONDS)
    workload.play(run, [given.name for given in session.get_inputs()], number)
    return statistics.fmean(seconds), first_outputs


def _relative_errors(have: Sequence[Array], want: Sequence[Array]) -> Iterator[float]:
    for own, theirs in zip(have, want, strict=True):
        yield float(np.abs(own - theirs).max() / np.abs(theirs).max())
