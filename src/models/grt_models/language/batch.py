"""Writes the entry point with which a host serves several conversations in one run.

Each conversation has a *slot*, which is a range of the caches. A run takes *rows*, each a token of any slot's
prompt or answer, and *draws* the next token after some of them. The TEE keeps all other state, and fills the
inputs as `client_tee.hosting.batch_tensors` describes them.
"""

import json

import numpy as np

from grt_models.language.adapter_slots import ADAPTER_INPUT, LAYOUT_KEY
from grt_models.language.cached_pass import CachedPass
from grt_models.language.decoding import Draws
from grt_models.language.settings import UnsupportedModel
from grt_models.language.sources import Network
from grt_models.onnx_writer import OnnxWriter

MAX_SLOTS = 64  # Beyond this many draws, the cpu engine multiplies by tied embeddings in another order.

_USUAL_SLOTS = 8
_USUAL_CACHE_BYTES = 4 << 30  # Fewer slots are chosen if theirs would be larger.


def write_batch(g: OnnxWriter, network: Network, cache_type: str, chunk: int, slots: int | None) -> None:
    """Adds the entry point, for runs of up to `chunk` rows, and describes it in the model's metadata."""
    decoder, decoding, answer_window, context = network
    if slots is None:
        token_bytes = (
            2 * decoder.layers * decoder.kept_heads * decoder.head_size * np.dtype(cache_type).itemsize
        )
        room = _USUAL_CACHE_BYTES
        # A job needs secure memory for these caches too, and one that fitted in release 0.1 should still fit.
        # That release had no quantised weights, and took twice the room for those of half precision.
        if g.outputs and not decoder.quantised:
            room = min(room, g.weight_bytes)
        slots = min(max(room // (token_bytes * context), 1), _USUAL_SLOTS)
    if not 0 < slots <= MAX_SLOTS:
        raise UnsupportedModel(f"a model can serve 1 to {MAX_SLOTS} conversations at once, not {slots}")
    counts = g.input("batch.counts", np.int64, 2)
    row_count, draw_count = (g("Slice", counts, [n], [n + 1]) for n in range(2))

    def fields(name: str, number: int, most: int, count: str) -> list[str]:
        used = g("Slice", g.input(name, np.int64, number, most), [0], count, [1])
        return [g("Squeeze", g("Slice", used, [n], [n + 1], [0]), [0]) for n in range(number)]

    def column(values: str) -> str:
        return g("Unsqueeze", values, [1])

    tokens, positions, row_slots, in_answer = fields("batch.rows", 4, max(chunk, slots), row_count)
    starts = g("Mul", row_slots, context)

    def spans(window: int) -> str:
        relative = g("Add", column(positions), [1 - window, 1])
        if answer_window < window:
            narrow = g("Add", column(positions), [1 - answer_window, 1])
            relative = g("Where", g("Greater", column(in_answer), 0), narrow, relative)
        return g("Add", g("Max", relative, 0), column(starts))

    caches = CachedPass(g, decoder, cache_type, slots * context, "batch.")
    x, state = caches.write(tokens, positions, g("Add", starts, positions), spans, context)

    rows, drawn_slots, answered, length, seed = fields("batch.draws", 5, slots, draw_count)

    def of_slots(name: str, width: int) -> str:
        return g("Gather", g.input(name, np.float32, slots, width), drawn_slots)

    draws = Draws(
        of_slots("batch.sampling", 7),
        g("Concat", column(seed), column(length), axis=1),
        column(length),
        column(answered),
        of_slots("batch.seen", decoder.words),
        of_slots("batch.uses", decoder.words),
    )
    drawn = decoding.sample_each(g, decoder.logits(g("Gather", x, rows)), decoder.words, draws)
    by_slot = g.output("batch.tokens", g("ScatterElements", np.zeros(slots, np.int64), drawn_slots, drawn))
    inputs = [f"batch.{name}" for name in ("counts", "rows", "draws", "sampling", "seen", "uses")]
    stage = {
        "inputs": inputs,
        "outputs": [by_slot],
        "state": {g.output(f"{name}.new", value): name for name, value in state.items()},
    }
    facts = {
        "context": context,
        "end_tokens": decoding.end_tokens,
        "reuses_answers": answer_window == context,
    }
    if layout := g.metadata.get(LAYOUT_KEY):
        inputs.append(ADAPTER_INPUT)
        facts["adapter"] = json.loads(layout)
    g.metadata["grt.batching"] = json.dumps({"stage": stage, **facts})
