"""A LoRA step computes what PyTorch with PEFT does, and gives away nothing of its base."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gpuspec import shader_code
from gpustack import skeleton
from gpustack.compiler import compile_skeleton
from grt.errors import InputError
from grt.training import LoraStep, PeftAdapter, Plan
from grt_models.language import Adapter, UnsupportedModel, build_for_lora, build_lazily
from support.language_models import (
    MODELS,
    WORDS,
    config,
    converted,
    like_smollm,
    made_by_transformers,
    random_llama,
    scores_by_grt,
    scores_by_transformers,
    write_gguf,
)
from support.training import take_steps

LENGTH = 20  # above the windows, and the length at which Phi-3's rates change
PLAN = Plan(1, 0.01, "constant", weight_decay=0.1, epsilon=1e-4)


def batches(count=3):
    texts = np.random.default_rng(0).integers(WORDS, size=(count, 2, LENGTH + 1))
    labels = texts[..., 1:].copy()
    labels[:, 0, :7] = -100
    return [{"tokens": x[:, :-1], "labels": y} for x, y in zip(texts, labels, strict=True)]


def assert_trains_as_peft(source, model, folder, **options):
    """PEFT starts from the files that grt writes, and must end where grt does."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    step = LoraStep(build_for_lora(source, 3, alpha=5, length=LENGTH, **options), batch=2)
    PeftAdapter(step.model(step.initial)).save(folder / "start")
    theirs = peft.PeftModel.from_pretrained(model, folder / "start", is_trainable=True).eval()
    trained = [weight for weight in theirs.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, PLAN.learning_rate, eps=PLAN.epsilon, weight_decay=0.1)
    expected = []
    for batch in batches():
        logits = theirs(torch.tensor(batch["tokens"])).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(batch["labels"]).ravel())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        expected.append(loss.item())
    losses, (weights, *_) = take_steps(step, batches(), PLAN)
    np.testing.assert_allclose(losses, expected, rtol=2e-4)
    adapter, ends = PeftAdapter(step.model(weights)), peft.get_peft_model_state_dict(theirs)
    assert adapter.tensors.keys() == ends.keys()
    for name, values in adapter.tensors.items():
        np.testing.assert_allclose(values, ends[name], atol=1e-3, err_msg=name)
    adapter.save(folder / "end")
    return theirs, Adapter(folder / "end")


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_each_family_trains_as_in_peft_and_generates_with_the_result(tmp_path, kind):
    model = made_by_transformers(tmp_path / "base", config(kind))
    theirs, adapter = assert_trains_as_peft(tmp_path / "base", model, tmp_path)
    found = scores_by_grt(tmp_path / "base", adapter=adapter)
    np.testing.assert_allclose(found, scores_by_transformers(theirs), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "modules"), [("llama", ["q_proj", "mlp.up_proj"]), ("gpt2", "c_attn")])
def test_a_gguf_file_trains_an_adapter_for_its_original(tmp_path, kind, modules):
    model = made_by_transformers(tmp_path / "base", config(kind))
    assert_trains_as_peft(converted(tmp_path / "base.gguf", model), model, tmp_path, modules=modules)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "quantise"), [("llama", "q4_0"), ("gpt2", "q8_0")])
def test_a_quantised_base_trains_as_the_values_that_it_stands_for(tmp_path, kind, quantise):
    model = made_by_transformers(tmp_path / "base", config(kind))
    blocks = gguf.GGMLQuantizationType[quantise.upper()]
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "wpe" not in name:
            rows = weight.detach().numpy().T if ".c_" in name else weight.detach().numpy()
            rows[:] = gguf.dequantize(gguf.quantize(np.ascontiguousarray(rows), blocks), blocks)
    assert_trains_as_peft(tmp_path / "base", model, tmp_path, quantise=quantise)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Found missing adapter keys")  # PEFT gives the part for images zeros.
def test_peft_finds_the_adapter_of_gemmas_part_for_text(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = {"model_type": "gemma3", "text_config": config("gemma3_text"), "mm_tokens_per_image": 1}
    model = made_by_transformers(tmp_path / "base", whole | {"vision_config": vision | {"image_size": 32}})
    step = LoraStep(build_for_lora(tmp_path / "base", 2, length=2))
    PeftAdapter(step.model(step.initial + 0.1)).save(folder := tmp_path / "adapter")
    expected = scores_by_transformers(pytest.importorskip("peft").PeftModel.from_pretrained(model, folder))
    np.testing.assert_allclose(scores_by_grt(tmp_path / "base", adapter=Adapter(folder)), expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K", "BF16"])
def test_the_base_is_never_widened(tmp_path, kind):
    settings, tensors = random_llama(width := 512)
    blocks, rng = gguf.GGMLQuantizationType[kind], np.random.default_rng(0)
    for name, values in tensors.items():
        if values.ndim == 2:
            shape = gguf.quant_shape_to_byte_shape(values.shape, blocks)
            tensors[name] = rng.integers(64, size=shape, dtype=np.uint8), blocks
    source = write_gguf(tmp_path / "base.gguf", "llama", settings, tensors)
    step = LoraStep(build_for_lora(source, 1, length=2), batch=1)
    program = compile_skeleton(skeleton.decode(step.split.skeleton), gpu_id=0, cores=1)
    jobs = [shader_code.decode(job.code) for job in (*program.setup_jobs, *program.jobs)]
    views = [view for job in jobs for view in (job.output, *job.operands)]
    assert max(np.prod(view.shape) for view in views if view.dtype == "float32") < width * WORDS


def test_the_skeleton_follows_from_no_value(tmp_path):
    """Inference stores a tied head once if the file's two copies are equal."""
    skeletons = set()
    for factor in (1, 2):
        file = like_smollm(tmp_path / str(factor)) / "model.safetensors"
        tensors = {name: values * factor for name, values in load_file(file).items()}
        save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * factor}, file)
        model = build_for_lora(file.parent, 2, length=8, quantise="q8_0")
        file.unlink()
        skeletons.add(LoraStep(model).split.skeleton)
    assert len(skeletons) == 1


def test_the_receivers_template_names_only_the_adapter(tmp_path):
    step = LoraStep(build_for_lora(like_smollm(tmp_path / "secret"), 2, length=8, modules=["v_proj"]))
    PeftAdapter(model := step.model(step.initial)).save(tmp_path / "out")
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    assert [tensor.name for tensor in model.graph.initializer] == [name.format("A"), name.format("B")]
    assert len(step.template) < 500 and b"secret" not in step.template
    written = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (written["r"], written["lora_alpha"], written["target_modules"]) == (2, 4, ["v_proj"])
    with pytest.raises(InputError, match="name a folder"):
        PeftAdapter(model).save(tmp_path / "out/adapter_config.json")
    model.metadata_props[0].value = model.metadata_props[0].value.replace("{", '{"auto_mapping": {},')
    with pytest.raises(InputError, match="description is unusable"):
        PeftAdapter(model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 0}, "rank must be 1 to"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"modules": ["lm_head"]}, "choose among q_proj"),
        ({"length": 601}, "from 2 to 600 tokens"),
    ],
)
def test_bad_options_are_named(tmp_path, options, cause):
    with pytest.raises(UnsupportedModel, match=cause):
        build_for_lora(like_smollm(tmp_path / "base"), **{"rank": 2} | options)


def test_a_model_for_generation_is_refused(tmp_path):
    with pytest.raises(InputError, match="build_for_lora"):
        LoraStep(build_lazily(like_smollm(tmp_path / "base")))
