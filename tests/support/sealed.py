"""A maker, a host and three parties, each with a home, and tiny language models."""

import contextlib
import io
import json

import numpy as np
from onnx import helper

import grt.recordings.provider
from grt.home.folder import Home
from grt.recordings.recording import RecordOptions
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.sealed import Job, Party, SealedModel, new_manifest
from grt.sealed.manifests import parse_manifest
from grt.tee import keepalive
from grt_trust.jobs.receipts import MAX_ENCLOSURE_SIZE
from grt_trust.jobs.sealed_streams import CLOSING_MESSAGE_SIZE, Purpose, StreamReader
from support.networks import graph_model

WEIGHT, INPUT = (np.frombuffer(text, np.float32) for text in (b"a secret weight!", b"a secret input!!"))
ZEROS = {name: np.zeros(4, np.float32) for name in ("x", "z", "sum")} | {"i": np.zeros(1, np.int64)}


def tally():
    """Alice gives x and i, and Bob z. `total` adds up x + z over the records; `joined` shows both markers."""
    nodes = [
        helper.make_node("Sum", ["sum", "x", "z"], ["next"]),
        helper.make_node("Identity", ["next"], ["total"]),
        helper.make_node("Concat", ["w", "x"], ["joined"], axis=0),
        helper.make_node("Gather", ["w", "i"], ["picked"]),
    ]
    return graph_model(nodes, ZEROS, ("next", "total", "joined", "picked"), {"w": WEIGHT})


class World:
    def __init__(self, folder):
        self.folder, self.maker = folder, Home(folder / "maker")
        self.maker.ensure()
        self.host, self.recorder = self.home("host"), RecorderEndpoint(self.maker)
        self.parties = [Party.create(name, self.home(name)) for name in ("owner", "alice", "bob")]
        self.owner, self.alice, self.bob = self.parties
        for party in self.parties:
            for other in self.parties:
                party.add(other.public)
        self.model, self.recording = self.seal(tally(), "model", state={"next": "sum"})

    def home(self, name):
        (home := Home(self.folder / name)).ensure(maker=self.maker.folder, recorder=False)
        return home

    def seal(self, network, name, **options):
        self.owner.seal_model(network, self.folder / f"{name}.sealed", **options)
        return (model := SealedModel(self.folder / f"{name}.sealed")), self.record(model)

    def record(self, model, home=None, chain=0):
        with grt.recordings.provider.RecordingProvider(home or self.host, self.recorder.url()) as provider:
            return provider.record(model.skeleton, RecordOptions(chain=chain))

    def manifest(self, recording=None, **options):
        options = {
            "owners": {"x": "alice", "i": "alice", "z": "bob"},
            "receivers": {"total": ["alice", "bob"], "joined": ["alice"], "picked": []},
            "allow_unconfined": True,  # not every kernel has Landlock
            "home": self.host,
        } | options
        return new_manifest(
            self.model, recording or self.recording, [p.public for p in self.parties], **options
        )

    def attest(self, manifest, recording=None, home=None):
        challenges = [party.challenge(manifest) for party in self.parties]
        return Job.attest(manifest, recording or self.recording, challenges, home=home or self.host)

    def approved(self, manifest):
        job = self.attest(manifest)
        for party in self.parties:
            job.add(party.approve(manifest, job.attestation, self.recording))
        return job

    def request(self, manifest, party, records, number=None):
        party.seal_inputs(manifest, records, self.folder / "request", number)
        return (self.folder / "request").read_bytes()

    def requests(self, manifest, xs=(INPUT,), index=0, number=None):
        alices = [{"x": x, "i": [index]} for x in xs]
        bobs = [{"z": np.full(4, 10.0)}] * len(xs)
        return {
            "alice": self.request(manifest, self.alice, alices, number),
            "bob": self.request(manifest, self.bob, bobs, number),
        }

    def run(self, job, requests, model=None):
        results = {}
        for step in job.run(model or self.model, {name: io.BytesIO(data) for name, data in requests.items()}):
            for name, data in step.items():
                results[name] = results.get(name, b"") + data
        return results


@contextlib.contextmanager
def waiting(world, manifest, recording=None):
    """Leaves a TEE waiting for `grt job run`, with the approval of each of the world's parties."""
    recording, name = recording or world.recording, parse_manifest(manifest).digest()
    challenges = [party.challenge(manifest) for party in world.parties]
    with Job.attest(manifest, recording, challenges, home=world.host, detached=True) as job:
        for party in world.parties:
            job.add(party.approve(manifest, job.attestation, recording))
        keepalive.keep(world.host, name, job.tee)
    try:
        yield
    finally:
        with contextlib.suppress(grt.InputError):
            keepalive.AttachedTee(world.host, name).close()


def opened(party, manifest, data, **options):
    return list(party.open(manifest, io.BytesIO(data), **options))


def spare_room(party, manifest, data):
    """What the host reserves for the largest receipt, and these results do not use."""
    reader = StreamReader(party._job_key(parse_manifest(manifest)), Purpose.RESULTS, "it")
    reader.feed(data)
    return CLOSING_MESSAGE_SIZE + MAX_ENCLOSURE_SIZE - len(reader.closing_message)


def tiny_checkpoint(folder, family, **more):
    """As `save_pretrained` would leave one, with a tokeniser whose words are the numbers below 50."""
    from safetensors.numpy import save_file

    width, words, rng = 32, 50, np.random.default_rng(0)
    if family == "gpt2":
        config = {"n_layer": 2, "n_head": 4, "n_embd": width, "n_positions": 256}
        shapes = {"wte.weight": (words, width), "wpe.weight": (256, width)}
        linear = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
        for name in ("ln_f", *(f"h.{n}.ln_{m}" for n in range(2) for m in (1, 2))):
            shapes |= {f"{name}.weight": (width,), f"{name}.bias": (width,)}
        for name, (rows, columns) in (
            (f"h.{n}.{part}", size) for n in range(2) for part, size in linear.items()
        ):
            shapes |= {f"{name}.weight": (rows * width, columns * width), f"{name}.bias": (columns * width,)}
        shapes = {f"transformer.{name}": shape for name, shape in shapes.items()}
    else:
        config = {
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "hidden_size": width,
        }
        config |= {"intermediate_size": 48, "max_position_embeddings": 256, "tie_word_embeddings": False}
        layer = {f"self_attn.{n}_proj": (width // (1 + (n in "kv")), width) for n in "qkvo"}
        layer |= {"mlp.gate_proj": (48, width), "mlp.up_proj": (48, width), "mlp.down_proj": (width, 48)}
        layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
        shapes = {f"model.layers.{n}.{name}.weight": shape for n in range(2) for name, shape in layer.items()}
        shapes |= {
            "model.norm.weight": (width,),
            **dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (words, width)),
        }
    folder.mkdir()
    save_file(
        {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()},
        folder / "model.safetensors",
    )
    config |= {"model_type": family, "vocab_size": words, "bos_token_id": 0, "eos_token_id": 49, **more}
    (folder / "config.json").write_text(json.dumps(config))
    model = {"type": "WordLevel", "vocab": {str(n): n for n in range(words)}, "unk_token": "0"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
