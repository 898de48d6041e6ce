"""Compares prompts with transformers' `apply_chat_template`, and streamed text with whole decoding."""

import json
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import grt
from grt.language.tokeniser import Tokeniser
from grt.language.tokeniser_files import TokeniserFiles

WORDS = ["<unk>", "<s>", "</s>", "▁", "▁a", "b", "<|x|>", *(f"<0x{n:02X}>" for n in range(256))]
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
SENTENCEPIECE = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


def write_tokeniser(folder, words=WORDS, decoders=SENTENCEPIECE, **files):
    """Writes a tokenizer.json and the other JSON `files`, and returns their tokeniser."""
    vocabulary = {word: number for number, word in enumerate(words)}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": words[n], "special": True, **FLAGS} for n in range(3)],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    for name, content in ({"tokenizer": definition} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Tokeniser(str(folder))


def with_template(folder, template, config=None, **files):
    """Returns a tokeniser whose tokenizer_config.json has this template and these settings."""
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template} | (config or {})
    return write_tokeniser(folder, tokenizer_config=config, **files)


def byte_tokens(data):
    return [WORDS.index(f"<0x{byte:02X}>") for byte in data]


BOS = "{{ bos_token }}."
NAMED = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]


@pytest.mark.parametrize(
    ("template", "files", "wanted"),
    [
        ("{% if tools is not none or documents is not none %}X{% endif %}", {}, ""),
        ("{{ messages[0].content | tojson }}", {}, '"a<b"'),
        ("{{ {'z': 'é', 'a': 1} | tojson(separators=(',', ':')) }}", {}, '{"z":"é","a":1}'),
        (BOS, {"special_tokens_map": {"bos_token": {"content": "<s>"}}}, "<s>."),
        (BOS, {"config": {"bos_token": "</s>"}, "special_tokens_map": {"bos_token": "<s>"}}, "<s>."),
        (BOS, {"config": {"added_tokens_decoder": {}}, "special_tokens_map": {"bos_token": "<s>"}}, "."),
        (BOS, {"config": {"bos_token": None}}, "."),
        ("{{ add_bos_token }}.", {"config": {"add_bos_token": True}}, "."),
        ("{{ image_token }}", {"config": {"extra_special_tokens": {"image_token": "<s>"}}}, "<s>"),
        (BOS, {"config": {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}}, "<s>."),
        ("{{ strftime_now('%Y') }}", {}, str(datetime.now().year)),
        ("{% for n in range(9) %}{{ n }}{% if n == 2 %}{% break %}{% endif %}{% endfor %}", {}, "012"),
        ("{% generation %}{{ messages[0].role }}{% endgeneration %}", {}, "user"),
        ("{% set it = namespace(n=1) %}{% set it.n = dict(a=2).a %}{{ it.n }}", {}, "2"),
        (NAMED, {}, "D"),
    ],
    ids=str,
)
def test_a_template_gives_the_prompt_that_transformers_does(tmp_path, template, files, wanted):
    tokeniser = with_template(tmp_path, template, **files)
    tokens = tokeniser.encode("a<b")
    assert tokens == tokeniser.encode(wanted, chat=False)
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "a<b"}]
    assert tokens == oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize(
    "config",
    [
        {"eos_token": "<|x|>"},
        {"additional_special_tokens": ["<|x|>"]},
        {"added_tokens_decoder": {"6": {"content": "<|x|>", "special": True}}},
    ],
    ids=str,
)
def test_a_token_that_only_the_settings_call_special_is_matched_whole(tmp_path, config):
    assert with_template(tmp_path, None, config).encode("b<|x|>") == [5, 6]
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert oracle.encode("b<|x|>") == [5, 6]


