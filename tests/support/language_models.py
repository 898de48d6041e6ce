"""Tiny random language models in Hugging Face's files and in GGUF, and the scores that they give a text."""

import json
import math

import gguf
import numpy as np
import pytest

from grt.model import Model
from grt_models import language
from support.networks import oracle, run_on_engine

ARCHITECTURES = {"gemma3_text": "gemma3", "ministral": "llama", "mistral": "llama"}
WORDS = 50
TEXT = np.random.default_rng(1).integers(WORDS, size=language.CHUNK + 1)
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "max_position_embeddings": 256,
    "vocab_size": WORDS,
    "bos_token_id": 0,
    "eos_token_id": None,
    "pad_token_id": None,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.2, 4.0, 9.0]}
SLIDING_FIRST = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}

# These have the older spellings, which most published models have.
MODELS = {
    "gemma3_text": GROUPED
    | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5, "sliding_window_pattern": 2}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0},
    "gpt2": {
        "n_layer": 2,
        "n_embd": 32,
        "n_head": 4,
        "n_positions": 256,
        "vocab_size": 50,
        "eos_token_id": None,
    },
    "gpt_neo": {key: value for key, value in SIZES.items() if not key.startswith("num_")}
    | {"num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]], "window_size": 5},
    "llama": GROUPED
    | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 96}, "rope_theta": 500.0},
    "mistral": GROUPED | {"sliding_window": 5, "head_dim": 16},
    "phi3": GROUPED
    | {"sliding_window": 5, "partial_rotary_factor": 0.75}
    | {"rope_scaling": LONG, "original_max_position_embeddings": 16},
    "qwen2": GROUPED | QWEN_WINDOW | {"rope_scaling": YARN},
    "qwen3": GROUPED | QWEN_WINDOW,
}


def config(kind, omit=(), **change):
    return {key: it for key, it in (MODELS[kind] | {"model_type": kind} | change).items() if key not in omit}


def made_by_transformers(folder, config, respelled=False):
    """Saves a model and returns it. With `respelled`, config.json is as transformers writes it today."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    settings = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32).eval()
    random = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape, generator=random) / 2
    model.save_pretrained(folder)
    if not respelled:
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "generation_config.json").unlink()
    return model


def scores_by_transformers(model, text=TEXT):
    import torch

    with torch.no_grad():
        shares = model(torch.tensor(text[None, :-1])).logits[0].log_softmax(-1).numpy()
    return shares[np.arange(len(shares)), text[1:]]


def _feeds(model, text):
    feeds = {port.name: np.zeros(port.shape, port.dtype) for port in model.inputs}
    feeds["count"][:] = count = len(text) - 1
    feeds["tokens"][:count], feeds["targets"][:count] = text[:-1], text[1:]
    return feeds


def scores_by_onnxruntime(source, text=TEXT, context=64):
    proto = language.build(source, context, ["score"])
    return oracle(proto, _feeds(Model.load(proto), text))["scores"]


def scores_by_grt(source, given=(), **options):
    model = Model.load(language.build_lazily(source, 64, stages=["score"], **options))
    return run_on_engine(model.split(), _feeds(model, TEXT) | dict(given))["scores"]


def write_gguf(path, architecture, settings, tensors, other=(), **options):
    """`settings` are the architecture's. A tensor is an array, or its bytes together with its type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in ({f"{architecture}.{key}": it for key, it in settings.items()} | dict(other)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (np.ascontiguousarray(tensor), None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_llama(width=32):
    """Returns the settings and the tensors of a GGUF file of one layer."""
    settings = {"block_count": 1, "context_length": 64, "embedding_length": width}
    settings |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    settings |= {"attention.layer_norm_rms_epsilon": 1e-5}
    rows = {"attn_q": width, "attn_k": width // 2, "attn_v": width // 2, "attn_output": width}
    rows |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), width)
    rows = {f"blk.0.{name}": count for name, count in rows.items()} | {"token_embd": WORDS, "output": WORDS}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, width**-0.5, (count, width)) for name, count in rows.items()}
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        tensors[name] = rng.normal(1, 0.2, width)
    return settings, {f"{name}.weight": values.astype(np.float32) for name, values in tensors.items()}


def converted(path, model):
    """Writes a model of transformers in GGUF, with the conventions of llama.cpp."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    heads, kept = config.num_attention_heads, getattr(config, "num_key_value_heads", None)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(known, config.num_hidden_layers), {}
    for own_name, weight in model.named_parameters():
        name, values = names.get_name(own_name, (".weight", ".bias")), weight.detach().numpy()
        if architecture == "llama" and ("attn_q." in name or "attn_k." in name):
            by_half = values.reshape(heads if "attn_q." in name else kept, 2, -1, values.size // len(values))
            values = np.stack([by_half[:, 0], by_half[:, 1]], 2).reshape(values.shape)
        elif architecture == "gpt2" and name.startswith("blk."):
            values = values.T
        elif architecture == "gemma3" and "norm" in name:
            values = values + 1
        tensors[name] = values
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": heads,
        "attention.head_count_kv": kept,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_epsilon", None),
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
    }
    if kinds := getattr(config, "layer_types", None):
        settings["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if architecture != "gpt2":
        _add_rope(model, settings, tensors)
    return write_gguf(
        path, architecture, settings, tensors, {"tokenizer.ggml.eos_token_id": config.eos_token_id}
    )


def _add_rope(model, settings, tensors):
    config, rope = model.config, model.config.rope_parameters
    if "sliding_attention" in rope:
        settings["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    settings["rope.freq_base"] = float(rope["rope_theta"])
    settings["rope.scaling.original_context_length"] = trained = rope.get("original_max_position_embeddings")
    size = settings["attention.key_length"] or config.hidden_size // config.num_attention_heads
    settings["rope.dimension_count"] = size = int(size * rope.get("partial_rotary_factor", 1))
    if (kind := rope["rope_type"]) in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    elif kind == "llama3":
        unscaled = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = np.float32(unscaled / model.model.rotary_emb.inv_freq.numpy())
    elif kind == "longrope":
        settings["rope.scaling.attn_factor"] = math.log(config.max_position_embeddings, trained) ** 0.5
        tensors |= {f"rope_factors_{it}.weight": np.float32(rope[f"{it}_factor"]) for it in ("long", "short")}


def like_smollm(folder):
    """A random model of one layer, whose files are laid out as SmolLM2's and whose tokens are bytes."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokeniser = Tokenizer(models.BPE({text: n for n, text in enumerate(letters)}, [("t", "h")]))
    tokeniser.pre_tokenizer, tokeniser.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    folder.mkdir(parents=True)
    tokeniser.save(str(folder / "tokenizer.json"))
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(letters)}
    config |= {"max_position_embeddings": 600, "rope_theta": 1e4, "rms_norm_eps": 1e-5}
    (folder / "config.json").write_text(
        json.dumps(config | {"tie_word_embeddings": True, "eos_token_id": []})
    )
    matrices = [*(f"self_attn.{n}_proj" for n in "qkvo"), *(f"mlp.{n}_proj" for n in ("gate", "up", "down"))]
    shapes = {f"layers.0.{name}": (32, 32) for name in matrices} | {"embed_tokens": (len(letters), 32)}
    shapes |= dict.fromkeys(("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"), (32,))
    rng = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder
