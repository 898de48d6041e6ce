"""The stack's own driver, rewritten, on the simulated GPU."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from drivershim.rewriter import rewrite
from drivershim.symbols.bridge import Bridge
from drivershim.symbols.rewritten import RewrittenDriver
from gpuspec.registers import Reg
from gpuspec.skus import SKUS
from gpustack.driver.sources import device_tree, driver_files, native_library
from gpustack.kernel.local import LocalMemory
from gpustack.kernel.machine import MiniKernel
from gpustack.kernel.sources import INCLUDE_FOLDER, kernel_sources
from gpustack.runtime import Runtime
from gpustack.toolchain import build_library, preprocess
from replayer.actions import Poll, Read, Write
from replayer.expressions import Slot
from simgpu.gpu import SimulatedGpu
from support.ports import BehindPort, DeferringPort, ImmediatePort
from support.stack import TINY_LENGTH, Tracer, floats, tiny_program

JOBS = 3


@pytest.fixture(scope="module")
def units():
    return {str(path): preprocess(path) for path in driver_files()}


@pytest.fixture(scope="module")
def rewritten(units):
    return rewrite(units)


def run(rewritten, sku, port_type, seed):
    gpu = SimulatedGpu(sku, 64 << 20, seed)
    tracer, memory, log = Tracer(gpu), LocalMemory(gpu.memory), []
    library, registers, extensions, port = native_library(), tracer, {}, None
    if port_type:
        port = port_type(tracer)
        library, registers = build_library(kernel_sources() | rewritten.sources), BehindPort(port)
        extensions = Bridge(rewritten.sites, port).extensions
    program = tiny_program(sku, JOBS)
    with MiniKernel(library, device_tree(sku), registers, memory, log.append, extensions) as kernel:
        runtime = Runtime(kernel, memory, program)
        runtime.set_up()
        memory.write(runtime.address(program.weights[0].place), floats([2.0] * TINY_LENGTH))
        for index in range(len(runtime.submissions)):
            runtime.submit(index)
        output = memory.read(runtime.address(program.outputs[0].place), 4 * TINY_LENGTH)
        runtime.tear_down()
    if port:
        port.commit()
    assert output == floats([2.0 * JOBS] * TINY_LENGTH)
    return (tracer.trace, log), port


@pytest.mark.parametrize("sku", SKUS.values(), ids=SKUS)
@pytest.mark.parametrize("port_type", [ImmediatePort, DeferringPort])
def test_the_gpu_sees_the_same_accesses(rewritten, sku, port_type):
    assert run(rewritten, sku, port_type, seed=5)[0] == run(rewritten, sku, None, seed=5)[0]


def test_the_port_receives_the_same_under_any_jitter(rewritten):
    (first, port), (second, other) = (run(rewritten, SKUS["g71-mp8"], DeferringPort, seed) for seed in (1, 2))
    assert first != second
    assert port.events == other.events


def test_the_flush_id_is_passed_on_and_never_forced(rewritten):
    _, port = run(rewritten, SKUS["g71-mp8"], DeferringPort, seed=1)
    reads = [event for event in port.events if isinstance(event, Read) and event.register == Reg.LATEST_FLUSH]
    written = {event.value for event in port.events if isinstance(event, Write)}
    assert len(reads) == JOBS + 1
    assert all(Slot(read.slot) in written for read in reads)
    assert Reg.LATEST_FLUSH not in port.pinned()


def test_only_the_wait_for_the_mmu_is_offloaded(rewritten):
    assert [loop.function for loop in rewritten.loops if loop.offloaded] == ["wait_ready"]
    assert "mali_job_irq" in {loop.function for loop in rewritten.loops}
    _, port = run(rewritten, SKUS["g71-mp8"], DeferringPort, seed=1)
    polls = [index for index, event in enumerate(port.events) if isinstance(event, Poll)]
    assert polls
    assert not {port.events[index - 1].register for index in polls} & port.pinned()


def test_the_result_names_no_folder_and_ignores_the_order_of_units(units, rewritten):
    stored = msgspec.msgpack.encode(rewritten)
    assert bytes(INCLUDE_FOLDER) not in stored
    assert bytes(driver_files()[0].parent) not in stored
    assert msgspec.msgpack.decode(stored, type=RewrittenDriver) == rewritten
    assert rewrite({Path(name).name: units[name] for name in reversed(units)}) == rewritten


def test_a_warm_start_loads_neither_libclang_nor_numpy():
    code = (
        "import sys, drivershim.symbols.bridge, drivershim.symbols.rewritten\n"
        "sys.exit(bool({'clang', 'numpy'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
