"""Kernels by name, gradient kernels included."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from opwright import dtypes
from opwright.dispatch.entry import Entry
from opwright.interop.dynamo import make_compilable
from opwright.ir import context, elementwise, shapes, traced
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Input
from opwright.ir.node import OPS, Node
from opwright.ir.promotion import NUMPY

# Each of these enters its ops when it is first imported.
from opwright.ops import convolution, cumulative, histograms, nans, ordering, pooling, quantiles  # noqa: F401
from opwright.ops.define import ELEMENTWISE, Array
from opwright.ops.reduction import RESULT_TYPES
from opwright.transforms.op import fused, op
from opwright.transforms.pullback import vjp


def _one_input_gradient(name: str) -> Callable[..., Any]:
    record, _, takes_result = ELEMENTWISE[name]

    def body(given: Node, dout: Node) -> Node:
        given, dout = (elementwise.given(f"{name}_grad", operand) for operand in (given, dout))
        _require_floating(f"{name}_grad", given)
        shape = shapes.broadcast_shapes(f"{name}_grad", [given.shape, dout.shape])
        dtype = context.promotion().common([given, dout])
        given, dout = cast(given, dtype), cast(dout, dtype)
        result, x = (given, shapes.constant(math.nan, dtype)) if takes_result else (record(given), given)
        return shapes.broadcast_to(record.chosen([x]).pulled_back(0, cast(dout, result.dtype), result, x), shape)

    entry = Entry(f"{name}_grad", body, elementwise=True)

    def gradient(x: Array, dout: Array, /, *, out: Array | None = None, accumulate: bool = False) -> Array:
        return entry.call((), out, accumulate, x, dout)

    gradient.__doc__ = f"dout times the slope of {name}, given its {'result' if takes_result else 'operand'}."
    make_compilable(gradient)
    return gradient


def _require_floating(name: str, node: Node) -> None:
    if not node.dtype.is_inexact:
        raise TypeError(f"{name}: {node.dtype} has no gradient; use one of {', '.join(map(str, dtypes.FLOATING))}")


def _second_gradient(name: str) -> Callable[..., Any]:
    first = kernel(f"{name}_grad")

    def double_gradient(x: Array, *rest: Array) -> Any:
        """From (x, dout, ddx), the gradients (dx, ddout) of the gradient kernel; from (x, ddx), ddout alone."""
        return first(x, *rest) if len(rest) == 1 else vjp(first, x, *rest[:-1])[1](rest[-1])

    return op(double_gradient)


def _pulled_back(
    name: str, arrays: Sequence[Any], dout: Node, attributes: Sequence[Any], options: dict[str, Any]
) -> Any:
    needs = options.pop("needs", None)
    result, pullback = vjp(lambda *given: OPS[name](*given, *attributes, **options), *arrays)
    _require_floating(f"{name}_grad", result.node)
    lacks_axes = dout.size == result.node.size and dout.ndim != result.ndim
    gradients = pullback(shapes.reshape(dout, result.node.shape) if lacks_axes else dout)
    gradients = tuple(g for i, g in enumerate(gradients) if i not in _INDEX_POSITIONS.get(name, ()))
    if needs is not None and len(needs) != len(gradients):
        raise ValueError(f"{name}_grad: needs must have {len(gradients)} items, but it is {needs!r}")
    wanted = tuple(g if needs is None or needs[i] else None for i, g in enumerate(gradients))
    return wanted[0] if len(wanted) == 1 else wanted


_INDEX_POSITIONS = {
    "gather_nd": (1,), "take": (1,), "take_along_axis": (1,), "scatter_nd_add": (1,), "scatter_reduce": (1,),
    "scatter_nd": (0,), "where": (0,), "bincount": (0,),
}  # fmt: skip


def _general_gradient(name: str) -> Callable[..., Any]:
    count = OPS[name].array_parameters  # type: ignore[attr-defined]
    takes_result = name in RESULT_TYPES

    def gradient(*args: Any, **options: Any) -> Any:
        """Takes the op's arrays, its result if it is a reduction, dout, and its other arguments.

        Gives a gradient for each array that is no index; `needs` says which to compute.
        """
        arrays, rest = list(args[:count]), args[count + takes_result :]
        if name == "scatter_nd_add":  # its gradient does not depend on x, which is as large as dout
            arrays, rest = [args[2], *args[:2]], args[2:]
        if not rest:
            raise TypeError(f"{name}_grad: it takes the op's arrays{', its result' * takes_result} and dout")
        return _pulled_back(name, arrays, traced.strong(rest[0]), rest[1:], options)

    return fused(gradient, count + takes_result + (name != "scatter_nd_add"))


_WITHOUT_GRADIENT = {
    "argmax",
    "argmin",
    "argsort",
    "searchsorted",
    "topk",
    "nanargmax",
    "nanargmin",
    "histogram",
    "any",
    "all",
    "nonzero",
    "argwhere",
    "full",
    "full_like",
    "zeros_like",
    "ones_like",
    "concatenate",
    "stack",
    "einsum",
    "stop_gradient",
}


_REAL_ONLY = {
    "max_pool", "cummax", "cummin", "cumprod", "logcumsumexp", "sort", "argsort", "topk", "searchsorted", "median",
    "quantile", "polygamma",
}  # fmt: skip


def _has_gradient(name: str) -> bool:
    return any(ELEMENTWISE[name].record.partials) if name in ELEMENTWISE else name not in _WITHOUT_GRADIENT


@functools.cache
def _makers() -> dict[str, Callable[[], Callable[..., Any]]]:
    makers: dict[str, Callable[[], Callable[..., Any]]] = {}
    for name in [name for name, function in OPS.items() if hasattr(function, "array_parameters")]:
        makers[name] = functools.partial(OPS.__getitem__, name)
        one_input = name in ELEMENTWISE and len(inspect.signature(OPS[name]).parameters) == 3
        if _has_gradient(name):
            makers[f"{name}_grad"] = functools.partial(_one_input_gradient if one_input else _general_gradient, name)
            if name in ELEMENTWISE and ELEMENTWISE[name].arity == 1:
                makers[f"{name}_double_grad"] = functools.partial(_second_gradient, name)
    return makers


class _Named:
    """Lets a generated kernel be pickled as an attribute of this module."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return kernel(name)


