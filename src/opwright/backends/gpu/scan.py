"""A loop with small carries. One thread takes a lane through all the steps, with the carries in its own variables."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from opwright.backends.gpu.body import Body
from opwright.backends.gpu.dialect import Dialect, type_name
from opwright.backends.gpu.source import GpuKernel, Source, ceiling
from opwright.compiler.loops import Loops
from opwright.ir.nest import Address, Buffer

_THREADS = 64  # small groups spread few lanes over more of the device, and leave each thread more registers


def _store(body: Body, writes: Sequence[Address], names: Sequence[str]) -> None:
    body.print.assign([*map(body.element, writes)], names)


def scan(dialect: Dialect, loops: Loops, numbers: Container[Buffer | None], summary: str) -> GpuKernel:
    source = Source(dialect, _THREADS)
    body, time = Body(source, loops, numbers), loops.reduced.index(True)
    printer, values, count = body.print, body.values, len(body.values) - len(loops.writes) - 1
    carried, nexts, rows, going = values[:count], values[count : 2 * count], values[2 * count : -1], values[-1]
    along_lanes = [axis for axis in range(len(loops.extents)) if axis != time]
    lanes = math.prod(loops.extents[axis] for axis in along_lanes)

    lane = source.let("i64", f"(i64)GROUP * {_THREADS} + THREAD", "lane")
    source.do(f"if ({lane} >= {source.word(lanes)}) return")
    body.move(along_lanes, lane)
    body.hoist(along_lanes)
    state = [source.let(type_name(value.dtype), printer(value.args[0]), "carry") for value in carried]
    with source.loop(0, body.extent(time)) as step, printer.scope():
        body.point[time] = step
        # The step reads copies, since one carry's next value may be another's present one.
        for value, variable in zip(carried, state, strict=True):
            printer.known[value] = source.let(type_name(value.dtype), variable)
        if going.op != "constant":
            source.do(f"if (!{printer(going)}) break")
        _store(body, loops.writes[count:], [*map(printer, rows)])
        printer.assign(state, [*map(printer, nexts)])
    body.point[time] = "0"
    _store(body, loops.writes[:count], state)
    return source.launch(ceiling(lanes, _THREADS), f"a thread for each of {lanes} lanes\n  {summary}")
