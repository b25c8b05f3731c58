"""LLVM vector types, constants and shuffles. A uniform value is a vector of one lane."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from opwright.dtypes import BOOL, FLOAT32, FLOAT64, DType, signed

# llvmlite has no type annotations.
Builder: TypeAlias = Any
Register: TypeAlias = Any
LLVMType: TypeAlias = Any

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
POINTER = ir.PointerType()
VOID = ir.VoidType()


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite lacks this type."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()


def element_type(dtype: DType) -> LLVMType:
    """Half types are held as their bits; nothing computes with them."""
    if dtype is FLOAT32:
        return ir.FloatType()
    if dtype is FLOAT64:
        return ir.DoubleType()
    return I1 if dtype is BOOL else ir.IntType(dtype.bits)


@functools.cache
def vector_type(dtype: DType, lanes: int) -> LLVMType:
    return ir.VectorType(element_type(dtype), lanes)


class Spelled(ir.Value):  # type: ignore[misc]
    """A constant given as its text; llvmlite's own vector constants hold an object for each lane."""

    def __init__(self, kind: LLVMType, text: str) -> None:
        self.type, self.text = kind, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def get_reference(self) -> str:
        return self.text


def literal(number: float, dtype: DType) -> str:
    if dtype is FLOAT32 or dtype is FLOAT64:
        return f"0x{struct.pack('>d', number).hex()}"
    return str(bool(number)).lower() if dtype is BOOL else str(int(number))


def uniform(number: float, dtype: DType, lanes: int) -> Register:
    text = f"splat ({element_type(dtype)} {literal(number, dtype)})"
    return Spelled(vector_type(dtype, lanes), text)


def sequence(numbers: Sequence[float], dtype: DType) -> Register:
    element = str(element_type(dtype))
    text = ", ".join([f"{element} {literal(number, dtype)}" for number in numbers])
    return Spelled(vector_type(dtype, len(numbers)), f"<{text}>")


def poison(kind: LLVMType) -> Register:
    return Spelled(kind, "poison")


class _Shuffle(ir.Instruction):  # type: ignore[misc]
    """llvmlite's own shuffle builds and checks an object for each lane, which dominates small compiles."""

    def __init__(self, block: Any, first: Register, second: Register, picks: Sequence[int]) -> None:
        super().__init__(block, ir.VectorType(first.type.element, len(picks)), "shufflevector", [first, second])
        self.picks = picks

    def descr(self, text: list[str]) -> None:
        sources = ", ".join(f"{source.type} {source.get_reference()}" for source in self.operands)
        picks = ", ".join([f"i32 {pick}" if pick >= 0 else "i32 poison" for pick in self.picks])
        text.append(f"shufflevector {sources}, <{len(self.picks)} x i32> <{picks}>\n")


def shuffle(builder: Builder, first: Register, second: Register | None, picks: Sequence[int]) -> Register:
    """Lanes picked from `first` followed by `second`; a negative pick leaves the lane undefined."""
    instruction = _Shuffle(builder.block, first, poison(first.type) if second is None else second, picks)
    builder._insert(instruction)
    return instruction


def spread(builder: Builder, vector: Register, lanes: int) -> Register:
    """A uniform value in every lane; a full vector as it is."""
    if vector.type.count == lanes:
        return vector
    if vector.type.element == I1:  # LLVM would shuffle it a bit at a time, inside the loop
        dtype = signed(max(128 >> (lanes - 1).bit_length(), 8))  # enough to fill a register
        wide = opaque(builder, spread(builder, builder.sext(vector, vector_type(dtype, 1)), lanes))
        return builder.icmp_signed("<", wide, uniform(0, dtype, lanes))
    return shuffle(builder, vector, None, [0] * lanes)


def from_scalar(builder: Builder, scalar: Register) -> Register:
    return builder.insert_element(poison(ir.VectorType(scalar.type, 1)), scalar, I32(0))


def lane(builder: Builder, vector: Register, position: int = 0) -> Register:
    return builder.extract_element(vector, I32(position))


def part(builder: Builder, vector: Register, start: int, lanes: int) -> Register:
    """`lanes` lanes from `start`, undefined past the end."""
    count = vector.type.count
    if start == 0 and lanes == count:
        return vector
    return shuffle(builder, vector, None, [i if i < count else -1 for i in range(start, start + lanes)])


def join(builder: Builder, parts: Sequence[Register]) -> Register:
    """Equal vectors end to end."""
    lanes = len(parts) * parts[0].type.count
    while len(parts) > 1:
        parts = [*parts, *[poison(parts[0].type)] * (len(parts) % 2)]
        picks = range(2 * parts[0].type.count)
        parts = [shuffle(builder, parts[i], parts[i + 1], picks) for i in range(0, len(parts), 2)]
    return part(builder, parts[0], 0, lanes)


def piecewise(builder: Builder, operation: Callable[..., Register], lanes: int, *vectors: Register) -> Register:
    """Apply an operation that takes exactly `lanes` lanes to vectors of any width."""
    count = vectors[0].type.count
    pieces = [
        operation(*[part(builder, vector, start, lanes) for vector in vectors]) for start in range(0, count, lanes)
    ]
    return part(builder, join(builder, pieces), 0, count)


def suffix(kind: LLVMType) -> str:
    """How a type is spelled in the name of an overloaded intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else str(kind.intrinsic_name)


def call(builder: Builder, name: str, result: LLVMType, *args: Register) -> Register:
    """Call an intrinsic or an external function, declared on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args)


def fenced(builder: Builder, vector: Register) -> Register:
    """A floating vector that LLVM does not look through."""
    return call(builder, f"llvm.arithmetic.fence.{suffix(vector.type)}", vector.type, vector)


def bytes_of(element: LLVMType) -> int:
    return {"float": 4, "double": 8}.get(str(element)) or element.width // 8


def opaque(builder: Builder, vector: Register) -> Register:
    """The same vector, which LLVM does not look through if it fills registers."""
    size = vector.type.count * bytes_of(vector.type.element)
    if size < 16 or size & (size - 1):
        return vector
    kind = vector_type(FLOAT32, size // 4)
    return builder.bitcast(fenced(builder, builder.bitcast(vector, kind)), vector.type)


def any_lane(builder: Builder, mask: Register) -> Register:
    bits = ir.IntType(mask.type.count)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


class _OrderedLoad(ir.Instruction):  # type: ignore[misc]
    def descr(self, text: list[str]) -> None:
        text.append(f"load volatile {self.type}, ptr {self.operands[0].get_reference()}, align 1\n")


def load_in_order(builder: Builder, pointer: Register, kind: LLVMType) -> Register:
    """LLVM keeps such loads in the order in which they are emitted."""
    instruction = _OrderedLoad(builder.block, kind, "load", [pointer])
    builder._insert(instruction)
    return instruction


class _Freeze(ir.Instruction):  # type: ignore[misc]
    def descr(self, text: list[str]) -> None:
        text.append(f"freeze {self.type} {self.operands[0].get_reference()}\n")


def freeze(builder: Builder, value: Register) -> Register:
    """Turn poison into some fixed value. llvmlite has no builder method for it."""
    instruction = _Freeze(builder.block, value.type, "freeze", [value])
    builder._insert(instruction)
    return instruction
