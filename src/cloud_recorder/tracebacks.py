"""Describes an exception for the recorder's log, which must hold nothing of a user's model."""

import traceback
from pathlib import Path


def redacted_traceback(error: BaseException) -> list[str]:
    """Returns an exception's type and stack frames. Its message is left out, since it may quote a model."""
    frames = traceback.extract_tb(error.__traceback__)
    locations = [f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in frames]
    return [type(error).__name__, *locations]
