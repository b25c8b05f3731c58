"""grad, vjp and jvp; users' rules; and long loops."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright.backends import loaded

RANDOM = np.random.default_rng(0)
X, W = RANDOM.uniform(0.5, 1.5, (2, 20))
A, B = RANDOM.standard_normal((20, 18)) / 4, RANDOM.standard_normal((18, 19)) / 4
INDEX = RANDOM.integers(0, 20, 30)


def slope(f, x, direction, step=1e-6):
    return (f(x + step * direction) - f(x - step * direction)) / (2 * step)


def test_argnums_trees_and_aux():
    def f(parameters, n, x):
        return (parameters["w"] * x).sum() * n + parameters["b"][0] ** 2, {"twice": 2 * x, "label": "text"}

    parameters = {"w": W, "b": (3.0, np.float32(1))}
    for function in (f, ow.op(f)):
        (value, aux), (by_x, by_tree) = ow.value_and_grad(function, (-1, 0), has_aux=True)(parameters, 2, X)
        assert value == pytest.approx(2 * W @ X + 9) and aux["label"] == "text"
        assert_allclose([by_x, by_tree["w"], aux["twice"]], [2 * W, 2 * X, 2 * X])
        assert by_tree["b"] == (6, 0) and by_tree["b"][1].dtype == np.float32
        assert_allclose(ow.grad(function, 2, has_aux=True)(parameters, n=2, x=X)[0], 2 * W)


def test_one_array_passed_twice_has_two_gradients():
    assert_allclose(ow.grad(lambda a, b: (a * b * b).sum(), (0, 1))(X, X), [X * X, 2 * X * X])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ow.grad(ow.sum)(INDEX), TypeError, "argument 0 is int64"),
        (lambda: ow.grad(lambda n: n * 2.0)(3), TypeError, "argument 0 is int64"),
        (lambda: ow.grad(ow.exp)(X), TypeError, "floating scalar"),
        (lambda: ow.grad(lambda x: (x.sum(), x))(X), TypeError, "floating scalar"),
        (lambda: ow.grad(ow.sum, 1)(X), TypeError, "argnums is 1"),
        (lambda: ow.grad(ow.sum, has_aux=True)(X), TypeError, "value, aux"),
        (lambda: ow.grad(X), TypeError, "must be a function"),
        (lambda: ow.vjp(ow.exp, X)[1](X[:3]), ValueError, "cotangent has shape"),
        (lambda: ow.vjp(lambda x: (x, x), X)[1](X), TypeError, "must be a tuple"),
        (lambda: ow.jvp(ow.exp, X, X), TypeError, "must be tuples"),
        (lambda: ow.jvp(ow.exp, (X,), (X[:3],)), ValueError, "tangent has shape"),
    ],
)
def test_bad_requests(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_vjp_gives_none_for_what_is_not_floating():
    y, pullback = ow.vjp(lambda x, index, n: {"y": x[index] * n, "index": index + 1}, X, INDEX, 2)
    assert_array_equal(y["y"], 2 * X[INDEX])
    for factor in (1, 3):
        by_x, by_index, by_n = pullback({"y": np.full(30, factor), "index": None})
        assert_array_equal(by_x, 2 * factor * np.bincount(INDEX, minlength=20))
        assert by_index is None and by_n is None


def test_a_result_that_the_pullback_needs_is_read_only():
    assert not ow.vjp(ow.exp, X)[0].flags.writeable
    assert ow.vjp(ow.sin, X)[0].flags.writeable


def test_jvp():
    assert_allclose(ow.jvp(ow.sin, (X,), (W,))[1], np.cos(X) * W)
    assert_allclose(ow.jvp(ow.sum, (A, 0), (2 * A, None))[1], 2 * A.sum(0))
    f = ow.op(lambda tree, y=1.0, z=1.0: (tree["x"] * y * z, tree["x"] > 1))
    assert_allclose(ow.jvp(f, ({"x": X}, W), ({"x": None}, W))[1][0], X * W)
    assert_allclose(ow.jvp(f, ({"x": X},), ({"x": W},), z=3.0)[1][0], 3 * W)
    assert ow.jvp(f, ({"x": X},), ({"x": W},))[1][1] is None


def test_stop_gradient():
    assert_allclose(ow.grad(lambda x: (x * ow.stop_gradient([x, {"a": x}])[1]["a"]).sum())(X), X)


SCALARS = {
    "elementwise": lambda x: (ow.tanh(x) * ow.log(x) / (1 + x**3)).sum(),
    "logsumexp": lambda x: ow.logsumexp(x[:, None] * x, axis=1).mean(),
    "softmax": lambda x: (ow.softmax(x * x) * W).sum() + ow.log_softmax(x)[3],
    "reductions": lambda x: x.prod() * x.var() + ow.norm(x) * x.max(),
    "gather and scatter": lambda x: (ow.scatter_reduce(x, INDEX[::-1], x[INDEX] ** 2) ** 2).sum(),
    "join": lambda x: (np.concatenate([x[:5] ** 2, np.sin(x)]) ** 3).sum(),
    "matrix product": lambda x: np.tanh((x[:, None] * A) @ (B * x[0])).sum(),
}


@pytest.mark.parametrize("name", SCALARS)
@pytest.mark.sampled(3)
def test_nested_derivatives_agree_with_finite_differences(name):
    f = ow.op(SCALARS[name])
    gradient = ow.grad(f)
    assert gradient(X) @ W == pytest.approx(slope(f, X, W), rel=1e-6)
    second = ow.grad(ow.op(lambda x: (gradient(x) * W).sum()))
    assert_allclose(second(X), slope(gradient, X, W), rtol=1e-5, atol=1e-7)
    assert_allclose(ow.jvp(gradient, (X,), (W,))[1], second(X), rtol=1e-10, atol=1e-12)
    if name in ("elementwise", "softmax", "gather and scatter"):
        third = ow.grad(lambda x: ow.jvp(lambda y: (gradient(y) * W).sum(), (x,), (W,))[1])
        assert_allclose(third(X), slope(second, X, W), rtol=1e-5, atol=1e-7)


def test_high_orders_and_nested_closures():
    f = ow.sin
    for _ in range(5):
        f = ow.grad(f)
    assert f(0.3) == pytest.approx(np.cos(0.3))
    assert ow.grad(lambda x: x * ow.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert ow.grad(lambda x: ow.grad(lambda y: x * y * y)(x))(3.0) == 12


@pytest.mark.parametrize("name", ["logsumexp", "gather and scatter", "matrix product"])
def test_a_concrete_pullback_can_be_differentiated(name):
    def f(x):
        return x[:, None] * SCALARS[name](x) + x

    _, pullback = ow.vjp(f, X)
    expected = slope(ow.op(f), X, W)
    ones = np.ones((20, 20))
    assert_allclose(ow.grad(lambda ct: (pullback(ct)[0] * W).sum())(ones), expected, rtol=1e-6)
    assert_allclose(ow.jvp(pullback, (ones,), (2 * ones,))[1][0], 2 * pullback(ones)[0], rtol=1e-12)


def test_the_unselected_side_of_a_where_adds_exactly_zero():
    x = np.array([-1.0, 0.0, 4.0] * 7)
    assert_array_equal(ow.grad(lambda x: ow.where(x > 0, ow.sqrt(x) * 2, x).sum())(x), [1, 1, 0.5] * 7)
    rows = ow.grad(lambda x: ow.where(x > 0, ow.logsumexp(ow.log(x)[:, None] + W, axis=1), 0).sum())(x)
    assert_allclose(rows, [0, 0, 0.25] * 7)
    assert np.isnan(ow.grad(lambda x: (ow.sqrt(x) * (x > 0)).sum())(x)[1])


def test_rows_left_out_of_a_matrix_product_add_exactly_zero():
    used = np.arange(20)[:, None] % 3 > 0
    gradient = ow.grad(lambda a, b: ow.where(used, np.sin(np.sqrt(a) @ b), 0).sum(), (0, 1))
    for found, expected in zip(gradient(np.where(used, A * A, np.nan), B), gradient(A * A, B), strict=True):
        assert_array_equal(found, expected)
    assert_allclose(expected, abs(A).T @ (used * np.cos(abs(A) @ B)), rtol=1e-12)


@pytest.mark.parametrize("direction", ["jvp", "vjp"])
def test_one_rule_serves_both_directions_and_higher_orders(direction):
    @ow.op
    def f(x, index, factor=2.0, *, power):
        return ow.stop_gradient(factor * x[index] ** power)

    def forward(primals, tangents, result, *, power):
        x, index, factor = primals
        return result * (
            power * tangents[0][index] / x[index] + (tangents[2] / factor if tangents[2] is not None else 0)
        )

    def backward(primals, result, cotangent, *, power):
        x, index, factor = primals
        by_x = ow.scatter_reduce(ow.zeros_like(x), index, cotangent * result * power / x[index])
        return by_x, None, (cotangent * result).sum() / factor

    def loss(x, factor):
        return f(x, INDEX, factor, power=3).sum()

    assert_array_equal(ow.vjp(f, X, INDEX, power=3)[1](1.0)[0], 0)
    getattr(f, direction)(forward if direction == "jvp" else backward)
    counts = np.bincount(INDEX, minlength=20)
    assert_allclose(ow.vjp(f, X, INDEX, power=3)[1](1.0)[0], 6 * X**2 * counts)
    assert ow.grad(loss, 1)(X, 2.0) == pytest.approx(counts @ X**3)
    assert ow.jvp(loss, (X, 2.0), (W, None))[1] == pytest.approx(6 * X**2 * counts @ W)
    assert_allclose(ow.grad(lambda x: ow.grad(loss)(x, 2.0).sum())(X), 12 * X * counts)


def test_rules_with_several_results_and_bad_rules():
    f = ow.op(lambda x: (ow.floor(x), ow.floor(-x)))
    f.vjp(lambda primals, result, cotangent: cotangent[0] - 2 * cotangent[1])
    assert_allclose(ow.vjp(f, X)[1]((X, W))[0], X - 2 * W)
    assert_allclose(ow.jvp(f, (X,), (W,))[1], [W, -2 * W])
    f.vjp(lambda primals, result, cotangent: ow.clip(cotangent[0] + cotangent[1], 0, 2))
    assert_allclose(ow.vjp(f, X)[1]((X, W))[0], np.clip(X + W, 0, 2))
    assert_allclose(ow.grad(lambda x: (3 * f(x)[0]).sum())(X), 2)
    f.vjp(lambda primals, result, cotangent: cotangent)
    with pytest.raises(TypeError, match="the result of the vjp rule must be a tuple of 1"):
        ow.vjp(f, X)
    f.vjp(lambda primals, result, cotangent: cotangent[0][:3])
    with pytest.raises(ValueError, match="the result of the vjp rule"):
        ow.vjp(f, X)


@pytest.mark.parametrize("direction", ["jvp", "vjp"])
def test_a_rule_cannot_hide_a_value_that_its_op_closes_over(direction):
    def outer(x, y):
        inner = ow.op(lambda z: z * y)
        inner.jvp(lambda p, t, r: t[0] * y) if direction == "jvp" else inner.vjp(lambda p, r, c: c * y)
        return inner(x).sum()

    assert_allclose(ow.grad(outer)(X, W), W)
    for call in (ow.grad(outer, 1), ow.grad(lambda x, _: outer(x, x)), lambda *args: ow.jvp(outer, args, args)):
        with pytest.raises(TypeError, match="closes over"):
            call(X, W)


def _pendulum(x, rate, steps):
    speed = 0 * x
    for _ in range(steps):
        speed = speed - rate * np.sin(x)
        x = x + rate * speed
    return x.sum()


def _recurrence(x, rate, steps):
    for _ in range(steps):
        x = x + rate * np.tanh(x.mean() - x[::-1])
    return (x * x).sum()


@pytest.mark.parametrize("loop", [_pendulum, _recurrence])
def test_the_gradient_of_a_long_loop_shares_its_kernels(loop):
    before = loaded.loads
    by_x, by_rate = ow.grad(lambda x, rate: loop(x, rate, 1000), (0, 1))(X, 0.003)
    assert loaded.loads - before < 25
    assert by_x @ W == pytest.approx(slope(lambda x: loop(x, 0.003, 1000), X, W), rel=1e-6)
    assert by_rate == pytest.approx(slope(lambda rate: loop(X, rate, 1000), 0.003, 1, 1e-8), rel=1e-6)


@pytest.mark.parametrize("dimensions", [3, 40])
def test_a_pairwise_gradient_stores_no_pairs(dimensions):
    def f(x, y):
        return ow.logsumexp(x @ y.T - (y * y).sum(1) / 2, axis=1).sum()

    x, y = RANDOM.standard_normal((2, 3000, dimensions)).astype(np.float32)
    gradient = ow.grad(ow.op(f), (0, 1))
    large = np.zeros((30_000, dimensions), np.float32)
    (line,) = [line for line in ow.explain(gradient, large, large).splitlines() if line.startswith("bytes allocated")]
    results, temporaries, tiles = (int(word) for word in line.split() if word.isdigit())
    assert results + temporaries + 64 * tiles < 100e6
    weights = scipy.special.softmax(x.astype(float) @ y.T - (y * y).sum(1) / 2, axis=1)
    by_x, by_y = gradient(x, y)
    assert_allclose(by_x, weights @ y, atol=1e-4)
    assert_allclose(by_y, weights.T @ x - weights.sum(0)[:, None] * y, atol=1e-3)


def test_a_pullback_refuses_an_argument_that_was_resized_in_place():
    x = np.ones((2, 8))
    _, pullback = ow.vjp(ow.op(lambda x: (x * x).sum(1)), x)
    assert pullback(np.ones(2))[0].tolist() == [[2] * 8] * 2
    with pytest.raises(TypeError, match="takes one argument"):
        pullback(np.ones(2), np.ones(2))
    x.resize(1, refcheck=False)
    with pytest.raises(ValueError, match=r"shape \(2, 8\) in the forward pass"):
        pullback(np.ones(2))


def test_an_absent_parameter_has_no_gradient():
    found = ow.grad(lambda p: (p["weight"] ** 2).sum())({"bias": None, "weight": np.ones(2)})
    assert found["bias"] is None
    assert found["weight"].tolist() == [2, 2]


def test_where_masks_an_elementwise_backward_rule():
    root, flipped = ow.op(lambda x: ow.sqrt(x)), ow.op(lambda x: x[::-1])
    root.vjp(lambda primals, y, cotangent: cotangent / (2 * y))
    flipped.vjp(lambda primals, y, cotangent: cotangent[::-1])
    x = np.array([0.0, 4.0])
    assert ow.grad(lambda x: ow.where(x > 0, root(x), 0).sum())(x).tolist() == [0, 0.25]
    assert ow.grad(lambda x: ow.where(x > 0, flipped(x), 0).sum())(x).tolist() == [1, 0]


def test_equal_graphs_keep_their_own_errors():
    x, index = np.ones(4), np.array([9])
    with pytest.raises(IndexError, match=r"^take:"):
        ow.grad(lambda x, index: ow.take(x, index, 0).sum())(x, index)
    with pytest.raises(IndexError, match=r"^indexing:"):
        ow.grad(lambda x, index: x[index].sum())(x, index)
