"""The table of forward operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opwright.ir.node import OPS
from opwright.legacy import elementwise, movement, reductions
from opwright.legacy.attributes import Integer, Integers, Text, Type
from opwright.legacy.elementwise import broadcasting, floating
from opwright.legacy.record import Operator, in_pir, ops
from opwright.legacy.reductions import along_axis, by_axis, by_dim, plain
from opwright.ops.define import Array
from opwright.transforms.gradients import stop_gradient

_FLOATING = (
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp", "expm1", "log", "log1p", "log2",
    "rsqrt", "sigmoid", "silu", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_ARITHMETIC: list[tuple[str, str, Callable[..., Array]]] = [  # by the older name and by PIR's
    ("elementwise_add", "add", ops.add),
    ("elementwise_sub", "subtract", ops.subtract),
    ("elementwise_mul", "multiply", ops.multiply),
    ("elementwise_div", "divide", elementwise.divide),
    ("elementwise_floordiv", "floor_divide", ops.floor_divide),
    ("elementwise_mod", "remainder", ops.remainder),
    ("elementwise_max", "maximum", ops.maximum),
    ("elementwise_min", "minimum", ops.minimum),
]
_COMPARISONS: dict[str, Callable[..., Array]] = {
    "equal": ops.equal, "not_equal": ops.not_equal, "less_than": ops.less, "less_equal": ops.less_equal,
    "greater_than": ops.greater, "greater_equal": ops.greater_equal,
}  # fmt: skip
_LOGIC = ("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor")


def _tensors(*names: str) -> dict[str, str]:
    """The slots for list attributes: a list of tensors with one number each, or else one tensor of them all."""
    return {f"{name.capitalize()}{kind}": name for name in names for kind in ("TensorList", "Tensor")}


_AXIS_TENSORS = "AxisTensor AxisTensorList"  # Two operators declare these slots, but go by dim all the same.

# The operators of Paddle's original graph. Where PIR has another operator of the same name, this one is meant.
_LEGACY: dict[str, Operator] = {
    **{name: Operator(floating(OPS[name])) for name in _FLOATING},
    **{name: Operator(OPS[name]) for name in ("abs", "conj", "floor", "imag", "real", "relu", "sign", "square")},
    **{f"{name}_v2": Operator(OPS[name]) for name in ("isfinite", "isinf", "isnan")},
    **{name: Operator(broadcasting(name, function), "X Y") for name, _, function in _ARITHMETIC},
    **{name: Operator(broadcasting(name, function), "X Y") for name, function in _COMPARISONS.items()},
    **{name: Operator(OPS[name], "X Y") for name in _LOGIC},
    "assign": Operator(ops.positive),
    "atan2": Operator(elementwise.atan2, "X1 X2"),
    "bitwise_not": Operator(ops.bitwise_invert),
    "cast": Operator(elementwise.cast),
    "clip": Operator(elementwise.clip, tensors={"Min": "min", "Max": "max"}),
    "elementwise_pow": Operator(broadcasting("elementwise_pow", elementwise.elementwise_pow), "X Y"),
    "gelu": Operator(elementwise.gelu),
    "logical_not": Operator(ops.logical_not),
    "pow": Operator(elementwise.power, tensors={"FactorTensor": "factor"}),
    "softplus": Operator(elementwise.softplus),
    "sum": Operator(elementwise.add_all, lists="X"),
    "swish": Operator(elementwise.swish),
    "where": Operator(ops.where, "Condition X Y", constants="Condition"),
    # Reductions and products
    "arg_max": Operator(reductions.position("argmax")),
    "arg_min": Operator(reductions.position("argmin")),
    "dot": Operator(reductions.dot, "X Y"),
    "einsum": Operator(reductions.einsum, "Operands", lists="Operands"),
    "frobenius_norm": Operator(by_dim(reductions.frobenius_norm)),
    "log_softmax": Operator(along_axis(ops.log_softmax)),
    "logsumexp": Operator(by_axis(plain(ops.logsumexp))),
    "matmul": Operator(reductions.matmul, "X Y"),
    "matmul_v2": Operator(reductions.matmul_v2, "X Y"),
    "mean": Operator(ops.mean),
    "norm": Operator(reductions.norm, outputs="Out Norm"),
    "reduce_all": Operator(by_dim(plain(ops.all)), unread=_AXIS_TENSORS),
    "reduce_any": Operator(by_dim(plain(ops.any)), unread=_AXIS_TENSORS),
    "reduce_max": Operator(by_dim(plain(ops.max))),
    "reduce_mean": Operator(by_dim(reductions.mean)),
    "reduce_min": Operator(by_dim(plain(ops.min))),
    "reduce_prod": Operator(by_dim(reductions.product)),
    "reduce_sum": Operator(by_dim(reductions.total)),
    "softmax": Operator(along_axis(ops.softmax)),
    "var": Operator(reductions.variance),
    # Fills, slices, gathers and joins
    "concat": Operator(movement.concat, lists="X", tensors={"AxisTensor": "axis"}),
    "fill_any_like": Operator(movement.full_like),
    "fill_constant": Operator(movement.fill_constant, "ValueTensor", optional="ValueTensor", tensors=_tensors("shape")),
    "gather": Operator(movement.gather, "X Index", constants="Index", tensors={"Axis": "axis"}),
    "gather_nd": Operator(ops.gather_nd, "X Index", constants="Index"),
    "index_select": Operator(movement.index_select, "X Index", constants="Index"),
    "pad": Operator(movement.pad),
    "scatter_nd_add": Operator(ops.scatter_nd_add, "X Index Updates", constants="Index"),
    "slice": Operator(movement.sliced, "Input", tensors=_tensors("starts", "ends")),
    "stack": Operator(movement.stack, outputs="Y", lists="X"),
    "strided_slice": Operator(movement.strided_slice, "Input", tensors=_tensors("starts", "ends", "strides")),
    "take_along_axis": Operator(movement.take_along_axis, "Input Index", "Result", constants="Index"),
    "where_index": Operator(ops.argwhere, "Condition"),
}

# The operators that only PIR has. They take their slots in either graph's spelling.
PIR: dict[str, Operator] = {
    **{name: Operator(broadcasting(name, function), "X Y") for _, name, function in _ARITHMETIC},
    **{name: Operator(OPS[name]) for name in ("isfinite", "isinf", "isnan")},
    **{name: Operator(by_axis(plain(OPS[name]))) for name in ("all", "any")},
    **{name: Operator(by_axis(plain(OPS[name])), tensors={"axis": "axis"}) for name in ("max", "min")},
    **{name: Operator(reductions.position_in_pir(name), tensors={"axis": "axis"}) for name in ("argmax", "argmin")},
    "full": Operator(movement.full, ""),
    "full_like": Operator(movement.full_like, tensors={"value": "value"}),
    "nonzero": Operator(ops.argwhere, "Condition"),
    "ones_like": Operator(movement.ones_like),
    "prod": Operator(by_axis(reductions.product), tensors={"axis": "axis"}),
    "zeros_like": Operator(movement.zeros_like),
}


def _astype(x: Array, *, dtype: Type) -> Array:
    return ops.astype(x, dtype)


def _take(x: Array, index: Array, *, axis: Integer = 0, mode: Text = "raise") -> Array:
    return ops.take(x, index, axis, mode=mode)


def _scatter_nd(index: Array, updates: Array, *, shape: Integers, mode: Text = "raise") -> Array:
    return ops.scatter_nd(index, updates, shape, mode=mode)


def _scatter_reduce(
    x: Array, index: Array, updates: Array, *, axis: Integer = 0, reduce: Text = "sum", mode: Text = "raise"
) -> Array:
    return ops.scatter_reduce(x, index, updates, axis, reduce=reduce, mode=mode)


# Our own ops whose names no operator of Paddle's has, and one that only earlier versions of Paddle have
_OTHERS: dict[str, Operator] = {
    **{name: Operator(OPS[name]) for name in ("argwhere", "bitwise_invert", "exp2", "negative", "positive")},
    **{name: Operator(broadcasting(name, OPS[name]), "X Y") for name in ("greater", "less", "logaddexp", "xlogy")},
    "astype": Operator(_astype),
    "concatenate": _LEGACY["concat"],
    "fill_zeros_like": Operator(movement.zeros_like),
    "scatter_nd": Operator(_scatter_nd, "Index Updates", constants="Index"),
    "scatter_reduce": Operator(_scatter_reduce, "X Index Updates", constants="Index"),
    "stop_gradient": Operator(stop_gradient),
    "take": Operator(_take, "X Index", constants="Index"),
}


def in_lower_case(slot: str) -> str:
    """Paddle's latest operators have slots such as x and x@GRAD."""
    name, at, suffix = slot.partition("@")
    return name.lower() + at + suffix


FORWARD: dict[str, Sequence[Operator]] = {
    **{name: [operator] for name, operator in (_LEGACY | _OTHERS).items()},
    **{name: [operator, operator.respelled(in_pir)] for name, operator in PIR.items()},
    "full": [PIR["full"]],  # It has no slots to tell the spelling by.
    "var": [_LEGACY["var"], _LEGACY["var"].respelled(in_lower_case)],
}
