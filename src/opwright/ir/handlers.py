"""Which errors a user's code catches. An op raises some only when it runs, or never, and a handler would miss those."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from opwright.ir.refusals import is_users

_LOADS = ("LOAD_GLOBAL", "LOAD_ATTR", "BUILD_TUPLE", "EXTENDED_ARG")
_SPELLED = {"LOAD_GLOBAL": " ", "LOAD_ATTR": "."}  # what comes before the name in the source


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


@functools.lru_cache(1024)
def _names(code: CodeType) -> frozenset[str]:
    """The global names in its except clauses, with their attributes. A clause that has none may catch anything."""
    steps, names = list(dis.get_instructions(code)) if code.co_exceptiontable else [], set()
    for position, step in enumerate(steps):
        if step.opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
            clause = itertools.takewhile(lambda each: each.opname in _LOADS, steps[position - 1 :: -1])
            spelled = "".join([_SPELLED[each.opname] + each.argval for each in clause if each.opname in _SPELLED][::-1])
            names |= set(spelled.split() if " " in spelled else ["Exception"])
        elif step.opname == "PUSH_EXC_INFO" and steps[position + 1].opname == "POP_TOP":
            names.add("Exception")
    return frozenset(names.union(code.co_names) if steps and "suppress" in code.co_names else names)


def _named(dotted: str, space: Mapping[str, Any]) -> Any:
    first, *attributes = dotted.split(".")
    found = space.get(first, vars(builtins).get(first))
    return functools.reduce(lambda thing, name: inspect.getattr_static(thing, name, None), attributes, found)


def catches(code: CodeType, space: Mapping[str, Any], *errors: type[Exception]) -> bool:
    """Whether it has a handler for one of the errors. `space` has its globals."""
    named = [_named(name, space) for name in _names(code)]
    kinds = [kind for each in named for kind in (each if type(each) is tuple else [each]) if isinstance(kind, type)]
    return any(kind in error.__mro__ and kind is not object for error in errors for kind in kinds)


def is_caught(error: type[Exception]) -> bool:
    """Whether the function that is being traced is now in a block that may catch the error."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "opwright.dispatch.call":  # where the trace began
        if is_users(frame) and catches(frame.f_code, frame.f_globals, error):
            blocks = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
            if any(block.start <= frame.f_lasti < block.end for block in blocks):
                return True
        frame = frame.f_back
    return False
