"""scan, fori_loop, while_loop and cond: loops and branches that the kernels run, and not Python."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from opwright import interop
from opwright.dispatch.cache import remember
from opwright.dispatch.call import is_bare
from opwright.dtypes import BOOL, COMPLEX128, FLOAT64, INT64
from opwright.frontend.numbers import TracedList
from opwright.frontend.operands import is_array, is_operand
from opwright.frontend.reach import Reach
from opwright.frontend.steps import call_as_step
from opwright.interop.dynamo import outside_graphs
from opwright.ir import context, numbers, shapes, traced, trees
from opwright.ir.cotangents import like
from opwright.ir.counted import counted_loop
from opwright.ir.differentiate import alias
from opwright.ir.elementwise import cast, fits, is_cast
from opwright.ir.loops import Carry, build_cond, build_loop, build_while, checks_since
from opwright.ir.node import Node, next_serial
from opwright.ir.subgraph import stand_in
from opwright.transforms.function import Attributes, FunctionEntry, Layout, packed, unpacked
from opwright.transforms.op import callable_for
from opwright.transforms.record import hold, holding

_MOST_ENTRIES = 32  # of the functions that loops have been called with outside an op
_MOST_COUNTED = 1 << 26  # steps; a longer fori_loop is a while_loop, which stores no counts and which Ctrl-C can end

# By the identities of some functions: their op, or weak references to them if they have been seen only once.
_ops: dict[tuple[int, ...], Any] = {}
_seen: dict[tuple[int, ...], list[weakref.ref[Any]]] = {}


def _opened(leaf: Any) -> Any:
    """An op's argument that is a list of numbers is a list here too, as it is without the op."""
    return [_opened(item) for item in leaf] if type(leaf) is TracedList else leaf


class _Tree:
    """The arrays in a tree, as nodes. None stands for itself."""

    def __init__(self, op: str, what: str, tree: Any, lists_are_arrays: bool = False) -> None:
        tree = tree if lists_are_arrays else trees.mapped(_opened, tree)
        self._leaves, self._structure = trees.flatten(tree, lists_are_arrays)
        for leaf in self._leaves:
            if leaf is not None and not is_operand(leaf):
                raise TypeError(
                    f"{op}: {what} holds a {type(leaf).__name__}; it can hold only arrays, numbers and None"
                )
        self.nodes = [traced.unboxed(leaf) for leaf in self._leaves if leaf is not None]

    def rebuilt(self, nodes: Sequence[Node]) -> Any:
        given = iter(nodes)
        return trees.unflatten(self._structure, [None if leaf is None else next(given) for leaf in self._leaves])

    def matching(self, op: str, what: str, tree: Any) -> list[Node]:
        """The nodes of a tree that must have the same structure, and arrays of the same shapes."""
        leaves = trees.leaves_like(self._structure, tree, f"{op}: {what}")
        for ours, theirs in zip(self._leaves, leaves, strict=True):
            if (ours is None) != (theirs is None) or not is_operand(theirs) or type(theirs) is list:
                expected = "None" if ours is None else "an array"
                found = (
                    "an array"
                    if isinstance(theirs, Node)
                    else "None"
                    if theirs is None
                    else f"a {type(theirs).__name__}"
                )
                raise TypeError(f"{op}: {what} must have {expected} where it has {found}; give the same structure")
        nodes = [traced.unboxed(leaf) for leaf in leaves if leaf is not None]
        for position, (ours, theirs) in enumerate(zip(self.nodes, nodes, strict=True)):
            if ours.shape != theirs.shape:
                raise TypeError(
                    f"{op}: array {position} of {what} must have the shape {ours.shape}, but it has {theirs.shape}; "
                    "broadcast or reshape one of them"
                )
        return nodes


def _is_weak(node: Node) -> bool:
    return node.number is not None or context.promotion().is_weak(node)


def _strong(node: Node) -> Node:
    """A Python number gets the type that its library would give an array of it."""
    return node if node.number is None else cast(node, context.promotion().common([node]))


