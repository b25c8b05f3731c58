"""Result types, by the rules of the library whose arrays arrived."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from opwright import dtypes
from opwright.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT64, UINT64, DType
from opwright.ir.node import Node

_CATEGORY = {"bool": 0, "unsigned": 1, "signed": 1, "float": 2, "complex": 3}


@dataclass(frozen=True)
class Promotion:
    integers_widen_floats: bool  # also: whether an array of rank 0 counts as much as any other

    def floating(self, dtype: DType) -> DType:
        """The type of a floating function of `dtype`."""
        if dtype.is_inexact:
            return dtype
        if not self.integers_widen_floats:
            return FLOAT32
        return {1: FLOAT16, 2: FLOAT32}.get(dtype.itemsize, FLOAT64)

    def quotient(self, dtype: DType) -> DType:
        """The type of a ratio or a mean of `dtype`."""
        return dtype if dtype.is_inexact else self.floating(INT64)

    def total(self, dtype: DType) -> DType:
        """The type of a sum or a product of `dtype`."""
        if dtype.is_inexact:
            return dtype
        widen_unsigned = dtype.kind == "unsigned" and self.integers_widen_floats
        return UINT64 if widen_unsigned or dtype is UINT64 else INT64

    def running_total(self, dtype: DType) -> DType:
        """The type of a cumulative sum or product of `dtype`."""
        return self.total(dtype)

    def counting(self, dtype: DType) -> DType:
        """The type of a square, a power or a remainder of `dtype`, none of which is a bool."""
        return INT8 if dtype is BOOL else dtype

    def stored(self, dtype: DType) -> DType:
        """The type of the array in which the library gets a result of `dtype`."""
        return dtype

    def is_weak(self, x: Node) -> bool:
        """Whether x is an array that takes its type from other arrays, as a Python number does. Only JAX has those."""
        return False

    def with_weakness(self, x: Node, is_weak: bool) -> Node:
        return x

    def promoted(self, result: Node, operands: Sequence[Node]) -> Node:
        """A result in the common type of the operands, which is weak if that type is."""
        return result

    def pair(self, a: DType, b: DType) -> DType:
        if a is b or b is BOOL:
            return a
        if a is BOOL:
            return b
        if a.is_complex or b.is_complex:
            return self.pair(a.part, b.part).paired
        if a.is_float != b.is_float:
            real, whole = (a, b) if a.is_float else (b, a)
            widened = self.integers_widen_floats and whole.itemsize > 1
            return self.pair(real, self.floating(whole)) if widened else real
        if a.kind == b.kind:
            return FLOAT32 if a.itemsize == b.itemsize else max(a, b, key=lambda dtype: dtype.itemsize)
        signed, unsigned = (a, b) if a.kind == "signed" else (b, a)
        return FLOAT64 if unsigned is UINT64 else dtypes.signed(max(signed.bits, 2 * unsigned.bits))

    def common(self, nodes: Sequence[Node]) -> DType:
        """Arrays decide; numbers matter only if they are of a higher category."""
        result: DType | None = None
        for rank in range(3):
            members = [node.dtype for node in nodes if self._rank(node) == rank]
            if members:
                found = functools.reduce(self.pair, members)
                if result is None:
                    result = found
                elif _CATEGORY[found.kind] > _CATEGORY[result.kind]:
                    precision = result if result.is_float else self.floating(INT64) if rank == 2 else found
                    result = precision.paired if found.is_complex else precision if found.is_float else found
        assert result is not None
        return result

    def _rank(self, node: Node) -> int:
        return 2 if node.number is not None else int(not node.shape and not self.integers_widen_floats)


NUMPY = Promotion(integers_widen_floats=True)
TORCH = Promotion(integers_widen_floats=False)
