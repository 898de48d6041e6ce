import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import grt
from support.networks import assert_same_outputs, oracle
from support.paths import ROOT

EXAMPLES = ROOT / "examples"


def test_minilm_ranks_the_relevant_sentence_first():
    try:
        for name in ("tokenizer.json", "onnx/model.onnx"):
            hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
    except Exception as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")
    done = subprocess.run([sys.executable, EXAMPLES / "rank_sentences.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, best, *others = done.stdout.splitlines()
    assert ("trusted execution environment" in best, len(others)) == (True, 3)


PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "The weather is nice today."
PHONEMES = "\u00f0\u0259 w\u02c8\u025b\u00f0\u025a\u0279 \u026az n\u02c8a\u026as t\u0259d\u02c8e\u026a."


@pytest.mark.slow
def test_whisper_transcribes_what_a_piper_voice_says(tmp_path):
    pytest.importorskip("transformers")
    try:
        voice, settings = (hf_hub_download("rhasspy/piper-voices", name) for name in (PIPER, f"{PIPER}.json"))
        hf_hub_download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx")
    except OSError as error:
        pytest.skip(f"the models cannot be downloaded: {error}")
    settings = json.loads(Path(settings).read_text())
    ids = settings["phoneme_id_map"]
    tokens = [number for symbol in f"^{PHONEMES}" for number in ids[symbol] + ids["_"]] + ids["$"]
    feeds = {"input": np.array([tokens]), "input_lengths": np.array([len(tokens)])}
    with grt.Session(voice, seed=0) as session:
        quiet = feeds | {"scales": np.float32([0, 1, 0])}  # Without noise there is one right answer.
        assert_same_outputs({"output": session.run(None, quiet)[0]}, oracle(voice, quiet), 1e-2)
        (speech,) = session.run(None, feeds | {"scales": np.float32([0.667, 1, 0.333])})
    with wave.open(str(tmp_path / "clip.wav"), "wb") as clip:
        clip.setparams((1, 2, settings["audio"]["sample_rate"], 0, "NONE", ""))
        clip.writeframes((speech.ravel() * 32767).astype("<i2").tobytes())
    command = [sys.executable, EXAMPLES / "transcribe.py", tmp_path / "clip.wav"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "weather is nice today" in done.stdout.lower(), done.stderr
