"""The file in which a user names a driver's accessors, kernel calls and locks."""

import re
import tomllib
from collections import Counter
from typing import Annotated, Literal, TypeVar

import msgspec

from drivershim.rewriter.kernel_api import LINUX, KernelApi, Pause, WriteAccessor
from grt_trust.errors import Malformed
from grt_trust.os.text import decode_text

FORMAT = 1
MAX_FILE_SIZE = 1 << 20

_Position = Annotated[int, msgspec.Meta(ge=0, le=126)]
_Entry = TypeVar("_Entry")
_NANOSECONDS = {"ns": 1, "us": 1_000, "ms": 1_000_000}


class _Reader(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    address: _Position | None = None
    offset: _Position | None = None

    def __post_init__(self) -> None:
        if (self.address is None) == (self.offset is None):
            raise ValueError("Expected either `address` or `offset`")

    @property
    def register(self) -> int:
        return self.address or self.offset or 0


class _Writer(_Reader, kw_only=True):
    value: _Position

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value == self.register:
            raise ValueError("Expected the value and the register in different arguments")


class _Delay(msgspec.Struct, forbid_unknown_fields=True):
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
    """Raises Malformed. A name in the file loses whatever it means in Linux."""
    try:
        table = tomllib.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{file} is not TOML ({str(error)[:200]}); correct it") from None
    if type(written := table.pop("format", None)) is not int:
        raise Malformed(f"{file} has no number for its format; start it with the line `format = {FORMAT}`")
    if written != FORMAT:
        raise Malformed(f"{file} has format {written!s:.40}, and this release reads {FORMAT}; upgrade grt")
    try:
        return _api(msgspec.convert(table, _Names))
    except ValueError as error:
        raise Malformed(
            f"{file} is no names file ({ascii(str(error))[1:-1]:.200}); see docs/drivers.md"
        ) from None


def _api(names: _Names) -> KernelApi:
    lists = (
        names.readers,
        names.writers,
        names.delays,
        names.clocks,
        names.locks,
        names.kernel_calls,
        names.pure,
    )
    given = Counter(name for each in lists for name in set(each))
    for name, roles in given.items():
        if not re.fullmatch(r"(?!\d)[\w$]+", name):
            raise ValueError(f"`{name}` is no name of a function")
        if roles > 1:
            raise ValueError(f"`{name}` has two roles")
    readers, writers = _entries(names.readers, _Reader), _entries(names.writers, _Writer)
    delays = _entries(names.delays, _Delay)
    base = (LINUX if names.linux else KernelApi()).without(given)
    return msgspec.structs.replace(
        base,
        readers=base.readers | {name: each.register for name, each in readers.items()},
        writers=base.writers
        | {name: WriteAccessor(each.value, each.register) for name, each in writers.items()},
        by_offset=frozenset(name for name, each in {**readers, **writers}.items() if each.address is None),
        delays=base.delays
        | {name: Pause(each.length, _NANOSECONDS[each.unit]) for name, each in delays.items()},
        clocks=base.clocks | dict.fromkeys(names.clocks, LINUX.clocks["ktime_get"]),
        quiet=base.quiet | {*names.locks, *names.kernel_calls},
        pure=base.pure | set(names.pure),
    )


def _entries(table: dict[str, object], kind: type[_Entry]) -> dict[str, _Entry]:
    """One by one, since msgspec would not say which key is at fault."""
    entries = {}
    for name, entry in table.items():
        try:
            entries[name] = msgspec.convert(entry, kind)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return entries
