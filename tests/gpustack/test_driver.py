import errno
import itertools

import pytest

from gpuspec import jobs, pagetables
from gpuspec.faults import AccessType, ExceptionCode, Fault
from gpuspec.jobs import JobType, ValueKind
from gpuspec.pagetables import ADDRESS_MASK, TableFormat
from gpuspec.registers import Domain, PowerReg, Reg, SlotReg, SpaceReg, register_name, slot_base, space_base
from gpuspec.skus import SKUS
from gpustack.driver import uapi
from gpustack.driver.sources import driver_sources
from gpustack.driver.uapi import MemoryFlag
from gpustack.kernel.machine import ProbeError
from gpustack.kernel.sources import kernel_sources
from gpustack.toolchain import build_library
from support.stack import Tracer, native_stack

G71 = SKUS["g71-mp8"]
every_sku = pytest.mark.parametrize("sku", SKUS.values(), ids=list(SKUS))


def wide(kind, *names):
    return [(kind, f"{name}_{half}") for name in names for half in ("LO", "HI")]


L2_STEP = wide("R", "L2_PWRTRANS", "L2_READY", "TILER_PWRTRANS", "TILER_READY")
SHADER_STEP = wide("R", "SHADER_PWRTRANS", "SHADER_READY")
REPORT = wide("R", "L2_READY", "SHADER_READY", "TILER_READY")
PM = L2_STEP + SHADER_STEP + REPORT
GPU_IRQ = [("R", "GPU_IRQ_STATUS"), ("W", "GPU_IRQ_CLEAR")]
POWER_UP = [
    *(PM + L2_STEP + SHADER_STEP),
    *(*L2_STEP, *wide("R", "TILER_READY"), ("W", "TILER_PWRON_LO"), *L2_STEP, *SHADER_STEP, *GPU_IRQ),
    *(*3 * L2_STEP, *2 * SHADER_STEP, *wide("R", "SHADER_READY"), ("W", "SHADER_PWRON_LO"), *SHADER_STEP),
    *(GPU_IRQ + L2_STEP + 2 * SHADER_STEP + REPORT),
]
JOB = [
    *(*PM, ("R", "LATEST_FLUSH"), *PM, *wide("W", "JS1_HEAD_NEXT", "JS1_AFFINITY_NEXT")),
    *(("W", "JS1_CONFIG_NEXT"), ("W", "JS1_FLUSH_ID_NEXT"), ("W", "JS1_COMMAND_NEXT")),
    *(("R", "JOB_IRQ_STATUS"), ("W", "JOB_IRQ_CLEAR"), ("R", "JOB_IRQ_JS_STATE"), ("R", "JOB_IRQ_RAWSTAT")),
    *(*PM, ("R", "JOB_IRQ_RAWSTAT")),
]
WAIT, COMMAND = ("R", "AS0_STATUS"), ("W", "AS0_COMMAND")
FLUSH = [*wide("W", "AS0_LOCKADDR"), WAIT, COMMAND, WAIT, COMMAND, WAIT]


def without_busy_reads(trace):
    return [access for access in trace if access != (*WAIT, 1)]


def shape(trace):
    return [access[:2] for access in without_busy_reads(trace)]


def written(trace, register):
    return [value for kind, name, value in trace if (kind, name) == ("W", register)]


def edited(file, old, new):
    sources = driver_sources()
    assert sources[file].count(old) == 1
    return build_library(kernel_sources() | sources | {file: sources[file].replace(old, new)})


def faulty(reads=(), dropped=lambda register, value: False):
    """Registers of which some read wrongly, and some writes get lost."""

    class Faulty(Tracer):
        def read(self, register):
            return dict(reads).get(register, super().read(register))

        def write(self, register, value):
            if not dropped(register, value):
                super().write(register, value)

    return Faulty


