"""Recordings that a trusted recorder has signed, and that must still be refused."""

import struct

import pytest
from msgspec.structs import replace

from gpushim.messages import Batch, Pages
from gpushim.shim import GpuShim
from gpuspec.registers import Reg, SpaceReg, space_base
from gpuspec.skus import SKUS
from grt_trust.errors import Malformed, Refused
from replayer.actions import (
    Assign,
    Branch,
    Delay,
    Expect,
    Leave,
    Poll,
    Read,
    WaitForInterrupt,
    Write,
    WriteMemory,
)
from replayer.expressions import Op, Slot
from replayer.recording import Segment, TensorBinding
from replayer.verify import verify
from support.loopback import TracedGpu, record, skeleton_of
from support.networks import small_network

MEMORY = TracedGpu().memory
END = MEMORY.base + MEMORY.size
ROOT, LEVEL_1, LEVEL_2, LEVEL_3, PAGE = (MEMORY.base + (64 << 20) + 0x1000 * n for n in range(5))
TABLE, READ_WRITE, READ_ONLY, BLOCK = 0x403, 0x443, 0x4C3, 0x441
TRANSTAB, TRANSCFG, COMMAND = (
    space_base(1) + offset for offset in (SpaceReg.TRANSTAB_LO, SpaceReg.TRANSCFG_LO, SpaceReg.COMMAND)
)
UPDATE = Write(COMMAND, 1)


def entry(table, value, index=0):
    return WriteMemory(table + 8 * index, struct.pack("<Q", value))


def tables(leaf=PAGE | READ_WRITE):
    """A second address space that maps one page."""
    links = [entry(ROOT, LEVEL_1 | TABLE), entry(LEVEL_1, LEVEL_2 | TABLE), entry(LEVEL_2, LEVEL_3 | TABLE)]
    return [*links, entry(LEVEL_3, leaf), Write(TRANSCFG, 6), Write(TRANSTAB, ROOT), UPDATE]


def legacy_tables(leaf):
    return [*tables(leaf)[:4], Write(TRANSTAB, ROOT | 7), UPDATE]


def nested(depth):
    return (Branch(1, nested(depth - 1), ()),) if depth else (Leave(),)


def sum_of(count):
    return Op("add", sum_of(count - 1), 1) if count else 0


def poll(*body):
    return Poll(Assign((), ()), body)


# The reason for the refusal, the actions that earn it, and their honest twins.
CASES = {
    "a counter dump": (
        "PRFCNT_BASE_LO may not",
        [Write(Reg.PRFCNT_BASE_LO, END >> 12)],
        [Write(Reg.JM_CONFIG, 4)],
    ),
    "a power override": ("PWR_KEY may not", [Write(Reg.PWR_KEY, 0x2968A819)], [Write(0x180, 1)]),
    "protected mode": ("GPU_COMMAND may not", [Write(Reg.GPU_COMMAND, 9)], [Write(Reg.GPU_COMMAND, 8)]),
    "a read past the window": ("no register", [Read(0x4000)], [Read(0x3FFC)]),
    "an unaligned read": ("no register", [Read(2)], [Read(4)]),
    "a computed root": ("computed value", [Read(0, 9000), Write(TRANSTAB, Slot(9000))], [Write(TRANSTAB, 0)]),
    "a computed command": ("computed value", [Write(COMMAND, Op("add", 0, 1))], [UPDATE]),
    "a command that wraps": ("computed value", [Write(COMMAND, 1 << 32 | 1)], [UPDATE]),
    "identity mode": ("without page tables", [Write(TRANSCFG, 2), UPDATE], [Write(TRANSCFG, 1), UPDATE]),
    "legacy identity": ("without page tables", [Write(TRANSTAB, 2), UPDATE], [Write(TRANSTAB, 0), UPDATE]),
    "a mode that a reset undoes": (
        "without page tables",
        [Write(TRANSCFG, 1), Write(Reg.GPU_COMMAND, 1), Write(TRANSTAB, 2), UPDATE],
        [Write(TRANSCFG, 1), Write(TRANSTAB, 2), UPDATE],
    ),
    "a root outside": (
        "page table at .* outside",
        [*tables()[:-1], Write(TRANSTAB + 4, 1), UPDATE],
        tables(),
    ),
    "a table outside": ("page table at .* outside", [*tables(), entry(LEVEL_2, END | TABLE, 5)], tables()),
    "a page outside": (
        "mapped memory .* outside",
        tables(END | READ_ONLY),
        tables(END - 0x1000 | READ_WRITE),
    ),
    "a page outside, mapped later": (
        "mapped memory .* outside",
        [*tables(), entry(LEVEL_3, END | READ_WRITE, 7)],
        [*tables(), entry(LEVEL_3, END | 2, 7)],
    ),
    "a table that maps itself": ("writable", tables(LEVEL_3 | READ_WRITE), tables(LEVEL_3 | READ_ONLY)),
    "the same in the legacy format": ("writable", legacy_tables(ROOT | 0x2C1), legacy_tables(ROOT | 0x241)),
    "a block over the tables": (
        "writable",
        [*tables(), entry(LEVEL_2, ROOT | BLOCK, 1)],
        [*tables(), entry(LEVEL_2, ROOT + (2 << 20) | BLOCK, 1)],
    ),
    "a table that a stale TLB can write": (
        "writable",
        [*tables(), entry(LEVEL_3, 0), entry(LEVEL_2, PAGE | TABLE, 1)],
        [*tables(PAGE | READ_ONLY), entry(LEVEL_3, 0), entry(LEVEL_2, PAGE | TABLE, 1)],
    ),
    "half an entry": (
        "part of a page-table entry",
        [*tables(), WriteMemory(LEVEL_3 + 4, b"\1")],
        [*tables(), WriteMemory(PAGE + 4, b"\1")],
    ),
    "an empty slot": ("before it is filled", [Expect(Slot(9000), 0)], [Read(0, 9000), Expect(Slot(9000), 0)]),
    "a slot of one path": (
        "before it is filled",
        [poll(Branch(0, (Read(0, 9000),), ()), Assign((9001,), (Slot(9000),)), Leave())],
        [poll(Read(0, 9000), Assign((9001,), (Slot(9000),)), Leave())],
    ),
    "a huge expression": ("too large", [Expect(sum_of(64), 0)], [Expect(sum_of(63), 0)]),
    "an endless poll": ("no exit", [poll(Read(0))], [poll(Read(0), Leave())]),
    "a deep poll": ("too large", [poll(*nested(33))], [poll(*nested(32))]),
    "a long poll": ("too large", [poll(*[Read(0)] * 4095, Leave())], [poll(*[Read(0)] * 4094, Leave())]),
    "a lopsided assignment": ("differ in number", [poll(Assign((1,), ()), Leave())], [poll(Leave())]),
    "a negative delay": ("negative", [Delay(-1)], [Delay(0)]),
    "an endless wait": ("longer than", [WaitForInterrupt(1 << 40)], [WaitForInterrupt(10**9)]),
}


