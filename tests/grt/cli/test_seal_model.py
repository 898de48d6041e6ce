"""What `grt seal model` packs, reports and refuses for language models and encoders."""

import json

import pytest
from typer.testing import CliRunner

import grt
from grt.cli.app import app
from grt.language.tokeniser import Tokeniser
from grt.sealed import Party
from grt.sealed.model_file import HostedFile
from grt_trust.jobs.hosting import Description
from support.encoders import encoder_folder
from support.hosting import tiny_chat_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seal")
    tiny_chat_model(folder / "chat")
    (tiny_chat_model(folder / "bare") / "tokenizer.json").unlink()
    encoder_folder(folder / "encoder")
    Party.create("owner", folder / "home")
    return folder


@pytest.fixture
def seal(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GRT_HOME", str(folder / "home"))

    def run(words):
        done = CliRunner().invoke(app, f"seal model {words} -o out --json", catch_exceptions=False)
        assert not done.exit_code, done.stderr
        return json.loads(done.stdout), done.stderr

    return run


def test_another_tokeniser_can_be_sealed_with_a_hidden_model(seal):
    facts, _ = seal("hf:bare --tokenizer chat --hide-architecture --conversations 3 --context 64")
    assert facts.items() >= {"hidden": True, "tokeniser": True, "conversations": 3, "context": 64}.items()
    description = Description.decrypt(Party()._model_key(facts["model"]), HostedFile("out").description)
    assert description.tokeniser == Tokeniser("chat").pack()


def test_a_model_without_a_tokeniser_is_still_sealed_for_jobs(seal):
    facts, notes = seal("hf:bare --context 64")
    assert not facts["tokeniser"] and "nobody can chat with it" in notes
    facts, notes = seal("hf:bare --context 64 --conversations 0")
    assert (facts["conversations"], "note" in notes) == (0, False)


def test_an_encoders_choices_are_reported(seal):
    facts, _ = seal("encoder/model.onnx --tokenizer encoder --no-normalise")
    assert facts.items() >= {"pooling": "mean", "normalised": False, "context": 20, "batch": 32}.items()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("hf:bare --hide-architecture", "a hidden model needs a tokeniser"),
        ("hf:chat --tokenizer bare", "tokenizer.json"),
        ("hf:chat --conversations 0 --hide-architecture", "0 is for jobs alone, and --hide-architecture"),
        ("hf:chat --conversations 0 --tokenizer chat", "0 is for jobs alone, and --tokenizer"),
        ("hf:chat --conversations -1", "must be 1 to 64, or 0"),
        ("hf:chat --conversations 65", "must be 1 to 64, or 0"),
        ("hf:chat --pooling mean", "--pooling is not for this model"),
        ("encoder/model.onnx --no-normalise", "--no-normalise is not for this model"),
        ("encoder/model.onnx --conversations 2", "is for a language model"),
        ("encoder/model.onnx --tokenizer encoder --train --pooling mean", "--pooling is not for training"),
        ("encoder/model.onnx --tokenizer encoder --state a=b", "--state is not for an encoder"),
        ("zoo:mnist --tokenizer encoder", "no encoder that tokens can fill"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(seal, words, cause):
    with pytest.raises(grt.InputError, match=cause):
        seal(words)
