"""Turns a prompt into tokens, and a stream of tokens into text."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import msgspec

from grt.errors import InputError
from grt.language.chat_template import MAX_CHARACTERS, ChatTemplate, UnusableTemplate
from grt.language.gguf_tokeniser import GgufTokeniser
from grt.language.hub import MISSING_EXTRA
from grt.language.packed_tokeniser import Embedding, TokeniserParts, one_line, unusable
from grt.language.tokeniser_files import TokeniserFiles
from grt.language.tokeniser_limits import require_within_limits

MAX_MESSAGES = 10_000

_REPLACEMENT_CHARACTER = "\ufffd"
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_LONG_TEXT = 4096  # From this many characters, other threads run while a text is encoded.
_MAX_PENDING_TOKENS = 1024  # Each new token decodes the pending ones again, so their number is bounded.


class PromptTooLong(InputError):
    """A text has too many characters to be worth encoding."""


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool


class _Definition(msgspec.Struct):
    """The parts of a tokenizer.json that are read here, and not only by the library."""

    model: _Model
    added_tokens: list[_AddedToken]
    padding: None = None
    truncation: None = None

    def tokens(self) -> Iterator[str]:
        yield from _vocabulary(self.model.vocab)
        yield from (token.content for token in self.added_tokens)


class Tokeniser:
    """A model's tokeniser and chat template. Several threads may use it at once.

    Args:
        source: A folder or a model's name on the hub. With `metadata`, it only names the file in errors.
        metadata: The keys and values of a GGUF file.
    """

    def __init__(self, source: str, metadata: Mapping[str, Any] | None = None) -> None:
        _library()
        files = TokeniserFiles(source) if metadata is None else GgufTokeniser(source, metadata)
        part = "tokenizer.json" if metadata is None else "tokeniser"
        with _reporting(
            lambda cause: InputError(f"the {part} of {source} is invalid ({cause}); download it again")
        ):
            self._load(source, _parts_of(files))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Returns the tokeniser that `pack` wrote. Raises InputError for any other data."""
        tokeniser = cls.__new__(cls)
        with _reporting(unusable):
            parts = TokeniserParts.unpack(data)
            _require_within_limits(parts)
            tokeniser._load("the model", parts)
        return tokeniser

    def pack(self, embedding: Embedding | None = None) -> bytes:
        """Returns all of the tokeniser as one file, which names no path. An encoder's has its `embedding`."""
        with _reporting(lambda cause: InputError(f"the tokeniser cannot be sealed ({cause}); use another")):
            _require_within_limits(self._parts)
            return msgspec.structs.replace(self._parts, embedding=embedding or self.embedding).pack()

    @property
    def embedding(self) -> Embedding | None:
        """How the model's results become vectors, if it was packed as an encoder's."""
        return self._parts.embedding

    @property
    def has_template(self) -> bool:
        """Whether the model has a chat template, which may still prove unusable."""
        return bool(self._template or self._parts.template_fault)

    @property
    def pad_token(self) -> int:
        """The token that fills a short text's row in a batch. Under a mask, any would do."""
        return self._pad_token

    def encode(self, text: str, chat: bool = True, context: int | None = None) -> list[int]:
        """Returns a prompt's tokens. With `chat`, it becomes a user message if the model has a template.

        A text that is far too long for a `context` of so many tokens is refused without being encoded.
        """
        if chat and self.has_template:
            return self.encode_messages([{"role": "user", "content": text}], context)
        self._require_short(len(text), context)
        return self._encode(_valid_text(text), add_special_tokens=True)

    def encode_messages(self, messages: Sequence[Mapping[str, str]], context: int | None = None) -> list[int]:
        """Returns the tokens of a conversation, up to where the assistant's next answer begins.

        Each message has a `role`, such as "system", "user" or "assistant", and a `content`.
        """
        text = self._render(messages)
        self._require_short(len(text), context)
        return self._encode(text, add_special_tokens=False)  # The template writes those it wants.

    def knows(self, token: object) -> bool:
        """Returns whether this is the id of one of its tokens."""
        return type(token) is int and token in self._known_ids

    def decoder(self) -> "TextDecoder":
        """Returns a decoder for one stream of tokens."""
        return TextDecoder(self)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields text as soon as no later token can change it. The pieces add up to the whole decoding."""
        decoder = self.decoder()
        yield from filter(None, map(decoder.add, tokens))
        if piece := decoder.finish():
            yield piece

    def _load(self, source: str, parts: TokeniserParts) -> None:
        definition = msgspec.json.decode(parts.definition, type=_Definition)
        loaded = _library().from_str(parts.definition.decode())
        if parts.splits_special_tokens:
            loaded.encode_special_tokens = True
        # From release 1 a tokeniser is compiled before use. transformers still requires an earlier one.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        self._source, self._parts = source, parts
        self._template = ChatTemplate(parts.template, parts.named_tokens) if parts.template else None
        vocabulary, added = _vocabulary(definition.model.vocab), definition.added_tokens
        self._added_texts = [token.content for token in added]
        self._known_ids = {*vocabulary.values(), *(token.id for token in added)}
        self._special_ids = {token.id for token in added if token.special}
        self._byte_ids = {token_id for text, token_id in vocabulary.items() if _BYTE_TOKEN.fullmatch(text)}
        ids = vocabulary | {token.content: token.id for token in added}
        self._pad_token = ids.get(parts.named_tokens.get("pad_token", ""), 0)
        self._longest_token = max(map(len, ids), default=0)

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        if self._parts.template_fault:
            raise UnusableTemplate(self._parts.template_fault)
        if not self._template:
            raise InputError(
                f"{self._source} has no chat template, so it cannot take messages; "
                "give it a plain prompt, or use a model that is tuned for chat"
            )
        conversation = valid_messages(messages)
        # A template may leave messages out, so only its result must fit the context.
        self._require_short(
            sum(len(name) + len(text) for each in conversation for name, text in each.items())
        )
        for message in conversation:
            for text in (*message, *message.values()):
                _valid_text(text)
            self._refuse_control_tokens(message["content"])
        return self._template.render(conversation)

    def _require_short(self, characters: int, context: int | None = None) -> None:
        # Some tokenisers drop white space, or make one token of any unknown word.
        most = min(context * max(self._longest_token, 64), MAX_CHARACTERS) if context else MAX_CHARACTERS
        if characters > most:
            raise PromptTooLong(
                f"the prompt has {characters:,} characters, and the model takes at most {most:,}; shorten it"
            )

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._encoding(text, add_special_tokens).ids)

    def _encoding(self, text: str, add_special_tokens: bool, pair: str | None = None) -> Any:
        text = " " * self._added_space(text) + text
        with _reporting(_failure):
            if pair is not None:
                return self._tokenizer.encode(text, pair, add_special_tokens=add_special_tokens)
            if len(text) >= _LONG_TEXT:  # Only for a batch does the library release Python's lock.
                return self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _added_space(self, text: str) -> int:
        # The library adds no space to a part that starts with one. That suits templates, which write the
        # space after a control token themselves, but a prompt's own first space would be lost.
        return int(self._parts.prefixes_space and text.startswith(" "))

    def _decode_after(self, context: list[int], tokens: list[int]) -> str:
        """Returns the text that `tokens` add to that of `context`."""
        if not tokens:
            return ""
        with _reporting(_failure):
            printed = self._tokenizer.decode(context) if context else ""
            return str(self._tokenizer.decode(context + tokens)[len(printed) :])

    def _refuse_control_tokens(self, message: str) -> None:
        """Refuses a message with an added token if transformers might encode that token as ordinary text."""
        if not self._parts.refuses_control_tokens:
            return
        for text in self._added_texts:
            if text in message:
                raise InputError(
                    f"the prompt contains the token {text!r}, and the tokeniser's sanitize_control_tokens "
                    "is not supported; remove that text from the prompt"
                )


class TextDecoder:
    """Turns one stream of tokens into pieces of text that add up to its whole decoding.

    The library's own stream is not used, because it raises an error when a run of byte tokens is not
    valid UTF-8, and drops an incomplete character at the end.
    """

    def __init__(self, tokeniser: Tokeniser) -> None:
        self._tokeniser = tokeniser
        self._context: list[int] = []  # These are printed already, but a token's spacing depends on them.
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Takes the next token, and returns the new text that no later one can change, which may be none."""
        tokeniser = self._tokeniser
        if not (isinstance(token, int) and 0 <= token < 1 << 32):
            raise InputError(f"the model gave {token!r}, which is not a token; open its results with -o")
        if token in tokeniser._special_ids:
            return ""
        if token not in tokeniser._known_ids:
            # The library would skip an unknown token, and so hide that this is the wrong tokeniser.
            return self.finish() + _REPLACEMENT_CHARACTER
        self._pending.append(token)
        piece = tokeniser._decode_after(self._context, self._pending)
        # A run of byte tokens is decoded as a whole, so one invalid byte changes all of its text.
        may_change = token in tokeniser._byte_ids or piece.endswith(_REPLACEMENT_CHARACTER)
        if may_change and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        self._context, self._pending = self._pending, []
        return piece

    def finish(self) -> str:
        """Returns the text that has been held back."""
        piece = self._tokeniser._decode_after(self._context, self._pending)
        if self._pending:
            self._context, self._pending = self._pending, []
        return piece


