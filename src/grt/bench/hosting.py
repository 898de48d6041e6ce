"""The second half of `grt bench sealed`: the speed of a hosted model through its users' proxies.

The owner, the host and each user's proxy are the real commands, in their own processes and homes, and they
all share this machine's cores with the TEE and the clients.
"""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from grt.bench.hosting_soak import SoakResults, soak
from grt.bench.table import ResultTable
from grt.hosted.local.completions import stream_chat
from grt.hosted.local.service import HOST, Listening, LocalService

USERS = 32
REQUESTS = 500
TOGETHER = 8
NEW_TOKENS = 200
WEIGHTS = {"As in its files": (), "8 bits": ("--quantise", "q8_0")}  # The soak has the last.

_STORY = "Write a long story about a lighthouse keeper and her {} cats."
_FIRST_TURN_LINES = 60
_CONVERSATIONS = 3


@dataclass
class HostingResults:
    """The measurements with one kind of weights. `grt bench sealed --json` lists them under `hosting`."""

    weights: str
    same_text: bool = True  # whether one user, alone and among others, got the text of `grt generate`
    generate_rate: float = 0  # the median of tokens a second, like the next two
    one_user_rate: float = 0
    together_rate: float = 0
    one_user_ratio: float = 0  # the median within a round of one user's rate / that of `grt generate`
    together_ratio: float = 0  # and of the users' together / one's
    first_turn_tokens: int = 0  # in its prompt
    first_turn_seconds: float = 0  # until the first token, like the next
    second_turn_seconds: float = 0


