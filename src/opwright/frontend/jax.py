"""Traced values that pass for JAX's arrays."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, ClassVar, NoReturn

import jax
import numpy as np
from jax._src.array import ArrayImpl

from opwright import dtypes
from opwright.dtypes import DType
from opwright.frontend import namespaces
from opwright.frontend.eager import Deferral, EagerDialect
from opwright.frontend.methods import LibraryArray, Method, StandIn, computed, one_or_several, stand_in
from opwright.frontend.operands import operand
from opwright.interop.jax_types import JaxPromotion
from opwright.ir import context, shapes
from opwright.ir.elementwise import rounded
from opwright.ir.kinds.derived import with_tangent
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refuse
from opwright.ir.traced import Variable
from opwright.ops import composites, indexing, rearranging


def _reduction(name: str) -> Method:
    return lambda x, axis=None, keepdims=False: OPS[name](x, axis, keepdims=bool(keepdims))


def _total(name: str) -> Method:
    return lambda x, axis=None, dtype=None, keepdims=False: OPS[name](x, axis, keepdims=bool(keepdims), dtype=dtype)


def _spread(name: str) -> Method:
    def method(
        x: Node, axis: Any = None, dtype: Any = None, ddof: Any = 0, keepdims: Any = False, correction: Any = None
    ) -> Any:
        return OPS[name](x, axis, keepdims=bool(keepdims), ddof=ddof if correction is None else correction, dtype=dtype)

    return method


def _clip(x: Node, min: Node | None = None, max: Node | None = None) -> Any:
    """JAX halves the gradient at a limit, as its maximum and minimum do."""
    x = x if min is None else OPS["maximum"](min, x)
    return x if max is None else OPS["minimum"](max, x)


def _abs(x: Node) -> Node:
    """JAX's slope at 0 is 1."""
    size: Node = abs(x)
    return with_tangent(size, x, lambda t, _, x: OPS["where"](x >= 0, t, -t)) if x.dtype.is_float else size


def _dot(x: Node, b: Node) -> Any:
    return OPS["dot"](x, b) if x.ndim and b.ndim else x * b


def _trace(x: Node, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return OPS["sum"](composites.diagonal(x, offset, axis1, axis2), -1, dtype=dtype)


def _transpose(x: Node, args: tuple[Any, ...] = ()) -> Any:
    return OPS["transpose"](x, None if args in ((), (None,)) else one_or_several(args))


_COMPUTING: dict[str, Method] = {
    **{name: _reduction(name) for name in ("all", "any", "max", "min", "argmax", "argmin")},
    **{name: _total(name) for name in ("sum", "prod", "mean")},
    **{name: _spread(name) for name in ("var", "std")},
    **dict.fromkeys(("conj", "conjugate"), lambda x: OPS["conj"](x)),
    "ptp": lambda x, axis=None, keepdims=False: (
        _reduction("max")(x, axis, keepdims) - _reduction("min")(x, axis, keepdims)
    ),
    "astype": lambda x, dtype: rounded(x, _stored(float if dtype is None else dtype)),
    "copy": lambda x: x,
    "clip": _clip,
    "round": lambda x, decimals=0: OPS["round"](x, decimals),
    "dot": _dot,
    "trace": _trace,
    "take": lambda x, indices, axis=None: OPS["take"](x, indices, axis),
    "repeat": lambda x, repeats, axis=None: composites.repeat(x, _count(repeats), axis),
    "diagonal": composites.diagonal,
}
_MOVING: dict[str, Method] = {
    "reshape": lambda x, args=(): OPS["reshape"](x, one_or_several(args)),
    "transpose": _transpose,
    "swapaxes": lambda x, axis1, axis2: OPS["swapaxes"](x, axis1, axis2),
    "squeeze": lambda x, axis=None: OPS["squeeze"](x, axis),
    **dict.fromkeys(("ravel", "flatten"), composites.flatten),
}


def _stored(dtype: Any) -> DType:
    return context.promotion().stored(dtypes.parse("astype", dtype))


def _count(repeats: Any) -> int:
    if isinstance(repeats, tuple):
        refuse(".repeat() with a count for each element", "use ow.take with the positions from np.repeat")
    return shapes.integer("repeat", "repeats", repeats)


@functools.lru_cache(maxsize=4096)
def _result_type(real: Method, arguments: tuple[tuple[str, Any], ...], settings: Hashable) -> tuple[DType, bool]:
    """JAX's own errors are those that real arrays would give."""
    given = {name: value for name, value in arguments if type(value) is StandIn}
    fixed = dict(arguments) | {name: x.number_type(1) for name, x in given.items() if x.number_type}
    arrays = {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype.numpy, weak_type=x.is_weak)
        for name, x in given.items()
        if not x.number_type
    }
    result = jax.eval_shape(lambda arrays: real(**fixed | arrays), arrays)
    return dtypes.parse("jax", result.dtype), result.weak_type


