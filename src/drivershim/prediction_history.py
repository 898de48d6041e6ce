"""What the GPU answered before in the same situation.

One helper function reads different registers in different states, so a situation is a source site
*and* the accesses and outcomes that led to it. Written values, addresses and models play no part,
which is why what one model teaches serves the next.

The history travels with the device and is only a hint: every prediction is checked there.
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
    value: int
    streak: int = 1
    doubt: int = 0  # each change of value doubles the streak that a prediction needs
    noise: int = 0  # kept for the empty context only, which stands for the site as a whole


class _Stored(msgspec.Struct, array_like=True):
    version: int
    owner: str
    entries: dict[int, _Entry]


class History:
    def __init__(self, owner: str, stored: bytes = b"") -> None:
        """`owner` names the stack and the GPU. A corrupt history, or another owner's, is left unused."""
        self._owner = owner
        self._entries = _load(owner, stored)
        self._events = array("q")

    def note(self, *event: int) -> int:
        """Adds an event to the context, and returns its moment."""
        self._events.append(hash(event))  # that of integers is the same in every process
        return len(self._events) - 1

    def situation(self, moment: int) -> Situation:
        """Two situations may share a key by chance, which costs at most a misprediction."""
        events, end = self._events, moment + 1
        return tuple([crc32(events[max(moment - length, 0) : end], length) for length in CONTEXT_LENGTHS])

    def predict(self, situation: Situation, confidence: int) -> int | None:
        """The longest known context names the value. Shorter ones that agree may vouch for it."""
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
                entry.value, entry.streak, entry.doubt = value, 1, min(entry.doubt + 1, _MAX_DOUBT)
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
        recent = dict(list(self._entries.items())[-MAX_ENTRIES:])
        return deflate(msgspec.msgpack.encode(_Stored(VERSION, self._owner, recent)))


def _load(owner: str, data: bytes) -> dict[int, _Entry]:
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
