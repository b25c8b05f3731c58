"""The layout of an entry's cache of plans, as both Python and the generated entry point see it."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

MOST_PLANS = 256  # for each op


class KeyFormat(NamedTuple):
    """A key has a header, then `out`, `accumulate` and each operand, and then the attributes.

    An array has a header of its own, and then an extent and a stride for each axis. An integer takes two words, and any
    other number one.
    """

    header: int  # words
    array_header: int
    strides_are_bytes: bool


NUMPY_KEYS = KeyFormat(2, 2, True)


class State(IntEnum):
    """The items of the list that an entry's generated function is bound to."""

    PLANS = 0  # a dictionary of holders by key
    ON_MISS = 1  # called with the key of NumPy operands, or None, and the call's arguments
    LATEST = 2  # a holder
    IS_ELEMENTWISE = 3
    GUARDS = 4  # see `guards`; None if there are none
    ON_CHANGE = 5  # called first if they do not hold
    LIBRARIES = 6  # as bytes, the address of each `Library` whose tensors it has met
    CACHE = 7  # for Python alone: the `PlanCache` that these items belong to
    VARIANTS = 8  # a list
    INSTANCES = 9  # a dictionary of the holders that were made from variants, by key


class Holder(IntEnum):
    """The items of the tuple that holds a plan."""

    WORDS = 0  # or else a function of the call's arguments
    KEY = 1
    ON_FAILURE = 2  # called with the call's arguments, to raise the error
    KEPT_ALIVE = 3  # whatever the words and the key have the addresses of
    FILLING = 4  # the program that stores the words which depend on sizes, or None
    SIZES = 5  # if not None, the key that the plan's functions get as their first argument


class Variant(IntEnum):
    """The items of the tuple that holds a plan for many sizes."""

    PATTERN = 0  # for each word of a key, what it must be and a mask of the bits that count
    GUARDS = 1  # a program
    HOLDER = 2


class Sized(IntEnum):
    """The functions of `sizes` that the entry point calls by address. They are loaded before any variant is kept."""

    SERVING = 0
    INSTANCE = 1
