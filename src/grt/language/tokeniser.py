"""From a prompt to tokens, and from a stream of tokens to text."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from grt.errors import InputError
from grt.language import chat_template
from grt.language.hub import EXTRA
from grt.language.tokeniser_files import TokeniserFiles

_BROKEN = "\ufffd"
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_MAX_HELD_TOKENS = 1024  # each new token decodes the held ones again
_PLAIN_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


class Tokeniser:
    def __init__(self, source: str) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise InputError(EXTRA) from None
        self._files = files = TokeniserFiles(source)
        self._special_tokens = files.special_tokens()
        try:
            vocabulary = _vocabulary(files.definition)
            added = self._added_tokens(vocabulary)
            # A prompt is never padded, and one that is too long is refused and not cut.
            plain = files.definition | {"padding": None, "truncation": None, "added_tokens": added}
            loaded: Any = Tokenizer.from_str(json.dumps(plain))
            if files.settings.get("split_special_tokens"):
                loaded.encode_special_tokens = True
            # From release 1 a tokeniser is compiled before use. transformers still requires an earlier one.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library has no type of its own
            raise InputError(
                f"the tokenizer.json of {source} is unusable ({error}); get a fresh one"
            ) from None
        self._known = {*vocabulary.values(), *(token["id"] for token in added)}
        self._silent = {token["id"] for token in added if token["special"]}
        self._bytes = {number for text, number in vocabulary.items() if _BYTE_TOKEN.fullmatch(text)}

    def encode(self, text: str, chat: bool = True) -> list[int]:
        """With `chat`, as a user's turn, if the model has a template for that."""
        try:
            text.encode()
        except UnicodeError:
            raise InputError("the prompt is not valid text; check the terminal's encoding") from None
        template = self._files.template() if chat else None
        if template is not None:
            text = chat_template.render(template, [{"role": "user", "content": text}], self._special_tokens)
        return list(self._tokenizer.encode(text, add_special_tokens=template is None).ids)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields text as soon as no later token can change it. The pieces add up to the whole decoding.

        The library's own stream raises when a run of byte tokens turns out to be broken, and drops a
        broken character at the end.
        """
        before: list[int] = []  # already given, but a token's spacing depends on whether it is the first
        held: list[int] = []
        for token in tokens:
            if not (isinstance(token, int) and 0 <= token < 1 << 32):
                raise InputError(f"the model gave {token!r}, which is no token; open its results with -o")
            if token in self._silent:
                continue
            if token in self._known:
                held.append(token)
                piece = self._continuation(before, held)
                # A run of byte tokens is decoded as one, so a broken character spoils all of it.
                if (token in self._bytes or piece.endswith(_BROKEN)) and len(held) < _MAX_HELD_TOKENS:
                    continue
            else:
                # The library would pass over a token that it lacks, and so hide a wrong tokeniser.
                piece = self._continuation(before, held) + _BROKEN
            before, held = held or before, []
            if piece:
                yield piece
        if piece := self._continuation(before, held):
            yield piece

    def _continuation(self, before: list[int], tokens: list[int]) -> str:
        given = self._tokenizer.decode(before) if before else ""
        return str(self._tokenizer.decode(before + tokens)[len(given) :]) if tokens else ""

    def _added_tokens(self, vocabulary: dict[str, int]) -> list[dict[str, Any]]:
        """The tokens that are matched whole. The settings may name more than tokenizer.json does."""
        added = {token["content"]: token for token in self._files.definition.get("added_tokens", [])}
        for number, token in self._files.settings.get("added_tokens_decoder", {}).items():
            flags = {flag: token.get(flag, False) for flag in _PLAIN_FLAGS}
            added[token["content"]] = {"id": int(number), "content": token["content"], **flags}
        for text in (*self._special_tokens.values(), *self._files.unnamed_special_tokens()):
            if text in vocabulary and text not in added:
                added[text] = {"id": vocabulary[text], "content": text, **_PLAIN_FLAGS, "special": True}
        return sorted(added.values(), key=lambda token: token["id"])


def _vocabulary(definition: dict[str, Any]) -> dict[str, int]:
    words = definition["model"]["vocab"]
    # A Unigram model lists its words in order, each with a score.
    return words if isinstance(words, dict) else {word: number for number, (word, _) in enumerate(words)}
