"""Defines `Link`, the round trip and the bandwidth that `--link` names. `link_emulator` applies them."""

import re
from dataclasses import dataclass

from grt.errors import InputError

MAX_RTT = 10.0
MIN_BITS_PER_SECOND = 1e3
MAX_BITS_PER_SECOND = 1e12

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0}
_BITS_PER_SECOND = {
    prefix + unit: scale
    for prefix, scale in (("", 1.0), ("k", 1e3), ("m", 1e6), ("g", 1e9))
    for unit in ("bps", "bit", "bit/s", "b/s")
}
_QUANTITY = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*([a-zA-Z/]+)\s*")


@dataclass(frozen=True)
class Link:
    """The round-trip time and the bandwidth of an emulated link."""

    rtt: float  # In seconds.
    bits_per_second: float  # In each direction.

    def __post_init__(self) -> None:
        if not 0 <= self.rtt <= MAX_RTT:
            raise InputError(f"a link's round trip must be from 0 to {MAX_RTT:g} s, not {self.rtt:g} s")
        if not MIN_BITS_PER_SECOND <= self.bits_per_second <= MAX_BITS_PER_SECOND:
            raise InputError(
                f"a link cannot carry {self.bits_per_second:g} bit/s; choose 1 kbit/s to 1000 Gbit/s"
            )

    @classmethod
    def parse(cls, text: str) -> "Link":
        """Parses a preset's name, or a round trip and a bandwidth in either order, as in `20ms,80mbps`."""
        if preset := PRESETS.get(text.strip().lower().replace("-", "")):
            return preset
        parts = text.split(",")
        quantities = [(float(match[1]), match[2]) for match in map(_QUANTITY.fullmatch, parts) if match]
        if any(re.fullmatch("[kKMG]?B(ps|/s)", unit) for _, unit in quantities):
            raise InputError(f"the link {text!r} seems to count bytes; give it in bits, as in 20ms,80mbps")
        delays = _convert(quantities, _SECONDS)
        rates = _convert(quantities, _BITS_PER_SECOND)
        if (len(parts), len(delays), len(rates)) != (2, 1, 1):
            raise InputError(
                f"cannot understand the link {text!r}; give {', '.join(PRESETS)}, "
                "or a round trip and a bandwidth, as in 20ms,80mbps"
            )
        return cls(delays[0], rates[0])


def _convert(quantities: list[tuple[float, str]], scales: dict[str, float]) -> list[float]:
    """Returns, in the base unit, those of the (value, unit) pairs whose unit is in `scales`."""
    return [value * scales[unit.lower()] for value, unit in quantities if unit.lower() in scales]


# The two networks of "Safe and Practical GPU Computation in TrustZone".
PRESETS = {"wifi": Link(0.020, 80e6), "cellular": Link(0.050, 40e6)}
