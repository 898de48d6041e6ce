"""Implements `grt chat`, which hosts a sealed language model on this machine, and talks to it."""

import contextlib
import os
import secrets
import signal
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from grt.cli import language_options as language
from grt.cli import options
from grt.cli.output import ProgressDisplay, emit
from grt.cli.proxy import KEY_VARIABLE
from grt.errors import InputError

_USER = "user"
_NEW, _EXIT = "/new", "/exit"


def chat(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A .gguf file, or hf:NAME for a model's hub name or folder.")
    ],
    port: Annotated[
        int | None,
        Option(min=0, max=65535, metavar="N", help="Offer OpenAI's routes there, and do not chat."),
    ] = None,
    host: Annotated[
        str | None, Option(metavar="H", help=f"With --port; any but loopback needs ${KEY_VARIABLE}.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, metavar="N", help="In each answer.")] = None,
    context: language.Context = None,
    quantise: language.Quantise = None,
    cache_type: language.CacheType = None,
    temperature: language.Temperature = None,
    top_k: language.TopK = 0,
    top_p: language.TopP = 1,
    min_p: language.MinP = 0,
    repetition_penalty: language.RepetitionPenalty = None,
    presence_penalty: language.PresencePenalty = 0,
    frequency_penalty: language.FrequencyPenalty = 0,
    seed: language.SamplingSeed = None,
    engine: options.Engine = None,
) -> None:
    """Chat with a sealed model. Its owner, its host and you each get a process and a home on this machine."""
    from grt.hosted.local.service import LocalService
    from grt.hosted.proxy.access import Access
    from grt.sealed.sampling import Sampling

    if not language.is_language_model(model):
        raise InputError(f"{model!r} is not a language model; give a .gguf file, hf:NAME or hf:FOLDER")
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
    if port is None and host is not None:
        raise InputError("--host says where the proxy listens; give --port too, or leave it out")
    if port is not None and (system or max_new_tokens or sampling != Sampling()):
        raise InputError(
            "with --port, each request has its own messages and settings; leave those options out"
        )
    if host is not None:
        Access(os.environ.get(KEY_VARIABLE)).require_safe_on(host)
    # Other users of this machine could reach a proxy that only the terminal needs.
    key = secrets.token_hex(16)
    environment = {KEY_VARIABLE: key} if port is None else {}
    signal.signal(signal.SIGHUP, signal.default_int_handler)  # A closed terminal must not leave the homes.
    with contextlib.ExitStack() as stack:
        with ProgressDisplay() as progress:
            service = stack.enter_context(LocalService([_USER]))
            progress.stage("the owner seals the model")
            # The terminal has one conversation, and more would only take memory.
            sizes = _flags(context=context, conversations=1 if port is None else None)
            service.seal(model, *sizes, *_flags(quantise=quantise, cache_type=cache_type))
            progress.stage("the owner attests the host's TEE, which then records and loads the model")
            hosting = service.start_host(*_flags(engine=engine))
            service.release(hosting)
            progress.stage("your proxy attests the TEE")
            where = _flags(host=host, port=port)
            proxy = service.start_proxy(_USER, hosting, *where, environment=environment)
        if port is not None:
            emit(f"listening on {proxy.url}")
            with contextlib.suppress(KeyboardInterrupt):
                proxy.process.exit_status()
                raise service.failure(_USER, proxy.process)
            return
        settings = {name: value for name, value in asdict(sampling).items() if value is not None}
        settings |= {"temperature": sampling.effective_temperature, "max_tokens": max_new_tokens}
        _converse(proxy.url, key, settings, [{"role": "system", "content": system}] if system else [])


def _flags(**values: object) -> list[object]:
    given = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value is not None}
    return [word for pair in given.items() for word in pair]


def _converse(url: str, key: str, settings: Mapping[str, object], opening: list[dict[str, str]]) -> None:
    from grt.hosted.local.completions import ContextFull

    turns: list[dict[str, str]] = []
    for line in _typed_lines():
        if line == _NEW:
            turns = []
            continue
        question, kept = {"role": "user", "content": line}, turns
        while True:
            try:
                answer = _print_answer(url, key, {**settings, "messages": [*opening, *kept, question]})
            except InputError as error:
                if isinstance(error, ContextFull) and kept:
                    kept = kept[2:]
                    continue
                if not sys.stdin.isatty():
                    raise
                print(f"grt: {error}", file=sys.stderr)
                break
            if dropped := (len(turns) - len(kept)) // 2:
                print(f"(the context was full, so the oldest turns were dropped: {dropped})", file=sys.stderr)
            turns = [*kept, question, {"role": "assistant", "content": answer}]
            break


def _typed_lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` its editing keys.)
        print(
            f"The host sees only ciphertext. {_NEW} starts again, and {_EXIT} or Ctrl-D ends.",
            file=sys.stderr,
        )
    with contextlib.suppress(EOFError):
        while (line := input("\n> " if is_terminal else "").strip()) != _EXIT:
            if line:
                yield line


def _print_answer(url: str, key: str, request: Mapping[str, object]) -> str:
    """Prints the answer as it comes, and returns it. On a terminal, Ctrl-C stops only the answer."""
    from grt.hosted.local.completions import stream_chat

    text, reason = "", None
    try:
        with contextlib.closing(stream_chat(url, request, key)) as pieces:
            for piece in pieces:
                text, reason = text + piece.text, piece.finish_reason or reason
                emit(piece.text, end="")
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    emit("")
    if reason == "length":
        print("(the answer was cut short, at --max-new-tokens or the end of the context)", file=sys.stderr)
    return text
