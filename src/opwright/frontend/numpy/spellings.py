"""NumPy's, SciPy's and PyTorch's names for our ops, as functions ("np.", "torch.") and as methods (".")."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from opwright.frontend.numpy import compositions
from opwright.frontend.numpy.compositions import apply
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
_REDUCTIONS = {"sum", "mean", "prod", "logsumexp", "any", "all", "argmax", "argmin", "max", "min"}
_OPTIONS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "a_min": "min", "a_max": "max", "correction": "ddof"}


def _sequence(values: tuple[Any, ...]) -> Any:
    """Methods take a shape as one argument or as several."""
    return values[0] if len(values) == 1 else values


def _spread(name: str) -> Callable[..., Any]:
    """PyTorch divides by one less than the count, and NumPy by the count."""

    def call(x: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        by_torch = name.startswith("torch.") or (name[0] == "." and host_is("torch", "paddle"))
        ddof = options.pop("ddof", int(options.pop("unbiased", by_torch)))
        variance = apply("var", x, axis, keepdims=keepdims, ddof=ddof, **options)
        return apply("sqrt", variance) if name.endswith("std") else variance

    return call


def host_is(*libraries: str) -> bool:
    found = destination.get(None)
    return found is not None and found.library in libraries


class Extremes(NamedTuple):
    """What PyTorch's max and min give along an axis."""

    values: Any
    indices: Any


