"""Defines the shader format, which stands in for Mali's instruction set.

The compiler writes shaders, and the simulator's engines run them. A shader has an optional *main op*, such as
a convolution or a reduction, which reads the `operands`. Its *epilogue*, the field `program`, is an
elementwise program whose last value is stored to the output. Tensors are given as strided views. A view names
an entry of its job's buffer table, so a shader holds no address.

A shader with a `table` has sizes that vary: formulas over the cells of `gpuspec.size_table`.
`gpuspec.shader_code` turns a shader into bytes and back.

Recordings store shaders: add operations and fields with defaults, and never change one's meaning.
"""

import math
from typing import Literal

from gpuspec.size_formulas import SizedStruct
from gpuspec.sizes import varies
from gpuspec.weight_blocks import FormatName

MAX_RANK = 12

_FEW_TAPS = 9
_FEW_POSITIONS = 256

Shape = tuple[int, ...]
ReductionOp = Literal["sum", "max", "min", "prod", "argmax", "argmin"]
CellKind = Literal["rnn", "gru", "gru_linear_first", "lstm", "lstm_coupled"]
ScatterOp = Literal["set", "sum", "max", "min", "prod"]
ITEM_SIZES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "uint16": 2,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}
# Main ops that sum or compare widen these to float32 first, so their operands may differ in width.
NARROW_FLOATS = ("float16", "bfloat16")


class View(SizedStruct, frozen=True):
    """A tensor inside one of the job's buffers.

    Offset and strides count elements; a stride of 0 broadcasts.
    """

    sized_fields = ("offset", "shape", "strides")

    buffer: int
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


class Geometry(SizedStruct, frozen=True):
    """The way in which a window slides over the axes after the first two. The output's shape says how far."""

    sized_fields = ("pads_before",)

    size: Shape
    strides: Shape
    dilations: Shape
    pads_before: Shape

    @property
    def spans(self) -> list[int]:
        """Returns how many pixels the window covers along each axis, with the gaps of its dilation."""
        return [(size - 1) * step + 1 for size, step in zip(self.size, self.dilations, strict=True)]

    def is_wide(self, positions: Shape) -> bool:
        """Returns whether the window has many taps and few positions, as in the gradient of a filter."""
        return not varies(*positions) and (
            math.prod(self.size) > max(math.prod(positions), _FEW_TAPS)
            and math.prod(positions) <= _FEW_POSITIONS
        )


class Convolution(SizedStruct, tag=1, frozen=True):
    """A convolution of images [N, C, ...] with filters [M, C / groups, ...].

    If `packed` is set, the filters are the output of a `Pack` with the same `tile` and `keeps_taps`.
    """

    sized_fields = ("geometry",)

    geometry: Geometry
    groups: int
    packed: bool = False
    tile: int = 0
    keeps_taps: bool = False


class MatrixProduct(SizedStruct, tag=2, frozen=True):
    """A product of matrices [..., M, K] and [..., K, N].

    If `packed` is set, the second operand is the output of a `Pack` of filters [N, K].
    """

    packed: bool = False


class Reduction(SizedStruct, tag=3, frozen=True):
    """A reduction over `axes`, which stay in the output with size 1.

    `argmax` and `argmin` take one axis, and return the first of equal values.
    """

    op: ReductionOp
    axes: Shape


class Window(SizedStruct, tag=4, frozen=True):
    """A pooling: the sum or maximum over a sliding window. Padding never contributes."""

    sized_fields = ("geometry",)

    op: Literal["sum", "max"]
    geometry: Geometry


class Gather(SizedStruct, tag=5, frozen=True):
    """A look-up of whole slices along `axis`, like ONNX's Gather.

    The operands are the data, the indices, and a flag that is set to 1 if an index had to be clamped.
    """

    axis: int


class Pick(SizedStruct, tag=6, frozen=True):
    """A look-up of single elements, like ONNX's GatherElements.

    The operands are those of `Gather`. Each index replaces the coordinate along `axis` of its own position.
    """

    axis: int


