"""Finds what a function reads besides its arguments, so that a stale trace is never used."""

from __future__ import annotations

import abc
import array
import collections
import contextlib
import ctypes
import enum
import functools
import inspect
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opwright.dispatch.entry import is_immutable
from opwright.frontend.classes import (
    FIELDS,
    METHODS,
    has_only_fields,
    is_generated,
    is_plain_class,
    is_record,
    is_slotted_class,
    is_written_in_python,
    library_bases,
    members_of,
)
from opwright.frontend.noticing import is_noticed, noticing_output
from opwright.frontend.purity import is_library_constant, is_pure, is_pure_attribute, package_of
from opwright.frontend.reach import ATOMS, slot_value, slots_of
from opwright.frontend.rebinding import original_of
from opwright.frontend.usage import Missing, Read, builtins_of, cells_of, contents, tells_time, usage_of
from opwright.runtime.native import runtime
from opwright.runtime.words import DICTIONARY_VERSION, Guard
from opwright.transforms.record import ObjectOp, Opaque, WeaklyBound, WeaklyGiven, is_module_op, record_of
from opwright.transforms.reuse import Traces
from opwright.transforms.watched import Numbers, Watched, items_of, words_of

_MOST_ITEMS = 256  # of a list or a dictionary that is watched
_MOST_COMPARED = 8 << 20  # bytes of arrays; comparing more on each call would take longer than tracing again
_HAS_VERSIONS = sys.version_info < (3, 14)
_LISTING = {"numpy", "scipy", "opwright"}  # `dir` gives the names that they load lazily
_OP_FIELDS = {"jvp", "vjp", "opwright"}  # its record stands for these
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
# What the libraries' decorators return. Each is as pure as what it closes over.
_DECORATED = {"context_decorator.<locals>.decorate_context", "contextmanager.<locals>.helper"}

_ENUM_FIELDS = {"_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_"}
# What pure code asks of an object that it is given, as `np.sum` calls its `sum`
_ASKED_BY_LIBRARIES = {
    *[name for name in vars(np.ndarray) if not name.startswith("_")],
    *[name for name, member in vars(np).items() if isinstance(member, np.ufunc)],
    *("keys", "items", "values", "matvec", "rmatvec", "matmat", "rmatmat"),
    *("__array__", "__array_interface__", "__array_struct__", "__array_priority__", "__deepcopy__"),
}
_TYPE = 8, 8  # the offset and the bytes of an object's type
_REFERENT = 16, 8  # those of a weak reference's object
_ARRAY_FIELDS = 16, 52  # those of an array's data, rank, shape, strides, base, type and flags

_extending = threading.Lock()


def _version(space: Mapping[str, Any]) -> int:
    return ctypes.c_uint64.from_address(id(space) + 8 * DICTIONARY_VERSION).value


class _NotFixed(Exception):
    """Ends the search. The guards so far lead to the cause, so they fail if it goes away."""


def _require(condition: bool) -> None:
    if not condition:
        raise _NotFixed


