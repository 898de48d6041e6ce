"""A sealed LoRA job, from the parties' texts to the adapter that a receiver applies."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from grt.bench import lora as bench
from grt.errors import TrustError
from grt.home.folder import Home
from grt.language.tokeniser import Tokeniser
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed import Job, SealedData, SealedModel, new_training_manifest
from grt.training import LoraStep, Plan
from grt_models.language import build_for_lora
from grt_trust.jobs.receipts import MAX_ENCLOSURE_SIZE
from support.hosting import Parties, tiny_chat_model
from support.language_models import like_smollm
from support.paths import ROOT


@pytest.fixture
def world(tmp_path):
    return Parties(tmp_path, ["alice"])


@pytest.mark.slow
def test_a_receiver_gets_an_adapter_that_has_learnt_the_texts_and_no_more(world, tmp_path):
    base, alice = like_smollm(tmp_path / "base"), world.devices["alice"]
    (base / "tokenizer_config.json").write_text(json.dumps({"eos_token": "th"}))
    options = "--train", "--lora", 8, "--length", 16, "--quantise", "q8_0", "-o", tmp_path / "model"
    facts = world.devices["owner"].report("seal", "model", f"hf:{base}", *options)
    assert (facts["parameters"], facts["alpha"], facts["batch"]) == (7 * 2 * 8 * 32, 16, 4)
    (tmp_path / "texts.jsonl").write_text((json.dumps({"text": "a quick brown fox"}) + "\n") * 20)
    model, plan = SealedModel(tmp_path / "model"), Plan(20, 0.02)
    world.parties["alice"].seal_data(model, [tmp_path / "texts.jsonl"], tmp_path / "data", hold_out=0.2)
    data, result, parties = [SealedData(tmp_path / "data")], io.BytesIO(), world.parties.values()
    with RecordingProvider(home := Home(world.host.home)) as provider:
        recording = provider.record(model.skeleton, RecordOptions(chain=0))
    manifest = new_training_manifest(
        model, recording, data, plan, ["alice"], allow_unconfined=True, home=home
    )
    with Job.attest(manifest, recording, [party.challenge(manifest) for party in parties], home=home) as job:
        for party in parties:
            job.add(party.approve(manifest, job.attestation, recording))
        list(job.train(model, data, {"alice": result}, tmp_path / "checkpoint"))
    size = len(result.getvalue()) - MAX_ENCLOSURE_SIZE
    assert size < 4 * facts["parameters"] + 4096  # The base has over 16,000 bytes.

    (tmp_path / "manifest").write_bytes(manifest)
    (tmp_path / "result").write_bytes(result.getvalue())
    opening = "job", "open", tmp_path / "manifest", tmp_path / "result", "-o", "adapter"
    assert "accuracy 100.0%" in alice.run(*opening)
    alice.run(*opening, "--receipt", "receipt")  # The folder is there now.
    assert sorted(load_file(alice.folder / "adapter/adapter_model.safetensors")) == sorted(facts["trained"])
    generating = "generate", f"hf:{base}", "a quick", "--max-new-tokens", 9, "--quantise", "q8_0"
    assert alice.report(*generating, "--adapter", "adapter")["text"] == " brown fo"

    verifying = "job", "verify", tmp_path / "manifest", "receipt", "adapter"
    assert alice.report(*verifying)["receiver"] == "alice"
    config, weights = sorted((alice.folder / "adapter").iterdir())
    text, tensors = config.read_text(), load_file(weights)
    config.write_text(json.dumps(json.loads(text) | {"lora_alpha": 32}))
    assert "adapter_config.json differs" in alice.refusal(3, *verifying)
    config.write_text(text, encoding="utf-16")
    save_file(tensors | {min(tensors): -tensors[min(tensors)]}, weights)
    assert "contents differ" in alice.refusal(3, *verifying)
    save_file(tensors | {"more": tensors[min(tensors)].copy()}, weights)
    assert "other tensors" in alice.refusal(3, *verifying)
    weights.write_bytes(b"cut")
    assert "damaged" in alice.refusal(3, *verifying)


@pytest.mark.slow
def test_the_example_fine_tunes_on_two_devices_and_chats(tmp_path):
    turns = [{"role": "user", "content": "a quick"}, {"role": "assistant", "content": "brown fox"}]
    (texts := tmp_path / "texts.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 20)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "JOB_OPTIONS": "--allow-unconfined",  # not every kernel has Landlock
        "MODEL": f"hf:{tiny_chat_model(tmp_path / 'base')}",
        "LENGTH": "48",
        "QUESTION": "a quick",
    }
    command = [ROOT / "examples/fine_tuning.sh", texts, texts, texts]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    before, *_, after = map(float, re.findall(r"held out, .*: loss ([\d.]+)", done.stdout))
    assert after < before and "attested by 2 devices" in done.stdout and "derived here" in done.stdout


def test_the_tokeniser_is_open_to_all_and_bound_to_the_card(world, tmp_path):
    base, path = like_smollm(tmp_path / "base"), tmp_path / "model"
    packed = Tokeniser(str(base)).pack()
    world.owner.seal_step(LoraStep(build_for_lora(base, 1, length=4), tokeniser=packed), path)
    assert SealedModel(path).tokeniser == packed
    sealed = np.fromfile(path, np.uint8)
    sealed[path.read_bytes().index(packed) + 100] ^= 1
    sealed.tofile(path)
    with pytest.raises(TrustError, match=r"the tokeniser in .* was altered"):
        SealedModel(path)


@pytest.mark.slow
def test_options_that_do_not_go_together_are_named(world, tmp_path):
    base = f"hf:{like_smollm(tmp_path / 'base')}"
    for cause, words in {
        "as --lora 8": (base, "--train"),
        "give --train too": (base, "--lora", 8),
        "--length is for training with --lora": (base, "--length", 8),
        "length with --dim": ("zoo:digits", "--train", "--length", 8),
        "--lora is for a language model": ("zoo:digits", "--train", "--lora", 8),
        "which takes --length": (base, "--train", "--lora", 8, "--context", 8),
        'no module "w"': (base, "--train", "--lora", 8, "--lora-module", "q_proj, w"),
    }.items():
        assert cause in world.devices["owner"].refusal(2, "seal", "model", *words, "-o", "out")


@pytest.mark.slow
def test_the_benchmark_gives_pytorch_the_same_work(tmp_path):
    pytest.importorskip("peft")
    timing = bench.measure(str(like_smollm(tmp_path / "base")), timed_steps=1)
    assert timing.ratio == timing.sealed_seconds / timing.pytorch_seconds and timing.loss_difference < 1e-4
    assert bench.table(timing).rows[0][-1] == f"{timing.ratio:.2f}"
    assert "no config.json" in bench.table(bench.measure(str(tmp_path))).note
