"""What a function's code does with the names that it uses."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from opwright.frontend.bytecode import Decompiled, Expression, Store, decompiled


class Missing:
    """Stands for an unbound name. Unlike an instance, a class keeps its identity when it is pickled."""


class Writes(IntEnum):
    """Which arrays some code may write to."""

    NONE = 0
    OWN = 1  # those that it has made itself
    ANY = 2


class Read(NamedTuple):
    """A global or a free variable, and the attributes that follow it, as in `np.linalg.norm`."""

    scope: str
    name: str
    attributes: tuple[str, ...]
    role: str  # "called"; "tested" by isinstance; "probe", which is getattr or hasattr with a literal name; or "value"
    arguments: int = 0  # of a call, up to the last positional one that could be an array
    key: Any = Missing  # if all that is used of it is the item with this literal key


_MANY_ARGUMENTS = 99
_VARIABLES = ("global", "free", "local")
# Functions and methods that write to an array that they are given. So do PyTorch's whose names end in an underscore.
_WRITERS = {
    "fill", "sort", "partition", "put", "resize", "setfield", "byteswap", "itemset", "at", "copyto", "place", "putmask",
    "fill_diagonal", "put_along_axis", "shuffle", "readinto", "nditer", "set", "set_value", "assign", "setitem",
    "__setitem__", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul", "iand", "ior", "ixor",
    "ilshift", "irshift", "setattr", "exec", "eval", "methodcaller",
}  # fmt: skip
_WRITING_KEYWORDS = ("out", "overwrite", "inplace", "copy")
_CONTAINER_WRITERS = {
    "append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "pop", "popitem", "clear",
    "remove", "reverse", "put_nowait", "__setattr__", "insort", "heappush",
}  # fmt: skip
# How many arguments NumPy's functions take before `out`, which may be passed by position
_BEFORE_OUT = {
    **dict.fromkeys(("max", "min", "amax", "amin", "nanmax", "nanmin", "argmax", "argmin", "any", "all", "ptp"), 2),
    **dict.fromkeys(("dot", "outer", "round", "around", "choose", "concatenate", "stack", "median", "nan_to_num"), 2),
    **dict.fromkeys(("sum", "prod", "mean", "std", "var", "cumsum", "cumprod", "clip", "take", "compress"), 3),
    **dict.fromkeys(("nansum", "nanprod", "nanmean", "nanstd", "nanvar", "reduce", "accumulate", "quantile"), 3),
}
# Their results never share memory with their arguments, as that of `.conj()` may.
MAKERS = {
    "zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like", "full_like", "eye", "arange", "linspace",
    "copy", "clone", "where", "sum", "mean", "dot", "list", "dict", "len", "float", "int", "relu", "softmax",
    *[name for name, member in vars(np).items() if isinstance(member, np.ufunc) and "conj" not in name],
}  # fmt: skip


_FORMATTERS = {"str", "repr", "ascii", "format", "format_map"}
_NEVER_OPERANDS = ("dtype", "__class__", "device", "layout")  # attributes


def tells_time(thing: Any) -> bool:
    """Whether it is text that NumPy reads as the present date, or a constant with such text in it."""
    if type(thing) in (tuple, frozenset):
        return any(map(tells_time, thing))
    return type(thing) is str and len(thing) <= len("today") and thing.lower() in ("now", "today")


def is_writer(name: str) -> bool:
    return name in _WRITERS or (name.endswith("_") and not name.startswith("_") and not hasattr(np, name))


def contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Missing


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def builtins_of(function: Any) -> dict[str, Any]:
    found: dict[str, Any] = function.__builtins__
    return found


def home_of(thing: Any) -> str:
    """The module that defines a function or a class, whatever `functools.wraps` has made it claim."""
    found = thing.__globals__.get("__name__") if type(thing) is FunctionType else getattr(thing, "__module__", "")
    return found if isinstance(found, str) else ""


def _positional(call: Expression) -> Sequence[Expression]:
    return call.parts[1 : len(call.parts) - len(call.name or ())]


def _arrays_in(call: Expression) -> int:
    if call.name is None:  # as in `f(*args)`
        return _MANY_ARGUMENTS
    return max((i + 1 for i, part in enumerate(_positional(call)) if part.kind not in ("constant", "new")), default=0)


def _is_global(expression: Expression, *names: str) -> bool:
    return expression.kind == "global" and expression.name in names


def _chain(expression: Expression) -> tuple[Expression, tuple[str, ...]]:
    attributes: list[str] = []
    while expression.kind == "attribute":
        attributes.append(expression.name)
        expression = expression.parts[0]
    return expression, tuple(attributes[::-1])


def _may_be_operand(side: Expression) -> bool:
    is_type = side.kind == "call" and _is_global(side.parts[0], "type")
    return not (is_type or side.kind == "constant" or (side.kind == "attribute" and side.name in _NEVER_OPERANDS))


def _as_read(expression: Expression) -> Read | None:
    root, attributes = _chain(expression)
    return Read(root.kind, root.name, attributes, "value") if root.kind in ("global", "free") else None


def _members(expression: Expression) -> Iterator[Expression]:
    """The classes in `A`, `(A, B)` or `A | B`."""
    yield expression
    for part in expression.parts if expression.kind == "new" else ():
        yield from _members(part)


class Usage:
    """Of a function, and of the functions, classes and comprehensions in it."""

    def __init__(self, code: CodeType) -> None:
        self.reads: set[Read] = set()
        self.imports: set[tuple[str, int]] = set()  # each with the number of dots before it
        self.names: set[str] = set()  # of all attributes
        self.loose: set[str] = set()  # the attributes of values that are not known, such as local variables
        self.probed: set[str] = set()  # those of them that need not exist
        self.stores: list[tuple[int, set[Any]]] = []  # a line that may change an object, and the names that it uses
        self.may_leave = False  # whether one of those may leave a traced value behind, as `self.n += 1` cannot
        self.filled: set[str | None] = set()  # the names of the containers that it may be left in; None is any
        self.assigned: set[str] = set()  # the attributes and variables that may come to name other containers
        self.rebound: set[str] = set()  # the globals that it assigns to
        self.writes = Writes.NONE
        self.most_arguments = 0  # in a call of a value that is not known
        # By code and offset, what `type` is about to be given. None is any local variable.
        self.type_tests: dict[CodeType, dict[int, Sequence[Expression] | None]] = {}
        # The sides of each `is` that may be given a traced value. None is a side that is not a global or free variable.
        self.identity_tests: list[list[Read | None]] = []
        self.formats = self.tells_time = self.compares_locals = False
        for part in decompiled(code):
            self._add_reads(part)
            self._add_writes(part)
            self.identity_tests += [
                list(map(_as_read, sides)) for sides in part.identity_tests if all(map(_may_be_operand, sides))
            ]
            self.compares_locals |= any(a.kind == b.kind == "local" for a, b in part.identity_tests)
            self.formats |= part.formats or any(type(c) is str and "%" in c for c in part.code.co_consts)
            self.tells_time |= tells_time(part.code.co_consts)
        called = self.names.union(read.name for read in self.reads if read.role != "tested")
        self.formats |= not called.isdisjoint(_FORMATTERS)
        if not called.isdisjoint(("is_", "is_not")) or any(read[:3] == ("global", "id", ()) for read in self.reads):
            self.identity_tests.append([None, None])

    def _add_reads(self, part: Decompiled) -> None:
        calls = {each.parts[0]: each for each in part.expressions if each.kind == "call"}
        passed = {argument: call for call in calls.values() for argument in call.parts[1:]}
        extended = {each.parts[0] for each in part.expressions if each.kind == "attribute"}.difference(part.copied)
        tests = [call for function, call in calls.items() if _is_global(function, "isinstance", "issubclass")]
        tested = {member for call in tests for member in _members(call.parts[-1])}
        items = [each.parts for each in part.expressions if each.kind == "item" and len(each.parts) == 2]
        keys = {whole: key.name for whole, key in items if key.kind == "constant" and type(key.name) in (str, int)}
        for each in part.expressions:
            if each.kind == "import":
                self.imports.add(each.name)
            if each in extended or each.kind not in ("attribute", *_VARIABLES):
                continue
            (root, attributes), call = _chain(each), calls.get(each)
            self.names.update(attributes)
            role = "called" if call else "tested" if each in tested else "value"
            if call and _is_global(each, "getattr", "hasattr") and call.name == () and len(call.parts) > 2:
                role = self._probe(call.parts[2])
            if root.kind in ("global", "free"):
                key = Missing if each in part.copied else keys.get(each, Missing)
                self.reads.add(Read(root.kind, root.name, attributes, role, _arrays_in(call) if call else 0, key))
            else:
                self.loose.update(attributes)
            if _is_global(each, "type") and role != "tested":
                user = call or passed.get(each)
                self.type_tests.setdefault(part.code, {})[each.offset] = user.parts[1:] if user else None
        unknown = [call for function, call in calls.items() if _chain(function)[0].kind not in ("global", "free")]
        self.most_arguments = max(self.most_arguments, *map(_arrays_in, unknown), 0)

    def _probe(self, name: Expression) -> str:
        if name.kind != "constant" or type(name.name) is not str:
            return "called"
        for names in self.names, self.loose, self.probed:
            names.add(name.name)
        return "probe"

    def _add_writes(self, part: Decompiled) -> None:
        own = _own_variables(part)
        for target, value, line in part.stores:
            if target.kind == "global":
                self.rebound.add(target.name)
            elif target.kind == "attribute":
                self.probed.add(target.name)
            if target.kind in ("attribute", "global", "free") and value.kind not in ("constant", "updated"):
                self.assigned.add(target.name)
            is_write = target.kind in ("item", "updated")
            if is_write or (target.kind == "attribute" and target.name in ("flat", "real", "imag", "shape", "dtype")):
                self.writes = max(self.writes, Writes.OWN if _is_own(target.parts[0], own) else Writes.ANY)
            if target.kind != "local" and not (is_write and _is_own(target.parts[0], own)):
                self.stores.append((line, set(_names_in(target))))
                if not all(map(_is_constant, (value, *target.parts[1:]))):
                    self._leaves_in(target.parts[0] if is_write else None)
        for call in part.expressions:
            if call.kind == "call" and call.parts[0].kind in ("attribute", *_VARIABLES):
                self._add_call(call, part.code, own)
        if any(map(is_writer, self.names)) or "out" in part.code.co_consts:  # as in `**{"out": a}`
            self.writes = Writes.ANY

    def _add_call(self, call: Expression, code: CodeType, own: set[str]) -> None:
        function = call.parts[0]
        root, attributes = _chain(function)
        is_method = bool(attributes) and root.name not in ("np", "numpy")
        has_out = bool(attributes) and _arrays_in(call) + is_method > _BEFORE_OUT.get(
            function.name, 2 * _MANY_ARGUMENTS
        )
        if has_out or any(keyword.startswith(_WRITING_KEYWORDS) for keyword in call.name or ()):
            self.writes = Writes.ANY
        is_on_own = bool(attributes) and _is_own(function.parts[0], own)
        if (function.name in _CONTAINER_WRITERS or is_writer(function.name)) and not is_on_own:
            line = next(line for start, end, line in code.co_lines() if start <= call.offset < end)
            self.stores.append((line or code.co_firstlineno, set(_names_in(call))))
            if not all(map(_is_constant, call.parts[1:])):
                is_method = bool(attributes) and function.name not in ("insort", "heappush", "setitem", "iadd")
                self._leaves_in(
                    function.parts[0] if is_method and not _is_global(function.parts[0], "list", "dict") else call
                )

    def _leaves_in(self, container: Expression | None) -> None:
        self.may_leave = True
        if container:
            self.filled.add(container.name if container.kind in ("attribute", "global", "free") else None)

    def modules(self, space: Mapping[str, Any]) -> Iterator[str]:
        """The full names of those that it imports. `space` is the function's globals."""
        for name, dots in self.imports:
            package = space.get("__package__")
            full = importlib.util.resolve_name("." * dots + name, package) if dots and package else name
            yield from (full,) if dots else (full.partition(".")[0], full)


