"""Checks that a GPU's page tables keep it inside secure memory, since they decide all that it can reach.

`replayer.safety_rules` reports every write to memory and every root table here. Tables, and all that they
map, must lie in secure memory. A page that is ever a table must never be writable by the GPU or filled by the
host, so the actions alone decide every table's contents. These rules hold over all time, not just for the
current tables, because a TLB may keep any entry that it has once seen.
"""

from collections.abc import Iterator

from gpuspec.pagetables import (
    ENTRY,
    LEVEL_SHIFTS,
    PAGE_SIZE,
    VALID,
    TableFormat,
    may_allow_writes,
    points_to_table,
)
from grt_trust.errors import Refused

MAX_TABLES = 16_384

# The address bits of an entry. This is wider than any SKU's, so that no stray bit goes unseen.
_OUTPUT_ADDRESS = (1 << 48) - PAGE_SIZE
_ZEROS = bytes(PAGE_SIZE)


class PageTableRules:
    """A model of memory and its page tables, which raises `Refused` at the first unsafe change.

    Iterating over it yields the address of every page that has been a table.
    """

    def __init__(self, secure: range) -> None:
        self.frozen = False  # once set, no further page may become a table
        self._secure = secure
        self._contents: dict[int, bytearray] = {}  # by page; pages of zeros are left out
        self._roles: dict[int, set[tuple[TableFormat, int]]] = {}  # each table's formats and levels
        # These hold aligned blocks of every size that an entry can map, as (shift, address >> shift).
        self._writable: set[tuple[int, int]] = set()
        self._holding_tables: set[tuple[int, int]] = set()

    def __iter__(self) -> Iterator[int]:
        return iter(self._roles)

    def require_secure(self, what: str, address: int, size: int) -> None:
        """Refuses a range that is not wholly in secure memory. `what` names it in the error."""
        if not self._secure.start <= address <= address + size <= self._secure.stop:
            raise Refused(f"{what} at {address:#x} lies outside secure memory")

    def write(self, address: int, data: bytes) -> None:
        """Applies a write to memory, and checks any page-table entries that it sets."""
        self.require_secure("a write", address, len(data))
        for page in range(address - address % PAGE_SIZE, address + len(data), PAGE_SIZE):
            start = max(address, page)
            piece = data[start - address : page + PAGE_SIZE - address]
            if page in self._contents or not _ZEROS.startswith(piece):
                contents = self._contents.setdefault(page, bytearray(PAGE_SIZE))
                contents[start - page : start - page + len(piece)] = piece
            if piece and page in self._roles:
                # With whole entries only, each is safe or not by itself, in whatever order the layers run.
                if start % ENTRY.size or len(piece) % ENTRY.size:
                    raise Refused(f"a write at {start:#x} changes part of a page-table entry")
                for form, level in list(self._roles[page]):
                    self._check_entries(piece, form, level)

    def add(self, page: int, form: TableFormat, level: int = 0) -> None:
        """Marks a page as a table at `level`, and checks its entries and all the tables beneath it."""
        if (form, level) in self._roles.get(page, ()):
            return
        self.require_secure("a page table", page, PAGE_SIZE)
        if self.frozen or (page not in self._roles and len(self._roles) >= MAX_TABLES):
            raise Refused(f"the page table at {page:#x} comes after the set-up, or is one too many")
        blocks = {(shift, page >> shift) for shift in LEVEL_SHIFTS}
        if not blocks.isdisjoint(self._writable):
            raise Refused(f"the page table at {page:#x} is writable by the GPU")
        self._holding_tables |= blocks
        self._roles.setdefault(page, set()).add((form, level))
        self._check_entries(self._contents.get(page, b""), form, level)

    def _check_entries(self, entries: bytes | bytearray, form: TableFormat, level: int) -> None:
        shift = LEVEL_SHIFTS[level]
        for (entry,) in ENTRY.iter_unpack(entries):
            if not entry & VALID:
                continue
            address = entry & _OUTPUT_ADDRESS
            if points_to_table(entry, level):
                self.add(address, form, level + 1)
                continue
            self.require_secure("mapped memory", (address >> shift) << shift, 1 << shift)
            if may_allow_writes(entry, form):
                block = (shift, address >> shift)
                if block in self._holding_tables:
                    raise Refused(f"a page table near {address:#x} is writable by the GPU")
                self._writable.add(block)
