"""Defines `grt platform`, which builds a secure world, and provisions one on a board."""

import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grt.cli import options
from grt.cli.output import ProgressDisplay, check_output, report
from grt.cli.trust_display import warn_unless_endorsed
from grt.home.folder import Home
from grt.tee.platforms import choose_platform


def build(
    name: Annotated[str, Argument(metavar="PLATFORM", help="The platform: optee.")],
    source: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=PATH",
            help="Your own tarball or tree of optee, optee-client, tf-a, libsodium or zstd. May be repeated.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Fetch, check and build a secure world into the cache folder. It needs Debian 12, but not root."""
    if choose_platform(name) == "process":
        report(as_json, {"platform": "process", "built": []}, "the platform process needs no build")
        return
    from grt.optee.build import build as build_machine

    sources = {name: Path(path) for name, path in options.parse_pairs(source, "--source NAME=PATH")}
    started = time.perf_counter()
    with ProgressDisplay() as progress:
        machine, built = build_machine(sources, progress.stage)
    seconds = time.perf_counter() - started
    folder = machine.firmware.parent
    done = (
        f"built optee in {seconds:.0f} s, into {folder}" if built else f"optee is already built, in {folder}"
    )
    facts = {"platform": "optee", "built": built, "folder": str(folder), "seconds": seconds}
    report(as_json, facts, f"{done}\nNext: grt demo --platform optee")


def provision(output: options.Output, engine: options.Engine = None, as_json: options.Json = False) -> None:
    """Write this device's identity, policy and sealing keys, for the replayer on a board of your own.

    The file is secret: it opens all weights that are sealed to this device. `--platform optee` needs none.
    """
    from grt.optee.provision import write_record

    check_output(output)
    device = write_record(home := Home.locate(), engine, output)
    text = f"wrote the provisioning record of device {device.id} ({device.sku}) to {output}"
    if device.is_revoked:  # The record still gives the board the revocations, and takes its keys away.
        print(
            "warning: the installed grt is revoked, so this record has no sealing keys; "
            "install a newer release, and make it again",
            file=sys.stderr,
        )
    else:
        warn_unless_endorsed(home, ["device"], "this record lacks the keys of endorsed releases", engine)
        text += "\nIt holds sealing keys: put it where only the secure world reads it, and delete this copy."
    report(as_json, {"device": device.id, "sku": device.sku, "revoked": device.is_revoked}, text)
