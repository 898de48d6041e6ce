"""Measures replay beside the native stack, as the paper's Table 2 does, and beside onnxruntime."""

import importlib.util
import os
import platform
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import grt_models
from grt.bench import replay_runners
from grt.bench.replay_runners import Case, Timing, apart
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.tee import engine_build
from grt.tensors.arrays import Array

MINILM_LENGTHS = {"minilm-128": 128, "minilm-16": 16}
NETWORKS = (*grt_models.NAMES, *MINILM_LENGTHS)
RUNS, FULL_RUNS = 100, 500

NATIVE, REPLAY, CHAINED, ORACLE = "native", "replay", "replay, one chain", "onnxruntime"

_CALLS_PER_RUN = 50  # of the one-node model, for each run of a network


class _Absent(Exception):
    pass


@dataclass
class ReplayResults:
    machine: str
    engine: str
    threads: int
    runs: int
    timings: dict[str, dict[str, Timing]] = field(default_factory=dict)  # by network and runner
    call_seconds: float = 0  # of a one-node model
    pipe_seconds: float = 0
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason


def measure(
    networks: Sequence[str], runs: int, engine: str | None, say: Callable[[str], None]
) -> ReplayResults:
    machine = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    results = ReplayResults(machine, engine_build.choose(engine).name, engine_build.threads(), runs)
    if not importlib.util.find_spec("onnxruntime"):
        results.skipped[ORACLE] = "it is not installed; the extra `bench` installs it"
    with tempfile.TemporaryDirectory(prefix="grt-bench-") as name:
        home, scratch = Home(Path(name, "home")), Path(name, "model.onnx")

        def record(case: Case, *chains: int) -> list[bytes]:
            split = Model.load(case.model).split({name: feed.shape for name, feed in case.feeds.items()})
            with RecordingProvider(home, engine=case.engine) as device:
                return [device.record(split.skeleton, RecordOptions(chain=chain)).data for chain in chains]

        for network in networks:
            say(f"recording {network}")
            try:
                case = Case(home, *_source(network, scratch), results.engine, results.threads, runs)
            except _Absent as reason:
                results.skipped[network] = str(reason)
                continue
            layered, chained = record(case, 1, 0)
            say(f"timing {network}")
            timings = results.timings[network] = {NATIVE: apart(replay_runners.time_native, case)}
            timings[REPLAY] = apart(replay_runners.time_replay, case, layered)
            timings[CHAINED] = apart(replay_runners.time_replay, case, chained)
            if ORACLE not in results.skipped:
                timings[ORACLE] = apart(replay_runners.time_onnxruntime, case)

        say("timing a call into the TEE")
        case = Case(home, *_one_node(scratch), results.engine, results.threads, runs * _CALLS_PER_RUN)
        results.call_seconds = apart(replay_runners.time_replay, case, *record(case, 0)).median
        results.pipe_seconds = replay_runners.time_pipe(case.runs)
    return results


def _source(network: str, scratch: Path) -> tuple[Path, Mapping[str, Array]]:
    random = np.random.default_rng(0)
    if network in MINILM_LENGTHS:
        ids = random.integers(1000, 30000, (1, MINILM_LENGTHS[network]))
        others = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return _minilm(), {"input_ids": ids, **others}
    scratch.write_bytes(grt_models.serialize(network))
    (port,) = Model.load(scratch).split().inputs
    return scratch, {
        port.name: random.standard_normal([int(size or 1) for size in port.shape or ()], np.float32)
    }


def _minilm() -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except ImportError:
        raise _Absent("it needs huggingface_hub, which the extra `bench` installs") from None
    except OSError as error:
        raise _Absent(f"it cannot be downloaded ({type(error).__name__})") from None


def _one_node(scratch: Path) -> tuple[Path, Mapping[str, Array]]:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 16)) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "one node", [x], [y])
    scratch.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    )
    return scratch, {"x": np.ones((1, 16), np.float32)}
