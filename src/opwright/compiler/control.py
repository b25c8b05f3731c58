"""Tidies loops and branches: equal loops merge, what nothing reads is dropped, and cheap branches become `where`."""

from __future__ import annotations

from collections.abc import Collection, Hashable, MutableMapping, Sequence

from opwright.compiler.fission import split
from opwright.compiler.target import Target
from opwright.ir import context, shapes
from opwright.ir.cotangents import like
from opwright.ir.differentiate import alias
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Compound, Constant, External, Item, Product, View
from opwright.ir.kinds.compound import value_sources
from opwright.ir.kinds.cond import Cond, either
from opwright.ir.kinds.external import has_effects
from opwright.ir.kinds.loop import Carry, Loop, Step
from opwright.ir.loop_gradients import in_chunks
from opwright.ir.node import OPS, Node, next_serial, walk
from opwright.ir.rewrite import substitute
from opwright.ir.simplify import simplified_since
from opwright.ir.subgraph import Subgraph, stand_in
from opwright.symbolic.tables import table

_CHEAP_SIDES = 20_000  # instructions for all elements, which take about as long as choosing between two plans
_MOST_UNROLLED = 128  # nodes in all steps together


def tidied(roots: list[Node], target: Target) -> list[Node]:
    with context.building():
        return _tidied(roots, target, 0)


def _with_chunks_shared(roots: list[Node], since: int) -> list[Node]:
    """If a gradient has cut a loop into chunks, the loop itself is cut alike, so that the two can merge."""
    items = [node for node in walk(roots, since=since) if type(node) is Item and type(node.compound) is Loop]
    loops = dict.fromkeys([item.compound for item in items if isinstance(item.compound, Loop)])
    chunked = {
        (each.course.steps_in_all, inner.body)
        for each in loops
        if each.course.steps_in_all
        for inner in walk(each.body.outputs)
        if type(inner) is Loop
    }
    if not chunked:
        return roots
    cut = {
        each: in_chunks(each, list(map(alias, each.args)), each.course.length or 0)
        for each in loops
        if (each.course.length, each.body) in chunked
    }
    replaced: dict[Node, Node] = {item: cut[item.compound][item.position] for item in items if item.compound in cut}
    return simplified_since(substitute(roots, replaced), since) if cut else roots


def _family(node: Node) -> Hashable:
    """Equal for loops that differ only in what they stack, as a loop does from the copy that saves its carries."""
    if type(node) is not Loop:
        return node
    return node.args, node.course, node.scanned, Subgraph(node.body.inputs, node.body.outputs[: node.carried])


def _tidied(roots: Sequence[Node], target: Target, since: int) -> list[Node]:
    """Nodes from before `since` lie outside the loop or the branch that the roots are in."""
    roots = _with_chunks_shared(simplified_since(roots, since), since)
    families: MutableMapping[Hashable, list[Item]] = table()
    for node in walk(roots, value_sources, since):
        if type(node) is Item and type(node.compound) in (Loop, Cond):
            families.setdefault(_family(node.compound), []).append(node)
    if not families:
        return roots
    # A family is made anew at its first item, so what any of its items reads must have been made by then.
    read: dict[Node, tuple[Node, ...]] = {}
    for items in families.values():
        read.update(dict.fromkeys(items, tuple({arg: None for item in items for arg in value_sources(item)})))
    order = walk(roots, lambda node: read[node] if node in read else value_sources(node), since)
    new: dict[Node, Node] = {}

    def moved(node: Node) -> Node:
        """An argument that no result needs has not been visited, and will not be read."""
        if node not in new and isinstance(node, Compound) and node.serial >= since:
            new[node] = node.with_args(tuple(map(moved, node.args)))
        return new.get(node, node)

    for node in order:
        if node in new:
            continue
        if type(node) is not Item or type(compound := node.compound) not in (Loop, Cond):
            new[node] = node.with_args(tuple(map(moved, node.args))) if node.args and node.size else node
            continue
        items, args = families[_family(compound)], list(map(moved, compound.args))
        results = _cond(compound, args, items, target) if type(compound) is Cond else _loop(args, items, target)
        new.update(zip(items, results, strict=True))
    return simplified_since(list(map(moved, roots)), since)


