"""What the servers of language models and of other models share: the weights, the queue, and the budgets."""

import time
from abc import abstractmethod
from collections import Counter
from typing import NamedTuple

from client_tee.hosting.accounts import JointAccounts, Rejection
from client_tee.hosting.adapter import AdapterInput
from client_tee.hosting.connection import PartyChannel
from client_tee.jobs.base import Events, SealedJob
from client_tee.protocol.commands import HostLimits
from client_tee.protocol.job_events import Completed
from client_tee.protocol.party_messages import Conversations, Finished, Infer, Request, Tensors
from gpuspec.hardware import Memory
from grt_trust.errors import Refused
from grt_trust.jobs.approval import KeyEscrow
from grt_trust.jobs.hosting import ADAPTER_INPUT
from grt_trust.jobs.manifest import ModelCard
from replayer.replay import Replayer

MAX_SENT_TO_EACH = 1 << 20  # in one answer to the host, so that a large result holds up no other user
MAX_QUEUED_BYTES = 256 << 20  # of one user's requests, and four times that of all


class Waiting(NamedTuple):
    connection: PartyChannel
    request: Request
    tokens: int  # that it is charged when it starts
    since: float


class Server(SealedJob):
    """A sealed job whose steps only load the model. It then serves the requests that it is given."""

    interface: Conversations | Tensors
    largest_request: int  # in bytes, without the message around it

    def __init__(
        self,
        card: ModelCard,
        escrow: KeyEscrow,
        replayer: Replayer,
        memory: Memory,
        accounts: JointAccounts,
        limits: HostLimits,
        adapter_key: bytes | None = None,
    ) -> None:
        super().__init__(card, escrow, replayer, memory)
        self.queue: list[Waiting] = []
        self.served = 0
        self._accounts = accounts
        self._limits = limits
        self._adapter = (
            AdapterInput(adapter_key, self._inputs[ADAPTER_INPUT], memory) if adapter_key else None
        )
        self._last_served: dict[str, int] = {}  # the place in the round of each user who is waiting
        self._prepare()

    @property
    def running(self) -> list[PartyChannel]:
        """The connection of each request that has started, and has not ended."""
        return []

    def submit(self, connection: PartyChannel, request: Request) -> None:
        """Queues a request, or raises Rejection."""
        tokens = self._check(request)
        self._accounts.require_room(connection.party, tokens)
        under_way = [*self.running, *(each.connection for each in self.queue)]
        if sum(each.party == connection.party for each in under_way) >= self._limits.per_user:
            limit = f"this user has {self._limits.per_user} requests under way, which is the host's limit"
            raise Rejection("busy", f"{limit}; try again when one has ended")
        own = [each for each in self.queue if each.connection.party == connection.party]
        if _bytes_in(own) >= MAX_QUEUED_BYTES:
            limit = f"this user's waiting requests have reached {MAX_QUEUED_BYTES >> 20} MiB"
            raise Rejection("busy", f"{limit}; try again when one has ended")
        is_full = len(self.queue) >= self._limits.queue + self._free_places()
        if is_full or _bytes_in(self.queue) >= 4 * MAX_QUEUED_BYTES:
            raise Rejection("busy", "the host's queue is full; try again soon")
        self.queue.append(Waiting(connection, request, tokens, time.monotonic()))

    def cancel(self, connection: PartyChannel, number: int) -> None:
        for waiting in self.queue:
            if waiting.connection is connection and waiting.request.number == number:
                self.queue.remove(waiting)
                connection.send(Finished(number, "cancelled", 0))
                return

    def forget(self, connection: PartyChannel) -> None:
        """Drops a connection's requests, and zeroes whatever is kept of its earlier ones."""
        self.queue = [each for each in self.queue if each.connection is not connection]

    def turn_away_overdue(self) -> None:
        oldest = time.monotonic() - self._limits.queue_seconds
        while len(self.queue) > self._free_places() and self.queue[0].since < oldest:
            late = self.queue.pop(0)
            reason = f"the request has waited for {self._limits.queue_seconds:g} s; try again later"
            late.connection.reject(late.request.number, Rejection("busy", reason))

    @abstractmethod
    def work(self) -> bool:
        """Runs the GPU at most once. Returns whether a user now has news that should not wait."""

    def flush(self) -> None:
        """Sends whatever `work` has held back."""

    @abstractmethod
    def _prepare(self) -> None:
        """Checks that the card is one that this can serve, and sets the interface. Raises Malformed."""

    @abstractmethod
    def _check(self, request: Request) -> int:
        """Returns the number of tokens that a request is charged when it starts. Raises Rejection."""

    @abstractmethod
    def _free_places(self) -> int:
        """Returns how many requests the next `work` can start."""

    def _warm_up(self) -> None:
        """Spares the first user the cost of the first run."""

    def _run(self) -> Events:
        yield from self._load_model()
        if self._adapter:
            yield from self._adapter.load()
        self._inputs_and_outputs.find_scratch(self.replayer.recording)
        self._warm_up()
        yield Completed()
        raise Refused("the model is loaded already")

    def _start_next(self) -> Waiting | None:
        """Takes a request from the queue and charges for it. Users take turns, the least served first.

        A connection's requests wait while a large result is leaving it, or results would pile up here.
        """
        while ready := [each for each in self.queue if each.connection.backlog() <= MAX_SENT_TO_EACH]:
            running = Counter(connection.party for connection in self.running)
            # A newcomer goes ahead of the user who was served last, and of no other, so none can starve.
            users = [each.connection.party for each in self.queue]
            self._last_served = {user: self._last_served.get(user, self.served) for user in users}
            ranks = {user: (running[user], place) for user, place in self._last_served.items()}
            chosen = min(ready, key=lambda each: ranks[each.connection.party])
            self.queue.remove(chosen)
            user = chosen.connection.party
            self._last_served[user] = self.served + 2
            try:
                self._accounts.require_room(user, chosen.tokens)
            except Rejection as rejection:
                chosen.connection.reject(chosen.request.number, rejection)
                continue
            self._accounts.charge(user, 1, chosen.tokens)
            self.served += 1
            return chosen
        return None


def _bytes_in(queue: list[Waiting]) -> int:
    """Counts only records, beside which prompts are small."""
    requests = (each.request for each in queue)
    return sum(len(each.record) + len(each.state or b"") for each in requests if isinstance(each, Infer))
