"""The simulator at the level of registers, with no driver."""

import pytest

from gpuspec import jobs
from gpuspec.faults import AccessType, ExceptionCode
from gpuspec.jobs import JobType, ValueKind
from gpuspec.registers import (
    CONFIG_CHAIN_FLAG,
    CONFIG_NO_WRITE_BACK,
    HI,
    Domain,
    GpuCommand,
    GpuIrq,
    IrqLine,
    IrqReg,
    PowerReg,
    Reg,
    SlotCommand,
    SlotReg,
    SpaceReg,
)
from simgpu.gpu import SimulatedGpu
from support.board import (
    CODE,
    COMMANDS,
    DATA,
    G71,
    GPU,
    JOB,
    MMU,
    SLOT,
    SPACE,
    T860,
    Board,
)
from support.stack import add_shader, floats

NULL = jobs.pack_header(JobType.NULL)
every_format = pytest.mark.parametrize(("sku", "form"), [(G71, "aarch64"), (G71, "legacy"), (T860, "legacy")])


def poke(address, value, kind=ValueKind.IMMEDIATE_64, next_job=0):
    return jobs.pack_header(JobType.WRITE_VALUE, next_job=next_job) + jobs.WRITE_VALUE.pack(
        address, kind, value
    )


def test_id_registers_are_read_only_and_unknown_offsets_read_zero():
    gpu = SimulatedGpu(G71, 4096)
    for register in (Reg.GPU_ID, 0x3FFC, Reg.JM_CONFIG):
        gpu.write(register, 5)
    assert [gpu.read(each) for each in (Reg.GPU_ID, 0x3FFC, Reg.JM_CONFIG, 0x100)] == [0x60A00002, 0, 5, 0xFF]


def test_a_line_is_high_while_an_unmasked_event_is_latched():
    gpu = SimulatedGpu(G71, 4096)
    gpu.write(MMU + IrqReg.RAWSTAT, 0b11)
    assert gpu.wait_for_interrupt(10) == 0
    gpu.write(MMU + IrqReg.MASK, 0b10)
    assert [gpu.wait_for_interrupt(0), gpu.read(MMU + IrqReg.STATUS), gpu.wait_for_interrupt(0)] == [2, 2, 2]
    gpu.write(MMU + IrqReg.CLEAR, 0b10)
    assert (gpu.wait_for_interrupt(10), gpu.read(MMU + IrqReg.RAWSTAT)) == (0, 1)


def test_a_reset_wipes_at_once_and_interrupts_later():
    board = Board()
    gpu = board.gpu
    board.start(NULL)
    gpu.write(Reg.GPU_COMMAND, GpuCommand.SOFT_RESET)
    gpu.write(GPU + IrqReg.MASK, GpuIrq.RESET_DONE)
    assert (gpu.wait_for_interrupt(30), gpu.wait_for_interrupt(100)) == (0, IrqLine.GPU)
    wiped = (
        Domain.SHADER + PowerReg.READY_LO,
        JOB + IrqReg.MASK,
        JOB + IrqReg.RAWSTAT,
        SLOT + SlotReg.STATUS,
    )
    assert [gpu.read(register) for register in wiped] == [0] * 4
    assert board.word(board.commands) == 0


def test_the_l2_comes_up_with_the_tiler_and_takes_it_down():
    gpu = SimulatedGpu(G71, 4096)

    def state():
        return [
            gpu.read(d + r)
            for r in (PowerReg.PWRTRANS_LO, PowerReg.READY_LO)
            for d in (Domain.L2, Domain.TILER)
        ]

    gpu.write(GPU + IrqReg.MASK, GpuIrq.POWER_CHANGED_ALL)
    gpu.write(Domain.TILER + PowerReg.PWRON_LO, 0xFF)
    assert state() == [1, 1, 0, 0]
    assert gpu.wait_for_interrupt(100) == IrqLine.GPU
    assert state() == [0, 0, 1, 1]
    gpu.write(Domain.L2 + PowerReg.PWROFF_LO, 1)
    gpu.delay(100)
    assert state() == [0, 0, 0, 0]


def test_the_counters_follow_virtual_time():
    gpu = SimulatedGpu(G71, 4096)
    gpu.delay(5_000_000)
    assert (gpu.read(Reg.TIMESTAMP_LO), gpu.read(Reg.CYCLE_COUNT_LO + HI)) == (5_000_000, 1)


