"""Large masks of positions, such as `torch.ones(n, n).tril()` or `i[:, None] >= j`, which are traced and not made.

Real ones would take quadratic memory, for as long as the plan lives. If the function turns out to need a real one, it
is run again without this.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opwright.frontend.rebinding import current_reach
from opwright.frontend.torch.dialect import TorchDialect
from opwright.frontend.torch.rules import FILLS, RULES
from opwright.frontend.torch.tensor import TracedTensor, plainly
from opwright.ir.kinds import Input
from opwright.ir.node import walk
from opwright.ir.refusals import refuse

_MOST_MADE = 1 << 22  # elements


def _operators(names: str) -> set[Any]:
    return {getattr(torch.ops.aten, name) for name in names.split()}


_FILLS = _operators("zeros ones full")
_OF_PAIRS = _operators("lt le gt ge eq ne add sub bitwise_and bitwise_or logical_and logical_or")
# With these, a traced mask has the bits that a real one would have.
_EXACT = FILLS | _OF_PAIRS
_EXACT |= _operators("""
    arange tril triu where masked_fill abs neg mul rsub minimum maximum clamp clamp_min clamp_max bitwise_not
    bitwise_xor logical_not logical_xor clone copy _to_copy any all
""")


def _size(operator: Any, args: Sequence[Any], dialect: TorchDialect) -> int:
    """Of the result, if it is a matrix of one number, or pairs each of some positions with each of others. Else 0."""
    if operator.overloadpacket in _FILLS:
        return math.prod(args[0]) if len(args[0]) > 1 else 0
    if operator.overloadpacket not in _OF_PAIRS or not all(map(dialect.made.has, args[:2])):
        return 0
    a, b = args[:2]
    size: int = math.prod(map(max, itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1)))
    return size if size > max(a.numel(), b.numel()) and not (a.is_floating_point() or b.is_floating_point()) else 0


def is_deferred(operator: Any, args: Sequence[Any], dialect: TorchDialect) -> bool:
    """Whether an operator on real tensors alone is to be traced. A function that stores things might keep its mask."""
    if dialect.wants_real_arrays or operator not in RULES or _size(operator, args, dialect) <= _MOST_MADE:
        return False
    if not (dialect.trace.is_repeatable and dialect.can_retry()) or current_reach().stores:
        return False
    dialect.has_deferred = True
    return True


def require_exact(operator: Any, given: Sequence[Any]) -> None:
    """Other work on positions alone is better done once, and with PyTorch's own rounding."""
    if operator in RULES and operator.overloadpacket not in _EXACT:
        with plainly():
            nodes = [thing.node for thing in given if isinstance(thing, TracedTensor)]
        if not any(type(node) is Input and node.position >= 0 for node in walk(nodes)):
            refuse(f"{operator.overloadpacket} of a large mask", "pass its result as an argument")
