"""`a is b` cannot be overridden, so where code may ask it, arguments that are one object get one traced value."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, cast

from opwright.dispatch import concrete
from opwright.frontend.escapes import holds_traced
from opwright.frontend.numbers import TracedNumber, exact_value
from opwright.frontend.reach import Reach
from opwright.ir import context, trees
from opwright.ir.differentiate import original
from opwright.ir.kinds import Input
from opwright.ir.node import Node
from opwright.ir.traced import Traced
from opwright.symbolic.size import active

_SHARED = "`is`, in a function that is given an array which it also has by another name,"
_OUTSIDE = "make the test outside the function"


def _firsts(things: Sequence[Any], positions: Sequence[int], operands: Sequence[Any]) -> tuple[int, ...]:
    """For the operand at each position, where it first comes among `things` and then those operands."""
    ids = [*map(id, things), *[id(operands[position]) for position in positions]]
    return tuple(map(ids.index, ids[len(things) :]))


def _position(node: Node) -> int | None:
    source = original(node)
    return source.position if isinstance(source, Input) else None


def _could_be(a: Any, b: Any) -> bool:
    return type(a) is type(b) and getattr(a, "shape", None) == getattr(b, "shape", None)


def with_identities(given: tuple[Any, ...]) -> tuple[Any, ...]:
    reach, trace = cast(Reach, concrete.current.get().effects), context.current()
    if not reach.tests_identity:
        return given
    if scope := active.get():  # `is` would leave no guard on symbolic sizes
        scope.pin_all()
    leaves, structure = trees.flatten(given)
    by_node: dict[Node, Any] = {}
    leaves = [by_node.setdefault(x.variable.latest, x) if isinstance(x, Traced) else x for x in leaves]
    inputs = [(value, position) for node, value in by_node.items() if (position := _position(node)) is not None]
    real = [trace.operands[position] for _, position in inputs]
    things = [thing for thing in reach.comparable() if any(_could_be(thing, each) for each in real)]
    replacements: dict[int, Any] = {}
    if things or any(_could_be(a, b) for i, a in enumerate(real) for b in real[:i]):
        values = [*things, *[value for value, _ in inputs]]
        firsts = trace.read(functools.partial(_firsts, things, [position for _, position in inputs]))
        for (value, _), first in zip(inputs, firsts, strict=True):
            if values[first] is not value:
                replacements[id(value)] = _merged(value, values[first], reach)
    merged: tuple[Any, ...] = trees.unflatten(structure, [replacements.get(id(leaf), leaf) for leaf in leaves])
    if any(usage.compares_locals for usage in reach.functions.values()):
        _require_distinct(merged, reach)
    return merged


def _are_equal(pairs: Sequence[tuple[int, int]], operands: Sequence[Any]) -> bool:
    return any(operands[i].tolist() == operands[j].tolist() for i, j in pairs)


def _require_distinct(args: tuple[Any, ...], reach: Reach) -> None:
    """Containers and NumPy's scalars are made anew for the function, so equal ones may have been one object."""
    trace = context.current()
    contents = [trees.flatten(arg) for arg in args]
    containers = [(shape, *map(id, leaves)) for leaves, shape in contents if shape and holds_traced(leaves)]
    converted = [node for node in trace.kinds if isinstance(node, Input)]
    pairs = [
        (a.position, b.position)
        for a, b in itertools.combinations(converted, 2)
        if (trace.kinds[a], a.shape) == (trace.kinds[b], b.shape)
    ]
    if len(set(containers)) < len(containers) or (pairs and trace.read(functools.partial(_are_equal, pairs))):
        raise reach.refusal("`is`, in a function that is given two equal containers or scalars,", _OUTSIDE)


def _merged(value: Traced, first: Any, reach: Reach) -> Any:
    """An argument that is no plain input has a derivative of its own, which merging would lose."""
    if isinstance(first, Traced) and all(isinstance(each.variable.latest, Input) for each in (value, first)):
        return first
    if type(value) is TracedNumber:
        exact_value(value.node)  # which refuses one that is being differentiated
        if not isinstance(first, Traced):
            return first
    raise reach.refusal(_SHARED, f"pass a copy, or {_OUTSIDE}")
