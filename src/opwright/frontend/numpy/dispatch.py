"""Where NumPy's protocols lead. A function is known by its identity, never by its name."""

from __future__ import annotations

import functools
import importlib
import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opwright.frontend.arrays import OTHER_OPS, TracedArray
from opwright.frontend.numbers import TracedNumber
from opwright.frontend.numpy import ufuncs
from opwright.frontend.numpy.arrays import TracedNdarray, boxed
from opwright.frontend.numpy.operands import (
    WITHOUT_IT,
    Unhandled,
    concrete,
    read_type,
    require_traced_target,
    strong,
    weak,
)
from opwright.frontend.rebinding import replace
from opwright.ir import context, handlers, promotion, shapes, trees
from opwright.ir.node import Node
from opwright.ir.refusals import refuse
from opwright.ir.traced import Traced, is_symbolic
from opwright.symbolic.size import active, example, simplest

POSITIONS = (np.where, np.nonzero, np.flatnonzero)  # which are traced as far as `selections.py` allows
_SELECTIONS = (*POSITIONS, np.argwhere, np.extract, np.compress)
_ADVICE: dict[Any, str] = {
    np.place: "use np.putmask, or assign to x[mask]",
    np.apply_along_axis: "use ow.vmap, or give the function's own ops an axis",
    np.unique: "call it outside, since its shape depends on the data",
    np.polymul: "use np.convolve, which keeps leading zeros",
    **dict.fromkeys((np.partition, np.argpartition), "use ow.topk, np.sort or np.argsort"),
}
# Each writes to its first argument, and is in `writes.py`.
WRITERS = frozenset(
    [
        operator.setitem,
        np.copyto,
        np.fill_diagonal,
        np.put,
        np.put_along_axis,
        np.putmask,
        np.ndarray.fill,
        np.ndarray.put,
        np.ndarray.sort,
    ]
)
# These look only at shapes and types.
QUERIES = frozenset(
    [np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast, np.common_type]
)
QUERIES |= {np.diag_indices_from, np.tril_indices_from, np.triu_indices_from}


# The modules that enter implementations, those that most programs need first
_TOPICS = (
    "elementwise", "products", "rearranging", "reductions", "ordering", "assembling", "calculus", "statistics",
    "linalg", "fourier", "creation", "special",
)  # fmt: skip


def rule_for(function: Any) -> Any:
    """Its implementation, or None. The table is filled only as far as a program needs it, which saves start-up time."""
    table, topics = _module("binding").FUNCTIONS, iter(_TOPICS)
    while function not in table and (topic := next(topics, None)):
        _module(topic)
    return table.get(function)


