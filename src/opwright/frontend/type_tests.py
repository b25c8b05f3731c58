"""`type(x)` does not ask `__class__`, so it would show a traced value for what it is, and take another branch.

A function that has it runs under a tracer, as under a debugger, which stops just before each one.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from opwright.frontend.bytecode import Expression
from opwright.frontend.escapes import holds_traced
from opwright.frontend.numbers import TracedNumber
from opwright.ir import context
from opwright.ir.refusals import refusal
from opwright.ir.traced import Traced
from opwright.symbolic.size import active

_ARE_CONCRETE = ("len", "int", "float", "bool", "str", "tuple", "list", "isinstance")  # whatever they are given


def _value(expression: Expression, frame: FrameType) -> Any:
    """Of a variable, or of an attribute or an item of one. Anything else is a LookupError."""
    kind, name, parts = expression.kind, expression.name, expression.parts
    if kind == "constant":
        return name
    if kind in ("local", "free", "global"):
        return frame.f_globals[name] if kind == "global" else frame.f_locals[name]
    if kind == "attribute":
        return getattr(_value(parts[0], frame), name)
    if kind == "item" and len(parts) == 2 and isinstance(whole := _value(parts[0], frame), tuple | list | dict):
        return whole[_value(parts[1], frame)]
    raise LookupError


def _may_be_traced(expression: Expression, frame: FrameType, is_whole: bool) -> bool:
    """Unless it `is_whole`, something may still be taken out of its value."""
    try:
        value = _value(expression, frame)
    except (LookupError, AttributeError):
        first = expression.parts[0] if expression.kind == "call" else expression
        is_container = expression.kind == "new" and expression.name
        if is_whole and (is_container or (first.kind == "global" and first.name in _ARE_CONCRETE)):
            return False
        return any(_may_be_traced(part, frame, False) for part in expression.parts)
    return isinstance(value, Traced) if is_whole else holds_traced([value])


def _number_in(frame: FrameType, given: Sequence[Expression] | None) -> Expression | None:
    """The local variable that `type` is given, if it holds a traced number."""
    if given is None or len(given) != 1 or given[0].kind != "local" or frame.f_globals.get("type", type) is not type:
        return None
    return given[0] if type(frame.f_locals.get(given[0].name)) is TracedNumber else None


def _check(frame: FrameType, given: Sequence[Expression] | None) -> None:
    if frame.f_globals.get("type", type) is not type:
        return
    if scope := active.get():  # it would show a symbolic size for what it is
        scope.pin_all()
    if given is None:
        is_fooled = holds_traced(frame.f_locals.values())
    else:
        is_called = not any(each.kind == "global" and each.name == "type" for each in given)  # unlike `map(type, xs)`
        is_fooled = any(_may_be_traced(each, frame, is_called) for each in given)
    if is_fooled:
        error = refusal("type() of a traced value", "use isinstance, or x.__class__", [(frame, frame.f_lineno)])
        context.current().refusal = error
        raise error


@contextlib.contextmanager
def checking(tests: Mapping[CodeType, Mapping[int, Sequence[Expression] | None]]) -> Iterator[None]:
    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        if (places := tests.get(frame.f_code)) is None:
            return None

        hidden: list[tuple[Expression, Any]] = []  # a traced number, while a plain one of its type is in its place

        def on_step(frame: FrameType, event: str, _: Any) -> Any:
            if event != "opcode":
                return on_step
            if hidden and frame.f_lasti > hidden[0][0].offset:
                variable, number = hidden.pop()
                frame.f_locals[variable.name] = number
            if frame.f_lasti in places and (local := _number_in(frame, places[frame.f_lasti])):
                variables = frame.f_locals
                hidden.append((local, variables[local.name]))
                variables[local.name] = variables[local.name].__class__()
            elif frame.f_lasti in places:
                _check(frame, places[frame.f_lasti])
            return on_step

        frame.f_trace, frame.f_trace_opcodes = on_step, True
        return on_step

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports single steps only if some frame has asked beforehand
    sys.settrace(on_call)
    try:
        yield
    finally:
        if sys.gettrace() in (on_call, None):  # or else the function has started a debugger
            sys.settrace(previous)
