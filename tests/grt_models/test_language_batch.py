"""A conversation in the batch entry gets the same bits whatever shares its runs, and the stages' answer."""

import json
import random
from typing import NamedTuple
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from grt.model import Model
from grt.sealed import Sampling
from grt.sealed.prompts import records_for
from grt_models import language
from grt_models.language.decoder import Decoder
from support.engines import ENGINES, cpu_engine
from support.language_models import SIZES, WORDS, made_by_transformers
from support.networks import OnEngine
from support.sealed import tiny_checkpoint

CONTEXT, SLOTS, CHUNK, NEW_TOKENS = 203, 6, 256, 6
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=3, seed=1),
    Sampling(temperature=4, top_k=20, top_p=0.9, repetition_penalty=1.3, seed=2),
    Sampling(temperature=2, min_p=0.01, presence_penalty=1.5, frequency_penalty=0.7, seed=-3),
    Sampling(frequency_penalty=2),
    Sampling(repetition_penalty=0.8),
]


class Request(NamedTuple):
    prompt: list[int]
    sampling: Sampling


REQUESTS = [
    Request(np.random.default_rng(length).integers(WORDS, size=length).tolist(), sampling)
    for length, sampling in zip((150, 1, 131, 9, 2, 40), SAMPLINGS, strict=True)
]


class Entry:
    """One entry point on an engine, with its state. It also gives the logits, before any penalty."""

    def __init__(self, folder, engine, stages=(), slots=0, **options):
        logits = Decoder.logits
        with patch.object(Decoder, "logits", lambda self, x: self._g.output("logits", logits(self, x))):
            model = Model.load(language.build_lazily(folder, CONTEXT, stages=stages, slots=slots, **options))
        facts = {key: json.loads(it) for key, it in model.metadata.custom_metadata_map.items() if "{" in it}
        self._state = (facts["grt.batching"]["stage"] if slots else facts["grt.stages"][0])["state"]
        self._on_engine = OnEngine(model.split(), engine)
        self.feeds = {port.name: np.zeros(port.shape, port.dtype) for port in model.inputs}

    def run(self):
        outputs = self._on_engine.run(self.feeds)
        self.feeds |= {name: outputs[output] for output, name in self._state.items()}
        return outputs


class Conversation:
    def __init__(self, request, slot):
        self.request, self.slot, self.cached = request, slot, 0
        self.answer, self.logits, self.cache = [], [], None

    @property
    def text(self):
        return self.request.prompt + self.answer


def run_batch(entry, turns):
    """Runs the next tokens of each conversation, given how many, and draws for those that reach their end."""
    feeds, rows, draws, drawing = entry.feeds, [], [], []
    for talk, count in turns:
        text, settings = talk.text, talk.request.sampling.inputs()
        places = range(talk.cached, min(talk.cached + count, len(text)))
        rows += [(text[at], at, talk.slot, at >= len(talk.request.prompt)) for at in places]
        talk.cached = places.stop
        if talk.cached == len(text):
            drawing.append(talk)
            draws.append((len(rows) - 1, talk.slot, len(talk.answer), len(text), settings["seed"][0]))
            feeds["batch.sampling"][talk.slot] = settings["sampling"]
            feeds["batch.seen"][talk.slot] = np.bincount(text, minlength=WORDS)
            feeds["batch.uses"][talk.slot] = np.bincount(talk.answer, minlength=WORDS)
    feeds["batch.counts"][:] = len(rows), len(draws)
    feeds["batch.rows"][:, : len(rows)] = np.transpose(rows)
    feeds["batch.draws"][:, : len(draws)] = np.transpose(draws)
    outputs = entry.run()
    for talk, logits in zip(drawing, outputs["logits"], strict=True):
        talk.answer.append(int(outputs["batch.tokens"][talk.slot]))
        talk.logits.append(logits)


def caches(entry):
    return [cache for name, cache in entry.feeds.items() if name.startswith(("batch.key", "batch.value"))]


def serve(entry, talks, choose_turns):
    """Answers all the conversations. Every place in the caches that they do not write holds a NaN."""
    for cache in caches(entry):
        cache[...] = np.nan
    while waiting := [talk for talk in talks if len(talk.answer) < NEW_TOKENS]:
        run_batch(entry, choose_turns(waiting))
    for talk in talks:
        talk.cache = np.stack(caches(entry))[:, :, talk.slot * CONTEXT :][:, :, : talk.cached]
    return talks


def one_by_one(entry, requests=REQUESTS, count=CHUNK):
    return [serve(entry, [Conversation(each, 0)], lambda talks: [(talks[0], count)])[0] for each in requests]


