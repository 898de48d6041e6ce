"""Implements `grt party`, which makes a home's own key, and keeps the other parties' keys."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grt.cli import options
from grt.cli.output import emit, report


def new(name: Annotated[str, Argument(metavar="NAME", help="Up to 40 of a-z, 0-9, - and _.")]) -> None:
    """Give this home a party's key, unless it has that one, and print its public file for the others."""
    from grt.sealed import Party

    emit(Party.create(name).public.decode().rstrip())


def add(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="What `grt party new` printed there.")],
    replace: Annotated[bool, Option("--replace", help="Even if the name is known by another key.")] = False,
) -> None:
    """Trust other parties' keys. Get each file from that party itself, and not from the host."""
    from grt.sealed import Party

    party = Party()
    for public in [options.read_document(file, "party file") for file in files]:
        emit(f"added {party.add(public, replace)}")


def remove(name: Annotated[str, Argument(metavar="NAME", help="As `grt party list` shows it.")]) -> None:
    """Stop trusting another party's key. That changes no approval or release that this home has given."""
    from grt.sealed import Party

    Party().remove(name)
    emit(f"removed {name}; if a release admits that party, run `grt release` again to end its access")


def list_(as_json: options.Json = False) -> None:
    """List this home's party, and those that it knows."""
    from grt.sealed import Party

    party = Party()
    known = party.known()
    lines = (f"{key} {name}{' (this home)' if name == party.name else ''}" for name, key in known.items())
    report(as_json, {"name": party.name, "known": known}, "\n".join(lines))
