"""A language model's weights keep their types and stream from their files, and a bad GGUF file is refused."""

import contextlib
import re
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from safetensors.numpy import load_file, save_file

from grt_models import language
from grt_models.language.gguf_file import GgufFile
from grt_models.language.sources import open_network
from grt_models.language.tensors import BLOCK_TYPES, FLOAT_TYPES
from grt_models.onnx_writer import OnnxWriter
from support.language_models import random_llama, scores_by_grt, scores_by_onnxruntime, write_gguf
from support.sealed import tiny_checkpoint

TYPES = gguf.GGMLQuantizationType
# Where a block has its float16 factors, and values for them that make the weights small.
FACTORS = {"Q4_K": (0, [2e-4, 1.5e-3]), "Q5_K": (0, [1e-4, 1.5e-3]), "Q6_K": (208, [4e-5])}


def llama(path, change=(), tensors=(), other=(), **options):
    own_settings, own_tensors = random_llama()
    kept = {name: it for name, it in (own_tensors | dict(tensors)).items() if it is not None}
    return write_gguf(path, "llama", own_settings | dict(change), kept, other, **options)


def stored_as(values, name):
    if name not in FACTORS:
        return gguf.quantize(values, TYPES[name]), TYPES[name]
    # The library cannot quantise to these types, so their blocks are random.
    (count, size), (place, factors) = gguf.GGML_QUANT_SIZES[TYPES[name]], FACTORS[name]
    rng = np.random.default_rng(values.view(np.uint32)[0, 0])
    blocks = rng.integers(256, size=(values.size // count, size), dtype=np.uint8)
    blocks[:, place : place + 2 * len(factors)] = np.float16(factors).view(np.uint8)
    return blocks.reshape(len(values), -1), TYPES[name]


def matrices(built):
    return {
        it.name: built.readers[it.name]()
        for it in built.proto.graph.initializer
        if "weight" in it.name and len(it.dims) == 2
    }


def refused(path, cause, **options):
    with pytest.raises(language.UnsupportedModel, match=re.escape(cause)):
        language.build_lazily(path, 64, **options)


@pytest.mark.parametrize("names", [["F16"], ["BF16"], BLOCK_TYPES, ["Q4_K", "Q4_K", "Q6_K"]], ids="+".join)
def test_matrices_keep_their_types_and_their_values(tmp_path, names):
    own_settings, tensors = random_llama(width=256)
    plain = [name for name, it in tensors.items() if it.ndim == 2]
    narrow = {name: stored_as(tensors[name], names[n % len(names)]) for n, name in enumerate(plain)}
    wide = {name: gguf.dequantize(*it) for name, it in narrow.items()}
    path = write_gguf(tmp_path / "narrow.gguf", "llama", own_settings, tensors | narrow)
    twin = write_gguf(tmp_path / "wide.gguf", "llama", own_settings, tensors | wide)
    held = matrices(language.build_lazily(path, 64)).values()
    assert sum(it.nbytes for it in held) == sum(it.nbytes for it, _ in narrow.values())
    # A product with quantised weights rounds its inputs to 8 bits.
    tolerance = 1e-4 if names[0] in FLOAT_TYPES else 0.15
    np.testing.assert_allclose(scores_by_grt(path), scores_by_onnxruntime(twin), atol=tolerance)


@pytest.mark.parametrize("name", ["F16", "BF16"])
def test_safetensors_of_16_bits_keep_their_type_in_an_export(tmp_path, name):
    narrow, wide = (tiny_checkpoint(tmp_path / it, "gpt2") for it in ("narrow", "wide"))
    weights = {key: it.astype(FLOAT_TYPES[name]) for key, it in load_file(wide / "model.safetensors").items()}
    save_file(weights, narrow / "model.safetensors")
    save_file({key: it.astype(np.float32) for key, it in weights.items()}, wide / "model.safetensors")
    assert {it.dtype for it in matrices(language.build_lazily(narrow)).values()} == {FLOAT_TYPES[name]}
    np.testing.assert_allclose(scores_by_onnxruntime(narrow), scores_by_onnxruntime(wide), atol=1e-5)


@pytest.mark.parametrize(("family", "quantise"), [("llama", "q8_0"), ("gpt2", "Q4_0")])
def test_safetensors_are_quantised_as_they_are_read(tmp_path, family, quantise):
    folder, twin = (tiny_checkpoint(tmp_path / it, family) for it in ("model", "twin"))
    weights, kind = load_file(folder / "model.safetensors"), TYPES[quantise.upper()]
    weights = {name: it / 3 if it.ndim == 2 else it for name, it in weights.items()}
    save_file(weights, folder / "model.safetensors")
    for name, values in weights.items():
        turn = np.transpose if ".h." in name else np.asarray
        if values.ndim == 2 and "wpe" not in name and "down_proj" not in name:  # That has rows of 48.
            weights[name] = turn(gguf.dequantize(gguf.quantize(turn(values), kind), kind)).copy()
    save_file(weights, twin / "model.safetensors")
    held = matrices(language.build_lazily(folder, quantise=quantise))
    assert {name for name, it in held.items() if it.dtype != np.uint8} == {
        name for name in held if "wpe" in name or "down_proj" in name
    }
    np.testing.assert_allclose(
        scores_by_grt(folder, quantise=quantise), scores_by_onnxruntime(twin), atol=0.02
    )


def test_a_gguf_file_is_quantised_once_only(tmp_path):
    own_settings, tensors = random_llama()
    narrow = {name: stored_as(it, "Q8_0") for name, it in tensors.items() if it.ndim == 2}
    path = write_gguf(tmp_path / "q8.gguf", "llama", own_settings, tensors | narrow)
    found = matrices(language.build_lazily(llama(tmp_path / "f32.gguf"), 64, quantise="q8_0"))
    np.testing.assert_equal(found, matrices(language.build_lazily(path, 64, quantise="q8_0")))
    refused(path, "already quantised, to Q8_0", quantise="q4_0")
    refused(path, 'q8_0 or q4_0, not "q4_k"', quantise="q4_k")


def test_building_reads_no_weight_and_reading_one_needs_little_more_than_its_result(tmp_path):
    table = np.ones((1 << 17, 32), np.float32)
    tensors = {"token_embd.weight": table, "output.weight": None}
    path = llama(tmp_path / "model.gguf", {"context_length": 1 << 20}, tensors)
    tracemalloc.start()
    try:
        built = language.build_lazily(path, 1 << 20, quantise="q8_0")
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 8
        assert built.readers["token_embd.weight"]().nbytes == table.size * 34 // 32
        assert tracemalloc.get_traced_memory()[1] < table.nbytes * 0.6
    finally:
        tracemalloc.stop()
    path.write_bytes(path.read_bytes()[: 1 << 20])
    with pytest.raises(language.UnsupportedModel, match="has become shorter"):
        built.readers["token_embd.weight"]()


def test_metadata_has_plain_values(tmp_path):
    values = {
        "a.texts": ["é", "", "b"],
        "a.numbers": [3, -4],
        "a.shares": [0.5],
        "a.flag": True,
        "a.text": "x",
    }
    metadata = GgufFile(llama(tmp_path / "model.gguf", other=values)).metadata
    assert repr({key: it for key, it in metadata.items() if key.startswith("a.")}) == repr(values)
    assert "a.none" not in metadata and metadata.get("a.none") is None


@pytest.mark.parametrize(
    ("kind", "ends"), [(gguf.TokenType.NORMAL, [1, 7, 8]), (gguf.TokenType.CONTROL, [1, 2, 7, 8])]
)
def test_end_tokens_are_known_by_key_and_by_text(tmp_path, kind, ends):
    other = {"tokens": ["<|im_start|>", "<|im_end|>", "</s>"], "token_type": [3, 3, int(kind)]}
    other |= {"eos_token_id": 7, "eot_token_id": 8, "bos_token_id": 9}
    path = llama(tmp_path / "model.gguf", other={f"tokenizer.ggml.{key}": it for key, it in other.items()})
    network = open_network(OnnxWriter("model"), path, 1000, None, at_most=True)
    assert (network.decoding.end_tokens, network.context) == (ends, 64)


def test_a_model_in_several_files_opens_from_the_first(tmp_path):
    llama(tmp_path / "model.gguf", split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    assert language.build(first, 64) == language.build(llama(tmp_path / "whole.gguf"), 64)
    refused(second, "give the first")
    second.replace(third)
    refused(first, f"{second} is missing")
    third.replace(second).with_name(third.name).write_bytes(second.read_bytes())
    refused(first, "is not file 3")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tensors": {"output.weight": stored_as(np.ones((50, 32), "f4"), "Q4_1")}}, "is of type Q4_1"),
        ({"tensors": {"output_norm.weight": stored_as(np.ones(32, "f4"), "Q8_0")}}, "the vector output_norm"),
        ({"tensors": {"output.bias": np.ones(50, "f4")}}, 'the tensor "output.bias"'),
        ({"tensors": {"blk.1.attn_norm.weight": np.ones(32, "f4")}}, "blk.1.attn_norm.weight"),
        ({"tensors": {"blk.0.ffn_up.weight": None}}, "no weight blk.0.ffn_up.weight"),
        ({"tensors": {"rope_freqs.weight": np.zeros(4, "f4")}}, "rope_freqs.weight"),
        ({"change": {"attention.head_count_kv": 4}}, "attn_k.weight has the shape [16, 32]"),
        ({"change": {"attention.head_count": [4]}}, "llama.attention.head_count"),
        ({"change": {"attention.value_length": 4}}, "llama.attention.value_length=4"),
        ({"change": {"attention.causal": False}}, "llama.attention.causal=false"),
        ({"change": {"expert_count": 8}}, "llama.expert_count=8"),
        ({"change": {"logit_scale": 0.5}}, "llama.logit_scale=0.5"),
        ({"change": {"rope.dimension_count": 4}}, "llama.rope.dimension_count=4"),
        ({"change": {"rope.scaling.type": "longrope"}}, "longrope"),
        ({"change": {"context_length": None}}, "llama.context_length"),
        ({"other": {"general.architecture": "mamba"}}, 'general.architecture="mamba"'),
        ({"other": {"general.type": "adapter"}}, "adapter"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_built_is_refused_by_name(tmp_path, changes, cause):
    refused(llama(tmp_path / "model.gguf", **changes), cause)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    other = {"tokenizer.ggml.tokens": ["a", "</s>"], "tokenizer.ggml.token_type": [1, 3]}
    return llama(tmp_path_factory.mktemp("gguf") / "sound.gguf", other=other)


def altered(sound, data):
    (path := sound.with_name("altered.gguf")).write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("after", "skip", "new", "cause"),
    [
        (b"", 0, b"GGML", "not a GGUF file"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 60), "tensors, and the limit"),
        (b"GGUF", 12, struct.pack("<Q", 1 << 60), "entries of metadata"),
        (b"ggml.tokens", 8, struct.pack("<Q", 1 << 60), "items"),
        (b"ggml.tokens", 16, struct.pack("<Q", (1 << 64) - 1), "cut short or damaged"),
        (b"ggml.tokens", 24, b"\xff", "not UTF-8"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "type number 999"),
        (b"token_embd.weight", 24, struct.pack("<Q", 0), "overlap"),
    ],
)
def test_a_damaged_header_is_refused(sound, after, skip, new, cause):
    data = sound.read_bytes()
    place = data.index(after) + len(after) + skip
    refused(altered(sound, data[:place] + new + data[place + len(new) :]), cause)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(strategies.integers(8, 1200) | strategies.integers(-2000, -1))
def test_a_cut_file_is_refused(sound, length):
    refused(altered(sound, sound.read_bytes()[:length]), "cut short")


@settings(max_examples=80, derandomize=True, deadline=None)
@given(strategies.integers(0, 1200), strategies.binary(min_size=1, max_size=8))
def test_any_damage_to_a_header_is_harmless_or_refused(sound, place, new):
    data = sound.read_bytes()
    with contextlib.suppress(language.UnsupportedModel):
        matrices(language.build_lazily(altered(sound, data[:place] + new + data[place + len(new) :]), 64))
