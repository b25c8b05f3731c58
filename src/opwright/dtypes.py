"""The element types, independent of any array library."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Kind = Literal["bool", "unsigned", "signed", "float", "complex"]


@functools.cache
def _numpy_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  # it tells NumPy the name; it is slow to import, and most programs never need it
    return np.dtype(name)


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so compare with `is`."""

    name: str
    kind: Kind
    itemsize: int
    fraction_bits: int = 0  # stored significand bits of a floating type

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_type(self.name)

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_inexact(self) -> bool:
        """Floating or complex: the types that have gradients."""
        return self.kind in ("float", "complex")

    @property
    def part(self) -> DType:
        """The type of the real part."""
        return BY_NAME[f"float{self.bits // 2}"] if self.kind == "complex" else self

    @property
    def paired(self) -> DType:
        """The least complex type that holds this floating type."""
        return COMPLEX128 if self.part is FLOAT64 else COMPLEX64

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_half(self) -> bool:
        return self.kind == "float" and self.itemsize == 2

    @property
    def working(self) -> DType:
        """The type that values of this type have inside a kernel."""
        return FLOAT32 if self.is_half else self

    @property
    def bias(self) -> int:
        """The exponent bias of a floating type, which is also its largest exponent."""
        return (1 << (self.bits - self.fraction_bits - 2)) - 1

    @property
    def smallest(self) -> int:
        """The least value of an integer or bool type."""
        return -(1 << (self.bits - 1)) if self.kind == "signed" else 0

    @property
    def largest(self) -> int:
        """The greatest finite value."""
        if self.is_float:
            return ((2 << self.fraction_bits) - 1) << (self.bias - self.fraction_bits)
        return 1 if self.kind == "bool" else self.smallest + (1 << self.bits) - 1

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest value of a real type, which for a floating one are infinite."""
        return (-math.inf, math.inf) if self.is_float else (self.smallest, self.largest)


BOOL = DType("bool", "bool", 1)
INT8 = DType("int8", "signed", 1)
INT16 = DType("int16", "signed", 2)
INT32 = DType("int32", "signed", 4)
INT64 = DType("int64", "signed", 8)
UINT8 = DType("uint8", "unsigned", 1)
UINT16 = DType("uint16", "unsigned", 2)
UINT32 = DType("uint32", "unsigned", 4)
UINT64 = DType("uint64", "unsigned", 8)
FLOAT16 = DType("float16", "float", 2, 10)
BFLOAT16 = DType("bfloat16", "float", 2, 7)
FLOAT32 = DType("float32", "float", 4, 23)
FLOAT64 = DType("float64", "float", 8, 52)
COMPLEX64 = DType("complex64", "complex", 8)
COMPLEX128 = DType("complex128", "complex", 16)

SIGNED = (INT8, INT16, INT32, INT64)
UNSIGNED = (UINT8, UINT16, UINT32, UINT64)
INTEGERS = SIGNED + UNSIGNED
FLOATING = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
NUMERIC = INTEGERS + FLOATING
ALL = (BOOL, *NUMERIC)  # that a backend sees; a complex value reaches it as its two parts
COMPLEX = (COMPLEX64, COMPLEX128)
WITH_COMPLEX = (*ALL, *COMPLEX)

BY_NAME = {dtype.name: dtype for dtype in WITH_COMPLEX}


def signed(bits: int) -> DType:
    return BY_NAME[f"int{bits}"]


def unsigned(bits: int) -> DType:
    return BY_NAME[f"uint{bits}"]


_parsed: dict[Any, DType] = {}


def parse(op: str, given: Any) -> DType:
    """A type as NumPy, PyTorch or Paddle spells it."""
    try:
        return _parsed[type(given), given]  # naming a type takes microseconds
    except (KeyError, TypeError):
        pass
    dtype = _parse(op, given)
    with contextlib.suppress(TypeError):
        _parsed[type(given), given] = dtype
    return dtype


def _parse(op: str, given: Any) -> DType:
    name = str(given).rpartition(".")[2].lower()
    if name not in BY_NAME:
        try:
            name = "None" if given is None else np.dtype(given).name  # NumPy reads None as float64
        except (TypeError, ValueError, SyntaxError):
            name = repr(given)
    if name not in BY_NAME:
        raise TypeError(f"{op}: the type {name} is not supported; use one of {', '.join(BY_NAME)}")
    return BY_NAME[name]
