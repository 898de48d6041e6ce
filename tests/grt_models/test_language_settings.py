"""Each setting of a language model either acts as it does in transformers, or is refused by name."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from grt.bench import sealed as bench
from grt.sealed.prompts import chunks
from grt_models import language
from support.sealed import tiny_checkpoint

PROMPTS = [[7], [n * 5 % 43 for n in range(1, 41)]]
EVEN = list(range(0, 50, 2))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 96}


def model(folder, family="llama", generation=None, omit=(), **config):
    tiny_checkpoint(folder, family, **config)
    written = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in written.items() if k not in omit}))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def change_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def answers(folder):
    return bench.by_onnxruntime(folder, [chunks(each, bench.NEW_TOKENS, 32, 256) for each in PROMPTS])[0]


def assert_as_in_transformers(folder):
    found = answers(folder)
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    assert found == bench.by_transformers(folder, PROMPTS)


def graph(folder):
    return language.build(folder).SerializeToString()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_scaling": {"rope_type": "default"}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        (
            "llama",
            {"sliding_window": 256, "generation": {"eos_token_id": 49, "cache_implementation": "static"}},
        ),
        ("llama", {"sliding_window": 4, "layer_types": ["full_attention"] * 2}),
        ("llama", {"sliding_window": 4, "use_cache": False}),
        ("llama", {"tie_word_embeddings": True}),  # the file's lm_head differs, and wins
        ("llama", {"omit": ["max_position_embeddings"], "hidden_act": "swish"}),
        ("llama", {"repetition_penalty": 2.0, "generation": {"eos_token_id": 49}}),
        ("llama", {"generation": {"eos_token_id": 49, "repetition_penalty": 1.0, "suppress_tokens": []}}),
        ("llama", {"generation": {"eos_token_id": 49, "do_sample": True, "top_k": 5, "max_length": 9}}),
        ("gpt2", {"activation_function": "gelu_pytorch_tanh"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_settings_that_change_nothing_leave_the_graph_alone(tmp_path, family, settings):
    folder = model(tmp_path / "set", family, **settings)
    assert graph(folder) == graph(model(tmp_path / "plain", family))
    assert_as_in_transformers(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": {"type": "linear", "factor": 8}}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 500.0}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", **LLAMA3, **SHORT}}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **SHORT}}),
        (
            "llama",
            {"rope_scaling": {"type": "yarn", "factor": 9.0, "truncate": False, "attention_factor": 0.8}},
        ),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 9.0, "truncate": None}}),
        ("llama", {"sliding_window": 4}),
        ("gpt2", {"sliding_window": 3}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"hidden_act": "quick_gelu"}),
        ("llama", {"hidden_act": "relu"}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"num_attention_heads": 2}),
        ("llama", {"repetition_penalty": 1.5}),
        ("gpt2", {"generation": {"repetition_penalty": 1.5}}),
        ("llama", {"generation": {"repetition_penalty": 0.7, "eos_token_id": 49}}),
        ("llama", {"generation": {"suppress_tokens": [*EVEN, 99]}}),
        ("llama", {"generation": {"begin_suppress_tokens": list(range(1, 50))}}),
        ("llama", {"generation": {"bad_words_ids": [[n] for n in EVEN], "eos_token_id": 2}}),
        ("llama", {"generation": {"eos_token_id": list(range(45)), "min_length": 42}}),
        ("llama", {"generation": {"eos_token_id": list(range(45)), "min_new_tokens": 5, "min_length": 60}}),
    ],
    ids=str,
)
def test_settings_change_the_answer_as_in_transformers(tmp_path, family, settings):
    folder = model(tmp_path / "set", family, **settings)
    ends = settings.get("generation", {"eos_token_id": 49}).get("eos_token_id")
    assert answers(folder) != answers(model(tmp_path / "plain", family, eos_token_id=ends))
    assert_as_in_transformers(folder)


def test_a_null_truncate_means_false(tmp_path):
    def yarn(name, **truncate):
        return graph(model(tmp_path / name, rope_scaling={"type": "yarn", "factor": 9.0, **truncate}))

    assert yarn("null", truncate=None) == yarn("false", truncate=False) != yarn("absent")


def test_end_tokens_come_from_the_generation_settings_alone(tmp_path):
    folder = model(tmp_path / "model", eos_token_id=list(range(50)), generation={"max_length": 9})
    assert list(map(len, answers(folder))) == [bench.NEW_TOKENS] * 2
    assert_as_in_transformers(folder)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"rope_scaling": {"rope_type": "longrope", "long_factor": [1.25] * 64}}, 'rope_type="longrope"'),
        ({"rope_parameters": {"type": "linear"}}, "factor in config.json's rope_parameters must be"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"sliding_window": 4, "generation": {"cache_implementation": "static"}}, "cache_implementation"),
        ({"sliding_window": 4, "generation": {"prompt_lookup_num_tokens": 3}}, "prompt_lookup_num_tokens"),
        ({"sliding_window": 4, "generation": {"assistant_early_exit": 1}}, "assistant_early_exit"),
        ({"sliding_window": 4, "generation": {"use_mtp": True}}, "use_mtp"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "k_proj.weight has the shape [16, 32]"),
        ({"num_beams": 4}, "num_beams=4 in config.json"),
        ({"generation": {"no_repeat_ngram_size": 2}}, "no_repeat_ngram_size=2 in generation_config.json"),
        ({"generation": {"bad_words_ids": [[1, 2]]}}, "bad_words_ids"),
        ({"generation": {"forced_eos_token_id": 0}}, "forced_eos_token_id"),
        ({"generation": {"stop_strings": ["x"]}}, "stop_strings"),
        ({"generation": {"repetition_penalty": 0}}, "repetition_penalty"),
        ({"generation": {"suppress_tokens": ["a"]}}, "suppress_tokens"),
        ({"generation": []}, "generation_config.json"),
    ],
    ids=str,
)
def test_other_settings_are_refused_by_name(tmp_path, settings, name):
    with pytest.raises(language.UnsupportedModel, match=re.escape(name)):
        language.build(model(tmp_path / "model", **settings))


def test_a_long_value_is_shortened_between_words(tmp_path):
    with pytest.raises(language.UnsupportedModel, match=r'stop_strings=\[("unabridged", )+\.\.\. in'):
        language.build(model(tmp_path / "model", stop_strings=["unabridged"] * 40))


def test_every_generation_setting_of_transformers_has_been_considered(tmp_path):
    transformers = pytest.importorskip("transformers")
    built = """eos_token_id repetition_penalty suppress_tokens begin_suppress_tokens bad_words_ids min_length
        min_new_tokens"""
    sampling = "do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff"
    beams = "early_stopping length_penalty diversity_penalty num_beam_groups num_return_sequences low_memory"
    speed = """use_cache cache_implementation cache_config max_cache_len prefill_chunk_size compile_config
        disable_compile continuous_batching_config use_mtp is_assistant num_assistant_tokens speculation_type
        num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit assistant_lookbehind
        target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size"""
    others = """max_length max_new_tokens renormalize_logits pad_token_id bos_token_id decoder_start_token_id
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
        transformers_version _from_model_config _commit_hash"""
    folder = model(tmp_path / "model")
    for key in (
        vars(transformers.GenerationConfig()).keys() - f"{built} {sampling} {beams} {speed} {others}".split()
    ):
        (folder / "generation_config.json").write_text(json.dumps({key: 3}))
        with pytest.raises(language.UnsupportedModel, match=key):
            language.build(folder)


def test_an_omitted_n_positions_is_1024(tmp_path):
    folder = model(tmp_path / "model", "gpt2", omit=["n_positions"])
    change_weights(
        folder, lambda it: it | {"transformer.wpe.weight": np.tile(it["transformer.wpe.weight"], (4, 1))}
    )
    with pytest.raises(language.UnsupportedModel, match="from 2 to 1024"):
        language.build(folder, 1025)
    assert_as_in_transformers(folder)


@pytest.mark.parametrize("kept", [["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]])
def test_tied_weights_are_one_whichever_the_file_keeps(tmp_path, kept):
    def tie(weights):
        shared, _ = weights.pop("lm_head.weight"), weights.pop("model.embed_tokens.weight")
        return weights | {f"{name}.weight": shared for name in kept}

    folder = change_weights(model(tmp_path / "model", tie_word_embeddings=True), tie)
    assert [it.dims for it in language.build(folder).graph.initializer].count([50, 32]) == 1
    assert_as_in_transformers(folder)


@pytest.mark.parametrize("settings", [{}, {"attention_bias": True}, {"mlp_bias": True}], ids=str)
def test_a_bias_counts_only_if_the_config_has_it(tmp_path, settings):
    def add_biases(weights):
        layers = {name: it for name, it in weights.items() if "_proj" in name or "lm_head" in name}
        return weights | {name.replace("weight", "bias"): it[:, 0] * 4 for name, it in layers.items()}

    folder = change_weights(model(tmp_path / "model", **settings), add_biases)
    assert (graph(folder) == graph(model(tmp_path / "plain"))) == (not settings)
    assert_as_in_transformers(folder)


def stale(weights):
    return {name: -values for name, values in weights.items()}


def shard(folder, weights):
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.parametrize("layout", ["single", "single and index", "index", "named in config"])
def test_only_the_files_that_transformers_reads_are_read(tmp_path, layout):
    named = {"transformers_weights": "chosen.safetensors"} if layout == "named in config" else {}
    folder = model(tmp_path / "model", **named)
    weights = load_file(folder / "model.safetensors")
    save_file(stale(weights), folder / "model_old.safetensors")
    if layout == "single and index":
        shard(folder, stale(weights))
    elif layout == "index":
        shard(folder, weights)
        (folder / "model.safetensors").unlink()
    elif named:
        save_file(weights, folder / "chosen.safetensors")
        change_weights(folder, stale)
    assert graph(folder) == graph(model(tmp_path / "plain"))
    assert_as_in_transformers(folder)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["gone.safetensors"], "which is missing"),
        (["../model/a.safetensors"], "not a safetensors file in the model's folder"),
        (["a.safetensors", "b.safetensors"], "two shards hold different values"),
        ([], "weight_map"),
    ],
)
def test_a_broken_index_is_refused(tmp_path, files, cause):
    folder = model(tmp_path / "model")
    save_file(stale(load_file(folder / "model.safetensors")), folder / "b.safetensors")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(files))}))
    with pytest.raises(language.UnsupportedModel, match=cause):
        language.build(folder)


def test_an_adapter_is_not_passed_over(tmp_path):
    (model(tmp_path / "model") / "adapter_config.json").write_text("{}")
    with pytest.raises(language.UnsupportedModel, match="give that as --adapter"):
        language.build(tmp_path / "model")


@pytest.mark.parametrize("room_mib", [32, 96, 160])
def test_memory_that_runs_out_while_weights_load_is_a_memory_error(tmp_path, room_mib):
    """The room is too small for the library to map the file while it checks it, or is enough for that."""
    unused = {"unused": np.zeros(16 << 20, np.float32)}
    folder = change_weights(model(tmp_path / "model"), lambda weights: weights | unused)
    code = f"""
import pathlib, resource, safetensors.numpy
from grt_models import language
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + {room_mib << 20}, resource.RLIM_INFINITY))
try:
    language.build(pathlib.Path({str(folder)!r}))
except MemoryError:
    print("out of memory")
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stderr) == (0, "")
    assert ("out of memory" in process.stdout) == (room_mib < 64)


def test_a_model_that_could_never_fit_is_refused_before_its_weights_are_asked_for(tmp_path):
    sizes = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | heads))

    def find(name):
        return tmp_path / name if name == "config.json" else None

    with pytest.raises(language.UnsupportedModel, match="over 32,640 MiB even at 4 bits"):
        language.find_files(find, memory=24 << 30)
    with pytest.raises(language.UnsupportedModel, match="has neither model"):
        language.find_files(find, memory=48 << 30)
