"""The benchmark `grt bench language`: language models beside llama.cpp, and what sealing them costs.

`files` writes the models, `speed` and `perplexity` compare grt with the `peer`, and `sealing` runs
sealed jobs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from grt.bench.environment import describe_machine, scratch_folder
from grt.bench.language import files, perplexity, sealing, speed
from grt.bench.language.peer import LlamaCpp
from grt.errors import InputError
from grt.home.folder import Home
from grt.language.hub import MISSING_EXTRA

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPT_LENGTHS = (50, 100, 250, 500, 1000)


@dataclass
class LanguageResults:
    """The measurements. Its fields are the keys of `grt bench language --json`."""

    machine: str
    bandwidth: float  # of reading memory, in bytes a second
    speeds: dict[str, speed.Speed] = field(default_factory=dict)  # by the file's name, like the next two
    perplexities: dict[str, perplexity.Perplexity] = field(default_factory=dict)
    sealed: dict[str, sealing.SealedRuns] = field(default_factory=dict)


def measure(
    models: Sequence[str],
    seeded: files.Shape | None,
    llama_cpp: Path | None,
    say: Callable[[str], None],
    lengths: Sequence[int] = PROMPT_LENGTHS,
) -> LanguageResults:
    """Measures Llama models from the hub or from folders, and seals a `seeded` model of that shape too."""
    if not all(map(find_spec, ("gguf", "safetensors", "tokenizers"))):
        raise InputError(MISSING_EXTRA)
    peer = LlamaCpp.find(llama_cpp)
    say("measuring the memory's bandwidth")
    results = LanguageResults(describe_machine(), speed.bandwidth())
    with scratch_folder() as folder:
        home = Home(folder / "home")
        for model in models:
            say(f"quantising {model}")
            paths = files.quantised(model, folder, peer)
            for path in paths:
                say(f"generating with {path.stem}")
                results.speeds[path.stem] = speed.measure(path, home, peer)
                say(f"scoring a text with {path.stem}")
                results.perplexities[path.stem] = perplexity.measure(path, home, peer)
            say(f"generating with {paths[-1].stem}, sealed and plain")
            tokens = perplexity.tokens(paths[-1])
            results.sealed[paths[-1].stem] = sealing.measure(paths[-1], [tokens[:n] for n in lengths])
            for path in paths:
                path.unlink()
        if seeded:
            say(f"writing {seeded.name}")
            path = files.seeded(seeded, folder)
            say(f"generating with {path.stem}, sealed and plain")
            results.sealed[path.stem] = sealing.measure(path, [range(lengths[0])])
    return results
