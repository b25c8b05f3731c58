"""Calls a user's function on traced values, and turns what it could not do with them into a refusal."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import importlib
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from opwright.dispatch import concrete
from opwright.dispatch.call import is_bare
from opwright.dispatch.entry import is_immutable
from opwright.frontend.arguments import Arguments
from opwright.frontend.arrays import OTHER_OPS
from opwright.frontend.dialect import can_be_given
from opwright.frontend.escapes import Escapes, Snapshot, changed_names, containers_in, holds_traced
from opwright.frontend.identity import with_identities
from opwright.frontend.numbers import CONVERT, TracedList, TracedNumber
from opwright.frontend.operands import is_operand, require_plain
from opwright.frontend.purity import is_library_constant
from opwright.frontend.reach import Reach
from opwright.frontend.rebinding import for_tracing
from opwright.frontend.retrying import Checkpoint, needs_values
from opwright.frontend.rolling.session import outliving_steps, with_rolling
from opwright.frontend.type_tests import checking
from opwright.ir import context, handlers, traced, trees
from opwright.ir.external import destination
from opwright.ir.node import Node
from opwright.ir.refusals import TraceError, is_users, package_of, refusal, refuse
from opwright.symbolic.size import pinned, unguarded

_NAMES_A_TRACED_TYPE = r"\bTraced[A-Z]"  # as C code does when it is given a type that it does not know
_PLACEHOLDER = r"Traced\w*\((shape|value)="
_DIALECTS = {"numpy": "numpy.arrays", "jax": "jax", "paddle": "paddle", "torch": "torch.dialect"}

_searched: ContextVar[Reach | None] = ContextVar("searched", default=None)


def _result_node(keeps_numbers: bool, leaf: Any) -> Any:
    if is_bare(leaf) or not is_operand(leaf):
        return pinned(leaf)
    if keeps_numbers and type(leaf) is TracedList and can_be_given(leaf.node):
        return trees.mapped(functools.partial(_result_node, True), copy.copy(leaf))
    require_plain(leaf)
    return leaf.node if keeps_numbers and type(leaf) is TracedNumber else traced.strong(leaf)


def _explained(error: Exception) -> Exception:
    """A refusal in place of an error that came from handing a traced value to code that needs a real one."""
    if isinstance(error, TraceError):
        return error
    if context.current().refusal:
        return context.current().refusal or error
    places = list(traceback.walk_tb(error.__traceback__))[::-1]
    inside = [frame for frame, _ in places[: next((i for i, p in enumerate(places) if is_users(p[0])), len(places))]]
    is_foreign = bool(inside) and all(package_of(frame) != "opwright" for frame in inside)
    has_traced = is_foreign and any(traced.is_symbolic(v) for frame in inside for v in frame.f_locals.values())
    if not has_traced and not re.search(_NAMES_A_TRACED_TYPE, str(error)):
        return error
    called = f"{package_of(inside[-1])}'s {inside[-1].f_code.co_name}" if is_foreign else "This call"
    return refusal(f"{called}, which needs a real array,", OTHER_OPS, places)


def _can_be_shared(leaf: Any) -> bool:
    """Whether every call may return this same part of a result."""
    is_function = callable(leaf) and hasattr(leaf, "__name__") and not getattr(leaf, "__closure__", None)
    return is_immutable(leaf) or is_function or is_library_constant(leaf) or isinstance(leaf, enum.Enum | slice)


def _leaves(tree: Any) -> list[Any]:
    leaves, structure = trees.flatten(tree)
    return leaves + trees.attributes_in(structure)


def require_no_traced(function: Callable[..., Any], result: Any) -> None:
    """Only tuples, lists and dictionaries are taken apart, so a traced value in anything else would be left there."""
    leaves, structure = trees.flatten(result)
    others = [(f"a {type(leaf).__name__}", leaf) for leaf in leaves if not isinstance(leaf, Node)]
    for place, held in (*others, ("a container's attributes", trees.attributes_in(structure))):
        if holds_traced([held]):
            what = f"Returning traced values inside {place}"
            raise Reach(function).refusal(what, "return them in a tuple, a named tuple, a list or a dict")
        if isinstance(held, str) and re.search(_PLACEHOLDER, held):
            raise Reach(function).refusal(
                "Returning the text of a traced value", "return the value, and format it outside"
            )


def require_unchanged(function: Callable[..., Any], containers: Snapshot) -> None:
    """The function has only a copy of a list or a dictionary that is an argument."""
    for holder, _, before in containers.changes():
        what = f"Changing a {type(holder).__name__} that is an argument"
        raise Reach(function).refusal(what, "change a copy, and return it", *changed_names(holder, before))


def _called(
    function: Callable[..., Any],
    args: Sequence[Any],
    attributes: Mapping[str, Any],
    differentiates: bool,
    keeps_numbers: bool,
    is_outermost: bool,
    copies: Any,
) -> Any:
    """`copies` are the attributes that are not the caller's own objects."""
    trace = context.current()
    runnable, arguments = for_tracing(function), Arguments(keeps_numbers, is_outermost, differentiates)
    with trace.box.running(differentiates):
        given = with_identities(arguments.boxed(args))
        containers = Snapshot(containers_in((given, copies)))
        try:
            result = arguments.results(
                runnable(*given, **attributes),
                functools.partial(_result_node, keeps_numbers),
                lambda *words: Reach(function).refusal(*words),
            )
        except Exception as error:
            if (explained := _explained(error)) is error:
                raise
            raise explained from error
    if trace.refusal:
        raise trace.refusal
    require_unchanged(function, containers)
    return result


