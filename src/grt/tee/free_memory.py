"""Refuses weights for which the machine has no room now, since Linux would otherwise kill a process."""

from grt.errors import InputError
from grt_trust.os.machine_memory import machine_memory

_LEAST_CHECKED = 64 << 20  # Reading the machine's state would slow the load of a small model.


def require_room_for(weight_bytes: int) -> None:
    """Only the weights count. The rest of a model's memory, such as a cache, is touched as it is used."""
    if weight_bytes >= _LEAST_CHECKED and weight_bytes > (available := machine_memory().available):
        raise InputError(
            f"the model's weights need {-(-weight_bytes >> 20):,} MiB of memory, and this machine has "
            f"{available >> 20:,} MiB available; free some, or use a smaller or quantised model"
        )