def mixed(entry, seed):
    """Serves all the requests together, in any slots, in any order, and in pieces of any length."""
    chance = random.Random(seed)

    def choose_turns(talks):
        chosen = chance.sample(talks, chance.randint(1, len(talks)))
        return [(talk, chance.choice((1, 2, 3, 17, CHUNK // SLOTS))) for talk in chosen]

    return serve(entry, list(map(Conversation, REQUESTS, chance.sample(range(SLOTS), SLOTS))), choose_turns)


def in_step(entry):
    """Has all the prompts end in one run, after which every run draws for every slot."""
    talks = list(map(Conversation, REQUESTS, range(SLOTS)))

    def choose_turns(talks):
        behind = [(talk, left) for talk in talks if (left := len(talk.text) - talk.cached - 1)]
        return behind[:1] or [(talk, 1) for talk in talks]

    return serve(entry, talks, choose_turns)


def by_stages(folder, **options):
    """Returns each request's answer and logits from prefill and decode, which go on past an end token."""
    prefill, decode = (Entry(folder, cpu_engine(), [stage], **options) for stage in ("prefill", "decode"))
    shapes, results = {name: feed.shape for name, feed in prefill.feeds.items()}, []
    for request in REQUESTS:
        (record,) = records_for(shapes, request.prompt, NEW_TOKENS, request.sampling)
        prefill.feeds = {name: np.zeros_like(feed) for name, feed in prefill.feeds.items()} | record
        logits = [prefill.run()["logits"][0]]
        decode.feeds = {name: prefill.feeds.get(name, 0 * feed) for name, feed in decode.feeds.items()}
        steps = [decode.run() for _ in range(NEW_TOKENS)]
        logits += [step["logits"][0] for step in steps[:-1]]
        results.append(([int(step["token"][0]) for step in steps], logits))
    return results


def assert_same_bits(found, wanted):
    for talk, other in zip(found, wanted, strict=True):
        assert np.isfinite(other.logits).all()
        np.testing.assert_array_equal(talk.logits, other.logits)
        assert (talk.answer, talk.cache.tobytes()) == (other.answer, other.cache.tobytes())


def checkpoint(folder, family, dtype=np.float32, generation=None, **config):
    if family in ("llama", "gpt2"):
        tiny_checkpoint(folder, family, **config)
    else:
        made_by_transformers(folder, SIZES | {"model_type": family} | config)
    weights = load_file(folder / "model.safetensors")
    save_file({name: each.astype(dtype) for name, each in weights.items()}, folder / "model.safetensors")
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


BANS = {"eos_token_id": list(range(35)), "suppress_tokens": [36, 40], "begin_suppress_tokens": [41, 42, 43]}
GEMMA = {"num_key_value_heads": 1, "head_dim": 64, "sliding_window": 133, "sliding_window_pattern": 2}
QWEN = {"num_key_value_heads": 4, "head_dim": 24, "use_sliding_window": True, "max_window_layers": 1}

# GPT-2 and Gemma multiply by the table of their embeddings. Llama's window is that of answers alone.
MODELS = {
    "llama": ("llama", {"sliding_window": 4, "generation": BANS | {"min_new_tokens": 3}}, {}),
    "gpt2": ("gpt2", {"generation": BANS | {"min_length": 12, "repetition_penalty": 1.5}}, {}),
    "gemma in bfloat16": ("gemma3_text", GEMMA | {"dtype": ml_dtypes.bfloat16}, {}),
    "gpt2 in float16": ("gpt2", {"dtype": np.float16}, {"cache": "float16"}),
    "qwen in q8_0": ("qwen3", QWEN | {"sliding_window": 5}, {"quantise": "q8_0"}),
    "gpt2 in q4_0": ("gpt2", {}, {"quantise": "q4_0"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_gets_the_same_bits_in_any_company_and_the_answer_of_the_stages(tmp_path, name):
    family, settings, options = MODELS[name]
    folder = checkpoint(tmp_path / "model", family, **settings)
    entry = Entry(folder, cpu_engine(3), slots=SLOTS, **options)
    alone = one_by_one(entry)
    assert_same_bits(mixed(entry, seed=0), alone)
    assert_same_bits(in_step(entry), alone)
    assert_same_bits(one_by_one(entry, REQUESTS[:1], count=1), alone[:1])
    assert_same_bits(mixed(Entry(folder, cpu_engine(1), slots=SLOTS, **options), seed=1), alone)
    for talk, (answer, logits) in zip(alone, by_stages(folder, **options), strict=True):
        assert talk.answer == answer
        # A stage that is compiled alone does not pack its weights of float32, and adds in another order.
        np.testing.assert_allclose(talk.logits, logits, atol=0 if "quantise" in options else 2e-3, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_conversation_whose_numbers_are_not_finite_changes_no_other(tmp_path, engine):
    folder = checkpoint(tmp_path / "model", "llama", sliding_window=4)
    weights, poisons = load_file(folder / "model.safetensors"), [WORDS - 1, WORDS - 2]
    weights["model.embed_tokens.weight"][poisons, 0] = np.nan, np.inf
    save_file(weights, folder / "model.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": poisons}))
    healthy = [Request([3, 1, 4, 1, 5], SAMPLINGS[2]), Request([9, 2, 6], SAMPLINGS[0])]
    requests = [healthy[0], *(Request([7, poison, 8], SAMPLINGS[1]) for poison in poisons), healthy[1]]

    entry = Entry(folder, ENGINES[engine](), slots=SLOTS)
    first, *poisoned, last = serve(
        entry, list(map(Conversation, requests, range(SLOTS))), lambda talks: [(talk, 9) for talk in talks]
    )
    assert all(np.isnan(talk.logits).all() for talk in poisoned)
    alone = one_by_one(Entry(folder, cpu_engine(), slots=SLOTS), healthy)
    for talk, wanted in zip((first, last), alone, strict=True):
        assert talk.answer == wanted.answer
        np.testing.assert_allclose(talk.logits, wanted.logits, atol=0 if engine == "cpu" else 1e-3, rtol=0)
