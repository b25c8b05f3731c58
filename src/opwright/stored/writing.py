"""From a traced graph to its text. `KINDS` has a function for each kind of node."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from opwright.dtypes import DType
from opwright.ir import kinds
from opwright.ir.context import Check
from opwright.ir.elementwise import number_type
from opwright.ir.graph import Graph, nodes_of
from opwright.ir.kinds.cond import Cond
from opwright.ir.kinds.external import ExternalCall, ExternalResult, Tick
from opwright.ir.kinds.loop import Loop
from opwright.ir.nest import Buffer
from opwright.ir.node import Node, Pick, walk
from opwright.ir.simplify import computed_from
from opwright.ir.subgraph import Subgraph
from opwright.maths.scalar import rounded
from opwright.ops.hosted import HostCall
from opwright.stored import vocabulary
from opwright.symbolic import expressions
from opwright.symbolic.open import OpenScope
from opwright.symbolic.scope import Scope
from opwright.symbolic.size import Size, identity, is_symbolic, simplest, unguarded

Data = dict[str, Any]

NAMES = {
    record: name
    for words in (vocabulary.MAPS, vocabulary.REDUCERS, vocabulary.ACCUMULATORS)
    for name, (own, _) in words.items()
    for record in (own, getattr(own, "on_complex", own))
}


class Case(NamedTuple):
    """A graph, which holds for the sizes that its scope allows."""

    scope: OpenScope
    graph: Graph
    places: Sequence[int]  # of each of its own inputs, among those of all cases


class Stored(NamedTuple):
    """The text takes the operands at `positions`, and then an empty array of shape (n, 0) for each of `sizes`."""

    text: str
    positions: list[int]
    sizes: list[Size]


class _Writer:
    """Of one graph and the subgraphs in it."""

    def __init__(self, op: str, scope: OpenScope, inputs: Sequence[Buffer], is_saved: bool) -> None:
        self.op, self.is_saved = op, is_saved
        self.further: list[Size] = []  # the symbols that are no input's extent
        self._inputs = len(inputs)
        self._free = {serial for serial in scope.extents if is_symbolic(scope.sizes[serial])}
        self._places: dict[int, list[Any]] = {}  # of each symbol, by its serial
        for position, buffer in enumerate(inputs):
            for axis, extent in enumerate(map(simplest, buffer.shape)):
                if type(extent) is Size and extent.op == "symbol":
                    self._places.setdefault(extent.serial, ["extent", position, axis])

    def refuse(self, what: str, advice: str) -> NoReturn:
        raise TypeError(f"{self.op}: a saved program cannot hold {what}; {advice}")

    def _place(self, symbol: Size) -> list[Any]:
        if symbol.serial not in self._places:
            self._places[symbol.serial] = ["extent", self._inputs + len(self.further), 0]
            self.further.append(symbol)
        return self._places[symbol.serial]

    def size(self, number: Any) -> Any:
        return expressions.written(number if type(number) in (Size, float) else int(number), self._place)

    def like(self, shape: Sequence[Any], dtype: DType) -> Data:
        return {"type": dtype.name, "shape": list(map(self.size, shape))}

    def conditions(self, scope: OpenScope) -> list[Any]:
        """PyTorch tests those of a graph that is not saved. No result depends on a condition on strides."""
        if not self.is_saved:
            return []
        return scope.conditions(self._place, lambda serial: serial in self._free or serial in self._places)


class _Block:
    """A list of nodes. Arrays are numbered in the order in which they are made, after the inputs."""

    def __init__(self, writer: _Writer, inputs: int) -> None:
        self.writer, self.count = writer, inputs
        self.nodes: list[Data] = []

    def add(self, data: Data, results: int = 1) -> list[int]:
        self.nodes.append(data)
        self.count += results
        return list(range(self.count - results, self.count))

    def write(self, roots: Sequence[Node], given: Mapping[Node, int]) -> list[int]:
        """The numbers of the roots. Derivative rules are left out."""
        made = {node: [number] for node, number in given.items()}
        for node in walk(roots, lambda node: () if node in given else computed_from(node)):
            if node in made:
                continue
            if type(node) is kinds.Derived:
                made[node] = made[node.value]
            elif not node.size:
                made[node] = self.add(_filled(self.writer, node.shape, node.dtype, 0))
            elif isinstance(node, kinds.State | kinds.Item | ExternalResult):
                made[node] = [made[node.args[0]][node.position]]
            else:
                made[node] = self._written(node, [made[arg][0] for arg in node.args])
        return [made[root][0] for root in roots]

    def _written(self, node: Node, args: list[int]) -> list[int]:
        if type(node) is kinds.Composite and self.writer.is_saved:  # No file can hold a registered kernel.
            return self.write(node.body.outputs, dict(zip(node.body.inputs, args, strict=True)))
        if type(node) is kinds.Reshape and node.ndim == node.source.ndim and _is_alias(node):
            return args
        is_call = isinstance(node, kinds.External) and not isinstance(node, HostCall)
        data = (_external if is_call else KINDS[type(node)])(self.writer, node)
        return self.add({**data, "args": args} if args else data, _results(node))


def _is_alias(node: kinds.Reshape) -> bool:
    """Comparing sizes would leave guards."""
    return list(map(identity, node.shape)) == list(map(identity, node.source.shape))


def _results(node: Node) -> int:
    if isinstance(node, kinds.Reduce | kinds.Rowwise):
        return len(node.state_types)
    if isinstance(node, kinds.Compound):
        return len(node.result_types())
    return len(node.likes) if isinstance(node, ExternalCall) else 1


def _filled(writer: _Writer, shape: Sequence[Any], dtype: DType, value: Any) -> Data:
    value = simplest(value)
    if type(value) is Size:
        value = writer.size(value)
    elif not dtype.is_inexact:
        value = rounded(value, dtype)
    elif not math.isfinite(value := float(value)):
        value = ("-" if math.copysign(1, value) < 0 else "") + repr(abs(value))
    return {"kind": "constant", **writer.like(shape, dtype), "value": value}


def _constant(writer: _Writer, node: kinds.Constant) -> Data:
    if node.is_blank:
        return {"kind": "empty", **writer.like(node.shape, node.dtype)}
    return _filled(writer, node.shape, node.dtype, node.value)


def _spellings(node: kinds.Map) -> Iterator[tuple[Any, Data]]:
    """Each record of a family that it may have, with the fields that name it."""
    dtype, order = node.dtype, node.record.name.rpartition("_")[2]
    for name, convert in vocabulary.CONVERSIONS.items():
        yield convert(dtype), {"op": name}
    for name, (make, _) in vocabulary.BY_TYPE.items():
        yield make(dtype), {"op": name}
    for name, (make, _) in vocabulary.BY_ORDER.items() if order.isdigit() else ():
        yield make(int(order)), {"op": name, "order": int(order)}
    for name, (make, _) in vocabulary.SAMPLERS.items():
        yield from ((make(dtype, is_short), {"op": name}) for is_short in (True, False))


def map_fields(node: kinds.Map) -> Data | None:
    if node.record in NAMES:
        return {"op": NAMES[node.record]}
    return next((fields for record, fields in _spellings(node) if record is node.record), None)


def _unnamed(writer: _Writer, record: Any) -> NoReturn:
    writer.refuse(f"the op {record}", "compute that part with PyTorch's functions outside the op")


def _map(writer: _Writer, node: kinds.Map) -> Data:
    return {"kind": "map", **(map_fields(node) or _unnamed(writer, node.record)), **writer.like(node.shape, node.dtype)}


def _picks(writer: _Writer, picks: Sequence[Pick], shape: Sequence[Any]) -> list[Any]:
    def written(pick: Pick) -> Any:
        along = [] if pick.axis is None or identity(shape[pick.axis]) == 1 else [pick.axis, writer.size(pick.step)]
        return "index" if pick.indirect else [writer.size(pick.offset), *along]

    return list(map(written, picks))


def _view(writer: _Writer, node: kinds.View) -> Data:
    shape = list(map(writer.size, node.shape))
    return {"kind": "view", "shape": shape, "picks": _picks(writer, node.picks, node.shape)}


def _scatter(writer: _Writer, node: kinds.Scatter) -> Data:
    return {"kind": "scatter", "op": node.combine, "picks": _picks(writer, node.picks, node.updates.shape)}


def _reduce(writer: _Writer, node: kinds.Reduce) -> Data:
    return {"kind": "reduce", "op": NAMES.get(node.reducer) or _unnamed(writer, node.reducer), "axes": node.axes}


def _cumulate(writer: _Writer, node: kinds.Cumulate) -> Data:
    name = NAMES.get(node.record) or _unnamed(writer, node.record)
    return {"kind": "cumulate", "op": name, "axis": node.axis, "reverse": bool(node.reverse)}


def _sort(writer: _Writer, node: kinds.Sort) -> Data:
    kind = "argsort" if node.record.gives_positions else "sort"
    return {"kind": kind, "axis": node.axis, "descending": bool(node.record.descending)}


def _select(writer: _Writer, node: kinds.Select) -> Data:
    return {"kind": "top", "axis": node.axis, "descending": bool(node.record.descending), "k": writer.size(node.k)}


def _product(writer: _Writer, node: kinds.Product) -> Data:
    rows, inner, columns, flips, _ = node.sides
    return {"kind": "product", "rows": rows, "inner": inner, "columns": columns, "transposed": list(map(bool, flips))}


def _body(writer: _Writer, body: Subgraph) -> Data:
    block = _Block(writer, len(body.inputs))
    outputs = block.write(body.outputs, {x: number for number, x in enumerate(body.inputs)})
    return {"nodes": block.nodes, "outputs": outputs}


def _loop(writer: _Writer, node: Loop) -> Data:
    length, counts = node.course.length, {"carried": node.carried, "scanned": node.scanned}
    steps = {"length": None if length is None else writer.size(length), "reverse": bool(node.course.reverse)}
    return {"kind": "loop", **steps, **counts, "body": _body(writer, node.body)}


def _routine(writer: _Writer, node: HostCall) -> Data:
    routine, likes = node.routine, [writer.like(*like) for like in node.likes]
    options = dict(routine.options)
    if routine.name not in vocabulary.ROUTINES or not options.keys() <= set(vocabulary.ROUTINES[routine.name]):
        _unnamed(writer, f"{routine.library}'s {routine.name}")
    options = {name: float(x) if isinstance(x, float) else x for name, x in options.items()}  # It pins a size.
    return {"kind": "routine", "library": routine.library, "op": routine.name, "options": options, "results": likes}


def _external(writer: _Writer, node: kinds.External) -> NoReturn:
    name = getattr(node.function, "name", "a function")
    writer.refuse(f"{name}, which is not traced", "write it with traced functions, or call it outside the op")


def _placeholder(writer: _Writer, node: kinds.Placeholder) -> NoReturn:
    raise TypeError(node.refusal)


KINDS: dict[type[Node], Callable[[_Writer, Any], Data]] = {
    kinds.Constant: _constant,
    Tick: _constant,
    kinds.Iota: lambda writer, node: {"kind": "iota", **writer.like(node.shape, node.dtype)},
    kinds.Map: _map,
    kinds.Reshape: lambda writer, node: {"kind": "reshape", "shape": list(map(writer.size, node.shape))},
    kinds.View: _view,
    kinds.Scatter: _scatter,
    kinds.Reduce: _reduce,
    kinds.Cumulate: _cumulate,
    kinds.Sort: _sort,
    kinds.Select: _select,
    kinds.Search: lambda writer, node: {"kind": "search", "right": bool(node.is_right)},
    kinds.Product: _product,
    Loop: _loop,
    Cond: lambda writer, node: {"kind": "cond", "sides": [_body(writer, side) for side in node.sides]},
    HostCall: _routine,
    # These are refused, as is any other external node.
    kinds.Composite: lambda writer, node: writer.refuse("a registered kernel", "remove it"),
    kinds.Compact: lambda writer, node: writer.refuse("a shape that depends on the data", "use torch.nonzero"),
    kinds.Placeholder: _placeholder,
}


class _Blank:
    """Takes the place of a number in an error's message."""

    def __init__(self, blanks: list[Any], meaning: Any) -> None:
        self._text = f"\0{len(blanks)}\0"
        blanks.append(meaning)

    def __repr__(self) -> str:
        return self._text

    def __format__(self, specification: str) -> str:
        return self._text


