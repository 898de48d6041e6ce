"""The second half of `grt bench sealed`: the speed of a hosted model through its users' proxies.

The owner, the host and each user's proxy are the real commands, in their own processes and homes, and they
all share this machine's cores with the TEE and the clients.
"""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from grt.bench.hosting_soak import SoakResults, soak
from grt.bench.table import ResultTable
from grt.hosted.local.completions import stream_chat
from grt.hosted.local.service import HOST, Listening, LocalService

USERS = 32
REQUESTS = 500
TOGETHER = 8
NEW_TOKENS = 200
QUANTISE = ("--quantise", "q8_0")

_STORY = "Write a long story about a lighthouse keeper and her {} cats."
_FIRST_TURN_LINES = 60


@dataclass
class HostingResults:
    """The measurements. Its fields are the keys under `hosting` in `grt bench sealed --json`."""

    same_text: bool = True  # whether one user, alone and among others, got the text of `grt generate`
    generate_rate: float = 0  # the median of tokens a second, like the next two
    one_user_rate: float = 0
    together_rate: float = 0
    one_user_ratio: float = 0  # the median within a round of one user's rate / that of `grt generate`
    together_ratio: float = 0  # and of the users' together / one's
    first_turn_tokens: int = 0  # in its prompt
    first_turn_seconds: float = 0  # until the first token, like the next
    second_turn_seconds: float = 0
    soak: SoakResults = field(default_factory=SoakResults)


class _Timed(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    asked: float
    first: float  # when the first token came
    last: float


def measure(model: str, rounds: int, users: int, requests: int, say: Callable[[str], None]) -> HostingResults:
    """Hosts the language model that `model` names, as a command's MODEL does."""
    results, names = HostingResults(), [f"user{number}" for number in range(users)]
    say("hosting the model")
    with LocalService(names) as service, ThreadPoolExecutor(2) as starting:
        service.seal(model, *QUANTISE)
        host = service.start_host()
        service.release(host)
        proxies = list(starting.map(lambda name: service.start_proxy(name, host), names[:TOGETHER]))
        say("generating plain, for one user and for several, by turns")
        _measure_rates(results, service, model, proxies, rounds)
        _measure_turns(results, proxies[0], rounds)
        say(f"starting {users} users' proxies")
        proxies += starting.map(lambda name: service.start_proxy(name, host), names[TOGETHER:])
        say(f"making {requests} requests, while clients and the host are killed")
        results.soak = soak(service, host, dict(zip(names, proxies, strict=True)), requests)
    return results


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
    results: HostingResults, service: LocalService, model: str, proxies: Sequence[Listening], rounds: int
) -> None:
    prompts = [[_STORY.format(number + 2)] for number in range(len(proxies))]
    generate = ("generate", model, *prompts[0], *QUANTISE, "--max-new-tokens", NEW_TOKENS, "--json")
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


def _measure_turns(results: HostingResults, proxy: Listening, rounds: int) -> None:
    waits = []
    for number in range(rounds):
        lines = [f"Box {number}{n} holds {n * n} pens." for n in range(_FIRST_TURN_LINES)]
        turns = [" ".join([*lines, "Which holds most?"])]
        first = _ask(proxy, turns, 16)
        second = _ask(proxy, [*turns, first.text, "And which holds least?"], 16)
        waits.append((first.first - first.asked, second.first - second.asked))
        results.first_turn_tokens = first.prompt_tokens
    results.first_turn_seconds, results.second_turn_seconds = map(statistics.median, zip(*waits, strict=True))


def tables(results: HostingResults) -> Iterator[ResultTable]:
    """Yields the table of the rates, and that of the soak."""
    rows = [
        ["`grt generate`", f"{results.generate_rate:.0f}", ""],
        ["One user", f"{results.one_user_rate:.0f}", f"{results.one_user_ratio:.1%} of that"],
        [
            f"{TOGETHER} users together",
            f"{results.together_rate:.0f}",
            f"{results.together_ratio:.2f} times one",
        ],
    ]
    note = (
        f"With 8-bit weights and a hidden architecture; medians over answers of up to {NEW_TOKENS} tokens, "
        f"after the first. The texts were {'the same' if results.same_text else 'NOT THE SAME'}. The first "
        f"token took {results.first_turn_seconds * 1e3:.0f} ms after a prompt of {results.first_turn_tokens} "
        f"tokens, and {results.second_turn_seconds * 1e3:.0f} ms in the next turn."
    )
    yield ResultTable("A hosted model, through the proxy", ["", "Tokens a second", ""], rows, note)
    soaked = results.soak
    counts = {
        "Answers": soaked.answers,
        "Wrong or crossed answers": soaked.wrong,
        "Clients that hung up": soaked.hang_ups,
        "Proxies killed": soaked.proxies_killed,
        "Hosts killed": soaked.hosts_killed,
        "Requests that got an error, and were repeated": soaked.errors,
    }
    memory = ", ".join(f"{size / 1e6:.0f}" for size in soaked.memory_bytes)
    note = (
        "Each answer is compared with what its user got alone. After its restart, the host with its TEE "
        f"held {memory} MB, at equal steps to the end."
    )
    yield ResultTable(f"{soaked.users} users", ["", "Count"], [[k, str(n)] for k, n in counts.items()], note)
