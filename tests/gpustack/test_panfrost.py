"""Linux's panfrost as the stack's driver. `scripts/fetch_panfrost.sh` gets its source."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import grt_models
from cloud_recorder.drivers import load_stack
from gpushim.modes import MODES
from gpuspec import jobs
from gpuspec.skus import SKUS
from gpustack.kernel.sources import kernel_sources
from gpustack.panfrost.sources import PanfrostSource
from gpustack.program import Region
from gpustack.runtime import JobFault, OutOfMemory, Runtime
from gpustack.toolchain import ToolchainError, build_library
from replayer.actions import Poll
from replayer.verify import verify
from support.commands import Device
from support.loopback import TracedGpu, record, skeleton_of, stack
from support.networks import assert_same_outputs, oracle, small_network
from support.replaying import FEEDS, replay
from support.stack import TINY_LENGTH, floats, native_stack, tiny_program

VARIABLE = "GRT_TEST_KERNEL_SOURCE"
DRIVER = "drivers/gpu/drm/panfrost"
G71 = SKUS["g71-mp8"]


@pytest.fixture(scope="module")
def tree():
    if not (folder := os.environ.get(VARIABLE)):
        pytest.skip(f"{VARIABLE} names no Linux 6.1 tree; scripts/fetch_panfrost.sh makes one")
    return Path(folder).absolute()


@pytest.fixture(scope="module")
def library(tree):
    """Not rewritten."""
    return build_library(kernel_sources() | PanfrostSource.read(tree).units())


def through_panfrost(tree, model, mode, **options):
    return record(skeleton_of(model), mode, driver="panfrost", kernel_source=str(tree), **options)


def altered(tree, folder, name, change):
    for file_name in PanfrostSource.read(tree).files:
        (folder / file_name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(tree / file_name, folder / file_name)
    path = folder / DRIVER / name
    path.write_text(change(path.read_text()))
    return folder


def started(machine, program, chain=1):
    runtime = Runtime(machine.kernel, machine.memory, program, chain)
    runtime.set_up()
    return runtime


def assert_adds(machine, runtime, program, submission):
    machine.memory.write(runtime.address(program.weights[0].place), floats([2.0] * TINY_LENGTH))
    runtime.submit(submission)
    output = machine.memory.read(runtime.address(program.outputs[0].place), 4 * TINY_LENGTH)
    assert output == floats([2.0] * TINY_LENGTH)


@pytest.mark.parametrize("sku", SKUS)
def test_all_modes_give_one_recording_that_is_safe_and_computes_the_model(tree, sku):
    recording, *others = (
        through_panfrost(tree, small_network(0), mode, gpu=TracedGpu(sku, seed)).result
        for seed, mode in enumerate(MODES)
    )
    assert others == [recording] * len(others)
    assert recording.driver == "panfrost"

    gpu, model = TracedGpu(sku, seed=99), small_network(1)
    verify(recording, "a-device", gpu.sku, gpu.memory)
    assert_same_outputs(replay(recording, gpu, model, runs=2), oracle(model, FEEDS))


@pytest.mark.parametrize("sku", SKUS)
def test_every_timing_gives_one_recording_that_holds_at_every_timing(tree, sku):
    model = small_network(0)
    steady = through_panfrost(tree, model, "pipelined", gpu=TracedGpu(sku)).result
    for seed, (mode, timing) in enumerate([("m", "free"), ("md", "erratic"), ("pipelined", "erratic")]):
        assert through_panfrost(tree, model, mode, gpu=TracedGpu(sku, seed, timing)).result == steady
        assert_same_outputs(replay(steady, TracedGpu(sku, seed + 9, timing), model, 5), oracle(model, FEEDS))


def test_warm_pipelined_waits_once_and_survives_a_misprediction(tree):
    history = through_panfrost(tree, grt_models.chain(3), "pipelined").history
    warm = through_panfrost(tree, grt_models.chain(40), "pipelined", history=history, gpu=TracedGpu(seed=7))
    assert warm.stats.reports == 1
    assert sum(isinstance(action, Poll) for action in warm.result.setup.actions) == 4 + 4
    mispredicted = through_panfrost(
        tree, grt_models.chain(40), "pipelined", history=history, mispredict_at=[20]
    )
    assert (mispredicted.stats.mispredictions, mispredicted.result) == (1, warm.result)


def test_eight_loops_are_offloaded_and_none_that_drains_interrupts(tree, device):
    files = [tree / DRIVER / f"panfrost_{name}.c" for name in ("gpu", "job", "mmu")]
    loops = device.report("instrument", *files)["polling_loops"]
    assert [loop["function"].removeprefix("panfrost_gpu_") for loop in loops if loop["offloaded"]] == [
        "soft_reset",
        *["power_on"] * 3,
        *["power_off"] * 3,
        "wait_ready",
    ]
    drains = {"panfrost_job_handle_irq", "panfrost_job_handle_irqs", "panfrost_mmu_irq_handler_thread"}
    assert drains <= {loop["function"] for loop in loops if loop["reason"].startswith("condition")}


def test_a_fault_names_its_job(library):
    program = tiny_program(G71, 2)
    program = program._replace(jobs=(program.jobs[0]._replace(code=b"no shader"), program.jobs[1]))
    with native_stack(G71, library=library) as machine:
        runtime = started(machine, program)
        with pytest.raises(JobFault, match=r"in Add0: bad encoding \(0x51\)"):
            runtime.submit(0)
        assert_adds(machine, runtime, program, 1)


def as_in_earlier_releases(text):
    """6.1.176 leaves the MMU's interrupts masked at first, and gives pages back after a failed fault."""
    text = re.sub(r"panfrost_mmu_enable_interrupts\(pfdev\);(?=\s+return 0;)", "", text)
    return text + "void give_back(struct panfrost_gem_object *bo) { drm_gem_shmem_put_pages(&bo->base); }\n"


