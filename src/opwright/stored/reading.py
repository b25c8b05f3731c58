"""From stored nodes to today's. The data may be anything, so nothing is built that could make a kernel misbehave."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from opwright import dtypes
from opwright.dtypes import BOOL, INT32, INT64, DType
from opwright.ir import kinds, shapes
from opwright.ir.affine import affine
from opwright.ir.elementwise import Elementwise
from opwright.ir.kinds.cond import Cond
from opwright.ir.kinds.loop import Course, Loop
from opwright.ir.kinds.product import Sides
from opwright.ir.kinds.rowwise import Order
from opwright.ir.node import Node, Pick, Shape
from opwright.ir.subgraph import Subgraph, stand_in
from opwright.maths.pairs import Pair
from opwright.maths.scalar import Value
from opwright.ops.hosted import HostCall
from opwright.stored import vocabulary
from opwright.stored.vocabulary import Word
from opwright.symbolic import expressions
from opwright.symbolic.size import example, is_integer

Data = Mapping[str, Any]
_Item = TypeVar("_Item")

_NOT_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan, "-nan": -math.nan}
_FARTHEST = 1 << 60  # No offset or step is this large.
_POSITION, _POSITION_OR_SKIP = (vocabulary.MAPS[name].record for name in ("position", "position_or_skip"))


def require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def exactly(kind: type[_Item], thing: Any) -> _Item:
    if type(thing) is not kind:
        raise TypeError(f"{thing!r:.40} is not of the type {kind.__name__}")
    return thing


def named(table: Mapping[str, _Item], name: Any, what: str) -> _Item:
    require(exactly(str, name) in table, f"this release knows no {what} {name!r:.40}")
    return table[name]


def below(count: int, number: Any) -> int:
    require(0 <= exactly(int, number) < count, f"{number} is not one of the {count} places that it can refer to")
    return number  # type: ignore[no-any-return]


def item(items: Sequence[_Item], number: Any) -> _Item:
    return items[below(len(items), number)]


def dtype_of(data: Data) -> DType:
    return named(dtypes.BY_NAME, data["type"], "type")


def extent_among(extents: Sequence[Sequence[Any]], name: Any, position: Any, axis: Any) -> Any:
    """The value of a symbol, given the inputs' shapes."""
    require(name == "extent", f"this release knows no op {str(name)[:40]!r} on sizes")
    return item(item(extents, position), axis)


def _checked(node: _Item) -> _Item:
    assert isinstance(node, Node)
    shapes.checked_shape(node.kind, node.shape)
    require(not (fault := next(node.faults(), None)), f"{node.kind}: {fault}")
    return node


def _require_operands(word: Word, name: str, args: Sequence[Node]) -> None:
    def suits(letters: str) -> bool:
        tests = map(vocabulary.OPERANDS.__getitem__, letters)
        return len(letters) == len(args) and all(test(x.dtype) for test, x in zip(tests, args, strict=True))

    suited = word.signature is None or any(map(suits, word.signature.split()))
    require(suited, f"{name} cannot take {' and '.join([x.dtype.name for x in args]) or 'nothing'}")


@functools.cache
def _body_type(record: Elementwise, operands: tuple[DType, ...]) -> DType:
    """A body refuses the wrong number of operands, and any two of unlike types that it combines."""
    parts = [Value("operand", dtype.part) for dtype in operands]
    result = record.body(*[Pair(x, x) if dtype.is_complex else x for x, dtype in zip(parts, operands, strict=True)])
    dtype: DType = result.re.dtype.paired if isinstance(result, Pair) else result.dtype
    return dtype


class Reader:
    """`extents` has the shape of each input."""

    def __init__(self, extents: Sequence[Sequence[Any]]) -> None:
        self._symbol = functools.partial(extent_among, extents)

    def number(self, data: Any) -> Any:
        return expressions.evaluated(data, self._symbol)

    def integer(self, data: Any) -> int:
        value: int = self.number(data)
        require(is_integer(value) and abs(example(value)) < _FARTHEST, "a size is not an integer, or is too large")
        return value

    def shape(self, data: Data) -> Shape:
        return shapes.checked_shape("shape", list(map(self.integer, exactly(list, data["shape"]))))

    def arrays(self, nodes: Any, inputs: Sequence[Node]) -> list[Node]:
        """The inputs, and then the results of each node."""
        arrays = list(inputs)
        for data in exactly(list, nodes):
            build = named(KINDS, exactly(dict, data)["kind"], "kind of node")
            args = tuple([item(arrays, number) for number in exactly(list, data.get("args", []))])
            made = build(self, data, *args)
            arrays += made if isinstance(made, list) else [_checked(made)]
        return arrays

    def body(self, data: Data, inputs: Sequence[Node]) -> Subgraph:
        arrays = self.arrays(data["nodes"], inputs)
        return Subgraph(inputs, [item(arrays, number) for number in exactly(list, data["outputs"])])


