"""Turns a reference device's history of predictions into the file that gives recorders a prior."""

from cloud_recorder import history_file
from cloud_recorder.history_file import ReferenceHistory
from drivershim.prediction_history import distil
from grt.errors import InputError, as_user_errors
from grt.files import StrPath, whole_file
from grt.home.folder import Home


def export_history(home: Home, path: StrPath, driver: str | None = None) -> list[ReferenceHistory]:
    """Writes one driver's history, or else every driver's, and returns what it wrote. Raises InputError."""
    histories = []
    for name in home.drivers_with_history():
        if driver in (None, name):
            owner, outcomes = distil(home.read_history(name))
            stack, _, sku = owner.partition("/")
            if outcomes:
                histories.append(ReferenceHistory(name, sku, stack, outcomes))
    if not histories:
        which = "" if driver is None else f" with the driver {driver!a}"
        raise InputError(
            f"the device in {home.folder} has no history{which}; first record a model, such as zoo:mnist"
        )
    with as_user_errors():
        data = history_file.encode(histories)
    with whole_file(path) as file:
        file.write(data)
    return histories
