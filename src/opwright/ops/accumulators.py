"""The accumulators behind the cumulative ops and their derivatives."""

from __future__ import annotations

import math
import operator
from dataclasses import replace

from opwright.dtypes import BOOL
from opwright.ir.accumulator import Accumulator, Carrying, Guess
from opwright.ir.reducer import Monoid, State, monoid
from opwright.maths import combine, exp, log, scalar, textbook
from opwright.maths.exact import is_beyond, two_sum
from opwright.maths.scalar import Value, fma, greater, rarely_each, select
from opwright.ops.reducers import split_exponent

_SUM = monoid(lambda dtype: -0.0, combine.add)  # Adding 0.0 would change -0.0.

EXACT_SUM = Accumulator("exact_cumsum", _SUM)
EXACT_PRODUCT = Accumulator("exact_cumprod", monoid(lambda dtype: 1, combine.multiply))
MAX = Accumulator("cummax", monoid(lambda dtype: dtype.ends[0], combine.maximum), 3)
MIN = Accumulator("cummin", monoid(lambda dtype: dtype.ends[1], combine.minimum), 3)
AND = Accumulator("cumulative_and", monoid(lambda dtype: 1 if dtype is BOOL else -1, operator.and_))
OR = Accumulator("cumulative_or", monoid(lambda dtype: 0, operator.or_))
XOR = Accumulator("cumulative_xor", monoid(lambda dtype: 0, operator.xor))


def _added(high: Value, low: Value, x: Value) -> tuple[Value, Value]:
    """Kahan's step. The high part is the rounded sum of the two, also once that is not finite."""
    total, error = two_sum(high, low + x)
    return total, select(abs(error) < math.inf, error, 0)


# The carry has two pairs: for the earlier blocks, and for the earlier runs of this block. If they were added up, the
# last result of a block would not be rounded as the first of the next is, and could exceed it.
SUM = Accumulator(
    "cumsum",
    _SUM,
    own_carrying=Carrying(
        lambda zero: [zero[0]] * 4,
        lambda c, s: (c[0], c[1], *_added(c[2], c[3], s[0])),
        lambda c, s: [c[0] + (c[1] + (c[2] + (c[3] + s[0])))],
        lambda c, s: (*_added(c[0], c[1], s[0]), c[2], c[3]),
    ),
)


def scaled(mantissa: Value, exponent: Value) -> Value:
    """mantissa * 2**exponent, for a floating exponent of any size and the mantissa of at most a run."""
    limit = 2 * mantissa.dtype.bias - 4
    return scalar.ldexp(mantissa, scalar.lesser(greater(exponent, -limit), limit))


@textbook.form(split_exponent)
def _parts(x: Value) -> tuple[Value, Value]:
    """As `split_exponent`. A normal number only has its fields moved, which few CPUs have an instruction for."""
    dtype, bits = x.dtype, x.unsigned_bits
    field, shift = bits & x.like(math.inf).unsigned_bits, x.like(2.0**dtype.fraction_bits)
    mantissa = (bits ^ field | x.like(1).unsigned_bits).view(dtype)
    exponent = (field >> dtype.fraction_bits | shift.unsigned_bits).view(dtype) - (
        2.0**dtype.fraction_bits + dtype.bias
    )
    mantissa, exponent = rarely_each(abs(exponent) >= dtype.bias, split_exponent(x), (mantissa, exponent))
    return mantissa, exponent


def _settled(mantissa: Value, exponent: Value) -> tuple[Value, Value]:
    mantissa, more = _parts(mantissa)
    return mantissa, exponent + more


def _advanced_product(carry: State, state: State) -> State:
    mantissa, exponent = _settled(carry[0] * state[0], state[1])
    return mantissa, *two_sum(carry[1], carry[2] + exponent)


# A state is a mantissa and an exponent. Each factor's mantissa is below 2, so those of a run cannot overflow.
SPLIT_PRODUCT = Accumulator(
    "split_cumprod",
    Monoid(lambda dtype: (1, -0.0), lambda a, b: (a[0] * b[0], a[1] + b[1])),
    3,
    _parts,
    _settled,
    Carrying(lambda one: (*one, one[1]), _advanced_product, lambda c, s: (c[0] * s[0], c[1] + (c[2] + s[1]))),
)