def _constant(reader: Reader, data: Data) -> Node:
    dtype, given = dtype_of(data), data["value"]
    value = named(_NOT_FINITE, given, "number") if type(given) is str else reader.number(given)
    if dtype.is_inexact:
        return kinds.Constant(reader.shape(data), dtype, value * 1.0 if is_integer(value) else value)
    require(is_integer(value), f"a constant of {dtype} must be an integer")
    low, high = (0, 1) if dtype is BOOL else dtype.ends
    require(type(given) is list or low <= value <= high, f"{dtype} cannot hold a constant")
    return kinds.Constant(reader.shape(data), dtype, bool(value) if dtype is BOOL else value)


def _word(data: Data, shape: Shape, dtype: DType) -> Word:
    """With the record itself, if the op is a family of them."""
    name = exactly(str, data["op"])
    if word := vocabulary.BY_TYPE.get(name):
        require(dtype.is_float, f"{name} cannot give {dtype}")
        return word._replace(record=word.record(dtype))
    if word := vocabulary.SAMPLERS.get(name):
        kind = {"random_bernoulli": "b", "random_bits": "i", "random_integers": "i"}.get(name, "f")
        require(vocabulary.OPERANDS[kind](dtype), f"{name} cannot give {dtype}")
        return word._replace(record=word.record(dtype, bool(math.prod(shape) <= INT32.largest)))
    if word := vocabulary.BY_ORDER.get(name):
        return word._replace(record=word.record(below(vocabulary.HIGHEST_ORDER + 1, data["order"])))
    return named(vocabulary.MAPS, name, "op")


def _map(reader: Reader, data: Data, *args: Node) -> Node:
    shape, dtype, name = reader.shape(data), dtype_of(data), exactly(str, data["op"])
    operands = tuple([x.dtype.working for x in args])
    if name in vocabulary.CONVERSIONS:
        record = vocabulary.CONVERSIONS[name](dtype)
        is_suited = (
            operands[0].is_complex if name == "cast_complex" else not (operands[0].is_complex or dtype.is_complex)
        )
    else:
        _require_operands(word := _word(data, shape, dtype), name, args)
        record = word.record.chosen(args)
        is_suited = operands == tuple([each.working for each in record.types(name, args)[0]])
    is_suited = is_suited and _body_type(record, operands) is dtype.working
    require(is_suited, f"{name} cannot make {dtype} of {' and '.join([x.dtype.name for x in args])}")
    return kinds.Map(shape, dtype, args, record)


def _pick(reader: Reader, data: Any) -> Pick:
    if data == "index":
        return Pick(indirect=True)
    if len(exactly(list, data)) == 1:
        return Pick(reader.integer(data[0]))
    offset, axis, step = data
    offset, step = reader.integer(offset), reader.integer(step)
    return Pick(offset, exactly(int, axis), step) if step else Pick(offset)


def _stays_inside(index: Node, extent: int) -> bool:
    """Whether each element is -1 or a position along the axis."""
    if (form := affine(index, is_final=True)) and not form.terms:
        low, high = form.span(index.shape)
        return low >= 0 and high < extent
    while type(index) in (kinds.Reshape, kinds.View) and len(index.args) == 1:
        index = index.args[0]
    if type(index) is not kinds.Map or index.record not in (_POSITION, _POSITION_OR_SKIP):
        return False
    return type(bound := index.args[1]) is kinds.Constant and 0 <= bound.value <= extent


def _access(reader: Reader, data: Data, x: Node, indices: Sequence[Node]) -> tuple[tuple[Pick, ...], list[Node]]:
    """The picks and the indices. A kernel trusts an index, so one that is not known to be in range is tested."""
    picks = tuple([_pick(reader, pick) for pick in exactly(list, data["picks"])])
    extents = [extent for pick, extent in zip(picks, x.shape, strict=True) if pick.indirect]
    require(all(index.dtype is INT64 for index in indices), "an index must be of int64")
    return picks, [
        index if _stays_inside(index, extent) else _POSITION_OR_SKIP(index, shapes.constant(extent, INT64))
        for index, extent in zip(indices, extents, strict=True)
    ]


def _view(reader: Reader, data: Data, x: Node, *indices: Node) -> Node:
    picks, inside = _access(reader, data, x, indices)
    return kinds.View(reader.shape(data), (x, *inside), picks)


def _scatter(reader: Reader, data: Data, base: Node, updates: Node, *indices: Node) -> Node:
    picks, inside = _access(reader, data, base, indices)
    combine = named({name: name for name in ("set", "place", "sum", "max", "min")}, data["op"], "scatter")
    require(combine not in ("max", "min") or not base.dtype.is_complex, "complex numbers have no order")
    return kinds.Scatter((base, updates, *inside), picks, combine)


def _axes(data: Any, x: Node) -> tuple[int, ...]:
    return tuple([below(x.ndim, axis) for axis in exactly(list, data)])


def _reduce(reader: Reader, data: Data, *args: Node) -> list[Node]:
    _require_operands(word := named(vocabulary.REDUCERS, data["op"], "reduction"), data["op"], args)
    return _checked(kinds.Reduce(args, word.record, _axes(data["axes"], args[0]))).state()


