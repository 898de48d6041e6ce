"""Writes ONNX models: the zoo of benchmark networks, and in `language`, Hugging Face language models."""

from grt_models.zoo import ALL_NAMES, NAMES, build, chain, save, serialize

__all__ = ["ALL_NAMES", "NAMES", "build", "chain", "save", "serialize"]
