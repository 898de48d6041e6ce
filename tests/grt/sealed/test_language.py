"""Tiny random models of each family: sealed, plain, in onnxruntime and in transformers."""

import contextlib
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import grt
from gpustack.program import Region
from grt.bench import sealed as bench
from grt.language.tokeniser import Tokeniser
from grt.model import Model
from grt.sealed import Party
from grt.sealed.manifest_summary import _state_lines
from grt.sealed.plaintext import stages_of
from grt.sealed.prompts import chunks, prompt_records
from grt_models import language
from grt_trust.jobs.manifest import NamedTensor
from support.commands import wait_until
from support.networks import compiled, oracle
from support.paths import ROOT
from support.sealed import tiny_checkpoint

PROMPTS = ["7", " ".join(str(n * n % 47) for n in range(32)), " ".join(str(n * 5 % 43) for n in range(70))]


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def checkpoint(request, tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("language") / request.param, request.param)


def test_sealed_plain_and_the_oracles_give_the_same_tokens(checkpoint):
    results = bench.measure(str(checkpoint), PROMPTS, 1, say=lambda text: None)
    assert results.tokens_equal and results.tokens > 20 and "onnxruntime" in results.oracles
    assert [len(table.rows) for table in bench.tables(results)] == [3, 5]
    if not (find_spec("transformers") and find_spec("torch")):
        pytest.skip("transformers is not installed, so the graphs themselves were not checked")
    assert "transformers" in results.oracles


def test_both_stages_share_one_copy_of_the_weights(checkpoint):
    def weights(stages):
        model = Model.load(language.build(checkpoint, stages=stages))
        program = compiled(model.split(entries=[stage.results for stage in stages_of(model, {})]))
        return program.region_sizes[Region.WEIGHTS]

    assert weights(["prefill", "decode"]) < 1.1 * weights(["prefill"])


def test_a_manifest_counts_the_caches_of_the_layers_in_one_line(checkpoint, tmp_path):
    card = Party.create("owner", tmp_path / "home").seal_model(
        language.build(checkpoint), tmp_path / "sealed"
    )
    caches = [tensor.name for tensor in card.inputs if tensor.name.startswith(("key.", "value."))]
    lines = list(_state_lines(card, {tensor.name: tensor.name for tensor in card.inputs}))
    assert [line for line in lines if "key." in line or "value." in line] == [
        f"the TEE keeps key.0 and {len(caches) - 1} more like it as state"
    ]


def test_the_answer_ends_with_the_budget_or_the_context(checkpoint):
    requests = [chunks([3] * length, budget, 32, 256) for length, budget in ((5, 1), (254, 9))]
    assert list(map(len, bench.by_onnxruntime(checkpoint, requests)[0])) == [1, 2]
    with pytest.raises(grt.InputError, match="takes 1 to 255"):
        chunks([3] * 256, 1, 32, 256)


@pytest.mark.parametrize(
    ("token", "left", "position", "ending"), [(3, 9, 0, 0), (49, 9, 0, 1), (3, 1, 0, 2), (3, 1, 255, 3)]
)
def test_done_is_a_bool_and_ending_gives_the_reason(checkpoint, token, left, position, ending):
    model = language.build(checkpoint, stages=["decode"])
    feeds = {port.name: np.zeros(port.shape, port.dtype) for port in Model.load(model).inputs}
    feeds |= {"next": np.int64([token]), "left": np.int64([left]), "position": np.int64([position])}
    outputs = oracle(model, feeds)
    assert outputs["done"].dtype == bool
    assert (outputs["done"].tolist(), outputs["ending"].tolist()) == ([ending > 0], [ending])
    names = [output.name for output in model.graph.output]
    assert names[:2] == ["token", "done"] and names[-1] == "ending"


