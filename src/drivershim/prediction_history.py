"""Predicts what the GPU will answer, from what it answered before in the same situation.

One helper function reads different registers in different states, so a *situation* is a place in the driver's
source together with its *context*: the accesses and outcomes that led there. Written values, addresses and
models play no part, which is why what one model teaches serves the next.

The device stores the history and sends it with each request to record. It is only a hint: the device checks
every prediction.
"""

from array import array
from zlib import crc32

import msgspec

from grt_trust.os.compression import deflate, inflate

VERSION = 1
MAX_ENTRIES = 20_000
CONTEXT_LENGTHS = (160, 40, 10, 0)  # in events, longest first

_MAX_STREAK = 127
_MAX_DOUBT = 6
_SURPRISE = 32  # it takes this many expected outcomes to make up for one that was not
_TOLERATED_NOISE = 6 * _SURPRISE
_MAX_SIZE = 64 * MAX_ENTRIES


Situation = tuple[int, ...]  # a key for each length of context


class _Entry(msgspec.Struct, array_like=True):
    """The last outcome in one context, and how far it can be trusted."""

    value: int
    streak: int = 1  # how often in a row the outcome was `value`
    doubt: int = 0  # each change of value doubles the streak that a prediction needs
    noise: int = 0  # rises with surprises; kept only for the empty context, which stands for the whole site


class _Stored(msgspec.Struct, array_like=True):
    version: int
    owner: str
    entries: dict[int, _Entry]


class History:
    """The outcomes seen in earlier situations, and the events of the current run."""

    def __init__(self, owner: str, stored: bytes = b"") -> None:
        """Loads `stored`, unless it is corrupt or another owner's. `owner` names the stack and the GPU."""
        self._owner = owner
        self._entries = _load(owner, stored)
        self._events = array("q")

    def add_event(self, *event: int) -> int:
        """Appends an event, such as an access or its outcome, and returns its index for `situation`."""
        self._events.append(hash(event))  # a hash of integers is the same in every process
        return len(self._events) - 1

    def situation(self, event_index: int) -> Situation:
        """Returns the keys of an event: a checksum of it and the events before it, for each length of
        context.

        Two situations may share a key by chance, which costs at most a misprediction.
        """
        end = event_index + 1
        return tuple(
            [crc32(self._events[max(event_index - length, 0) : end], length) for length in CONTEXT_LENGTHS]
        )

    def predict(self, situation: Situation, confidence: int) -> int | None:
        """Returns the likely value, or None unless it has been seen at least `confidence` times in a row.

        The longest known context chooses the value. A shorter one that agrees may supply the confidence.
        """
        site = self._entries.get(situation[-1])
        if site and site.noise > _TOLERATED_NOISE:
            return None
        value = None
        for key in situation:
            if (entry := self._entries.get(key)) is None:
                continue
            if value is not None and entry.value != value:
                return None
            if entry.streak >= max(confidence, 1 << entry.doubt):
                return entry.value
            if entry.doubt:
                return None
            value = entry.value
        return None

    def learn(self, situation: Situation, value: int) -> None:
        """Updates every context of the situation with its outcome."""
        expected = None
        for key in situation:
            entry = self._entries.pop(key, None)  # put back last: the least recently used come first
            if entry is None:
                entry = self._entries[key] = _Entry(value)
                continue
            self._entries[key] = entry
            if expected is None:
                expected = entry.value
            if entry.value != value:
                entry.value = value
                entry.streak = 1
                entry.doubt = min(entry.doubt + 1, _MAX_DOUBT)
            elif entry.streak < _MAX_STREAK:
                entry.streak += 1
            else:
                entry.doubt = 0
        # A noisy site keeps meeting new contexts, so no entry's doubt would ever stop its predictions.
        site = self._entries[situation[-1]]
        if expected not in (None, value):
            site.noise = min(site.noise + _SURPRISE, 2 * _TOLERATED_NOISE)
        elif site.noise > 0:
            site.noise -= 1

    def dump(self) -> bytes:
        """Returns the most recently used entries, compressed, to be passed as `stored` next time."""
        recent = dict(list(self._entries.items())[-MAX_ENTRIES:])
        return deflate(msgspec.msgpack.encode(_Stored(VERSION, self._owner, recent)))


def _load(owner: str, data: bytes) -> dict[int, _Entry]:
    """Returns the valid entries of a stored history. It comes from the device, so it may hold anything."""
    try:
        stored = msgspec.msgpack.decode(inflate(data, _MAX_SIZE), type=_Stored)
    except (ValueError, RecursionError):
        return {}
    if (stored.version, stored.owner) != (VERSION, owner):
        return {}
    return {
        key: entry
        for key, entry in stored.entries.items()
        if entry.value >= 0
        and entry.noise <= 2 * _TOLERATED_NOISE
        and 0 <= entry.doubt <= _MAX_DOUBT
        and 0 < entry.streak <= _MAX_STREAK
    }
