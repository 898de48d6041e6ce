"""`grt generate` and sampling, from the command line down to the kernels, on a tiny random model."""

import math
import os
import pty

import numpy as np
import pytest

import grt
from gpuspec import shader_code
from gpustack.program import Region
from grt.cli.app import app
from grt.cli.output import ProgressDisplay
from grt.language.generation import Generator
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed import Sampling, new_manifest, prompt_records
from grt.sealed.prompts import chunks
from grt_models import language
from support.adapters import made_by_peft
from support.commands import Device
from support.engines import cpu_engine
from support.networks import OnEngine, compiled
from support.sealed import World, opened, tiny_checkpoint

PROMPT = [n * n % 47 for n in range(40)]
TEXT = " ".join(map(str, PROMPT))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate") / "model"
    return tiny_checkpoint(folder, "llama", max_position_embeddings=700, eos_token_id=[])


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    yield world
    world.recorder.close()


@pytest.fixture(scope="module")
def generator(checkpoint, world):
    model = Model.load(language.build_lazily(checkpoint, 700))
    generator = Generator(model)
    with RecordingProvider(world.host, world.recorder.url()) as provider:
        provider.open_or_record(model, "tiny", generator.split, RecordOptions(chain=0))
        generator.load(provider.tee)
        yield generator


def answer(generator, prompt=PROMPT, count=24, **settings):
    return list(generator.generate(prompt, count, Sampling(**settings)))


def by_transformers(checkpoint, prompt, count, adjust=None, **options):
    torch = pytest.importorskip("torch", reason="the oracle needs PyTorch")
    transformers = pytest.importorskip("transformers", reason="it is the oracle")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    ids = torch.tensor([prompt])
    whole = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
        logits_processor=[adjust] if adjust else [],
        **options,
    )
    return whole[0, len(prompt) :].tolist()


def test_a_prompt_of_several_chunks_and_the_request_after_it(generator, checkpoint):
    long = [n * 7 % 45 for n in range(690)]
    assert answer(generator, long, 99) == by_transformers(checkpoint, long, 10)
    assert generator.ending == "context"
    assert answer(generator) == by_transformers(checkpoint, PROMPT, 24)
    assert generator.ending == "length"


def test_the_penalties_act_as_they_are_defined(generator, checkpoint):
    def fined(ids, logits):
        uses = ids[0, len(PROMPT) :].bincount(minlength=logits.shape[1])
        return logits - 0.7 * (uses > 0) - 0.4 * uses

    penalised = answer(generator, repetition_penalty=1.6, presence_penalty=0.7, frequency_penalty=0.4)
    assert penalised == by_transformers(checkpoint, PROMPT, 24, fined, repetition_penalty=1.6)
    assert penalised not in (answer(generator), answer(generator, repetition_penalty=1.6))


