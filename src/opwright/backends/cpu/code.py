"""Structured control flow and 64-bit arithmetic, so that generated code reads like the program it makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from opwright.backends.cpu import vectors
from opwright.backends.cpu.vectors import I8, I32, I64, POINTER, VOID, LLVMType, Register

Number: TypeAlias = "Word | int"


def _arithmetic(method: str) -> Callable[[Word, Number], Word]:
    return lambda a, b: Word(a.code, getattr(a.code.builder, method)(a.register, a.code.register(b)))


def _relation(symbol: str, method: str = "icmp_signed") -> Callable[[Word, Number], Word]:
    def compare(a: Word, b: Number) -> Word:
        return a.code.word(getattr(a.code.builder, method)(symbol, a.register, a.code.register(b)))

    return compare


class Word:
    """A 64-bit integer or an address. Comparisons give 0 or 1, and `word[i]` is the i-th word at the address."""

    def __init__(self, code: Code, register: Register) -> None:
        self.code = code
        self.register = register

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __floordiv__, __mod__ = _arithmetic("sub"), _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_relation, ("<", "<=", ">", ">="))
    eq, ne = _relation("=="), _relation("!=")
    below = _relation("<", "icmp_unsigned")

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth value; use Code.when")

    @property
    def pointer(self) -> Register:
        return self.code.builder.inttoptr(self.register, POINTER)

    def narrow(self, kind: LLVMType) -> Register:
        return self.code.builder.trunc(self.register, kind)

    def load(self, kind: LLVMType) -> Register:
        return self.code.builder.load(self.pointer, typ=kind, align=1)

    def store(self, register: Register) -> Any:
        return self.code.builder.store(register, self.pointer, align=1)

    def __getitem__(self, position: Number) -> Word:
        return Word(self.code, (self + position * 8).load(I64))

    def __setitem__(self, position: Number, value: Number) -> None:
        (self + position * 8).store(self.code.register(value))

    def opaque(self) -> Word:
        """The same word, which LLVM does not look through."""
        return Word(self.code, self.code.builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [self.register], False))

    def atomic_load(self) -> Word:
        return Word(self.code, self.code.builder.load_atomic(self.pointer, "seq_cst", 8, typ=I64))

    def atomic(self, operation: str, value: Number) -> Word:
        """Change the word at this address, and return what it was."""
        changed = self.code.builder.atomic_rmw(operation, self.pointer, self.code.register(value), "seq_cst")
        return Word(self.code, changed)


class Variable:
    """A register that can be assigned to."""

    def __init__(self, code: Code, initial: Register) -> None:
        self._builder, self._kind = code.builder, initial.type
        self._slot = code.entry_slot(initial.type)
        self.set(initial)

    def get(self) -> Register:
        return self._builder.load(self._slot, typ=self._kind)

    def set(self, register: Register) -> None:
        self._builder.store(register, self._slot)


class Cell:
    """A word that can be assigned to."""

    def __init__(self, code: Code, initial: Number) -> None:
        self._code = code
        self._variable = Variable(code, code.register(initial))

    @property
    def value(self) -> Word:
        return Word(self._code, self._variable.get())

    @value.setter
    def value(self, value: Number) -> None:
        self._variable.set(self._code.register(value))


class Code:
    """A function from words to a word, being written."""

    def __init__(self, module: Any, name: str, arity: int) -> None:
        self.module = module
        function = module.globals.get(name) or ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
        # llvmlite accepts only the attributes that it knows. Without this one, LLVM splits 512-bit vectors.
        set.add(function.attributes, '"min-legal-vector-width"="512"')
        function.attributes.add("nounwind")
        self._slots = ir.IRBuilder(function.append_basic_block("entry"))
        self.builder = ir.IRBuilder(function.append_basic_block("start"))
        self._slots.position_before(self._slots.branch(self.builder.block))
        self.args = [Word(self, arg) for arg in function.args]

    def register(self, value: Number) -> Register:
        return value.register if isinstance(value, Word) else I64(value)

    def word(self, value: Any) -> Word:
        """A Python integer, an unsigned register of any width, or a pointer."""
        if isinstance(value, int):
            return Word(self, I64(value))
        if isinstance(value.type, ir.PointerType):
            return Word(self, self.builder.ptrtoint(value, I64))
        return Word(self, self.builder.zext(value, I64))

    def entry_slot(self, kind: LLVMType) -> Register:
        slot = self._slots.alloca(kind)
        slot.type = POINTER
        return slot

    def stack(self, size: Number) -> Word:
        """Bytes that last until the function returns."""
        if isinstance(size, int):
            slot = self.entry_slot(ir.ArrayType(I8, size))
        else:
            slot = self.builder.alloca(I8, size.register)
        slot.align = 64
        return self.word(slot)

    def symbol(self, name: str) -> Word:
        """The address of a function or a variable of this module, or else of this process."""
        return self.word(self.module.globals.get(name) or ir.GlobalVariable(self.module, I8, name))

    def _truth(self, condition: Word) -> Register:
        return self.builder.icmp_unsigned("!=", condition.register, I64(0))

    def select(self, condition: Word, if_true: Number, if_false: Number) -> Word:
        sides = self.register(if_true), self.register(if_false)
        return Word(self, self.builder.select(self._truth(condition), *sides))

    def min(self, a: Word, b: Number) -> Word:
        return self.select(a < b, a, b)

    def max(self, a: Word, b: Number) -> Word:
        return self.select(a > b, a, b)

    def when(self, condition: Word, likely: bool | None = None) -> Any:
        return self.builder.if_then(self._truth(condition), likely)

    def either(self, condition: Word, likely: bool | None = None) -> Any:
        """`with code.either(c) as (then, otherwise)`, and then a `with` block for each."""
        return self.builder.if_else(self._truth(condition), likely)

    @contextmanager
    def loop(self) -> Iterator[Callable[[Word], None]]:
        """Repeat the block. It is given a function that leaves the loop if a condition holds."""
        builder = self.builder
        top, end = builder.append_basic_block("loop"), builder.append_basic_block("end")

        def leave_if(condition: Word) -> None:
            stay = builder.append_basic_block("stay")
            builder.cbranch(self._truth(condition), end, stay)
            builder.position_at_end(stay)

        builder.branch(top)
        builder.position_at_end(top)
        yield leave_if
        builder.branch(top)
        builder.position_at_end(end)

    @contextmanager
    def filled_range(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Word]:
        """A `range` that is known not to be empty."""
        counter = Cell(self, start)
        with self.loop() as leave_if:
            position = counter.value
            yield position
            counter.value = position + step
            leave_if(counter.value >= stop)

    @contextmanager
    def range(self, start: Number, stop: Word, step: Number = 1) -> Iterator[Word]:
        with self.when(stop > start), self.filled_range(start, stop, step) as position:
            yield position

    def call(self, function: str | Word, *args: Number, result: LLVMType = I64) -> Word:
        """Call by name or by address. Addresses pass as words do in every 64-bit calling convention."""
        registers = [self.register(arg) for arg in args]
        if isinstance(function, str):
            returned = vectors.call(self.builder, function, result, *registers)
        else:
            callee = self.builder.inttoptr(function.register, ir.FunctionType(result, [I64] * len(args)).as_pointer())
            returned = self.builder.call(callee, registers)
        if result is VOID:
            return self.word(0)
        return Word(self, self.builder.sext(returned, I64) if result is I32 else returned)

    def ret(self, value: Number) -> None:
        """Return."""
        self.builder.ret(self.register(value))

    def ret_if(self, condition: Word, value: Number) -> None:
        with self.when(condition):
            self.ret(value)
