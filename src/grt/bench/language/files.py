"""Writes the GGUF files that the benchmark measures: SmolLM2's, and a seeded model of another's shape."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from grt.bench.language.peer import LlamaCpp
from grt.language.hub import fetch
from grt.language.tokeniser_files import TokeniserFiles
from grt.tensors.arrays import Array
from grt_models import language

_SEEDED_STEP = 1e-4  # With random multipliers and codes, this gives weights a deviation of about 0.02.


class Shape(NamedTuple):
    """The sizes of a Llama model."""

    name: str
    layers: int
    width: int
    inner_width: int
    heads: int
    kept_heads: int
    words: int
    context: int
    rope_base: float
    epsilon: float = 1e-5


LLAMA_3_8B = Shape("Seeded-8B", 32, 4096, 14336, 32, 8, 128256, 8192, 500_000)


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    kind: str
    read: Callable[[], Array]  # returns its bytes


def quantised(model: str, folder: Path, peer: LlamaCpp | None) -> list[Path]:
    """Writes a model with SmolLM2's layout at 8 bits and at 4. Only llama.cpp can make Q4_K_M."""
    source, name = fetch(model, language.find_files), Path(model).name.removesuffix("-Instruct")
    if not peer:
        return [_convert(source, folder / f"{name}-{kind}.gguf", kind) for kind in ("Q8_0", "Q4_0")]
    half = _convert(source, folder / f"{name}-F16.gguf", "F16")
    paths = {kind: folder / f"{name}-{kind}.gguf" for kind in ("Q8_0", "Q4_K_M")}
    for kind, path in paths.items():
        peer.quantise(half, path, kind)
    half.unlink()
    return list(paths.values())


def seeded(shape: Shape, folder: Path) -> Path:
    """Writes a model whose matrices are random blocks of Q4_K, and which has no tokeniser."""
    import gguf

    generator = np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_K]

    def blocks(rows: int, depth: int) -> Array:
        words = generator.integers(0, 1 << 64, (rows * depth // weights, size // 8), np.uint64)
        words.view(np.float16)[:, :2] = _SEEDED_STEP, 7.5 * _SEEDED_STEP  # The second centres the codes.
        return words.view(np.uint8)

    tensors = {
        name: _Tensor(sizes, "Q4_K", partial(blocks, *sizes))
        if sizes[1:]
        else _Tensor(sizes, "F32", partial(np.ones, sizes, np.float32))
        for name, sizes in _tensor_shapes(shape)
    }
    return _write(folder / f"{shape.name}-Q4_K.gguf", shape, tensors, {})


def _tensor_shapes(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, kept = shape.width, shape.width // shape.heads * shape.kept_heads
    layer: dict[str, tuple[int, ...]] = dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    layer |= dict.fromkeys(("attn_q", "attn_output"), (width, width))
    layer |= dict.fromkeys(("attn_k", "attn_v"), (kept, width))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (shape.inner_width, width))
    layer["ffn_down"] = (width, shape.inner_width)
    yield "token_embd.weight", (shape.words, width)
    for number in range(shape.layers):
        yield from ((f"blk.{number}.{name}.weight", sizes) for name, sizes in layer.items())
    yield "output_norm.weight", (width,)
    yield "output.weight", (shape.words, width)


def _convert(source: Path, path: Path, kind: str) -> Path:
    import gguf
    import safetensors

    config = json.loads((source / "config.json").read_bytes())
    sizes = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
    )
    rest = ("vocab_size", "max_position_embeddings", "rope_theta", "rms_norm_eps")
    shape = Shape(path.stem, *(config[key] for key in (*sizes, *rest)))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)

    def read(name: str) -> Array:
        values = stored.get_tensor(name).astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # GGUF keeps each rotated pair together.
            halves = values.reshape(-1, 2, shape.width // shape.heads // 2, shape.width)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        return np.asarray(
            gguf.quantize(values, gguf.GGMLQuantizationType[kind]) if values.ndim > 1 else values
        )

    with safetensors.safe_open(source / "model.safetensors", framework="numpy") as stored:
        tensors = {}
        for name in stored.keys():  # noqa: SIM118 (it is no dict)
            axes = tuple(stored.get_slice(name).get_shape())
            tensors[str(names.get_name(name, (".weight",)))] = _Tensor(
                axes, kind if axes[1:] else "F32", partial(read, name)
            )
        return _write(path, shape, tensors, TokeniserFiles(str(source)).definition)


def _write(path: Path, shape: Shape, tensors: Mapping[str, _Tensor], tokeniser: Mapping[str, Any]) -> Path:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kept_heads)
    writer.add_rope_freq_base(shape.rope_base)
    writer.add_layer_norm_rms_eps(shape.epsilon)
    if tokeniser:
        vocabulary, merges = tokeniser["model"]["vocab"], tokeniser["model"]["merges"]
        special = {token["id"] for token in tokeniser["added_tokens"]}
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
        writer.add_token_types(
            [
                gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL
                for n in range(len(vocabulary))
            ]
        )
        writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
        writer.add_add_bos_token(False)
    for name, (axes, kind, _) in tensors.items():
        stored_as = gguf.GGMLQuantizationType[kind]
        in_bytes = gguf.quant_shape_to_byte_shape(axes, stored_as)
        writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(tensor.read())
    writer.close()
    return path