def test_a_seed_repeats_an_answer_and_nothing_else_does(generator):
    first, again, other = (answer(generator, temperature=3, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert answer(generator, temperature=3) != answer(generator, temperature=3)
    assert answer(generator, temperature=3, top_k=1) == answer(generator)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_k": 1.5},
        {"top_p": 2},
        {"min_p": None},
        {"seed": 1 << 64},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_refused_by_name(settings):
    with pytest.raises(grt.InputError, match=f"{next(iter(settings))} must be"):
        Sampling(**settings)


def test_the_caches_are_updated_in_place_and_decode_needs_no_sizes(checkpoint):
    def program_of(cache):
        return compiled(Generator(Model.load(language.build_lazily(checkpoint, 700, cache=cache))).split)

    single, half = program_of(None), program_of("float16")
    cache_bytes = 2 * 2 * 2 * 700 * 8 * 4
    assert single.region_sizes[Region.INPUTS] - half.region_sizes[Region.INPUTS] == cache_bytes // 2
    assert single.region_sizes[Region.OUTPUTS] < cache_bytes / 10
    (decode,) = single.entries
    assert {shader_code.decode(job.code).table for job in single.jobs[decode:]} == {None}


def test_no_job_is_left_to_numpy(checkpoint):
    for options in ({}, {"quantise": "q4_0"}):
        model = OnEngine(
            Generator(Model.load(language.build_lazily(checkpoint, 700, **options))).split, cpu_engine()
        )
        feeds = {info.name: np.ones(info.shape, info.dtype) for info in model.split.inputs}
        left = model.engine.watched_fallbacks = []
        model.run(feeds)
        model.engine.watched_fallbacks = None
        assert not left


def test_an_export_has_its_inputs_and_outputs_in_the_order_of_release_0_1(checkpoint):
    graph = language.build(checkpoint).graph
    caches = ["key.0", "value.0", "key.1", "value.1"]
    prefill, decode = (
        [f"{stage}.{name}" for name in (*caches, "next", "position", "left")]
        for stage in ("prefill", "decode")
    )
    assert [port.name for port in graph.input] == [
        "position",
        "next",
        "left",
        "tokens",
        "count",
        *caches,
        "budget",
    ]
    assert [port.name for port in graph.output] == [*prefill, "token", "done", *decode, "ending"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("zoo hf:m.gguf -o m.gguf", "would replace m.gguf"),
        ("seal model hf:m.gguf -o m.gguf", "would replace m.gguf"),
        ("seal prompt job.json hi --tokenizer m.gguf -o m.gguf", "would replace m.gguf"),
        ("job open job.json results --tokenizer hf:m.gguf -o m.gguf", "would replace m.gguf"),
        ("check m.gguf", "which `grt generate`"),
        ("native hf:some/model -o out.npz", "which `grt generate`"),
    ],
)
def test_other_commands_know_a_language_model(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    with pytest.raises(grt.InputError, match=cause):
        app(words.split(), standalone_mode=False)
    assert (tmp_path / "m.gguf").read_bytes() == b"GGUF"


def test_an_export_runs_both_stages_at_once_without_spoiling_the_cache(checkpoint):
    program = compiled(Model.load(language.build(checkpoint)).split())
    assert not {tensor.place for tensor in program.inputs} & {tensor.place for tensor in program.outputs}


def test_a_sealed_job_samples_in_the_tee_and_takes_the_records_of_release_0_1(checkpoint, generator, world):
    model, recording = world.seal(language.build_lazily(checkpoint, 700), "tiny")
    manifest = new_manifest(
        model,
        recording,
        [party.public for party in world.parties],
        owners=dict.fromkeys(("tokens", "count", "budget"), "bob"),
        receivers={"token": ["bob"]},
        allow_unconfined=True,
        home=world.host,
    )
    sampled = prompt_records(manifest, PROMPT, 24, Sampling(temperature=3, seed=5, frequency_penalty=1))
    with world.attest(manifest, recording) as job:
        for party in world.parties:
            job.add(party.approve(manifest, job.attestation, recording))
        answers = []
        for records in (sampled, chunks(PROMPT, 24, 32, 700)):
            results = world.run(job, {"bob": world.request(manifest, world.bob, records)}, model)
            answers.append([int(step["token"][0]) for step in opened(world.bob, manifest, results["bob"])])
    assert answers == [answer(generator, temperature=3, seed=5, frequency_penalty=1), answer(generator)]


def test_a_model_that_cannot_sample_says_so(checkpoint, world):
    model, recording = world.seal(language.build(checkpoint), "export")
    manifest = new_manifest(model, recording, [world.bob.public], allow_unconfined=True, home=world.host)
    assert set(prompt_records(manifest, PROMPT, 3, Sampling(seed=1))[0]) == {"tokens", "count", "budget"}
    with pytest.raises(grt.InputError, match="only the likeliest token"):
        prompt_records(manifest, PROMPT, 3, Sampling(top_k=3))


def test_the_command_reports_streams_and_refuses(checkpoint, generator, tmp_path):
    device, model = Device(tmp_path / "device"), f"hf:{checkpoint}"
    report = device.report("generate", model, TEXT, "--max-new-tokens", 24, "--top-p", 0.9, "--seed", 3)
    assert (report["prompt_tokens"], report["tokens"]) == (PROMPT, answer(generator, top_p=0.9, seed=3))
    assert (report["text"].split(), report["finish_reason"]) == (list(map(str, report["tokens"])), "length")
    assert report["prefill_seconds"] > 0 < report["decode_seconds"]
    done = device.attempt("generate", model, TEXT, "--max-new-tokens", 5, "--offline")
    assert done.stdout == " ".join(map(str, answer(generator, count=5))) + "\n"
    assert "cut short at --max-new-tokens" in done.stderr
    assert "takes 1 to 29" in device.refusal(2, "generate", model, TEXT, "--context", 30)
    assert "2 to 700 tokens" in device.refusal(2, "generate", model, TEXT, "--context", 701)
    assert "float32 or float16" in device.refusal(2, "generate", model, TEXT, "--cache-type", "int8")
    assert f"give hf:{checkpoint}" in device.refusal(2, "generate", checkpoint, TEXT)


@pytest.mark.slow
def test_the_command_applies_an_adapter(checkpoint, tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    adapted = made_by_peft(tmp_path / "adapter", base)
    ids = torch.tensor([PROMPT])
    wanted = adapted.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False, pad_token_id=0
    )
    device, words = Device(tmp_path / "device"), ("generate", f"hf:{checkpoint}", TEXT)
    tokens = device.report(*words, "--max-new-tokens", 12, "--adapter", tmp_path / "adapter")["tokens"]
    assert tokens == wanted[0, len(PROMPT) :].tolist() != by_transformers(checkpoint, PROMPT, 12)
    assert "has no adapter_config.json" in device.refusal(2, *words, "--adapter", checkpoint)
    assert "there is no folder 'mistyped'" in device.refusal(2, *words, "--adapter", "mistyped")


def test_an_end_token_ends_the_answer_and_is_no_part_of_its_text(checkpoint, generator, tmp_path):
    greedy = answer(generator)
    end = greedy[3]
    folder = tiny_checkpoint(tmp_path / "model", "llama", eos_token_id=end)
    report = Device(tmp_path / "device").report("generate", f"hf:{folder}", TEXT)
    assert (report["tokens"], report["finish_reason"]) == (greedy[: greedy.index(end) + 1], "stop")
    assert report["text"].split() == list(map(str, report["tokens"][:-1]))


def test_loading_shows_a_bar_on_a_terminal(monkeypatch):
    reader, writer = pty.openpty()
    with os.fdopen(writer, "w") as terminal, os.fdopen(reader, "rb", buffering=0) as screen:
        monkeypatch.setattr("sys.stderr", terminal)
        monkeypatch.setattr("grt.cli.output._QUIET_SECONDS", 0.05)
        with ProgressDisplay() as progress:
            progress.loaded(250_000_000, 1_000_000_000)
            shown = b""
            while b" of " not in shown:
                shown += screen.read(200)
    assert b"[######..................] 250.0 MB of 1.0 GB" in shown
