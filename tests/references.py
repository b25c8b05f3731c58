"""One record for each floating elementwise op: its bounds, and references computed in a wider type."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import mpmath
import numpy as np
from scipy import special

import opwright as ow
from opwright.testing import sample, ulp_error

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
EVERY_TYPE = [np.bool_, *INTEGERS, *FLOATS]
SLOPE_ULP = 8


def type_name(dtype):
    return np.dtype(dtype).name


def assert_identical(result, expected):
    """The same type, shape and bits, NaN payloads aside."""
    expected = np.asarray(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if result.dtype in FLOATS:
        result, expected = widened(result), widened(expected)
        np.testing.assert_array_equal(np.signbit(result)[result == 0], np.signbit(expected)[result == 0], "signs of 0")
    np.testing.assert_array_equal(result, expected)


def widened(x):
    """float64 for the shorter types, and for float64 the C long double, which has at least 11 more bits."""
    with np.errstate(invalid="ignore"):
        return x.astype(np.longdouble) if x.dtype == np.float64 else x.astype(np.float32).astype(np.float64)


def exactly(function, *numbers):
    """A function of mpmath's numbers, as a long double."""
    with mpmath.workprec(120):
        mantissa, exponent = mpmath.frexp(function(*[mpmath.mpf(float(number)) for number in numbers]))
        head = float(mantissa)
        return np.ldexp(np.longdouble(head) + float(mantissa - head), min(max(exponent, -5000), 5000))


def by_mpmath(function, in_float64):
    """SciPy has no long double functions, so mpmath is the reference for float64."""

    def reference(x):
        if x.dtype == np.float64:
            return in_float64(_finite(x))
        return np.array([exactly(function, v) if v == v else v for v in _finite(x)]).astype(x.dtype)

    return reference


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _finite(x):
    return np.clip(x, -1e4, 1e4)  # the activations are flat or linear beyond


def floored_error(result, exact, floor):
    errors = ulp_error(result, exact)
    if floor is None:
        return errors
    with np.errstate(all="ignore"):
        is_raised = np.isfinite(exact) & np.isfinite(floor) & (floor > abs(exact))
        tiny = exact.dtype.type(float(ml_dtypes.finfo(result.dtype).tiny))
        own, raised = (np.frexp(np.maximum(abs(size), tiny))[1] for size in (exact, floor))
        return np.where(is_raised, np.ldexp(errors, own - raised), errors)


class Reference(NamedTuple):
    value: Callable
    slope: Callable | None
    ulp32: float = 2
    ulp64: float = 1
    ulp16: float = 0.51
    # Near a zero, an error is counted in the last place of this function of x, where that is the larger.
    floor: Callable | None = None
    slope_floor: Callable | None = None

    def errors(self, result, *inputs):
        wide = [widened(x) for x in inputs]
        return floored_error(result, self.value(*wide), self.floor and self.floor(*wide))

    def slope_errors(self, result, x):
        """A slope does not count where the function has no value."""
        wide = widened(x)
        errors = floored_error(result, self.slope(wide), self.slope_floor and self.slope_floor(wide))
        return np.where(np.isnan(self.value(wide)), 0, errors)

    def bound(self, dtype):
        return {2: self.ulp16, 4: self.ulp32, 8: self.ulp64}[np.dtype(dtype).itemsize]


def _ln2(x):
    return np.log(x.dtype.type(2))


UNARY = {
    "exp": Reference(np.exp, np.exp, ulp32=1),
    "exp2": Reference(np.exp2, lambda x: np.exp2(x) * _ln2(x), ulp32=1),
    "expm1": Reference(np.expm1, np.exp),
    "log": Reference(np.log, lambda x: 1 / x, ulp32=1),
    "log2": Reference(np.log2, lambda x: 1 / (x * _ln2(x))),
    "log10": Reference(np.log10, lambda x: 1 / (x * np.log(x.dtype.type(10)))),
    "log1p": Reference(np.log1p, lambda x: 1 / (1 + x)),
    "sqrt": Reference(np.sqrt, lambda x: 0.5 / np.sqrt(x), 0.501, 0.501),
    "rsqrt": Reference(lambda x: 1 / np.sqrt(x), lambda x: -0.5 / np.sqrt(x) / x),
    "sin": Reference(np.sin, np.cos),
    "cos": Reference(np.cos, lambda x: -np.sin(x)),
    "tan": Reference(np.tan, lambda x: 1 / np.cos(x) ** 2),
    "asin": Reference(np.arcsin, lambda x: 1 / np.sqrt((1 - x) * (1 + x))),
    "acos": Reference(np.arccos, lambda x: -1 / np.sqrt((1 - x) * (1 + x))),
    "atan": Reference(np.arctan, lambda x: 1 / (1 + x * x)),
    "sinh": Reference(np.sinh, np.cosh),
    "cosh": Reference(np.cosh, np.sinh),
    "tanh": Reference(np.tanh, lambda x: 1 / np.cosh(x) ** 2),
    "asinh": Reference(np.arcsinh, lambda x: 1 / np.sqrt(1 + x * x)),
    "acosh": Reference(np.arccosh, lambda x: 1 / np.sqrt((x - 1) * (x + 1))),
    "atanh": Reference(np.arctanh, lambda x: 1 / ((1 - x) * (1 + x))),
}


def _bell(x):
    return 0.25 / np.cosh(x / 2) ** 2


def _density(x):
    return np.exp(-x * x / 2) / np.sqrt(8 * np.arctan(x.dtype.type(1)))


_probability = by_mpmath(mpmath.ncdf, special.ndtr)


