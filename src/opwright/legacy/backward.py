"""The table of gradient operators. Most follow from their forward operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opwright.legacy.attributes import Integer, Integers
from opwright.legacy.elementwise import aligned
from opwright.legacy.forward import FORWARD, PIR, in_lower_case
from opwright.legacy.movement import widths
from opwright.legacy.record import GRAD, Operator, fused, in_pir, ops, type_of
from opwright.legacy.reductions import axes_of
from opwright.ops.define import Array
from opwright.registry.named import kernel
from opwright.transforms.op import op
from opwright.transforms.pullback import vjp

# The functions of one array, which also have second gradients
_ACTIVATIONS = (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "clip", "conj", "cos", "cosh", "erf", "exp", "exp2",
    "expm1", "gelu", "log", "log1p", "log2", "negative", "positive", "pow", "real", "relu", "rsqrt", "sigmoid", "silu",
    "sin", "sinh", "softplus", "sqrt", "square", "swish", "tan", "tanh", "assign",
)  # fmt: skip
_DIFFERENTIABLE = (
    *_ACTIVATIONS, "add", "astype", "atan2", "cast", "concat", "concatenate", "divide", "dot", "einsum",
    "elementwise_add", "elementwise_div", "elementwise_max", "elementwise_min", "elementwise_mod", "elementwise_mul",
    "elementwise_pow", "elementwise_sub", "floor", "frobenius_norm", "gather", "gather_nd", "imag", "index_select",
    "log_softmax", "logaddexp", "logsumexp", "matmul", "matmul_v2", "max", "maximum", "mean", "min", "minimum",
    "multiply", "norm", "pad", "prod", "reduce_max", "reduce_mean", "reduce_min", "reduce_prod", "reduce_sum",
    "remainder", "scatter_nd", "scatter_nd_add", "scatter_reduce", "sign", "slice", "softmax", "stack", "strided_slice",
    "subtract", "sum", "take", "take_along_axis", "var", "where", "xlogy",
)  # fmt: skip
# These convert the cotangent back, even from an integer type. Each has the attribute that names the result's type.
_CONVERTING = {"astype": "dtype", "cast": "out_dtype", "reduce_sum": "out_dtype"}


def _pull_back(name: str, function: Callable[..., Any], cotangent: Array, variables: Sequence[Array]) -> Any:
    if whole := [type_of(x) for x in variables if not type_of(x).is_inexact]:
        raise TypeError(f"run_op: {name}_grad got an array of {whole[0]}, which has no gradient; make it floating")
    result, pullback = vjp(function, *variables)
    if cotangent.ndim != result.ndim and math.prod(cotangent.shape) == math.prod(result.shape):
        cotangent = ops.reshape(cotangent, tuple(result.shape))  # Earlier versions of Paddle have no rank 0.
    return pullback(cotangent)


def _gradient(name: str, cotangent: Array, *arrays: Array, **attributes: Any) -> Any:
    """The gradients of the inputs that are not constants, for a cotangent of the first result."""
    forward = FORWARD[name][0]
    if name in _CONVERTING and type_of(arrays[0]).is_inexact:
        own = type_of(arrays[0]).name
        cotangent, attributes = ops.astype(cotangent, own), {**attributes, _CONVERTING[name]: own}
    varies = [slot not in forward.constants.split() for slot in forward.inputs.split()]
    varies += [True] * (len(arrays) - len(varies))

    def function(*variables: Array) -> Array:
        rest = iter(variables)
        result = forward.function(*[next(rest) if v else x for x, v in zip(arrays, varies, strict=True)], **attributes)
        return result[0] if isinstance(result, tuple) else result

    found = _pull_back(name, function, cotangent, [x for x, v in zip(arrays, varies, strict=True) if v])
    return found if len(found) > 1 or forward.lists else found[0]


def _from_inputs(name: str) -> Operator:
    forward = FORWARD[name][0]
    variables = [slot for slot in forward.inputs.split() if slot not in forward.constants.split()]
    outputs = " ".join(slot + GRAD for slot in variables)
    return Operator(
        fused(f"{name}_grad", _gradient, name),
        f"{forward.outputs.split()[0]}{GRAD} {forward.inputs}",
        outputs,
        unread=forward.outputs,
        lists=f"{forward.inputs} {outputs}" if forward.lists else "",
        tensors=forward.tensors,
        declares=forward.function,
    )


def _by_kernel(name: str, dy: Array, y: Array) -> Array:
    return kernel(f"{name}_grad")(y, dy)


def _softmax_gradient(dy: Array, y: Array, *, axis: Integer = -1) -> Array:
    return y * (dy - ops.sum(y * dy, axes_of(y, (axis,)), keepdims=True))


def _log_softmax_gradient(dy: Array, y: Array, *, axis: Integer = -1) -> Array:
    return dy - ops.exp(y) * ops.sum(dy, axes_of(y, (axis,)), keepdims=True)


# Paddle's gradient operators for these get the result y and not x. Each gives dx from dy and y.
_FROM_RESULT: dict[str, Callable[..., Array]] = {
    **{name: functools.partial(_by_kernel, name) for name in ("exp", "exp2", "relu")},
    "expm1": lambda dy, y: dy * ops.conj(y + 1),
    "log_softmax": _log_softmax_gradient,
    "rsqrt": lambda dy, y: dy * ops.conj(-0.5 * y * y * y),
    "sigmoid": lambda dy, y: dy * ops.conj(y * (1 - y)),
    "softmax": _softmax_gradient,
    "sqrt": lambda dy, y: dy / ops.conj(2 * y),
    "tanh": lambda dy, y: dy * ops.conj((1 - y) * (1 + y)),
}


def _gradient_from_result(name: str, dy: Array, y: Array, **attributes: Any) -> Array:
    return _FROM_RESULT[name](dy, y, **attributes)


def _of_part(name: str, dy: Array) -> Array:
    return _gradient(name, dy, ops.astype(dy, type_of(dy).paired.name))


def _unpadded(dy: Array, *, paddings: Integers, **_: Any) -> Array:
    pairs = widths(dy, paddings)
    ends = [extent - after for extent, (_, after) in zip(dy.shape, pairs, strict=True)]
    return ops.slice(dy, range(dy.ndim), paddings[::2], ends)


def _of_scatter(dy: Array, index: Array, updates: Array) -> Any:
    return _gradient("scatter_nd_add", dy, dy, index, updates)


def _first_forms(name: str) -> Iterator[Operator]:
    """Every gradient can be had from the forward inputs. Paddle's own operator often gets something else."""
    general = _from_inputs(name)
    if name in ("floor", "sign"):  # Paddle takes the sign for flat even where it is complex.
        yield replace(general, function=ops.zeros_like, inputs="Out@GRAD", unread="X Out")
        return
    yield general
    if name in _FROM_RESULT:
        function = fused(f"{name}_grad", _gradient_from_result, name)
        yield replace(general, function=function, inputs="Out@GRAD Out", unread="")
    if name in ("assign", "conj"):
        yield replace(general, function=FORWARD[name][0].function, inputs="Out@GRAD")
    if name in ("real", "imag"):
        yield replace(general, function=fused(f"{name}_grad", _of_part, name), inputs="Out@GRAD")
    if name == "pad":
        yield replace(general, function=op(_unpadded), inputs="Out@GRAD")
    if name == "scatter_nd_add":
        yield replace(general, function=op(_of_scatter), inputs="Out@GRAD Index Updates")
    if name == "einsum":
        yield replace(general, inputs="Out@GRAD x_shape", unread="InnerCache", lists="x_shape Operands@GRAD")
    if name in PIR:
        yield general.respelled(in_pir)
    if name == "var":
        yield general.respelled(in_lower_case)


