"""Defines `HostedClient`, a user's side of a hosted model, on which `grt proxy` and `grt.Session` are built.

Nothing of the user leaves, not even who it is, until the TEE, the owners and the recorder have been
accepted. A connection that is lost fails the requests under way, and the next request makes a new one, to the
same TEE, model and adapter. Before each request, the TEE and the recorder are held to the home's revocations.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from client_tee.protocol import party_messages as messages
from client_tee.protocol.party_messages import FILLER_TOKEN, MAX_PAD, TOKEN_TYPE, Ending, Request, Welcome
from grt.errors import Error, InputError, Transient, TrustError, as_user_errors
from grt.hosted.adapter_choice import AdapterChoice
from grt.hosted.errors import HostChanged, error_for
from grt.hosted.link import TeeLink, connect
from grt.hosted.party import HostingParty
from grt.recordings.remote.endpoint import Route
from grt.sealed.sampling import Sampling
from grt_trust.attestation.appraisal import Claims

_Reply = messages.Tokens | messages.Finished | messages.Outputs


@dataclass(frozen=True)
class ModelRequirements:
    """What a user asks of a hosted model, beyond its own policy and that it knows the owner."""

    owner: str | None = None  # a party's name
    model: str | None = None  # the start of the card's digest
    alone: bool = False  # refuses a language model that runs several users' conversations together
    allow_unconfined: bool = False
    adapter: AdapterChoice | None = None


class VerifiedModel(NamedTuple):
    """What a user has verified of a hosted model."""

    tee: Claims
    recorder: Claims
    welcome: Welcome

    def identity(self) -> dict[str, object]:
        """Returns all that must be the same after connecting again."""
        return _identity(self.tee, self.welcome)


def _identity(tee: Claims, shown: messages.Introduction | Welcome) -> dict[str, object]:
    code = tee.measurement, tee.configuration.engine, tee.configuration.confinement
    return {"model": shown.cover.card, "adapter": shown.adapter, "device": tee.id, "TEE's code": code}


class _Connection:
    """Hands each of the TEE's messages to the request that it answers."""

    def __init__(self, link: TeeLink, closing: contextlib.AsyncExitStack) -> None:
        self.link = link
        self.failure: Exception | None = None
        self.last_number = 0
        self.replies: dict[int, asyncio.Queue[_Reply | Exception]] = {}
        self._reader = asyncio.create_task(self._read(closing))

    async def close(self) -> None:
        await asyncio.sleep(0)  # A task that is cancelled before it starts would not close the link.
        self._reader.cancel()
        await asyncio.gather(self._reader, return_exceptions=True)

    async def _read(self, closing: contextlib.AsyncExitStack) -> None:
        async with closing:
            try:
                while True:
                    message = await self.link.receive()
                    if isinstance(message, _Reply | messages.Rejected) and message.number in self.replies:
                        reply = error_for(message) if isinstance(message, messages.Rejected) else message
                        self.replies[message.number].put_nowait(reply)
            except Exception as error:
                self.failure = error
            finally:
                self.failure = self.failure or Transient("the connection to the host was closed; try again")
                for replies in self.replies.values():
                    replies.put_nowait(self.failure)


class _Call:
    """One request that the TEE has been sent."""

    def __init__(self, connection: _Connection, number: int) -> None:
        self._connection = connection
        self._number = number
        self._replies = connection.replies[number]
        self._is_over = self._is_cancelled = False

    async def next_reply(self) -> _Reply:
        reply = await self._replies.get()
        self._is_over = not isinstance(reply, messages.Tokens)
        if isinstance(reply, Exception):
            self._replies.put_nowait(reply)  # Nothing else will come, so a further call must not wait.
            raise reply
        return reply

    async def cancel(self) -> None:
        if not (self._is_over or self._is_cancelled or self._connection.failure):
            self._is_cancelled = True
            with contextlib.suppress(Error):
                await self._connection.link.send(messages.Cancel(self._number))