class _Blanking(Scope):
    """In this scope the text of a size is a blank."""

    def __init__(self, writer: _Writer, scope: Scope, blanks: list[Any]) -> None:
        super().__init__(scope, scope.symbol_values)
        self._writer, self._blanks = writer, blanks

    def pin(self, size: Any) -> Any:
        data = self._writer.size(size)
        return _Blank(self._blanks, ["size", data]) if type(data) is list else data


def _error(writer: _Writer, scope: Scope, check: Check) -> Data:
    """Its message is a list of texts, with what goes between them."""
    blanks: list[Any] = []
    position: Any = tuple([_Blank(blanks, ["position", axis]) for axis in range(check.bad.ndim)])
    try:
        with _Blanking(writer, scope, blanks).entered():
            error = check.error(position, _Blank(blanks, ["value"]))
    except TypeError:  # It computes with those numbers, so only its kind is kept.
        with unguarded():
            kind = type(check.error((0,) * check.bad.ndim, 0))
        error = kind(f"{writer.op}: an operand holds a value that is not valid")
    parts = [blanks[int(part)] if i % 2 else part for i, part in enumerate(str(error).split("\0"))]
    name = next((name for name, kind in vocabulary.ERRORS.items() if isinstance(error, kind)), "RuntimeError")
    return {"error": name, "message": list(filter(None, parts))}


