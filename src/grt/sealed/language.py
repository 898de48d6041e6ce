"""The data owner's side of a language model, as `grt seal model hf:NAME` makes them."""

import importlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from client_tee.fitting import MAX_RECORD_SIZE
from grt.errors import InputError
from grt.files import read_file
from grt.sealed.manifests import parsed
from grt.tensors import Array

_MAX_SETTINGS_SIZE = 16 << 20
_MAX_CHUNK = MAX_RECORD_SIZE // 8
EXTRA = "language models need grt's extra `language`; install it"


def fetch(source: str, patterns: Sequence[str]) -> Path:
    """A folder, or the named files of a model on the Hugging Face hub."""
    if Path(source).is_dir():
        return Path(source)
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(source, allow_patterns=list(patterns)))
    except ImportError:
        raise InputError(EXTRA) from None
    except (OSError, ValueError) as error:
        cause = type(error).__name__
        raise InputError(
            f"{source!r} is no folder, and cannot be downloaded ({cause}); check the name"
        ) from None


def prompt_records(manifest: bytes, tokens: Sequence[int], max_new_tokens: int) -> list[dict[str, Array]]:
    shapes = {port.name: port.shape for port in parsed(manifest).model.inputs}
    match shapes:
        case {"tokens": (chunk,), "count": _, "budget": _, "key.0": (_, context, _)} if (
            0 < chunk <= _MAX_CHUNK
        ):
            return chunks(tokens, max_new_tokens, chunk, context)
    raise InputError("the manifest's model is not a language model of grt's; use `grt seal inputs`")


def chunks(tokens: Sequence[int], max_new_tokens: int, chunk: int, context: int) -> list[dict[str, Array]]:
    if not 0 < len(tokens) < context:
        raise InputError(f"the prompt has {len(tokens)} tokens, and this model takes 1 to {context - 1}")
    if max_new_tokens < 1:
        raise InputError(f"ask for at least one new token, not {max_new_tokens}")
    budget = np.array([min(max_new_tokens, context - len(tokens))], np.int64)
    pieces = [np.array(tokens[at : at + chunk], np.int64) for at in range(0, len(tokens), chunk)]
    return [
        {"tokens": np.pad(piece, (0, chunk - len(piece))), "count": np.array([len(piece)]), "budget": budget}
        for piece in pieces
    ]


class Tokeniser:
    def __init__(self, source: str) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise InputError(EXTRA) from None
        self._folder = fetch(source, ("tokenizer*.json", "chat_template.jinja"))
        text = read_file(self._folder / "tokenizer.json", 16 * _MAX_SETTINGS_SIZE, "tokeniser")
        try:
            # A prompt is never padded, and one that is too long is refused and not cut.
            plain = json.loads(text) | {"padding": None, "truncation": None}
            loaded: Any = Tokenizer.from_str(json.dumps(plain))
            # From release 1 a tokeniser is compiled before use. transformers still requires an earlier one.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library has no type of its own
            raise InputError(
                f"the tokenizer.json of {source} is unusable ({error}); get a fresh one"
            ) from None

    def encode(self, text: str, chat: bool = True) -> list[int]:
        """With `chat`, as a user's turn, if the model has a template for that."""
        try:
            text.encode()
        except UnicodeError:
            raise InputError("the prompt is not valid text; check the terminal's encoding") from None
        turn = self._as_turn(text) if chat else None
        return list(self._tokenizer.encode(turn or text, add_special_tokens=turn is None).ids)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Text as soon as its characters are whole."""
        step, size = self._stepper(), self._tokenizer.get_vocab_size()
        for token in tokens:
            if not (isinstance(token, int) and 0 <= token < 1 << 32):
                raise InputError(f"the model gave {token!r}, which is no token; open its results with -o")
            # The library would pass over a token that it lacks, and so hide a wrong tokeniser.
            if piece := step(token) if token < size else "\ufffd":
                yield piece

    def _stepper(self) -> Callable[[int], str | None]:
        if hasattr(self._tokenizer, "decode_stream"):
            return partial(self._tokenizer.decode_stream(skip_special_tokens=True).step)
        decoders: Any = importlib.import_module("tokenizers.decoders")
        return partial(decoders.DecodeStream(skip_special_tokens=True).step, self._tokenizer)

    def _as_turn(self, text: str) -> str | None:
        try:
            from jinja2 import TemplateError
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise InputError(EXTRA) from None
        try:
            settings: dict[str, Any] = json.loads(self._optional("tokenizer_config.json") or "{}")
            if not (template := self._optional("chat_template.jinja") or settings.get("chat_template")):
                return None
            special = {
                key: value["content"] if isinstance(value, dict) else value
                for key, value in settings.items()
                if key.endswith("_token")
            }
            renderer = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(
                template
            )
            return renderer.render(
                special, messages=[{"role": "user", "content": text}], add_generation_prompt=True
            )
        except (TemplateError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"the model's chat template is unusable ({error}); give --raw") from None

    def _optional(self, name: str) -> str:
        path = self._folder / name
        return read_file(path, _MAX_SETTINGS_SIZE, "tokeniser's settings").decode() if path.exists() else ""
