"""Map, reduce and require. A team of threads takes a row, or a part of one, through each nest in turn.

A row is a point of the outer axes. The other axes are cut into pieces of up to 16 bytes, and a thread's tile is a
few pieces that lie a team apart. Which thread takes which element depends on shapes and strides alone.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from opwright.backends.gpu.body import Body, axes_mask, element_at
from opwright.backends.gpu.dialect import Dialect, stored_name, type_name
from opwright.backends.gpu.printer import Running
from opwright.backends.gpu.source import FULL, THREADS, Launch, Source, ceiling
from opwright.dtypes import BOOL
from opwright.graph.sizes import SMALL
from opwright.kernels.loops import Loops
from opwright.kernels.nest import Address, Buffer
from opwright.maths.scalar import Value

_PIECE_BYTES = 16  # the widest access
_TILE_COST = 640  # instructions, which registers and compile time limit
_REDUCED_TILE, _STORED_TILE = 16, 8  # elements, at most; either keeps enough loads in flight
_WARP = 32
_LEAST_TEAM = 8  # its pieces fill a cache line
_TILES_EACH = 4  # so that merging the team's states costs little
_MOST_STATE = 8  # items


class Rows(NamedTuple):
    """A nest, and which of its axes are outer."""

    loops: Loops
    outer: list[int]

    @property
    def inner(self) -> list[int]:
        return [axis for axis in range(len(self.loops.extents)) if axis not in self.outer]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.loops.extents[axis] for axis in self.outer)

    @property
    def length(self) -> int:
        return math.prod(self.loops.extents[axis] for axis in self.inner)

    def is_packed(self, address: Address) -> bool:
        """Whether the elements of a piece are neighbours in memory."""
        return bool(self.inner and address.buffer and address.strides[self.inner[-1]] == address.buffer.dtype.itemsize)

    @property
    def tile(self) -> tuple[int, int]:
        """The pieces in a tile, and the elements in a piece."""
        loops, reducer = self.loops, self.loops.nest.effect.reducer
        most = min(reducer.steps, _REDUCED_TILE) if reducer else _STORED_TILE
        most = _power_of_two(min(most, _TILE_COST // (loops.nest.cost + 1)))
        sizes = [a.buffer.dtype.itemsize for a in (*loops.reads, *loops.writes) if a.buffer and self.is_packed(a)]
        width = min(most, _PIECE_BYTES // max(sizes, default=_PIECE_BYTES))
        if self.inner and (extent := loops.extents[self.inner[-1]]) <= SMALL:
            width = math.gcd(width, extent)
        pieces = most // width if reducer else max(most // width, 2 if loops.nest.cost < _STORED_TILE else 1)
        return (min(pieces, self.length // width) if self.length <= SMALL else pieces), width

    @property
    def pieces(self) -> int:
        extents = [1, *[self.loops.extents[axis] for axis in self.inner]]
        return math.prod(extents[:-1]) * ceiling(extents[-1], self.tile[1])


def rows_of(loops: Loops) -> Rows:
    """For a nest that runs alone."""
    axes = range(len(loops.extents))
    return Rows(loops, [axis for axis in axes if not loops.reduced[axis]] if any(loops.reduced) else [*axes[:-1]])


def _power_of_two(number: int) -> int:
    """The greatest that is not above `number`, or 1."""
    return 1 << max(number.bit_length() - 1, 0)


class Teams(NamedTuple):
    size: int
    across: bool  # whether neighbouring threads take neighbouring rows, rather than neighbouring pieces
    parts: int  # of a row
    part_pieces: int


def _is_across(rows: Rows) -> bool:
    """Also where all that is read along a row is the same for every row, so that one load serves a warp."""
    loops = rows.loops
    large = [[axis for axis in axes if loops.extents[axis] > SMALL] for axes in (rows.outer, rows.inner)]
    addresses = [address for address in (*loops.reads, *loops.writes) if address.buffer]
    both = any(all(any(a.strides[axis] for axis in axes) for axes in large) or a.indirect for a in addresses)
    return len(loops.extents) - 1 in rows.outer or (all(large) and not both)


def teams_for(nests: Sequence[Rows]) -> Teams:
    rows = max(nests, key=lambda rows: rows.length)
    steps = rows.tile[0]
    tiles, across = ceiling(rows.pieces, steps), _is_across(rows)
    if not any(any(each.loops.reduced) for each in nests):
        size = min(THREADS, _power_of_two(2 * tiles - 1))
        return Teams(size, False, ceiling(tiles, size), size * steps)
    idle = FULL // rows.count
    if across:
        size = min(tiles, idle, THREADS // min(_WARP, _power_of_two(rows.count)))
    else:
        size = min(THREADS, max(tiles // _TILES_EACH, min(tiles, max(_LEAST_TEAM, idle))))
    size = _power_of_two(size)
    parts = max(1, min(2 * idle // size, tiles // (size * _TILES_EACH))) if len(nests) == 1 else 1
    part_pieces = ceiling(tiles, parts * size) * size * steps
    return Teams(size, across, ceiling(rows.pieces, part_pieces), part_pieces)


class _Team:
    """Where a thread stands. Teams beyond the last row have no pieces, but still meet every barrier."""

    def __init__(self, source: Source, teams: Teams, rows: Rows) -> None:
        self.size = source.let("i32", source.word(teams.size), "size")
        others, bits = THREADS // teams.size, teams.size.bit_length() - 1
        self.apart = source.let("i32", source.word(others if teams.across else 1), "apart")
        member_shift, team_shift = (others.bit_length() - 1, 0) if teams.across else (0, bits)
        self.member = source.let("i32", f"THREAD >> {source.word(member_shift)} & ({self.size} - 1)", "member")
        count = source.word(others)
        unit = source.let("i64", f"GROUP * {count} + (THREAD >> {source.word(team_shift)} & ({count} - 1))", "unit")
        self.is_active = source.let("bool", f"{unit} < {source.word(rows.count * teams.parts)}", "active")
        self.part, self.row = source.unflattened(unit, ["", source.word(rows.count)]) if rows.outer else (unit, "0")
        self.groups = ceiling(rows.count * teams.parts, others)


class _Pass:
    """One nest, as one thread of a team runs it."""

    def __init__(self, body: Body, rows: Rows, team: _Team) -> None:
        self.body, self.source, self.print, self.rows, self.team = body, body.source, body.print, rows, team
        self.steps, self.width = rows.tile
        self.last = rows.inner[-1] if rows.inner else None
        along = axes_mask(rows.inner[-1:])
        self.vector_loads = [
            value
            for value in body.eager
            if value.op == "load" and self._is_vector(rows.loops.reads[value.attr])
            if not any(body.masks[index] & along for index in value.args)
        ]

    def _is_vector(self, address: Address) -> bool:
        return self.width > 1 and self.rows.is_packed(address)

    def _enter(self, piece: str) -> str:
        """Go to the start of a piece, and give the number of its elements."""
        body, source = self.body, self.source
        if self.last is None:
            return "1"
        extents = [body.extent(axis) for axis in self.rows.inner[:-1]]
        pieces = source.word(ceiling(body.loops.extents[self.last], self.width), (self, "pieces"))
        for axis, name in zip(self.rows.inner, source.unflattened(piece, [*extents, pieces]), strict=True):
            body.point[axis] = name
        body.point[self.last] = source.let("i64", f"{body.point[self.last]} * {self.width}", "i")
        return f"min({body.extent(self.last)} - {body.point[self.last]}, (i64){self.width})" if self.width > 1 else "1"

    def _vector_type(self, address: Address) -> tuple[str, int]:
        assert address.buffer is not None
        size, name = self.width * address.buffer.dtype.itemsize, stored_name(address.buffer.dtype)
        return self.source.define(f"typedef struct ALIGNED({size}) {{ {name} at[{self.width}]; }} NAME;", "piece"), size

    def _move_piece(self, address: Address, indices: Sequence[Value], piece: str, count: str, form: str) -> None:
        """`form` is an assignment between {memory} and {registers}. It is one access if the piece allows."""
        assert address.buffer is not None
        source, (kind, size), dtype = self.source, self._vector_type(address), address.buffer.dtype
        pointer = source.let("GLOBAL char*", self.body.address(address, indices), "p")
        with source.block(f"if ({count} == {self.width} && !((size_t){pointer} & {size - 1}))"):
            source.do(form.format(memory=f"*(GLOBAL {kind}*){pointer}", registers=piece))
        with source.block("else"), source.unrolled(self.width) as k, source.block(f"if ({k} < {count})"):
            memory = element_at(f"{pointer} + {k} * {dtype.itemsize}", dtype)
            source.do(form.format(memory=memory, registers=f"{piece}.at[{k}]"))

    def _tile(self, start: str, end: str, status: Buffer, running: Running | None) -> None:
        """All loads come first, so that they overlap, and so that work in place reads before it writes."""
        body, source, printer, loops = self.body, self.source, self.print, self.body.loops
        counts, size = source.array("i32", self.steps, "count"), self.steps * self.width
        loaded = {v: source.array(self._vector_type(loops.reads[v.attr])[0], self.steps) for v in self.vector_loads}
        results = [source.array(type_name(value.dtype), size, "result") for value in body.values]

        def piece(step: str) -> str:
            return source.let("i64", f"{start} + {step} * {self.team.size}", "piece")

        with source.unrolled(self.steps, "step") as step, printer.scope():
            source.do(f"{counts}[{step}] = 0")
            with printer.when(f"{(at := piece(step))} < {end}"):
                source.do(f"{counts}[{step}] = {self._enter(at)}")
                for value, name in loaded.items():
                    arguments = loops.reads[value.attr], value.args, f"{name}[{step}]", f"{counts}[{step}]"
                    self._move_piece(*arguments, "{registers} = {memory}")
        with source.unrolled(self.steps, "step") as step, printer.when(f"{counts}[{step}]"):
            self._enter(piece(step))
            body.hoist([axis for axis in range(len(loops.extents)) if axis != self.last])
            with source.unrolled(self.width) as k, printer.when(f"{k} < {counts}[{step}]"):
                self._shift(k)
                for value, name in loaded.items():
                    element = f"{name}[{step}].at[{k}]" + " != 0" * (value.dtype is BOOL)
                    printer.known[value] = source.let(type_name(value.dtype), element)
                printer.assign([f"{r}[{step} * {self.width} + {k}]" for r in results], [*map(printer, body.values)])
                if loops.nest.effect.kind == "require":
                    failing = f"{results[0]}[{step} * {self.width} + {k}]"
                    source.do(f"if ({failing}) {element_at(source.buffer(status), status.dtype)} = 1")
        if running:
            running.add_tile(results, size, lambda k: f"{k} % {self.width} < {counts}[{k} / {self.width}]")
        elif loops.writes:
            with source.unrolled(self.steps, "step") as step, printer.when(f"{counts}[{step}]"):
                for write, result in zip(loops.writes, results, strict=True):
                    self._enter(piece(step))
                    self._store(write, f"{result}[{step} * {self.width} + {{}}]", f"{counts}[{step}]")

    def _shift(self, elements: str) -> None:
        if self.last is not None:
            self.body.point[self.last] = f"({self.body.point[self.last]} + {elements})"

    def _store(self, write: Address, result: str, count: str) -> None:
        source = self.source
        if not self._is_vector(write):
            with source.unrolled(self.width) as k, source.block(f"if ({k} < {count})"):
                self._shift(k)
                source.do(f"{self.body.element(write)} = {result.format(k)}")
            return
        source.do(f"{self._vector_type(write)[0]} {(name := source.fresh())}")
        with source.unrolled(self.width) as k:
            source.do(f"{name}.at[{k}] = {result.format(k)}")
        self._move_piece(write, (), name, count, "{memory} = {registers}")

    def run(self, part_pieces: int, status: Buffer, part_bytes: Sequence[int]) -> None:
        body, source, team, reducer = self.body, self.source, self.team, self.body.loops.nest.effect.reducer
        body.move(self.rows.outer, team.row)
        body.hoist(self.rows.outer)
        length = source.word(part_pieces)
        first = source.let("i64", f"{team.part} * {length}", "first")
        end = source.let(
            "i64", f"{team.is_active} ? min({first} + {length}, {source.word(self.rows.pieces)}) : 0", "end"
        )
        running = Running(self.print, reducer, [value.dtype for value in body.values]) if reducer else None
        with source.loop(f"{first} + {team.member}", end, f"{team.size} * {self.steps}") as start, self.print.scope():
            self._tile(start, end, status, running)
        if running:
            self._merge_team(running, f"{end} - {first}")
            with source.block(f"if ({team.is_active} && {team.member} == 0)"):
                for write, state, distance in zip(body.loops.writes, running.state, part_bytes, strict=True):
                    assert write.buffer is not None
                    pointer = f"{body.address(write)} + {team.part} * {source.word(distance)}"
                    source.do(f"{element_at(pointer, write.buffer.dtype)} = {state}")

    def _merge_team(self, running: Running, filled: str) -> None:
        """The upper half hands its states to the lower. Only the first `filled` members have one."""
        source, team = self.source, self.team
        assert len(running.types) <= _MOST_STATE
        slots = []
        for item, dtype in enumerate(running.types):
            source.shared(f"u64 handed{item}[{THREADS}]")
            slots.append(f"((LOCAL {stored_name(dtype)}*)handed{item})[THREAD{{}}]")
        half = source.fresh("half")
        with source.block(f"for (i32 {half} = {team.size} >> 1; {half}; {half} >>= 1)"):
            with source.block(f"if ({team.member} >= {half} && {team.member} < 2 * {half})"):
                self.print.assign([slot.format("") for slot in slots], running.state)
            source.do("BARRIER")
            with self.print.when(f"{team.member} < {half} && {team.member} + {half} < {filled}"):
                running.merge([slot.format(f" + {half} * {team.apart}") for slot in slots])


def launch(
    dialect: Dialect,
    nests: Sequence[Rows],
    teams: Teams,
    numbers: Container[Buffer | None],
    status: Buffer,
    summary: str,
) -> Launch:
    """With several parts, a reduction writes each part's states after those of the part before."""
    source = Source(dialect)
    team = _Team(source, teams, nests[0])
    for position, rows in enumerate(nests):
        if position:
            source.do("BARRIER")
        part_bytes = [write.buffer.nbytes // teams.parts for write in rows.loops.writes if write.buffer]
        with source.block():
            part_pieces = teams.part_pieces if len(nests) == 1 else rows.pieces
            _Pass(Body(source, rows.loops, numbers), rows, team).run(part_pieces, status, part_bytes)
    shape = f"teams of {teams.size} on {nests[0].count} rows in {teams.parts} parts"
    return source.launch(team.groups, f"{shape}\n{summary}")
