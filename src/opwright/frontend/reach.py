"""Finds the code and the objects that a function can get at, and so what it may change while it is traced."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import inspect
import itertools
import math
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, cast

import numpy as np

from opwright import interop
from opwright.frontend.purity import package_of
from opwright.frontend.usage import (
    MAKERS,
    Missing,
    Read,
    Usage,
    Writes,
    builtins_of,
    cells_of,
    contents,
    home_of,
    is_writer,
    usage_of,
)
from opwright.ir.refusals import BENCHMARKS, TraceError, refusal
from opwright.ir.traced import Traced

MANY = 256  # items. Of a container with more, only so many are followed, unless the code assigns to something.
_MOST_ITEMS = 4096  # and then so many, since the search is made for each trace
ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, range, type(...)])
CONTAINERS = (dict, list, set, collections.deque)
_PLAIN_CONTAINERS = frozenset([*CONTAINERS, collections.OrderedDict])
_DATA = ATOMS | {dict, list, tuple, set}
_FEW = 16  # items. A container with more is first tested for being plain data.
# Their functions write only to what they are given, and only under the names and keywords that `usage.py` knows.
HARMLESS = {
    "builtins", "math", "cmath", "operator", "functools", "itertools", "collections", "typing", "types", "numbers",
    "time", "os", "posix", "pathlib", "random", "warnings", "logging", "threading", "thread", "contextlib", "enum",
    "abc", "numpy", "ml_dtypes", "torch", "paddle", "jax", "jaxlib", "cupy", "dask", "opwright",
}  # fmt: skip
_CLOSED = {"logging", "opwright", "thread", "pathlib"}  # what their objects hold is their own affair
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
_NOT_ON_INSTANCES = {*_CONSTRUCTORS, "__repr__", "__setstate__", "__init_subclass__", "__del__"}
_DATACLASS = "__create_fn__."  # how the code of the methods that `dataclass` writes is named
_ANY_NAME = {"getattr", "vars", "attrgetter", "methodcaller"}


class _Place(NamedTuple):
    """All that a refusal needs of a frame."""

    f_code: CodeType
    f_globals: dict[str, Any]


def _owner(array: Any) -> Any:
    while (base := getattr(array, "base", None)) is not None and hasattr(base, "base"):
        array = base
    return array


@functools.cache
def is_installed(package: str) -> bool:
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in HARMLESS or package in sys.stdlib_module_names or "-packages" in path


def _is_data(items: Iterable[Any]) -> bool:
    """Whether the first items are only numbers, text and plain containers of them. Python loops over none of them."""
    level = list(itertools.islice(items, MANY))
    for _ in range(_FEW):  # levels, since a list may contain itself
        kinds = set(map(type, level))
        if kinds <= ATOMS or not kinds <= _DATA:
            return kinds <= ATOMS
        level = gc.get_referents(*level)[:_MOST_ITEMS]
    return False


def _resolved(function: FunctionType, read: Read) -> Any:
    if read.scope == "free":
        return contents(cells_of(function)[read.name])
    return function.__globals__.get(read.name, builtins_of(function).get(read.name))


def _compared(function: FunctionType, read: Read | None) -> Any:
    """One side of an `is`. Missing if that is not known before the function runs."""
    if read is None:
        return Missing
    thing = _resolved(function, read)
    for name in read.attributes:
        members = thing.__members__ if issubclass(type(thing), enum.EnumType) else {}
        thing = members[name] if name in members else inspect.getattr_static(thing, name, Missing)
    return Missing if inspect.isdatadescriptor(thing) else thing


def slots_of(kind: type) -> list[Any]:
    with_slots = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [
        member for base in with_slots for member in vars(base).values() if type(member) is types.MemberDescriptorType
    ]


class Reach:
    """The search reads the user's own code. An attribute is followed if that code names it anywhere."""

    def __init__(self, function: Any, *others: Any) -> None:
        self.function, self.writes = function, Writes.NONE
        self.holders: list[tuple[Any, str]] = []  # what can be changed, and the name by which it was found
        self.functions: dict[FunctionType, Usage] = {}
        self.stores = False  # whether the user's code may leave a traced value in any object
        self.tests_identity = False  # whether an `is` may be given a traced value
        self._compared: list[Any] = []
        self._filled: set[str | None] = set()  # see `Usage`
        self._assigned: set[str] = set()
        self._large: dict[int, set[str]] = {}  # the names of each large container, by its id
        self._data: list[tuple[Iterable[Any], str]] = []
        self.runs_other_code = False  # which may change one too
        self.cached: list[Any] = []  # functions under `functools.cache`
        self.seen: dict[int, Any] = {}
        self._packages = {package_of(function)}  # of the function and of ops, which are the user's even if installed
        self.arrays: list[Any] = []
        self._long: list[tuple[Iterable[Any], str]] = []
        self._classes: set[type] = set()
        self._names: set[str] = set()
        self._follows_any_name = False
        self._namespaces: list[Mapping[str, Any]] = []
        self._fewest_inputs = sys.maxsize  # of a ufunc that is passed around, and so may be called under any name
        self._pending: list[tuple[Any, str]] = []
        self._add_all((*others, function), "", len(others) + 1)
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            for space in self._namespaces:
                for name in list(space) if self._follows_any_name else self._names.intersection(space):
                    self._add(space.get(name), name)
            while self._long and self.stores:
                self._add_all(*self._long.pop(), _MOST_ITEMS)
            if not self._assigned.isdisjoint(self._filled):
                self._filled.add(None)
            while self._data and None in self._filled:
                self._add_all(*self._data.pop(), _MOST_ITEMS)
        is_mistaken = self.writes and any(function.__name__ in MAKERS for function in self.functions)  # for NumPy's
        if is_mistaken or any(usage.most_arguments > self._fewest_inputs for usage in self.functions.values()):
            self.writes = Writes.ANY

    def may_write(self, array: Any) -> bool:
        owner = _owner(array)
        if type(owner) in (np.ndarray, np.memmap) and owner.base is not None and not owner.flags.writeable:
            return False  # such as a file that is mapped for reading
        if self.writes is Writes.OWN:
            return all(_owner(known) is not owner for known in self.arrays)
        return self.writes is Writes.ANY

    def may_write_by_name(self, array: Any) -> bool:
        known = (each for each in self.arrays if isinstance(each, np.ndarray))
        return self.writes is Writes.ANY and any(np.may_share_memory(array, each) for each in known)

    def is_passed_over(self, holder: Any) -> bool:
        """A large container is worth copying only if the user's own code may leave a traced value in it."""
        if not isinstance(holder, CONTAINERS) or len(holder) <= MANY:
            return False
        names = self._large.get(id(holder))  # None for the attributes of an object or a module
        return not self.stores or not (names is None or None in self._filled or names & self._filled)

    def comparable(self) -> list[Any]:
        """The arrays and numbers that an argument may be found to be."""
        return [*self._compared, *self.arrays]

    def refusal(self, what: str, instead: str, *names: Any) -> TraceError:
        """At the assignment that has most of the names, or else at the function's first line."""
        first = [(-0.5, function, function.__code__.co_firstlineno) for function in self.functions][:1]
        stores = [
            (-len(used.intersection(names)) or -(len(usage.stores) == 1 == len(self.functions)), function, line)
            for function, usage in self.functions.items()
            for line, used in usage.stores
        ]
        ranked = sorted([*first, *stores], key=lambda place: place[0])
        return refusal(what, instead, [(cast(Any, _Place(f.__code__, f.__globals__)), line) for _, f, line in ranked])

    def _add(self, thing: Any, name: str) -> None:
        kind = type(thing)
        if kind in ATOMS:
            return
        if issubclass(kind, CONTAINERS) and len(thing) > MANY:
            self._large.setdefault(id(thing), set()).add(name)
        if id(thing) in self.seen or thing is Missing or issubclass(kind, Traced):
            return
        if kind in _PLAIN_CONTAINERS and not thing:  # each of PyTorch's modules has a dozen of these
            self.seen[id(thing)] = thing
            self.holders.append((thing, name))
        else:
            self._pending.append((thing, name))

    def _add_all(self, things: Iterable[Any], name: str, most: int = MANY) -> None:
        for thing in list(itertools.islice(things, most)):
            self._add(thing, name)

    @property
    def has_unsearched(self) -> bool:
        """Whether it has passed over items of a long container."""
        return bool(self._data or self._long)

    @property
    def may_have_arrays(self) -> bool:
        return bool(self.arrays) or self.has_unsearched

    def is_users(self, thing: Any) -> bool:
        package = thing.__name__.partition(".")[0] if isinstance(thing, ModuleType) else package_of(thing)
        if package == "opwright":
            return home_of(thing).startswith(BENCHMARKS)
        return not is_installed(package) or (package in self._packages and package not in HARMLESS)

    def _visit(self, thing: Any, name: str) -> None:
        kind = type(thing)
        if id(thing) in self.seen:
            return
        self.seen[id(thing)] = thing
        if issubclass(kind, (*CONTAINERS, tuple, frozenset)):
            if issubclass(kind, CONTAINERS):
                self.holders.append((thing, name))
            items = thing.values() if issubclass(kind, dict) else thing
            if len(thing) > _FEW and None not in self._filled and _is_data(items):
                self._data.append((items, name))
            else:
                self._add_all(items, name)
                if len(thing) > MANY:
                    self._long.append((items, name))
            if kind.__module__ not in ("builtins", "collections"):
                self._visit_instance(thing, name)
        elif kind is FunctionType:
            self._visit_function(thing)
        elif issubclass(kind, ModuleType):
            if self.is_users(thing):
                self._add_namespace(vars(thing), name)
            elif thing.__name__.partition(".")[0] not in HARMLESS:
                self._runs_unknown_code()
        elif kind is MethodType or kind is BuiltinFunctionType:
            self._add(getattr(thing, "__func__", None), name)
            self._add(thing.__self__, name)
            self._note_callable(thing)
        elif kind is functools.partial:
            self._add_all((thing.func, *thing.args, thing.keywords), name)
            if "out" in thing.keywords or (type(thing.func) is np.ufunc and thing.args):
                self.writes = Writes.ANY
        elif kind in (staticmethod, classmethod, property):
            self._assigned.add(name)
            self._add_all((thing.fget, thing.fset) if kind is property else [thing.__func__], name)
        elif kind is functools._lru_cache_wrapper:
            self.cached.append(thing)
            self._add(thing.__wrapped__, name)
        elif kind is weakref.ref:
            self._add(thing(), name)
        elif kind is type(np.sum):  # what one of NumPy's functions holds is its own affair
            self.runs_other_code = True
            self._note_callable(thing)
        elif kind is np.ufunc:
            self._fewest_inputs = min(self._fewest_inputs, thing.nin)
        elif issubclass(kind, type):
            self._visit_class(thing, name)
            for base in filter(self.is_users, thing.__mro__):  # it may be called, unlike the class of an object
                self._add_all(map(vars(base).get, _CONSTRUCTORS), name)
        elif interop.module_of(kind) and hasattr(kind, "shape"):
            self.arrays.append(thing)
            if kind is np.ndarray and thing.dtype == object:
                self.holders.append((thing, name))
                self._add_all(thing.flat, name)
        else:
            self._visit_instance(thing, name)

    def _runs_unknown_code(self) -> None:
        self.writes, self.runs_other_code = Writes.ANY, True

    def _note_callable(self, thing: Any) -> None:
        """Its name may not be the one that the user's code has for it."""
        name = getattr(thing, "__name__", "")
        self._follows_any_name |= name in _ANY_NAME
        self.runs_other_code |= type(getattr(thing, "__self__", None)) in CONTAINERS
        if is_writer(name):
            self._runs_unknown_code()

    def _add_namespace(self, space: Mapping[str, Any], name: str) -> None:
        self.holders.append((space, name))
        self._namespaces.append(space)

    def _visit_class(self, kind: type, name: str) -> None:
        if kind in self._classes:
            return
        self._classes.add(kind)
        own = list(filter(self.is_users, kind.__mro__))
        others = [base for base in kind.__mro__ if base not in own and base is not object]
        if any(package_of(base) not in HARMLESS for base in others):
            self._runs_unknown_code()
        for base in own:
            self.holders.append((base, name))
            self._namespaces.append(vars(base))
            for key, member in list(vars(base).items()):
                is_special = key.startswith("__") and callable(member) and key not in _NOT_ON_INSTANCES
                if is_special and type(member) is FunctionType and member.__code__.co_qualname.startswith(_DATACLASS):
                    continue  # it only compares the fields, or refuses to change them
                if is_special or (key[:1] != "_" and any(hasattr(other, key) for other in others)):
                    self._add(member, key)  # Python calls it, or a library does, as it calls `forward`

    def _visit_instance(self, thing: Any, name: str) -> None:
        kind = type(thing)
        is_local = issubclass(kind, threading.local)
        if package_of(kind) in _CLOSED and not is_local:
            return
        self._visit_class(kind, name)
        if kind.__module__ == "builtins" and hasattr(kind, "__next__"):  # a generator, whose code we do not see
            self._runs_unknown_code()
        if slots := slots_of(kind):
            self.holders.append((thing, name))
            for slot in slots:
                self._add(slot_value(slot, thing), slot.__name__)
        if not (kind.__dictoffset__ or is_local):
            return
        space = vars(thing)
        if all(base is object or self.is_users(base) for base in kind.__mro__):
            self._add_namespace(space, name)
        else:  # a library's methods may use any of its attributes
            self.runs_other_code = True
            self.holders.append((space, name))
            for key, value in list(space.items()):
                self._add(value, key)

    def _visit_function(self, function: FunctionType) -> None:
        if not self.is_users(function):
            self._visit_library_function(function)
            return
        if type(function.__globals__) is not dict:  # it was defined during a trace
            from opwright.frontend.rebinding import original_of  # which needs this module

            function = original_of(function)
        self.holders += [(cell, name) for name, cell in cells_of(function).items()]
        usage = self.functions[function] = usage_of(function.__code__)
        self.writes = max(self.writes, usage.writes)
        self.stores |= usage.may_leave
        self._filled |= usage.filled
        self._assigned |= usage.assigned
        for sides in usage.identity_tests:
            known = [thing for read in sides if (thing := _compared(function, read)) is not Missing]
            if all(
                type(x) in (int, float, complex) or (interop.module_of(type(x)) and hasattr(type(x), "shape"))
                for x in known
            ):
                self.tests_identity = True
                defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
                self._compared += known or [np.nan, math.nan, *[x for x in defaults if type(x) is float]]
        self._names |= usage.names
        self._add_namespace(vars(function), function.__name__)
        if function.__defaults__ or function.__kwdefaults__:
            self._add_all((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()), "")
        if usage.imports:
            self._add_all(map(sys.modules.get, usage.modules(function.__globals__)), "")
        if usage.rebound or any(read.name == "globals" for read in usage.reads):
            self.holders.append((function.__globals__, ""))
        self._follow_reads(function, usage)

    def _visit_library_function(self, function: FunctionType) -> None:
        """It may be an op, or a decorator's wrapper around the user's function."""
        record = vars(function).get("opwright")
        self._packages.update(map(package_of, record.sources if record else ()))
        self._add_all(record.sources if record else map(contents, function.__closure__ or ()), "")
        self._note_callable(function)
        if package_of(function) not in HARMLESS and not home_of(function).startswith("scipy.special"):
            self._runs_unknown_code()

    def _follow_reads(self, function: FunctionType, usage: Usage) -> None:
        for read in usage.reads:
            thing, name, attributes = _resolved(function, read), read.name, list(read.attributes)
            while attributes and type(thing) is ModuleType and attributes[0] in vars(thing):
                if self.is_users(thing):
                    self._add(thing, name)
                thing = vars(thing)[name := attributes.pop(0)]
            if type(thing) is np.ufunc and (read.role == "called" or attributes):
                self.writes = Writes.ANY if read.arguments > thing.nin and not attributes else self.writes
            elif read.role not in ("tested", "probe"):
                self._add(thing, name)


def slot_value(slot: Any, thing: Any) -> Any:
    try:
        return slot.__get__(thing)
    except AttributeError:
        return Missing