@pytest.mark.parametrize("release", [str, as_in_earlier_releases], ids=["given", "earlier"])
def test_an_mmu_fault_names_its_address_and_the_next_job_runs(tree, tmp_path, release):
    source = PanfrostSource.read(altered(tree, tmp_path, "panfrost_mmu.c", release))
    library = build_library(kernel_sources() | source.units())
    program = tiny_program(G71, 2)
    with native_stack(G71, library=library) as machine:
        runtime, memory = started(machine, program), machine.memory
        image = memory.read(memory.base, 1 << 16)
        first_result = image.index(jobs.POINTER.pack(4 * TINY_LENGTH) + jobs.BUFFER.pack(0, 0))
        memory.write(memory.base + first_result - jobs.POINTER.size, jobs.POINTER.pack(0x7000))
        with pytest.raises(JobFault, match=r"in Add0: translation fault \(0xc2\) writing 0x7000"):
            runtime.submit(0)
        assert_adds(machine, runtime, program, 1)


def test_a_job_that_takes_too_long_ends_in_a_reset(library):
    program = tiny_program(G71, 1001)
    with native_stack(G71, library=library, tree={"job-timeout-ms": 1}) as machine:
        runtime = started(machine, program, 1000)
        machine.registers.take()
        with pytest.raises(JobFault, match="it timed out"):
            runtime.submit(0)
        assert ("W", "GPU_COMMAND", 1) in machine.registers.take()
        machine.memory.zero(runtime.address(program.jobs[-1].buffers[0]), 4 * TINY_LENGTH)
        assert_adds(machine, runtime, program, 1)


@pytest.mark.parametrize(
    ("memory_size", "arena", "lacking"),
    [
        (64 << 20, 1 << 30, "arena"),
        (64 << 20, 1 << 70, "arena"),
        (12 << 10, 0, "weights"),
        (4 << 10, 0, "weights"),
    ],
)
def test_running_out_of_memory_is_said(library, memory_size, arena, lacking):
    program = tiny_program(G71, 1)
    program = program._replace(region_sizes=program.region_sizes | {Region.ARENA: arena})
    with native_stack(G71, library=library, memory_size=memory_size) as machine:
        runtime = Runtime(machine.kernel, machine.memory, program)
        with pytest.raises(OutOfMemory, match=f"no room for the {lacking}"):
            runtime.set_up()
        runtime.tear_down()


