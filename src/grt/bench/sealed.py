"""Measures what sealing costs a language model, for each token and to set up, beside onnxruntime."""

import contextlib
import io
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from grt.bench.parties import approved, gather
from grt.bench.table import ResultTable
from grt.errors import InputError
from grt.language.hub import EXTRA, fetch
from grt.language.tokeniser import Tokeniser
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.sealed import SealedModel, new_manifest, prompt_records
from grt.sealed.plaintext import stages_of
from grt.tee import engine_build
from grt.tee.client import Tee, io_map
from grt.tensors.arrays import Array
from grt_models import language

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that reverses a string.",
    "Translate into German: The weather is fine today, and we will walk to the lake.",
    "List three things to pack for a week of hiking in the mountains, and say why each of them matters.",
)
NEW_TOKENS = 48

_Records = Sequence[dict[str, Array]]
_PAUSE_SECONDS = 0.002  # for the other TEE's threads to stop spinning


@dataclass
class SealedResults:
    machine: str
    model: str
    tokens: int = 0
    tokens_equal: bool = True  # sealed, plain, and each oracle that is installed
    oracles: list[str] = field(default_factory=list)
    overhead: float = 0
    sealed_seconds: float = 0  # for a token, like the next two
    plain_seconds: float = 0
    onnxruntime_seconds: float | None = None
    setup_seconds: dict[str, float] = field(default_factory=dict)

    @contextlib.contextmanager
    def timing(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.setup_seconds[what] = time.perf_counter() - started


def measure(source: str, prompts: Sequence[str], rounds: int, say: Callable[[str], None]) -> SealedResults:
    if not find_spec("safetensors"):
        raise InputError(EXTRA)
    results = SealedResults(f"{len(os.sched_getaffinity(0))} {platform.machine()} cores", source)
    say("building the model")
    try:
        checkpoint = fetch(source, language.FILES)
        network = language.build(checkpoint)
    except language.UnsupportedModel as error:
        raise InputError(str(error)) from None
    encoded = list(map(Tokeniser(source).encode, prompts))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="grt-bench-")))
        host, (owner, user) = gather(folder, ("owner", "user"))
        say("sealing and recording")
        with results.timing("The owner seals the model, once"):
            owner.seal_model(network, folder / "model")
        model = SealedModel(folder / "model")
        with RecordingProvider(host) as device, results.timing("The host records it, once"):
            recording = device.record(model.skeleton, RecordOptions(chain=0))
        manifest = new_manifest(
            model, recording, [user.public], max_requests=10**6, allow_unconfined=True, home=host
        )
        with results.timing("Starting the TEE, attesting and approving"):
            job = stack.enter_context(approved(manifest, recording, host, (owner, user)))
        requests = [prompt_records(manifest, tokens, NEW_TOKENS) for tokens in encoded]

        def sealed(records: _Records) -> Iterator[int]:
            """The user's opening of each token is timed too."""
            user.seal_inputs(manifest, records, folder / "request")
            steps = job.run(model, {user.name: io.BytesIO((folder / "request").read_bytes())})
            stream = io.BufferedReader(_Arriving(filter(None, (each.get(user.name) for each in steps))))
            return (int(record["token"][0]) for record in user.open(manifest, stream))

        with results.timing("Loading the sealed weights, and one token"):
            list(sealed(prompt_records(manifest, encoded[0], 1)))
        plain = _Plain(Model.load(network), stack.enter_context(Tee(host)))
        plain.tee.open(recording.data)
        with results.timing("The same with plain weights"):
            plain.load()
            list(plain.generate(prompt_records(manifest, encoded[0], 1)))

        say("generating, sealed and plain by turns")
        times: list[list[float]] = []
        answers = [_by_turns((sealed(each), plain.generate(each)), times) for each in requests * rounds]
        results.tokens_equal = all(ours == theirs for ours, theirs in answers)
        results.tokens = len(times)
        results.sealed_seconds, results.plain_seconds = map(statistics.median, zip(*times, strict=True))
        results.overhead = statistics.median(ours / theirs for ours, theirs in times) - 1

    wanted = [ours for ours, _ in answers[: len(prompts)]]
    if find_spec("onnxruntime"):
        say("generating with onnxruntime")
        found, results.onnxruntime_seconds = by_onnxruntime(checkpoint, requests)
        results.tokens_equal &= found == wanted
        results.oracles.append("onnxruntime")
    if find_spec("transformers") and find_spec("torch"):
        say("generating with transformers")
        results.tokens_equal &= by_transformers(checkpoint, encoded) == wanted
        results.oracles.append("transformers")
    return results


