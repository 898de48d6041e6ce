"""Decodes text files that users supply, however their editor or shell has saved them."""

import codecs


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, or UTF-16 with a byte-order mark, and normalises line ends. Raises UnicodeDecodeError.

    Windows PowerShell redirects output as UTF-16, and Notepad adds a byte-order mark to UTF-8.
    """
    return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(start: bytes) -> str:
    """Returns the codec for a text file that starts with these bytes, of which two are enough."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def printable(text: str) -> str:
    """Returns a peer's text in a form that is safe to show in a terminal, and of a bounded length."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:1000])
