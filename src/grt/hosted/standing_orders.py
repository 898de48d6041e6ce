"""Keeps, in the owner's home, its latest word on a model at each host, which is all that a watch may release.

An order is written before it is sent, so it binds a watch even if the host is down or withholds it. A host is
known by its device, since it may have several addresses, and by those while it cannot be reached.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Annotated
from urllib.parse import urlsplit

import msgspec

from grt.home.folder import Home
from grt.hosted.adapter_choice import AdapterChoice
from grt_trust import identity_store
from grt_trust.boot import identity_files
from grt_trust.errors import Malformed
from grt_trust.jobs import documents
from grt_trust.jobs.documents import VERSION, Document, DocumentPart, Hex20
from grt_trust.jobs.hosting import Terms

_VERSION_WITH_ADAPTER = 2


class Order(DocumentPart, frozen=True):
    """All that an owner chooses in a release, beyond its home's policy."""

    terms: Terms
    recorders: tuple[Hex20, ...] = ()  # the only ones that are accepted, if any
    allow_unconfined: bool = False
    adapter: AdapterChoice | None = None  # the one that the model may be served with


class _StandingOrder(Document, frozen=True, tag="grt standing order"):
    latest_version = _VERSION_WITH_ADAPTER

    version: Annotated[int, msgspec.Meta(ge=1, le=_VERSION_WITH_ADAPTER)]
    addresses: tuple[str, ...]  # at which the device has been found
    order: Order | None  # None once the model is withdrawn


class StandingOrders:
    """The orders for one model, as seen from one address."""

    def __init__(self, home: Home, model: str, url: str) -> None:
        parts = urlsplit(url)
        self._home = home
        self._folder = f"party/releases/{model}"
        self._address = f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"

    def devices(self) -> list[str]:
        """Returns every device for which this home has an order, at any address."""
        with self._home.reporting():
            return sorted(path.stem for path in (self._home.folder / self._folder).glob("*.json"))

    def latest(self, device: str) -> Order | None:
        with self._home.reporting():
            return self._read(device).order

    def replace(self, order: Order | None) -> list[str]:
        """Sets the order of each device that has been found at this address, and returns those devices."""
        replaced = []
        with self._changing():
            for device in self.devices():
                if self._address in (addresses := self._addresses(device)):
                    self._write(device, addresses, order)
                    replaced.append(device)
        return replaced

    def extend_to(self, device: str, order: Order | None) -> None:
        """Sets the order of the device that has answered, which `replace` did not know at this address."""
        with self._changing():
            self._write(device, tuple(sorted({*self._addresses(device), self._address})), order)

    def snapshot(self) -> dict[str, Order | None]:
        """Returns each device's order, for `take_back`. That of a damaged file counts as withdrawn."""
        with self._home.reporting():
            return {device: self._read_if_whole(device).order for device in self.devices()}

    def take_back(self, order: Order, earlier: Mapping[str, Order | None]) -> None:
        """Puts the earlier orders back, wherever this one still stands."""
        with self._changing():
            for device in self.devices():
                if (standing := self._read_if_whole(device)).order == order:
                    self._write(device, standing.addresses, earlier.get(device))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._home.reporting(), identity_store.locked(self._home.folder):
            yield

    def _addresses(self, device: str) -> tuple[str, ...]:
        return self._read_if_whole(device).addresses

    def _read_if_whole(self, device: str) -> _StandingOrder:
        try:
            return self._read(device)
        except Malformed:  # A damaged file ends any watch, and must not stand in the way of a withdrawal.
            return _StandingOrder(VERSION, (), None)

    def _read(self, device: str) -> _StandingOrder:
        data = identity_files.read(self._home.folder, self._name(device), documents.MAX_SIZE)
        try:
            return documents.decode(data, _StandingOrder)
        except Malformed as error:
            raise Malformed(f"{self._home.folder / self._name(device)}: {error}") from None

    def _write(self, device: str, addresses: tuple[str, ...], order: Order | None) -> None:
        document = _StandingOrder(
            _VERSION_WITH_ADAPTER if order and order.adapter else VERSION, addresses, order
        )
        identity_store.write(self._home.folder, self._name(device), document.encode())

    def _name(self, device: str) -> str:
        return f"{self._folder}/{device}.json"
