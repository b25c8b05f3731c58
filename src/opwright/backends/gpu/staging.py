"""The code of a tile: operands go through shared memory chunk by chunk, and each thread keeps a block in registers.

Positions beyond the end of a side are moved back to its last one. So every load is in bounds without a guard, and all
threads meet every barrier. Such positions are never added up or stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from opwright.backends.gpu.body import Body
from opwright.backends.gpu.dialect import stored_name, type_name
from opwright.backends.gpu.folds import Folds
from opwright.backends.gpu.pieces import PIECE_BYTES
from opwright.backends.gpu.tiling import LANES, PADDING, Contraction, Side, Stage
from opwright.maths.scalar import Value

# Where a thread is in the square: along its slow side, and along its fast side, on which threads are neighbours
_LANE = (f"(i32)(THREAD / {LANES})", f"(i32)(THREAD % {LANES})")


def go_to(body: Body, side: Side, point: Sequence[str]) -> None:
    for atom, name in zip(side.atoms, point, strict=True):
        if isinstance(atom, int):
            body.point[atom] = name
        else:
            body.print.known[body.expanded(atom)] = name


def point_at(body: Body, side: Side, position: str) -> list[str]:
    extents = [body.source.word(n, ("extent", atom)) for atom, n in zip(side.atoms, side.extents, strict=True)]
    return body.source.unflattened(position, extents)


class Span:
    """The positions of a side that a tile covers. Each thread has `block` neighbouring ones."""

    def __init__(self, body: Body, side: Side, start: str, end: str) -> None:
        self.side, self.start, self.end, self.block = side, start, end, side.size // LANES
        source = body.source
        # Tiles use a span with either lane. The compiler drops the points that none of them needs.
        self.points = [[source.array("i64", self.block, "point") for _ in side.atoms] for _ in _LANE]
        for is_fast, arrays in enumerate(self.points):
            with source.unrolled(self.block) as step:
                position = source.let("i64", f"min({start} + {self.place(is_fast, step)}, {end} - 1)", "i")
                body.print.assign([f"{array}[{step}]" for array in arrays], point_at(body, side, position))

    def place(self, is_fast: int, step: str) -> str:
        """Within the tile."""
        return f"{_LANE[is_fast]} * {self.block} + {step}"

    def exists(self, is_fast: int, step: str) -> str:
        return f"({self.start} + {self.place(is_fast, step)} < {self.end})"


class Element(NamedTuple):
    """One of a thread's block."""

    at: str  # its number in the block
    places: list[str]  # along each side of the tile
    exists: str


