"""The benchmark `grt bench sealed`: what sealing costs a language model, for each token and to set up.

In a sealed job, the model's owner and its user encrypt the weights and the prompts for the TEE, and the host
sees neither. The benchmark generates the same answers sealed and plain, from one recording in two TEEs, and
compares their times. onnxruntime and transformers, if installed, serve as oracles for the tokens, and
onnxruntime is timed too.
"""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from grt import engine_build
from grt.bench.environment import describe_machine, onnxruntime_session, scratch_folder
from grt.bench.sealed_generation import SealedGenerator
from grt.bench.table import ResultTable
from grt.errors import InputError
from grt.language.generation import Generator
from grt.language.hub import MISSING_EXTRA, fetch
from grt.language.tokeniser import Tokeniser
from grt.model import Model
from grt.sealed.prompts import chunks
from grt.tee.client import Tee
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
    """The measurements. Its fields are the keys of `grt bench sealed --json`."""

    machine: str
    model: str
    tokens: int = 0
    tokens_equal: bool = True  # whether sealed, plain and every oracle gave the same tokens
    oracles: list[str] = field(default_factory=list)  # the installed libraries that checked the tokens
    overhead: float = 0  # the median of sealed time / plain time - 1
    sealed_seconds: float = 0  # the median for one token, like the next two
    plain_seconds: float = 0
    onnxruntime_seconds: float | None = None
    setup_seconds: dict[str, float] = field(default_factory=dict)

    @contextlib.contextmanager
    def timing(self, what: str) -> Iterator[None]:
        """Stores the duration of the `with` block in `setup_seconds`, under `what`."""
        started = time.perf_counter()
        yield
        self.setup_seconds[what] = time.perf_counter() - started


def measure(source: str, prompts: Sequence[str], rounds: int, say: Callable[[str], None]) -> SealedResults:
    """Answers each prompt `rounds` times with the checkpoint that `source` names, sealed and plain."""
    if not find_spec("safetensors"):
        raise InputError(MISSING_EXTRA)
    results = SealedResults(describe_machine(), source)
    say("building the model")
    try:
        checkpoint = fetch(source, language.find_files)
        network = language.build_lazily(checkpoint)
    except language.UnsupportedModel as error:
        raise InputError(str(error)) from None
    encoded = list(map(Tokeniser(source).encode, prompts))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        say("sealing and recording")
        sealed = stack.enter_context(SealedGenerator(folder, network))
        results.setup_seconds |= {
            "The owner seals the model, once": sealed.seal_seconds,
            "The host records it, once": sealed.record_seconds,
            "Starting the TEE, attesting and approving": sealed.approve_seconds,
        }
        with results.timing("Loading the sealed weights, and one token"):
            list(sealed.generate(encoded[0], 1))
        plain, tee = Generator(Model.load(network)), stack.enter_context(Tee(sealed.host))
        tee.open(sealed.recording.data)
        with results.timing("The same with plain weights"):
            plain.load(tee)
            list(plain.generate(encoded[0], 1))

        say("generating, sealed and plain by turns")
        times: list[list[float]] = []
        answers = [
            _generate_in_turns([each.generate(tokens, NEW_TOKENS) for each in (sealed, plain)], times)
            for tokens in encoded * rounds
        ]
        results.tokens_equal = all(sealed_tokens == plain_tokens for sealed_tokens, plain_tokens in answers)
        results.tokens = len(times)
        results.sealed_seconds = statistics.median(sealed_time for sealed_time, _ in times)
        results.plain_seconds = statistics.median(plain_time for _, plain_time in times)
        results.overhead = (
            statistics.median(sealed_time / plain_time for sealed_time, plain_time in times) - 1
        )

    sealed_answers = [tokens for tokens, _ in answers[: len(prompts)]]
    if find_spec("onnxruntime"):
        say("generating with onnxruntime")
        exported = [
            chunks(tokens, NEW_TOKENS, language.CHUNK, language.DEFAULT_CONTEXT) for tokens in encoded
        ]
        oracle_answers, results.onnxruntime_seconds = by_onnxruntime(checkpoint, exported)
        results.tokens_equal &= oracle_answers == sealed_answers
        results.oracles.append("onnxruntime")
    if find_spec("transformers") and find_spec("torch"):
        say("generating with transformers")
        results.tokens_equal &= by_transformers(checkpoint, encoded) == sealed_answers
        results.oracles.append("transformers")
    return results


