"""Writes a language model with a new LoRA adapter, for `grt.training.LoraStep` to differentiate.

It takes `tokens` [batch, length] and gives their `logits`. The adapter's matrices are stored under PEFT's
names, which the metadata lists. The graph follows from the model's settings, the types and shapes of its
tensors and the options, and from no weight's value.
"""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from grt_models.language.adapter_slots import AdapterShape
from grt_models.language.decoder import Decoder
from grt_models.language.low_rank import NewAdapter
from grt_models.language.peft_files import ALL_LINEAR
from grt_models.language.settings import UnsupportedModel
from grt_models.language.sources import open_network
from grt_models.onnx_writer import LazyModel, OnnxWriter

DEFAULT_LENGTH = 256
LORA_KEY = "grt.lora"  # in the metadata

_OPSET = 23  # the first that has Attention
_MAX_ALPHA = 1e6


def build_for_lora(
    source: Path,
    rank: int,
    *,
    alpha: float | None = None,
    modules: Sequence[str] = (ALL_LINEAR,),
    length: int | None = None,
    quantise: str | None = None,
) -> LazyModel:
    """Builds a model to fine-tune, and reads no large weight. Raises UnsupportedModel.

    `source` is a folder or a GGUF file. `rank`, `alpha` and `modules` are PEFT's `r`, `lora_alpha` and
    `target_modules`, and `alpha` is twice the rank by default. An example has `length` tokens.
    """
    if alpha is not None and not 1 / _MAX_ALPHA <= alpha <= _MAX_ALPHA:
        raise UnsupportedModel(f"an adapter's alpha must be from 1e-6 to 1e6, not {alpha}")
    g = OnnxWriter("language model", _OPSET)
    adapter = NewAdapter(AdapterShape(rank, modules), 2 * rank if alpha is None else alpha)
    network = open_network(
        g, source, DEFAULT_LENGTH if length is None else length, quantise, length is None, adapter
    )
    decoder, length = network.decoder, network.context
    tokens = g.input("tokens", np.int64, "batch", length)
    positions = g("Expand", np.arange(length), g("Shape", tokens))
    x = decoder.embed(g("Reshape", tokens, [-1]), g("Reshape", positions, [-1]))
    for number in range(decoder.layers):
        x = decoder.layer(number, x, functools.partial(_attend, g, decoder, number))
    g.output("logits", g("Reshape", decoder.logits(x), [-1, length, decoder.words]))
    g.metadata[LORA_KEY] = json.dumps(decoder.adapter.description)
    return g.to_lazy()


def _mask(length: int, window: int) -> NDArray[np.bool_]:
    """Returns whether each token sees each other one."""
    return np.triu(np.tri(length, dtype=np.bool_), 1 - window)


def _attend(g: OnnxWriter, decoder: Decoder, number: int, *queries_keys_values: str) -> str:
    counts = decoder.heads, decoder.kept_heads, decoder.kept_heads
    by_example = (
        g("Reshape", x, [-1, decoder.context, heads * decoder.head_size])
        for x, heads in zip(queries_keys_values, counts, strict=True)
    )
    # The cpu engine fuses a stored mask into the product of queries and keys, and cannot fuse `is_causal`.
    length = decoder.context
    window = min(decoder.window(number) or length, length)
    mask = g.stored(f"mask.{window}", (length, length), np.bool_, functools.partial(_mask, length, window))
    mixed = g(
        "Attention",
        *by_example,
        mask,
        q_num_heads=decoder.heads,
        kv_num_heads=decoder.kept_heads,
        scale=float(decoder.attention_scale(number)),
    )
    return g("Reshape", mixed, [-1, decoder.heads * decoder.head_size])
