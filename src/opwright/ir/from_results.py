"""Gradients for a call whose operands have since been changed in place, from the call's results instead.

The derivative of tanh is taken from its operand, since 1 - tanh(x)**2 cancels. The second form serves only where the
operand is gone, and is then as accurate as PyTorch's own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opwright.ir import shapes
from opwright.ir.differentiate import differentiable_args, gradient_sources, pull_back, sum_of
from opwright.ir.elementwise import Partial, cast
from opwright.ir.kinds import Composite, Constant, Derived, Input, Item, Map, Reshape, View
from opwright.ir.kinds.derived import Closure
from opwright.ir.node import OPS, Node, Tangents, walk
from opwright.ir.rewrite import substitute

# By the name of the record, for the ops whose own partial reads the operand although the result determines it
_PARTIALS: dict[str, Partial] = {
    "sigmoid": lambda t, y, x: t * (y * (1 - y)),
    "tanh": lambda t, y, x: t * ((1 - y) * (1 + y)),
    "tan": lambda t, y, x: t * (1 + y * y),
    "exp2": lambda t, y, x: t * (y * math.log(2)),
    "expm1": lambda t, y, x: t * (y + 1),
    "rsqrt": lambda t, y, x: t * (-0.5 * y * y * y),
    "inverse_half_power": lambda t, y, x: t * (-0.5 * y * y * y),
}

_Jvp = Callable[[Node, Tangents], "Node | None"]


class _Recovered(NamedTuple):
    """A node whose values follow from a result's."""

    node: Node
    undo: Callable[[Node], Node]  # gives them from those of the node before it on the way down from the result
    is_exact: bool = True


def _is_factor(node: Node) -> bool:
    return isinstance(node, Constant) and 0 < abs(node.value) < math.inf


def _name(node: Node) -> str:
    return node.record.name if isinstance(node, Map) else ""


def _operand_of(node: Node) -> _Recovered | None:
    """The operand of a step that can be undone: a change of shape, of sign or of scale."""
    x, name = node.args[-1], _name(node)
    if isinstance(node, Reshape):
        return _Recovered(x, lambda y: shapes.reshape(y, x.shape))
    if isinstance(node, View) and not node.indices and node.size == x.size and node.ndim == x.ndim:
        order = [pick.axis for pick in node.picks if pick.axis is not None and (pick.offset, pick.step) == (0, 1)]
        if set(order) == set(range(x.ndim)):
            return _Recovered(x, lambda y: shapes.transpose(y, order))
    if isinstance(node, Derived) and node.rule.only_moves and x.shape == node.shape:
        return _Recovered(x, lambda y: y)
    if name == f"cast_{node.dtype}" and x.dtype is node.dtype.working:
        return _Recovered(x, lambda y: cast(y, x.dtype))
    if name == "negative":
        return _Recovered(x, operator.neg)
    if name in ("multiply", "divide"):
        x, factor = node.args[::-1] if name == "multiply" and _is_factor(node.args[0]) else node.args
        if _is_factor(factor) and x.shape == node.shape:
            return _Recovered(x, lambda y: y / factor if name == "multiply" else y * factor, False)
    return None


def _recoverable(result: Node) -> Iterator[_Recovered]:
    step: _Recovered | None = _Recovered(result, lambda y: y)
    while step and step.node.args:
        yield step
        step = _operand_of(step.node)


def _log_softmax_axes(node: Derived) -> tuple[int, ...] | None:
    """The axes, if this is log_softmax: the distance from the peak, less a number for each row."""
    body = node.value
    if _name(body) != "subtract" or _name(body.args[0]) != "below_peak":
        return None
    (x, peak), is_own = body.args[0].args, node.operands == body.args[0].args[:1]
    return tuple([axis for axis, n in enumerate(x.shape) if n != peak.shape[axis]]) if is_own else None


def _partials(node: Map) -> Sequence[Partial | None]:
    name = node.record.name.removeprefix("complex_")
    if name == "divide" and _is_factor(node.args[0]):
        return None, lambda t, y, numerator, _: -t * (y * (y / numerator))
    return [_PARTIALS[name]] if name in _PARTIALS else node.record.partials


def _read_by(partials: Sequence[Partial | None], node: Node, active: set[Node]) -> set[Node]:
    """Which of a map and its operands its partials read."""
    probe = shapes.zeros_like(node)
    pairs = zip(partials, node.args, strict=False)
    try:
        shares = [partial(probe, node, *node.args) for partial, arg in pairs if partial and arg in active]
    except TypeError:  # it is for the backward pass to refuse, if there ever is one
        return set(node.args)
    return {*shares, *[arg for made in walk(shares, since=probe.serial) for arg in made.args]} & {node, *node.args}