class Captures:
    """`is_fixed` says whether all is pure, immutable or watched. If so, a trace holds for as long as `is_unchanged()`.

    That is so only if `tensors`, PyTorch's tensors that it reaches, are operands of the call, and if each of NumPy's
    `arrays` is either out of the trace's sight or has been given to `watch_contents`. Without `watches_classes` both
    count as mutable, and so does a class of the user's, unless it is a plain named tuple or enumeration.
    """

    def __init__(self, *things: Any, watches_classes: bool = True) -> None:
        self._watches_classes = watches_classes
        self._guards: dict[tuple[Any, ...], Watched] = {}
        # The guards of each module are kept apart, with its names and the version that it had before they were read.
        self._modules: dict[int, tuple[Mapping[str, Any], int, dict[Any, Watched]]] = {}
        self._seen: dict[int, Any] = {id(tuple): tuple}  # which is in the layout of every call
        # A module, a class or a function that is used as a value may be asked for any attribute of an unknown value.
        self._namespaces: list[Any] = []
        self._instances: list[dict[str, Any]] = []  # the dictionary of each plain object
        self._loose: set[str] = set()
        self._probed: set[str] = set()
        self._bases: dict[type, set[type]] = {}  # for this search alone, since a library may be patched
        self._classes: set[tuple[type, bool]] = set()
        self._unowned: dict[int, Any] = {}  # by its id and its dictionary's, a reference to an object that may die
        self._compared: dict[int, int] = {}  # by identity, how many bytes of an array are watched
        self._ordinals: dict[int, int] = {}  # by identity, of the arrays, containers and closures in the order found
        self._encounters: list[int] = []  # an ordinal for each time that one of them was found
        self.tensors: list[Any] = []
        self.arrays: list[Any] = []
        self.replaceable: list[Any] | None = None  # those of them that traced values can stand for, once that is known
        self.traces = Traces()
        self.functions: set[int] = set()  # the ids of those whose code has been read
        self.assigned: set[str] = set()  # the globals and the attributes that they may assign to
        self.speakers: set[Any] = set()  # the names of the modules of functions that may print, warn or log
        self._formats = False  # whether one may make the text of an array, which depends on the print options
        self.is_fixed = self.uses_torch = self.has_stores = self.has_containers = self.has_effects = False
        self.may_test_identity = False
        with contextlib.suppress(_NotFixed):
            self._visit(things)
            self._cross()
            self.is_fixed = True
        self.visited = set(self._seen)
        guards, self._spaces = [*self._guards.values()], [space for space, *_ in self._modules.values()]
        # Cells, lists and the like have no version, so they are in doubt whenever another thread could have run.
        self._has_data = any(kind not in (Guard.CODE, Guard.DEFAULTS) for kind, *_ in guards)
        words, numbers = words_of(guards), Numbers(self._unowned)
        numbers.add(guards, 0)
        for space, version, own in self._modules.values():
            words += Guard.VERSION, id(space), len(own), version
            numbers.add(own.values(), len(words))
            words += words_of(own.values())
            guards += own.values()
        # Equal for two searches that found the same, but for which arrays, containers and closures those were
        self.outline = self._outline(guards) if self.is_fixed and self.arrays else None
        kept_alive = [part for guard in guards for part in guard if id(part) not in self._unowned]
        self._words, self._kept_alive, self._numbers = array.array("Q", words), kept_alive, numbers
        self._bind(self._words, ())
        for search in self._seen, self._guards, self._instances:  # or an object that is reached weakly could never die
            search.clear()

    def _bind(self, words: array.array[int], values: Any) -> None:
        self.guards: list[Any] = [words.tobytes(), self._spaces, self._kept_alive, values]
        self.is_unchanged = runtime().bind("guards_hold", self.guards)

    def renewed(self) -> Captures | None:
        """What a new search would find, if nothing has changed but numbers, which lead a search nowhere."""
        words = self._words[:]
        if (values := self._numbers.put_into(words)) is None:
            return None
        other = object.__new__(Captures)
        vars(other).update(vars(self), _compared={}, traces=Traces(), outline=None)
        other._bind(words, values)
        return other if other.is_unchanged() else None

    def _outline(self, guards: Iterable[Watched]) -> list[Any]:
        def spelled(thing: Any) -> Any:
            if issubclass(type(thing), tuple):
                return id(type(thing)), *map(spelled, thing)
            return repr(thing) if type(thing) in ATOMS else self._ordinals.get(id(thing), id(thing))

        headers = [(array.dtype, array.ndim) for array in self.arrays]
        others = [
            (kind, detail, expected) if kind is Guard.MEMORY else (kind, spelled((holder, detail, expected)))
            for kind, holder, detail, expected in guards
            if not (type(holder) is tuple and type(holder[0]) is np.ndarray)
        ]
        return [self._encounters, headers, others]

    def watch_contents(self, arrays: Iterable[Any]) -> bool:
        """From now on the guards also compare these arrays with copies. False, and they do not, if that is too slow."""
        spans = {id(each): byte_bounds(each) for each in arrays if id(each) not in self._compared and each.size}
        sizes = {key: high - low for key, (low, high) in spans.items()}
        if sum(sizes.values()) + sum(self._compared.values()) > _MOST_COMPARED:
            return False
        guards = [(Guard.MEMORY, None, low, ctypes.string_at(low, high - low)) for low, high in spans.values()]
        with _extending:  # these come last, when the other guards have shown that the memory is still the arrays'
            self.guards.append(guards)
            self.guards[0] += array.array("Q", words_of(guards)).tobytes()
        self._compared.update(sizes)
        return True

    def witness(self) -> Callable[[], bool]:
        """A test of whether something may have been changed since now, even if it has been changed back."""
        spaces, has_data = self._spaces, self._has_data
        versions, threads = list(map(_version, spaces)), threading.active_count()
        return lambda: versions != [*map(_version, spaces)] or (has_data and max(threads, threading.active_count()) > 1)

    def noticing(self) -> contextlib.AbstractContextManager[Any]:
        """Entered around a trace, which is not kept if it has had one of the effects that `is_fixed` allows."""
        return noticing_output(self.speakers) if self.speakers or self._formats else contextlib.nullcontext()

    def _guard(self, kind: Guard, holder: Any, expected: Any) -> Any:
        """What the first guard of this holder expects, in case another thread has changed it since."""
        return self._guards.setdefault((kind, id(holder)), (kind, holder, None, expected))[3]

    def _watch(self, space: Mapping[str, Any], name: str, is_module: bool = False) -> Any:
        """The value of a name. Only a module's version is trusted, since an object's attributes may bypass theirs."""
        guards = self._guards
        if is_module and _HAS_VERSIONS:
            if id(space) not in self._modules:
                self._modules[id(space)] = space, _version(space), {}
            guards = self._modules[id(space)][2]
        return guards.setdefault((id(space), name), (Guard.NAME, space, name, space.get(name, Missing)))[3]

    def _watch_items(self, container: Any) -> Any:
        return self._guard(Guard.ITEMS, container, items_of(container))

    def _watch_memory(self, owner: Any, address: int, size: int) -> None:
        """Guards are tested in order, so an earlier one must make sure that the memory is still the owner's."""
        key = Guard.MEMORY, id(owner), address
        self._guards.setdefault(key, (Guard.MEMORY, owner, address, ctypes.string_at(address, size)))

    def _library_bases(self, kind: type) -> set[type]:
        if kind not in self._bases:
            self._bases[kind] = library_bases(kind)
        return self._bases[kind]

    def _watch_registrations(self, kind: Any) -> None:
        """`register` changes what is an instance of an abstract class."""
        if issubclass(type(kind), abc.ABCMeta) or package_of(type(kind)) == "typing":
            self._guard(Guard.COUNTER, abc.get_cache_token, abc.get_cache_token())

    def _cross(self) -> None:
        done: set[tuple[int, str]] = set()
        while pending := [
            (each, name)
            for each in (*self._namespaces, *self._instances)
            for name in self._loose
            if (id(each), name) not in done
        ]:
            for each, name in pending:
                done.add((id(each), name))
                if type(each) is dict:  # a format string may name any attribute
                    self._visit(each if name in ("format", "format_map") else self._watch(each, name))
                elif name in self._probed or _has_attribute(each, name):
                    self._visit(self._attribute(each, name))

    def _attribute(self, thing: Any, name: str) -> Any:
        """Of a module, a class or a function. Missing if there is no more to it than the thing itself."""
        if isinstance(thing, type):
            return self._class_attribute(thing, name)
        if isinstance(thing, enum.Enum):
            return self._watch(vars(thing), name)
        if type(thing) is FunctionType:
            return Missing if name in _OP_FIELDS and record_of(thing) else self._watch(vars(thing), name)
        space = vars(thing)
        is_lazy = name not in space and _has_attribute(thing, name)
        if is_lazy:
            with contextlib.suppress(Exception):  # the function will meet the error itself, if it gets that far
                getattr(thing, name)
        found = self._watch(space, name, True)
        _require(found is not Missing or not is_lazy)  # a module that has been loaded is now there like any other name
        return found

    def _class_attribute(self, kind: type, name: str) -> Any:
        if (kind, False) not in self._classes and not is_pure(kind):
            self._visit_class(kind, is_called=False)
        if issubclass(kind, enum.Enum) and name in kind.__members__:
            return getattr(kind, name)
        library, found = self._library_bases(kind), []
        for base in [base for base in kind.__mro__ if name in vars(base)]:
            member = self._watch(members_of(base), name) if base in library else vars(base)[name]
            function = getattr(member, "__func__", member)
            if base not in library or (type(function) is FunctionType and package_of(function) != package_of(base)):
                found.append(member)  # the user's own, or one that has been patched in
        self._visit(tuple(found[1:]))  # `super` leads to these
        return found[0] if found else Missing

    def _visit(self, thing: Any) -> None:
        kind = type(thing)
        if kind is np.ndarray or kind is list or kind is dict:
            self._encounters.append(self._ordinals.setdefault(id(thing), len(self._ordinals)))
        if thing is Missing or id(thing) in self._seen or (kind in ATOMS and not tells_time(thing)):
            return
        self._seen[id(thing)] = thing
        if kind is FunctionType and (record := record_of(thing)):
            if record.sources:
                self._visit(self._watch(vars(record), "sources"))
                self._namespaces.append(thing)
        elif kind is ObjectOp:
            self._visit(self._watch(vars(thing), "op"))
        elif is_module_op(thing):
            self._visit(thing.fused_op)
        elif kind is WeaklyBound or kind is WeaklyGiven:
            references = [thing.reference] if kind is WeaklyBound else thing.references
            self._visit((*map(self._referent, references), thing.function))
        elif issubclass(kind, Opaque):
            self.has_effects = True
            self._visit(thing.result)
        elif issubclass(kind, tuple | frozenset):
            for item in thing:
                self._visit(item)
            if kind is not tuple and package_of(kind) not in ("sys", "opwright"):  # as for `sys.float_info`
                self._visit(kind)
            _require(not hasattr(thing, "__dict__"))
        elif kind in (list, dict, SimpleNamespace):
            container = vars(thing) if kind is SimpleNamespace else thing
            _require(len(container) <= _MOST_ITEMS)
            self.has_containers = True
            self._visit(self._watch_items(container))
        elif kind is np.ndarray:
            self._visit_array(thing)
        elif kind is weakref.ref:
            target = type(thing())  # guards would keep one of these alive
            _require(target is not np.ndarray and not is_plain_class(target) and not is_slotted_class(target))
            self._visit(thing())
        elif kind is slice:
            self._visit((thing.start, thing.stop, thing.step))
        elif kind is ModuleType:
            self._namespaces.append(thing)
        elif issubclass(kind, enum.Enum) and not is_library_constant(thing):
            self._visit(kind)
            self._visit_member(thing)
        elif is_library_constant(thing) or kind.__name__ in FIELDS or thing is NotImplemented:
            pass
        elif kind.__name__ == "ArrayImpl" and package_of(kind) == "jaxlib":  # JAX's arrays never change
            _require(self._watches_classes)
        elif (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor | torch.nn.Module):
            _require(self._watches_classes)
            (self._visit_tensor if issubclass(kind, torch.Tensor) else self._visit_module)(thing, torch)
        elif self._watches_classes and (is_plain_class(kind) or is_slotted_class(kind)):
            self._visit_instance(thing)
        elif callable(thing) or kind in (classmethod, property):
            self._visit_callable(thing)
        else:
            _require(not tells_time(thing))
            _require(is_immutable(thing) and (package_of(kind) == "opwright" or not hasattr(thing, "__dict__")))

    def _visit_member(self, member: enum.Enum) -> None:
        self._visit(member._value_)
        for name in list(vars(member)):
            if name not in _ENUM_FIELDS:
                _require(self._watches_classes)
                self._visit(self._watch(vars(member), name))
        self._namespaces.append(member)  # for the attributes that it may be given later

    def _visit_array(self, array: Any) -> None:
        """All but its elements is watched, so that a plan may hold their address."""
        _require(self._watches_classes and array.dtype.kind in "biufcV" and array.dtype.names is None)
        owner = array, array.dtype  # no other type can then come to have this one's address
        self._watch_memory(owner, id(array) + _ARRAY_FIELDS[0], _ARRAY_FIELDS[1])
        for field in (4, 5) if array.ndim else ():  # the words that point to its shape and its strides
            self._watch_memory(owner, ctypes.c_uint64.from_address(id(array) + 8 * field).value, 8 * array.ndim)
        self.arrays.append(array)

    def _referent(self, reference: weakref.ref[Any]) -> Any:
        """The guards have only the addresses of the object and its dictionary. The first one fails once it has died."""
        self._watch_memory(reference, id(reference) + _REFERENT[0], _REFERENT[1])
        _require((owner := reference()) is not None)
        if is_plain_class(type(owner)):
            self._unowned |= dict.fromkeys([id(owner), id(vars(owner))], reference)
        return owner

    def _visit_instance(self, thing: Any) -> None:
        self.has_containers = True
        self._watch_memory(thing, id(thing) + _TYPE[0], _TYPE[1])
        (self._visit_attributes if type(thing).__dictoffset__ else self._visit_slots)(thing)
        self._visit_class(type(thing), is_called=False)
        self._loose.update(name for name in object.__dir__(thing) if name in _ASKED_BY_LIBRARIES)

    def _visit_slots(self, thing: Any) -> None:
        """Their addresses follow its type. The guard keeps the values alive, so that no others come to have those."""
        values, first = tuple([slot_value(slot, thing) for slot in slots_of(type(thing))]), sum(_TYPE)
        self._watch_memory((thing, values), id(thing) + first, type(thing).__basicsize__ - first)
        _require(
            all(slot_value(slot, thing) is value for slot, value in zip(slots_of(type(thing)), values, strict=True))
        )
        self._visit(values)

    def _visit_attributes(self, thing: Any) -> None:
        attributes = self._guard(Guard.ATTRIBUTES, thing, vars(thing))
        _require(type(attributes) is dict)
        self._instances.append(attributes)
        if any("__match_args__" in vars(base) or is_record(base) for base in type(thing).__mro__):
            self._visit(attributes)  # a pattern or `asdict` reads them without their names

    def _visit_tensor(self, tensor: Any, torch: Any) -> None:
        """Autograd would go through the history of an operand even if the function never used it."""
        is_exported = type(tensor).__name__ == "FakeTensor"  # torch.export puts those in place of a module's own.
        _require((is_exported or type(tensor) in (torch.Tensor, torch.nn.Parameter)) and tensor.is_leaf)
        if not is_exported:
            self._visit(vars(tensor))
        self.tensors.append(tensor)

    def _visit_module(self, module: Any, torch: Any) -> None:
        self._loose.update(("forward", "__call__"))
        self._visit_class(type(module), is_called=False)
        everywhere = vars(torch.nn.modules.module)
        names = [name for name in everywhere if name.startswith("_global_") and "hooks" in name]
        for hooks in [everywhere[name] for name in names if "registration" not in name]:  # No call runs the others.
            _require(not self._watch_items(hooks))
        for item in self._watch_items(vars(module)):
            if type(item) is collections.OrderedDict:  # its hooks
                self._visit(self._watch_items(item))
            elif item is not module._non_persistent_buffers_set:
                self._visit(item)

    def _visit_callable(self, thing: Any) -> None:
        kind = type(thing)
        self._watch_registrations(thing)
        if kind is functools.partial:
            self._visit((thing.func, thing.args, self._watch_items(thing.keywords)))
        elif kind in (staticmethod, classmethod):
            self._visit(thing.__func__)
        elif kind is property:
            self._visit((thing.fget, thing.fset))
        elif kind is MethodType:
            self._visit_method(thing)
        elif kind in _DESCRIPTORS:
            owners = thing.__objclass__, *type.__subclasses__(thing.__objclass__)  # a tensor's methods are its base's
            _require(is_pure_attribute(thing.__name__) and any(map(is_pure, owners)))
        elif is_pure(thing):
            self.uses_torch |= package_of(thing) == "torch"
        elif kind is BuiltinFunctionType and not isinstance(thing.__self__, ModuleType | None):
            _require(is_pure_attribute(thing.__name__))
            self._visit(thing.__self__)  # a bound method, such as a dictionary's get
        elif isinstance(thing, type):
            self._visit_class(thing, is_called=True)
        else:
            _require(kind is FunctionType)
            self._visit_function(thing)

    def _visit_method(self, method: MethodType) -> None:
        owner, function = method.__self__, method.__func__
        if package_of(function) != "torch":
            self._visit((owner, function))
        else:  # `apply` of an autograd function, or how `torch.no_grad()` copies itself when it is a decorator
            self._visit(type(owner) if function.__name__ == "clone" else owner)

    def _visit_class(self, kind: type, is_called: bool) -> None:
        """Unless the class itself `is_called`, its constructor does not run."""
        if (kind, is_called) in self._classes:
            return
        self._classes.add((kind, is_called))
        library = self._library_bases(kind)
        own = [base for base in kind.__mro__ if base not in library]
        _require(type(kind) in (type, abc.ABCMeta, *map(type, library)))
        self.uses_torch |= any(package_of(base) == "torch" for base in library)
        if issubclass(kind, enum.Enum):
            self._visit(tuple(kind.__members__.values()))
        if issubclass(kind, tuple | enum.Enum) and all(map(has_only_fields, own)):
            return
        _require(self._watches_classes and all(map(is_written_in_python, own)))
        self._namespaces.append(kind)
        for base in own:
            self._watch_items(members_of(base))
            for name, member in members_of(base).copy().items():
                # Python calls the special methods, and a library those that override its own, such as `forward`.
                may_run = name.startswith("__") or any(hasattr(other, name) for other in library)
                if (
                    may_run
                    and (is_called or name != "__init__")
                    and isinstance(member, METHODS)
                    and not is_generated(member)
                ):
                    self._visit(member)

    def _visit_function(self, function: FunctionType) -> None:
        key, function = id(function), original_of(function)
        code, cells = function.__code__, cells_of(function)
        if code.co_qualname in _DECORATED and package_of(function) in ("torch", "contextlib"):
            self._visit(tuple(map(contents, cells.values())))
            return
        self._namespaces.append(function)
        for part in (function, vars(function), *cells.values()) if cells else ():  # the next closure has others
            self._ordinals.setdefault(id(part), len(self._ordinals))
        self._guard(Guard.CODE, function, code)  # notebooks reload code in place
        defaults = function.__defaults__
        self._guard(Guard.DEFAULTS, function, Missing if defaults is None else defaults)
        usage = usage_of(code)
        known = {"random"} - usage.loose  # `_follow` sees whose attribute it is
        _require(all(map(is_pure_attribute, usage.names - known)) and not usage.tells_time)
        self._formats |= usage.formats
        self.functions.add(key)
        self.may_test_identity |= bool(usage.identity_tests)
        self.assigned |= usage.rebound | usage.probed
        self._loose |= usage.loose
        self._probed |= usage.probed
        self.has_stores |= bool(usage.stores)
        self._visit(defaults)
        for name in function.__kwdefaults__ or ():
            self._visit(self._watch(function.__kwdefaults__ or {}, name))
        for name in usage.modules(function.__globals__):
            module = sys.modules.get(name) or self._watch(sys.modules, name)
            _require(module is not Missing)
            self._visit(module)
        for read in usage.reads:
            if read.scope == "free":
                found = self._guard(Guard.CELL, cells[read.name], contents(cells[read.name]))
            elif (found := self._watch(function.__globals__, read.name, True)) is Missing:
                found = self._watch(builtins_of(function), read.name, True)  # a global may come to hide it
            self._follow(found, read, function)

    def _follow(self, thing: Any, read: Read, reader: FunctionType) -> None:
        logging = sys.modules.get("logging")  # it is slow to import
        is_ours = thing is sys.modules["opwright"]  # whose random numbers are functions of a key
        _require("random" not in (read.attributes[1:] if is_ours else read.attributes))
        for position, name in enumerate(read.attributes):
            is_logger = logging and type(thing) in (logging.Logger, logging.RootLogger)
            if logging and is_logger and read.attributes[position:] == (name,):
                _require(self._watch(vars(thing), name) is Missing)
                thing = self._watch(members_of(logging.Logger), name)
                _require(thing is not Missing)
                break
            if type(thing) is not ModuleType:
                self._visit(thing)
            if type(thing) not in (ModuleType, FunctionType) and not isinstance(thing, type):
                self._loose.update(read.attributes[position:])
                return
            if isinstance(thing, type):  # a method may go on to ask for any attribute
                self._loose.update(read.attributes[position:])
            thing = self._attribute(thing, name)
        if read.attributes[-1:] == ("finfo",) and package_of(thing) == "torch":
            _require(read.role != "called" or read.arguments > 0)  # it would go by the default type
        if read.role == "called" and self._watches_classes and is_noticed(thing):
            self.speakers.add(reader.__globals__.get("__name__"))
            return
        if read.key is not Missing and type(thing) is dict and len(thing) > _MOST_ITEMS:
            self.has_containers = True
            thing = self._watch(thing, read.key)
        if read.role == "tested":
            self._watch_registrations(thing)
        is_probe = read.role == "probe" and (thing is getattr or thing is hasattr)
        if not is_probe and not (read.role == "tested" and isinstance(thing, type)):
            self._visit(thing)


def _has_attribute(thing: Any, name: str) -> bool:
    if isinstance(thing, enum.Enum) and name in ("name", "value"):  # which cannot be assigned to
        return False
    if isinstance(thing, type | enum.Enum):
        return inspect.getattr_static(thing, name, Missing) is not Missing
    space = vars(thing)
    lazy = space.get("__getattr__")
    if name in space or lazy is None:
        return name in space
    if package_of(lazy) == "torch":
        return name in space.get("_lazy_modules", ())
    return package_of(lazy) not in _LISTING or name in dir(thing)
