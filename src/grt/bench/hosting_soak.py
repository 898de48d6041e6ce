"""Has many users ask a hosted model, while clients and the host are killed, and checks each answer."""

import contextlib
import random
import time
from collections.abc import Generator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from threading import Event, Lock

from grt.bench.language.memory import held_memory
from grt.errors import LinkError
from grt.hosted.local.completions import stream_chat
from grt.hosted.local.service import Listening, LocalService

_NEW_TOKENS = 16
_QUESTIONS = 2  # of each user
_HANG_UP_CHANCE = 0.1
_TIMEOUT_SECONDS = 300
_PAUSE_SECONDS = 0.2
# What happens once these shares of the requests have been answered.
_EVENTS = (
    (0.1, "proxy"),
    (0.2, "host"),
    (0.3, "proxy"),
    (0.4, "memory"),
    (0.5, "proxy"),
    (0.6, "memory"),
    (0.8, "memory"),
)


@dataclass
class SoakResults:
    users: int = 0
    answers: int = 0
    wrong: int = 0  # answers, or beginnings of answers, that were not the user's own
    hang_ups: int = 0
    proxies_killed: int = 0
    hosts_killed: int = 0
    errors: int = 0
    memory_bytes: list[int] = field(default_factory=list)  # of the host and its TEE
    proxy_memory_bytes: list[int] = field(default_factory=list)  # of the largest


def soak(
    service: LocalService, host: Listening, proxies: Mapping[str, Listening], requests: int
) -> SoakResults:
    """Returns once `requests` are answered in full. Raises LinkError if a user gets nothing for minutes."""
    clients = _Clients(proxies, requests)
    results, chance = clients.results, random.Random(0)
    with ThreadPoolExecutor(len(proxies)) as pool:
        try:
            running = [pool.submit(clients.keep_asking, user) for user in proxies]
            for share, event in (*_EVENTS, (1, "memory")):
                while results.answers < share * requests:
                    for ended in wait(running, _PAUSE_SECONDS, FIRST_EXCEPTION).done:
                        ended.result()
                if event == "memory":
                    results.memory_bytes.append(held_memory(host.process.pid))
                    results.proxy_memory_bytes.append(
                        max(held_memory(it.process.pid) for it in clients.proxies.values())
                    )
                elif event == "host":
                    host.process.kill()
                    results.hosts_killed += 1
                    host = service.start_host("--port", host.port)
                    service.release(host)
                else:
                    user = chance.choice(list(proxies))
                    clients.proxies[user].process.kill()
                    results.proxies_killed += 1
                    clients.proxies[user] = service.start_proxy(user, host)
        finally:
            clients.stopped.set()
    return results


class _Clients:
    def __init__(self, proxies: Mapping[str, Listening], requests: int) -> None:
        self.proxies = dict(proxies)
        self.results = SoakResults(len(proxies))
        self.stopped = Event()
        self._unclaimed = iter(range(requests))
        self._counting = Lock()
        # Each has its own seed and a high temperature, so no two are alike.
        self._expected = {
            (user, n): "".join(self._pieces(user, n)) for user in proxies for n in range(_QUESTIONS)
        }

    def keep_asking(self, user: str) -> None:
        chance = random.Random(user)
        while next(self._unclaimed, None) is not None:
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while not self.stopped.is_set():
                try:
                    if self._ask(user, chance.randrange(_QUESTIONS), chance.random() < _HANG_UP_CHANCE):
                        break
                except LinkError:
                    if time.monotonic() > deadline:
                        raise
                    with self._counting:
                        self.results.errors += 1
                    time.sleep(5 * _PAUSE_SECONDS)

    def _ask(self, user: str, question: int, hang_up: bool) -> bool:
        """Returns whether the answer was read to its end. Even text before an error is checked."""
        text, expected, whole = "", self._expected[user, question], False
        try:
            with contextlib.closing(self._pieces(user, question)) as pieces:
                for piece in pieces:
                    text += piece
                    if hang_up and text:
                        break
                else:
                    whole = True
            with self._counting:
                self.results.answers += whole
                self.results.hang_ups += not whole
        finally:
            with self._counting:
                self.results.wrong += text != (expected if whole else expected[: len(text)])
        return whole

    def _pieces(self, user: str, question: int) -> Generator[str]:
        message = {"role": "user", "content": f"I am {user}. Invent a name for my boat number {question}."}
        seed = random.Random(f"{user} {question}").getrandbits(32)
        request = {"messages": [message], "max_tokens": _NEW_TOKENS, "temperature": 1.5, "seed": seed}
        with contextlib.closing(stream_chat(self.proxies[user].url, request)) as pieces:
            yield from (piece.text for piece in pieces)
