"""The scalar IR: a pure expression graph of correctly rounded primitives.

Every backend gives a primitive the same bits, so a function written here has one result on all devices.
Python numbers take the type of the other operand; two values must already have the same type.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from opwright import dtypes
from opwright.dtypes import BOOL, FLOAT32, DType

Operand: TypeAlias = "Value | float"


class Value:
    """One node. `op` names the primitive, and `attr` holds whatever is fixed at compile time."""

    __slots__ = ("args", "attr", "dtype", "op")

    def __init__(self, op: str, dtype: DType, args: tuple[Value, ...] = (), attr: Any = None) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.attr = attr

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}>"

    def __bool__(self) -> bool:
        raise TypeError("a kernel value has no truth value; use select()")

    @property
    def number(self) -> float:
        """The value of a constant."""
        return float.fromhex(self.attr) if self.dtype.is_inexact else int(self.attr)

    def like(self, other: Operand) -> Value:
        """`other` as a value of this type."""
        if not isinstance(other, Value):
            return constant(other, self.dtype)
        if other.dtype is not self.dtype:
            raise TypeError(f"cannot mix {self.dtype} and {other.dtype} in one primitive")
        return other

    def _with(self, op: str, other: Operand, result: DType | None = None) -> Value:
        return Value(op, result or self.dtype, (self, self.like(other)))

    def __add__(self, other: Operand) -> Value:
        return self._with("add", other)

    def __radd__(self, other: float) -> Value:
        return self._with("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._with("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._with("mul", other)

    def __rmul__(self, other: float) -> Value:
        return self._with("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        """Floating division, or integer division towards zero by a divisor that is neither 0 nor -1."""
        return self._with("div", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return Value("neg", self.dtype, (self,)) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Value:
        return Value("abs", self.dtype, (self,)) if self.dtype.is_float else select(self < 0, -self, self)

    def __and__(self, other: Operand) -> Value:
        return self._with("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._with("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._with("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        """Shift by a count in [0, bits)."""
        return self._with("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        """Shift by a count in [0, bits); signed types keep their sign."""
        return self._with("shr", other)

    def __lt__(self, other: Operand) -> Value:
        return self._with("lt", other, BOOL)

    def __le__(self, other: Operand) -> Value:
        return self._with("le", other, BOOL)

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self.like(other) <= self

    # `==` stays identity, so that values can be dictionary keys.
    def eq(self, other: Operand) -> Value:
        return self._with("eq", other, BOOL)

    def ne(self, other: Operand) -> Value:
        """True also where either side is NaN."""
        return ~self.eq(other)

    def to(self, dtype: DType) -> Value:
        """Convert, rounding to nearest; floats go to integers towards zero, and integers wrap.

        A float outside the integer type's range gives an unspecified value, which differs between devices.
        """
        if dtype is self.dtype:
            return self
        if dtype is BOOL:
            return self.to(self.dtype.working).ne(0)
        return Value("convert", dtype, (self,))

    def view(self, dtype: DType) -> Value:
        """Read the same bits as another type of the same width."""
        if dtype.bits != self.dtype.bits:
            raise TypeError(f"cannot view {self.dtype} as {dtype}")
        return self if dtype is self.dtype else Value("bitcast", dtype, (self,))

    @property
    def bits(self) -> Value:
        """The bit pattern as a signed integer."""
        return self.view(dtypes.signed(self.dtype.bits))

    @property
    def unsigned_bits(self) -> Value:
        return self.view(dtypes.unsigned(self.dtype.bits))


def rounded(number: float, dtype: DType) -> float:
    """The nearest number of a working type; integers wrap."""
    if dtype is BOOL:
        return int(bool(number))
    if not dtype.is_inexact:
        return (int(number) - dtype.smallest) % (1 << dtype.bits) + dtype.smallest
    if dtype.part is not FLOAT32:
        return float(number)
    try:
        return float(struct.unpack("<f", struct.pack("<f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def constant(number: float, dtype: DType) -> Value:
    # Text keeps -0.0 apart from 0.0 and makes NaN equal to itself.
    exact = rounded(number, dtype)
    return Value("constant", dtype, (), float(exact).hex() if dtype.is_inexact else exact)


def constant_bits(number: float, dtype: DType) -> int:
    """The bit pattern of a float32 or a float64."""
    return int.from_bytes(struct.pack("<f" if dtype is FLOAT32 else "<d", number), "little")


def as_word(number: float, dtype: DType) -> int:
    """A number as a kernel's argument: a signed 64-bit word with its bits at the low end."""
    return int(rounded(constant_bits(rounded(number, dtype), dtype) if dtype.is_float else number, dtypes.INT64))


