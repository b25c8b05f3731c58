"""Map, reduce and require, as the code of one thread. Its team takes a row through each nest in turn."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from opwright.backends.gpu import pieces
from opwright.backends.gpu.body import Body, axes_mask, element_at
from opwright.backends.gpu.dialect import Dialect, stored_name, type_name
from opwright.backends.gpu.pieces import LOAD, STORE
from opwright.backends.gpu.printer import Running
from opwright.backends.gpu.rows import Rows, Teams
from opwright.backends.gpu.source import THREADS, GpuKernel, Source, ceiling
from opwright.ir.nest import Address, Buffer
from opwright.ir.sizes import SMALL
from opwright.maths.scalar import Value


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
        self.last, self.skew = rows.inner[-1] if rows.inner else None, "0"
        along = axes_mask(rows.inner[-1:])
        self.vector_loads = [
            value
            for value in body.eager
            if value.op == "load" and self._is_vector(rows.loops.reads[value.attr])
            if not any(body.masks[index] & along for index in value.args)
        ]

    def _is_vector(self, address: Address) -> bool:
        return self.width > 1 and self.rows.is_packed(address)

    def _skew(self) -> str:
        """How far a row starts into a piece, if pieces are aligned in the array that is read or written first."""
        loops, source = self.body.loops, self.source
        vectors = filter(self._is_vector, loops.addresses)
        lead = next((address for address in vectors if any(address.strides[axis] for axis in self.rows.outer)), None)
        if lead is None or len(self.rows.inner) != 1 or self.rows.length <= SMALL:
            return "0"
        steps = [
            f"{self.body.point[axis]} * {source.word(lead.strides[axis] // lead.strides[self.rows.inner[0]])}"
            for axis in self.rows.outer
        ]
        return source.let("i32", f"({' + '.join(steps)}) & {self.width - 1}", "skew")

    def _enter(self, piece: str) -> str:
        """Go to the start of a piece, and give a bit for each of its elements that is there."""
        body, source = self.body, self.source
        if self.last is None:
            return "1"
        extents = [body.extent(axis) for axis in self.rows.inner[:-1]]
        count = source.word(ceiling(body.loops.extents[self.last], self.width), (self, "pieces"))
        for axis, name in zip(self.rows.inner, source.unflattened(piece, [*extents, count]), strict=True):
            body.point[axis] = name
        start = body.point[self.last] = source.let("i64", f"{body.point[self.last]} * {self.width} - {self.skew}", "i")
        before_end = f"(1 << (i32)min({body.extent(self.last)} - {start}, (i64){self.width})) - 1"
        if self.width == 1:
            return "1"
        return before_end if self.skew == "0" else f"{before_end} & ~0u << ({piece} ? 0 : {self.skew})"

    @contextmanager
    def _compute(self, loaded: dict[Value, str], filled: str) -> Iterator[tuple[str, list[str]]]:
        """The values of each element of a piece. Those that are not there cost no branch, but read nothing."""
        body, source, printer = self.body, self.source, self.print
        self._hoist([axis for axis in range(len(body.loops.extents)) if axis != self.last])
        with source.unrolled(self.width) as k, printer.scope():
            self._shift(k)
            body.guard = f"({filled} >> {k} & 1)" if self.width > 1 else ""
            printer.known.update(
                {value: pieces.element_of(source, piece, k, value.dtype) for value, piece in loaded.items()}
            )
            self._hoist(range(len(body.loops.extents)))
            yield k, [*map(printer, body.values)]
            body.guard = ""

    def _hoist(self, axes: Sequence[int]) -> None:
        body = self.body
        loads = [v for v in body.eager if v.op == "load" and not body.masks[v] & ~axes_mask(axes)]
        pieces.load_neighbours(body, [value for value in loads if value not in self.print.known])
        body.hoist(axes)

    def _tile(self, start: str, end: str, status: Buffer, running: Running | None) -> None:
        """The loads of whole pieces come first, so that they overlap."""
        body, source, printer, loops, width = self.body, self.source, self.print, self.body.loops, self.width
        filled = source.array("i32", self.steps, "filled")
        loaded = {v: source.array(pieces.piece_type(source, v.dtype, width), self.steps) for v in self.vector_loads}
        results = [source.array(type_name(value.dtype), self.steps * width, "result") for value in body.values]

        def piece(step: str) -> str:
            return source.let("i64", f"{start} + {step} * {self.team.size}", "piece")

        with source.unrolled(self.steps, "step") as step, printer.scope():
            source.do(f"{filled}[{step}] = 0")
            with printer.when(f"{(at := piece(step))} < {end}"):
                source.do(f"{filled}[{step}] = {self._enter(at)}")
                for value, name in loaded.items():
                    address = body.address(loops.reads[value.attr], value.args)
                    pieces.move(source, LOAD, address, value.dtype, width, f"{name}[{step}]", f"{filled}[{step}]")
        with source.unrolled(self.steps, "step") as step, printer.when(f"{filled}[{step}]"):
            self._enter(piece(step))
            this_step = {value: f"{name}[{step}]" for value, name in loaded.items()}
            with self._compute(this_step, f"{filled}[{step}]") as (k, values):
                printer.assign([f"{result}[{step} * {width} + {k}]" for result in results], values)
                if loops.nest.effect.kind == "require":
                    flag = element_at(source.buffer(status), status.dtype)
                    source.do(f"if ({values[0]} && {filled}[{step}] >> {k} & 1) {flag} = 1")
        if running:
            running.add_tile(results, self.steps, width, lambda step: f"{filled}[{step}]")
        elif loops.writes:
            with source.unrolled(self.steps, "step") as step, printer.when(f"{filled}[{step}]"):
                for write, result in zip(loops.writes, results, strict=True):
                    self._enter(piece(step))
                    self._store(write, f"{result}[{step} * {width} + {{}}]", f"{filled}[{step}]")

    def _shift(self, elements: str) -> None:
        if self.last is not None:
            self.body.point[self.last] = f"({self.body.point[self.last]} + {elements})"

    def _store(self, write: Address, result: str, filled: str) -> None:
        source = self.source
        if not (write.buffer and self._is_vector(write)):
            with source.unrolled(self.width) as k, source.block(f"if ({filled} >> {k} & 1)"):
                self._shift(k)
                source.do(f"{self.body.element(write)} = {result.format(k)}")
            return
        source.do(f"{pieces.piece_type(source, write.buffer.dtype, self.width)} {(name := source.fresh())}")
        with source.unrolled(self.width) as k:
            source.do(f"{name}.at[{k}] = {result.format(k)}")
        pieces.move(source, STORE, self.body.address(write), write.buffer.dtype, self.width, name, filled)

    def run(self, part_pieces: int, status: Buffer, part_bytes: Sequence[int]) -> None:
        body, source, team, reducer = self.body, self.source, self.team, self.body.loops.nest.effect.reducer
        body.move(self.rows.outer, team.row)
        self._hoist(self.rows.outer)
        self.skew, length, count = self._skew(), source.word(part_pieces), source.word(self.rows.pieces)
        first = source.let("i64", f"{team.part} * {length}", "first")
        last = count
        if self.skew != "0":
            last = f"({body.extent(self.rows.inner[0])} + {self.skew} + {self.width - 1})"
            last += f" >> {self.width.bit_length() - 1}"
        end = source.let(
            "i64", f"!{team.is_active} ? 0 : {first} + {length} < {count} ? {first} + {length} : {last}", "end"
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
        slots = []
        for item, dtype in enumerate(running.types):
            source.shared(f"{stored_name(dtype)} handed{item}_{dtype}[{THREADS}]")
            slots.append(f"handed{item}_{dtype}[THREAD{{}}]")
        half = source.fresh("half")
        with source.block(f"for (i32 {half} = {team.size} >> 1; {half}; {half} >>= 1)"):
            with source.block(f"if ({team.member} >= {half} && {team.member} < 2 * {half})"):
                self.print.assign([slot.format("") for slot in slots], running.state)
            source.do(f"BARRIER_AMONG(2 * {half} * {team.apart})")
            with self.print.when(f"{team.member} < {half} && {team.member} + {half} < {filled}"):
                running.merge([slot.format(f" + {half} * {team.apart}") for slot in slots])


def launch(
    dialect: Dialect,
    nests: Sequence[Rows],
    teams: Teams,
    numbers: Container[Buffer | None],
    status: Buffer,
    summary: str,
) -> GpuKernel:
    """With several parts, a reduction writes each part's states after those of the part before."""
    source = Source(dialect)
    team = _Team(source, teams, nests[0])
    first = nests[0].loops.nest
    if len(nests) == 1 and first.effect.kind == "store" and any(read.buffer in first.written for read in first.reads):
        source.do(f"if (!{team.is_active}) return")  # an idle team would load what another is overwriting
    for position, rows in enumerate(nests):
        if position:
            source.do(f"BARRIER_AMONG({team.size} * {team.apart})")
        part_bytes = [write.buffer.nbytes // teams.parts for write in rows.loops.writes if write.buffer]
        with source.block():
            part_pieces = teams.part_pieces if len(nests) == 1 else rows.pieces
            _Pass(Body(source, rows.loops, numbers), rows, team).run(part_pieces, status, part_bytes)
    shape = f"teams of {teams.size} on {nests[0].count} rows in {teams.parts} parts"
    return source.launch(team.groups, f"{shape}\n{summary}")
