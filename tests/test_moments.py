"""mean, var, std, norm and the softmaxes, and their derivatives, where plain arithmetic overflows or cancels."""

import itertools
import math

import mpmath
import numpy as np
import pytest
from layouts import assert_close, assert_same
from ml_dtypes import bfloat16, finfo

import opwright as ow

INF, NAN = math.inf, math.nan
NAMES = ["mean", "var", "std", "norm"]
exact = mpmath.MPContext()
exact.prec = 4400  # which holds any sum of squares of float64 numbers


def wide(numbers):
    """mpmath's numbers as long doubles, which have the range for them."""
    parts = [exact.frexp(number) for number in np.ravel(numbers)]
    return np.array([np.ldexp(np.longdouble(float(m)), e) for m, e in parts]).reshape(np.shape(numbers))


def hard_rows(dtype):
    info, steps = finfo(dtype), np.array([1.0, 2, 4, 7])
    most, least, eps = float(info.max), float(info.smallest_subnormal), float(info.eps)
    root, whole = math.sqrt(most), 1 / eps
    rows = [
        *[steps * size for size in (1, least, float(info.tiny) / 3, 1 / root, eps**2 / root, root / 5, root, most / 8)],
        *[[value] * 4 for value in (0, 0.1, root / 3, 0.9 * most, most, -most, least)],
        *[np.array([1, 1, 1, 1 + eps]) * size for size in (1, whole, root, most / 3, float(info.tiny))],
        [whole, whole + 1, whole, whole + 1],
        1000 + steps / 7,
        [0.9 * root, -0.9 * root, 0.9 * root, -0.9 * root],
        [1.9 * root, 0, 0, 0],
        [most, -most, most, -most],
        [most, most, most, -most],
        [most, least, 1, root],
        [0, 0, 0, least],
    ]
    return np.array(rows).astype(dtype)


def statistic(name, row, copies, ddof=0):
    """Of a row that comes so many times: the value, the gradient, and the Hessian as a function of such a row."""
    x = np.array([exact.mpf(float(value)) for value in row])
    if name == "mean":
        return x.sum() / len(x), x * 0 + exact.one / (len(x) * copies), lambda t: t * 0
    divisor, centred = (1, lambda t: t) if name == "norm" else (len(x) * copies - ddof, lambda t: t - t.sum() / len(t))
    d = centred(x)
    variance = (d * d).sum() * copies / divisor
    if name == "var":
        return variance, 2 * d / divisor, lambda t: 2 * centred(t) / divisor
    size = exact.sqrt(variance)
    inverse = 1 / size if size else size
    slopes = d * inverse / divisor
    return size, slopes, lambda t: (centred(t) / divisor - slopes * (slopes * t).sum() * copies) * inverse


class Layout:
    """Many rows in one array, with each element repeated: side by side, so that tiles differ, or in turns."""

    def __init__(self, copies, axis, in_turns=False):
        self.copies, self.axis, self.in_turns = copies, axis, in_turns

    def __repr__(self):
        return f"{self.copies} copies along {self.axis}"

    def __call__(self, rows):
        whole = np.tile(rows, self.copies) if self.in_turns else np.repeat(rows, self.copies, 1)
        return np.ascontiguousarray(whole if self.axis else whole.T)


LAYOUTS = [Layout(1, 1), Layout(25, 1, True), Layout(9, 0), Layout(2500, 1)]


def largest(rows):
    return np.broadcast_to(abs(rows).max(1, keepdims=True), rows.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16, np.float16])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(3)
def test_values_and_gradients_over_the_whole_range(name, dtype):
    rows, op = hard_rows(dtype), getattr(ow, name)
    for layout in LAYOUTS if dtype is np.float32 else LAYOUTS[1::2]:
        values, slopes, _ = zip(*[statistic(name, row, layout.copies) for row in rows], strict=True)
        found, pullback = ow.vjp(op, layout(rows), axis=layout.axis)
        scale = abs(rows.astype(np.longdouble)).mean(1) if name == "mean" else None
        assert_close(found, wide(values), dtype, 4 if name == "var" else 3, scale)
        assert_close(pullback(np.ones_like(found))[0], layout(wide(slopes)), dtype, 4, layout(largest(wide(slopes))))


@pytest.fixture
def moved(request, monkeypatch):
    """Puts an array on another backend. Dask's blocks cut the rows, and PyTorch's CPU tensors stand in for a chip."""
    if request.param == "dask":
        import dask.array

        yield lambda x: dask.array.from_array(x, 33)
    elif request.param == "opencl":
        if "opencl:0" not in ow.devices():
            pytest.skip("there is no OpenCL device")
        yield lambda x: ow.to_device(x, "opencl")
    else:
        import torch

        from opwright.interop import torch as torch_hosts

        host = torch_hosts.VendorTorch(torch.device("cpu"), "npu")
        monkeypatch.setattr(torch_hosts, "host_at", lambda device: host)
        monkeypatch.setenv("OPWRIGHT_FALLBACK", "error")
        ow.empty_cache()
        yield torch.from_numpy
        ow.empty_cache()


