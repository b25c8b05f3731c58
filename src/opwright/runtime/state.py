"""The layout of an entry's cache of plans, as both Python and the generated entry point see it."""

from __future__ import annotations

from enum import IntEnum


class State(IntEnum):
    """The items of the list that an entry's generated function is bound to."""

    PLANS = 0  # a dictionary by key
    ON_MISS = 1  # called with the key of NumPy operands, or None, and the call's arguments
    LATEST = 2  # a plan
    IS_ELEMENTWISE = 3
    GUARDS = 4  # see `guards`; None if there are none
    ON_CHANGE = 5  # called first if they do not hold
    LIBRARIES = 6  # as bytes, the address of each `Library` whose tensors it has met
    KEPT = 7  # for Python alone: all that belongs with these plans and guards
