"""A program's loops as an LLVM function: map, reduce, scatter and require."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from opwright.backends.cpu import primitives, vectors
from opwright.backends.cpu.code import Code, Number, Variable, Word
from opwright.backends.cpu.memory import Memory, Span
from opwright.backends.cpu.schedule import Place, Program, bit_mask, dependence
from opwright.backends.cpu.target import Target
from opwright.backends.cpu.vectors import VOID, Register
from opwright.dtypes import INT64, DType
from opwright.graph.sizes import SMALL
from opwright.maths import portable
from opwright.maths.combine import COMBINE
from opwright.maths.scalar import Value, eager_args, walk

FAILED = 1

# Smaller results are likely to be in cache for their reader; larger ones would only push the input out.
_BYPASS_CACHE_BYTES = 24 << 20


class _Loops:
    """What every schedule needs: the arguments, the streams' addresses as the loops move, and the values."""

    def __init__(self, program: Program, code: Code, target: Target) -> None:
        self.program, self.code, self.builder, self.target = program, code, code.builder, target
        self.rank = len(program.reduced)
        self.memory = Memory(code, program.lanes, target.vector_bytes)
        self.emit = primitives.Emitter(code.builder, target, self._leaf)
        self.expand = portable.expander(lambda value: primitives.is_native(target, value))
        self.values = [[self.expand(value) for value in copy.values] for copy in program.copies]
        self.span = Span(1)

        words = (code.args[0][position] for position in range(1 << 30))
        self.extents = [next(words) for _ in range(self.rank)]
        self.seen, self.written_bytes, self.first_owned, self.owned = (next(words) for _ in range(4))
        self._numbers = [next(words) for _ in range(program.numbers)]
        self.addresses, self.strides, self.indirect_strides = [], [], []
        for stream in program.streams:
            self.addresses.append(next(words))
            strides = [next(words) if moves else code.word(0) for moves in stream.moves]
            if stream.dtype and stream.step is not None:
                strides[-1] = code.word(stream.step * stream.dtype.itemsize)
            self.strides.append(strides)
            self.indirect_strides.append([next(words) for _ in range(stream.indirect)])

        roots = [value for values in self.values for value in values]
        self.masks = dependence(roots, lambda value: bit_mask(program.streams[value.attr.stream].moves))
        self._eager = [value for value in walk(roots, (), eager_args) if value.op != "constant"]
        self._reach: dict[int, int] = {}
        for value in self.masks:
            if value.op == "load":
                self._reach[value.attr.stream] = max(self._reach.get(value.attr.stream, 0), value.attr.offset)
        self.bound = 0  # a bit for each axis whose loop is open
        self._hoist()

    def _hoist(self) -> None:
        for value in self._eager:
            if not self.masks[value] & ~self.bound:
                self.emit(value)

    @contextmanager
    def moved(self, axis: int, position: Word, binds: bool = True, span: Span | None = None) -> Iterator[None]:
        """Go `position` steps along an axis, and compute whatever no other loop changes."""
        outer = self.addresses, self.bound, self.span
        self.addresses = [
            address + position * strides[axis] if stream.moves[axis] else address
            for address, strides, stream in zip(self.addresses, self.strides, self.program.streams, strict=True)
        ]
        self.bound |= binds << axis
        self.span = span or self.span
        with self.emit.scope():
            self._hoist()
            yield
        self.addresses, self.bound, self.span = outer

    def jump(self, stream: int, indices: Sequence[Value]) -> Register:
        """How far indirect indices move an address."""
        width = max([1, *[self.emit(index).type.count for index in indices]])
        total = vectors.uniform(0, INT64, width)
        for index, stride in zip(indices, self.indirect_strides[stream], strict=True):
            total = self.builder.add(
                total, self.builder.mul(self.emit(index, width), self.memory.spread(stride, width))
            )
        return total

    def lane_addresses(self, stream: int, offset: int, jump: Register) -> Register:
        width = self.span.width
        ramp = self.memory.ramp(self.addresses[stream] + offset, self.strides[stream][-1], width)
        return self.builder.add(ramp, vectors.spread(self.builder, jump, width))

    def scalar(self, vector: Register) -> Word:
        return self.code.word(vectors.lane(self.builder, vector))

    def _leaf(self, value: Value) -> Register:
        builder = self.builder
        if value.op == "number":
            bits = vectors.from_scalar(builder, self._numbers[value.attr].narrow(ir.IntType(value.dtype.bits)))
            return builder.bitcast(bits, vectors.vector_type(value.dtype, 1))
        index, offset = value.attr
        stream, jump = self.program.streams[index], self.jump(index, value.args)
        if jump.type.count > 1 or (stream.dtype is None and stream.moves[-1]):
            addresses = self.lane_addresses(index, offset * (stream.dtype.itemsize if stream.dtype else 1), jump)
            return self.memory.gather(stream, addresses, self.span) if stream.dtype else addresses
        address = self.addresses[index] + self.scalar(jump) if value.args else self.addresses[index]
        if stream.dtype is None:
            return self.memory.spread(address + offset, 1)
        return self.memory.load(stream, address, self.strides[index][-1], offset, self.span, self._reach[index])

    def apply(
        self, function: Callable[..., Sequence[Value]], types: Sequence[DType], *groups: Sequence[Register]
    ) -> list[Register]:
        """Emit a function of the scalar IR, each of whose arguments is a group of registers of `types`."""
        arguments = []
        for group in groups:
            # The attribute keeps the rewriter from taking two of them for the same value.
            arguments.append([self.expand(Value("given", dtype, (), object())) for dtype in types])
            self.emit.known.update(zip(arguments[-1], group, strict=True))
        width = max(register.type.count for group in groups for register in group)
        return [self.emit(self.expand(result), width) for result in function(*arguments)]

    def load_written(self, place: Place, jump: Number = 0) -> Register:
        stream, offset = place
        reach = max(other.offset for copy in self.program.copies for other in copy.writes if other.stream == stream)
        address, stride = self.addresses[stream] + jump, self.strides[stream][-1]
        return self.memory.load(self.program.streams[stream], address, stride, offset, self.span, reach)

    def store(self, results: Sequence[Sequence[Register]], jump: Number = 0, misfit: Word | None = None) -> None:
        """Write the results of each copy."""
        columns: dict[int, dict[int, Register]] = {}
        for copy, registers in zip(self.program.copies, results, strict=True):
            for (stream, offset), register in zip(copy.writes, registers, strict=True):
                columns.setdefault(stream, {})[offset] = register
        for stream, vectors_at in columns.items():
            address, stride = self.addresses[stream] + jump, self.strides[stream][-1]
            self.memory.store(self.program.streams[stream], address, stride, vectors_at, self.span, misfit)

    def outer_loops(self, count: int, body: Callable[[list[Word]], None], positions: Sequence[Word] = ()) -> None:
        axis = len(positions)
        if axis == count:
            return body(list(positions))
        with self.code.filled_range(0, self.extents[axis]) as position, self.moved(axis, position):
            self.outer_loops(count, body, [*positions, position])

    def vector_loop(self, count: Word, body: Callable[[Word], None], narrow: Callable[[], None] = lambda: None) -> None:
        """Run `body` on `count` elements: wide steps, then `narrow`, then masked steps of one register."""
        code, lanes, axis = self.code, self.program.lanes, self.rank - 1
        done: Number = 0
        if wide := lanes * self.program.registers:
            done = count & -wide
            with code.range(0, done, wide) as position, self.moved(axis, position, span=Span(wide)):
                body(position)
        narrow()
        with code.range(done, count, lanes) as position:  # noqa: SIM117
            with self.moved(axis, position, span=Span(lanes, code.min(count - position, lanes))):
                body(position)


