"""A party's connection to a hosting TEE: TLS that ends in the TEE, inside a WebSocket to its host."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

import aiohttp
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from client_tee.protocol import party_messages
from client_tee.protocol.party_messages import Enquire, FromTee, Hello, Introduction, Rejected, Status, ToTee
from cloud_recorder.server.tls_socket import PeerGone, PeerSilent, TlsSocket
from grt.errors import LinkError, Transient, TrustError, as_user_errors
from grt.home.revocation_lists import FollowedPolicy, ListReceiver
from grt.hosted.errors import error_for
from grt.hosted.party import HostingParty
from grt.recordings.remote.connect import dial
from grt.recordings.remote.endpoint import Route
from grt_trust.attestation.appraisal import Claims, require_recent_revocations, require_unrevoked
from grt_trust.boot.certificates import Role, issue
from grt_trust.boot.measurement import Party
from grt_trust.errors import ChannelBroken
from grt_trust.os.confinement.shortfall import shortfall
from grt_trust.tls import Endpoint

SILENCE_SECONDS = 30.0  # without even a heartbeat from the host
ANSWER_SECONDS = 120.0  # for what the TEE answers without the GPU, though the GPU may be busy

_Message = TypeVar("_Message", bound=FromTee)


class TeeLink:
    """An open connection to a TEE that the party's policy accepts. Any failure of it is final."""

    def __init__(self, route: Route, socket: TlsSocket, policy: FollowedPolicy) -> None:
        self.status: Status | None = None  # the last that an owner has received
        self._policy = policy
        self._last_passed: tuple[object, Claims | None] = None, None
        self._route = route
        self._socket = socket
        self._received: deque[bytes] = deque()

    @property
    def tee(self) -> Claims:
        return self._socket.channel.peer

    def require_unrevoked(self, recorder: Claims | None, *, by_recent_lists: bool) -> None:
        """Raises TrustError if the home has by now revoked the TEE, or the recorder of its model.

        With `by_recent_lists`, it does so too once a list is older than the policy allows.
        """
        policy = self._policy.now()
        last_policy, last_recorder = self._last_passed  # A long list takes a millisecond to search.
        subjects: dict[Party, tuple[str, Claims | None]] = {
            "device": ("the host's TEE", self.tee),
            "recorder": ("the model's recorder", recorder),
        }
        for party, (noun, claims) in subjects.items():
            if claims:
                days = policy.peers(party).max_revocation_age_days if by_recent_lists else None
                with as_user_errors(f"{noun} is no longer trusted here: "):
                    if policy is not last_policy or recorder is not last_recorder:
                        require_unrevoked(claims, party, policy)
                    require_recent_revocations(policy, claims.authority, days)
        self._last_passed = policy, recorder

    async def send(self, message: ToTee) -> None:
        with self._reporting():
            self._socket.channel.send(party_messages.encode(message))
            await self._socket.flush()

    async def receive(self) -> FromTee:
        """Returns the TEE's next message. If that ends the connection, it raises the TEE's reason."""
        with self._reporting():
            if not self._received:
                self._received += await self._socket.receive(SILENCE_SECONDS)
            message = party_messages.decode_from_tee(self._received.popleft())
        if isinstance(message, Rejected) and not message.number:
            raise error_for(message)
        if isinstance(message, Status):
            self.status = message
        return message

    async def expect(self, kind: type[_Message]) -> _Message:
        """Waits, for a limited time, for the next message of this kind."""
        with self._reporting():
            async with asyncio.timeout(ANSWER_SECONDS):
                while not isinstance(message := await self.receive(), kind):
                    pass
        return message

    async def _shake_hands(self) -> None:
        with self._reporting():
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._socket.shake_hands(SILENCE_SECONDS)

    async def _await_answer(self) -> None:
        """Waits for the TEE's next message, and leaves it for `receive`."""
        with self._reporting():
            async with asyncio.timeout(ANSWER_SECONDS):
                self._received += await self._socket.receive(SILENCE_SECONDS)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with as_user_errors():
                yield
        except (PeerGone, aiohttp.ClientError, ConnectionError):
            raise Transient(f"the link to {self._route} was lost; try again") from None
        except (PeerSilent, TimeoutError):
            raise Transient(f"{self._route} has fallen silent; check the link") from None
        except ChannelBroken as error:
            raise LinkError(str(error)) from None


@contextlib.asynccontextmanager
async def connect(
    route: Route,
    party: HostingParty,
    *,
    as_owner: bool,
    allow_unconfined: bool,
    of_adapter: bool = False,
    examine: Callable[[Claims, Introduction], object] | None = None,
) -> AsyncIterator[TeeLink]:
    """Attests the host's TEE by the party's policy, and only then tells it who the party is.

    Before that, `examine` may refuse the model, by raising an error.
    """
    key = Ed25519PrivateKey.generate()
    lists = ListReceiver(party.home)
    credential = issue(Role.PARTY_TLS, key, None)
    channel = Endpoint(credential, lists.policy.now(), server=True, hosting=True).channel()

    def take_list(data: bytes) -> None:
        lists.take(data)
        if not channel.established:
            channel.policy = lists.policy.now()

    async with dial(route, lists.held()) as websocket:
        socket = TlsSocket(websocket, channel, take_list)
        heartbeats = asyncio.create_task(socket.send_heartbeats())
        try:
            link = TeeLink(route, socket, lists.policy)
            await link._shake_hands()
            if (missing := shortfall(link.tee.configuration.confinement)) and not allow_unconfined:
                raise TrustError(f"the host's TEE {missing}; to accept that, give --allow-unconfined")
            if examine:
                await link.send(Enquire())
                examine(link.tee, await link.expect(Introduction))
            await link.send(
                Hello(
                    party.login(key.public_key().public_bytes_raw().hex()),
                    as_owner,
                    of_adapter,
                    checks_adapter=True,
                )
            )
            await link._await_answer()  # Until it has admitted the party, the TEE takes only small messages.
            yield link
        finally:
            heartbeats.cancel()
            await asyncio.gather(heartbeats, return_exceptions=True)
