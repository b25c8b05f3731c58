"""Writes a scope's guards, or the sizes in a plan, as a program that generated code runs on the key of a call.

Its words are the number of constants, the number of instructions, the constants, and then the instructions. The
constants are the first registers. A program fails at a guard, and wherever 64 bits would not give Python's result.
"""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

from opwright.symbolic.ops import Opcode, float_bits
from opwright.symbolic.scope import Scope
from opwright.symbolic.size import Number, Size

MOST_REGISTERS = 4096  # they are on the stack

_Register = int  # a constant's is the complement of its position, until it is known how many there are


class _Writer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._constants: dict[int, _Register] = {}
        self._instructions: list[tuple[Opcode, int, int]] = []
        self._known: dict[Any, _Register] = {}

    def constant(self, word: int) -> _Register:
        return self._constants.setdefault(word, ~len(self._constants))

    def emit(self, opcode: Opcode, a: _Register, b: _Register) -> _Register:
        if (opcode, a, b) not in self._known:
            self._known[opcode, a, b] = len(self._instructions)
            self._instructions.append((opcode, a, b))
        return self._known[opcode, a, b]

    def input(self, position: int) -> _Register:
        return self.emit(Opcode.INPUT, self.constant(position), self.constant(0))

    def register(self, number: Number) -> _Register:
        number = self._scope.simplest(number)
        if type(number) is not Size:
            return self.constant(float_bits(number) if type(number) is float else int(number))
        if number.tag not in self._known:
            self._known[number.tag] = self._computed(number)
        return self._known[number.tag]

    def _computed(self, size: Size) -> _Register:
        if size.op == "symbol":
            return self.input(self._scope.positions[size.serial])
        if size.op != "sum":
            prefix = "FLOAT_" if isinstance(size.args[0], float) else ""
            return self.emit(Opcode[prefix + size.op.upper()], *map(self.register, size.args))
        total = None
        for monomial, coefficient in reversed(size.args):  # with the constant last, sums share their other terms
            factors = [self.register(self._scope.sizes[serial]) for serial in monomial]
            if coefficient != 1 or not factors:
                factors.append(self.constant(coefficient))
            term = factors[0]
            for factor in factors[1:]:
                term = self.emit(Opcode.MULTIPLY, term, factor)
            total = term if total is None else self.emit(Opcode.ADD, total, term)
        assert total is not None
        return total

    def words(self) -> bytes:
        count = len(self._constants)
        if count + len(self._instructions) > MOST_REGISTERS:
            raise OverflowError("too many expressions of sizes")
        words = [count, len(self._instructions), *self._constants]
        for opcode, *operands in self._instructions:
            words += (opcode, *[~register if register < 0 else count + register for register in operands])
        return array.array("q", words).tobytes()


def guarding(scope: Scope, key: Sequence[Number]) -> bytes:
    """A program that passes the keys whose sizes are related as in `key`, and for which the scope's guards hold."""
    writer = _Writer(scope)
    for serial, (low, high) in scope.ranges.items():
        symbol = writer.input(scope.positions[serial])
        writer.emit(Opcode.REQUIRE_AT_MOST, writer.constant(low), symbol)
        writer.emit(Opcode.REQUIRE_AT_MOST, symbol, writer.constant(high))
    for position, word in enumerate(key):
        if type(word) is Size and writer.register(word) != writer.input(position):
            writer.emit(Opcode.REQUIRE_EQUAL, writer.input(position), writer.register(word))
    for size, value in scope.guards:
        writer.emit(Opcode.REQUIRE_EQUAL, writer.register(size), writer.constant(value))
    return writer.words()


def filling(scope: Scope, words: Sequence[Number]) -> bytes | None:
    """A program that stores those of a plan's words that depend on the sizes, if any do."""
    writer = _Writer(scope)
    open_words = [(position, word) for position, word in enumerate(words) if type(scope.simplest(word)) is Size]
    for position, word in open_words:
        writer.emit(Opcode.STORE, writer.constant(position), writer.register(word))
    return writer.words() if open_words else None
