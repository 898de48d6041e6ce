"""Reads a tokeniser's files: its definition, its settings, its added tokens and its chat template."""

import json
from pathlib import Path

from grt.errors import InputError
from grt.files import read_file
from grt.language.added_tokens import AddedTokens, JsonObject
from grt.language.chat_template import UnusableTemplate, default_template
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
    "qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "gemma": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}
# A type of model has this class of tokeniser when the files name none, and otherwise the class of its name.
_USUAL_CLASSES = {"gpt_neo": "gpt2", "qwen3": "qwen2", "gemma3": "gemma", "gemma3_text": "gemma"}
# For these types of model, transformers disregards the class that the files name.
_FIXED_CLASSES = {"qwen2": "qwen2", "mistral": "generic", "phi3": "generic"}
# Gemma 3's models that also take images may keep their template in this file alone.
_PROCESSOR_TEMPLATE_FILE = "chat_template.json"


class TokeniserFiles:
    """The files of one tokeniser, from a folder or from the hub.

    `definition` holds the contents of tokenizer.json, and `settings` those of tokenizer_config.json.
    """

    prefixes_space = False  # Any prefix is the definition's business alone.

    def __init__(self, source: str) -> None:
        def gather(find: Find) -> None:
            paths = {name: find(name) for name in _OPTIONAL_FILES}
            if not find("tokenizer.json"):
                raise InputError(f"found no tokenizer.json for {source!r}; check the name")
            settings = paths["tokenizer_config.json"]
            if settings and _needs_processor_template(_read_object(settings, MAX_SETTINGS_SIZE)):
                find(_PROCESSOR_TEMPLATE_FILE)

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
                    raise UnusableTemplate(f"{path.name} is not UTF-8") from None

        template = self.settings.get("chat_template")
        if template is None and any(self._folder.glob("additional_chat_templates/*.jinja")):
            template = {}
        elif _needs_processor_template(self.settings):
            template = self._read_optional(_PROCESSOR_TEMPLATE_FILE).get("chat_template")
        return default_template(template)

    def _default_tokens(self) -> dict[str, str]:
        model = self._read_optional("config.json")
        model_type = str(model.get("model_type"))
        named = self.settings.get("tokenizer_class") or model.get("tokenizer_class")
        kind = _FIXED_CLASSES.get(model_type) or named or _USUAL_CLASSES.get(model_type, model_type)
        return _DEFAULT_TOKENS.get(str(kind).removesuffix("Fast").removesuffix("Tokenizer").lower(), {})

    def _read_optional(self, name: str) -> JsonObject:
        path = self._folder / name
        return _read_object(path, MAX_SETTINGS_SIZE) if path.exists() else {}


def _needs_processor_template(settings: JsonObject) -> bool:
    return settings.get("processor_class") == "Gemma3Processor" and settings.get("chat_template") is None


def _read_object(path: Path, limit: int) -> JsonObject:
    """Returns the JSON object in a file of at most `limit` bytes."""
    try:
        values = json.loads(read_file(path, limit, "tokeniser's file"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); correct it, or download it again") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object; correct it, or download it again")
    return values
