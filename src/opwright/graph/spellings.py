"""NumPy's, SciPy's and PyTorch's names for our ops, as functions ("np.", "torch.") and as methods (".")."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from opwright.graph import context, promotion
from opwright.graph.node import OPS

_NAMES = {
    "absolute": "abs", "fabs": "abs", "amax": "max", "amin": "min", "power": "pow", "true_divide": "divide",
    "div": "divide", "mul": "multiply", "sub": "subtract", "neg": "negative", "mod": "remainder",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "arcsinh": "asinh",
    "arccosh": "acosh", "arctanh": "atanh", "expit": "sigmoid", "invert": "bitwise_invert",
    "bitwise_not": "bitwise_invert", "conjugate": "conj", "cat": "concatenate", "concat": "concatenate",
    "unsqueeze": "expand_dims", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal", "detach": "stop_gradient", "copy": "positive", "clone": "positive",
    "contiguous": "positive", "ascontiguousarray": "positive", "vector_norm": "norm", "mm": "matmul",
    "bmm": "matmul", "mv": "matmul", "take_along_dim": "take_along_axis", "permute_dims": "transpose",
    "movedim": "moveaxis", "clamp": "clip", "truediv": "divide", "floordiv": "floor_divide",
    "add.reduce": "sum", "multiply.reduce": "prod", "maximum.reduce": "max", "minimum.reduce": "min",
    "logaddexp.reduce": "logsumexp",
}  # fmt: skip
_OPTIONS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "a_min": "min", "a_max": "max", "correction": "ddof"}


def _op(name: str, *args: Any, **options: Any) -> Any:
    return OPS[name](*args, **options)


def _sequence(values: tuple[Any, ...]) -> Any:
    """Methods take a shape as one argument or as several."""
    return values[0] if len(values) == 1 else values


def _spread(name: str) -> Callable[..., Any]:
    def call(x: Any, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        ddof = options.pop("ddof", int(options.pop("unbiased", by_torch)))
        variance = _op("var", x, axis, keepdims=keepdims, ddof=ddof, **options)
        return _op("sqrt", variance) if name.endswith("std") else variance

    by_torch = name.startswith("torch.")
    return call


def _expand(x: Any, *shape: Any) -> Any:
    wanted = shape[0] if isinstance(shape[0], tuple | list) else shape
    return _op("broadcast_to", x, [x.shape[i - len(wanted)] if n == -1 else n for i, n in enumerate(wanted)])


def _flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = start_dim % max(x.ndim, 1), end_dim % max(x.ndim, 1) + 1
    return _op("reshape", x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


def _transpose(x: Any, *axes: Any) -> Any:
    """With two axes of a higher rank it can only be PyTorch's, which swaps them."""
    if len(axes) == 2 and (x.ndim > 2 or context.habit() is promotion.TORCH):
        return _op("swapaxes", x, *axes)
    return _op("transpose", x, _sequence(axes) if axes else None)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, p: Any = None) -> Any:
    order = p if ord is None else ord
    is_matrix = (x.ndim if axis is None else len(axis) if isinstance(axis, tuple) else 1) == 2
    if order is None or order == "fro" or (order == 2 and not is_matrix):
        return _op("norm", x, axis, keepdims=keepdims)
    if is_matrix or order not in (1, math.inf):
        raise ValueError(f"norm: the order {order!r} is not supported here; write it out with abs, pow and sum")
    return _op("sum" if order == 1 else "max", abs(x), axis, keepdims=keepdims)


def _torch_split(x: Any, size: Any, axis: int = 0) -> Any:
    ends = range(size, x.shape[axis], size) if isinstance(size, int) else [sum(size[:i]) for i in range(1, len(size))]
    return _op("split", x, list(ends), axis)


def _gather(x: Any, axis: int, index: Any) -> Any:
    """PyTorch cuts the other axes to the index's size, where NumPy broadcasts."""
    cut = tuple(slice(None if i == axis % x.ndim else n) for i, n in enumerate(index.shape))
    return _op("take_along_axis", x[cut], index, axis)