class Scatter(SizedStruct, tag=7, frozen=True):
    """A copy of the data with updates combined into it by `op`, like ONNX's ScatterElements.

    The operands are those of `Pick`, and then the updates. Each update goes where `Pick` would read.
    """

    op: ScatterOp
    axis: int


class Scan(SizedStruct, tag=8, frozen=True):
    """A running sum or product along `axis`. Each total includes its own element."""

    op: Literal["sum", "prod"]
    axis: int


class Sort(SizedStruct, tag=9, frozen=True):
    """A stable sort along `axis`.

    It yields the indices of the first elements, as many as the output holds.
    """

    axis: int
    descending: bool


class Pack(SizedStruct, tag=10, frozen=True):
    """A rearrangement of filters [M, C, ...] into the layout of `gpuspec.filter_packing`."""

    groups: int = 1
    tile: int = 0
    keeps_taps: bool = False


class SizeCheck(SizedStruct, frozen=True):
    """A demand that `value` lies from `low` to `high`. It applies only if cell `when`, if any, is not 0."""

    sized_fields = ("value", "low", "high")

    number: int  # what the table reports if it fails
    value: int
    low: int
    high: int
    when: int = 0


class UpdateTable(SizedStruct, tag=11, frozen=True):
    """Checks of sizes, and then (cell, size) pairs to store. Its operands and its epilogue are ignored."""

    sized_fields = ("checks", "stores")

    checks: tuple[SizeCheck, ...] = ()
    stores: tuple[tuple[int, int], ...] = ()


class Random(SizedStruct, tag=12, frozen=True):
    """Random float64 numbers: standard normal ones, or else uniform ones from 0 to below 1.

    They depend only on `stream`, and on the operand, which holds the table's seed and its count of runs.
    A `seed` replaces the table's.
    """

    normal: bool
    stream: int
    seed: int | None = None


class SuppressBoxes(SizedStruct, tag=13, frozen=True):
    """Greedy non-maximum suppression, like ONNX's NonMaxSuppression.

    The operands are boxes [N, B, 4], scores [N, C, B], and three scalars: the most boxes to keep, the overlap
    above which one is dropped, and the score that one must exceed. The result [N, C, K] lists the boxes that
    are kept, best first, and is filled up with -1.
    """

    centred: bool  # whether a box is its centre and its sides, and not two corners


class AlignRegions(SizedStruct, tag=14, frozen=True):
    """A resampling of regions of images to one size, like ONNX's RoiAlign.

    The operands are images [N, C, H, W], each region's image [R], a flag as for `Gather`, and regions [R, 4].
    """

    op: Literal["avg", "max"]
    samples: int  # along each side of an output element; 0 chooses by the region's size
    scale: float
    half_pixel: bool


class GateFunction(SizedStruct, frozen=True):
    """One of ONNX's activations for recurrent layers, in lower case. Its argument is clipped to ±`clip`."""

    name: str
    parameters: tuple[float, ...]  # its alpha and beta, if it takes them
    clip: float | None


class Recurrence(SizedStruct, tag=15, frozen=True):
    """The T steps of a recurrent layer, like ONNX's RNN, GRU and LSTM, for D directions and a batch of N.

    The operands are the projected inputs [T, D, N, gates * H], the recurrent weights [D, H, gates * H], the S
    initial states [S, D, N, H], whether each step counts [T, D, N, 1], and optionally an LSTM's peepholes or
    the bias of a GRU's recurrence [D, 1, 3 * H]. The result [T + S, D, N, H] holds each step's hidden state,
    or 0 if the step does not count, and then the final states.
    """

    cell: CellKind
    functions: tuple[GateFunction, ...]
    quantises_state: bool = False  # whether an LSTM rounds its hidden state to 256 levels before each product