@every_format
def test_pages_and_blocks_translate(sku, form):
    board = Board(sku, form)
    page = board.map(DATA)
    block = board.map(1 << 40, board.bits["block"], board.gpu.memory.base + (4 << 20), level=2)
    board.put(board.commands + 64, poke((1 << 40) + 0x12_3450, 8))
    assert board.run(poke(DATA + 16, 7, next_job=COMMANDS + 64)) == ExceptionCode.DONE
    assert (board.word(page + 16), board.word(block + 0x12_3450), board.word(board.commands + 64)) == (
        7,
        8,
        1,
    )
    assert board.gpu.read(JOB + IrqReg.STATUS) == 2


@pytest.mark.parametrize(
    ("form", "bits", "code"),
    [
        ("aarch64", 0x002, ExceptionCode.TRANSLATION_FAULT),
        ("aarch64", 0x2C1, ExceptionCode.TRANSLATION_FAULT),
        ("aarch64", 0x343, ExceptionCode.ACCESS_FLAG_FAULT),
        ("aarch64", 0x4C3, ExceptionCode.PERMISSION_FAULT),
        ("legacy", 0x743, ExceptionCode.TRANSLATION_FAULT),
        ("legacy", 0x241, ExceptionCode.PERMISSION_FAULT),
    ],
)
def test_a_bad_entry_stalls_the_job(form, bits, code):
    board = Board(G71, form)
    page = board.map(DATA, bits)
    assert board.run(poke(DATA, 1)) == ExceptionCode.RUNNING
    assert board.gpu.wait_for_interrupt(0) == IrqLine.MMU
    assert (board.fault(), board.word(page)) == ((code + 3, AccessType.WRITE, DATA), 0)


def test_midgard_cannot_walk_aarch64_tables():
    assert Board(T860, "aarch64").run(NULL) == ExceptionCode.BUS_FAULT


def test_a_table_outside_memory_is_a_bus_error():
    board = Board()
    board.map(DATA, 0x403, 0x1000, level=2)
    board.run(poke(DATA, 1))
    assert (board.fault()[0], board.gpu.read(MMU + IrqReg.STATUS)) == (
        ExceptionCode.WALK_BUS_FAULT + 3,
        1 << 16,
    )


def test_a_stalled_job_goes_on_once_its_page_is_mapped_and_flushed():
    board = Board()
    board.run(poke(DATA, 5))
    page = board.map(DATA)
    assert board.status() == ExceptionCode.RUNNING
    board.flush(DATA)
    assert (board.status(), board.word(page)) == (ExceptionCode.DONE, 5)


@every_format
def test_the_tlb_stays_stale_until_its_own_range_is_flushed(sku, form):
    board = Board(sku, form)
    old = board.map(DATA)
    board.run(poke(DATA, 1))
    new = board.map(DATA)
    board.flush(DATA + 0x8000)
    board.run(poke(DATA, 2))
    board.flush(DATA)
    board.run(poke(DATA, 3))
    assert (board.word(old), board.word(new)) == (2, 3)


@every_format
def test_a_shader_computes_across_scattered_pages(sku, form):
    board = Board(sku, form)
    second, first = board.map(DATA + 4096), board.map(DATA)
    board.put(first, floats([1, 2, 10, 20]))
    assert board.run(board.addition(add_shader(sku, 2))) == ExceptionCode.DONE
    memory = board.gpu.memory
    assert bytes(memory.view(first + 4092, 4)) + memory.view(second, 4) == floats([11, 22])
    assert memory.take_written() == [(board.commands, 16), (second, 4), (first + 4092, 4)]


@every_format
def test_code_must_be_executable(sku, form):
    board = Board(sku, form)
    assert board.run(board.addition(add_shader(sku, 2), board.bits["page"])) == ExceptionCode.RUNNING
    assert board.fault() == (ExceptionCode.PERMISSION_FAULT + 3, AccessType.EXECUTE, CODE)


@pytest.mark.parametrize(
    ("code", "groups", "status"),
    [
        (add_shader(T860, 2), 8, ExceptionCode.BAD_ENCODING),
        (add_shader(G71, 2)[:-3], 8, ExceptionCode.BAD_ENCODING),
        (add_shader(G71, 2), 4, ExceptionCode.AFFINITY_FAULT),
        (add_shader(G71, 3), 8, ExceptionCode.ADDRESS_RANGE),
    ],
    ids=["another GPU's", "cut short", "too few groups", "past its buffer"],
)
def test_a_bad_shader_fails_its_job(code, groups, status):
    board = Board()
    board.map(DATA)
    board.map(DATA + 4096)
    assert board.run(board.addition(code, groups=groups)) == status
    assert (board.word(board.commands), board.gpu.read(JOB + IrqReg.STATUS)) == (status, 1 << 17)


