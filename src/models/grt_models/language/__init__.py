"""Converts a Hugging Face model of the GPT-2 or Llama family into an ONNX model that generates text."""

from grt_models.language.builder import CHUNK, DEFAULT_CONTEXT, FILES, build
from grt_models.language.settings import UnsupportedModel

__all__ = ["CHUNK", "DEFAULT_CONTEXT", "FILES", "UnsupportedModel", "build"]
