"""Finds a language model's settings and weights, and refuses early a model that cannot be built."""

from pathlib import Path
from typing import NamedTuple

from grt_models.language.checkpoint import Checkpoint, Find, in_folder, read_safetensors, weight_files
from grt_models.language.decoder import Decoder
from grt_models.language.decoding import WAY_OUT, Decoding
from grt_models.language.design import Design, read_design, text_settings
from grt_models.language.low_rank import AnyAdapter
from grt_models.language.settings import ModelSettings, UnsupportedModel, shown
from grt_models.language.weights import Weights, block_type
from grt_models.onnx_writer import OnnxWriter

LEAST_CONTEXT = 2


class Network(NamedTuple):
    """A model whose weights are found, ready to write its layers into a graph."""

    decoder: Decoder
    decoding: Decoding
    answer_window: int  # how many of the latest tokens a new one sees, whatever its layer's own window
    context: int


def open_network(
    graph: OnnxWriter,
    source: Path,
    context: int,
    quantise: str | None,
    at_most: bool,
    adapter: AnyAdapter | None = None,
) -> Network:
    """Opens a model's folder or GGUF file. With `at_most`, a context above the model's own becomes that."""
    target, is_folder = block_type(quantise), source.is_dir()
    if is_folder:
        files = _gather(in_folder(source), context)
        design, decoding, window = files.design, files.decoding, files.window
        checkpoint = Checkpoint(read_safetensors(files.weights), "config.json")
    else:
        from grt_models.language.gguf_models import open_gguf

        design, checkpoint, end_tokens = open_gguf(source)
        decoding, window = Decoding(ModelSettings({"eos_token_id": end_tokens}, source.name)), context
    decoder = Decoder(graph, design, Weights(graph, checkpoint, target), context, at_most, adapter)
    # transformers passes over a tensor that the settings do not call for, but in GGUF each one has an effect.
    if checkpoint.unused and not is_folder:
        raise UnsupportedModel(
            f"{source.name} has the tensor {shown(next(iter(checkpoint.unused)))}, which is not supported; "
            "use another model"
        )
    if not LEAST_CONTEXT <= decoder.context <= decoder.longest:
        raise UnsupportedModel(
            f"this model's context is from {LEAST_CONTEXT} to {decoder.longest} tokens, not {context}"
        )
    return Network(decoder, decoding, min(window, decoder.context), decoder.context)


class _ModelFiles(NamedTuple):
    design: Design
    decoding: Decoding
    window: int
    weights: list[Path]


def _gather(find: Find, context: int = LEAST_CONTEXT, memory: int | None = None) -> _ModelFiles:
    """Asks for the weights last, so that a model which cannot be built is refused before they download."""
    if not (path := find("config.json")):
        if find("adapter_config.json"):
            raise UnsupportedModel("this is an adapter; give it as --adapter, with its base as the model")
        raise UnsupportedModel("the model has no config.json; check its name or its folder")
    config = ModelSettings.read(path)
    text = text_settings(config)
    design = read_design(text)
    if text is not config:  # The part for text is one module of a larger model.
        names = design.family.names._replace(body="model.language_model.")
        design = design._replace(family=design.family._replace(original_names=names))
    if memory is not None and (needed := _least_bytes(design, text)) > memory:
        raise UnsupportedModel(
            f"the weights take over {needed >> 20:,} MiB even at 4 bits, and this machine has "
            f"{memory >> 20:,} MiB of memory; use a smaller model"
        )
    # transformers takes all generation settings from one file, and never mixes the two.
    path = find("generation_config.json")
    generation = ModelSettings.read(path) if path else config.with_defaults(text.values)
    decoding = Decoding(generation)
    window = _window(config, generation, context) if design.family.windows == "answer" else context
    if find("adapter_config.json"):
        raise UnsupportedModel(
            "the model has an adapter (adapter_config.json) among its own files, which is not supported; "
            "move the adapter's files into a folder of their own, and give that as --adapter"
        )
    return _ModelFiles(design, decoding, window, weight_files(find, config))


def _least_bytes(design: Design, config: ModelSettings) -> int:
    """Returns a lower bound on the size of the layers' matrices, at 4 bits."""
    attention = 2 * (design.heads + design.kept_heads) * design.head_size
    mlp = (3 if design.family.gated else 2) * config.integer("intermediate_size", 1)
    return len(design.layers) * design.width * (attention + mlp) // 2


def find_files(find: Find, memory: int | None = None) -> None:
    """Calls `find` for each file that `build` will read, so that a downloader can fetch just those.

    Raises UnsupportedModel, before any weights are asked for, if the settings rule the model out, or if it
    could never fit into this many bytes of `memory`.
    """
    _gather(find, memory=memory)


def _window(config: ModelSettings, generation: ModelSettings, context: int) -> int:
    """Returns how many of the latest tokens a new one attends to.

    In Llama and GPT-2 transformers applies a sliding window through its cache, and so not within the prompt.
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
        # With these, transformers would apply the window to the prompt too, or to files of it.
        generation.require({"cache_implementation": "dynamic", "prefill_chunk_size": None}, WAY_OUT)
        # Speculative decoding checks several tokens in one pass, and those would see beyond the window.
        speculation = {"prompt_lookup_num_tokens": None, "assistant_early_exit": None, "use_mtp": False}
        generation.require(speculation, WAY_OUT)
    return min(window, context)
