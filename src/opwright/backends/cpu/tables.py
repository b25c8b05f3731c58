"""Look-ups in small tables: by permuting registers where the target can, and otherwise from memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from llvmlite import ir

from opwright import dtypes
from opwright.backends.cpu import vectors
from opwright.backends.cpu.target import Target
from opwright.backends.cpu.transpose import transposed
from opwright.backends.cpu.vectors import I64, POINTER, Builder, Register, call
from opwright.dtypes import FLOAT32, INT32, DType
from opwright.maths.scalar import Value

_REGISTER_BYTES = 128
_PIECE_BYTES = 16  # of a row, loaded at once; every target shuffles well within so many


def _resized(builder: Builder, index: Register, dtype: DType) -> Register:
    """Only its lowest bits count."""
    kind, bits = vectors.vector_type(dtype, index.type.count), index.type.element.width
    return index if bits == dtype.bits else (builder.trunc if bits > dtype.bits else builder.zext)(index, kind)


class Tables:
    """`values()` gives all the values that the function may come to emit."""

    def __init__(self, builder: Builder, target: Target, values: Callable[[], Iterable[Value]]) -> None:
        self._builder, self._target, self._values = builder, target, values
        self._stored: dict[tuple[tuple[float, ...], DType], Register] = {}

    def found(self, lookup: Value, index: Register) -> dict[Value, Register]:
        """This look-up, and any with the same index that come at no further cost."""
        builder, table, dtype = self._builder, lookup.attr, lookup.dtype
        fits = dtype.bits >= 32 and len(table) * dtype.itemsize <= _REGISTER_BYTES and index.type.count > 1
        if fits and self._target.name == "avx512":
            index = _resized(builder, index, dtypes.signed(dtype.bits))
            return {
                lookup: vectors.piecewise(builder, lambda i: self._permute(table, dtype, i), 512 // dtype.bits, index)
            }
        index = _resized(builder, index, INT32)
        if fits and self._target.name == "avx2" and dtype is FLOAT32:
            return {lookup: vectors.piecewise(builder, lambda i: self._permute_and_blend(table, i), 8, index)}
        return self._loaded(lookup, builder.and_(index, vectors.uniform(len(table) - 1, INT32, index.type.count)))

    def _loaded(self, lookup: Value, index: Register) -> dict[Value, Register]:
        """The tables that share an index are the columns of one. Each lane loads a piece of its row."""
        builder, dtype, lanes = self._builder, lookup.dtype, index.type.count
        alike = lookup.args, dtype, len(lookup.attr)
        columns = [v for v in self._values() if v.op == "lookup" and (v.args, v.dtype, len(v.attr)) == alike]
        columns = list(dict.fromkeys([*columns, lookup]))
        side = min(_PIECE_BYTES // dtype.itemsize, lanes & -lanes, 1 << (len(columns) - 1).bit_length())
        columns += columns[-1:] * (-len(columns) % side)
        first = columns.index(lookup) // side * side
        start = self._address(tuple([n for row in zip(*[c.attr for c in columns], strict=True) for n in row]), dtype)

        def piece(lane: int) -> Register:
            row = builder.mul(builder.zext(vectors.lane(builder, index, lane), I64), I64(len(columns)))
            address = builder.gep(start, [builder.add(row, I64(first))], source_etype=vectors.element_type(dtype))
            return builder.load(address, typ=vectors.vector_type(dtype, side), align=1)

        rows = [vectors.join(builder, [piece(lane) for lane in range(i, lanes, side)]) for i in range(side)]
        return dict(zip(columns[first:], transposed(builder, rows, 1), strict=False))

    def _address(self, table: tuple[float, ...], dtype: DType) -> Register:
        if (table, dtype) not in self._stored:
            entries, module = vectors.sequence(table, dtype), self._builder.module
            stored = ir.GlobalVariable(module, entries.type, module.get_unique_name("table"))
            stored.initializer, stored.global_constant = entries, True
            stored.linkage, stored.align = "private", 64
            self._stored[table, dtype] = vectors.Spelled(POINTER, stored.get_reference())
        return self._stored[table, dtype]

    def _permute(self, table: tuple[float, ...], dtype: DType, index: Register) -> Register:
        """One AVX-512 permute, which reads only the index bits that it needs."""
        lanes = index.type.count
        result = vectors.vector_type(dtype, lanes)
        if len(table) <= lanes:
            kind = ("s" if dtype.bits == 32 else "d") + ("f" if dtype.is_float else "i")
            entries = vectors.sequence(table * (lanes // len(table)), dtype)
            return call(self._builder, f"llvm.x86.avx512.permvar.{kind}.512", result, entries, index)
        kind = {32: ("d", "ps"), 64: ("q", "pd")}[dtype.bits][dtype.is_float]
        low, high = vectors.sequence(table[:lanes], dtype), vectors.sequence(table[lanes:], dtype)
        return call(self._builder, f"llvm.x86.avx512.vpermi2var.{kind}.512", result, low, index, high)

    def _permute_and_blend(self, table: tuple[float, ...], index: Register) -> Register:
        builder = self._builder
        if len(table) <= 8:
            entries = vectors.sequence(table * (8 // len(table)), FLOAT32)
            return call(builder, "llvm.x86.avx2.permps", entries.type, entries, index)
        half = len(table) // 2
        bit_as_sign = builder.shl(index, vectors.uniform(32 - half.bit_length(), INT32, 8))
        upper = builder.icmp_signed("<", bit_as_sign, vectors.uniform(0, INT32, 8))
        low, high = self._permute_and_blend(table[:half], index), self._permute_and_blend(table[half:], index)
        return builder.select(upper, high, low)
