"""Serves a hosted language model. Each run of the GPU advances all the conversations that have a slot.

A slot keeps its tokens when a request ends, so the next turn runs only what is new. Only requests of the same
connection and cache key can find them, and they are zeroed before anyone else gets the slot.

An answer is paid for in advance, `pad` tokens at a time, so that no budget is ever passed.
"""

import itertools
import operator
import secrets
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from client_tee.hosting.accounts import Rejection
from client_tee.hosting.batch_tensors import BatchTensors, Draw, Row
from client_tee.hosting.connection import PartyChannel
from client_tee.hosting.server import Server
from client_tee.protocol.party_messages import (
    FILLER_TOKEN,
    MAX_PAD,
    SAMPLING_RANGES,
    TOKEN_TYPE,
    Conversations,
    Ending,
    Finished,
    Generate,
    Request,
    Tokens,
)
from replayer.replay import BadIndex
from replayer.sizes import CheckFailed

_PROMPT_ROWS_BESIDE_ANSWERS = 64  # More would make the answers under way stutter.


@dataclass(eq=False)
class _Turn:
    """A request that has a slot."""

    connection: PartyChannel
    request: Generate
    text: list[int]  # the prompt, and then the answer so far
    cached_tokens: int
    drawn: int = 0  # with any filler
    unsent: list[int] = field(default_factory=list)
    ending: Ending | None = None  # Once it has one, it draws only filler.


@dataclass(eq=False)
class _Slot:
    number: int
    holder: tuple[PartyChannel, bytes] | None = None  # with its cache key
    tokens: list[int] = field(default_factory=list)  # whose keys and values are in the caches
    prompt_length: int = 0  # in its last request
    extent: int = 0  # how far the caches have been written since they were zeroed
    last_used: int = 0
    turn: _Turn | None = None

    def shared_start(self, prompt: list[int]) -> int:
        """Returns how many of a prompt's tokens need not run. The last must, for its logits."""
        return sum(itertools.takewhile(bool, map(operator.eq, self.tokens, prompt[:-1])))


