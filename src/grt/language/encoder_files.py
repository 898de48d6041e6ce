"""Reads what the files beside an encoder's tokeniser say of its embeddings, as sentence-transformers does."""

import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from grt.errors import InputError
from grt.files import read_file
from grt.language.hub import Find, fetch
from grt.language.packed_tokeniser import Pooling, one_line
from grt.language.tokeniser_files import MAX_SETTINGS_SIZE

_POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "cls": "cls",
    "lasttoken": "last",
    "mean_tokens": "mean",
    "cls_token": "cls",  # as the older flags name them
}
_FLAG_PREFIX = "pooling_mode_"
_FOLDER_NAME = re.compile(r"\w[\w.-]*")
_NO_LIMIT = 1 << 24  # transformers writes a huge number for a tokeniser that has no limit.
# These types of model number their positions from 2, which follows the id of their padding token.
_FROM_TWO = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text")

_Value = TypeVar("_Value")


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _Settings(msgspec.Struct):
    """Each file has only some of these."""

    model_type: str | None = None
    max_position_embeddings: int | None = None
    model_max_length: int | float | None = None
    max_seq_length: int | None = None
    do_lower_case: bool | None = None
    default_prompt_name: str | None = None
    prompts: dict[str, str | None] | None = None


class EncoderFiles:
    """The settings in a folder or on the hub. Each is None where the files do not give it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._folder = fetch(source, _gather)
        model, tokeniser, sentences, usage = (
            _read(self._folder / f"{name}.json", _Settings) or _Settings()
            for name in ("config", "tokenizer_config", "sentence_bert_config", "config_sentence_transformers")
        )
        self._modules = _read(self._folder / "modules.json", list[_Module]) or []
        self.normalises = any(each.kind == "Normalize" for each in self._modules) if self._modules else None
        self.lower_case = bool(sentences.do_lower_case)
        self.default_prompt = (usage.prompts or {}).get(usage.default_prompt_name or "")
        first_position = 2 if model.model_type in _FROM_TWO else 0
        self.first_position = first_position if model.model_type else None
        positions = model.max_position_embeddings
        self.most_tokens = _least(positions and positions - first_position)
        self.usual_tokens = _least(sentences.max_seq_length or tokeniser.model_max_length, self.most_tokens)

    def require_no_further_layers(self) -> None:
        """Refuses a model whose vectors need more than the pooling of its tokens' results."""
        for module in self._modules:
            if module.kind not in ("Transformer", "Pooling", "Normalize"):
                raise InputError(
                    f"the modules.json of {self._source} has the layer {one_line(module.kind, 60)}, which "
                    "the ONNX model leaves out; export all its modules, with the output sentence_embedding"
                )

    def pooling(self) -> Pooling | None:
        path = self._folder / _pooling_file(self._modules)
        settings = _read(path, dict[str, Any])
        if settings is None:
            return None
        flags = (name for name, is_set in settings.items() if name.startswith(_FLAG_PREFIX) and is_set)
        modes = settings.get("pooling_mode") or [name.removeprefix(_FLAG_PREFIX) for name in flags]
        named = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
        if named not in _POOLINGS:
            raise InputError(
                f"{self._source} pools by {one_line(named, 100) or 'no known rule'}, and grt only by "
                "mean, cls or last; export all its modules, with the output sentence_embedding"
            )
        return _POOLINGS[named]


def _gather(find: Find) -> None:
    find("config.json")
    find("tokenizer_config.json")
    if modules := find("modules.json"):
        find(_pooling_file(_read(modules, list[_Module]) or []))
        find("sentence_bert_config.json")
        find("config_sentence_transformers.json")


def _pooling_file(modules: list[_Module]) -> str:
    folder = next((module.path for module in modules if module.kind == "Pooling"), "1_Pooling")
    if not _FOLDER_NAME.fullmatch(folder):
        raise InputError(
            f"modules.json puts the pooling in {folder!r:.60}, which is no subfolder; correct it"
        )
    return f"{folder}/config.json"


def _read(path: Path, kind: type[_Value]) -> _Value | None:
    if not path.exists():
        return None
    try:
        return msgspec.json.decode(read_file(path, MAX_SETTINGS_SIZE, "model's file"), type=kind)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is invalid ({error}); correct it, or download it again") from None


def _least(*limits: float | None) -> int | None:
    return min((int(limit) for limit in limits if limit and 1 <= limit < _NO_LIMIT), default=None)
