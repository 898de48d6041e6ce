"""Finds a language model's settings and weights, and refuses early a model that cannot be built."""

from pathlib import Path
from typing import NamedTuple

from grt_models.language.checkpoint import Checkpoint, Find, read_safetensors, weight_files
from grt_models.language.decoding import WAY_OUT, Decoding
from grt_models.language.families import FAMILIES, Family
from grt_models.language.settings import ModelSettings, UnsupportedModel, shown
from grt_models.onnx_writer import OnnxWriter

LEAST_CONTEXT = 2


class Network(NamedTuple):
    """A model whose weights are found, ready to write its layers into a graph."""

    family: Family
    decoding: Decoding
    answer_window: int  # how many of the latest tokens a new one sees, whatever its layer's own window
    context: int


def open_network(
    graph: OnnxWriter, source: Path, context: int, quantise: str | None, at_most: bool
) -> Network:
    """Opens a model's folder or GGUF file. With `at_most`, a context above the model's own becomes that."""
    if source.is_dir():
        parts = _gather(lambda name: source / name if (source / name).is_file() else None, context)
        checkpoint = Checkpoint(read_safetensors(parts.weights))
    else:
        from grt_models.language.gguf_models import open_gguf

        config, checkpoint = open_gguf(source)
        parts = _Parts(FAMILIES["llama"](config), Decoding(config), context, [])
    context = min(context, parts.family.longest) if at_most else context
    parts.family.load(graph, checkpoint, context)
    if not LEAST_CONTEXT <= context <= parts.family.longest:
        raise UnsupportedModel(
            f"this model's context is from {LEAST_CONTEXT} to {parts.family.longest} tokens, not {context}"
        )
    return Network(parts.family, parts.decoding, parts.window, context)


class _Parts(NamedTuple):
    family: Family
    decoding: Decoding
    window: int
    weights: list[Path]


def _gather(find: Find, context: int = LEAST_CONTEXT) -> _Parts:
    """Asks for the weights last, so that a model which cannot be built is refused before they download."""
    if not (path := find("config.json")):
        raise UnsupportedModel("the model has no config.json; check its name or its folder")
    config = ModelSettings.read(path)
    if (kind := config.get("model_type")) not in tuple(FAMILIES):
        raise UnsupportedModel(
            f"models of type {shown(kind)} are not supported, only {' and '.join(FAMILIES)}"
        )
    family = FAMILIES[kind](config)
    # transformers takes all generation settings from one file, and never mixes the two.
    generation = ModelSettings.read(path) if (path := find("generation_config.json")) else config
    decoding, window = Decoding(generation), _window(config, generation, context)
    if find("adapter_config.json"):
        raise UnsupportedModel(
            "the model has an adapter (adapter_config.json), which is not supported; "
            "merge it into the weights, and save the result in a new folder"
        )
    return _Parts(family, decoding, window, weight_files(find, config))


def find_files(find: Find) -> None:
    """Calls `find` for each file that `build` will read, so that a downloader can fetch just those.

    Raises UnsupportedModel, before any weights are asked for, if the settings rule the model out.
    """
    _gather(find)


def _window(config: ModelSettings, generation: ModelSettings, context: int) -> int:
    """How many of the latest tokens a new one attends to.

    In these families transformers applies a sliding window through its cache, and so not within the prompt.
    """
    kinds = config.get("layer_types", ["sliding_attention"])
    if not isinstance(kinds, list) or set(map(str, kinds)) not in ({"full_attention"}, {"sliding_attention"}):
        raise config.refusal("layer_types", "use a model whose layers are all of one type")
    if (
        kinds[0] == "full_attention"
        or not config.get("sliding_window")
        or not generation.get("use_cache", True)
    ):
        return context
    if (window := config.integer("sliding_window", least=2)) < context:
        # With these, transformers would apply the window to the prompt too, or to parts of it.
        generation.require({"cache_implementation": "dynamic", "prefill_chunk_size": None}, WAY_OUT)
        # Speculative decoding checks several tokens in one pass, and those would see beyond the window.
        speculation = {"prompt_lookup_num_tokens": None, "assistant_early_exit": None, "use_mtp": False}
        generation.require(speculation, WAY_OUT)
    return min(window, context)
