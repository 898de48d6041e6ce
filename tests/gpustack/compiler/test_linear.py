"""Einsum against numpy, and products of integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grt.errors import InputError
from support.layers import Node, examples, real

SIZES = {"a": 2, "b": 3, "c": 1, "D": 4, "e": 2}


@examples(200)
@given(st.lists(st.text(sorted(SIZES), max_size=4), min_size=1, max_size=4), st.data())
def test_random_equations(terms, data):
    operands = []
    for number, term in enumerate(terms):
        shape = [SIZES[letter] for letter in term]
        unnamed = data.draw(st.sampled_from([None, None, (), (3,), (2, 1), (2, 3)]))
        if unnamed is not None:
            at = data.draw(st.integers(0, len(term)))
            terms[number], shape[at:at] = f"{term[:at]}...{term[at:]}", unnamed
        operands.append(real(*shape, seed=number, dtype=np.float64))
    equation = " , ".join(terms)
    if data.draw(st.booleans()):
        letters = data.draw(st.permutations(sorted(set(equation) & set(SIZES))))
        equation += "->..." + "".join(letters[: data.draw(st.integers(0, len(letters)))])
    Node("Einsum", *operands, equation=equation + " ").check([np.asarray(np.einsum(equation, *operands))])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32, np.int64])
def test_einsum_in_each_type(dtype):
    operands = [(3 * real(*shape)).astype(dtype) for shape in ((2, 3, 5), (3, 4), (4, 2))]
    Node("Einsum", *operands, equation="ijz,jk,kl->li").check()


def test_a_named_axis_of_size_one_broadcasts_and_an_empty_one_sums_to_zero():
    Node("Einsum", real(2, 1), real(3, 4), equation="ij,jk").check()
    Node("Einsum", real(2, 0), real(0, 4), equation="ij,jk").check([np.zeros((2, 4), np.float32)])


def test_attention_scores_are_one_matrix_product():
    assert Node("Einsum", real(2, 5, 3, 4), real(2, 6, 3, 4), equation="bqhd,bkhd->bhqk").jobs() == 1


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "has 1 operands"),
        ("ij,ik,", "has 3 operands"),
        ("ij,jk", "different sizes"),
        ("ii,ik", "different sizes"),
        ("ijk,ik", "do not fit"),
        ("ij,ik->ii", "must differ"),
        ("ij,ik->z", "must appear in an operand"),
        ("i1,ik", "must be letters"),
    ],
)
def test_bad_equations_are_refused(equation, message):
    with pytest.raises(InputError, match=message):
        Node("Einsum", real(2, 3), real(2, 4), equation=equation).run()


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_products_of_large_integers_are_exact(dtype):
    a = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2, 3, 3), dtype)
    Node("MatMul", a, a[0]).check([a @ a[0]])
    Node("Gemm", a[0], a[1], a[0, 0], transB=1).check([a[0] @ a[1].T + a[0, 0]])


def test_gemm_scales_integers_by_whole_numbers():
    a = np.arange(-4, 5).reshape(3, 3)
    Node("Gemm", a, a, a, alpha=2.0, beta=-3.0).check([2 * a @ a - 3 * a])
    with pytest.raises(InputError, match="whole"):
        Node("Gemm", a, a, alpha=0.5).run()
