"""The symbols of one call that is being planned: their values, what is known about them, and the guards so far."""

from __future__ import annotations

import contextlib
import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opwright.symbolic import polynomials
from opwright.symbolic.ops import ON_VALUES
from opwright.symbolic.polynomials import Polynomial
from opwright.symbolic.size import Number, Size, active

Bounds = tuple[float, float]  # the least and the greatest value, which are integers unless they are infinite

_UNBOUNDED = (-math.inf, math.inf)
_TESTS = {"require_less": "is_less", "require_at_most": "is_at_most", "require_equal": "is_equal"}
_ONLY_ON_FLOATS = ("divide", "to_single", "single_bits", "bits")
_GIVE_INTEGERS = ("is_less", "is_at_most", "is_equal", "floor", "single_bits", "bits")
_LARGEST_WORD = (1 << 63) - 1


def _key(number: Number) -> Any:
    """Text tells 1.0 from 1, and -0.0 from 0.0."""
    return number.tag if type(number) is Size else number.hex() if type(number) is float else number


def _is_float(number: Number) -> bool:
    return number.is_float if type(number) is Size else type(number) is float


def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


class Scope:
    """A scope with a `parent` goes on with the parent's expressions, and gives its symbols other values."""

    is_open = False  # whether each guard costs its user something; see `open.py`

    def __init__(self, parent: Scope | None = None, values: Sequence[int] = ()) -> None:
        self.sizes: list[Size] = list(parent.sizes) if parent else []
        self.values: list[Any] = []  # of each size, in the present call
        self.ranges: dict[int, tuple[int, int]] = dict(parent.ranges) if parent else {}  # of each symbol, by its serial
        self.positions: dict[int, int] = {}  # where a call's key has each symbol
        self.guards: list[tuple[Size, int]] = []  # other than the ranges: what must have which value
        self._interned: dict[Any, Size] = dict(parent._interned) if parent else {}
        self._results: dict[Any, Any] = {}
        self._bounds: dict[int, Bounds] = {}
        self._has_pins = any(low == high for low, high in self.ranges.values())
        given = dict(zip(self.ranges, values, strict=True))
        for size in self.sizes:
            self.values.append(given[size.serial] if size.op == "symbol" else self._evaluated(size.op, size.args))

    @contextlib.contextmanager
    def entered(self) -> Iterator[Scope]:
        token = active.set(self)
        try:
            yield self
        finally:
            active.reset(token)

    def at(self, values: Sequence[int]) -> Scope:
        """A scope in which these sizes are plain numbers, given a value for each symbol."""
        scope = Scope(self, values)
        scope.ranges = {serial: (value, value) for serial, value in zip(self.ranges, values, strict=True)}
        scope._has_pins = True
        return scope

    def reader(self) -> Callable[[Any], tuple[int, ...]]:
        """A function that gives the symbols' values from the first argument of a plan, which is its call's key."""
        if len(self.positions) < len(self.ranges):  # it was made by `at`
            values = self.symbol_values
            return lambda key: values
        positions = [self.positions[serial] for serial in self.ranges]
        if len(positions) == 1:
            return struct.Struct(f"{8 * positions[0]}xq").unpack_from
        unpack, pick = struct.Struct(f"{max(positions) + 1}q").unpack_from, operator.itemgetter(*positions)
        return lambda key: pick(unpack(key))

    def with_values(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A plan's function, to be run later where this scope's sizes are the numbers of that call."""
        read = self.reader()

        def run(key: Any, *arguments: Any) -> Any:
            with self.at(read(key)).entered():
                return function(key, *arguments)

        return run

    @property
    def symbol_values(self) -> tuple[int, ...]:
        return tuple([self.values[serial] for serial in self.ranges])

    @property
    def is_pinned(self) -> bool:
        """Whether the guards leave every symbol just one value."""
        return all(low == high for low, high in self.ranges.values())

    def has(self, size: Size) -> bool:
        return size.serial < len(self.sizes) and self.sizes[size.serial] is size

    def symbol(self, value: int, position: int, low: int, high: int) -> Size:
        size = Size("symbol", (), False, len(self.sizes))
        self.sizes.append(size)
        self.values.append(value)
        self.ranges[size.serial], self.positions[size.serial] = (low, high), position
        return size

    def value(self, number: Number) -> Any:
        return self.values[number.serial] if type(number) is Size else number

    def pin(self, size: Number) -> Any:
        """Its value. Each symbol in it may then have only the value that it has now."""
        if type(size) is Size and type(self.simplest(size)) is Size:
            if size.op == "symbol":
                self._narrow(size.serial, self.value(size), self.value(size))
            for operand in self.operands(size):
                self.pin(operand)
        return self.value(size)

    def pin_all(self) -> None:
        for serial in self.ranges:
            self.pin(self.sizes[serial])

    def require_computable(self, size: Size) -> None:
        """Turns away the calls for which generated code cannot work it out, since it outgrows a machine's numbers."""
        self.guards.append((self._size("is_equal", (size, size)), 1))

    def simplest(self, number: Any) -> Any:
        if not self._has_pins or type(number) is not Size:
            return number
        if number.op == "symbol":
            return self.value(number) if self.ranges[number.serial][0] == self.ranges[number.serial][1] else number
        key = "simplest", number.tag
        if key not in self._results:
            is_free = any(type(self.simplest(part)) is Size for part in self.operands(number))
            self._results[key] = number if is_free else self.value(number)
        return self._results[key]

    def operands(self, size: Size) -> Sequence[Number]:
        if size.op == "sum":
            return [self.sizes[serial] for monomial, _ in size.args for serial in monomial]
        return size.args

    def apply(self, op: str, a: Any, b: Any) -> Any:
        """An op of `ON_VALUES`, or a test of `_TESTS`, which gives a bool and leaves a guard."""
        key = op, _key(a), _key(b)
        result = self._results.get(key)
        if result is None:
            if type(a) is Size and type(b) is Size and not (self.has(a) and self.has(b)):
                raise KeyError("sizes of different calls have met")
            a, b = self.simplest(a), self.simplest(b)
            result = self._results[key] = self._decided(_TESTS[op], a, b) if op in _TESTS else self._built(op, a, b)
        return result

    def _evaluated(self, op: str, args: tuple[Any, ...]) -> Any:
        if op == "sum":
            return sum([c * math.prod([self.values[serial] for serial in monomial]) for monomial, c in args])
        try:
            return ON_VALUES[op](*map(self.value, args))
        except (ArithmeticError, ValueError):  # the parent's guards keep every call that fails here from its plan
            return 0

    def _size(self, op: str, args: tuple[Any, ...], is_float: bool = False) -> Size:
        key = (op, args) if op == "sum" else (op, *map(_key, args))
        size = self._interned.get(key)
        if size is None:
            size = self._interned[key] = Size(op, args, is_float, len(self.sizes))
            self.values.append(self._evaluated(op, args))
            self.sizes.append(size)
        return size

    def polynomial(self, number: Any) -> Polynomial:
        if type(number) is not Size:
            return {(): int(number)} if number else {}
        return dict(number.args) if number.op == "sum" else {(number.serial,): 1}

    def _sum(self, terms: Polynomial) -> Any:
        if len(terms) <= 1:
            monomial, coefficient = next(iter(terms.items()), ((), 0))
            if not monomial:
                return coefficient
            if len(monomial) == 1 == coefficient:
                return self.sizes[monomial[0]]
        return self._size("sum", tuple(sorted(terms.items())))

    def _as_float(self, number: Any) -> Any:
        if _is_float(number):
            return number
        return self._size("to_float", (number, 0), True) if type(number) is Size else float(number)

    def _built(self, op: str, a: Any, b: Any) -> Any:
        try:
            value = ON_VALUES[op](self.value(a), self.value(b))
        except (ArithmeticError, ValueError):  # a user's function may catch Python's own error, and go on
            self.pin(a)
            self.pin(b)
            raise
        if type(a) is not Size and type(b) is not Size:
            return value
        if op in ("divide", "floor_divide", "remainder"):
            self.apply("require_equal", b, 0)  # Python's error must not be lost if the quotient is never used
        if op == "to_float":
            return self._as_float(a)
        if not (_is_float(a) or _is_float(b) or op in _ONLY_ON_FLOATS):
            return self._of_integers(op, a, b)
        if op in ("floor_divide", "remainder"):
            return ON_VALUES[op](self.pin(a), self.pin(b))
        return self._size(op, (self._as_float(a), self._as_float(b)), op not in _GIVE_INTEGERS)

    def _of_integers(self, op: str, a: Any, b: Any) -> Any:
        first, second = self.polynomial(a), self.polynomial(b)
        if op == "multiply":
            return self._sum(polynomials.multiplied(first, second))
        if op in ("add", "subtract"):
            return self._sum(polynomials.added(first, second, 1 if op == "add" else -1))
        if op in ("floor_divide", "remainder"):
            return self._divided(op, first, b)
        low, high = self.bounds(self._sum(polynomials.added(first, second, -1)))
        if op == "is_less" and (high < 0 or low >= 0):
            return int(high < 0)
        if op != "is_less" and (high <= 0 or low >= 0):
            return a if (high <= 0) == (op == "minimum") else b
        return self._size(op, (a, b))

    def _divided(self, op: str, dividend: Polynomial, divisor: Any) -> Any:
        quotient, terms = polynomials.divided(dividend, self.polynomial(divisor))
        rest = self._sum(terms)
        if type(rest) is not Size and type(divisor) is not Size:
            part = ON_VALUES[op](rest, divisor)
        elif not terms or (self.bounds(rest)[0] >= 0 and self.bounds(self.apply("subtract", rest, divisor))[1] < 0):
            part = rest if op == "remainder" else 0
        else:
            part = self._size(op, (rest, divisor))
        return part if op == "remainder" else self._sum(polynomials.added(quotient, self.polynomial(part)))

    def bounds(self, number: Any) -> Bounds:
        """Of an integer, over all calls that pass the guards."""
        if type(number) is not Size:
            return number, number
        if number.serial not in self._bounds:
            self._bounds[number.serial] = self._found_bounds(number)
        return self._bounds[number.serial]

    def _found_bounds(self, size: Size) -> Bounds:
        if size.op == "symbol":
            return self.ranges[size.serial]
        if size.op == "sum":
            terms: list[Bounds] = []
            for monomial, coefficient in size.args:
                term: Bounds = (coefficient, coefficient)
                for serial in monomial:
                    term = _times(term, self.bounds(self.sizes[serial]))
                terms.append(term)
            return sum([low for low, _ in terms]), sum([high for _, high in terms])
        if size.op.startswith("is_"):
            return 0, 1
        if _is_float(size.args[0]):
            return _UNBOUNDED
        (low, high), (least, most) = map(self.bounds, size.args)
        if size.op in ("minimum", "maximum"):
            return ON_VALUES[size.op](low, least), ON_VALUES[size.op](high, most)
        if least <= 0:
            return _UNBOUNDED
        if size.op == "remainder":
            return 0, most - 1
        if math.inf in (-low, high, most):
            return min(low, 0), max(high, -1)
        return min(low // least, low // most), max(high // least, high // most)

    def _decided(self, test: str, a: Any, b: Any) -> bool:
        answer = ON_VALUES[test](self.value(a), self.value(b))
        if type(a) is not Size and type(b) is not Size:
            pass
        elif _is_float(a) or _is_float(b):
            self.guards.append((self._built(test, a, b), answer))
        elif test == "is_equal":
            self._require_equality(self.apply("subtract", a, b), answer)
        else:
            # Each of the four outcomes says that some integer is at least 0.
            difference = self.apply("subtract", b, a) if answer else self.apply("subtract", a, b)
            self._require_natural(self.apply("subtract", difference, int(answer == (test == "is_less"))))
        return bool(answer)

    def _linear(self, size: Size) -> tuple[int, int, int] | None:
        """The serial of s, and the factor and the offset, if it is factor * s + offset for a symbol s."""
        terms = self.polynomial(size)
        offset = terms.pop((), 0)
        monomial, factor = terms.popitem()
        return (
            (monomial[0], factor, offset) if not terms and len(monomial) == 1 and monomial[0] in self.ranges else None
        )

    def _narrow(self, serial: int, low: int, high: int) -> None:
        least, most = self.ranges[serial]
        self.ranges[serial] = low, high = max(low, least), min(high, most)
        self._bounds.clear()
        if low == high:
            self._has_pins = True
            self._results.clear()

    def _require_natural(self, number: Any) -> None:
        if self.bounds(number)[0] >= 0:
            return
        if linear := self._linear(number):
            serial, factor, offset = linear
            limits = (-(offset // factor), _LARGEST_WORD) if factor > 0 else (-_LARGEST_WORD, offset // -factor)
            self._narrow(serial, *limits)
        else:
            self.guards.append((self._size("is_less", (number, 0)), 0))

    def _require_equality(self, difference: Any, answer: int) -> None:
        low, high = self.bounds(difference)
        if low > 0 or high < 0 or low == high:
            return
        linear = self._linear(difference)
        if linear and answer:
            self._narrow(linear[0], self.values[linear[0]], self.values[linear[0]])
        elif not linear or linear[2] % linear[1] == 0:
            self.guards.append((self._size("is_equal", (difference, 0)), answer))
