"""Runs a user's function with its own view of its globals and cells, in which some objects are replaced.

`len` must give a real int and `np.zeros` a real array, so neither can hand a traced value over to us, and patching them
would show in other threads. So a function is traced as a copy, with the same code, whose names lead to other functions.
The functions and methods that it calls are copied in turn. An object is replaced only where the code cannot tell, which
`opacity.py` finds: `np.zeros(3)` calls ours, but `f is np.zeros` sees NumPy's.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, cast

from opwright.dispatch import concrete
from opwright.frontend.arrays import TracedArray
from opwright.frontend.opacity import Use, opacity_of
from opwright.frontend.purity import NOT_OPS
from opwright.frontend.reach import ATOMS, Reach
from opwright.frontend.usage import Missing, builtins_of, contents, home_of
from opwright.ir.traced import Traced
from opwright.symbolic.size import simplest

# The modules that enter something below. They are imported once traced code calls a function of Python's own.
_TOPICS, _PYTHONS = ("rolling.builtins",), ("builtins", "math")
# For a part of SciPy, the module that enters its Python functions. It is imported once traced code calls one.
_SCIPY_TOPICS = {"linalg": "numpy.scipy_linalg", "fft": "numpy.scipy_fft", "special": "numpy.scipy_special"}
_MOST_WRAPPERS = 4  # of libraries' decorators round a user's function
_MOST_OPTIONS = 16  # values of a dictionary that are looked at; unlike a list's items, they are seldom alike

_replacements: dict[int, tuple[Any, Any]] = {}  # by identity, with the original to keep that valid
# Each is given an object that is about to be called, and returns a function that does the same, or None.
CALLEES: list[Callable[[Any], Any]] = []


def replace(original: Any, replacement: Any) -> None:
    """Traced code that calls or indexes `original` gets `replacement` to do so."""
    _replacements[id(original)] = original, replacement


def is_replaced(thing: Any) -> bool:
    return id(thing) in _replacements


def _len(thing: Any, /) -> Any:
    """A real int would pin a symbolic size."""
    is_array = isinstance(thing, TracedArray) or (isinstance(thing, Traced) and hasattr(type(thing), "shape"))
    if not is_array or not thing.ndim:
        return len(thing)
    return simplest((thing if thing.is_concrete else thing.variable.latest).shape[0])


replace(len, _len)


def _reach() -> Reach | None:
    """None unless this thread is running a user's function for a trace. A copy may outlive that."""
    arrays = concrete.current.get(None)
    return cast(Reach | None, arrays and arrays.effects)


def current_reach() -> Reach:
    reach = _reach()
    assert reach is not None
    return reach


def _is_users(thing: Any, reach: Reach) -> bool:
    return reach.is_users(thing) or home_of(thing).startswith(NOT_OPS)


