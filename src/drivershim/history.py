"""What the GPU answered before in the same situation.

One helper function reads different registers in different states, so a situation is a source site
*and* the accesses and outcomes that led to it. Written values, addresses and models play no part,
which is why what one model teaches serves the next.

The history travels with the device and is only a hint: every prediction is checked there.
"""

from typing import NamedTuple

import msgspec

from trust.compression import deflate, inflate

VERSION = 1
MAX_ENTRIES = 20_000
CONTEXT_LENGTHS = (160, 40, 10, 0)  # in events, longest first

_MODULUS = (1 << 61) - 1
_BASE = 0x1F3D_5B79_A2C4_E681
_SHIFTS = [pow(_BASE, length, _MODULUS) for length in CONTEXT_LENGTHS]
_KEY_MASK = (1 << 48) - 1
_MAX_STREAK = 127
_MAX_DOUBT = 6
_MAX_SIZE = 64 * MAX_ENTRIES


class Situation(NamedTuple):
    subject: int
    moment: int  # how many events came before


class _Entry(msgspec.Struct, array_like=True):
    value: int
    streak: int = 1
    doubt: int = 0  # each change of value doubles the streak that a prediction needs


class _Stored(msgspec.Struct, array_like=True):
    version: int
    owner: str
    entries: dict[int, _Entry]


class History:
    def __init__(self, owner: str, stored: bytes = b"") -> None:
        """`owner` names the stack and the GPU. A corrupt history, or another owner's, is left unused."""
        self._owner = owner
        self._entries = _load(owner, stored)
        self._prefix_hashes = [0]

    def note(self, *event: int) -> Situation:
        """Adds an event to the context, and returns the situation in which it took place."""
        subject = 1
        for part in event:
            subject = (subject * _BASE + part) % _MODULUS
        hashes = self._prefix_hashes
        hashes.append((hashes[-1] * _BASE + subject * subject) % _MODULUS)
        return Situation(subject, len(hashes) - 2)

    def predict(self, situation: Situation, confidence: int) -> int | None:
        """The longest known context names the value. Shorter ones that agree may vouch for it."""
        value = None
        for key in self._keys(situation):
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
        for key in self._keys(situation):
            entry = self._entries.pop(key, None)  # put back last: the least recently used come first
            if entry is None:
                entry = _Entry(value)
            elif entry.value != value:
                entry = _Entry(value, doubt=min(entry.doubt + 1, _MAX_DOUBT))
            elif entry.streak < _MAX_STREAK:
                entry.streak += 1
            else:
                entry.doubt = 0
            self._entries[key] = entry

    def dump(self) -> bytes:
        recent = dict(list(self._entries.items())[-MAX_ENTRIES:])
        return deflate(msgspec.msgpack.encode(_Stored(VERSION, self._owner, recent)))

    def _keys(self, situation: Situation) -> list[int]:
        subject, moment = situation
        hashes = self._prefix_hashes
        keys = []
        for length, shift in zip(CONTEXT_LENGTHS, _SHIFTS, strict=True):
            context = hashes[moment] - hashes[max(moment - length, 0)] * shift
            keys.append(((context + length) * _BASE + subject) % _MODULUS & _KEY_MASK)
        return keys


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
        if entry.value >= 0 and 0 <= entry.doubt <= _MAX_DOUBT and 0 < entry.streak <= _MAX_STREAK
    }
