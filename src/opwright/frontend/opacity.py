"""Where code uses a value without looking at what it is, so that a stand-in for it cannot be noticed.

A use is opaque if it calls the value, or takes an attribute or an item of it. Storing it in a variable is opaque if all
uses of that variable are, and so is a loop over it with such a variable. `f is g` and `{f: 1}` are not opaque.
"""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import itertools
from collections.abc import Iterable
from types import CodeType, FunctionType

import numpy as np

from opwright.frontend.bytecode import Decompiled, Expression, decompiled
from opwright.ir.handlers import codes_in

_SEE_VARIABLES = frozenset(["locals", "vars", "eval", "exec", "super", "breakpoint"])
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PREFIX, _CACHE = dis.opmap["EXTENDED_ARG"], dis.opmap["CACHE"]


class Use(enum.Enum):
    CALLED = enum.auto()  # at once
    OPAQUE = enum.auto()


def _words(code: CodeType, offset: int) -> range:
    """The offsets at which a frame may be while it runs an instruction: its prefixes, itself and its caches."""
    raw, end = code.co_code, offset
    while raw[end] == _PREFIX:
        end += 2
    end += 2
    while end < len(raw) and raw[end] == _CACHE:
        end += 2
    return range(offset, end, 2)


def _operation(code: CodeType, each: Expression) -> str:
    return next(dis.opname[code.co_code[i]] for i in _words(code, each.offset) if code.co_code[i] != _PREFIX)


def _called_variables(part: Decompiled) -> set[str]:
    found = set()
    for callee in [each.parts[0] for each in part.expressions if each.kind == "call"]:
        if callee.kind == "attribute" and hasattr(np.ndarray, callee.name):
            continue
        while callee.kind in ("attribute", "item"):
            callee = callee.parts[0]
        found.add(callee.name if callee.kind == "local" else "")
    return found


class Opacity:
    """Of a function's own code. Variables of one name in the functions inside it count as one."""

    def __init__(self, code: CodeType) -> None:
        parts = decompiled(code)
        self._uses: dict[Expression, Use] = {}
        self._flows: list[tuple[list[Expression], str]] = []  # each is opaque if the variable of that name is
        self._loads: list[Expression] = []
        self.seen: set[str] = set()  # the local and free variables that have a use which is not opaque
        self.rebinds: set[str] = set()  # the free variables that are assigned to
        self.imports = False
        for part in parts:
            self._add(part)
        names = {name for part in parts for name in part.code.co_names}
        stores = [
            (part is parts[0] and operation == "STORE_GLOBAL", target.name)
            for part in parts
            for target, _, _ in part.stores
            if target.kind == "global" and (operation := _operation(part.code, target)).endswith("GLOBAL")
        ]
        self.stored_globals = tuple({name for _, name in stores})
        # Whether it may change its globals in another way than by a store that comes before it returns
        is_later = bool(stores and code.co_flags & _RUNS_LATER) or not all(is_plain for is_plain, _ in stores)
        self.needs_globals = is_later or not names.isdisjoint(("globals", "exec"))
        self.warns = "warn" in names
        if not names.isdisjoint(_SEE_VARIABLES):
            self.seen.update(name for part in parts for name in part.code.co_varnames + part.code.co_cellvars)
            self.seen.update(code.co_freevars)
        self._settle()
        self.sites = {
            offset: self._uses[each]
            for each in parts[0].expressions
            if each in self._uses and each.kind in ("global", "attribute", "item", "import", "call")
            for offset in _words(code, each.offset)
        }
        # Those that are called, or whose methods are, with their positions. An array's methods lead nowhere.
        called = set().union(*map(_called_variables, parts))
        self.called_parameters = {
            name: position if position < code.co_argcount else -1
            for position, name in enumerate(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            if name not in self.seen and name in called
        }
        del self._uses, self._flows, self._loads

    def _add(self, part: Decompiled) -> None:
        code, targets, found = part.code, {store.target for store in part.stores}, {}
        for each in part.expressions:
            if each.kind == "call":
                found[each.parts[0]] = Use.CALLED
            elif each.kind == "attribute" or (each.kind == "item" and each not in targets):
                found[each.parts[0]] = Use.OPAQUE
            elif each.kind in ("local", "free") and each not in targets:
                is_cell = each.name in code.co_cellvars + code.co_freevars
                if not is_cell or _operation(code, each).endswith("DEREF"):  # or else it only makes a closure
                    self._loads.append(each)
            self.imports |= each.kind == "import"
        # A value that is copied on the stack has two uses, as `a` has in `a.b += 1`.
        owners = [each.parts[0] for each in part.expressions if each.kind == "attribute"] if part.copied else []
        self._uses.update(
            {
                each: use
                for each, use in found.items()
                if each not in part.copied or owners.count(each) > part.copied.count(each)
            }
        )
        for target, value, _ in part.stores:
            if target.kind == "free":
                self.rebinds.add(target.name)
                self.seen.add(target.name)
            elif target.kind == "local" and value not in part.copied:
                self._flows.append(([*self._sources(part, value)], target.name))

    def _sources(self, part: Decompiled, value: Expression) -> list[Expression]:
        """What a variable gets its value from: the value itself, or what a loop takes it out of."""
        if value.kind == "other" and value.parts and _operation(part.code, value) == "FOR_ITER":
            iterator = value.parts[0]
            is_direct = len(iterator.parts) == 1 and _operation(part.code, iterator) == "GET_ITER"
            return [iterator.parts[0]] if is_direct and iterator.parts[0] not in part.copied else []
        return [value]

    def _settle(self) -> None:
        direct = dict(self._uses)
        while True:
            flowing = [each for sources, name in self._flows if name not in self.seen for each in sources]
            self._uses = dict.fromkeys(flowing, Use.OPAQUE) | direct
            if not (found := {each.name for each in self._loads if each not in self._uses} - self.seen):
                return
            self.seen |= found


opacity_of = functools.lru_cache(maxsize=2048)(Opacity)


def tests_identity(functions: Iterable[FunctionType]) -> bool:
    """Whether any has an `is` with something other than None, which no stand-in could pass."""
    codes = (code for function in functions for code in codes_in(function.__code__))
    steps = (pair for code in codes for pair in itertools.pairwise(dis.get_instructions(code)))
    return any(
        step.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None) for before, step in steps
    )