def test_blocks_map_a_large_region_and_the_driver_loads_again(library):
    program = tiny_program(G71, 2)
    program = program._replace(region_sizes=program.region_sizes | {Region.ARENA: (5 << 20) + 1})
    with native_stack(G71, library=library, memory_size=8 << 20) as machine:
        for _ in range(2):
            runtime = started(machine, program)
            assert_adds(machine, runtime, program, 1)
            runtime.tear_down()
    assert not [line for line in machine.log if line.startswith(("warning", "error"))]


def test_the_measurement_covers_the_source_and_no_history_is_lost_to_it(tree, tmp_path):
    with_panfrost = stack(str(tree))
    assert with_panfrost.measurement != stack().measurement
    assert with_panfrost.drivers["mali"] == stack().drivers["mali"]
    assert (
        PanfrostSource.read(altered(tree, tmp_path, "panfrost_regs.h", str)).digest
        == with_panfrost.outside_source
    )
    changed = altered(tree, tmp_path, "panfrost_regs.h", lambda text: text + "\n")
    assert PanfrostSource.read(changed).digest != with_panfrost.outside_source


@pytest.mark.parametrize(
    ("first_line", "cause"),
    [("#include <linux/later.h>", "linux/later.h"), ("int later(void) { return unknown; }", "unknown")],
)
def test_source_that_cannot_be_built_is_refused_with_its_place(tree, tmp_path, first_line, cause):
    folder = altered(tree, tmp_path, "panfrost_gpu.c", lambda text: f"{first_line}\n{text}")
    with pytest.raises(
        ToolchainError, match=rf"cannot build panfrost .*panfrost_gpu\.c:1:.*{cause}.*Linux 6\.1"
    ):
        load_stack(str(folder))


def test_a_production_recorder_needs_its_source_endorsed_and_each_driver_keeps_its_own(
    tree, device, tmp_path
):
    maker = Device(tmp_path / "maker")
    maker.run("init", "--production")
    device.run("init", "--authority", maker.home, "--recorder")
    offered = {"GRT_SERVE_KERNEL_SOURCE": str(tree)}
    np.save(device.folder / "x.npy", FEEDS["x"])
    (device.folder / "m.onnx").write_bytes(small_network(0).SerializeToString())
    run = ("run", "m.onnx", "--input", "x.npy", "-o", "y.npz", "--verify")
    device.run(*run)
    history = (device.home / "history").read_bytes()

    assert "--kernel-source" in device.refusal(2, *run, "--driver", "panfrost")
    assert "grt trust endorse" in device.refusal(3, *run, "--driver", "panfrost", **offered)
    maker.run("trust", "endorse", "--kernel-source", tree, "-o", device.folder / "update.json")
    device.run("trust", "add", "update.json")
    done = device.attempt(*run, "--driver", "panfrost", **offered)
    assert done.returncode == 0, done.stderr
    assert (
        (device.home / "history").read_bytes() == history != (device.home / "history-panfrost").read_bytes()
    )
    assert {path.name.split("-")[1] for path in device.home.glob("recordings/*.grt")} == {"mali", "panfrost"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (None, "is not a folder"),
        ({}, f"has no {DRIVER}/panfrost_gpu.c"),
        ({"Makefile": "# Linux\nVERSION = 6\nPATCHLEVEL = 12\n"}, "is Linux 6.12"),
    ],
)
def test_a_folder_that_is_no_such_tree_is_refused(tmp_path, files, cause):
    for name, text in (files or {}).items():
        (tmp_path / name).write_text(text)
    with pytest.raises(
        ToolchainError, match=f"{re.escape(cause)}; give the top folder of an unpacked Linux 6.1"
    ):
        load_stack(str(tmp_path / "none" if files is None else tmp_path))


def test_a_path_that_cannot_be_looked_at_is_refused():
    with pytest.raises(ToolchainError, match="cannot be read"):
        PanfrostSource.read(Path("a" * 5000))
