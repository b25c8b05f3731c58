"""Compares what a symbolic step has left with what it found. The values that differ are a loop's carries."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from opwright.dispatch.entry import is_immutable
from opwright.frontend.numbers import TracedNumber
from opwright.frontend.rolling.state import Held, Path, State
from opwright.frontend.rolling.step import Step, Tail, tail_in
from opwright.frontend.rolling.values import Unlike, is_array, is_number
from opwright.ir import context, trees
from opwright.ir.node import Node
from opwright.ir.traced import Variable, strong


@dataclass(eq=False)
class Role:
    """A place whose value each step takes over from the last: where a path leads, or memory that is written."""

    variable: Node
    next: Node
    path: Path | None = None
    given: Any = None  # what the step found at the path
    successor: Any = None  # and what it has left there
    memory: Variable | None = None  # the root that has the role now, if the steps take turns with the same few


def _name(path: Path) -> str:
    return "the end of a list" if isinstance(path[0], Tail) else f"`{path[0]}`"


def _is_tail(role: Role) -> bool:
    return role.path is not None and isinstance(role.path[0], Tail)


def root_of(thing: Any) -> Variable | None:
    return thing.variable.root if is_array(thing) else None


def written_between(start: State, end: State) -> list[Variable]:
    """The roots that were there at the start. One for an array from outside the function may be made on first use."""
    roots = dict.fromkeys([root for root, _ in context.current().written[start.logged : end.logged]])
    return [root for root in roots if root.serial < start.serial or root.is_lent]


def require_same_structure(
    step: Step, start: State, end: State, before: dict[Path, Held], after: dict[Path, Held]
) -> None:
    """Whatever has no stand-in must be as it was, but for the lists that grow."""
    if start.effects != end.effects:
        raise Unlike("a step draws random numbers, or changes something from outside the function")
    if end.grown_since(start) != step.grown:
        raise Unlike("its steps do not append equally many items to a list")
    for path in before.keys() - step.stand_ins.keys() | after.keys() - step.stand_ins.keys():
        old, new = before.get(path), after.get(path)
        if old and new and id(old.thing) in step.grown and old.thing is new.thing:
            continue
        if not old or not new or not old.is_same(new):
            raise Unlike(f"{_name(path)} changes between its steps in more than its numbers")
        if new.is_mutable and new.thing is not old.thing and id(new.thing) in start.containers:
            raise Unlike(f"{_name(path)} takes over a container from another variable")


class Roles:
    """Raises `Unlike` unless the next step would do just what this one has done."""

    def __init__(self, step: Step, end: State) -> None:
        self._step, self._start = step, step.history[-1]
        end.require_transparent()
        if any(growing.is_exposed for growing in step.lists.values()):
            raise Unlike("a step uses the whole of a list that it appends to")
        self.after = end.flat(step.grown)
        for tail in {path[0] for path in step.before if isinstance(path[0], Tail)}:
            self.after |= tail_in(end, tail) if tail.list in end.containers else {}
        require_same_structure(step, self._start, end, step.before, self.after)
        if not context.current().is_repeatable or context.current().draws != step.draws:
            raise Unlike("a step draws random numbers")
        self.written = written_between(self._start, end)
        if not step.aliases.keys() >= {*self.written} or not step.session.looked_up.isdisjoint(self.written):
            raise Unlike("its steps write to different arrays")
        self.appended = {key: growing.real[growing.length :] for key, growing in step.lists.items()}
        self._require_plain_items()
        self.by_path = {path: self._role(path) for path in step.stand_ins}
        self._originals = {id(each.thing): each.original for each in step.stand_ins.values()}
        self.turns: dict[Variable, Variable] = {}  # for buffers that are swapped: the one that takes each one's place
        self._holders = collections.Counter(map(root_of, self._left()))
        own = [Role(step.aliases[root], root.latest, memory=root) for root in self.written if self._stays(root)]
        self._require_unshared()
        self.all = [*self.by_path.values(), *own]

    def _left(self) -> list[Any]:
        """What the step has left in the places that change."""
        successors = [role.successor for role in self.by_path.values() if not _is_tail(role)]
        return [*successors, *trees.flatten(list(self.appended.values()))[0]]

    def _require_plain_items(self) -> None:
        kept = {id(held.thing) for held in self.after.values() if held.is_mutable}
        pending = [item for items in self.appended.values() for item in items]
        while pending:
            kind = type(item := pending.pop())
            if issubclass(kind, tuple | list | dict):
                is_new = id(item) not in kept and (issubclass(kind, tuple) or id(item) not in self._start.containers)
                if not is_new or id(item) in self._step.session.reach.seen:
                    raise Unlike("its steps append a container that they also keep")
                pending += item.values() if issubclass(kind, dict) else item
            elif not (is_array(item) or kind is TracedNumber or is_immutable(item)):
                raise Unlike(f"its steps append a {item.__class__.__name__} that is not traced")

    def _role(self, path: Path) -> Role:
        _, given, variable = self._step.stand_ins[path]
        successor: Any = self.after[path].thing if path in self.after else None
        if isinstance(tail := path[0], Tail) and (later := tail.position + self._step.grown[tail.list]) < 0:
            moved = self._step.stand_ins.get((tail._replace(position=later), *path[1:]))
            successor = moved and moved.thing  # the list itself has the item that this stands in for
        if is_number(given) and is_number(successor) and given.__class__ is successor.__class__:
            return Role(variable, strong(successor), path, given, successor)
        if is_array(given) and is_array(successor) and given.traits() == successor.traits():
            return Role(variable, successor.node, path, given, successor)
        raise Unlike(f"the shape or the type of {_name(path)} changes between its steps")

    def _memory(self, thing: Any) -> Variable | None:
        """Its variable, if that is a root, or if it stands in for one."""
        thing = self._originals.get(id(thing), thing)
        return thing.variable if is_array(thing) and thing.variable.root is thing.variable else None

    def _roles_on(self, root: Variable) -> list[Role]:
        return [role for role in self.by_path.values() if root_of(role.given) is root]

    def _successor(self, root: Variable) -> Variable:
        """The root that has its place after the step."""
        roles = self._roles_on(root)
        found = {self._memory(role.successor) for role in roles}
        is_whole = all(self._memory(role.given) is root for role in roles)
        if not is_whole or len(found) != 1 or (successor := found.pop()) is None:
            raise Unlike("a view of an array that its steps write to passes from one step to the next")
        if self._holders[successor] != len(roles):
            raise Unlike("an array that its steps write to is also kept under another name")
        return successor

    def _stays(self, root: Variable) -> bool:
        """Whether a written root needs a role of its own. Otherwise the roles that name it are told of it."""
        if not self._roles_on(root):
            return True
        cycle = [root]
        while (following := self._successor(cycle[-1])) is not root and following.serial < self._start.serial:
            if following in cycle or not self._roles_on(following):
                raise Unlike("its steps write to different arrays")
            cycle.append(following)
        if following is not root and len(cycle) > 1:
            raise Unlike("its steps write to an array from two steps before")
        others = {root_of(held.thing) for path, held in self.after.items() if path not in self.by_path}
        if (following is not root or len(cycle) > 1) and not others.isdisjoint(cycle):
            raise Unlike("an array that its steps write to is also kept under another name")
        for each in cycle:
            for role in self._roles_on(each):
                role.variable = self._step.aliases[each]  # so roles on one root are one carry
                role.memory = self._memory(role.successor) if following is root else None
        if len(cycle) > 1:
            self.turns |= dict(zip(cycle, [*cycle[1:], root], strict=True))
        return False

    def _require_unshared(self) -> None:
        """What is left behind must not be changed by a later step."""
        turning = collections.Counter(role.memory for role in self.by_path.values() if role.memory)
        if any(self._holders[root] > turning[root] for root in self.written):
            raise Unlike("a view of an array that its steps write to passes from one step to the next")

    def older_memory(self, thing: Any) -> Variable | None:
        """The root from before the loop that later steps leave a view of, where this one has left `thing`."""
        for _ in self.all:
            role = next((role for role in self.all if root_of(role.given) is root_of(thing)), None)
            thing = role.successor if role else thing
        root = root_of(thing)
        return root if root and root.serial < self._start.serial else None

    def is_own(self, thing: Any, outputs: Iterable[Any], depth: int = 4) -> bool:
        """Whether what later steps leave in place of `thing` shares its memory with nothing else that they leave."""
        root, successors = root_of(thing), [role.successor for role in self.by_path.values() if not _is_tail(role)]
        names = {id(each) for each in (*successors, *outputs) if root_of(each) is root}
        if len(names) + self._holders[root] - [*map(root_of, successors)].count(root) > 1:
            return False
        if role := next((role for role in self.by_path.values() if role.given is thing), None):
            return (
                self._holders[root_of(role.successor)] == 1 and depth > 0 and self.is_own(role.successor, (), depth - 1)
            )
        return root is not None and root.serial >= self._start.serial and root.latest.size == thing.node.size
