"""Reads the design, the weights and the end tokens of a GGUF file, as llama.cpp's converter writes them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf

from grt_models.language.checkpoint import MAX_SHARDS, Checkpoint
from grt_models.language.design import MAX_LAYERS, Design, LayerDesign, all_but_every, read_heads
from grt_models.language.families import FAMILIES, Family, Names
from grt_models.language.gguf_file import GgufFile
from grt_models.language.rope import DEFAULT_BASE, Floats, Rope
from grt_models.language.settings import ModelSettings, UnsupportedModel, shown
from grt_models.language.tensors import StoredTensor

# Mistral's files have the architecture llama, and GPT-Neo has none.
_ARCHITECTURES = {
    "gemma3": FAMILIES["gemma3_text"],
    "gpt2": FAMILIES["gpt2"],
    "llama": FAMILIES["llama"]._replace(paired_rows=True),
    "phi3": FAMILIES["phi3"],
    "qwen2": FAMILIES["qwen2"],
    "qwen3": FAMILIES["qwen3"],
}

# An architecture's settings that may go unread, and those that must have the value at which they do nothing.
# Any other that is not read is refused.
_DESCRIPTIVE = (
    "attention.layer_norm_epsilon",
    "feed_forward_length",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
    "vocab_size",
)
_NEUTRAL = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "rope.scaling.yarn_ext_factor": 1,
}
_LARGEST_GEMMA = 62  # layers. The file does not say that this model scales attention in its own way.

_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file names one or two end tokens where a model may have more, so llama.cpp also knows them by their text.
_END_TEXTS = frozenset(
    """<|endoftext|> <|end_of_text|> <|end|> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <eos> <end_of_turn>
    <end_of_utterance> <EOT> _<EOT> [EOT] [EOS] <\uff5cend\u2581of\u2581sentence\uff5c>
    <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>
    <|file_sep|>""".split()  # noqa: SIM905
)
_END_IF_CONTROL = "</s>"  # In Qwen's and Gemma's vocabularies, it is a tag of HTML.


class GgufModel(NamedTuple):
    design: Design
    checkpoint: Checkpoint
    end_tokens: list[int]


class _WatchedSettings(ModelSettings):
    """Notes which settings are read."""

    def __init__(self, values: Mapping[str, Any], file: str) -> None:
        super().__init__(values, file)
        self.unread = dict.fromkeys(values)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.pop(key, None)
        return super().get(key, default)


def open_gguf(path: Path) -> GgufModel:
    file = GgufFile(path)
    # The tokeniser's long arrays stay unread.
    general = ModelSettings(
        {k: file.metadata[k] for k in file.metadata if not k.startswith("tokenizer.")}, path.name
    )
    tensors = _with_other_shards(file, general)
    general.require({"general.type": "model"}, "use the file of a whole language model")
    # These say that the weights are stored in another basis.
    general.require({key: None for key in general.values if key.startswith("prism.hadamard.")})
    architecture = general.choice("general.architecture", None, _ARCHITECTURES)
    checkpoint = Checkpoint(tensors, path.name)
    own = {key: value for key, value in general.values.items() if key.startswith(f"{architecture}.")}
    design = _read_design(architecture, _WatchedSettings(own, path.name), checkpoint)
    return GgufModel(design, checkpoint, _end_tokens(file))


def _with_other_shards(first: GgufFile, general: ModelSettings) -> dict[str, StoredTensor]:
    """Returns the tensors of all of the model's files, which are named as llama-gguf-split names them."""
    tensors, count = dict(first.tensors), general.integer("split.count", 1, least=0, most=MAX_SHARDS)
    if count < 2:
        return tensors
    ending = f"-of-{count:05}.gguf"
    named = re.fullmatch(f"(.*)-00001{re.escape(ending)}", first.path.name)
    if not named or general.get("split.no"):
        raise UnsupportedModel(
            f"{first.path.name} is one of a model's {count} files; "
            f"give the first, under its original name, which ends in -00001{ending}"
        )
    for number in range(1, count):
        path = first.path.with_name(f"{named[1]}-{number + 1:05}{ending}")
        if not path.is_file():
            raise UnsupportedModel(f"{path} is missing; put all {count} of the model's files in one folder")
        shard = GgufFile(path)
        if shard.metadata.get("split.no") != number or shard.tensors.keys() & tensors.keys():
            raise UnsupportedModel(f"{path} is not file {number + 1} of this model; get a fresh copy")
        tensors |= shard.tensors
    if general.get("split.tensors.count", len(tensors)) != len(tensors):
        raise general.invalid("split.tensors.count", f"{len(tensors)}, as in the model's {count} files")
    return tensors


def _as_converted(family: Family, checkpoint: Checkpoint) -> Family:
    """The converter renames the weights, transposes those of GPT-2, and adds one to Gemma's norms."""
    own = family.names
    names = Names(
        embedding="token_embd",
        final_norm="output_norm",
        layer="blk",
        attention_norm="attn_norm",
        attention_in=("attn_qkv",)
        if checkpoint.find("blk.0.attn_qkv.weight")
        else ("attn_q", "attn_k", "attn_v"),
        attention_out="attn_output",
        mlp_norm="ffn_norm",
        mlp_in=("ffn_gate", "ffn_up")[-len(own.mlp_in) :],
        mlp_out="ffn_down",
        head_norms=own.head_norms and ("attn_q_norm", "attn_k_norm"),
        result_norms=own.result_norms and ("post_attention_norm", "post_ffw_norm"),
        positions=own.positions and "position_embd",
        head="output",
    )
    return family._replace(names=names, original_names=own, by_columns=False, norm_offset=0)


