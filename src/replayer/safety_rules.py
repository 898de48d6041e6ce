"""Checks that an action cannot take the GPU outside secure memory, whoever has signed it.

The TEE applies the same rules to a recording before replay, and to the recorder's commits while recording.
Only listed registers may be written, the MMU must use safe page tables or map nothing, and expressions, waits
and polling loops are bounded in size. docs/formats.md states the rules in full.
"""

from collections.abc import Sequence
from itertools import product

from gpuspec.address_spaces import NoTables, translation_mode
from gpuspec.pagetables import PAGE_SIZE, TableFormat
from gpuspec.registers import (
    ADDRESS_SPACES,
    HI,
    JOB_SLOTS,
    LINE_BASE,
    WINDOW_SIZE,
    Domain,
    GpuCommand,
    IrqReg,
    PowerReg,
    Reg,
    SlotReg,
    SpaceCommand,
    SpaceReg,
    register_name,
    slot_base,
    space_base,
)
from gpuspec.skus import Sku
from grt_trust.errors import Refused
from replayer.actions import (
    Action,
    Assign,
    Branch,
    Delay,
    Expect,
    Leave,
    Poll,
    Read,
    Step,
    WaitForInterrupt,
    Write,
)
from replayer.expressions import MAX_NODES, Expr, Op, Slot
from replayer.page_table_rules import PageTableRules

MAX_WAIT_US = 3600 * 10**6
MAX_POLL_STEPS = 4096
MAX_POLL_DEPTH = 32
MAX_SLOTS = 1 << 22


def _offsets(bases: Sequence[int], narrow: Sequence[int] = (), wide: Sequence[int] = ()) -> set[int]:
    """Returns these registers' offsets in each block at `bases`, with both halves of the `wide` ones."""
    return {sum(parts) for parts in (*product(bases, narrow), *product(bases, wide, (0, HI)))}


_SLOTS = [slot_base(number) for number in range(JOB_SLOTS)]
_SPACES = [space_base(number) for number in range(ADDRESS_SPACES)]
# These registers may take any value: none lets the GPU reach memory other than through its page tables.
_UNRESTRICTED = frozenset(
    _offsets(
        [0], (Reg.JM_CONFIG, Reg.SHADER_CONFIG, Reg.TILER_CONFIG, Reg.L2_MMU_CONFIG, Reg.COHERENCY_ENABLE)
    )
    | _offsets(list(LINE_BASE.values()), (IrqReg.CLEAR, IrqReg.MASK))
    | _offsets(list(Domain), wide=(PowerReg.PWRON_LO, PowerReg.PWROFF_LO))
    | _offsets(_SLOTS, (SlotReg.COMMAND, SlotReg.COMMAND_NEXT, SlotReg.CONFIG_NEXT, SlotReg.FLUSH_ID_NEXT))
    | _offsets(_SLOTS, (SlotReg.XAFFINITY_NEXT,), (SlotReg.HEAD_NEXT_LO, SlotReg.AFFINITY_NEXT_LO))
    | _offsets(_SPACES, wide=(SpaceReg.MEMATTR_LO, SpaceReg.LOCKADDR_LO))
)
_ROOTS = _offsets(_SPACES, wide=(SpaceReg.TRANSTAB_LO,))
_TABLE_MODES = _offsets(_SPACES, wide=(SpaceReg.TRANSCFG_LO,))
_SPACE_COMMANDS = _offsets(_SPACES, (SpaceReg.COMMAND,))
_RESETS = (GpuCommand.SOFT_RESET, GpuCommand.HARD_RESET)
_CLEANS = (GpuCommand.CLEAN_CACHES, GpuCommand.CLEAN_AND_INVALIDATE)


