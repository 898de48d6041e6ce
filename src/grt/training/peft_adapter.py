"""Writes a trained LoRA adapter as the folder that PEFT saves and loads."""

import json
from typing import Annotated, Self

import msgspec
import onnx
from onnx import numpy_helper

from grt.errors import InputError
from grt.files import StrPath, write_folder
from grt.language.hub import MISSING_EXTRA
from grt.tensors.arrays import Array
from grt_trust.jobs.documents import in_plain_words

LORA_KEY = "grt.lora"  # in a model's metadata, with a `LoraDescription`
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_Name = Annotated[str, msgspec.Meta(pattern=r"^[\w.]{1,200}\Z")]


class LoraDescription(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """All that a model's owner can put into a receiver's adapter_config.json, and the tensors' names."""

    rank: Annotated[int, msgspec.Meta(ge=1)]
    alpha: Annotated[float, msgspec.Meta(gt=0)]
    modules: tuple[_Name, ...]
    fan_in_fan_out: bool  # whether transformers stores the modules' own weights as [inputs, outputs]
    tensors: tuple[_Name, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except ValueError as error:
            raise InputError(
                f"the adapter's description is unusable ({in_plain_words(error)}); have it sealed again"
            ) from None


def is_adapter(model: onnx.ModelProto) -> bool:
    """Returns whether a trained model is only the tensors of an adapter."""
    return not model.graph.node and [entry.key for entry in model.metadata_props] == [LORA_KEY]


class PeftAdapter:
    """The adapter that a `LoraStep` has trained, given the `model` of a `Trainer` or of a receiver."""

    def __init__(self, model: onnx.ModelProto) -> None:
        if not is_adapter(model):
            raise InputError("this model is not a LoRA adapter; save it as an ONNX file")
        self.lora: LoraDescription = LoraDescription.parse(model.metadata_props[0].value)
        try:
            stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
            self.tensors: dict[str, Array] = {name: stored[name] for name in self.lora.tensors}
        except (KeyError, TypeError, ValueError, onnx.checker.ValidationError):
            raise InputError(
                "the adapter's tensors do not fit its description; have it sealed again"
            ) from None

    def config(self) -> dict[str, object]:
        """Returns the contents of PEFT's adapter_config.json."""
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": self.lora.rank,
            "lora_alpha": int(self.lora.alpha) if self.lora.alpha.is_integer() else self.lora.alpha,
            "target_modules": list(self.lora.modules),
            "fan_in_fan_out": self.lora.fan_in_fan_out,
            "inference_mode": True,
        }

    def save(self, folder: StrPath) -> None:
        """Writes PEFT's two files into a folder, which is made if it is missing."""
        try:
            from safetensors.numpy import save
        except ImportError:
            raise InputError(MISSING_EXTRA) from None
        files = {
            WEIGHTS_FILE: save(self.tensors, {"format": "pt"}),
            CONFIG_FILE: json.dumps(self.config(), indent=2).encode() + b"\n",
        }
        write_folder(folder, files)


def load_tensors(data: bytes) -> dict[str, Array]:
    """Returns the tensors in an adapter's file of weights. Raises ValueError if it is not one."""
    try:
        from safetensors import SafetensorError
        from safetensors.numpy import load
    except ImportError:
        raise InputError(MISSING_EXTRA) from None
    try:
        return dict(load(data))
    except (SafetensorError, KeyError):  # The second is for a type that numpy lacks.
        raise ValueError(f"its {WEIGHTS_FILE} is damaged") from None
