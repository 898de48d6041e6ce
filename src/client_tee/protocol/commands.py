"""The commands that the host can send to the TEE, and their answers.

Each command gets one answer: the one that its docstring names, or else `Done`, or a `Failure`. Tensors travel
through the window, a block of memory that both processes share. The weights, the inputs, the outputs and the
state are each addressed by byte offsets, as if their tensors lay end to end.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec

from client_tee.protocol.job_events import JobEvent
from gpushim.batch_timing import BatchRun
from gpushim.messages import Failed, Request
from gpushim.recording_stats import CloudStats, RecordingStats
from gpuspec.shaders import Shape
from gpuspec.size_table import FailedCheck

WINDOW_SIZE = 16 << 20  # The window is smaller if `ulimit -f` demands it.
MAX_WEIGHT_CHUNK = 1 << 20  # The most bytes of weights that are sealed as one chunk.
SEAL_ID_SIZE = 16


class TeeSettings(msgspec.Struct):
    """What the host sends to a new TEE process, as JSON, before any command."""

    home: bytes  # The path of the folder with the device's identity and policy.
    window_fd: int
    debug: bool  # This leaves the TEE unconfined, so that a debugger can attach. No policy accepts it.
    platform: msgspec.Raw  # JSON that only the platform reads.


class _TeeMessage(msgspec.Struct, array_like=True, tag=True):
    pass


class Record(_TeeMessage):
    """Unloads any model, and opens a TLS channel to a recorder. The answer is `Exchange`."""

    request: Request


class Deliver(_TeeMessage):
    """Hands the TEE bytes from the recorder. The answer is `Exchange`."""

    ciphertext: bytes


class Open(_TeeMessage):
    """Unloads any model, locks the GPU and verifies a recording. The answer is `Opened`."""

    recording: bytes


class Load(_TeeMessage):
    """Prepares to receive weights, if the open recording was made from the skeleton with this hash."""

    skeleton_hash: str
    seal_id: bytes | None = None  # With this, the weights must all be the sealed chunks of that sealing.


class Unload(_TeeMessage):
    """Resets, scrubs and unlocks the GPU, and ends any sealing of weights."""


class Put(_TeeMessage):
    """Copies `size` bytes from `place` in the window to `offset` in the weights, the inputs or the state."""

    part: Literal["weights", "inputs", "state"]
    offset: int
    size: int
    entry: int = 0  # The entry point whose inputs are meant.
    place: int = 0


class SetShapes(_TeeMessage):
    """Gives the shapes of the state inputs, or of an entry point's other inputs, before they are put."""

    part: Literal["inputs", "state"]
    shapes: list[Shape]
    entry: int = 0


class IoMap(msgspec.Struct, array_like=True):
    """Indices of one entry point's inputs and outputs, and the (output, input) pairs kept as state."""

    inputs: list[int]
    outputs: list[int]
    state: list[tuple[int, int]]


def state_inputs(io_maps: Iterable[IoMap]) -> list[int]:
    """Returns the indices of the inputs that make up the state, in the order in which it is put and got."""
    return sorted({target for io_map in io_maps for _, target in io_map.state})


class SetUp(_TeeMessage):
    """Replays the recording's set-up. That may rearrange the weights, so none can be put afterwards."""

    io_maps: list[IoMap]  # One for each entry point.


class Run(_TeeMessage):
    """Copies the last chunk of the inputs as `Put` does, and replays an entry point. The answer is `Ran`.

    If the entry point's last layer has run, the window then holds the first chunk of its outputs.
    """

    offset: int
    size: int
    layers: tuple[int, int] | None = None  # A start and a stop: only these layers run, and each is timed.
    entry: int = 0
    shapes: list[Shape] | None = None  # These first do what `SetShapes` does.
    seed: tuple[int | None, int] | None = None  # A seed, or None for the TEE's secret one, and a run's number
    place: int = 0


