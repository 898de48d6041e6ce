"""Reads a LoRA adapter from the files that PEFT saves, and refuses one that grt would apply differently."""

import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grt_models.language.checkpoint import PREFIXES, Find, in_folder, read_safetensors
from grt_models.language.settings import ModelSettings, UnsupportedModel, shown
from grt_models.language.tensors import FLOAT_TYPES, Array, StoredTensor

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
WRAPPER = "base_model.model."  # PEFT's files have this before transformers' name for a module.
ALL_LINEAR = "all-linear"
MAX_RANK = 1024

_MERGE = "merge the adapter into the model with PEFT's merge_and_unload, and use the result"
_KEY = re.compile(
    f"{re.escape(WRAPPER)}(?P<prefix>{'|'.join(map(re.escape, PREFIXES))})"
    r"(?P<module>(?:layers|h)\.\d+\.[\w.]+)\.lora_(?P<factor>[AB])\.weight"
)
_FOR_IMAGES = re.compile(r"\.(vision_tower|multi_modal_projector)\.")  # Text never passes through these.
# The settings that are read here, or that have no effect on an answer. Any other must be unset.
_KNOWN = frozenset(
    """alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha lora_dropout
    megatron_core peft_type peft_version qalora_group_size r rank_pattern revision runtime_config
    target_modules task_type use_rslora""".split()  # noqa: SIM905
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base's weights.


class Module(NamedTuple):
    """A projection that an adapter can change. Its name is like "layers.0.self_attn.q_proj"."""

    name: str
    inputs: int
    outputs: int


class Factors(NamedTuple):
    """The two matrices of one module, which add `scale` times B times A to its weights."""

    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    def read_a(self) -> Array:
        return _finite(self.a.widened().read())

    def read_scaled_b(self) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            return _finite(self.b.widened().read() * np.float32(self.scale))


class Adapter:
    """A LoRA adapter in a folder of PEFT's files. Its values stay there until they are needed."""

    def __init__(self, folder: Path) -> None:
        self._config, weights = _gather(in_folder(folder))
        self._prefix = ""
        pairs: dict[str, dict[str, StoredTensor]] = {}
        for key, tensor in read_safetensors([weights]).items():
            if _FOR_IMAGES.search(key):
                continue
            if not (match := _KEY.fullmatch(key)):
                raise UnsupportedModel(
                    f"{WEIGHTS_FILE} has {shown(key)}, but an adapter can change only the projections in a "
                    f"model's layers; {_MERGE}"
                )
            if tensor.type not in FLOAT_TYPES or len(tensor.shape) != 2:
                raise UnsupportedModel(f"{key} is not a matrix of F32, F16 or BF16; get a fresh copy")
            if pairs and match["prefix"] != self._prefix:
                raise UnsupportedModel(f"{WEIGHTS_FILE} mixes the names of two models; get a fresh copy")
            self._prefix = match["prefix"]
            pairs.setdefault(match["module"], {})[match["factor"]] = tensor
        if not pairs:
            raise UnsupportedModel(f"{WEIGHTS_FILE} changes no layer of a language model; use another")
        self.factors = {name: self._paired(name, pair) for name, pair in pairs.items()}

    def require_fit(self, modules: Collection[Module], holder: str = "the model") -> None:
        """Refuses the adapter unless it has values of the right sizes for just the modules it targets."""
        by_name = {module.name: module for module in modules}
        misfit = f"the adapter does not fit {holder}"
        advice = "use the model that it was trained on"
        if isinstance(base := self._config.get("base_model_name_or_path"), str) and base:
            advice += f", {shown(base)}"
        for name, (a, b, _) in self.factors.items():
            if name not in by_name:
                raise UnsupportedModel(f"{misfit}, which has no {name}; {advice}")
            if (found := (name, a.shape[1], b.shape[0])) != (wanted := by_name[name]):
                raise UnsupportedModel(
                    f"{misfit}: its {name} has {found[1]} inputs and {found[2]} outputs, and not "
                    f"{wanted.inputs} and {wanted.outputs}; {advice}"
                )
        for name in by_name:
            if name not in self.factors and self._targets(name):
                raise UnsupportedModel(f"{misfit}: it targets {name}, and has no values for it; {advice}")

    def _paired(self, name: str, pair: dict[str, StoredTensor]) -> Factors:
        if len(pair) < 2:
            raise UnsupportedModel(f"{WEIGHTS_FILE} has only one matrix of {name}; get a fresh copy")
        if not self._targets(name):
            raise UnsupportedModel(
                f"{WEIGHTS_FILE} has values for {name}, which {CONFIG_FILE} does not target; get a fresh copy"
            )
        settings, key = self._setting_for(name, "rank_pattern", "r")
        rank = settings.integer(key, 8, most=MAX_RANK)
        if (pair["A"].shape[0], pair["B"].shape[1]) != (rank, rank):
            raise UnsupportedModel(
                f"the matrices of {name} do not have the rank {rank} that {CONFIG_FILE} gives them; "
                "get a fresh copy"
            )
        settings, key = self._setting_for(name, "alpha_pattern", "lora_alpha")
        divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
        return Factors(pair["A"], pair["B"], settings.positive(key, 8) / divisor)

    def _setting_for(self, name: str, exceptions: str, usual: str) -> tuple[ModelSettings, str]:
        """Returns where a module's rank or alpha is set: by the first pattern that ends its name, if any."""
        patterns = self._config.section(exceptions)
        for pattern in patterns.values:
            if self._matches(exceptions, rf"(.*\.)?({pattern})", name):
                return patterns, pattern
        return self._config, usual

    def _targets(self, name: str) -> bool:
        config = self._config
        if self._selects("exclude_modules", name) or not self._selects("target_modules", name):
            return False
        chosen, layers = config.get("target_modules"), config.get("layers_to_transform", [])
        if isinstance(chosen, str) or self._prefix + name in chosen or layers == []:
            return True
        return int(name.split(".")[1]) in (layers if isinstance(layers, list) else [layers])

    def _selects(self, key: str, name: str) -> bool:
        match self._config.get(key, []):
            case str(pattern):
                return pattern == ALL_LINEAR or self._matches(key, pattern, name)
            case list(endings):
                return ends_with_any(self._prefix + name, [str(ending) for ending in endings])
        raise self._config.invalid(key, "a list of names or a regular expression")

    def _matches(self, key: str, pattern: str, name: str) -> bool:
        try:
            return re.fullmatch(pattern, self._prefix + name) is not None
        except (re.error, RecursionError, OverflowError):
            raise self._config.invalid(key, "made of valid regular expressions") from None


def ends_with_any(name: str, endings: Sequence[str]) -> bool:
    """Returns whether a list of target modules selects a module, as in PEFT."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def find_adapter_files(find: Find) -> None:
    """Calls `find` for each file that `Adapter` reads, so that a downloader can fetch just those."""
    _gather(find)


def _gather(find: Find) -> tuple[ModelSettings, Path]:
    if not (path := find(CONFIG_FILE)):
        raise UnsupportedModel(f"the adapter has no {CONFIG_FILE}; check its name or its folder")
    config = ModelSettings.read(path)
    config.require({"peft_type": "LORA", "task_type": "CAUSAL_LM"}, "use a LoRA adapter that generates text")
    config.require({"bias": "none"}, _MERGE)
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise config.refusal("init_lora_weights", _MERGE)
    for key, value in config.values.items():
        if value and key not in _KNOWN:
            raise config.refusal(key, _MERGE)
    if not (weights := find(WEIGHTS_FILE)):
        raise UnsupportedModel(
            f"the adapter has no {WEIGHTS_FILE}; save it in that format with PEFT's save_pretrained"
        )
    return config, weights


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise UnsupportedModel("the adapter has values that are not finite; train it again, at a lower rate")
    return values
