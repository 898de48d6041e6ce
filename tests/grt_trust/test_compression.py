import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard
from hypothesis import example, given, settings
from hypothesis import strategies as st

from grt_trust.os.compression import deflate, inflate


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=200))
@example(b"")
def test_only_one_whole_frame_is_expanded(data):
    frame = deflate(data)
    for bad in (*(frame[:kept] for kept in range(len(frame))), frame + b"\0", frame + frame):
        with pytest.raises(ValueError, match="compressed data"):
            inflate(bad, 1000)
    assert inflate(frame, len(data)) == data


def test_the_limit_holds_whether_or_not_a_size_is_declared():
    data = bytes(1 << 20)
    assert inflate(deflate(data), len(data)) == data
    with pytest.raises(ValueError, match="above the limit"):
        inflate(deflate(data), len(data) - 1)
    with pytest.raises(ValueError, match="does not declare"):
        inflate(zstandard.ZstdCompressor(write_content_size=False).compress(data), len(data))


@pytest.mark.parametrize("claimed", [0, 199, 201])
def test_a_false_size_is_refused(claimed):
    frame = bytearray(deflate(bytes(200)))
    frame[frame.index(200)] = claimed
    with pytest.raises(ValueError, match="damaged"):
        inflate(bytes(frame), 1000)


def test_threads_do_not_disturb_each_other():
    inputs = [os.urandom(1000) * 500 for _ in range(64)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda data: inflate(deflate(data), len(data)), inputs)) == inputs
