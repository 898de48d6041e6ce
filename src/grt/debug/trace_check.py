"""Checks a real GPU's register trace against the simulator, for `grt check-trace`.

The trace's writes are applied to a simulator without a clock, in which an operation that has started may end
at any moment. A read is *compared* if the simulator allows only one value for it. Otherwise it is *skipped*,
though most skipped reads must still give one of the values that the simulator allows.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import NamedTuple

from gpuspec.registers import Reg, register_name
from gpuspec.skus import DEFAULT_SKU, SKUS, Sku
from grt.debug.register_trace import TracedAccess
from grt.errors import InputError
from simgpu.trace_model import TooManyStates, UntimedGpu, is_reset

_FLUSH_ID_BITS = 24
# The registers whose values no earlier boot can have changed.
_FIXED = re.compile(r"GPU_ID|THREAD_.*|(?!COHERENCY).*_(FEATURES|PRESENT).*")


class Skip(Enum):
    """The reasons why a read has no single right value."""

    EARLIER_BOOT = "read before the first reset, so an earlier boot has left the value"
    FLUSH_ID = "counts the cache flushes that have ended by then; it must fit in 24 bits"
    COUNTER = "counts time"
    CHAIN_POSITION = "says how far a chain of jobs has got"
    MMU_BUSY = "an MMU command may or may not have ended; it must read as one or the other"
    POWER_CHANGING = "a power change may or may not have ended; only its cores may differ"
    JOB_RUNNING = "a job may or may not have ended; it must read as one or the other"
    INTERRUPT_DUE = "a reset, power change or cache clean may or may not have ended; only its bit may differ"


_ALWAYS_SKIPPED = {
    "LATEST_FLUSH": Skip.FLUSH_ID,
    "(CYCLE_COUNT|TIMESTAMP)_(LO|HI)": Skip.COUNTER,
    r"JS\d_(HEAD|TAIL)_(LO|HI)": Skip.CHAIN_POSITION,
}
# Why a register may have several right values, by the start of its name.
_UNDER_WAY = {"AS": Skip.MMU_BUSY, "J": Skip.JOB_RUNNING, "GPU": Skip.INTERRUPT_DUE}


class Mismatch(NamedTuple):
    """A read whose real value the simulator cannot give."""

    line: int
    register: str
    real: int
    simulated: str


@dataclass
class Verdict:
    """The result of a check. Each read is either compared or skipped, and a mismatch counts as compared."""

    compared: int = 0
    skipped: Counter[Skip] = field(default_factory=Counter)
    mismatches: list[Mismatch] = field(default_factory=list)
    stopped_at: int | None = None  # the line at which mismatches left the GPU's state too uncertain


def sku_of(accesses: Iterable[TracedAccess]) -> Sku:
    """Returns the SKU whose id the trace reads first, or the default one if it reads no id."""
    ids = (access.value for access in accesses if access.register == Reg.GPU_ID and not access.is_write)
    known = {sku.gpu_id: sku for sku in SKUS.values()}
    first = next(ids, SKUS[DEFAULT_SKU].gpu_id)
    if first not in known:
        raise InputError(f"its GPU, {first:#010x}, is not simulated; try --sku with one of {', '.join(SKUS)}")
    return known[first]


def check(accesses: Sequence[TracedAccess], sku: Sku) -> Verdict:
    """Plays a trace against the simulator. Raises `InputError` if the trace cannot prove anything."""
    gpu = UntimedGpu(sku)
    verdict = Verdict()
    was_reset = False
    for access in accesses:
        try:
            if access.is_write:
                was_reset |= is_reset(access.register, access.value)
                if was_reset:
                    gpu.write(access.register, access.value)
                continue
            outcome = _judge(gpu, access, was_reset)
            if isinstance(outcome, Skip):
                verdict.skipped[outcome] += 1
            else:
                verdict.compared += 1
                if outcome:
                    verdict.mismatches.append(outcome)
        except TooManyStates:
            if verdict.mismatches:  # the reads that would have narrowed the states down were wrong
                verdict.stopped_at = access.line
                break
            raise InputError(
                f"line {access.line}: too many operations are under way whose end no read has shown; "
                "trace the driver's reads as well as its writes"
            ) from None
    if not verdict.compared or (not was_reset and verdict.skipped[Skip.EARLIER_BOOT] > verdict.compared):
        cause = "no read in it can be compared" if was_reset else "it never resets the GPU"
        raise InputError(f"{cause}, so it proves nothing; trace the driver from its load on")
    return verdict


def _judge(gpu: UntimedGpu, read: TracedAccess, was_reset: bool) -> Skip | Mismatch | None:
    """Returns why a read is skipped, or its mismatch, or None if it has the one right value."""
    name = register_name(read.register)
    if not was_reset and not _FIXED.fullmatch(name):
        return Skip.EARLIER_BOOT
    if skip := _always_skipped(name):
        if skip is Skip.FLUSH_ID and read.value >> _FLUSH_ID_BITS:
            return Mismatch(read.line, name, read.value, f"at most {(1 << _FLUSH_ID_BITS) - 1:#010x}")
        return skip
    values = gpu.values(read.register)
    if not gpu.observe(read.register, read.value):
        return Mismatch(read.line, name, read.value, " or ".join(f"{value:#010x}" for value in values))
    if len(values) == 1:
        return None
    return next((skip for prefix, skip in _UNDER_WAY.items() if name.startswith(prefix)), Skip.POWER_CHANGING)


@cache
def _always_skipped(name: str) -> Skip | None:
    return next((skip for pattern, skip in _ALWAYS_SKIPPED.items() if re.fullmatch(pattern, name)), None)
