"""Which nests a group computes tile by tile, and what it stages in shared memory.

In a sum over k of a term in (row, column, k), whatever does not depend on the column is the left operand, and whatever
does not depend on the row is the right. Each is computed once for a tile. An operand may hold an inlined reduction,
such as the scores of attention, which is then a tile of the same kind, over (row, k).

Every choice here depends only on which extents are small, so that a new size compiles nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from opwright.backends.gpu.printer import outside_loops
from opwright.compiler.indices import Atom
from opwright.compiler.loops import Loops
from opwright.dtypes import DType
from opwright.ir.reducer import Reducer
from opwright.ir.sizes import SMALL
from opwright.maths.scalar import Value, walk

LANES = 16  # a group is a square of threads, with this many along each side
PADDING = 4  # elements after each line of a stage, which spread its columns over the banks and keep its blocks aligned
_MOST_SHARED = 32 << 10  # bytes, which is all that OpenCL promises
# The side of a thread's block and the terms in a chunk. The first pair that fits shared memory is taken.
_SHAPES = ((4, 32), (4, 16), (2, 16), (1, 16))
_NESTED_DEPTH = 16
# Costs are in instructions.
_LOAD_COST = 4
_INNER_COST = 200  # of an inlined reduction, which has more than `SMALL` terms
_CALL_COST = 8  # of a function that does not say
_COSTLY = 16  # an operand that is worth keeping for all the columns
_LEAST_GAIN = 2  # times, to pay for the barriers and for the tails of tiles


class Side(NamedTuple):
    """Axes of the nest, or counters of an inlined reduction, in row-major order."""

    atoms: tuple[Atom, ...]
    extents: tuple[int, ...]
    size: int  # the positions in a tile

    @property
    def length(self) -> int:
        return math.prod(self.extents)


class Slot(NamedTuple):
    """An array in shared memory. Reductions that run one after the other use the same ones."""

    name: str
    dtype: DType
    depth: int
    size: int


class Stage(NamedTuple):
    """The values of an operand, for a tile's rows or columns and a chunk of the inner side."""

    slots: dict[Value, Slot]
    nested: dict[Value, Contraction]
    along_inner: bool  # whether neighbouring threads take neighbouring terms, as memory has them


class Contraction(NamedTuple):
    """A reduction for each point of a tile."""

    reducer: Reducer
    operands: Sequence[Value]
    inner: Side
    left: Stage
    right: Stage
    held: list[Value]  # what is the same for every term, and so stays in registers


class Tiling(NamedTuple):
    """How a nest is computed. Any axis that is on no side runs along a stack of tiles.

    contract: the nest's own reduction is `own`. sweep: the same, but a group keeps each chunk of a costly left operand
    for many tiles of columns. store: the values use `nested`. fold: so do they, and the columns are reduced.
    """

    form: Literal["contract", "sweep", "store", "fold"]
    rows: Side
    columns: Side
    own: Contraction | None
    nested: dict[Value, Contraction]


def _slots(contractions: Iterable[Contraction]) -> Iterator[Slot]:
    for stage in [stage for each in contractions for stage in (each.left, each.right)]:
        yield from stage.slots.values()
        yield from _slots(stage.nested.values())


def _own_cost(value: Value) -> int:
    if value.op == "call":
        return int(getattr(value.attr, "cost", _CALL_COST))
    return {"load": _LOAD_COST, "inner": _INNER_COST}.get(value.op, int(bool(value.args)))


def _cost(values: Iterable[Value]) -> int:
    return sum(map(_own_cost, walk(values, (), outside_loops)))


def _streams(reducer: Reducer, operands: Sequence[Value]) -> bool:
    return reducer.takes_one_pass(tuple([operand.dtype for operand in operands]))


def _inlined(values: Iterable[Value]) -> list[Value]:
    """The reductions that these values always need, and that could be tiles."""
    found = [value for value in walk(values, (), outside_loops) if value.op == "inner"]
    return [value for value in found if _streams(value.attr[0], value.args[2 * value.attr[1] :])]


