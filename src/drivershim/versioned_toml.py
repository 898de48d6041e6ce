"""Parses the TOML files that describe a user's driver: a names file, and a plug-in's manifest."""

import tomllib
from typing import Any

from grt_trust.os.text import decode_text


def parse_table(name: str, data: bytes, version: int) -> dict[str, Any]:
    """Returns the keys other than `format`, which must be `version`. Raises ValueError, which uses `name`."""
    try:
        table = tomllib.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not TOML ({error!s:.200}); correct it") from None
    written = table.pop("format", None)
    if type(written) is not int or written < 1:
        raise ValueError(f"{name} does not state its format; start it with the line `format = {version}`")
    if written != version:
        raise ValueError(f"{name} has format {written!s:.40}, and this release reads {version}; upgrade grt")
    return table
