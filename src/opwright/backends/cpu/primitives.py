"""Each primitive of the scalar IR as LLVM vector instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from opwright.backends.cpu import vectors
from opwright.backends.cpu.tables import Tables
from opwright.backends.cpu.target import Target
from opwright.backends.cpu.vectors import I32, Builder, Register, call, suffix
from opwright.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType
from opwright.maths import portable
from opwright.maths.scalar import Value, eager_args, greater, rarely, walk

# LLVM builder methods for floating, signed, and unsigned or bool operands.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
}
_COMPARE = ("fcmp_ordered", "icmp_signed", "icmp_unsigned")
_RELATIONS = {"lt": "<", "le": "<=", "eq": "=="}
_INTRINSICS = {name: name for name in ("fma", "sqrt", "floor", "rint", "copysign")} | {"abs": "fabs"}
_AVX512_NAMES = {"ldexp": "scalef", "exponent": "getexp", "mantissa": "getmant"}
_CURRENT_ROUNDING = 4
_MANTISSA_FROM_ONE_TO_TWO_UNSIGNED = 4
_SUBNORMAL_CLASS = 0x20


def is_native(target: Target, value: Value) -> bool:
    """Whether the target has an instruction for an optional primitive."""
    if value.op == "convert" and (value.args[0].dtype, value.dtype) == (FLOAT32, BFLOAT16):
        return target.name == "avx512" and "+avx512bf16" in target.features
    if value.op == "convert":
        return target.name != "generic" and {value.dtype, value.args[0].dtype} == {FLOAT16, FLOAT32}
    return target.name == "avx512"


def _column(dtype: DType) -> int:
    return 0 if dtype.is_float else 1 if dtype.kind == "signed" else 2


def _divided_as_floats(a: Value, b: Value) -> Value:
    """No vector instruction divides integers. The quotient of exact floats rounds across no integer."""
    floating = FLOAT32 if a.dtype.bits <= 16 else FLOAT64
    top, bottom = a.to(floating), b.to(floating)
    quotient = (top / bottom).to(a.dtype)
    if a.dtype.bits < 64:
        return quotient
    return rarely(greater(abs(top), abs(bottom)) >= 2.0**53, Value("div", a.dtype, (a, b), "lane by lane"), quotient)


class Emitter:
    """Emits expanded scalar IR on demand, each value once for as long as its scope lasts.

    A value has one lane or `lanes`. `leaf` emits whatever is not a primitive, such as a load.
    """

    def __init__(self, builder: Builder, target: Target, leaf: Callable[[Value], Register], tables: Tables) -> None:
        self.builder = builder
        self.target = target
        self.known: dict[Value, Register] = {}
        self._leaf = leaf
        self._tables = tables

    def __call__(self, root: Value, lanes: int = 1) -> Register:
        """`root`, spread to `lanes` if it is uniform."""
        if root.op == "constant":
            return vectors.uniform(root.number, root.dtype, lanes)
        for value in walk((root,), self.known, eager_args):
            if value.op != "constant" and value not in self.known:
                self.known[value] = self._emit(value)
        result = self.known[root]
        if lanes == 1 or result.type.count == lanes:
            return result
        if root.dtype is BOOL and self.target.name == "avx512":  # one move to a mask register
            bits = self.builder.sext(vectors.lane(self.builder, result), ir.IntType(lanes))
            return self.builder.bitcast(bits, vectors.vector_type(BOOL, lanes))
        return vectors.spread(self.builder, result, lanes)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what was emitted inside, as a branch or a loop body must."""
        outer = self.known
        self.known = dict(outer)
        yield
        self.known = outer

    def _lanes(self, values: Sequence[Value]) -> int:
        return max([1, *[self(value).type.count for value in values if value.op != "constant"]])

    def _emit(self, value: Value) -> Register:
        builder, op = self.builder, value.op
        if op == "rarely":
            return self._rarely(value)
        if op == "item":
            return self.known[value.args[0]][value.attr]
        if op not in _PRIMITIVES:
            return self._leaf(value)
        lanes = self._lanes(value.args)
        args = [self(arg, lanes) for arg in value.args]
        result = vectors.vector_type(value.dtype, lanes)
        if op == "div" and value.dtype.is_integer and lanes > 1 and value.attr is None:
            return self(_divided_as_floats(*value.args), lanes)
        if op in _BINARY:
            return getattr(builder, _BINARY[op][_column(value.dtype)])(*args)
        if op in _RELATIONS:
            return getattr(builder, _COMPARE[_column(value.args[0].dtype)])(_RELATIONS[op], *args)
        if op in _INTRINSICS:
            return call(builder, f"llvm.{_INTRINSICS[op]}.{suffix(result)}", result, *args)
        if op in _AVX512_NAMES:
            return self._avx512(op, value.dtype, args)
        if op == "convert" and value.dtype is BFLOAT16:
            return self._to_bfloat16(value.args[0], args[0])
        if op == "convert":
            return self._convert(args[0], value.args[0].dtype, value.dtype)
        if op == "lookup":
            self.known |= self._tables.found(value, args[0])
            return self.known[value]
        if op == "bitcast":
            return builder.bitcast(args[0], result)
        return builder.select(*args) if op == "select" else builder.fneg(*args)

    def _rarely(self, value: Value) -> list[Register]:
        builder = self.builder
        condition, *usual = eager_args(value)
        rare = value.args[1 + len(usual) :]
        mask = self(condition)
        before = builder.block
        taken, after = builder.append_basic_block("rare"), builder.append_basic_block("usual")
        any_taken = vectors.any_lane(builder, mask)

        builder.position_at_end(taken)
        with self.scope():
            lanes = self._lanes(value.args)
            blended = [
                builder.select(self(condition, lanes), self(first, lanes), self(second, lanes))
                for first, second in zip(rare, usual, strict=True)
            ]
        rare_end = builder.block
        builder.branch(after)

        # Only now is the width known to which the usual side must be spread.
        builder.position_at_end(before)
        plain = [self(side, lanes) for side in usual]
        builder.cbranch(any_taken, taken, after).set_weights([1, 1000])

        builder.position_at_end(after)
        merged = [builder.phi(side.type) for side in plain]
        for phi, first, second in zip(merged, plain, blended, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(second, rare_end)
        return merged

    def _convert(self, vector: Register, source: DType, dtype: DType) -> Register:
        builder = self.builder
        result = vectors.vector_type(dtype, vector.type.count)
        halves = ir.VectorType(ir.HalfType(), vector.type.count)
        # Unfenced, LLVM would work on half values, a lane at a time, or call a helper that is not there.
        if source is FLOAT16:
            return vectors.fenced(builder, builder.fpext(builder.bitcast(vector, halves), result))
        if dtype is FLOAT16:
            return builder.bitcast(builder.fptrunc(vectors.fenced(builder, vector), halves), result)
        if source.is_float and dtype.is_float:
            return (builder.fpext if dtype.bits > source.bits else builder.fptrunc)(vector, result)
        if source.is_float:
            whole = (builder.fptosi if dtype.kind == "signed" else builder.fptoui)(vector, result)
            return vectors.freeze(builder, whole)  # out of range is poison, which could reach a branch
        if dtype.is_float:
            return (builder.sitofp if source.kind == "signed" else builder.uitofp)(vector, result)
        if result.element.width == vector.type.element.width:
            return vector
        if result.element.width < vector.type.element.width:
            return builder.trunc(vector, result)
        return (builder.sext if source.kind == "signed" else builder.zext)(vector, result)

    def _to_bfloat16(self, value: Value, vector: Register) -> Register:
        """The instruction flushes subnormals to zero, so those take the portable way."""
        builder = self.builder

        def piece(singles: Register) -> Register:
            halves = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(vectors.BFLOAT, 16), singles)
            return builder.bitcast(halves, vectors.vector_type(BFLOAT16, 16))

        def classify(singles: Register) -> Register:
            mask = vectors.vector_type(BOOL, 16)
            return call(builder, "llvm.x86.avx512.fpclass.ps.512", mask, singles, I32(_SUBNORMAL_CLASS))

        is_subnormal, flushed = Value("given", BOOL), Value("given", BFLOAT16)
        self.known[is_subnormal] = vectors.piecewise(builder, classify, 16, vector)
        self.known[flushed] = vectors.piecewise(builder, piece, 16, vector)
        return self(rarely(is_subnormal, portable.convert_half(value, BFLOAT16), flushed))

    def _avx512(self, op: str, dtype: DType, args: Sequence[Register]) -> Register:
        lanes = 64 // dtype.itemsize
        name = f"llvm.x86.avx512.mask.{_AVX512_NAMES[op]}.{'ps' if dtype is FLOAT32 else 'pd'}.512"
        mode = [I32(_MANTISSA_FROM_ONE_TO_TWO_UNSIGNED)] if op == "mantissa" else []

        def piece(*operands: Register) -> Register:
            unmasked = (operands[0], ir.IntType(lanes)(-1), I32(_CURRENT_ROUNDING))
            return call(self.builder, name, operands[0].type, *operands, *mode, *unmasked)

        return vectors.piecewise(self.builder, piece, lanes, *args)


_PRIMITIVES = {
    *_BINARY,
    *_RELATIONS,
    *_INTRINSICS,
    *_AVX512_NAMES,
    "convert",
    "lookup",
    "bitcast",
    "select",
    "neg",
}
