"""A Hugging Face model's folder: its configuration, and its weights in safetensors."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

FILES = ("config.json", "generation_config.json", "model*.safetensors")
MAX_SIZE = 2000 << 20  # an ONNX model in one piece holds 2 GiB


class Unsupported(Exception):
    """The folder holds no model that can be built. The message gives the way out."""


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise Unsupported(
            f"the weights are above {MAX_SIZE >> 20} MiB in single precision; use a smaller model"
        )


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        import safetensors

        self._tensors: dict[str, Any] = {}
        try:
            self.config: dict[str, Any] = dict(json.loads((folder / "config.json").read_bytes()))
            generation = folder / "generation_config.json"
            chosen = dict(json.loads(generation.read_bytes())) if generation.exists() else {}
            files = sorted(folder.glob("model*.safetensors"))
            _check_size(sum(file.stat().st_size for file in files))
            for file in files:
                self._tensors.update(safetensors.deserialize(file.read_bytes()))
        except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
            raise Unsupported(f"cannot read the model in {folder} ({error}); get a fresh copy") from None
        if not self._tensors:
            raise Unsupported(f"{folder} has no model.safetensors; convert its weights to that format")
        _check_size(4 * sum(math.prod(tensor["shape"]) for tensor in self._tensors.values()))
        ends = chosen.get("eos_token_id", self.config.get("eos_token_id"))
        self.end_tokens: list[int] = ends if isinstance(ends, list) else [] if ends is None else [ends]

    def require(self, **supported: object) -> None:
        """Each setting that changes the arithmetic is either absent, or has the one value that is built."""
        for key, value in supported.items():
            if self.config.get(key, value) != value:
                raise Unsupported(f"{key}={self.config[key]!a:.80} is not supported, only {value!a}")

    def find(self, name: str) -> str | None:
        """Files differ in whether they name the body of the model."""
        return next(filter(self._tensors.__contains__, (name, f"model.{name}", f"transformer.{name}")), None)

    def read(self, name: str) -> NDArray[np.float32]:
        if (key := self.find(name)) is None:
            raise Unsupported(f"the model has no weight {name}; get a fresh copy")
        tensor = self._tensors[key]
        if tensor["dtype"] == "BF16":  # the upper half of a float32
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif tensor["dtype"] in ("F16", "F32"):
            values = np.frombuffer(tensor["data"], "<f2" if tensor["dtype"] == "F16" else "<f4").astype(
                np.float32
            )
        else:
            raise Unsupported(f"{name} is of type {tensor['dtype']}; use a model that is not quantised")
        return values.reshape(tensor["shape"])
