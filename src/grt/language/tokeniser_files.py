"""What a model's files say about its special tokens and its chat template, read as transformers does."""

import json
from pathlib import Path
from typing import Any

from grt.errors import InputError
from grt.files import read_file
from grt.language.chat_template import unusable
from grt.language.hub import Find, fetch

MAX_SETTINGS_SIZE = 16 << 20

_TEMPLATES = ("additional_chat_templates/default.jinja", "chat_template.jinja")  # the first found is used
_OPTIONAL = ("config.json", "tokenizer_config.json", "special_tokens_map.json", *_TEMPLATES)
# The special tokens that a class of tokeniser has when the files do not mention them.
_USUAL_TOKENS = {
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}


class TokeniserFiles:
    def __init__(self, source: str) -> None:
        def gather(find: Find) -> None:
            for name in _OPTIONAL:
                find(name)
            if not find("tokenizer.json"):
                raise InputError(f"found no tokenizer.json for {source!r}; check the name")

        self._folder = fetch(source, gather)
        self.definition = _read_object(self._folder / "tokenizer.json", 16 * MAX_SETTINGS_SIZE)
        self.settings = self._optional("tokenizer_config.json")
        # That list came in with the format that has no use for the older file.
        if "added_tokens_decoder" not in self.settings:
            self.settings |= self._optional("special_tokens_map.json")

    def special_tokens(self) -> dict[str, str]:
        """By names such as `bos_token`. One that is null is left out, so a template prints nothing for it."""
        kind = self.settings.get("tokenizer_class") or self._optional("config.json").get("model_type")
        usual = _USUAL_TOKENS.get(str(kind).removesuffix("Fast").removesuffix("Tokenizer").lower(), {})
        named = usual | {key: value for key, value in self.settings.items() if key.endswith("_token")}
        if isinstance(extra := self.settings.get("extra_special_tokens"), dict):
            named |= extra
        return {key: text for key, value in named.items() if (text := _text_of(value)) is not None}

    def unnamed_special_tokens(self) -> list[str]:
        listed = self.settings.get("extra_special_tokens") or self.settings.get("additional_special_tokens")
        return list(filter(None, map(_text_of, listed))) if isinstance(listed, list) else []

    def template(self) -> str | None:
        for path in (self._folder / name for name in _TEMPLATES):
            if path.exists():
                try:
                    return read_file(path, MAX_SETTINGS_SIZE, "chat template").decode()
                except UnicodeError:
                    raise unusable(f"{path.name} is not UTF-8") from None
        template = self.settings.get("chat_template")
        if template is None and any(self._folder.glob("additional_chat_templates/*.jinja")):
            template = {}
        if isinstance(template, list):
            template = {str(it.get("name")): it.get("template") for it in template if isinstance(it, dict)}
        if isinstance(template, dict) and (template := template.get("default")) is None:
            raise unusable('none of its named templates is called "default"')
        if not isinstance(template, str | None):
            raise unusable("it is not text")
        return template or None

    def _optional(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return _read_object(path, MAX_SETTINGS_SIZE) if path.exists() else {}


def _text_of(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _read_object(path: Path, limit: int) -> dict[str, Any]:
    try:
        if isinstance(values := json.loads(read_file(path, limit, "tokeniser's file")), dict):
            return values
        cause = "it does not hold a JSON object"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InputError(f"{path} is unusable ({cause}); get a fresh copy")
