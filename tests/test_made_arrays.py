"""An array that a function makes can be written wherever the function's code is, and is real until then."""

import functools
import sys
import threading
import types

import numpy as np
import pytest
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
from numpy import zeros
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow
from opwright.dispatch.call import BoundCall

X = np.arange(3.0)
CALLS = 0


def padded(x):
    y = np.zeros(4)
    y[1:] = x
    return y


def padded_by_name(x):
    y = zeros(4)
    y[1:] = x
    return y


def importing(x):
    import numpy
    from numpy import empty

    y, z = numpy.zeros(4), empty(4)
    y[1:] = z[1:] = x
    return y


def counting(x):
    global CALLS
    CALLS += 1
    return padded(x)


def applying(function, x):
    return function(x)


def enclosing():
    make = np.zeros

    def function(x):
        y = make(4)
        y[1:] = x
        return y

    return function


class Padder:
    def __init__(self):
        self.calls, self.buffer = 0, np.zeros(4)

    def __call__(self, x):
        return self.pad(x)

    def pad(self, x):
        return padded(x)

    def fill(self, x):
        self.calls += 1
        self.buffer[1:] = x


def constructing(x):
    padder = Padder()
    padder.fill(x)
    return padder.pad(padder.buffer[1:])


def looping(x):
    for stage in STAGES:
        x = stage(x)
    return x


STAGES, PADDER, MODULE = [padded], Padder(), types.ModuleType("helpers")
MODULE.padded = padded


@pytest.mark.parametrize(
    "function",
    [
        padded,
        padded_by_name,
        importing,
        enclosing(),
        constructing,
        looping,
        PADDER,
        PADDER.pad,
        functools.partial(applying, padded),
        lambda x: PADDER(x),
        lambda x: MODULE.padded(x),
        lambda x: applying(padded, x),
    ],
)
def test_the_code_that_makes_an_array_is_reached(function):
    assert_array_equal(ow.op(function)(X), [0, 0, 1, 2])


def test_a_global_is_stored(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "CALLS", 5)
    assert_array_equal(ow.op(counting)(X), [0, 0, 1, 2])
    assert CALLS == 6


def test_nothing_is_replaced_where_that_could_be_seen():
    def function(x, *, maker, helper, module):
        y = padded(x)
        tests = maker is np.zeros, helper is padded, module is np, {np.zeros: True}[maker], isinstance(y, np.ndarray)
        return y, all(tests) and np.zeros.__name__ == "zeros"

    assert ow.op(function)(X, maker=np.zeros, helper=padded, module=np)[1] is True


def test_other_threads_and_later_calls_get_real_arrays():
    kinds, functions = [], []

    def function(x):
        def make():
            kinds.append(type(np.zeros(100)))

        thread = threading.Thread(target=make)
        thread.start()
        thread.join()
        return padded(x), make

    functions.append(ow.op(function)(X)[1])
    functions[0]()
    assert kinds == [np.ndarray] * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda a: 1 if a[3] > 0 and a.any() else 2,
        lambda a: int(a[3]) + len(a.tolist()) + sum(a) + len(str(a)),
        lambda a: np.linalg.det(np.eye(20) + np.outer(a, a)) + np.median(np.cumsum(a)),
        lambda a: scipy.linalg.expm(np.diag(a / 99))[3, 3] + scipy.ndimage.gaussian_filter(a, 1)[2],
        lambda a: float(scipy.interpolate.CubicSpline(np.arange(20), a)(2.5)),
        lambda a: a[::-1].sort() or a[0],
        lambda a: np.random.default_rng(0).shuffle(a.reshape(10, 2)) or a @ np.arange(20),
        lambda a: float(ow.sum(a)),
        lambda a: np.frombuffer(a)[3],
        lambda a: type(a) is np.ndarray,
    ],
)
def test_it_is_real_until_a_traced_value_is_written(use):
    def function(x):
        a = np.arange(20.0) * 2
        a[::2] += 1
        return x * float(use(a))

    assert_allclose(ow.op(function)(X), function(X))


def test_it_serves_as_a_parameter_and_as_an_index():
    def function(x, k):
        y = np.repeat(x, np.arange(3) + 1)
        y[np.arange(6) % 2 == 0] += np.arange(6)[:k].sum()
        return np.split(y, np.array([2]))[1][np.array([1, 0])]

    assert_array_equal(ow.op(function)(X, 3), function(X, 3))


def test_an_array_of_the_functions_numbers_can_still_be_read():
    def function(x, p):
        matrix = np.array([[1, p], [0, 1]])
        matrix[1, 0] = p
        return x * np.linalg.det(matrix)

    assert_allclose(ow.op(function)(X, 0.5), X * 0.75)


def test_it_can_be_written_in_an_attempt_with_real_numbers():
    def function(x, seed):
        y = np.zeros(3)
        y += x * np.random.default_rng(seed).random()
        return y

    assert_allclose(ow.op(function)(X, 3), function(X, 3))


def test_one_that_is_left_in_an_object_is_a_real_array():
    tables = {}

    def function(x):
        if "ramp" not in tables:
            tables["ramp"] = np.arange(30.0)
        return x * tables["ramp"][:3]

    assert_array_equal(ow.op(function)(X), X * X)
    assert type(tables["ramp"]) is np.ndarray


def test_large_ones_are_no_data_and_keep_a_size_symbolic(monkeypatch, traces):
    def function(x):
        y = np.ones(len(x)) * 2 + np.arange(len(x)) / 4
        y[1:] += x[:-1]
        return y + np.eye(len(x), 3)[:, 0] + x[np.arange(len(x))]

    captured, plan, fused = [], BoundCall.plan, ow.op(function)
    monkeypatch.setattr(BoundCall, "plan", lambda *args, **k: captured.extend(args[1].captured) or plan(*args, **k))
    for length in 40, 41, 42:
        traces.clear()
        x = np.linspace(0, 1, length)
        assert_array_equal(fused(x), function(x))
    assert not traces
    assert not captured


def _padded(x):
    y = np.zeros(len(x) + 1)
    y[1:] = x
    return y


_OPTIONS = {"order": 2, "pad": _padded}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ow.jvp(_padded, (x,), (x,))[1],
        lambda x, pad=_padded: pad(x),
        lambda x, *, pad=_padded: pad(x),
        lambda x: _OPTIONS["pad"](x),
        lambda x: functools.partial(_padded, x)(),
        lambda x: next(map(_padded, [x])),
    ],
    ids=["jvp", "default", "keyword", "options", "partial", "map"],
)
def test_a_helper_that_is_handed_on_makes_writable_arrays(function):
    assert ow.op(function)(np.array([1.0, 2.0])).tolist() == [0, 1, 2]


def test_a_made_array_owns_its_memory():
    def owns(x):
        y = np.ones(3)
        y[0] = 2
        return x * (y.base is None) + (y[1:].base is None)

    assert_array_equal(ow.op(owns)(X), X)


def test_c_code_that_cannot_be_given_a_real_array_has_advice():
    def reads(x, *, as_buffer):
        print(end="")
        y = np.ones(3)
        y[0] = 2
        return x * np.frombuffer(as_buffer(y))

    with pytest.raises(TypeError, match="give it the array's"):
        ow.op(reads)(X, as_buffer=lambda y: y)
    assert_array_equal(ow.op(reads)(X, as_buffer=lambda y: y.data), [0, 1, 2])
