"""The form of a plan on every device: a list of steps over numbered buffers, and the loop that runs it.

A plan for the CPU that holds only launches is instead encoded as words, which generated code runs.
"""

from __future__ import annotations

import enum
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from opwright.ir.graph import Apply, Operand, Output

STATIC, OUT, ACCUMULATE, _FIRST_INPUT = range(4)  # the first buffers are the arguments of a call

Explain: TypeAlias = Callable[[bool], str]  # it is told whether to show the code
Context: TypeAlias = Callable[[], AbstractContextManager[Any]]


class Plan(Protocol):
    """`static` is opaque to a plan, which passes it unchanged to each plan that it runs."""

    def __call__(self, static: Any, out: Any, accumulate: bool, /, *operands: Any) -> Any: ...

    def explain(self, code: bool) -> str: ...


def directly(plan: Plan) -> Callable[..., Any]:
    """Some plans have the same call with less Python in it."""
    return getattr(plan, "direct", plan)


class Kind(enum.Enum):
    LAUNCH = enum.auto()  # of a kernel that was generated for the device
    EXTERNAL = enum.auto()  # a call of a library, of a driver or of a registered kernel
    PLAN = enum.auto()  # a further list of steps, such as the CPU's encoded one


class Step(NamedTuple):
    kind: Kind
    run: Callable[..., Any]
    takes: Sequence[int]
    gives: int | slice  # a slice takes the items of the result
    name: str  # `explain` counts the steps that have one
    explain: Explain | None


class Steps:
    """A list of steps that is being written. A buffer holds an array, or any other object that a step gives.

    `inputs` has the buffers of the operands, and then those of the captured arrays, which the plan keeps.
    """

    def __init__(self, inputs: int, captured: Sequence[Any]) -> None:
        self.inputs = range(_FIRST_INPUT, _FIRST_INPUT + inputs)
        self.arguments = range(self.inputs.stop - len(captured))
        self.initial = list(captured)  # what each buffer after the arguments holds when a call begins
        self.steps: list[Step] = []
        self.kept: set[int] = set()  # until the call ends; any other buffer is released after its last use

    def constant(self, thing: Any) -> int:
        self.initial.append(thing)
        return len(self.arguments) + len(self.initial) - 1

    def _add(
        self, kind: Kind, run: Callable[..., Any], takes: Sequence[int], name: str, explain: Explain | None
    ) -> int:
        gives = self.constant(None)
        self.steps.append(Step(kind, run, takes, gives, name, explain))
        return gives

    def launch(self, run: Callable[..., Any], *takes: int, explain: Explain) -> int:
        return self._add(Kind.LAUNCH, run, takes, "", explain)

    def call(self, function: Callable[..., Any], *takes: int, name: str = "", explain: Explain | None = None) -> int:
        return self._add(Kind.EXTERNAL, function, takes, name, explain)

    def unpack(self, count: int) -> list[int]:
        """Give each item of the latest step's result a buffer, in place of the result as a whole."""
        self.initial.pop()
        first = len(self.arguments) + len(self.initial)
        self.steps[-1] = self.steps[-1]._replace(gives=slice(first, first + count))
        return [self.constant(None) for _ in range(count)]

    def run_plan(self, plan: Plan, operands: Sequence[int], results: int, out: int | None = None) -> list[int]:
        """Run a plan that gives a tuple. It accumulates into `out` if the call does."""
        target = (self.constant(None), self.constant(False)) if out is None else (out, ACCUMULATE)
        self._add(Kind.PLAN, directly(plan), (STATIC, *target, *operands), "", plan.explain)
        return self.unpack(results)

    def raise_if(self, failed: int, report: Callable[..., Any]) -> None:
        """`report` is given the call's arguments, and raises the error of the check that failed."""
        self.call(lambda has_failed, *arguments: has_failed and report(*arguments), failed, *self.arguments)

    def assemble(self, form: Any, arrays: Mapping[Output, int]) -> int:
        """The call's result, from a buffer for each output."""
        if isinstance(form, Output):
            return arrays[form]
        if isinstance(form, Apply):
            return self.call(form.function or _tuple, *[self.assemble(item, arrays) for item in form.items])
        return self.inputs[form.position] if isinstance(form, Operand) else self.constant(form)


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _getter(buffers: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """It gives a sequence even for one buffer or none, as `itemgetter` alone does not."""
    if len(buffers) > 1:
        return operator.itemgetter(*buffers)
    return operator.itemgetter(slice(buffers[0], buffers[0] + 1) if buffers else slice(0))


def _releases(steps: Steps, result: int) -> list[list[int]]:
    """For each step, the buffers that it is the last to use. A call's own inputs outlive it anyway."""
    last_use = {buffer: position for position, step in enumerate(steps.steps) for buffer in step.takes}
    releases: list[list[int]] = [[] for _ in steps.steps]
    for buffer, position in last_use.items():
        if buffer >= steps.inputs.stop and buffer != result and buffer not in steps.kept:
            releases[position].append(buffer)
    return releases


class StepPlan:
    """Runs the steps in order, inside `context()` if there is one, and returns what is in the buffer `result`."""

    def __init__(self, steps: Steps, result: int, heading: Sequence[str] = (), context: Context | None = None) -> None:
        self.steps, self._result, self._heading, self._context = steps.steps, result, heading, context
        self._initial, self._arguments = tuple(steps.initial), len(steps.arguments)
        pairs = zip(self.steps, _releases(steps, result), strict=True)
        self._actions = [(step.run, _getter(step.takes), step.gives, releases) for step, releases in pairs]

    def __call__(self, *arguments: Any) -> Any:
        buffers = [*arguments, *self._initial]
        if self._context is None:
            return self._execute(buffers)
        with self._context():
            return self._execute(buffers)

    def _execute(self, buffers: list[Any]) -> Any:
        for run, take, gives, releases in self._actions:
            buffers[gives] = run(*take(buffers))
            for buffer in releases:
                buffers[buffer] = None
        return buffers[self._result]

    @property
    def direct(self) -> Callable[..., Any]:
        """One step on the arguments alone, such as a lone matrix product, needs no buffers."""
        if len(self.steps) != 1 or self._context or any(buffer >= self._arguments for buffer in self.steps[0].takes):
            return self.__call__
        run, take, gives, _ = self._actions[0]
        return (lambda *arguments: run(*take(arguments))) if gives == self._result else self.__call__

    def explain(self, code: bool) -> str:
        lines, launches = list(self._heading), sum(step.kind is Kind.LAUNCH for step in self.steps)
        if launches:
            lines.insert(1, f"kernels: {launches}")
        if names := Counter(step.name for step in self.steps if step.name):
            lines.append("calls: " + ", ".join(f"{name} {count}" for name, count in names.items()))
        numbers = iter(range(launches))
        for step in self.steps:
            if step.explain:
                prefix = f"kernel {next(numbers)}: " if step.kind is Kind.LAUNCH else ""
                lines.append(prefix + step.explain(code))
            elif step.name and code:
                lines.append(step.name)
        return "\n".join(lines)