def _require_uncaught(check: context.Check) -> None:
    """Its error comes once the function has returned, and so would pass the handler by."""
    with unguarded():
        kind = type(check.error((0,) * check.bad.ndim, 0))
    if handlers.is_caught(kind):
        refuse(f"Catching {kind.__name__} where it depends on the data", "catch it around the call, or use ow.where")


def _watched(reach: Reach, function: Callable[..., Any], call: Callable[[], Any], gives_values: bool) -> Any:
    trace, escapes = context.current(), Escapes(reach)
    tests = {code: places for usage in reach.functions.values() for code, places in usage.type_tests.items()}
    trace.gives_values, trace.checks.on_append = gives_values, _require_uncaught
    type_tests = checking(tests) if tests else contextlib.nullcontext()
    try:
        with concrete.current.get().running(reach, trace.operands), type_tests:
            result = call()
        require_no_traced(function, result)
    finally:
        trace.gives_values = False
        escape = escapes.undo()
        trace.may_retry &= not escape
    if escape:
        raise escape
    trace.is_repeatable &= all(isinstance(leaf, Node) or _can_be_shared(leaf) for leaf in _leaves(result))
    return result


def _with_fallback(reach: Reach, attempt: Callable[[bool], Any], gives_values: bool) -> Any:
    """C code may not take what passes for a real array. The function then runs again, if that repeats no effect."""
    trace, checkpoint = context.current(), Checkpoint(reach)
    trace.box.can_retry = lambda: checkpoint.had_no_effects
    try:
        return attempt(gives_values)
    except Exception as error:
        if not trace.box.may_need_real_arrays(error):
            raise
        if not (trace.may_retry and checkpoint.go_back()):
            if "MadeArray" in str(error) or "buffer" in str(error):
                error.add_note("C code may not take an array that an op has made; give it the array's `.data`.")
            raise
        first = error
    was_deferred, trace.box.has_deferred = trace.box.has_deferred, False
    trace.box.wants_real_arrays = True
    try:
        return attempt(gives_values)
    except TraceError:
        if was_deferred:  # Then the first error may have been our own doing.
            raise
        raise first from None
    finally:
        trace.box.wants_real_arrays = False


def _retried(reach: Reach, attempt: Callable[[bool], Any]) -> Any:
    """Some code needs real numbers, so a function that fails on traced ones is given their values."""
    checkpoint = Checkpoint(reach)
    try:
        return attempt(False)
    except Exception as error:
        if not context.current().may_retry:
            raise
        if not checkpoint.go_back():
            error.add_note(
                f"The function may have side effects, so it runs once. If it needs a real number, {CONVERT}."
            )
            raise
        first = error
    try:
        return attempt(True)
    except (TypeError, AttributeError) as error:
        if isinstance(error, TraceError) or not isinstance(first, TraceError):
            raise
    raise first  # the function may use a number as an array, which it can do only with a traced one


@contextlib.contextmanager
def searched(reach: Reach) -> Iterator[None]:
    """The next function to be traced need not be searched again, if this is its search."""
    token = _searched.set(reach)
    try:
        yield
    finally:
        _searched.reset(token)


def _reach_of(function: Callable[..., Any], others: Sequence[Any]) -> Reach:
    if reach := _searched.get():
        _searched.set(None)  # once the user's code has run, it may be out of date
    return reach if reach and reach.function is function and not others else Reach(function, *others)


@functools.cache
def _dialect(library: str) -> Any:
    return importlib.import_module(f"opwright.frontend.{_DIALECTS[library]}").DIALECT


def enter_dialect() -> None:
    """From now on the trace can make the traced values of its call's library."""
    trace = context.current()
    if trace.box is None:
        trace.box = _dialect(destination.get().library)()


def call_traced(
    function: Callable[..., Any],
    args: Sequence[Any],
    attributes: Mapping[str, Any],
    differentiates: bool = False,
    keeps_numbers: bool = False,
) -> Any:
    """From trees of nodes to a tree of nodes. Other leaves stay as they are.

    A traced number in the result becomes an array of rank 0, unless it `keeps_numbers`.
    """
    trace, arrays = context.current(), concrete.current.get()
    enter_dialect()
    call = functools.partial(_called, function, args, attributes, differentiates, keeps_numbers, not arrays.effects)
    if arrays.effects:  # another function of the user's has called this one, and is being watched
        return call(())
    leaves = _leaves(args)
    reach = _reach_of(function, [*[leaf for leaf in leaves if not isinstance(leaf, Node)], *attributes.values()])
    lists = tuple([value for value in attributes.values() if type(value) in (list, tuple)])
    attempt = functools.partial(_watched, reach, function, functools.partial(call, lists))
    attempt = functools.partial(outliving_steps, attempt)
    if destination.get().library in ("numpy", "torch"):
        attempt = functools.partial(_with_fallback, reach, attempt)
    if not any(isinstance(leaf, Node) and can_be_given(leaf) for leaf in leaves):
        run = functools.partial(attempt, False)
    else:
        run = functools.partial(attempt, True) if needs_values(reach) else functools.partial(_retried, reach, attempt)
    result = with_rolling(reach, run)
    if keeps_numbers:
        trace.returned_numbers.update(leaf for leaf in _leaves(result) if isinstance(leaf, Node) and leaf.formula)
    return result
