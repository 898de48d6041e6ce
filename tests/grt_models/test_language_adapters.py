"""A LoRA adapter changes a model's answers as in PEFT, whether its values are built in or given later."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from grt.model import Model
from grt_models import language
from grt_models.language import Adapter, AdapterLayout, AdapterShape, UnsupportedModel, adapter_vector
from support.adapters import adapter_like_smollm, made_by_peft
from support.language_models import (
    MODELS,
    config,
    converted,
    like_smollm,
    made_by_transformers,
    scores_by_grt,
    scores_by_transformers,
)
from support.networks import compiled

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return like_smollm(tmp_path_factory.mktemp("adapters") / "base")


def layout_of(source, shape):
    metadata = Model.load(language.build_lazily(source, 64, adapter=shape)).metadata
    return AdapterLayout.from_json(metadata.custom_metadata_map[language.LAYOUT_KEY])


def scores_in_slots(source, adapter, shape, **options):
    vector = adapter_vector(adapter, layout_of(source, shape))
    return scores_by_grt(source, {language.ADAPTER_INPUT: vector}, adapter=shape, **options)


@pytest.mark.parametrize(
    "kind", [pytest.param(it, marks=[] if it in ("llama", "phi3") else pytest.mark.slow) for it in MODELS]
)
def test_an_adapter_answers_as_in_peft(tmp_path, kind):
    model = made_by_transformers(tmp_path / "model", config(kind))
    other = tmp_path / "model" if kind == "gpt_neo" else converted(tmp_path / "model.gguf", model)
    plain = scores_by_transformers(model)
    wanted = scores_by_transformers(made_by_peft(tmp_path / "adapter", model))
    assert np.abs(wanted - plain).max() > 0.1
    adapter = Adapter(tmp_path / "adapter")
    np.testing.assert_allclose(scores_by_grt(tmp_path / "model", adapter=adapter), wanted, atol=2e-3)
    np.testing.assert_allclose(scores_in_slots(other, adapter, AdapterShape(4)), wanted, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["k_proj", "mlp.up_proj"], "use_rslora": True},
        {"target_modules": r".*\.1\..*(q|down)_proj"},
        {"target_modules": ["v_proj"], "layers_to_transform": 0},
        {"exclude_modules": ["o_proj"], "rank_pattern": {"1.mlp.up_proj": 1}, "alpha_pattern": {"q_.*": 9}},
    ],
)
def test_pefts_settings_apply(tmp_path, options):
    model = made_by_transformers(tmp_path / "model", config("llama"))
    wanted = scores_by_transformers(made_by_peft(tmp_path / "adapter", model, **options))
    found = scores_by_grt(tmp_path / "model", adapter=Adapter(tmp_path / "adapter"))
    np.testing.assert_allclose(found, wanted, atol=2e-3)


def test_slots_beside_a_quantised_base_hold_zeros_or_a_smaller_adapter(base, tmp_path):
    adapter, shape = Adapter(adapter_like_smollm(tmp_path / "adapter")), AdapterShape(5)
    plain, adapted = (scores_by_grt(base, quantise="q8_0", adapter=it) for it in (None, adapter))
    assert np.abs(adapted - plain).max() > 0.1
    np.testing.assert_allclose(scores_by_grt(base, quantise="q8_0", adapter=shape), plain, atol=1e-4)
    np.testing.assert_allclose(scores_in_slots(base, adapter, shape, quantise="q8_0"), adapted, atol=1e-3)


def test_slots_cost_no_more_jobs_than_built_in_values(base, tmp_path):
    adapters = Adapter(adapter_like_smollm(tmp_path / "adapter")), AdapterShape(2, ["q_proj", "v_proj"])
    models = (Model.load(language.build_lazily(base, 64, stages=["decode"], adapter=it)) for it in adapters)
    built_in, in_slots = (len(compiled(model.split()).jobs) for model in models)
    assert in_slots == built_in


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora=true .* not supported; merge"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save="),
        ({"a_later_variant": {"x": 1}}, "a_later_variant="),
        ({"init_lora_weights": "pissa"}, "init_lora_weights="),
        ({"bias": "all"}, "bias="),
        ({"peft_type": "IA3"}, "peft_type="),
        ({"r": 3}, "do not have the rank 3"),
        ({"lora_alpha": "8"}, "lora_alpha .* must be a positive number"),
        ({"lora_alpha": 1e300}, "not finite"),
        ({"target_modules": "("}, "valid regular expressions"),
        ({"target_modules": ["q_proj"]}, "v_proj, which adapter_config.json does not target"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "targets layers.0.self_attn.k_proj, and has no"),
        ({"layers": 2, "base_model_name_or_path": "a/b"}, 'has no layers.1.* trained on, "a/b"'),
        ({"width": 16}, "16 inputs and 16 outputs, and not 32 and 32"),
    ],
)
def test_an_adapter_that_would_answer_wrongly_is_refused(base, tmp_path, options, message):
    with pytest.raises(UnsupportedModel, match=message):
        scores_by_grt(base, adapter=Adapter(adapter_like_smollm(tmp_path / "adapter", **options)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "only one matrix"),
        ({f"{QUERY}.lora_B.weight": np.zeros((32, 2), np.int32)}, "not a matrix of F32"),
        ({"base_model.model.lm_head.lora_A.weight": np.zeros((2, 32))}, "only the projections"),
    ],
)
def test_other_tensors_are_refused(tmp_path, change, message):
    path = adapter_like_smollm(tmp_path / "adapter") / "adapter_model.safetensors"
    save_file({name: it for name, it in (load_file(path) | change).items() if it is not None}, path)
    with pytest.raises(UnsupportedModel, match=message):
        Adapter(path.parent)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (AdapterShape(1), "has the rank 2, and the model has room for 1"),
        (AdapterShape(2, ["q_proj"]), "v_proj, for which the model has no room"),
        (AdapterShape(2, ["proj"]), 'no module "proj" to adapt; choose among q_proj, k_proj'),
        (AdapterShape(0), "rank must be 1 to"),
    ],
)
def test_an_adapter_needs_room(base, tmp_path, shape, message):
    with pytest.raises(UnsupportedModel, match=message):
        adapter_vector(Adapter(adapter_like_smollm(tmp_path / "adapter")), layout_of(base, shape))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["", "q_proj", "[", ".*"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["q_proj", "("]), inner),
    max_leaves=4,
)
KEYS = "r lora_alpha target_modules exclude_modules layers_to_transform rank_pattern alpha_pattern".split()  # noqa: SIM905


def test_any_settings_are_read_or_refused(base, tmp_path):
    path = adapter_like_smollm(tmp_path / "adapter") / "adapter_config.json"
    usual, layout = json.loads(path.read_text()), layout_of(base, AdapterShape(2))

    @settings(max_examples=80, deadline=None, derandomize=True)
    @given(st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2))
    def check(change):
        path.write_text(json.dumps(usual | change))
        try:
            assert adapter_vector(Adapter(path.parent), layout).any()
        except UnsupportedModel as error:
            assert "; " in str(error)

    check()