def _second_gradient(name: str, first: Callable[..., Any], dy: Array, *arrays: Array, **attributes: Any) -> Any:
    """`arrays` are those that `first` takes, and then a cotangent or None for each of its results.

    It gives the gradients of dy and of those arrays.
    """
    points, cotangents = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    found, pullback = vjp(lambda *given: first(name, *given, **attributes), dy, *points)
    if not isinstance(found, tuple):
        return pullback(cotangents[0])
    return pullback(tuple(ops.zeros_like(x) if c is None else c for x, c in zip(found, cotangents, strict=True)))


def _tangent(name: str, first: Callable[..., Any], point: Array, ddx: Array, **attributes: Any) -> Array:
    """The gradient of dy alone, which does not depend on dy."""
    dy = ops.abs(point) if name in ("abs", "real") else point  # These are real even if x is complex.
    return _second_gradient(name, first, dy, point, ddx, **attributes)[0]


def _of_root(name: str, y: Array, dx: Array, ddx: Array) -> Any:
    """Paddle's operators for the roots get dx in place of dy."""
    ddy = ops.conj(_FROM_RESULT[name](ops.conj(ddx), y))
    return ddy, {"sqrt": -1, "rsqrt": 3}[name] * dx * ops.conj(ddx / y)


# Paddle 2 has other names for the slots of a second gradient.
_IN_PADDLE_2 = {
    "grad_out": "DOut", "grad_x": "DX", "grad_x@GRAD": "DDX", "grad_y@GRAD": "DDY", "grad_out@GRAD": "DDOut",
    "X@GRAD": "DX", "Y@GRAD": "DY", "Out@GRAD": "DOutNew",
}  # fmt: skip


