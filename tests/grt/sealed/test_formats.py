"""Sealed streams, and the documents that parties exchange."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grt_trust.errors import Malformed, Refused
from grt_trust.jobs import documents
from grt_trust.jobs.manifest import ModelCard, NamedTensor, PartyKey, Stage, check_stages
from grt_trust.jobs.sealed_streams import FRAME_SIZE, Purpose, StreamReader, StreamWriter

KEY = bytes(32)
seeded = settings(derandomize=True, deadline=None, max_examples=200)
pieces = st.lists(st.binary(min_size=1, max_size=20), max_size=4)


def sealed(parts):
    writer = StreamWriter(KEY, Purpose.INPUTS, 3)
    return b"".join(map(writer.write, parts)) + writer.end(b"note")


def read(data, step=1 << 30, purpose=Purpose.INPUTS):
    reader = StreamReader(KEY, purpose, "it")
    parts = [part for at in range(0, len(data), step) for part in reader.feed(data[at : at + step])]
    return parts + reader.feed(b""), reader.number, reader.closing_message


@seeded
@given(pieces, st.integers(1, 70))
def test_a_stream_opens_however_it_arrives(parts, step):
    assert read(sealed(parts), step) == (parts, 3, b"note")


@seeded
@given(pieces, st.data())
def test_any_flip_cut_or_addition_is_refused(parts, data):
    stream = bytearray(sealed(parts))
    at = data.draw(st.integers(0, len(stream) - 1))
    flipped = stream[:at] + bytes([stream[at] ^ 1 << data.draw(st.integers(0, 7))]) + stream[at + 1 :]
    for corrupt in (flipped, stream[:at], stream + b"\0"):
        with pytest.raises((Refused, Malformed)):
            read(bytes(corrupt))


def test_large_data_is_framed_and_no_stream_repeats_or_serves_another_purpose():
    assert list(map(len, read(sealed([bytes(FRAME_SIZE + 1)]))[0])) == [FRAME_SIZE, 1]
    assert sealed([b"same"])[48:] != sealed([b"same"])[48:]
    with pytest.raises(Refused):
        read(sealed([b"x"]), purpose=Purpose.RESULTS)


PARTY = PartyKey(1, "alice", "a" * 64)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_document_keeps_its_hash_however_it_is_saved(encoding):
    text = json.dumps(dict(reversed(json.loads(PARTY.encode()).items())), indent=4).replace("\n", "\r\n")
    assert documents.decode(text.encode(encoding), PartyKey).digest() == PARTY.digest()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "later release"),
        ({"format": "grt approval"}, "it is a grt approval"),
        (
            {"name": "../x"},
            r"\(`name` must be 1 to 40 of a-z, 0-9, - and _, starting with a letter or a digit\)",
        ),
        ({"name": 7}, r"\(`name` must be text, not a whole number\)"),
        ({"key": "A" * 64}, r"\(`key` must be 64 lower-case hex digits\)"),
        ({"version": 0}, r"\(`version` must be a whole number that is at least 1\)"),
        ({"keys": 1}, "unknown field"),
    ],
)
def test_a_bad_document_is_refused_with_its_cause(change, cause):
    with pytest.raises(Malformed, match=cause):
        documents.decode(json.dumps(json.loads(PARTY.encode()) | change).encode(), PartyKey)


def test_a_card_has_no_name_twice_no_float_that_ends_a_stage_and_nothing_from_a_later_release():
    x, y = NamedTensor("x", "float32", (1,)), NamedTensor("y", "float32", (1,))
    with pytest.raises(Malformed, match="have the same name"):
        check_stages(ModelCard(1, PARTY, "", "", (x, x), (y, y), (Stage(("x",), ("y",), {"y": "x"}),)))
    with pytest.raises(Malformed, match="a bool or an integer"):
        check_stages(ModelCard(1, PARTY, "", "", (x,), (y,), (Stage(("x",)), Stage(until="y"))))
    card = ModelCard(1, PartyKey(2, "alice", "a" * 64), "a" * 64, "a" * 64, (x,), (y,), (Stage(),))
    with pytest.raises(Malformed, match=r"owner\.version"):
        documents.decode(card.encode(), ModelCard)
