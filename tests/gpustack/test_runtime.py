import subprocess
import sys

import pytest

from gpuspec import jobs
from gpuspec.faults import ExceptionCode
from gpuspec.skus import SKUS
from gpustack.command_buffers import CommandLayout
from gpustack.kernel.local import LocalMemory
from gpustack.program import Place, Region
from gpustack.runtime import JobFault, OutOfMemory, Runtime, WrongGpu
from support.stack import TINY_LENGTH, floats, native_stack, tiny_program

G71 = SKUS["g71-mp8"]
WEIGHT = [0.5 * index - 3 for index in range(TINY_LENGTH)]


class Journal(LocalMemory):
    """Lists what is done to the memory."""

    def __init__(self, memory):
        self.events = []
        super().__init__(memory)

    def allocated(self, address, size, *, kernel_mapped, write_combined):
        self.events.append("tables" if kernel_mapped else "commands" if write_combined else "data")

    def read(self, address, size):
        self.events.append("read")
        return super().read(address, size)

    def write(self, address, data):
        self.events.append(f"write {len(data)}")
        super().write(address, data)

    def give_to_device(self):
        self.events.append("to device")
        super().give_to_device()

    def give_to_cpu(self):
        self.events.append("to cpu")
        super().give_to_cpu()


def started(stack, program, chain=1):
    runtime = Runtime(stack.kernel, stack.memory, program, chain)
    runtime.set_up()
    return runtime


def infer(stack, runtime, program, values):
    stack.memory.write(runtime.address(program.weights[0].place), floats(WEIGHT))
    stack.memory.write(runtime.address(program.inputs[0].place), floats(values))
    for index in range(len(runtime.submissions)):
        runtime.submit(index)
    output = program.outputs[0].place
    return stack.memory.read(runtime.address(output), output.size)


def with_job(program, index, **changes):
    changed = program.jobs[index]._replace(**changes)
    return program._replace(jobs=(*program.jobs[:index], changed, *program.jobs[index + 1 :]))


@pytest.mark.parametrize("sku", SKUS.values(), ids=list(SKUS))
@pytest.mark.parametrize(("chain", "lengths"), [(1, [1] * 5), (2, [2, 2, 1]), (0, [5]), (9, [5])])
def test_every_sku_computes_again_and_again(sku, chain, lengths):
    program = tiny_program(sku, 5)
    with native_stack(sku) as stack:
        runtime = started(stack, program, chain)
        assert [submission.jobs for submission in runtime.submissions] == lengths
        for start in (1, 100, -7):
            values = range(start, start + TINY_LENGTH)
            expected = [value + 5 * weight for value, weight in zip(values, WEIGHT, strict=True)]
            assert infer(stack, runtime, program, values) == floats(expected)
        runtime.tear_down()
        assert stack.gpu.memory.stray_access is None


def test_submissions_are_labelled():
    with native_stack(G71) as stack:
        runtime = Runtime(stack.kernel, stack.memory, tiny_program(G71, 4), 3)
    assert [submission.label for submission in runtime.submissions] == ["Add0 to Add2", "Add3"]


def test_a_chain_is_cut_where_its_job_index_would_overflow():
    program = tiny_program(G71, 1)
    commands = CommandLayout(program._replace(jobs=program.jobs * 65_537), 0)
    assert [len(chain) for chain in commands.chains.inference] == [65_535, 2]
    image = commands.image(1 << 32, 1 << 33, lambda place: 1 << 34)
    links = [jobs.HEADER.unpack_from(image, offset)[5::3] for offset in commands.offsets[-3:]]
    assert links == [(65_535, 0), (1, (1 << 32) + commands.offsets[-1]), (2, 0)]


@pytest.mark.parametrize("count", [2, 500])
def test_a_submission_touches_only_its_own_jobs_and_always_costs_the_same(count):
    with native_stack(G71, memory=Journal) as stack:
        runtime = started(stack, tiny_program(G71, count), 2)
        assert [stack.memory.events.count(kind) for kind in ("data", "commands", "read")] == [6, 1, 0]
        first, second, *_ = CommandLayout(tiny_program(G71, count), 2).offsets
        clearing = f"write {second - first + jobs.OUTCOME.size}"
        for index in (0, -1, 0):
            stack.memory.events.clear()
            stack.registers.take()
            runtime.submit(index)
            assert stack.memory.events == [clearing, "to device", "to cpu"]
            assert len(stack.registers.trace) == 67


