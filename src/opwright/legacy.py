"""`run_op`: ops by Paddle's op, slot and attribute names.

By default an op has our name, its arrays are the slots X and Y, its attributes are our parameters, and its result is
Out. The tables hold only the exceptions.
"""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwright.graph.node import OPS
from opwright.ops.define import ELEMENTWISE
from opwright.ops.reduction import REDUCTIONS
from opwright.registry import kernel, kernel_names
from opwright.transforms.op import op as fused_op
from opwright.transforms.pullback import vjp

_GRAD = "@GRAD"
_OPS = {
    "where_index": "argwhere", "fill_constant": "full", "fill_any_like": "full_like", "fill_zeros_like": "zeros_like",
    "cast": "astype", "concat": "concatenate", "arg_max": "argmax", "arg_min": "argmin", "less_than": "less",
    "greater_than": "greater", "bitwise_not": "bitwise_invert", "assign": "positive", "swish": "silu",
    "index_select": "take", "gather": "take", "sub": "subtract", "div": "divide", "mod": "remainder",
    "elementwise_mul": "multiply",  # a plain mul is a matrix product
    "floordiv": "floor_divide", "elementwise_max": "maximum", "elementwise_min": "minimum", "frobenius_norm": "norm",
}  # fmt: skip
_PARAMETERS = {
    "Input": "x", "X1": "x", "X2": "y", "dim": "axis", "Axis": "axis", "keep_dim": "keepdims", "keepdim": "keepdims",
    "out_dtype": "dtype", "pad_value": "value", "factor": "y", "ValueTensor": "value", "ShapeTensor": "shape",
    "StartsTensor": "starts", "EndsTensor": "ends", "StridesTensor": "strides", "AxisTensor": "axis",
}  # fmt: skip
# Paddle's gradient ops for these get the result y and not x. Each gives dx from y, dy and the axis.
_FROM_RESULT: dict[str, Callable[..., Any]] = {
    "tanh": lambda y, dy, axis: dy * (1 - y) * (1 + y),
    "sigmoid": lambda y, dy, axis: dy * y * (1 - y),
    "sqrt": lambda y, dy, axis: dy / (2 * y),
    "rsqrt": lambda y, dy, axis: dy * -0.5 * y * y * y,
    "expm1": lambda y, dy, axis: dy * (y + 1),
    "softmax": lambda y, dy, axis: y * (dy - (y * dy).sum(axis, keepdims=True)),
    "log_softmax": lambda y, dy, axis: dy - y.exp() * dy.sum(axis, keepdims=True),
}
_RESULTS = {"stack": "Y", "take_along_axis": "Result"}
# Hints to Paddle's own runtime, which change no value
_IGNORED = {
    "use_mkldnn", "use_onednn", "use_cudnn", "mkldnn_data_type", "infer_flags", "in_dtype", "force_cpu", "place_type",
    "is_test", "data_format", "op_role", "op_role_var", "op_namescope", "op_callstack", "op_device",
}  # fmt: skip
_ONLY_AXIS = (0, -1, [0], [-1], (0,), (-1,))  # Paddle lets these name an array of rank 0
_TYPE_CODES = {
    -1: None, 0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64", 20: "uint8",
    21: "int8", 22: "bfloat16",
}  # fmt: skip


@fused_op
def _from_result(y: Any, dy: Any, *, name: str, axis: int) -> Any:
    return _FROM_RESULT[name](y, dy, axis)