def _alike(*operands: Operand) -> tuple[Value, ...]:
    model = next(operand for operand in operands if isinstance(operand, Value))
    return tuple(map(model.like, operands))


def _primitive(op: str, *operands: Operand) -> Value:
    args = _alike(*operands)
    return Value(op, args[0].dtype, args)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once."""
    return _primitive("fma", a, b, c)


def sqrt(x: Value) -> Value:
    return _primitive("sqrt", x)


def floor(x: Value) -> Value:
    return _primitive("floor", x)


def rint(x: Value) -> Value:
    """The nearest integer, ties to even."""
    return _primitive("rint", x)


def copysign(magnitude: Operand, sign: Operand) -> Value:
    return _primitive("copysign", magnitude, sign)


def ldexp(x: Value, n: Value) -> Value:
    """x * 2**floor(n), rounded once. n is floating; see `portable.ldexp` for the domain."""
    return _primitive("ldexp", x, n)


def exponent(x: Value) -> Value:
    """floor(log2(|x|)) as a float, for finite non-zero x, subnormals included; otherwise unspecified."""
    return _primitive("exponent", x)


def mantissa(x: Value) -> Value:
    """|x| / 2**exponent(x), in [1, 2), for finite non-zero x; otherwise unspecified."""
    return _primitive("mantissa", x)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    sides = _alike(if_true, if_false)
    return Value("select", sides[0].dtype, (condition, *sides))


def lesser(a: Operand, b: Operand) -> Value:
    """a if a < b else b, so b when either is NaN. One instruction on x86."""
    first, second = _alike(a, b)
    return select(first < second, first, second)


def greater(a: Operand, b: Operand) -> Value:
    """a if a > b else b, so b when either is NaN."""
    first, second = _alike(a, b)
    return select(first > second, first, second)


def lookup(table: Sequence[float], index: Value, dtype: DType) -> Value:
    """table[index % len(table)]. The length is a power of two; tables of up to 128 bytes stay in registers."""
    if len(table) & (len(table) - 1):
        raise ValueError("the length of a table must be a power of two")
    return Value("lookup", dtype, (index,), tuple(rounded(entry, dtype) for entry in table))


def rarely_each(condition: Value, rare: Sequence[Value], usual: Sequence[Value]) -> tuple[Value, ...]:
    """select() on several pairs, where whatever only `rare` needs is skipped unless a lane takes it."""
    branch = Value("rarely", BOOL, (condition, *usual, *rare))
    return tuple(Value("item", side.dtype, (branch,), position) for position, side in enumerate(usual))


def rarely(condition: Value, rare: Operand, usual: Value) -> Value:
    return rarely_each(condition, (usual.like(rare),), (usual,))[0]


def as_select(item: Value) -> Value:
    """An item of a `rarely`, for a device that cannot branch."""
    condition, *sides = item.args[0].args
    return select(condition, sides[len(sides) // 2 + item.attr], sides[item.attr])


def eager_args(value: Value) -> tuple[Value, ...]:
    """The arguments that are needed whichever way a `rarely` goes."""
    return value.args[: len(value.args) // 2 + 1] if value.op == "rarely" else value.args


def walk(
    roots: Iterable[Value],
    known: Container[Value] = (),
    args_of: Callable[[Value], tuple[Value, ...]] | None = None,
) -> list[Value]:
    """The values under `roots` that are not `known`, arguments first."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        value, ready = stack.pop()
        if ready:
            order.append(value)
        elif value not in seen and value not in known:
            seen.add(value)
            stack.append((value, True))
            stack.extend([(arg, False) for arg in reversed(args_of(value) if args_of else value.args)])
    return order


class Rewriter:
    """Rebuilds expressions with equal nodes shared. `rule` gives a node's replacement, or None to keep it."""

    def __init__(self, rule: Callable[[Value], Value | None] = lambda value: None) -> None:
        self._rule = rule
        self._result: dict[Value, Value] = {}
        self._shared: dict[Hashable, Value] = {}

    def made(self) -> Iterable[Value]:
        return self._shared.values()

    def __call__(self, root: Value) -> Value:
        result, shared = self._result, self._shared
        for value in walk((root,), result):
            args = tuple([result[arg] for arg in value.args])
            key = (value.op, value.dtype, args, value.attr)
            if key not in shared:
                rebuilt = Value(value.op, value.dtype, args, value.attr)
                replacement = self._rule(rebuilt)
                final = shared[key] = rebuilt if replacement is None else self(replacement)
                result[final] = final
            result[value] = shared[key]
        return result[root]
