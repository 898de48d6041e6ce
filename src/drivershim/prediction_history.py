"""Predicts what the GPU will answer, from what it answered before in the same situation.

One helper function reads different registers in different states, so a *situation* is a place in the driver's
source together with its *context*: the accesses and outcomes that led there. Written values, addresses and
models play no part, which is why what one model teaches serves the next.

The device stores the history and sends it with each request to record. It is only a hint: the device checks
every prediction.

A recorder may also have a *prior*: a reference device's history, reduced to the outcomes that never varied.
The two are kept apart. The prior only fills the gaps in what the device knows, and is never copied into the
device's history, so a bad prior leaves no trace.
"""

from array import array
from zlib import crc32

import msgspec

from grt_trust.os.compression import deflate, inflate

VERSION = 1
MAX_ENTRIES = 20_000
MAX_PRIOR_ERRORS = 3  # after this many wrong predictions, a run goes on without its prior
CONTEXT_LENGTHS = (160, 40, 10, 0)  # in events, longest first

_MAX_STREAK = 127
_MAX_DOUBT = 6
_SURPRISE = 32  # it takes this many expected outcomes to make up for one that was not
_TOLERATED_NOISE = 6 * _SURPRISE
_MAX_SIZE = 64 * MAX_ENTRIES


Situation = tuple[int, ...]  # a key for each length of context
Prior = dict[int, int | None]  # outcomes by key; None marks a context, or a whole site, as unpredictable


class _Outcome(msgspec.Struct, array_like=True):
    """The last outcome in one context, and how far it can be trusted."""

    value: int
    streak: int = 1  # how often in a row the outcome was `value`
    doubt: int = 0  # each change of value doubles the streak that a prediction needs
    noise: int = 0  # rises with surprises; kept only for the empty context, which stands for the whole site


class _Stored(msgspec.Struct, array_like=True):
    version: int
    owner: str
    entries: dict[int, _Outcome]


class History:
    """The outcomes seen in earlier situations, and the events of the current run."""

    def __init__(self, owner: str, stored: bytes = b"", prior: Prior | None = None) -> None:
        """Loads `stored`, unless it is corrupt or another owner's. `owner` names the stack and the GPU."""
        self._owner = owner
        stored_owner, entries = _load(stored)
        self._entries = entries if stored_owner == owner else {}
        self._prior = prior
        self._prior_errors = 0
        self._events = array("q")

    def add_event(self, *event: int) -> int:
        """Appends an event, such as an access or its outcome, and returns its index for `situation`."""
        self._events.append(hash(event))  # a hash of integers is the same in every process
        return len(self._events) - 1

    def situation(self, event_index: int) -> Situation:
        """Returns an event's keys: for each length of context, a checksum of it and the events before.

        Two situations may share a key by chance, which costs at most a misprediction.
        """
        end = event_index + 1
        return tuple(
            [crc32(self._events[max(event_index - length, 0) : end], length) for length in CONTEXT_LENGTHS]
        )

    def predict(self, situation: Situation, confidence: int) -> int | None:
        """Returns the likely value, or None unless it has been seen `confidence` times in a row.

        An outcome in the prior counts as seen often enough. It is used if the prior knows a longer context
        than the device does, or if the device agrees and only lacks confidence.
        """
        own = self._predict_own(situation, confidence)
        prior_rank, vouched = self._look_up_prior(situation)
        if vouched is None:
            return own
        for key in situation[: prior_rank + 1]:
            if entry := self._entries.get(key):
                return vouched if entry.value == vouched and not entry.doubt else own
        return vouched

    def _look_up_prior(self, situation: Situation) -> tuple[int, int | None]:
        """Returns the index of the longest context that the prior knows, and its outcome if it has one."""
        if self._prior and self._prior.get(situation[-1], 0) is not None:
            for rank, key in enumerate(situation):
                if key in self._prior:
                    return rank, self._prior[key]
        return 0, None

    def _predict_own(self, situation: Situation, confidence: int) -> int | None:
        """Predicts from the device's history alone.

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
        _, vouched = self._look_up_prior(situation)
        if vouched not in (None, value) and self.predict(situation, 1) == vouched:
            self._prior_errors += 1
            if self._prior_errors == MAX_PRIOR_ERRORS:
                self._prior = None
        expected = None
        for key in situation:
            entry = self._entries.pop(key, None)  # put back last: the least recently used come first
            if entry is None:
                entry = self._entries[key] = _Outcome(value)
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
                entry.doubt = min(entry.doubt, 1)  # not 0, by which `distil` knows that it never varied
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


def distil(stored: bytes) -> tuple[str, Prior]:
    """Returns a stored history's owner, and the prior that it gives, which is empty if it is corrupt.

    The counts and the order of use are left out, since they show how many jobs the device's models have.
    """
    owner, entries = _load(stored)
    return owner, {
        key: None if entry.noise > _TOLERATED_NOISE else entry.value
        for key, entry in sorted(entries.items())
        if entry.noise > _TOLERATED_NOISE or not entry.doubt
    }


def _load(data: bytes) -> tuple[str, dict[int, _Outcome]]:
    """Returns a stored history's owner and valid entries. It is the device's, so it may hold anything."""
    try:
        stored = msgspec.msgpack.decode(inflate(data, _MAX_SIZE), type=_Stored)
    except (ValueError, RecursionError):
        return "", {}
    if stored.version != VERSION:
        return "", {}
    return stored.owner, {
        key: entry
        for key, entry in stored.entries.items()
        if entry.value >= 0
        and entry.noise <= 2 * _TOLERATED_NOISE
        and 0 <= entry.doubt <= _MAX_DOUBT
        and 0 < entry.streak <= _MAX_STREAK
    }
