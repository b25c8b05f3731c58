"""Turns a simplified graph into nests: one for each buffer that is written."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from opwright.compiler import indices
from opwright.compiler.indices import Linear, Point
from opwright.compiler.packing import is_row_major
from opwright.compiler.storage import Storage
from opwright.dtypes import BOOL, FLOAT32, INT64, DType
from opwright.ir import shapes
from opwright.ir.affine import affine
from opwright.ir.kinds import Compound, Constant, Input, Item, Product, Reduce, Rowwise, Scatter, Select
from opwright.ir.kinds.product import SUM_OF_PRODUCTS, is_widening
from opwright.ir.nest import Access, Buffer, Effect, Index, Nest
from opwright.ir.node import Node, Pick, Shape
from opwright.maths import scalar
from opwright.maths.combine import COMBINE
from opwright.maths.scalar import Value
from opwright.symbolic.size import identity, is_symbolic, pinned
from opwright.symbolic.tables import table

_ZERO = Linear()
_MOST_BODIES = 1024
_LARGEST_BAKED = 16  # whole and half numbers up to this are mostly part of a formula, and LLVM can fold them


def _is_baked(number: float) -> bool:
    """Other numbers are arguments of the kernel, so that changing one compiles nothing."""
    return not math.isfinite(number) or (abs(number) <= _LARGEST_BAKED and (2 * number) % 1 == 0)


def _word_of_size(size: Any, dtype: DType) -> Any:
    """As `scalar.as_word`. It is None for a value that would be baked in, or that an integer type would change."""
    if not dtype.is_float:
        is_exact = dtype.is_integer and not size.is_float and dtype.smallest <= size <= dtype.largest
        return size if is_exact and abs(size) > _LARGEST_BAKED else None
    apply = size.scope.apply
    exact = apply("to_single" if dtype is FLOAT32 else "to_float", size, 0)
    if abs(exact if size.is_float else size) <= _LARGEST_BAKED and math.floor(2 * exact) == 2 * exact:
        return None
    return apply("single_bits" if dtype is FLOAT32 else "bits", exact, 0)


def interned(values: Sequence[Value]) -> tuple[Value, ...]:
    """The same objects for equal bodies, so that a backend can remember what it makes of one."""
    places = {value: place for place, value in enumerate(scalar.walk(values))}
    steps = [(value.op, value.dtype, value.attr, *[places[arg] for arg in value.args]) for value in places]
    return _built(tuple(steps), tuple([places[value] for value in values]))


@functools.lru_cache(maxsize=_MOST_BODIES)
def _built(steps: tuple[tuple[Any, ...], ...], roots: tuple[int, ...]) -> tuple[Value, ...]:
    made: list[Value] = []
    for op, dtype, attr, *args in steps:
        made.append(Value(op, dtype, tuple([made[arg] for arg in args]), attr))
    return tuple([made[root] for root in roots])


class NestBuilder:
    """The `Evaluator` for one box. `pieces` has the extents into which each dimension is split."""

    def __init__(
        self, buffers: dict[Node, list[Buffer]], written: Container[Buffer], pieces: Sequence[Sequence[int]]
    ) -> None:
        self._buffers, self._written = buffers, written
        self.extents = tuple([extent for piece in pieces for extent in piece])
        axes = map(indices.along, itertools.count())
        self.point: Point = tuple([indices.flattened([next(axes) for _ in piece], piece) for piece in pieces])
        self.reads: MutableMapping[Access, int] = table()
        self.numbers: list[int] = []
        self.cost = 0
        self._values: MutableMapping[tuple[Node, Point], Sequence[Value]] = table()
        self._starts: MutableMapping[tuple[Node, int], Value] = table()
        self._constants: dict[tuple[Any, DType], Value] = {}
        self._loads: MutableMapping[tuple[Access, tuple[Value, ...]], Value] = table()

    def number(self, number: float, dtype: DType) -> Value:
        word = _word_of_size(number, dtype) if is_symbolic(number) else None
        if word is None:
            exact = scalar.rounded(pinned(number), dtype)
            if _is_baked(exact):
                return scalar.constant(exact, dtype)
            word = scalar.as_word(exact, dtype)
        elif is_symbolic(word):
            word.scope.require_computable(word)
        key = (identity(word), dtype)
        if key not in self._constants:
            self._constants[key] = Value("number", dtype, (), len(self.numbers))
            self.numbers.append(word)
        return self._constants[key]

    def access(self, buffer: Buffer | None, point: Point) -> tuple[Access, tuple[Value, ...]]:
        """The linear part of an access, and its indirect indices."""
        index, indirect, values = [], [], []
        for dimension, (offset, terms) in enumerate(point):
            index.append(Index(offset, tuple([(a, c) for a, c in terms if isinstance(a, int)])))
            for atom, coefficient in terms:
                if isinstance(atom, Value):
                    indirect.append((dimension, coefficient))
                    values.append(atom)
        return Access(buffer, tuple(index), tuple(indirect)), tuple(values)

    def load(self, buffer: Buffer | None, point: Point) -> Value:
        key = access, values = self.access(buffer, point)
        if key not in self._loads:
            read = self.reads.setdefault(access, len(self.reads))
            if buffer is None:
                self._loads[key] = Value("position", INT64, values, read)
            else:
                self._loads[key] = Value("load", buffer.dtype, values, read).to(buffer.dtype.working)
        return self._loads[key]

    def position(self, point: Point) -> Value:
        return self.load(None, point)

    def value(self, node: Node, point: Point) -> Value:
        return self.item(node, 0, point)

    def item(self, node: Node, position: int, point: Point) -> Value:
        """`point` may have the rank of a broadcast."""
        point = point[len(point) - node.ndim :]
        if 1 in node.shape:
            point = tuple([_ZERO if n == 1 else index for index, n in zip(point, node.shape, strict=True)])
        key = (node, point)
        if key not in self._values:
            buffers = self._buffers.get(node)
            if buffers and len(buffers) > 1:  # only the items that are used may be read
                return self.load(buffers[position], point)
            self._values[key] = [self.load(buffers[0], point)] if buffers else node.lowered(self, point)
        return self._values[key][position]

    def picked(self, picks: Sequence[Pick], point: Point, indirect: Sequence[Value | Linear]) -> Point:
        given = iter([index if isinstance(index, Linear) else indices.along(index) for index in indirect])
        return tuple(
            next(given)
            if pick.indirect
            else indices.combined([] if pick.axis is None else [(point[pick.axis], pick.step)], pick.offset)
            for pick in picks
        )

    def window(self, index: Node, extent: int, point: Point) -> Linear | None:
        form = affine(index, is_final=True) if index.size > 1 else None
        if form is None or not form.axes:
            return None
        low, high = form.span(index.shape)
        steps = [(point[axis], step) for axis, step in form.axes.items()]
        if not form.terms:
            return indices.combined(steps, form.constant) if low >= 0 and high < extent else None
        if high - low >= extent:
            return None
        if (index, extent) not in self._starts:
            start = self.number(low, INT64)
            for term, factor in form.terms.items():
                start += self.value(term, point) * self.number(factor, INT64)
            # It is out of range only in a call that fails, which must still touch nothing outside the array.
            last = self.number(extent - 1 - (high - low), INT64)
            self._starts[index, extent] = scalar.lesser(scalar.greater(start, 0), last)
        return indices.combined([(indices.along(self._starts[index, extent]), 1), *steps], form.constant - low)

    def along(self, point: Point, axes: Sequence[int], shape: Shape) -> Iterator[Point]:
        moved = list(point)
        for position in itertools.product(*[range(shape[axis]) for axis in axes]):
            for axis, offset in zip(axes, position, strict=True):
                moved[axis] = Linear(offset)
            yield tuple(moved)

    def reshaped(self, node: Node, source: Node, point: Point) -> Value:
        buffer = self._buffers[source][0] if isinstance(source, Input) else None
        # An input that is written must have one buffer alone, or its reads could not be ordered before the write.
        if buffer and is_row_major(buffer) and buffer not in self._written:
            alias = replace(buffer, shape=node.shape)
            alias.lay_out()
            self._buffers[node] = [alias]
            return self.load(alias, point)
        mapped = [_ZERO] * source.ndim
        for inner, outer in shapes.reshape_groups(source.shape, node.shape):
            rest = indices.flattened([point[i] for i in outer], [node.shape[i] for i in outer])
            for axis in inner[:0:-1]:
                rest, mapped[axis] = self.divided(rest, source.shape[axis])
            mapped[inner[0]] = rest
        return self.value(source, tuple(mapped))

    def divided(self, index: Linear, divisor: int) -> Point:
        return indices.divided(index, divisor, self.extents, self._divided)

    def _divided(self, index: Linear, divisor: int) -> Point:
        self.cost += 20
        whole, by = self.load(None, (index,)), self.number(divisor, INT64)
        quotient = whole / by
        return indices.along(quotient), indices.along(whole - quotient * by)


def _is_loaded(value: Value) -> bool:
    """Whether it is an element at an affine place, perhaps in a wider type."""
    while value.op == "convert" or (value.op == "call" and is_widening(value.attr, value.args[0].dtype, value.dtype)):
        value = value.args[0]
    return value.op == "load" and not value.args


class _Lowering:
    def __init__(self, buffers: dict[Node, list[Buffer]], written: Container[Buffer] = ()) -> None:
        self.buffers, self.written = buffers, written
        self.nests: list[Nest] = []
        self.fills: dict[Nest, Buffer | None] = {}  # those that start a scatter, and what each copies if it does

    def _add(
        self,
        shape: Shape,
        effect: Effect,
        body: Callable[[NestBuilder], tuple[Sequence[Value], Sequence[Access]]],
        reduced: Sequence[int] = (),
    ) -> None:
        if 0 in shape:
            return
        pieces = [[] if extent == 1 else [extent] for extent in shape]
        while True:
            builder = NestBuilder(self.buffers, self.written, pieces)
            places = [(dimension, i) for dimension, piece in enumerate(pieces) for i in range(len(piece))]
            try:
                values, writes = body(builder)
                break
            except indices.SplitAxis as split:
                dimension, i = places[split.axis]
                pieces[dimension][i : i + 1] = pieces[dimension][i] // split.inner, split.inner
        meeting = {axis for axis, (dimension, _) in enumerate(places) if dimension in reduced}
        if effect.kind == "scatter":
            meeting = set(range(len(places))) - writes[0].axes
        cost = builder.cost + (effect.reducer.cost if effect.reducer else 0)
        nest = Nest(builder.extents, frozenset(meeting), effect, interned(values), [*builder.reads], [*writes])
        nest.numbers, nest.cost = builder.numbers, cost
        self.nests.append(nest)

    def store(self, node: Node, buffers: Sequence[Buffer], is_root: bool = False) -> None:
        def body(at: NestBuilder) -> tuple[Sequence[Value], Sequence[Access]]:
            values = node.lowered(at, at.point) if is_root else [at.value(node, at.point)]
            stored = [value.to(buffer.dtype) for value, buffer in zip(values, buffers, strict=True)]
            return stored, [at.access(buffer, at.point)[0] for buffer in buffers]

        self._add(node.shape, Effect("store"), body)

    def fill(self, base: Node, buffer: Buffer) -> None:
        if base.size:
            self.store(base, [buffer])
            self.fills[self.nests[-1]] = self.buffers[base][0] if base in self.buffers else None

    def reduce(self, node: Reduce, buffers: Sequence[Buffer]) -> None:
        reducer, axes = node.reducer, node.axes

        def body(at: NestBuilder) -> tuple[Sequence[Value], Sequence[Access]]:
            kept = tuple([_ZERO if axis in axes else index for axis, index in enumerate(at.point)])
            operands = [at.value(arg, at.point) for arg in node.args]
            return operands, [at.access(buffer, kept)[0] for buffer in buffers]

        self._add(node.args[0].shape, Effect("reduce", reducer), body, axes)

    def _store_first(self, operands: Sequence[Node]) -> None:
        """Takes the last nest back."""
        self.nests.pop()
        for arg in dict.fromkeys(operands):
            copy = Buffer(arg.shape, arg.dtype.working)
            self.store(arg, [copy])
            self.buffers[arg] = [copy]

    def contract(self, node: Product, buffer: Buffer) -> None:
        """An operand that turns out to be more than a load, such as a reshape that has to divide, is stored first."""
        inner, shape = node.sides.inner, shapes.broadcast_shapes("matmul", [node.left.shape, node.right.shape])

        def body(at: NestBuilder) -> tuple[Sequence[Value], Sequence[Access]]:
            kept = tuple([_ZERO if axis in inner else index for axis, index in enumerate(at.point)])
            return [at.value(arg, at.point) for arg in node.args], [at.access(buffer, kept)[0]]

        self._add(shape, Effect("contract", SUM_OF_PRODUCTS), body, inner)
        values = self.nests[-1].values
        if computed := [arg for arg, value in zip(node.args, values, strict=True) if not _is_loaded(value)]:
            self._store_first(computed)
            self._add(shape, Effect("contract", SUM_OF_PRODUCTS), body, inner)

    def rowwise(self, node: Rowwise, buffers: Sequence[Buffer]) -> None:
        """If a reshape would split the axis into several, the operands are stored first."""
        axis, is_selection = node.axis, isinstance(node, Select)

        def body(at: NestBuilder) -> tuple[Sequence[Value], Sequence[Access]]:
            index = at.point[axis]
            index = indices.combined([(index, -1)], node.count - 1) if node.reverse else index
            point = (*at.point[:axis], index, *at.point[axis + 1 :])
            values = [at.value(arg, point) for arg in node.args]
            place = (*point[:axis], indices.along(values[1]), *point[axis + 1 :]) if is_selection else point
            at.numbers += [node.shape[axis]] if is_selection else []
            at.cost += node.cost()
            return values, [at.access(buffer, place)[0] for buffer in buffers]

        effect = Effect(node.kind, record=node.record)  # type: ignore[arg-type]
        self._add(node.args[0].shape, effect, body, [axis])
        if len(self.nests[-1].reduced) > 1:
            self._store_first(node.args[: 1 if is_selection else None])
            self._add(node.args[0].shape, effect, body, [axis])

    def scatter(self, node: Scatter, buffer: Buffer) -> None:
        updates, index_nodes, picks, combine = node.updates, node.indices, node.picks, node.combine

        def place(at: NestBuilder, index: Node, extent: int) -> Value | Linear:
            """Updates must not meet along the axes of a window, and a scatter needs an index to share itself out by."""
            form = affine(index, is_final=True)
            window = at.window(index, extent, at.point) if form and form.terms and len(form.axes) == 1 else None
            return at.value(index, at.point) if window is None else window

        def body(at: NestBuilder) -> tuple[Sequence[Value], Sequence[Access]]:
            value = at.value(updates, at.point)
            extents = [extent for pick, extent in zip(picks, node.shape, strict=True) if pick.indirect]
            target = at.picked(picks, at.point, [place(at, *pair) for pair in zip(index_nodes, extents, strict=True)])
            write, indirect = at.access(buffer, target)
            if not indirect and combine not in ("place", "set"):
                value = COMBINE[combine](at.load(buffer, target), value)
            return [value.to(buffer.dtype), *indirect], [write]

        self._add(updates.shape, Effect("scatter", None, combine) if index_nodes else Effect("store"), body)

    def scan(self, loop: Node, results: Mapping[int, Buffer]) -> None:
        from opwright.compiler.scans import scan_nest  # a program without loops starts sooner without it

        self.nests.append(scan_nest(loop, self.buffers, self.written, results))

    def require(self, bad: Node) -> None:
        self._add(bad.shape, Effect("require"), lambda at: ([at.value(bad, at.point).to(BOOL)], []))


def lower(
    inputs: Sequence[Buffer], results: Sequence[tuple[Node, Buffer]], faults: Sequence[Node], whole: bool = False
) -> list[Nest]:
    """Nests that fill the results' buffers, and fail if any of `faults` holds. With `whole`, nothing is cut.

    A result's buffer may be one of `inputs`. Every result is still computed from their old values.
    """
    return _lowered(inputs, results, faults, whole)[0]


def copied_inputs(
    inputs: Sequence[Buffer], results: Sequence[tuple[Node, Buffer]], faults: Sequence[Node]
) -> set[Buffer]:
    """The inputs among the results' buffers whose new values `lower` has to write somewhere else first.

    A loop does better to give such a carry two buffers, which its steps write in turn.
    """
    return _lowered(inputs, results, faults, False)[1]


def _lowered(
    inputs: Sequence[Buffer], results: Sequence[tuple[Node, Buffer]], faults: Sequence[Node], whole: bool
) -> tuple[list[Nest], set[Buffer]]:
    storage = Storage(inputs, results, faults, whole)
    order, own, finals = storage.order, storage.own, storage.finals
    buffers: dict[Node, list[Buffer]] = {node: [inputs[node.position]] for node in order if type(node) is Input}
    items: dict[Node, dict[int, Buffer]] = {}
    for node in order:
        if type(node) is Item:
            items.setdefault(node.compound, {})[node.position] = own[node][0]

    lowering = _Lowering(buffers, finals)
    checked = set(faults)
    for node in order:
        if type(node) is Scatter:
            if node.base not in storage.taken_over and not (type(node.base) is Constant and node.base.is_blank):
                lowering.fill(node.base, own[node][0])
            lowering.scatter(node, own[node][0])
        elif type(node) is Reduce and not node.is_short:
            lowering.reduce(node, own[node])
        elif isinstance(node, Rowwise):
            lowering.rowwise(node, own[node])
        elif type(node) is Product:
            lowering.contract(node, own[node][0])
        elif isinstance(node, Compound):
            lowering.scan(node, items[node])
        elif node in own and type(node) is not Item:
            lowering.store(node, own[node], is_root=True)
        if node in own:
            buffers[node] = own[node]
        if node in checked:
            lowering.require(node)
        for buffer in storage.early.get(node, ()):
            lowering.store(node, [buffer])
    for node, buffer in storage.late:
        if not (type(node) is Constant and node.is_blank):
            lowering.store(node, [buffer])
    if not storage.has_writes:
        return lowering.nests, set()
    from opwright.compiler.inplace import in_place  # a program without writes starts sooner without it

    ending = _Lowering(buffers)
    for buffer, final in finals.items():
        buffers[stand_in := Input(buffer.shape, buffer.dtype, buffer.position)] = [final]
        ending.store(stand_in, [buffer])
    kept = [buffer for owned in own.values() for buffer in owned if buffer.role != "temporary"]
    return in_place(lowering.nests, lowering.fills, ending.nests, {*inputs, *kept, *[buffer for _, buffer in results]})