def _names_in(expression: Expression) -> Iterator[Any]:
    if type(expression.name) is str:
        yield expression.name
    for part in expression.parts:
        yield from _names_in(part)


def _is_constant(value: Expression) -> bool:
    """Or an update by a constant, whose result is traced only if another store has made it so."""
    if value.kind == "updated":
        return value.parts[0].kind != "local" and _is_constant(value.parts[1])
    return value.kind == "constant"


def _is_own(value: Expression, own: set[str]) -> bool:
    """Whether it is certain not to be an array, or a view of one, that came from outside the function."""
    if value.kind == "call":
        return value.parts[0].kind in ("attribute", "global") and value.parts[0].name in MAKERS
    if value.kind == "updated":
        return _is_own(value.parts[0], own)
    return value.name in own if value.kind == "local" else value.kind in ("constant", "new")


def _own_variables(part: Decompiled) -> set[str]:
    code = part.code
    stores: list[Store] = [store for store in part.stores if store.target.kind == "local"]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    own = {store.target.name for store in stores}.difference(parameters, code.co_cellvars, code.co_freevars)
    while doubtful := {target.name for target, value, _ in stores if target.name in own and not _is_own(value, own)}:
        own -= doubtful
    return own


usage_of = functools.lru_cache(maxsize=2048)(Usage)
