"""The proxy's reading of requests, and its making of text from tokens."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from grt.hosted.proxy import bodies
from grt.hosted.proxy.answer_text import AnswerText
from grt.hosted.proxy.errors import ApiError, as_api_error
from grt.language.tokeniser import Tokeniser

PIECES = ["a", "b", "ab", "bba", "▁a", *(f"<0x{byte:02X}>" for byte in "€".encode())]
EURO = [5, 6, 7]
QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def tokeniser(tmp_path_factory):
    """As Llama's, it drops a text's first space, and spells rare characters in bytes."""
    made = Tokenizer(models.BPE({piece: n for n, piece in enumerate(PIECES)}, [], byte_fallback=True))
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    made.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("tokeniser")
    made.save(str(folder / "tokenizer.json"))
    return Tokeniser(str(folder))


@QUICK
@given(
    bursts=st.lists(st.lists(st.integers(0, 3), max_size=4), max_size=6),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_the_text_ends_at_the_first_stop_however_the_tokens_come(tokeniser, bursts, stops):
    pieces = [PIECES[token] for burst in bursts for token in burst]
    whole = "".join(pieces)
    end = next((end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))), None)
    text = AnswerText(tokeniser, (), stops)
    shown = "".join(map(text.add, bursts)) + text.finish()
    if end is None:
        assert (shown, text.tokens, text.stopped) == (whole, len(pieces), False)
    else:
        longest = max(len(stop) for stop in stops if whole[:end].endswith(stop))
        count = next(count for count in range(len(pieces) + 1) if len("".join(pieces[:count])) >= end)
        assert (shown, text.tokens, text.stopped) == (whole[: end - longest], count, True)


def test_only_what_may_start_a_stop_is_held_back(tokeniser):
    text = AnswerText(tokeniser, (), ["abb", "€"])
    assert [text.add(tokens) for tokens in ([1, 0], [1], [0], EURO)] == ["b", "", "ab", ""]
    assert (text.finish(), text.stopped) == ("a", True)


@pytest.mark.parametrize(
    ("prompt", "tokens", "expected"), [((), [4], "a"), ([0], [4], " a"), (EURO * 3, [*EURO, 4], "€ a")]
)
def test_a_completion_continues_its_prompt(tokeniser, prompt, tokens, expected):
    text = AnswerText(tokeniser, (), [], prompt)
    assert text.add(tokens) + text.finish() == expected


KINDS = (bodies.ChatBody, bodies.CompletionBody, bodies.EmbeddingBody)
NAMES = st.sampled_from(sorted({name for kind in KINDS for name in kind.__struct_fields__}))
LEAVES = st.sampled_from([None, True, 0, 1, -1, 0.5, 1e308, 10**400, "", "text", "user", [], {}, [[1]]])
ITEMS = LEAVES | st.dictionaries(st.sampled_from(["role", "content", "type", "name"]), LEAVES, max_size=2)
VALUES = ITEMS | st.lists(ITEMS, max_size=2)


@QUICK
@given(fields=st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_body_is_read_or_refused(fields):
    least = ({"messages": [{"role": "user", "content": ""}]}, {"prompt": "a"}, {"input": "a"})
    for kind, needed in zip(KINDS, least, strict=True):
        with contextlib.suppress(ApiError):
            body = bodies.parse(json.dumps(needed | fields).encode(), kind)
            for method in ("samplings", "stops", "conversation", "prompts", "inputs"):
                getattr(body, method, list)()


def test_a_bug_is_reported_without_its_message(capsys):
    error = as_api_error(KeyError("a private word"))
    printed = capsys.readouterr().err
    assert error.status == 500 and "KeyError" in printed and "private" not in f"{printed} {error.body()}"
