"""Turns a prompt into tokens, and a stream of tokens into text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from grt.errors import InputError
from grt.language import chat_template
from grt.language.gguf_tokeniser import GgufTokeniser
from grt.language.hub import MISSING_EXTRA
from grt.language.tokeniser_files import TokeniserFiles

_REPLACEMENT_CHARACTER = "\ufffd"
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_MAX_PENDING_TOKENS = 1024  # Each new token decodes the pending ones again, so their number is bounded.


class Tokeniser:
    """A model's tokeniser and chat template.

    Args:
        source: A folder or a model's name on the hub. With `metadata`, it only names the file in errors.
        metadata: The keys and values of a GGUF file.
    """

    def __init__(self, source: str, metadata: Mapping[str, Any] | None = None) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise InputError(MISSING_EXTRA) from None
        self._source = source
        self._files = files = TokeniserFiles(source) if metadata is None else GgufTokeniser(source, metadata)
        declared = files.added_tokens()
        try:
            vocabulary = _vocabulary(files.definition)
            added = declared.to_json(vocabulary)
            # A prompt is never padded, and one that is too long is refused rather than truncated.
            definition = files.definition | {"padding": None, "truncation": None, "added_tokens": added}
            loaded: Any = Tokenizer.from_str(json.dumps(definition))
            if files.settings.get("split_special_tokens"):
                loaded.encode_special_tokens = True
            # From release 1 a tokeniser is compiled before use. transformers still requires an earlier one.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except MemoryError:
            raise
        except Exception as error:  # The library has no exception type of its own.
            part = "tokenizer.json" if metadata is None else "tokeniser"
            raise InputError(f"the {part} of {source} is invalid ({error}); download it again") from None
        self._named_tokens = declared.texts_by_name()
        self._added_texts = [token["content"] for token in added]
        self._known_ids = {*vocabulary.values(), *(token["id"] for token in added)}
        self._special_ids = {token["id"] for token in added if token["special"]}
        self._byte_ids = {token_id for text, token_id in vocabulary.items() if _BYTE_TOKEN.fullmatch(text)}

    def encode(self, text: str, chat: bool = True) -> list[int]:
        """Returns a prompt's tokens. With `chat`, it becomes a user message if the model has a template."""
        if chat and self._files.template() is not None:
            return self.encode_messages([{"role": "user", "content": text}])
        return self._encode(_valid_text(text), add_special_tokens=True)

    def encode_messages(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Returns the tokens of a conversation, up to where the assistant's next answer begins.

        Each message has a `role`, such as "system", "user" or "assistant", and a `content`.
        """
        template = self._files.template()
        if template is None:
            raise InputError(
                f"{self._source} has no chat template, so it cannot take messages; "
                "give it a plain prompt, or use a model that is tuned for chat"
            )
        conversation = _valid_messages(messages)
        for message in conversation:
            self._refuse_control_tokens(message["content"])
        text = chat_template.render(template, conversation, self._named_tokens)
        return self._encode(text, add_special_tokens=False)  # The template writes those it wants.

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields text as soon as no later token can change it. The pieces add up to the whole decoding.

        The library's own stream is not used, because it raises an error when a run of byte tokens is not
        valid UTF-8, and drops an incomplete character at the end.
        """
        context: list[int] = []  # These are printed already, but a token's spacing depends on them.
        pending: list[int] = []
        for token in tokens:
            if not (isinstance(token, int) and 0 <= token < 1 << 32):
                raise InputError(f"the model gave {token!r}, which is not a token; open its results with -o")
            if token in self._special_ids:
                continue
            if token in self._known_ids:
                pending.append(token)
                piece = self._decode_after(context, pending)
                # A run of byte tokens is decoded as a whole, so one invalid byte changes all of its text.
                may_change = token in self._byte_ids or piece.endswith(_REPLACEMENT_CHARACTER)
                if may_change and len(pending) < _MAX_PENDING_TOKENS:
                    continue
            else:
                # The library would skip an unknown token, and so hide that this is the wrong tokeniser.
                piece = self._decode_after(context, pending) + _REPLACEMENT_CHARACTER
            if pending:
                context, pending = pending, []
            if piece:
                yield piece
        if piece := self._decode_after(context, pending):
            yield piece

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The library adds no space to a part that starts with one. That suits templates, which write the
        # space after a control token themselves, but a prompt's own first space would be lost.
        if self._files.prefixes_space and text.startswith(" "):
            text = " " + text
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _decode_after(self, context: list[int], tokens: list[int]) -> str:
        """Returns the text that `tokens` add to that of `context`."""
        if not tokens:
            return ""
        printed = self._tokenizer.decode(context) if context else ""
        return str(self._tokenizer.decode(context + tokens)[len(printed) :])

    def _refuse_control_tokens(self, message: str) -> None:
        """Refuses a message with an added token if transformers might encode that token as ordinary text."""
        if not self._files.settings.get("sanitize_control_tokens"):
            return
        for text in self._added_texts:
            if text in message:
                raise InputError(
                    f"the prompt contains the token {text!r}, and the tokeniser's sanitize_control_tokens "
                    "is not supported; remove that text from the prompt"
                )


def _valid_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise InputError("the prompt is not valid text; check the terminal's encoding") from None
    return text


def _valid_messages(messages: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Returns the messages as dicts. A template would print a missing or mistyped field without a word."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError("a conversation must be a list of one or more messages")
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, Mapping) and "role" in message and "content" in message):
            raise InputError(f"message {number} must have a role and a content")
        for name, value in message.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise InputError(f"the {name!r:.60} of message {number} must be text")
            _valid_text(value)
    return [dict(message) for message in messages]


def _vocabulary(definition: dict[str, Any]) -> dict[str, int]:
    """Returns the ids of the tokens in a tokenizer.json, without its added tokens."""
    entries = definition["model"]["vocab"]
    if isinstance(entries, dict):
        return entries
    # A Unigram model lists its tokens in order, each with a score.
    return {text: token_id for token_id, (text, _score) in enumerate(entries)}