def _library() -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise InputError(MISSING_EXTRA) from None
    return Tokenizer


@contextlib.contextmanager
def _reporting(error_for: Callable[[str], InputError]) -> Iterator[None]:
    """Reports the library's failures. It has no exception type of its own, and a panic is no `Exception`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise error_for(one_line(str(error))) from None


def _failure(cause: str) -> InputError:
    return InputError(f"the model's tokeniser failed ({cause}); change the text, or use another model")


def _require_within_limits(parts: TokeniserParts) -> None:
    require_within_limits(parts.definition, msgspec.json.decode(parts.definition, type=_Definition).tokens())


def _parts_of(files: TokeniserFiles | GgufTokeniser) -> TokeniserParts:
    declared = files.added_tokens()
    added = declared.to_json(_vocabulary(files.definition["model"]["vocab"]))
    # A prompt is never padded, and one that is too long is refused rather than truncated.
    definition = files.definition | {"padding": None, "truncation": None, "added_tokens": added}
    try:
        template, fault = files.template(), ""
    except UnusableTemplate as error:
        template, fault = None, error.cause
    return TokeniserParts(
        json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode(),
        declared.texts_by_name(),
        template,
        fault,
        files.prefixes_space,
        splits_special_tokens=bool(files.settings.get("split_special_tokens")),
        refuses_control_tokens=bool(files.settings.get("sanitize_control_tokens")),
    )


def _valid_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise InputError(
            "the prompt is not valid text, as it has a lone surrogate; send it as UTF-8"
        ) from None
    return text


def valid_messages(messages: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Returns the messages as dicts. A template would print a missing or mistyped field without a word."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError("a conversation must be a list of one or more messages")
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"a conversation may have {MAX_MESSAGES:,} messages; leave out the oldest")
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, Mapping) and "role" in message and "content" in message):
            raise InputError(f"message {number} must have a role and a content")
        for name, value in message.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise InputError(f"the {name!r:.60} of message {number} must be text")
    return [dict(message) for message in messages]


def _vocabulary(entries: dict[str, int] | list[tuple[str, float]]) -> dict[str, int]:
    """Returns the ids of the tokens in the `vocab` of a tokenizer.json."""
    if isinstance(entries, dict):
        return entries
    # A Unigram model lists its tokens in order, each with a score.
    return {text: token_id for token_id, (text, _score) in enumerate(entries)}
