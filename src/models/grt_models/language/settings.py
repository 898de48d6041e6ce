"""Reads the settings in one of a model's files, and makes the errors that name them."""

import json
import math
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

MAX_FILE_SIZE = 16 << 20


class UnsupportedModel(Exception):
    """The folder or file holds no model that can be built. The message gives the way out."""


def shown(value: object) -> str:
    """Returns a value as JSON spells it. A long one is shortened between words."""
    return textwrap.shorten(json.dumps(value), 100, placeholder=" ...", break_on_hyphens=False)


class ModelSettings:
    """The settings in a JSON object. One that is null counts as absent, except in `flag`."""

    def __init__(self, values: Mapping[str, Any], file: str) -> None:
        self.values, self.file = {key: value for key, value in values.items() if value is not None}, file
        self._nulls = values.keys() - self.values.keys()

    @classmethod
    def read(cls, path: Path) -> "ModelSettings":
        try:
            if path.stat().st_size > MAX_FILE_SIZE:
                raise ValueError(f"it is larger than {MAX_FILE_SIZE >> 20} MiB")
            if not isinstance(values := json.loads(path.read_bytes()), dict):
                raise ValueError("it does not hold a JSON object")
        except (OSError, ValueError, RecursionError) as error:
            raise UnsupportedModel(f"cannot read {path} ({error}); get a fresh copy") from None
        return cls(values, path.name)

    def with_defaults(self, defaults: Mapping[str, Any], nullable: Collection[str] = ()) -> "ModelSettings":
        """Returns these settings with those that are absent filled in. A `nullable` one stays null."""
        nulls = {key: None for key in self._nulls if key in nullable or key not in defaults}
        return ModelSettings({**defaults, **self.values, **nulls}, self.file)

    def with_values(self, values: Mapping[str, Any]) -> "ModelSettings":
        return ModelSettings({**dict.fromkeys(self._nulls), **self.values, **values}, self.file)

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def flag(self, key: str, default: bool) -> bool:
        """Returns a setting that transformers tests for truth, so that null means false."""
        return key not in self._nulls and bool(self.get(key, default))

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int | None = None) -> int:
        if type(value := self.get(key, default)) is not int or not least <= value < 1 << 31:
            raise self.invalid(key, f"an integer of at least {least}")
        if most is not None and value > most:
            raise self.invalid(key, f"at most {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def tokens(self, key: str) -> list[int]:
        """Returns a setting that is one token's number, or a list of them."""
        value = self.get(key, [])
        tokens = value if isinstance(value, list) else [value]
        if not all(type(token) is int and abs(token) < 1 << 31 for token in tokens):
            raise self.invalid(key, "a list of token numbers")
        return tokens

    def section(self, key: str) -> "ModelSettings":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.invalid(key, "a JSON object")
        return ModelSettings(values, f"{self.file}'s {key}")

    def choice(self, key: str, default: str | None, choices: Collection[str]) -> str:
        if (value := self.get(key, default)) not in list(choices):
            raise self.refusal(key, f"use a model that has one of {', '.join(choices)}")
        return str(value)

    def require(self, neutral: Mapping[str, object], way_out: str = "use another model") -> None:
        """Refuses each of these settings unless it is absent, or has the value that does nothing."""
        for key, value in neutral.items():
            if self.get(key, value) != value:
                raise self.refusal(key, way_out)

    def refusal(self, key: str, way_out: str) -> UnsupportedModel:
        return UnsupportedModel(f"{key}={shown(self.get(key))} in {self.file} is not supported; {way_out}")

    def invalid(self, key: str, wanted: str) -> UnsupportedModel:
        return UnsupportedModel(
            f"{key} in {self.file} must be {wanted}, not {shown(self.get(key))}; "
            "correct it, or get a fresh copy of the model"
        )
