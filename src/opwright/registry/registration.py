"""`register_kernel`, and the table of what each backend supports."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from opwright import dtypes as types
from opwright.backends.capabilities import COMPACTING_OPS
from opwright.backends.vendor.tables import TABLES
from opwright.dispatch import overrides
from opwright.dispatch.entry import forget_plans
from opwright.interop import plugins
from opwright.ir.node import Node
from opwright.ops.define import ELEMENTWISE
from opwright.registry.named import forward_name, kernel, kernel_names, supported_types
from opwright.transforms.function import packed
from opwright.transforms.record import array_parameters, record_of

_GENERATED = ("cpu", "cuda", "opencl")
_VIEWS = ("slice", "strided_slice")
_ALIASES = {"zeros_like": "full_like", "ones_like": "full_like"}
_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def _call_as_builtin(
    function: Callable[..., Any], signature: inspect.Signature, operands: Sequence[Any], static: Sequence[Any]
) -> Any:
    """An entry takes the parameters that are arrays and then the others, each in the public order.

    It may leave out the last ones where they have their defaults, as `pad` does with its mode.
    """
    parameters = [p for name, p in signature.parameters.items() if name not in ("out", "accumulate")]
    arrays = [p for p in parameters if "Array" in str(p.annotation)]
    if str(arrays[0].annotation).startswith("Sequence") or arrays[0].kind is arrays[0].VAR_POSITIONAL:
        operands = [operands]
    names = [p.name for p in (*arrays, *[p for p in parameters if p not in arrays])]
    values = [value.numpy if isinstance(value, types.DType) else value for value in (*operands, *static)]
    bound = inspect.BoundArguments(signature, dict(zip(names, values, strict=False)))
    return function(*bound.args, **bound.kwargs)


def _call_as_users_op(function: Callable[..., Any], operands: Sequence[Any], static: Sequence[Any]) -> Any:
    return function(*packed(operands, static[1]), **dict(static[0]))


def _gradient(name: str, x: Node, result: Node, cotangent: Node) -> Node:
    share: Node = kernel(f"{name}_grad")(result if ELEMENTWISE[name].takes_result else x, cotangent)
    return share


def register_kernel(
    op: str | Callable[..., Any], *, backend: str = "cpu", dtypes: Any = None, layout: str = "any"
) -> Callable[[_Kernel], _Kernel]:
    """Decorates a function that computes an op on a backend's arrays, in place of the generated kernel.

    It gets the op's arguments other than `out` and `accumulate`, leaves them unchanged, and returns new arrays. One for
    the layout "contiguous" gets only arrays that are packed by rows, and wins over one for "any".
    """
    function = kernel(op) if isinstance(op, str) else op
    record, name = record_of(function), getattr(function, "__name__", "")
    is_builtin = array_parameters(function) is not None or (record is None and name in kernel_names())
    if not is_builtin and (record is None or record.entry is None):
        raise TypeError("register_kernel: op must be a kernel's name, a built-in op or an @ow.op")
    if is_builtin and (name in _VIEWS or name in _ALIASES):
        instead = f"register one for {_ALIASES[name]}" if name in _ALIASES else "it gives a view"
        raise ValueError(f"register_kernel: {name} has no kernel of its own; {instead}")
    if layout not in ("any", "contiguous"):
        raise ValueError(f"register_kernel: layout is {layout!r}; it must be 'any' or 'contiguous'")
    if backend not in (known := (*_GENERATED, *TABLES, *plugins.names())):
        raise ValueError(f"register_kernel: there is no backend {backend!r}; there are {', '.join(known)}")
    allowed = (
        supported_types(name) if name in kernel_names() and (is_builtin or isinstance(op, str)) else types.WITH_COMPLEX
    )
    listed = allowed if dtypes is None else dtypes if isinstance(dtypes, tuple | list | set) else [dtypes]
    chosen = [types.parse("register_kernel", dtype) for dtype in listed]
    if unsupported := [dtype for dtype in chosen if dtype not in allowed]:
        raise TypeError(
            f"register_kernel: {name} does not take {unsupported[0]}; it takes {', '.join(map(str, allowed))}"
        )
    owner: Hashable = name if is_builtin or record is None else record.entry

    def register(tuned: _Kernel) -> _Kernel:
        call = functools.partial(_call_as_users_op, tuned)
        if is_builtin:
            call = functools.partial(_call_as_builtin, tuned, inspect.signature(function))
        for dtype in chosen:
            overrides.kernels[overrides.Key(owner, backend, layout, dtype)] = overrides.Override(name, call)
            if record is None and (forward := name.removesuffix("_grad")) in ELEMENTWISE:
                overrides.gradients[forward, backend, dtype] = functools.partial(_gradient, forward)
        forget_plans()
        return tuned

    return register


class Row(NamedTuple):
    op: str
    backend: str
    layout: str
    dtype: str


def support() -> list[Row]:
    """A row of (op, backend, layout, dtype) for each kernel, whether or not this machine has such a device."""
    declared = {name: device.capabilities.dtypes for name in plugins.names() for device in plugins.devices(name)[:1]}
    rows = {Row(tuned.name, key.backend, key.layout, key.dtype.name) for key, tuned in overrides.kernels.items()}
    for name in kernel_names():
        forward = forward_name(name)
        backends = dict.fromkeys(_GENERATED, types.WITH_COMPLEX) | {
            kind: table.types(forward) for kind, table in TABLES.items()
        }
        for backend, allowed in (backends | (declared if forward not in COMPACTING_OPS else {})).items():
            rows |= {Row(name, backend, "any", dtype.name) for dtype in supported_types(name) if dtype in allowed}
    return sorted(rows, key=lambda row: (*row[:3], types.WITH_COMPLEX.index(types.BY_NAME[row.dtype])))
