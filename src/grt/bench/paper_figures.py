"""The results that "Safe and Practical GPU Computation in TrustZone" reports in its section 7.

The recording and replay benchmarks print them beside grt's own. They are copied from the paper, not measured
here.
"""

from typing import NamedTuple


class PaperRow(NamedTuple):
    """One network's row of the paper's Table 1: its GPU jobs, and what recording it costs."""

    jobs: int
    round_trips: dict[str, int]  # by recording mode, like the next
    memory_sync_mb: dict[str, float]


def _row(jobs: int, m: int, md: int, mds: int, naive_mb: float, m_mb: float) -> PaperRow:
    return PaperRow(jobs, {"m": m, "md": md, "mds": mds}, {"naive": naive_mb, "m": m_mb})


TABLE_1 = {
    "mnist": _row(23, 2837, 585, 65, 3.07, 0.8),
    "alexnet": _row(60, 5008, 1392, 196, 454.9, 4.2),
    "mobilenet": _row(104, 7307, 2097, 320, 37.4, 11.8),
    "squeezenet": _row(98, 7373, 2049, 303, 41.3, 11.3),
    "resnet12": _row(111, 8326, 2352, 345, 151.2, 13.0),
    "vgg16": _row(96, 7662, 2184, 309, 1215.2, 10.2),
}

TABLE_2 = {  # milliseconds: native, and replay
    "mnist": (15.2, 4.8),
    "alexnet": (63, 54.8),
    "mobilenet": (60.9, 45.2),
    "squeezenet": (64.3, 54.3),
    "resnet12": (362.1, 373.9),
    "vgg16": (372.2, 364.8),
}

# The paper's text gives only these numbers for its Figures 7 to 9.
RECORDING_SECONDS = {
    "wifi": {"naive": "52 to 423", "mds": "18 on average"},
    "cellular": {"naive": "116 to 795", "mds": "30 on average"},
}
SPECULATED_SHARE = "95%"
POLLING_LOOPS = "117 to 492"
POLLING_ROUND_TRIPS = "130 to 550"
ROLLBACK_SECONDS = "1 (MNIST) to 3 (VGG16)"
RECORDING_JOULES = "1.8 to 8.2"