def test_empty_regions_and_places():
    program = tiny_program(G71, 1)
    empty = Place(Region.ARENA, 0, 0)
    program = with_job(program, 0, buffers=(*program.jobs[0].buffers, empty))
    with native_stack(G71) as stack:
        runtime = started(stack, program)
        assert stack.memory.read(runtime.address(empty), 0) == b""
        assert infer(stack, runtime, program, [0] * TINY_LENGTH) == floats(WEIGHT)
        with pytest.raises(ValueError, match="outside the inputs"):
            runtime.address(Place(Region.INPUTS, 4, 4 * TINY_LENGTH))


def test_a_program_may_have_no_jobs():
    with native_stack(G71) as stack:
        runtime = started(stack, tiny_program(G71, 1)._replace(jobs=()), 0)
        assert runtime.submissions == []
        runtime.tear_down()
        with pytest.raises(ValueError, match="not set up"):
            runtime.address(Place(Region.INPUTS, 0, 4))


@pytest.mark.parametrize("change", [{"gpu_id": SKUS["g52-mp2"].gpu_id}, {"cores": 4}])
def test_a_program_for_another_gpu_is_refused(change):
    with native_stack(G71) as stack, pytest.raises(WrongGpu, match="this is GPU 0x60a00002 with 8"):
        started(stack, tiny_program(G71, 1)._replace(**change))


@pytest.mark.parametrize("size", [1 << 30, 1 << 70])
def test_running_out_of_memory_says_how_much_was_needed(size):
    program = tiny_program(G71, 1)
    with native_stack(G71) as stack:
        too_large = program._replace(region_sizes=program.region_sizes | {Region.ARENA: size})
        runtime = Runtime(stack.kernel, stack.memory, too_large)
        with pytest.raises(OutOfMemory, match=rf"arena \({size:,} bytes\)"):
            runtime.set_up()
        runtime.tear_down()
        assert infer(stack, started(stack, program), program, [0] * TINY_LENGTH) == floats(WEIGHT)


@pytest.mark.parametrize("chain", [1, 0])
def test_a_fault_names_its_job(chain):
    program = with_job(tiny_program(G71, 4), 2, code=b"no shader")
    with native_stack(G71) as stack:
        runtime = started(stack, program, chain)
        with pytest.raises(JobFault, match=r"in Add2: bad encoding \(0x51\) at 0x1") as caught:
            infer(stack, runtime, program, WEIGHT)
    assert (caught.value.label, caught.value.code) == ("Add2", ExceptionCode.BAD_ENCODING)


def test_an_mmu_fault_names_its_job_and_its_address():
    program = tiny_program(G71, 3)
    with native_stack(G71) as stack:
        runtime = started(stack, program, 0)
        image = stack.memory.read(stack.memory.base, 1 << 16)
        ends_table = jobs.BUFFER.pack(0, 0)
        last_buffer = image.rindex(jobs.POINTER.pack(4 * TINY_LENGTH) + ends_table) - jobs.POINTER.size
        stack.memory.write(stack.memory.base + last_buffer, jobs.POINTER.pack(0x7000))
        with pytest.raises(JobFault, match=r"in Add2: translation fault \(0xc1\) writing 0x7000"):
            runtime.submit(0)


def test_a_job_that_takes_too_long_is_stopped_and_the_gpu_recovers():
    program = tiny_program(G71, 1001)
    with native_stack(G71, tree={"job-timeout-ms": 1}, memory=Journal) as stack:
        runtime = started(stack, program, 1000)
        stack.memory.events.clear()
        with pytest.raises(JobFault, match="Add0 to Add999: it timed out"):
            runtime.submit(0)
        assert stack.memory.events[1:] == ["to device", "to cpu"]
        trace = stack.registers.take()
        stop = trace.index(("W", "JS1_COMMAND", 3))
        assert (
            stop
            < trace.index(("R", "JS1_STATUS", ExceptionCode.HARD_STOPPED))
            < trace.index(("W", "GPU_COMMAND", 1), stop)
        )
        stack.memory.write(runtime.address(program.weights[0].place), floats(WEIGHT))
        runtime.submit(1)
        assert stack.memory.read(runtime.address(program.outputs[0].place), 4 * TINY_LENGTH) == floats(WEIGHT)


def test_the_runtime_loads_no_numpy():
    check = "import sys, gpustack.runtime, gpustack.driver.sources; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", check]).returncode == 0