def _as_weak_as(model: Node, new: Node) -> Node:
    if model.number is not None and new.dtype in (INT64, FLOAT64, COMPLEX128):
        return numbers.as_unknown(new)
    return context.promotion().with_weakness(new, True) if _is_weak(model) and model.dtype is not BOOL else new


def _as_result(node: Node, *sources: Node) -> Node:
    """JAX's result is weak if all that it may have come from is. Other libraries have no weak arrays."""
    return context.promotion().with_weakness(node, all(map(_is_weak, sources)))


def _last(state: _Tree, carries: Sequence[Carry], finals: Sequence[Node]) -> Any:
    return state.rebuilt([_as_result(y, carry.initial) for y, carry in zip(finals, carries, strict=True)])


def _as_returned(node: Node) -> Node:
    """A traced number has become an array on its way out of the user's function."""
    is_number = is_cast(node) and node.args[0].number is not None and node.args[0].dtype is node.dtype
    return node.args[0] if is_number else node


def _traced_step(op: str, state: _Tree, trace: Callable[[Any], tuple[Any, Any]]) -> tuple[list[Carry], Any]:
    """The carries, and the second thing that `trace` gives. It takes a state, and gives the next one first.

    A number in the first state has no type of its own, and takes the one that a step gives it. So the step may be
    traced again.
    """
    first, checks, promotion = list(state.nodes), len(context.current().checks), context.promotion()
    while True:
        variables = list(map(stand_in, first))
        following, other = trace(state.rebuilt(list(map(_as_weak_as, first, variables))))
        nexts = list(map(_as_returned, state.matching(op, "the carry that a step returns", following)))
        before = list(first)
        for position, (x, y) in enumerate(zip(before, nexts, strict=True)):
            dtype = promotion.common([x, y])
            if _is_weak(x) and not _is_weak(y):
                first[position] = promotion.with_weakness(cast(x, dtype, op), False)
            elif _is_weak(x) and dtype is not x.dtype:
                first[position] = _as_weak_as(x, alias(cast(x, dtype, op)))
        if first == before:
            break
        checks_since(checks)
    for position, (x, y) in enumerate(zip(first, nexts, strict=True)):
        if x.dtype is not y.dtype and not (
            _is_weak(y) and context.promotion().common([x, y]) is x.dtype and fits(y, x.dtype)
        ):
            raise TypeError(
                f"{op}: array {position} of the carry is {x.dtype}, but a step makes it {y.dtype}; "
                "convert one of them with astype"
            )
    return [Carry(variable, x, like(y, x)) for variable, x, y in zip(variables, first, nexts, strict=True)], other


def _scan(step: Callable[..., Any], init: Any, xs: Any, length: Any, reverse: bool) -> Any:
    state, scanned, checks = _Tree("scan", "init", init), _Tree("scan", "xs", xs, True), len(context.current().checks)
    if any(not x.shape for x in scanned.nodes):
        raise ValueError("scan: an array in xs has no axis to go along; close over it, or put it in the carry")
    lengths = [
        *[x.shape[0] for x in scanned.nodes],
        *([] if length is None else [shapes.integer("scan", "length", length)]),
    ]
    if not lengths or any(each != lengths[0] for each in lengths) or lengths[0] < 0:
        found = f"they are {' and '.join(map(str, lengths))}" if lengths else "xs has no array and length is None"
        raise ValueError(f"scan: the first axes of xs, and length if it is given, must be one size, but {found}")
    rows = [stand_in(shapes.constant(0, x.dtype, x.shape[1:])) for x in scanned.nodes]

    def trace(carry: Any) -> tuple[Any, Any]:
        result = call_as_step("scan", step, (carry, scanned.rebuilt(rows)))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the step must return a pair, (carry, y); y may be None")
        return result[0], _Tree("scan", "y", result[1])

    carries, ys = _traced_step("scan", state, trace)
    pairs = list(zip(rows, scanned.nodes, strict=True))
    finals, stacks = build_loop(lengths[0], carries, pairs, list(map(_strong, ys.nodes)), checks_since(checks), reverse)
    return _last(state, carries, finals), ys.rebuilt(list(map(_as_result, stacks, map(_as_returned, ys.nodes))))


