"""The statistics that the device and the recorder gather during a recording, for `grt record`'s report."""

import msgspec


class RecordingStats(msgspec.Struct):
    """The device's counts. Items that it drops after a misprediction are not counted."""

    register_accesses: int = 0
    commits: int = 0
    speculated_commits: int = 0  # those that the recorder did not wait for
    mispredictions: int = 0
    polls_offloaded: int = 0  # polling loops that ran on the device
    reports: int = 0  # each costs the recorder one round trip
    submissions: int = 0
    memory_sync_bytes: int = 0
    busy_seconds: float = 0.0  # spent carrying out the recorder's items
    # The commits of each kind, by the driver's file and function.
    speculated_by_origin: dict[str, int] = {}
    awaited_by_origin: dict[str, int] = {}


class CloudStats(msgspec.Struct):
    """The figures that only the recorder knows."""

    peak_memory: int  # in bytes, of the process that ran the stack
    injected_mispredictions: int = 0