def _read_design(architecture: str, settings: _WatchedSettings, checkpoint: Checkpoint) -> Design:
    family, own = _as_converted(_ARCHITECTURES[architecture], checkpoint), f"{architecture}."
    settings.require({own + key: value for key, value in _NEUTRAL.items()})
    count = settings.integer(own + "block_count", most=MAX_LAYERS)
    width, longest = settings.integer(own + "embedding_length"), settings.integer(own + "context_length")
    keys = (own + f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length"))
    heads, kept_heads, head_size = read_heads(settings, width, *keys)
    settings.require({own + "attention.value_length": head_size})

    windows = _windows(family, settings, own, count)
    full = sliding = None
    if not family.names.positions:
        full = sliding = _rope(family, settings, own, checkpoint, head_size, longest)
    if family.rotation == "by layer type":
        sliding = Rope(settings.positive(own + "rope.freq_base_swa", DEFAULT_BASE), head_size)
    by_width = family.scaling == "by setting" and count == _LARGEST_GEMMA
    scale = float((width / heads if by_width else head_size) ** -0.5)
    cap = own + "final_logit_softcapping"
    design = Design(
        family,
        [LayerDesign(scale, window, sliding if window else full) for window in windows],
        width,
        heads,
        kept_heads,
        head_size,
        longest,
        activation=str(family.defaults["hidden_act"]),
        epsilon=settings.positive(
            own + f"attention.layer_norm_{'' if family.centred_norms else 'rms_'}epsilon"
        ),
        biased=("attention_in", "attention_out", "mlp"),  # Each bias that the file has counts.
        tied=not checkpoint.find("output.weight"),
        logit_cap=settings.positive(cap) if family.capped_logits and settings.get(cap) else None,
    )
    for key in settings.unread:
        if key.removeprefix(own) not in _DESCRIPTIVE:
            raise settings.refusal(key, "use another model")
    return design


def _windows(family: Family, settings: ModelSettings, own: str, count: int) -> list[int | None]:
    size, key = (
        settings.integer(own + "attention.sliding_window", 0, least=0),
        own + "attention.sliding_window_pattern",
    )
    sliding = settings.get(key, family.defaults.get("sliding_window_pattern", 0))
    if type(sliding) is int and sliding >= 0:
        sliding = all_but_every(sliding, count) if sliding else [True] * count
    if not isinstance(sliding, list) or len(sliding) != count or any(it not in (0, 1) for it in sliding):
        raise settings.invalid(key, "a period, or a flag for each layer")
    return [size if size and slides else None for slides in sliding]


def _rope(
    family: Family, settings: ModelSettings, own: str, checkpoint: Checkpoint, head_size: int, longest: int
) -> Rope:
    extended, scaling = family.rotation == "long or partial", own + "rope.scaling."
    turning = settings.integer(own + "rope.dimension_count", head_size)
    if turning % 2 or turning > head_size or (turning < head_size and not extended):
        raise settings.refusal(own + "rope.dimension_count", "use a model whose whole heads turn")
    base = settings.positive(own + "rope.freq_base", DEFAULT_BASE)
    rope = Rope(base, head_size, turning)
    trained_length = settings.integer(scaling + "original_context_length", 0, least=0) or longest
    factor_key = scaling + "factor" if scaling + "factor" in settings.values else own + "rope.scale_linear"
    factor = settings.positive(factor_key) if settings.get(factor_key) else 1.0
    kinds = ("none", "linear", "yarn", *["longrope"] * extended)
    kind = settings.choice(scaling + "type", "linear", kinds)
    if kind == "linear":
        rope.slow_down(factor)
    elif kind == "yarn":
        if base <= 1:
            raise settings.invalid(own + "rope.freq_base", "above 1")
        fast, slow = (
            settings.positive(scaling + "yarn_beta_fast", 32),
            settings.positive(scaling + "yarn_beta_slow", 1),
        )
        rope.scale_as_yarn(factor, trained_length, fast, slow, settings.flag(scaling + "yarn_truncate", True))
    rope.gain *= settings.positive(scaling + "attn_factor", 1)

    def factors(name: str) -> Floats:
        values = checkpoint.vector(f"{name}.weight", turning // 2).read()
        if not (values > 0).all():
            raise UnsupportedModel(f"{name}.weight in {settings.file} is not positive; get a fresh copy")
        return values

    if checkpoint.find("rope_freqs.weight"):  # Llama 3's scaling, worked out for each pair
        rope.slow_down(factors("rope_freqs"))
    elif extended and (kind == "longrope" or checkpoint.find("rope_factors_long.weight")):
        rope.scale_by_context(trained_length, factors("rope_factors_short"), factors("rope_factors_long"))
    return rope


def _end_tokens(file: GgufFile) -> list[int]:
    keys = [f"tokenizer.ggml.{name}_token_id" for name in _END_KEYS]
    named = ModelSettings({key: file.metadata.get(key) for key in keys}, file.path.name)
    # Some files say that there is no such token with the largest number.
    ends = {token for key in keys if named.get(key) != (1 << 32) - 1 for token in named.tokens(key)}
    texts, kinds = (file.metadata.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
    if not (isinstance(texts, list) and isinstance(kinds, list)):
        raise UnsupportedModel(f"the tokens in {shown(file.path.name)} are not a list; get a fresh copy")
    for token, text in enumerate(texts):
        if text in _END_TEXTS or (
            text == _END_IF_CONTROL and gguf.TokenType.CONTROL in kinds[token : token + 1]
        ):
            ends.add(token)
    return sorted(ends)
