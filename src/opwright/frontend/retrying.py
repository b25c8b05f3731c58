"""When a function gets the real values of its numbers, and whether it can safely be run a second time for that."""

from __future__ import annotations

import enum
import functools
import random
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from opwright import interop
from opwright.dispatch.entry import is_immutable
from opwright.frontend.escapes import Snapshot
from opwright.frontend.purity import is_library_constant, is_pure, is_pure_attribute, package_of
from opwright.frontend.reach import CONTAINERS, Reach
from opwright.frontend.usage import Writes, home_of
from opwright.ir import context, handlers

# What a real number or a traced one may raise, where the other does not
_ERRORS = (ZeroDivisionError, OverflowError, TypeError, ValueError, IndexError, AttributeError)
_PROTOCOLS = ("__array__", "__array_ufunc__", "__array_function__", "__torch_function__")  # a real number has none
# These only compute, read the time, or draw from a generator whose state can be put back.
_REPEATABLE = ("numpy.random", "scipy.stats", "scipy.spatial", "random", "time", "datetime", "decimal", "statistics")
_REPEATABLE_NAMES = {"dumps", "loads", "pack", "unpack", "hash", "id", "getattr", "hasattr", "datetime64"}


def needs_values(reach: Reach) -> bool:
    """Whether traced numbers could send the function down another branch without any error coming out."""
    return any(
        handlers.catches(code, function.__globals__, *_ERRORS)
        or any(type(each) is str and each in _PROTOCOLS for each in code.co_consts)
        for function in reach.functions
        for code in handlers.codes_in(function.__code__)
    )


def _generator_states(reach: Reach) -> list[functools.partial[None]]:
    """For each random generator, a call that puts it back."""
    things, numpy = list(reach.seen.values()), sys.modules.get("numpy.random")
    if any(type(thing) is ModuleType or home_of(thing).startswith(_REPEATABLE) for thing in things):
        things += [random.random.__self__, numpy and numpy.mtrand._rand]  # type: ignore[attr-defined]
    states = []
    for thing in things:
        if issubclass(type(thing), random.Random) and type(thing) is not random.SystemRandom:
            states.append(functools.partial(thing.setstate, thing.getstate()))
        elif numpy and issubclass(type(thing), numpy.RandomState):
            states.append(functools.partial(thing.set_state, thing.get_state(legacy=False)))
        elif numpy and issubclass(type(thing), numpy.Generator | numpy.BitGenerator):
            bits = getattr(thing, "bit_generator", thing)
            states.append(functools.partial(setattr, bits, "state", bits.state))
    return states


def _has_no_hidden_effect(thing: Any, reach: Reach) -> bool:
    """Whether all that using it can change is seen by a snapshot, or is the state of a generator."""
    kind = type(thing)
    if kind is ModuleType:
        return reach.is_users(thing) or thing.__name__ in ("math", "numpy", "opwright", "random", "torch")
    if interop.is_plain(kind) and not is_immutable(thing):
        return reach.writes is not Writes.ANY
    if kind is BuiltinFunctionType and not isinstance(thing.__self__, ModuleType | None):
        return True  # its object is judged
    if kind is MethodType or (kind is FunctionType and "opwright" in vars(thing)):
        return True  # and so are these ones' parts
    if issubclass(kind, (*CONTAINERS, tuple, enum.Enum, slice)) or is_library_constant(thing):
        return True
    is_named = callable(thing) and hasattr(thing, "__name__")
    code = thing if is_named else kind
    if home_of(code).startswith(_REPEATABLE) or (is_named and thing.__name__ in _REPEATABLE_NAMES):
        return True
    if not is_named and hasattr(kind, "__next__"):
        return False
    is_wrapper = kind in (functools.partial, functools._lru_cache_wrapper, staticmethod, classmethod, property)
    is_data = not is_named and (is_immutable(thing) or package_of(kind) == "weakref")
    return is_wrapper or is_data or is_pure(code) or reach.is_users(code)


class Checkpoint:
    """Made before a function runs."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._trace = reach, context.current()
        stores = any(usage.stores for usage in reach.functions.values())
        self._is_blind = stores and reach.has_unsearched  # to changes inside long containers
        is_worthwhile = (stores or reach.runs_other_code) and not self._is_blind
        self._snapshot = Snapshot(reach.holders if is_worthwhile else ())
        self._generators = _generator_states(reach)
        self._checks, self._was_repeatable = len(self._trace.checks), self._trace.is_repeatable

    def go_back(self) -> bool:
        """False if running the function again might repeat something that it has done.

        The readings stay, since a later call that is traced afresh will make them too.
        """
        reach, trace = self._reach, self._trace
        names = {name for usage in reach.functions.values() for name in usage.names} - {"random", "rvs"}
        if self._is_blind or self._snapshot.changes() or trace.is_repeatable != self._was_repeatable:
            return False
        if not all(map(is_pure_attribute, names)) or any(name.startswith(("spawn", "save")) for name in names):
            return False
        # The module of a function that is written in C is reached only as that function's owner.
        owners = [thing.__self__ for thing in reach.seen.values() if type(thing) is BuiltinFunctionType]
        passed = {id(owner) for owner in owners if type(owner) is ModuleType}
        if not all(key in passed or _has_no_hidden_effect(thing, reach) for key, thing in reach.seen.items()):
            return False
        for put_back in self._generators:
            put_back()
        del trace.checks[self._checks :]
        trace.refusal = None
        return True