class Get(_TeeMessage):
    """Copies `size` bytes from `offset` in the outputs or the state to the window."""

    offset: int
    size: int
    part: Literal["outputs", "state"] = "outputs"


class BeginJob(_TeeMessage):
    """Unloads any model, and starts a sealed job. The answer is `Bytes`, with the job's attestation."""

    manifest: bytes
    recording: bytes
    nonces: dict[str, str]  # Each party's, by its name.
    resumes: bytes | None = None  # A `grt_trust.jobs.checkpoints.Resumption`, in JSON.


class Approve(_TeeMessage):
    """Gives a sealed job one party's approval. A refusal leaves the job as it was.

    With no approval, it checks that all parties have approved, and that the other fields are as they did.
    """

    approval: bytes | None
    checkpoint: str | None = None
    in_cluster: bool = False


class Step(_TeeMessage):
    """Lets a sealed job go on until its next event. The answer is `Stepped`."""

    size: int  # The window holds this many bytes of what the last event asked for. 0 means no more.


class HostLimits(msgspec.Struct, array_like=True):
    """The limits that a host cannot apply itself, since only the TEE can tell users and requests apart."""

    queue: int  # requests that may wait, of all users together
    queue_seconds: float  # the longest wait
    per_user: int  # requests of one user, running or waiting
    per_user_connections: int
    connections: int = 256  # of all users together. The owner's do not count, so that it can always get in.


class BeginHosting(_TeeMessage):
    """Unloads any model, and waits for the owner with this public key to release the card with this digest.

    From then on the TEE takes `Relay` at any time. Once the phase is "loading", it takes `Describe`; then
    `Open`, for which `Record` and `Deliver` make a sealed recording; and then `Step` until `Completed`.
    A failure of one of those leaves the key in the TEE, and `Unload` only ends a recording that is under way.
    """

    owner: str
    model: str
    limits: HostLimits
    adapter: bytes | None = None  # the card of one to serve the model with, which its owner releases too


class Relay(_TeeMessage):
    """Gives a hosting TEE the news of its connections, and lets it work briefly. The answer is `Relayed`.

    The host numbers the connections, and uses no number twice.
    """

    opened: list[int] = []
    received: list[tuple[int, bytes]] = []
    closed: list[int] = []
    draining: bool = False  # The host is shutting down, so new requests are refused as "busy".


class Describe(_TeeMessage):
    """Gives a hosting TEE the parts of the sealed model that precede its weights. Either may be empty."""

    skeleton: bytes
    description: bytes


class GiveUpLoading(_TeeMessage):
    """Has a hosting TEE tell the owner why its model was not loaded, forget its key, and wait again."""

    cause: Failed


class TakeRevocations(_TeeMessage):
    """Offers signed lists, in any state. The TEE ignores any that is forged, foreign or older than its own.

    A hosting TEE then unloads a model whose recorder is revoked, and is "loading" again.
    """

    lists: list[bytes]


class Attest(_TeeMessage):
    """Asks for an attestation report with this nonce. The answer is `Bytes`."""

    nonce: str
    as_token: bool = False  # whether the report is to be an Entity Attestation Token


class BeginSealing(_TeeMessage):
    """Unloads any model, and starts to seal a skeleton's weights. The answer is `Bytes`, with the seal id."""

    skeleton_hash: str


class EncryptForDevice(_TeeMessage, tag="Seal"):
    """Encrypts the host's data so that only this device can open it. The answer is `Bytes`.

    With `weights`, which needs `BeginSealing` first, the data is the next chunk of the weights.
    """

    data: bytes
    weights: bool = False


class DecryptForDevice(_TeeMessage, tag="Unseal"):
    """Decrypts what `EncryptForDevice` made, but never data of the TEE itself. The answer is `Bytes`.

    With `weights`, which needs a `Load` with a seal id first, it opens the next chunk of the weights into the
    GPU's memory, and the answer is `Done`. No command returns such a chunk's plaintext.
    """

    encrypted: bytes
    weights: bool = False


