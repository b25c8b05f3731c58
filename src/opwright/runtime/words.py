"""The layout of a plan in memory, as 64-bit words. The encoder and the generated code both go by this."""

from __future__ import annotations

from enum import IntEnum


class Header(IntEnum):
    """The launches follow it."""

    ARENA_BYTES = 0  # the threads' scratch included
    SCRATCH_AT = 1  # in the arena
    SCRATCH_BYTES = 2
    THREADS = 3
    NANOSECONDS = 4  # a rough time on one thread
    PICOSECONDS_EACH = 5  # more time, for each element of a flat plan; 1024 make a nanosecond
    LAUNCHES = 6
    ARRAYS = 7
    ARRAYS_AT = 8  # in words from the header
    RESULT_AT = 9
    COUNTS_AT = 10  # in the arena
    COUNTS = 11  # if there are any, the arrays are made just before the last launch, with their total as the length
    LONE_LENGTH = 12  # up to this length it is one tile of one launch, with its arena on the stack; -1 if never
    LIBRARY = 13  # the address of a `Library` if the arrays are its tensors; 0 for NumPy's
    WRITES_AT = 14  # where its `Writes` are, or 0 if it needs no test of them
    REPEAT_AT = 15  # where its `Repeat` is, or 0 if the launches run once
    SIZE = 16


class Writes(IntEnum):
    """For a plan that writes to operands. The `Bounds` of each of its arrays follow."""

    ON_DOUBT = 0  # the address of what to call with the call's arguments; if that returns, the plan runs after all
    ARRAYS = 1
    SIZE = 2


class Bounds(IntEnum):
    POSITION = 0  # among the operands
    CAPTURED = 1  # the address of the object if it is no operand, and otherwise 0
    LOW = 2  # in bytes from an operand's first element; a captured array has addresses here
    HIGH = 3
    IS_WRITTEN = 4
    SIZE = 5


class Repeat(IntEnum):
    """The launches are the body of a loop.

    Each move follows, as (slot, bytes to add before the first step, bytes to add after each). Then come the pairs of
    slots that are swapped after each step.
    """

    STEPS = 0  # -1 is for as long as the first operand is true
    MOVES = 1
    SWAPS = 2
    SIZE = 3


class Library(IntEnum):
    INTERFACE = 0  # DLPack's
    FIND = 1  # `dlpack.find_data`
    MAKE = 2  # `dlpack.make_tensor`
    DESCRIBE = 3  # `dlpack.describe_tensors`
    PROBES = 4  # the tuple that it goes by
    PARALLEL = 5  # OpenMP's functions, if its threads may be borrowed
    THREAD = 6
    TEAM = 7
    MOST_THREADS = 8


class LaunchWord(IntEnum):
    """The cuts follow it, innermost first, and then the calls."""

    WORDS = 0
    CUTS = 1
    CALLS = 2
    MOST_ARGUMENTS = 3
    PARALLEL_BLOCKS = 4  # the fewest that are worth sharing out
    TILE_NANOSECONDS = 5
    SIZE = 6


class CutWord(IntEnum):
    EXTENT = 0  # -n is n times the length of a flat plan
    TILE = 1
    TILES_PER_CHUNK = 2
    SIZE = 3


class NestCall(IntEnum):
    """A call of one compiled nest.

    A constant for each argument follows it, and then each term as (argument, variable, coefficient).
    A variable is a `Slot`, or the complement of a position among the thread's variables. Those are the
    address of its scratch, and then `TILE_VARIABLES` for each cut.
    """

    FUNCTION = 0
    ARGUMENTS = 1
    TERMS = 2
    SIZE = 3


STACK_ARENA_BYTES = 8192
TILE_VARIABLES = ("start", "size", "chunk", "step")


class Slot(IntEnum):
    """The buffers that a plan runs on. The addresses of the operands follow these, and then those of the results."""

    ARENA = 0  # the executor sets it
    LENGTH = 1  # of a flat plan's arrays; in a plan with counts, the executor leaves their total here
    OUT = 2
    HOOKS = 3  # the address of the caller's `Hooks`, or 0
    SIZE = 4


class Hooks(IntEnum):
    """Functions that the executor calls on the caller's thread. Each may be 0, and returns 0 unless the run must stop.

    They are given the address of these words, which the caller may follow with its own.
    """

    POLL = 0  # poll(hooks), every few milliseconds
    # allocate(hooks, plan, buffers) fills in the results' addresses once their length has been counted. Without it,
    # the results that the caller gave must have room for the greatest count.
    ALLOCATE = 1
    SIZE = 2


class Array(IntEnum):
    """A new array. Its shape and its strides follow. A first extent of -1 is the total of the counts."""

    DESCRIPTOR = 0  # or DLPack's word for the type
    RANK = 1  # -1 is the shape of the operands of a flat plan
    BYTES = 2  # in a flat plan, of one element; with counts, of one row
    READ_ONLY = 3
    SIZE = 4


class Result(IntEnum):
    """How the call's result is put together: each step is one of these and a word, and pushes one object."""

    ARRAY = 0  # which new array
    ARGUMENT = 1  # which argument of the call
    OBJECT = 2  # its address
    TUPLE = 3  # how many objects to pop
    CALL = 4  # the address of what to call with the tuple that is popped


class Argument(IntEnum):
    """The arguments of a call. The operands follow."""

    STATIC = 0
    OUT = 1
    ACCUMULATE = 2
    SIZE = 3


class Guard(IntEnum):
    """What must still be the expected object, or null. Each has the words (kind, holder, detail, expected)."""

    NAME = 0  # the detail's value in a dictionary
    CODE = 1  # of a function
    DEFAULTS = 2
    CELL = 3
    ITEMS = 4  # of a list or a dictionary, which are expected in a tuple
    MEMORY = 5  # at the holder's address, which is expected to equal a bytes object
    ATTRIBUTES = 6  # the dictionary of an instance
    COUNTER = 7  # the holder is a function in C that gives an integer, which is expected as an object
    VERSION = 8  # a short cut: while a dictionary has this version, as many guards as the detail says are passed over


DICTIONARY_VERSION = 3  # the word of a dictionary that each change gives a new value, up to Python 3.13
KEY_IS_FLAT = 1  # the first word of a key
MOST_TENSOR_ARGUMENTS = Argument.SIZE + 4096  # their description is on the stack, and takes about 100 bytes each
