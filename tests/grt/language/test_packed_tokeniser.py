"""A tokeniser as it travels with a sealed model, from an owner whom its user need not trust."""

import contextlib
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import grt
from grt.language.packed_tokeniser import TokeniserParts
from grt.language.tokeniser import Tokeniser
from grt_trust.os.compression import deflate, inflate
from support.hosting import tiny_chat_model

HEADER = b"GRTWORDS\1\0\0\0"
GGUF = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "\u2581", "a", "\u2581a"],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1],
    "tokenizer.ggml.scores": [0.0, 0.0, 0.0, -1.0, -2.0, -3.0],
    "tokenizer.chat_template": "{{ messages[0].content }}{{ eos_token }}",
}
DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("packed") / "model")


@pytest.fixture(scope="module")
def packed(folder):
    return Tokeniser(str(folder)).pack()


def altered(packed, definition=None, **fields):
    parts = TokeniserParts.unpack(packed)
    text = json.dumps(json.loads(parts.definition) | (definition or {})).encode()
    return HEADER + deflate(msgspec.msgpack.encode(msgspec.structs.replace(parts, definition=text, **fields)))


def test_a_folder_travels_without_its_path(folder, packed):
    tokeniser, oracle = Tokeniser.unpack(packed), Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in ("é?", "long é " * 1000):
        assert tokeniser.encode(text) == oracle.encode(f"<user>{text}\n<assistant>").ids
    assert tokeniser.pack() == packed
    assert str(folder.parent).encode() not in inflate(packed[len(HEADER) :], 1 << 20)


def test_a_gguf_file_travels_with_its_named_tokens_and_its_prefix():
    tokeniser = Tokeniser.unpack(Tokeniser("m.gguf", GGUF).pack())
    assert (tokeniser.encode("aa"), tokeniser.encode(" a", chat=False)) == ([5, 4, 2], [1, 3, 5])


def test_decoders_hold_back_half_a_character_and_share_nothing(packed):
    tokeniser = Tokeniser.unpack(packed)
    lead, trail = tokeniser.encode("é", chat=False)
    one, other = tokeniser.decoder(), tokeniser.decoder()
    assert [one.add(lead), other.add(lead), one.add(trail), one.finish()] == ["", "", "é", ""]
    assert [other.finish(), other.finish()] == ["\ufffd", ""]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "did not pack it"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:8] + b"\2" + data[9:], "later release"),
        (lambda data: data.ljust((32 << 20) + 1), "above 32 MiB"),
        (lambda _: HEADER + deflate(bytes((64 << 20) + 1)), "above the limit"),
        (lambda data: altered(data, template="x" * ((1 << 20) + 1)), "template"),
        (lambda data: altered(data, {"truncation": {"max_length": 1}}), "truncation"),
        (lambda data: altered(data, {"model": {"vocab": {"x" * 4097: 0}}}), "token of more than"),
        (lambda data: altered(data, {"decoder": {"type": "\x1b[2J"}}), "unusable"),
        (lambda data: altered(data, {"decoder": {"decoders": [{"type": "Fuse"}] * 65}}), "64 steps"),
        (lambda data: altered(data, {"normalizer": {"normalizers": [DOUBLING] * 40}}), "times as long"),
        (lambda data: altered(data, {"decoder": {"decoders": [DOUBLING] * 40}}), "times as long"),
        (lambda data: altered(data, {"normalizer": {"type": "Precompiled"}}), "unusable"),  # a panic
    ],
)
def test_a_bad_file_is_refused(packed, damage, cause):
    with pytest.raises(grt.InputError, match=cause) as refusal:
        Tokeniser.unpack(damage(packed))
    assert str(refusal.value).isprintable()


def test_any_damage_gives_an_error_of_grt_or_a_tokeniser():
    contents = inflate(Tokeniser("m.gguf", GGUF).pack()[len(HEADER) :], 1 << 20)

    @settings(derandomize=True, database=None, deadline=None, max_examples=100)
    @given(st.integers(0, len(contents) - 1), st.integers(0, 255))
    def check(at, byte):
        with contextlib.suppress(grt.InputError):
            tokeniser = Tokeniser.unpack(HEADER + deflate(contents[:at] + bytes([byte]) + contents[at + 1 :]))
            list(tokeniser.decode(tokeniser.encode("a b", chat=False)))

    check()


def test_a_huge_input_is_refused_before_any_work(packed):
    tokeniser, message = Tokeniser.unpack(altered(packed, template="{% if %}")), {"role": "", "content": ""}
    for attempt, cause in (
        (lambda: tokeniser.encode("a" * (5 << 20), chat=False), "at most 4,194,304"),
        (lambda: tokeniser.encode("a" * 641, chat=False, context=10), "at most 640"),
        (lambda: tokeniser.encode_messages([message | {"name": "a" * (1 << 20)}] * 5), "at most 4,194,304"),
        (lambda: tokeniser.encode_messages([message] * 10_001), "10,000 messages"),
    ):
        with pytest.raises(grt.InputError, match=cause):
            attempt()
