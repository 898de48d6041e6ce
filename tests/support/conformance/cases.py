"""A *case* is a device and a list of calls, each with all that it must do. docs/formats.md describes them.

`Recorder` makes one by running the replayer in Python, and `check` holds any replayer to it.
"""

import hashlib
import re

from support.conformance.boards import Board, ScriptedGpu
from support.conformance.in_python import PythonReplayer

_ALL_ZEROS = hashlib.sha256().hexdigest()
_PLACE = re.compile(r"(?:replay stopped|the recording is unsafe) in (.*?, action \d+|its tensors): ")


def _outcome(replayer, name, arguments):
    status, result = getattr(replayer, name)(**arguments)
    outcome = {"status": status, "result": result}
    if status != "ok":
        outcome["place"] = (place := _PLACE.match(replayer.reason)) and place[1]
    if (digest := replayer.board.gpu.memory.digest()) != _ALL_ZEROS:
        outcome["memory"] = digest
    assert not (replayer.is_idle and replayer.board.locked)
    return {key: value for key, value in outcome.items() if value is not None}


class Recorder:
    """Makes calls on the replayer in Python, and notes what each does in `case`."""

    def __init__(self, gpu, provisioning):
        self.replayer = PythonReplayer(Board(gpu), provisioning)
        self.calls = []
        memory = {"memory_base": gpu.memory.base, "memory_size": gpu.memory.size}
        self.case = {"provisioning": provisioning, **memory, "calls": self.calls}

    def __call__(self, name, **arguments):
        """Returns the call's outcome."""
        self.replayer.board.trace = accesses = []
        outcome = _outcome(self.replayer, name, arguments)
        self.calls.append({"call": name, "arguments": arguments, "accesses": accesses, "outcome": outcome})
        return outcome


def check(case, make_replayer):
    """Fails unless the replayer from `make_replayer(board, provisioning)` does just what the case says."""
    gpu = ScriptedGpu(case["memory_size"], case["memory_base"])
    with make_replayer(Board(gpu), case["provisioning"]) as replayer:
        for number, call in enumerate(case["calls"]):
            gpu.script = call["accesses"][::-1]
            outcome = _outcome(replayer, call["call"], call["arguments"])
            where = f"call {number}, {call['call']}"
            assert outcome == call["outcome"], f"{where}: {outcome}, not {call['outcome']}; {replayer.reason}"
            assert not gpu.script, f"{where} has left out {gpu.script[-1]}"
