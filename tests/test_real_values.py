"""Numbers, lists and containers mean inside an op what they mean outside it."""

import collections
import collections.abc
import functools
import pickle
import random

import numpy as np
import pytest
import scipy.stats
from scipy.spatial.transform import Rotation

import opwright as ow

X = np.float32([1, -2, 3])


def assert_as_undecorated(function, values):
    fused = ow.op(function)
    for value in values * 3:
        np.testing.assert_allclose(fused(X, value), function(X, value), rtol=1e-6, strict=True)


def by_length(x, w):
    match w:
        case [a, b]:
            return x * a + b
        case _:
            return -x


def reciprocal(x, p):
    try:
        return x * (1 / p)
    except ZeroDivisionError:
        return x + 5


def square(x, p):
    try:
        return x + (p**2 > 4)
    except OverflowError:
        return -x


def item_or_last(x, i):
    try:
        return x[i] * x
    except IndexError:
        return x[-1] * x


def by_rank(x, p):
    try:
        return x * p.ndim
    except AttributeError:
        return -x


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, seed: x + np.random.default_rng(seed).random(3), [2, 3]),
        (lambda x, n: x[np.random.default_rng(0).permutation(n)], [2, 3]),
        (lambda x, n: x * pow(n, 5, 7), [4, 5]),
        (lambda x, n: x * len(collections.deque(range(9), n)), [2, 3]),
        (lambda x, p: x * sum(pickle.dumps(p)), [2.0, 3.0]),
        (lambda x, n: x[: int(np.ceil(n / 2))], [2, 3]),
        (lambda x, p: x * max(p, np.finfo(x.dtype).tiny), [2.0, 3.0]),
        (lambda x, n: x[: np.int64(1) * n], [2, 3]),
        (lambda x, n: x[:n], [np.int64(2), np.int64(3)]),
        (lambda x, n: x * random.Random(n).random(), [-5, -6]),
        (lambda x, w: x * np.asarray(w), [[1.0, 2.0, 3.0], [1.0, 2.0, 4.0], [1, 2, 3]]),
        (lambda x, w: x * (w + [1.0]), [[1.0, 2.0], [3.0, 2.0]]),  # noqa: RUF005
        (lambda x, w: x * (list(x.shape) == w), [[3], [2]]),
        (lambda x, w: x * (w[0] % 1000), [[1700000000123456789, 0.5], [2**70 + 1, 1], [7, 0.5]]),
        (lambda x, w: x * sum(x[rows].sum() for rows in w), [[[0, 1], [2]], [[0, 2], [2]]]),
        (lambda x, w: x * w[0] + w[1], [[2, 3], [-(2**40), 1]]),
        (lambda x, w: x[: w[0]] * (w[1] * w[1]), [[2, 3], [1, 2**40]]),
        (lambda x, s: x * isinstance(s, collections.abc.Iterable), [np.float64(2), np.ones(2)]),
        (lambda x, s: x * hasattr(s.sum(), "__len__"), [X]),
        (lambda x, p: x * hasattr(p, "__array__"), [2.0, X]),
        (by_length, [[1.0, 2.0], [1.0]]),
        (reciprocal, [2.0, 0.0, 0]),
        (square, [3.0, 1e200]),
        (item_or_last, [2, 3, 0]),
        (by_rank, [2.0, X]),
    ],
)
def test_code_that_needs_a_real_value_gets_it(function, values):
    assert_as_undecorated(function, values)


@pytest.mark.parametrize(
    "body",
    [
        lambda torch, x, p: x / np.sqrt(p),
        lambda torch, x, p: x * np.exp(p),
        lambda torch, x, p: x * np.log(p),
        lambda torch, x, p: x * torch.tensor(p),
    ],
)
def test_numpy_computes_with_numbers_beside_tensors(body):
    torch = pytest.importorskip("torch")
    function = functools.partial(body, torch)
    fused, x = ow.op(function), torch.tensor(X)
    for p in (2, 3, 2.0, 3.0, np.float64(2), np.float64(3)):
        torch.testing.assert_close(fused(x, p), function(x, p))
        assert ow.op(lambda x, p: (x, p * 2))(x, p)[1] == p * 2


def test_a_second_trace_draws_no_more_random_numbers():
    def shuffled(rng):
        return lambda x, n: rng.random() * x[rng.permutation(n)]

    fused, plain = ow.op(shuffled(np.random.default_rng(0))), shuffled(np.random.default_rng(0))
    for _ in range(3):
        np.testing.assert_allclose(fused(X, 3), plain(X, 3), rtol=1e-6)


