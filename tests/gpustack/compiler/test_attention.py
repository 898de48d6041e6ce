"""Attention and rotary embeddings with random options."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grt.errors import InputError
from support.layers import Node, examples, real


def flattened(x):
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


@examples(150)
@given(st.data())
def test_attention_matches_the_reference(data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    groups, length, cache = one_of(1, 2, 4), one_of(1, 3), one_of(None, "past", "lengths")
    inputs = [real(2, 4, length, 6), real(2, groups, 5, 6), real(2, groups, 5, 3), None]
    options = {
        "is_causal": one_of(0, 1),
        "scale": one_of(None, 0.7),
        "softcap": one_of(None, 1.5),
        "left_window_size": one_of(None, 0, 2),
        "right_window_size": one_of(None, 0, 1),
        "softmax_precision": one_of(None, 1, 11),
    }
    options["qk_matmul_output_mode"] = one_of(1, 2, 3, *([] if options["softcap"] else [0]))
    if one_of(3, 4) == 3:
        inputs[:3] = map(flattened, inputs[:3])
        options |= {"q_num_heads": 4, "kv_num_heads": groups}
    if leading := one_of(None, (length,), (4, length), (2, 1, length), (2, 4, length)):
        mask = real(*leading, (7 if cache == "past" else 5) - one_of(0, 2))
        inputs[3] = mask > 0 if one_of(False, True) else mask
    if cache == "past":
        inputs += [real(2, groups, 2, 6), real(2, groups, 2, 3)]
    elif cache == "lengths":
        inputs += [None, None, np.array([2, 4])]
    Node("Attention", *inputs, opset=25, outputs=4, **options).check_with_reference()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_attention_matches_onnxruntime(dtype):
    inputs = [real(2, heads, 5, 8, seed=seed, dtype=dtype) for seed, heads in enumerate((4, 2, 2))]
    Node("Attention", *inputs, opset=23, is_causal=1).check()
    Node("Attention", *inputs, real(2, 1, 5, 5, dtype=dtype), opset=23).check()


def test_the_first_output_stage_is_before_the_cap():
    q, k = real(1, 1, 2, 4), real(1, 1, 3, 4)
    *_, scores = Node("Attention", q, k, k, opset=23, outputs=4, softcap=0.5).run()
    np.testing.assert_allclose(scores, q @ k.swapaxes(2, 3) / 2, atol=1e-6)


def test_grouped_causal_attention_takes_five_jobs():
    assert (
        Node("Attention", real(1, 8, 5, 4), real(1, 2, 5, 4), real(1, 2, 5, 4), opset=23, is_causal=1).jobs()
        == 5
    )


@pytest.mark.parametrize(
    ("keys", "rest", "message"),
    [
        ((1, 3, 2, 4), (), "cannot share"),
        ((1, 2, 2, 5), (), "do not fit together"),
        ((1, 2, 8), (), "kv_num_heads"),
        ((1, 2, 2, 4), (real(3, 2),), "broadcast"),
        ((1, 2, 2, 4), (None, real(1, 2, 2, 4)), "together"),
    ],
)
def test_attention_refuses(keys, rest, message):
    with pytest.raises(InputError, match=message):
        Node("Attention", real(1, 4, 2, 4), real(*keys), real(*keys), *rest, opset=23).run()


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turned", [0, 2, 4])
@pytest.mark.parametrize("flat", [False, True])
def test_rotary_embedding(interleaved, turned, flat):
    x, pairs = real(2, 3, 5, 8), turned // 2 or 4
    options = {"opset": 23, "interleaved": interleaved, "rotary_embedding_dim": turned, "num_heads": 3}
    x = flattened(x) if flat else x
    Node("RotaryEmbedding", x, real(2, 5, pairs), real(2, 5, pairs, seed=1), **options).check()
    positions = np.arange(10).reshape(2, 5) % 7
    Node("RotaryEmbedding", x, real(7, pairs), real(7, pairs, seed=1), positions, **options).check()


@pytest.mark.parametrize("bad", [-1, 7])
def test_a_position_outside_the_cache_is_flagged(bad):
    with pytest.raises(IndexError):
        Node("RotaryEmbedding", real(1, 1, 1, 4), real(7, 2), real(7, 2), np.array([[bad]]), opset=23).run()
