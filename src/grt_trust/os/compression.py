"""zstd, with a bound on what a frame from outside may expand to."""

import threading

import zstandard


class _Contexts(threading.local):
    """A context is costly to make, and only one thread at a time may use it."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def deflate(data: bytes | bytearray | memoryview) -> bytes:
    return _contexts.compressor.compress(data)


def inflate(frame: bytes | memoryview, limit: int) -> bytes:
    """Expand exactly one whole frame, to at most `limit` bytes, or raise ValueError."""
    try:
        # The library's own max_output_size is ignored whenever a frame declares its size.
        size = zstandard.frame_content_size(frame)
        if size < 0:
            raise ValueError("the compressed data does not declare its size")
        if size > limit:
            raise ValueError(f"the compressed data expands to {size:,} bytes, above the limit of {limit:,}")
        # The library does not look past the header of a frame that claims to be empty.
        if size == 0 and frame != deflate(b""):
            raise ValueError("the compressed data is damaged: it claims to be empty")
        return _contexts.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(f"the compressed data is damaged: {error}") from error