class SafetyRules:
    """A checker for one sequence of actions. The GPU must start reset, on scrubbed memory."""

    def __init__(self, sku: Sku, secure: range) -> None:
        self.tables = PageTableRules(secure)
        # Set this for actions that may run any number of times. They must not change the MMU's settings.
        self.repeatable = False
        self._settings = (_ROOTS | _TABLE_MODES) if sku.has_aarch64_tables else _ROOTS
        self._staged: dict[int, int] = {}  # the MMU's settings, until an update latches them
        self._slots: set[int] = set()  # those that have been filled
        self._scoped_slots: set[int] = set()  # those that have been filled only inside a polling loop
        self._steps_left = 0

    def count_slots(self) -> int:
        """Returns how many different slots the actions so far can fill."""
        return len(self._slots) + len(self._scoped_slots - self._slots)

    def check(self, action: Action) -> None:
        """Raises `Refused` if the action is unsafe.

        Call it for every action in order, before the action runs.
        """
        if isinstance(action, Read | Delay | WaitForInterrupt):
            _check_read_or_wait(action, self._slots)
        elif isinstance(action, Write):
            _check_expression(action.value, self._slots)
            if action.register not in _UNRESTRICTED:
                self._check_restricted_write(action.register, action.value)
        elif isinstance(action, Expect):
            _check_expression(action.expr, self._slots)
        elif isinstance(action, Poll):
            self._steps_left = MAX_POLL_STEPS
            self._check_steps([action.start], self._slots, 0)
            if not self._check_steps(action.body, _Scope(self._slots), 0):
                raise Refused("a polling loop has no exit")
        else:
            self.tables.write(action.address, action.data)

    def _check_restricted_write(self, register: int, value: Expr) -> None:
        """Allows only the MMU's settings and commands, resets and cache cleans, and only with constants."""
        if not (isinstance(value, int) and 0 <= value <= 0xFFFF_FFFF):
            raise Refused(f"{register_name(register)} may not be written with a computed value")
        if register in self._settings and not self.repeatable:
            self._staged[register] = value
        elif register in _SPACE_COMMANDS and value <= SpaceCommand.FLUSH_MEM:
            if value == SpaceCommand.UPDATE:
                self._latch(register - SpaceReg.COMMAND)
        elif register == Reg.GPU_COMMAND and value in _RESETS and not self.repeatable:
            self._staged.clear()
        elif not (register == Reg.GPU_COMMAND and value in _CLEANS):
            raise Refused(f"{register_name(register)} may not be written with {value:#x} here")

    def _latch(self, space: int) -> None:
        """Checks the settings that an `UPDATE` puts into effect in the address space at offset `space`."""
        low = self._staged.get(space + SpaceReg.TRANSTAB_LO, 0)
        high = self._staged.get(space + SpaceReg.TRANSTAB_LO + HI, 0)
        transtab = low | (high << 32)
        mode = translation_mode(transcfg=self._staged.get(space + SpaceReg.TRANSCFG_LO, 0), transtab=transtab)
        if isinstance(mode, TableFormat):
            # The simulator ignores the highest bits. They count here, since other hardware might use them.
            self.tables.add(transtab - transtab % PAGE_SIZE, mode)
        elif mode is not NoTables.UNMAPPED:
            raise Refused("an address space would reach memory without page tables")

    def _check_steps(self, steps: Sequence[Step], slots: "set[int] | _Scope", depth: int) -> bool:
        """Checks steps of a polling loop, and returns whether some path through them leaves the loop."""
        self._steps_left -= sum(1 + len(step.slots) if isinstance(step, Assign) else 1 for step in steps)
        if self._steps_left < 0 or depth > MAX_POLL_DEPTH:
            raise Refused("a polling loop is too large")
        leaves = False
        for step in steps:
            if isinstance(step, Assign):
                if len(step.slots) != len(step.values):
                    raise Refused("an assignment's slots and values differ in number")
                for value in step.values:
                    _check_expression(value, slots)
                for slot in step.slots:
                    slots.add(slot)
            elif isinstance(step, Branch):
                _check_expression(step.condition, slots)
                for arm in (step.taken, step.otherwise):
                    leaves |= self._check_steps(arm, _Scope(slots), depth + 1)
            elif isinstance(step, Leave):
                leaves = True
            else:
                _check_read_or_wait(step, slots)
        if isinstance(slots, _Scope):
            self._scoped_slots |= slots.own
        return leaves


class _Scope:
    """The slots that are filled on one path through a polling loop.

    Those added here count as empty after it.
    """

    def __init__(self, outer: "set[int] | _Scope") -> None:
        self._outer = outer
        self.own: set[int] = set()
        self.add = self.own.add

    def __contains__(self, slot: int) -> bool:
        return slot in self.own or slot in self._outer


def _check_read_or_wait(action: Read | Delay | WaitForInterrupt, slots: set[int] | _Scope) -> None:
    if isinstance(action, Read):
        if action.register % 4 or not 0 <= action.register < WINDOW_SIZE:
            raise Refused(f"there is no register at {action.register:#x}")
    else:
        microseconds = action.microseconds if isinstance(action, Delay) else action.timeout_us
        if not 0 <= microseconds <= MAX_WAIT_US:
            raise Refused("a wait is negative, or longer than an hour")
    if not isinstance(action, Delay) and action.slot is not None:
        slots.add(action.slot)


def _check_expression(expr: Expr, slots: set[int] | _Scope) -> None:
    """Refuses an expression that is too large, or that names a slot which is not among the filled `slots`."""
    nodes = [expr]
    for node in nodes:  # the list grows as it is walked
        if isinstance(node, Op):
            nodes += (node.left, node.right)
            if len(nodes) > MAX_NODES:
                raise Refused("an expression is too large")
        elif isinstance(node, Slot) and node.number not in slots:
            raise Refused(f"slot {node.number} is used before it is filled")
