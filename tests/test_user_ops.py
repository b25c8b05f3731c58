"""@ow.op: arguments, errors, caches and pickling."""

import collections
import functools
import gc
import inspect
import math
import pickle
import subprocess
import sys
import weakref
from typing import NamedTuple

import cloudpickle
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright.backends import loaded

X = np.linspace(0.5, 2, 20)


@ow.op
def soft_min_distance(x, y, eps, *, axis=1):
    """The docstring."""
    cost = ((x[:, None, :] - y[None, :, :]) ** 2).sum(-1)
    return -eps * ow.logsumexp(-cost / eps, axis=axis)


def clouds(n, m):
    random = np.random.default_rng(n)
    return random.standard_normal((n, 3)), random.standard_normal((m, 3))


@pytest.fixture
def compiled():
    """How many kernels have been compiled or read from the disk."""
    return lambda: loaded.loads


@pytest.mark.parametrize("axis", [0, 1])
def test_pairwise_op_is_one_kernel(axis):
    x, y = clouds(150, 170)
    expected = -0.3 * scipy.special.logsumexp(-((x[:, None] - y) ** 2).sum(-1) / 0.3, axis=axis)
    assert_allclose(soft_min_distance(x, y, 0.3, axis=axis), expected, rtol=1e-12, atol=1e-14)
    assert_allclose(soft_min_distance(x, eps=0.3, axis=axis, y=y), expected, rtol=1e-12, atol=1e-14)
    text = ow.explain(soft_min_distance, x, y, 0.3, axis=axis)
    assert text.count("reduce logsumexp over") == 1
    assert "square" in text and "backend: cpu" in text and "bytes allocated" in text


def test_explain_shows_code_and_runs_nothing():
    text = ow.explain(ow.take, X, np.array([99]), 0, code=True)
    assert "ret" in text and "= load" in text
    assert "ret" not in ow.explain(ow.exp, X).split()
    assert "kernels: 1" in ow.explain(ow.grad(lambda x: ow.sin(x).sum()), X)


def test_a_users_op_has_the_kernels_of_the_built_in_one():
    x = np.ones((40, 50), np.float32)
    theirs = ow.explain(ow.logsumexp, x, 1, code=True).partition("\n")[2]
    assert ow.explain(ow.op(lambda x: ow.logsumexp(x, 1)), x, code=True).partition("\n")[2] == theirs


def test_new_sizes_and_numbers_compile_nothing(compiled):
    both = ow.value_and_grad(ow.op(lambda x, y, eps: soft_min_distance(x, y, eps).mean()), (0, 1, 2))
    both(*clouds(100, 120), 0.5)
    before = compiled()
    for n, m, eps in [(17, 19, 0.1), (33, 2000, 7.25), (1500, 40, 1.0), (700, 701, 3.0)]:
        both(*clouds(n, m), eps)
    assert compiled() == before


@pytest.mark.parametrize("row", [8, 50])
def test_a_new_number_of_indices_compiles_nothing(compiled, row):
    table = np.ones((row, 100), np.int16).T  # which is copied first if enough of its rows are taken
    ow.take(table, np.zeros(20, int), 0)
    before = compiled()
    assert ow.take(table, np.zeros(300, int), 0).sum() == 300 * row
    assert compiled() == before


def test_a_registered_elementwise_kernel_is_traced_once_for_each_shape(monkeypatch):
    traces, record = [], ow.dispatch.call.BoundCall.record
    monkeypatch.setattr(ow.dispatch.overrides, "kernels", {})
    monkeypatch.setattr(ow.dispatch.call.BoundCall, "record", lambda *args: traces.append(1) or record(*args))
    ow.register_kernel("tan", backend="cpu")(lambda x: x + 1)
    try:
        counts = []
        for _ in range(3):
            assert [ow.tan(np.ones(n)).sum() for n in (5, 7)] == [10, 14]
            counts.append(len(traces))
        assert len(set(counts)) == 1
    finally:
        ow.dispatch.entry.forget_plans()


