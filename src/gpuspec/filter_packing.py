"""Defines the layout in which the `Pack` main op stores filters, so that they can be read in one sweep.

The compiler uses it to size buffers, and the engines to pack and read them. A *tap* is one position in a
filter's window.

Each group's filters are cut into panels of `PANEL` filters, and the last panel is padded with zeros. With a
`tile`, every 3 x 3 filter g is first replaced by G g G', for Winograd's F(tile x tile, 3 x 3). Either way,
packed filters stand for the original ones, and an engine may compute with them as it likes.

The transform mixes a filter's taps, so one huge weight erases its neighbours. With `keeps_taps`, the nine
original taps are therefore stored after the transformed values, and a filter that holds an outlier is marked:
its transform starts with a NaN, at position 0 of channel 0. Release 0.1 packed without the taps.
"""

PANEL = 16

# A filter holds an outlier if its largest magnitude is a NaN or above HUGE_WEIGHT, or else if that is above
# ORDINARY_WEIGHT and over OUTLIER_RATIO times most of the filter's weights that are not zero.
ORDINARY_WEIGHT = 32.0
HUGE_WEIGHT = 2.0**48
OUTLIER_RATIO = 256.0

# F(4 x 4, 3 x 3) interpolates at 0, at these two points and their negatives, and at infinity.
# They cause smaller rounding errors than the usual points, 1 and 2.
NEAR_POINT, FAR_POINT = 0.625, 1.5

Matrix = tuple[tuple[float, ...], ...]


def _rows_for(point: float, other: float) -> Matrix:
    """Returns the two rows of G for the interpolation points `point` and `-point`."""
    scale = 2 * point**2 * (point**2 - other**2)
    return tuple((1 / scale, x / scale, x * x / scale) for x in (point, -point))


# The matrix G for each size of tile.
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
    """Returns the shape [groups, panels, *taps, C, PANEL] of packed filters of shape [M, C, *window].

    Raises ValueError if the filters cannot be packed with these options.
    """
    count, channels, *window = filters
    bad_tile = tile and (tile not in FILTER_TRANSFORMS or window != [3, 3])
    if groups < 1 or count % groups or bad_tile:
        raise ValueError(f"filters of shape {filters} cannot be packed with groups={groups} and tile={tile}")
    if keeps_taps and not tile:
        raise ValueError("keeps_taps needs a Winograd tile, but tile is 0")
    if keeps_taps:
        taps = [(tile + 2) ** 2 + 9]
    elif tile:
        taps = [tile + 2, tile + 2]
    else:
        taps = window
    panels = (count // groups + PANEL - 1) // PANEL
    return (groups, panels, *taps, channels, PANEL)
