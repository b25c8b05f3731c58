"""Moves work that is not on a loop's recurrence out of the loop, where it is done for all steps at once.

What depends only on the scanned rows goes before the loop. What only leads to a stack or to a total goes after it, and
reads stacks of the values that it needs. So a recurrent network's input weights take one large product, and so do the
gradients of all its weights.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from opwright.compiler import recurrences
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
    return isinstance(node, Product | Item) or (type(node) is Reduce and node.count > MOST_WRITTEN_OUT)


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
        self._is_small = max([node.size for node in self._inside], default=0) <= _SMALL_STEP
        self._budget = max(_MOST_BYTES // length, 2 * _nbytes([*step.variables[len(step.carries) :], *step.stacked]))
        self._batch = Batch(length, since)
        for variable, whole in step.scanned:
            self._batch.adopted(variable, whole)
        self._hoisted: set[Node] = set()

    def _within(self, roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
        found = walk(roots, lambda node: node.args if node in self._inside and node not in ends else (), self._since)
        return [node for node in found if node in self._inside]

    def _can_move(self, nodes: Sequence[Node], stored: Iterable[Node]) -> bool:
        kept = {*stored, *[node for node in nodes if isinstance(node, Product | Scatter | Item)]}
        return all(map(_can_batch, nodes)) and _nbytes(kept) <= self._budget

    def _hoist(self, wanted: Iterable[Node]) -> None:
        """Later nodes come first, so that only the end of a chain has to be stored."""
        for node in reversed([node for node in wanted if node not in self._on_carry and node.args]):
            if node not in self._hoisted and self._can_move(chain := self._within([node]), [node]):
                self._hoisted.update(chain)

    def _reduced_step(self, carries: Sequence[Carry], stacked: Sequence[Node]) -> Step:
        """The step for these outputs, which scans what has been hoisted."""
        ends = {node for node in self._hoisted if type(node) is not Reduce and not isinstance(node, Compound)}
        read = self._within([*[carry.next for carry in carries], *stacked], ends)
        rows = [node for node in read if node not in self._on_carry and (node in ends or not node.args)]
        return Step(carries, [(row, self._batch.of(row)) for row in rows], stacked)

    def _plan(self) -> list[int]:
        """Chooses what is hoisted, and gives the positions of the outputs that are computed after the loop."""
        step, carried = self._step, len(self._step.carries)
        after_heavy = [node for node in self._inside if _is_heavy(node) or any(map(_is_heavy, node.args))]
        self._hoist(
            [
                node
                for node in after_heavy
                if type(node) is not Reduce
                and not isinstance(node, Compound)
                and (_is_heavy(node) or type(node.args[0]) is Reduce)
            ]
        )
        others = [k for k in range(len(step.outputs)) if k not in self._recurrent]
        may_fit = self._target.has_recurrences and self._recurrent
        fit = recurrences.best_fit(self._reduced_step(step.carries, step.stacked), self._recurrent) if may_fit else None
        is_scalar = fit is not None and not fit.lanes
        if is_scalar or (fit is None and self._is_small):
            least = _COSTLY if is_scalar else 1
            self._hoist([node for node in self._inside if type(node) in (Map, View, Scatter) and node.cost() >= least])
        sunk = []
        for k in others:
            roots = self._totals[k].terms if k in self._totals else [step.outputs[k]]
            found = self._within(roots, self._core)
            needed, work = [x for x in found if x in self._core], [x for x in found if x not in self._core]
            later = [node for node in work if node in self._on_carry]
            gains = not needed or any(type(node) is Product for node in work)
            if fit is None:
                gains |= self._is_small and any(node.cost() for node in later)
                gains |= k in self._totals and _nbytes(roots) > _MUCH_LARGER * _nbytes(needed) and self._is_small
            else:
                gains |= not fit.takes[k] or (is_scalar and any(node.cost() >= _COSTLY for node in later))
            # The last value of a carry is better kept in the loop than picked from a stack that is made for it.
            is_last_value = k < carried and k not in self._totals
            if is_last_value and needed and (fit is None or fit.takes[k]):
                continue
            summed = {id(node) for root in roots for node in _summed_whole(root)} if k in self._totals else set()
            stored = [
                *set(needed).difference(step.stacked),
                *[x for x in work if id(x) not in summed and x.is_stored and type(x) is not Reduce and x.args],
            ]
            if gains and all(map(_can_batch, work)) and _nbytes(set(stored)) <= self._budget:
                sunk.append(k)
        return sunk

    def results(self, reverse: bool) -> list[Node]:
        step, carried, sunk = self._step, len(self._step.carries), self._plan()
        roots = [root for k in sunk for root in (self._totals[k].terms if k in self._totals else [step.outputs[k]])]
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
    if course.length is None:
        results = course.run(step)
    else:
        results = _Fission(course.length, step, target, since).results(course.reverse)
    for position, value in idle.items():
        results.insert(position, value)
    return results