def test_an_op_is_traced_once(monkeypatch):
    traces = []
    monkeypatch.setitem(ow.ir.node.OPS, "multiply", lambda a, b: traces.append(1) or ow.multiply(a, b))
    scaled = ow.op(lambda tree, factor: tree["x"] * factor)
    for factor in (0.3, 0.7, 1.9):
        assert_array_equal(scaled({"x": X}, factor), X * factor)
    assert len(traces) == 1


class Pair(NamedTuple):
    first: object
    second: object


def test_trees_of_arguments_and_results():
    @ow.op
    def f(tree, pair, nothing=None):
        return {"sum": tree["a"] + tree["b"][0] * tree["b"][1], "pair": Pair(pair.second, [pair.first * 2, None])}

    for shift in range(3):
        result = f(collections.OrderedDict(b=[X, 3.0], a=X + shift), Pair(X, X.astype(np.float32)))
        assert_allclose(result["sum"], 4 * X + shift)
        assert type(result["pair"]) is Pair and result["pair"].first.dtype == np.float32
        assert_array_equal(result["pair"].second[0], 2 * X)
        assert result["pair"].second[1] is None
    assert_allclose(f({"a": 1.0, "b": ([1.0, 2.0], X[:2])}, Pair(1, 2))["sum"], 1 + X[:2] * [1, 2])


def test_results_are_new_arrays():
    first, second = ow.op(lambda x: (x, x))(X)
    assert not np.shares_memory(first, X) and not np.shares_memory(first, second)


def test_attributes_of_every_kind():
    @ow.op
    def f(x, *, how, factor=1):
        return how(x) * factor if callable(how) else {"double": x * 2, "half": x / 2}[how] * factor

    assert_allclose(f(X, how="double"), 2 * X)
    assert_allclose(f(X, how="half", factor=3), 1.5 * X)
    assert_allclose(f(X, how=ow.exp), np.exp(X))
    whole = np.arange(3)
    assert [f(whole, how="double", factor=n).dtype.kind for n in (1, 1.0, 1)] == ["i", "f", "i"]
    factor = np.ones(20)
    f(X, how="double", factor=factor)
    factor *= 5
    assert_allclose(f(X, how="double", factor=factor), 10 * X)


def test_integers_can_set_shapes_and_loops():
    @ow.op
    def f(x, n):
        for _ in range(n):
            x = x * 2
        return x[: 2 * n - 1]

    for n in (2, 3, 2):
        assert_array_equal(f(X, n), X[: 2 * n - 1] * 2**n)


def test_out_and_a_parameter_called_out():
    out = np.ones(20)
    assert ow.op(lambda x: x[::-1] * 2)(out, out=out, accumulate=True) is out
    assert_array_equal(out, 3)
    product = ow.op(lambda x, out: (x * out).sum())
    assert product(X, out=out) == pytest.approx(3 * X.sum())
    assert_array_equal(ow.grad(product)(X, out=out), out)


def test_half_types_round_only_in_results_and_astype():
    x = np.full(20, 256, ml_dtypes.bfloat16)
    assert_array_equal(ow.op(lambda x: x + 1 - x)(x), 1)
    assert_array_equal(ow.op(lambda x: (x + 1).astype(x.dtype) - x)(x), 0)


def test_repeated_calls_tell_structures_apart():
    pair = collections.namedtuple("pair", "a b")
    f = ow.op(lambda p: p["a"] - 2 * p["b"] if isinstance(p, dict) else p[0] - 3 * p[1])
    for _ in range(3):
        assert_array_equal(f({"a": X, "b": 2 * X}), X - 2 * (2 * X))
        assert_array_equal(f({"b": X, "a": 2 * X}), 0 * X)
        assert_array_equal(f({"a": [1.0], "b": X}), 1 - 2 * X)
        assert_array_equal(f({"a": X, "b": 1.0}), X - 2)
        for kind in (tuple, list, pair._make):
            assert_array_equal(f(kind([X, X])), X - 3 * X)
        assert f([1.0, 2.0]) == -5


