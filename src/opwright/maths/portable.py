"""Primitives that not every device has, in terms of those that every device has."""

from __future__ import annotations

from collections.abc import Callable

from opwright.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT16, UINT32, DType
from opwright.maths import scalar
from opwright.maths.scalar import Rewriter, Value, select


def ldexp(x: Value, n: Value) -> Value:
    """Two multiplications, of which only the second may round.

    That needs |floor(n)| <= 2 * bias - 2 and x * 2**floor(n / 2) exact. A NaN x gives NaN for any n.
    """
    first, second = _halves(n)
    return x * first * second


def _halves(n: Value) -> tuple[Value, Value]:
    dtype = n.dtype
    both = (scalar.floor(n) + (2.0**dtype.fraction_bits + 2 * dtype.bias)).unsigned_bits  # lands in the low bits
    first, second = (part << dtype.fraction_bits for part in (both >> 1, both - (both >> 1)))
    return first.view(dtype), second.view(dtype)


def ldexp_without_underflow(x: Value, n: Value) -> Value:
    """The same, for a CPU on which a product that underflows takes many times as long. A sum rounds it instead."""
    dtype, (first, second) = x.dtype, _halves(n)
    half = x * first
    least_normal = ((dtype.bias + 1 << dtype.fraction_bits) - second.unsigned_bits).view(dtype)  # before `second`
    is_tiny = abs(half) < least_normal
    tiny = ((abs(half) + least_normal).unsigned_bits - least_normal.unsigned_bits).view(dtype)
    normal = select(is_tiny, 0, half) * second  # a select after this would let LLVM drop the one before it
    extreme = (normal.bits | select(is_tiny, scalar.copysign(tiny, x), 0).bits).view(dtype)
    whole = (scalar.floor(n) + (2.0**dtype.fraction_bits + dtype.bias)).unsigned_bits << dtype.fraction_bits
    is_usual = abs(n) < dtype.bias - dtype.fraction_bits
    return scalar.rarely(~is_usual, extreme, x * select(is_usual, whole.view(dtype), 0))


def _normalised(x: Value) -> tuple[Value, Value]:
    """The bits of |x| scaled out of the subnormal range, and whether it was scaled."""
    dtype = x.dtype
    tiny = abs(x) < 2.0 ** (1 - dtype.bias)
    return select(tiny, abs(x) * 2.0**dtype.fraction_bits, abs(x)).unsigned_bits, tiny


def exponent(x: Value) -> Value:
    dtype = x.dtype
    bits, scaled = _normalised(x)
    shift = x.like(2.0**dtype.fraction_bits)
    biased = ((bits >> dtype.fraction_bits) | shift.unsigned_bits).view(dtype)
    return biased - select(scaled, shift + (dtype.bias + dtype.fraction_bits), shift + dtype.bias)


def mantissa(x: Value) -> Value:
    bits, _ = _normalised(x)
    return ((bits & ((1 << x.dtype.fraction_bits) - 1)) | x.like(1).unsigned_bits).view(x.dtype)


def _widen_bfloat16(x: Value) -> Value:
    return (x.unsigned_bits.to(UINT32) << 16).view(FLOAT32)


def _round_to_bfloat16(x: Value) -> Value:
    bits = x.unsigned_bits
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(x.eq(x), nearest_even, 0x7FC0).to(UINT16).view(BFLOAT16)


def _holds_bfloat16(x: Value, depth: int = 4) -> bool:
    """Whether an expanded float32 value is sure to need no rounding, as it only picks among widened ones."""
    if x.dtype is not FLOAT32:
        return False
    if x.op == "constant":
        return not scalar.constant_bits(x.number, FLOAT32) & 0xFFFF
    if x.op in ("select", "neg", "abs"):
        return depth > 0 and all(_holds_bfloat16(arg, depth - 1) for arg in x.args if arg.dtype is FLOAT32)
    if x.op != "bitcast" or x.args[0].op != "shl":
        return False
    places = x.args[0].args[1]
    return places.op == "constant" and places.number >= 16


