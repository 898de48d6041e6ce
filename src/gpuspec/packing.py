"""Filters as the `Pack` head lays them out, for a product that reads them in one sweep.

Each group's filters are cut into panels of `PANEL`, and the last is filled with zeros. With a `tile`,
every 3 x 3 filter g is first replaced by G g G', for Winograd's F(tile x tile, 3 x 3). Either way, packed
filters stand for those that they were made from, and an engine may compute with them as it likes.
"""

PANEL = 16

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


def packed_shape(filters: tuple[int, ...], groups: int = 1, tile: int = 0) -> tuple[int, ...]:
    """From [M, C, *window] to [groups, panels, *taps, C, PANEL]. Raises ValueError if they do not fit."""
    count, channels, *window = filters
    if groups < 1 or count % groups or (tile and (tile not in FILTER_TRANSFORMS or window != [3, 3])):
        raise ValueError(f"filters of shape {filters} cannot be packed so")
    taps = (tile + 2, tile + 2) if tile else window
    return (groups, -(-(count // groups) // PANEL), *taps, channels, PANEL)
