"""Describes the model in a GGUF file with the settings and names of transformers."""

from pathlib import Path

import gguf

from grt_models.language.checkpoint import Checkpoint
from grt_models.language.gguf_file import GgufFile
from grt_models.language.settings import ModelSettings, UnsupportedModel, shown

_SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rope_theta": "rope.freq_base",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}


def open_gguf(path: Path) -> tuple[ModelSettings, Checkpoint]:
    file = GgufFile(path)
    if (kind := file.metadata.get("general.architecture")) != "llama":
        raise UnsupportedModel(f"the architecture {shown(kind)} is not supported, only llama")
    values = {name: file.metadata.get(f"llama.{key}") for name, key in _SETTINGS.items()}
    values |= {"tie_word_embeddings": True, "eos_token_id": file.metadata.get("tokenizer.ggml.eos_token_id")}
    config = ModelSettings(values, path.name)
    size = config.integer("head_dim", config.integer("hidden_size") // config.integer("num_attention_heads"))
    layers = range(config.integer("num_hidden_layers"))
    parts = ["input_layernorm", "post_attention_layernorm", *(f"self_attn.{n}_proj" for n in "qkvo")]
    parts += [f"mlp.{n}_proj" for n in ("gate", "up", "down")]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(layers))
    own = [
        "lm_head",
        "model.embed_tokens",
        "model.norm",
        *(f"model.layers.{n}.{p}" for n in layers for p in parts),
    ]
    known = {f"{names.get_name(name)}.weight": f"{name}.weight" for name in own}
    tensors = {}
    for name, tensor in file.tensors.items():
        if name not in known:
            raise UnsupportedModel(f"the tensor {shown(name)} is not supported; use another model")
        turned = name.endswith(("attn_q.weight", "attn_k.weight"))
        tensors[known[name]] = tensor.with_pairs_apart(size) if turned else tensor
    return config, Checkpoint(tensors)
