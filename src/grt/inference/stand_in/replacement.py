"""Defines `grt.replace_onnxruntime`, which makes libraries that were written for onnxruntime use grt."""

import functools
import inspect
import threading
import warnings
from collections.abc import Mapping
from typing import Any, Self

from grt.errors import InputError
from grt.inference.session import ONNXRUNTIME_KEYWORDS, Session
from grt.inference.stand_in.adoption import adopt
from grt.inference.stand_in.library import import_onnxruntime, real_session_class
from grt.tensors.arrays import listing

# The parameters of `Session` that a library fills in. The others are the user's.
_LIBRARY_PARAMETERS = {"sess_options", "providers", "provider_options", *ONNXRUNTIME_KEYWORDS}

_lock = threading.Lock()
_in_force: list["Replacement"] = []  # The last one decides.


class Replacement:
    """The result of `replace_onnxruntime`. It lasts until `undo` is called, or its `with` block ends."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Ends the replacement. The sessions that it has made go on working, in their TEEs."""
        with _lock:
            if self in _in_force:
                _in_force.remove(self)


def replace_onnxruntime(**options: Any) -> Replacement:
    """Makes each new `onnxruntime.InferenceSession` of this process a `Session` with these keywords.

    It also reaches libraries that are imported already. Call it alone to replace onnxruntime for good, or in
    a `with` statement to replace it for that block. It applies to all threads, and the latest call decides.
    """
    import_onnxruntime("replace_onnxruntime")
    known = [
        name for name in inspect.signature(Session).parameters if name not in {"model", *_LIBRARY_PARAMETERS}
    ]
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"replace_onnxruntime has no option {listing(unknown)}; it has {', '.join(known)}")
    replacement = Replacement(options)
    with _lock:
        _intercept_constructor()
        _in_force.append(replacement)
    return replacement


@functools.cache
def _intercept_constructor() -> None:
    """Wraps `InferenceSession.__init__` for good. With no replacement in force, the wrapper only calls it."""
    cls = real_session_class()
    original = cls.__init__

    @functools.wraps(original)
    def initialise(self: Any, *args: Any, **keywords: Any) -> None:
        with _lock:
            options = _in_force[-1]._options if _in_force else None
        if options is None:
            original(self, *args, **keywords)
            return
        if ignored := sorted(keywords.keys() - _LIBRARY_PARAMETERS):
            warnings.warn(
                f"InferenceSession ignores the keyword {listing(ignored)}; give grt's options to "
                "replace_onnxruntime",
                RuntimeWarning,
                stacklevel=2,
            )
        kept = {name: value for name, value in keywords.items() if name in _LIBRARY_PARAMETERS}
        adopt(self, Session, cls)
        Session.__init__(self, *args, **{**kept, **options})

    cls.__init__ = initialise