def _cumulate(reader: Reader, data: Data, *args: Node) -> list[Node]:
    _require_operands(word := named(vocabulary.ACCUMULATORS, data["op"], "cumulative op"), data["op"], args)
    require(len({x.dtype.working for x in args}) == 1, "the operands of a cumulative op differ in type")
    axis = below(args[0].ndim, data["axis"])
    return _checked(kinds.Cumulate(args, axis, word.record, exactly(bool, data["reverse"]))).state()


def _sort(reader: Reader, data: Data, x: Node) -> list[Node]:
    order = Order(exactly(bool, data["descending"]), data["kind"] == "argsort")
    return _checked(kinds.Sort(x, below(x.ndim, data["axis"]), order)).state()


def _top(reader: Reader, data: Data, x: Node, positions: Node) -> list[Node]:
    order = Order(exactly(bool, data["descending"]))
    return _checked(kinds.Select((x, positions), below(x.ndim, data["axis"]), order, reader.integer(data["k"]))).state()


def _search(reader: Reader, data: Data, table: Node, values: Node) -> Node:
    require(not values.dtype.is_complex, "complex numbers have no order")
    return kinds.Search(table, values, exactly(bool, data["right"]))


def _product(reader: Reader, data: Data, left: Node, right: Node, mask: Node | None = None) -> Node:
    rows, inner, columns = (_axes(data[side], left) for side in ("rows", "inner", "columns"))
    require(len({*rows, *inner, *columns}) == len((*rows, *inner, *columns)), "a product names an axis twice")
    flips_left, flips_right = (exactly(bool, flag) for flag in data["transposed"])
    sides = Sides(rows, inner, columns, (flips_left, flips_right))
    if mask is None:
        return kinds.Product((left, right), sides)
    whole = shapes.broadcast_shapes("product", [left.shape, right.shape])
    is_suited = mask.dtype is BOOL and mask.ndim == left.ndim and shapes.broadcasts(mask.shape, whole)
    require(is_suited, "the mask of a product must be of truths, and broadcast to its terms")
    return kinds.Product((left, right, mask), sides)


def _loop(reader: Reader, data: Data, *args: Node) -> list[Node]:
    carried = below(len(args) + 1, data["carried"])
    scanned = below(len(args) - carried + 1, data["scanned"])
    length = None if data["length"] is None else reader.integer(data["length"])
    require(carried if length is None else length >= 0, "a loop needs a length or a condition")
    rows = [kinds.Placeholder(x, "a row was used outside its loop", x.shape[1:]) for x in args[carried:][:scanned]]
    body = reader.body(data["body"], [*map(stand_in, args[:carried]), *rows, *map(stand_in, args[carried + scanned :])])
    loop = _checked(Loop(args, body, Course(length, exactly(bool, data["reverse"])), carried, scanned))
    return loop.course.run(loop.opened()) if length == 0 else list(map(_checked, loop.items()))


def _cond(reader: Reader, data: Data, predicate: Node, *args: Node) -> list[Node]:
    if_true, if_false = (reader.body(side, list(map(stand_in, args))) for side in data["sides"])
    return _checked(Cond((predicate, *args), if_true, if_false)).items()


class _CheckedCall(HostCall):
    """The types and shapes of its results come from the data, so each call compares them with what it gets."""

    __slots__ = ()

    @property
    def is_checked(self) -> bool:
        return True


def _option(value: Any) -> Any:
    if type(value) is list:
        return tuple([exactly(int, each) for each in value])
    require(value is None or type(value) in (bool, int, float, str), "an option must be plain")
    return value


def _routine(reader: Reader, data: Data, *args: Node) -> list[Node]:
    library = named({name: name for name in vocabulary.LIBRARIES}, data["library"], "library")
    known, options = named(vocabulary.ROUTINES, data["op"], "routine"), exactly(dict, data["options"])
    require(args and options.keys() <= set(known), f"{data['op']} needs an operand, and takes the options {known}")
    likes = [(reader.shape(like), dtype_of(like)) for like in exactly(list, data["results"])]
    return _CheckedCall.of(library, data["op"], args, likes, {name: _option(x) for name, x in options.items()})


KINDS: dict[str, Callable[..., Node | list[Node]]] = {
    "constant": _constant,
    "empty": lambda reader, data: shapes.blank(reader.shape(data), dtype_of(data)),
    "iota": lambda reader, data: kinds.Iota(reader.shape(data), dtype_of(data)),
    "map": _map,
    "reshape": lambda reader, data, x: kinds.Reshape(x, reader.shape(data)),
    "view": _view,
    "scatter": _scatter,
    "reduce": _reduce,
    "cumulate": _cumulate,
    "sort": _sort,
    "argsort": _sort,
    "top": _top,
    "search": _search,
    "product": _product,
    "loop": _loop,
    "cond": _cond,
    "routine": _routine,
}
