"""Implements `grt chat`, which hosts a sealed language model on this machine, and talks to it."""

import contextlib
import os
import secrets
import signal
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from grt.cli import language_options as language
from grt.cli import options
from grt.cli.output import ProgressDisplay, emit
from grt.cli.proxy import KEY_VARIABLE
from grt.errors import InputError

_USER = "user"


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
    adapter: language.Adapter = None,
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
    from grt.cli.terminal_chat import TerminalChat
    from grt.hosted.local.service import LocalService
    from grt.hosted.proxy.access import Access
    from grt.sealed.sampling import Sampling

    language.require_language_model(model)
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
    for number in (signal.SIGHUP, signal.SIGTERM):  # Unlike Ctrl-C, these always end it, and tidily.
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    with contextlib.ExitStack() as stack:
        with ProgressDisplay() as progress:
            service = stack.enter_context(LocalService([_USER]))
            progress.stage("the owner seals the model")
            # The terminal has one conversation, and more would only take memory.
            sizes = _flags(context=context, conversations=1 if port is None else None)
            form = _flags(quantise=quantise, cache_type=cache_type, adapter=adapter)
            sealed = service.seal(model, *sizes, *form)
            progress.stage("the owner attests the host's TEE, which then records and loads the model")
            hosting = service.start_host(*_flags(engine=engine))
            service.release(hosting)
            service.remove_model()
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
        TerminalChat(proxy.url, key, settings, system, sealed["context"]).run()


def _flags(**values: object) -> list[object]:
    given = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value is not None}
    return [word for pair in given.items() for word in pair]