def _store(loops: _Loops) -> None:
    code = loops.code
    misfit = loops.written_bytes < _BYPASS_CACHE_BYTES if loops.target.is_x86 else None

    def body(_: Word) -> None:
        loops.store([[loops.emit(value) for value in values] for values in loops.values], misfit=misfit)

    loops.outer_loops(loops.rank - 1, lambda _: loops.vector_loop(loops.extents[-1], body))
    if misfit is not None:
        with code.when(misfit.eq(0)):
            code.call("llvm.x86.sse.sfence", result=VOID)


def _require(loops: _Loops) -> None:
    def body(_: Word) -> None:
        for (bad,) in loops.values:
            failing = loops.builder.and_(loops.emit(bad, loops.span.width), loops.memory.mask(loops.span))
            loops.code.give_if(loops.code.word(vectors.any_lane(loops.builder, failing)), FAILED)

    loops.outer_loops(loops.rank - 1, lambda _: loops.vector_loop(loops.extents[-1], body))


class _Reduction:
    """Each tile is folded in one pass or more, and merged into the states in memory."""

    def __init__(self, loops: _Loops) -> None:
        reducer = loops.program.effect.reducer
        assert reducer is not None
        self.loops, self.reducer = loops, reducer
        self.along = loops.program.reduced[-1]
        self.axis = loops.rank - 1 if self.along else loops.rank - 2
        # Operands are hidden behind leaves, so that later passes can take them from the stack.
        self.operands = {
            loops.expand(Value("given", value.dtype, (), (copy, position))): value
            for copy, values in enumerate(loops.values)
            for position, value in enumerate(values)
        }
        given = iter(self.operands)
        self.states = [[loops.expand(item) for item in reducer.tile(*[next(given) for _ in v])] for v in loops.values]
        depths: dict[Value, int] = {}
        self.passes: dict[int, list[Value]] = {}
        for value in walk([item for state in self.states for item in state]):
            depths[value] = max([depths[arg] for arg in value.args], default=0) + (value.op == "fold")
            if value.op == "fold":
                self.passes.setdefault(depths[value], []).append(value)
        self.widest = loops.program.lanes * max(loops.program.registers, 1)
        room = self.widest * reducer.steps
        self.kept = {operand: loops.code.stack(room * operand.dtype.itemsize) for operand in self.operands}

    def run(self) -> None:
        loops, code = self.loops, self.loops.code
        size = self.reducer.steps * (self.widest if self.along else 1)

        def tiles(positions: Sequence[Word]) -> None:
            extent, seen = loops.extents[self.axis], loops.seen
            for position, reduced in zip(positions, loops.program.reduced, strict=False):
                seen = seen | position if reduced else seen
            with code.filled_range(0, extent, size) as start, loops.moved(self.axis, start, not self.passes):
                count = code.min(extent - start, size)
                if self.along:
                    self._tile(count, seen | start)
                else:
                    loops.vector_loop(loops.extents[-1], lambda _: self._tile(count, seen | start))

        loops.outer_loops(self.axis, tiles)

    def _tile(self, count: Word, seen: Word) -> None:
        loops = self.loops
        for depth, folds in sorted(self.passes.items()):
            self._fold(folds, count, depth == 1)
        if not self.passes:
            loops.emit.known.update({operand: loops.emit(value) for operand, value in self.operands.items()})
        width = 1 if self.along else loops.span.width
        fresh = [[loops.emit(item, width) for item in state] for state in self.states]
        totals = [[Variable(loops.code, register) for register in registers] for registers in fresh]
        with loops.code.when(seen), loops.emit.scope():
            for copy, registers, variables in zip(loops.program.copies, fresh, totals, strict=True):
                earlier = [loops.load_written(place) for place in copy.writes]
                merged = loops.apply(self.reducer.merge, [item.dtype for item in self.states[0]], earlier, registers)
                for variable, register in zip(variables, merged, strict=True):
                    variable.set(register)
        loops.store([[variable.get() for variable in variables] for variables in totals])

    def _combined(self, fold: Value, a: Sequence[Register], b: Sequence[Register]) -> list[Register]:
        return self.loops.apply(fold.attr.combine, [term.dtype for term in fold.args], a, b)

    def _narrowed(self, fold: Value, totals: Sequence[Register], width: int) -> Sequence[Register]:
        totals = self.loops.apply(fold.attr.settle, [term.dtype for term in fold.args], totals)
        while (half := totals[0].type.count // 2) >= width:
            low, high = ([vectors.part(self.loops.builder, t, start, half) for t in totals] for start in (0, half))
            totals = self._combined(fold, low, high)
        return totals

    def _fold(self, folds: Sequence[Value], count: Word, is_first: bool) -> None:
        loops, code = self.loops, self.loops.code
        width = self.widest if self.along else loops.span.width
        totals = {fold: [Variable(code, loops.emit(v, width)) for v in fold.attr.start(fold.args)] for fold in folds}

        def step(element: Word) -> None:
            width = loops.span.width
            for operand, value in self.operands.items():
                slot = self.kept[operand] + element * operand.dtype.itemsize
                if is_first:
                    loops.emit.known[operand] = loops.emit(value, width)
                    if len(self.passes) > 1:
                        slot.store(loops.emit.known[operand])
                else:
                    loops.emit.known[operand] = slot.load(vectors.vector_type(operand.dtype, width))
            for fold, variables in totals.items():
                before = [variable.get() for variable in variables]
                after = self._combined(fold, before, [loops.emit(term, width) for term in fold.args])
                for variable, old, new in zip(variables, before, after, strict=True):
                    masked = self.along and loops.span.used is not None
                    variable.set(loops.builder.select(loops.memory.mask(loops.span), new, old) if masked else new)

        def narrow() -> None:
            for fold, variables in totals.items():
                narrowed = self._narrowed(fold, [variable.get() for variable in variables], loops.program.lanes)
                totals[fold] = [Variable(code, register) for register in narrowed]

        if self.along:
            loops.vector_loop(count, step, narrow)
        else:
            with code.filled_range(0, count) as position, loops.moved(self.axis, position):
                step(position * width)
        for fold, variables in totals.items():
            loops.emit.known[fold] = self._narrowed(fold, [v.get() for v in variables], 1 if self.along else width)


class _Scatter:
    """Every call goes through all updates in order, and applies those whose first index it owns."""

    def __init__(self, loops: _Loops) -> None:
        self.loops = loops
        self.indices = loops.values[0][1:]
        self.dtype = loops.values[0][0].dtype
        self.streams = sorted({copy.writes[0].stream for copy in loops.program.copies})
        self.index_axes = bit_mask(
            [any(loops.masks[i] >> axis & 1 for i in self.indices) for axis in range(loops.rank)]
        )

    def _combined(self, old: Register, update: Register) -> Register:
        combine = COMBINE[self.loops.program.effect.combine]
        return self.loops.apply(lambda a, b: [combine(a[0], b[0])], [self.dtype], [old], [update])[0]

    def _owned(self, width: int) -> Register:
        loops, builder = self.loops, self.loops.builder
        first, count = (loops.memory.spread(word, width) for word in (loops.first_owned, loops.owned))
        owned = builder.icmp_unsigned("<", builder.sub(loops.emit(self.indices[0], width), first), count)
        for index in self.indices[1:]:
            owned = builder.and_(owned, loops.emit(index >= 0, width))
        return owned

    def run(self) -> None:
        loops = self.loops
        if self.index_axes >> (loops.rank - 1) or not loops.program.streams[self.streams[0]].moves[-1]:
            loops.outer_loops(loops.rank - 1, lambda _: loops.vector_loop(loops.extents[-1], self._lane_by_lane))
        else:
            loops.outer_loops(self.index_axes.bit_length(), self._rows)

    def _rows(self, positions: Sequence[Word]) -> None:
        loops = self.loops
        jump = loops.scalar(loops.jump(self.streams[0], self.indices))

        def body(_: Word) -> None:
            pairs = zip(loops.program.copies, loops.values, strict=True)
            results = [[self._combined(loops.load_written(c.writes[0], jump), loops.emit(v[0]))] for c, v in pairs]
            loops.store(results, jump)

        with loops.code.when(loops.scalar(self._owned(1))), loops.emit.scope():
            loops.outer_loops(loops.rank - 1, lambda _: loops.vector_loop(loops.extents[-1], body), positions)

    def _lane_by_lane(self, _: Word) -> None:
        """Lanes may meet in one element. Those with nothing to do update a spare one, to avoid a branch."""
        loops, code, builder = self.loops, self.loops.code, self.loops.builder
        width, size = loops.span.width, self.dtype.itemsize
        owned = builder.and_(self._owned(width), loops.memory.mask(loops.span))
        spare = loops.memory.ramp(code.stack(width * SMALL * size), code.word(SMALL * size), width)
        single = loops.program.streams[self.streams[0]]._replace(step=0)
        packed = single._replace(step=1, swapped=False)
        targets, updates = {}, []
        for stream in self.streams:
            targets[stream] = code.stack(width * 8)
            addresses = loops.lane_addresses(stream, 0, loops.jump(stream, self.indices))
            targets[stream].store(builder.select(owned, addresses, spare))
        for values in loops.values:
            updates.append(code.stack(width * size))
            loops.memory.store(packed, updates[-1], code.word(size), {0: loops.emit(values[0])}, Span(width))
        with code.filled_range(0, loops.span.used if loops.span.used is not None else width) as lane:
            for copy, update in zip(loops.program.copies, updates, strict=True):
                stream, offset = copy.writes[0]
                address, unused = targets[stream][lane], code.word(0)
                old = loops.memory.load(single, address, unused, offset, Span(1))
                new = loops.memory.load(packed, update + lane * size, unused, 0, Span(1))
                loops.memory.store(single, address, unused, {offset: self._combined(old, new)}, Span(1))


_SCHEDULES: dict[str, Callable[[_Loops], None]] = {
    "store": _store,
    "require": _require,
    "reduce": lambda loops: _Reduction(loops).run(),
    "scatter": lambda loops: _Scatter(loops).run(),
}


def module_for(program: Program, target: Target, name: str) -> Any:
    """A module whose one function takes the address of the arguments, and returns 0 or `FAILED`."""
    module = ir.Module()
    code = Code(module, name, 1)
    _SCHEDULES[program.effect.kind](_Loops(program, code, target))
    code.give(0)
    return module
