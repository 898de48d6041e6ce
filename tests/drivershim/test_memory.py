import mmap
from contextlib import closing

import pytest

from drivershim.item_stream import ReportLog
from drivershim.memory_sync import StrayAccess
from drivershim.prediction_history import History
from drivershim.shim import DriverShim
from gpushim.messages import Fetch
from gpushim.modes import MODES
from replayer.actions import WriteMemory
from support.loopback import Loopback, TracedGpu, record, skeleton_of
from support.networks import small_network

TABLE, CODE, COMMANDS, DATA = (0x8000_0000 + 0x1000 * page for page in range(4))
EXECUTABLE, DATA_LEAF = 0x4C3, 0x743 | 1 << 54


@pytest.fixture
def shim():
    wire = Loopback(TracedGpu())
    shim = DriverShim(MODES["m"], wire, ReportLog(), History("test"), TABLE, 1 << 20)
    shim.device = wire.gpu.memory
    for address in (TABLE, CODE, COMMANDS, DATA):
        shim.memory.allocated(
            address, 0x1000, kernel_mapped=address == TABLE, write_combined=address == COMMANDS
        )
    with closing(shim.memory.backing):
        yield shim


def map_pages(shim, *entries):
    """As C code would: through a trap."""
    shim.memory.trapped(0)
    shim.memory.backing.write(TABLE, b"".join(entry.to_bytes(8, "little") for entry in entries))


def test_metastate_is_found_by_page_table_bits_and_by_flags(shim):
    shim.memory.write(CODE, b"shader")
    shim.memory.sync()  # not yet known to be code
    shim.memory.write(COMMANDS, b"job")
    shim.memory.zero(DATA, 0x1000)
    map_pages(shim, CODE | EXECUTABLE, COMMANDS | DATA_LEAF, DATA | DATA_LEAF)
    shim.memory.give_to_device()
    shim.tunnel.end_segment("test", 0)
    shim.tunnel.finish()
    assert [action.address for action in shim.transcript.segments()[0].actions] == [TABLE, CODE, COMMANDS]
    assert (shim.device.view(CODE, 6), shim.device.view(COMMANDS, 3)) == (b"shader", b"job")


def test_the_runtimes_write_beside_an_open_table_is_recorded_as_it_was_made(monkeypatch, request):
    monkeypatch.setattr(mmap, "PAGESIZE", 64 << 10)
    shim = request.getfixturevalue("shim")
    map_pages(shim, COMMANDS | DATA_LEAF)
    shim.memory.write(COMMANDS + 1, b"job")
    shim.memory.sync()
    shim.tunnel.end_segment("test", 0)
    shim.tunnel.finish()
    assert shim.transcript.segments()[0].actions[-1] == WriteMemory(COMMANDS + 1, b"job")


def test_program_data_that_a_recording_would_lose_is_refused(shim):
    map_pages(shim, DATA | DATA_LEAF)
    shim.memory.write(DATA + 100, b"\1")
    with pytest.raises(StrayAccess, match="a dry run must use zeros"):
        shim.memory.give_to_device()


def test_the_runtime_may_not_touch_memory_that_the_gpu_owns(shim):
    memory = shim.memory
    accesses = (lambda: memory.read(DATA, 4), lambda: memory.write(DATA, b"\0"), lambda: memory.zero(DATA, 4))
    memory.give_to_device()
    for access in accesses:
        with pytest.raises(StrayAccess, match=f"{DATA:#x} while the GPU owned"):
            access()
    memory.give_to_cpu()
    assert [access() for access in accesses] == [bytes(4), None, None]


@pytest.mark.parametrize(("mode", "fetches"), [("naive", 5), ("mds", 5), ("pipelined", 0)])
def test_write_backs_follow_each_interrupt_except_in_pipelined(mode, fetches):
    batches = record(skeleton_of(small_network(0)), mode).wire.sent
    positions = sum(isinstance(item, Fetch) for batch in batches for item in batch.items)
    assert positions >= fetches
    assert bool(positions) == bool(fetches)