def _only_device() -> Any:
    """A plan serves arrays on any of the CPU's devices."""
    device, *others = jax.local_devices(backend="cpu")
    return refuse(".device, where there are several,", "leave the placement to the op") if others else device


class TracedJaxArray(LibraryArray):
    __slots__ = ()
    _computing, _views, _copies = _COMPUTING, {}, _MOVING
    _operand_names = frozenset(["min", "max", "b", "indices"])
    _idle_names = frozenset(["copy", "precision", "unique_indices", "indices_are_sorted"])
    _properties: ClassVar = {
        "T": lambda x: x.transpose(),
        "mT": lambda x: x.swapaxes(-2, -1),
        "real": lambda x: x._operate("real", x),
        "imag": lambda x: x._operate("imag", x),
        "itemsize": lambda x: x.node.dtype.itemsize,
        "nbytes": lambda x: x.size * x.itemsize,
        "weak_type": lambda x: context.promotion().is_weak(x.node),
        "aval": lambda x: jax.core.ShapedArray(x.shape, x.dtype, x.weak_type),  # for `jnp.result_type` and its kin
        "block_until_ready": lambda x: lambda: x,
        "device": lambda x: _only_device(),
        "at": lambda x: _At(x),
    }

    def _typed(self, real: Method, ours: Method, arguments: dict[str, Any]) -> Node:
        settings = jax.enable_x64.value, jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value
        dtype, is_weak = _result_type(real, tuple([(name, stand_in(x)) for name, x in arguments.items()]), settings)
        return context.promotion().with_weakness(computed(ours, arguments, dtype), is_weak)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return namespaces.of(self._passes_for)

    def __abs__(self) -> Any:
        return self._boxed(_abs(self.node))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(_key(key))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("JAX arrays cannot be written; write `x = x.at[key].set(value)`")

    def write(self, op: str, value: Node, accumulate: bool = False) -> NoReturn:
        raise TypeError(f"{op}: JAX arrays cannot be written; drop out=, and use the result")


def _key(key: Any) -> tuple[Any, ...]:
    """A JAX mask never changes, so its values may decide the shape."""
    items = key if isinstance(key, tuple) else (key,)
    return tuple([np.asarray(item) if type(item) is ArrayImpl and item.dtype == bool else item for item in items])


class _At:
    """Stands for `x.at`, and with a key for `x.at[key]`."""

    def __init__(self, array: TracedJaxArray, key: Any = None) -> None:
        self._array, self._key = array, key

    def __getitem__(self, key: Any) -> _At:
        return _At(self._array, _key(key))

    def _updated(self, name: str, values: Any, **options: Any) -> Any:
        if extra := options.keys() - {"indices_are_sorted", "unique_indices"}:
            refuse(f".at[...].{name}() with {min(extra)}=", "leave it out")
        x, updates = self._array.node, operand(values)
        if name != "set" and context.promotion().common([x, updates]).kind != x.dtype.kind:
            refuse(f".at[...].{name}() of {updates.dtype} on {x.dtype}", "convert one of them with astype")
        part = rearranging.subscript(x, self._key)
        updates = shapes.broadcast_to(rounded(updates, x.dtype, name), part.shape, name)
        combine = {"add": "sum", "subtract": "sum"}.get(name, name)
        result = indexing.combined(part, -updates if name == "subtract" else updates, combine)
        return self._array._boxed(context.promotion().with_weakness(result, context.promotion().is_weak(x)))

    def __getattr__(self, name: str) -> Any:
        if name in ("set", "add", "subtract", "max", "min"):
            return functools.partial(self._updated, name)
        if name not in ("get", "multiply", "mul", "divide", "power", "apply"):
            raise AttributeError(name)
        refuse(f".at[...].{name}()", "read the elements with x[key], and write them with .at[key].set()")


class JaxDialect(EagerDialect):
    library, array_class = "jax", TracedJaxArray
    deferral = Deferral(
        [ArrayImpl, jax.core.Tracer],
        "add sub mul truediv floordiv mod pow matmul and or xor eq ne lt le gt ge".split(),  # noqa: SIM905
    )

    def __init__(self) -> None:
        super().__init__()
        assert isinstance(self.trace.promotion, JaxPromotion)
        self._habit = self.trace.promotion  # the trace has NumPy's while one of NumPy's functions runs

    def array(self, variable: Variable, scalar_type: type | None) -> Any:
        promotion, node = self._habit, variable.latest
        if promotion.stored(node.dtype) is not node.dtype and not variable.is_argument:
            variable = Variable(promotion.narrowed(node, self.trace.checks))
        return TracedJaxArray(variable, ArrayImpl)


DIALECT = JaxDialect
