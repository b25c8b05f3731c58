"""How a kernel, and then its launch and its plan, has ended."""

from enum import IntEnum


class Status(IntEnum):
    """The greatest wins."""

    DONE = 0
    FINISHED = 1  # the rest of a launch is not needed
    FAILED_CHECK = 2
    RAISED = 3  # a Python exception is set
