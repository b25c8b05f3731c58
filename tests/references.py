"""One record for each floating elementwise op: its bounds, and references computed in a wider type."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import mpmath
import numpy as np

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
EVERY_TYPE = [np.bool_, *INTEGERS, *FLOATS]


def type_name(dtype):
    return np.dtype(dtype).name


def widened(x):
    """float64 for the shorter types, and for float64 the C long double, which has at least 11 more bits."""
    with np.errstate(invalid="ignore"):
        return x.astype(np.longdouble) if x.dtype == np.float64 else x.astype(np.float32).astype(np.float64)


def by_mpmath(function):
    def reference(x):
        def one(value):
            with mpmath.workprec(120):
                exact = function(mpmath.mpf(float(value)))
                mantissa, exponent = mpmath.frexp(exact)
                head = float(mantissa)
                return np.ldexp(np.longdouble(head) + float(mantissa - head), max(exponent, -5000))

        limited = np.clip(x, -1e4, 1e4)  # the functions given here are flat or linear beyond
        return np.array([one(v) if v == v else v for v in limited]).astype(x.dtype)

    return reference


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _finite(x):
    return np.clip(x, -1e4, 1e4)


class Reference(NamedTuple):
    value: Callable
    slope: Callable
    ulp32: float = 2
    ulp64: float = 1
    ulp16: float = 0.51


def _ln2(x):
    return np.log(x.dtype.type(2))


def _inside(x, values):
    """Leave out what is beyond the function's domain."""
    return np.where(x, values, np.nan)


UNARY = {
    "exp": Reference(np.exp, np.exp, ulp32=1),
    "exp2": Reference(np.exp2, lambda x: np.exp2(x) * _ln2(x), ulp32=1),
    "expm1": Reference(np.expm1, np.exp),
    "log": Reference(np.log, lambda x: 1 / x, ulp32=1),
    "log2": Reference(np.log2, lambda x: 1 / (x * _ln2(x))),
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
    "acosh": Reference(np.arccosh, lambda x: _inside(x >= 0, 1 / np.sqrt((x - 1) * (x + 1)))),
    "atanh": Reference(np.arctanh, lambda x: 1 / ((1 - x) * (1 + x))),
}


def _bell(x):
    return 0.25 / np.cosh(x / 2) ** 2


ACTIVATIONS = {
    "sigmoid": Reference(_sigmoid, _bell, 4, 4),
    "silu": Reference(lambda x: np.maximum(x, -1e4) * _sigmoid(x), lambda x: _sigmoid(x) + _finite(x) * _bell(x), 4, 4),
    "softplus": Reference(lambda x: np.logaddexp(x, 0), _sigmoid, 4, 4),
    "erf": Reference(by_mpmath(mpmath.erf), by_mpmath(lambda x: 2 / mpmath.sqrt(mpmath.pi) * mpmath.exp(-x * x)), 4, 4),
    "gelu": Reference(
        lambda x: np.maximum(x, -1e4) * by_mpmath(mpmath.ncdf)(x),
        by_mpmath(lambda x: mpmath.ncdf(x) + x * mpmath.npdf(x)),
        6,
        6,
    ),
}
