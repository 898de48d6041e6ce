"""Serves a hosted model that is no language model: one run for each request, and one request at a time.

Between runs the GPU's inputs and outputs are zeroed. If the model has state, each connection's is kept here.
"""

from client_tee.hosting.accounts import Rejection
from client_tee.hosting.connection import Connection
from client_tee.hosting.server import Server
from client_tee.jobs.record_tensors import RecordTensors
from client_tee.protocol.match_manifest import MAX_RECORD_SIZE
from client_tee.protocol.party_messages import Infer, Outputs, Request, Tensors
from client_tee.protocol.record_layout import RecordLayout
from grt_trust.errors import Malformed


class RecordServer(Server):
    def _prepare(self) -> None:
        card = self._card
        (stage,) = card.stages
        self._input_layouts, self._output_layouts = (
            {padded: RecordLayout(among, names, card.ranges, padded) for padded in (False, True)}
            for among, names in ((card.inputs, stage.inputs), (card.outputs, stage.outputs))
        )
        self._state_layout = RecordLayout(card.inputs, list(stage.state.values()), card.ranges, padded=False)
        layouts = self._input_layouts[False], self._output_layouts[False], self._state_layout
        self.largest_request = self._input_layouts[False].largest + self._state_layout.largest
        if max(self.largest_request, self._output_layouts[False].largest) > MAX_RECORD_SIZE:
            raise Malformed(
                f"the model's inputs with its state, or its outputs, are above {MAX_RECORD_SIZE >> 20} MiB "
                "at their largest; seal it with smaller shapes, ranges or bounds"
            )
        inputs, outputs, state = (tuple(layout.tensors) for layout in layouts)
        self.interface = Tensors(inputs, outputs, state, card.ranges)
        self._tensors = RecordTensors(card, self.replayer, self._memory)
        self._entry = self._entry_point(0, stage)
        self._states: dict[Connection, bytes] = {}

    def forget(self, connection: Connection) -> None:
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
            _require_whole(self._state_layout, request.state)
        return 0

    def _free_places(self) -> int:
        return 1

    def _infer(self, connection: Connection, request: Infer) -> None:
        """A run that fails leaves the connection's state as it was before."""
        tensors, inputs = self._tensors, self._input_layouts[request.padded]
        tensors.put(inputs, inputs.read_shapes(request.record), request.record)
        if request.state is not None:
            self._states[connection] = request.state
        if state := self._states.get(connection):
            tensors.put(self._state_layout, self._state_layout.read_shapes(state), state)
        else:
            tensors.start_state()
        if reason := tensors.run(self._entry.run, "this run"):
            connection.reject(request.number, Rejection("input", reason))
            return
        self._states[connection] = tensors.read_inputs(self._state_layout)
        connection.send(Outputs(request.number, tensors.read(self._output_layouts[request.padded])))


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
