"""The TEE's end of the channel to one user or to an owner."""

from collections.abc import Iterator

from client_tee.hosting.accounts import Rejection
from client_tee.hosting.grant import ReleasedPart
from client_tee.protocol import party_messages
from client_tee.protocol.party_messages import FromTee, Rejected, ToTee
from grt_trust.errors import ChannelBroken, Refused
from grt_trust.identity import DeviceIdentity
from grt_trust.jobs import documents
from grt_trust.jobs.hosting import Login

MAX_MESSAGES_AHEAD = 4096  # that a party may send before the answers to them have left

_MAX_HELLO_SIZE = 4 << 10


class PartyChannel:
    def __init__(self, identity: DeviceIdentity) -> None:
        self.channel = identity.party_channel(_MAX_HELLO_SIZE)
        self.party = ""  # its public key, once it is admitted
        self.owns: ReleasedPart | None = None  # unless it is a user's
        self.last_number = 0  # of its requests
        self.has_enquired = self.has_tokeniser = False
        self.is_over = False  # Nothing more is read, and it is forgotten once all is sent.
        self._unsent = bytearray()
        self._messages_ahead = 0

    def receive(self, ciphertext: bytes) -> Iterator[ToTee]:
        """Yields the messages that these bytes complete. After ChannelBroken, nothing can be sent."""
        try:
            received = self.channel.feed(ciphertext)
        except Refused as error:
            raise ChannelBroken(str(error)) from None
        for data in received:
            self._messages_ahead += 1
            if self._messages_ahead > MAX_MESSAGES_AHEAD:
                flood = f"this connection has sent over {MAX_MESSAGES_AHEAD:,} messages at once"
                raise Rejection("busy", f"{flood}; wait for answers before sending more")
            yield party_messages.decode_from_party(data)

    def identify(self, data: bytes) -> str:
        """Returns the public key of the party whose login this is, if it is for this very connection."""
        login = documents.decode(data, Login)
        if login.channel != self.channel.party_key or not login.is_signed_by(login.party.key):
            raise Rejection("trust", "the login is not signed for this connection; connect again")
        return login.party.key

    def send(self, message: FromTee) -> None:
        if not self.is_over:
            self.channel.send(party_messages.encode(message))

    def reject(self, number: int, rejection: Rejection) -> None:
        self.send(Rejected(number, rejection.cause, str(rejection)))

    def take(self, most: int) -> bytes:
        """Returns up to `most` bytes of the ciphertext that waits to be sent."""
        if self.backlog() <= most:
            self._messages_ahead = 0
        taken = bytes(self._unsent[:most])
        del self._unsent[:most]
        return taken

    def backlog(self) -> int:
        """Encrypts the messages so far, and returns how many bytes wait to be sent."""
        self._unsent += self.channel.drain()
        return len(self._unsent)
