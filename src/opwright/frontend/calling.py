"""Calls a user's function on traced values, and turns what it could not do with them into a refusal."""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwright.frontend.arrays import OTHER_OPS
from opwright.frontend.operands import is_operand, require_plain
from opwright.graph import context, traced, trees
from opwright.graph.external import destination
from opwright.graph.refusals import TraceError, is_users, package_of, refusal
from opwright.request import is_bare

_DIALECTS = {"numpy": "numpy.arrays", "jax": "numpy.arrays", "paddle": "numpy.arrays", "torch": "torch.dialect"}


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
    if not has_traced and not (isinstance(error, TypeError | ValueError) and "Traced" in str(error)):
        return error
    called = f"{package_of(inside[-1])}'s {inside[-1].f_code.co_name}" if is_foreign else "This call"
    return refusal(f"{called}, which needs a real array,", OTHER_OPS, places)


def call_traced(
    function: Callable[..., Any], args: Sequence[Any], attributes: Mapping[str, Any], differentiates: bool = False
) -> Any:
    """From trees of nodes to a tree of nodes. Other leaves stay as they are."""
    trace = context.current()
    if trace.box is None:
        trace.box = importlib.import_module(f"opwright.frontend.{_DIALECTS[destination.get().library]}").DIALECT()
    with trace.box.running(differentiates):
        try:
            result = trees.mapped(_result_node, function(*traced.boxed(tuple(args), is_argument=True), **attributes))
        except Exception as error:
            if (explained := _explained(error)) is error:
                raise
            raise explained from error
    if trace.refusal:
        raise trace.refusal
    return result