class Client:
    """Talks to the driver with no runtime in between."""

    def __init__(self, stack):
        self.stack = stack
        stack.kernel.probe()
        self.commands = self.allocate(4096, MemoryFlag.COMMANDS)

    def allocate(self, size, flags=MemoryFlag.DATA):
        allocation = uapi.AllocateRequest(size, flags)
        self.stack.kernel.ioctl(uapi.MEM_ALLOC, allocation)
        return allocation

    def free(self, allocation):
        self.stack.kernel.ioctl(uapi.MEM_FREE, uapi.ReleaseRequest(allocation.gpu_address))

    def run(self, descriptor=None):
        self.stack.memory.write(self.commands.dma_address, descriptor or jobs.pack_header(JobType.NULL))
        request = uapi.SubmitRequest(self.commands.gpu_address)
        self.stack.kernel.ioctl(uapi.SUBMIT, request)
        return request

    def poke(self, address, value):
        payload = jobs.WRITE_VALUE.pack(address, ValueKind.IMMEDIATE_8, value)
        return self.run(jobs.pack_header(JobType.WRITE_VALUE) + payload)

    def leaf(self, address):
        root = self.stack.gpu.read(space_base(0) + SpaceReg.TRANSTAB_LO) & ADDRESS_MASK
        form = TableFormat.AARCH64 if self.stack.gpu.sku.has_aarch64_tables else TableFormat.LEGACY
        read = self.stack.memory.read
        return pagetables.walk(lambda at: int.from_bytes(read(at, 8), "little"), form, root, address)


def test_loading_takes_187_accesses():
    with native_stack(G71) as stack:
        stack.kernel.probe()
    trace = stack.registers.trace
    assert (len(trace), sum(kind == "R" for kind, *_ in trace)) == (187, 163)
    assert shape(trace[-118:]) == POWER_UP
    assert [written(trace, name) for name in ("JM_CONFIG", "COHERENCY_ENABLE")] == [[4], [0x1F]]


def test_a_job_takes_67_accesses_and_the_first_also_sets_the_address_space():
    with native_stack(G71) as stack:
        client = Client(stack)
        assert len(stack.registers.take()) == 187
        client.run()
        set_space = [*wide("W", "AS0_TRANSCFG", "AS0_TRANSTAB", "AS0_MEMATTR"), WAIT, COMMAND]
        assert shape(stack.registers.take()) == JOB[:37] + set_space + JOB[37:]
        client.run()
    trace = stack.registers.trace
    assert len(trace) == 67
    assert shape(trace) == JOB
    assert written(trace, "JS1_FLUSH_ID_NEXT") == [trace[18][2]]


def test_midgard_has_no_flush_id():
    with native_stack(SKUS["t860-mp4"]) as stack:
        client = Client(stack)
        client.run()
        stack.registers.take()
        client.run()
    assert shape(stack.registers.trace) == [access for access in JOB if "FLUSH" not in access[1]]


def test_mapping_and_unmapping_flush_a_live_address_space():
    with native_stack(G71) as stack:
        client = Client(stack)
        client.run()
        stack.registers.take()
        client.free(client.allocate(1))
    assert shape(stack.registers.trace) == 2 * (PM + PM + FLUSH)
    assert written(stack.registers.trace, "AS0_COMMAND") == [2, 4, 2, 5]


def test_closing_the_file_frees_all_that_is_left():
    with native_stack(G71, memory_size=8 << 20) as stack:
        for _ in range(3):
            client = Client(stack)
            assert client.allocate(5 << 20).dma_address == stack.memory.base + (2 << 20)
            assert client.run().status == ExceptionCode.DONE
            stack.registers.take()
            stack.kernel.remove()
            assert written(stack.registers.trace, "AS0_LOCKADDR_LO")[2:] == [0x2B]
            assert written(stack.registers.trace, "AS0_TRANSCFG_LO") == [0x42000001]


def test_jitter_changes_only_poll_counts_and_the_flush_id():
    def run(seed):
        with native_stack(G71, seed=seed) as stack:
            client = Client(stack)
            client.run()
            client.poke(client.allocate(1).gpu_address, 1)
            stack.kernel.remove()
            return stack.registers.trace, stack.memory.read(stack.memory.base, 1 << 16)

    runs = [run(seed) for seed in range(25)]
    assert len({len(trace) for trace, _ in runs}) > 3
    steady = [([a for a in without_busy_reads(trace) if "FLUSH" not in a[1]], image) for trace, image in runs]
    assert all(trace == steady[0] for trace in steady)