class BusAccess(_TeeMessage):
    """Stands for the host's own access to the GPU, on a simulated platform. The answer is `BusValue`."""

    kind: Literal["read register", "write register", "read memory", "write memory", "power", "clock"]
    address: int = 0
    value: int = 0  # For memory, this is the number of bytes to copy to or from the window.


JobCommand = BeginJob | Approve | Step
HostingCommand = BeginHosting | Relay | Describe | GiveUpLoading
Command = (
    JobCommand
    | HostingCommand
    | BusAccess
    | TakeRevocations
    | Attest
    | BeginSealing
    | EncryptForDevice
    | DecryptForDevice
    | Record
    | Deliver
    | Open
    | Load
    | Unload
    | SetShapes
    | Put
    | SetUp
    | Run
    | Get
)


class Done(_TeeMessage):
    pass


class Recorded(msgspec.Struct, array_like=True):
    """A finished recording that the TEE has verified, with the updated history and the statistics."""

    recording: bytes
    history: bytes
    sku: str
    jobs: int
    stats: RecordingStats
    cloud_stats: CloudStats


class Exchange(_TeeMessage):
    """The TEE's next bytes for the recorder, and how far the recording has come."""

    ciphertext: bytes
    more: bool  # More bytes are waiting, and an empty `Deliver` fetches them.
    submissions_done: int
    submissions: int
    recorded: Recorded | None
    batches: list[BatchRun]  # It is empty unless the request asked for a timeline.


class Opened(_TeeMessage):
    """What the host needs to know of a verified recording: its input shapes and pins, and its layers."""

    input_spec: bytes
    layers: list[str]


class Ran(_TeeMessage):
    kernel_seconds: float  # It is 0 on a platform that cannot time its kernels.
    layer_seconds: list[float]
    fallbacks: list[str] = []  # The jobs that the cuda engine has left to numpy, each with the reason.
    shapes: list[Shape] | None = None  # Those of all the outputs, if the shape of any tensor varies.
    failed_check: FailedCheck | None = None  # With this, there are no outputs, and the state is unchanged.
    # For each timed layer, the jobs that any other engine left to numpy. It is None if the TEE does not tell.
    layer_fallbacks: list[list[str]] | None = None


class Stepped(_TeeMessage):
    event: JobEvent
    fallbacks: int = 0  # As in `Ran`, but only their number, since a reason could quote a secret.
    kernel_seconds: float = 0  # Since the TEE started. The host can time each step anyway.


# Those of a hosted model. It is "pending" while only one of the model and its adapter is released.
Phase = Literal["waiting", "pending", "loading", "ready", "expired"]


class Relayed(_TeeMessage):
    """Ciphertext for the connections, and all that the host is told about its users."""

    sent: list[tuple[int, bytes]]
    admitted: list[int]  # the connections that have just been accepted, as a user's or the owner's
    ended: list[int]  # those that the TEE has forgotten; close each once its ciphertext is sent
    phase: Phase
    busy: bool  # There is more to do, so relay again even if there is no news.
    running: int  # requests
    waiting: int
    served: int  # the requests that have started since `BeginHosting`
    kernel_seconds: float = 0  # as in `Stepped`
    fallbacks: int = 0
    releases: int = 0  # It rises with each release that must be loaded, which outdates any load under way.


class Bytes(_TeeMessage):
    data: bytes


class BusValue(_TeeMessage):
    value: int


class Unendorsed(_TeeMessage):
    """A new TEE's answer to its first command, if its home has no update certificate for its code.

    The host may now endorse that code, and must send the command again, which lets the TEE go on booting.
    """

    measurement: str


class Failure(_TeeMessage):
    """The answer to a command that has failed, in the TEE or at the recorder."""

    cause: Failed
    ciphertext: bytes = b""  # A TLS alert for the recorder, if a recording was under way.
    fatal: bool = False  # The TEE can take no further command.


Answer = Done | Exchange | Opened | Ran | Stepped | Relayed | Bytes | BusValue | Unendorsed | Failure
