"""What runs a graph. A device knows no array library; it is given the few functions that it needs of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeAlias, TypeVar

from opwright.backends.capabilities import Capabilities
from opwright.backends.steps import OUT, Plan, Steps
from opwright.compiler.pipeline import Lowered
from opwright.ir.graph import Graph, Output
from opwright.ir.kinds import Compound, Scatter
from opwright.ir.nest import Buffer

Place: TypeAlias = tuple[Any, int]  # some memory, and a position in it in bytes


class Unsupported(Exception):
    """What a device has no kernel for."""


class Repetition(NamedTuple):
    """How a plan runs many times in one call, as the body of a loop. Each number names an input."""

    steps: int | None  # None is for as long as the first input is true
    moves: Sequence[tuple[int, int, int]]  # an input, the bytes from its array to its first row, and from row to row
    swaps: Sequence[tuple[int, int]]  # two inputs that change places after each step


class Unit(Protocol):
    """What a device reads of a `CompilationUnit`."""

    graph: Graph
    form: Any
    inputs: Sequence[Buffer]
    numbers: frozenset[int]
    out: Buffer | None
    captured: Sequence[Any]
    owns_written: bool

    @property
    def lowered(self) -> Lowered: ...

    @property
    def uses_complex(self) -> bool: ...

    def raise_first(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> NoReturn: ...


_Unit = TypeVar("_Unit", bound=Unit)


class Device(Generic[_Unit]):
    backend: str  # the name that kernels are registered for
    capabilities = Capabilities()
    takes_symbolic_sizes = False  # whether its plans can be filled in for new sizes; see `symbolic/`
    checks_writes = False  # whether its plans test for themselves that the operands they write overlap no other
    repeats_plans = False  # whether it can plan a unit that has a `Repetition`
    fuses = True  # whether a kernel can compute the part of a value that it reads, without the rest
    is_lazy = False  # whether a call only says what will be computed
    needs_alignment = False  # whether arrays must be aligned, and in the machine's byte order
    assign: Callable[[Any, Any], None] | None = None  # (out, values), if a plan cannot copy elements as bits

    @property
    def has_recurrences(self) -> bool:
        """Whether its kernels can hold a loop."""
        return self.backend == "cpu"

    def add_control(self, stages: Any, node: Compound) -> list[int] | None:
        """If it has its own way to run this loop or branch, it adds the steps, and gives the buffers of the results."""
        return None

    def can_set(self, node: Scatter) -> bool:
        """Whether it has a kernel for a write. It is given any other as a gather."""
        return True

    def plan(self, unit: _Unit) -> Plan:
        """For a graph without external nodes. It may raise `Unsupported`."""
        raise NotImplementedError

    def plan_stages(self, unit: _Unit, planner: Callable[[_Unit], Plan]) -> Plan:
        """For a graph with external nodes, which `planner` cuts into stages."""
        return planner(unit)


def steps_for(unit: Unit) -> Steps:
    return Steps(len(unit.inputs), unit.captured)


def given_arrays(unit: Unit, steps: Steps) -> list[int]:
    """The buffers of the inputs that are not numbers, and of `out` if there is one."""
    arrays = [buffer for position, buffer in enumerate(steps.inputs) if position not in unit.numbers]
    return [*arrays, OUT] if unit.out else arrays


def converted_inputs(unit: Unit, steps: Steps, convert: Callable[[Any], Any]) -> tuple[list[int], int]:
    """The buffers of the inputs and of `out`, after a step that calls `convert` on each array among them."""
    converted = {buffer: steps.call(convert, buffer) for buffer in given_arrays(unit, steps)}
    return [converted.get(buffer, buffer) for buffer in steps.inputs], converted.get(OUT, OUT)


def destinations(unit: Unit, steps: Steps) -> dict[Output, int]:
    """For each output that goes into an array of the caller's, the buffer of that array."""
    given = [y for y in unit.graph.outputs if unit.out or y.into is not None]
    return {y: OUT if y.into is None else steps.inputs[y.into] for y in given}


def written_arrays(unit: Unit, steps: Steps) -> list[int]:
    return list(destinations(unit, steps).values())


def new_arrays(unit: Unit, arrays: Sequence[int]) -> list[tuple[Output, int]]:
    """Of the buffers of all outputs, those that go into no array of the caller's."""
    return [(y, array) for y, array in zip(unit.graph.outputs, arrays, strict=True) if not unit.out and y.into is None]


def assigned(unit: Unit, steps: Steps, arrays: Sequence[int | None], assign: Callable[[Any, Any], None]) -> list[int]:
    """Copy the outputs that go into the caller's arrays there, unless they are None, and give the rest."""
    given, new = destinations(unit, steps), []
    for output, array in zip(unit.graph.outputs, arrays, strict=True):
        if array is not None and output in given:
            steps.call(assign, given[output], array)
        elif array is not None:
            new.append(array)
    return new


def result_of(unit: Unit, steps: Steps, arrays: Sequence[int]) -> int:
    """The buffer of the call's result, from those of the new arrays among the outputs."""
    given = destinations(unit, steps)
    new = zip([y for y in unit.graph.outputs if y not in given], arrays, strict=True)
    return steps.assemble(unit.form, given | dict(new))
