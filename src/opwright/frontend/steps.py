"""Calls the step of a loop, or a side of a branch. It is traced once, however often it will run.

So whatever it does for real would happen once, and is refused.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from opwright.frontend.calling import call_traced, enter_dialect
from opwright.frontend.reach import Reach
from opwright.frontend.retrying import contents_of, generator_states
from opwright.frontend.usage import Writes
from opwright.ir import context, traced


def _drawn(reach: Reach) -> Any:
    """The global generators count only if the function names them, since another thread may be drawing."""
    names = {name for usage in reach.functions.values() for name in usage.names}
    names.update(thing.__name__.rpartition(".")[2] for thing in reach.seen.values() if type(thing) is ModuleType)
    states = generator_states(reach, with_global=not names.isdisjoint(("random", "rvs")))
    return pickle.dumps([put_back.args[-1] for put_back in states]), context.current().draws


def call_as_step(op: str, function: Callable[..., Any], args: Sequence[Any], repeats: bool = True) -> Any:
    """As `call_traced`."""
    enter_dialect()
    trace, reach = context.current(), Reach(function)
    watched = reach.comparable() if reach.writes is Writes.ANY else ()
    arrays = [(x, x.copy()) for x in watched if type(x) is np.ndarray and x.flags.writeable and not x.dtype.hasobject]
    tensors = [(x, contents_of(x)) for x in watched if not isinstance(x, np.ndarray | np.generic)]
    drawn, outer, trace.step_began = _drawn(reach), trace.step_began, traced.next_serial()
    try:
        # Autograd would otherwise go through a side that is not taken, and multiply its NaN by 0.
        with trace.box.differentiating_through(() if repeats else reach.comparable()):
            result = call_traced(function, args, {})
    finally:
        trace.step_began = outer
        changed = [(x, before) for x, before in arrays if x.tobytes() != before.tobytes()]
        for x, before in changed:
            x[...] = before
    if changed or any(contents_of(x) != before for x, before in tensors):
        raise reach.refusal(f"Writing to an array from outside a function of {op}", "pass it in, and return it")
    if repeats and _drawn(reach) != drawn:
        raise reach.refusal(f"Drawing random numbers in a step of {op}", "draw those of all steps before the loop")
    return result
