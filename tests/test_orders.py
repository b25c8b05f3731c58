"""The order in which einsum and multi_dot multiply several arrays."""

import numpy as np
import pytest
import torch

import opwright as ow
from opwright.dispatch.entry import forget_plans
from opwright.dispatch.planner import Planner
from opwright.ops import contraction

CHAIN = "ij,jk,kl->il"
FROM_THE_LEFT, FROM_THE_RIGHT = [40 * 3 * 50, 40 * 50 * 2], [3 * 50 * 2, 40 * 3 * 2]


def arrays(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape) for shape in shapes]


@pytest.fixture
def terms(monkeypatch):
    """How many each product of two arrays has."""
    counts, product = [], contraction.summed_product

    def counted(a, b, summed):
        counts.append((a * b).size)
        return product(a, b, summed)

    monkeypatch.setattr(contraction, "summed_product", counted)
    forget_plans()
    return counts


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b, c: a @ b @ c, FROM_THE_LEFT),
        (lambda *x: np.einsum(CHAIN, *x), FROM_THE_LEFT),
        (lambda *x: np.einsum(CHAIN, *x, optimize=["einsum_path", (0, 1), (0, 1)]), FROM_THE_LEFT),
        (lambda *x: np.einsum(CHAIN, *x, optimize=["einsum_path", (0, 1, 2)]), FROM_THE_LEFT),
        (lambda *x: np.einsum(CHAIN, *x, optimize=["einsum_path", (2, 1), (0, 1)]), FROM_THE_RIGHT),
        (lambda *x: np.einsum(CHAIN, *x, optimize=True), FROM_THE_RIGHT),
        (lambda *x: np.einsum(CHAIN, *x, optimize="greedy"), FROM_THE_RIGHT),
        (lambda *x: np.einsum(CHAIN, *x, optimize="optimal"), FROM_THE_RIGHT),
        (lambda *x: np.einsum(CHAIN, *x, optimize=("greedy", 1000)), FROM_THE_RIGHT),
        (lambda *x: ow.einsum(CHAIN, *x), FROM_THE_RIGHT),
        (lambda *x: np.linalg.multi_dot(x), FROM_THE_RIGHT),
    ],
)
def test_a_cheap_order_is_chosen_only_where_it_is_asked_for(function, expected, terms):
    a, b, c = arrays((40, 3), (3, 50), (50, 2))
    np.testing.assert_allclose(ow.op(function)(a, b, c), a @ b @ c, 1e-12, 1e-12)
    assert terms[:2] == expected


@pytest.mark.parametrize("has_path", [False, True])
def test_pytorch_s_orders(has_path, terms):
    a, b, c = map(torch.from_numpy, arrays((40, 3), (3, 50), (50, 2)))
    torch.testing.assert_close(ow.op(lambda *x: torch.linalg.multi_dot(x))(a, b, c), a @ b @ c)
    path = [1, 2, 0, 1] if has_path else None
    torch.testing.assert_close(ow.op(lambda *x: torch.ops.aten.einsum(CHAIN, x, path=path))(a, b, c), a @ b @ c)
    assert (terms[:2], terms[-2:]) == (FROM_THE_RIGHT, FROM_THE_RIGHT if has_path else FROM_THE_LEFT)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ea,fb,abcd,gc,hd->efgh", [(3, 4), (3, 4), (4, 4, 4, 4), (3, 4), (3, 4)]),
        ("...i,ij,...j->...", [(5, 1, 3), (3, 4), (2, 4)]),
        ("ii,ij,j,->", [(3, 3), (3, 4), (1,), ()]),
        ("ab,bc,cd,de,ef,fg,g", [(2, 3), (3, 4), (4, 2), (2, 5), (5, 3), (3, 2), (2,)]),
        ("ij,jk,kl", [(2, 0), (0, 3), (3, 4)]),
    ],
)
def test_an_order_changes_no_value_or_gradient(subscripts, shapes):
    given = arrays(*shapes)
    found, pullback = ow.vjp(lambda *x: ow.einsum(subscripts, *x), *given)
    with torch.backends.opt_einsum.flags(enabled=False):  # It fails on empty arrays.
        expected, theirs = torch.func.vjp(lambda *x: torch.einsum(subscripts, *x), *map(torch.from_numpy, given))
    for ours, wanted in zip((found, *pullback(found)), (expected, *theirs(expected)), strict=True):
        np.testing.assert_allclose(ours, wanted, 1e-10, 1e-10)


def test_an_axis_of_one_operand_is_summed_first(terms):
    a, b = arrays((6, 5, 4), (4, 3, 7))
    np.testing.assert_allclose(ow.einsum("xij,jky->ik", a, b), a.sum(0) @ b.sum(2))
    assert terms == [5 * 4 * 3]
    assert ow.einsum("i,j->j", np.ones(0), np.array([np.inf, 1])).tolist() == [0, 0]


def test_the_order_does_not_depend_on_earlier_sizes(monkeypatch):
    """The cheaper order changes where `rows` passes 70."""
    a, b, c = arrays((200, 20), (20, 20), (20, 70))
    sizes, plans, prepare = [*range(40, 100, 3)], [], Planner.prepare
    monkeypatch.setattr(Planner, "prepare", lambda *args: plans.append(args) or prepare(*args))
    forget_plans()
    found = [ow.einsum(CHAIN, a[:rows], b, c) for rows in sizes]
    assert len(plans) < len(sizes) / 2
    for rows, result in zip(sizes, found, strict=True):
        forget_plans()
        assert ow.einsum(CHAIN, a[:rows], b, c).tobytes() == result.tobytes()
