"""Defines two of grt's operators in standard ONNX, so that other runtimes can run an exported model.

grt itself uses its own kernels, whose work follows the tokens so far. These go over the whole cache.
"""

import onnx
import onnx.parser

from grt_models.onnx_writer import OPSET

_HEADER = f'<domain: "ai.grt", opset_import: ["": {OPSET}]>'


def remember() -> onnx.FunctionProto:
    return onnx.parser.parse_function(f"""{_HEADER}
        Remember (cache, new, positions) => (updated) {{
            one = Constant <value_ints = [1]> ()
            narrow = CastLike (new, cache)
            updates = Transpose <perm = [1, 0, 2]> (narrow)
            shape = Shape (updates)
            column = Unsqueeze (positions, one)
            indices = Expand (column, shape)
            updated = ScatterElements <axis = 1> (cache, indices, updates)
        }}""")


def attend() -> onnx.FunctionProto:
    return onnx.parser.parse_function(f"""{_HEADER}
        Attend <scale> (queries, keys, values, spans) => (result) {{
            factor = Constant <value_float: float = @scale> ()
            zero = Constant <value_int = 0> ()
            one = Constant <value_int = 1> ()
            rest = Constant <value_ints = [-1]> ()
            second = Constant <value_ints = [1]> ()
            hidden = Constant <value_float = -3.0e38> ()

            key_shape = Shape (keys)
            length = Gather (key_shape, one)
            slots = Range (zero, length, one)
            first, end = Split <axis = 1> (spans)
            begun = GreaterOrEqual (slots, first)
            unended = Less (slots, end)
            visible = And (begun, unended)

            groups = Shape <end = 1> (keys)
            by_head = Transpose <perm = [1, 0, 2]> (queries)
            head_shape = Shape <start = 1> (by_head)
            grouped_shape = Concat <axis = 0> (groups, rest, head_shape)
            grouped = Reshape (by_head, grouped_shape)
            wide_keys = CastLike (keys, queries)
            shared_keys = Unsqueeze (wide_keys, second)
            columns = Transpose <perm = [0, 1, 3, 2]> (shared_keys)
            products = MatMul (grouped, columns)
            scores = Mul (products, factor)
            masked = Where (visible, scores, hidden)
            shares = Softmax (masked)

            wide_values = CastLike (values, queries)
            shared_values = Unsqueeze (wide_values, second)
            mixed = MatMul (shares, shared_values)
            by_token = Transpose <perm = [2, 0, 1, 3]> (mixed)
            outer = Shape <end = 2> (queries)
            width = Shape <start = 2> (values)
            shape = Concat <axis = 0> (outer, width)
            result = Reshape (by_token, shape)
        }}""")
