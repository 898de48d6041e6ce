import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grt_trust.os.framing import MAX_FRAME, FrameReader, frame, read_frame, write_frame


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(max_size=40), max_size=10), st.lists(st.integers(0, 440), max_size=30))
def test_frames_survive_any_cutting_of_the_stream(payloads, cuts):
    stream = b"".join(map(frame, payloads))
    reader = FrameReader(40)
    edges = itertools.pairwise([0, *sorted(cuts), len(stream) + 440])
    assert [payload for start, end in edges for payload in reader.feed(stream[start:end])] == payloads


def test_a_frame_is_returned_with_its_last_byte():
    reader = FrameReader(2)
    assert [reader.feed(bytes([byte])) for byte in frame(b"ab")] == [[]] * 5 + [[b"ab"]]
    assert reader.feed(frame(b"")) == [b""]


def test_a_length_past_the_limit_is_refused_from_its_header_and_for_good():
    reader = FrameReader(10)
    assert reader.feed(frame(bytes(10))) == [bytes(10)]
    with pytest.raises(ValueError, match="11 bytes is above the limit of 10"):
        reader.feed(frame(bytes(11))[:4])
    with pytest.raises(ValueError, match="limit"):
        reader.feed(bytes(11))


def test_a_frame_that_nobody_would_read_is_not_made():
    with pytest.raises(ValueError, match="limit"):
        frame(bytes(MAX_FRAME + 1))


def test_frames_larger_than_a_pipe_cross_it():
    payloads = [b"", os.urandom(3 << 20), b"x"]
    reading, writing = os.pipe()

    def write():
        for payload in payloads:
            write_frame(writing, payload)
        os.close(writing)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(write)
        assert list(iter(lambda: read_frame(reading, 3 << 20), None)) == payloads
    os.close(reading)


@pytest.mark.parametrize(
    ("kept", "limit", "error"), [*((kept, 3, EOFError) for kept in range(1, 7)), (7, 2, ValueError)]
)
def test_a_cut_or_oversized_frame_is_not_a_clean_end(tmp_path, kept, limit, error):
    (tmp_path / "stream").write_bytes(frame(b"abc")[:kept])
    with (tmp_path / "stream").open("rb") as file, pytest.raises(error):
        read_frame(file.fileno(), limit)


def test_framing_loads_no_library():
    code = "import sys, grt_trust.os.framing; print({'ssl', 'cryptography', 'zstandard'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