def test_done_is_left_out_only_of_a_model_in_stages(checkpoint):
    model = Model.load(language.build(checkpoint))
    stages = stages_of(model, {})
    assert (stages[1].outputs, stages[1].until) == (("token",), "ending")
    staged = model.split(entries=[stage.results for stage in stages])
    assert {port.name for port in model.split().outputs} - {port.name for port in staged.outputs} == {"done"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "t5"}, 'type "t5" are not supported'),
        ({"rope_scaling": {"factor": 8}}, "rope_scaling"),
        ({"num_hidden_layers": 3}, "no weight"),
    ],
)
def test_what_is_not_built_is_refused_by_name(tmp_path, change, cause):
    with pytest.raises(language.UnsupportedModel, match=cause):
        language.build(tiny_checkpoint(tmp_path / "model", "llama", **change))


def test_a_chat_template_wraps_the_prompt_which_stays_text(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "gpt2")
    (folder / "chat_template.jinja").write_text(
        "1 {{ messages[0].content }} {{ 2 if add_generation_prompt }}"
    )
    words = Tokeniser(str(folder))
    assert (words.encode("7 8"), words.encode("7 8", chat=False)) == ([1, 7, 8, 2], [7, 8])
    assert 42 not in words.encode("{{ 6 * 7 }}")


def test_a_prompt_is_neither_padded_nor_cut(tmp_path):
    path = tiny_checkpoint(tmp_path / "model", "gpt2") / "tokenizer.json"
    padding = {
        "strategy": {"Fixed": 8},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "0",
    }
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"padding": padding, "truncation": truncation}))
    assert Tokeniser(str(path.parent)).encode("7 8 9") == [7, 8, 9]


def test_a_model_that_only_poses_as_a_language_model_is_refused(tmp_path, monkeypatch):
    words = Tokeniser(str(tiny_checkpoint(tmp_path / "model", "gpt2")))
    assert "".join(words.decode([7, 99])) == "7\ufffd"
    for token in (-1, 1 << 40, 0.5):
        with pytest.raises(grt.InputError, match="not a token"):
            list(words.decode([token]))
    monkeypatch.setattr("grt.sealed.prompts.parse_manifest", lambda manifest: manifest)
    for shape in ((), (0,), (1 << 40,)):
        shapes = {"tokens": shape, "count": (1,), "budget": (1,), "key.0": (1, 9, 1)}
        card = SimpleNamespace(inputs=[NamedTensor(name, "int64", each) for name, each in shapes.items()])
        with pytest.raises(grt.InputError, match="not a language model"):
            prompt_records(SimpleNamespace(model=card), [1], 1)


def test_an_export_above_the_limit_is_refused(tmp_path, monkeypatch):
    folder = tiny_checkpoint(tmp_path / "model", "llama")
    monkeypatch.setattr("grt_models.language.builder.MAX_EXPORT", 1000)
    with pytest.raises(language.UnsupportedModel, match="too much for an ONNX file"):
        language.build(folder)


def started_with(variable):
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if variable in environment.read_bytes().split(b"\0"):
                yield environment


@pytest.mark.slow
def test_the_example_chats_and_leaves_nothing_running(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "llama")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MODEL": str(folder),
    }
    environment["JOB_OPTIONS"] = "--allow-unconfined"
    script = ROOT / "examples/sealed_chat.sh"
    done = subprocess.run([script, PROMPTS[1]], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    ((answer,), _) = bench.by_onnxruntime(folder, [chunks(list(map(int, PROMPTS[1].split())), 64, 32, 256)])
    assert " ".join(map(str, answer)) in done.stdout
    assert "opened the results of request 1" in done.stderr
    wait_until(lambda: not list(started_with(f"MODEL={folder}".encode())))


def test_a_window_penalties_and_bans_act_alike_in_the_tee(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "llama", sliding_window=6)
    generation = {"repetition_penalty": 1.5, "suppress_tokens": [3, 4], "begin_suppress_tokens": [5]}
    generation |= {"eos_token_id": list(range(30, 50)), "min_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    results = bench.measure(str(folder), PROMPTS, 1, say=lambda text: None)
    assert results.tokens_equal and results.tokens >= 9 * len(PROMPTS)


def test_the_benchmark_refuses_a_model_with_an_error_of_grt(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "llama", num_beams=2)
    with pytest.raises(grt.InputError, match="num_beams"):
        bench.measure(str(folder), PROMPTS, 1, say=lambda text: None)