class Answer:
    """An iterator over an answer's tokens, a few at a time. It is whole only if it ends without an error."""

    def __init__(self, call: _Call, pad: int) -> None:
        self.ending: Ending | None = None  # These two are set when it ends.
        self.cached_tokens = 0
        self._call = call
        self._pad = pad
        self._received = 0

    async def __aiter__(self) -> AsyncIterator[list[int]]:
        while not self.ending:
            if tokens := await self._next_tokens():
                yield tokens

    async def stop(self) -> None:
        """Ends the answer early, and waits for the TEE to confirm that. Any further tokens are dropped."""
        padded_length = -(-self._received // self._pad) * self._pad
        while not self.ending:
            if self._received >= padded_length:  # Any sooner, the host could tell where the text stops.
                await self._call.cancel()
            await self._next_tokens()

    async def _next_tokens(self) -> list[int]:
        match await self._call.next_reply():
            case messages.Tokens(tokens=data):
                tokens = np.frombuffer(data, TOKEN_TYPE).tolist()
                self._received += len(tokens)
                return [token for token in tokens if token != FILLER_TOKEN]
            case messages.Finished(_, ending, cached_tokens):
                self.ending, self.cached_tokens = ending, cached_tokens
        return []


class HostedClient:
    """Use it from one event loop: `connect` first, and `close` at the end."""

    def __init__(
        self, address: str, party: HostingParty, requirements: ModelRequirements | None = None
    ) -> None:
        self.tokeniser = b""  # the file that the model's owner has sealed with it, if any
        self.connections = 0  # made so far; the TEE keeps a user's state for one connection
        self._route = Route.to_host(address)
        self._party = party
        self._requirements = requirements or ModelRequirements()
        self._attested: VerifiedModel | None = None
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()
        self._failure: Error | None = None  # of the last attempt to connect

    async def connect(self) -> VerifiedModel:
        """Returns what has been verified, after connecting if there is no connection."""
        earlier_failure = self._failure
        async with self._connecting:
            if not self._connection or self._connection.failure:
                # Those who have waited for an attempt share its failure, or the last would wait for them all.
                if self._failure and self._failure is not earlier_failure:
                    raise self._failure
                try:
                    self._connection = await self._open()
                except Error as error:
                    self._failure = error
                    raise
                self._failure = None
                self.connections += 1
            assert self._attested
            try:
                self._connection.link.require_unrevoked(self._attested.recorder, by_recent_lists=True)
            except Error as error:
                self._connection.failure = error
                await self._connection.close()
                raise
            return self._attested

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    @contextlib.asynccontextmanager
    async def generate(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        sampling: Sampling,
        cache_key: str = "",
        pad: int = 1,
    ) -> AsyncIterator[Answer]:
        """Starts an answer, which is cancelled if the block is left before its end.

        Only requests with equal `cache_key` reuse each other's prompts. The host sees the lengths of the
        prompt and of the answer as multiples of `pad`.
        """
        # The TEE would take a message that is out of bounds for an attack, and end all this user's requests.
        if not 0 < pad <= MAX_PAD:
            raise InputError(f"answers can be padded to multiples of 1 to {MAX_PAD:,} tokens, not {pad}")
        if max_new_tokens < 1:
            raise InputError(f"an answer needs room for at least 1 token, not {max_new_tokens}")
        settings, seed = (array.tobytes() for array in sampling.inputs().values())
        key = hashlib.sha256(cache_key.encode(errors="surrogatepass")).digest()
        conversations = (await self.connect()).welcome.conversations
        if not conversations:
            raise InputError("the hosted model is no language model, so it takes no prompt")
        context = conversations.context
        if not 0 < len(prompt) < context:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, and the model's context of {context:,} takes 1 to "
                f"{context - 1:,}; shorten it, or have the model sealed with a larger --context"
            )
        if not 0 <= min(prompt) <= max(prompt) < conversations.words:
            raise InputError(f"the prompt has a token outside the model's, 0 to {conversations.words - 1}")
        padded = np.array([*prompt, *[FILLER_TOKEN] * (-len(prompt) % pad)], TOKEN_TYPE).tobytes()
        most = min(max_new_tokens, context)
        async with self._call(lambda n: messages.Generate(n, padded, most, settings, seed, key, pad)) as call:
            yield Answer(call, pad)

    async def infer(self, record: bytes, padded: bool = False, state: bytes | None = None) -> bytes:
        """Runs a model that is no language model on a record of inputs, and returns the record of outputs."""
        await self.connect()
        async with self._call(lambda number: messages.Infer(number, record, padded, state)) as call:
            reply = await call.next_reply()
        assert isinstance(reply, messages.Outputs)
        return reply.record

    @contextlib.asynccontextmanager
    async def _call(self, request: Callable[[int], Request]) -> AsyncIterator[_Call]:
        connection = self._connection
        assert connection
        if connection.failure:
            raise connection.failure
        number = connection.last_number = connection.last_number + 1
        connection.replies[number] = asyncio.Queue()
        call = _Call(connection, number)
        try:
            await connection.link.send(request(number))
            yield call
        finally:
            del connection.replies[number]
            await call.cancel()

    async def _open(self) -> _Connection:
        async with contextlib.AsyncExitStack() as closing:
            unconfined = self._requirements.allow_unconfined
            link = await closing.enter_async_context(
                connect(
                    self._route,
                    self._party,
                    as_owner=False,
                    allow_unconfined=unconfined,
                    examine=self._examine,
                )
            )
            welcome = await link.expect(Welcome)
            # The owner may have released the model anew since the introduction, with another recorder.
            attested = VerifiedModel(link.tee, self._examine(link.tee, welcome), welcome)
            if self._requirements.alone and welcome.conversations and welcome.conversations.slots > 1:
                raise TrustError(
                    f"the model runs {welcome.conversations.slots} conversations together; to have the GPU's "
                    "memory alone, ask its owner to seal it with --conversations 1"
                )
            if welcome.has_tokeniser and not self.tokeniser:
                await link.send(messages.AskTokeniser())
                self.tokeniser = (await link.expect(messages.TokeniserFile)).data
            self._attested = attested
            return _Connection(link, closing.pop_all())

    def _examine(self, tee: Claims, shown: messages.Introduction | Welcome) -> Claims:
        """Accepts or refuses the model that the TEE shows, and returns what is proved of its recorder."""
        wanted, cover = self._requirements, shown.cover
        with as_user_errors():
            cover.check()
        recorder = self._party.examine_recorder(shown.recorder)
        first = self._attested.identity() if self._attested else {}
        for part, before in first.items():
            if _identity(tee, shown)[part] != before:
                advice = "if you expect that, start again to accept it"
                raise HostChanged(f"the host now shows another {part} than it did at first; {advice}")
        owner = cover.owner
        self._party.require_known(owner, "model")
        if wanted.owner not in (None, owner.name):
            raise TrustError(
                f"the model's owner is {owner.name}, not {wanted.owner}; check the host's address"
            )
        if not cover.card.startswith(wanted.model or ""):
            raise TrustError(
                f"the host serves model {cover.card[:16]}, not {wanted.model}; check its address"
            )
        if adapter := shown.adapter:
            with as_user_errors():
                adapter.check(cover.card)
            self._party.require_known(adapter.owner, "adapter")
        # An adapter can change any answer, so a user who has named the model or its owner must name that too.
        if wanted.adapter or wanted.model or (wanted.owner and adapter and adapter.owner != owner):
            (wanted.adapter or AdapterChoice()).require(adapter)
        return recorder
