"""A launch in which each group takes a tile, or a part of the terms of one. `tiling.py` chooses the form."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import TypeAlias

from opwright.backends.gpu.body import Body, element_at
from opwright.backends.gpu.dialect import Dialect
from opwright.backends.gpu.folds import Folds
from opwright.backends.gpu.printer import Running
from opwright.backends.gpu.source import GpuKernel, Source, ceiling
from opwright.backends.gpu.staging import Span, Tile, folds_for, go_to, stage
from opwright.backends.gpu.tiling import LANES, Contraction, Side, Tiling
from opwright.compiler.loops import Loops
from opwright.compiler.partials import merging_loops
from opwright.ir.nest import Address, Buffer

_RESIDENT = 2  # groups on each multiprocessor, which leaves a thread 128 registers for its blocks
_GROUPS = 256  # keep a large GPU busy; fixed, so that no result depends on the model
_LEAST_PART = 256  # terms; a whole number of runs, chunks and tiles
_MOST_PARTIAL_BYTES = 32 << 20
_LEAST_SWEPT = 8  # tiles of columns, over which the cost of a left operand is small

_Range: TypeAlias = tuple[str, str]  # the first position and the end


def _apart(loops: Loops, gone: Sequence[object], parts: int) -> tuple[list[Address], Loops]:
    """Where the first part writes its states if the axes in `gone` are reduced in parts, and the merging nest."""
    reducer, rest = loops.nest.effect.reducer, [axis for axis in range(len(loops.extents)) if axis not in gone]
    assert reducer is not None
    extents, states = [parts, *[loops.extents[axis] for axis in rest]], loops.nest.written
    partials = [Buffer((parts, math.prod(extents[1:])), state.dtype) for state in states]
    steps = [math.prod(extents[position + 1 :]) for position in range(len(extents))]
    reads = [Address(p, 0, tuple([step * p.dtype.itemsize for step in steps]), ()) for p in partials]
    writes = [
        read._replace(
            strides=tuple([read.strides[1 + rest.index(a)] if a in rest else 0 for a in range(len(loops.extents))])
        )
        for read in reads
    ]
    finals = [write._replace(strides=(0, *[write.strides[axis] for axis in rest])) for write in loops.writes]
    reduced = [True, *[loops.reduced[axis] for axis in rest]]
    nest = merging_loops(reducer, partials, states).nest
    return writes, Loops(nest, extents, reduced, [None] * len(extents), reads, finals)


class Tiled:
    """`merging` is the nest that has to follow the launch, if a reduction is split."""

    def __init__(self, dialect: Dialect, loops: Loops, numbers: Container[Buffer | None], tiling: Tiling) -> None:
        self._tiling, (form, rows, columns, own, _) = tiling, tiling
        self._split = own.inner if own else columns if form == "fold" else Side((), (), 1)
        taken = {*rows.atoms, *columns.atoms, *self._split.atoms}
        self._stack = [axis for axis in range(len(loops.extents)) if axis not in taken]
        self._matrices = math.prod(loops.extents[axis] for axis in self._stack)
        self._share_out(loops)
        # In a fold, each thread along the columns writes a state of its own, if it has any of them.
        self._lanes = min(LANES, ceiling(columns.length, columns.size // LANES)) if form == "fold" else 1
        self.merging, self._states = None, self._parts * self._lanes
        if self._states > 1:
            writes, self.merging = _apart(loops, self._split.atoms, self._states)
            loops = replace(loops, writes=writes)
        self._source = Source(dialect, LANES * LANES, _RESIDENT)
        self._body = Body(self._source, loops, numbers)

    def _share_out(self, loops: Loops) -> None:
        """Too few tiles are split by terms first, which computes nothing twice, and only then by columns."""
        form, rows, columns, *_ = self._tiling
        tiles, terms = ceiling(columns.length, columns.size), self._split.length
        swept = tiles if form in ("sweep", "fold") else 1
        groups = self._matrices * ceiling(rows.length, rows.size) * ceiling(tiles, swept)
        room = _MOST_PARTIAL_BYTES // sum(buffer.nbytes for buffer in loops.nest.written)
        parts = max(1, min(_GROUPS // groups, terms // _LEAST_PART, room))
        self._part_length = ceiling(terms, parts * _LEAST_PART) * _LEAST_PART
        # The last part takes a remainder that would leave some threads without a term.
        self._parts = max(1, ceiling(terms - self._split.size + 1, self._part_length))
        if form == "sweep":
            swept = max(_LEAST_SWEPT, ceiling(tiles, max(1, _GROUPS // (groups * self._parts))))
        self._width = swept * columns.size

    def _places(self, part: str) -> list[str]:
        """Where the results of the present point go."""
        body, places = self._body, []
        for write in body.loops.writes:
            assert write.buffer is not None
            distance = self._source.word(write.buffer.nbytes // self._states, ("part", write))
            places.append(element_at(f"{body.address(write)} + {part} * {distance}", write.buffer.dtype))
        return places

    def _tile(self, rows: Span, start: str, end: str) -> Tile:
        """Neighbouring threads write neighbouring elements."""
        columns, strides = self._tiling.columns, self._body.loops.writes[0].strides
        steps = [abs(strides[axis]) for side in (rows.side, columns) if isinstance(axis := side.atoms[-1], int)]
        return Tile(self._body, rows, Span(self._body, columns, start, end), steps[1] <= steps[0])

    def _write(self, tile: Tile, folds: Folds, part: str) -> None:
        with tile.elements() as element, self._source.block(f"if ({element.exists})"):
            self._body.print.assign(self._places(part), folds.state(element.at))

    def _read(self, tile: Tile, folds: Folds, part: str) -> None:
        with tile.elements() as element, self._source.block(f"if ({element.exists})"):
            self._body.print.assign(folds.state(element.at), self._places(part))

    def _store(self, tile: Tile) -> None:
        body = self._body
        with tile.elements(tile.reduced(self._tiling.nested)) as element, body.print.when(element.exists):
            body.print.assign(self._places("0"), body.printed(body.loops.nest.values))

    def _sweep(self, own: Contraction, rows: Span, columns: _Range, terms: _Range, part: str) -> None:
        """With several tiles of columns, their states wait in memory between chunks, where only one thread has each."""
        body, source, side, (first, end) = self._body, self._source, self._tiling.columns, terms
        folds = folds_for(body, own, rows.block * (side.size // LANES))
        several = source.let("bool", f"{columns[1]} - {columns[0]} > {side.size}", "several")
        with source.loop(first, end, own.inner.size) as start:
            chunk = Span(body, own.inner, start, end)
            stage(body, own.left, rows, chunk)
            with source.loop(*columns, side.size) as column:
                tile = self._tile(rows, column, columns[1])
                stage(body, own.right, tile.columns, chunk)
                source.do("BARRIER")
                with source.block(f"if ({several} && {start} > {first})"):
                    self._read(tile, folds, part)
                tile.add_chunk(own, folds, tile.computed(own.held), chunk, first, several)
                with source.block(f"if ({several} || {start} + {own.inner.size} >= {end})"):
                    self._write(tile, folds, part)
                source.do("BARRIER")

    def _fold(self, rows: Span, terms: _Range, part: str) -> None:
        """A thread reduces its own columns of each of its rows. The reducer may take several passes over them."""
        body, source, side = self._body, self._source, self._tiling.columns
        values, reducer, block = body.loops.nest.values, body.loops.nest.effect.reducer, side.size // LANES
        assert reducer is not None
        runnings = [Running(body.print, reducer, [value.dtype for value in values]) for _ in range(rows.block)]
        with source.loop(*terms, side.size) as start:
            tile = Tile(body, rows, Span(body, side, start, terms[1]), True)
            arrays = tile.computed(values, tile.reduced(self._tiling.nested))
            for row, running in enumerate(runnings):
                with body.print.when(tile.columns.exists(True, "0")):
                    operands = [f"({arrays[value]} + {row * block})" for value in values]
                    running.add_tile(operands, block, 1, lambda step: tile.columns.exists(True, step))
        lane, lanes = f"(i64)(THREAD % {LANES})", source.word(self._lanes)
        for row, running in enumerate(runnings):
            with body.print.when(f"{lane} < {lanes} && {rows.exists(False, str(row))}"):
                go_to(body, rows.side, [f"{array}[{row}]" for array in rows.points[False]])
                body.print.assign(self._places(f"({part} * {lanes} + {lane})"), running.state)

    def launch(self, summary: str) -> GpuKernel:
        body, source, word, (form, rows, columns, own, _) = self._body, self._source, self._source.word, self._tiling
        grid = [self._parts, self._matrices, ceiling(rows.length, rows.size), ceiling(columns.length, self._width)]
        part, matrix, row, column = source.unflattened(source.let("i64", "GROUP", "group"), [*map(word, grid)])
        body.move(self._stack, matrix)
        body.hoist(self._stack)
        span = Span(body, rows, source.let("i64", f"{row} * {rows.size}", "row"), word(rows.length))
        left = source.let("i64", f"{column} * {word(self._width)}", "column")
        right = source.let("i64", f"min({left} + {word(self._width)}, {word(columns.length)})", "column")
        first, length = source.fresh("first"), word(self._part_length)
        source.do(f"i64 {first} = {part} * {length}")
        end = source.let(
            "i64", f"{part} + 1 < {word(self._parts)} ? {first} + {length} : {word(self._split.length)}", "end"
        )
        if own is None and form == "fold":
            self._fold(span, (first, end), part)
        elif own is None:
            self._store(self._tile(span, left, right))
        elif form == "sweep":
            self._sweep(own, span, (left, right), (first, end), part)
        else:
            tile = self._tile(span, left, right)
            self._write(tile, tile.contracted(own, first, end), part)
        shape = f"{form} in tiles of {rows.size} x {columns.size} on {rows.length} x {columns.length}"
        nested = len([*own.left.nested, *own.right.nested] if own else self._tiling.nested)
        details = f"in {self._parts} parts" + (f", with {nested} nested" if nested else "")
        return source.launch(math.prod(grid), f"{shape} {details}\n  {summary}")
