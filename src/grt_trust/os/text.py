"""Text files as editors and shells save them."""

import codecs


def decode_text(data: bytes) -> str:
    """Raises UnicodeDecodeError. Windows PowerShell redirects to UTF-16, and Notepad adds a BOM."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
