"""JAX's result types, found by asking it.

A weak array takes its type from other arrays, as a Python number does. In a graph, a node that only copies its argument
marks it, so that weakness survives simplification and tells plans apart.

While `jax_enable_x64` is off, 64-bit nodes still occur: indices, Python's numbers, and wide accumulators. They keep
their width among themselves, and are narrowed where they reach the user.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from opwright import dtypes
from opwright.dtypes import ALL, BOOL, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import Elementwise, RangeError, cast, is_cast, same
from opwright.ir.kinds import Constant, Derived, Input, Map, Reshape, View
from opwright.ir.node import Formula, Node
from opwright.ir.promotion import Promotion
from opwright.maths.scalar import Value

_NARROWER = {INT64: INT32, UINT64: UINT32, FLOAT64: FLOAT32, COMPLEX128: COMPLEX64}
_PYTHON_TYPES = {"bool": bool, "unsigned": int, "signed": int, "float": float, "complex": complex}

_WEAK, _STRONG = (
    Elementwise(name, lambda x: x, same(ALL), 0, [lambda t, *_: t], keeps_zeros=True, is_symmetric=True)
    for name in ("weak", "strong")
)


def _exceeds_32_bits(x: Value) -> Value:
    return x.to(_NARROWER[x.dtype]).to(x.dtype).ne(x)


_TOO_WIDE = Elementwise("exceeds_32_bits", _exceeds_32_bits, same(ALL, BOOL), 3)


def _too_wide(position: tuple[int, ...], value: int) -> Exception:
    return RangeError(f"the result {value} does not fit JAX's 32-bit integers; turn on jax_enable_x64")


@functools.cache
def _result_of(function: Callable[[Any], Any], dtype: DType, x64: bool) -> DType:
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
        return dtypes.parse("jax", jax.eval_shape(function, jax.ShapeDtypeStruct((1,), dtype.numpy)).dtype)


@functools.cache
def _joined(kinds: frozenset[DType | type], x64: bool) -> tuple[DType, bool]:
    """The least upper bound in JAX's lattice, and whether it is weak. Python's types stand for weak ones."""
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
        given = [kind.numpy if isinstance(kind, DType) else kind for kind in kinds]
        dtype, is_weak = jax.dtypes.result_type(*given, return_weak_type_flag=True)
    return dtypes.parse("jax", dtype), is_weak


@functools.cache
def _weakness_of(position: int) -> Formula:
    return lambda operands: operands[position].weak_type


def origin(x: Node) -> Node:
    """The node whose elements x only selects or rearranges, and whose weakness it has."""
    while x.number is None and isinstance(x, View | Reshape | Derived):
        x = x.args[0]
    return x


def is_marked_weak(x: Node) -> bool:
    return isinstance(x, Map) and x.record is _WEAK


@dataclass(frozen=True)
class JaxPromotion(Promotion):
    x64: bool

    def _asked(self, function: Callable[[Any], Any], dtype: DType) -> DType:
        return _result_of(function, dtype, self.x64 or dtype in _NARROWER)

    def floating(self, dtype: DType) -> DType:
        return self._asked(jnp.exp, dtype)

    def quotient(self, dtype: DType) -> DType:
        return self._asked(jnp.mean, dtype)

    def total(self, dtype: DType) -> DType:
        return self._asked(jnp.sum, dtype)

    def running_total(self, dtype: DType) -> DType:
        return self._asked(jnp.cumsum, dtype)

    def counting(self, dtype: DType) -> DType:
        return self._asked(jnp.square, dtype)

    def stored(self, dtype: DType) -> DType:
        return dtype if self.x64 else _NARROWER.get(dtype, dtype)

    def pair(self, a: DType, b: DType) -> DType:
        return _joined(frozenset([a, b]), self.x64 or a in _NARROWER or b in _NARROWER)[0]

    def common(self, nodes: Sequence[Node]) -> DType:
        return self._join(nodes)[0]

    def _join(self, nodes: Sequence[Node]) -> tuple[DType, bool]:
        kinds = frozenset([_PYTHON_TYPES[x.dtype.kind] if self.is_weak(x) else x.dtype for x in nodes])
        is_wide = all(x.number is not None for x in nodes) or not kinds.isdisjoint(_NARROWER)
        return _joined(kinds, self.x64 or is_wide)

    def is_weak(self, x: Node) -> bool:
        x = origin(x)
        if not isinstance(x, Input) or x.number is not None:
            return x.dtype is not BOOL and (x.number is not None or is_marked_weak(x))
        trace = context.current()
        if x.position not in range(len(trace.operands)):  # a cotangent that is yet to come
            return False
        is_captured = x.position >= len(trace.operands) - len(trace.captured)
        return bool(trace.operands[x.position].weak_type if is_captured else trace.read(_weakness_of(x.position)))

    def with_weakness(self, x: Node, is_weak: bool) -> Node:
        if x.dtype is BOOL or self.is_weak(x) == is_weak:
            return x
        return Map(x.shape, x.dtype, (x,), _WEAK if is_weak else _STRONG)

    def promoted(self, result: Node, operands: Sequence[Node]) -> Node:
        return self.with_weakness(result, self._join(operands)[1])

    def narrowed(self, x: Node, checks: list[Check]) -> Node:
        """x in the type that JAX stores. An integer that may not fit gets a check."""
        dtype = self.stored(x.dtype)
        if dtype is x.dtype:
            return x
        if isinstance(x, Map) and (x.record in (_WEAK, _STRONG) or x.record.selects):
            return Map(x.shape, dtype, tuple([self.narrowed(arg, checks) for arg in x.args]), x.record)
        if isinstance(x, View | Reshape) and x.source.size <= x.size:  # or the check would cover what is left out
            return x.with_args((self.narrowed(x.source, checks), *x.args[1:]))  # these take their source's type
        if is_cast(x) and x.args[0].dtype not in (INT64, UINT64):  # so that a float saturates at the narrow limits
            return _converted(x.args[0], dtype)
        if isinstance(x, Constant) and dtype.is_integer and dtype.smallest <= x.value <= dtype.largest:
            return shapes.constant(x.value, dtype, x.shape)
        if dtype.is_integer:
            checks.append(Check(Map(x.shape, BOOL, (x,), _TOO_WIDE), x, _too_wide))
        return cast(x, dtype)


def _converted(x: Node, dtype: DType) -> Node:
    """x as a strong array of `dtype`."""
    return Map(x.shape, dtype, (x,), _STRONG) if x.dtype is dtype else cast(x, dtype)
