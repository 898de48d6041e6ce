"""Describes, as plain data, the kernel functions that a driver calls.

The rewriter must know which of them access registers, wait, or use the driver's memory. `LINUX` describes
Linux's, and a names file can add others. Arguments are identified by their positions, from 0.
"""

from collections.abc import Container

import msgspec

# What the name of an accessor, delay or clock starts with if it was a macro; see `macros`.
MACRO_PREFIX = "__grt_macro_"


class WriteAccessor(msgspec.Struct, frozen=True):
    """The positions of the value and the address in a function that writes a register."""

    value: int
    address: int


class BlockAccessor(msgspec.Struct, frozen=True):
    """A function that copies between memory and registers, with the positions of its arguments.

    With `one_register`, `count` is in 32-bit words that all use the same register. Otherwise it is in bytes.
    """

    reads: bool
    buffer: int
    address: int
    count: int = 2
    one_register: bool = False


class Pause(msgspec.Struct, frozen=True):
    """A function that waits: the position of its length, and the unit of that length."""

    length: int
    nanoseconds_per_unit: int


class ArgumentSpan(msgspec.Struct, frozen=True):
    """The memory behind one argument. Its size is `unit` times the product of the `counts` arguments."""

    pointer: int
    counts: tuple[int, ...] = ()
    unit: int = 1


class MemoryUse(msgspec.Struct, frozen=True):
    """Everything that a kernel function does to the driver's memory."""

    reads: tuple[ArgumentSpan, ...] = ()  # it reads these, and may write them too
    overwrites: tuple[ArgumentSpan, ...] = ()
    allocates: tuple[int, ...] = ()  # the arguments whose product is the size of the new block
    frees: int | None = None
    enters_kernel: bool = True


class KernelApi(msgspec.Struct, frozen=True):
    """The kernel's functions by role, each under its name.

    A function that is neither named here nor defined in the driver might read anything, so a call to it first
    forces every symbolic value in memory to a number.
    """

    readers: dict[str, int] = {}  # accessors that read a register, with the position of the address
    writers: dict[str, WriteAccessor] = {}
    widths: dict[str, int] = {}  # in bits, for those readers and writers that do not access 32
    blocks: dict[str, BlockAccessor] = {}
    by_offset: frozenset[str] = frozenset()  # accessors that take an offset in the window, not an address
    unsupported: frozenset[str] = frozenset()  # accessors that the rewriter has no rule for
    delays: dict[str, Pause] = {}
    clocks: dict[str, int] = {}  # these return nanoseconds; with how far one call moves the clock
    tick_counters: dict[str, str] = {}  # variables that count time, with the macro that gives their rate
    memory: dict[str, MemoryUse] = {}
    # These use no integer in the driver's memory, so none is forced. Bytes do not count: they hold no symbol.
    touches_no_integers: frozenset[str] = frozenset()
    pure: frozenset[str] = frozenset()  # the result depends on the arguments alone

    def replaces(self, name: str) -> bool:
        """Returns whether the function is treated as described here, even if a header defines its body."""
        return self.accesses_registers(name) or any(
            name in table for table in (self.delays, self.clocks, self.memory)
        )

    def accesses_registers(self, name: str) -> bool:
        return name in self.readers or name in self.writers or name in self.blocks or name in self.unsupported

    def reads_registers(self, name: str) -> bool:
        return name in self.readers or (name in self.blocks and self.blocks[name].reads)

    def width(self, accessor: str) -> int:
        return self.widths.get(accessor, 32)

    def without(self, names: Container[str]) -> "KernelApi":
        """Returns a copy in which these names have no role."""
        tables = msgspec.structs.asdict(self)
        for field, table in tables.items():
            kept = [name for name in table if name not in names]
            tables[field] = (
                {name: table[name] for name in kept} if isinstance(table, dict) else frozenset(kept)
            )
        return KernelApi(**tables)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The two buffers of a function like memcpy, whose third argument is their size.
_FIRST = ArgumentSpan(0, (2,))
_SECOND = ArgumentSpan(1, (2,))

_SUFFIXES = {8: "b", 16: "w", 32: "l", 64: "q"}


def _accessor_widths(verb: str) -> dict[str, int]:
    """Returns Linux's accessors that "read" or "write" one register, with their widths."""
    return {
        name: bits
        for bits, suffix in _SUFFIXES.items()
        for name in (f"{verb}{suffix}", f"{verb}{suffix}_relaxed", f"__raw_{verb}{suffix}", f"io{verb}{bits}")
    }


_READERS = _accessor_widths("read")
_WRITERS = _accessor_widths("write")

