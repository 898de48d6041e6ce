"""Defines `Design`, which holds one model's sizes and settings, and reads it from config.json."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from grt_models.language.activations import ACTIVATIONS
from grt_models.language.families import FAMILIES, Family, Projections
from grt_models.language.rope import Rope, read_rope, read_ropes_by_layer_type
from grt_models.language.settings import ModelSettings, UnsupportedModel, shown

MAX_LAYERS = 1024
MAX_HEAD_SIZE = 1 << 16

# What would change the arithmetic and is not built, each with the value at which it does nothing.
_NOT_BUILT: dict[str, object] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "configuration_files": [],
    "is_causal": True,
    "is_encoder_decoder": False,
    "kv_sharing_modes": None,
    "num_kv_shared_layers": 0,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": None,
}
_NOT_BUILT_IN_GEMMA = {"attn_logit_softcapping": None, "use_bidirectional_attention": False}
# transformers takes these by Llama's names in every family, and prefers those.
_COMMON_NAMES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")
_MEANINGFUL_NULLS = ("sliding_window", "num_key_value_heads")
_LAYER_TYPES = ("full_attention", "sliding_attention")


class LayerDesign(NamedTuple):
    attention_scale: float
    window: int | None
    rope: Rope | None


class Design(NamedTuple):
    family: Family
    layers: Sequence[LayerDesign]
    width: int
    heads: int
    kept_heads: int  # of keys and values
    head_size: int
    longest: int
    activation: str
    epsilon: float
    biased: Collection[Projections]
    tied: bool
    logit_cap: float | None


def text_settings(config: ModelSettings) -> ModelSettings:
    """Returns the settings of the model's part for text, which in most families is all of it."""
    if config.get("model_type") != "gemma3":
        return config
    config.require(_NOT_BUILT)
    text = config.section("text_config").with_defaults({"model_type": "gemma3_text"}, _MEANINGFUL_NULLS)
    # transformers passes over the cap in such a model, though it applies it to the text part on its own.
    text.require({"model_type": "gemma3_text", "final_logit_softcapping": None})
    return text.with_values({"tie_word_embeddings": config.flag("tie_word_embeddings", True)})


def read_design(config: ModelSettings) -> Design:
    """Checks the settings of a model for text, and needs no weights."""
    if (kind := config.get("model_type")) not in tuple(FAMILIES):
        raise UnsupportedModel(
            f"models of type {shown(kind)} are not supported, only {', '.join(['gemma3', *FAMILIES])}"
        )
    family = FAMILIES[kind]
    config.require(_NOT_BUILT | (_NOT_BUILT_IN_GEMMA if family.capped_logits else {}))
    given = config.values

    def key(name: str) -> str:
        return name if name in _COMMON_NAMES and name in given else family.own_names.get(name, name)

    config = config.with_defaults({key(name): it for name, it in family.defaults.items()}, _MEANINGFUL_NULLS)
    count = config.integer(key("num_hidden_layers"), most=MAX_LAYERS)
    width, longest = config.integer(key("hidden_size")), config.integer(key("max_position_embeddings"))
    if family.names.positions:
        heads = kept_heads = config.integer(key("num_attention_heads"))
        head_size, spare = divmod(width, heads)
        if spare:
            raise config.invalid(key("num_attention_heads"), f"a divisor of {key('hidden_size')}")
    else:
        heads, kept_heads, head_size = read_heads(
            config, width, "num_attention_heads", "num_key_value_heads", "head_dim"
        )
    windows = _windows(family, config, count)
    scales = _attention_scales(family, config, count, head_size)
    capped = family.capped_logits and "final_logit_softcapping" in given
    return Design(
        family,
        list(map(LayerDesign, scales, windows, _ropes(family, config, windows, head_size, longest))),
        width,
        heads,
        kept_heads,
        head_size,
        longest,
        activation=config.choice(key("hidden_act"), None, ACTIVATIONS),
        epsilon=config.positive(key("rms_norm_eps")),
        biased=[
            part for part, it in family.biases.items() if (config.get(it) if isinstance(it, str) else it)
        ],
        tied=bool(config.get("tie_word_embeddings")),
        logit_cap=config.positive("final_logit_softcapping") if capped else None,
    )