class _Arriving(io.RawIOBase):
    """Reads what a generator yields."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        piece = next(self._pieces, b"")
        buffer[: len(piece)] = piece
        return len(piece)


class _Plain:
    """The same recording, with the same state in the TEE, on tensors that the host can read."""

    def __init__(self, model: Model, tee: Tee) -> None:
        self.tee = tee
        self._stages = stages_of(model, {})
        self._split = model.split(entries=[stage.results for stage in self._stages])

    def load(self) -> None:
        io_maps = [
            io_map(self._split, it.inputs, [*it.outputs, *filter(None, [it.until])], it.state)
            for it in self._stages
        ]
        self.tee.load(self._split, io_maps)

    def generate(self, records: _Records) -> Iterator[int]:
        state = [port for port in self._split.inputs if port.name not in self._stages[0].inputs]
        self.tee.put_state(
            [np.zeros([int(size or 0) for size in port.shape or ()], port.dtype) for port in state]
        )
        for record in records:
            self.tee.run([record[name] for name in self._stages[0].inputs])
        while True:
            outputs = self.tee.run([], entry=1)
            yield int(outputs["token"][0])
            if outputs["done"].any():
                return


def _by_turns(runners: Sequence[Iterator[int]], times: list[list[float]]) -> list[list[int]]:
    """A token from each, in alternating order. The first, which includes the prompt, is not timed."""
    answers: list[list[int]] = [[] for _ in runners]
    while True:
        spent, before = [0.0] * len(runners), sum(map(len, answers))
        for number in sorted(range(len(runners)), reverse=bool(len(times) % 2)):
            time.sleep(_PAUSE_SECONDS)
            started = time.perf_counter()
            token = next(runners[number], None)
            spent[number] = time.perf_counter() - started
            answers[number] += [] if token is None else [token]
        if sum(map(len, answers)) == before:
            return answers
        if before:
            times.append(spent)


def by_onnxruntime(checkpoint: Path, requests: Sequence[_Records]) -> tuple[list[list[int]], float]:
    """The answers, and the median seconds for a token. Each stage's graph is a session of its own."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = engine_build.threads(), 3
    prefill, decode = (
        onnxruntime.InferenceSession(language.build(checkpoint, stages=[stage]).SerializeToString(), options)
        for stage in ("prefill", "decode")
    )

    def step(session: onnxruntime.InferenceSession, values: dict[str, Array]) -> None:
        outputs = session.run(None, {port.name: values[port.name] for port in session.get_inputs()})
        names = (port.name.removeprefix("prefill.").removeprefix("decode.") for port in session.get_outputs())
        values.update(zip(names, outputs, strict=True))

    answers, times = [], []
    for records in requests:
        ports = [*prefill.get_inputs(), *decode.get_inputs()]
        values = {it.name: np.zeros(it.shape, "i8" if "int" in it.type else "f4") for it in ports}
        for record in records:
            step(prefill, values := values | record)
        answers.append(answer := list[int]())
        while not values.get("done", False):
            started = time.perf_counter()
            step(decode, values)
            times.append(time.perf_counter() - started)
            answer.append(int(values["token"][0]))
    return answers, statistics.median(times)


def by_transformers(checkpoint: Path, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    answers = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        whole = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False
        )
        answers.append(whole[0, len(prompt) :].tolist())
    return answers


def preamble(results: SealedResults) -> str:
    verdict = "the same" if results.tokens_equal else "NOT THE SAME"
    return (
        f"Measured on {results.machine}, with {results.model} in single precision and a context of "
        f"{language.DEFAULT_CONTEXT}. The sealed tokens were {verdict} as those of "
        f"{', '.join(['plain replay', *results.oracles])}."
    )


def tables(results: SealedResults) -> Iterator[ResultTable]:
    rows = [["Plain replay", f"{results.plain_seconds * 1e3:.2f}", ""]]
    rows.append(["Sealed", f"{results.sealed_seconds * 1e3:.2f}", f"{results.overhead:+.2%} over plain"])
    if oracle := results.onnxruntime_seconds:
        rows.append(
            [
                "onnxruntime",
                f"{oracle * 1e3:.2f}",
                f"sealed takes {results.sealed_seconds / oracle:.2f} times",
            ]
        )
    note = (
        f"Medians of {results.tokens} tokens. Two TEEs take turns, and the overhead is the median ratio "
        "within a turn; it includes the receiver's decryption. onnxruntime runs the same graph afterwards. "
        "Ascend-CC reports 16% for a model of this size on short inputs, and 0.9% on long ones."
    )
    yield ResultTable("A generated token", ["", "Milliseconds", ""], rows, note)
    costs = [[what, f"{seconds:.2f}"] for what, seconds in results.setup_seconds.items()]
    yield ResultTable("Setting up", ["", "Seconds"], costs, "One approval serves any number of tokens.")