class _Planner:
    def __init__(self, loops: Loops) -> None:
        self.loops = loops
        self.atoms: dict[Value, frozenset[Atom]] = {}  # what each value changes with
        for value in walk(loops.nest.values):
            found: set[Atom] = {value} if value.op == "counter" else set()
            found.update(*[self.atoms[arg] for arg in value.args])
            if value.op in ("load", "position"):
                found.update([axis for axis, stride in enumerate(loops.reads[value.attr].strides) if stride])
            elif value.op == "inner":
                found.difference_update(value.args[value.attr[1] : 2 * value.attr[1]])
            self.atoms[value] = frozenset(found)

    def side(self, axes: Iterable[Atom], block: int) -> Side:
        ordered = tuple([axis for axis in range(len(self.loops.extents)) if axis in axes])
        extents = tuple([self.loops.extents[axis] for axis in ordered])
        return Side(ordered, extents, LANES * block if math.prod(extents) > SMALL else LANES)

    def _varying(self, operands: Sequence[Value], inner: Sequence[Atom]) -> list[Value]:
        return [value for value in walk(operands, (), outside_loops) if not self.atoms[value].isdisjoint(inner)]

    def _term_cost(self, varying: Sequence[Value], rows: Side, columns: Side) -> float:
        """For each term of each result, with the idle threads of a short side."""
        used = [side.length if side.length <= SMALL else side.size for side in (rows, columns)]
        total = float(rows.size * columns.size)
        for value in varying:
            sizes = [side.size for side in (rows, columns) if not self.atoms[value].isdisjoint(side.atoms)]
            total += _own_cost(value) * math.prod(sizes)
        return total / math.prod(used)

    def sides(self, operands: Sequence[Value], inner: Sequence[Atom], axes: frozenset[Atom]) -> list[Side] | None:
        """The rows and the columns that save the most, if that is enough. The rows have the costlier operand."""
        varying = self._varying(operands, inner)
        missing = [gap for gap in dict.fromkeys([axes - self.atoms[value] for value in varying]) if gap]
        pairs = [
            [self.side(rows - columns, _SHAPES[0][0]), self.side(columns, _SHAPES[0][0])]
            for columns in missing
            for rows in (*missing, axes)
            if rows - columns
        ]
        best = min(pairs, key=lambda pair: self._term_cost(varying, *pair), default=None)
        if not best or _LEAST_GAIN * self._term_cost(varying, *best) > 1 + sum(map(_own_cost, varying)):
            return None
        return sorted(best, key=lambda side: _cost([v for v in varying if self.atoms[v].isdisjoint(side.atoms)]))

    def _step(self, load: Value, side: Side) -> int:
        """The bytes between the elements that it reads at neighbouring positions."""
        number: int = load.attr
        read, atom = self.loops.reads[number], side.atoms[-1]
        if isinstance(atom, int):
            return abs(read.strides[atom])
        return abs(sum(step for index, step in zip(load.args, read.indirect, strict=True) if index is atom))

    def _stage(self, values: Sequence[Value], side: Side, inner: Side, level: int, name: str) -> Stage:
        slots = {
            value: Slot(f"{name}{level}_{position}_{value.dtype}_{side.size}", value.dtype, inner.size, side.size)
            for position, value in enumerate(values)
        }
        loads = [value for value in walk(values, (), outside_loops) if value.op == "load"]
        steps = [(self._step(load, inner), self._step(load, side)) for load in loads]
        along_inner = next((pair[0] < pair[1] for pair in steps if all(pair)), True)
        return Stage(slots, self.nested(values, side, inner, level + 1), along_inner)

    def contraction(
        self, reducer: Reducer, operands: Sequence[Value], rows: Side, columns: Side, inner: Side, level: int = 0
    ) -> Contraction:
        """`level` counts the reductions that it is inside of."""
        known = {*range(len(self.loops.extents)), *rows.atoms, *columns.atoms, *inner.atoms}

        def role(value: Value) -> str | None:
            """None for what has to be computed for each term of each result."""
            atoms = self.atoms[value]
            if not atoms <= known or value.op in ("constant", "inner"):
                return None
            if atoms.isdisjoint(inner.atoms):
                return "held"
            return "left" if atoms.isdisjoint(columns.atoms) else "right" if atoms.isdisjoint(rows.atoms) else None

        reached = walk(operands, (), lambda value: () if role(value) else value.args)
        left, right, held = ([v for v in reached if role(v) == wanted] for wanted in ("left", "right", "held"))
        stages = [
            self._stage(values, side, inner, level, name)
            for values, side, name in ((left, rows, "left"), (right, columns, "right"))
        ]
        return Contraction(reducer, operands, inner, stages[0], stages[1], held)

    def nested(self, values: Sequence[Value], rows: Side, columns: Side, level: int) -> dict[Value, Contraction]:
        """The reductions among the values of a tile whose own operands are worth staging."""
        found = {}
        for value in _inlined(values):
            reducer, rank = value.attr
            extents = tuple([self.loops.nest.numbers[extent.attr] for extent in value.args[:rank]])
            inner, operands = Side(value.args[rank : 2 * rank], extents, _NESTED_DEPTH), value.args[2 * rank :]
            if rank and not any(self.atoms[value].isdisjoint(side.atoms) for side in (rows, columns)):
                each = self.contraction(reducer, operands, rows, columns, inner, level)
                if each.left.slots or each.right.slots:
                    found[value] = each
        return found

    def contracted(self) -> Iterator[Tiling]:
        """The nest's own reduction as a contraction, from the largest tiles to the smallest."""
        nest, axes = self.loops.nest, range(len(self.loops.extents))
        reducer, reduced = nest.effect.reducer, [axis for axis in axes if self.loops.reduced[axis]]
        if reducer is None or not _streams(reducer, nest.values):
            return
        sides = self.sides(nest.values, reduced, frozenset(axes).difference(reduced))
        for block, depth in _SHAPES if sides else ():
            rows, columns = (self.side(side.atoms, block) for side in sides or ())
            inner = self.side(reduced, 1)._replace(size=depth)
            own = self.contraction(reducer, nest.values, rows, columns, inner)
            sweeps = _cost(own.left.slots) >= _COSTLY and columns.length > SMALL
            yield Tiling("sweep" if sweeps else "contract", rows, columns, own, {})

    def around_inlined(self) -> Iterator[Tiling]:
        """With the sides of an inlined reduction, from the largest tiles to the smallest."""
        nest, axes = self.loops.nest, frozenset(range(len(self.loops.extents)))
        reducer, reduced = nest.effect.reducer, {axis for axis in axes if self.loops.reduced[axis]}
        for value in _inlined(nest.values):
            rank = value.attr[1]
            sides = self.sides(value.args[2 * rank :], value.args[rank : 2 * rank], axes & self.atoms[value])
            if sides and reducer:
                sides.sort(key=lambda side: (bool(reduced.intersection(side.atoms)), reduced.issuperset(side.atoms)))
                sides[1] = self.side(reduced.intersection(sides[1].atoms), 1)
            if not sides or (reducer and sides[1].length <= SMALL):
                continue
            for block, _ in _SHAPES[1:]:
                rows, columns = (self.side(side.atoms, block) for side in sides)
                nested = self.nested(nest.values, rows, columns, 0)
                if value in nested and (reducer is None or reducer.steps >= block):
                    yield Tiling("fold" if reducer else "store", rows, columns, None, nested)


def tiling_of(loops: Loops) -> Tiling | None:
    """None if staging would not pay, or would not fit."""
    if loops.nest.effect.kind not in ("store", "reduce") or len(loops.extents) < 2:
        return None
    planner = _Planner(loops)
    for tilings in planner.contracted(), planner.around_inlined():
        for tiling in tilings:
            slots = set(_slots([tiling.own] if tiling.own else tiling.nested.values()))
            if sum([slot.depth * (slot.size + PADDING) * slot.dtype.itemsize for slot in slots]) <= _MOST_SHARED:
                return tiling
    return None
