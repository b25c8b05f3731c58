"""Tensor operators written once in Python, and run as fused forward and gradient kernels."""

import importlib
from typing import TYPE_CHECKING

from opwright.control import empty_cache, get_num_threads, set_num_threads
from opwright.ops import rearranging  # noqa: F401  # its ops are found by name alone
from opwright.ops.activation import erf, gelu, log_sigmoid, logit, relu, sigmoid, silu, softplus
from opwright.ops.arithmetic import (
    abs,
    add,
    astype,
    clip,
    conj,
    divide,
    floor,
    floor_divide,
    fmax,
    fmin,
    fmod,
    imag,
    maximum,
    minimum,
    multiply,
    negative,
    positive,
    real,
    reciprocal,
    remainder,
    sign,
    square,
    subtract,
    where,
)
from opwright.ops.bessel import i0, i0e, i1, i1e, sinc
from opwright.ops.contraction import dot, einsum, matmul
from opwright.ops.creation import concatenate, full, full_like, ones_like, pad, stack, zeros_like
from opwright.ops.exponential import (
    cbrt,
    exp,
    exp2,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    pow,
    rsqrt,
    sqrt,
    xlogy,
)
from opwright.ops.gamma import betaln, digamma, gamma, lgamma, polygamma
from opwright.ops.indexing import (
    gather_nd,
    scatter_nd,
    scatter_nd_add,
    scatter_reduce,
    slice,
    strided_slice,
    take,
    take_along_axis,
)
from opwright.ops.logic import (
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
)
from opwright.ops.moments import mean, norm, std, var
from opwright.ops.normal import erfc, erfcinv, erfcx, erfinv, log_ndtr, ndtr, ndtri
from opwright.ops.product import prod
from opwright.ops.reduction import all, any, argmax, argmin, max, min, sum
from opwright.ops.rounding import ceil, copysign, nextafter, round, signbit, trunc
from opwright.ops.selection import argwhere, nonzero
from opwright.ops.softmax import log_softmax, logsumexp, softmax
from opwright.ops.trigonometric import acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, sin, sinh, tan, tanh

if TYPE_CHECKING:
    from opwright import random as random
    from opwright import testing as testing
    from opwright.legacy import run_op
    from opwright.ops.convolution import conv, conv_transpose
    from opwright.ops.cumulative import cummax, cummin, cumprod, cumsum, logcumsumexp
    from opwright.ops.histograms import bincount, histogram, interp
    from opwright.ops.nans import nanargmax, nanargmin, nanmax, nanmean, nanmin, nanprod, nanstd, nansum, nanvar
    from opwright.ops.ordering import argsort, searchsorted, sort, topk
    from opwright.ops.pooling import avg_pool, max_pool
    from opwright.ops.quantiles import median, quantile
    from opwright.ops.windows import sliding_window_view
    from opwright.placement import devices, synchronize, to_device, to_numpy
    from opwright.registry.named import kernel
    from opwright.registry.registration import register_kernel, support
    from opwright.standard.compositions import (
        broadcast_arrays,
        broadcast_to,
        concat,
        count_nonzero,
        cumulative_prod,
        cumulative_sum,
        diff,
        expand_dims,
        flip,
        isin,
        matrix_transpose,
        meshgrid,
        moveaxis,
        permute_dims,
        repeat,
        reshape,
        roll,
        squeeze,
        tensordot,
        tile,
        tril,
        triu,
        unstack,
        vecdot,
    )
    from opwright.standard.creation import arange, asarray, empty, empty_like, eye, from_dlpack, linspace, ones, zeros
    from opwright.standard.types import *  # noqa: F403
    from opwright.standard.types import broadcast_shapes, can_cast, finfo, iinfo, isdtype, result_type
    from opwright.standard.unique import unique_all, unique_counts, unique_inverse, unique_values
    from opwright.transforms.explain import explain
    from opwright.transforms.external import external
    from opwright.transforms.gradients import grad, jvp, stop_gradient, value_and_grad
    from opwright.transforms.loops import cond, fori_loop, scan, while_loop
    from opwright.transforms.mapping import hessian, jacobian, vmap
    from opwright.transforms.op import op
    from opwright.transforms.pullback import vjp

__version__ = "0.1.0"

