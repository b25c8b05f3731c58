"""Calls a user's function on traced values, and turns what it could not do with them into a refusal."""

from __future__ import annotations

import contextlib
import enum
import importlib
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwright import concrete
from opwright.entry import is_immutable
from opwright.frontend.arrays import OTHER_OPS
from opwright.frontend.escapes import Escapes, Snapshot, changed_names, containers_in, holds_traced
from opwright.frontend.identity import with_identities
from opwright.frontend.operands import is_operand, require_plain
from opwright.frontend.purity import is_library_constant
from opwright.frontend.reach import Reach
from opwright.frontend.type_tests import checking
from opwright.graph import context, traced, trees
from opwright.graph.external import destination
from opwright.graph.node import Node
from opwright.graph.refusals import TraceError, is_users, package_of, refusal
from opwright.request import is_bare

_NAMES_A_TRACED_TYPE = re.compile(r"\bTraced[A-Z]")  # as C code does when it is given a type that it does not know
_DIALECTS = {"numpy": "numpy.arrays", "jax": "jax", "paddle": "paddle", "torch": "torch.dialect"}


def _result_node(leaf: Any) -> Any:
    if is_bare(leaf) or not is_operand(leaf):
        return leaf
    require_plain(leaf)
    return traced.strong(leaf)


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
    if not has_traced and not _NAMES_A_TRACED_TYPE.search(str(error)):
        return error
    called = f"{package_of(inside[-1])}'s {inside[-1].f_code.co_name}" if is_foreign else "This call"
    return refusal(f"{called}, which needs a real array,", OTHER_OPS, places)


def _can_be_shared(leaf: Any) -> bool:
    """Whether every call may return this same part of a result."""
    is_function = callable(leaf) and hasattr(leaf, "__name__") and not getattr(leaf, "__closure__", None)
    return is_immutable(leaf) or is_function or is_library_constant(leaf) or isinstance(leaf, enum.Enum | slice)


def require_no_traced(function: Callable[..., Any], result: Any) -> None:
    """Only tuples, lists and dictionaries are taken apart, so a traced value in anything else would be left there."""
    for leaf in trees.flatten(result)[0]:
        if not isinstance(leaf, Node) and holds_traced([leaf]):
            what = f"Returning traced values inside a {type(leaf).__name__}"
            raise Reach(function).refusal(what, "return them in a tuple, a named tuple, a list or a dict")


def require_unchanged(function: Callable[..., Any], containers: Snapshot) -> None:
    """The function has only a copy of a list or a dictionary that is an argument."""
    for holder, _, before in containers.changes():
        what = f"Changing a {type(holder).__name__} that is an argument"
        raise Reach(function).refusal(what, "change a copy, and return it", *changed_names(holder, before))


def _called(
    function: Callable[..., Any], args: Sequence[Any], attributes: Mapping[str, Any], differentiates: bool, copies: Any
) -> Any:
    """`copies` are the attributes that are not the caller's own objects."""
    trace = context.current()
    with trace.box.running(differentiates):
        given = with_identities(traced.boxed(tuple(args), is_argument=True))
        containers = Snapshot(containers_in((given, copies)))
        try:
            result = trees.mapped(_result_node, function(*given, **attributes))
        except Exception as error:
            if (explained := _explained(error)) is error:
                raise
            raise explained from error
    if trace.refusal:
        raise trace.refusal
    require_unchanged(function, containers)
    return result


def call_traced(
    function: Callable[..., Any], args: Sequence[Any], attributes: Mapping[str, Any], differentiates: bool = False
) -> Any:
    """From trees of nodes to a tree of nodes. Other leaves stay as they are."""
    trace, arrays = context.current(), concrete.current.get()
    if trace.box is None:
        trace.box = importlib.import_module(f"opwright.frontend.{_DIALECTS[destination.get().library]}").DIALECT()
    if arrays.effects:  # another function of the user's has called this one, and is being watched
        return _called(function, args, attributes, differentiates, ())
    reach = Reach(
        function, *[leaf for leaf in trees.flatten(args)[0] if not isinstance(leaf, Node)], *attributes.values()
    )
    tests = {code: places for usage in reach.functions.values() for code, places in usage.type_tests.items()}
    lists, escapes = tuple([value for value in attributes.values() if type(value) in (list, tuple)]), Escapes(reach)
    try:
        with arrays.running(reach, trace.operands), checking(tests) if tests else contextlib.nullcontext():
            result = _called(function, args, attributes, differentiates, lists)
        require_no_traced(function, result)
    finally:
        escape = escapes.undo()
    if escape:
        raise escape
    trace.is_repeatable &= all(isinstance(leaf, Node) or _can_be_shared(leaf) for leaf in trees.flatten(result)[0])
    return result