@pytest.mark.parametrize(
    ("descriptor", "options", "status"),
    [
        (NULL, {"offset": 32}, ExceptionCode.BAD_CONFIGURATION),
        (NULL, {"config": 8}, ExceptionCode.BAD_CONFIGURATION),
        (NULL, {"config": 1}, ExceptionCode.BUS_FAULT),
        (NULL, {"affinity": 0}, ExceptionCode.AFFINITY_FAULT),
        (NULL, {"affinity": 0x100}, ExceptionCode.AFFINITY_FAULT),
        (jobs.pack_header(9), {}, ExceptionCode.BAD_CONFIGURATION),
        (b"\1" + NULL[1:], {}, ExceptionCode.INVALID_DATA),
        (poke(COMMANDS + 64, 0, kind=9), {}, ExceptionCode.INVALID_DATA),
    ],
)
def test_a_bad_job_fails(descriptor, options, status):
    assert Board().run(descriptor, **options) == status


def test_a_job_needs_all_its_cores_powered():
    board = Board()
    board.gpu.write(Domain.SHADER + PowerReg.PWROFF_LO, 0x80)
    board.gpu.delay(100)
    assert (board.run(NULL), board.run(NULL, affinity=0x7F)) == (
        ExceptionCode.POWER_FAULT,
        ExceptionCode.DONE,
    )


def test_a_job_fails_on_cores_that_are_going_down():
    board = Board()
    board.gpu.write(Domain.SHADER + PowerReg.PWROFF_LO, 0x80)
    assert board.run(NULL) == ExceptionCode.POWER_FAULT


def test_write_back_can_be_switched_off():
    board = Board()
    assert (board.run(NULL, config=CONFIG_NO_WRITE_BACK), board.word(board.commands)) == (
        ExceptionCode.DONE,
        0,
    )


def test_a_queued_chain_follows_a_success_but_waits_after_a_failure():
    board = Board()
    board.start(NULL)
    board.start(NULL, 64)
    board.gpu.write(JOB + IrqReg.CLEAR, 2)
    assert board.gpu.read(Reg.JOB_IRQ_JS_STATE) == 0x2_0002
    assert (board.status(), board.word(board.commands + 64)) == (ExceptionCode.DONE, ExceptionCode.DONE)
    assert board.gpu.read(Reg.JOB_IRQ_JS_STATE) == 0x2_0002  # a snapshot
    board.start(NULL, affinity=0)
    board.start(NULL, 64)
    assert (board.status(), board.word(board.commands + 64)) == (ExceptionCode.AFFINITY_FAULT, 0)
    board.gpu.write(JOB + IrqReg.CLEAR, 1 << 17)
    assert board.status() == ExceptionCode.DONE


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (SlotCommand.SOFT_STOP, ExceptionCode.SOFT_STOPPED),
        (SlotCommand.HARD_STOP, ExceptionCode.HARD_STOPPED),
        (SlotCommand.HARD_STOP_IF_FLAG_0, ExceptionCode.DONE),
        (SlotCommand.HARD_STOP_IF_FLAG_1, ExceptionCode.HARD_STOPPED),
    ],
)
def test_stopping_a_chain(command, status):
    board = Board()
    board.start(NULL, config=CONFIG_CHAIN_FLAG)
    board.gpu.write(SLOT + SlotReg.COMMAND, command)
    assert board.status() == status


def test_memory_that_is_closed_to_the_gpu_reports_the_stray_access():
    board = Board()
    board.gpu.memory.open_to_gpu = False
    assert (board.run(NULL), board.gpu.memory.stray_access) == (ExceptionCode.BUS_FAULT, board.root)


def test_a_power_cycle_leaves_nothing_behind():
    board = Board()
    board.run(NULL)
    board.gpu.power_cycle()
    assert board.gpu.memory.view(board.root, 1 << 16) == bytes(1 << 16)
    assert (board.gpu.read(SPACE + SpaceReg.TRANSTAB_LO), board.gpu.memory.take_written()) == (0, [])


def test_jitter_repeats_only_under_a_seed():
    def observe(seed):
        board = Board(seed=seed)
        return [(board.flush(DATA), board.run(NULL), board.gpu.read(Reg.LATEST_FLUSH)) for _ in range(30)]

    assert observe(1) == observe(1) != observe(2)
    assert observe(None) != observe(None)
    polls, _, flush_ids = zip(*observe(3), strict=True)
    assert 0 < min(polls) < max(polls)
    assert flush_ids[-1] < flush_ids[0] < 1 << 24  # it wraps early, as on the hardware