# Imported on first use, to keep start-up short
_LATER = {
    "op": "transforms.op", "explain": "transforms.explain", "vjp": "transforms.pullback",
    **dict.fromkeys(("grad", "jvp", "stop_gradient", "value_and_grad"), "transforms.gradients"),
    "vmap": "transforms.mapping", "jacobian": "transforms.mapping", "hessian": "transforms.mapping",
    "external": "transforms.external", "run_op": "legacy", "kernel": "registry.named",
    **dict.fromkeys(("cond", "fori_loop", "scan", "while_loop"), "transforms.loops"),
    "conv": "ops.convolution", "conv_transpose": "ops.convolution",
    "avg_pool": "ops.pooling", "max_pool": "ops.pooling", "sliding_window_view": "ops.windows",
    **dict.fromkeys(("cummax", "cummin", "cumprod", "cumsum", "logcumsumexp"), "ops.cumulative"),
    **dict.fromkeys(("argsort", "searchsorted", "sort", "topk"), "ops.ordering"),
    "median": "ops.quantiles", "quantile": "ops.quantiles",
    "register_kernel": "registry.registration", "support": "registry.registration",
    "devices": "placement", "synchronize": "placement", "to_device": "placement", "to_numpy": "placement",
}  # fmt: skip
# The Array API standard's types and constants, which `from opwright import *` leaves out
_CONSTANTS = """
    bool complex64 complex128 e float32 float64 inf int8 int16 int32 int64 nan newaxis pi uint8 uint16 uint32 uint64
    __array_api_version__ __array_namespace_info__
"""
_BY_MODULE = {
    "ops.nans": "nanargmax nanargmin nanmax nanmean nanmin nanprod nanstd nansum nanvar",
    "ops.histograms": "bincount histogram interp",
    "standard.creation": "arange asarray empty empty_like eye from_dlpack linspace ones zeros",
    "standard.compositions": """
        broadcast_arrays broadcast_to concat count_nonzero cumulative_prod cumulative_sum diff expand_dims flip isin
        matrix_transpose meshgrid moveaxis permute_dims repeat reshape roll squeeze tensordot tile tril triu unstack
        vecdot
    """,
    "standard.unique": "unique_all unique_counts unique_inverse unique_values",
    "standard.types": f"{_CONSTANTS} broadcast_shapes can_cast finfo iinfo isdtype result_type",
}
_LATER |= {name: module for module, names in _BY_MODULE.items() for name in names.split()}


def __getattr__(name: str) -> object:
    if name in ("random", "testing"):
        return importlib.import_module(f"opwright.{name}")
    if name not in _LATER:
        raise AttributeError(f"module 'opwright' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"opwright.{_LATER[name]}"), name))


def __dir__() -> list[str]:
    return [*__all__, *_CONSTANTS.split(), "random", "testing"]


__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "argwhere",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "avg_pool",
    "betaln",
    "bincount",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "cbrt",
    "ceil",
    "clip",
    "concat",
    "concatenate",
    "cond",
    "conj",
    "conv",
    "conv_transpose",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "devices",
    "diff",
    "digamma",
    "divide",
    "dot",
    "einsum",
    "empty",
    "empty_cache",
    "empty_like",
    "equal",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "exp",
    "exp2",
    "expand_dims",
    "explain",
    "expm1",
    "external",
    "eye",
    "finfo",
    "flip",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "fori_loop",
    "from_dlpack",
    "full",
    "full_like",
    "gamma",
    "gather_nd",
    "gelu",
    "get_num_threads",
    "grad",
    "greater",
    "greater_equal",
    "hessian",
    "histogram",
    "hypot",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "iinfo",
    "imag",
    "interp",
    "isdtype",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "jacobian",
    "jvp",
    "kernel",
    "less",
    "less_equal",
    "lgamma",
    "linspace",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_ndtr",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logcumsumexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logit",
    "logsumexp",
    "matmul",
    "matrix_transpose",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "median",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nanargmax",
    "nanargmin",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanprod",
    "nanstd",
    "nansum",
    "nanvar",
    "ndtr",
    "ndtri",
    "negative",
    "nextafter",
    "nonzero",
    "norm",
    "not_equal",
    "ones",
    "ones_like",
    "op",
    "pad",
    "permute_dims",
    "polygamma",
    "positive",
    "pow",
    "prod",
    "quantile",
    "real",
    "reciprocal",
    "register_kernel",
    "relu",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "round",
    "rsqrt",
    "run_op",
    "scan",
    "scatter_nd",
    "scatter_nd_add",
    "scatter_reduce",
    "searchsorted",
    "set_num_threads",
    "sigmoid",
    "sign",
    "signbit",
    "silu",
    "sin",
    "sinc",
    "sinh",
    "slice",
    "sliding_window_view",
    "softmax",
    "softplus",
    "sort",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "strided_slice",
    "subtract",
    "sum",
    "support",
    "synchronize",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "to_device",
    "to_numpy",
    "topk",
    "tril",
    "triu",
    "trunc",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "value_and_grad",
    "var",
    "vecdot",
    "vjp",
    "vmap",
    "where",
    "while_loop",
    "xlogy",
    "zeros",
    "zeros_like",
]  # fmt: skip