LINUX = KernelApi(
    readers=dict.fromkeys(_READERS, 0),
    writers=dict.fromkeys(_WRITERS, WriteAccessor(value=0, address=1)),
    widths={name: bits for name, bits in (_READERS | _WRITERS).items() if bits != 32},
    blocks={
        **dict.fromkeys(("memcpy_fromio", "__memcpy_fromio"), BlockAccessor(True, buffer=0, address=1)),
        **dict.fromkeys(("memcpy_toio", "__memcpy_toio"), BlockAccessor(False, buffer=1, address=0)),
        **dict.fromkeys(
            ("readsl", "ioread32_rep"), BlockAccessor(True, buffer=1, address=0, one_register=True)
        ),
        **dict.fromkeys(
            ("writesl", "iowrite32_rep"), BlockAccessor(False, buffer=1, address=0, one_register=True)
        ),
    },
    unsupported=_names("ioread16be ioread32be iowrite16be iowrite32be memset_io __memset_io"),
    delays={
        "ndelay": Pause(0, 1),
        "udelay": Pause(0, 1_000),
        "fsleep": Pause(0, 1_000),
        "usleep_range": Pause(0, 1_000),
        "mdelay": Pause(0, 1_000_000),
        "msleep": Pause(0, 1_000_000),
    },
    clocks=dict.fromkeys(("ktime_get", "ktime_get_ns", "ktime_get_raw", "ktime_get_raw_ns"), 1_000),
    tick_counters={"jiffies": "HZ"},
    memory={
        **dict.fromkeys(("memcpy", "memmove"), MemoryUse((_SECOND,), (_FIRST,), enters_kernel=False)),
        "memset": MemoryUse(overwrites=(_FIRST,), enters_kernel=False),
        "memcmp": MemoryUse(reads=(_FIRST, _SECOND), enters_kernel=False),
        **dict.fromkeys(("copy_from_user", "copy_to_user"), MemoryUse((_SECOND,), (_FIRST,))),
        **dict.fromkeys(
            ("kmalloc", "kzalloc", "kvmalloc", "kvzalloc", "vmalloc", "vzalloc"), MemoryUse(allocates=(0,))
        ),
        **dict.fromkeys(("kcalloc", "kmalloc_array", "kvmalloc_array"), MemoryUse(allocates=(0, 1))),
        **dict.fromkeys(("devm_kmalloc", "devm_kzalloc"), MemoryUse(allocates=(1,))),
        "devm_kcalloc": MemoryUse(allocates=(1, 2)),
        **dict.fromkeys(("kfree", "kvfree", "vfree"), MemoryUse(frees=0)),
        **dict.fromkeys(
            ("dma_alloc_attrs", "dma_alloc_coherent"), MemoryUse(reads=(ArgumentSpan(2, unit=8),))
        ),
        "of_property_read_u32": MemoryUse(reads=(ArgumentSpan(2, unit=4),)),
    },
    touches_no_integers=_names("""
        spin_lock_init spin_lock spin_unlock spin_lock_irq spin_unlock_irq
        _spin_lock_irqsave spin_unlock_irqrestore
        _raw_spin_lock _raw_spin_unlock _raw_spin_lock_irq _raw_spin_unlock_irq
        _raw_spin_lock_irqsave _raw_spin_unlock_irqrestore
        mutex_init mutex_destroy mutex_lock mutex_trylock mutex_unlock
        init_waitqueue_head wake_up wake_up_all __wait_sleep __wait_finish might_sleep
        init_completion reinit_completion complete wait_for_completion wait_for_completion_timeout
        __init_work __alloc_workqueue destroy_workqueue drain_workqueue flush_workqueue
        schedule_work queue_work work_pending flush_work cancel_work cancel_work_sync
        schedule_delayed_work queue_delayed_work mod_delayed_work flush_delayed_work
        cancel_delayed_work cancel_delayed_work_sync
        request_irq request_threaded_irq devm_request_irq devm_request_threaded_irq
        free_irq enable_irq disable_irq synchronize_irq
        dma_free_attrs dma_free_coherent dma_sync_single_for_cpu dma_sync_single_for_device
        platform_driver_register platform_driver_unregister platform_get_irq platform_get_irq_byname
        devm_platform_ioremap_resource misc_register misc_deregister
        of_property_read_bool of_property_match_string of_device_get_match_data
        printk panic ksize strcmp strlen
    """),
    pure=_names("ffs fls fls64 __ffs __fls hweight32 hweight64 cpu_relax barrier mb rmb wmb"),
)
