"""Recordings on GPUs of every speed."""

import time
from unittest import mock

import pytest
from msgspec.structs import replace

from gpushim.modes import MODES
from gpuspec.registers import (
    LINE_BASE,
    Domain,
    GpuCommand,
    GpuIrq,
    IrqLine,
    IrqReg,
    PowerReg,
    Reg,
)
from gpuspec.skus import SKUS
from gpustack.runtime import JobFault, Runtime
from replayer.interpreter import Divergence
from replayer.settling import JOB_LIMIT_US, OPERATION_LIMIT_US, SettledRegisters
from simgpu.fault_injection import FaultInjector, InjectedFault
from support import loopback
from support.loopback import TracedGpu, record, skeleton_of
from support.networks import assert_same_outputs, oracle, small_network
from support.replaying import FEEDS, replay
from support.stack import native_stack, tiny_program

MODEL = small_network(0)
GPU_EVENTS = LINE_BASE[IrqLine.GPU] + IrqReg.RAWSTAT
TILER_ON, TILER_CHANGING = (Domain.TILER + each for each in (PowerReg.PWRON_LO, PowerReg.PWRTRANS_LO))


@pytest.fixture(scope="module")
def skeleton():
    return skeleton_of(MODEL)


@pytest.fixture(scope="module")
def expected():
    return oracle(MODEL, FEEDS)


@pytest.mark.parametrize("timing, changing", [("steady", 1), ("free", 0)])
def test_only_a_free_clock_runs_while_the_cpu_is_away(timing, changing):
    gpu = TracedGpu(timing=timing)
    gpu.write(TILER_ON, 1)
    time.sleep(0.002)
    assert gpu.read(TILER_CHANGING) == changing


def reads_until_powered(seed):
    gpu = TracedGpu(seed=seed, timing="erratic")
    gpu.write(TILER_ON, 1)
    while gpu.read(TILER_CHANGING):
        pass
    return len(gpu.trace) - 1, gpu.clock.now


def test_erratic_operations_end_sooner_and_later_and_a_seed_repeats_them():
    runs = list(map(reads_until_powered, range(100)))
    reads, times = zip(*runs, strict=True)
    assert min(reads) < 5 < 50 < max(reads), "at steady timing there are 16 to 24"
    assert 10_000 < max(times) < 200_000
    assert runs == list(map(reads_until_powered, range(100)))


def test_racing_interrupts_arrive_in_any_order_but_settle_as_a_set():
    gpu = TracedGpu(timing="erratic")
    for line in (IrqLine.JOB, IrqLine.GPU):
        gpu.write(LINE_BASE[line] + IrqReg.MASK, 1)
        gpu.write(LINE_BASE[line] + IrqReg.RAWSTAT, 1)
    assert {gpu.wait_for_interrupt(10) for _ in range(50)} == {1, 4, 5}
    assert {SettledRegisters(gpu).wait_for_interrupt(10) for _ in range(50)} == {5}


@pytest.mark.parametrize("seed", range(20))
def test_an_event_from_an_earlier_operation_does_not_pass_for_the_end_of_the_next(seed):
    gpu = SettledRegisters(TracedGpu(seed=seed, timing="erratic"))
    for _ in range(2):
        gpu.write(Reg.GPU_COMMAND, GpuCommand.CLEAN_CACHES)
        gpu.write(TILER_ON, 1)
    assert gpu.read(GPU_EVENTS) == GpuIrq.CLEAN_DONE | GpuIrq.POWER_CHANGED | GpuIrq.POWER_CHANGED_ALL
    gpu.write(GPU_EVENTS + IrqReg.CLEAR, 0xFFFF_FFFF)
    gpu.delay(1_000_000)
    assert gpu.read(GPU_EVENTS) == 0


def test_an_operation_that_never_ends_is_left_to_the_driver():
    gpu = TracedGpu()
    gpu.clock.jittered = lambda *_: 1e12
    SettledRegisters(gpu).write(TILER_ON, 1)
    assert gpu.read(TILER_CHANGING) == 1
    assert OPERATION_LIMIT_US / 2 < gpu.clock.now < 2 * OPERATION_LIMIT_US


@pytest.mark.parametrize("kind", ["fault", "hang"])
def test_the_driver_recovers_from_a_failed_chain_on_a_settled_gpu(kind):
    sku = SKUS["g71-mp8"]
    with native_stack(sku, registers=SettledRegisters, tree={"job-timeout-ms": 1}) as machine:
        machine.gpu._injector = FaultInjector(InjectedFault(kind, 2))
        runtime = Runtime(machine.kernel, machine.memory, tiny_program(sku, 1), 1)
        runtime.set_up()
        with pytest.raises(JobFault):
            runtime.submit(0)
        runtime.submit(0)
        assert (machine.gpu.clock.now > JOB_LIMIT_US / 2) == (kind == "hang")
        assert machine.gpu.clock.now < 2 * JOB_LIMIT_US


@pytest.mark.parametrize("sku", SKUS)
def test_every_mode_and_timing_gives_one_recording_that_holds_at_every_timing(skeleton, expected, sku):
    steady = record(skeleton, "pipelined", gpu=TracedGpu(sku)).result
    for seed, mode in enumerate(MODES):
        for timing in ("free", "erratic"):
            assert record(skeleton, mode, gpu=TracedGpu(sku, seed, timing)).result == steady
            assert_same_outputs(replay(steady, TracedGpu(sku, seed + 9, timing), MODEL, runs=5), expected)


def test_a_job_that_outlasts_the_limit_is_waited_for_as_long_as_the_driver_would(skeleton, expected):
    recording = record(skeleton, "pipelined").result
    with mock.patch("replayer.settling.JOB_LIMIT_US", 0):
        assert_same_outputs(replay(recording, TracedGpu(), MODEL, runs=2), expected)


@pytest.fixture(scope="module")
def unsettled(skeleton):
    """What a device of release 0.1 records: it speaks protocol 1, and does not settle its GPU."""
    with (
        mock.patch("gpushim.shim.SettledRegisters", lambda gpu: gpu),
        mock.patch.object(loopback, "PROTOCOL_VERSION", 1),
    ):
        return record(skeleton, "pipelined").result


def test_a_device_of_release_0_1_gets_version_1_which_replays_at_steady_timing(unsettled, expected):
    assert (unsettled.settled, unsettled.version) == (False, 1)
    assert_same_outputs(replay(unsettled, TracedGpu(seed=1), MODEL, runs=2), expected)
    with pytest.raises(Divergence, match="PWRTRANS_LO read 0x0"):
        replay(replace(unsettled, settled=True), TracedGpu(), MODEL)


def test_an_unsettled_recording_diverges_at_other_timings(unsettled):
    class Slow(TracedGpu):
        def write(self, register, value):
            super().write(register, value)
            time.sleep(1e-4)

    with pytest.raises(Divergence, match=r"PWRTRANS_LO read 0x0.*record the model again"):
        replay(unsettled, Slow(timing="free"), MODEL)
    with pytest.raises(Divergence):
        for seed in range(10):
            replay(unsettled, TracedGpu(seed=seed, timing="erratic"), MODEL)
