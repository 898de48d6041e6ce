"""Restates the tokeniser in a GGUF file's metadata as the definition that a tokenizer.json would hold."""

import math
import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from grt.errors import InputError
from grt.language.added_tokens import AddedTokens, JsonObject, Token
from grt.language.chat_template import default_template
from grt.language.pre_tokenisers import PRE_TOKENISERS

MAX_PIECE_LENGTH = 1024  # The time to find a SentencePiece token's merges grows with its length squared.

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"  # SentencePiece writes this for a space.
_ID_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # The format spells it so.
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_NO_TOKEN = (-1, (1 << 32) - 1)
# Converters pad the vocabulary to the size of the embedding, and older ones did not mark that as unused.
_PADDING = re.compile(r"\[PAD\d+\]")
_PHI3_NAME = re.compile("phi-?3", re.IGNORECASE)
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_OTHER_SOURCE = "name the original model instead, as hf:NAME"
_KIND_NAMES = {str: "text", int: "an integer", float: "a number", bool: "true or false"}


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_MATCHED_WHOLE = frozenset((_Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED))


class GgufTokeniser:
    """The tokeniser of one GGUF file, with the members of `TokeniserFiles`. `source` names it in errors."""

    def __init__(self, source: str, metadata: Mapping[str, Any]) -> None:
        self._source = source
        self._metadata = metadata
        self.settings: JsonObject = {}
        self.prefixes_space = False

        model = self._value("model", str, "none")
        if model in ("none", "no_vocab"):
            raise InputError(f"{source} holds no tokeniser; {_OTHER_SOURCE}")
        if model not in ("gpt2", "llama"):
            raise InputError(
                f"the tokeniser {model!r:.60} of {source} is not supported, only gpt2 and llama; "
                f"{_OTHER_SOURCE}"
            )
        self._tokens: Sequence[str] = self._array("tokens", str)
        self._types: Sequence[int] = self._per_token("token_type", int)
        if unknown := set(self._types) - set(_Type):
            raise self._invalid("token_type", f"has the unknown type {min(unknown)}")
        self._vocabulary = self._read_vocabulary()
        self._named = self._read_named_tokens(_SENTENCEPIECE_IDS if model == "llama" else {})
        self.definition = self._sentencepiece() if model == "llama" else self._byte_level()

    def added_tokens(self) -> AddedTokens:
        """Returns the tokens that are matched whole."""
        return AddedTokens(self.definition, self._named, {}, {}, {})

    def template(self) -> str | None:
        """Returns the default chat template, or None if the model has no template."""
        template = self._metadata.get("tokenizer.chat_template")
        # The default template always has the key above, and this one lists only the others.
        has_only_others = template is None and self._metadata.get("tokenizer.chat_templates")
        return default_template({} if has_only_others else template)

    def _byte_level(self) -> JsonObject:
        name = self._value("pre", str, "default")
        if name == "default":
            raise InputError(
                f"{self._source} does not say how its tokeniser splits text ({_PREFIX}pre); "
                f"convert the model again with a recent llama.cpp, or {_OTHER_SOURCE}"
            )
        if name not in PRE_TOKENISERS:
            raise InputError(
                f"the pre-tokeniser {name!r:.60} of {self._source} is not supported, only "
                f"{', '.join(sorted(PRE_TOKENISERS))}; {_OTHER_SOURCE}"
            )
        if self._value("add_space_prefix", bool, False):
            raise InputError(
                f"add_space_prefix is not supported in the gpt2 tokeniser of {self._source}; {_OTHER_SOURCE}"
            )
        rules = PRE_TOKENISERS[name]
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in rules.patterns
        ]
        return {
            "added_tokens": self._whole_tokens(strip_spaces=False),
            "normalizer": {"type": "NFC"} if rules.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
            "model": self._model(self._read_merges(), ignore_merges=rules.keeps_known_words),
            "post_processor": self._post_processor(rules.adds_bos),
            "decoder": _BYTE_LEVEL,
        }

    def _sentencepiece(self) -> JsonObject:
        self.prefixes_space = self._value("add_space_prefix", bool, True)
        scheme = "always" if self.prefixes_space else "never"
        marker = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
        decoders: list[JsonObject] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self.prefixes_space:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        # The format has no flags for tokens, so Phi-3's, which swallow the space after them, go by its name.
        names = (self._metadata.get(key) for key in ("general.architecture", "general.name"))
        is_phi3 = any(isinstance(name, str) and _PHI3_NAME.search(name) for name in names)
        merges = _merges_by_score(self._read_scores())
        unknown = self._named.get("unk_token")
        return {
            "added_tokens": self._whole_tokens(strip_spaces=is_phi3),
            "pre_tokenizer": marker,
            "model": self._model(merges, byte_fallback=True, fuse_unk=True, unk_token=unknown),
            "post_processor": self._post_processor(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _model(self, merges: Sequence[Sequence[str]], **options: object) -> JsonObject:
        return {"type": "BPE", "vocab": self._vocabulary, "merges": merges, **options}

    def _whole_tokens(self, strip_spaces: bool) -> list[JsonObject]:
        return [
            Token(
                text,
                special=self._types[token_id] != _Type.USER_DEFINED,
                normalized=False,
                rstrip=strip_spaces and text not in _PHI3_KEEPS_SPACE_AFTER,
            ).to_json(token_id)
            for text, token_id in self._vocabulary.items()
            if self._types[token_id] in _MATCHED_WHOLE
        ]

    def _post_processor(self, adds_bos: bool) -> JsonObject:
        """Returns the step that surrounds a raw prompt. A chat template writes these tokens itself."""
        ends = {}
        for name, default in (("bos_token", adds_bos), ("eos_token", False)):
            if self._value(f"add_{name}", bool, default):
                if name not in self._named:
                    raise self._invalid(_ID_KEYS[name], "names no token, though every prompt must have one")
                text = self._named[name]
                ends[name] = {"id": name, "ids": [self._vocabulary[text]], "tokens": [text]}
        steps = [
            {"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}}
            for name in ("bos_token", "A", "eos_token")
            if name == "A" or name in ends
        ]
        pair = [*steps, {"Sequence": {"id": "B", "type_id": 1}}]  # The library requires it.
        return {"type": "TemplateProcessing", "single": steps, "pair": pair, "special_tokens": ends}

    def _read_vocabulary(self) -> dict[str, int]:
        """Returns the ids of the tokens that are in use."""
        vocabulary: dict[str, int] = {}
        unused = _Type.UNUSED
        for token_id, (text, kind) in enumerate(zip(self._tokens, self._types, strict=True)):
            if not text or kind == unused or (text[0] == "[" and _PADDING.fullmatch(text)):
                continue
            if vocabulary.setdefault(text, token_id) != token_id:
                raise self._invalid("tokens", f"has {text!r:.60} twice")
        if not vocabulary:
            raise self._invalid("tokens", "has no token that is in use")
        return vocabulary

    def _read_named_tokens(self, defaults: Mapping[str, int]) -> dict[str, str]:
        named = {}
        for name, key in _ID_KEYS.items():
            token_id = self._value(key, int, defaults.get(name, -1))
            if token_id in _NO_TOKEN:
                continue
            if not 0 <= token_id < len(self._tokens):
                raise self._invalid(key, f"is {token_id}, but there are {len(self._tokens)} tokens")
            if self._vocabulary.get(self._tokens[token_id]) == token_id:
                named[name] = self._tokens[token_id]
        return named

    def _read_merges(self) -> list[tuple[str, str]]:
        vocabulary = self._vocabulary
        merges = []
        for merge in self._array("merges", str):
            left, _, right = merge.partition(" ")
            if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
                raise self._invalid("merges", f"has {merge!r:.60}, which is not two tokens that form a third")
            merges.append((left, right))
        return merges

    def _read_scores(self) -> dict[str, float]:
        """Returns the score of each ordinary SentencePiece token, in the order of their ids."""
        scores = self._per_token("scores", float)
        if any(map(math.isnan, scores)):
            raise self._invalid("scores", "has a score that is not a number")
        normal = _Type.NORMAL
        pieces = {text: scores[n] for text, n in self._vocabulary.items() if self._types[n] == normal}
        if max(map(len, pieces), default=0) > MAX_PIECE_LENGTH:
            raise self._invalid("tokens", f"has a token of more than {MAX_PIECE_LENGTH} characters")
        if len(set(pieces.values())) == 1:
            # A model converted without its tokenizer.model has one score throughout. SentencePiece numbers
            # tokens by falling score, except that Llama and Mistral give runs of spaces the lowest.
            return {text: -rank if text.strip(_SPACE) else -math.inf for rank, text in enumerate(pieces)}
        return pieces

    def _value(self, key: str, kind: type, default: Any) -> Any:
        value = self._metadata.get(_PREFIX + key, default)
        if type(value) is not kind:
            raise self._invalid(key, f"must be {_KIND_NAMES[kind]}")
        return value

    def _array(self, key: str, kind: type) -> Sequence[Any]:
        values = self._metadata.get(_PREFIX + key)
        if values is None:
            raise self._invalid(key, "is missing")
        if not isinstance(values, list | tuple) or set(map(type, values)) - {kind}:
            raise self._invalid(key, f"must be an array in which each item is {_KIND_NAMES[kind]}")
        return values

    def _per_token(self, key: str, kind: type) -> Sequence[Any]:
        values = self._array(key, kind)
        if len(values) != len(self._tokens):
            raise self._invalid(key, f"has {len(values)} items for {len(self._tokens)} tokens")
        return values

    def _invalid(self, key: str, fault: str) -> InputError:
        return InputError(
            f"the tokeniser of {self._source} is invalid ({_PREFIX}{key} {fault}); "
            "download or convert the model again"
        )


def _merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Returns merges in an order that has SentencePiece's effect.

    SentencePiece joins the two neighbours that form the token with the best score, and among equals the
    leftmost. The leftmost token has then grown first, so among equals the longer left part goes first.
    """
    merges = [
        (-score, -cut, left, right)
        for text, score in scores.items()
        for cut in range(1, len(text))
        if (left := text[:cut]) in scores and (right := text[cut:]) in scores
    ]
    merges.sort()
    return [(left, right) for _, _, left, right in merges]