@pytest.mark.parametrize("inner", [ow.op(lambda x: x * x), ow.square])
def test_a_decorator_around_an_op_has_its_own_derivative(inner):
    @functools.wraps(inner)
    def outer(x):
        return 5 * inner(x)

    assert ow.grad(inner)(3.0) == ow.vjp(inner, 3.0)[1](1.0)[0] == 6
    assert ow.grad(outer)(3.0) == ow.vjp(outer, 3.0)[1](1.0)[0] == 30


def test_an_op_of_concrete_arrays_stays_concrete_in_a_trace():
    total = ow.op(lambda x: x.sum())
    assert ow.grad(lambda x: x * float(total(X)))(1.0) == pytest.approx(X.sum())


def _add_to_concrete(x):
    total = np.random.default_rng(0).random(20)
    total += x


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "ow.where"),
        (lambda x: x[x > 1], "ow.where"),
        (lambda x: np.asarray_chkfinite(x), "use it as it is"),
        (lambda x: np.array([1, 2])[x.astype(int)], "ow.take"),
        (lambda x: scipy.special.zeta(x), "ow.external"),
        (lambda x: math.log(x[0]), "ow.log"),
        (lambda x: x[0].item(), "outside"),
        (lambda x: np.partition(x, 1), "np.partition"),
        (lambda x: np.where(x > 1), "ow.where"),
        (lambda x: np.multiply.at(x * 2, [0], 1), "add, subtract"),
        (_add_to_concrete, "np.array(a)"),
    ],
)
def test_what_cannot_be_traced_names_the_line_and_the_remedy(function, advice):
    with pytest.raises(TypeError, match="cannot be traced") as caught:
        ow.op(function)(X)
    last_line = inspect.getsourcelines(function)[1] + len(inspect.getsourcelines(function)[0]) - 1
    assert advice in str(caught.value)
    assert f"{__file__}:{last_line}:" in str(caught.value)


def test_a_temporary_can_be_updated_in_place():
    def f(x):
        y = x * 2
        same = y
        y += 1
        y *= x
        np.exp(-y, out=y)
        return same

    assert_allclose(ow.op(f)(X), f(X), rtol=1e-14)


def test_ops_look_like_their_functions_and_pickle():
    assert soft_min_distance.__doc__ == "The docstring."
    assert str(inspect.signature(soft_min_distance)) == "(x, y, eps, *, axis=1)"
    assert pickle.loads(pickle.dumps(soft_min_distance)) is soft_min_distance


def test_cloudpickle_carries_ops_with_their_rules_to_another_process():
    factor = 3.0
    f = ow.op(lambda x: (x * factor).sum())
    f.vjp(lambda primals, result, cotangent: cotangent * 7)
    functions = f, ow.grad(f)
    assert [function(2.0) for function in functions] == [6, 7]
    script = "import pickle, sys; print(*[f(2.0) for f in pickle.load(sys.stdin.buffer)])"
    done = subprocess.run([sys.executable, "-c", script], input=cloudpickle.dumps(functions), capture_output=True)
    assert done.stdout.split() == [b"6.0", b"7.0"], done.stderr.decode()


def test_caches_are_bounded():
    f = ow.op(lambda x, *, n: x + n)

    def objects_after(numbers):
        for n in numbers:
            f(X, n=n + 0.25)
            ow.grad(lambda x: (x * x * (n + 0.25)).sum())(X)  # noqa: B023
        gc.collect()
        return sum(type(thing).__name__ in ("CpuPlan", "Node", "Nest") for thing in gc.get_objects())

    assert objects_after(range(300)) >= objects_after(range(300, 400))


def test_nothing_keeps_arguments_captured_arrays_or_ops_alive():
    def use():
        x, captured = X.copy(), X.copy()
        f = ow.op(lambda x: (x * captured).sum())
        for _ in range(3):
            f(x), ow.grad(f)(x), ow.vjp(f, x)[1](1.0)
        return [weakref.ref(thing) for thing in (x, captured, f)]

    references = use()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_keyword_whose_name_was_built_at_run_time():
    ow.op(lambda x, **options: x)(X, **{"".join(["shi", "ft"]): 7})
    assert_array_equal(ow.op(lambda x, *, shift: x + shift)(X, shift=7), X + 7)