def fetched(x):
    return x.compute(scheduler="synchronous") if hasattr(x, "compute") else ow.to_numpy(x)


# OpenCL compiles slowly, so it runs only std, which takes the mean and the deviations.
@pytest.mark.parametrize(
    ("moved", "name"), [("opencl", "std"), *itertools.product(["dask", "vendor"], NAMES)], indirect=["moved"]
)
@pytest.mark.sampled(2)
def test_other_backends_over_the_whole_range(moved, name):
    rows, layout, op = hard_rows(np.float32), Layout(25, 1), getattr(ow, name)
    values, slopes, _ = zip(*[statistic(name, row, layout.copies) for row in rows], strict=True)
    scale = abs(rows.astype(float)).mean(1) if name == "mean" else None
    assert_close(fetched(op(moved(layout(rows)), 1)), wide(values), np.float32, 4, scale)
    if name in ("std", "norm"):
        gradient = ow.grad(lambda x: op(x, 1).sum())(moved(layout(rows)))
        assert_close(fetched(gradient), layout(wide(slopes)), np.float32, 4, layout(largest(wide(slopes))))


@pytest.mark.parametrize("moved", ["dask", "vendor"], indirect=True)
def test_other_backends_on_wide_integers(moved):
    integers = moved(np.tile([[2**62, 2**62 + 1], [2**62 + 1, -(2**62)]], 20))
    assert fetched(ow.var(integers, 1, dtype="float32"))[0] == 0.25
    assert fetched(ow.mean(integers, 1, dtype="float32")).tolist() == [2**62, 0.5]


@pytest.mark.parametrize("name", NAMES)
def test_tangents_over_the_whole_range(name):
    """The tangents are the rows themselves, so that they too overflow and cancel."""
    rows, layout = hard_rows(np.float32), LAYOUTS[1]
    values = wide([statistic(name, row, layout.copies)[0] for row in rows])
    found = ow.jvp(lambda x: getattr(ow, name)(x, 1), (layout(rows),), (layout(rows),))[1]
    scale = abs(rows.astype(float)).mean(1) if name == "mean" else None
    fits = (abs(values) < 1e38) & ((abs(values) > 1e-36) | (values == 0))  # each subnormal term is rounded
    assert_close(
        found[fits], values[fits] * (2 if name == "var" else 1), np.float32, 6, scale if scale is None else scale[fits]
    )


@pytest.mark.parametrize("name", ["var", "std", "norm"])
def test_second_derivatives_over_the_whole_range(name):
    rows, layout = hard_rows(np.float32), LAYOUTS[1]
    direction = np.array([3, -1, 2, 5]) + 1000 * (name == "var")
    right = wide([statistic(name, row, layout.copies)[2](direction * exact.one) for row in rows])
    fits = abs(right).max(1) < 1e37
    x, right = layout(rows[fits]), right[fits]
    t = layout(np.tile(direction, (len(x), 1))).astype(np.float32)
    gradient = ow.grad(lambda x: getattr(ow, name)(x, 1).sum())
    for found in ow.jvp(gradient, (x,), (t,))[1], ow.vjp(gradient, x)[1](t)[0]:
        assert_close(found, layout(right), np.float32, 12, layout(largest(right)))


@pytest.mark.parametrize("name", ["var", "std", "norm"])
def test_third_derivatives_agree_with_differences_of_the_second(name):
    x, t = np.random.default_rng(0).standard_normal((2, 5))
    gradient = ow.grad(getattr(ow, name))
    second = ow.grad(lambda x: (gradient(x) * t).sum())
    right = (second(x + 1e-5 * t) - second(x - 1e-5 * t)) / 2e-5
    np.testing.assert_allclose(ow.grad(lambda x: (second(x) * t).sum())(x), right, atol=1e-8)


