"""What Paddle's tensor methods compute, as functions of nodes with Paddle's names for their parameters."""

from __future__ import annotations

import itertools
import math
from typing import Any

from opwright import dtypes
from opwright.dtypes import BOOL
from opwright.frontend.methods import Method
from opwright.ir import differentiate, shapes
from opwright.ir.elementwise import as_node, cast, rounded
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refuse
from opwright.ops import composites
from opwright.ops.arithmetic import gate

_UNARY = """abs acos acosh asin asinh atan atanh conj cos cosh erf exp expm1 floor imag isfinite isinf isnan log log1p
log2 logical_not real rsqrt sigmoid sign sin sinh sqrt square tan tanh negative bitwise_invert"""
_BINARY = """atan2 bitwise_and bitwise_or bitwise_xor divide equal floor_divide greater greater_equal less less_equal
logaddexp logical_and logical_or logical_xor maximum minimum multiply not_equal pow remainder"""
_OTHER_NAMES = {
    "neg": "negative", "bitwise_not": "bitwise_invert", "mul": "multiply", "div": "divide", "sub": "subtract",
    "mod": "remainder", "floor_mod": "remainder", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal", "less_than": "less", "greater_than": "greater", "clamp": "clip",
    "amax": "max", "amin": "min", "bmm": "matmul",
}  # fmt: skip
# The methods that give the tensor itself if it has the type already
CONVERSIONS = {
    "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "long": "int64",
    "int": "int32", "bool": "bool",
}  # fmt: skip


def _axes(x: Node, axis: Any) -> Any:
    """No axes means all of them, and a tensor of rank 0 has an axis 0."""
    return None if axis == () or (not x.ndim and axis in (0, -1, (0,), (-1,))) else axis


