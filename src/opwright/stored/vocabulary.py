"""The names that stored graphs hold, each with the record that does its work today.

A name may be added, but none may go or change its meaning. Before a record is deleted, its name needs a function in
`reading.py` that builds the same values from other nodes.

Where a record's own type rule would pass any operands, a signature gives a letter for each; see `OPERANDS`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opwright import random
from opwright.dtypes import BOOL, FLOAT32, INT64, UINT32, DType
from opwright.ir import elementwise
from opwright.ir.elementwise import Elementwise
from opwright.ops import (
    accumulators,
    activation,
    arithmetic,
    bessel,
    complex,
    creation,
    cumulative,
    exponential,
    exponents,
    gamma,
    indices,
    moments,
    normal,
    product,
    reducers,
    rounding,
    scaled_sums,
    softmax,
    special_composites,
    trigonometric,
    wide_integers,
)
from opwright.ops.define import ELEMENTWISE

FORMAT, VERSION = "opwright.graph", 1

OPERANDS: dict[str, Callable[[DType], bool]] = {
    "r": lambda dtype: not dtype.is_complex,
    "f": lambda dtype: dtype.is_float,
    "i": lambda dtype: dtype.is_integer,
    "e": lambda dtype: not dtype.is_inexact,
    "b": lambda dtype: dtype is BOOL,
    "l": lambda dtype: dtype is INT64,
    "w": lambda dtype: dtype is UINT32,
}


class Word(NamedTuple):
    record: Any  # or a function that makes one
    signature: str | None = None  # Alternatives have a space between them.


_PUBLIC = """
    abs acos acosh add asin asinh atan atan2 atanh betaln bitwise_and bitwise_invert bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor cbrt ceil clip conj copysign cos cosh digamma divide equal erf erfc erfcinv erfcx
    erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod gamma gelu greater greater_equal hypot i0 i0e i1 i1e imag
    isfinite isinf isnan less less_equal lgamma log log10 log1p log2 log_ndtr log_sigmoid logaddexp logical_and
    logical_not logical_or logical_xor logit maximum minimum multiply ndtr ndtri negative not_equal positive pow real
    reciprocal relu remainder rsqrt sigmoid sign signbit silu sin sinc sinh softplus sqrt square subtract tan tanh trunc
    where xlogy
