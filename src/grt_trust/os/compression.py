"""Compresses with zstd, and limits the size to which untrusted data may expand."""

import threading

import zstandard


class _Contexts(threading.local):
    """Each thread's own zstd contexts, which are costly to make and cannot be shared between threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=3)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def deflate(data: bytes | bytearray | memoryview) -> bytes:
    """Compresses data into one zstd frame that declares its size."""
    return _contexts.compressor.compress(data)


def inflate(frame: bytes | memoryview, limit: int) -> bytes:
    """Expands exactly one whole zstd frame, to at most `limit` bytes. Raises ValueError for anything else."""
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