_OTHERS: dict[str, Callable[..., Any]] = {
    "reciprocal": lambda x: 1 / x,
    "ceil": lambda x: -_op("floor", -x),
    "log10": lambda x: _op("log", x) / math.log(10),
    "log_expit": lambda x: -_op("softplus", -x),
    "logsigmoid": lambda x: -_op("softplus", -x),
    "log_sigmoid": lambda x: -_op("softplus", -x),
    "hypot": lambda a, b: _op("norm", _op("stack", _broadcast(a, b)), 0),
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "ravel": _flatten,
    "flatten": _flatten,
    "norm": _norm,
    "linalg_norm": _norm,
    "outer": lambda a, b: _op("reshape", a, (-1, 1)) * _op("reshape", b, (1, -1)),
    "broadcast_arrays": lambda *arrays: _broadcast(*arrays),
    "masked_fill": lambda x, mask, value: _op("where", mask, value, x),
    "index_select": lambda x, axis, index: _op("take", x, index, axis),
    "index_add": lambda x, axis, index, source: _op("scatter_reduce", x, index, source, axis),
    "gather": _gather,
    "chunk": lambda x, chunks, axis=0: _torch_split(x, -(-x.shape[axis] // chunks), axis),
    "unbind": lambda x, axis=0: tuple(_op("moveaxis", x, axis, 0)),
    "clamp_min": lambda x, min: _op("clip", x, min, None),
    "clamp_max": lambda x, max: _op("clip", x, None, max),
    "np.size": lambda x, axis=None: x.size if axis is None else x.shape[axis],
    "torch.split": _torch_split,
    "torch.transpose": lambda x, a, b: _op("swapaxes", x, a, b),
    "torch.relu": lambda x, inplace=False: _op("relu", x),
    "torch.silu": lambda x, inplace=False: _op("silu", x),
    "torch.softmax": lambda x, axis, _stacklevel=0, dtype=None: _op("softmax", x, axis, dtype=dtype),
    "torch.log_softmax": lambda x, axis, _stacklevel=0, dtype=None: _op("log_softmax", x, axis, dtype=dtype),
    "permute": lambda x, *axes: _op("transpose", x, _sequence(axes)),
    ".transpose": _transpose,
    ".reshape": lambda x, *shape: _op("reshape", x, _sequence(shape)),
    ".view": lambda x, *shape: _op("reshape", x, _sequence(shape)),
    ".expand": _expand,
    ".expand_as": lambda x, other: _op("broadcast_to", x, other.shape),
    ".t": lambda x: _op("transpose", x),
    ".dim": lambda x: x.ndim,
    ".numel": lambda x: x.size,
    ".to": lambda x, dtype: _op("astype", x, dtype),
    ".type_as": lambda x, other: _op("astype", x, other.dtype),
    **{name: _spread(name) for name in ("var", "std", "torch.var", "torch.std")},
    **{
        f".{method}": functools.partial(lambda dtype, x: _op("astype", x, dtype), dtype)
        for method, dtype in {
            "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16",
            "long": "int64", "int": "int32", "bool": "bool",
        }.items()
    },
}  # fmt: skip

PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "T": lambda x: _op("transpose", x),
    "mT": lambda x: _op("swapaxes", x, -2, -1),
    "real": lambda x: _op("real", x),
    "imag": lambda x: _op("imag", x),
    "itemsize": lambda x: x.dtype.itemsize,
}


def _broadcast(*arrays: Any) -> list[Any]:
    shape = functools.reduce(OPS["add"], arrays).shape
    return [_op("broadcast_to", array, shape) for array in arrays]


def find(prefix: str, name: str) -> Callable[..., Any] | None:
    reflected = name.startswith("__r") and name[3:-2] in ("add", "sub", "mul", "truediv", "pow", "matmul")
    name = name[3:-2] if reflected else name.removeprefix("__").removesuffix("__")
    name = name.removeprefix("special_")
    function = _OTHERS.get(prefix + name) or _OTHERS.get(name) or OPS.get(_NAMES.get(name, name))
    if function is None:
        return None

    def call(*args: Any, **options: Any) -> Any:
        options = {_OPTIONS.get(option, option): value for option, value in options.items()}
        if name.endswith(".reduce"):
            options.setdefault("axis", 0)
        return function(*(args[::-1] if reflected else args), **options)

    return call