class StandIn:
    """Serves the opaque uses of what a cell holds. Unlike a copy of that, it sees later changes."""

    __slots__ = ("cell",)

    def __init__(self, cell: CellType) -> None:
        object.__setattr__(self, "cell", cell)

    def __getattribute__(self, name: str) -> Any:
        return _as_used(getattr(unwrapped(self), name), sys._getframe(1))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(unwrapped(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(unwrapped(self), name)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return rebound(unwrapped(self))(*args, **options)

    def __getitem__(self, key: Any) -> Any:
        thing = unwrapped(self)
        is_ours = is_replaced(thing) and not callable(thing) and _reach()
        return _as_used((_replacements[id(thing)][1] if is_ours else thing)[key], sys._getframe(1))

    def __iter__(self) -> Iterator[Any]:
        return map(_for_opaque_uses, unwrapped(self))


def _cell_of(stand_in: StandIn) -> CellType:
    cell: CellType = object.__getattribute__(stand_in, "cell")
    return cell


def unwrapped(thing: Any) -> Any:
    """What a variable of a traced function would hold in the function itself."""
    return _cell_of(thing).cell_contents if type(thing) is StandIn else thing


def _leads_on(thing: Any, reach: Reach, depth: int = _MOST_WRAPPERS) -> bool:
    """Whether something that is replaced may be reached by way of it."""
    kind = type(thing)
    if (kind is BuiltinFunctionType or kind is type) and thing.__module__ in _PYTHONS:
        _enter_topics()
    elif kind is FunctionType or kind.__module__ == "uarray":  # which makes the functions of scipy.fft
        enter_scipy(str(getattr(thing, "__module__", "")))
    if is_replaced(thing) or kind is ModuleType:
        return True
    if kind in ATOMS or not depth or kind is StandIn or issubclass(kind, Traced):
        return False
    if kind is FunctionType:
        if "opwright" in vars(thing) or type(thing.__globals__) is _Globals:  # an op makes a copy of its own
            return False
        cells = map(contents, thing.__closure__ or ())
        return _is_users(thing, reach) or any(callable(each) and _leads_on(each, reach, depth - 1) for each in cells)
    if kind is MethodType or kind is functools.partial:
        return _leads_on(thing.__func__ if kind is MethodType else thing.func, reach, depth - 1)
    if kind in (tuple, list, dict):
        items = itertools.islice(thing.values(), _MOST_OPTIONS) if kind is dict else thing[:1]
        return any(_leads_on(item, reach, depth - 1) for item in items)
    return _is_users(thing if issubclass(kind, type) else kind, reach) or any(find(thing) for find in CALLEES)


def _for_opaque_uses(thing: Any) -> Any:
    return StandIn(CellType(thing)) if (reach := _reach()) and _leads_on(thing, reach) else thing


def _as_used(thing: Any, frame: FrameType) -> Any:
    """What the instruction that a frame is running gets in place of `thing`."""
    if type(thing) in ATOMS or not _reach() or type(frame.f_globals) is not _Globals:
        return thing
    use = opacity_of(frame.f_code).sites.get(frame.f_lasti)
    return rebound(thing) if use is Use.CALLED else _for_opaque_uses(thing) if use else thing


def _import(name: str, *args: Any) -> Any:
    module, frame = builtins.__import__(name, *args), sys._getframe(1)
    has_names = len(args) > 2 and args[2]  # each name of `from a import b` is a use of its own
    return _for_opaque_uses(module) if has_names and "*" not in args[2] else _as_used(module, frame)


class _Globals(dict[str, Any]):
    """Python asks a subclass for each global that it loads. C code reads the items themselves, which are a copy."""

    __slots__ = ("builtins", "real", "stored")

    def __init__(self, function: FunctionType) -> None:
        self.real, self.builtins = function.__globals__, builtins_of(function)
        opacity = opacity_of(function.__code__)
        if opacity.warns:  # a warning is shown once for each line, which is noted here
            self.real.setdefault("__warningregistry__", {})
        super().__init__(self.real, __builtins__=self.builtins)
        self.stored = opacity.stored_globals
        for name in self.stored:  # so that an item of this name is one that Python has stored since
            self.pop(name, None)
        if opacity.imports:
            self["__builtins__"] = self.builtins | {"__import__": _import}

    def pass_on(self) -> None:
        """Python stores a global without asking a subclass, so the module gets it only afterwards."""
        for name in self.stored:
            if name in self:
                self.real[name] = self.pop(name)

    def __getitem__(self, name: str) -> Any:
        if self.stored:
            self.pass_on()
        if (thing := self.real.get(name, Missing)) is Missing:
            thing = self.builtins[name]
        return thing if name.startswith("__") else _as_used(thing, sys._getframe(1))


def real_globals(space: dict[str, Any]) -> dict[str, Any]:
    """The module's own, given those of a frame or a function."""
    return space.real if type(space) is _Globals else space


def _with(function: FunctionType, space: dict[str, Any], cells: list[CellType]) -> FunctionType:
    copy = FunctionType(function.__code__, space, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    return copy


def original_of(function: FunctionType) -> FunctionType:
    """A function that was defined inside a copy, with the globals and cells that it would otherwise have had."""
    if type(function.__globals__) is not _Globals:
        return function
    cells = [_cell_of(held) if type(held := contents(c)) is StandIn else c for c in function.__closure__ or ()]
    return _with(function, function.__globals__.real, cells)


def _needs_real_globals(function: FunctionType, reach: Reach) -> bool:
    """A global that a copy stores reaches the module late, which no other function may be able to notice."""
    opacity = opacity_of(function.__code__)
    if opacity.needs_globals or not opacity.stored_globals:
        return opacity.needs_globals
    others = [usage for each, usage in reach.functions.items() if each is not function]
    used = {name for usage in others for name in (*usage.names, *usage.rebound, *[read.name for read in usage.reads])}
    return not used.isdisjoint(opacity.stored_globals)


def _defaults(function: FunctionType, parameters: dict[str, int], given: int) -> dict[str, Any]:
    """Of those parameters that a keyword can set after so many positional arguments."""
    code, first = function.__code__, max(given, function.__code__.co_posonlyargcount)
    names = reversed(code.co_varnames[first : code.co_argcount])
    found = dict(zip(names, reversed(function.__defaults__ or ()), strict=False)) | (function.__kwdefaults__ or {})
    return {name: found[name] for name in parameters if name in found}


def _entered(copy: FunctionType, /, *args: Any, **options: Any) -> Any:
    """Calls a copy, with stand-ins for the functions and objects among its arguments."""
    called = opacity_of(copy.__code__).called_parameters
    given = [_for_opaque_uses(x) if position in called.values() else x for position, x in enumerate(args)]
    options = _defaults(copy, called, len(args)) | options
    try:
        return copy(*given, **{name: _for_opaque_uses(x) if name in called else x for name, x in options.items()})
    finally:
        cast(_Globals, copy.__globals__).pass_on()


def _callable(copy: FunctionType) -> Any:
    """Most functions need nothing between them and their callers."""
    if type(copy.__globals__) is not _Globals:
        return copy
    opacity = opacity_of(copy.__code__)
    return functools.partial(_entered, copy) if opacity.called_parameters or opacity.stored_globals else copy


def _constructed(kind: type, /, *args: Any, **options: Any) -> Any:
    thing: Any = object.__new__(kind)
    if (result := rebound(thing.__init__)(*args, **options)) is not None:
        raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return _as_used(thing, sys._getframe(1))


def _has_plain_constructor(kind: Any) -> bool:
    is_plain = type(kind) is type
    return is_plain and kind.__new__ is object.__new__ and type(kind.__init__) is FunctionType


def _copy(function: FunctionType, reach: Reach) -> FunctionType:
    opacity, is_users = opacity_of(function.__code__), _is_users(function, reach)

    def cell_for(name: str, cell: CellType) -> CellType:
        if name in opacity.rebinds or (held := contents(cell)) is Missing:
            return cell
        is_opaque = name not in opacity.seen and (is_users or callable(held))
        return CellType(StandIn(cell)) if is_opaque and _leads_on(held, reach) else cell

    space = _Globals(function) if is_users and not _needs_real_globals(function, reach) else function.__globals__
    return _with(function, space, list(map(cell_for, function.__code__.co_freevars, function.__closure__ or ())))


def _method(method: MethodType, reach: Reach) -> MethodType:
    """With a stand-in for `self`, so that the methods which it calls are copied too."""
    if type(method.__func__) is not FunctionType or not _leads_on(method.__func__, reach):
        return MethodType(rebound(method.__func__), method.__self__)
    copy, owner = _copy(method.__func__, reach), method.__self__
    code = copy.__code__
    if type(copy.__globals__) is _Globals and code.co_argcount and code.co_varnames[0] not in opacity_of(code).seen:
        owner = StandIn(CellType(owner))
    return MethodType(_callable(copy), owner)


def rebound(thing: Any) -> Any:
    """What to call in place of `thing`."""
    kind, reach = type(thing), _reach()
    if not reach or not _leads_on(thing, reach):
        return thing
    if is_replaced(thing):
        return _replacements[id(thing)][1]
    if kind is FunctionType:
        return _callable(_copy(thing, reach))
    if _has_plain_constructor(thing):
        return functools.partial(_constructed, thing)
    if kind is MethodType:
        return _method(thing, reach)
    if kind is functools.partial:
        return functools.partial(rebound(thing.func), *thing.args, **thing.keywords)
    for find in CALLEES:
        if function := find(thing):
            return rebound(function)
    call = next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)
    return _method(MethodType(call, thing), reach) if type(call) is FunctionType and _is_users(call, reach) else thing


def _partial(function: Any, /, *args: Any, **options: Any) -> Any:
    return _as_used(functools.partial(function, *args, **options), sys._getframe(1))


def _map(function: Any, /, *args: Any, **options: Any) -> Any:
    return map(rebound(function), *args, **options)


replace(functools.partial, _partial)
replace(map, _map)


@functools.cache
def _enter_topics() -> None:
    for topic in _TOPICS:
        importlib.import_module(f"opwright.frontend.{topic}")


@functools.lru_cache(1024)
def enter_scipy(module: str) -> None:
    package, part, *_ = *module.split("."), None
    if package == "scipy" and part in _SCIPY_TOPICS:
        importlib.import_module(f"opwright.frontend.{_SCIPY_TOPICS[part]}")


def for_tracing(function: Any) -> Any:
    """What a trace runs in place of a user's function."""
    return rebound(function)
