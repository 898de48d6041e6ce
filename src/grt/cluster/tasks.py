"""Holds the functions that a `Team` runs on Dask's workers, where they find the replicas that those hold.

They return grt's errors rather than raise them, since Dask would log each as a crash, and fail every other
device's task that depends on it.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from grt.errors import Error, TeeDied

_Result = TypeVar("_Result")


class Holder:
    """Keeps one replica alive for as long as Dask keeps this object."""

    def __init__(self, key: bytes) -> None:
        self.replica: Any = None
        self.lock = threading.Lock()  # A task that was given up may still run beside its successor.
        self.turn = 0  # how many sets of parts the replica has consumed
        self.outcome: Any = None  # of the last of them
        self.failure: Error | None = None  # of a part that it was to produce
        _holders[key] = self


_holders: weakref.WeakValueDictionary[bytes, Holder] = weakref.WeakValueDictionary()


def attempt(function: Callable[..., _Result], *arguments: Any) -> _Result | Error:
    try:
        return function(*arguments)
    except Error as error:
        return type(error)(str(error))  # without its traceback, which would keep the replica alive
    except (OSError, MemoryError) as error:
        return TeeDied(f"its worker has failed ({str(error) or 'it is out of memory'})")


def install(_actor: object, key: bytes, make: Callable[..., object], *arguments: Any) -> None:
    """Makes a holder's replica. The actor is given only so that this task waits for it."""
    _holders[key].replica = make(*arguments)


def call(key: bytes, method: Callable[..., _Result], *arguments: Any) -> _Result:
    if not (holder := _holder_of(key)):
        raise _restarted()
    with holder.lock:
        return method(holder.replica, *arguments)


def produce(key: bytes, turn: int, method: Callable[[Any, int, Any], Any], index: int, source: Any) -> Any:
    """Returns one part of this turn, or None if the replica is past that turn or has failed."""
    if not (holder := _holder_of(key)):
        return None
    with holder.lock:
        if holder.turn != turn or holder.failure:
            return None
        part = attempt(method, holder.replica, index, source)
        if isinstance(part, Error):
            holder.failure = part
            return None
        return part


def consume(
    key: bytes, turn: int, method: Callable[[Any, Sequence[Any]], _Result], *parts: Any
) -> tuple[_Result] | Error | None:
    """Returns the outcome of this turn, now or from before, or None if it still lacks a part."""
    if not (holder := _holder_of(key)):
        return _restarted()
    with holder.lock:
        if holder.turn == turn and not holder.failure and all(part is not None for part in parts):
            holder.outcome = attempt(method, holder.replica, parts)
            holder.turn += 1
            if isinstance(holder.outcome, Error):
                holder.failure = holder.outcome
        return holder.failure or ((holder.outcome,) if holder.turn > turn else None)


def _holder_of(key: bytes) -> Holder | None:
    """Returns None if this worker has no such replica, as after a restart."""
    holder = _holders.get(key)
    return holder if holder and holder.replica is not None else None


def _restarted() -> TeeDied:
    return TeeDied("its worker has restarted")
