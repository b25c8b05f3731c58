"""Python's numbers and lists of them, as run-time values that pass for what they were."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, MutableSequence
from typing import Any, NoReturn

import numpy as np

from opwright import interop
from opwright.dispatch.call import NUMBERS
from opwright.dtypes import FLOAT64, INT64
from opwright.frontend.arrays import refuse_conversion
from opwright.frontend.operands import Kind, is_array, require_plain
from opwright.frontend.rolling.rows import iterate
from opwright.frontend.values import Dispatching, is_written_with_a_dot
from opwright.ir import context, differentiate, numbers
from opwright.ir.elementwise import as_node, cast
from opwright.ir.formulas import Applied, level_of
from opwright.ir.node import OPS, Formula, Node, Operators, walk
from opwright.ir.refusals import package_of, refuse
from opwright.ir.traced import Traced, Variable, boxed, strong, unboxed
from opwright.symbolic.size import Size

SHORT = 256  # the most numbers of a list that may be handed to Python one by one
CONVERT = "convert it first, as with int(n), float(p) or [int(n) for n in w]"
_COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}


def number_for(node: Node) -> Any:
    """A constant is itself, and so is a bool, which code may test with `is`. Each bool has its own plan."""
    if not node.formula:
        return node.number
    if type(node.number) is bool:
        return node.formula(context.current().operands)
    return TracedNumber(Variable(node))


def is_differentiated(node: Node) -> bool:
    return not context.current().variables.isdisjoint(walk([node], differentiate.differentiable_args))


def _as_given(contents: Any, kind: Kind) -> Any:
    if isinstance(kind, tuple):
        return [_as_given(item, kind[position % len(kind)]) for position, item in enumerate(contents)]
    real = contents.real if type(contents) is complex and not issubclass(kind, np.complexfloating) else contents
    return kind(real)


def given_value(source: Any, kind: Kind) -> Any:
    """The list or the NumPy scalar that became this input. The trace then holds for those contents alone."""

    def contents(operands: Any) -> Any:
        array = operands[source.position]
        return (array if hasattr(array, "tolist") else interop.host_of("op", [array]).to_numpy(array)).tolist()

    return _as_given(context.current().read(contents), kind)


def exact_value(node: Node) -> Any:
    """The value of a number that Python is about to compute with, out of sight of any derivative."""
    if is_differentiated(node):
        refuse(
            "Reading the value of a number that is being differentiated",
            "use the op of the same name, such as ow.log for math.log, or make the parameter keyword-only",
        )
    return numbers.value_of(node)


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: function(exact_value(self.node), *args)


def _step(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function whose slope is 0, and which has far fewer results than arguments."""

    def method(self: Traced, *args: Any) -> Any:
        if not all(type(each) in (*NUMBERS, TracedNumber, Size) for each in args):
            return NotImplemented  # an array's own operator comes next
        return numbers.decided(function, self.node, *map(unboxed, args))

    return method


def _defers(thing: Any) -> bool:
    """Whether the other operand's own operator knows what to do with a traced number."""
    return isinstance(thing, Traced | np.ndarray | np.generic) or hasattr(thing, "__torch_function__")


