"""Converts a Hugging Face model of the GPT-2 or Llama family into an ONNX model that generates text."""

from grt_models.language.builder import CHUNK, DEFAULT_CONTEXT, build, find_files
from grt_models.language.settings import UnsupportedModel

__all__ = ["CHUNK", "DEFAULT_CONTEXT", "UnsupportedModel", "build", "find_files"]
