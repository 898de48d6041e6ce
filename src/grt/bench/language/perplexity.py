"""Scores one text with grt and with llama.cpp, by the latter's method.

The text is cut into chunks, each of which starts with an empty context. Only the tokens in the second half of
a chunk count.
"""

import math
import pydoc_data.topics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grt.bench.language.peer import LlamaCpp
from grt.home.folder import Home
from grt.language.tokeniser import Tokeniser
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed.plaintext import stages_of
from grt.tee.client import io_map
from grt_models import language
from grt_models.language.gguf_file import GgufFile

CONTEXT = 512
CHUNKS = 4

_TOPICS = ("execmodel", "objects", "types")  # of Python's reference manual, which every Python has


@dataclass
class Perplexity:
    ours: float
    llama: float | None


def text() -> str:
    return " ".join(word for topic in _TOPICS for word in pydoc_data.topics.topics[topic].split())


def tokens(model: Path) -> list[int]:
    return Tokeniser(str(model), GgufFile(model).metadata).encode(text(), chat=False)


def measure(path: Path, home: Home, peer: LlamaCpp | None) -> Perplexity:
    chunks = np.array(tokens(path)[: CHUNKS * CONTEXT]).reshape(CHUNKS, CONTEXT)
    scores = _scores(path, home, chunks)[:, CONTEXT // 2 : -1]
    text_file = path.with_suffix(".txt")
    text_file.write_text(text(), "utf-8")
    return Perplexity(
        math.exp(-scores.mean()), peer.perplexity(path, text_file, CONTEXT, CHUNKS) if peer else None
    )


def _scores(path: Path, home: Home, chunks: np.ndarray) -> np.ndarray:
    """Returns the log-probability that each token gives to the one after it."""
    model = Model.load(language.build_lazily(path, CONTEXT, stages=["score"]))
    (stage,) = stages_of(model, {})
    split = model.split(entries=[stage.results])
    shapes = {info.name: info.shape for info in split.inputs}
    scores = []
    with RecordingProvider(home) as provider:
        provider.open_or_record(model, path.name, split, RecordOptions(chain=0))
        tee = provider.tee
        tee.load(split, [io_map(split, stage.inputs, stage.outputs, stage.state)])
        for chunk in chunks:
            tee.put_state([np.zeros(1, np.int64)])  # The position is the first of the state.
            pieces = (row.reshape(-1, *shapes["tokens"] or ()) for row in (chunk, np.roll(chunk, -1)))
            for given, targets in zip(*pieces, strict=True):
                scores.append(tee.run([given, np.array([len(given)]), targets])["scores"])
    return np.reshape(scores, chunks.shape).astype(np.float64)
