"""Calls the replayer in the secure world. `client_tee/optee/pta_grt.h` defines the calls."""

from array import array
from collections.abc import Sequence
from enum import IntEnum

from client_tee.protocol.commands import SEAL_ID_SIZE
from gpuspec.shaders import Shape
from gpuspec.size_table import FailedCheck
from grt.optee.guest import MAX_ARGUMENTS, MAX_DATA, Buffer, Guest
from grt_trust import device_bound
from replayer.expressions import WORD

Call = IntEnum(
    "Call",
    "REASON UNLOAD RECEIVE OPEN LOAD UNSEAL SET_UP COPY SET_SHAPES SEED RUN OUTPUT_SHAPES FAILED_CHECK "
    "BEGIN_SEALING SEAL",
    start=0,
)
Status = IntEnum("Status", "OK BAD_INDEX BAD_SHAPE CHECK_FAILED MALFORMED REFUSED DIVERGED MISUSE", start=0)
Transfer = IntEnum("Transfer", "PUT_WEIGHTS PUT_INPUTS GET_INPUTS GET_OUTPUTS", start=0)


class ReplayerError(Exception):
    """The replayer has answered with a status other than OK. The message is its reason."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class PseudoTa:
    """A session with the pseudo-TA. Its methods raise `ReplayerError`."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest

    def unload(self) -> None:
        self._call(Call.UNLOAD)

    def open(self, recording: bytes) -> None:
        for start in range(0, max(len(recording), 1), MAX_DATA):
            self._call(Call.RECEIVE, _halves(start), data=recording[start : start + MAX_DATA])
        self._call(Call.OPEN)

    def load(self, skeleton_hash: str, seal_id: bytes | None) -> None:
        self._call(Call.LOAD, arguments=skeleton_hash.encode() + (seal_id or b""))

    def unseal(self, chunk: bytes) -> None:
        self._call(Call.UNSEAL, data=chunk)

    def set_up(self) -> None:
        self._call(Call.SET_UP)

    def put(self, transfer: Transfer, tensors: Sequence[int], offset: int, source: memoryview) -> None:
        listed = array("I", tensors).tobytes()
        for start in range(0, len(source), MAX_DATA):
            self._call(Call.COPY, _halves(offset + start), transfer, listed, source[start : start + MAX_DATA])

    def get(self, transfer: Transfer, tensors: Sequence[int], offset: int, target: memoryview) -> None:
        listed = array("I", tensors).tobytes()
        for start in range(0, len(target), MAX_DATA):
            piece = target[start : start + MAX_DATA]
            piece[:] = self._call(Call.COPY, _halves(offset + start), transfer, listed, room=len(piece))

    def set_shapes(self, inputs: Sequence[int], shapes: Sequence[Shape]) -> None:
        words = [
            word for index, shape in zip(inputs, shapes, strict=True) for word in (index, len(shape), *shape)
        ]
        self._call(Call.SET_SHAPES, arguments=array("q", words).tobytes())

    def seed(self, seed: int | None, run: int) -> None:
        numbers = [run] if seed is None else [run, seed]
        self._call(Call.SEED, arguments=array("Q", [number & WORD for number in numbers]).tobytes())

    def run(self, start: int, stop: int, feedback: Sequence[tuple[int, int]]) -> None:
        pairs = array("I", [index for pair in feedback for index in pair])
        self._call(Call.RUN, (start, stop), arguments=pairs.tobytes())

    def output_shapes(self) -> list[Shape]:
        words = iter(self._call(Call.OUTPUT_SHAPES, room=MAX_ARGUMENTS).cast("q").tolist())
        return [tuple([next(words) for _ in range(rank)]) for rank in words]

    def failed_check(self) -> FailedCheck:
        return FailedCheck(*self._call(Call.FAILED_CHECK, room=32).cast("q").tolist())

    def begin_sealing(self, skeleton_hash: str) -> bytes:
        return bytes(self._call(Call.BEGIN_SEALING, arguments=skeleton_hash.encode(), room=SEAL_ID_SIZE))

    def seal(self, chunk: bytes) -> bytes:
        return bytes(self._call(Call.SEAL, data=chunk, room=device_bound.OVERHEAD))

    def _call(
        self,
        call: Call,
        numbers: tuple[int, int] = (0, 0),
        transfer: int = 0,
        arguments: bytes = b"",
        data: Buffer = b"",
        room: int = 0,
    ) -> memoryview:
        reply = self._guest.invoke(call, numbers, transfer, arguments, data, room)
        if reply.result:
            raise RuntimeError(f"the pseudo-TA has refused {call.name} with error {reply.result:#x}")
        if reply.status:
            raise ReplayerError(Status(reply.status), bytes(self._call(Call.REASON, room=1024)).decode())
        return reply.data


def _halves(number: int) -> tuple[int, int]:
    return number & 0xFFFF_FFFF, number >> 32
