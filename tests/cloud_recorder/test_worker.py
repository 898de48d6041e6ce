"""A real worker process, with the test as its server and its device."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest
from msgspec.structs import replace

import grt_models
from cloud_recorder.drivers import Driver, link
from cloud_recorder.ipc import worker_messages
from cloud_recorder.server.settings import RecorderSettings
from cloud_recorder.server.worker_pool import worker_limits
from drivershim.rewriter import rewrite
from gpushim import messages
from gpushim.messages import Batch, Failed, Report, Request
from gpushim.recording_stats import RecordingStats
from gpushim.shim import GpuShim
from gpustack.driver.sources import driver_files
from gpustack.toolchain import preprocess
from grt_trust.os.confinement.syscalls import ARCHITECTURES
from grt_trust.os.framing import read_frame, write_frame
from grt_trust.os.memory_files import memory_file
from replayer.recording import RecordingBody
from support.loopback import TracedGpu, hello_for, record, skeleton_of, stack
from support.paths import ROOT

WORKER = ROOT / "tests/support/worker_process.py"
SKELETON = skeleton_of(grt_models.chain(4))
USUAL_LIMITS = worker_limits(RecorderSettings())


class Conversation(NamedTuple):
    outcome: RecordingBody | Failed
    kernel_log: list[str]
    stats: RecordingStats  # the device's


def converse(first_message, gpu, the_stack=None, silence=60, limits=USUAL_LIMITS, traces=None, **extra_work):
    """Plays the server and the device for one worker. The tracebacks of its bugs are added to `traces`.

    `extra_work` is code to run before the worker's `compile_request`, or a runner's `run` or each `submit`.
    """
    the_stack = the_stack or stack()
    library = memory_file("library")
    os.write(library, Path(the_stack.drivers["mali"].library).read_bytes())
    settings = (the_stack.loading_from({"mali": library}), limits, silence, extra_work)
    command = [sys.executable, "-P", WORKER, pickle.dumps(settings).hex()]
    shim, log = GpuShim(gpu, gpu.sku), []
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[library]
    ) as worker:
        os.close(library)

        def receive():
            return worker_messages.unpack(read_frame(worker.stdout.fileno()))

        def execute(message):
            for reply in shim.execute(message) if isinstance(message, Batch) else ():
                with contextlib.suppress(BrokenPipeError):
                    write_frame(worker.stdin.fileno(), messages.encode(reply))

        assert isinstance(receive(), worker_messages.Confined)
        write_frame(worker.stdin.fileno(), b"a-device")
        write_frame(worker.stdin.fileno(), first_message)
        while True:
            match receive():
                case worker_messages.UnsignedRecording(body=body):
                    return Conversation(msgspec.msgpack.decode(body, type=RecordingBody), log, shim.stats)
                case Failed() as failed:
                    return Conversation(failed, log, shim.stats)
                case worker_messages.ToDevice(message=message):
                    execute(messages.decode_from_cloud(message))
                case worker_messages.KernelLog(lines=lines):
                    log += lines
                case worker_messages.BugTrace(where=where):
                    traces.append(where)


def ask(request, gpu=None, **options):
    gpu = gpu or TracedGpu()
    return converse(messages.encode(hello_for(gpu, request)), gpu, **options)


@pytest.fixture(scope="module")
def history():
    return record(SKELETON, "pipelined").history


@pytest.mark.parametrize("mode", ["mds", "pipelined"])
def test_restarts_leave_no_mark_on_the_recording_the_gpu_or_the_log(mode, history):
    clean, gpu = record(SKELETON, "m"), TracedGpu()
    recording, log, stats = ask(Request(SKELETON, mode, history=history, injected_mispredictions=7), gpu)
    assert stats.mispredictions >= 7
    assert (recording, gpu.trace) == (clean.result, clean.wire.gpu.trace)
    assert log == ["Mali-G71, id 0x60a00002, shader cores 0xff"]


def test_a_long_catch_up_is_not_taken_for_a_hang(history):
    request = Request(
        skeleton_of(grt_models.chain(20)), "pipelined", history=history, injected_mispredictions=1
    )
    slow_after_a_restart = {
        "run": "kept.extend([20] * 10 if self.shim.stream.log.epoch else [])",
        "submit": "if kept: stay_silent(kept.pop())",
    }
    recording, _, stats = ask(request, **slow_after_a_restart)
    assert (recording.jobs, stats.mispredictions) == (21, 1)
    assert "kernel:crash" not in stats.awaited_by_origin


def test_a_runner_that_stays_silent_is_taken_for_hung():
    failed, _, stats = ask(Request(SKELETON, "md"), run="stay_silent(61)")
    assert failed == Failed("gpu", "the driver crashed or hung in the dry run")
    assert "kernel:crash" in stats.awaited_by_origin


@pytest.mark.parametrize("where", ["compile_request", "run"])
def test_a_bugs_message_is_for_the_device_and_only_its_frames_for_the_log(where):
    traces = []
    failed, *_ = ask(Request(SKELETON, "md"), traces=traces, **{where: "raise KeyError('of the model')"})
    assert failed == Failed("bug", "KeyError('of the model')")
    (trace,) = traces
    assert trace[0] == "KeyError" and "model" not in str(trace)


def stack_that(misbehaves, when):
    """Its driver does `misbehaves` in a step of the L2's power control, `when` a condition holds."""
    units = {path.name: preprocess(path) for path in driver_files()}
    step = "switch (mali->power.l2) {"
    assert units["power.c"].count(step) == 1
    units["power.c"] = units["power.c"].replace(step, f"if ({when}) {{ {misbehaves} }} {step}")
    rewritten = rewrite(units)
    driver = Driver(str(link(rewritten)), rewritten.sites, "altered", stack().drivers["mali"].device_trees)
    return stack()._replace(drivers={"mali": driver})


