"""Lists what differs between the families of models. `decoder` builds them all."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Projections = Literal["attention_in", "attention_out", "mlp"]


class Names(NamedTuple):
    """The names of a model's parts, without ".weight" or ".bias". A part that it lacks has none."""

    embedding: str
    final_norm: str
    layer: str  # The layer's number and the names below follow this.
    attention_norm: str
    attention_in: tuple[str, ...]  # for queries, keys and values, or one for all three
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # the gate and what it scales, or one that holds both or has no gate
    mlp_out: str
    head_norms: tuple[str, ...] = ()  # of each query and key
    result_norms: tuple[str, ...] = ()  # of what attention and the MLP add
    positions: str | None = None  # Without this table, positions are rotary.
    head: str = "lm_head"
    # A new adapter's files need these two.
    body: str = "model."  # what transformers puts before the name of a layer
    fan_in_fan_out: bool = False  # whether its projections there hold their weights as [inputs, outputs]


class Family(NamedTuple):
    names: Names
    # Settings go by Llama's names here. `own_names` has the family's, where they differ.
    defaults: Mapping[str, object]
    own_names: Mapping[str, str] = {}
    # Whether projections have biases, or the setting that decides it.
    biases: Mapping[Projections, bool | str] = {}
    # Which settings say where the sliding window applies. `design` reads each kind.
    windows: Literal["answer", "everywhere", "listed", "last layers", "pattern", "local"] = "answer"
    scaling: Literal["by head size", "by setting", "by flags", "none"] = "by head size"  # of attention
    rotation: Literal["whole heads", "by layer type", "long or partial"] = "whole heads"
    gated: bool = True
    centred_norms: bool = False  # layer normalisation with a bias, rather than by the root mean square
    norm_offset: float = 0  # what to add to the stored weights of a norm
    scaled_embedding: bool = False  # by the square root of the width
    capped_logits: bool = False  # whether final_logit_softcapping applies
    by_columns: bool = False  # whether the layers' matrices are stored as [inputs, outputs]
    paired_rows: bool = False  # whether the two values of a head that turn together are neighbours
    original_names: Names | None = None  # those of transformers, by which adapters go, if `names` differ


_LLAMA_NAMES = Names(
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers",
    attention_norm="input_layernorm",
    attention_in=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
)
_GPT2_NAMES = Names(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h",
    attention_norm="ln_1",
    attention_in=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    body="transformer.",
    fan_in_fan_out=True,
)
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_OPTIONAL_BIASES: dict[Projections, bool | str] = {
    "attention_in": "attention_bias",
    "attention_out": "attention_bias",
}

_LLAMA_DEFAULTS = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GPT_DEFAULTS = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
_GPT_OWN_NAMES = {"hidden_act": "activation_function", "rms_norm_eps": "layer_norm_epsilon"}

# By config.json's model_type.
FAMILIES = {
    "gemma3_text": Family(
        _LLAMA_NAMES._replace(
            mlp_norm="pre_feedforward_layernorm",
            head_norms=_HEAD_NORMS,
            result_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        ),
        {
            "num_hidden_layers": 26,
            "hidden_size": 2304,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "hidden_act": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-6,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1_000_000,
            "rope_local_base_freq": 10_000,
        },
        own_names={"hidden_act": "hidden_activation"},
        biases=_OPTIONAL_BIASES,
        windows="pattern",
        scaling="by setting",
        rotation="by layer type",
        norm_offset=1,
        scaled_embedding=True,
        capped_logits=True,
    ),
    "gpt2": Family(
        _GPT2_NAMES,
        _GPT_DEFAULTS
        | {
            "num_hidden_layers": 12,
            "hidden_size": 768,
            "num_attention_heads": 12,
            "max_position_embeddings": 1024,
        },
        own_names=_GPT_OWN_NAMES
        | {
            "num_hidden_layers": "n_layer",
            "hidden_size": "n_embd",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
        },
        biases={"attention_in": True, "attention_out": True, "mlp": True},
        scaling="by flags",
        gated=False,
        centred_norms=True,
        by_columns=True,
    ),
    "gpt_neo": Family(
        _GPT2_NAMES._replace(
            attention_in=("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
            attention_out="attn.attention.out_proj",
            fan_in_fan_out=False,
        ),
        _GPT_DEFAULTS
        | {
            "num_hidden_layers": 24,
            "hidden_size": 2048,
            "num_attention_heads": 16,
            "max_position_embeddings": 2048,
            "attention_types": [[["global", "local"], 12]],
            "window_size": 256,
        },
        own_names=_GPT_OWN_NAMES | {"num_hidden_layers": "num_layers", "num_attention_heads": "num_heads"},
        biases={"attention_out": True, "mlp": True},
        windows="local",
        scaling="none",
        gated=False,
        centred_norms=True,
    ),
    "llama": Family(_LLAMA_NAMES, _LLAMA_DEFAULTS, biases=_OPTIONAL_BIASES | {"mlp": "mlp_bias"}),
    "mistral": Family(
        _LLAMA_NAMES,
        _LLAMA_DEFAULTS
        | {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        windows="listed",
    ),
    "phi3": Family(
        _LLAMA_NAMES._replace(attention_in=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",)),
        _LLAMA_DEFAULTS
        | {
            "hidden_size": 3072,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        windows="everywhere",
        rotation="long or partial",
    ),
    "qwen2": Family(_LLAMA_NAMES, _QWEN_DEFAULTS, biases={"attention_in": True}, windows="last layers"),
    "qwen3": Family(
        _LLAMA_NAMES._replace(head_norms=_HEAD_NORMS),
        _QWEN_DEFAULTS | {"head_dim": 128},
        biases=_OPTIONAL_BIASES,
        windows="last layers",
    ),
}