@pytest.mark.parametrize("count", [3, 1000, 5_000_001, (1 << 24) + 77])
def test_one_last_place_among_equal_elements(count):
    for value in np.float32([1e10 / 3, 0.1, 1.9999999, 3e38]):
        x = np.full(count, value)
        assert ow.var(x) == ow.std(x) == ow.var(np.broadcast_to(value, count)) == 0
        assert not ow.grad(ow.var)(x).any()
        x[count // 2] = np.nextafter(value, 0, dtype=np.float32)
        step = float(value) - float(x[count // 2])
        assert_close(ow.std(x), step * math.sqrt(count - 1) / count, np.float32)
        slopes = np.array([1, 1 - count]) / (count * math.sqrt(count - 1))
        assert_close(ow.grad(ow.std)(x)[[0, count // 2]], slopes, np.float32)


def test_repeated_elements_are_as_accurate_as_stored_ones():
    rows = hard_rows(np.float32)
    x = np.broadcast_to(rows[:, :, None], (*rows.shape, 30_000_001))
    for name in NAMES:
        values = wide([statistic(name, row, x.shape[2])[0] for row in rows])
        scale = abs(rows.astype(float)).mean(1) if name == "mean" else None
        assert_close(getattr(ow, name)(x, (1, 2)), values, np.float32, 3, scale)


@pytest.mark.parametrize("name", NAMES)
def test_complex_parts_of_any_two_sizes(name):
    rows, layout = hard_rows(np.float32), LAYOUTS[1]
    others = rows[np.random.default_rng(0).permutation(len(rows))]
    re, im = np.concatenate([rows, rows]), np.concatenate([rows, others])
    found, pullback = ow.vjp(getattr(ow, name), layout(re + 1j * im), axis=1)
    gradient = pullback(np.ones_like(found))[0]
    a, b = ([statistic(name, row, layout.copies) for row in part] for part in (re, im))
    if name == "mean":
        for part, given, right in (found.real, re, a), (found.imag, im, b):
            assert_close(part, wide([each[0] for each in right]), np.float32, 3, abs(given.astype(float)).mean(1))
        return
    sizes = [p[0] + q[0] if name == "var" else exact.hypot(p[0], q[0]) for p, q in zip(a, b, strict=True)]
    assert_close(found, wide(sizes), np.float32, 3)
    slopes = [
        wide(
            [
                each[1] * (1 if name == "var" or not size else each[0] / size)
                for each, size in zip(part, sizes, strict=True)
            ]
        )
        for part in (a, b)
    ]
    for part, right in zip((gradient.real, gradient.imag), slopes, strict=True):
        assert_close(part, layout(right), np.float32, 4, layout(largest(np.hypot(*slopes))))


@pytest.mark.parametrize("name", ["var", "std", "norm"])
def test_complex_second_derivatives_agree_with_differences(name):
    z, t = np.random.default_rng(0).standard_normal((2, 10)).view(complex)
    gradient = ow.grad(getattr(ow, name))
    right = (gradient(z + 1e-5 * t) - gradient(z - 1e-5 * t)) / 2e-5
    for found in ow.jvp(gradient, (z,), (t,))[1], ow.vjp(gradient, z)[1](t)[0]:
        np.testing.assert_allclose(found, right, atol=1e-8)


@pytest.mark.parametrize(("dtype", "result"), [("int64", "float64"), ("uint64", "float64"), ("int32", "float32")])
def test_integers_that_the_result_type_cannot_hold(dtype, result):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    rows = [[high, high - 1, high - 3, high], [low, low + 1, low, low + 6], [high, low, high, low + 1], [high] * 4]
    x = np.tile(np.array(rows, dtype), 10)
    means = [exact.mpf(sum(row)) / 4 for row in rows]
    variances = [sum((value - mean) ** 2 for value in row) / 4 for row, mean in zip(rows, means, strict=True)]
    assert_close(ow.mean(x, 1, dtype=result), wide(means), result, 1)
    assert_close(ow.var(x, 1, dtype=result), wide(variances), result)
    assert_close(ow.std(x, 1, dtype=result), np.sqrt(wide(variances)), result)
    logs = [
        [value - max(row) - exact.log(10 * sum(exact.exp(max(v - max(row), -999)) for v in row)) for value in row]
        for row in rows
    ]
    assert_close(ow.log_softmax(x, dtype=result)[:, :4], wide(logs), result)


@pytest.mark.parametrize("name", ["var", "std"])
def test_degrees_of_freedom(name):
    op, row = getattr(ow, name), np.float32([1e7, 1e7 + 1, 1e7 + 1])
    for ddof in (1, 2.5, -1, np.array(2)):
        value, slopes, _ = statistic(name, row, 1, float(ddof))
        found, pullback = ow.vjp(lambda x: op(x, ddof=ddof), row)  # noqa: B023
        assert_close(found, wide(value), np.float32)
        assert_close(pullback(np.float32(1))[0], wide(slopes), np.float32)
    assert op(row, ddof=3) == op(row, ddof=4) == INF
    assert np.isnan(op(row[:1], ddof=1))
    assert_same(op(np.empty((2, 0), np.complex64), 1), np.float32([NAN, NAN]))
    assert ow.grad(op)(row[:0]).shape == (0,)
    with pytest.raises(TypeError, match=f"{name}: ddof must be a real number"):
        op(row, ddof="1")


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_infinities_and_nan(layout):
    rows = np.float32([[INF, 1, 2, 3], [-INF, 3e38, 3e38, 0], [INF, 1, 2, -INF], [0, 0, NAN, 0], [INF] * 4] * 4)
    x = layout(rows)
    assert_same(ow.mean(x, layout.axis), np.float32([INF, -INF, NAN, NAN, INF] * 4))
    assert_same(ow.norm(x, layout.axis), np.float32([INF, INF, INF, NAN, INF] * 4))
    assert np.isnan([ow.var(x, layout.axis), ow.std(x, layout.axis)]).all()


@pytest.mark.parametrize("name", [*NAMES, "softmax", "log_softmax"])
@pytest.mark.sampled(2)
def test_a_row_that_is_not_selected_has_no_gradient(name):
    x, wanted = np.array([[1.0, 2, 4], [0, -1, 3]]), np.array([[True], [False]])
    options = {"keepdims": True} if name in NAMES else {}
    gradient = ow.grad(lambda x: ow.where(wanted, getattr(ow, name)(ow.log(x), 1, **options) ** 2, 0).sum())
    for found in gradient(x), ow.grad(lambda x: ow.where(wanted, gradient(x) ** 2, 0).sum())(x):
        assert np.isfinite(found[0]).all()
        assert found[1].tolist() == [0, 0, 0]


def test_bits_do_not_depend_on_the_threads():
    random = np.random.default_rng(0)
    x = (random.standard_normal((600, 700)) * 10.0 ** np.linspace(-40, 37, 700)).astype(np.float32)
    before, found = ow.get_num_threads(), []
    try:
        for threads in (1, 3):
            ow.set_num_threads(threads)
            found.append([getattr(ow, name)(x, axis).tobytes() for name in NAMES for axis in (None, 0, 1)])
    finally:
        ow.set_num_threads(before)
    assert found[0] == found[1]


@pytest.mark.parametrize(("length", "axis"), [(3, 1), (50, 1), (50, 0), (20_000, 1)])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.sampled(2)
def test_derivatives_where_one_share_is_nearly_all(name, length, axis):
    """In float64, 1 - share is accurate enough when it is taken as the sum of the other shares."""
    x = np.full((20, length), -INF, np.float32)
    x[:, 0], x[:, 1], x[:, -1] = 0, -1, np.arange(20) * 4
    t = np.zeros_like(x)
    t[:, -1], t[::2, 1] = 3, -1e-9
    p = np.exp(x.astype(float) - x[:, -1:])
    p /= p.sum(1, keepdims=True)
    three = [0, 1, -1]

    def gaps(t):
        """t - sum(p * t), as a sum of differences."""
        return sum(p[:, [j]] * (t.astype(float) - t[:, [j]]) for j in three)

    def laid(y):
        return np.ascontiguousarray(y if axis else y.T)

    def f(x):
        return getattr(ow, name)(x, axis)

    pushed, pulled = ow.jvp(f, (laid(x),), (laid(t),))[1], ow.vjp(f, laid(x))[1](laid(t))[0]
    transposed = sum(p[:, [j]] * t - p * t[:, [j]] for j in three)
    assert_close(pushed, laid(p * gaps(t) if name == "softmax" else gaps(t)), np.float32, 8)
    assert_close(pulled, laid(p * gaps(t) if name == "softmax" else transposed), np.float32, 8)
    if name == "log_softmax" and length == 3:
        gradient = ow.grad(lambda x: f(x)[:, -1].sum())
        for found in ow.jvp(gradient, (x,), (t,))[1], ow.vjp(gradient, x)[1](t)[0]:
            assert_close(found, -p * gaps(t), np.float32, 8)


def test_the_gradient_of_a_confident_cross_entropy():
    logits, labels = np.zeros((30, 40), np.float32), np.arange(30)
    logits[labels, labels] = 25

    def loss(logits, labels):
        return -ow.take_along_axis(ow.log_softmax(logits, 1), labels[:, None], 1).sum()

    other = 1 / (math.exp(25) + 39)
    assert_close(ow.grad(loss)(logits, labels), np.where(logits > 0, -39 * other, other), np.float32)
    assert_close(
        ow.grad(lambda x: ow.log_softmax(x)[0])(np.float32([20, 0])), [2.0611536e-9, -2.0611536e-9], np.float32
    )


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("function", [ow.grad(ow.var), ow.grad(ow.std), ow.log_softmax])
def test_a_pullback_that_takes_means_can_be_differentiated(function, length):
    x, t, ct = np.random.default_rng(0).standard_normal((3, length))
    pullback = ow.vjp(function, x)[1]
    np.testing.assert_allclose(ow.jvp(lambda ct: pullback(ct)[0], (ct * 1e300,), (t,))[1], pullback(t)[0], atol=1e-14)
