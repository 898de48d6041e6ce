"""Converts a language model, in Hugging Face's files or in GGUF, into an ONNX model that generates text."""

from grt_models.language.builder import CACHE_TYPES, CHUNK, DEFAULT_CONTEXT, build, build_lazily, export
from grt_models.language.settings import UnsupportedModel
from grt_models.language.sources import find_files

__all__ = [
    "CACHE_TYPES",
    "CHUNK",
    "DEFAULT_CONTEXT",
    "UnsupportedModel",
    "build",
    "build_lazily",
    "export",
    "find_files",
]
