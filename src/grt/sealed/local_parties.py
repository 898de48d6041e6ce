"""Gives a host and some parties a home each on one machine, for `grt chat`, the benchmarks and the tests."""

from collections.abc import Sequence
from pathlib import Path

from grt.home.folder import Home
from grt.sealed.party import Party


def gather(folder: Path, names: Sequence[str], only_through_first: bool = False) -> tuple[Home, list[Party]]:
    """Creates a host's home and a party for each name, under `folder`, and returns them.

    The parties all trust the host's authority, and know each other's keys. With `only_through_first`, the
    first knows them all, and the others know only the first.
    """
    host = Home(folder / "host")
    host.ensure()
    parties = []
    for name in names:
        home = Home(folder / name)
        home.ensure(maker=host.folder, recorder=False)
        parties.append(Party.create(name, home))
    for party in parties:
        for other in parties[:1] if only_through_first and party is not parties[0] else parties:
            party.add(other.public)
    return host, parties
