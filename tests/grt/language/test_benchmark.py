"""`grt bench language` on tiny models. llama.cpp's part needs a build of it, and is not run here."""

import math

import pytest

import grt
from grt.bench import language
from grt.bench.language import files, perplexity, tables
from grt.bench.language.peer import LlamaCpp
from grt.bench.plots import language_plots
from support.language_models import like_smollm


def perplexity_by_transformers(folder):
    torch = pytest.importorskip("torch", reason="the oracle needs PyTorch")
    transformers = pytest.importorskip("transformers", reason="it is the oracle")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).encode(
        perplexity.text()
    )
    chunks = torch.tensor(tokens[: perplexity.CHUNKS * perplexity.CONTEXT]).reshape(perplexity.CHUNKS, -1)
    labels = chunks.clone()
    labels[:, : perplexity.CONTEXT // 2 + 1] = -100
    return math.exp(model(chunks, labels=labels).loss.item())


@pytest.mark.slow
def test_the_benchmark_measures_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr(LlamaCpp, "find", lambda _: None)
    folder = like_smollm(tmp_path / "Tiny")
    seeded = files.Shape("Seeded", 1, 256, 256, 2, 1, 64, 256, 1e4)
    results = language.measure([str(folder)], seeded, None, lambda _: None, lengths=(5, 300))
    assert list(results.speeds) == ["Tiny-Q8_0", "Tiny-Q4_0"]
    assert all(each.prefill > 0 < each.decode for each in results.speeds.values())
    assert {name: (runs.tokens_equal, len(runs.lengths)) for name, runs in results.sealed.items()} == {
        "Tiny-Q4_0": (True, 2),
        "Seeded-Q4_K": (True, 1),
    }
    assert [len(table.rows) for table in tables.tables(results)] == [2, 2, 3, 2]
    assert "llama.cpp was not found" in tables.preamble(results)
    assert language_plots(results)["sealing-cost.png"].startswith(b"\x89PNG")
    assert results.perplexities["Tiny-Q8_0"].ours == pytest.approx(perplexity_by_transformers(folder), 0.02)


def test_a_folder_without_llama_cpp_is_refused(tmp_path):
    with pytest.raises(grt.InputError, match="has no llama-bench"):
        LlamaCpp.find(tmp_path)
