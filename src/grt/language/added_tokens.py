"""Works out a tokeniser's special and added tokens, which are matched whole before other text is split.

Up to four files declare them, in several generations of format. Their order and precedence decide the ids,
and are those of transformers.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
_EXTRA = "extra_special_tokens"
_EXTRA_OLD_NAME = "additional_special_tokens"
_MODEL_SPECIFIC = "model_specific_special_tokens"

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Token:
    """A token's text, and the flags that say how it is matched and whether decoding prints it."""

    content: str
    special: bool = False
    normalized: bool | None = None  # None means that it is normalised unless it is special
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    @classmethod
    def parse(cls, value: object) -> "Token":
        """Reads a string, which is a special token, or an object with flags. Raises ValueError."""
        if isinstance(value, Token):
            return value
        if isinstance(value, str):
            return cls(value, special=True)
        if not (isinstance(value, dict) and isinstance(value.get("content"), str)):
            raise ValueError(f"a token must be a string or an object with `content`, not {value!r:.60}")
        flags = {flag: value[flag] for flag in _FLAGS if flag in value}
        if not all(isinstance(setting, bool) for setting in flags.values()):
            raise ValueError(f"the flags of the token {value['content']!r:.60} must be true or false")
        return cls(value["content"], **flags)

    def to_json(self, token_id: int) -> JsonObject:
        """Returns the token as an entry of `added_tokens` in tokenizer.json."""
        normalized = not self.special if self.normalized is None else self.normalized
        return {**vars(self), "id": token_id, "normalized": normalized}


class AddedTokens:
    """The tokens that a model's files declare. A malformed declaration raises ValueError.

    Args:
        definition: The contents of tokenizer.json.
        config: The contents of tokenizer_config.json.
        special_tokens_map: The contents of special_tokens_map.json, if that file applies.
        ids_by_text: The contents of added_tokens.json, if that file applies.
        defaults: The named tokens that this class of tokeniser has unless the files say otherwise.
    """

    def __init__(
        self,
        definition: JsonObject,
        config: JsonObject,
        special_tokens_map: JsonObject,
        ids_by_text: JsonObject,
        defaults: Mapping[str, str],
    ) -> None:
        settings = _merge_settings(config, special_tokens_map)
        entries = _expect(list, definition, "added_tokens")
        self._defined = [Token.parse(entry) for entry in entries]

        if "added_tokens_decoder" in config:
            decoder = _expect(dict, config, "added_tokens_decoder")
            by_id = {int(token_id): Token.parse(entry) for token_id, entry in decoder.items()}
        else:
            by_id = _parse_added_tokens_file(ids_by_text, settings)
            # A standard token that added_tokens.json lists takes its flags from there.
            listed = {token.content: token for token in by_id.values()}
            for name in _STANDARD_NAMES:
                if settings.get(name) is not None:
                    token = Token.parse(settings[name])
                    settings[name] = listed.get(token.content, token)
            by_id |= {_token_id(entry.get("id")): Token.parse(entry) for entry in entries}
        self._numbered = [by_id[token_id] for token_id in sorted(by_id)]

        if "pad_token" in (padding := _expect(dict, definition, "padding")):
            defaults = {**defaults, "pad_token": padding["pad_token"]}
        self._named = _named_tokens({**defaults, **settings})
        unnamed = _expect(list, settings, _EXTRA if _EXTRA in settings else _EXTRA_OLD_NAME)
        self._unnamed = [Token.parse(value) for value in unnamed]

    def texts_by_name(self) -> dict[str, str]:
        """Returns the texts of the named special tokens, such as `bos_token`, for a chat template."""
        return {name: token.content for name, token in self._named.items()}

    def to_json(self, vocabulary: Mapping[str, int]) -> list[JsonObject]:
        """Returns all the tokens, in the form of `added_tokens` in tokenizer.json.

        A token that the vocabulary lacks gets the next free id, whichever id its file gives it.
        """
        entries: dict[str, JsonObject] = {}
        next_id = len(vocabulary)
        for token in (*self._defined, *self._additions()):
            if earlier := entries.get(token.content):
                # A later declaration replaces the flags, but a special token stays special.
                entry = token.to_json(earlier["id"])
                entry["special"] = token.special or earlier["special"]
                entries[token.content] = entry
            elif token.content:
                token_id = vocabulary.get(token.content, next_id)
                next_id = max(next_id, token_id + 1)
                entries[token.content] = token.to_json(token_id)
        return sorted(entries.values(), key=lambda entry: entry["id"])

    def _additions(self) -> Iterable[Token]:
        """Yields the tokens that add to those of tokenizer.json, or replace their flags, in order."""
        declared = {token.content for token in (*self._defined, *self._numbered)}
        others = [token for token in (*self._named.values(), *self._unnamed) if token.content not in declared]
        named = set(self.texts_by_name().values())
        for token in (*self._numbered, *dict.fromkeys(others)):
            yield replace(token, special=True) if token.content in named else token