def _inputs_read(graph: Graph) -> list[kinds.Input]:
    return [node for node in walk(nodes_of(graph.outputs, graph.checks), computed_from) if type(node) is kinds.Input]


def _case(writer: _Writer, case: Case, positions: list[int], numbers: Mapping[int, Any]) -> Data:
    scope, graph, places = case
    block, read = _Block(writer, len(positions)), _inputs_read(graph)
    known = {own: positions.index(place) for own, place in enumerate(places) if place in positions}
    for position in sorted({x.position for x in read} & numbers.keys()):
        (known[position],) = block.add(_filled(writer, (), number_type(numbers[position]), numbers[position]))
    found = iter(block.write(nodes_of(graph.outputs, graph.checks), {x: known[x.position] for x in read}))
    outputs = [next(found) for _ in graph.outputs]
    checks = [{"bad": next(found), "values": next(found), **_error(writer, scope, check)} for check in graph.checks]
    return {"conditions": writer.conditions(scope), "nodes": block.nodes, "outputs": outputs, "checks": checks}


def store(
    op: str, cases: Sequence[Case], inputs: Sequence[Buffer], numbers: Mapping[int, Any], is_saved: bool
) -> Stored:
    """The first case is that of the active scope, and each output of its graph has its order.

    `numbers` has the inputs that are Python's numbers, by position.
    """
    scope, graph, _ = cases[0]
    # PyTorch would keep an unread operand for the backward pass. In a saved program another case may read it.
    taken = range(len(inputs)) if is_saved else [x.position for x in _inputs_read(graph)]
    positions = sorted(set(taken) - numbers.keys())
    writer, written = _Writer(op, scope, [inputs[position] for position in positions], is_saved), []
    for case in cases:
        with case.scope.entered():
            written.append(_case(writer, case, positions, numbers))
    data = {
        "format": vocabulary.FORMAT,
        "version": vocabulary.VERSION,
        "name": op,
        "inputs": [writer.like(inputs[position].shape, inputs[position].dtype) for position in positions],
        "outputs": [{**writer.like(y.node.shape, y.node.dtype), "order": y.order} for y in graph.outputs],
        "cases": written,
    }
    return Stored(json.dumps(data, separators=(",", ":"), allow_nan=False), positions, writer.further)
