"""Higher derivatives, kinks, and the gradient kernels. First derivatives are in test_accuracy.py."""

import math
import pickle

import mpmath
import numpy as np
import pytest
from references import ACTIVATIONS, UNARY, assert_identical

import opwright as ow
from opwright.ops.define import ELEMENTWISE

INSIDE = [-0.9, -0.3, 0, 0.2, 0.7]
POSITIVE = [0.01, 0.4, 1, 3, 50]
ANYWHERE = [-6, -1.2, -0.3, 0, 0.2, 1, 4]


def sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


SMOOTH = {
    **{
        name: (getattr(mpmath, name), ANYWHERE)
        for name in ["exp", "expm1", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh", "erf"]
    },
    **{name: (getattr(mpmath, name), INSIDE) for name in ("asin", "acos", "atanh", "log1p")},
    "exp2": (lambda x: 2**x, ANYWHERE),
    "log": (mpmath.log, POSITIVE),
    "log2": (lambda x: mpmath.log(x, 2), POSITIVE),
    "log10": (mpmath.log10, POSITIVE),
    "cbrt": (mpmath.cbrt, POSITIVE),
    "reciprocal": (lambda x: 1 / x, POSITIVE),
    "log_sigmoid": (lambda x: mpmath.log(sigmoid(x)), ANYWHERE),
    "sqrt": (mpmath.sqrt, POSITIVE),
    "rsqrt": (lambda x: x**-0.5, POSITIVE),
    "acosh": (mpmath.acosh, [1.01, 2, 50]),
    "square": (lambda x: x * x, ANYWHERE),
    "sigmoid": (sigmoid, ANYWHERE),
    "silu": (lambda x: x * sigmoid(x), ANYWHERE),
    "softplus": (lambda x: mpmath.log1p(mpmath.exp(x)), ANYWHERE),
    "gelu": (lambda x: x * mpmath.ncdf(x), ANYWHERE),
}
SMOOTH_IN_TWO = {
    "multiply": lambda x, y: x * y,
    "divide": lambda x, y: x / y,
    "pow": lambda x, y: x**y,
    "atan2": mpmath.atan2,
    "logaddexp": lambda x, y: mpmath.log(mpmath.exp(x) + mpmath.exp(y)),
    "hypot": mpmath.hypot,
    "xlogy": lambda x, y: x * mpmath.log(y),
}


def backward(f, position=0):
    return ow.grad(lambda *args: f(*args).sum(), position)


def forward(f, position=0):
    return lambda *args: ow.jvp(f, args, [ow.full_like(a, int(i == position)) for i, a in enumerate(args)])[1]


def exact(function, points, orders):
    with mpmath.workprec(100):
        return [float(mpmath.diff(function, point, orders)) for point in points]


def assert_derivatives(op, function, points):
    @ow.op
    def derivatives(x):
        second = backward(backward(op))
        return forward(op)(x), second(x), forward(backward(op))(x), backward(second)(x), forward(second)(x)

    for order, result in zip((1, 2, 2, 3, 3), derivatives(np.array(points, np.float64)), strict=True):
        np.testing.assert_allclose(result, exact(function, points, order), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.sampled(2)
def test_derivatives_to_third_order_in_both_modes(name):
    assert_derivatives(getattr(ow, name), *SMOOTH[name])


def test_every_function_with_a_reference_has_its_higher_derivatives_checked():
    assert {*UNARY, *ACTIVATIONS} <= set(SMOOTH)


def test_derivatives_of_the_tanh_form_of_gelu():
    def gelu(x):
        return x / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)))

    assert_derivatives(lambda x: ow.gelu(x, "tanh"), gelu, ANYWHERE)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, 0.5])
def test_derivatives_of_fixed_powers(exponent):
    points = POSITIVE if exponent in (-1, 0.5) else ANYWHERE
    assert_derivatives(lambda x: ow.pow(x, exponent), lambda x: x**exponent, points)