def _is_named(value: Any) -> bool:
    """Whether it is an op test's list of (name, array)."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], tuple) and isinstance(value[0][0], str)


def _is_attribute(slot: str) -> bool:
    return slot.endswith(("Tensor", "TensorList"))


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(OPS[name])


@functools.cache
def _our_name(op: str) -> str:
    bare = op.removeprefix("elementwise_").removeprefix("reduce_").removesuffix("_v2")
    name = _OPS.get(op) or _OPS.get(bare, bare)
    if name not in OPS or name not in kernel_names():
        close = ", ".join(difflib.get_close_matches(op, [*_OPS, *kernel_names()])) or "see ow.support()"
        raise ValueError(f"run_op: there is no op named {op!r} ({close})")
    return name


def _arguments(op: str, name: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """By our parameters' names. A tensor that stands for an attribute wins over it."""
    parameters = [p for p in _signature(name).parameters if p not in ("out", "accumulate")]
    by_place = {"x": parameters[0], "y": parameters[1 % len(parameters)], "index": "indices", "condition": "x"}
    found = {}
    for given, value in (*attributes.items(), *inputs.items()):
        parameter = _PARAMETERS.get(given.removesuffix("List"), given.lower())
        if _is_named(value):
            value = [array for _, array in value]
        if given.endswith("TensorList"):
            value = [array.item() for array in value]
        elif given.endswith("Tensor"):
            value = value.item() if parameter in ("value", "axis") else value.tolist()
        if given not in _IGNORED:
            found[parameter if parameter in parameters else by_place.get(parameter, parameter)] = value
    if "ValueTensor" in inputs:
        found.pop("str_value", None)
    if "dtype" in found:
        code = found["dtype"]
        found["dtype"] = (
            _TYPE_CODES.get(code, code)
            if type(code) is int
            else str(code).replace("FP", "float").replace("BF", "bfloat")
        )
    return found


def _broadcast_from(axis: int, arguments: dict[str, Any]) -> None:
    """The shorter operand's axes start at `axis` of the longer."""
    short, long = sorted(("x", "y"), key=lambda name: arguments[name].ndim)
    if axis >= 0 and (missing := arguments[long].ndim - axis - arguments[short].ndim) > 0:
        arguments[short] = arguments[short].reshape((*arguments[short].shape, *[1] * missing))


def _translate(op: str, name: str, arguments: dict[str, Any]) -> Callable[[Any], Any]:
    """Change the arguments whose meaning differs, and give what must be done to the result."""
    is_all = [arguments.pop(flag, False) for flag in ("reduce_all", "flatten")]
    if op.startswith("reduce_") or name == "logsumexp":
        arguments.setdefault("axis", 0)
    if any(is_all) or (isinstance(arguments.get("axis"), list | tuple) and not arguments["axis"]):
        arguments["axis"] = None
    if name in REDUCTIONS and getattr(arguments.get("x"), "ndim", 1) == 0 and arguments.get("axis") in _ONLY_AXIS:
        arguments["axis"] = None
    if op == "sum" and isinstance(arguments.get("x"), list):  # it adds arrays to each other
        arguments.update(x=OPS["stack"](arguments["x"]), axis=0)
    if name == "full_like":
        arguments.setdefault("value", 0.0)
    if name == "softplus":
        arguments.pop("threshold", None)  # beyond it Paddle gives x itself, to avoid an overflow that we do not have
        if (beta := arguments.pop("beta", 1)) != 1:
            arguments["x"] = arguments["x"] * beta
            return lambda result: result / beta
    if name in ELEMENTWISE and "axis" in arguments:
        _broadcast_from(arguments.pop("axis"), arguments)
    if text := arguments.pop("str_value", ""):
        arguments["value"] = int(text) if text.lstrip("-").isdecimal() else float(text)
    if name == "full":
        arguments.update(value=arguments.get("value", 0.0), dtype=arguments.get("dtype") or "float32")
    if name == "take":
        arguments.setdefault("axis", 0)
    if name == "gelu" and isinstance(arguments.get("approximate"), bool):
        arguments["approximate"] = "tanh" if arguments["approximate"] else "none"
    if paddings := arguments.pop("paddings", None):
        arguments["pad_width"] = list(zip(paddings[::2], paddings[1::2], strict=True))
    for flag, operand in (("trans_x", "a"), ("trans_y", "b")):
        if arguments.pop(flag, False) and arguments[operand].ndim > 1:
            arguments[operand] = arguments[operand].mT
    if name in ("argmax", "argmin") and (dtype := arguments.pop("dtype", None)):
        return lambda result: OPS["astype"](result, dtype)
    if dropped := arguments.pop("decrease_axis", ()):
        return lambda y: y.reshape([n for i, n in enumerate(y.shape) if i not in dropped and i - y.ndim not in dropped])
    return lambda result: result