def _rule_on_result(node: Node) -> _Jvp | None:
    """A forward rule that reads the node's values from whatever it is given in its place."""
    if isinstance(node, Map) and node.dtype.is_inexact and node in _read_by(_partials(node), node, set(node.args)):
        return lambda y, tangents: sum_of(
            [f(t, y, *node.args) for f, t in zip(_partials(node), tangents, strict=False) if f and t is not None]
        )
    # A rule with further operands might compare them with values that were recovered only to within rounding.
    if not isinstance(node, Derived) or len(node.operands) != 1 or not node.rule.jvp or not _may_read_result(node):
        return None
    if (axes := _log_softmax_axes(node)) is not None:
        return lambda y, ts: None if ts[0] is None else ts[0] - OPS["sum"](OPS["exp"](y) * ts[0], axes, keepdims=True)
    return lambda y, ts: None if (t := node.tangent(ts)) is None else substitute([t], {node: y})[0]


def _may_read_result(node: Node) -> bool:
    """A composite op's rule may be the user's code, which must not run early, so this goes by its looks."""
    if not isinstance(node, Derived):
        return _rule_on_result(node) is not None
    return any(x.shape == node.shape for x in node.operands) and not node.rule.only_moves


def _opened(outputs: Sequence[Node]) -> Sequence[Node]:
    """With the definition of each op that has a registered kernel in its place, since its steps must be looked at."""
    while items := [node for node in walk(outputs) if isinstance(node, Item) and type(node.compound) is Composite]:
        composite = items[0].compound
        assert isinstance(composite, Composite)
        results = composite.body.applied(composite.args)
        outputs = substitute(outputs, {item: results[item.position] for item in items if item.compound is composite})
    return outputs


def stand_ins(outputs: Sequence[Node], active: set[Node]) -> dict[int, list[int]]:
    """For each result that is worth keeping, the positions of the operands that it may stand in for.

    It is never kept for a smaller operand. `active` holds the nodes that a gradient passes through.
    """
    if (opened := _opened(outputs)) is not outputs:
        outputs, active = opened, {node for node in active if isinstance(node, Input)}
        for node in walk(outputs, gradient_sources):
            if not active.isdisjoint(gradient_sources(node)):
                active.add(node)
    ends = {i: step.node for i, y in enumerate(outputs) if y in active for step in _recoverable(y)}
    ends = {i: node for i, node in ends.items() if _may_read_result(node)}
    if not ends:
        return {}
    known, read = set(ends.values()), set()
    for node in active:
        if isinstance(node, Map):
            read |= _read_by(_partials(node) if node in known else node.record.partials, node, active)
    needed = {node.position for node in _inputs(read, known)}
    found = {
        i: {x.position for x in _inputs([y], set()) if x.size >= y.size and x.number is None} for i, y in ends.items()
    }
    return {i: sorted(positions - needed) for i, positions in found.items() if positions - needed}


def _inputs(roots: Sequence[Node] | set[Node], known: set[Node]) -> list[Input]:
    return [x for x in walk(roots, lambda node: () if node in known else node.computed_from()) if isinstance(x, Input)]


def pull_back_from(
    results: Mapping[Node, Node], seeds: Sequence[tuple[Node, Node]], inputs: Sequence[Node]
) -> list[Node]:
    """As `pull_back`, for pairs of an output and its cotangent. `results` holds the stored values of some outputs."""
    outputs = [*results, *[y for y, _ in seeds]]
    opened = dict(zip(outputs, _opened(outputs), strict=True))
    results, seeds = {opened[y]: value for y, value in results.items()}, [(opened[y], ct) for y, ct in seeds]
    exact: dict[Node, Node] = {}
    stops: dict[Node, Node] = {}  # a copy of each node, which is differentiated by way of its values
    for y, value in results.items():
        is_exact = True
        for step in _recoverable(y):
            value, is_exact = step.undo(value), is_exact and step.is_exact
            if is_exact:
                exact[step.node] = value
            if jvp := _rule_on_result(step.node):
                rule = Closure(lambda _, tangents, jvp=jvp, value=value: jvp(value, tangents))  # type: ignore[misc]
                stops[step.node] = Derived(value, differentiable_args(step.node), rule)
    shares: list[list[Node]] = [[] for _ in inputs]
    while seeds:  # each round goes back as far as the next stops
        outputs, cotangents = [y for y, _ in seeds], [ct for _, ct in seeds]
        ahead = [node for node in walk(outputs, differentiable_args) if node in stops]
        found = [None if _is_zero(ct) else ct for ct in pull_back(outputs, cotangents, [*inputs, *ahead])]
        for parts, ct in zip(shares, found, strict=False):
            parts += [] if ct is None else [ct]
        seeds = [(stops[node], ct) for node, ct in zip(ahead, found[len(inputs) :], strict=True) if ct is not None]
    totals = [
        sum(parts[1:], parts[0]) if parts else shapes.zeros_like(x) for x, parts in zip(inputs, shares, strict=True)
    ]
    return substitute(totals, exact)


def _is_zero(node: Node) -> bool:
    return isinstance(node, Constant) and node.value == 0