class _Timed(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    asked: float
    first: float  # when the first token came
    last: float


def measure(
    model: str, rounds: int, users: int, requests: int, say: Callable[[str], None]
) -> tuple[list[HostingResults], SoakResults]:
    """Hosts the language model that `model` names, as a command's MODEL does."""
    measured, names = [], [f"user{number}" for number in range(users)]
    with LocalService(names) as service, ThreadPoolExecutor(2) as starting:
        for weights, options in WEIGHTS.items():
            say(f"hosting the model, with weights {weights.lower()}")
            service.stop_all()
            service.seal(model, *options)
            service.release(host := service.start_host())
            proxies = list(starting.map(service.start_proxy, names[:TOGETHER], itertools.repeat(host)))
            say("generating plain, for one user and for several, by turns")
            measured.append(results := HostingResults(weights))
            _measure_rates(results, service, (model, *options), proxies, rounds)
            _measure_turns(results, proxies[0])
        say(f"starting {users} users' proxies")
        proxies += starting.map(service.start_proxy, names[TOGETHER:], itertools.repeat(host))
        say(f"making {requests} requests, while clients and the host are killed")
        return measured, soak(service, host, dict(zip(names, proxies, strict=True)), requests)


def _ask(proxy: Listening, turns: Sequence[str], new_tokens: int) -> _Timed:
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    text, times, asked = "", [], time.perf_counter()
    for piece in stream_chat(proxy.url, {"messages": messages, "max_tokens": new_tokens, "temperature": 0}):
        text += piece.text
        if piece.text or piece.finish_reason:
            times.append(time.perf_counter())
        usage = piece.usage or {}
    return _Timed(text, usage["prompt_tokens"], usage["completion_tokens"], asked, times[0], times[-1])


def _rate(answers: Sequence[_Timed]) -> float:
    """Returns the tokens a second after each answer's first, as `decode_seconds` counts them."""
    seconds = max(each.last for each in answers) - min(each.first for each in answers)
    return sum(each.tokens - 1 for each in answers) / seconds


def _measure_rates(
    results: HostingResults,
    service: LocalService,
    model: Sequence[str],
    proxies: Sequence[Listening],
    rounds: int,
) -> None:
    prompts = [[_STORY.format(number + 2)] for number in range(len(proxies))]
    generate = ("generate", *model, *prompts[0], "--max-new-tokens", NEW_TOKENS, "--json")
    rates = []
    with ThreadPoolExecutor(len(proxies)) as clients:

        def ask_together(new_tokens: int) -> list[_Timed]:
            return list(clients.map(_ask, proxies, prompts, [new_tokens] * len(proxies)))

        ask_together(2)  # The prompts are then cached, so that no answer waits for another's prefill.
        for _ in range(rounds):
            plain = json.loads(service.run(HOST, *generate))
            alone, together = _ask(proxies[0], prompts[0], NEW_TOKENS), ask_together(NEW_TOKENS)
            results.same_text &= plain["text"] == alone.text == together[0].text
            rates.append(
                ((len(plain["tokens"]) - 1) / plain["decode_seconds"], _rate([alone]), _rate(together))
            )
    results.generate_rate, results.one_user_rate, results.together_rate = (
        statistics.median(column) for column in zip(*rates, strict=True)
    )
    results.one_user_ratio = statistics.median(alone / plain for plain, alone, _ in rates)
    results.together_ratio = statistics.median(together / alone for _, alone, together in rates)


def _measure_turns(results: HostingResults, proxy: Listening) -> None:
    waits = []
    for number in range(_CONVERSATIONS):
        lines = [f"Box {number}{n} holds {n * n} pens." for n in range(_FIRST_TURN_LINES)]
        turns = [" ".join([*lines, "Which holds most?"])]
        first = _ask(proxy, turns, 16)
        second = _ask(proxy, [*turns, first.text, "And which holds least?"], 16)
        waits.append((first.first - first.asked, second.first - second.asked))
        results.first_turn_tokens = first.prompt_tokens
    results.first_turn_seconds, results.second_turn_seconds = map(statistics.median, zip(*waits, strict=True))


def tables(measured: Sequence[HostingResults], soaked: SoakResults) -> Iterator[ResultTable]:
    """Yields the table of the rates, and that of the soak."""
    cells: dict[str, Callable[[HostingResults], str]] = {
        "`grt generate`, tokens a second": lambda it: f"{it.generate_rate:.0f}",
        "One user": lambda it: f"{it.one_user_rate:.0f}",
        "One user / `grt generate`": lambda it: f"{it.one_user_ratio:.1%}",
        f"{TOGETHER} users together": lambda it: f"{it.together_rate:.0f}",
        f"{TOGETHER} users / one": lambda it: f"{it.together_ratio:.2f}",
        f"ms to the first token, after a prompt of {measured[0].first_turn_tokens} tokens": (
            lambda it: f"{it.first_turn_seconds * 1e3:.0f}"
        ),
        "The same in the next turn": lambda it: f"{it.second_turn_seconds * 1e3:.0f}",
        "The same text, plain, alone and together": lambda it: "yes" if it.same_text else "NO",
    }
    note = (
        f"The architecture is hidden. Rates are medians over greedy answers of up to {NEW_TOKENS} tokens, "
        "after the first, and a ratio is the median of those within a round. The host, the proxies and the "
        "clients share the cores with the TEE."
    )
    rows = [[title, *map(cell, measured)] for title, cell in cells.items()]
    header = ["Weights", *(each.weights for each in measured)]
    yield ResultTable("A hosted model, through the proxy", header, rows, note)
    counts = {
        "Answers": soaked.answers,
        "Wrong or crossed answers": soaked.wrong,
        "Clients that hung up": soaked.hang_ups,
        "Proxies killed": soaked.proxies_killed,
        "Hosts killed": soaked.hosts_killed,
        "Requests that got an error, and were repeated": soaked.errors,
    }
    memory, proxy_memory = (
        ", ".join(f"{size / 1e6:.0f}" for size in sizes)
        for sizes in (soaked.memory_bytes, soaked.proxy_memory_bytes)
    )
    note = (
        "Each answer is compared with what its user got alone. After its restart, the host with its TEE "
        f"held {memory} MB, at equal steps to the end, and the largest proxy {proxy_memory} MB."
    )
    yield ResultTable(f"{soaked.users} users", ["", "Count"], [[k, str(n)] for k, n in counts.items()], note)