def _may_leave_range(x: Value, product: Value, lanes: int) -> Value:
    """Otherwise no product of elements in one register does, and so none on the way to this one."""
    return is_beyond(x, (x.dtype.bias - 1) // lanes) | is_beyond(product, x.dtype.bias - 2)


_PLAIN_PRODUCT = Guess(EXACT_PRODUCT.monoid, _may_leave_range)
PRODUCT = replace(SPLIT_PRODUCT, name="cumprod", results=lambda *state: [scaled(*state)], guess=_PLAIN_PRODUCT)


def _scale_between(a: Value, b: Value) -> Value:
    return exp.exp_nonpositive(select(a.eq(b), 0, -abs(a - b)))


def _joined_exponentials(a: State, b: State) -> State:
    """A state (peak, rest) stands for exp(peak) * (1 + rest), so that terms far below the peak are not lost."""
    leads, scale = a[0] >= b[0], _scale_between(a[0], b[0])
    top, other = select(leads, a[1], b[1]), select(leads, b[1], a[1])
    return select(leads, a[0], b[0]), top + fma(scale, other, scale)


def _advanced_exponentials(carry: State, state: State) -> State:
    leads, scale = carry[0] >= state[0], _scale_between(carry[0], state[0])
    high, low = (select(leads, part, scale * part) for part in carry[1:])
    return select(leads, carry[0], state[0]), *_added(high, low, fma(select(leads, scale, 1), state[1], scale))


EXPONENTIALS = Accumulator(
    "cumulative_exponentials",
    Monoid(lambda dtype: (-math.inf, 0), _joined_exponentials),
    22,
    lambda x: (x, select(x.eq(x), 0, x)),
    own_carrying=Carrying(lambda none: (*none, none[1]), _advanced_exponentials, _joined_exponentials),
)
LOGSUMEXP = replace(EXPONENTIALS, name="logcumsumexp", results=lambda peak, rest: [peak + log.log1p(rest)])


def _times(factor: Value, x: Value) -> Value:
    """A factor of 0 cuts off whatever came before, even NaN."""
    return select(factor.eq(0), 0, factor * x)


# y[i] = a[i] * y[i - 1] + b[i], from the operands a and b
LINEAR = Accumulator(
    "linear_recurrence",
    Monoid(lambda dtype: (1, -0.0), lambda p, q: (_times(q[0], p[0]), _times(q[0], p[1]) + q[1])),
    6,
    results=lambda _, y: [y],
    own_carrying=Carrying(
        lambda start: (*start, start[1]),
        lambda c, s: (_times(s[0], c[0]), *_added(_times(s[0], c[1]), _times(s[0], c[2]), s[1])),
        lambda c, s: (_times(s[0], c[0]), _times(s[0], c[1]) + s[1]),
    ),
)

# Of two addends, the one with the lower exponent is shifted. So that of a zero must be below any other.
_EXPONENT_OF_ZERO = -(2.0**100)


def _split(x: Value, exponent: Value) -> tuple[Value, Value]:
    mantissa, own = _parts(x)
    return mantissa, exponent + select(x.eq(0), _EXPONENT_OF_ZERO, own)


def _joined_split_steps(p: State, q: State) -> State:
    exponent = p[3] + q[1]
    mantissa, top = select(p[3] > -math.inf, p[2] * q[0], 0), greater(exponent, q[3])
    return p[0] * q[0], p[1] + q[1], scaled(mantissa, exponent - top) + scaled(q[2], q[3] - top), top


def _advanced_split_steps(carry: State, state: State) -> State:
    both = _joined_split_steps(carry, state)
    return *_settled(*both[:2]), *_split(*both[2:])


# The same recurrence where nothing on the way may overflow. The operands are a, b and a further exponent of b, and
# the results are a mantissa and an exponent. An exponent of -inf marks a term that is absent, which no factor changes.
SPLIT_LINEAR = Accumulator(
    "split_linear_recurrence",
    Monoid(lambda dtype: (1, 0, 0, -math.inf), _joined_split_steps),
    16,
    lambda a, b, exponent: (*_split(a, a.like(0)), *_split(b, exponent)),
    lambda *state: _settled(*state[2:]),
    Carrying(lambda start: start, _advanced_split_steps, _joined_split_steps),
)
