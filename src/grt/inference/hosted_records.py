"""Describes a hosted model's tensors, and packs them into the records that its TEE takes and gives."""

from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from client_tee.protocol.party_messages import Tensors
from client_tee.protocol.record_layout import RecordLayout
from grt.errors import InputError
from grt.inference.state import first_values
from grt.model import Metadata, ValueInfo
from grt.model.inputs import explain_misfit, refuse_state
from grt.sealed.plaintext import pack_record, unpack_record, value_info
from grt.tensors.arrays import Array, as_array
from grt_trust.jobs.hosting import ModelCover
from grt_trust.jobs.manifest import NamedTensor


class HostedRecords:
    """The records of one hosted model. With `padded`, each is as long as the model's ranges allow."""

    def __init__(self, cover: ModelCover, tensors: Tensors, padded: bool) -> None:
        self._ranges = tensors.ranges
        self._inputs, self._outputs, self._state = (
            RecordLayout(among, [tensor.name for tensor in among], tensors.ranges, padded)
            for among in (tensors.inputs, tensors.outputs, tensors.state)
        )
        self.inputs: Sequence[ValueInfo] = [
            value_info(tensor, tensors.ranges) for tensor in (*tensors.inputs, *tensors.state)
        ]
        self.state_inputs = {tensor.name for tensor in tensors.state}
        self.metadata = Metadata(
            "", "", "", "", "", 0, {"grt.owner": cover.owner.name, "grt.digest": cover.card}
        )

    def sealed_inputs(self) -> list[ValueInfo]:
        """Describes the inputs that are neither pinned nor state."""
        return list(map(self._describe, self._inputs.tensors))

    def sealed_outputs(self) -> list[ValueInfo]:
        return list(map(self._describe, self._outputs.tensors))

    def pack(
        self, feeds: Mapping[str, ArrayLike], first_state: Mapping[str, Array] | None
    ) -> tuple[bytes, bytes | None]:
        """Returns a request's record of inputs and its state, or refuses what does not fit the model.

        The state goes on from the last run if `first_state` is None. Otherwise what that lacks is zeros.
        """
        refuse_state(feeds, self.state_inputs)
        arrays = {name: as_array(name, value) for name, value in feeds.items()}
        record = pack_record(self._inputs, self._ranges, arrays)
        if not first_state:
            return record, None if first_state is None else b""
        shapes = {name: array.shape for name, array in (arrays | dict(first_state)).items()}
        state = first_values(self.inputs, self.state_inputs, first_state, shapes)
        if misfit := explain_misfit(self.inputs, shapes):
            raise InputError(misfit)
        return record, pack_record(self._state, self._ranges, state)

    def unpack(self, record: bytes) -> dict[str, Array]:
        return unpack_record(self._outputs, record)

    def _describe(self, tensor: NamedTensor) -> ValueInfo:
        """A card does not name its dimensions, so each that varies is named after its range, as "n1=1..8"."""
        axes = zip(tensor.shape, tensor.limits(self._ranges), strict=True)
        shape = tuple(f"n{-axis}={low}..{high}" if axis < 0 else axis for axis, (low, high) in axes)
        return ValueInfo(tensor.name, tensor.dtype, shape)