def _merge_settings(config: JsonObject, special_tokens_map: JsonObject) -> JsonObject:
    """Returns the settings of tokenizer_config.json, overridden by those of special_tokens_map.json."""
    settings = dict(config)
    if _EXTRA_OLD_NAME in settings and not settings.get(_EXTRA):
        settings[_EXTRA] = settings.pop(_EXTRA_OLD_NAME)

    model_specific = {
        name: settings.pop(name)
        for name, value in config.items()
        if _is_custom_name(name) and isinstance(value, str)
    }
    if isinstance(settings.get(_EXTRA), dict):
        model_specific |= settings.pop(_EXTRA)
    if model_specific:
        settings[_MODEL_SPECIFIC] = model_specific

    for name, value in special_tokens_map.items():
        if name != _EXTRA:
            settings[name] = _as_special(value)
        elif isinstance(value, dict):
            settings[_MODEL_SPECIFIC] = _expect(dict, settings, _MODEL_SPECIFIC) | value
            settings.pop(_EXTRA, None)
        elif isinstance(value, list):
            settings[_EXTRA] = [*_expect(list, settings, _EXTRA), *map(_as_special, value)]
        else:
            settings[_EXTRA] = value
    return settings


def _as_special(value: object) -> object:
    """Turns an object from special_tokens_map.json into a special token, and returns other values as is."""
    return Token.parse(value | {"special": True}) if isinstance(value, dict) else value


def _is_custom_name(name: str) -> bool:
    return name.endswith("_token") and name not in _STANDARD_NAMES


def _named_tokens(settings: JsonObject) -> dict[str, Token]:
    """Returns the special tokens that have names, the standard ones first. A null token is left out."""
    values = {name: settings.get(name) for name in _STANDARD_NAMES}
    for name, value in settings.items():
        # A setting such as `add_bos_token: true` has a token's name, but is not a token.
        is_token_object = isinstance(value, dict) and value.get("__type") == "AddedToken"
        if _is_custom_name(name) and (is_token_object or isinstance(value, str | Token)):
            values[name] = value
    values |= _expect(dict, settings, _MODEL_SPECIFIC)
    return {name: Token.parse(value) for name, value in values.items() if value is not None}


def _parse_added_tokens_file(ids_by_text: JsonObject, settings: JsonObject) -> dict[int, Token]:
    """Returns the tokens of added_tokens.json by id. That file has no flags, so the settings supply them."""
    values = [*map(settings.get, _STANDARD_NAMES), *_expect(list, settings, _EXTRA)]
    # At this point transformers overlooks a token that tokenizer_config.json writes as an object.
    special = {Token.parse(value).content for value in values if isinstance(value, str | Token)}
    return {
        _token_id(token_id): Token(text, special=text in special, normalized=text not in special)
        for text, token_id in ids_by_text.items()
    }


def _token_id(value: object) -> int:
    if not isinstance(value, int):
        raise ValueError(f"a token's id must be an integer, not {value!r:.60}")
    return value


def _expect(kind: type, settings: JsonObject, name: str) -> Any:
    """Returns a setting that must be a list or a dict, or an empty one if it is absent or null."""
    value = settings.get(name)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a JSON {'array' if kind is list else 'object'}")
    return value