def _gate(x):
    """The argument of the sigmoid in the tanh form of gelu, and its slope."""
    x, cubic = _finite(x), x.dtype.type(44715) / 10**6
    scale = np.sqrt(2 / np.arctan(x.dtype.type(1)))
    return scale * (x + cubic * x**3), scale * (1 + 3 * cubic * x**2)


ACTIVATIONS = {
    "sigmoid": Reference(_sigmoid, _bell, 4, 4),
    "silu": Reference(lambda x: np.maximum(x, -1e4) * _sigmoid(x), lambda x: _sigmoid(x) + _finite(x) * _bell(x), 4, 4),
    "softplus": Reference(lambda x: np.logaddexp(x, 0), _sigmoid, 4, 4),
    "log_sigmoid": Reference(lambda x: -np.logaddexp(-x, 0), lambda x: _sigmoid(-x), 4, 4),
    "cbrt": Reference(np.cbrt, lambda x: 1 / (3 * np.cbrt(x) ** 2), 1, 1),
    "erf": Reference(
        lambda x: np.copysign(by_mpmath(mpmath.erf, special.erf)(x), x),
        lambda x: np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1))),
        4,
        4,
    ),
    "gelu": Reference(
        lambda x: np.maximum(x, -1e4) * _probability(x), lambda x: _probability(x) + _finite(x) * _density(x), 5, 5
    ),
}
GELU_TANH = Reference(
    lambda x: np.maximum(x, -1e4) * _sigmoid(_gate(x)[0]),
    lambda x: _sigmoid(_gate(x)[0]) + _finite(x) * _gate(x)[1] * _bell(_gate(x)[0]),
)


def operand_pairs(name, dtype, count, seed=0):
    """Special values in every combination, random pairs, and pairs aimed at the whole range of results."""
    random, limits = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    edges = [0, 0.5, 1, 2, 3, 2.5, 2**24 + 2, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
    edges = np.array([sign * float(edge) for edge in edges for sign in (1, -1)]).astype(dtype)
    x = random.permutation(sample(dtype, count, seed))
    if name == "pow":
        aimed = random.uniform(limits.minexp - limits.nmant, limits.maxexp, x.size) / np.log2(abs(widened(x)))
    else:
        aimed = widened(x) * random.uniform(-3, 3, x.size)
    aimed = aimed.astype(np.float64)
    firsts = [x, x, x, np.repeat(edges, edges.size)]
    seconds = [random.permutation(x), aimed.astype(dtype), np.rint(aimed).astype(dtype), np.tile(edges, edges.size)]
    # C's pow(1, NaN) is 1 only for a quiet NaN.
    return [np.where(np.isnan(column), dtype(np.nan), column) for column in map(np.concatenate, (firsts, seconds))]


def slope(function, x):
    return ow.vjp(function, x)[1](np.ones_like(x))[0]


BINARY = {
    "pow": Reference(np.power, None),
    "atan2": Reference(np.arctan2, None),
    "hypot": Reference(np.hypot, None, 2, 2),
}


COMPLEX, COMPLEX_ULP = [np.complex64, np.complex128], 8


def _expm1(z):
    return np.expm1(z.real) * np.cos(z.imag) - 2 * np.sin(z.imag / 2) ** 2 + 1j * (np.exp(z.real) * np.sin(z.imag))


def _log1p(z):
    near = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2
    return np.where(abs(z) < 0.5, near, np.log(abs(1 + z))) + 1j * np.arctan2(z.imag, 1 + z.real)


def _exp2(z):
    """A rotation for each few bits of log(2), since long double would round the whole angle."""
    with mpmath.workprec(200):
        pieces = [float(mpmath.ln2 - mpmath.ln2 % 2**-10)]
        for bits in range(20, 80, 10):
            rest = mpmath.ln2 - mpmath.fsum(pieces)
            pieces.append(float(rest - rest % 2**-bits))
        pieces.append(float(mpmath.ln2 - mpmath.fsum(pieces)))
    return np.exp2(z.real) * np.prod([np.exp(1j * (z.imag * piece)) for piece in pieces], axis=0)


COMPLEX_FUNCTIONS = {
    **{name: reference.value for name, reference in UNARY.items()},
    **{"expm1": _expm1, "log1p": _log1p, "exp2": _exp2, "abs": np.abs, "square": np.square},
    "sign": lambda z: z / np.where(z == 0, 1, abs(z)),
}


def complex_sample(name, dtype, count, seed=0):
    """Finite numbers: any two parts, parts of like size, and neighbours of the unit circle, 1 and i."""
    random, part = np.random.default_rng(seed), np.finfo(dtype).dtype
    x = sample(part, count, seed)
    x = x[np.isfinite(x)]
    angles = np.exp(1j * random.uniform(-4, 4, x.size))
    steps = 2 ** random.uniform(-np.finfo(dtype).nmant, 0, x.size)
    mixed = np.empty(x.size, dtype)
    mixed.real, mixed.imag = x, random.permutation(x)
    near = random.choice([1, -1, 1j, -1j], x.size) + steps * angles
    z = np.concatenate([mixed, x * angles, angles * (1 + steps * np.sign(x)), near]).astype(dtype)
    return z[abs(z.imag) < 2.0 ** np.finfo(dtype).nmant] if name == "exp2" else z


def complex_error(result, exact):
    """In units of the last place of the exact modulus. If that overflows, the result must be infinite or close."""
    limits = np.finfo(result.dtype)
    with np.errstate(all="ignore"):
        size = np.clip(abs(exact), limits.tiny, limits.max)
        errors = abs(result - exact) / np.ldexp(np.ones_like(size), np.frexp(size)[1] - 1 - limits.nmant)
    overflows = ~(abs(exact) <= limits.max * (1 - COMPLEX_ULP * limits.eps))
    return np.where(overflows & np.isinf(result), 0, np.nan_to_num(errors, nan=np.inf)).astype(np.float64)
