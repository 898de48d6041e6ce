import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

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