def _cond(cond: Cond, args: Sequence[Node], items: Sequence[Item], target: Target) -> list[Node]:
    predicate, since, sides = args[0], next_serial(), []
    for side in cond.sides:
        results = Subgraph(side.inputs, [side.outputs[item.position] for item in items]).copied(args[1:])
        sides.append(_tidied(results, target, since))
    if type(predicate) is Constant:
        return sides[not predicate.value]
    inside = walk([*sides[0], *sides[1]], since=since)
    is_cheap = sum([node.size * (1 + node.cost()) for node in inside]) <= _CHEAP_SIDES
    if is_cheap and not any(isinstance(node, Compound | External | Product) for node in inside):
        return [like(OPS["where"](predicate, first, second), first) for first, second in zip(*sides, strict=True)]
    return either(predicate, sides[0], sides[1], since)


def _loop(args: Sequence[Node], items: Sequence[Item], target: Target) -> list[Node]:
    """The items belong to loops of one family."""
    loops = [item.compound for item in items if isinstance(item.compound, Loop)]
    loop, since = loops[0], next_serial()
    carried, bits = loop.carried, 0
    for each, item in zip(loops, items, strict=True):
        bits |= each.reach(value_sources)[item.position]
    kept = [k for k in range(carried) if bits >> k & 1 or any(item.position == k for item in items)]
    # A first value that no step reads has not been tidied, and may come from a carry that an outer loop has dropped.
    args = [x if k >= carried or bits >> k & 1 else shapes.zeros_like(x) for k, x in enumerate(args)]
    # A value of a half type stays unrounded from step to step, as it would if the steps were written out.
    variables = [stand_in(_widened(x)) for x in args[:carried]]
    rows = [_row_variable(x) for x in args[carried : loop.varying]]
    inputs = [*map(cast, variables, [x.dtype for x in args]), *rows, *args[loop.varying :]]
    applied = {each: each.body.applied(inputs) for each in dict.fromkeys(loops)}
    stacking = [(each, item) for each, item in zip(loops, items, strict=True) if item.position >= carried]
    outputs = [*[applied[loop][k] for k in kept], *[applied[each][item.position] for each, item in stacking]]
    outputs = _tidied(list(map(_widened, outputs)), target, since)
    carries = [Carry(variables[k], _widened(args[k]), y) for k, y in zip(kept, outputs, strict=False)]
    inside = walk(outputs, since=since)
    read = {node for node in inside if not node.args}  # the array of any other row has not been tidied
    scanned = [(row, whole) for row, whole in zip(rows, args[carried : loop.varying], strict=True) if row in read]
    step = Step(carries, scanned, outputs[len(kept) :])
    length = loop.course.length
    inner = [node for node in inside if isinstance(node, Compound)]
    may_unroll = not inner and not has_effects(*inside)  # only a loop keeps the steps' effects in their order
    if target.destination.is_lazy:  # a task will run it, and that is planned for the CPU
        results = loop.course.run(step)
    elif length is not None and (length == 1 or (length * len(inside) <= _MOST_UNROLLED and may_unroll)):
        results = _unrolled(step, length, loop.course.reverse)
    else:
        results = split(loop.course, step, target, since)
        if inner and sum([type(node) is Loop for node in walk(results, since=since)]) > 1:
            results = _tidied(results, target, since)  # an inner loop has come out, with the steps as a further axis
    stacks = iter(results[len(kept) :])
    found = [results[kept.index(item.position)] if item.position < carried else next(stacks) for item in items]
    return [cast(y, item.dtype) for y, item in zip(found, items, strict=True)]


def _widened(x: Node) -> Node:
    return cast(x, x.dtype.working)


def _row_variable(whole: Node) -> Node:
    """If all rows are the same, as those of a sum's cotangent are, it is simply the first."""
    is_repeated = type(whole) is View and not whole.indices and all(pick.axis != 0 for pick in whole.picks)
    first = shapes.row(whole, 0)
    return first if is_repeated or type(whole) is Constant else stand_in(first)


def _unrolled(step: Step, length: int, reverse: bool) -> list[Node]:
    state, stacks = [carry.initial for carry in step.carries], {}
    for number in range(length)[:: -1 if reverse else 1]:
        given = [*state, *[shapes.row(whole, number) for _, whole in step.scanned]]
        outputs = substitute(step.outputs, dict(zip(step.variables, given, strict=True)))
        state, stacks[number] = outputs[: len(state)], outputs[len(state) :]
    columns: Collection[tuple[Node, ...]] = list(zip(*[stacks[number] for number in range(length)], strict=True))
    return [*state, *[OPS["stack"](list(column)) for column in columns]]