CRASH, HANG = "*(volatile int *)8 = 0;", "for (;;) ;"


@pytest.mark.parametrize("misbehaviour", [CRASH, HANG])
def test_a_driver_that_dies_of_a_wrong_prediction_is_restarted(misbehaviour):
    fragile = stack_that(misbehaviour, when="mali->power.l2 == POWER_ON && !up")
    clean, *_ = ask(Request(SKELETON, "md"), the_stack=fragile)
    request = Request(SKELETON, "pipelined", injected_mispredictions=2)
    recording, _, stats = ask(request, the_stack=fragile, silence=2)
    assert isinstance(recording, RecordingBody)
    assert recording == clean
    assert "kernel:crash" in stats.awaited_by_origin


def test_a_driver_that_dies_of_a_true_value_is_reported():
    broken = stack_that(CRASH, when="mali->power.l2 == POWER_ON && up")
    for mode in ("md", "pipelined"):
        failed, *_ = ask(Request(SKELETON, mode), the_stack=broken)
        assert failed == Failed("gpu", "the driver crashed or hung in the dry run")


def test_a_job_that_fails_on_the_device_is_reported_with_its_cause(history):
    class LosesPower(TracedGpu):
        def wait_for_interrupt(self, timeout_us):
            if len(self.trace) > 400:
                self._registers[0x140] = 0  # SHADER_READY
            return super().wait_for_interrupt(timeout_us)

    failed, *_ = ask(Request(SKELETON, "pipelined", history=history), LosesPower())
    assert failed.blame == "gpu"
    assert "power fault" in failed.reason


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"protocol": 99}, "upgrade the older one"),
        ({"sku": "g99"}, "no GPU 'g99'"),
        ({"memory_size": 1 << 50}, "cannot use"),
        ({"memory_size": 4096}, "needs 1 MiB of secure memory"),
        ({"request": Request(SKELETON, "fast")}, "no mode 'fast'"),
        (
            {"request": Request(SKELETON, "m", driver="other")},
            "no driver 'other'; it offers mali; for a plug",
        ),
        ({"request": Request(SKELETON, "m", chain=-1)}, "out of range"),
        ({"request": Request(SKELETON[:-3], "m")}, "cannot compile"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(change, reason):
    gpu = TracedGpu()
    failed, *_ = converse(messages.encode(replace(hello_for(gpu, Request(SKELETON, "md")), **change)), gpu)
    assert failed.blame == "input"
    assert reason in failed.reason


@pytest.mark.parametrize("message", [b"\0garbage", messages.encode(Report(0, {}, False))])
def test_a_device_that_does_not_say_hello_is_refused(message):
    failed, *_ = converse(message, TracedGpu())
    assert failed.blame == "link"


def outcome_under(limits, request=None, gpu=None, **extra_work):
    """Returns None for a recording, or else the reason for the refusal."""
    outcome, *_ = ask(request or Request(SKELETON, "pipelined"), gpu, limits=limits, **extra_work)
    if isinstance(outcome, RecordingBody):
        return None
    assert (outcome.blame, outcome.reason.count("\n")) == ("input", 0)
    return outcome.reason


FILL_GPU_MEMORY = """
for at in range(1, {mib}):
    self.shim.memory.backing.write(self.shim.memory.base + (32 + at << 20), b"x" * (1 << 20))
spin(0.2)
"""


@pytest.mark.parametrize(
    ("where", "taking"),
    [
        ("compile_request", "kept.append(b'x' * ({mib} << 20))"),
        ("run", "kept.append(b'x' * ({mib} << 20)); spin(0.2)"),
        ("run", FILL_GPU_MEMORY),
    ],
    ids=["worker", "runner", "gpu-pages"],
)
def test_memory_is_limited(where, taking):
    limits = USUAL_LIMITS._replace(memory=128 << 20)
    assert outcome_under(limits, **{where: taking.format(mib=64)}) is None
    assert "limit of 128 MiB of memory" in outcome_under(limits, **{where: taking.format(mib=128)})


def test_a_runner_cannot_take_a_vast_amount_between_two_checks():
    assert "of memory" in outcome_under(USUAL_LIMITS._replace(memory=128 << 20), run="bytes(1 << 30)")
    assert outcome_under(USUAL_LIMITS._replace(memory=2 << 30), run="bytes(1 << 30)") is None


@pytest.mark.parametrize("where", ["compile_request", "run"])
def test_time_is_limited(where):
    assert "limit of 1 s of CPU time" in outcome_under(
        USUAL_LIMITS._replace(cpu_seconds=1), **{where: "spin(60)"}
    )


def test_the_time_of_all_runners_adds_up(history):
    limits, request = USUAL_LIMITS._replace(cpu_seconds=2), Request(SKELETON, "pipelined", history=history)
    assert outcome_under(limits, request, run="spin(0.5)") is None
    restarting = replace(request, injected_mispredictions=4)
    assert "limit of 2 s of CPU time" in outcome_under(limits, restarting, run="spin(0.5)")


def test_a_driver_that_spins_in_c_runs_out_of_time():
    spinning = stack_that(HANG, when="mali->power.l2 == POWER_ON && up")
    assert "of CPU time" in outcome_under(USUAL_LIMITS._replace(cpu_seconds=1), the_stack=spinning)


def test_waiting_for_the_device_costs_no_time():
    class Slow(TracedGpu):
        pause = 3  # Once, and above the limit. A busy machine can only lengthen it, which does no harm.

        def wait_for_interrupt(self, timeout_us):
            time.sleep(self.pause)
            self.pause = 0
            return super().wait_for_interrupt(timeout_us)

    assert outcome_under(USUAL_LIMITS._replace(cpu_seconds=2), Request(SKELETON, "mds"), Slow()) is None


@pytest.mark.skipif(
    os.uname().machine not in ARCHITECTURES or not Path("/proc/sys/kernel/seccomp").exists(),
    reason="this kernel offers no seccomp filter",
)
@pytest.mark.parametrize(
    "attempt", ["os.waitpid(os.fork() or os._exit(0), 0)", "os.kill(os.getpid() + (1 << 30), 0)"]
)
def test_a_runner_may_do_less_than_its_worker(attempt):
    attempt = f"try: {attempt}\nexcept ProcessLookupError: pass"
    assert outcome_under(USUAL_LIMITS, compile_request=attempt) is None
    failed, *_ = ask(Request(SKELETON, "md"), traces=[], run=attempt)
    assert "PermissionError" in failed.reason