def flagged(content, **flags):
    """Returns a token with flags, as tokenizer_config.json writes it."""
    return {"__type": "AddedToken", "content": content, **flags}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"bos_token": "<|y|>"}, {}),
        ({"pad_token": "<|y|>", "eos_token": "<|z|>"}, {}),
        ({"additional_special_tokens": ["<|z|>", "<|y|>"]}, {}),
        ({"extra_special_tokens": ["<|z|>"], "image_token": "<|y|>"}, {}),
        ({"model_specific_special_tokens": {"image_token": "<|x|>"}}, {}),
        ({"model_specific_special_tokens": {"image_token": "<|x|>"}, "audio_token": "<|y|>"}, {}),
        ({"added_tokens_decoder": {"300": {"content": "<|y|>"}}}, {}),
        ({"added_tokens_decoder": {"263": {"content": "<|y|>"}}, "eos_token": "<|y|>"}, {}),
        ({"added_tokens_decoder": {}, "eos_token": "<|z|>"}, {"added_tokens": {"<|y|>": 263}}),
        ({}, {"added_tokens": {"<|y|>": 264, "<|z|>": 263}}),
        ({"eos_token": "<|y|>"}, {"added_tokens": {"<|y|>": 263}}),
        ({"added_tokens_decoder": {"2": {"content": "</s>", "special": False}}}, {}),
        ({"image_token": "<|y|>"}, {"added_tokens": {"<|y|>": 263, "<|z|>": 2}}),
        ({"eos_token": flagged("<|x|>", rstrip=True)}, {}),
        ({"eos_token": flagged("</s>", rstrip=True), "bos_token": "<|y|>"}, {}),
        ({"additional_special_tokens": [flagged("<|y|>", lstrip=True)]}, {}),
        ({"image_token": flagged("<|z|>", single_word=True), "bos_token": "<|y|>"}, {}),
        ({}, {"special_tokens_map": {"eos_token": {"content": "<|x|>", "rstrip": True}}}),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["<|y|>"]}}),
        (
            {"additional_special_tokens": ["b"]},
            {"special_tokens_map": {"additional_special_tokens": ["<|x|>"]}},
        ),
        ({"extra_special_tokens": ["<|z|>"]}, {"special_tokens_map": {"extra_special_tokens": ["<|y|>"]}}),
    ],
    ids=str,
)
def test_added_tokens_have_the_ids_and_flags_that_transformers_gives_them(tmp_path, config, files):
    template = "{{ bos_token }} {{ eos_token }} {{ image_token }} {{ messages[0].content }}"
    tokeniser = with_template(tmp_path, template, config, **files)
    prompt = "b <|x|> b <|y|> b <|z|> b<|z|>b </s> b"
    tokens = tokeniser.encode(prompt)
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": prompt}]
    assert tokens == oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert "".join(tokeniser.decode(tokens)) == oracle.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"eos_token": 5}, {}),
        ({"eos_token": flagged("<|y|>", rstrip="yes")}, {}),
        ({"additional_special_tokens": "<|y|>"}, {}),
        ({"added_tokens_decoder": {"first": {"content": "<|y|>"}}}, {}),
        ({"model_specific_special_tokens": ["<|y|>"]}, {}),
        ({}, {"added_tokens": {"<|y|>": None}}),
        ({}, {"special_tokens_map": {"eos_token": {}}}),
    ],
    ids=str,
)
def test_a_malformed_token_is_refused(tmp_path, config, files):
    with pytest.raises(grt.InputError, match=r"special or added tokens .* are invalid"):
        with_template(tmp_path, None, config, **files)


def test_settings_of_the_tokeniser_that_are_unsupported_are_refused_by_name(tmp_path):
    tokeniser = with_template(tmp_path, "{{ messages[0].content }}", {"sanitize_control_tokens": True})
    assert tokeniser.encode("b") == [5]
    with pytest.raises(grt.InputError, match=r"'</s>'.*sanitize_control_tokens"):
        tokeniser.encode("b</s>")
    with pytest.raises(grt.InputError, match="fast_tokenizer_files"):
        with_template(tmp_path, None, {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]})


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ 1 / 0 }}", "division by zero"),
        ("{% if %}", "Expected an expression"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ('{0.__class__.__mro__}' | attr('format'))('') }}", "unsafe"),
        ("{{ namespace(__html__=1) }}", "private name"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for n in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "prints more than 4,194,304"),
        ("{{ ('x' * (messages | length * 10**9)) | length }}", "more than 512 MiB"),
        ("{% for n in range(99999) %}{% for m in range(99999) %}{% endfor %}{% endfor %}", "CPU time"),
        (NAMED[:1], 'called "default"'),
    ],
    ids=str,
)
def test_a_template_that_fails_or_exceeds_a_limit_is_refused(tmp_path, monkeypatch, template, cause):
    if cause == "CPU time":
        monkeypatch.setattr("grt.language.chat_template.MAX_CPU_SECONDS", 1)
    tokeniser = with_template(tmp_path, template)
    with pytest.raises(grt.InputError, match=f"unusable.*{cause}.*plain prompt"):
        tokeniser.encode("b")
    assert tokeniser.encode("b", chat=False) == [5]


