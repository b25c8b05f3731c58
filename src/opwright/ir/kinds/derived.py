"""A value whose derivative comes from a rule, and not from how the value is computed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opwright.ir import shapes
from opwright.ir.cotangents import Cotangent, Totals, like
from opwright.ir.differentiate import alias, is_elementwise, pull
from opwright.ir.node import OPS, Node, Tangents
from opwright.ir.sizes import Span

if TYPE_CHECKING:
    from opwright.ir.batching import Batch


@dataclass(eq=False, repr=False)
class Rule:
    """A derivative. If only one direction is given, it is transposed for the other.

    Each function is given the node, and reads no array but that node, its operands and what it has saved. So the rule
    still holds when a transform gives the node other arguments.
    """

    jvp: Callable[[Derived, Tangents], Node | None] | None = None  # given the operands' tangents
    vjp: Callable[[Derived, Node], Tangents] | None = None  # given the result's cotangent
    only_moves: bool = False  # whether `vjp` only copies elements, and so can carry a mask too
    masked_vjp: Callable[[Derived, Cotangent], Sequence[Cotangent]] | None = None  # for a cotangent that has a mask
    # For an op with several results, made one after the other: all of them, and `vjp` for all their cotangents at once.
    # Only a `Closure` can have this. A result is None if a transform has dropped it.
    together: tuple[Sequence[Derived | None], Callable[[Tangents], Tangents]] | None = None


class Closure(Rule):
    """A rule that may read any node, as a user's code may. `ir/rewrite.py` redirects what it reads."""


