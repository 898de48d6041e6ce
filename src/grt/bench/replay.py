"""The measurements of `grt bench replay`: how fast a TEE replays networks, beside two baselines.

One baseline is the native GPU stack, as in the paper's Table 2, and the other is onnxruntime on the CPU. This
module builds and records each network, `replay_runners` times each way of running it, `streams` times
workloads whose shapes vary, and `replay_tables` presents the results.
"""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import grt_models
from grt import engine_build
from grt.bench import replay_runners, streams
from grt.bench.environment import describe_machine, scratch_folder
from grt.bench.replay_runners import ReplayCase, Timing, time_in_subprocess
from grt.bench.streams import StreamTiming
from grt.errors import InputError
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.tee.platforms import require_usable
from grt.tensors.arrays import Array
from grt_models.onnx_writer import OnnxWriter, tensor_info

MINILM_LENGTHS = {"minilm-128": 128, "minilm-16": 16}
NETWORKS = (*grt_models.NAMES, *MINILM_LENGTHS)
RUNS = 100
FULL_RUNS = 500

# The runners' names.
NATIVE = "native"  # the GPU stack itself, with no TEE and no recording
REPLAY = "replay"  # with one job in each submission
CHAINED = "replay, one chain"  # with all jobs in one submission
ONNXRUNTIME = "onnxruntime"
SECURE_WORLD = "secure world"  # as REPLAY, on the platform optee

_RUNS_PER_ROUND = 14  # A workload plays one round for this many runs of a network.
_CALLS_PER_RUN = 50  # the one-node model is quick, so it runs this many times as often as a network


class NetworkUnavailable(Exception):
    """A network cannot be obtained here, so the benchmark skips it. The message says why."""


@dataclass
class ReplayResults:
    """All the timings. Its fields are the keys of `grt bench replay --json`."""

    machine: str
    engine: str
    threads: int
    runs: int
    timings: dict[str, dict[str, Timing]] = field(default_factory=dict)  # by network and runner
    streams: dict[str, StreamTiming] = field(default_factory=dict)  # by workload
    call_seconds: float = 0  # the median run of a one-node model, which is the cost of a call into the TEE
    pipe_seconds: float = 0  # the median round trip over a bare pipe, to compare with
    skipped: dict[str, str] = field(default_factory=dict)  # why a network or a runner was left out


def measure(
    networks: Sequence[str],
    runs: int,
    engine: str | None,
    say: Callable[[str], None],
    workloads: Sequence[str] = (),
) -> ReplayResults:
    """Times `runs` inferences of each network with each runner, the `workloads`, and a bare call."""
    results = ReplayResults(
        describe_machine(), engine_build.choose(engine).name, engine_build.threads(), runs
    )
    if not importlib.util.find_spec("onnxruntime"):
        results.skipped[ONNXRUNTIME] = "it is not installed; the extra `bench` installs it"
    try:
        require_usable("optee", results.engine)
    except InputError as reason:
        results.skipped[SECURE_WORLD] = str(reason)
    with scratch_folder() as folder:
        home = Home(folder / "home")
        scratch = folder / "model.onnx"

        def record(case: ReplayCase, *chains: int) -> list[bytes]:
            split = Model.load(case.model).split({name: feed.shape for name, feed in case.feeds.items()})
            with RecordingProvider(home, engine=case.engine) as provider:
                return [provider.record(split.skeleton, RecordOptions(chain=chain)).data for chain in chains]

        for network in networks:
            say(f"recording {network}")
            try:
                case = ReplayCase(
                    home, *model_and_feeds(network, scratch), results.engine, results.threads, runs
                )
            except NetworkUnavailable as reason:
                results.skipped[network] = str(reason)
                continue
            layered, chained = record(case, 1, 0)
            say(f"timing {network}")
            timings = results.timings[network] = {
                NATIVE: time_in_subprocess(replay_runners.time_native, case)
            }
            timings[REPLAY] = time_in_subprocess(replay_runners.time_replay, case, layered)
            if SECURE_WORLD not in results.skipped:
                timings[SECURE_WORLD] = time_in_subprocess(replay_runners.time_replay, case, layered, "optee")
            timings[CHAINED] = time_in_subprocess(replay_runners.time_replay, case, chained)
            if ONNXRUNTIME not in results.skipped:
                timings[ONNXRUNTIME] = time_in_subprocess(replay_runners.time_onnxruntime, case)

        for name in () if ONNXRUNTIME in results.skipped else workloads:
            say(f"timing {name}")
            workload = streams.WORKLOADS[name]
            try:
                model = streams.local_copy(workload) or _download(workload.repository, workload.file)
            except NetworkUnavailable as reason:
                results.skipped[name] = str(reason)
                continue
            settings = home, results.engine, results.threads, max(1, runs // _RUNS_PER_ROUND)
            results.streams[name] = time_in_subprocess(streams.time_stream, workload, model, *settings)

        say("timing a call into the TEE")
        case = ReplayCase(
            home, *_one_node_model(scratch), results.engine, results.threads, runs * _CALLS_PER_RUN
        )
        results.call_seconds = time_in_subprocess(replay_runners.time_replay, case, *record(case, 0)).median
        results.pipe_seconds = replay_runners.time_pipe(case.runs)
    return results


def model_and_feeds(network: str, scratch: Path) -> tuple[Path, Mapping[str, Array]]:
    """Returns a network's ONNX file and random inputs for it. A generated file is written to `scratch`."""
    random = np.random.default_rng(0)
    if network in MINILM_LENGTHS:
        ids = random.integers(1000, 30000, (1, MINILM_LENGTHS[network]))
        others = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return _download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), {"input_ids": ids, **others}
    scratch.write_bytes(grt_models.serialize(network))
    (model_input,) = Model.load(scratch).split().inputs
    shape = [int(size or 1) for size in model_input.shape or ()]
    return scratch, {model_input.name: random.standard_normal(shape, np.float32)}


def _download(repository: str, file: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, file))
    except ImportError:
        raise NetworkUnavailable("it needs huggingface_hub, which the extra `bench` installs") from None
    except OSError as error:
        raise NetworkUnavailable(f"it cannot be downloaded ({type(error).__name__})") from None


def _one_node_model(scratch: Path) -> tuple[Path, Mapping[str, Array]]:
    """Writes a model of one Relu to `scratch`, and returns that path and an input."""
    writer = OnnxWriter("one node")
    writer.add_node("Relu", [writer.input("x", np.float32, 1, 16)], "y")
    writer.outputs.append(tensor_info("y", np.float32, (1, 16)))
    scratch.write_bytes(writer.to_proto().SerializeToString())
    return scratch, {"x": np.ones((1, 16), np.float32)}