@pytest.mark.parametrize("name", SMOOTH_IN_TWO)
def test_mixed_derivatives_of_two_inputs(name):
    points, op = [(0.5, 0.5), (2, 3), (1, 0.25), (3, 1)], getattr(ow, name)
    points += [(2, 0)] * (name in ("pow", "atan2", "multiply")) + [(0, 2)] * (name != "pow")
    paths = ((0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1), (0, 1, 1), (1, 0, 0))

    def along(path):
        return backward(along(path[:-1]), path[-1]) if path else op

    results = ow.op(lambda x, y: [along(path)(x, y) for path in paths])(*np.array(points, np.float64).T.copy())
    for path, result in zip(paths, results, strict=True):
        expected = exact(SMOOTH_IN_TWO[name], points, (path.count(0), path.count(1)))
        np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-15, err_msg=str(path))


NAN, INF = math.nan, math.inf


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("relu", [[-1, -0.0, 0, 5e-324, INF, NAN]], [[0, 0, 0, 1, 1, 0]]),
        ("abs", [[-2, -0.0, 0, 3]], [[-1, 0, 0, 1]]),
        ("sign", [[-2, 0, 3]], [[0, 0, 0]]),
        ("floor", [[-2, 0, 3.5]], [[0, 0, 0]]),
        ("sqrt", [[0, 4, INF]], [[INF, 0.25, 0]]),
        ("maximum", [[1, 2, 3, NAN, INF], [2, 2, 2, 1, INF]], [[0, 0.5, 1, 1, 0.5], [1, 0.5, 0, 1, 0.5]]),
        ("minimum", [[1, 2, 3, NAN], [2, 2, 2, 1]], [[1, 0.5, 0, 1], [0, 0.5, 1, 1]]),
        (
            "clip",
            [[0, 1, 2, 3, 4, 2], [1, 1, 1, 1, 1, 3], [3, 3, 3, 3, 3, 1]],
            [[0, 1, 1, 1, 0, 0], [1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1]],
        ),
        ("pow", [[0, 0, 0, 0, -2], [0, 1, 2, 0.5, 3]], [[0, 1, 0, INF, 12], [0, 0, 0, 0, NAN]]),
        ("fmod", [[7, -7], [2, 2]], [[1, 1], [-3, 3]]),
        ("fmax", [[1, 2, 3, NAN, 1], [2, 2, 2, 1, NAN]], [[0, 1, 1, 0, 1], [1, 0, 0, 1, 0]]),
        ("fmin", [[1, 2, 3, NAN, 1], [2, 2, 2, 1, NAN]], [[1, 1, 0, 0, 1], [0, 0, 1, 1, 0]]),
        ("copysign", [[2, -2, 2], [-1, -1, 1]], [[-1, 1, 1], [0, 0, 0]]),
        ("hypot", [[0, 3 * 2.0**600], [0, 0]], [[0, 1], [0, 0]]),
        ("nextafter", [[1], [2]], [[1], [0]]),
        ("i0e", [[0, INF]], [[0, 0]]),
        ("remainder", [[7, -7], [2, 2]], [[1, 1], [-3, 4]]),
        ("xlogy", [[0, 0, 2], [0, 1, 4]], [[0, 0, math.log(4)], [0, 0, 0.5]]),
        ("logaddexp", [[-INF, INF, -INF, 1e300], [-INF, INF, 0, 1e300]], [[0, 0.5, 0, 0.5], [0, 0.5, 1, 0.5]]),
        ("atan2", [[2.0**600, 2.0**-600], [2.0**600, 0]], [[2.0**-601, 0], [-(2.0**-601), -(2.0**600)]]),
        ("divide", [[2.0**600], [2.0**600]], [[2.0**-600], [-(2.0**-600)]]),
        *[(name, [[-INF, -1e300, 1e300, INF]], [[0, 0, 1, 1]]) for name in ("silu", "gelu", "softplus")],
        *[(name, [[-INF, -1e300, 1e300, INF]], [[0, 0, 0, 0]]) for name in ("sigmoid", "erf", "tanh", "atan")],
    ],
)
def test_gradients_at_kinks_and_ends(name, operands, expected):
    operands = list(np.array(operands, np.float64))
    np.testing.assert_array_equal(ow.vjp(getattr(ow, name), *operands)[1](np.ones_like(operands[0])), expected)


