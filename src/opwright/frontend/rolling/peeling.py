"""Finds how many of the real steps before a symbolic one were like it, so that the loop can start with them.

A step outside the loop would cost as many kernels again. Code that finds equal things does the same, so it is enough
to compare the states.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from opwright.frontend.numbers import TracedNumber
from opwright.frontend.rolling.roles import Role, Roles, require_same_structure, root_of, written_between
from opwright.frontend.rolling.state import Held, Path, State
from opwright.frontend.rolling.step import Step, Tail, tail_in
from opwright.frontend.rolling.values import Unlike, formula_of, is_array, is_concrete, is_number
from opwright.ir import context, shapes
from opwright.ir.differentiate import original
from opwright.ir.elementwise import cast, fits
from opwright.ir.kinds import Map
from opwright.ir.node import Node, walk
from opwright.ir.traced import strong, unboxed

_EXACT = (0, 1, -1, math.inf, -math.inf)  # Python computes with these as an array of any precision does


class Start(NamedTuple):
    """Of a loop."""

    state: State
    initial: dict[Role, Node]
    formulas: dict[Role, Any]  # of the numbers among those


def present_start(step: Step, roles: Roles) -> Start:
    originals = {role: step.stand_ins[role.path].original for role in roles.all if role.path}
    formulas = {role: formula_of(thing) for role, thing in originals.items() if is_number(thing)}
    initial = {role: strong(originals[role]) if role in formulas else role.variable.args[0] for role in roles.all}
    return Start(step.history[-1], initial, formulas)


def _is_only_broadcast(variable: Node, roles: Roles, results: list[Node]) -> bool:
    """Whether the step uses it only elementwise, and together with another array of its shape."""
    same = {variable}
    for node in walk([*[role.next for role in roles.all], *results], since=variable.serial):
        if not same.isdisjoint(node.args):
            if original(node) is original(variable):
                same.add(node)
            elif type(node) is not Map or not any(x not in same and x.shape == variable.shape for x in node.args):
                return False
    return same.isdisjoint([*[role.next for role in roles.all], *results])


def _promoted(number: Any, role: Role, step: Step, roles: Roles, results: list[Node]) -> Node:
    """`total = 0.0` becomes an array in the first step. It may be one from the start, if that changes no result."""
    node, like = unboxed(number), role.variable
    is_exact = like.dtype is node.dtype or (type(number) is not TracedNumber and number in _EXACT)
    is_held = like.dtype.is_inexact or (like.dtype.is_integer and node.dtype.is_integer and fits(node, like.dtype))
    if step.session.tests_types or not (is_exact and is_held):
        raise Unlike
    names = [key[0] if type(key) is tuple else key for key in role.path or ()]
    if root_of(role.given) in roles.written and not step.names.aliased.isdisjoint(names):
        raise Unlike  # `total += x` would reach the other name of an array, but not that of a number
    if like.shape and not _is_only_broadcast(like, roles, results):
        raise Unlike
    return shapes.broadcast_to(cast(node, like.dtype), like.shape)


def _first_value(thing: Any, step: Step) -> Node | None:
    """Of an array that was concrete until a real step wrote to it, or until the symbolic one began."""
    if not is_array(thing) or thing.variable not in step.aliases:
        return None
    log = context.current().written[step.history[0].logged : step.history[-1].logged]
    return next((before for root, before in log if root is thing.variable), step.aliases[thing.variable].args[0])


def _initial(held: Held, role: Role, step: Step, roles: Roles, results: list[Node]) -> Node:
    thing, like = held.thing, role.variable
    if is_number(role.given):
        if not is_number(thing) or (thing.__class__ is not role.given.__class__):
            raise Unlike
        return strong(thing)
    if is_number(thing):
        return _promoted(thing, role, step, roles, results)
    node = held.node
    if node is None and held.is_same(step.history[-1].held(thing)):
        node = unboxed(thing) if is_concrete(thing) else _first_value(thing, step)
    if node is None:
        raise Unlike
    is_scalar = [isinstance(each, np.generic) for each in (thing, role.given)]
    is_alike = thing.traits() == role.given.traits() if is_array(thing) else thing.__class__ is role.given.__class__
    is_same_kind = is_alike or all(is_scalar) or not step.session.tests_types
    if (node.shape, node.dtype) != (like.shape, like.dtype) or not is_same_kind:
        raise Unlike
    return node


def _require_same_sharing(step: Step, roles: Roles, state: State, later: State, found: dict[Path, Held]) -> None:
    """A write in the earlier step must have reached just the places that one in the symbolic step does."""
    staying = {role.memory for role in roles.all if not role.path}
    written = {role.variable for role in roles.all if role.memory or root_of(role.given) in roles.written}
    for root in written_between(state, later):
        paths = [path for path, held in found.items() if root_of(held.thing) is root]
        sharing = [roles.by_path[path] for path in paths if path in roles.by_path]
        if root in staying and not sharing:
            continue
        is_whole = len(sharing) == len(paths) and all(found[path].thing.variable is root for path in paths)
        variables = {role.variable for role in sharing}
        if root in staying or not is_whole or len(variables) != 1 or not variables <= written:
            raise Unlike


def earlier_start(step: Step, roles: Roles, start: Start, state: State, results: list[Node]) -> Start:
    """The start one step before another, whose state that is. Raises `Unlike` if that step may have been different."""
    found, following = state.flat(step.grown), start.state.flat(step.grown)
    if state.opaque or not state.containers.keys() >= step.lists.keys():
        raise Unlike
    if any(len(state.containers[key].items) < growing.needs for key, growing in step.lists.items()):
        raise Unlike
    for tail in {path[0] for path in step.before if isinstance(path[0], Tail)}:
        found |= tail_in(state, tail)
        following |= tail_in(start.state, tail)
    # The step cannot have read a variable that had no value.
    unbound = {path: held for path, held in following.items() if (path[0],) not in found and type(path[0]) is str}
    require_same_structure(step, state, start.state, found | unbound, following)
    _require_same_sharing(step, roles, state, start.state, found)
    first_values = dict(reversed(context.current().written[state.logged : start.state.logged]))
    initial, formulas = {}, dict(start.formulas)
    for role in roles.all:
        if role.path in unbound:
            initial[role] = shapes.zeros_like(role.variable)
        elif role.path in found:
            initial[role] = _initial(found[role.path], role, step, roles, results)
            formulas |= {role: formula_of(found[role.path].thing)} if role in formulas else {}
        elif not role.path and role.memory in first_values:
            initial[role] = first_values[role.memory]
        else:
            raise Unlike
    firsts = {role.variable: initial[role] for role in roles.all}
    if any(firsts[role.variable] is not initial[role] for role in roles.all):
        raise Unlike
    return Start(state, initial, formulas)
