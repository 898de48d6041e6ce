"""LoRA adapters in PEFT's files, made by PEFT itself or by hand."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file


def made_by_peft(folder, model, **settings):
    """Saves a random adapter for a model of transformers, which it changes, and returns the two together."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    usual = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    usual["fan_in_fan_out"] = model.config.model_type == "gpt2"
    adapted = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    random = torch.Generator().manual_seed(1)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data = torch.randn(weight.shape, generator=random) / 4
    adapted.save_pretrained(folder)
    return adapted


def adapter_like_smollm(folder, rank=2, modules=("q_proj", "v_proj"), layers=1, width=32, seed=0, **settings):
    """Writes a random adapter of attention's projections, which by default fits `like_smollm`."""
    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": list(modules)}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    rng = np.random.default_rng(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{factor}.weight": rng.standard_normal(
            shape, np.float32
        )
        for layer in range(layers)
        for module in modules
        for factor, shape in (("A", (rank, width)), ("B", (width, rank)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