@pytest.fixture(scope="module")
def recording():
    return record(skeleton_of(small_network(0)), "pipelined").result


def check(recording, sku="g71-mp8", memory=MEMORY):
    verify(recording, "a-device", SKUS[sku], memory)


def with_setup(recording, actions):
    return replace(recording, setup=replace(recording.setup, actions=(*recording.setup.actions, *actions)))


@pytest.mark.parametrize("case", CASES)
def test_an_unsafe_action_is_refused_in_a_recording(recording, case):
    reason, unsafe, honest = CASES[case]
    check(with_setup(recording, honest))
    with pytest.raises(Refused, match=f"unsafe in set-up, action .*{reason}"):
        check(with_setup(recording, unsafe))


@pytest.mark.parametrize("case", CASES)
def test_an_unsafe_action_is_refused_live_before_it_runs(case):
    def run(gpu, actions):
        items = [
            Pages(((a.address, len(a.data)),), a.data, True) if isinstance(a, WriteMemory) else a
            for a in actions
        ]
        GpuShim(gpu, gpu.sku).execute(Batch(0, items))

    reason, unsafe, honest = CASES[case]
    run(TracedGpu(), honest)
    refusing, before = TracedGpu(), TracedGpu()
    with pytest.raises(Refused, match=f"recorder asked for something unsafe: .*{reason}"):
        run(refusing, unsafe)
    run(before, unsafe[:-1])
    assert refusing.trace == before.trace
    assert refusing.memory.view(ROOT, 0x5000) == before.memory.view(ROOT, 0x5000)


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (Write(TRANSTAB, 0), "may not be written"),
        (Write(Reg.GPU_COMMAND, 1), "may not be written"),
        (entry(LEVEL_2, PAGE + 0x1000 | TABLE, 1), "after the set-up"),
    ],
)
def test_layers_repeat_so_they_may_not_change_what_the_set_up_settled(recording, action, reason):
    base = with_setup(recording, tables())
    check(with_setup(base, [action]))
    with pytest.raises(Refused, match=rf"layer 5 \(extra\), action 0: .*{reason}"):
        check(replace(base, layers=(*base.layers, Segment("extra", 0, (action,)))))


def test_a_midgard_has_no_register_that_could_switch_its_tables_off():
    recording = record(skeleton_of(small_network(0)), "md", gpu=TracedGpu("t860-mp4")).result
    check(recording, "t860-mp4")
    with pytest.raises(Refused, match="TRANSCFG_LO may not"):
        check(with_setup(recording, [Write(TRANSCFG, 1), Write(TRANSTAB, 2), UPDATE]), "t860-mp4")


def test_tensors_and_images_stay_in_bounds_and_apart(recording):
    def with_input(address, dtype="uint8", shape=(16,)):
        return replace(with_setup(recording, tables()), inputs=(TensorBinding(address, dtype, shape),))

    check(with_input(END - 16))
    check(with_setup(recording, [WriteMemory(END - 1, b"x")]))
    for reason, unsafe in (
        ("outside", with_input(END - 15)),
        ("outside", with_input(MEMORY.base - 1)),
        ("outside", replace(recording, status_address=END - 3)),
        ("outside", with_setup(recording, [WriteMemory(END - 1, b"xx")])),
        ("or a page table", with_input(LEVEL_3 + 0xFF0)),
        ("overlaps another", with_input(recording.weights[0].address)),
        ("unknown type", with_input(PAGE, "complex64")),
        ("impossible shape", with_input(PAGE, shape=(-4, -4))),
    ):
        with pytest.raises(Refused, match=reason):
            check(unsafe)


def test_only_this_device_and_this_gpu(recording):
    with pytest.raises(Refused, match="for device another, not this one"):
        check(replace(recording, device="another"))
    with pytest.raises(Refused, match="for a g71-mp8 GPU, not a g52-mp2"):
        check(recording, "g52-mp2")


def test_a_recording_that_does_not_fit_says_how_much_it_needs(recording):
    with pytest.raises(Malformed, match="needs 4097 MiB of secure memory, and this device has 4096"):
        check(replace(recording, memory_needed=MEMORY.size + 1))
