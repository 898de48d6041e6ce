"""Compares the tokenisers of GGUF files with the originals, and with SentencePiece's rule of merging."""

import json
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.pre_tokenizers import ByteLevel

import grt
from grt.language.hub import fetch
from grt.language.pre_tokenisers import PRE_TOKENISERS
from grt.language.tokeniser import Tokeniser

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
BYTES = sorted(ByteLevel.alphabet())
PIECES = {"▁": -9.0, "a": -8.0, "b": -7.0, "ab": -2.0, "▁a": -1.0}


def keyed(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def sentencepiece(pieces=PIECES, **values):
    """Returns the metadata of a SentencePiece tokeniser with these scored pieces."""
    rows = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL), ("<|user|>", CONTROL)]
    rows += [("<think>", USER_DEFINED), ("bb", UNUSED), ("[PAD6]", UNKNOWN)]
    rows += [(f"<0x{byte:02X}>", BYTE) for byte in range(256)]
    arrays = {
        "tokens": [text for text, _ in rows] + list(pieces),
        "token_type": [kind for _, kind in rows] + [NORMAL] * len(pieces),
        "scores": [0.0] * len(rows) + list(pieces.values()),
    }
    return keyed(**{"model": "llama", **arrays, **values})


def byte_level(merges=("a b",), words=(), **values):
    """Returns the metadata of a byte-level tokeniser with these merges, and `words` that no merge forms."""
    ordinary = list(dict.fromkeys([*BYTES, *(merge.replace(" ", "") for merge in merges), *words]))
    arrays = {
        "tokens": ["<s>", "</s>", "<a b>", *ordinary],
        "token_type": [CONTROL, CONTROL, USER_DEFINED] + [NORMAL] * len(ordinary),
        "merges": list(merges),
    }
    return keyed(
        **{"model": "gpt2", "pre": "gpt-2", "bos_token_id": 0, "eos_token_id": 1, **arrays, **values}
    )


def pieces_of(metadata, text, chat=False):
    tokens = Tokeniser("m.gguf", metadata).encode(text, chat)
    return [metadata["tokenizer.ggml.tokens"][token] for token in tokens]


def as_bytes(text):
    return ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "We|'|LL| payNow| 12345|!/|\n|\n|x"),
        ("smollm", "We|'|LL| payNow| |1|2|3|4|5|!/|\n|\n|x"),
        ("llama-bpe", "We|'LL| payNow| |123|45|!/\n\n|x"),
        ("dbrx", "We|'LL| payNow| |123|45|!/\n\n|x"),
        ("qwen2", "We|'LL| payNow| |1|2|3|4|5|!/\n\n|x"),
        ("tekken", "We|'LL| pay|Now| |1|2|3|4|5|!/\n\n|x"),
        ("gpt-4o", "We'LL| pay|Now| |123|45|!/\n\n|x"),
    ],
)
def test_text_is_split_into_the_words_of_the_named_pre_tokeniser(name, words):
    text = words.replace("|", "")
    data = as_bytes(text)
    # Every part of the text is a token, so only the pre-tokeniser stops the merging.
    spans = [(a, b, c) for a, b, c in product(range(len(data) + 1), repeat=3) if a < b < c]
    merges = dict.fromkeys(f"{data[a:b]} {data[b:c]}" for a, b, c in spans)
    metadata = byte_level(merges, pre=name, add_bos_token=False)
    assert pieces_of(metadata, text) == [as_bytes(word) for word in words.split("|")]


@pytest.mark.parametrize("name", PRE_TOKENISERS)
def test_no_pre_tokeniser_loses_text(name):
    tokeniser = Tokeniser("m.gguf", byte_level(pre=name))
    text = " It's\t\r\n  ½ 1234 <a b>été, 你好 🦙 "
    assert "".join(tokeniser.decode(tokeniser.encode(text + "</s>"))) == text


