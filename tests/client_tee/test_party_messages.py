"""The encoding of the messages between a hosting TEE and its parties."""

import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from client_tee.protocol import party_messages as messages
from client_tee.protocol.party_messages import decode_from_party, decode_from_tee, encode
from grt_trust.errors import ChannelBroken
from grt_trust.jobs.hosting import MAX_AMOUNT, Admission, Budget, ModelCover, Terms
from grt_trust.jobs.manifest import NamedTensor, PartyKey

KEY = "ab" * 32
COVER = ModelCover(1, PartyKey(1, "owner", KEY), KEY, True)
TENSORS = messages.Tensors((NamedTensor("x", "float32", (-1, 2), 8),), (), (), ((1, 4),))
TO_TEE = [
    messages.Enquire(),
    messages.Hello(b"login", False),
    messages.Propose(b"manifest", KEY),
    messages.Approve(b"approval"),
    messages.Withdraw(),
    messages.AskTokeniser(),
    messages.Generate(1, bytes(300), 5, bytes(28), bytes(8), b"key", 16),
    messages.Infer(2, bytes(9), True, None),
    messages.Cancel(3),
]
FROM_TEE = [
    messages.Introduction(COVER, [b"certificate"]),
    messages.Welcome(COVER, [b"der"], messages.Conversations(9, 9, 2, (1,)), TENSORS, True, Budget(1), 2.5),
    messages.TokeniserFile(b"file"),
    messages.Tokens(1, bytes(8)),
    messages.Finished(1, "stop", 0),
    messages.Outputs(1, b"record"),
    messages.Rejected(0, "busy", "why"),
    messages.Attested(b"attestation"),
    messages.Status(
        KEY, "ready", KEY, Terms({"a": Admission(KEY, Budget())}), {"a": messages.Usage(1, 2)}, []
    ),
]
quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def framed(packed):
    return (len(packed).to_bytes(4, "little") + packed).ljust(-(-(4 + len(packed)) // 256) * 256, b"\0")


def test_each_message_is_read_back_in_its_own_direction_alone():
    for sent, kinds, decode, other in (
        (TO_TEE, messages.ToTee, decode_from_party, decode_from_tee),
        (FROM_TEE, messages.FromTee, decode_from_tee, decode_from_party),
    ):
        assert set(map(type, sent)) == set(kinds.__args__)
        for message in sent:
            data = encode(message)
            assert decode(data) == message
            for wrong, refuser in ((data, other), (data[:-1], decode), (data[:3], decode)):
                with pytest.raises(ChannelBroken):
                    refuser(wrong)


@quick
@given(st.sampled_from(TO_TEE + FROM_TEE), st.dictionaries(st.integers(0), st.integers(0, 255), max_size=3))
def test_a_damaged_message_is_read_or_refused_cleanly(message, changes):
    data = bytearray(encode(message))
    for place, value in changes.items():
        data[place % (4 + len(msgspec.msgpack.encode(message)))] = value
    for decode in (decode_from_party, decode_from_tee):
        with contextlib.suppress(ChannelBroken):
            decode(bytes(data))


@pytest.mark.parametrize(
    "rest",
    [
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\xa1\xff",
    ],
    ids=["deep", "long list", "long map", "long bytes", "no text"],
)
def test_a_message_that_claims_too_much_is_refused(rest):
    for start in (b"\x93\xa7Propose\xc4\x00", b"\x93\xa6Cancel\x01"):
        with contextlib.suppress(ChannelBroken):
            assert decode_from_party(framed(start + rest)) == messages.Cancel(
                1
            )  # A surplus field is skipped.


def test_a_messages_length_shows_neither_its_numbers_nor_its_users_budget():
    for size in range(260):
        least = messages.Generate(1, bytes(size), 1, bytes(28), bytes(8), b"", 1)
        most = msgspec.structs.replace(least, number=1 << 60, max_new_tokens=1 << 30, pad=messages.MAX_PAD)
        welcomes = [
            msgspec.structs.replace(FROM_TEE[1], recorder=[bytes(size)], left=left)
            for left in (Budget(), Budget(0), Budget(MAX_AMOUNT, MAX_AMOUNT))
        ]
        assert len(encode(least)) == len(encode(most)) and len({len(encode(each)) for each in welcomes}) == 1
