"""Random numbers as functions of a key and a counter, so that any element can be computed alone, in any order.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). It needs only 32-bit sums,
rotations and exclusive ors, which every vector unit has.
"""

from __future__ import annotations

from typing import NamedTuple

from opwright.dtypes import FLOAT32, INT32, UINT32, UINT64, DType
from opwright.maths.normal import inverse_inside
from opwright.maths.scalar import Value, constant, copysign, floor, fma, greater, lesser, rarely

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_INJECTIONS = 5  # of the key, each after four rounds
_WORD = (1 << 32) - 1


class Words(NamedTuple):
    """64 bits as two uint32."""

    high: Value
    low: Value

    @property
    def joined(self) -> Value:
        return (self.high.to(UINT64) << 32) | self.low.to(UINT64)


def words(number: Value) -> Words:
    """Of an integer of any type, in two's complement."""
    return Words((number.to(UINT64) >> 32).to(UINT32), number.to(UINT32))


def counter(position: Value, is_short: bool) -> Words:
    """A position that is known to fit int32 needs no 64-bit arithmetic."""
    return Words(constant(0, UINT32), position.to(INT32).view(UINT32)) if is_short else words(position)


def threefry(key: Words, count: Words) -> Words:
    schedule = (*key, key.high ^ key.low ^ _PARITY)
    a, b = count.high + key.high, count.low + key.low
    for injection in range(1, _INJECTIONS + 1):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            a = a + b
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        a, b = a + schedule[injection % 3], b + (schedule[(injection + 1) % 3] + injection)
    return Words(a, b)


# Each sampler takes a key, a counter, the type of its result, and the parameters of its distribution.


def bits(key: Words, count: Words, dtype: DType) -> Value:
    block = threefry(key, count)
    return block.joined if dtype.bits == 64 else (block.high ^ block.low).to(dtype)


def uniform(key: Words, count: Words, dtype: DType) -> Value:
    """The bits become the fraction of a number in [1, 2). A half type's result stays below 1 when it is rounded."""
    working = dtype.working
    one = constant(1, working)
    fraction = bits(key, count, one.unsigned_bits.dtype) >> (working.bits - working.fraction_bits)
    drawn = (fraction | one.unsigned_bits).view(working) - 1
    return lesser(drawn, 1 - 2.0 ** -(dtype.fraction_bits + 1)) if dtype.is_half else drawn


def normal(key: Words, count: Words, dtype: DType) -> Value:
    """By inverting the distribution. Both tails together get a probability of 62 bits, and so reach 9 deviations."""
    block = threefry(key, count)
    high, low = ((word >> 1).view(INT32).to(dtype.working) for word in block)
    tails = fma(high, 2.0**-31, fma(low, 2.0**-62, 2.0**-63))
    size = inverse_inside("NDTRI", 1 - tails, fma(-tails, tails, 2 * tails))
    return copysign(size, (block.high << 31).view(FLOAT32).to(dtype.working))


def bernoulli(key: Words, count: Words, dtype: DType, p: Value) -> Value:
    """Whether the block, as a fraction of 2**64, is below p. So a tiny p is as exact in float32 as in float64."""
    block = threefry(key, count)
    scaled = lesser(greater(p, 0), 1 - 2.0 ** -(p.dtype.fraction_bits + 1)) * 2.0**32
    high, low = floor(scaled).to(UINT32), ((scaled - floor(scaled)) * 2.0**32).to(UINT32)
    return (block.high < high) | (block.high.eq(high) & (block.low < low)) | (p >= 1)


def _scaled(block: Words, last: Value) -> tuple[Value, Value]:
    """The high and the low half of the 128 bits of block * (last + 1)."""
    high, low = (word.to(UINT64) for word in block)
    last_high, last_low = last >> 32, last & _WORD
    bottom = low * last_low + low
    middle = high * last_low + high + (bottom >> 32)
    other = low * last_high + (middle & _WORD)
    return high * last_high + (middle >> 32) + (other >> 32), (other << 32) | (bottom & _WORD)


def integers(key: Words, count: Words, dtype: DType, first: Value, last: Value) -> Value:
    """`first` plus the whole part of the number of choices times a fraction of 128 random bits.

    Later bits are looked at only if they could carry into the whole part. The second block's counter is no element's.
    """
    most, block = last.to(UINT64) - first.to(UINT64), threefry(key, count)
    whole, fraction = _scaled(block, most)
    further = _scaled(threefry(key, Words(count.high ^ (1 << 31), count.low)), most)[0]
    exact = rarely(~fraction < most, whole + (~fraction < further).to(UINT64), whole)
    short = block.high.to(UINT64) * (most & _WORD) + block.high.to(UINT64)
    return (first.to(UINT64) + rarely((~short & _WORD) < most, exact, short >> 32)).to(dtype)
