"""Reads the digest by which a party names the one model or adapter that it accepts."""

import re

from grt.errors import InputError


def parse_digest(text: str | None, noun: str) -> str | None:
    """Returns the start of a card's digest in lower case, if one is given. `noun` says whose card it is."""
    if text is None:
        return None
    if not (isinstance(text, str) and re.fullmatch("[0-9a-fA-F]{16,64}", text)):
        raise InputError(
            f"the {noun}'s digest must be 16 to 64 of the digits 0-9 and a-f, not {text!r:.80}; "
            f"ask its owner for the one that `grt seal {noun}` printed"
        )
    return text.lower()
