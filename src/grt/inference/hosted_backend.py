"""Runs a session's model at a `grt host`, through a `HostedClient` that lives on a background loop.

A request that has been sent is never repeated, since it may have counted against a budget, or changed the
state. The TEE keeps state for one connection, so a run on another is refused until the state is reset.
"""

import contextlib
import time
from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from grt.background_loop import BackgroundLoop
from grt.errors import Error, GpuError, InputError
from grt.hosted.client import HostedClient, ModelRequirements, VerifiedModel
from grt.hosted.digests import parse_digest
from grt.hosted.errors import HostChanged
from grt.hosted.party import HostingParty
from grt.inference.backend import Timings
from grt.inference.hosted_records import HostedRecords
from grt.inference.state import copied_values
from grt.tensors.arrays import Array

_Connection = tuple[HostedClient, int]  # a client, and the number of one of its connections


class HostedBackend:
    """A model at a host. It connects at once, as the party in $GRT_HOME, and refuses an untrusted host."""

    def __init__(
        self, address: str, owner: str | None, digest: str | None, allow_unconfined: bool, pad: bool
    ) -> None:
        digest = parse_digest(digest, "model")
        self.timings: Timings | None = None
        self._address = address
        self._party = HostingParty()
        self._requirements = ModelRequirements(owner, digest, allow_unconfined=allow_unconfined)
        self._pad = bool(pad)
        self._first_state: dict[str, Array] | None = {}  # None once a run has left state in the TEE
        self._state_holder: _Connection | None = None  # the connection for which the TEE keeps that
        self._start()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            started = time.perf_counter()
            self._attested: VerifiedModel = self._loop.run(self._client.connect())
            self.load_seconds = time.perf_counter() - started
            self.engine = self._attested.tee.configuration.engine
            welcome = self._attested.welcome
            if not welcome.tensors:
                raise InputError(
                    f"the host serves a language model; run `grt proxy {address}`, and give its address to "
                    "any OpenAI client"
                )
            self.records = HostedRecords(welcome.cover, welcome.tensors, self._pad)
            self.output_names: Sequence[str] = [tensor.name for tensor in welcome.tensors.outputs]
            on_failure.pop_all()

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
        started = time.perf_counter()
        record, state = self.records.pack(feeds, self._first_state)
        if self._loop.is_inherited:
            self._start()
        # After a Ctrl-C, nobody knows whether the run has changed the state.
        holder, self._state_holder = self._state_holder, None
        try:
            result, holder = self._loop.run(self._infer(record, state, holder))
        except Error:  # Either the TEE has left the state alone, or that connection is over.
            self._state_holder = holder
            raise
        outputs = self.records.unpack(result)
        if self.records.state_inputs:
            self._first_state, self._state_holder = None, holder
        self.timings = Timings(self.load_seconds, time.perf_counter() - started, 0.0, self.engine)
        return outputs

    def reset_state(self, values: Mapping[str, ArrayLike]) -> None:
        self._first_state = copied_values(values, self.records.state_inputs)

    def close(self) -> None:
        self._loop.close()

    def _start(self) -> None:
        self._client = HostedClient(self._address, self._party, self._requirements)
        self._loop = BackgroundLoop("grt-hosted")

    async def _infer(
        self, record: bytes, state: bytes | None, holder: _Connection | None
    ) -> tuple[bytes, _Connection]:
        """Returns the record of outputs, and the connection on which it came."""
        client = self._client
        if (await client.connect()).identity() != self._attested.identity():  # A fork's client is new.
            raise HostChanged(
                "the host now shows another model or TEE than it did at first; "
                "if you expect that, open a new session"
            )
        # No other task runs between this check and the request, so both see the same connection.
        connection = client, client.connections
        if state is None and connection != holder:
            raise GpuError(
                "the session's state was lost, since a run was interrupted or the connection to the host is "
                "a new one; call reset_state, and start again"
            )
        return await client.infer(record, self._pad, state), connection
