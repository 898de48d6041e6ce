"""Defines `grt history export`, which turns a reference device's history into a prior for recorders."""

from typing import Annotated

from typer import Option

from grt.cli import options
from grt.cli.output import report
from grt.home.folder import Home


def export(
    output: options.Output,
    driver: Annotated[
        str | None, Option(metavar="NAME", help="Only this driver's history. [default: every driver's]")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write what this device's GPU has answered, for `grt serve --history`.

    Record any model first. A recorder that has the file serves a new device of the same SKU as fast as this
    one. Export it again after an upgrade.
    """
    from grt.recordings.history_export import export_history

    histories = export_history(Home.locate(), output, driver)
    listed = [
        {"driver": it.driver, "sku": it.sku, "stack": it.stack, "contexts": len(it.outcomes)}
        for it in histories
    ]
    described = ", ".join(f"{it.driver} on a {it.sku}" for it in histories)
    report(as_json, {"histories": listed}, f"wrote the history of {described} to {output}")