def _generate_in_turns(runners: Sequence[Iterator[int]], times: list[list[float]]) -> list[list[int]]:
    """Takes a token from each runner in turn until all have ended, and returns their answers.

    The order alternates. Each turn's seconds are appended to `times`, except the first's, which include the
    prompt.
    """
    answers: list[list[int]] = [[] for _ in runners]
    while True:
        seconds = [0.0] * len(runners)
        tokens_before = sum(map(len, answers))
        for number in sorted(range(len(runners)), reverse=len(times) % 2 == 1):
            time.sleep(_PAUSE_SECONDS)
            started = time.perf_counter()
            token = next(runners[number], None)
            seconds[number] = time.perf_counter() - started
            if token is not None:
                answers[number].append(token)
        if sum(map(len, answers)) == tokens_before:
            return answers
        if tokens_before:
            times.append(seconds)


def by_onnxruntime(checkpoint: Path, requests: Sequence[_Records]) -> tuple[list[list[int]], float]:
    """Returns onnxruntime's answers, and its median seconds for a token. Each stage has its own session."""
    graphs = (language.build(checkpoint, stages=[stage]) for stage in ("prefill", "decode"))
    prefill, decode = (onnxruntime_session(it.SerializeToString(), engine_build.threads()) for it in graphs)

    def step(session: Any, values: dict[str, Array]) -> None:
        outputs = session.run(None, {arg.name: values[arg.name] for arg in session.get_inputs()})
        names = (arg.name.removeprefix("prefill.").removeprefix("decode.") for arg in session.get_outputs())
        values.update(zip(names, outputs, strict=True))

    answers, times = [], []
    for records in requests:
        inputs = [*prefill.get_inputs(), *decode.get_inputs()]
        values = {
            arg.name: np.zeros(arg.shape, "int64" if "int" in arg.type else "float32") for arg in inputs
        }
        for record in records:
            values.update(record)
            step(prefill, values)
        answer = []
        while not values.get("done", False):
            started = time.perf_counter()
            step(decode, values)
            times.append(time.perf_counter() - started)
            answer.append(int(values["token"][0]))
        answers.append(answer)
    return answers, statistics.median(times)


def by_transformers(checkpoint: Path, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
    """Returns the tokens with which transformers answers each prompt, by greedy decoding."""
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
    """Returns the paragraph before the tables, which says what was measured and whether the tokens agreed."""
    verdict = "the same" if results.tokens_equal else "NOT THE SAME"
    return (
        f"Measured on {results.machine}, with {results.model} in the precision of its files and a context of "
        f"{language.DEFAULT_CONTEXT}. The sealed tokens were {verdict} as those of "
        f"{', '.join(['plain replay', *results.oracles])}."
    )


def tables(results: SealedResults) -> Iterator[ResultTable]:
    """Yields the table of the time for a token, and that of the time to set up."""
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
        "within a turn; it includes the receiver's decryption. onnxruntime then runs the model's export. "
        "Ascend-CC reports 16% for a model of this size on short inputs, and 0.9% on long ones."
    )
    yield ResultTable("A generated token", ["", "Milliseconds", ""], rows, note)
    costs = [[what, f"{seconds:.2f}"] for what, seconds in results.setup_seconds.items()]
    yield ResultTable("Setting up", ["", "Seconds"], costs, "One approval serves any number of tokens.")