class TracedNumber(Dispatching, Operators):
    """Arithmetic on it happens at run time. Whatever else needs its value gets it, and the plan is kept for that."""

    __slots__ = ("variable",)

    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.variable.latest.number)

    def _operate(self, name: str, *operands: Any) -> Any:
        others = [each for each in operands if type(each) not in (*NUMBERS, TracedNumber, Size)]
        if not others and name in _COMPARISONS:
            nodes = list(map(unboxed, operands))
            if not numbers.are_known(nodes):
                return boxed(OPS[name](*nodes))
            return numbers.decided(numbers.OPERATORS[name], *nodes)
        if not others:
            return number_for(numbers.operate(name, list(map(unboxed, operands))))
        if _defers(others[0]) or others[0] is None or isinstance(others[0], list | tuple | str):
            return NotImplemented
        if is_array(others[0]):
            require_plain(others[0])
            return OPS[name](*operands)
        return numbers.OPERATORS[name](*[exact_value(self.node) if each is self else each for each in operands])

    def __eq__(self, other: object) -> Any:
        return self._operate("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return self._operate("not_equal", self, other)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    @property
    def real(self) -> Any:
        return self._operate("real", self)

    @property
    def imag(self) -> Any:
        return self._operate("imag", self)

    __bool__, __int__, __index__, __round__ = _step(bool), _step(int), _step(operator.index), _step(round)
    __floor__, __ceil__, __trunc__ = _step(math.floor), _step(math.ceil), _step(math.trunc)
    __lshift__, __rshift__ = _step(operator.lshift), _step(operator.rshift)
    __rlshift__, __rrshift__ = _step(lambda n, other: other << n), _step(lambda n, other: other >> n)
    __float__, __complex__ = _on_value(float), _on_value(complex)

    def __hash__(self) -> int:
        if package_of(sys._getframe(1)) == "random":  # which seeds with the hash of whatever is not a real integer
            refuse("Seeding with a traced number", CONVERT)
        return hash(exact_value(self.node))

    def __format__(self, specification: str) -> str:
        """A number that is being differentiated must not be taken for a constant by a memo with text for keys."""
        text = format(numbers.value_of(self.node), specification)
        return f"Traced(value={text})" if is_differentiated(self.node) else text

    def __repr__(self) -> str:
        return format(self)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse("Pickling a traced number", CONVERT)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(exact_value(self.node), dtype)

    def __deepcopy__(self, memo: Any = None) -> TracedNumber:
        return self

    __copy__ = __deepcopy__

    def __getattr__(self, name: str) -> Any:
        """A function of arrays may be called on a number, so an array's attributes work too."""
        if not name.startswith("_") and hasattr(self.__class__, name):
            return getattr(exact_value(self.node), name)
        if name.startswith("_") or not is_written_with_a_dot():
            raise AttributeError(name)
        return _array_attribute(self, name)


def _array_attribute(value: Traced, name: str) -> Any:
    array = boxed(strong(value) if value.node.number is not None else +value.node)
    return getattr(array, name) if hasattr(array, name) or name not in OPS else functools.partial(OPS[name], array)


class TracedList(Dispatching, Operators):
    """A list of numbers. It reaches an op as one array, however long it is."""

    __slots__ = ("_formula", "_kind", "variable")

    def __init__(self, variable: Variable, kind: tuple[Kind, ...], formula: Formula) -> None:
        self.variable, self._kind, self._formula = variable, kind, formula

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __len__(self) -> int:
        return self.variable.latest.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iterate(self, sys._getframe(1))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return [self[position] for position in range(len(self))[key]]
        if isinstance(key, Traced | tuple | np.ndarray) and type(key) is not TracedNumber:
            return OPS["subscript"](self, key)
        if type(key) is TracedNumber and level_of(key.node.formula) and self._kind in ((float,), (int,)):
            return self._at_counter(key.node)
        position, whole = range(len(self))[key], self._formula
        kind, node = self._kind[position % len(self._kind)], OPS["subscript"](self.node, position)
        if isinstance(kind, tuple):
            return TracedList(Variable(node, None, True), kind, lambda operands: whole(operands)[position])
        if kind not in NUMBERS:
            return boxed(OPS["astype"](node, kind))

        def formula(operands: Any) -> Any:
            return kind(whole(operands)[position].item())

        if kind is float:
            return TracedNumber(Variable(numbers.as_number(cast(+node, FLOAT64), 0.0, formula)))
        if kind is int:
            return TracedNumber(Variable(numbers.as_number(cast(+node, INT64), 0, formula)))
        return number_for(as_node(context.current().read(formula)))

    def _at_counter(self, index: Node) -> TracedNumber:
        """The item at an index that changes between the steps of a loop."""
        kind: Any = self._kind[0]
        items = Applied(operator.methodcaller("tolist"), [self._formula])  # a plan can be kept for a list's value
        formula = Applied(lambda whole, position: kind(whole[position]), [items, index.formula])
        node = cast(+OPS["subscript"](self.node, index), FLOAT64 if kind is float else INT64)
        return TracedNumber(Variable(numbers.as_number(node, kind(), formula)))

    def _operate(self, name: str, *operands: Any) -> Any:
        other = operands[operands[0] is self and len(operands) > 1]
        if not isinstance(other, list) and hasattr(other, "shape") and not isinstance(other, np.generic):
            return NotImplemented if _defers(other) else OPS[name](*operands)
        is_joined = name == "add" and type(other) is list
        if is_joined or (isinstance(other, list) and name in _COMPARISONS):
            return numbers.OPERATORS[name](*map(_as_list, operands))
        repeats = isinstance(other, int | np.integer) and name == "multiply"
        if repeats or (isinstance(other, list) and name == "add"):
            context.current().may_retry = False  # arithmetic is as likely to be meant
            refuse("Joining or repeating lists", "pass np.asarray(w) for arithmetic, or join with [*v, *w]")
        return OPS[name](*operands)

    def __eq__(self, other: object) -> Any:
        return self._operate("equal", self, other) if isinstance(other, list) else NotImplemented

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse("Pickling a traced list", CONVERT)

    def __deepcopy__(self, memo: Any = None) -> list[Any]:
        return _as_list(self)

    __copy__ = __deepcopy__

    def __setitem__(self, *args: Any) -> NoReturn:
        refuse("Changing a list that is an argument", "change a copy, made with list(w)")

    __delitem__ = __iadd__ = __imul__ = __setitem__

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        refuse_conversion()

    def __getattr__(self, name: str) -> Any:
        if name in ("copy", "count", "index"):
            return getattr(list(self), name)
        if not name.startswith("_") and hasattr(list, name):
            return self.__setitem__
        if name.startswith("_") or not is_written_with_a_dot():
            raise AttributeError(name)
        return _array_attribute(self, name)


MutableSequence.register(TracedList)  # a `match` statement goes by this


def _as_list(items: Any) -> list[Any]:
    return [_as_list(item) if type(item) is TracedList else item for item in items]
