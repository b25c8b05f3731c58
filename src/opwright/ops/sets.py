"""Membership of a set of values."""

from __future__ import annotations

from typing import Any

from opwright.ir import context
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node
from opwright.ops.composites import flatten
from opwright.ops.logic import equal
from opwright.ops.rearranging import expand_dims
from opwright.symbolic.size import assumed

_MOST_COMPARED = 64  # members with which each element is compared; more are sorted and searched


def is_among(x: Node, members: Node) -> Any:
    """Whether each element equals some member. NaN equals nothing."""
    from opwright.ops import ordering  # a program without it starts sooner

    if members.number is not None or x.number is not None:  # A Python number takes its type from the array.
        return OPS["any"](equal(x, members), () if members.number is not None else None)
    dtype, members = context.promotion().common([x, members]), flatten(members)
    is_exact = dtype.is_integer or not (x.dtype.is_integer and members.dtype.is_integer)
    if assumed(members.size) <= _MOST_COMPARED or dtype.is_complex or not is_exact:
        return OPS["any"](equal(expand_dims(x, -1), members), -1)
    table = ordering.sorted_elements(ordering.comparable("isin", cast(members, dtype)), 0)
    nearest = OPS["minimum"](ordering.searched(table, x, False), table.size - 1)
    return equal(OPS["take"](table, nearest, mode="skip"), x)
