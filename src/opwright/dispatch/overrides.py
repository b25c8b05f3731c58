"""Hand-tuned kernels, which take the place of generated ones while a function is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from opwright.dtypes import BOOL, DType
from opwright.ir import trees
from opwright.ir.cotangents import Cotangent
from opwright.ir.differentiate import Rule, derived
from opwright.ir.external import Call, destination, external
from opwright.ir.node import OPS, Node

# Whether the input at a position is packed by rows
is_contiguous: ContextVar[Callable[[int], bool]] = ContextVar("is_contiguous")

_AS_GENERATED = Rule(lambda node, tangents: tangents[0], lambda node, cotangent: [cotangent], only_moves=True)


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


def _may_be_contiguous(node: Node) -> bool:
    """Whatever is not an input is stored by rows if a kernel needs that."""
    while node.op == "reshape" and node.args[0].shape == node.shape:
        node = node.args[0]
    return node.op != "input" or not isinstance(node.attr, int) or is_contiguous.get()(node.attr)


def _replaced(override: Override, packed: bool, operands: Sequence[Node | None], static: Any, result: Any) -> Any:
    """The values come from the kernel, and the derivatives from the op's own definition."""
    leaves, structure = trees.flatten(result)
    arrays = [leaf for leaf in leaves if isinstance(leaf, Node)]
    given = [node for node in operands if node is not None and (node.number is None or node.op != "constant")]

    def call(*values: Any) -> list[Any]:
        found = iter(values)
        arguments = [node if node is None else next(found) if node in given else node.attr for node in operands]
        returned = trees.leaves_like(structure, override.call(arguments, static), f"the result of {override.name}")
        return [array for array, leaf in zip(returned, leaves, strict=True) if isinstance(leaf, Node)]

    everything = external(Call(override.name, call, packed), given, (), BOOL)
    picked = iter([external(operator.itemgetter(i), [everything], y.shape, y.dtype) for i, y in enumerate(arrays)])
    return trees.mapped(lambda y: derived(next(picked), [y], _AS_GENERATED) if isinstance(y, Node) else y, result)


def _with_gradient(gradient: Callable[[Node, Node, Node], Node], x: Node, result: Node) -> Node:
    def masked(ct: Cotangent) -> list[Cotangent]:
        return [Cotangent(OPS["where"](ct.mask, gradient(x, ruled, ct.value), 0), ct.mask)]

    ruled = derived(result, [x], Rule(None, lambda y, cotangent: [gradient(x, y, cotangent)], masked_vjp=masked))
    return ruled


def overridden(owner: Hashable, operands: Sequence[Node | None], static: Any, result: Any) -> Any:
    """A kernel is chosen by the one type of the floating arrays, or without any by that of the first array."""
    arrays = [node for node in operands if node is not None and node.number is None]
    types = {node.dtype for node in arrays if node.dtype.is_inexact} or {node.dtype for node in arrays[:1]}
    if len(types) != 1 or destination.get(None) is None:
        return result
    backend, dtype = destination.get().backend, types.pop()
    for layout in ("contiguous", "any") if all(map(_may_be_contiguous, arrays)) else ("any",):
        if override := kernels.get(Key(owner, backend, layout, dtype)):
            result = _replaced(override, layout == "contiguous", operands, static, result)
            break
    if gradient := gradients.get((owner, backend, dtype)):
        return _with_gradient(gradient, arrays[0], result)
    return result