@pytest.mark.parametrize(
    ("metadata", "text", "wanted"),
    [
        (byte_level(words=["xy"]), "xy", "x y"),
        (byte_level(words=["xy"], pre="llama-bpe"), "xy", "<s> xy"),
        (byte_level(pre="qwen2"), "e\u0301", "Ã ©"),
        (byte_level(add_bos_token=True, add_eos_token=True), "ab</s>", "<s> ab </s> </s>"),
        (sentencepiece(), "ab é", "<s> ▁a b ▁ <0xC3> <0xA9>"),
        (sentencepiece(), " a", "<s> ▁ ▁a"),
        (sentencepiece(), "", "<s>"),
        (sentencepiece(), "<|user|>a<|user|> a", "<s> <|user|> ▁a <|user|> ▁a"),
        (sentencepiece(), "bb<think>", "<s> ▁ b b <think>"),
        (sentencepiece(add_space_prefix=False, add_bos_token=False), "ab a</s>a", "ab ▁a </s> a"),
        (sentencepiece(), "<|user|>\na", "<s> <|user|> ▁ <0x0A> a"),
        (sentencepiece() | {"general.architecture": "phi3"}, "<|user|>\na", "<s> <|user|> ▁a"),
        (sentencepiece(dict.fromkeys(["▁▁", "ab", "▁a", "▁", "a", "b"], -1e3)), " a ab", "<s> ▁ ▁a ▁ ab"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_raw_prompt_follows_the_settings_and_the_types_of_the_tokens(metadata, text, wanted):
    assert pieces_of(metadata, text) == wanted.split()


def merged_by_score(text, scores):
    """Applies SentencePiece's rule directly: join the best pair, and among equals the leftmost."""
    parts = list(text)
    while pairs := [(-scores[a + b], n) for n, (a, b) in enumerate(pairwise(parts)) if a + b in scores]:
        _, n = min(pairs)
        parts[n : n + 2] = [parts[n] + parts[n + 1]]
    return parts


@SEEDED
@given(st.lists(st.text("abc", min_size=2, max_size=4), unique=True), st.text("abc ", max_size=30))
def test_merges_have_the_effect_of_the_scores(words, text):
    scores = {word: -1.0 - rank for rank, word in enumerate([*words, *"abc"]) if word != "bb"}
    scores |= {"▁" * length: -1e9 for length in (2, 4, 3, 1)}  # Llama's runs of spaces share a score.
    metadata = sentencepiece(scores, add_space_prefix=False, add_bos_token=False)
    assert pieces_of(metadata, text) == merged_by_score(text.replace(" ", "▁"), scores)


def test_an_answer_shows_user_defined_tokens_and_hides_control_tokens():
    tokeniser = Tokeniser("m.gguf", sentencepiece(add_space_prefix=False))
    tokens = tokeniser.encode(" a<think>é</s>[PAD6]<|user|>")
    assert "".join(tokeniser.decode(tokens)) == " a<think>é[PAD6]"


def test_a_template_names_the_special_tokens_and_gets_no_second_bos():
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}{{ pad_token }}"
    metadata = sentencepiece(padding_token_id=3, add_eos_token=True) | {"tokenizer.chat_template": template}
    assert pieces_of(metadata, "a", chat=True) == ["<s>", "▁a", "</s>", "<|user|>"]


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({}, "m.gguf holds no tokeniser"),
        (byte_level(model="bert"), "tokeniser 'bert' of m.gguf is not supported"),
        (byte_level(pre="chameleon"), "pre-tokeniser 'chameleon' of m.gguf is not supported"),
        (byte_level(pre="default"), "does not say how"),
        (byte_level(add_space_prefix=True), "add_space_prefix is not supported"),
        (byte_level() | keyed(merges=["a c"]), "merges has 'a c'"),
        (byte_level(add_bos_token=True, bos_token_id=-1), "bos_token_id names no token"),
        (byte_level(eos_token_id=999), "eos_token_id is 999"),
        (sentencepiece(scores=None), "scores is missing"),
        (sentencepiece(scores=[0.0]), "scores has 1 items for 268 tokens"),
        (sentencepiece({"a": float("nan")}), "not a number"),
        (sentencepiece({"<s>": 0.0}), "'<s>' twice"),
        (sentencepiece({"a" * 2000: 0.0}), "more than 1024 characters"),
        (sentencepiece(token_type=[9] * 268), "unknown type 9"),
        (sentencepiece() | {"tokenizer.chat_templates": ["rag"]}, 'called "default"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_or_inconsistent_tokeniser_is_refused_by_name(metadata, cause):
    with pytest.raises(grt.InputError, match=cause):
        Tokeniser("m.gguf", metadata).encode("a")


SCALARS = st.one_of(
    st.integers(-2, 300),
    st.floats(),
    st.booleans(),
    st.binary(max_size=2),
    st.sampled_from(["", " ", "a", "a b", "a b c", "<s>", "\ud800", "llama", "gpt2"]),
)


@settings(SEEDED, max_examples=300)
@given(st.sampled_from([sentencepiece, byte_level]), st.data())
def test_damaged_metadata_is_refused_or_still_works(build, data):
    metadata = build(add_bos_token=True, add_space_prefix=False, unknown_token_id=0)
    key = data.draw(st.sampled_from(sorted(metadata)))
    old = metadata.pop(key)
    if isinstance(old, list) and data.draw(st.booleans()):
        place = data.draw(st.integers(0, len(old) - 1))
        metadata[key] = old[:place] + data.draw(st.lists(SCALARS, max_size=2)) + old[place + 1 :]
    elif data.draw(st.booleans()):
        metadata[key] = data.draw(SCALARS | st.lists(SCALARS, max_size=2))
    try:
        tokeniser = Tokeniser("m.gguf", metadata)
    except grt.InputError as error:
        assert "m.gguf" in str(error)
    else:
        tokens = tokeniser.encode("ab é</s>")
        assert all(token < len(metadata["tokenizer.ggml.tokens"]) for token in tokens)
        list(tokeniser.decode(tokens))


@pytest.mark.slow
def test_smollm2_as_gguf_gives_the_tokens_of_its_tokenizer_json():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        original = Tokeniser(name)
        folder = fetch(name, lambda find: find("tokenizer.json"))
    except grt.InputError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    ids = definition["model"]["vocab"]
    control = {token["id"] for token in definition["added_tokens"]}
    metadata = keyed(
        model="gpt2",
        pre="smollm",
        tokens=sorted(ids, key=ids.get),
        token_type=[CONTROL if token in control else NORMAL for token in range(len(ids))],
        merges=definition["model"]["merges"],
    )
    template = json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"]
    converted = Tokeniser("m.gguf", metadata | {"tokenizer.chat_template": template})
    assert converted.encode("Why is x =  12?") == original.encode("Why is x =  12?")

    @settings(SEEDED, max_examples=500)
    @given(st.text() | st.text("the 'sT1½\n.é"))
    def check(text):
        assert converted.encode(text, chat=False) == original.encode(text, chat=False)

    check()