def _in_paddle_2(form: Operator, changes: dict[str, str] | None = None) -> Operator:
    names = _IN_PADDLE_2 | (changes or {})
    return form.respelled(lambda slot: names.get(slot, slot))


def _second_forms(name: str) -> Iterator[Operator]:
    forward, label = FORWARD[name][0], f"{name}_double_grad"
    common: dict[str, Any] = {"tensors": forward.tensors, "declares": forward.function}
    starts: list[tuple[str, Callable[..., Any], str]] = [("X", _gradient, "Out")]
    starts += [("Out", _gradient_from_result, "")] if name in _FROM_RESULT else []
    for point, first, unread in starts:
        both, alone = fused(label, _second_gradient, name, first), fused(label, _tangent, name, first)
        for form in (
            Operator(both, f"grad_out {point} grad_x@GRAD", f"grad_out@GRAD {point}@GRAD", unread=unread, **common),
            Operator(alone, f"{point} grad_x@GRAD", "grad_out@GRAD", unread=unread, **common),
        ):
            yield from (form, _in_paddle_2(form), form.respelled(in_pir))
            if name == "acos":
                yield form.respelled(in_lower_case)
    if name in ("sqrt", "rsqrt"):
        form = Operator(fused(label, _of_root, name), "Out grad_x grad_x@GRAD", "grad_out@GRAD Out@GRAD")
        yield from (form, _in_paddle_2(form, {"Out@GRAD": "DOut"}), form.respelled(in_pir))


def _second_of_product(name: str) -> Operator:
    return Operator(
        fused(f"{name}_grad_grad", _second_gradient, name, _gradient),
        "grad_out X Y grad_x@GRAD grad_y@GRAD",
        "grad_out@GRAD X@GRAD Y@GRAD",
        optional="grad_x@GRAD grad_y@GRAD",
        declares=FORWARD[name][0].function,
    )


def _of_sum(name: str, dy: Array, y: Array, ddx: Array, ddy: Array, *, axis: int = -1) -> Array:
    ddx, ddy = ops.zeros_like(dy) if ddx is None else ddx, ops.zeros_like(y) if ddy is None else ddy
    return FORWARD[name][0].function(ddx, ddy, axis=axis)


def _second_of_sum(name: str) -> Operator:
    function = fused(f"{name}_grad_grad", _of_sum, name)
    return Operator(function, "DOut Y DDX DDY", "DDOut", "DDX DDY", "X", declares=FORWARD[name][0].function)


@op
def _of_quotient(dz: Array, y: Array, z: Array, ddx: Array, ddy: Array, *, axis: Integer = -1) -> Any:
    """For z = x / y. Paddle counts z as an input of the first gradient, in place of x."""

    def first(dz: Array, y: Array, z: Array) -> tuple[Array, Array]:
        dx = dz / ops.conj(aligned(y, z.ndim, axis))
        return dx, -dx * ops.conj(z)

    cotangents = [ops.zeros_like(z) if c is None else aligned(c, z.ndim, axis) for c in (ddx, ddy)]
    return vjp(first, dz, y, z)[1](tuple(ops.broadcast_to(c, tuple(z.shape)) for c in cotangents))


_SECOND = {name: list(_second_forms(name)) for name in _ACTIVATIONS}
_PRODUCTS = {name: _second_of_product(name) for name in ("elementwise_mul", "matmul", "matmul_v2")}

BACKWARD: dict[str, Sequence[Operator]] = {
    **{f"{name}_grad": list(_first_forms(name)) for name in _DIFFERENTIABLE},
    **{name + suffix: forms for name, forms in _SECOND.items() for suffix in ("_grad_grad", "_double_grad")},
    "elementwise_add_grad_grad": [_second_of_sum("elementwise_add")],
    "elementwise_sub_grad_grad": [_second_of_sum("elementwise_sub")],
    "elementwise_mul_grad_grad": [_in_paddle_2(_PRODUCTS["elementwise_mul"], {"X@GRAD": "X@GRAD", "Y@GRAD": "Y@GRAD"})],
    "elementwise_div_grad_grad": [
        Operator(_of_quotient, "Out@GRAD Y Out DDX DDY", "DDOut Y@GRAD DOut", "DDX DDY", "DX")
    ],
    "matmul_grad_grad": [_in_paddle_2(_PRODUCTS["matmul"])],
    "matmul_v2_grad_grad": [_PRODUCTS["matmul_v2"], _in_paddle_2(_PRODUCTS["matmul_v2"])],
}