def functions() -> dict[Any, Any]:
    """The whole table, with those of SciPy's functions that have been entered."""
    rule_for(None)
    table: dict[Any, Any] = _module("binding").FUNCTIONS
    return table


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def _on_ragged(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    has_one = any(getattr(type(thing), "is_ragged", False) for thing in args)
    return _module("ragged").call(function, args, options) if has_one else NotImplemented


def _has_selection(things: Iterable[Any]) -> bool:
    return any(getattr(type(thing), "is_selection", False) for thing in things)


def _name(function: Any) -> str:
    name = function.__name__
    if hasattr(function, "__objclass__"):
        return f".{name}()" if callable(function) else f".{name}"
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{_name(owner)}.{name}"
    if isinstance(function, np.ufunc):
        homes = [("np", np), ("scipy.special", sys.modules.get("scipy.special"))]
        home = next((prefix for prefix, module in homes if getattr(module, name, None) is function), None)
        return f"{home}.{name}" if home else f"The ufunc {name}"
    package, dot, inner = function.__module__.partition("._")[0].partition(".")
    return f"{'np' if package == 'numpy' else package}{dot}{inner}.{name}"


def by_numpys_rules(label: Any, action: Callable[..., Any], *args: Any) -> Any:
    """Types are promoted as NumPy does it, whichever library the call is on. `label` is a name or a function."""
    if "raise" in np.geterr().values() and handlers.is_caught(FloatingPointError):
        refuse("Catching a floating-point error", "test the operands or the result, and choose with ow.where")
    trace = context.current()
    previous, trace.promotion = trace.promotion, promotion.NUMPY
    try:
        return action(*args)
    except Unhandled as error:
        unhandled = error
    finally:
        trace.promotion = previous
    unhandled.refuse(label if type(label) is str else _name(label))


def _without_rule(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Any function may compute with Python's numbers, and the plan is then kept for their values."""
    found = [leaf for leaf in trees.flatten((args, options))[0] if isinstance(leaf, Traced)]
    if found and all(type(leaf) is TracedNumber for leaf in found):
        args, options = trees.mapped(concrete, (tuple(args), options))
        return function(*args, **options)
    if function in _SELECTIONS:
        name = "np.where(mask)" if function is np.where else _name(function)
        if function in POSITIONS and len(args) == 1 and isinstance(args[0], TracedNdarray):
            return _module("selections").nonzero(name, function, args[0])
        refuse(f"{name}, whose shape depends on the data,", "use ow.where(mask, x, 0), or call it outside")
    refuse(_name(function), _ADVICE.get(function, OTHER_OPS))


def _outer_keeps_numbers_weak() -> bool:
    """Later versions of NumPy do."""
    return bool(np.add.outer(np.int8(1), 1).dtype == np.int8)


def _order(ufunc: np.ufunc, nodes: Sequence[Node], is_outer: bool, asked: str) -> str | None:
    """Of the result in memory, as `layouts.note_result` takes it."""
    if asked != "K":
        return asked if asked in ("C", "F") and not ufunc.signature else "?"
    if ufunc is np.matmul and max(x.ndim for x in nodes) < 3:
        return "C"
    return None if ufunc.signature or is_outer else "K"


def _apply(ufunc: np.ufunc, inputs: Sequence[Any], options: dict[str, Any], is_outer: bool) -> Any:
    nodes = list(map(strong if is_outer and not _outer_keeps_numbers_weak() else weak, inputs))
    if is_outer and nodes[0].ndim:
        nodes[0] = shapes.reshape(nodes[0], nodes[0].shape + (1,) * nodes[1].ndim)
    if not options and ufunc.nout == 1:  # as for most operators
        (result,) = ufuncs.computed(ufunc, nodes, (None,))
        return boxed(result, inputs, not result.shape, order=_order(ufunc, nodes, is_outer, "K"))
    outs: Sequence[Any] = options.get("out") or (None,) * ufunc.nout
    chosen: dict[str, Any] = {}
    mask = None
    for name, value in options.items():
        if name == "where":
            mask = None if value is True else weak(value)
        elif name == "dtype":
            chosen[name] = None if value is None else read_type(value)
        elif name == "casting" or (name == "axis" and ufunc is np.vecdot):
            chosen[name] = concrete(value)
        elif name not in ("out", "order", "subok"):  # a traced array is of no subclass
            raise Unhandled(f"with the parameter {name}", WITHOUT_IT)
    if options.keys() & {"casting", "order", "subok"}:
        asked = {name: concrete(options[name]) for name in options.keys() & {"casting", "order", "subok"}}
        ufuncs.check_options(ufunc, nodes, asked | {"dtype": chosen.get("dtype") and chosen["dtype"].numpy})
    for out in outs:
        if out is not None:
            require_traced_target(out)
        elif mask is not None:
            raise Unhandled("with where and no out, which leaves elements unset,", "use np.where")
    if mask is not None and ufunc is np.power and not any(x.dtype.is_inexact for x in nodes):
        raise Unhandled("of integers with where", "use np.where on the exponent and on the result")
    targets = [None if out is None else out.node for out in outs]
    results = []
    for node, out, target in zip(ufuncs.computed(ufunc, nodes, targets, **chosen), outs, targets, strict=True):
        if target is not None:
            out.write(ufunc.__name__, ufuncs.stored(ufunc, node, target, mask))
        order = _order(ufunc, nodes, is_outer, concrete(options.get("order")) or "K")
        results.append(boxed(node, inputs, not node.shape, order=order) if out is None else out)
    return results[0] if ufunc.nout == 1 else tuple(results)


def apply_ufunc(ufunc: np.ufunc, label: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    """For an operator, which a refusal calls `label`."""
    if _has_selection(inputs):
        return _module("selections").call_ufunc(ufunc, inputs, options)
    if (result := _on_ragged(ufunc, inputs, options)) is not NotImplemented:
        return result
    return by_numpys_rules(label, _apply, ufunc, inputs, options, False)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if ufunc not in ufuncs.UFUNCS:
        ufuncs.enter_scipy()
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    if method == "__call__" and _has_selection(inputs):
        return _module("selections").call_ufunc(ufunc, inputs, options)
    if method == "__call__" and (result := _on_ragged(ufunc, inputs, options)) is not NotImplemented:
        return result
    if method in ("__call__", "outer") and ufunc in ufuncs.UFUNCS:
        return by_numpys_rules(function, _apply, ufunc, inputs, options, method == "outer")
    if method == "at":
        return by_numpys_rules(function, _module("writes").at, ufunc, *inputs)
    if method in ("reduce", "accumulate") and "out" in options:
        options = options | {"out": options["out"][0]}
    return call_function(function, inputs, options)


def _unread(thing: Any) -> Any:
    """Something of the same shape and type, which takes no memory."""
    if type(thing) is TracedNumber:
        return thing.node.number if type(thing.node.number) is not int else concrete(thing)
    if isinstance(thing, Traced):
        array = np.broadcast_to(np.zeros((), thing.node.dtype.numpy), tuple(map(example, thing.node.shape)))
        return list(array) if isinstance(thing, list) else array
    return thing


def _with_sizes(function: Any, answer: Any, a: Any, axis: Any = None) -> Any:
    """NumPy's answer is about the present sizes, which may be symbolic."""
    if not active.get():
        return answer
    shape = tuple(map(simplest, strong(a).shape))
    return (
        shape if function is np.shape else math.prod([shape[i] for i in shapes.checked_axes("size", axis, len(shape))])
    )


def intercept(function: Callable[..., Any]) -> None:
    """For a function that no protocol covers, such as SciPy's. Calls with traced values then reach `call_function`."""

    def intercepted(*args: Any, **options: Any) -> Any:
        if not any(map(is_symbolic, trees.flatten((args, options))[0])):
            return function(*args, **options)
        return call_function(function, args, options)

    replace(function, intercepted)


def call_function(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if function in WRITERS:
        label = "An assignment" if function is operator.setitem else function
        return by_numpys_rules(label, functools.partial(_module("writes").WRITERS[function], *args, **options))
    if _has_selection(args):
        return _module("selections").call_function(function, args, options)
    if (result := _on_ragged(function, args, options)) is not NotImplemented:
        return result
    if function in QUERIES:
        unread, named = trees.mapped(_unread, (tuple(args), options))
        answer = function(*unread, **named)
        if function.__name__.endswith("_from") and (scope := active.get()):  # These positions hold for one size.
            scope.pin_all()
        return _with_sizes(function, answer, *args, **options) if function in (np.shape, np.size) else answer
    rule = rule_for(function)
    if function is np.einsum and not isinstance(args[0], str):
        refuse("np.einsum with lists of axes", "name the axes in a string")
    is_of_number = function is np.imag and args and not isinstance(args[0], TracedArray | list | tuple)
    if is_of_number:  # whose parts are Python's numbers too
        return args[0].imag
    if rule is None or (function is np.where and len(args) == 1):
        return _without_rule(function, args, options)
    return by_numpys_rules(function, rule.apply, function, args, options)
