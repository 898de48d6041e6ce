"""Tiny transformers with random weights, and their exports by PyTorch."""

import warnings

import pytest

VOCABULARY, LENGTH, BATCH = 50, 6, 4
_TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 16, "initializer_range": 0.2}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_IMAGES = _LAYERS | {"intermediate_size": 24, "image_size": 8, "patch_size": 4}
_NO_TOKENS = {"bos_token_id": None, "eos_token_id": None}
# Each family's task and configuration.
FAMILIES = {
    "bert": ("SequenceClassification", _TEXT | _LAYERS | {"intermediate_size": 24}),
    "distilbert": ("SequenceClassification", _TEXT | _LAYERS | {"hidden_dim": 24}),
    "vit": ("ImageClassification", _IMAGES),
    "gpt2": ("CausalLM", _TEXT | _LAYERS | _NO_TOKENS | {"use_cache": False}),
    "llama": (
        "CausalLM",
        _TEXT | _LAYERS | {"intermediate_size": 24, "num_key_value_heads": 2, "use_cache": False},
    ),
}
# These share their layers, or have positions that are relative or interpolated.
UNUSUAL_FAMILIES = {
    "albert": ("SequenceClassification", FAMILIES["bert"][1] | {"embedding_size": 8}),
    "t5": ("TokenClassification", {"vocab_size": VOCABULARY, "d_model": 16, "d_ff": 24, "num_layers": 2}),
    "deberta-v2": (
        "TokenClassification",
        FAMILIES["bert"][1]
        | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "norm_rel_ebd": "layer_norm"},
    ),
    "dinov2": ("ImageClassification", _IMAGES),
    "beit": ("ImageClassification", _IMAGES | {"use_relative_position_bias": True, "drop_path_rate": 0.0}),
}


def tiny_transformer(family, attention="eager", perturbed=True):
    """Returns a module that gives logits, in inference mode, and a batch of its inputs by name."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    task, sizes = (FAMILIES | UNUSUAL_FAMILIES)[family]

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = transformers.AutoConfig.for_model(family, **sizes)
            maker = getattr(transformers, f"AutoModelFor{task}")
            self.model = maker.from_config(config, attn_implementation=attention)

        def forward(self, x, mask=None):
            return (self.model(x) if mask is None else self.model(x, attention_mask=mask)).logits

    torch.manual_seed(0)
    module = Logits().eval()
    for parameter in module.parameters() if perturbed else ():
        parameter.data += 0.05 * torch.randn_like(parameter)
    if task == "ImageClassification":
        return module, {"x": torch.randn(BATCH, 3, 8, 8)}
    mask = (torch.arange(LENGTH) < torch.randint(3, LENGTH, (BATCH, 1))).long()
    return module, {"x": torch.randint(1, VOCABULARY, (BATCH, LENGTH)) * mask, "mask": mask}


def export(module, inputs, path, **options):
    torch = pytest.importorskip("torch")
    if options["dynamo"]:
        pytest.importorskip("onnxscript")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, tuple(inputs.values()), path, input_names=list(inputs), verbose=False, **options
        )
    return path
