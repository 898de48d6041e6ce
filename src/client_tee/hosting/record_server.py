"""Serves a hosted model other than a language model: one run for each request, and one request at a time.

Between runs the GPU's inputs and outputs are zeroed. If the model has state, each connection's is kept here.
Each run draws its random numbers from a secret seed of its own.
"""

import secrets

from client_tee.hosting.accounts import Rejection
from client_tee.hosting.connection import PartyChannel
from client_tee.hosting.server import Server
from client_tee.jobs.record_tensors import Advice, RecordTensors
from client_tee.protocol.match_manifest import MAX_RECORD_SIZE
from client_tee.protocol.party_messages import Infer, Outputs, Rejected, Request, Tensors, encode
from client_tee.protocol.record_layout import RecordLayout
from grt_trust.errors import Malformed, Refused

_ADVICE = Advice("call reset_state", "keep to the first run's sizes, or call reset_state")
_SEED_BITS = 63


class RecordServer(Server):
    def _prepare(self) -> None:
        card = self._card
        (stage,) = card.stages
        self._input_layouts, self._output_layouts, self._state_layouts = (
            {padded: RecordLayout(among, names, card.ranges, padded) for padded in (False, True)}
            for among, names in (
                (card.inputs, stage.inputs),
                (card.outputs, stage.outputs),
                (card.inputs, list(stage.state.values())),
            )
        )
        layouts = self._input_layouts[False], self._output_layouts[False], self._state_layouts[False]
        self.largest_request = self._input_layouts[False].largest + self._state_layouts[False].largest
        if max(self.largest_request, self._output_layouts[False].largest) > MAX_RECORD_SIZE:
            raise Malformed(
                f"the model's inputs with its state, or its outputs, are above {MAX_RECORD_SIZE >> 20} MiB "
                "at their largest; seal it with smaller shapes, ranges or bounds"
            )
        inputs, outputs, state = (tuple(layout.tensors) for layout in layouts)
        self.interface = Tensors(inputs, outputs, state, card.ranges)
        self._tensors = RecordTensors(card, self.replayer, self._memory)
        self._entry = self._entry_point(0, stage)
        self._states: dict[PartyChannel, bytes] = {}

    def forget(self, connection: PartyChannel) -> None:
        super().forget(connection)
        self._states.pop(connection, None)

    def work(self) -> bool:
        if waiting := self._start_next():
            assert isinstance(waiting.request, Infer)
            self._infer(waiting.connection, waiting.request)
            self._inputs_and_outputs.zero()
        return True

    def _check(self, request: Request) -> int:
        if not isinstance(request, Infer):
            raise Rejection("input", "this is no language model; run it with `grt.Session`")
        _require_whole(self._input_layouts[request.padded], request.record)
        if request.state:
            _require_whole(self._state_layouts[request.padded], request.state)
        return 0

    def _free_places(self) -> int:
        return 1

    def _infer(self, connection: PartyChannel, request: Infer) -> None:
        """A run that fails leaves the connection's state as it was before."""
        tensors, number = self._tensors, request.number
        inputs, outputs = self._input_layouts[request.padded], self._output_layouts[request.padded]
        state_layout = self._state_layouts[False]
        tensors.put(inputs, inputs.read_shapes(request.record), request.record)
        state = self._states.get(connection) if request.state is None else request.state
        if state:
            tensors.put(state_layout, state_layout.read_shapes(state), state)
        else:
            tensors.start_state()
        if sizes := self.replayer.sizes:
            # A user sees its own draws, and the generator is no cipher. The run's number is secret too,
            # since an operator may have a seed of its own.
            sizes.seed(secrets.randbits(_SEED_BITS), secrets.randbits(_SEED_BITS))
        if not (reason := tensors.run(self._entry.run, "this run", _ADVICE)):
            try:
                record = tensors.read(outputs)
            except Refused as refusal:  # One user's inputs have led to it, so it must not end all service.
                reason = str(refusal)
            else:
                self._states[connection] = tensors.read_inputs(state_layout)
                connection.send(Outputs(number, record))
                return
        _reject_unseen(connection, Rejected(number, "input", reason), outputs)


def _reject_unseen(connection: PartyChannel, rejected: Rejected, outputs: RecordLayout) -> None:
    """Whether a run fails can depend on its data, so where results have one length, a failure has it too."""
    length = len(encode(Outputs(rejected.number, bytes(outputs.largest)))) if outputs.has_one_size else 0
    connection.channel.send(encode(rejected).ljust(length, b"\0"))


def _require_whole(layout: RecordLayout, record: bytes) -> None:
    if len(record) >= layout.header_size:
        shapes = layout.read_shapes(record)
        if misfit := layout.misfit(shapes):
            raise Rejection("input", misfit)
        if len(record) == layout.size(shapes):
            return
    raise Rejection(
        "input", "a record's size does not fit its shapes; run the same release of grt at both ends"
    )
