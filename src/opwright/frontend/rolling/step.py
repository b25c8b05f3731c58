"""A step that Python really runs, and that can also stand for all the steps after it.

Whatever the step before it changed is replaced by an alias, at which the graph can be cut. The aliases have the true
values, so if the step turns out to be like no other, nothing has to be undone.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from opwright.frontend.numbers import TracedNumber
from opwright.frontend.rolling.liveness import Names
from opwright.frontend.rolling.ranges import OpenEnd
from opwright.frontend.rolling.session import Session
from opwright.frontend.rolling.state import ITERATED, Held, Path, State, put
from opwright.frontend.rolling.values import (
    changing,
    formula_of,
    is_array,
    is_concrete,
    is_known,
    is_number,
    lifted,
)
from opwright.frontend.rolling.watched import Growing, Table
from opwright.ir import context, numbers, trees
from opwright.ir.differentiate import alias
from opwright.ir.elementwise import as_node
from opwright.ir.formulas import Applied, Symbol, level_of
from opwright.ir.node import Node
from opwright.ir.traced import Traced, Variable, unboxed

_LONGEST_TAIL = 32  # items at the end of a growing list that can be carried


class Tail(NamedTuple):
    """The start of a path that leads into a growing list, from its end."""

    list: int  # its identity
    position: int


class StandIn(NamedTuple):
    original: Any
    thing: Any
    variable: Node


def tail_in(state: State, tail: Tail) -> dict[Path, Held]:
    """The values in an item of a growing list, by their paths."""
    leaves = trees.flatten(state.containers[tail.list].items[tail.position])[0]
    return {(tail, i): state.held(leaf) for i, leaf in enumerate(leaves)}


class Step:
    """`history` has the states before the latest real steps, and last the present one."""

    def __init__(
        self,
        session: Session,
        frame: FrameType,
        names: Names,
        history: Sequence[State],
        steps: range,
        open_end: OpenEnd | None,
        stop: Any,
    ) -> None:
        self.session, self.frame, self.names, self.history, self.steps = session, frame, names, history, steps
        self.grown = history[-1].grown_since(history[-2])
        self.before = history[-1].flat(self.grown)
        self.level = session.open_level()
        self.symbol = Symbol(self.level, steps.start)
        self.open_end, bounds = open_end, (0, (open_end.most if open_end else stop) - 1)
        self.stop = stop  # that of `steps`, as the symbolic size that it may be
        self.counter = TracedNumber(Variable(numbers.counted(as_node(steps.start), self.symbol, bounds)))
        self.aliases: dict[Variable, Node] = {}  # the value that each root which may be written has now
        self.stand_ins: dict[Path, StandIn] = {}
        self.lists: dict[int, Growing] = {}
        self._outer_lists: dict[int, Growing | None] = {}
        self._tails: dict[Tail, Any] = {}
        self._tables: list[Table] = []
        self.draws = session.trace.draws
        self._was_repeatable, session.trace.is_repeatable = session.trace.is_repeatable, True

    def begin(self) -> None:
        previous, earlier = self.history[-2], self.history[-2].flat(self.grown)
        changed = {
            path: held.thing
            for path, held in self.before.items()
            if held.parts is None and path[0] != ITERATED and _is_new(held, earlier.get(path))
        }
        roots = [root for root, _ in context.current().written[previous.logged :]]
        roots += [x.variable.root for x in changed.values() if is_concrete(x) and context.current().box.traced(x)]
        roots += [x.variable for x in changed.values() if is_array(x) and x.variable.root is x.variable]
        for root in dict.fromkeys(roots):
            self.aliases[root] = root.latest = alias(root.latest)
        things = {path: self._stand_in(path, thing) for path, thing in changed.items()}
        for key, count in self.grown.items():
            tail, distance = functools.partial(self._tail, key), functools.partial(self._distance, key, count)
            self._outer_lists[key] = self.session.lists.get(key)
            self.session.lists[key] = self.lists[key] = Growing(self.history[-1].containers[key].thing, tail, distance)
        things |= {path: self.lists[id(x.thing)] for path, x in self.before.items() if id(x.thing) in self.lists}
        put(self.frame, things | self._with_tables(things))

    def _with_tables(self, taken: dict[Path, Any]) -> dict[Path, Any]:
        variables, found = self.frame.f_locals, dict[Path, Any]()
        for name in self.names.indexed.intersection(variables):
            thing, is_taken = variables[name], any(path[0] == name for path in taken)
            is_real = is_concrete(thing) and not isinstance(thing, np.generic | Traced)
            if not is_taken and (type(thing) in (list, tuple) or is_real):
                found[name,] = Table(thing, self.session.looked_up)
        self._tables = list(found.values())
        return found

    def _stand_in(self, path: Path, thing: Any) -> Any:
        if is_array(thing):
            made = thing.with_memory(Variable(alias(thing.node), thing.variable))
        elif is_number(thing):
            made = changing(unboxed(thing), Symbol(self.level, formula_of(thing)))
        else:
            made = lifted(thing) if is_concrete(thing) else None
        if made is None:
            return thing
        self.stand_ins[path] = StandIn(thing, made, made.node)
        return made

    def _tail(self, key: int, position: int) -> Any:
        """The item at that distance from the end of a list, as the step found it. The later ones are carried too."""
        items, growing = self.history[-1].containers[key].items, self.lists[key]
        if position < -_LONGEST_TAIL or not all(map(_is_frozen, items[position:])):
            growing.is_exposed = True
            return items[position]
        for tail in [Tail(key, each) for each in range(position, 0) if Tail(key, each) not in self._tails]:
            leaves, structure = trees.flatten(items[tail.position])
            self.before |= tail_in(self.history[-1], tail)
            things = [self._stand_in((tail, i), leaf) for i, leaf in enumerate(leaves)]
            self._tails[tail] = trees.unflatten(structure, things)
        return self._tails[Tail(key, position)]

    def _distance(self, key: int, growth: int, index: TracedNumber) -> int | None:
        """From the end of a list as the step found it, if the index keeps up with that."""
        length, trace = self.lists[key].length, context.current()
        start = length - growth * self.steps.start
        ask = Applied(
            lambda i, step: i - (start + growth * step) if i >= 0 else None, [index.node.formula, self.symbol]
        )
        found: int | None = trace.read(ask) if level_of(index.node.formula) is self.level else None
        return found

    def close(self, has_rolled: bool = False) -> None:
        """From now on its symbols are constants, and the variables hold what they would have held without it."""
        self.session.close_level(self.level)
        self.session.trace.is_repeatable &= self._was_repeatable
        for ask, answer in () if has_rolled else self.level.guards:
            context.current().require(ask, answer)
        for node in () if has_rolled else self.level.tables:
            if outer := level_of(node.formula):
                outer.tables.append(node)
        for key, growing in self.lists.items():
            del self.session.lists[key]
            if (outer_list := self._outer_lists[key]) is not None:
                self.session.lists[key] = outer_list
                outer_list.is_exposed |= growing.is_exposed or growing.needs > 0
        self._restore(has_rolled)

    def _restore(self, has_rolled: bool) -> None:
        originals = {id(each.thing): each.original for each in self.stand_ins.values()}

        def settled(thing: Any) -> Any:
            if type(thing) is TracedNumber and is_known(thing.node.formula):
                return numbers.value_of(thing.node)
            return originals.get(id(thing), thing)

        def within(thing: Any) -> Any:
            return trees.mapped(settled, thing) if _is_frozen(thing) else thing

        variables, things, keyed = self.frame.f_locals, dict[Path, Any](), []
        for path, held in State(variables, list(variables), self.session.reach).flat(self.lists).items():
            if id(thing := held.thing) in self.lists:
                things[path] = thing if (outer := self._outer_lists[id(thing)]) is None else outer
            elif (new := settled(thing)) is not thing:
                things[path] = new
            elif issubclass(type(thing), dict | set):
                keyed.append(thing)
        things |= {(name,): x.real for name, x in variables.items() if any(x is table for table in self._tables)}
        put(self.frame, things)
        for each in keyed:
            if any(type(leaf) is TracedNumber for leaf in trees.flatten(list(each))[0]):
                items = [(within(k), v) for k, v in each.items()] if isinstance(each, dict) else [*map(within, each)]
                each.clear()
                each.update(items)
        for growing in () if has_rolled else self.lists.values():
            growing.real[growing.length :] = map(within, growing.real[growing.length :])


def _is_new(held: Held, earlier: Held | None) -> bool:
    return not earlier or not (earlier.thing is held.thing or earlier.is_same(held))


def _is_frozen(item: Any) -> bool:
    """Whether no container in it can be changed."""
    kind = type(item)
    return all(map(_is_frozen, item)) if issubclass(kind, tuple) else not issubclass(kind, list | dict)
