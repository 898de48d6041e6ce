"""Converts a language model, in Hugging Face's files or in GGUF, into an ONNX model that generates text."""

from grt_models.language.adapter_slots import (
    ADAPTER_INPUT,
    LAYOUT_KEY,
    AdapterLayout,
    AdapterShape,
    adapter_vector,
)
from grt_models.language.builder import CACHE_TYPES, CHUNK, DEFAULT_CONTEXT, build, build_lazily, export
from grt_models.language.peft_files import Adapter, find_adapter_files
from grt_models.language.settings import UnsupportedModel
from grt_models.language.sources import find_files
from grt_models.language.tuning import build_for_lora

__all__ = [
    "ADAPTER_INPUT",
    "CACHE_TYPES",
    "CHUNK",
    "DEFAULT_CONTEXT",
    "LAYOUT_KEY",
    "Adapter",
    "AdapterLayout",
    "AdapterShape",
    "UnsupportedModel",
    "adapter_vector",
    "build",
    "build_for_lora",
    "build_lazily",
    "export",
    "find_adapter_files",
    "find_files",
]
