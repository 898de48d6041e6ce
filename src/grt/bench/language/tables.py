"""Formats the results of `grt bench language`."""

from collections.abc import Iterator

from grt.bench.language import LanguageResults, perplexity, speed
from grt.bench.table import ResultTable


def preamble(results: LanguageResults) -> str:
    """Returns the paragraph before the tables."""
    text = f"Measured on {results.machine}, whose memory BLAS reads at {results.bandwidth / 1e9:.1f} GB/s."
    if not any(each.llama_decode for each in results.speeds.values()):
        text += (
            " llama.cpp was not found, so nothing is compared; name its programs' folder with --llama-cpp."
        )
    equal = all(runs.tokens_equal for runs in results.sealed.values())
    return f"{text} The sealed tokens were {'the same' if equal else 'NOT THE SAME'} as the plain ones."


def tables(results: LanguageResults) -> Iterator[ResultTable]:
    yield ResultTable(
        "Tokens a second",
        ["File", "Prefill", "llama.cpp", "Time", "Decode", "llama.cpp", "Time", "Bandwidth"],
        [
            [
                name,
                *_beside(each.prefill, each.llama_prefill),
                *_beside(each.decode, each.llama_decode),
                f"{each.decode * each.file_bytes / results.bandwidth:.0%}",
            ]
            for name, each in results.speeds.items()
        ],
        f"The best of {speed.ROUNDS} runs of each by turns, with {speed.NEW_TOKENS} new tokens. Time is "
        "grt's over llama.cpp's. Bandwidth is the share at which decode reads the file's bytes.",
    )
    yield ResultTable(
        "Memory and perplexity",
        ["File", "MB", "Peak MB", "Perplexity", "llama.cpp", "Difference"],
        [
            [
                name,
                _megabytes(results.speeds[name].file_bytes),
                _megabytes(results.speeds[name].peak_bytes),
                f"{each.ours:.3f}",
                *([f"{each.llama:.3f}", f"{each.ours / each.llama - 1:+.2%}"] if each.llama else ["", ""]),
            ]
            for name, each in results.perplexities.items()
        ],
        "The peak is that of all of `grt generate`'s processes, its recorder too; only root can measure it. "
        f"Perplexity is over {perplexity.CHUNKS} chunks of {perplexity.CONTEXT} tokens of Python's manual.",
    )
    yield ResultTable(
        "A sealed request",
        ["File", "Prompt", "Answer", "Plain s", "Sealed s", "Cost of sealing"],
        [
            [
                name,
                str(each.prompt_tokens),
                str(each.new_tokens),
                f"{each.plain_seconds:.2f}",
                f"{each.sealed_seconds:.2f}",
                f"{each.overhead:.2%}",
            ]
            for name, runs in results.sealed.items()
            for each in runs.lengths
        ],
        "One request of each length, in tokens of the same text, from the user's sealing of the prompt to "
        "the end of the answer's decryption. Both TEEs run the same kernels, whose time varies by "
        "several percent, so the cost is the extra time outside them, over the plain request's.",
    )
    yield ResultTable(
        "Sealing and loading",
        ["File", "MB", "Sealing s", "Sealed load s", "Plain load s", "Sealed peak MB"],
        [
            [
                name,
                _megabytes(runs.file_bytes),
                *(
                    f"{each:.1f}"
                    for each in (runs.seal_seconds, runs.sealed_load_seconds, runs.plain_load_seconds)
                ),
                _megabytes(runs.peak_bytes),
            ]
            for name, runs in results.sealed.items()
        ],
        "A load ends with a first token. The peak is that of the benchmark and the sealed job's TEE.",
    )


def _beside(ours: float, theirs: float | None) -> list[str]:
    return [f"{ours:.1f}", *([f"{theirs:.1f}", f"{theirs / ours:.2f}"] if theirs else ["", ""])]


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f}"
