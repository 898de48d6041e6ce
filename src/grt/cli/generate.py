"""Implements `grt generate`, which answers a prompt with a language model in the TEE, with no sealed job."""

import sys
import time
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from grt.cli import language_options as language
from grt.cli import options
from grt.cli.output import ProgressDisplay, emit, report
from grt.home.folder import Home
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt.tee.client import LEFT_TO_NUMPY
from grt.tee.platforms import DEFAULT_PLATFORM

_CUT_SHORT = {"length": "--max-new-tokens", "context": "the end of the context"}


def generate(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A .gguf file, or hf:NAME for a model's hub name or folder.")
    ],
    prompt: Annotated[str, Argument(metavar="PROMPT")],
    max_new_tokens: language.MaxNewTokens = 512,
    raw: language.Raw = False,
    context: Annotated[
        int | None,
        Option(metavar="N", help="The limit on prompt and answer together. [default: as much as they need]"),
    ] = None,
    quantise: language.Quantise = None,
    cache_type: language.CacheType = None,
    adapter: language.Adapter = None,
    temperature: language.Temperature = None,
    top_k: language.TopK = 0,
    top_p: language.TopP = 1,
    min_p: language.MinP = 0,
    repetition_penalty: language.RepetitionPenalty = None,
    presence_penalty: language.PresencePenalty = 0,
    frequency_penalty: language.FrequencyPenalty = 0,
    seed: language.SamplingSeed = None,
    server: options.Server = None,
    proxy: options.Proxy = None,
    offline: options.Offline = False,
    engine: options.Engine = None,
    platform: options.Platform = DEFAULT_PLATFORM,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt with a language model in the TEE, and print the text as it comes."""
    language.require_language_model(model)
    with (
        ProgressDisplay() as progress,
        RecordingProvider(Home.locate(), server, offline, engine, proxy, platform) as provider,
    ):
        from grt.language.generation import Generator
        from grt.model import Model
        from grt.sealed.prompts import require_room
        from grt.sealed.sampling import Sampling
        from grt_models.language import build_lazily

        sampling = Sampling(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            seed=seed,
        )
        progress.stage("reading the model")
        changes = None if adapter is None else language.adapter(adapter)
        with language.opening(model) as source:
            tokeniser = language.tokeniser(model)
            prompt_tokens = language.encode_prompt(tokeniser, prompt, raw)
            room = _context_for(len(prompt_tokens) + max_new_tokens) if context is None else context
            built = build_lazily(
                source, room, quantise=quantise, cache=cache_type, at_most=context is None, adapter=changes
            )
            network = Model.load(built)
            generator = Generator(network)
            require_room(prompt_tokens, generator.context)
            whole_chains = RecordOptions(chain=0)
            provider.open_or_record(network, model, generator.split, whole_chains, progress.recorded)
            provider.recorder.close()
            generator.load(provider.tee, progress)
        generator.warm_up()
        progress.stage("generating" if as_json else "reading the prompt")
        tokens: list[int] = []
        times = [time.perf_counter()]

        def timed_tokens() -> Iterator[int]:
            for token in generator.generate(prompt_tokens, max_new_tokens, sampling):
                times.append(time.perf_counter())
                tokens.append(token)
                if not as_json:
                    progress.stop()
                if generator.ending != "stop":  # An end token is no part of the text, even if it has some.
                    yield token

        text = ""
        try:
            for piece in tokeniser.decode(timed_tokens()):
                text += piece
                if not as_json:
                    emit(piece, end="")
        finally:
            if tokens and not as_json:  # so that whatever follows, even an error, starts on its own line
                emit("")
        fallbacks = provider.tee.fallbacks
    if fallbacks:
        print(f"note: {LEFT_TO_NUMPY}:", *fallbacks, sep="\n  ", file=sys.stderr)
    if as_json:
        facts = {"prompt_tokens": prompt_tokens, "tokens": tokens, "text": text, "fallbacks": fallbacks}
        reason = {"finish_reason": "stop" if generator.ending == "stop" else "length"}
        seconds = {"prefill_seconds": times[1] - times[0], "decode_seconds": times[-1] - times[1]}
        report(True, facts | reason | seconds, "")
    elif limit := _CUT_SHORT.get(generator.ending):
        print(f"the answer was cut short at {limit}, after {len(tokens):,} tokens", file=sys.stderr)


def _context_for(tokens: int) -> int:
    """Returns one of a few sizes, since each size needs a recording of its own."""
    return max(language.USUAL_CONTEXT, 1 << (tokens - 1).bit_length())