class BatchServer(Server):
    def _prepare(self) -> None:
        assert self._card.batching
        self._batching = batching = self._card.batching
        self._tensors = tensors = BatchTensors(batching, self._inputs | self._outputs, self._memory)
        self._entry = self._entry_point(len(self._card.stages), batching.stage)
        self._slots = [_Slot(number) for number in range(tensors.slots)]
        self.interface = Conversations(batching.context, tensors.words, tensors.slots, batching.end_tokens)
        self.largest_request = np.dtype(TOKEN_TYPE).itemsize * (batching.context + MAX_PAD)

    @property
    def running(self) -> list[PartyChannel]:
        return [turn.connection for _, turn in self._turns()]

    def cancel(self, connection: PartyChannel, number: int) -> None:
        super().cancel(connection, number)
        for slot, turn in self._turns():
            if turn.connection is connection and turn.request.number == number:
                turn.ending = turn.ending or "cancelled"
                self._finish_if_padded(slot, turn)

    def forget(self, connection: PartyChannel) -> None:
        super().forget(connection)
        for slot in self._slots:
            if slot.holder and slot.holder[0] is connection:
                self._clear(slot)

    def work(self) -> bool:
        for slot, turn in self._turns():
            if turn.drawn and not turn.drawn % turn.request.pad:
                self._pay_or_finish(slot, turn)
        while self._free_places() and (waiting := self._start_next()):
            assert isinstance(waiting.request, Generate)
            self._begin(waiting.connection, waiting.request)
        if not (turns := self._turns()):
            return True
        rows, draws = self._plan(turns)
        self._tensors.put(rows, draws)
        try:
            self._entry.run()
            drawn = self._tensors.drawn()
            if not all(0 <= drawn[draw.slot] < self._tensors.words for draw in draws):
                raise BadIndex
        except (BadIndex, CheckFailed):  # Requests are checked, so the fault is the model's.
            failure = Rejection("gpu", "the model failed; tell its owner")
            for slot, turn in turns:
                turn.connection.reject(turn.request.number, failure)
                self._clear(slot)
            return True
        turn_in = {slot.number: turn for slot, turn in turns}
        urgent = [self._take(self._slots[draw.slot], turn_in[draw.slot], drawn[draw.slot]) for draw in draws]
        return any(urgent)

    def flush(self) -> None:
        for _, turn in self._turns():
            _send_tokens(turn)

    def _check(self, request: Request) -> int:
        if not isinstance(request, Generate):
            raise Rejection("input", "this is a language model, which takes prompts; use `grt proxy`")
        prompt, context = _prompt_of(request), self._batching.context
        if not 0 < len(prompt) < context:
            room = f"a context of {context:,} takes 1 to {context - 1:,}"
            raise Rejection("input", f"the prompt has {len(prompt):,} tokens, and {room}")
        if max(prompt) >= self._tensors.words:
            raise Rejection("input", f"the prompt has a token above the last, {self._tensors.words - 1}")
        settings = zip(np.frombuffer(request.sampling, "<f4").tolist(), SAMPLING_RANGES, strict=True)
        if not all(low <= value <= high for value, (low, high) in settings):
            raise Rejection("input", "a setting for sampling is out of its range; see `grt.sealed.Sampling`")
        return len(prompt) + request.pad

    def _free_places(self) -> int:
        return sum(slot.turn is None for slot in self._slots)

    def _warm_up(self) -> None:
        draw = Draw(0, 0, 0, 1, 0)
        for draws in ([draw], [], [draw]):
            self._tensors.put([Row(0, 0, 0, False)], draws)
            self._entry.run()
        self._tensors.zero(0, 1)
        self._inputs_and_outputs.zero_scratch()

    def _turns(self) -> list[tuple[_Slot, _Turn]]:
        return [(slot, slot.turn) for slot in self._slots if slot.turn]

    def _begin(self, connection: PartyChannel, request: Generate) -> None:
        prompt, holder = _prompt_of(request), (connection, request.cache_key)
        own = [slot for slot in self._slots if slot.holder == holder]
        source = max(own, key=lambda slot: (slot.shared_start(prompt), slot.turn is None), default=None)
        shared = source.shared_start(prompt) if source else 0
        if source and not self._batching.reuses_answers:  # It may have an answer under way.
            shared = min(shared, source.prompt_length)
        # Another conversation may share only the start of the template, and its slot is then worth keeping.
        goes_on = source and source.turn is None and shared >= source.prompt_length - 1
        slot = source if source and goes_on else self._least_wanted_slot(connection.party)
        if slot.holder and slot.holder != holder:
            self._clear(slot)
        if source and source is not slot:
            self._tensors.copy(source.number, slot.number, shared)
        slot.holder, slot.tokens, slot.extent = holder, prompt[:shared], max(slot.extent, shared)
        slot.prompt_length, slot.last_used = len(prompt), self.served
        slot.turn = _Turn(connection, request, prompt, shared)
        self._tensors.begin(slot.number, request.sampling, prompt)
        if sizes := self.replayer.sizes:  # A graph could otherwise read how many runs earlier users took.
            sizes.seed(None, secrets.randbits(62))

    def _least_wanted_slot(self, user: str) -> _Slot:
        """Returns an empty slot, or else the oldest of whichever user would hold the most."""
        held = Counter([user, *(slot.holder[0].party for slot in self._slots if slot.holder)])
        return max(
            (slot for slot in self._slots if slot.turn is None),
            key=lambda slot: (held[slot.holder[0].party] if slot.holder else np.inf, -slot.last_used),
        )

    def _plan(self, turns: list[tuple[_Slot, _Turn]]) -> tuple[list[Row], list[Draw]]:
        """Gives each answer a row, and shares the other rows among the prompts. Notes them as cached."""
        answering = sum(turn.drawn > 0 for _, turn in turns)
        room = self._tensors.chunk
        if answering:
            room = min(room, len(turns) + _PROMPT_ROWS_BESIDE_ANSWERS)
        rows: list[Row] = []
        draws = []
        # The shortest go first, and leave what they do not need to the others.
        shortest_first = sorted(turns, key=lambda pair: len(pair[1].text) - len(pair[0].tokens))
        for done, (slot, turn) in enumerate(shortest_first):
            if turn.ending:
                position = min(slot.prompt_length + turn.drawn - 1, self._batching.context - 1)
                rows.append(Row(0, position, slot.number, True))
            else:
                start, share = len(slot.tokens), (room - len(rows)) // (len(turns) - done)
                slot.tokens += (new := turn.text[start : start + share])
                rows += [Row(token, start + n, slot.number, turn.drawn > 0) for n, token in enumerate(new)]
            slot.extent = max(slot.extent, rows[-1].position + 1)
            if turn.ending or len(slot.tokens) == len(turn.text):
                seed = int.from_bytes(turn.request.seed, "little", signed=True)
                draws.append(Draw(len(rows) - 1, slot.number, turn.drawn, len(turn.text), seed))
        return rows, draws

    def _take(self, slot: _Slot, turn: _Turn, token: int) -> bool:
        """Adds a token to a turn's answer, and returns whether it was the first or the last."""
        turn.drawn += 1
        self._tensors.count(slot.number, token)
        turn.unsent.append(FILLER_TOKEN if turn.ending else token)
        if not turn.ending:
            turn.text.append(token)
            turn.ending = self._ending(turn)
        return self._finish_if_padded(slot, turn) or turn.drawn == 1

    def _ending(self, turn: _Turn) -> Ending | None:
        if turn.text[-1] in self._batching.end_tokens:
            return "stop"
        if len(turn.text) == self._batching.context:
            return "context"
        return "length" if turn.drawn == turn.request.max_new_tokens else None

    def _pay_or_finish(self, slot: _Slot, turn: _Turn) -> None:
        user, pad = turn.connection.party, turn.request.pad
        if (left := self._accounts.left(user).tokens) is None or left >= pad:
            self._accounts.charge(user, 0, pad)
        else:
            turn.ending = "budget"
            self._finish_if_padded(slot, turn)

    def _finish_if_padded(self, slot: _Slot, turn: _Turn) -> bool:
        if not turn.ending or turn.drawn % turn.request.pad:
            return False
        _send_tokens(turn)
        turn.connection.send(Finished(turn.request.number, turn.ending, turn.cached_tokens))
        if not self._batching.reuses_answers:
            del slot.tokens[slot.prompt_length :]
        slot.turn = None
        return True

    def _clear(self, slot: _Slot) -> None:
        if len(self._slots) == 1:  # Then not even a model that strays from its slot can carry anything over.
            self._inputs_and_outputs.zero()
            if self._adapter:
                self._adapter.put()
        else:
            self._tensors.zero(slot.number, slot.extent)
            self._inputs_and_outputs.zero_scratch()
        slot.holder, slot.tokens, slot.extent, slot.last_used, slot.turn = None, [], 0, 0, None


def _prompt_of(request: Generate) -> list[int]:
    if len(request.prompt) % np.dtype(TOKEN_TYPE).itemsize:
        raise Rejection("input", "the prompt ends within a token; run the same release of grt at both ends")
    tokens = np.frombuffer(request.prompt, TOKEN_TYPE)
    return list(tokens[tokens != FILLER_TOKEN].tolist())


def _send_tokens(turn: _Turn) -> None:
    if turn.unsent:
        turn.connection.send(Tokens(turn.request.number, np.array(turn.unsent, TOKEN_TYPE).tobytes()))
        turn.unsent.clear()
