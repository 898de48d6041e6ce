"""Packs GPU memory for the tunnel between a recorder and a device, and unpacks it at the other end.

Both ends keep a copy of the memory as it was last sent to the device. Memory travels as its XOR with that
copy, which is mostly zeros and compresses well.
"""

from collections.abc import Callable, Iterable, Iterator

from gpushim.messages import SYNC_CHUNK, Pages, ProtocolError
from gpuspec.pagetables import PAGE_SIZE
from grt_trust.os.compression import deflate, inflate

Range = tuple[int, int]  # address, size

_RANGE_WIRE_SIZE = 8
_ZERO_PAGE = bytes(PAGE_SIZE)


def merged(ranges: Iterable[Range]) -> list[Range]:
    """Returns the ranges sorted, with those that touch or overlap joined."""
    result: list[Range] = []
    for address, size in sorted(ranges):
        if result and address <= sum(result[-1]):
            first, length = result[-1]
            result[-1] = (first, max(length, address + size - first))
        elif size:
            result.append((address, size))
    return result


def whole_pages(ranges: Iterable[Range]) -> list[Range]:
    """Returns the ranges widened to page boundaries, and merged."""
    widened = []
    for address, size in ranges:
        if size:
            first_page = address // PAGE_SIZE
            last_page = (address + size - 1) // PAGE_SIZE
            widened.append((first_page * PAGE_SIZE, (last_page - first_page + 1) * PAGE_SIZE))
    return merged(widened)


def wire_size(pages: Pages) -> int:
    """Returns the bytes that `pages` counts for in a recording's statistics."""
    return len(pages.data) + _RANGE_WIRE_SIZE * len(pages.ranges)


class SentImage:
    """One end's copy of the memory as it was last sent to the device, which is the base of every delta.

    Only transfers `to_device` change it, so both copies stay equal whether or not write-backs are fetched.
    """

    def __init__(self, base: int, size: int) -> None:
        self._base = base
        self._size = size
        self._pages: dict[int, bytearray] = {}  # By page number. A page that was never sent is all zeros.

    def pack(
        self, ranges: Iterable[Range], read: Callable[[int, int], bytes], *, raw: bool, to_device: bool
    ) -> Iterator[Pages]:
        """Yields the memory in `ranges`, in parts of up to SYNC_CHUNK. `read(address, size)` supplies it."""
        for chunk in _split_into_chunks(ranges):
            parts = []
            for address, size in chunk:
                data = read(address, size)
                parts.append(data if raw else _xor(data, self._read(address, size)))
                if to_device and not raw:
                    self._write(address, data)
            joined = b"".join(parts)
            yield Pages(tuple(chunk), joined if raw else deflate(joined), raw)

    def unpack(self, pages: Pages, *, to_device: bool) -> Iterator[tuple[int, bytes]]:
        """Yields each range's address and contents. Raises ProtocolError."""
        try:
            joined = pages.data if pages.raw else inflate(pages.data, SYNC_CHUNK)
        except ValueError as error:
            raise ProtocolError(f"unreadable memory ({error})") from None
        if len(joined) != sum(size for _, size in pages.ranges):
            raise ProtocolError("memory whose size is not that of its ranges")
        done = 0
        for address, size in pages.ranges:
            if not self._base <= address <= address + size <= self._base + self._size:
                raise ProtocolError(f"{size} bytes at {address:#x}, outside the GPU's memory")
            data = joined[done : done + size]
            done += size
            if not pages.raw:
                data = _xor(data, self._read(address, size))
                if to_device:
                    self._write(address, data)
            yield address, data

    def _read(self, address: int, size: int) -> bytes:
        return b"".join(self._pages.get(page, _ZERO_PAGE)[part] for page, part in _page_parts(address, size))

    def _write(self, address: int, data: bytes) -> None:
        done = 0
        for page, part in _page_parts(address, len(data)):
            if page not in self._pages:
                self._pages[page] = bytearray(PAGE_SIZE)
            end = done + part.stop - part.start
            self._pages[page][part] = data[done:end]
            done = end


def _page_parts(address: int, size: int) -> Iterator[tuple[int, slice]]:
    """Yields the number of each page that a range touches, and the part of it that the range covers."""
    while size:
        page, start = divmod(address, PAGE_SIZE)
        taken = min(size, PAGE_SIZE - start)
        yield page, slice(start, start + taken)
        address += taken
        size -= taken


def _split_into_chunks(ranges: Iterable[Range]) -> Iterator[list[Range]]:
    chunk: list[Range] = []
    room = SYNC_CHUNK
    for address, size in ranges:
        while size:
            taken = min(size, room)
            chunk.append((address, taken))
            address += taken
            size -= taken
            room -= taken
            if not room:
                yield chunk
                chunk = []
                room = SYNC_CHUNK
    if chunk:
        yield chunk


def _xor(a: bytes, b: bytes) -> bytes:
    return (int.from_bytes(a, "little") ^ int.from_bytes(b, "little")).to_bytes(len(a), "little")
