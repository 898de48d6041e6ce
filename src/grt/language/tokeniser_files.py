"""Reads a tokeniser's files: its definition, its settings, its added tokens and its chat template."""

import json
from pathlib import Path

from grt.errors import InputError
from grt.files import read_file
from grt.language.added_tokens import AddedTokens, JsonObject
from grt.language.chat_template import template_error
from grt.language.hub import Find, fetch

MAX_SETTINGS_SIZE = 16 << 20
MAX_DEFINITION_SIZE = 256 << 20

_TEMPLATE_FILES = ("additional_chat_templates/default.jinja", "chat_template.jinja")  # in order of precedence
_OPTIONAL_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *_TEMPLATE_FILES,
)
# These are the special tokens that a class of tokeniser has when the files do not mention them.
_DEFAULT_TOKENS = {
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}


class TokeniserFiles:
    """The files of one tokeniser, from a folder or from the hub.

    `definition` holds the contents of tokenizer.json, and `settings` those of tokenizer_config.json.
    """

    def __init__(self, source: str) -> None:
        def gather(find: Find) -> None:
            for name in _OPTIONAL_FILES:
                find(name)
            if not find("tokenizer.json"):
                raise InputError(f"found no tokenizer.json for {source!r}; check the name")

        self._source = source
        self._folder = fetch(source, gather)
        self.definition = _read_object(self._folder / "tokenizer.json", MAX_DEFINITION_SIZE)
        self.settings = self._read_optional("tokenizer_config.json")
        if self.settings.get("fast_tokenizer_files"):
            raise InputError(
                f"fast_tokenizer_files in the tokenizer_config.json of {source} is not supported; in a "
                "folder that holds the tokeniser, remove it and rename the file you want to tokenizer.json"
            )

    def added_tokens(self) -> AddedTokens:
        """Returns the special and added tokens that the files declare."""
        special_tokens_map: JsonObject = {}
        ids_by_text: JsonObject = {}
        if "added_tokens_decoder" not in self.settings:  # That setting supersedes both older files.
            special_tokens_map = self._read_optional("special_tokens_map.json")
            ids_by_text = self._read_optional("added_tokens.json")
        defaults = self._default_tokens()
        try:
            return AddedTokens(self.definition, self.settings, special_tokens_map, ids_by_text, defaults)
        except ValueError as error:
            raise InputError(
                f"the special or added tokens of {self._source} are invalid ({error}); "
                "correct the tokeniser's files, or download them again"
            ) from None

    def template(self) -> str | None:
        """Returns the default chat template, or None if the model has no template."""
        for name in _TEMPLATE_FILES:
            path = self._folder / name
            if path.exists():
                try:
                    return read_file(path, MAX_SETTINGS_SIZE, "chat template").decode()
                except UnicodeError:
                    raise template_error(f"{path.name} is not UTF-8") from None

        template = self.settings.get("chat_template")
        if template is None and any(self._folder.glob("additional_chat_templates/*.jinja")):
            template = {}
        if isinstance(template, list):
            entries = [entry for entry in template if isinstance(entry, dict)]
            template = {str(entry.get("name")): entry.get("template") for entry in entries}
        if isinstance(template, dict):
            template = template.get("default")
            if template is None:
                raise template_error('none of its named templates is called "default"')
        if not isinstance(template, str | None):
            raise template_error("it is not text")
        return template or None

    def _default_tokens(self) -> dict[str, str]:
        kind = self.settings.get("tokenizer_class") or self._read_optional("config.json").get("model_type")
        family = str(kind).removesuffix("Fast").removesuffix("Tokenizer").lower()
        return _DEFAULT_TOKENS.get(family, {})

    def _read_optional(self, name: str) -> JsonObject:
        path = self._folder / name
        return _read_object(path, MAX_SETTINGS_SIZE) if path.exists() else {}


def _read_object(path: Path, limit: int) -> JsonObject:
    """Returns the JSON object in a file of at most `limit` bytes."""
    try:
        values = json.loads(read_file(path, limit, "tokeniser's file"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); correct it, or download it again") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object; correct it, or download it again")
    return values
