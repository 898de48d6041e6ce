"""Checks that an entry point's use of state agrees with the inputs that its recording updates in place.

A recording does not know which outputs will be fed back. If such an input were fed from another output, the
copy would overwrite a result before it was read, and show state to that result's receiver.
"""

from client_tee.protocol.commands import IoMap
from grt_trust.errors import Malformed
from replayer.recording import RecordingBody


def check_updates_in_place(recording: RecordingBody, io_map: IoMap) -> None:
    """Each input that a result replaces must be fed from that result alone, or be given anew for each run."""
    input_at = {binding: number for number, binding in enumerate(recording.inputs) if binding.size}
    for output in (*io_map.outputs, *(source for source, _ in io_map.state)):
        if (replaced := input_at.get(recording.outputs[output])) is None:
            continue
        sources = [source for source, target in io_map.state if target == replaced]
        if sources != [output] and (sources or replaced not in io_map.inputs):
            raise Malformed(
                f"output {output} is input {replaced} updated in place, as a cache is, so that input can be "
                "state only if it is fed from that output; feed it so, or give the cache a range of lengths"
            )
