"""Graphs with nodes that Python computes between plans."""

import numpy as np
import pytest

import opwright as ow
from opwright.ir.kinds import External
from opwright.ir.traced import boxed


def outside(function, x, shape=None):
    return boxed(External(function, [x.node], shape or x.shape, x.node.dtype))


X = np.random.default_rng(0).standard_normal((40, 30))


@pytest.mark.parametrize("function", [np.sort, lambda x: np.asfortranarray(np.sort(x))])
def test_values_flow_through_external_nodes(function):
    def program(x, scale, between):
        total = (x * x).sum(0)
        first = between(function, x * scale + total)
        return first, between(function, first - x) / total, first

    fused = ow.op(lambda x, scale: program(x, scale, outside))
    for scale in (2.0, 3.0):
        results = fused(X, scale)
        for result, expected in zip(results, program(X, scale, lambda f, x: f(x)), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-12)
        assert not np.shares_memory(results[0], results[2])


def test_out_and_checks_come_last():
    fused = ow.op(lambda x, index: outside(np.sort, x)[index])
    out = np.ones((2, 30))
    fused(X, np.array([3, -1]), out=out, accumulate=True)
    np.testing.assert_array_equal(out, np.sort(X)[[3, -1]] + 1)
    with pytest.raises(IndexError, match="is 40"):
        fused(X, np.array([3, 40]), out=out)
    np.testing.assert_array_equal(out, np.sort(X)[[3, -1]] + 1)


def test_a_result_of_the_wrong_shape_is_refused():
    with pytest.raises(TypeError, match=r"must return float64 of shape \(40, 30\)"):
        ow.op(lambda x: outside(lambda x: x[:1], x) + 1)(X)


def test_a_large_product_of_truths_is_exact():
    a, b = (np.random.default_rng(0).random(shape) < 0.1 for shape in ((40, 70), (70, 50)))
    found = ow.matmul(a, b)
    assert found.dtype == bool and np.array_equal(found, a @ b)


def test_an_op_without_operands_does_not_return_a_temporary():
    result = ow.op(lambda: ow.matmul(*[ow.full((32, 32), 2.0)] * 2) + 1)()
    np.testing.assert_array_equal(result, np.full((32, 32), 129.0))


def test_a_repeated_product_keeps_the_layout_that_later_stages_expect():
    a, b = np.random.default_rng(0).integers(9, size=(2, 3, 4, 20, 20)).astype(float).transpose(0, 2, 1, 4, 3)
    shifted = ow.op(lambda a, b: a @ b + 1)
    for _ in range(3):
        np.testing.assert_array_equal(shifted(a, b), a @ b + 1)
        np.testing.assert_array_equal(ow.matmul(b[0, 0], a[0, 0]), b[0, 0] @ a[0, 0])


def test_a_transposed_operand_of_a_product_is_not_copied():
    a, b = np.random.default_rng(0).random((2, 2, 30, 30))
    for function in (lambda a, b: a @ b.mT, lambda a, b: a.mT @ b, lambda a, b: a[0].T @ b[0].T):
        np.testing.assert_allclose(ow.op(function)(a, b), function(a, b), rtol=1e-13)
    assert "store" not in ow.explain(lambda a, b: a.mT @ b.mT, a, b)