def test_relu_and_where_block_any_cotangent_but_a_product_does_not():
    x, cotangent = np.array([-1.0, 0, 4]), np.array([NAN, INF, 2])
    assert_identical(ow.vjp(ow.relu, x)[1](cotangent)[0], [0, 0, 2.0])
    assert_identical(backward(lambda x: ow.where(x > 0, ow.sqrt(x), 0))(x), [0, 0, 0.25])
    assert_identical(backward(lambda x: ow.fmax(ow.sqrt(x), 0))(x[::2]), [0, 0.25])
    assert np.isnan(backward(lambda x: ow.sqrt(x) * (x > 0))(x)[:2]).all()


def test_a_gradient_has_the_shape_and_type_of_its_operand():
    x, y = np.arange(3, dtype=np.float16), np.arange(4.0).reshape(4, 1)
    by_x, by_y = ow.vjp(ow.multiply, x, y)[1](np.ones((4, 3)))
    assert_identical(by_x, np.full(3, 6, np.float16))
    assert_identical(by_y, np.full((4, 1), 3.0))
    assert_identical(ow.vjp(lambda y: ow.astype(y, np.float16), y)[1](np.ones((4, 1), np.float16))[0], np.ones((4, 1)))
    assert ow.vjp(ow.multiply, y, np.arange(3))[1](np.ones((4, 3)))[1] is None


@pytest.mark.parametrize("name", SMOOTH)
def test_gradient_kernels(name):
    function, points = SMOOTH[name]
    x, dout = np.array(points, np.float64), np.linspace(1, 2, len(points))
    given = getattr(ow, name)(x) if ELEMENTWISE[name].takes_result else x
    np.testing.assert_allclose(ow.kernel(f"{name}_grad")(given, dout), dout * exact(function, points, 1), 1e-13, 1e-16)


@pytest.mark.parametrize("name", ["exp_grad", "sin_grad", "relu_grad", "relu_double_grad", "gelu_grad"])
def test_gradient_kernels_take_out_and_can_be_pickled(name):
    kernel = ow.kernel(name)
    x, dout = np.random.default_rng(0).standard_normal((2, 50)).astype(np.float32)
    expected, total = kernel(x, dout), np.ones_like(x)
    assert kernel(x, dout, out=total, accumulate=True) is total
    assert_identical(total, 1 + expected)
    assert_identical(kernel(x, dout, out=dout), expected)
    assert pickle.loads(pickle.dumps(kernel)) is kernel


@pytest.mark.parametrize("name", SMOOTH)
def test_second_gradient_kernels(name):
    (function, points), takes_result = SMOOTH[name], ELEMENTWISE[name].takes_result
    x, (dout, ddx) = np.array(points, np.float64), np.random.default_rng(0).standard_normal((2, len(points)))
    slope, curvature = (np.array(exact(function, points, order)) for order in (1, 2))
    found = ow.kernel(f"{name}_double_grad")(getattr(ow, name)(x) if takes_result else x, dout, ddx)
    expected = dout * ddx * (curvature / slope if takes_result else curvature), slope * ddx
    np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-15)


def test_a_second_gradient_kernel_without_dout():
    x, ddx = np.random.default_rng(0).standard_normal((2, 50))
    assert_identical(ow.kernel("relu_double_grad")(ow.relu(x), ddx), np.where(x > 0, ddx, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_a_power_of_zero_is_flat_everywhere(dtype):
    limits = np.finfo(dtype)
    x = np.array([0, limits.smallest_subnormal, limits.tiny / 4, limits.tiny / 2, -2, INF], dtype)
    np.testing.assert_array_equal(ow.vjp(ow.pow, x, np.zeros_like(x))[1](np.ones_like(x))[0], 0)


def test_bad_requests_for_gradient_kernels():
    with pytest.raises(ValueError, match=r"no kernel named 'exp_gard' \(exp_grad"):
        ow.kernel("exp_gard")
    with pytest.raises(TypeError, match="sin_grad: int64 has no gradient"):
        ow.kernel("sin_grad")(np.arange(3), np.ones(3))
    with pytest.raises(ValueError, match="do not broadcast"):
        ow.kernel("exp_grad")(np.ones(3), np.ones(4))
