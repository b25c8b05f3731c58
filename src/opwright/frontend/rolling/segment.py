"""Repeats a symbolic step as one loop of the graph, and gives the variables what that many steps would have left."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from opwright.dispatch.entry import is_immutable
from opwright.frontend.numbers import TracedNumber
from opwright.frontend.rolling.columns import Columns, Recurrence
from opwright.frontend.rolling.peeling import Start, earlier_start, present_start
from opwright.frontend.rolling.ranges import OpenEnd
from opwright.frontend.rolling.roles import Roles, root_of
from opwright.frontend.rolling.state import Path, State, put
from opwright.frontend.rolling.step import Step, Tail
from opwright.frontend.rolling.values import Detached, Unlike, formula_of, is_array, is_known
from opwright.ir import context, limits, numbers, shapes, trees
from opwright.ir.counted import counted_loop, counted_while
from opwright.ir.elementwise import as_node
from opwright.ir.formulas import Applied
from opwright.ir.loops import Carry, checks_since
from opwright.ir.node import OPS, Node, Pick
from opwright.ir.subgraph import stand_in
from opwright.ir.traced import Variable, strong
from opwright.symbolic.size import Size, pinned

_MOST_APART = 8  # arrays in one appended item that get a stack each; more are rows that an inner loop has made


def _row(whole: Node, *position: int) -> Node:
    shape = whole.shape[len(position) :]
    return shapes.view(whole, [*map(Pick, position), *[Pick(0, axis) for axis in range(len(shape))]], shape)


def _number(model: TracedNumber, formula: Applied, node: Callable[[], Node]) -> Any:
    """A real number, unless it comes from an operand or from the counter of an outer loop."""
    trace = context.current()
    if is_known(formula):
        return formula(trace.operands)
    made = numbers.as_number(+node(), model.node.number, formula)
    if model.__class__ is int:
        trace.bounds[made] = numbers.bounds_of(model.node)
    return TracedNumber(Variable(made))


class _Appended:
    """The items that a step has added to a list. Arrays that a later `stack` will join share one stack."""

    def __init__(self, items: Sequence[Any], stacked: list[Node]) -> None:
        self._items = [trees.flatten(item) for item in items]
        self._first, self._groups = len(stacked), dict[Hashable, list[Node]]()
        self._places: dict[tuple[int, int], tuple[int, int]] = {}  # of each leaf: its group, and where in that
        for i, (leaves, _) in enumerate(self._items):
            for j, leaf in enumerate(leaves):
                if is_array(leaf) or type(leaf) is TracedNumber:
                    key = leaf.traits() if is_array(leaf) else leaf.__class__, j if len(leaves) < _MOST_APART else None
                    group = self._groups.setdefault(key, [])
                    self._places[i, j] = list(self._groups).index(key), len(group)
                    group.append(strong(leaf))
        stacked += [group[0] if len(group) == 1 else OPS["stack"](group) for group in self._groups.values()]

    def _reader(self, stack: Node, key: Any, count: int) -> Callable[[int, int], Node]:
        if count > 1 and key[1] is None:
            return functools.partial(_row, stack)
        rows = stack if count == 1 else shapes.reshape(stack, (stack.shape[0] * count, *stack.shape[2:]))
        return lambda step, position: _row(rows, step * count + position)

    def items(self, stacks: Sequence[Node], segment: Segment) -> list[Any]:
        groups = zip(stacks[self._first :], self._groups.items(), strict=False)
        readers = [self._reader(stack, key, len(group)) for stack, (key, group) in groups]

        def column(leaf: Any, place: tuple[int, int] | None) -> Sequence[Any]:
            steps = range(len(segment.columns.steps))
            if place is None:
                return [leaf] * len(steps)
            read, position = readers[place[0]], place[1]
            if is_array(leaf):
                make = segment.maker(leaf)
                return [make(read(step, position)) for step in steps]
            values = segment.columns.formula(leaf.node.formula, tuple)
            if is_known(values):
                return list(values(context.current().operands))
            formulas = [Applied(operator.itemgetter(step), [values]) for step in steps]
            return [_number(leaf, formulas[step], functools.partial(read, step, position)) for step in steps]

        columns = [
            [column(leaf, self._places.get((i, j))) for j, leaf in enumerate(leaves)]
            for i, (leaves, _) in enumerate(self._items)
        ]
        return [
            trees.unflatten(structure, [each[step] for each in own])
            for step in range(len(segment.columns.steps))
            for own, (_, structure) in zip(columns, self._items, strict=True)
        ]


class Segment:
    """The steps, from the symbolic one on, for which its guards hold. `count` says how many those are."""

    def __init__(self, step: Step, end: State, left: State) -> None:
        """`left` has the variables that only later code reads."""
        self._step, self._roles = step, Roles(step, end)
        self._start = present_start(step, self._roles)
        self._outputs = self._changed_outputs(left)
        count = self._columns(self._start, step.steps).count_alike()
        # What the loop cannot leave in a variable, one more real step will.
        self.count = count - (self._outputs is None)
        self.columns = self._columns(self._start, step.steps[: max(self.count, 0)])

    def _changed_outputs(self, left: State) -> dict[Path, Any] | None:
        roles, found = self._roles, {}
        staying = {*roles.written, *[role.memory for role in roles.all]}
        for path, held in left.flat().items():
            thing = held.thing
            if is_array(thing) and thing.variable.serial < self._step.history[-1].serial:
                continue  # the step has not made it, so each step leaves the same
            if (is_array(thing) and root_of(thing) not in staying) or type(thing) is TracedNumber:
                found[path] = thing
            elif not (is_immutable(thing) or type(thing) is tuple or id(thing) in self._step.session.reach.seen):
                return None
        return found

    def _columns(self, start: Start, steps: range) -> Columns:
        recurrences = {
            role.given.node.formula: Recurrence(formula, formula_of(role.successor))
            for role, formula in start.formulas.items()
        }
        return Columns(self._step.level, self._step.symbol, steps, recurrences)

    def _go_back(self, results: list[Node]) -> int:
        """Starts with as many of the real steps as it can, and says how many."""
        back = 0
        with contextlib.suppress(Unlike):
            for state in self._step.history[-2::-1]:
                start = earlier_start(self._step, self._roles, self._start, state, results)
                steps = range(self.columns.steps.start - 1, self.columns.steps.stop)
                if not self._columns(start, steps[:1]).count_alike():
                    break
                self._start, self.columns, back = start, self._columns(start, steps), back + 1
        return back

    def _table(self, node: Node) -> tuple[Node, Node]:
        values = self.columns.formula(node.formula, list, pins=lambda part: True)(context.current().operands)
        return node, as_node(np.array(values, node.dtype.numpy))

    def maker(self, model: Any) -> Callable[[Node], Any]:
        """For arrays that other steps leave where this one has left `model`."""
        if self._roles.is_own(model, (self._outputs or {}).values()):
            return lambda node: model.with_memory(Variable(node))
        shared = self._roles.older_memory(model)
        return lambda node: model.with_memory(Detached(node, shared))

    def _open_end(self, needs_a_step: bool) -> OpenEnd | None:
        """If the loop is the whole statement, it can serve for any number of steps."""
        step, end = self._step, self._step.open_end
        is_whole = self.columns.steps == range(step.steps.stop) and not self._roles.turns
        if not end or not is_whole or step.lists or step.level.tables:
            return None
        end.release()
        if needs_a_step:  # or else its variables would keep what they had, and that may be of another kind
            context.current().read(Applied(bool, [end.formula]))
        self.columns = self.columns._replace(length=end.formula)
        return end

    def _symbolic_length(self, left: Iterable[Any]) -> int | None:
        """A length stays symbolic if Python has had nothing to do for each step. Otherwise it is pinned."""
        step, steps = self._step, self.columns.steps
        needs_steps = step.level.guards or step.level.tables or step.lists or self._roles.turns
        if (
            type(step.stop) is not Size
            or needs_steps
            or steps.stop < step.steps.stop
            or TracedNumber in map(type, left)
        ):
            pinned(step.stop)
            return None
        length: int = step.stop - steps.start
        return length

    def roll(self) -> bool:
        """True if it has taken a symbolic number of steps, and so all that there are."""
        step, roles, stacked = self._step, self._roles, list[Node]()
        appended = {key: _Appended(items, stacked) for key, items in roles.appended.items()}
        left = {path: role.successor for path, role in roles.by_path.items() if not role.memory}
        left = {path: thing for path, thing in left.items() if not isinstance(path[0], Tail)} | (self._outputs or {})
        last_values = {id(role.successor): role.next for role in roles.by_path.values()}
        last_values = {id(thing): strong(thing) for thing in left.values()} | last_values
        checks = checks_since(step.history[-1].checks)
        checked = [node for check in checks for node in check[:2]]
        back = self._go_back([*stacked, *last_values.values(), *checked])
        checks_since(self._start.state.checks)  # the loop makes those of the real steps again

        carries = {role.variable: Carry(role.variable, self._start.initial[role], role.next) for role in roles.all}
        carried = {carry.next for carry in carries.values()}
        for node in dict.fromkeys([node for node in last_values.values() if node not in carried]):
            unread = stand_in(node)
            carries[unread] = Carry(unread, shapes.zeros_like(node), node)
        length = self._symbolic_length(left.values())
        if open_end := self._open_end(bool(left)):
            finals, stacks = counted_while(open_end.node, step.counter.node, [*carries.values()], checks), stacked
        else:
            tables, counter = list(map(self._table, step.level.tables)), step.counter.node
            finals, stacks = counted_loop(
                self.columns.steps, counter, [*carries.values()], stacked, checks, tables, length
            )
        final = {carry.next: node for carry, node in zip(carries.values(), finals, strict=True)}
        self.columns.require_alike()

        made = {id(thing): self._last(thing, final[last_values[id(thing)]]) for thing in left.values()}
        for key, each in appended.items():
            growing = step.lists[key]
            with limits.uncounted():  # most of the items are only ever stacked, which makes them one view again
                growing.real[growing.length - back * step.grown[key] :] = each.items(stacks, self)
        holders = {role.memory: role.successor for role in roles.by_path.values()}
        for role in roles.all:
            if role.memory:
                (memory := self._last_memory(role.memory)).replace(final[role.next])
                put(step.frame, {role.path: holders[memory]} if role.path else {})
        put(step.frame, {path: made[id(thing)] for path, thing in left.items()})
        return length is not None

    def _last_memory(self, root: Variable) -> Variable:
        """The buffer that has a role after the last step, if `root` has it after the symbolic one."""
        cycle = [root]
        while (following := self._roles.turns.get(cycle[-1], root)) is not root:
            cycle.append(following)
        return cycle[(self.count - 1) % len(cycle)]

    def _last(self, thing: Any, node: Node) -> Any:
        if is_array(thing):
            return self.maker(thing)(node)
        if type(thing) is not TracedNumber:
            return thing
        return _number(thing, self.columns.formula(thing.node.formula, operator.itemgetter(-1)), lambda: node)
