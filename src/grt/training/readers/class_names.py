"""Numbers the classes of a data set, in a way that is the same for every party or else is refused.

Labels that are whole numbers are the classes' numbers. Names are numbered by the list that the user gives.
Without one they are numbered alphabetically, but only if the set has a name for each of the model's classes:
a party with only cats and owls cannot know whether others have dogs.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from grt.errors import InputError
from grt.tensors.arrays import Array, listing
from grt.training.readers.examples import ExampleKind, ValueType, whole_number_type
from grt.training.readers.rows import folded, shown
from grt_trust.jobs.training_manifest import IGNORED_LABEL

_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,18})(?:[.,]0{1,2}|\.0{4,})?")
_TRUTH = {"false": 0, "true": 1}
_MISSING = ("n/a", "#n/a", "nan", "null")

_Key = int | str


class ClassNames:
    """The classes of one party's set, which may span several files. All are seen before any is numbered."""

    def __init__(self, kind: ExampleKind) -> None:
        self._field, self._has_labels = kind.fields[-1], bool(kind.classes)
        self._size = math.prod(self._field.shape)
        # Binary cross-entropy has one output for two classes, or else an output for each.
        self.count = max(2, self._size) if kind.is_binary else kind.classes if self._size == 1 else 0
        self.names: list[str] = []  # in the model's order, unless the labels are numbers
        self._numbers: dict[_Key, int] = {}
        self._first_places: dict[_Key, str] = {}

    @property
    def type(self) -> ValueType:
        return whole_number_type(IGNORED_LABEL, self.count) if self._has_labels else ValueType(np.dtype("u1"))

    def declare(self, names: Sequence[str]) -> None:
        """Takes the user's list of the classes, if there is one."""
        if not names:
            return
        if not self.count:
            raise InputError("the model's examples do not have one class each; leave out --classes")
        numbers = {_key(name): number for number, name in enumerate(names)}
        if len(numbers) != len(names) or len(names) != self.count:
            raise InputError(
                f"--classes has {listing(names)}; give a different name for each of the model's "
                f"{self.count} classes, in its order"
            )
        if self._numbers not in ({}, numbers):
            raise InputError("the files of one data set have different lists of classes; give them the same")
        self._numbers, self.names = numbers, [str(key) for key in numbers]

    def see(self, label: object, place: str) -> None:
        """Notes a label. An error that it raises leaves it to the caller to name the place."""
        key = _key(label)
        if self._numbers:
            self._number(key)
        elif key != IGNORED_LABEL and key not in self._first_places:
            if isinstance(key, int):
                self._number(key)
            elif key in _MISSING:
                raise InputError(
                    f"the label {shown(label)} stands for a missing one; fill it in, remove the row, "
                    "or if it is a class, list them all with --classes"
                )
            elif len(self._first_places) == self.count:
                raise InputError(
                    f"the label {shown(key)} is one more than the model's {self.count} classes, after "
                    f"{listing(map(str, self._first_places))}; correct the labels, or give --label"
                )
            self._first_places[key] = place

    def settle(self) -> None:
        """Numbers the names that were seen, unless the user has."""
        names = sorted(key for key in self._first_places if isinstance(key, str))
        if not names:
            return
        if len(names) < len(self._first_places):
            raise InputError(
                f"{self._first_places[names[0]]}: the label {shown(names[0])} is a name, and others are "
                "numbers; correct it, or list the classes with --classes"
            )
        if len(names) < self.count:
            raise InputError(
                f"the data has only the classes {listing(names)} of the model's {self.count}, so it cannot "
                "tell their numbers; list them all with --classes, in the order that every party uses"
            )
        self.declare(names)

    def values(self, label: object) -> Array:
        """Returns the last field of an example with this label."""
        number = self._number(_key(label))
        if self._has_labels or self._size == 1:
            return np.array(number)
        return np.asarray(np.arange(self._size) == number)

    def _number(self, key: _Key) -> int:
        if key in self._numbers:
            return self._numbers[key]
        if key == IGNORED_LABEL and self._has_labels:
            return IGNORED_LABEL
        if self._numbers:
            raise InputError(f"the label {shown(key)} is none of {listing(self.names)}; correct it")
        if isinstance(key, str) or not 0 <= key < self.count:
            raise InputError(
                f"the label is {shown(key)}; number the model's {self.count} classes from 0 to "
                f"{self.count - 1}, or list the labels in its order with --classes"
            )
        return key


def _key(label: object) -> _Key:
    """Returns a label in the one form that all its spellings share."""
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return int(label)
    if label is None or (isinstance(label, str) and not label.strip()):
        raise InputError("the label is empty; fill it in, remove the row, or give --label")
    if not isinstance(label, str):
        raise InputError(f"the label {shown(label)} is neither a name nor a whole number; correct it")
    name = folded(label)
    whole = _WHOLE_NUMBER.fullmatch(name)
    return int(whole[1]) if whole else _TRUTH.get(name, name)
