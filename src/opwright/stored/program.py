"""A stored graph as an op."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opwright.dispatch.entry import Entry
from opwright.dtypes import BOOL, DType
from opwright.ir import context, differentiate, shapes
from opwright.ir.context import Check
from opwright.ir.kinds import Input
from opwright.ir.node import Node
from opwright.stored import vocabulary
from opwright.stored.reading import Data, Reader, below, dtype_of, exactly, extent_among, item, named, require
from opwright.symbolic import expressions
from opwright.symbolic.size import example

# What data of the wrong form leads to, in the reader or in an op's own rules
_FAULTS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError, RecursionError)


class Result(NamedTuple):
    shape: list[Any]
    dtype: DType
    order: tuple[int, ...]  # of the axes in memory, outermost first


@contextlib.contextmanager
def _reading(problem: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as fault:
        detail = f"the field {fault} is missing" if type(fault) is KeyError else fault
        raise ValueError(f"{problem}: {detail}") from None


def _refuse_constant(text: str) -> None:
    raise ValueError(f"{text} is not JSON")


def _parsed(text: str) -> Data:
    with _reading("this is not a stored graph of Opwright"):
        data = exactly(dict, json.loads(text, parse_constant=_refuse_constant))
        require(data["format"] == vocabulary.FORMAT, "it has another format")
        version = exactly(int, data["version"])
    if not 1 <= version <= vocabulary.VERSION:
        raise ValueError(
            f"this stored graph has version {version}, but this release of Opwright reads versions up to "
            f"{vocabulary.VERSION}; upgrade Opwright"
        )
    return data


def _order(data: Data) -> tuple[int, ...]:
    order = tuple([exactly(int, axis) for axis in data["order"]])
    require(sorted(order) == list(range(len(data["shape"]))), "an order must have each axis once")
    return order


def _error(kind: type[Exception], parts: Sequence[Callable[..., Any]], position: Any, value: Any) -> Exception:
    return kind("".join([str(part(position, value)) for part in parts]))


def _part(reader: Reader, data: Any, rank: int) -> Callable[[Sequence[int], Any], Any]:
    """Of a message, as a function of the first bad position and the value there."""
    if type(data) is str or data == ["value"]:
        return lambda position, value: data if type(data) is str else value
    name, operand = data
    require(name in ("position", "size"), "a message has an unknown part")
    number = below(rank, operand) if name == "position" else reader.number(operand)
    return lambda position, value: position[number] if name == "position" else number


def _check(reader: Reader, data: Data, arrays: Sequence[Node]) -> Check:
    bad, values = item(arrays, data["bad"]), item(arrays, data["values"])
    require(bad.dtype is BOOL and shapes.broadcasts(values.shape, bad.shape), "a check needs truths, and their values")
    parts = [_part(reader, part, bad.ndim) for part in exactly(list, data["message"])]
    return Check(bad, values, functools.partial(_error, named(vocabulary.ERRORS, data["error"], "error"), parts))


class _Orders(dict[Node, tuple[int, ...]]):
    """A trace asks this for the order of each result, as it would ask a dialect."""

    memory_order = dict.get


def _spelled(likes: Sequence[tuple[Sequence[Any], DType]]) -> str:
    return ", ".join([f"{dtype}{list(map(example, shape))}" for shape, dtype in likes]) or "nothing"


class Program:
    """Its nodes are validated each time that they are built, which is once for each plan."""

    def __init__(self, text: str) -> None:
        self._data = data = _parsed(text)
        with _reading("a stored graph is malformed"):
            self.name = exactly(str, data["name"])
            self._inputs = len(exactly(list, data["inputs"]))
            self.orders = [_order(output) for output in exactly(list, data["outputs"])]
        self._malformed = f"{self.name}: its stored graph is malformed, or is not for these shapes"
        self._entry = Entry("stored graph", self._built)  # A name from the data must stay out of the compiler.

    def __call__(self, *arrays: Any) -> Any:
        call = self._entry.call
        return call((), None, False, *arrays)

    def results(self, extents: Sequence[Sequence[Any]], ops: Mapping[str, Callable[[Any, Any], Any]]) -> list[Result]:
        """For inputs of these shapes, whose extents may be a library's own symbols, which `ops` compute with."""
        value = functools.partial(expressions.evaluated, symbol=functools.partial(extent_among, extents), ops=ops)
        with _reading(self._malformed):
            pairs = zip(self._data["outputs"], self.orders, strict=True)
            return [Result(list(map(value, y["shape"])), dtype_of(y), order) for y, order in pairs]

    def validate(self, extents: Sequence[Sequence[int]]) -> None:
        """Builds its nodes for inputs of these shapes, and compiles nothing."""
        with _reading(self._malformed):
            kinds = [*map(dtype_of, self._data["inputs"]), *[BOOL] * (len(extents) - self._inputs)]
            pairs = enumerate(zip(extents, kinds, strict=True))
            operands = [Input(tuple(shape), dtype, position) for position, (shape, dtype) in pairs]
        with context.building():
            self._built(*operands)

    def _case_for(self, reader: Reader, operands: Sequence[Node]) -> Data:
        found = [(x.shape, x.dtype) for x in operands[: self._inputs]]
        with _reading(self._malformed):
            expected = [(reader.shape(x), dtype_of(x)) for x in self._data["inputs"]]
            for case in exactly(list, self._data["cases"]) if found == expected else ():
                if all(map(reader.number, exactly(list, case["conditions"]))):
                    return exactly(dict, case)
        saved = "other sizes" if found == expected else _spelled(expected)
        raise ValueError(f"{self.name}: it was saved for {saved}, but got {_spelled(found)}; export it for these")

    def _built(self, *operands: Node) -> tuple[Node, ...]:
        reader, trace, orders = Reader([x.shape for x in operands]), context.current(), _Orders()
        case = self._case_for(reader, operands)
        with _reading(self._malformed):
            arrays, numbers = reader.arrays(case["nodes"], operands[: self._inputs]), exactly(list, case["outputs"])
            require(len(numbers) == len(self.orders), "a case needs an array for each output")
            for number, data, order in zip(numbers, self._data["outputs"], self.orders, strict=True):
                y = differentiate.alias(item(arrays, number))  # One array may be wanted in two orders.
                require((y.shape, y.dtype) == (reader.shape(data), dtype_of(data)), "a result is not as declared")
                orders[y] = order
            trace.checks.extend([_check(reader, data, arrays) for data in exactly(list, case["checks"])])
        trace.box = orders
        return tuple(orders)