by_name = _Named()


@functools.cache
def kernel(name: str) -> Callable[..., Any]:
    """An op or one of its gradient kernels, such as "exp_grad", by name."""
    if name not in _makers():
        close = ", ".join(difflib.get_close_matches(str(name), _makers())) or "see ow.support()"
        raise ValueError(f"kernel: there is no kernel named {name!r} ({close})")
    function = _makers()[name]()
    if name not in OPS:
        function.__name__, function.__qualname__, function.__module__ = name, f"by_name.{name}", __name__
    return function


def forward_name(name: str) -> str:
    """The op that a kernel belongs to, such as "exp" for "exp_double_grad"."""
    return name.removesuffix("_grad").removesuffix("_double")


@functools.cache
def supported_types(name: str) -> Sequence[dtypes.DType]:
    """Found by tracing, so that the table cannot disagree with the op."""
    if name not in OPS:
        forward = supported_types(forward_name(name))
        return [dtype for dtype in forward if dtype.is_inexact] or dtypes.FLOATING
    if name in _REAL_ONLY:
        return dtypes.ALL
    if name not in (
        *ELEMENTWISE,
        *RESULT_TYPES,
        "argmax",
        "argmin",
        "nanargmax",
        "nanargmin",
    ):  # the others move or multiply elements
        return dtypes.WITH_COMPLEX
    function, arity = ELEMENTWISE[name][:2] if name in ELEMENTWISE else (OPS[name], 1)

    def accepts(dtype: dtypes.DType) -> bool:
        try:
            with context.tracing(context.Trace(NUMPY, traced.unboxed, takes_kernels=False)):
                return function(*[Input((1,), dtype, 0)] * arity) is not None
        except TypeError:
            return False

    return list(filter(accepts, dtypes.WITH_COMPLEX))


def kernel_names() -> Collection[str]:
    return _makers().keys()
