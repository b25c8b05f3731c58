"""NumPy's, SciPy's and PyTorch's names for our ops, as functions ("np.", "torch.") and as methods (".")."""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from opwright.graph import shapes
from opwright.graph.external import destination
from opwright.graph.node import OPS

_NAMES = {
    "absolute": "abs", "fabs": "abs", "amax": "max", "amin": "min", "power": "pow", "true_divide": "divide",
    "div": "divide", "mul": "multiply", "sub": "subtract", "neg": "negative", "mod": "remainder",
    "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2", "arcsinh": "asinh",
    "arccosh": "acosh", "arctanh": "atanh", "expit": "sigmoid", "invert": "bitwise_invert",
    "bitwise_not": "bitwise_invert", "conjugate": "conj", "cat": "concatenate", "concat": "concatenate",
    "unsqueeze": "expand_dims", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal", "detach": "stop_gradient", "copy": "positive", "clone": "positive",
    "contiguous": "positive", "ascontiguousarray": "positive", "mm": "matmul",
    "bmm": "matmul", "mv": "matmul", "take_along_dim": "take_along_axis", "permute_dims": "transpose",
    "movedim": "moveaxis", "clamp": "clip", "truediv": "divide", "floordiv": "floor_divide",
    "add.reduce": "sum", "multiply.reduce": "prod", "maximum.reduce": "max", "minimum.reduce": "min",
    "logaddexp.reduce": "logsumexp", "logical_and.reduce": "all", "logical_or.reduce": "any", "swapdims": "swapaxes",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "asanyarray": "positive",
}  # fmt: skip
_OPERATORS = {"add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"}
_OPTIONS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "a_min": "min", "a_max": "max", "correction": "ddof"}


def _op(name: str, *args: Any, **options: Any) -> Any:
    return OPS[name](*args, **options)


def _sequence(values: tuple[Any, ...]) -> Any:
    """Methods take a shape as one argument or as several."""
    return values[0] if len(values) == 1 else values


