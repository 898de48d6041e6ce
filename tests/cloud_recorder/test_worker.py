"""A real worker process, with the test as its daemon and its device."""

import contextlib
import pickle
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

import models
from cloud_recorder import notes
from cloud_recorder.stack import Stack, link
from drivershim.rewriter import rewrite
from gpushim import messages
from gpushim.device import GpuShim
from gpushim.messages import Batch, Failed, Report, Request
from gpustack.driver.sources import driver_files
from gpustack.toolchain import preprocess
from replayer.recording import Recording
from support.loopback import TracedGpu, hello_for, record, skeleton_of, stack
from trust.framing import read_frame, write_frame

WORKER = """
import pickle, sys, time
from cloud_recorder import worker
from gpustack.runtime import Runtime
submit = Runtime.submit
Runtime.submit = lambda *args: time.sleep(float(sys.argv[3])) or submit(*args)
worker.RUNNER_SILENCE_SECONDS = float(sys.argv[2])
worker.serve(worker.Daemon(0, 1), pickle.loads(bytes.fromhex(sys.argv[1])))
"""
SKELETON = skeleton_of(models.chain(4))


def converse(first_message, gpu, the_stack=None, patience=60, seconds_per_job=0):
    """The worker's last word, the kernel's log, and the device's tally."""
    settings = (pickle.dumps(the_stack or stack()).hex(), str(patience), str(seconds_per_job))
    command = [sys.executable, "-P", "-c", WORKER, *settings]
    shim, log = GpuShim(gpu, gpu.sku), []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        write_frame(worker.stdin.fileno(), b"a-device")
        write_frame(worker.stdin.fileno(), first_message)
        while not isinstance(note := notes.unpack(read_frame(worker.stdout.fileno())), notes.Unsigned):
            if isinstance(note, notes.KernelLog):
                log += note.lines
            elif isinstance(message := messages.decode_from_cloud(note.message), Failed):
                return message, log, shim.tally
            elif isinstance(message, Batch):
                for reply in shim.execute(message):
                    with contextlib.suppress(BrokenPipeError):
                        write_frame(worker.stdin.fileno(), messages.encode(reply))
    return msgspec.msgpack.decode(note.body, type=Recording), log, shim.tally


def ask(request, gpu=None, **options):
    gpu = gpu or TracedGpu()
    return converse(messages.encode(hello_for(gpu, request)), gpu, **options)


@pytest.fixture(scope="module")
def history():
    return record(SKELETON, "pipelined").history


@pytest.mark.parametrize("mode", ["mds", "pipelined"])
def test_restarts_leave_no_mark_on_the_recording_the_gpu_or_the_log(mode, history):
    clean, gpu = record(SKELETON, "m"), TracedGpu()
    recording, log, tally = ask(Request(SKELETON, mode, history=history, injected_mispredictions=7), gpu)
    assert tally.mispredictions >= 7
    assert (recording, gpu.trace) == (clean.result, clean.wire.gpu.trace)
    assert log == ["Mali-G71, id 0x60a00002, shader cores 0xff"]


def test_a_long_catch_up_is_not_taken_for_a_hang(history):
    request = Request(skeleton_of(models.chain(20)), "pipelined", history=history, injected_mispredictions=1)
    recording, _, tally = ask(request, patience=3, seconds_per_job=0.35)
    assert (recording.jobs, tally.mispredictions) == (21, 1)
    assert "kernel:crash" not in tally.awaited_by_origin


def stack_that(misbehaves, when):
    """Its driver does `misbehaves` in a step of the L2's power control, `when` a condition holds."""
    units = {path.name: preprocess(path) for path in driver_files()}
    step = "switch (mali->power.l2) {"
    assert units["power.c"].count(step) == 1
    units["power.c"] = units["power.c"].replace(step, f"if ({when}) {{ {misbehaves} }} {step}")
    rewritten = rewrite(units)
    return Stack(str(link(rewritten)), rewritten.sites, "a test's")


CRASH, HANG = "*(volatile int *)8 = 0;", "for (;;) ;"


@pytest.mark.parametrize("misbehaviour", [CRASH, HANG])
def test_a_driver_that_dies_of_a_wrong_prediction_is_restarted(misbehaviour):
    fragile = stack_that(misbehaviour, when="mali->power.l2 == POWER_ON && !up")
    clean, *_ = ask(Request(SKELETON, "md"), the_stack=fragile)
    request = Request(SKELETON, "pipelined", injected_mispredictions=2)
    recording, _, tally = ask(request, the_stack=fragile, patience=3)
    assert isinstance(recording, Recording)
    assert recording == clean
    assert "kernel:crash" in tally.awaited_by_origin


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
        ({"request": Request(SKELETON, "m", driver="other")}, "no driver 'other'; it offers mali"),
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
