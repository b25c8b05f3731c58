"""Generates the interpreter of `symbolic.program`, and what makes a plan for many sizes into one for a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Cell, Code, Word
from opwright.backends.cpu.vectors import I1, I32, I64
from opwright.runtime import objects
from opwright.runtime.objects import is_none, release, retained
from opwright.runtime.state import Holder, Variant
from opwright.symbolic.ops import Opcode

_DOUBLE, _SINGLE = ir.DoubleType(), ir.FloatType()
_EXACT = 1 << 53  # Python compares and divides larger integers without rounding them first
_LARGEST_SINGLE = 3.4028234663852886e38


def _integer_ops(code: Code, a: Word, b: Word) -> dict[Opcode, Callable[[], Word]]:
    builder = code.builder

    def checked(name: str) -> Word:
        kind = ir.LiteralStructType([I64, I1])
        pair = vectors.call(builder, f"llvm.{name}.with.overflow.i64", kind, a.register, b.register)
        code.ret_if(code.word(builder.extract_value(pair, 1)), 0)
        return Word(code, builder.extract_value(pair, 0))

    def quotient() -> Word:
        code.ret_if(b.eq(0) | (b.eq(-1) & a.eq(-(1 << 63))), 0)
        truncated = Word(code, builder.sdiv(a.register, b.register))
        return truncated - ((truncated * b).ne(a) & ((a ^ b) < 0))

    def required(condition: Word) -> Word:
        code.ret_if(condition.eq(0), 0)
        return condition

    def to_float() -> Word:
        required((a <= _EXACT) & (a >= -_EXACT))
        return Word(code, builder.bitcast(builder.sitofp(a.register, _DOUBLE), I64))

    return {
        Opcode.ADD: lambda: checked("sadd"),
        Opcode.MULTIPLY: lambda: checked("smul"),
        Opcode.FLOOR_DIVIDE: quotient,
        Opcode.REMAINDER: lambda: a - quotient() * b,
        Opcode.MINIMUM: lambda: code.min(a, b),
        Opcode.MAXIMUM: lambda: code.max(a, b),
        Opcode.IS_LESS: lambda: a < b,
        Opcode.IS_EQUAL: lambda: a.eq(b),
        Opcode.REQUIRE_EQUAL: lambda: required(a.eq(b)),
        Opcode.REQUIRE_AT_MOST: lambda: required(a <= b),
        Opcode.TO_FLOAT: to_float,
    }


def _float_ops(code: Code, a: Word, b: Word) -> dict[Opcode, Callable[[], Word]]:
    builder = code.builder
    x, y = builder.bitcast(a.register, _DOUBLE), builder.bitcast(b.register, _DOUBLE)

    def word(number: Any) -> Word:
        return Word(code, builder.bitcast(number, I64))

    def holds(relation: str, left: Any, right: Any) -> Word:
        return code.word(builder.fcmp_ordered(relation, left, right))

    def within(limit: float) -> Any:
        code.ret_if(holds("<=", vectors.call(builder, "llvm.fabs.f64", _DOUBLE, x), _DOUBLE(limit)).eq(0), 0)
        return x

    def quotient() -> Word:
        code.ret_if(holds("==", y, _DOUBLE(0)), 0)
        return word(builder.fdiv(x, y))

    def floor() -> Word:
        truncated = builder.fptosi(within(_EXACT), I64)
        return Word(code, truncated) - holds("<", x, builder.sitofp(truncated, _DOUBLE))

    def single() -> Any:
        return builder.fptrunc(within(_LARGEST_SINGLE), _SINGLE)

    return {
        Opcode.FLOAT_ADD: lambda: word(builder.fadd(x, y)),
        Opcode.FLOAT_SUBTRACT: lambda: word(builder.fsub(x, y)),
        Opcode.FLOAT_MULTIPLY: lambda: word(builder.fmul(x, y)),
        Opcode.FLOAT_DIVIDE: quotient,
        Opcode.FLOAT_MINIMUM: lambda: code.select(holds("<", y, x), b, a),
        Opcode.FLOAT_MAXIMUM: lambda: code.select(holds(">", y, x), b, a),
        Opcode.FLOAT_IS_LESS: lambda: holds("<", x, y),
        Opcode.FLOAT_IS_AT_MOST: lambda: holds("<=", x, y),
        Opcode.FLOAT_IS_EQUAL: lambda: holds("==", x, y),
        Opcode.FLOAT_FLOOR: floor,
        Opcode.FLOAT_TO_SINGLE: lambda: word(builder.fpext(single(), _DOUBLE)),
        Opcode.FLOAT_SINGLE_BITS: lambda: code.word(builder.bitcast(single(), I32)),
        Opcode.FLOAT_BITS: lambda: a,
        Opcode.FLOAT_POWER: lambda: word(vectors.call(builder, "pow", _DOUBLE, x, y)),
    }


def _evaluate(code: Code) -> None:
    """evaluate(program, key, plan): 1, or 0 if it has failed. Each argument is the address of words."""
    program, key, plan = code.args
    constants, count = program[0], program[1]
    registers = code.stack((constants + count) * 8)
    code.call("memcpy", registers, program + 16, constants * 8)
    with code.range(0, count) as position:
        instruction = program + (2 + constants + position * 3) * 8
        a, b = registers[instruction[1]], registers[instruction[2]]

        def store() -> Word:
            plan[a] = b
            return b

        ops = _integer_ops(code, a, b) | _float_ops(code, a, b) | {Opcode.INPUT: lambda: key[a], Opcode.STORE: store}
        done = code.builder.append_basic_block("done")
        switch = code.builder.switch(instruction[0].register, done)
        for opcode in Opcode:
            case = code.builder.append_basic_block(opcode.name)
            switch.add_case(I64(int(opcode)), case)
            code.builder.position_at_end(case)
            registers[constants + position] = ops[opcode]()
            code.builder.branch(done)
        code.builder.position_at_end(done)
    code.ret(1)


def _fits(code: Code) -> None:
    """fits(variant, key): whether the variant serves the calls with a key, which is a bytes object."""
    variant, key = objects.tuple_items(code.args[0]), code.args[1]
    pattern, length, words = objects.bytes_data(variant[Variant.PATTERN]), objects.length(key), objects.bytes_data(key)
    code.ret_if(objects.length(variant[Variant.PATTERN]).ne(length * 2), 0)
    with code.filled_range(0, length >> 3) as position:
        code.ret_if((words[position] ^ pattern[position * 2]) & pattern[position * 2 + 1], 0)
    code.ret(code.call("evaluate", objects.bytes_data(variant[Variant.GUARDS]), words, 0))


def _instance(code: Code) -> None:
    """instance(holder, key): a new holder for the calls with one key, or 0 with an error set."""
    holder, key = objects.tuple_items(code.args[0]), code.args[1]
    words = Cell(code, retained(code, holder[Holder.WORDS]))
    with code.when(is_none(holder[Holder.FILLING]).eq(0)):
        release(code, words.value)
        words.value = code.call("PyBytes_FromStringAndSize", 0, objects.length(holder[Holder.WORDS]))
        code.ret_if(words.value.eq(0), 0)
        plan, program = objects.bytes_data(words.value), objects.bytes_data(holder[Holder.FILLING])
        code.call("memcpy", plan, objects.bytes_data(holder[Holder.WORDS]), objects.length(words.value))
        with code.when(code.call("evaluate", program, objects.bytes_data(key), plan).eq(0)):
            release(code, words.value)
            code.ret(code.call("PyErr_NoMemory"))  # only a count of bytes can have overflowed
    made = code.call("PyTuple_New", len(Holder))
    with code.when(made.eq(0)):
        release(code, words.value)
        code.ret(0)
    items = objects.tuple_items(made)
    items[Holder.WORDS], items[Holder.KEY] = words.value, retained(code, key)
    items[Holder.ON_FAILURE], items[Holder.KEPT_ALIVE] = (
        retained(code, holder[Holder.ON_FAILURE]),
        retained(code, code.args[0]),
    )
    items[Holder.FILLING], items[Holder.SIZES] = retained(code, code.symbol("_Py_NoneStruct")), retained(code, key)
    code.ret(made)


def _serving(code: Code) -> None:
    """serving(variants, key): the holder of the first variant in a list that fits, or 0."""
    variants, key = code.args
    with code.range(0, objects.length(variants)) as position:
        variant = objects.list_items(variants)[position]
        code.ret_if(code.call("fits", variant, key), objects.tuple_items(variant)[Variant.HOLDER])
    code.ret(0)


def module() -> Any:
    made = ir.Module()
    _evaluate(Code(made, "evaluate", 3))
    _fits(Code(made, "fits", 2))
    _instance(Code(made, "instance", 2))
    _serving(Code(made, "serving", 2))
    code = Code(made, "first_serving", 3)  # a METH_FASTCALL function of a list of variants and a key
    found = code.call("serving", code.args[1][0], code.args[1][1])
    code.ret(retained(code, code.select(found, found, code.symbol("_Py_NoneStruct"))))
    return made