def test_quirks_keep_unknown_bits_and_follow_the_device_tree():
    registers = faulty({Reg.L2_MMU_CONFIG: 0x100, Reg.TILER_CONFIG: 0x3})
    with native_stack(G71, tree={"dma-coherent": ()}, registers=registers) as stack:
        stack.kernel.probe()
    names = ("L2_MMU_CONFIG", "TILER_CONFIG", "COHERENCY_ENABLE")
    assert [written(stack.registers.trace, name) for name in names] == [[0x110], [0x3], [1]]


@every_sku
def test_only_code_is_executable_and_large_regions_get_blocks(sku):
    with native_stack(sku) as stack:
        client = Client(stack)
        code, data = client.allocate(1, MemoryFlag.CODE), client.allocate((4 << 20) + 1)
        client.run()
        assert client.leaf(code.gpu_address) == (code.dma_address, 3, True, False, True)
        assert client.leaf(client.commands.gpu_address) == (client.commands.dma_address, 3, True, True, False)
        for offset, level in ((0, 2), (2 << 20, 2), (4 << 20, 3)):
            assert client.leaf(data.gpu_address + offset) == (
                data.dma_address + offset,
                level,
                True,
                True,
                False,
            )
        with pytest.raises(Fault):
            client.leaf(data.gpu_address + (4 << 20) + 4096)


@every_sku
def test_a_block_can_replace_pages_and_reused_memory_is_zero(sku):
    with native_stack(sku) as stack:
        client = Client(stack)
        for size, last in itertools.product((3 << 20, 6 << 20, 4096, 1 << 20), (0, 1)):
            region = client.allocate(size)
            offset = last * (size - 1)
            assert stack.memory.read(region.dma_address, size) == bytes(size)
            assert client.poke(region.gpu_address + offset, 9).status == ExceptionCode.DONE
            assert stack.memory.read(region.dma_address + offset, 1) == b"\x09"
            client.free(region)


@every_sku
def test_an_mmu_fault_fails_the_job_and_the_next_one_runs(sku):
    with native_stack(sku) as stack:
        client = Client(stack)
        code, data = client.allocate(1, MemoryFlag.CODE), client.allocate(1)
        for address, fault in (
            (0x5000, ExceptionCode.TRANSLATION_FAULT + 1),
            (code.gpu_address, ExceptionCode.PERMISSION_FAULT + 3),
        ):
            result = client.poke(address, 1)
            assert (result.status, result.fault_address) == (ExceptionCode.BUS_FAULT, address)
            assert result.fault_status == fault | AccessType.WRITE << 8
        result = client.poke(data.gpu_address, 1)
        assert (result.status, result.fault_status) == (ExceptionCode.DONE, 0)


@pytest.mark.parametrize("flushes", [True, False])
def test_a_driver_that_skips_the_tlb_flush_writes_to_freed_memory(flushes):
    library = (
        None if flushes else edited("memory.c", "mali_mmu_flush(mali, region, AS_COMMAND_FLUSH_MEM)", "0")
    )
    with native_stack(G71, library=library) as stack:
        client = Client(stack)
        region = client.allocate(1)
        client.poke(region.gpu_address, 1)
        client.free(region)
        outcome = client.poke(region.gpu_address, 2).status, stack.memory.read(region.dma_address, 1)
    assert outcome == ((ExceptionCode.BUS_FAULT, b"\1") if flushes else (ExceptionCode.DONE, b"\2"))


@pytest.mark.parametrize("powers_up", [True, False])
def test_a_driver_that_skips_the_power_up_runs_no_job(powers_up):
    library = None if powers_up else edited("gpu.c", "return mali_power_up(mali);", "return 0;")
    with native_stack(G71, library=library) as stack:
        assert Client(stack).run().status == (ExceptionCode.DONE if powers_up else ExceptionCode.POWER_FAULT)


