"""NumPy code that writes gives what the undecorated function gives, and leaves the same in its arguments."""

import os
import textwrap

import aliased_programs
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright.dispatch.call import BoundCall
from opwright.ir.kinds import Scatter
from opwright.ir.node import walk
from opwright.ir.refusals import TraceError

PROGRAMS = 400 if os.environ.get("OPWRIGHT_TEST_FULL") else 6
TABLE = np.arange(12.0).reshape(3, 4)


def arguments():
    random = np.random.default_rng(0)
    return [random.normal(size=(3, 4)), random.normal(size=4), np.array([2, -1, 0, 2]), 1, 0.5]


def program(body):
    space = {"np": np, "ow": ow, "TABLE": TABLE, "__name__": "program"}
    exec(f"def program(x, v, index, i, p):\n{textwrap.indent(body, '    ')}", space)
    return space["program"]


def assert_same_outcome(function, make=arguments):
    outcomes = []
    for each in function, ow.op(function):
        given = make()
        results = each(*given)
        outcomes.append([*(() if results is None else results if type(results) is tuple else [results]), *given])
    for wanted, found in zip(*outcomes, strict=True):
        assert_allclose(np.asarray(found), np.asarray(wanted), atol=1e-12, strict=True)


def scatters(function, monkeypatch):
    found, plan = [], BoundCall.plan
    monkeypatch.setattr(BoundCall, "plan", lambda *args, **k: found.append(args[1]) or plan(*args, **k))
    ow.op(function)(*arguments())
    return sum(isinstance(node, Scatter) for node in walk(found[0].computed))


@pytest.mark.parametrize(
    "body",
    [
        "x[index] = v; x[:, index] += 1; x[TABLE > 8] = [1, 2, 3]; x[None, 0] = v[None, None]",
        "x[0], x[1] = x[1], x[0]; v[0], v[1] = v[1], v[0]; v[1:] = v[:-1]",
        "index[0] = 1.7; index[1] = v[0] * 9; index[2:] = i, p",
        "np.add.at(v, index, p); np.maximum.at(x, (index, index), v); np.subtract.at(x, 1, v)",
        "np.put(x, index[:2], v[:1]); np.putmask(x, x > 1, v); v.put([5], 3, mode='wrap'); x.T.flat[1::5] = v",
        "np.put_along_axis(x, x.argmax(1)[:, None], 0, 1); np.copyto(x, v, where=x < 0); np.fill_diagonal(x, v)",
        "z = x + 1j; real = z.real; z.real = v; z.imag[0] *= 3; return z, real",
        "element = x[0, 0]; view = x[0, 0, ...]; view += 1; return element, view",
        "for row in x: row -= row.mean()",
        "y = x.T * 2; y.reshape(-1)[0] = 9; y.T.ravel()[1] = 9; x[:, ::2].reshape(-1)[0] = 9; v[::2].ravel()[0] = 9",
        "y = x * 2; y.shape = -1; y[5] = 0; np.einsum('ii->i', x[:, :3])[:] = 0; return y",
        "m = x > 0; x[m] = x[m] ** 2 + np.exp(x[x > 0]); x[:, v > 0] *= p; x[x[:, 0] < 0, 1] = 7",
        "m = x[:, 0] > 0; x[m] = np.where(x[m] > 0, v, x[m] / x[m][:, :1])",
        "index[index >= 0] = 2 ** index[index >= 0]",
        "s = x[x > 0]; return s.mean(), s.max(), s.std(ddof=1), s @ s, x[x[:, 0] > 0].sum(0), index[index > 0].mean()",
        "a = np.zeros(4); b = a[1:]; b[0] = 2; a[0] = v[0]; b[1:] += v[:2]; return a, b",
        "a = np.ones(24) * 2; b = a.reshape(4, 6).T; a.shape = 2, 12; b[:3] = x; return a, b",
        "a = np.array([[1.0, 0.0], [0.0, 1.0]]); a[0, 1] = p; return a @ np.array([[v[0], v[1]], [1, p]])",
        "a, b = np.mgrid[0:3, 0:4]; a[i] = index; c = np.fromfunction(np.add, (3, 4)); c += x; return a, b, c",
        "a = np.ndarray(4, np.float32); np.sin(v, out=a); return a, np.linspace(p, v[0], 4), np.full(2, v[0])",
        "np.asarray(x)[0] = 1; np.array(x)[1] = 2; np.ascontiguousarray(x.T)[2] = 3",
    ],
)
def test_an_idiom(body):
    assert_same_outcome(program(body))


