"""The commands about who a home is and whom it trusts: `grt init` and `grt trust`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpuspec.skus import DEFAULT_SKU, SKUS
from grt.cli import options
from grt.cli.output import emit, report
from grt.home import Home

_SKU_HELP = f"The device's GPU: {', '.join(SKUS)}. [default: {DEFAULT_SKU}]"


def init(
    sku: Annotated[str | None, Option("--sku", metavar="SKU", help=_SKU_HELP)] = None,
    as_json: options.Json = False,
) -> None:
    """Provision an authority, a recorder and a device in $GRT_HOME. Never overwrites an identity."""
    home = Home.locate()
    created = home.ensure(sku)
    text = f"provisioned a {home.sku} device in" if created else f"a {home.sku} device is already in"
    report(as_json, {"home": str(home.folder), "sku": home.sku, "created": created}, f"{text} {home.folder}")


def export() -> None:
    """Print this home's root certificate."""
    emit(Home.locate().export_root().rstrip())


def add(file: Annotated[Path, Argument(help="What `grt trust export` printed in the other home.")]) -> None:
    """Trust another home's devices and recorder. Doing so both ways enrols a device."""
    emit(f"trusting the authority {Home.locate().add_root(file)}")
