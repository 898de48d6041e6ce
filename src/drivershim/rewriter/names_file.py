"""Reads a names file: the TOML file that `grt instrument --names` takes.

In it, a user tells the rewriter which of a driver's functions are register accessors, delays, clocks, locks
and kernel calls. docs/drivers.md describes the format.
"""

import re
from collections import Counter
from typing import Annotated, Literal, TypeVar

import msgspec

from drivershim.rewriter.kernel_api import LINUX, KernelApi, Pause, WriteAccessor
from drivershim.versioned_toml import parse_table
from grt_trust.errors import Malformed

FORMAT = 1
MAX_FILE_SIZE = 1 << 20

_Position = Annotated[int, msgspec.Meta(ge=0, le=126)]
_Entry = TypeVar("_Entry")
_NANOSECONDS = {"ns": 1, "us": 1_000, "ms": 1_000_000}


class _ReaderEntry(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    address: _Position | None = None
    offset: _Position | None = None
    bits: Literal[8, 16, 32, 64] = 32

    def __post_init__(self) -> None:
        if (self.address is None) == (self.offset is None):
            raise ValueError("Expected either `address` or `offset`")

    @property
    def register(self) -> int:
        """The position of the argument that names the register."""
        return self.address or self.offset or 0


class _WriterEntry(_ReaderEntry, kw_only=True):
    value: _Position

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value == self.register:
            raise ValueError("Expected the value and the register in different arguments")


class _DelayEntry(msgspec.Struct, forbid_unknown_fields=True):
    unit: Literal["ns", "us", "ms"]
    length: _Position = 0


class _Names(msgspec.Struct, forbid_unknown_fields=True):
    linux: bool = True
    readers: dict[str, object] = {}
    writers: dict[str, object] = {}
    delays: dict[str, object] = {}
    clocks: list[str] = []
    locks: list[str] = []
    kernel_calls: list[str] = []
    pure: list[str] = []


def read_names(file: str, data: bytes) -> KernelApi:
    """Returns the kernel API that a names file describes. Raises `Malformed`, which names it as `file`.

    A name in the file loses whatever meaning it has in Linux.
    """
    try:
        table = parse_table(file, data, FORMAT)
    except ValueError as error:
        raise Malformed(str(error)) from None
    try:
        return _build_api(msgspec.convert(table, _Names))
    except ValueError as error:
        cause = ascii(str(error))[1:-1]  # escaped for a terminal, and without the quotes
        raise Malformed(f"{file} is not a valid names file ({cause:.200}); see docs/drivers.md") from None


def _build_api(names: _Names) -> KernelApi:
    lists = (
        names.readers,
        names.writers,
        names.delays,
        names.clocks,
        names.locks,
        names.kernel_calls,
        names.pure,
    )
    given = Counter(name for role in lists for name in set(role))
    for name, roles in given.items():
        if not re.fullmatch(r"(?!\d)[\w$]+", name):
            raise ValueError(f"`{name}` is not a valid function name")
        if roles > 1:
            raise ValueError(f"`{name}` has two roles")
    readers = _convert_entries(names.readers, _ReaderEntry)
    writers = _convert_entries(names.writers, _WriterEntry)
    accessors = {**readers, **writers}
    delays = _convert_entries(names.delays, _DelayEntry)
    base = (LINUX if names.linux else KernelApi()).without(given)
    return msgspec.structs.replace(
        base,
        readers=base.readers | {name: reader.register for name, reader in readers.items()},
        writers=base.writers
        | {name: WriteAccessor(writer.value, writer.register) for name, writer in writers.items()},
        widths=base.widths | {name: each.bits for name, each in accessors.items() if each.bits != 32},
        by_offset=frozenset(name for name, accessor in accessors.items() if accessor.address is None),
        delays=base.delays
        | {name: Pause(delay.length, _NANOSECONDS[delay.unit]) for name, delay in delays.items()},
        clocks=base.clocks | dict.fromkeys(names.clocks, LINUX.clocks["ktime_get"]),
        touches_no_integers=base.touches_no_integers | {*names.locks, *names.kernel_calls},
        pure=base.pure | set(names.pure),
    )


def _convert_entries(table: dict[str, object], kind: type[_Entry]) -> dict[str, _Entry]:
    """Converts a table's entries one by one, since msgspec would not say which key is at fault."""
    entries = {}
    for name, entry in table.items():
        try:
            entries[name] = msgspec.convert(entry, kind)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return entries
