"""When a function gets the real values of its numbers, and whether it can safely be run a second time for that."""

from __future__ import annotations

import enum
import functools
import hashlib
import pickle
import random
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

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
_PLAIN = frozenset([dict, list, tuple, np.ndarray, np.ufunc])  # which are no generators, and lead to no global one
_REPEATABLE_NAMES = {"dumps", "loads", "pack", "unpack", "hash", "id", "getattr", "hasattr", "datetime64"}


def needs_values(reach: Reach) -> bool:
    """Whether traced numbers could send the function down another branch without any error coming out."""
    return any(
        handlers.catches(code, function.__globals__, *_ERRORS)
        or any(type(each) is str and each in _PROTOCOLS for each in code.co_consts)
        for function in reach.functions
        for code in handlers.codes_in(function.__code__)
    )


def generator_states(reach: Reach, with_global: bool = True) -> list[functools.partial[None]]:
    """For each random generator, a call that puts it back."""
    things, numpy = list(reach.seen.values()), sys.modules.get("numpy.random")
    things = [thing for thing in things if type(thing) not in _PLAIN]
    if with_global and any(type(thing) is ModuleType or home_of(thing).startswith(_REPEATABLE) for thing in things):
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


def _is_array(thing: Any) -> bool:
    return hasattr(type(thing), "shape") and interop.is_plain(type(thing)) and not is_immutable(thing)


def contents_of(array: Any) -> Any:
    """Equal for equal NumPy arrays. For another library's, it changes with each write, or is None."""
    if not isinstance(array, np.ndarray | np.generic):
        return getattr(array, "_version", None) if not getattr(array, "is_inference", bool)() else None
    digest = hashlib.sha1(np.ravel(array).view(np.uint8).data, usedforsecurity=False).digest()
    return array.shape, array.dtype, digest


def _has_no_hidden_effect(thing: Any, reach: Reach, watches_arrays: bool) -> bool:
    """Whether all that using it can change is seen by a snapshot, or is the state of a generator."""
    kind = type(thing)
    if kind is ModuleType:
        return reach.is_users(thing) or thing.__name__ in ("math", "numpy", "opwright", "random", "torch")
    if _is_array(thing):
        return watches_arrays or reach.writes is not Writes.ANY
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
    """Made before a function runs. One that `watches_arrays` also sees writes to those that the function can reach."""

    def __init__(self, reach: Reach, watches_arrays: bool = False) -> None:
        self._reach, self._trace, self._watches_arrays = reach, context.current(), watches_arrays
        stores = any(usage.stores for usage in reach.functions.values())
        self._is_blind = stores and reach.has_unsearched  # to changes inside long containers
        is_worthwhile = (stores or reach.runs_other_code) and not self._is_blind
        self._snapshot = Snapshot(reach.holders if is_worthwhile else ())
        self._generators, self._contents = generator_states(reach), self._arrays()
        self._checks, self._logged = len(self._trace.checks), len(self._trace.written)
        self._was_repeatable = self._trace.is_repeatable

    def _arrays(self) -> list[Any]:
        things = self._reach.seen.values() if self._watches_arrays and self._reach.writes is Writes.ANY else ()
        arrays = [x for x in things if _is_array(x) and id(x) not in self._trace.stand_ins]  # whose writes are traced
        return [contents_of(x) for x in arrays if getattr(x, "dtype", None) != np.dtype(object)]

    @functools.cached_property
    def _sees_all(self) -> bool:
        """Whether nothing that the function does can go unnoticed."""
        reach = self._reach
        names = {name for usage in reach.functions.values() for name in usage.names} - {"random", "rvs"}
        if self._is_blind or any(not is_pure_attribute(n) or n.startswith(("spawn", "save")) for n in names):
            return False
        # The module of a function that is written in C is reached only as that function's owner.
        owners = [thing.__self__ for thing in reach.seen.values() if type(thing) is BuiltinFunctionType]
        passed = {id(owner) for owner in owners if type(owner) is ModuleType}
        others = [thing for key, thing in reach.seen.items() if key not in passed]
        return all(_has_no_hidden_effect(thing, reach, self._watches_arrays) for thing in others)

    def has_no_effects(self) -> bool:
        """So far, and but for random numbers that can be drawn again."""
        return self._sees_all and not self._snapshot.changes() and self._arrays() == self._contents

    @functools.cached_property
    def had_no_effects(self) -> bool:
        """When this was first asked."""
        return self.has_no_effects()

    def effects(self) -> Any:
        """It differs between two moments if the function has changed anything outside itself between them."""
        drawn = pickle.dumps([put_back.args[-1] for put_back in generator_states(self._reach)])
        return self.has_no_effects(), drawn, getattr(self._trace.box, "real_writes", 0)

    def go_back(self) -> bool:
        """False if running the function again might repeat something that it has done.

        The readings stay, since a later call that is traced afresh will make them too.
        """
        if self._trace.is_repeatable != self._was_repeatable or not self.has_no_effects():
            return False
        trace = self._trace
        for put_back in self._generators:
            put_back()
        for root, before in reversed(trace.written[self._logged :]):  # of the arrays that it closes over
            root.latest = before
        del trace.checks[self._checks :], trace.written[self._logged :]
        trace.writes.clear()
        trace.refusal = None
        return True

    def restore(self) -> bool:
        """As `go_back`, but it also undoes what it can see."""
        if self._sees_all:
            self._snapshot.restore()
            self._was_repeatable, self._trace.may_retry = self._trace.is_repeatable, True
        return self.go_back()
