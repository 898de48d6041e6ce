"""Loads the reference histories that the operator gives a recorder, as the priors for its predictions.

They are read once, at the start, and nothing that a device sends ever changes them.
"""

import itertools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from cloud_recorder import history_file
from cloud_recorder.drivers import Driver
from cloud_recorder.history_file import ReferenceHistory
from cloud_recorder.server.logs import log
from drivershim.prediction_history import MAX_ENTRIES, Prior
from grt_trust.errors import Malformed


def load_priors(paths: Iterable[str], drivers: Mapping[str, Driver]) -> dict[str, Prior]:
    """Returns the priors by their owners, and logs what became of each history.

    One that is of no use is only left out, so that an upgrade never stops a recorder. Raises Malformed for a
    file that cannot be read.
    """
    found = [(path, history) for path in paths for history in _read(path)]
    priors: dict[str, Prior] = {}
    for path, history in found:
        fields = {"file": path, "driver": history.driver, "sku": history.sku}
        if reason := _why_useless(history, drivers):
            log("history ignored", logging.WARNING, **fields, reason=reason)
        else:
            owner = drivers[history.driver].history_owner(history.sku)
            priors[owner] = _merge(priors.get(owner, {}), history.outcomes)
            log("history loaded", logging.INFO, **fields, contexts=len(history.outcomes))
    return priors


def _read(path: str) -> list[ReferenceHistory]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(history_file.MAX_FILE_SIZE + 1)
    except OSError as error:
        raise Malformed(f"cannot read the history {path!a}: {error.strerror}; check the path") from None
    return history_file.decode(ascii(path), data)


def _why_useless(history: ReferenceHistory, drivers: Mapping[str, Driver]) -> str | None:
    driver = drivers.get(history.driver)
    if driver is None:
        return "this recorder does not offer its driver"
    if history.stack != driver.version:
        return (
            "it is stale, since it was learnt with another version of grt or of the driver; "
            "record on the reference device through this recorder, and export it again"
        )
    if history.sku not in driver.device_trees:
        return "its driver does not support its SKU"
    return None


def _merge(first: Prior, second: Prior) -> Prior:
    """Joins two priors. Where they disagree, the result predicts nothing."""
    merged = first | {key: value if first.get(key, value) == value else None for key, value in second.items()}
    return dict(itertools.islice(merged.items(), MAX_ENTRIES))
