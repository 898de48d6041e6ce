"""Work queues, against what Linux's kernel/workqueue.c documents for each call."""

from pathlib import Path

import pytest

from gpuspec.skus import SKUS
from gpustack.kernel.machine import KernelPanic
from gpustack.kernel.sources import kernel_sources
from gpustack.toolchain import build_library
from support.stack import native_stack

LOGS = {
    "destroy_drains": ["3 runs"],
    "cancel_stops_work_that_repeats": ["pending 0", "2 runs", "queued 1"],
    "flush_waits_for_one_run": ["waited 1", "1 runs", "2 runs", "waited 0"],
    "endless_work_starves_no_one": ["pending 1"],
    "queues_are_apart": ["0 runs"],
    "work_flushes_another_queue": ["1 runs"],
    "a_draining_queue_takes_only_its_own": [
        "warning: work from outside is dropped, since its queue is being drained"
    ],
    "work_may_free_itself": ["1 runs"],
    "delays_end_in_order": ["queued again 0", "pending 1", "early at 10", "late at 30"],
    "delays_can_be_cut_short": ["pending 1", "late at 5", "pending 0", "early at 7", "waited 1"],
    "cancel_stops_periodic_work": ["pending 0", "pending 1", "3 runs"],
}


@pytest.fixture(scope="module")
def library():
    exercises = Path(__file__).with_name("workqueue_exercises.c")
    return build_library(kernel_sources() | {exercises.name: exercises.read_text()})


@pytest.fixture
def stack(library):
    with native_stack(SKUS["g71-mp8"], library=library) as stack:
        yield stack


@pytest.mark.parametrize("function", LOGS)
def test_work_behaves_as_in_linux(stack, function):
    stack.kernel.call(function)
    assert stack.log == LOGS[function]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("work_flushes_itself", "a work item waits for itself"),
        ("destroy_before_a_delay_ends", "destroyed before its delayed work is cancelled"),
    ],
)
def test_what_would_hang_or_crash_linux_is_a_panic(stack, function, cause):
    with pytest.raises(KernelPanic, match=cause):
        stack.kernel.call(function)
