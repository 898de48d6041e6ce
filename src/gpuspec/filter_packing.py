"""Filters as the `Pack` head lays them out, for a product that reads them in one sweep.

Each group's filters are cut into panels of `PANEL`, and the last is filled with zeros. With a `tile`,
every 3 x 3 filter g is first replaced by G g G', for Winograd's F(tile x tile, 3 x 3). Either way, packed
filters stand for those that they were made from, and an engine may compute with them as it likes.

The transform mixes a filter's taps, so one huge weight erases its neighbours. With `keeps_taps`, the nine
taps therefore follow the positions of the transform, and a filter that holds an outlier is marked: its
transform starts with a NaN, at position 0 of channel 0. Release 0.1 packed without them.
"""

PANEL = 16

# A filter holds an outlier if its largest magnitude is a NaN or above HUGE_WEIGHT, or else if that is above
# ORDINARY_WEIGHT and over OUTLIER_RATIO times most of the filter's weights that are not zero.
ORDINARY_WEIGHT, HUGE_WEIGHT, OUTLIER_RATIO = 32.0, 2.0**48, 256.0

# F(4 x 4, 3 x 3) interpolates at 0, these and their negatives, and infinity. They round less than 1 and 2.
NEAR_POINT, FAR_POINT = 0.625, 1.5

Matrix = tuple[tuple[float, ...], ...]


def _rows_for(point: float, other: float) -> Matrix:
    scale = 2 * point**2 * (point**2 - other**2)
    return tuple((1 / scale, x / scale, x * x / scale) for x in (point, -point))


FILTER_TRANSFORMS: dict[int, Matrix] = {
    2: ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)),
    4: (
        (1 / (NEAR_POINT * FAR_POINT) ** 2, 0, 0),
        *_rows_for(NEAR_POINT, FAR_POINT),
        *_rows_for(FAR_POINT, NEAR_POINT),
        (0, 0, 1),
    ),
}


def packed_shape(
    filters: tuple[int, ...], groups: int = 1, tile: int = 0, keeps_taps: bool = False
) -> tuple[int, ...]:
    """From [M, C, *window] to [groups, panels, *taps, C, PANEL]. Raises ValueError if they do not fit."""
    count, channels, *window = filters
    if groups < 1 or count % groups or (tile and (tile not in FILTER_TRANSFORMS or window != [3, 3])):
        raise ValueError(f"filters of shape {filters} cannot be packed so")
    if keeps_taps and not tile:
        raise ValueError("only a packing with a tile keeps the taps apart")
    taps = [(tile + 2) ** 2 + 9] if keeps_taps else [tile + 2, tile + 2] if tile else window
    return (groups, -(-(count // groups) // PANEL), *taps, channels, PANEL)
