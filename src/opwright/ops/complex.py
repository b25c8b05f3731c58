"""What the elementwise ops do with complex operands, and the complex product.

A partial is written as for a real op, in terms of the complex derivative.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence

from opwright.dtypes import DType
from opwright.ir.elementwise import Elementwise, cast, from_parts, partwise, times_i
from opwright.ir.node import Node
from opwright.ir.reducer import State
from opwright.maths import analytic, pairs, scalar
from opwright.maths.exact import is_beyond
from opwright.maths.pairs import Pair
from opwright.maths.scalar import Value, select
from opwright.ops import exponential
from opwright.ops.arithmetic import abs, as_divisor, conj, gate, imag, real, square, where
from opwright.ops.define import ELEMENTWISE, helper
from opwright.ops.logic import equal
from opwright.ops.reducers import scaled_product
from opwright.ops.trigonometric import cos, cosh

_RECORDS = {name: listing.record for name, listing in ELEMENTWISE.items()}


def _giving_real(op: str, nodes: Sequence[Node]) -> tuple[Sequence[DType], DType]:
    return [node.dtype for node in nodes], nodes[0].dtype.part


for _name in ("add", "subtract", "negative", "positive", "where"):
    partwise(_RECORDS[_name])
partwise(gate)

_RECORDS["multiply"].for_complex(pairs.multiply, 8)
_RECORDS["divide"].for_complex(pairs.divide, 28)
_RECORDS["reciprocal"].for_complex(pairs.reciprocal, 24)
_RECORDS["square"].for_complex(lambda z: pairs.multiply(z, z), 7)
_RECORDS["conj"].for_complex(pairs.conjugate, 1, lambda t, *_: conj(t), is_symmetric=True)
_RECORDS["real"].for_complex(lambda z: z.re, 0, types=_giving_real)
_RECORDS["imag"].for_complex(lambda z: z.im, 0, lambda t, _, z: -times_i(cast(t, z.dtype)), types=_giving_real)


_RECORDS["abs"].for_complex(
    pairs.modulus,
    16,
    lambda t, size, z: t * from_parts(real(z) / as_divisor(size), -imag(z) / as_divisor(size)),
    types=_giving_real,
)
_RECORDS["sign"].for_complex(
    pairs.sign, 32, lambda t, unit, z: times_i(unit) * (imag(conj(unit) * t) / as_divisor(abs(z))), is_symmetric=True
)

_RECORDS["equal"].for_complex(lambda a, b: a.re.eq(b.re) & a.im.eq(b.im), 3)
_RECORDS["not_equal"].for_complex(lambda a, b: a.re.ne(b.re) | a.im.ne(b.im), 3)
_RECORDS["isnan"].for_complex(pairs.is_nan, 3)
_RECORDS["isinf"].for_complex(pairs.is_infinite, 5)
_RECORDS["isfinite"].for_complex(lambda z: pairs.is_within(z, math.inf), 5)

_RECORDS["exp"].for_complex(analytic.exp, 48)
_RECORDS["exp2"].for_complex(analytic.exp2, 58, lambda t, result, z: t * (result * math.log(2)))
_RECORDS["expm1"].for_complex(analytic.expm1, 96)
_RECORDS["log"].for_complex(analytic.log, 80)
_RECORDS["log2"].for_complex(analytic.log2, 82)
_RECORDS["log10"].for_complex(lambda z: analytic.log(z).times(math.log10(math.e)), 82)
_RECORDS["log1p"].for_complex(analytic.log1p, 92)
_RECORDS["sqrt"].for_complex(pairs.sqrt, 36)
_RECORDS["rsqrt"].for_complex(lambda z: pairs.reciprocal(pairs.sqrt(z)), 60)
_RECORDS["pow"].for_complex(
    analytic.power,
    260,
    _RECORDS["pow"].partials[0],
    lambda t, result, z, w: t * (result * exponential.log(where(equal(z, 0) & (real(w) >= 0), 1, z))),
)
exponential.half_power.for_complex(pairs.sqrt, 36)

for _name in ("sin", "cos", "sinh", "cosh"):
    _RECORDS[_name].for_complex(getattr(analytic, _name), 64)
_RECORDS["tan"].for_complex(analytic.tan, 76, lambda t, _, z: t * square(1 / cos(z)))  # 1 + tan(z)**2 cancels
_RECORDS["tanh"].for_complex(analytic.tanh, 76, lambda t, _, z: t * square(1 / cosh(z)))


def _circular_root(z: Pair) -> Pair:
    """sqrt(1 - z**2), with the cuts of asin."""
    return pairs.multiply(*analytic.roots_beside(z))


def _hyperbolic_root(z: Pair) -> Pair:
    """sqrt(z**2 - 1), with the cut of acosh."""
    return pairs.multiply(*[pairs.sqrt(Pair(z.re + step, z.im)) for step in (-1, 1)])


def _complex_only(record: Elementwise) -> Elementwise:
    record.on_complex = record
    return record


_circular = _complex_only(helper(_circular_root, lambda t, root, z: t * (-z / root), cost=80))
_hyperbolic = _complex_only(helper(_hyperbolic_root, lambda t, root, z: t * (z / root), cost=80))

_RECORDS["asin"].for_complex(analytic.asin, 150, lambda t, _, z: t / _circular(z))
_RECORDS["acos"].for_complex(analytic.acos, 150, lambda t, _, z: -t / _circular(z))
_RECORDS["asinh"].for_complex(analytic.asinh, 150, lambda t, _, z: t / _circular(times_i(z)))
_RECORDS["acosh"].for_complex(analytic.acosh, 150, lambda t, _, z: t / _hyperbolic(z))
_RECORDS["atanh"].for_complex(analytic.atanh, 96, lambda t, _, z: t / (1 - z) / (1 + z))
_RECORDS["atan"].for_complex(analytic.atan, 96, lambda t, _, z: t / (1 - times_i(z)) / (1 + times_i(z)))


def _normalised(re: Value, im: Value) -> State:
    """The parts over 2**e, and e. A zero, an infinity or NaN stays itself."""
    z = Pair(re, im)
    exponent = select(pairs.is_zero(z) | ~pairs.is_within(z, math.inf), 0, scalar.exponent(pairs.larger_part(z)))
    return *pairs.scaled(z, -exponent), exponent


def _rescaled(part: Value, exponent: Value) -> Value:
    limit = 2 * part.dtype.bias - 4  # beyond it the result is 0 or infinite anyway
    return pairs.scaled(Pair(part, part), scalar.lesser(scalar.greater(exponent, -limit), limit).to(part.dtype)).re


_PRODUCT = scaled_product(
    "complex_prod",
    lambda a, b: pairs.product(Pair(*a), Pair(*b)),
    _normalised,
    lambda re, im: is_beyond(builtins.abs(re) + builtins.abs(im), re.dtype.bias - 2 * re.dtype.fraction_bits),
    14,
)
_rescale = helper(_rescaled, cost=10, types=_giving_real)


def complex_product(z: Node, axes: Sequence[int]) -> Node:
    """With the axes kept. No order of the factors overflows or underflows on the way."""
    re, im, exponent = _PRODUCT(axes, real(z), imag(z))
    return from_parts(_rescale(re, exponent), _rescale(im, exponent))