def _spread(name: str) -> Callable[..., Any]:
    """PyTorch divides by one less than the count, and NumPy by the count."""

    def call(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        by_torch = name.startswith("torch.") or (name[0] == "." and host_is("torch", "paddle"))
        ddof = options.pop("ddof", int(options.pop("unbiased", by_torch)))
        variance = _op("var", x, axis, keepdims=keepdims, ddof=ddof, **options)
        return _op("sqrt", variance) if name.endswith("std") else variance

    return call


def host_is(*libraries: str) -> bool:
    return destination.get().library in libraries


class Extremes(NamedTuple):
    """What PyTorch's max and min give along an axis."""

    values: Any
    indices: Any


def _torch_extreme(name: str, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    if hasattr(axis, "shape"):
        return _op(f"{name}imum", x, axis)
    if axis is None:
        return _op(name, x)
    # The whole gradient goes to the first of several ties.
    indices = _op(f"arg{name}", x, axis, keepdims=True)
    found = _op("take_along_axis", x, indices, axis, mode="skip"), indices
    return Extremes(*(found if keepdims else [_op("squeeze", part, axis) for part in found]))


def _extreme_method(name: str, x: Any, *args: Any, **options: Any) -> Any:
    by_torch = options.pop("by_dim") or host_is("torch")
    return _torch_extreme(name, x, *args, **options) if by_torch else _op(name, x, *args, **options)


def _torch_squeeze(x: Any, axis: Any = None) -> Any:
    return _op("squeeze", x, [i for i in shapes.checked_axes("squeeze", axis, x.ndim) if x.shape[i] == 1])


def _to(x: Any, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Any:
    """A traced value is already on the device of the call."""
    for target in targets:
        is_device = type(target).__name__ == "device" or str(target).startswith(("cpu", "cuda"))
        dtype = dtype if is_device else target.dtype if isinstance(getattr(target, "shape", 0), tuple) else target
    return x if dtype is None else _op("astype", x, dtype)


def _pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode != "constant":
        raise ValueError(f"pad: the mode {mode!r} is not supported here; join slices with ow.concatenate")
    return _op("pad", x, pad_width, constant_values)


def _torch_pad(x: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return _pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode, 0 if value is None else value)


def _along(x: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(*[slice(None)] * shapes.checked_axis("slice", axis, x.ndim), slice(start, stop))]


def _diff(x: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        x = _along(x, axis, 1, None) - _along(x, axis, None, -1)
    return x


def _roll(x: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(_flatten(x), shift, 0).reshape(x.shape)
    axes, shifts = shapes.integers("roll", "axis", axis), shapes.integers("roll", "shift", shift)
    for at, by in zip(axes, shifts * (len(axes) if len(shifts) == 1 else 1), strict=True):
        cut = -by % max(x.shape[at], 1)
        x = _op("concatenate", [_along(x, at, cut, None), _along(x, at, None, cut)], at)
    return x


def _tile(x: Any, reps: Any) -> Any:
    counts = shapes.integers("tile", "reps", reps)
    pairs = list(itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
    spread = x.reshape([n for _, extent in pairs for n in (1, extent)]).broadcast_to([n for p in pairs for n in p])
    return spread.reshape([count * extent for count, extent in pairs])


def _repeat(x: Any, repeats: Any, axis: Any = None) -> Any:
    x, at = (_flatten(x), 0) if axis is None else (x, shapes.checked_axis("repeat", axis, x.ndim))
    before, count, after = x.shape[:at], shapes.integer("repeat", "repeats", repeats), x.shape[at + 1 :]
    spread = x.expand_dims(at + 1).broadcast_to((*before, x.shape[at], count, *after))
    return spread.reshape((*before, x.shape[at] * count, *after))


def _tensordot(a: Any, b: Any, axes: Any = 2, axis: Any = None) -> Any:
    axes = axes if axis is None else axis
    mine, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    mine, theirs = shapes.checked_axes("tensordot", mine, a.ndim), shapes.checked_axes("tensordot", theirs, b.ndim)
    left, right = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for i, j in zip(mine, theirs, strict=True):
        right[j] = left[i]
    kept = [label for label in (*left, *right) if (label in left) != (label in right)]
    return _op("einsum", f"{left},{''.join(right)}->{''.join(kept)}", a, b)


def _einsum(subscripts: str, *arrays: Any, optimize: Any = None) -> Any:
    return _op("einsum", subscripts, *(arrays[0] if isinstance(arrays[0], list | tuple) else arrays))


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = _op("matmul", x, weight.T)
    return product if bias is None else product + bias


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return _op("softplus", x) if beta == 1 else _op("softplus", x * beta) / beta


def _expand(x: Any, *shape: Any) -> Any:
    wanted = shape[0] if isinstance(shape[0], tuple | list) else shape
    return _op("broadcast_to", x, [x.shape[i - len(wanted)] if n == -1 else n for i, n in enumerate(wanted)])


def _flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = start_dim % max(x.ndim, 1), end_dim % max(x.ndim, 1) + 1
    return _op("reshape", x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


def _transpose(x: Any, *axes: Any) -> Any:
    """PyTorch's swaps two axes. With a higher rank or a negative first axis of -2, no other is meant."""
    if len(axes) == 2 and (x.ndim > 2 or axes[0] == -2 or host_is("torch")):
        return _op("swapaxes", x, *axes)
    return _op("transpose", x, _sequence(axes) if axes else None)


def _vector_norm(x: Any, order: Any, axis: Any, keepdims: bool) -> Any:
    if order in (None, 2, "fro"):
        return _op("norm", x, axis, keepdims=keepdims)
    if order not in (1, math.inf):
        raise ValueError(f"norm: the order {order!r} is not supported here; write it out with abs, pow and sum")
    return _op("sum" if order == 1 else "max", abs(x), axis, keepdims=keepdims)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_matrix = (x.ndim if axis is None else len(axis) if isinstance(axis, tuple) else 1) == 2
    if is_matrix and ord not in (None, "fro"):
        raise ValueError(f"norm: the matrix norm of order {ord!r} is not supported here; write it out")
    return _vector_norm(x, ord, axis, keepdims)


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
    ".to": _to,
    ".type": _to,
    ".astype": lambda x, dtype, copy=True: _op("astype", x, dtype),
    ".view_as": lambda x, other: _op("reshape", x, other.shape),
    ".reshape_as": lambda x, other: _op("reshape", x, other.shape),
    ".split": lambda x, *args, **options: (_torch_split if host_is("torch") else OPS["split"])(x, *args, **options),
    ".squeeze": lambda x, axis=None: (_torch_squeeze if host_is("torch") else OPS["squeeze"])(x, axis),
    ".repeat": lambda x, *args, **named: _tile(x, _sequence(args)) if host_is("torch") else _repeat(x, *args, **named),
    ".where": lambda x, condition, other: _op("where", condition, x, other),
    **{f".{name}": functools.partial(_extreme_method, name) for name in ("max", "min")},
    **{f"torch.{name}": functools.partial(_torch_extreme, name) for name in ("max", "min")},
    "torch.squeeze": _torch_squeeze,
    "torch.pad": _torch_pad,
    "torch.softplus": _softplus,
    "torch.norm": lambda x, p=None, axis=None, keepdims=False, out=None, dtype=None: _vector_norm(x, p, axis, keepdims),
    ".norm": lambda x, p=None, axis=None, keepdims=False: _vector_norm(x, p, axis, keepdims),
    "vector_norm": lambda x, ord=2, axis=None, keepdims=False: _vector_norm(x, ord, axis, keepdims),
    "linear": _linear,
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: _op("where", x > 0, x, x * negative_slope),
    "np.pad": _pad,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "inner": lambda a, b: _tensordot(a, b, (-1, -1)),
    "vdot": lambda a, b: _op("dot", _op("conj", _flatten(a)), _flatten(b)),
    "diff": _diff,
    "roll": _roll,
    "tile": _tile,
    "np.repeat": _repeat,
    "repeat_interleave": _repeat,
    "hstack": lambda arrays: _op("concatenate", arrays, int(arrays[0].ndim > 1)),
    "vstack": lambda arrays: _op("concatenate", [a.reshape(1, -1) if a.ndim < 2 else a for a in arrays]),
    "column_stack": lambda arrays: _op("concatenate", [a.reshape(-1, 1) if a.ndim < 2 else a for a in arrays], 1),
    "trunc": lambda x: _op("where", x < 0, -_op("floor", -x), _op("floor", x)),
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
    "device": lambda x: destination.get().backend,
}


def _broadcast(*arrays: Any) -> list[Any]:
    shape = functools.reduce(OPS["add"], arrays).shape
    return [_op("broadcast_to", array, shape) for array in arrays]


def find(prefix: str, name: str) -> Callable[..., Any] | None:
    reflected = name.startswith("__r") and name[3:-2] in _OPERATORS
    name = name[3:-2] if reflected else name.removeprefix("__").removesuffix("__")
    name = name.removeprefix("special_").replace("linalg_vector_", "vector_")
    function = _OTHERS.get(prefix + name) or _OTHERS.get(name) or OPS.get(_NAMES.get(name, name))
    if function is None:
        return None

    def call(*args: Any, **options: Any) -> Any:
        if prefix + name in (".max", ".min"):
            options["by_dim"] = "dim" in options
        options = {_OPTIONS.get(option, option): value for option, value in options.items()}
        if name.endswith(".reduce"):
            options.setdefault("axis", 0)
        return function(*(args[::-1] if reflected else args), **options)

    return call