def _truth(op: str, what: str, thing: Any) -> Node:
    node = traced.unboxed(thing) if thing is not None and is_operand(thing) and type(thing) is not list else None
    if node is None or node.size != 1 or node.dtype.is_complex:
        found = type(thing).__name__ if node is None else f"{node.dtype} of shape {node.shape}"
        raise TypeError(f"{op}: {what} must be one truth, but it is {found}; use any or all, or ow.where")
    return shapes.reshape(cast(node, BOOL), ())


def _while_loop(condition: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
    op = "while_loop"
    state, checks = _Tree(op, "init", init), context.current().checks

    def holds(nodes: Sequence[Node]) -> Node:
        return _truth(op, "what the condition returns", call_as_step(op, condition, (state.rebuilt(nodes),)))

    count = len(checks)
    carries, _ = _traced_step(op, state, lambda carry: (call_as_step(op, body, (carry,)), None))
    following = holds([carry.next for carry in carries])
    own = checks_since(count)
    going = Carry(stand_in(following), holds([carry.initial for carry in carries]), following)
    return _last(state, carries, build_while([going, *carries], own)[1:])


def _bound(name: str, bound: Any) -> Node:
    node = traced.unboxed(bound) if bound is not None and is_operand(bound) else None
    if node is None or node.shape or not node.dtype.is_integer:
        found = type(bound).__name__ if node is None else f"{node.dtype} of shape {node.shape}"
        raise TypeError(f"fori_loop: {name} must be one integer, but it is {found}")
    return node


def _fori_loop(body: Callable[..., Any], lower: Any, upper: Any, init: Any) -> Any:
    op, first, end = "fori_loop", _bound("lower", lower), _bound("upper", upper)
    state, checks = _Tree(op, "init", init), len(context.current().checks)
    counter = numbers.as_unknown(stand_in(shapes.constant(0, INT64)))
    carries, _ = _traced_step(op, state, lambda carry: (call_as_step(op, body, (counter, carry)), None))
    own = checks_since(checks)
    if first.number is not None and end.number is not None and numbers.are_known([first, end]):
        steps = range(int(numbers.value_of(first)), int(numbers.value_of(end)))
        if len(steps) <= _MOST_COUNTED:
            return _last(state, carries, counted_loop(steps, counter, carries, [], own)[0])
    first, end = cast(first, INT64), cast(end, INT64)
    following = like(cast(counter, INT64) + 1, first)
    counting = [Carry(stand_in(first < end), first < end, following < end), Carry(counter, first, following)]
    return _last(state, carries, build_while([*counting, *carries], own)[2:])


def _cond(if_true: Callable[..., Any], if_false: Callable[..., Any], predicate: Any, operands: Any) -> Any:
    truth, checks = _truth("cond", "the predicate", predicate), len(context.current().checks)
    args = trees.mapped(
        lambda x: traced.unboxed(x) if x is not None and is_operand(x) else x, trees.mapped(_opened, operands)
    )
    since = next_serial()
    first, own = (
        _Tree("cond", "what if_true returns", call_as_step("cond", if_true, args, repeats=False)),
        checks_since(checks),
    )
    second = first.matching("cond", "what if_false returns", call_as_step("cond", if_false, args, repeats=False))
    pairs = [list(map(_as_returned, pair)) for pair in zip(first.nodes, second, strict=True)]
    types = list(map(context.promotion().common, pairs))
    for position, (dtype, pair) in enumerate(zip(types, pairs, strict=True)):
        if any(x.dtype is not dtype and not _is_weak(x) for x in pair):
            raise TypeError(
                f"cond: array {position} is {pair[0].dtype} from if_true but {pair[1].dtype} from if_false; "
                "convert one of them with astype"
            )
    results = [[cast(pair[side], dtype) for pair, dtype in zip(pairs, types, strict=True)] for side in (0, 1)]
    made = build_cond(truth, [(results[0], own), (results[1], checks_since(checks))], since)
    return first.rebuilt([_as_result(y, *pair) for y, pair in zip(made, pairs, strict=True)])


def _built(
    build: Callable[..., Any],
    count: int,
    source: Any,
    nodes: Sequence[Node | None],
    layout: Layout | None,
    attributes: Attributes,
) -> Any:
    """An argument after the first `count` is there only to choose the host."""
    return build(*source.args[0], *packed(nodes, layout)[:count], **dict(attributes))


def _on_host_of_closure(name: str, op: Any, functions: Sequence[Any]) -> Any:
    """A loop whose arguments are all numbers runs where the arrays are that its functions close over."""
    arrays = [x for x in Reach(*functions).comparable() if is_array(x) and not isinstance(x, np.ndarray | np.generic)]
    if not arrays:
        return op
    marker = functools.cache(lambda: interop.host_of(name, arrays[:1]).adopt(name, np.zeros(1, np.float32)))

    def call(*args: Any, **attributes: Any) -> Any:
        return op(*args, *([marker()] if all(map(is_bare, trees.flatten(args)[0])) else []), **attributes)

    return call


class _LoopEntry(FunctionEntry):
    def _unpacked(self, arguments: Sequence[Any]) -> tuple[list[Any], Layout | None]:
        return unpacked(arguments, None, lists_are_arrays=False)

    def forget(self) -> None:
        _ops.clear()  # so that `empty_cache` lets go of what the functions close over
        super().forget()


def _new_op(build: Callable[..., Any], functions: Sequence[Any], count: int, parts: Sequence[Any]) -> Any:
    """Outside an op, a loop is one. It is kept if its functions come again, since it keeps their arrays alive."""
    name, key = build.__name__.lstrip("_"), tuple(map(id, parts))
    entry = _LoopEntry(name, holding(functions), functools.partial(_built, build, count), True, None)
    op = _on_host_of_closure(name, callable_for(entry, hold), functions)
    if key in _seen and all(reference() is not None for reference in _seen.pop(key, ())):
        return remember(_ops, key, op, _MOST_ENTRIES)
    remember(_seen, key, [weakref.ref(part) for part in parts if type(part).__weakrefoffset__], _MOST_ENTRIES)
    entry.trials = 1  # so that the call finds its plan by its graph
    return op


def _run(build: Callable[..., Any], functions: Sequence[Any], *args: Any, **attributes: Any) -> Any:
    parts: list[Any] = [build]
    for function in functions:
        if not callable(function):
            raise TypeError(f"{build.__name__.lstrip('_')}: it needs a function where it got {type(function).__name__}")
        parts += (function.__self__, function.__func__) if type(function) is MethodType else (function,)
    if context.is_tracing():
        return traced.boxed(build(*functions, *args, **attributes))
    return (_ops.get(tuple(map(id, parts))) or _new_op(build, functions, len(args), parts))(*args, **attributes)


@outside_graphs
def scan(step: Callable[..., Any], init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> Any:
    """The last carry and the stacked ys of `carry, y = step(carry, x)`, for each x along the first axis of xs.

    The carry, xs and y are arrays, or trees of them. With `reverse`, it goes from the last x to the first, and each y
    still has the place of its x.
    """
    if isinstance(xs, list | tuple | dict) and not context.is_tracing():
        leaves, structure = trees.flatten(xs, lists_are_arrays=True)
        xs = trees.unflatten(structure, [np.asarray(leaf) if type(leaf) is list else leaf for leaf in leaves])
    return _run(_scan, [step], init, xs, length=length, reverse=bool(reverse))


@outside_graphs
def while_loop(condition: Callable[..., Any], body: Callable[..., Any], init: Any) -> Any:
    """The state after `while condition(state): state = body(state)`."""
    return _run(_while_loop, [condition, body], init)


@outside_graphs
def fori_loop(lower: Any, upper: Any, body: Callable[..., Any], init: Any) -> Any:
    """The state after `for i in range(lower, upper): state = body(i, state)`. The bounds may be run-time values."""
    return _run(_fori_loop, [body], lower, upper, init)


@outside_graphs
def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`. The other side adds exactly 0 to a gradient."""
    return _run(_cond, [if_true, if_false], predicate, operands)