def _forward(op: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> Any:
    name = _our_name(op)
    arguments = _arguments(op, name, inputs, attributes)
    finish = _translate(op, name, arguments)
    try:
        bound = _signature(name).bind(**arguments)
    except TypeError as error:
        raise TypeError(f"run_op: {op} got {', '.join([*inputs, *attributes]) or 'nothing'}: {error}") from None
    return finish(OPS[name](*bound.args, **bound.kwargs))


def _slot(op: str, inputs: Mapping[str, Any], *names: str) -> Any:
    for name in names:
        if name in inputs:
            return inputs[name]
    raise TypeError(f"run_op: {op} needs the slot {' or '.join(names)}, but got {', '.join(inputs) or 'none'}")


def _point(op: str, name: str, inputs: Mapping[str, Any]) -> Any:
    """What a one-input op's gradient kernels take."""
    if not ELEMENTWISE[name].takes_result:
        return _slot(op, inputs, "X")
    return inputs["Out"] if "Out" in inputs else OPS[name](_slot(op, inputs, "Out", "X"))


def _backward(op: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    forward = op.removesuffix("_grad")
    name = _our_name(forward)
    result = _RESULTS.get(name, "Out")
    cotangent = _slot(op, inputs, result + _GRAD)
    if name in ELEMENTWISE and ELEMENTWISE[name].takes_result:
        return {"X" + _GRAD: kernel(f"{name}_grad")(_point(op, name, inputs), cotangent)}
    if name in _FROM_RESULT and "X" not in inputs:
        point = _slot(op, inputs, "X", "Out")
        return {"X" + _GRAD: _from_result(point, cotangent, name=name, axis=attributes.get("axis", -1))}
    given = {slot: array for slot, array in inputs.items() if slot not in (result, result + _GRAD)}
    given = {"X": cotangent, **given} if name == "scatter_nd_add" else given
    slots: Sequence[str] = [slot for slot in given if not _is_attribute(slot)]

    def function(*arrays: Any) -> Any:
        return _forward(forward, given | dict(zip(slots, arrays, strict=True)), attributes)

    gradients = vjp(function, *[given[slot] for slot in slots])[1](cotangent)
    found = {slot: gradient for slot, gradient in zip(slots, gradients, strict=True) if gradient is not None}
    for slot in [slot for slot in found if _is_named(given[slot])]:
        found[slot] = [(label + _GRAD, dx) for (label, _), (_, dx) in zip(given[slot], found[slot], strict=True)]
    return {slot + _GRAD: gradient for slot, gradient in found.items()}


def _second_backward(op: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    forward = op.removesuffix("_grad_grad").removesuffix("_double_grad")
    name = _our_name(forward)
    second, point, ddx = kernel(f"{name}_double_grad"), _point(op, name, inputs), _slot(op, inputs, "DDX")
    takes_result = ELEMENTWISE[name].takes_result

    def first(x: Any, dout: Any) -> Any:
        return vjp(lambda x: _forward(forward, {"X": x}, attributes), x)[1](dout)[0]

    has_attributes = not takes_result and not _IGNORED.issuperset(attributes)
    if "DOut" not in inputs:
        return {"DDOut": (first if has_attributes else second)(point, ddx)}
    found = vjp(first, point, inputs["DOut"])[1](ddx) if has_attributes else second(point, inputs["DOut"], ddx)
    return dict(zip(("DOutNew" if takes_result else "DX", "DDOut"), found, strict=True))


def run_op(op: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run an op as Paddle names it, and give its results by slot. Gradient ops take and give slots such as X@GRAD."""
    if op.endswith(("_grad_grad", "_double_grad")):
        return _second_backward(op, inputs, attributes or {})
    if op.endswith("_grad"):
        return _backward(op, inputs, attributes or {})
    return {_RESULTS.get(_our_name(op), "Out"): _forward(op, inputs, attributes or {})}