def test_a_function_with_side_effects_runs_once(capsys):
    log, counter, counts = [], iter(range(9)), np.zeros(1)
    effects = [lambda: log.append(1), lambda: next(counter), lambda: print("once"), lambda: counts.fill(counts[0] + 1)]
    for effect in effects:
        with pytest.raises(TypeError, match=r"int\(n\)"):
            ow.op(lambda x, n, *, effect: (effect(), x * pow(n, 5, 7)))(X, 4, effect=effect)
    assert (log, next(counter), capsys.readouterr().out, counts[0]) == ([1], 1, "once\n", 1)


def test_a_handler_is_taken_for_a_number_that_is_differentiated():
    slope = ow.grad(ow.op(lambda x, p: reciprocal(x, p).sum()), 1)
    assert [slope(X, p) for p in (2.0, 0.0, 1.0)] == [-0.5, 0, -2]


def test_a_handler_that_the_data_would_choose_is_refused():
    def strict(x):
        try:
            with np.errstate(divide="raise"):
                return 1 / x
        except FloatingPointError:
            return x

    with pytest.raises(TypeError, match="Catching a floating-point error"):
        ow.op(strict)(X)
    with pytest.raises(TypeError, match="Catching IndexError"):
        ow.op(item_or_last)(X, np.array([5]))


def test_a_memo_cannot_hide_a_derivative():
    squared, by_text = functools.cache(lambda s: s * s), {"2.0": 4.0}
    squared(2.0)
    with pytest.raises(TypeError, match="being differentiated"):
        ow.grad(lambda s: squared(s) * 1.0)(2.0)
    assert ow.grad(lambda s: by_text.get(str(s), s * s))(2.0) == 4


def test_the_text_of_a_traced_value_is_not_returned():
    with pytest.raises(TypeError, match="text of a traced value"):
        ow.op(lambda x: (x, f"{x.sum()}"))(X)
    assert ow.op(lambda w: str(w))([1, 2.5]) == "[1, 2.5]"


def test_numbers_stay_numbers_in_results():
    scale, step = ow.op(lambda d: 1 / d**0.5), ow.op(lambda x, n: (x * 2, n + 1))
    assert_as_undecorated(lambda x, _: x * scale(x.shape[-1]), [None])
    assert_as_undecorated(lambda x, n: step(x, n)[0][: step(x, n)[1]], [0, 1])
    for n in (2, 3, 0.5, 1.5):
        assert repr(step(X, n)[1]) == repr(n + 1)
        assert repr(ow.op(lambda w: w)([[n, 2.0], [True, 1]])) == repr([[n, 2.0], [True, 1]])
    assert scale(4, out=np.zeros(())) == 0.5


def test_an_element_under_vmap_is_a_scalar():
    assert ow.vmap(np.isscalar)(X).all()


class Settings(dict):
    def __init__(self, rate=0.1, decay=0.0):
        super().__init__(rate=rate, decay=decay)
        self.decay, self.scale = decay, rate * 10


class Doubled(collections.namedtuple("Doubled", "a")):
    def __new__(cls, a):
        return super().__new__(cls, a * 2)


class Grid:
    shape, step = (3,), 0.5


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, c: x * c["a"] + c["b"], [collections.Counter(a=2)]),
        (lambda x, c: x * c["a"] + c.default_factory(), [collections.defaultdict(f, a=2) for f in (int, lambda: 3)]),
        (lambda x, c: x * c["decay"] + c.scale * c.decay, [Settings(0.1, 0.5), Settings(0.2, 0.25)]),
        (lambda x, p: x * p.a, [Doubled(1.0)]),
        (lambda x, r: x * float(r.slope + r.intercept_stderr), [scipy.stats.linregress([1, 2, 3], [2, 4, 7.0])]),
        (lambda x, grid: x / grid.step, [Grid()]),
        (lambda x, r: r.as_matrix() @ x, [Rotation.from_euler("z", 1.0)]),
    ],
)
def test_objects_arrive_as_they_are(function, values):
    assert_as_undecorated(function, values)


def test_subclasses_are_returned_without_their_constructors():
    counter, doubled = ow.op(lambda x: (collections.Counter(a=3), Doubled(x)))(X)
    assert counter == collections.Counter(a=3)
    np.testing.assert_array_equal(doubled.a, X * 2)
    assert ow.grad(lambda c: c["decay"] * c.decay)(Settings(0.1, 3.0))["decay"] == 6
    with pytest.raises(TypeError, match="attributes"):
        ow.op(lambda x: Settings(x))(X)


def test_a_random_key_is_passed_as_it_is():
    jax = pytest.importorskip("jax")

    def noisy(x, key):
        return x + jax.random.normal(key, x.shape)

    fused, x = ow.op(noisy), jax.numpy.asarray(X)
    for key in map(jax.random.key, (0, 1)):
        np.testing.assert_allclose(fused(x, key), noisy(x, key), rtol=1e-6)
