"""Moves work that is not on a loop's recurrence out of the loop, where it is done for all steps at once.

What depends only on the scanned rows goes before the loop. What only leads to a stack or to a total goes after it, and
reads stacks of the values that it needs. So a recurrent network's input weights take one large product, and so do the
gradients of all its weights.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from opwright.compiler.recurrences import Fit, best_fit
from opwright.compiler.scans import MOST_WRITTEN_OUT
from opwright.compiler.target import Target
from opwright.dtypes import BOOL
from opwright.ir import shapes
from opwright.ir.batching import Batch
from opwright.ir.cotangents import gathered, like
from opwright.ir.kinds import Compound, Constant, External, Item, Map, Product, Reduce, Reshape, Scatter, State, View
from opwright.ir.kinds.loop import Carry, Course, Loop, Step
from opwright.ir.kinds.view import batched_picks
from opwright.ir.node import Node, walk
from opwright.ir.rewrite import substitute
from opwright.ir.simplify import simplified_since
from opwright.symbolic.size import maximum

_MOST_BYTES = 64 << 20  # that moving some work may add, unless the loop's own rows are as large
_SMALL_STEP = 2048  # elements in a step's largest value; up to here, starting its kernels takes much of its time
_COSTLY = 8  # instructions; a dearer op gains more from vector lanes than storing its operands costs
_MUCH_LARGER = 4  # times
_ADDING = ("add", "subtract", "bitwise_or", "logical_or")


class _Total(NamedTuple):
    """A carry that the steps only add to. Each link of the chain takes the one before it, or the carry."""

    chain: list[Node]
    terms: list[Node]  # all else that the links read


def _total(carry: Carry, users: dict[Node, list[Node | None]]) -> _Total | None:
    chain: list[Node] = []
    terms: list[Node] = []
    node = carry.variable
    while node is not carry.next:
        link = users[node][0] if len(users[node]) == 1 else None
        if link is None or (link.shape, link.dtype) != (node.shape, node.dtype):
            return None
        name = link.record.name.removeprefix("complex_") if type(link) is Map else ""
        is_sum = type(link) is Scatter and link.combine == "sum" and link.dtype is not BOOL
        adds = name in _ADDING and ("_or" in name) == (link.dtype is BOOL)
        if not (adds or is_sum) or (link.args[0] is not node and (is_sum or name == "subtract")):
            return None
        chain.append(link)
        terms += [arg for arg in link.args if arg is not node]
        node = link
    return _Total(chain, terms) if chain and users[node] == [None] else None


def _nbytes(nodes: Iterable[Node]) -> int:
    return sum([node.size * node.dtype.itemsize for node in nodes])


def _is_heavy(node: Node) -> bool:
    """Whether it cannot be written out inside another nest."""
    return isinstance(node, Product | Item) or (type(node) is State and node.reduction.count > MOST_WRITTEN_OUT)


def _can_batch(node: Node) -> bool:
    """An external function sees one step at a time, and a branch or an open-ended loop would lose its short cut."""
    if type(node) is Loop:
        return node.course.length is not None and all(map(_can_batch, walk(node.body.outputs)))
    return not isinstance(node, External | Compound)


class _Fission:
    def __init__(self, length: int, step: Step, target: Target, since: int) -> None:
        self._length, self._step, self._since, self._target = length, step, since, target
        self._inside: dict[Node, None] = dict.fromkeys(step.variables)
        self._on_carry = {carry.variable for carry in step.carries}
        users: dict[Node, list[Node | None]] = {variable: [] for variable in step.variables}
        for node in walk(step.outputs, since=since):
            if any(arg in self._inside for arg in node.args):
                self._inside[node], users[node] = None, []
            if not self._on_carry.isdisjoint(node.args):
                self._on_carry.add(node)
            for arg in node.args:
                users.get(arg, []).append(node)
        for node in step.outputs:
            users.get(node, []).append(None)
        self._totals = {k: total for k, carry in enumerate(step.carries) if (total := _total(carry, users))}
        self._recurrent = [k for k, carry in enumerate(step.carries) if users[carry.variable] and k not in self._totals]
        nexts = [step.carries[k].next for k in self._recurrent]
        self._core = self._on_carry.intersection(self._within(nexts)) | {
            step.carries[k].variable for k in self._recurrent
        }
        # Only the parts of a reduction or of an inner loop are arrays that can be stacked.
        self._core |= {node for node in self._inside if type(node) in (State, Item) and node.args[0] in self._core}
        # What is far larger than the carries is better computed again than stacked.
        most = _MUCH_LARGER * max([step.carries[k].variable.size for k in self._recurrent], default=0)
        self._core -= {node for node in self._core if type(node) in (Map, View) and node.size > most}
        self._is_small = max([node.size for node in self._inside], default=0) <= _SMALL_STEP
        self._budget = maximum(
            _MOST_BYTES // length, 2 * _nbytes([*step.variables[len(step.carries) :], *step.stacked])
        )
        self._batch = Batch(length, since)
        for variable, whole in step.scanned:
            self._batch.adopted(variable, whole)
        self._hoisted: set[Node] = set()

    def _within(self, roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
        found = walk(roots, lambda node: node.args if node in self._inside and node not in ends else (), self._since)
        return [node for node in found if node in self._inside]

    def _hoist(self, wanted: Iterable[Node]) -> None:
        """Only those of them that the loop still reads get stored. What lies between may be far larger."""
        movable: set[Node] = set()
        for node in reversed([node for node in wanted if node not in self._on_carry and node.args]):
            chain = [] if node in movable else self._within([node])
            stored = {node, *[each for each in chain if isinstance(each, Product | Scatter | Item)]}
            if all(map(_can_batch, chain)) and _nbytes(stored) <= self._budget:
                movable.update(chain)
                self._hoisted.add(node)

    def _reduced_step(self, carries: Sequence[Carry], stacked: Sequence[Node]) -> Step:
        """The step for these outputs, which scans what has been hoisted."""
        ends = self._hoisted
        read = self._within([*[carry.next for carry in carries], *stacked], ends)
        rows = [node for node in read if node not in self._on_carry and (node in ends or not node.args)]
        return Step(carries, [(row, self._batch.of(row)) for row in rows], stacked)

    def _is_worth_hoisting(self, node: Node, is_in_kernel: bool) -> bool:
        """For a small step. Without lanes it should do no costly work, and with a launch for each nest hardly any."""
        if type(node) not in (Map, View, Scatter, State):
            return False
        if is_in_kernel:
            return node.cost() >= _COSTLY
        rows = [x.size for x in self._within([node]) if not x.args]
        return node.is_stored or type(node) is State or node.cost() >= (1 if node.size <= max(rows) else _COSTLY)

    def _roots(self, k: int) -> list[Node]:
        """What has to be known of every step, if the output at this position is computed after the loop."""
        return self._totals[k].terms if k in self._totals else [self._step.outputs[k]]

    def _gains_by_sinking(self, k: int, fit: Fit | None, stacked: set[Node]) -> bool:
        """`stacked` has what the loop stacks anyway."""
        roots = self._roots(k)
        found = self._within(roots, self._core)
        needed, work = self._core.intersection(found), [node for node in found if node not in self._core]
        costs = [node.cost() for node in work if node in self._on_carry]
        is_in_the_way = fit is not None and not fit.takes[k]
        if k < len(self._step.carries) and k not in self._totals and needed and not is_in_the_way:
            return False  # a last value is better kept than picked from a stack
        summed = {node for root in roots for node in _summed_whole(root)} if k in self._totals else set()
        stored = [node for node in work if node.is_stored and node.args and type(node) is not Reduce]
        if not all(map(_can_batch, work)) or _nbytes({*needed - stacked, *stored} - summed) > self._budget:
            return False
        if not needed or is_in_the_way or any(type(node) is Product for node in work):
            return True
        if fit:
            return not fit.lanes and max(costs, default=0) >= _COSTLY
        is_free = needed <= stacked and k in self._totals and self._length * _nbytes(needed) <= _MOST_BYTES
        return is_free or (self._is_small and (any(costs) or _nbytes(roots) > _MUCH_LARGER * _nbytes(needed)))

    def _plan(self) -> list[int]:
        """Chooses what is hoisted, and gives the positions of the outputs that are computed after the loop."""
        step = self._step
        self._hoist(filter(_is_heavy, self._inside))
        may_fit = self._target.has_recurrences and self._recurrent
        fit = best_fit(self._reduced_step(step.carries, step.stacked), self._recurrent) if may_fit else None
        if not fit.lanes if fit else self._is_small:
            self._hoist([x for x in self._inside if x not in self._on_carry and self._is_worth_hoisting(x, bool(fit))])
        sunk: list[int] = []
        stacked = set(step.stacked)
        for _ in range(2):  # what is stacked for one output may make another free
            for k in range(len(step.outputs)):
                if k not in self._recurrent and k not in sunk and self._gains_by_sinking(k, fit, stacked):
                    sunk.append(k)
                    stacked.update(self._core.intersection(self._within(self._roots(k), self._core)))
        return sunk

    def results(self, reverse: bool) -> list[Node]:
        step, carried, sunk = self._step, len(self._step.carries), self._plan()
        roots = [root for k in sunk for root in self._roots(k)]
        needed = [node for node in self._within(roots, self._core) if node in self._core]
        kept = [k for k in range(carried) if k not in sunk]
        stacked = list(
            dict.fromkeys([*[y for k, y in enumerate(step.outputs) if k >= carried and k not in sunk], *needed])
        )
        rest = self._reduced_step([step.carries[k] for k in kept], stacked)
        made = Course(self._length, reverse).run(rest) if rest.outputs else []
        finals, stacks = dict(zip(kept, made, strict=False)), dict(zip(stacked, made[len(kept) :], strict=True))
        for node in needed:
            self._batch.adopted(node, stacks[node])
        for k in sunk:
            if k in self._totals:
                finals[k] = self._added_up(step.carries[k], self._totals[k])
            elif k < carried:
                finals[k] = shapes.row(self._batch.of(step.outputs[k]), 0 if reverse else self._length - 1)
        return [
            *[finals[k] for k in range(carried)],
            *[stacks[y] if y in stacks else self._batch.of(y) for y in step.stacked],
        ]

    def _added_up(self, carry: Carry, total: _Total) -> Node:
        result, before = carry.initial, carry.variable
        for link in total.chain:
            if type(link) is Scatter:
                result = self._scattered(result, link)
            else:
                result = link.with_args(tuple([result if arg is before else self._sum(arg) for arg in link.args]))
            before = link
        return result

    def _scattered(self, base: Node, link: Scatter) -> Node:
        if not any(map(self._batch.varies, link.indices)):
            return link.with_args((base, self._sum(link.updates), *link.indices))
        indices = [self._batch.aligned(index, link.updates.ndim) for index in link.indices]
        return shapes.scatter(base, self._batch.of(link.updates), batched_picks(link.picks), "sum", indices)

    def _sum(self, term: Node) -> Node:
        """Over all steps. For a product, the steps are one more inner axis."""
        batch = self._batch
        if term in self._inside and term not in self._core and _summed_whole(term):
            if type(term) is Product and all(map(batch.varies, term.args[:2])):
                product = batch.of(term)
                assert isinstance(product, Product)
                sides = product.sides._replace(inner=(0, *product.sides.inner))
                return shapes.row(Product(product.args, sides), 0)
            if type(term) is Scatter:
                return self._scattered(term.base, term)
            if type(term) is not Product:
                return term.with_args(tuple(map(self._sum, term.args)))
        return like(shapes.row(gathered(batch.of(term), [0]), 0), term)


def _summed_whole(term: Node) -> list[Node]:
    """The products and scatters that a term is a rearranged sum of. Their sum over the steps needs no stack."""
    if type(term) is Scatter:
        is_alone = type(term.base) is Constant and term.base.value == 0 and not term.base.is_blank
        return [term] if is_alone and term.combine in ("sum", "place") and term.dtype is not BOOL else []
    if (type(term) in (View, Reshape) and len(term.args) == 1) or (type(term) is Map and term.record.name == "add"):
        return [node for arg in term.args for node in _summed_whole(arg)]
    return [term] if type(term) is Product else []


def _without_idle(step: Step, since: int) -> tuple[Step, dict[int, Node]]:
    """A carry that never changes is an invariant. They are given by position, with their values."""
    idle = {k: carry.initial for k, carry in enumerate(step.carries) if carry.next is carry.variable and k}
    if not idle:
        return step, {}
    known = {step.carries[k].variable: value for k, value in idle.items()}
    outputs = simplified_since(substitute(step.outputs, known), since)
    carries = [
        carry._replace(next=y) for k, (carry, y) in enumerate(zip(step.carries, outputs, strict=False)) if k not in idle
    ]
    return Step(carries, step.scanned, outputs[len(step.carries) :]), idle


def split(course: Course, step: Step, target: Target, since: int) -> list[Node]:
    """The loop's results. The step has been simplified, and its nodes were made after `since`."""
    step, idle = _without_idle(step, since)
    if course.length is None or course.steps_in_all:  # chunks are there to keep stacks short
        results = course.run(step)
    else:
        results = _Fission(course.length, step, target, since).results(course.reverse)
    for position, value in idle.items():
        results.insert(position, value)
    return results