class Tile(NamedTuple):
    body: Body
    rows: Span
    columns: Span
    along_columns: bool  # whether neighbouring threads take neighbouring columns

    @property
    def block(self) -> int:
        return self.rows.block * self.columns.block

    @contextmanager
    def elements(self, reduced: Mapping[Value, Folds] = {}) -> Iterator[Element]:
        """Go to each element of the thread's block, at which the inlined reductions in `reduced` are known."""
        body, source = self.body, self.body.source
        with source.unrolled(self.rows.block) as row, source.unrolled(self.columns.block) as column, body.print.scope():
            steps = [(self.rows, not self.along_columns, row), (self.columns, self.along_columns, column)]
            for span, is_fast, step in steps:
                go_to(body, span.side, [f"{array}[{step}]" for array in span.points[is_fast]])
            at = source.let("i32", f"{row} * {self.columns.block} + {column}", "at")
            body.print.known.update({body.expanded(v): " ".join(folds.state(at)) for v, folds in reduced.items()})
            places = [span.place(is_fast, step) for span, is_fast, step in steps]
            yield Element(at, places, " && ".join([span.exists(is_fast, step) for span, is_fast, step in steps]))

    def computed(self, values: Iterable[Value], reduced: Mapping[Value, Folds] = {}) -> dict[Value, str]:
        """An array for each value, with the thread's block."""
        body = self.body
        arrays = {value: body.source.array(type_name(value.dtype), self.block) for value in dict.fromkeys(values)}
        if arrays:
            with self.elements(reduced) as element:
                body.print.assign([f"{array}[{element.at}]" for array in arrays.values()], body.printed(arrays))
        return arrays

    def reduced(self, nested: Mapping[Value, Contraction]) -> dict[Value, Folds]:
        """Compute inlined reductions for the whole tile."""
        word = self.body.source.word
        return {value: self.contracted(each, "0", word(each.inner.length)) for value, each in nested.items()}

    def contracted(self, contraction: Contraction, first: str, end: str) -> Folds:
        """The reduction over the terms from `first` to `end`."""
        body, folds = self.body, folds_for(self.body, contraction, self.block)
        held = self.computed(contraction.held)
        with body.source.loop(first, end, contraction.inner.size) as start:
            chunk = Span(body, contraction.inner, start, end)
            stage(body, contraction.left, self.rows, chunk)
            stage(body, contraction.right, self.columns, chunk)
            body.source.do("BARRIER")
            self.add_chunk(contraction, folds, held, chunk, first)
            body.source.do("BARRIER")
        return folds

    def add_chunk(
        self, contraction: Contraction, folds: Folds, held: Mapping[Value, str], chunk: Span, first: str, cut: str = ""
    ) -> None:
        """Add the staged terms, in order. If `cut` holds, no run goes on into the next chunk."""
        source, steps, depth = self.body.source, contraction.reducer.steps, chunk.side.size
        count = source.let("i32", f"min({chunk.end} - {chunk.start}, (i64){depth})", "count")
        with source.loop(0, count, min(steps, depth), "i32") as start:
            stop = source.let("i32", f"min({start} + {min(steps, depth)}, {count})", "stop")
            with source.loop(start, stop, 1, "i32") as k:
                self._add_term(contraction, folds, held, chunk, k)
            done = source.let("i64", f"{chunk.start} + {stop} - {first}", "done")
            with source.block(f"if ({done} % {steps} == 0 || {first} + {done} == {chunk.end} || {cut or 'false'})"):
                longest = f"({cut} ? {min(steps, depth)} : {steps})" if cut else steps
                folds.end_runs(f"{done} <= {longest}")

    def _add_term(self, contraction: Contraction, folds: Folds, held: Mapping[Value, str], chunk: Span, k: str) -> None:
        body, source = self.body, self.body.source
        point = point_at(body, chunk.side, source.let("i64", f"{chunk.start} + {k}", "i"))
        with self.elements() as element:
            go_to(body, chunk.side, point)
            known = {value: f"{array}[{element.at}]" for value, array in held.items()}
            for operand, place in zip((contraction.left, contraction.right), element.places, strict=True):
                known.update({value: f"{slot.name}[{k}][{place}]" for value, slot in operand.slots.items()})
            body.print.known.update({body.expanded(v): source.let(type_name(v.dtype), x) for v, x in known.items()})
            folds.add(element.at, body.printed(contraction.operands))


def folds_for(body: Body, contraction: Contraction, count: int) -> Folds:
    return Folds(body.print, contraction.reducer, [operand.dtype for operand in contraction.operands], count)


def stage(body: Body, operand: Stage, span: Span, chunk: Span) -> None:
    """Compute a chunk of an operand into shared memory. A barrier must come before it is read, and one after."""
    if not operand.slots:
        return
    for name, dtype, depth, size in operand.slots.values():
        body.source.shared(f"ALIGNED({PIECE_BYTES}) {stored_name(dtype)} {name}[{depth}][{size + PADDING}]")
    tile = Tile(body, span, chunk, operand.along_inner)
    with tile.elements(tile.reduced(operand.nested)) as element:
        place, k = element.places
        body.print.assign(
            [f"{slot.name}[{k}][{place}]" for slot in operand.slots.values()], body.printed(operand.slots)
        )
