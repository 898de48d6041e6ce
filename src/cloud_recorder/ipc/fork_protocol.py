"""What the recorder's server and its fork server, the process that forks workers, send each other.

The server first sends one frame with the `Stack` and the `Limits` for all workers. Then each request is a
`PID`. A request of 0, with two file descriptors attached, starts a worker on those, and the answer is the
worker's `PID`. Any other request ends the worker that has that id, and the answer is its `USAGE`.
"""

import struct
from typing import NamedTuple

PID = struct.Struct("<q")
USAGE = struct.Struct("<dq")  # CPU seconds, and peak memory in bytes
START_WORKER = 0


class Quota(NamedTuple):
    """The operator's limits on the size of a model."""

    skeleton_bytes: int
    nodes: int
    gpu_memory: int  # in bytes


class Limits(NamedTuple):
    """What one recording may cost. `cloud_recorder.worker.limits` enforces the time and the memory."""

    cpu_seconds: int
    memory: int  # in bytes
    quota: Quota
