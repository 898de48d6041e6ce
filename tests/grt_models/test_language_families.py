"""Each family of language models gives what transformers gives, from safetensors and from GGUF."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from grt.bench import sealed as bench
from grt.sealed.prompts import chunks
from grt_models import language
from grt_models.language.families import FAMILIES
from grt_models.language.gguf_models import open_gguf
from support.language_models import (
    LLAMA3,
    LONG,
    MODELS,
    SLIDING_FIRST,
    TEXT,
    config,
    converted,
    made_by_transformers,
    scores_by_grt,
    scores_by_onnxruntime,
    scores_by_transformers,
)
from support.sealed import tiny_checkpoint

PROMPT = [n * 5 % 43 for n in range(1, 41)]


def answer(source):
    return bench.by_onnxruntime(source, [chunks(PROMPT, bench.NEW_TOKENS, 32, 256)])[0]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-3)


@pytest.mark.parametrize("kind", MODELS)
def test_a_family_answers_as_in_transformers(tmp_path, kind):
    model = made_by_transformers(tmp_path / "model", config(kind))
    sources = [
        tmp_path / "model",
        *([] if kind == "gpt_neo" else [converted(tmp_path / "model.gguf", model)]),
    ]
    tokens, scores = bench.by_transformers(sources[0], [PROMPT]), scores_by_transformers(model)
    assert len(tokens[0]) == bench.NEW_TOKENS
    for source in sources:
        assert answer(source) == tokens
        assert_close(scores_by_onnxruntime(source), scores)
    assert_close(scores_by_grt(sources[-1]), scores)
    model.save_pretrained(tmp_path / "respelled")
    assert_close(scores_by_onnxruntime(tmp_path / "respelled"), scores)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_family_answers_alike_in_a_sealed_job(tmp_path, kind):
    made_by_transformers(tmp_path / "model", config(kind))
    (tiny_checkpoint(tmp_path / "words", "gpt2") / "tokenizer.json").rename(tmp_path / "model/tokenizer.json")
    results = bench.measure(str(tmp_path / "model"), [" ".join(map(str, PROMPT))], 1, say=lambda text: None)
    assert results.tokens_equal and "transformers" in results.oracles


@pytest.mark.parametrize(
    ("kind", "change", "in_gguf"),
    [
        ("gemma3_text", {"final_logit_softcapping": 2.0}, True),
        ("gemma3_text", {"query_pre_attn_scalar": 5, "attention_bias": True}, False),
        (
            "gemma3_text",
            {"omit": ["sliding_window_pattern", "rope_local_base_freq"], "num_hidden_layers": 7},
            True,
        ),
        (
            "gemma3_text",
            {"hidden_activation": "relu", "hidden_act": "silu", "tie_word_embeddings": False},
            False,
        ),
        ("gpt_neo", {"attention_types": [[["local"], 1], [["global"], 1]], "intermediate_size": None}, False),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, True),
        ("mistral", SLIDING_FIRST, True),
        ("mistral", {"sliding_window": None, "attention_bias": True}, False),
        ("phi3", {"omit": ["rope_scaling"]}, True),
        ("phi3", {"rope_scaling": LONG | {"type": "su", "attention_factor": 0.7}}, False),
        ("phi3", {"rope_scaling": LONG | {"factor": 3.0}}, False),
        ("phi3", {"original_max_position_embeddings": 64}, True),  # The context is no longer than that.
        ("qwen2", {"use_sliding_window": False, "num_key_value_heads": None}, True),
        ("qwen3", SLIDING_FIRST | {"attention_bias": True, "head_dim": 4}, True),
    ],
    ids=str,
)
def test_a_setting_acts_as_in_transformers(tmp_path, kind, change, in_gguf):
    model = made_by_transformers(tmp_path / "model", config(kind, **change))
    assert_close(scores_by_onnxruntime(tmp_path / "model"), scores := scores_by_transformers(model))
    if in_gguf:
        assert_close(scores_by_onnxruntime(converted(tmp_path / "model.gguf", model)), scores)


def test_the_context_chooses_between_short_and_long_factors(tmp_path):
    model, text = made_by_transformers(tmp_path / "model", config("phi3")), TEXT[:17]
    short, long = scores_by_transformers(model, text), scores_by_transformers(model)[:16]
    assert not np.allclose(short, long, atol=0.1)
    assert_close(scores_by_onnxruntime(tmp_path / "model", text, context=16), short)
    assert_close(scores_by_onnxruntime(tmp_path / "model", text, context=17), long)


@pytest.mark.slow
def test_the_largest_gemma_is_known_in_gguf_by_its_layers(tmp_path):
    model = made_by_transformers(tmp_path / "model", config("gemma3_text", num_hidden_layers=62))
    design = open_gguf(converted(tmp_path / "model.gguf", model)).design
    assert {layer.attention_scale for layer in design.layers} == {(32 / 4) ** -0.5}


def test_gemmas_part_for_text_runs_under_either_naming_of_its_weights(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = config("gemma3_text", eos_token_id=list(range(1, 50, 3)))
    whole = {"model_type": "gemma3", "text_config": text, "vision_config": vision | {"image_size": 32}}
    model = made_by_transformers(folder := tmp_path / "model", whole | {"mm_tokens_per_image": 1})
    assert_close(scores_by_onnxruntime(folder), scores := scores_by_transformers(model))
    assert answer(folder) == bench.by_transformers(folder, [PROMPT])
    weights = load_file(folder / "model.safetensors")
    renamed = {
        name.replace("language_model.model.", "model.language_model."): it for name, it in weights.items()
    }
    assert renamed.keys() != weights.keys()
    save_file(renamed, folder / "model.safetensors")
    assert_close(scores_by_onnxruntime(folder), scores)


@pytest.mark.parametrize("kind", MODELS)
def test_omitted_settings_have_the_defaults_of_transformers(kind):
    theirs, family = pytest.importorskip("transformers").AutoConfig.for_model(kind), FAMILIES[kind]
    if kind.startswith("qwen"):
        theirs = type(theirs)(use_sliding_window=True)
    # transformers turns these into other settings, which the tests above compare.
    derived = {"sliding_window_pattern", "rope_theta", "rope_local_base_freq"}
    ours = {family.own_names.get(key, key): it for key, it in family.defaults.items() if key not in derived}
    assert ours == {key: getattr(theirs, key) for key in ours}
    assert theirs.tie_word_embeddings == ours.get("tie_word_embeddings", False)


@pytest.mark.parametrize(
    ("kind", "change", "name"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "rope_theta"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "name it rope_type"),
        ("gemma3_text", {"sliding_window": None}, "sliding_window"),
        ("gpt_neo", {"attention_types": [[["local"], 1 << 40]]}, "attention_types"),
        ("gpt_neo", {"attention_types": [[["local", "sparse"], 1]]}, "attention_types"),
        ("gpt_neo", {"sliding_window": 4}, "sliding_window"),
        ("gpt2", {"n_layer": 1 << 30}, "n_layer in config.json must be at most"),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("phi3", {"partial_rotary_factor": 0.4}, "partial_rotary_factor"),
        ("phi3", {"rope_scaling": LONG | {"long_factor": [1.0]}}, "long_factor"),
        ("phi3", {"rope_scaling": LLAMA3}, "llama3"),
        ("phi3", SLIDING_FIRST, "layer_types"),
        ("qwen2", SLIDING_FIRST | {"use_sliding_window": False}, "use_sliding_window"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"model_type": "qwen3_moe"}, "qwen3_moe"),
    ],
    ids=str,
)
def test_other_settings_are_refused_by_name(tmp_path, kind, change, name):
    (tmp_path / "config.json").write_text(json.dumps(config(kind, **change)))
    with pytest.raises(language.UnsupportedModel, match=re.escape(name)):
        language.build(tmp_path)