@pytest.mark.parametrize(
    "body",
    [
        "x[0] = x",
        "x[3] = 1",
        "x[index + 2] = 1",
        "x[0, 0] = v",
        "x[0, 0][...] = 1",
        "x[v > 0] = 0",
        "v[0] = 1j",
        "v.imag = 1",
        "index += 0.5",
        "index[0] = np.nan",
        "index.astype(np.int8)[0] = 300",
        "np.copyto(index, v)",
        "np.broadcast_to(v, (2, 4))[0] = 1",
        "np.diagonal(x)[1:] += 1",
        "return x[x > 9].max()",
    ],
)
def test_a_mistake_raises_numpys_kind_of_error(body):
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError)) as wanted:
        program(body)(*arguments())
    with pytest.raises(wanted.type) as found:
        ow.op(program(body))(*arguments())
    assert found.type is not TraceError


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return x[x > 0]", "shape depends on the data"),
        ("return len(x[x > 0])", "shape depends on the data"),
        ("x[x > 0] = x[x >= 0]", "different masks"),
        ("v[v > 0] = np.ones(3)", "an element for each selected one"),
        ("s = x[x[:, 0] > 0]; part = s[:, 0]; part += 1; return s.sum()", "shape depends on the data"),
        ("s = x[x[:, 0] > 0]; part = s[:, 0]; s += 1; return part.sum()", "shape depends on the data"),
        ("y = x[:, index]; y.reshape(-1)[0] = 1; return y", "may share its memory"),
        ("a = np.zeros(4); kept = np.asmatrix(a); a[0] = v[0]; return kept.sum()", "other code has a view"),
        ("np.random.default_rng(0).random(4)[0] = v[0]", "into a concrete array"),
        ("np.random.default_rng(0).random(4)[1:] = v[1:]", "into a concrete array"),
        ("np.random.default_rng(0).random(4)[index] = 0", "into a concrete array"),
        ("y = x * 2; return ow.vmap(lambda row: y.__iadd__(row))(x)", "from outside"),
    ],
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_refusal(body, words):
    with pytest.raises(TraceError, match=words):
        ow.op(program(body))(*arguments())


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("x[:] = v; x.T[...] += 1; x.reshape(-1)[::-1] *= 2", 0),
        ("x[x > 0] = 0; x[TABLE > 3] = p; x[x < 0] += 1", 0),
        ("x[1:, ::2] += 1", 1),
        ("x[i] += v", 1),
        ("x.T[1:][i][index[:2]] += 1", 1),
    ],
)
def test_how_many_scatters_a_write_takes(body, count, monkeypatch):
    assert scatters(program(body), monkeypatch) == count


def test_an_argument_that_is_returned_is_the_callers_array():
    x, *others = arguments()
    same, other = ow.op(program("y = x * 2; x[:] = y; return x, y"))(x, *others)
    assert same is x
    assert not np.shares_memory(other, x)


@ow.op
def _doubled_tail(a, b):
    a *= 2
    b += 1
    return a[1:]


def test_a_nested_op_has_the_callers_memory():
    def function(x, v, double=_doubled_tail):
        made = np.ones(4)
        double(x[0], x.T[1])[0] = 9
        double(made, v)[1] = v[0]
        return made

    found, wanted = arguments()[:2], arguments()[:2]
    assert_allclose(ow.op(function)(*found), function(*wanted, _doubled_tail.__wrapped__))
    assert_allclose(found[0], wanted[0])
    assert_allclose(found[1], wanted[1])


def test_arrays_in_containers_are_written():
    def step(state, gradients):
        for weight, gradient in zip(state["weights"], gradients, strict=True):
            weight -= gradient

    state = {"weights": [np.ones(2), np.zeros(3)]}
    ow.op(step)(state, (np.ones(2), np.ones(3)))
    assert_array_equal(np.concatenate(state["weights"]), [0, 0, -1, -1, -1])


def test_a_transform_writes_to_a_private_copy():
    def function(x):
        x[0] = x[1] * x[2]
        return x.sum()

    x = np.array([1.0, 2.0, 3.0])
    assert_array_equal(ow.grad(function)(x), [0, 4, 3])
    assert_array_equal(ow.vjp(ow.op(function), x)[1](1.0)[0], [0, 4, 3])
    assert ow.jvp(function, (x,), (x,))[1] == 17
    assert ow.vmap(function)(x[None]) == 11
    assert ow.op(lambda y: ow.grad(function)(y).sum() + y[0])(x) == 8
    assert_array_equal(x, [1, 2, 3])


def test_an_unselected_element_adds_nothing_to_a_gradient():
    def function(x, w):
        x[x > 0] = w * x[x > 0] ** -1.5
        return x.sum() + (w * np.log(x[x > 0])).mean()

    slopes, slope = ow.grad(function, (0, 1))(np.array([0.0, -1.0, 1.0]), np.array(1.0))
    assert_allclose(slopes, [1, 1, -3])
    assert_allclose(slope, 2)


@pytest.mark.parametrize("seed", range(PROGRAMS))
@pytest.mark.sampled(2)
def test_a_random_program(seed):
    drawn = aliased_programs.Program(seed, 9)
    try:
        assert_same_outcome(drawn.function, lambda: aliased_programs.arguments(seed))
    except TraceError as error:
        assert "may share its memory" in str(error), drawn.source


@pytest.mark.parametrize("seed", range(PROGRAMS, PROGRAMS + PROGRAMS // 3))
def test_the_gradient_of_a_random_program(seed):
    function = aliased_programs.Program(seed, 9).function
    directions = [np.random.default_rng(seed).normal(size=shape) for shape in aliased_programs.SHAPES.values()]

    def loss(*given):
        return sum(np.sin(result).sum() for result in function(*given))

    def moved(step):
        given = aliased_programs.arguments(seed)
        for array, direction in zip(given, directions, strict=False):
            array += step * direction
        return loss(*given)

    try:
        gradients = ow.grad(loss, (0, 1, 2))(*aliased_programs.arguments(seed))
    except TraceError as error:
        assert "may share its memory" in str(error)
        return
    slope = sum(map(np.vdot, gradients, directions))
    assert_allclose(slope, (moved(1e-6) - moved(-1e-6)) / 2e-6, rtol=1e-4, atol=1e-5)


def test_jaxs_updates():
    def function(x, index):
        return x.at[0].set(x[1]).at[index, 1].add(2).at[:, ::2].max(5)

    given = jnp.arange(12.0).reshape(3, 4), jnp.array([2, 2])
    assert_array_equal(ow.op(function)(*given), function(*given), strict=True)


def test_a_computed_integer_must_fit_the_array():
    @ow.op
    def store(x, n):
        x[0] = n + 30

    x = np.zeros(2, np.int8)
    store(x, 97)
    with pytest.raises(OverflowError, match="int8 cannot hold"):
        store(x, 98)
    assert x.tolist() == [127, 0]
