"""The scan schedule: for each vector of lanes, a loop over the steps with the carries in registers."""

from __future__ import annotations

from opwright.backends.cpu import vectors
from opwright.backends.cpu.code import Variable, Word
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.memory import Span

_STEPS_AHEAD = 8  # each step's row lies far from the last, and the hardware does not follow many such streams


def _steps(frame: Frame) -> None:
    code, builder, emit, time = frame.code, frame.builder, frame.emit, frame.rank - 2
    (values,), (copy,) = frame.values, frame.program.copies
    count, width = len(values) - len(copy.writes) - 1, frame.span.width
    carried, nexts, rows, going = values[:count], values[count : 2 * count], values[2 * count : -1], values[-1]
    widths = [width if value.attr[1] else 1 for value in carried]
    state = [Variable(code, emit(value.args[0], lanes)) for value, lanes in zip(carried, widths, strict=True)]
    position = Variable(code, code.register(0))
    with code.loop() as leave_if, emit.scope():
        step = Word(code, position.get())
        emit.known.update([(value, variable.get()) for value, variable in zip(carried, state, strict=True)])
        with frame.moved(time, step):
            if going.op != "constant":
                is_going = emit(going)
                if is_going.type.count > 1:
                    is_going = builder.and_(is_going, frame.memory.mask(frame.span))
                leave_if(code.word(vectors.any_lane(builder, is_going)).eq(0))
            frame.store_at(copy.writes[count:], list(map(emit, rows)))
            for variable, value, lanes in zip(state, nexts, widths, strict=True):
                variable.set(emit(value, lanes))
            for number, stream in enumerate(frame.streams if width > 1 else ()):
                if stream.moves[time] and stream.step == 1:
                    frame.prefetch_step(number, frame.strides[number][time] * _STEPS_AHEAD)
        position.set(code.register(step + 1))
        leave_if(step + 1 >= frame.extents[time])
    frame.store_at(copy.writes[:count], [variable.get() for variable in state])


def run(frame: Frame) -> None:
    """The last axis is on the lanes, and the one before it has the steps."""
    lanes = frame.program.lanes

    def along_lanes(_: object) -> None:
        if lanes > 1:
            frame.steps(frame.extents[-1], lambda _: _steps(frame), lanes, 0)
            return
        with frame.moved(frame.lane_axis, frame.code.word(0), span=Span(1)):
            _steps(frame)

    frame.outer_loops(frame.rank - 2, along_lanes)
