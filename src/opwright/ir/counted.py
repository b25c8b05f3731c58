"""Makes a loop of a step that has a counter. What the counter only selects is taken out of the step first."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence

from opwright.dtypes import BOOL, INT64
from opwright.ir import aliasing, shapes
from opwright.ir.affine import Affine, affine, coordinates, route
from opwright.ir.body import Body
from opwright.ir.context import Check
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Constant, Map, Reshape, View
from opwright.ir.loops import Carry, build_while
from opwright.ir.node import Node, Shape
from opwright.ir.sliding import Sliding, sliding
from opwright.ir.subgraph import stand_in
from opwright.symbolic.tables import table


def counted_loop(
    steps: range,
    counter: Node,
    carries: Sequence[Carry],
    stacked: Sequence[Node],
    checks: Sequence[Check] = (),
    scanned: Sequence[tuple[Node, Node]] = (),
    length: int | None = None,
) -> tuple[list[Node], list[Node]]:
    """As `build_loop`, for a step in which `counter`, a scalar of int64, is each of `steps` in turn.

    `length` is the number of the steps, if that is a symbolic size.
    """
    body = Body(len(steps) if length is None else length, counter, carries, stacked, checks, scanned)
    body.rewrite(lambda node, args: args[0] if type(node) is Reshape and _is_alias(node) else None)
    finals = _count_from_zero(body, counter, steps)
    windows: dict[int, Sliding] = {}
    if steps:
        body.rewrite(lambda node, args: _unchecked(body, node, args))
        body.checks = [check for check in body.checks if type(check.bad) is not Constant or check.bad.value]
        body.rewrite(lambda node, args: _merged(body, node, args))
        windows = {key: found for key in list(body.carries) if (found := sliding(body, key))}
        _scan_reads(body)
    carried, stacks = body.build()
    finals |= carried | {key: window.result(carried, stacks) for key, window in windows.items()}
    return [finals[key] for key in range(len(carries))], [stacks[key] for key in range(len(stacked))]


def counted_while(count: Node, counter: Node, carries: Sequence[Carry], checks: Sequence[Check] = ()) -> list[Node]:
    """The last carries of a loop whose counter goes from 0 up to a number that is known only at run time."""
    first, following = shapes.constant(0, INT64), cast(counter, INT64) + 1
    going = Carry(stand_in(first < count), first < count, following < count)
    return build_while([going, Carry(counter, first, following), *carries], checks)[2:]


def _is_alias(node: Reshape) -> bool:
    return shapes.are_equal(node.shape, node.source.shape)


def _count_from_zero(body: Body, counter: Node, steps: range) -> dict[int, Node]:
    """The counter, and each carry that only goes up by a constant, become multiples of the step's position.

    It gives the final values of those carries.
    """
    forms, finals = {counter: Affine(steps.start).plus(Affine(0, {body.position: 1}), steps.step)}, {}
    for key, (variable, initial, following) in list(body.carries.items()):
        change, start = affine(following), affine(cast(initial, initial.dtype))
        if not variable.shape and change and start and change.terms == {variable: 1}:
            forms[variable] = start.plus(Affine(0, {body.position: 1}), change.constant)
            finals[key] = start.plus(Affine(change.constant), body.length).node()
            del body.carries[key]
    body.replace({variable: form.node() for variable, form in forms.items()})
    return finals


def _unchecked(body: Body, node: Node, args: tuple[Node, ...]) -> Node | None:
    """Drops what `ops/indices.py` does to an index at run time, if the index is in range in every step."""
    if type(node) is not Map or node.record.name not in ("position", "is_bad_index") or type(args[1]) is not Constant:
        return None
    index, extent = affine(args[0]), args[1].value
    low, high = (index and body.span(index, node.shape)) or (-1, 0)
    if not (0 <= low <= high < extent or -extent <= low <= high < 0):
        return None
    if node.dtype is BOOL:
        return shapes.constant(False, BOOL, node.shape)
    return args[0] + extent if low < 0 else args[0]


def _merged(body: Body, node: Node, args: tuple[Node, ...]) -> Node | None:
    """Makes `a[i][j]` one view, so that each access shows where in the whole array it goes."""
    if type(node) is View and type(args[0]) is View and node.source in body.varying:
        steps = aliasing.joined([args[0]], [node.with_args(args)])
        return steps[0] if len(steps) == 1 and isinstance(steps[0], Node) else None
    return None


def _for_all_steps(place: Affine | Node, body: Body, shape: Shape) -> Affine | Node | None:
    """A coordinate with the steps along a new first axis. None if it is unknown, or if the steps' windows overlap."""
    if isinstance(place, Node):
        return None if place in body.varying else place
    stride, rest = place.terms.get(body.position, 0), place.without(body.position)
    low, high = rest.span(shape)
    if not body.varying.isdisjoint(rest.terms) or 0 < abs(stride) <= high - low:
        return None
    return rest.plus(Affine(0, {}, {-1 - len(shape): 1}), stride)


def _scan_reads(body: Body) -> None:
    """`x[t]` of an array that is the same in every step becomes a row of a strided view of it."""
    found: MutableMapping[tuple[object, ...], Node] = table()

    def scanned(node: Node, args: tuple[Node, ...]) -> Node | None:
        if type(node) is not View or node.source in body.varying or not node.size:
            return None
        given = coordinates(node)
        places = [place for each in given if (place := _for_all_steps(each, body, node.shape)) is not None]
        if len(places) < len(given):
            return None
        spelled = [p if isinstance(p, Node) else (p.constant, *p.terms.items(), *p.axes.items()) for p in places]
        key, shape = (node.source, node.shape, *spelled), (body.length, *node.shape)
        if key not in found:
            picks, indices = route(places, shape)
            found[key] = body.scan(node, shapes.view(node.source, picks, shape, indices))
        return found[key]

    body.rewrite(scanned)