def _as_float16(x: Value) -> Value | None:
    """A float32 value as a float16 one, if at most its sign has changed since it was that."""
    if x.op == "convert" and x.args[0].dtype is FLOAT16:
        return x.args[0]
    if x.op not in ("neg", "abs") or (half := _as_float16(x.args[0])) is None:
        return None
    return (half.unsigned_bits ^ 0x8000 if x.op == "neg" else half.unsigned_bits & 0x7FFF).view(FLOAT16)


def _widen_float16(x: Value) -> Value:
    bits = x.unsigned_bits.to(UINT32)
    magnitude = (bits & 0x7FFF) << 13
    rebiased = magnitude.view(FLOAT32) * 2.0**112  # exact, for subnormals too
    unsigned = select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, rebiased.unsigned_bits)
    return (unsigned | ((bits & 0x8000) << 16)).view(FLOAT32)


def _round_to_float16(x: Value) -> Value:
    size = abs(x)
    bits = size.unsigned_bits
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).unsigned_bits - 0x3F000000  # the last place of 0.5 is float16's smallest step
    finite = select(size < 2.0**-14, subnormal, normal)
    unsigned = select(size < 65520, finite, select(x.eq(x), bits.like(0x7C00), 0x7E00))
    return (unsigned | ((x.unsigned_bits >> 16) & 0x8000)).to(UINT16).view(FLOAT16)


def _round_to_odd(x: Value, dtype: DType) -> Value:
    """float64 to float32, with two more bits than the half type and inexactness kept in the last of them, so
    that a second rounding is still right.
    """
    dropped = (1 << (FLOAT64.fraction_bits - dtype.fraction_bits - 2)) - 1
    return ((x.bits | ((x.bits & dropped) + dropped)) & ~dropped).view(FLOAT64).to(FLOAT32)


def _to_float64_with_odd_tail(x: Value) -> Value:
    """An integer as a float64 that rounds to a half type as the integer itself would."""
    if x.dtype.bits < 64:
        return x.to(FLOAT64)
    sticky = select((x & 0x7FF).ne(0), (x & ~0x7FF) | 0x800, x)
    return select(abs(x.to(FLOAT64)) < 2.0**53, x, sticky).to(FLOAT64)


def convert_half(x: Value, dtype: DType) -> Value:
    """A conversion from or to a half type, by way of float32."""
    if x.dtype.is_half:
        if dtype is not FLOAT32:
            return x.to(FLOAT32).to(dtype)
        return _widen_float16(x) if x.dtype is FLOAT16 else _widen_bfloat16(x)
    if x.dtype is FLOAT32:
        return _round_to_float16(x) if dtype is FLOAT16 else _round_to_bfloat16(x)
    if x.dtype is FLOAT64:
        return _round_to_odd(x, dtype).to(dtype)
    # Integers that float32 would round are beyond float16's range anyway.
    exact = x.dtype.bits <= 16 or dtype is FLOAT16
    return (x.to(FLOAT32) if exact else _to_float64_with_odd_tail(x)).to(dtype)


_EXPANSIONS: dict[str, Callable[..., Value]] = {"ldexp": ldexp, "exponent": exponent, "mantissa": mantissa}


def expander(is_native: Callable[[Value], bool], **others: Callable[..., Value]) -> Rewriter:
    """A rewriter that inlines calls and leaves only the optional primitives that `is_native` accepts."""
    expansions = _EXPANSIONS | others

    def rule(value: Value) -> Value | None:
        if value.op == "call":
            inlined: Value = value.attr.body(*value.args)
            return inlined
        if value.op in expansions and not is_native(value):
            return expansions[value.op](*value.args)
        if value.op == "convert" and value.dtype is BFLOAT16 and _holds_bfloat16(value.args[0]):
            return (value.args[0].unsigned_bits >> 16).to(UINT16).view(BFLOAT16)
        if value.op == "convert" and value.dtype is FLOAT16 and (half := _as_float16(value.args[0])) is not None:
            return half
        if value.op == "convert" and (value.dtype.is_half or value.args[0].dtype.is_half):
            return None if is_native(value) else convert_half(value.args[0], value.dtype)
        return None

    return Rewriter(rule)
