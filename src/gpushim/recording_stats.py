"""A recording's statistics."""

import msgspec


class RecordingStats(msgspec.Struct):
    """What the device has seen of a recording. Items of a dropped epoch do not count."""

    register_accesses: int = 0
    commits: int = 0
    speculated_commits: int = 0
    mispredictions: int = 0
    polls_offloaded: int = 0
    reports: int = 0  # the cloud waits for each
    submissions: int = 0
    memory_sync_bytes: int = 0
    busy_seconds: float = 0.0
    speculated_by_origin: dict[str, int] = {}
    awaited_by_origin: dict[str, int] = {}


class CloudStats(msgspec.Struct):
    """What only the cloud knows."""

    peak_memory: int  # of the process that ran the stack
    injected_mispredictions: int = 0
