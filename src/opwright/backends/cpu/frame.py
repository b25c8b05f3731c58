"""What every schedule's code stands on: the arguments, the streams' addresses as the loops move, and the values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TypeAlias

from llvmlite import ir

from opwright.backends.cpu import primitives, vectors
from opwright.backends.cpu.code import Cell, Code, Number, Word
from opwright.backends.cpu.memory import Memory, Span, to_next_line
from opwright.backends.cpu.program import LONG_ROW, Place, Program
from opwright.backends.cpu.status import Status
from opwright.backends.cpu.tables import Tables
from opwright.backends.cpu.target import LINE, Target
from opwright.backends.cpu.vectors import Register
from opwright.compiler.dependence import bit_mask, dependence
from opwright.dtypes import INT32, INT64, UINT64, DType
from opwright.maths import portable
from opwright.maths.scalar import Rewriter, Value, eager_args, walk

_ROW_BYTES_AHEAD = 8192  # in a gather or a scatter: enough lines in flight to cover the latency of memory
_MOST_ROWS_AHEAD = 32
_PREFETCHED_BYTES = 1024  # of a row; by its end the hardware has noticed the stream
# LLVM counts the address of each load up by itself, and with this many streams runs out of registers for them. An
# opaque position leaves it one counter, which each load adds to its stream's start.
_MANY_STREAMS = 4
UNCACHED_BYTES = 24 << 20  # about what the last-level cache holds
AHEAD_BYTES = 4096  # in a stream: enough to cover the latency of memory


Loop: TypeAlias = Callable[[Callable[[Word], None]], None]  # it runs a body, which is given the position


def _is_position(select: Value) -> bool:
    """Whether it is an index where that is below a bound as an unsigned number, and -1 elsewhere.

    `ops.indices` makes these. If they change their form, checked gathers only become slower.
    """
    inside, index, otherwise = select.args
    is_guard = inside.op == "lt" and inside.args[0].dtype is UINT64
    return is_guard and index.dtype is INT64 and otherwise.op == "constant" and otherwise.number == -1


def _narrow_position(value: Value) -> Value | None:
    """Counting in 32 bits takes half the registers."""
    if value.op == "convert" and value.dtype is INT32 and value.args[0].op == "position" and not value.args[0].args:
        return Value("position", INT32, (), value.args[0].attr)
    return None


class Frame:
    def __init__(self, program: Program, code: Code, target: Target) -> None:
        self.program, self.code, self.builder, self.target = program, code, code.builder, target
        self.rank, self.streams = len(program.reduced), program.streams
        self.lane_axis = self.rank - 1
        self.memory = Memory(code, program.lanes, target.vector_bytes)
        self.expand = portable.expander(
            lambda value: primitives.is_native(target, value), ldexp=portable.ldexp_without_underflow
        )
        self.emit = primitives.Emitter(code.builder, target, self._leaf, Tables(code.builder, target, self.expand.made))
        self.values = [[self.expand(value) for value in copy.values] for copy in program.copies]
        self.span = Span(1)

        words = (code.args[0][position] for position in range(1 << 30))
        self.extents = [next(words) for _ in range(self.rank)]
        if program.row:
            self.extents[-1] = code.word(program.row)
        self.seen, self.written_bytes, read_bytes, self.is_far = islice(words, 4)
        self.first_owned, self.owned, self.stages = islice(words, 3)
        self.is_uncached = read_bytes > UNCACHED_BYTES
        self.numbers = [next(words) for _ in range(program.numbers)]
        self.addresses, self.strides, self.indirect_strides = [], [], []
        for stream in program.streams:
            self.addresses.append(next(words))
            strides = [next(words) if moves else code.word(0) for moves in stream.moves]
            if stream.step is not None and not stream.is_staged:
                strides[-1] = code.word(stream.step * (stream.dtype.itemsize if stream.dtype else 1))
            self.strides.append(strides)
            self.indirect_strides.append([next(words) for _ in range(stream.indirect)])
            if stream.dtype and stream.indexes_elements:
                self.indirect_strides[-1][-1] = code.word(stream.dtype.itemsize)

        self._faults = [self.expand(fault) for copy in program.copies for fault in copy.faults]
        if any(stream.dtype is None for stream in program.streams):
            narrow = Rewriter(_narrow_position)
            self.values, self._faults = [list(map(narrow, v)) for v in self.values], list(map(narrow, self._faults))
        roots = [*[value for values in self.values for value in values], *self._faults]
        self.masks = dependence(
            roots, lambda value: bit_mask(program.streams[value.attr.stream].moves), (1 << self.rank) - 1
        )
        self._eager = [value for value in walk(roots, (), eager_args) if value.op != "constant"]
        positions = [value for value in self._eager if value.op == "select" and _is_position(value)]
        self.checked = {f: [p for p in positions if f.op == "xor" and p.args[0] is f.args[0]] for f in self._faults}
        self._jumps: dict[tuple[int | Value, ...], Value] = {}  # as what each is known
        self.loaded: dict[int, int] = {}  # the largest offset that is read of each stream
        for value in self.masks:
            if value.op == "load":
                self.loaded[value.attr.stream] = max(self.loaded.get(value.attr.stream, 0), value.attr.offset)
        self.bound = 0  # a bit for each axis whose loop is open
        self.may_overlap: Word | None = None  # whether a last step may go back over elements, to fill its lanes
        self.checks = True  # whether the loops that are open now have to look for faults
        self._hoist(-1)

    def _hoist(self, opened: int) -> None:
        for fault in self._faults if self.checks else ():
            if not self.masks[fault] & ~self.bound and (opened < 0 or self.masks[fault] >> opened & 1):
                self._check(fault)
        for value in self._eager:
            if not self.masks[value] & ~self.bound:
                self.emit(value)
            elif value.op == "load" and value.args and not any(self.masks[i] & ~self.bound for i in value.args):
                self.jump(value.attr.stream, value.args)

    def _check(self, fault: Value) -> None:
        builder, failing = self.builder, self.emit(fault)
        if failing.type.count > 1:
            failing = builder.and_(failing, self.memory.mask(self.span))
        with self.code.when(self.code.word(vectors.any_lane(builder, failing)), likely=False):
            self.code.ret(Status.FAILED_CHECK)
        # A position that would have been -1 is now known not to be. Clearing its sign lets LLVM drop the guards.
        for value in self.checked[fault]:
            position = self.emit(value.args[1])
            self.emit.known[value] = builder.and_(position, vectors.uniform(INT64.largest, INT64, position.type.count))

    def restart(self, addresses: list[Word]) -> None:
        """Start the streams elsewhere, and forget what was computed from them."""
        self.addresses, self.emit.known = addresses, {}
        self._hoist(-1)

    @contextmanager
    def unchecked(self) -> Iterator[None]:
        outer, self.checks = self.checks, False
        yield
        self.checks = outer

    @contextmanager
    def lanes_along_second_axis(self) -> Iterator[None]:
        self.lane_axis = self.program.second_axis
        self.streams = tuple([stream._replace(step=stream.second_step) for stream in self.streams])
        yield
        self.lane_axis, self.streams = self.rank - 1, self.program.streams

    @contextmanager
    def moved(self, axis: int, position: Word, binds: bool = True, span: Span | None = None) -> Iterator[None]:
        """Go `position` steps along an axis, and compute whatever no other loop changes."""
        outer = self.addresses, self.bound, self.span
        if span and sum([stream.moves[axis] for stream in self.streams]) >= _MANY_STREAMS:
            position = position.opaque()
        self.addresses = [
            address + position * strides[axis] if stream.moves[axis] else address
            for address, strides, stream in zip(self.addresses, self.strides, self.program.streams, strict=True)
        ]
        self.bound |= binds << axis
        self.span = span or self.span
        with self.emit.scope():
            self._hoist(axis)
            yield
        self.addresses, self.bound, self.span = outer

    @contextmanager
    def batches(self, axis: int, extent: Word, size: Number, binds: bool = False) -> Iterator[tuple[Word, Word]]:
        """A loop that moves to the start of each, and gives that and its length."""
        with self.code.filled_range(0, extent, size) as start, self.moved(axis, start, binds):
            yield start, self.code.min(extent - start, size)

    def jump_of(self, stream: int, indices: Sequence[Value]) -> Value:
        """How far indirect indices move an address."""
        return self._jumps.setdefault((stream, *indices), Value("jump", INT64, tuple(indices), stream))

    def jump(self, stream: int, indices: Sequence[Value]) -> Register:
        return self.emit(self.jump_of(stream, indices))

    def _jump(self, stream: int, indices: Sequence[Value]) -> Register:
        width = max([1, *[self.emit(index).type.count for index in indices]])
        total = vectors.uniform(0, INT64, width)
        for index, stride in zip(indices, self.indirect_strides[stream], strict=True):
            total = self.builder.add(
                total, self.builder.mul(self.emit(index, width), self.memory.spread(stride, width))
            )
        return total

    def lane_addresses(self, stream: int, offset: int, jump: Register) -> Register:
        width = self.span.width
        ramp = self.memory.ramp(self.addresses[stream] + offset, self.strides[stream][self.lane_axis], width)
        return self.builder.add(ramp, vectors.spread(self.builder, jump, width))

    def scalar(self, vector: Register) -> Word:
        return self.code.word(vectors.lane(self.builder, vector))

    def _leaf(self, value: Value) -> Register:
        builder = self.builder
        if value.op == "jump":
            return self._jump(value.attr, value.args)
        if value.op == "number":
            bits = vectors.from_scalar(builder, self.numbers[value.attr].narrow(ir.IntType(value.dtype.bits)))
            return builder.bitcast(bits, vectors.vector_type(value.dtype, 1))
        index, offset = value.attr
        stream, jump = self.streams[index], self.jump(index, value.args)
        if value.op == "position" and value.dtype is INT32:
            start, stride = self.addresses[index] + offset, self.strides[index][self.lane_axis]
            return self.memory.ramp(start, stride, self.span.width if stream.moves[self.lane_axis] else 1, INT32)
        if jump.type.count > 1 or (stream.dtype is None and stream.moves[self.lane_axis]):
            addresses = self.lane_addresses(index, offset * (stream.dtype.itemsize if stream.dtype else 1), jump)
            return self.memory.gather(stream, addresses, self.span) if stream.dtype else addresses
        address = self.addresses[index] + self.scalar(jump) if value.args else self.addresses[index]
        if stream.dtype is None:
            return self.memory.spread(address + offset, 1)
        if stream.step is not None and stream.step > 1:
            # Loads of one record share their shuffles. The expander gives the same value for the same record.
            record = self.expand(Value("record", stream.dtype, value.args, (index, offset // stream.step)))
            if record not in self.emit.known:
                fields = self.memory.fields(stream, address, offset // stream.step, self.span, self.loaded[index])
                self.emit.known[record] = fields
            return self.emit.known[record][offset % stream.step]
        stride = self.strides[index][self.lane_axis]
        return self.memory.load(stream, address, stride, offset, self.span)

    def given(self, types: Sequence[DType], registers: Sequence[Register]) -> list[Value]:
        """Values that stand for the registers. Their attributes keep the rewriter from taking two for the same."""
        values = [self.expand(Value("given", dtype, (), object())) for dtype in types]
        self.emit.known.update(zip(values, registers, strict=True))
        return values

    def apply(
        self, function: Callable[..., Sequence[Value]], types: Sequence[DType], *groups: Sequence[Register]
    ) -> list[Register]:
        """Emit a function of the scalar IR, each of whose arguments is a group of registers of `types`."""
        arguments = [self.given(types, group) for group in groups]
        width = max(register.type.count for group in groups for register in group)
        return [self.emit(self.expand(result), width) for result in function(*arguments)]

    def load_written(self, place: Place, jump: Number = 0) -> Register:
        stream, offset = place
        reach = max(other.offset for other in self.program.written if other.stream == stream)
        address, stride = self.addresses[stream] + jump, self.strides[stream][self.lane_axis]
        return self.memory.load(self.streams[stream], address, stride, offset, self.span, reach)

    def store(self, results: Sequence[Sequence[Register]], jump: Number = 0, misfit: Word | None = None) -> None:
        """Write the results of each copy."""
        places = [place for copy in self.program.copies for place in copy.writes]
        self.store_at(places, [register for registers in results for register in registers], jump, misfit)

    def store_at(
        self, places: Sequence[Place], registers: Sequence[Register], jump: Number = 0, misfit: Word | None = None
    ) -> None:
        columns: dict[int, dict[int, Register]] = {}
        for (stream, offset), register in zip(places, registers, strict=True):
            columns.setdefault(stream, {})[offset] = register
        for stream, vectors_at in columns.items():
            address, stride = self.addresses[stream] + jump, self.strides[stream][self.lane_axis]
            self.memory.store(self.streams[stream], address, stride, vectors_at, self.span, misfit)

    def prefetch_step(self, number: int, distance: Number, level: int = 1) -> None:
        """As many lines as the present step takes of a stream, so many bytes further on."""
        stream = self.streams[number]
        if stream.dtype and not stream.indirect:
            for line in range(0, self.span.width * (stream.step or 0) * stream.dtype.itemsize, LINE):
                self.memory.prefetch(self.addresses[number] + distance + line, level)

    def rows_ahead(self) -> Word:
        sizes = [stream.dtype.itemsize for stream in self.streams if stream.dtype and stream.indirect]
        row = self.code.min(self.extents[-1] * max(sizes), _PREFETCHED_BYTES)
        return self.code.min(self.code.word(_ROW_BYTES_AHEAD) // row, _MOST_ROWS_AHEAD)

    def prefetch_row(self, stream: int, jump: Number = 0) -> None:
        dtype, first = self.streams[stream].dtype, self.addresses[stream] + jump
        if dtype and self.streams[stream].step == 1:
            end = first + self.code.min(self.extents[-1] * dtype.itemsize, _PREFETCHED_BYTES)
            with self.code.filled_range(first & -LINE, end, LINE) as line:
                self.memory.prefetch(line)

    def gathered_rows(self, axis: int) -> list[Value]:
        """The loads of rows whose indices are known once the loop of `axis` is open."""
        loads = [value for value in self._eager if value.op == "load" and value.args and axis < self.rank - 1]
        return [load for load in loads if max(self.masks[index].bit_length() for index in load.args) == axis + 1]

    def prefetch_gathered_rows(self, axis: int) -> None:
        for load in self.gathered_rows(axis):
            self.prefetch_row(load.attr.stream, self.scalar(self.jump(load.attr.stream, load.args)))

    def outer_loops(self, count: int, body: Callable[[list[Word]], None], positions: Sequence[Word] = ()) -> None:
        axis, code = len(positions), self.code
        if axis == count:
            return body(list(positions))
        # Short rows overlap by themselves.
        ahead = self.rows_ahead() if self.gathered_rows(axis) and not self.program.row else None
        with code.filled_range(0, self.extents[axis]) as position:
            if ahead is not None:
                with code.when(self.is_far), self.unchecked():  # noqa: SIM117
                    with self.moved(axis, code.min(position + ahead, self.extents[axis] - 1)):
                        self.prefetch_gathered_rows(axis)
            with self.moved(axis, position):
                self.outer_loops(count, body, [*positions, position])

    def steps(self, count: Word, body: Callable[[Word], None], lanes: int, wide: int) -> None:
        """Run `body` on `count` elements: in steps of `wide` unless that is 0, and then in masked steps."""
        code, axis = self.code, self.lane_axis
        done: Number = 0
        if wide:
            done = count & -wide
            with code.range(0, done, wide) as position, self.moved(axis, position, span=Span(wide)):
                body(position)
        with self._masked_steps(done, count, lanes) as position:
            body(position)

    @contextmanager
    def _masked_steps(self, start: Number, count: Word, lanes: int) -> Iterator[Word]:
        code = self.code
        with code.range(start, count, lanes) as position:
            if self.may_overlap is not None:
                position = code.select(self.may_overlap, code.max(code.min(position, count - lanes), 0), position)
            with self.moved(self.lane_axis, position, span=Span(lanes, code.min(count - position, lanes))):
                yield position

    @contextmanager
    def each_row(self, rows: Word, enter: Callable[[Word], None]) -> Iterator[Word]:
        """The last loop but one. `enter(row)` may supply values, which are then not computed."""
        with self.code.filled_range(0, rows) as row, self.emit.scope():
            enter(row)
            with self.moved(self.rank - 2, row):
                yield row

    def steps_of_rows(
        self,
        rows: Word,
        count: Word,
        enter: Callable[[Word], None],
        whole: Callable[[Word, Loop], None],
        masked: Callable[[Word, Word], None],
    ) -> None:
        """As `steps`, for neighbouring rows. `whole(row, loop)` runs the wide steps of one; then each masked step goes
        through all rows, as `masked(row, position)`. A short row then has no loop of its own to start.
        """
        code, axis, lanes = self.code, self.rank - 1, self.program.lanes
        wide = lanes * self.program.registers
        done = count & -wide

        def loop(body: Callable[[Word], None]) -> None:
            with code.filled_range(0, done, wide) as position, self.moved(axis, position, span=Span(wide)):
                body(position)

        if wide:
            with code.when(done), self.each_row(rows, enter) as row:
                whole(row, loop)
        with self._masked_steps(done, count, lanes) as position, self.each_row(rows, enter) as row:
            masked(row, position)

    @contextmanager
    def in_parts(self, count: Word) -> Iterator[Word]:
        """A long row of results is cut where a cache line starts, so that no later store straddles two."""
        code, program = self.code, self.program
        stream = program.streams[-1] if program.effect.kind == "store" else None  # a check may read no memory
        if not stream or not program.registers or stream.dtype is None or (stream.step or 0) < 1:
            yield count
            return
        head = to_next_line(self.addresses[-1]) // (stream.dtype.itemsize * (stream.step or 1))
        start, end = Cell(code, 0), Cell(code, code.select((count >= LONG_ROW) & head.ne(0), head, count))
        with code.loop() as leave_if:
            with self.moved(self.rank - 1, start.value, binds=False):
                yield end.value - start.value
            leave_if(end.value.eq(count))
            start.value, end.value = end.value, count

    def vector_loop(self, count: Word, body: Callable[[Word], None]) -> None:
        program, start = self.program, self.code.word(0)
        if not program.row:
            with self.in_parts(count) as length:
                return self.steps(length, body, program.lanes, program.lanes * program.registers)
        # A masked store is the faster, except that a load of the same row soon after would have to wait for it.
        width = program.row if program.effect.kind == "scatter" else 1 << (program.row - 1).bit_length()
        span = Span(width, None if width == program.row else program.row)
        with self.moved(self.rank - 1, start, span=span):
            body(start)

    def all_loops(self, body: Callable[[Word], None], positions: Sequence[Word] = ()) -> None:
        self.outer_loops(self.rank - 1, lambda _: self.vector_loop(self.extents[-1], body), positions)