def test_a_newline_before_an_invalid_character_does_not_lose_the_answer(tmp_path):
    tokens = [4, *byte_tokens(b"\n\xe2"), 5, *byte_tokens("é".encode()), 4, *byte_tokens(b"\xf0")]
    assert list(write_tokeniser(tmp_path).decode(tokens)) == ["a", "\ufffd\ufffdb", "é a", "\ufffd"]


def test_text_comes_before_the_next_token_is_asked_for(tmp_path):
    tokens = iter([4, 5, 4])
    assert (next(write_tokeniser(tmp_path).decode(tokens)), list(tokens)) == ("a", [5, 4])


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


@pytest.mark.parametrize(
    ("words", "decoders", "drawn"),
    [
        (WORDS, SENTENCEPIECE, [*range(6), *byte_tokens(b"\n \xc3\xa9\xe2\x82")]),
        ([*WORDS[:3], "Ġ", "Ġa", "Ċ", "Ã", "©", "â", "¤", "aÃ", "©â"], [BYTE_LEVEL], range(12)),
    ],
    ids=["byte fallback", "byte level"],
)
def test_the_stream_adds_up_to_the_whole_decoding(tmp_path, words, decoders, drawn):
    streaming = write_tokeniser(tmp_path, words, decoders)
    whole = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    whole = whole.compile() if hasattr(whole, "compile") else whole

    @settings(derandomize=True, database=None, deadline=None, max_examples=300)
    @given(st.lists(st.sampled_from(drawn), max_size=12))
    def check(tokens):
        assert "".join(streaming.decode(tokens)) == whole.decode(tokens, skip_special_tokens=True)

    check()


@pytest.mark.parametrize("named", [None, "LlamaTokenizerFast", "GPT2Tokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize(
    "family", ["mistral", "qwen2", "qwen3", "gemma3", "gemma3_text", "phi3", "gpt2", "gpt_neo"]
)
def test_each_family_has_the_default_special_tokens_that_transformers_gives_it(tmp_path, family, named):
    settings = {"tokenizer_class": named} if named else {}
    write_tokeniser(tmp_path, tokenizer_config=settings, config={"model_type": family})
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert TokeniserFiles(str(tmp_path)).added_tokens().texts_by_name() == oracle.special_tokens_map


@pytest.mark.parametrize(
    ("processor", "own", "wanted"),
    [("Gemma3Processor", None, "P"), ("Gemma3Processor", "T", "T"), (None, None, None)],
)
def test_gemma_falls_back_on_the_template_of_its_processor(tmp_path, processor, own, wanted):
    with_template(tmp_path, own, {"processor_class": processor}, chat_template={"chat_template": "P"})
    assert TokeniserFiles(str(tmp_path)).template() == wanted


def test_a_conversation_gives_the_prompt_that_transformers_does(tmp_path):
    template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}{{ m.name }}:{{ m.content }}{{ eos_token }}"
        "{% endfor %}{% if enable_thinking is defined %}?{% elif add_generation_prompt %}A:{% endif %}"
    )
    tokeniser = with_template(tmp_path, template, {"bos_token": "<s>", "eos_token": "</s>"})
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "é?", "name": "Ann"},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": "b"},
    ]
    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    wanted = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert tokeniser.encode_messages(messages) == wanted


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (None, [{"role": "user", "content": "b"}], "has no chat template"),
        ("T", [], "one or more messages"),
        ("T", "b", "one or more messages"),
        ("T", [{"role": "user", "content": "b"}, {"content": "b"}], "message 2 must have a role"),
        ("T", [{"role": "user", "content": None}], "'content' of message 1 must be text"),
        ("T", [{"role": "user", "content": "\ud800"}], "not valid text"),
    ],
    ids=ascii,
)
def test_a_conversation_that_cannot_be_encoded_is_refused(tmp_path, template, messages, cause):
    with pytest.raises(grt.InputError, match=cause):
        with_template(tmp_path, template).encode_messages(messages)