class IntegerProduct(SizedStruct, tag=16, frozen=True):
    """The int32 product of matrices of bytes [..., M, K] and [..., K, N], each less its zero points.

    The operands are the two matrices, and then their zero points [..., M, 1] and [..., 1, N]. Sums wrap
    around. If `packed` is set, the second matrix is [panels, words, PANEL, 4]: `PANEL` columns side by side,
    with four neighbouring rows in each word. What pads the last panel and the last word is ignored.
    """

    packed: bool = False


class BlockProduct(SizedStruct, tag=17, frozen=True):
    """A product of float32 rows [..., K] with the transpose of a quantised matrix [N, K].

    The operands are the rows, and then the matrix's tensors, as `gpuspec.weight_blocks` defines them. With
    `rounds_inputs`, each group of a row is first rounded to 255 levels, so that integers can be multiplied.
    """

    format: FormatName
    span: int = 1
    rounds_inputs: bool = False


class BlockLookup(SizedStruct, tag=18, frozen=True):
    """A look-up of whole rows of a quantised matrix, which has this many `rows`, as float32.

    The operands are those of `Gather`, with the matrix's codes as the data, and then its other tensors.
    """

    format: FormatName
    rows: int
    span: int = 1


class Attention(SizedStruct, tag=19, frozen=True):
    """Scaled dot-product attention of float32 queries [T, H, D] to keys [G, C, D] and values [G, C, E].

    Each H / G heads in a row share a head of keys and values, which may be float16. The last operand, int64
    [T, 2], gives the first key that each token sees, and the one after its last. Those are clamped, and a
    token that sees no key gives zeros. Work follows the keys that are seen. The result is [T, H, E].
    """

    scale: float


class Sample(SizedStruct, tag=20, frozen=True):
    """The int64 number of one token for each row of float32 logits [N, V].

    The second operand, float32 [N, 4], gives each row's temperature, top-k, top-p and min-p, which apply in
    that order, and keep all tokens that tie. A top-k below 1, or a top-p not between 0 and 1, keeps all.
    Unless the temperature is positive and the largest logit finite, the result is the first largest. A NaN
    counts as minus infinity. The third operand, int64 [N, 2], holds a seed and a counter, and the draw is
    the output of SplitMix64 after that many steps from a state that is its first output for the seed.
    """


class TransposedBlockProduct(SizedStruct, tag=21, frozen=True):
    """A product of float32 rows [..., N] with a quantised matrix [N, K]: a `BlockProduct`'s gradient."""

    format: FormatName
    span: int = 1


# These set a flag, their third operand, at a bad index.
Indexing = Gather | Pick | Scatter | AlignRegions | BlockLookup
OnBlocks = BlockProduct | TransposedBlockProduct | BlockLookup
MainOp = (
    Convolution
    | MatrixProduct
    | Reduction
    | Window
    | Indexing
    | Scan
    | Sort
    | Pack
    | UpdateTable
    | Random
    | SuppressBoxes
    | Recurrence
    | IntegerProduct
    | BlockProduct
    | TransposedBlockProduct
    | Attention
    | Sample
)


class Instruction(SizedStruct, frozen=True):
    """One step of the epilogue. It computes a `dtype` value from the earlier steps numbered in `args`.

    Four operations take no argument: `head` is the main op's result, `load` reads input view number
    `immediate`, `constant` is `immediate`, and `index` is the element's coordinate along axis `immediate`.
    """

    sized_fields = ("immediate",)

    op: str
    dtype: str
    args: Shape = ()
    immediate: int | float = 0


class Shader(SizedStruct, frozen=True):
    """The code of one compute job, compiled for one GPU id and number of cores."""

    sized_fields = ("main_op", "operands", "inputs", "program", "output")

    gpu_id: int
    cores: int  # the work is divided among exactly this many
    main_op: MainOp | None
    operands: tuple[View, ...]
    inputs: tuple[View, ...]
    program: tuple[Instruction, ...]
    output: View
    table: int | None = None  # the buffer that is the size table, if the shader uses it
    when: int = 0  # a cell that holds 0 if the job is in a branch that is not taken; 0 if there is none
