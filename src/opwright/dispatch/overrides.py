"""Registered kernels. An op that has any is traced as one node, and the compiler chooses among them for its target."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from opwright.dtypes import DType
from opwright.ir import context, trees
from opwright.ir.batching import is_example
from opwright.ir.cotangents import Cotangent
from opwright.ir.external import RegisteredKernel, destination
from opwright.ir.kinds import Composite, Constant, Derived
from opwright.ir.kinds.composite import Offer
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import OPS, Node
from opwright.ir.subgraph import cut_out


class Key(NamedTuple):
    owner: Hashable  # a built-in op's name, or the entry of another op
    backend: str
    layout: str
    dtype: DType


class Override(NamedTuple):
    name: str
    call: Callable[[Sequence[Any], Sequence[Any]], Any]  # given the operands and the attributes


kernels: dict[Key, Override] = {}
# For a built-in op with a hand-tuned gradient kernel: (x, result, cotangent) -> x's cotangent
gradients: dict[tuple[Hashable, str, DType], Callable[[Node, Node, Node], Node]] = {}


def _is_fixed(node: Node | None) -> bool:
    """Whether an operand is None or a number that was written in the code, and so is no array when the kernel runs."""
    return node is None or (node.number is not None and isinstance(node, Constant))


def _bound(override: Override, packed: bool, operands: Sequence[Node | None], static: Any, result: Any) -> Any:
    """The kernel as a function from the operands that are not fixed to a list of the result's arrays."""
    leaves, structure = trees.flatten(result)
    is_array = list(map(_is_array, leaves))
    fixed = {i: x.value if isinstance(x, Constant) else None for i, x in enumerate(operands) if _is_fixed(x)}
    count = len(operands)

    def call(*values: Any) -> list[Any]:
        found = iter(values)
        arguments = [fixed[i] if i in fixed else next(found) for i in range(count)]
        returned = trees.leaves_like(structure, override.call(arguments, static), f"the result of {override.name}")
        return [array for array, is_wanted in zip(returned, is_array, strict=True) if is_wanted]

    return RegisteredKernel(override.name, call, packed)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Node) and leaf.number is None


def _offered(found: Sequence[tuple[Key, Override]], operands: Sequence[Node | None], static: Any, result: Any) -> Any:
    """The values may come from a kernel, but the derivatives come from the op's own definition."""
    trace, given = context.current(), [x for x in operands if x is not None and not _is_fixed(x)]
    leaves, structure = trees.flatten(result)
    # A variable or an example that the op closes over must stay in sight of its transform.
    body, args = cut_out(given, list(filter(_is_array, leaves)), lambda x: x in trace.variables or is_example(x))
    bound = [(key.backend, _bound(tuned, key.layout == "contiguous", operands, static, result)) for key, tuned in found]
    bound.sort(key=lambda each: not each[1].needs_packed)
    items, promotion = iter(Composite(args, body, Offer(tuple(bound), len(given))).items()), trace.promotion
    leaves = [promotion.with_weakness(next(items), promotion.is_weak(y)) if _is_array(y) else y for y in leaves]
    return trees.unflatten(structure, leaves)


def _with_gradient(gradient: Callable[[Node, Node, Node], Node], x: Node, result: Node) -> Node:
    def vjp(y: Derived, cotangent: Node) -> list[Node]:
        return [gradient(y.operands[0], y, cotangent)]

    def masked_vjp(y: Derived, ct: Cotangent) -> list[Cotangent]:
        return [Cotangent(OPS["where"](ct.mask, *vjp(y, ct.value), 0), ct.mask)]

    return Derived(result, [x], Rule(None, vjp, masked_vjp=masked_vjp))


def overridden(owner: Hashable, operands: Sequence[Node | None], static: Any, result: Any) -> Any:
    """A kernel is chosen by the one type of the floating arrays, or without any by that of the first array."""
    arrays = [node for node in operands if node is not None and node.number is None]
    types = {node.dtype for node in arrays if node.dtype.is_inexact} or {node.dtype for node in arrays[:1]}
    if len(types) != 1 or not context.current().takes_kernels:
        return result
    dtype = types.pop()
    if found := [(key, tuned) for key, tuned in list(kernels.items()) if key.owner == owner and key.dtype is dtype]:
        result = _offered(found, operands, static, result)
    # This choice cannot wait for a pass. A gradient kernel may read the result where the op's own rule reads the
    # operand, and autograd decides by that what a backward pass needs.
    if (place := destination.get(None)) and (gradient := gradients.get((owner, place.backend, dtype))):
        return _with_gradient(gradient, arrays[0], result)
    return result