def _reduction(name: str) -> Method:
    def method(x: Node, axis: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        x = x if dtype is None else astype(x, dtype)
        return OPS[name](x, _axes(x, axis), keepdims=keepdim)

    return method


def _position(name: str) -> Method:
    return lambda x, axis=None, keepdim=False, dtype=None: OPS[name](x, _axes(x, axis), keepdims=keepdim)


def _var(x: Node, axis: Any = None, unbiased: Any = None, keepdim: bool = False, correction: float = 1) -> Any:
    ddof = correction if unbiased is None else int(unbiased)
    return OPS["var"](x, _axes(x, axis), keepdims=keepdim, ddof=ddof)


def _std(x: Node, axis: Any = None, unbiased: bool = True, keepdim: bool = False) -> Any:
    return OPS["std"](x, _axes(x, axis), keepdims=keepdim, ddof=int(unbiased))


def _norm(x: Node, p: Any = None, axis: Any = None, keepdim: bool = False) -> Any:
    is_matrix = isinstance(axis, tuple) and len(axis) > 1
    if is_matrix and x.dtype.is_complex:
        refuse("The norm of a complex matrix", "use ow.norm")
    if p in (None, "fro") or (p == 2 and not is_matrix):
        return _reduction("norm")(x, axis, keepdim)
    if is_matrix or p not in (1, math.inf):
        refuse(f".norm() of order {p!r} over these axes", "write it out with abs, pow and sum")
    return _reduction("sum" if p == 1 else "max")(abs(x), axis, keepdim)


def _softmax(x: Node, dim: int | None = None, dtype: Any = None) -> Any:
    if dim is None:
        refuse(".softmax() without an axis", "pass one, as in x.softmax(-1)")
    return OPS["softmax"](x if dtype is None else astype(x, dtype), _axes(x, dim))


def _scaled(name: str) -> Method:
    return lambda x, y, alpha=1: OPS[name](x, y if alpha == 1 else y * alpha)


def _clip(x: Node, min: Node | None = None, max: Node | None = None) -> Any:
    """Paddle reads a limit with one element as a number, which gets no gradient."""

    def limit(given: Node | None) -> Node | None:
        if given is None or given.number is not None or given.size != 1:
            return given
        return differentiate.stop_gradient(shapes.reshape(given, ()))

    return OPS["clip"](x, limit(min), limit(max))


def _matmul(x: Node, y: Node, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    pairs = (x, transpose_x), (y, transpose_y)
    return OPS["matmul"](*[OPS["swapaxes"](m, -2, -1) if turn and m.ndim > 1 else m for m, turn in pairs])


def _cross(x: Node, y: Node, axis: int = 9) -> Node:
    return composites.cross(x, y, x.shape.index(3) if axis == 9 else axis)  # 9 stands for the first axis of size 3


def _tensordot(x: Node, y: Node, axes: Any = 2) -> Node:
    if not isinstance(axes, int):
        refuse(".tensordot() with lists of axes", "use ow.einsum")
    return composites.tensordot(x, y, range(-axes, 0), range(axes))


def astype(x: Node, dtype: Any) -> Node:
    return rounded(x, dtypes.parse("astype", "bfloat16" if dtype == "uint16" else dtype))


def _sum_of(values: Node, axis: Any, keepdim: bool, dtype: Any = None) -> Any:
    return _reduction("sum")(values, axis, keepdim, dtype)


COMPUTING: dict[str, Method] = {
    **{name: lambda x, name=name: OPS[name](x) for name in _UNARY.split()},
    **{name: lambda x, y, name=name: OPS[name](x, y) for name in _BINARY.split()},
    **{name: lambda x, name=name: OPS[name](x) for name in ("ceil", "trunc", "log10")},
    **{name: _reduction(name) for name in ("sum", "mean", "prod", "max", "min", "all", "any", "logsumexp")},
    **{name: _position(name) for name in ("argmax", "argmin")},
    **{name: _scaled(name) for name in ("add", "subtract")},
    "deg2rad": composites.deg2rad,
    "rad2deg": composites.rad2deg,
    "reciprocal": lambda x: 1 / x,
    "round": lambda x, decimals=0: OPS["round"](x, decimals),
    "hypot": lambda x, y: OPS["hypot"](x, y),
    "nan_to_num": composites.nan_to_num,
    "isclose": lambda x, y, rtol=1e-5, atol=1e-8, equal_nan=False: composites.isclose(x, y, rtol, atol, equal_nan),
    "clip": _clip,
    "masked_fill": lambda x, mask, value: OPS["where"](mask, cast(value, x.dtype), x),
    "where": lambda condition, x, y: OPS["where"](condition, x, y),
    "var": _var,
    "std": _std,
    "norm": _norm,
    "softmax": _softmax,
    "nansum": lambda x, axis=None, dtype=None, keepdim=False: _sum_of(gate(~OPS["isnan"](x), x), axis, keepdim, dtype),
    "count_nonzero": lambda x, axis=None, keepdim=False: _sum_of(cast(x, BOOL), axis, keepdim),
    "trace": lambda x, offset=0, axis1=0, axis2=1: OPS["sum"](composites.diagonal(x, offset, axis1, axis2), -1),
    "matmul": _matmul,
    "mm": lambda x, mat2: x @ mat2,
    "mv": lambda x, vec: x @ vec,
    "dot": lambda x, y: OPS["sum"](x * y, -1 if x.ndim else None),
    "inner": lambda x, y: composites.tensordot(x, y, [-1], [-1]) if x.ndim and y.ndim else x * y,
    "true_divide": lambda x, other: x / other,
    "outer": lambda x, y: composites.outer(x, y),
}
COMPUTING |= {name: COMPUTING[usual] for name, usual in _OTHER_NAMES.items()}


def _reshape(x: Node, shape: Any) -> Any:
    """0 keeps the extent of that axis, unless the tensor is empty."""
    extents = shapes.integers("reshape", "shape", shape)
    return OPS["reshape"](x, [x.shape[i] if n == 0 and x.size and i < x.ndim else n for i, n in enumerate(extents)])


def _squeeze(x: Node, axis: Any = None) -> Any:
    return shapes.without_axes(
        x, [i for i in shapes.checked_axes("squeeze", _axes(x, axis), x.ndim) if x.shape[i] == 1]
    )


def _unsqueeze(x: Node, axis: Any) -> Node:
    """Each axis counts in the result of those before it."""
    for position in shapes.integers("unsqueeze", "axis", axis):
        x = OPS["expand_dims"](x, position)
    return x


def _flatten(x: Node, start_axis: int = 0, stop_axis: int = -1) -> Node:
    start, stop = (shapes.checked_axis("flatten", axis, max(x.ndim, 1)) for axis in (start_axis, stop_axis))
    if start > stop:
        raise ValueError(f"flatten: start_axis is {start_axis}, which comes after stop_axis, {stop_axis}")
    return shapes.reshape(x, (*x.shape[:start], math.prod(x.shape[start : stop + 1]), *x.shape[stop + 1 :]))


def _unflatten(x: Node, axis: int, shape: Any) -> Node:
    at = shapes.checked_axis("unflatten", axis, x.ndim)
    result: Node = _reshape(x, (*x.shape[:at], *shape, *x.shape[at + 1 :]))
    return result


def _expand(x: Node, shape: Any) -> Any:
    extents = shapes.integers("expand", "shape", shape)
    return OPS["broadcast_to"](x, [x.shape[i - len(extents)] if n == -1 else n for i, n in enumerate(extents)])


def _split(x: Node, num_or_sections: Any, axis: int = 0) -> Any:
    if not isinstance(num_or_sections, tuple):
        return OPS["split"](x, num_or_sections, axis)
    extent = x.shape[shapes.checked_axis("split", axis, x.ndim)]
    sizes = [extent - sum(num_or_sections) - 1 if n == -1 else n for n in num_or_sections]
    if sum(sizes) != extent or min(sizes) < 0:
        raise ValueError(f"split: the sections {list(num_or_sections)} do not add up to the size {extent}")
    return OPS["split"](x, list(itertools.accumulate(sizes[:-1])), axis)


def _narrow(x: Node, dim: int, start: int, length: int) -> Node:
    extent = x.shape[shapes.checked_axis("narrow", dim, x.ndim)]
    first = start + extent if start < 0 else start
    if not 0 <= first <= first + length <= extent:
        raise IndexError(f"narrow: {length} elements from {start} do not lie in an axis of size {extent}")
    return composites.along(x, dim, slice(first, first + length))


def _roll(x: Node, shifts: Any, axis: Any = None) -> Node:
    axes = None if axis is None else shapes.integers("roll", "axis", axis)
    return composites.roll(x, shapes.integers("roll", "shifts", shifts), axes)


def _repeat_interleave(x: Node, repeats: Any, axis: int | None = None) -> Node:
    if isinstance(repeats, tuple):
        refuse(".repeat_interleave() with a count for each element", "use ow.take with the positions from np.repeat")
    return composites.repeat(x, repeats, axis)


def _gather(x: Node, index: Node, axis: int | None = None) -> Any:
    return OPS["take"](x, composites.flatten(index) if index.ndim == 2 and index.shape[1] == 1 else index, axis or 0)


def _index_add(x: Node, index: Node, axis: int, value: Node) -> Any:
    return OPS["scatter_reduce"](x, index, value, axis)


def _filled(x: Node, size: Any, fill_value: Any, dtype: Any = None) -> Node:
    value = astype(as_node(fill_value), dtype or x.dtype)
    return shapes.broadcast_to(value, shapes.checked_shape("new_full", size))


# Their results share the memory of the tensor.
VIEWS: dict[str, Method] = {
    "reshape": _reshape,
    "view": lambda x, shape_or_dtype: _reshape(x, shape_or_dtype),
    "view_as": lambda x, other: OPS["reshape"](x, other.shape),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), lambda x, perm: OPS["transpose"](x, perm)),
    "permute": lambda x, dims: OPS["transpose"](x, dims),
    "t": lambda x: OPS["transpose"](x),
    "matrix_transpose": lambda x: OPS["swapaxes"](x, -2, -1),
    "moveaxis": lambda x, source, destination: OPS["moveaxis"](x, source, destination),
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "flatten": _flatten,
    "ravel": composites.flatten,
    "unflatten": _unflatten,
    **dict.fromkeys(("expand", "broadcast_to"), _expand),
    "expand_as": lambda x, y: OPS["broadcast_to"](x, y.shape),
    "split": _split,
    "chunk": lambda x, chunks, axis=0: _split(x, chunks, axis),
    "unbind": lambda x, axis=0: [composites.along(x, axis, i) for i in range(x.shape[axis])],
    "narrow": _narrow,
    "slice": lambda x, axes, starts, ends: OPS["slice"](x, axes, starts, ends),
    "diagonal": composites.diagonal,
    "detach": differentiate.stop_gradient,
    "contiguous": lambda x: x,
}
# Their results have their own memory, and a type that the arguments give.
COPIES: dict[str, Method] = {
    "clone": lambda x: x,
    "astype": astype,
    "cast": astype,
    "type_as": lambda x, other: astype(x, other.dtype),
    **{name: lambda x, to=dtype: astype(x, to) for name, dtype in CONVERSIONS.items()},
    "flip": lambda x, axis: OPS["flip"](x, axis),
    "roll": _roll,
    "tile": lambda x, repeat_times: composites.tile(x, repeat_times),
    "repeat": lambda x, repeats: composites.tile(x, repeats),
    "repeat_interleave": _repeat_interleave,
    "tril": lambda x, diagonal=0: composites.triangle(x, diagonal, upper=False),
    "triu": lambda x, diagonal=0: composites.triangle(x, diagonal, upper=True),
    "diag": lambda x, offset=0: (
        composites.diagonal(x, offset) if x.ndim > 1 else composites.diagonal_matrix(composites.flatten(x), offset)
    ),
    "diff": composites.diff,
    "cross": _cross,
    "gather": _gather,
    "index_select": lambda x, index, axis=0: OPS["take"](x, index, axis),
    "gather_nd": lambda x, index: OPS["gather_nd"](x, index),
    "take": lambda x, index: OPS["take"](x, index),
    **dict.fromkeys(
        ("take_along_axis", "take_along_dim"), lambda x, indices, axis: OPS["take_along_axis"](x, indices, axis)
    ),
    "tensordot": _tensordot,
    "scatter_nd_add": lambda x, index, updates: OPS["scatter_nd_add"](x, index, updates),
    "index_add": _index_add,
    "numel": lambda x: shapes.constant(x.size, dtypes.INT64),
    "new_full": _filled,
    "new_zeros": lambda x, size, dtype=None: _filled(x, size, 0, dtype),
    "new_ones": lambda x, size, dtype=None: _filled(x, size, 1, dtype),
}
