"""A program as an LLVM function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from opwright.backends.cpu import compact, contract, cumulate, multiply, panels, quicksort, rows, scan, select, sort
from opwright.backends.cpu.code import Code
from opwright.backends.cpu.frame import Frame
from opwright.backends.cpu.maps import Map
from opwright.backends.cpu.program import Packing, Program, Routine, Sorting
from opwright.backends.cpu.scatter import Scatter
from opwright.backends.cpu.target import Target

_SCHEDULES: dict[str, Callable[[Frame], None]] = {
    "store": lambda frame: Map(frame).run(),
    "require": lambda frame: frame.all_loops(lambda _: None),  # a frame looks for faults by itself
    "reduce": rows.run,
    "scatter": lambda frame: Scatter(frame).run(),
    "compact": compact.run,
    "scan": scan.run,
    "cumulate": lambda frame: cumulate.Cumulation(frame).run(),
    "sort": sort.run,
    "select": select.run,
    "contract": contract.run,
}


def module_for(program: Program, target: Target, name: str) -> Any:
    """A module whose one function takes the address of the arguments, and returns a `Status`."""
    module = ir.Module()
    code = Code(module, name, 1)
    _SCHEDULES[program.effect.kind](Frame(program, code, target))
    code.ret(0)
    return module


def routine_module(routine: Routine, target: Target, name: str) -> Any:
    module = ir.Module()
    if isinstance(routine, Packing):
        panels.define(routine, module, name, target)
    elif isinstance(routine, Sorting):
        quicksort.define(routine.entry, module, name, target)
    else:
        multiply.define(routine.dtype, module, name, target)
    return module
