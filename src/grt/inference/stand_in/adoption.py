"""Turns an object that a library has asked onnxruntime for into one of grt's, while it is being constructed.

Rebinding a name in `onnxruntime` would miss every module that has imported the name already, and would break
`isinstance` and subclasses. So onnxruntime's class stays, and its `__init__` changes the new object's class
to one that derives from both grt's class and onnxruntime's.
"""

import functools
from typing import Any

from grt.inference.stand_in.io_binding import IOBinding


def adopt(instance: object, ours: type, theirs: type) -> None:
    """Gives an instance of `theirs` the methods of `ours`. A subclass's own methods still come first."""
    current: type = type(instance)
    instance.__class__ = _combined(current, ours, theirs)


@functools.cache
def _combined(cls: type, ours: type, theirs: type) -> type:
    bases = (ours, theirs) if cls is theirs else (cls, _combined(theirs, ours, theirs))
    return type(cls.__name__, bases, {"__module__": ours.__module__})


@functools.cache
def adopt_bindings(session_class: type) -> None:
    """Makes `onnxruntime.IOBinding(session)` work for these sessions too. Other sessions see no change."""
    from onnxruntime.capi.onnxruntime_inference_collection import IOBinding as Theirs

    original = Theirs.__init__

    @functools.wraps(original)
    def initialise(self: Any, session: object) -> None:
        if isinstance(session, session_class):
            adopt(self, IOBinding, Theirs)
            IOBinding.__init__(self, session)
        else:
            original(self, session)

    Theirs.__init__ = initialise
