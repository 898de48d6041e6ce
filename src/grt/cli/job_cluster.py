"""Holds the parts of `grt record` and of the `grt job` commands that concern several devices."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from grt.cli.output import ProgressDisplay, report
from grt.errors import InputError
from grt.files import check_writable, write_folder
from grt.recordings.recording import RecordOptions

if TYPE_CHECKING:
    from grt.cluster import Cluster


def _say(line: str) -> None:
    print(line, file=sys.stderr)


@contextlib.contextmanager
def without_logs() -> Iterator[None]:
    """Silences Dask, which would log each loss with a traceback, beside grt's own line about it."""
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def joined(address: str, warn: Callable[[str], None] = _say) -> "Iterator[Cluster]":
    from grt.cluster import Cluster

    with without_logs(), Cluster(address, warn=warn) as cluster:
        yield cluster


def recording_files(paths: Sequence[Path]) -> list[Path]:
    """Replaces each folder by the recordings in it."""
    files = []
    for path in paths:
        if not (found := sorted(path.glob("*.grt")) if path.is_dir() else [path]):
            raise InputError(f"the folder {path} has no .grt file; fill it with `grt record --cluster`")
        files += found
    return files


def record(
    address: str,
    model: str,
    folder: Path,
    settings: RecordOptions,
    server: str | None,
    proxy: str | None,
    as_json: bool,
) -> None:
    """Records a sealed training step on each device of the cluster, and writes DEVICE.grt to the folder."""
    from grt.sealed import SealedModel

    sealed = SealedModel(model)
    if not folder.is_dir():
        if folder.exists():
            raise InputError(
                f"{folder} is a file, and the devices' recordings need a folder; name one with -o"
            )
        check_writable(folder)
    with ProgressDisplay() as progress, joined(address, progress.say) as cluster:
        progress.stage("recording on each device")
        recordings = cluster.record(sealed, server=server, proxy=proxy, options=settings)
    write_folder(folder, {f"{device}.grt": recording.data for device, recording in recordings.items()})
    for other in sorted(file for file in folder.glob("*.grt") if file.stem not in recordings):
        _say(f"{other} is not from this cluster; remove it, unless its device is to take part too")
    facts = {"devices": {device: recording.report for device, recording in recordings.items()}}
    report(as_json, facts, f"recorded on each device, {len(recordings)} in all, into {folder}")
