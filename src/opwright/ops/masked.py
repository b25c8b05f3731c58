"""Work on the elements that a mask selects. They stay in their places, since their number is not known."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from opwright.dtypes import BOOL, DType
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import as_node, cast
from opwright.ir.kinds import Derived
from opwright.ir.node import OPS, Node
from opwright.ops.arithmetic import on_parts

_IDENTITIES = {"sum": 0, "prod": 1, "all": True, "any": False}
REDUCTIONS = (*_IDENTITIES, "max", "min", "mean", "var", "std")


def are_same_mask(first: Node, second: Node) -> bool:
    """Whether they are computed in the same way from the same values."""
    pending, seen = [(first, second)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if isinstance(a, Derived) or isinstance(b, Derived):  # a rule changes no value
            pending.append((a.value if isinstance(a, Derived) else a, b.value if isinstance(b, Derived) else b))
        elif (a.kind, a.dtype, a.label, len(a.args), a.shape) == (b.kind, b.dtype, b.label, len(b.args), b.shape):
            pending += zip(a.args, b.args, strict=True)
        else:
            return False
    return True


@contextlib.contextmanager
def checking_only(mask: Node) -> Iterator[None]:
    """An elementwise op inside raises no error for an element that the mask leaves out."""
    checks = context.current().checks
    first = len(checks)
    yield
    for position, (bad, values, error) in enumerate(checks[first:], first):
        bad = bad & mask
        checks[position] = Check(bad, shapes.broadcast_to(values, bad.shape), error)


def _extreme(dtype: DType, is_greatest: bool) -> Any:
    if dtype.is_inexact:
        return math.inf if is_greatest else -math.inf
    return is_greatest if dtype is BOOL else dtype.largest if is_greatest else dtype.smallest


def _filled(values: Node, mask: Node, number: Any) -> Node:
    chosen: Node = OPS["where"](mask, values, cast(as_node(number), values.dtype))
    return chosen


def _over_count(total: Node, mask: Node, axes: Sequence[int], keepdims: bool, ddof: float = 0) -> Node:
    count = cast(OPS["sum"](mask, axes, keepdims=keepdims), total.dtype.part)
    return on_parts(lambda part: part / (OPS["maximum"](count - ddof, 0) if ddof else count), total)


def reduced(
    name: str, values: Node, mask: Node, axes: Sequence[int], keepdims: bool, dtype: Any = None, ddof: float = 0
) -> Any:
    """One of `REDUCTIONS`, of the elements at which the mask holds. The others add exactly 0 to a gradient."""
    mask, axes = shapes.broadcast_to(mask, values.shape), tuple(axes)
    if name in _IDENTITIES:
        typed = {} if dtype is None else {"dtype": dtype}
        return OPS[name](_filled(values, mask, _IDENTITIES[name]), axes, keepdims=keepdims, **typed)
    if name in ("max", "min"):
        is_empty = ~OPS["any"](mask, axes)
        message = f"{name}: the mask selects no element, so there is no {name}imum"
        context.current().checks.append(Check(is_empty, is_empty, lambda *_: ValueError(message)))
        return OPS[name](_filled(values, mask, _extreme(values.dtype, name == "min")), axes, keepdims=keepdims)
    values = cast(values, dtype or context.promotion().quotient(values.dtype))
    keeps = keepdims or name != "mean"
    mean = _over_count(reduced("sum", values, mask, axes, keeps), mask, axes, keeps)
    if name == "mean":
        return mean
    gaps = values - mean
    squares = OPS["real"](gaps) ** 2 + OPS["imag"](gaps) ** 2 if gaps.dtype.is_complex else OPS["square"](gaps)
    variance = _over_count(reduced("sum", squares, mask, axes, keepdims), mask, axes, keepdims, ddof)
    return variance if name == "var" else OPS["sqrt"](variance)