class Derived(Node):
    """`value`, as a function of `operands` whose derivative is `rule`. The rule may also read the nodes in `saved`."""

    __slots__ = ("operands", "rule", "saved")
    kind = "derived"

    def __init__(self, value: Node, operands: Sequence[Node], rule: Rule, saved: Sequence[Node] = ()) -> None:
        Node.__init__(self, value.shape, value.dtype, (value, *operands, *saved))
        self.operands, self.rule, self.saved = tuple(operands), rule, tuple(saved)

    @property
    def value(self) -> Node:
        return self.args[0]

    @property
    def label(self) -> Hashable:
        return self.rule

    def with_args(self, args: tuple[Node, ...], rule: Rule | None = None) -> Derived:
        end = 1 + len(self.operands)
        return Derived(args[0], args[1:end], rule or self.rule, args[end:])

    def faults(self) -> Iterator[str]:
        if self.operands and not (self.rule.jvp or self.rule.vjp):
            yield "its rule has neither direction"
        if self.rule.together and not (isinstance(self.rule, Closure) and self in self.rule.together[0]):
            yield "only a closure that lists it can take its cotangent together with others"

    def computed_from(self) -> Sequence[Node]:
        return self.args[:1]

    def differentiable_args(self) -> Sequence[Node]:
        return self.operands

    def spans(self, known: Mapping[Node, Iterable[Span]]) -> Iterable[Span]:
        return known[self.value]

    def tangent(self, tangents: Tangents) -> Node | None:
        if self.rule.jvp:
            return self.rule.jvp(self, tangents)
        assert self.rule.vjp is not None
        probe = shapes.zeros_like(self)  # the rule is linear in it, so its value never matters
        pairs = zip(self.rule.vjp(self, probe), tangents, strict=True)
        found = pull([(share, Cotangent(t)) for share, t in pairs if share is not None and t is not None], [probe])[0]
        return found.value if found else None

    def transpose(self, ct: Cotangent, totals: Totals) -> None:
        if self.rule.masked_vjp and ct.mask is not None:
            shares: Sequence[Cotangent | None] = self.rule.masked_vjp(self, ct)
        elif self.rule.together:
            shares = self._joint_shares(ct, totals)
        elif self.rule.vjp:
            shares = self._shares(ct, totals)
        else:
            shares = self._transposed_jvp(ct, totals)
        for operand, share in zip(self.operands, shares, strict=True):
            if share and operand in totals.active:
                totals.add(operand, share)

    def _shares(self, ct: Cotangent, totals: Totals) -> Sequence[Cotangent | None]:
        assert self.rule.vjp is not None
        masks: Tangents = [None] * len(self.operands)
        if ct.mask is not None and self.rule.only_moves:
            masks = self.rule.vjp(self, shapes.broadcast_to(ct.mask, self.shape))
        found = zip(self.operands, self.rule.vjp(self, ct.value), masks, strict=True)
        return [None if s is None or x not in totals.active else Cotangent(like(s, x), mask) for x, s, mask in found]

    def _joint_shares(self, ct: Cotangent, totals: Totals) -> Sequence[Cotangent | None]:
        """The last of an op's results takes the cotangents of the others along, so that its rule runs once."""
        assert self.rule.together is not None
        results, vjp = self.rule.together
        given = [ct if y is self else None if y is None else totals.pop(y, None) for y in results]
        seed = alias(ct.value)
        joints = vjp([seed if each is ct else each.value if each else None for each in given])
        has_one_mask = ct.mask is not None and sum(each is not None for each in given) == 1

        def share(operand: Node, joint: Node) -> Cotangent:
            if has_one_mask and is_elementwise(joint, seed):
                return Cotangent(OPS["where"](ct.mask, like(joint, operand), 0), ct.mask)
            return Cotangent(like(joint, operand))

        pairs = zip(self.operands, joints, strict=True)
        return [None if joint is None or x not in totals.active else share(x, joint) for x, joint in pairs]

    def _transposed_jvp(self, ct: Cotangent, totals: Totals) -> Sequence[Cotangent | None]:
        assert self.rule.jvp is not None
        probes = [shapes.zeros_like(operand) if operand in totals.active else None for operand in self.operands]
        tangent = self.rule.jvp(self, probes)
        if tangent is None:
            return [None] * len(probes)
        found = iter(pull([(like(tangent, self), ct)], [probe for probe in probes if probe is not None]))
        return [None if probe is None else next(found) for probe in probes]

    def batched(self, batch: Batch) -> Node:
        # An op's results take their cotangents together, so they must be made one after the other here too.
        results = self.rule.together[0] if self.rule.together else [self]
        present = [y for y in results if y is not None]
        args = {y: (batch.of(y.value), [batch.aligned(x, x.ndim) for x in y.operands]) for y in present}
        made: list[Derived | None] = []
        for y in results:
            made.append(None if y is None else batch.adopted(y, Derived(*args[y], y._batched_rule(batch, made))))
        return batch.of(self)

    def _batched_rule(self, batch: Batch, results: Sequence[Derived | None]) -> Closure:
        """The rule is applied to the tangents of one example, and what it gives is batched in turn."""
        rule, operands = self.rule, self.operands

        def jvp(_: Node, tangents: Tangents) -> Node | None:
            pairs = zip(tangents, operands, strict=True)
            with batch.checking():
                tangent = self.tangent([batch.example(t) if t is not None and batch.varies(x) else t for t, x in pairs])
            return None if tangent is None else batch.of(shapes.broadcast_to(tangent, self.shape))

        def shares(vjp: Callable[[Tangents], Tangents], cotangents: Tangents) -> Tangents:
            with batch.checking():
                found = vjp([None if ct is None else batch.example(ct) for ct in cotangents])
            return [None if s is None else batch.share(s, x) for s, x in zip(found, operands, strict=True)]

        def vjp(_: Node, cotangent: Node) -> Tangents:
            return shares(lambda given: rule.vjp(self, given[0]), [cotangent])  # type: ignore[arg-type, misc]

        def masked_vjp(_: Node, ct: Cotangent) -> list[Cotangent]:
            assert ct.mask is not None and rule.masked_vjp is not None
            given = Cotangent(batch.example(ct.value), batch.example(shapes.broadcast_to(ct.mask, ct.value.shape)))
            pairs = zip(rule.masked_vjp(self, given), operands, strict=True)
            return [Cotangent(batch.share(v, x), None if m is None else batch.share(m, x)) for (v, m), x in pairs]

        joint = rule.together and rule.together[1]
        together = (results, lambda cotangents: shares(joint, cotangents)) if joint else None
        return Closure(rule.jvp and jvp, rule.vjp and vjp, rule.only_moves, rule.masked_vjp and masked_vjp, together)


def with_tangent(value: Node, x: Node, tangent: Callable[..., Node | None], *saved: Node) -> Node:
    """`value` as a function of x alone, with the derivative `tangent(t, result, x, *saved)`."""
    return Derived(value, [x], Rule(lambda y, ts: None if ts[0] is None else tangent(ts[0], y, *y.args[1:])), saved)


_UNCHANGED = Rule(lambda node, tangents: tangents[0], lambda node, cotangent: [cotangent], only_moves=True)


def unrecorded(value: Node, before: Node) -> Node:
    """What an array holds after a write that autograd does not see: a new value, with the old one's derivative."""
    return Derived(value, [before], _UNCHANGED)


_FOR_TANGENTS = Rule(
    lambda node, tangents: tangents[0], lambda node, cotangent: [None, cotangent][: len(node.operands)], only_moves=True
)


def for_tangents(value: Node, *before: Node) -> Node:
    """As `stop_gradient`, or with the array's old value as `unrecorded`, except that forward mode passes through."""
    return Derived(value, [value, *before], _FOR_TANGENTS)


def last_recorded(x: Node) -> Node:
    """What an array held before the latest writes that autograd did not see."""
    while type(x) is Derived and x.rule is _UNCHANGED:
        x = x.operands[0]
    return x