def read_heads(
    settings: ModelSettings, width: int, heads_key: str, kept_key: str, size_key: str
) -> tuple[int, int, int]:
    """Returns the numbers of heads for queries and for keys, and the size of each, for rotary positions."""
    heads = settings.integer(heads_key)
    kept_heads, size = settings.integer(kept_key, heads), settings.integer(size_key, width // heads)
    if heads % kept_heads:
        raise settings.invalid(kept_key, f"a divisor of {heads_key}")
    if size % 2 or size > MAX_HEAD_SIZE:
        raise settings.invalid(size_key, f"an even number up to {MAX_HEAD_SIZE}")
    return heads, kept_heads, size


def _attention_scales(family: Family, config: ModelSettings, count: int, head_size: int) -> list[float]:
    scale = float(head_size**-0.5)
    match family.scaling:
        case "by setting":
            scale = config.positive("query_pre_attn_scalar") ** -0.5
        case "by flags":
            scale = scale if config.get("scale_attn_weights", True) else 1.0
            if config.get("scale_attn_by_inverse_layer_idx"):
                return [scale / (number + 1) for number in range(count)]
        case "none":
            scale = 1.0
    return [scale] * count


def _windows(family: Family, config: ModelSettings, count: int) -> list[int | None]:
    """Returns the window of each layer, which holds for the prompt as well as for the answer."""
    size_key, windowed = "sliding_window", "sliding_window" in config.values
    match family.windows:
        case "answer":
            return [None] * count
        case "everywhere":
            config.require({"layer_types": None}, "remove it")
            sliding = [windowed] * count
        case "listed":
            sliding = _listed(config, count) or [windowed] * count
        case "last layers":
            used = config.flag("use_sliding_window", False)
            first = config.integer("max_window_layers", least=0) if used and windowed else count
            sliding = _listed(config, count) or [number >= first for number in range(count)]
            if any(sliding) and not used:
                raise config.invalid("use_sliding_window", "true if layer_types has sliding_attention")
        case "pattern":
            sliding = _listed(config, count) or all_but_every(config.integer("sliding_window_pattern"), count)
        case "local":
            config.require({"sliding_window": None, "layer_types": None}, "remove it")
            size_key, sliding = "window_size", _local_layers(config, count)
    return [config.integer(size_key) if slides else None for slides in sliding]


def all_but_every(period: int, count: int) -> list[bool]:
    """Returns whether each layer has a window, if the last in each period has none."""
    return [(number + 1) % period > 0 for number in range(count)]


def _listed(config: ModelSettings, count: int) -> list[bool] | None:
    if (kinds := config.get("layer_types")) is None:
        return None
    if not isinstance(kinds, list) or len(kinds) != count or any(kind not in _LAYER_TYPES for kind in kinds):
        raise config.invalid("layer_types", f"a list with {' or '.join(_LAYER_TYPES)} for each layer")
    return [kind == "sliding_attention" for kind in kinds]


def _local_layers(config: ModelSettings, count: int) -> list[bool]:
    invalid = config.invalid(
        "attention_types", 'like [[["global", "local"], 12]], with a type for each layer'
    )
    runs = config.get("attention_types")
    kinds: list[object] = []
    for run in runs if isinstance(runs, list) else [runs]:
        match run:
            case [list(period), int(times)] if 0 <= times <= (count - len(kinds)) // max(len(period), 1):
                kinds += period * times
            case _:
                raise invalid
    if len(kinds) != count or any(kind not in ("global", "local") for kind in kinds):
        raise invalid
    return [kind == "local" for kind in kinds]


def _ropes(
    family: Family, config: ModelSettings, windows: Sequence[int | None], head_size: int, longest: int
) -> list[Rope | None]:
    if family.names.positions:
        return [None] * len(windows)
    if family.rotation == "by layer type":
        full, sliding = read_ropes_by_layer_type(config, head_size, longest)
    else:
        full = sliding = read_rope(config, head_size, longest, family.rotation == "long or partial")
    return [sliding if window else full for window in windows]
