"""The standard's types and constants, and what it can ask about them. Any library's types are understood."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.interop import places
from opwright.ir.shapes import MAX_RANK, checked_shape
from opwright.ir.shapes import broadcast_shapes as common_shape

__array_api_version__ = "2025.12"
e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None
bool, float32, float64, complex64, complex128 = np.bool_, np.float32, np.float64, np.complex64, np.complex128
int8, int16, int32, int64 = np.int8, np.int16, np.int32, np.int64
uint8, uint16, uint32, uint64 = np.uint8, np.uint16, np.uint32, np.uint64


def numpy_type(op: str, thing: Any) -> Any:
    """That of an array, or a type as NumPy spells it."""
    is_array = hasattr(thing, "dtype") and not isinstance(thing, type) and hasattr(thing, "shape")
    return dtypes.parse(op, thing.dtype if is_array else thing).numpy


def finfo(type: Any, /) -> Any:
    """The limits of a floating type, or of an array's."""
    import ml_dtypes  # which is slow to import, and knows bfloat16

    return ml_dtypes.finfo(numpy_type("finfo", type))  # type: ignore[no-untyped-call]


def iinfo(type: Any, /) -> Any:
    """The limits of an integer type, or of an array's."""
    return np.iinfo(numpy_type("iinfo", type))


def can_cast(from_: Any, to: Any, /) -> builtins.bool:
    """Whether promotion leads from one type to another, by NumPy's rules."""
    return np.can_cast(numpy_type("can_cast", from_), numpy_type("can_cast", to))


def result_type(*arrays_and_dtypes: Any) -> Any:
    """The common type of arrays, types and Python numbers, by NumPy's rules."""
    numbers = (builtins.bool, int, float, complex)
    return np.result_type(
        *[x.__class__(0) if x.__class__ in numbers else numpy_type("result_type", x) for x in arrays_and_dtypes]
    )


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether a type is another, or is of a kind such as "real floating", or matches one of a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    found = dtypes.parse("isdtype", dtype)
    if not isinstance(kind, str):
        return found is dtypes.parse("isdtype", kind)
    return np.isdtype(found.working.numpy, kind)  # NumPy does not know bfloat16.


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape to which arrays of these shapes broadcast."""
    op = "broadcast_shapes"
    return common_shape(op, [(), *[checked_shape(op, shape) for shape in shapes]])


class _Information:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        return tuple(places.names())

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        places.host_for("default_dtypes", device or "cpu")
        return {"real floating": float64, "complex floating": complex128, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        supported = places.host_for("dtypes", device or "cpu").capabilities.dtypes
        chosen = [each for each in dtypes.WITH_COMPLEX if each.part in supported and not each.is_half]
        return {each.name: each.numpy.type for each in chosen if kind is None or isdtype(each, kind)}


def __array_namespace_info__() -> _Information:
    """The standard's account of the devices and the types. Inside an op, no shape may depend on the data."""
    return _Information()
