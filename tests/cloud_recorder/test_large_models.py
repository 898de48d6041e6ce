"""Models beyond 32 bits of memory. Their tensors are sparse, so little of that memory is touched."""

import os

import msgspec
import numpy as np
import pytest

import grt
from cloud_recorder.worker.dry_run import DryRun
from gpuspec.skus import SKUS
from gpustack.runtime import JobFault, OutOfMemory
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt_models.onnx_writer import OnnxWriter
from grt_trust.os.machine_memory import machine_memory
from replayer.replay import Replayer
from replayer.verify import verify
from simgpu import job_execution
from simgpu.gpu import SimulatedGpu
from support.loopback import record, skeleton_of
from support.networks import assert_same_outputs, oracle, small_network
from support.replaying import FEEDS, replay

GIB = 1 << 30
WIDTH = 256
ROWS_IN_A_GIB = GIB // (4 * WIDTH)


def lookups(weight_gib, input_gib):
    """A skeleton that adds the last row of a weight to that of an input, if `index` is -1."""
    g = OnnxWriter("lookups")
    table = g.stored("table", (weight_gib * ROWS_IN_A_GIB, WIDTH), np.dtype(np.float32), pytest.fail)
    given, index = g.input("x", np.float32, input_gib * ROWS_IN_A_GIB, WIDTH), g.input("index", np.int64, 1)
    g.output("y", g("Add", g("Gather", table, index), g("Gather", given, index)))
    return Model.load(g.to_lazy()).split().skeleton


@pytest.mark.parametrize("sku", ["g71-mp8", "t860-mp4"])
def test_seven_gib_record_in_few_bytes_and_replay_in_another_size_of_memory(sku):
    outcome = record(lookups(5, 2), "pipelined", gpu=SimulatedGpu(SKUS[sku], 20 * GIB))
    recording = outcome.result
    assert outcome.stats.memory_sync_bytes < 100_000 and len(msgspec.msgpack.encode(recording)) < 100_000

    gpu = SimulatedGpu(SKUS[sku], 8 * GIB)
    verify(recording, recording.device, gpu.sku, gpu.memory)

    def end_of(binding, size):
        return gpu.memory.view(binding.address + binding.size - size, size)

    row = np.arange(WIDTH, dtype=np.float32)
    player = Replayer(gpu, recording)
    end_of(recording.weights[0], row.nbytes)[:] = row.tobytes()
    player.set_up()
    end_of(recording.inputs[0], row.nbytes)[:] = (1000 * row).tobytes()
    end_of(recording.inputs[1], 8)[:] = np.int64(-1).tobytes()
    player.run()
    assert bytes(end_of(recording.outputs[0], row.nbytes)) == (1001 * row).tobytes()
    player.tear_down()


def test_the_local_recorder_has_no_quota_and_the_device_names_its_limit(tmp_path, monkeypatch):
    monkeypatch.delenv("GRT_SECURE_MEMORY", raising=False)
    mib = max(4096, machine_memory().total >> 20)
    refusal = rf"needs 9226\d\d MiB of secure memory, and this device has {mib};"
    with RecordingProvider(Home(tmp_path)) as provider, pytest.raises(grt.InputError, match=refusal):
        provider.record(lookups(900, 1), RecordOptions())


def test_panfrost_says_that_its_address_space_is_too_small(monkeypatch):
    if not (source := os.environ.get("GRT_TEST_KERNEL_SOURCE")):
        pytest.skip("GRT_TEST_KERNEL_SOURCE names no Linux 6.1 tree; scripts/fetch_panfrost.sh makes one")
    run = DryRun.run

    def explained(self, injection):
        with pytest.raises(OutOfMemory) as refusal:
            run(self, injection)
        return self.explain_lack_of_memory(refusal.value.needed)

    monkeypatch.setattr(DryRun, "run", explained)
    gpu = SimulatedGpu(SKUS["g71-mp8"], 8 * GIB)
    reason = record(lookups(3, 2), "md", gpu=gpu, driver="panfrost", kernel_source=source).result
    assert "more than the driver panfrost can map" in reason


def test_a_chain_may_take_minutes_of_virtual_time(monkeypatch):
    model = small_network(0)

    def slowed(speed):
        monkeypatch.setattr(job_execution, "_OPERATIONS_PER_CORE_US", speed)
        return record(skeleton_of(model), "pipelined", chain=0).result

    recording, gpu = slowed(2e-4), SimulatedGpu(SKUS["g71-mp8"])
    assert_same_outputs(replay(recording, gpu, model), oracle(model, FEEDS))
    assert gpu.clock.now > 100e6
    with pytest.raises(JobFault, match=r"timed out.*a smaller --chain"):
        slowed(2e-5)