"""
MAPS: dict[str, Word] = {
    **{name: Word(ELEMENTWISE[name].record) for name in _PUBLIC.split()},
    "round": Word(rounding._nearest),
    "gelu_tanh": Word(activation._GELUS["tanh"]),
    "gate": Word(arithmetic.gate),
    "second": Word(creation._shaped_like),
    "complex": Word(elementwise.from_parts, "ff"),
    "times_i": Word(elementwise.times_i),
    # Powers
    "pow_by_number": Word(exponential._by_number, "ff"),
    "pow_half": Word(exponential.half_power),
    "pow_minus_half": Word(exponential._QUICK_POWERS[-0.5]),
    "cube": Word(exponential._QUICK_POWERS[3]),
    "ldexp": Word(exponents._scaled),
    "frexp_exponent": Word(exponents._exponent),
    "log_ratio": Word(special_composites._log_ratio),
    # Indices
    "position": Word(indices._MODES["raise"], "il"),
    "position_or_skip": Word(indices._MODES["skip"], "il"),
    "is_bad_index": Word(indices._is_bad, "il"),
    # Derivatives
    "acosh_slope": Word(trigonometric._acosh_slope),
    "asinh_slope": Word(trigonometric._asinh_slope),
    "atan_slope": Word(trigonometric._atan_slope),
    "atan2_slope": Word(trigonometric._atan2_slope),
    "betaln_slope": Word(gamma._betaln_slope),
    "erf_slope": Word(activation.erf_slope),
    "erfcinv_slope": Word(normal._of_erfcinv),
    "erfinv_slope": Word(normal._of_erfinv),
    "exp2_slope": Word(exponential._exp2_slope),
    "gelu_slope": Word(activation._gelu_slope),
    "gelu_tanh_slope": Word(activation._gelu_tanh_slope),
    "i0e_slope": Word(bessel._i0e_slope),
    "i1_slope": Word(bessel._i1_slope),
    "i1e_slope": Word(bessel._i1e_slope),
    "log_ndtr_slope": Word(normal._log_ndtr_slope),
    "ndtri_slope": Word(normal._of_ndtri),
    "sigmoid_slope": Word(activation.sigmoid_slope),
    "silu_slope": Word(activation._silu_slope),
    "sinc_slope": Word(bessel._sinc_slope),
    "normal_density": Word(activation.density),
    "hazard_excess": Word(normal._hazard_excess),
    "one_minus_square": Word(trigonometric._gap),
    "circular_root": Word(complex._circular),
    "hyperbolic_root": Word(complex._hyperbolic),
    # Around reductions
    "below_peak": Word(softmax._shifted),
    "exp_below_peak": Word(softmax.weight_below),
    "log_of_sum": Word(softmax._log_total),
    "power_reciprocal": Word(moments._reciprocal),
    "unscaled": Word(moments._unscaled),
    "central_squares": Word(moments._central_squares, "ffffl"),
    "centre_high": Word(moments._centre_high, "fffl"),
    "centre_low": Word(moments._centre_low, "fffl"),
    "scaled_deviation": Word(moments._scaled_deviation),
    "weighted_gap": Word(moments._weighted_gap),
    "scaled": Word(product._scale, "fl ff"),
    "scaled_part": Word(complex._rescale, "fl"),
    "ordinary": Word(product._ordinary_part),
    "product_without": Word(product._product_without, "fflfff"),
    "product_of_splits": Word(cumulative._product_of_splits),
    "upper_half": Word(wide_integers._upper, "i"),
    # Random numbers
    "random_key": Word(random._seeded, "il"),
    "random_child": Word(random._derived, "wwil"),
}
# Each makes a record from the result's type. These convert, so their own type rules do not give that type.
CONVERSIONS: dict[str, Callable[[DType], Elementwise]] = {
    "cast": lambda dtype: elementwise._conversion(dtype, False),
    "astype": lambda dtype: elementwise._conversion(dtype, True),
    "cast_complex": elementwise._complex_conversion,
}
BY_TYPE: dict[str, Word] = {
    "nextafter": Word(lambda dtype: rounding._stepping(dtype if dtype.is_half else FLOAT32), "ff"),
    "integer_gap": Word(wide_integers._gap_as, "ii"),
    "unwrapped_sum": Word(wide_integers._unwrapped_as, "ll"),
}
# Each makes a record from the result's type, and from whether 31 bits hold every position.
SAMPLERS: dict[str, Word] = {
    f"random_{name}": Word(functools.partial(random._sampler, name), "wwl" + parameters)
    for name, parameters in {"bits": "", "uniform": "", "normal": "", "bernoulli": "f", "integers": "ii"}.items()
}
HIGHEST_ORDER = 200
BY_ORDER: dict[str, Word] = {
    "polygamma": Word(gamma._of_order),
    "bessel_ratio": Word(functools.partial(bessel._ratio, "ratio")),
    "scaled_bessel_ratio": Word(functools.partial(bessel._ratio, "scaled_ratio")),
    "sinc_ratio": Word(functools.partial(bessel._ratio, "sinc_ratio")),
}

REDUCERS: dict[str, Word] = {
    "sum": Word(reducers.SUM, "r"),
    "sums": Word(wide_integers._TWO_SUMS, "ll"),
    "long_sum": Word(reducers.LONG_SUM, "f"),
    "long_sums": Word(reducers.LONG_SUMS, "ff"),
    "scaled_sum": Word(scaled_sums.ELEMENTS, "f"),
    "scaled_sums": Word(scaled_sums.COMPLEX_ELEMENTS, "ff"),
    "squares": Word(scaled_sums.SQUARES, "f ff"),
    "deviations": Word(scaled_sums.DEVIATIONS, "ff"),
    "dot": Word(reducers.DOT, "ff"),
    "prod": Word(reducers.PRODUCT, "r"),
    "scaled_prod": Word(reducers.SCALED_PRODUCT, "f"),
    "short_prod": Word(reducers.SHORT_PRODUCT, "f"),
    "complex_prod": Word(complex._PRODUCT, "ff"),
    "any": Word(reducers.ANY, "b"),
    "max": Word(reducers.MAX, "r"),
    "min": Word(reducers.MIN, "r"),
    "peak": Word(reducers.PEAK, "f"),
    "argmax": Word(reducers.ARGMAX, "ri"),
    "argmin": Word(reducers.ARGMIN, "ri"),
    "logsumexp": Word(reducers.LOGSUMEXP, "f"),
}
ACCUMULATORS: dict[str, Word] = {
    "exact_sum": Word(accumulators.EXACT_SUM, "r"),
    "exact_prod": Word(accumulators.EXACT_PRODUCT, "r"),
    "sum": Word(accumulators.SUM, "f"),
    "prod": Word(accumulators.PRODUCT, "f"),
    "split_prod": Word(accumulators.SPLIT_PRODUCT, "f"),
    "max": Word(accumulators.MAX, "r"),
    "min": Word(accumulators.MIN, "r"),
    "and": Word(accumulators.AND, "e"),
    "or": Word(accumulators.OR, "e"),
    "xor": Word(accumulators.XOR, "e"),
    "logsumexp": Word(accumulators.LOGSUMEXP, "f"),
    "exponentials": Word(accumulators.EXPONENTIALS, "f"),
    "linear": Word(accumulators.LINEAR, "ff"),
    "split_linear": Word(accumulators.SPLIT_LINEAR, "fff"),
}

LIBRARIES = ("numpy", "scipy", "torch")
_FOURIER = ("axes", "power", "is_odd")
# With the options of each
ROUTINES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("solve", "inv", "det", "slogdet", "eig", "svdvals", "expm"), ()),
    **dict.fromkeys(("residuals", "inverse_or_nan", "adjugate"), ()),
    **dict.fromkeys(("eigh", "eigvalsh", "solve_triangular"), ("lower",)),
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft"), _FOURIER),
    "cholesky": ("upper",),
    "svd": ("full_matrices",),
    "qr": ("mode",),
    "lstsq": ("rcond",),
}
# An error is stored as the first of these that it is an instance of.
ERRORS: dict[str, type[Exception]] = {
    "LinAlgError": np.linalg.LinAlgError,
    "RangeError": elementwise.RangeError,
    "IndexError": IndexError,
    "ZeroDivisionError": ZeroDivisionError,
    "ValueError": ValueError,
    "TypeError": TypeError,
    "AssertionError": AssertionError,
    "RuntimeError": RuntimeError,
}
