import ctypes
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpuspec.skus import SKUS
from gpustack.kernel.local import LocalMemory
from gpustack.kernel.machine import KernelPanic, MiniKernel
from gpustack.kernel.sources import kernel_sources
from gpustack.toolchain import build_library
from simgpu.gpu import SimulatedGpu
from support.stack import native_stack

G71 = SKUS["g71-mp8"]
ETIMEDOUT = 110


@pytest.fixture(scope="module")
def library():
    exercises = Path(__file__).with_name("kernel_exercises.c")
    return build_library(kernel_sources() | {exercises.name: exercises.read_text()})


@pytest.fixture
def stack(library):
    with native_stack(G71, library=library) as stack:
        yield stack


def extended(library, extensions):
    gpu = SimulatedGpu(G71, 1 << 20)
    return MiniKernel(library, {}, gpu, LocalMemory(gpu.memory), print, extensions)


def signed(value):
    return ctypes.c_long(value).value


def test_a_call_passes_six_whole_words(stack):
    assert stack.kernel.call("weigh", 1, 10, 100, 1000, 10000, 1 << 60) == 54321 + (6 << 60)
    with pytest.raises(ValueError, match="more than 6"):
        stack.kernel.call("weigh", *range(7))


def test_instances_share_nothing(library):
    with ExitStack() as cleanup:
        first, second = (cleanup.enter_context(extended(library, {})) for _ in range(2))
        assert [kernel.call("count") for kernel in (first, first, second)] == [1, 2, 1]
        first.close()
        assert cleanup.enter_context(extended(library, {})).call("count") == 1
        with pytest.raises(ValueError, match="closed"):
            first.call("count")


def test_closing_gives_back_the_library_and_its_descriptor(library):
    def held():
        return Path("/proc/self/maps").read_text().count("grt-kernel"), len(
            [*Path("/proc/self/fd").iterdir()]
        )

    before = held()
    with extended(library, {}):
        assert held() > before
    assert held() == before


def test_extensions_get_their_arguments_and_give_the_answer(library):
    seen = []
    with extended(library, {32: lambda *words: seen.append(words), 40: lambda *_: 1 << 63}) as kernel:
        assert (kernel.call("ask_host", 32), kernel.call("ask_host", 40)) == (0, 1 << 63)
        with pytest.raises(KernelPanic, match="host call 33"):
            kernel.call("ask_host", 33)
    assert seen == [(1, 2, 3, 4, 5, 2**64 - 1)]
    with pytest.raises(ValueError, match="the kernel's own"):
        extended(library, {31: print})


def test_an_exception_reaches_the_caller_and_stops_the_kernel(library):
    with extended(library, {32: lambda *_: 1 // 0}) as kernel:
        with pytest.raises(ZeroDivisionError):
            kernel.call("ask_host", 32)
        with pytest.raises(KernelPanic, match="middle of a call"):
            kernel.call("count")


def test_a_signal_handler_can_call_the_host(library):
    with extended(library, {32: lambda *_: 77}) as kernel:
        assert [kernel.call("read_through_a_trap") for _ in range(2)] == [77, 77]


def test_an_interrupt_waits_until_all_threads_block_and_takes_no_time(stack):
    assert stack.kernel.call("through_every_thread") == 50
    assert stack.log == ["caller waits", "handler 3", "thread", "work", "caller wakes"]
    assert stack.kernel.call("host_clock_ns") == 1_005_000


def test_a_time_out_moves_both_clocks(stack):
    assert stack.kernel.call("wait_in_vain", 250) == 0
    assert (stack.kernel.call("host_clock_ns"), stack.gpu.clock.now) == (250_000_000, 250_000)


def test_delays_move_both_clocks_and_ktime_get_only_the_kernels(stack):
    stack.kernel.call("delay_in_every_way")
    assert [stack.kernel.call("ktime_get") for _ in range(2)] == [4_322_000, 4_323_000]
    assert stack.gpu.clock.now == 4321


def test_polling_ends_on_its_condition_or_its_deadline(stack):
    assert signed(stack.kernel.call("poll_for_reset", 10)) == -ETIMEDOUT
    assert stack.kernel.call("poll_for_reset", 1000) == 0
    assert stack.kernel.call("poll_for_reset", 0) == 0


def test_a_poll_with_no_delay_still_times_out(stack):
    assert signed(stack.kernel.call("spin_on_nothing")) == -ETIMEDOUT
    assert len(stack.registers.trace) == 32


def test_a_mutex_blocks_another_thread(stack):
    stack.kernel.call("contend")
    assert stack.log == ["work wants it", "caller lets go", "work has it", "flushed"]


def test_work_runs_once_before_the_call_returns_unless_cancelled(stack):
    stack.kernel.call("schedule_and_cancel")
    assert stack.log == ["1", "1", "0", "1", "work"]


def test_the_device_tree(stack):
    stack.kernel.call("describe_tree")
    assert stack.log == ["1", "1", "600000", "2 1"]


def test_kinds_of_memory(stack):
    stack.kernel.call("classify_memory")
    assert stack.log == ["stack 1 0 0", "dma 1 0", "heap 40 1"]
    assert stack.memory.read(stack.memory.base, 4) == bytes([0, 0, 0, 42])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("never_clear", "interrupt storm"),
        ("sleep_in_handler", "interrupt handler may sleep"),
        ("lock_twice", "spinlock is taken twice"),
        ("unlock_unheld", "not held"),
        ("keep_lock", "returned with a spinlock held"),
        ("sleep_locked", "sleep while it holds a spinlock"),
        ("take_mutex_twice", "mutex is taken twice"),
        ("release_free_mutex", "does not hold it"),
        ("wait_for_ever", "deadlock: every thread waits"),
        ("lock_in_both_orders", "deadlock: every thread waits"),
        ("read_past_window", "no register at offset 0x4000"),
        ("read_unaligned", "no register at offset 0x2"),
        ("hand_over_twice", "while the device owns it"),
        ("take_back_unasked", "while the CPU owns it"),
        ("free_unallocated", "was not allocated"),
    ],
)
def test_misuse_is_a_panic(stack, function, cause):
    with pytest.raises(KernelPanic, match=cause):
        stack.kernel.call(function)


def test_the_log_shows_no_host_address(stack):
    stack.kernel.call("log_pointers")
    assert stack.log == ["(pointer), 100%p, (pointer) and 7 of %p"]
