"""All that the host can ask of the TEE. Each command gets one answer, or a `Failure`.

Tensors cross through one window of shared memory. The weights, the inputs and the outputs are each
addressed as if their tensors lay end to end.
"""

from typing import Literal

import msgspec

from gpushim.batch_timing import BatchRun
from gpushim.messages import Blame, Request
from gpushim.recording_stats import CloudStats, RecordingStats
from simgpu.engine.config import EngineConfig
from simgpu.fault_injection import InjectedFault

WINDOW_SIZE = 16 << 20  # The window is smaller if `ulimit -f` demands it.
SECURE_MEMORY_MIB = range(1, 16 * 1024 + 1)
DEFAULT_SECURE_MEMORY_MIB = 4096


class TeeSettings(msgspec.Struct):
    """How the host starts a TEE."""

    home: bytes
    window_fd: int
    secure_mib: int | None  # None asks for the default, or for as much of it as `ulimit` allows.
    engine: EngineConfig
    injection: InjectedFault | None
    debug: bool  # unconfined, so that a debugger or profiler can attach; no policy accepts it


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Record(_Message):
    """Unloads and scrubs, and opens a channel to a recorder. Answered by `Exchange`."""

    request: Request


class Deliver(_Message):
    """Bytes from the recorder. Answered by `Exchange`."""

    ciphertext: bytes


class Open(_Message):
    """Unloads and scrubs, and verifies a recording. Answered by `Opened`."""

    recording: bytes


class Load(_Message):
    """Makes ready for the weights, if the open recording was made from this skeleton."""

    skeleton_hash: str


class Unload(_Message):
    """Resets, scrubs and unlocks the GPU."""


class Put(_Message):
    part: Literal["weights", "inputs", "state"]
    offset: int
    size: int
    entry: int = 0


class IoMap(msgspec.Struct, array_like=True):
    """Of one entry, by the recording's numbers: what crosses each way, and what is fed back."""

    inputs: list[int]
    outputs: list[int]
    state: list[tuple[int, int]]


class SetUp(_Message):
    """Replays the set-up, which may rearrange the weights; none can be put after it."""

    io_maps: list[IoMap]


class Run(_Message):
    """Puts the last of the inputs, and replays. Answered by `Ran`.

    If that ends the inference, the window holds the start of the outputs.
    """

    offset: int
    size: int
    layers: tuple[int, int] | None = None  # a start and a stop; each layer between them is timed
    entry: int = 0


class Get(_Message):
    """Fills the window from the outputs, or from the state."""

    offset: int
    size: int
    part: Literal["outputs", "state"] = "outputs"


class BeginJob(_Message):
    """Unloads and scrubs, and opens a sealed job. Answered by `Bytes`: its attestation."""

    manifest: bytes
    recording: bytes
    nonces: dict[str, str]
    resumes: bytes | None = None  # a `grt_trust.jobs.checkpoints.Resumption`, in JSON


class Approve(_Message):
    """Without one, asks whether all have approved, and this checkpoint. A refusal changes nothing."""

    approval: bytes | None
    checkpoint: str | None = None


class Step(_Message):
    """The window holds this much of what the last `Stepped` needed; 0 if there is no more."""

    size: int


class Attest(_Message):
    """Answered by `Bytes`: a report."""

    nonce: str


class Seal(_Message):
    """Binds the host's data to this device. Answered by `Bytes`."""

    data: bytes


class Unseal(_Message):
    """Opens only what `Seal` made, and nothing that the TEE has sealed for itself."""

    sealed: bytes


class BusAccess(_Message):
    """Not a command to the TEE, but the host's own access to the GPU. Answered by `BusValue`."""

    kind: Literal["read register", "write register", "read memory", "write memory", "power", "clock"]
    address: int = 0
    value: int = 0  # for memory, how much of the window


JobCommand = BeginJob | Approve | Step
Command = (
    JobCommand
    | BusAccess
    | Attest
    | Seal
    | Unseal
    | Record
    | Deliver
    | Open
    | Load
    | Unload
    | Put
    | SetUp
    | Run
    | Get
)


class Done(_Message):
    pass


class Recorded(msgspec.Struct, array_like=True):
    recording: bytes  # verified
    history: bytes
    sku: str
    jobs: int
    stats: RecordingStats
    cloud_stats: CloudStats


class Exchange(_Message):
    ciphertext: bytes  # for the recorder
    more: bool  # an empty `Deliver` fetches it
    submissions_done: int
    submissions: int
    recorded: Recorded | None
    batches: list[BatchRun]  # if the request is timed


class Opened(_Message):
    input_spec: bytes
    layers: list[str]


class Ran(_Message):
    kernel_seconds: float
    layer_seconds: list[float]
    fallbacks: list[str] = []  # the loaded model's jobs that the cuda engine has left to numpy, and why


class Stepped(_Message):
    results: dict[str, bytes] = {}  # more of each receiver's stream
    needs: str = ""  # more of this party's request
    needs_weights: bool = False
    finished: bool = False  # with the request, or with training
    needs_checkpoint: bool = False
    needs_examples: list[tuple[int, int]] = []  # each by its data set and its position there
    checkpoint: bytes = b""  # more of a new one, which ends with the next `trained`
    trained: int = 0  # steps in all, if one has just ended
    loss: float | None = None  # of that step, if the manifest shows it
    refusal: str = ""  # why the request was turned away; the job waits for another
    fallbacks: int = 0  # how many jobs the cuda engine has left to numpy; its reasons could quote a secret


class Bytes(_Message):
    data: bytes


class BusValue(_Message):
    value: int


class Failure(_Message):
    blame: Blame
    reason: str
    ciphertext: bytes = b""  # an alert for the recorder
    retry_after: int | None = None


Answer = Done | Exchange | Opened | Ran | Stepped | Bytes | BusValue | Failure