def _torch_extreme(name: str, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    if hasattr(axis, "shape"):
        return apply(f"{name}imum", x, axis)
    if axis is None:
        return apply(name, x)
    # The whole gradient goes to the first of several ties.
    indices = apply(f"arg{name}", x, axis, keepdims=True)
    found = apply("take_along_axis", x, indices, axis, mode="skip"), indices
    return Extremes(*(found if keepdims else [apply("squeeze", part, axis) for part in found]))


def _extreme_method(name: str, x: Any, *args: Any, **options: Any) -> Any:
    by_torch = options.pop("by_dim") or host_is("torch")
    return _torch_extreme(name, x, *args, **options) if by_torch else apply(name, x, *args, **options)


def _repeat_method(x: Any, *args: Any, **options: Any) -> Any:
    return compositions.tile(x, _sequence(args)) if host_is("torch") else compositions.repeat(x, *args, **options)


def _torch_squeeze(x: Any, axis: Any = None) -> Any:
    return apply("squeeze", x, [i for i in shapes.checked_axes("squeeze", axis, x.ndim) if x.shape[i] == 1])


def _to(
    x: Any, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False, copy: bool = False
) -> Any:
    """A traced value is already on the device of the call."""
    for target in targets:
        is_device = type(target).__name__ == "device" or str(target).startswith(("cpu", "cuda"))
        dtype = dtype if is_device else target.dtype if isinstance(getattr(target, "shape", 0), tuple) else target
    return (+x if copy else x) if dtype is None else apply("astype", x, dtype)


def _pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode != "constant":
        raise ValueError(f"pad: the mode {mode!r} is not supported here; join slices with ow.concatenate")
    return apply("pad", x, pad_width, constant_values)


def _torch_pad(x: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return _pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, mode, 0 if value is None else value)


def _einsum(subscripts: str, *arrays: Any, optimize: Any = None) -> Any:
    return apply("einsum", subscripts, *(arrays[0] if isinstance(arrays[0], list | tuple) else arrays))


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = apply("matmul", x, weight.T)
    return product if bias is None else product + bias


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return apply("softplus", x) if beta == 1 else apply("softplus", x * beta) / beta


def _expand(x: Any, *shape: Any) -> Any:
    wanted = shape[0] if isinstance(shape[0], tuple | list) else shape
    return apply("broadcast_to", x, [x.shape[i - len(wanted)] if n == -1 else n for i, n in enumerate(wanted)])


def _transpose(x: Any, *axes: Any) -> Any:
    """PyTorch's swaps two axes. NumPy's would refuse two axes of a higher rank, and do nothing for (-2, -1)."""
    if len(axes) == 2 and (x.ndim > 2 or axes[0] == -2 or host_is("torch")):
        return apply("swapaxes", x, *axes)
    return apply("transpose", x, _sequence(axes) if axes else None)


def _vector_norm(x: Any, order: Any, axis: Any, keepdims: bool) -> Any:
    if order in (None, 2, "fro"):
        return apply("norm", x, axis, keepdims=keepdims)
    if order not in (1, math.inf):
        raise ValueError(f"norm: the order {order!r} is not supported here; write it out with abs, pow and sum")
    return apply("sum" if order == 1 else "max", abs(x), axis, keepdims=keepdims)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_matrix = (x.ndim if axis is None else len(axis) if isinstance(axis, tuple | list) else 1) == 2
    if is_matrix and ord not in (None, "fro"):
        raise ValueError(f"norm: the matrix norm of order {ord!r} is not supported here; write it out")
    return _vector_norm(x, ord, axis, keepdims)


def _torch_split(x: Any, size: Any, axis: int = 0) -> Any:
    ends = range(size, x.shape[axis], size) if isinstance(size, int) else [sum(size[:i]) for i in range(1, len(size))]
    return apply("split", x, list(ends), axis)


def _split_method(x: Any, sizes: Any, axis: int = 0) -> Any:
    """An integer is a size in PyTorch and otherwise a count. A list has positions in NumPy, and otherwise sizes."""
    if host_is("paddle") and isinstance(sizes, list | tuple):
        return _torch_split(x, [x.shape[axis] - sum(sizes) - 1 if n == -1 else n for n in sizes], axis)
    return (_torch_split if host_is("torch") else OPS["split"])(x, sizes, axis)


def _scaled(name: str) -> Callable[..., Any]:
    return lambda a, b, alpha=1: apply(name, a, b if isinstance(alpha, int) and alpha == 1 else b * alpha)


def _gather(x: Any, axis: int, index: Any) -> Any:
    """PyTorch cuts the other axes to the index's size, where NumPy broadcasts."""
    cut = tuple(slice(None if i == axis % x.ndim else n) for i, n in enumerate(index.shape))
    return apply("take_along_axis", x[cut], index, axis)


_OTHERS: dict[str, Callable[..., Any]] = {
    "reciprocal": lambda x: 1 / x,
    "ceil": compositions.ceil,
    "log10": compositions.log10,
    **dict.fromkeys(("log_expit", "logsigmoid", "log_sigmoid"), lambda x: -apply("softplus", -x)),
    "hypot": lambda a, b: apply("norm", apply("stack", _broadcast(a, b)), 0),
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "ravel": compositions.flatten,
    "flatten": compositions.flatten,
    "norm": _norm,
    "linalg_norm": _norm,
    "outer": lambda a, b: apply("reshape", a, (-1, 1)) * apply("reshape", b, (1, -1)),
    "broadcast_arrays": lambda *arrays: _broadcast(*arrays),
    "masked_fill": lambda x, mask, value: apply("where", mask, value, x),
    "index_select": lambda x, axis, index: apply("take", x, index, axis),
    "index_add": lambda x, axis, index, source: apply("scatter_reduce", x, index, source, axis),
    "gather": _gather,
    "chunk": lambda x, chunks, axis=0: _torch_split(x, -(-x.shape[axis] // chunks), axis),
    "unbind": lambda x, axis=0: tuple(apply("moveaxis", x, axis, 0)),
    "clamp_min": lambda x, min: apply("clip", x, min, None),
    "clamp_max": lambda x, max: apply("clip", x, None, max),
    "np.size": lambda x, axis=None: x.size if axis is None else x.shape[axis],
    "torch.split": _torch_split,
    "torch.transpose": lambda x, a, b: apply("swapaxes", x, a, b),
    "torch.relu": lambda x, inplace=False: apply("relu", x),
    "torch.silu": lambda x, inplace=False: apply("silu", x),
    "torch.softmax": lambda x, axis, dtype=None, _stacklevel=0: apply("softmax", x, axis, dtype=dtype),
    "torch.log_softmax": lambda x, axis, dtype=None, _stacklevel=0: apply("log_softmax", x, axis, dtype=dtype),
    "permute": lambda x, *axes: apply("transpose", x, _sequence(axes)),
    ".transpose": _transpose,
    **dict.fromkeys((".reshape", ".view"), lambda x, *shape: apply("reshape", x, _sequence(shape))),
    ".expand": _expand,
    ".expand_as": lambda x, other: apply("broadcast_to", x, other.shape),
    ".t": lambda x: apply("transpose", x),
    ".dim": lambda x: x.ndim,
    ".numel": lambda x: x.size,
    ".to": _to,
    ".type": _to,
    ".astype": lambda x, dtype, copy=True: apply("astype", x, dtype),
    **dict.fromkeys((".reshape_as", ".view_as"), lambda x, other: apply("reshape", x, other.shape)),
    ".split": _split_method,
    ".squeeze": lambda x, axis=None: (_torch_squeeze if host_is("torch", "paddle") else OPS["squeeze"])(x, axis),
    ".repeat": _repeat_method,
    ".where": lambda x, condition, other: apply("where", condition, x, other),
    **{f".{name}": functools.partial(_extreme_method, name) for name in ("max", "min")},
    **{f"torch.{name}": functools.partial(_torch_extreme, name) for name in ("max", "min")},
    "torch.squeeze": _torch_squeeze,
    "torch.pad": _torch_pad,
    "torch.softplus": _softplus,
    "torch.norm": lambda x, p=None, axis=None, keepdims=False, out=None, dtype=None: _vector_norm(x, p, axis, keepdims),
    ".norm": lambda x, p=None, axis=None, keepdims=False: _vector_norm(x, p, axis, keepdims),
    "vector_norm": lambda x, ord=2, axis=None, keepdims=False: _vector_norm(x, ord, axis, keepdims),
    "linear": _linear,
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: apply("where", x > 0, x, x * negative_slope),
    "np.pad": _pad,
    "einsum": _einsum,
    "tensordot": compositions.tensordot,
    "inner": lambda a, b: compositions.tensordot(a, b, (-1, -1)),
    "vdot": lambda a, b: apply("dot", apply("conj", compositions.flatten(a)), compositions.flatten(b)),
    "rint": compositions.rint,
    "round": compositions.round_to,
    "around": compositions.round_to,
    "average": compositions.average,
    "isclose": compositions.isclose,
    "count_nonzero": lambda x, axis=None, keepdims=False: apply("sum", x != 0, axis, keepdims=keepdims),
    "nansum": lambda x, *args, **options: apply("sum", apply("where", x.isnan(), 0, x), *args, **options),
    "ptp": lambda x, *args, **options: apply("max", x, *args, **options) - apply("min", x, *args, **options),
    "atleast_1d": lambda x: x if x.ndim else x.reshape(1),
    "atleast_2d": lambda x: x if x.ndim > 1 else x.reshape(1, x.size),
    "flipud": lambda x: apply("flip", x, 0),
    "fliplr": lambda x: apply("flip", x, 1),
    ".flip": lambda x, *axes, axis=None: apply("flip", x, _sequence(axes) if axes else axis),
    "matrix_transpose": lambda x: x.mT,
    "vecdot": lambda a, b, axis=-1: apply("sum", apply("conj", a) * b, axis),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "narrow": compositions.narrow,
    "unflatten": compositions.unflatten,
    "rms_norm": compositions.rms_norm,
    "elu": compositions.elu,
    "hardtanh": lambda x, min_val=-1, max_val=1, inplace=False: apply("clip", x, min_val, max_val),
    **{f"{prefix}add": _scaled("add") for prefix in ("torch.", ".")},
    **{f"{prefix}sub": _scaled("subtract") for prefix in ("torch.", ".")},
    ".cast": _to,
    "diagonal": compositions.diagonal,
    "diag": compositions.diag,
    "trace": lambda x: compositions.diagonal(x).sum(-1),
    "tril": functools.partial(compositions.triangle, False),
    "triu": functools.partial(compositions.triangle, True),
    "np.cross": compositions.cross,
    "cross": lambda a, b, axis=None: compositions.cross(a, b, a.shape.index(3) if axis is None else axis),
    "linalg_cross": compositions.cross,
    "nan_to_num": compositions.nan_to_num,
    "normalize": compositions.normalize,
    "layer_norm": compositions.layer_norm,
    ".new_zeros": lambda x, *shape: apply("full", _sequence(shape), 0, x.dtype),
    ".new_ones": lambda x, *shape: apply("full", _sequence(shape), 1, x.dtype),
    ".new_full": lambda x, shape, value: apply("full", shape, value, x.dtype),
    "diff": compositions.diff,
    "roll": compositions.roll,
    "tile": compositions.tile,
    "np.repeat": compositions.repeat,
    "repeat_interleave": compositions.repeat,
    "hstack": lambda arrays: apply("concatenate", arrays, int(arrays[0].ndim > 1)),
    "vstack": lambda arrays: apply("concatenate", [a.reshape(1, -1) if a.ndim < 2 else a for a in arrays]),
    "column_stack": lambda arrays: apply("concatenate", [a.reshape(-1, 1) if a.ndim < 2 else a for a in arrays], 1),
    "trunc": lambda x: apply("where", x < 0, compositions.ceil(x), apply("floor", x)),
    "torch.equal": lambda a, b: a.shape == b.shape and apply("all", a == b),
    ".type_as": lambda x, other: apply("astype", x, other.dtype),
    **{name: _spread(name) for name in ("np.var", "np.std", ".var", ".std", "torch.var", "torch.std")},
    **{
        f".{method}": functools.partial(lambda dtype, x: apply("astype", x, dtype), dtype)
        for method, dtype in {
            "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16",
            "long": "int64", "int": "int32", "bool": "bool",
        }.items()
    },
}  # fmt: skip

PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "T": lambda x: apply("transpose", x),
    "mT": lambda x: apply("swapaxes", x, -2, -1),
    "real": lambda x: x._operate("real", x),
    "imag": lambda x: x._operate("imag", x),
    "itemsize": lambda x: x.node.dtype.itemsize,
    "device": lambda x: destination.get().backend,
}


def _broadcast(*arrays: Any) -> list[Any]:
    shape = functools.reduce(OPS["add"], arrays).shape
    return [apply("broadcast_to", array, shape) for array in arrays]


def find(prefix: str, name: str) -> Callable[..., Any] | None:
    reflected = name.startswith("__r") and name[3:-2] in _OPERATORS
    name = name[3:-2] if reflected else name.removeprefix("__").removesuffix("__")
    if name.endswith(".outer") and (each := find(prefix, name.removesuffix(".outer"))):
        return lambda a, b: each(apply("reshape", a, (*a.shape, *[1] * b.ndim)), b)
    name = name.removeprefix("special_").replace("linalg_vector_", "vector_")
    function = _OTHERS.get(prefix + name) or _OTHERS.get(name) or OPS.get(_NAMES.get(name, name))
    if function is None:
        return None

    def call(*args: Any, **options: Any) -> Any:
        if prefix + name in (".max", ".min"):
            options["by_dim"] = "dim" in options
        options = {_OPTIONS.get(option, option): value for option, value in options.items()}
        if len(args) == 3 and _NAMES.get(name, name) in _REDUCTIONS:  # PyTorch's third is keepdim, NumPy's the type
            options["keepdims" if isinstance(args[2], bool) else "dtype"], args = args[2], args[:2]
        if name.endswith(".reduce"):
            options.setdefault("axis", 0)
        return function(*(args[::-1] if reflected else args), **options)

    return call