def test_a_job_that_ignores_the_hard_stop_still_ends_in_a_reset():
    lost = [slot_base(1) + SlotReg.COMMAND_NEXT]
    with native_stack(G71, registers=faulty(dropped=lambda register, _: register in lost)) as stack:
        client = Client(stack)
        with pytest.raises(TimeoutError):
            client.run()
        assert stack.kernel.call("host_clock_ns") == 600_100 * 10**6
        assert "ignores a hard stop" in stack.log[-1]
        lost.clear()
        assert client.run().status == ExceptionCode.DONE


def test_a_soft_reset_that_hangs_becomes_a_hard_one():
    with native_stack(G71, registers=faulty(dropped=lambda *write: write == (Reg.GPU_COMMAND, 1))) as stack:
        assert Client(stack).run().status == ExceptionCode.DONE
    assert written(stack.registers.trace, "GPU_COMMAND") == [2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"registers": faulty({Reg.GPU_ID: 0x12340000})}, "knows no GPU with id 0x12340000"),
        ({"registers": faulty({Reg.GPU_STATUS: 0x80})}, "protected mode"),
        ({"registers": faulty({Domain.SHADER + PowerReg.READY_LO: 0})}, "no power"),
        ({"registers": faulty(dropped=lambda register, _: register == Reg.GPU_COMMAND)}, "out of reset"),
        ({"tree": {"compatible": "arm,mali-valhall"}}, "No such device"),
        ({"tree": {"interrupt-names": ("job", "gpu")}}, "mmu interrupt"),
    ],
)
def test_a_failed_probe_says_why(options, cause):
    with native_stack(G71, **options) as stack, pytest.raises(ProbeError, match=cause):
        stack.kernel.probe()


def test_cores_that_lose_power_are_noticed_before_a_job_starts():
    with native_stack(G71) as stack:
        client = Client(stack)
        stack.gpu.write(Domain.SHADER + PowerReg.PWROFF_LO, 1)
        with pytest.raises(OSError, match="Input/output"):
            client.run()
    assert not written(stack.registers.trace, "JS1_COMMAND_NEXT")


def test_the_wait_for_the_mmu_is_bounded():
    status = space_base(0) + SpaceReg.STATUS
    with (
        native_stack(G71, registers=faulty({status: 1})) as stack,
        pytest.raises(OSError, match="Input/output"),
    ):
        Client(stack).run()
    assert sum(name == register_name(status) for _, name, _ in stack.registers.trace) == 100_000


@pytest.mark.parametrize(
    ("request_number", "argument", "error"),
    [
        (uapi.MEM_ALLOC, uapi.AllocateRequest(0), errno.EINVAL),
        (uapi.MEM_ALLOC, uapi.AllocateRequest(1, MemoryFlag.CODE | MemoryFlag.COMMANDS), errno.EINVAL),
        (uapi.MEM_ALLOC, uapi.AllocateRequest(1 << 30), errno.ENOMEM),
        (uapi.MEM_ALLOC, uapi.AllocateRequest(2**64 - 1), errno.ENOMEM),
        (uapi.MEM_FREE, uapi.ReleaseRequest(0x1000), errno.EINVAL),
        (0, uapi.ReleaseRequest(), errno.ENOTTY),
    ],
)
def test_a_bad_request_is_refused_and_does_no_harm(request_number, argument, error):
    with native_stack(G71) as stack:
        client = Client(stack)
        with pytest.raises(OSError) as caught:
            stack.kernel.ioctl(request_number, argument)
        assert caught.value.errno == error
        assert client.run().status == ExceptionCode.DONE


def test_a_region_with_no_room_for_its_tables_is_given_back():
    with native_stack(G71, memory_size=3 << 20) as stack:
        client = Client(stack)
        client.allocate(3 << 19)
        rest = (3 << 19) - 5 * 4096  # the commands and four tables take a page each
        with pytest.raises(OSError, match="Cannot allocate"):
            client.allocate(rest)  # it would reach into a second table of pages
        assert (
            client.poke(client.allocate(rest - 4096).gpu_address + rest - 4097, 1).status
            == ExceptionCode.DONE
        )
