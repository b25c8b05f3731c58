"""Calls of PyTorch's Python functions and methods on traced values. PyTorch itself takes them down to ATen."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.frontend import rebinding
from opwright.frontend.arrays import OTHER_OPS, OUTSIDE, refuse_branch, refuse_conversion, refuse_number
from opwright.frontend.numbers import TracedList, TracedNumber, exact_value
from opwright.frontend.operands import require_plain
from opwright.frontend.torch import scalars, subscripts, writes
from opwright.frontend.torch.dialect import (
    TorchDialect,
    as_python_number,
    current,
    detachments,
    packed_strides,
    visiting,
)
from opwright.frontend.torch.names import spelling
from opwright.frontend.torch.sizes import each_size, for_pytorch, for_users
from opwright.frontend.torch.tensor import TracedTensor, leaves, plainly, taking_numbers, without_autograd
from opwright.ir import context, trees
from opwright.ir.differentiate import stop_gradient
from opwright.ir.refusals import refuse
from opwright.ir.traced import Traced, Variable
from opwright.ops.masked import are_same_mask as are_computed_alike
from opwright.symbolic.size import Size, active, pinned

_Tensor = torch.Tensor


def _getter(name: str) -> Any:
    return getattr(_Tensor, name).__get__


# What a traced tensor knows about itself
_DESCRIPTIONS = {
    *map(_getter, ("shape", "dtype", "ndim", "device", "requires_grad", "layout")),
    *(_Tensor.dim, _Tensor.numel, _Tensor.is_floating_point, _Tensor.is_complex, _Tensor.__len__, _Tensor.__hash__),
}
_GRADIENTS = "use ow.grad, or give an ow.op its own rule with @op.vjp"
# What needs a tensor's memory or its place in autograd's graph, with what to do instead
_REFUSED = {
    **dict.fromkeys((_Tensor.tolist, _Tensor.numpy, _Tensor.item, _Tensor.__dlpack__, _Tensor.__reduce_ex__), OUTSIDE),
    **dict.fromkeys((_Tensor.data_ptr, _Tensor.untyped_storage, _Tensor.storage, _Tensor.storage_offset), OUTSIDE),
    **dict.fromkeys((_Tensor.share_memory_, _Tensor.is_shared, _Tensor.is_set_to, _Tensor.pin_memory), OUTSIDE),
    **dict.fromkeys((_Tensor.apply_, _Tensor.map_, _Tensor.map2_), OTHER_OPS),
    **dict.fromkeys((_getter("_base"), _getter("_version"), _Tensor._is_view, _Tensor.const_data_ptr), OUTSIDE),
    **dict.fromkeys((_Tensor.backward, torch.autograd.backward, torch.autograd.grad, _Tensor.retain_grad), _GRADIENTS),
    **dict.fromkeys((_Tensor.register_hook, _Tensor.register_post_accumulate_grad_hook), _GRADIENTS),
    **dict.fromkeys((*map(_getter, ("grad", "grad_fn", "is_leaf")), _Tensor.grad.__set__), _GRADIENTS),
    **dict.fromkeys((torch._is_all_true, _Tensor._is_all_true), "give a distribution validate_args=False"),
    **dict.fromkeys((torch.equal, _Tensor.equal), "write (a == b).all()"),
    **dict.fromkeys((torch.allclose, _Tensor.allclose), "write torch.isclose(a, b).all()"),
}
_CONVERSIONS: dict[Any, Callable[[], Any]] = {
    _Tensor.__bool__: refuse_branch,
    _Tensor.__array__: refuse_conversion,
    **dict.fromkeys((_Tensor.__float__, _Tensor.__int__, _Tensor.__complex__), refuse_number),
}


def call_function(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if function in _DESCRIPTIONS:
        with plainly():
            return for_users(function(*args, **options))
    if function in _REFUSED:
        refuse(spelling(function), _REFUSED[function])
    if function in _CONVERSIONS:
        _CONVERSIONS[function]()
    dialect = current() if visiting.get() or isinstance(context.current().box, TorchDialect) else None
    if dialect is None:
        return _visit(function, args, options)
    # A Python method that calls the built-in one of its name is reported for both.
    is_python = inspect.isfunction(inspect.unwrap(function)) and dialect.calls[-1:] != [function]
    dialect.chooses_layout |= function is _Tensor.contiguous or "memory_format" in options
    for target in leaves([options.get("out"), args[0] if args and writes.is_in_place(function) else None]):
        dialect.made.take_over(target)
    dialect.calls.append(function)
    try:
        if function in _OWN:
            result = _OWN[function](dialect, *args, **options)
        elif is_python:  # the calls that it makes come back here
            args, options = trees.mapped(functools.partial(_as_tensor, dialect), (args, options))
            result = torch.overrides.redispatch_function(function, (TracedTensor,), args, options)
        else:
            result = _call_builtin(dialect, function, args, options)
        for each in result if isinstance(result, tuple | list) else [result]:
            dialect.flagged(each)
        return for_users(result)
    except RuntimeError as error:
        if "data is not allocated" not in str(error) and "Cannot access data pointer" not in str(error):
            raise
        refuse(
            f"{spelling(dialect.calls[0])}, which reads a tensor's values,", "pass that argument as a list of integers"
        )
    finally:
        dialect.calls.pop()
        dialect.unwrapped = None


def _with_sizes(cls: type, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
    """PyTorch's parser passes a size on only if it has this hook. A function of real tensors gets its value."""
    options = options or {}
    if any(isinstance(leaf, Traced) for leaf in trees.flatten((args, options))[0]):
        return call_function(function, args, options)
    return function(*each_size(pinned, args), **{name: each_size(pinned, value) for name, value in options.items()})


Size.__torch_function__ = classmethod(_with_sizes)  # type: ignore[attr-defined]


def _of_any_size(function: Any, /, *args: Any, **options: Any) -> Any:
    """A fill or a range needs no memory, so one of a symbolic size is traced from the start."""
    if active.get() and isinstance(context.current().box, TorchDialect):
        args, options = for_pytorch(args), {name: for_pytorch(value) for name, value in options.items()}
    return function(*args, **options)


for _function in (torch.zeros, torch.ones, torch.empty, torch.full, torch.arange):
    rebinding.replace(_function, functools.partial(_of_any_size, _function))
for _function in (torch.select, torch.narrow):
    rebinding.replace(_function, taking_numbers(_function))


def _visit(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """The call is on another library's arrays, which have no gradient modes."""

    if all(type(x) in (TracedNumber, TracedList) for x in leaves((*args, *options.values())) if isinstance(x, Traced)):
        lowered = functools.partial(_lowered, TorchDialect(), carries=False)
        return function(*map(lowered, args), **{name: lowered(value) for name, value in options.items()})

    def back(result: Any) -> Any:
        return context.current().box(result.variable) if isinstance(result, TracedTensor) else result

    with torch.enable_grad():
        token = visiting.set(TorchDialect())
        try:
            return trees.mapped(back, call_function(function, args, options))
        finally:
            visiting.reset(token)


def _as_tensor(dialect: TorchDialect, thing: Any) -> Any:
    """NumPy's functions give traced values of their own kind, even on PyTorch's tensors."""
    if not isinstance(thing, Traced) or isinstance(thing, TracedTensor | TracedNumber):
        return thing
    if type(thing) is TracedList:
        return [_as_tensor(dialect, item) for item in thing]
    node = thing.node
    if not node.shape and not visiting.get() and (node.dtype.is_float or node.dtype.is_integer):
        return TracedNumber(Variable(as_python_number(node)))
    return dialect.tensor(thing.variable, packed_strides(node.shape))


def _lowered(dialect: TorchDialect, thing: Any, carries: bool) -> Any:
    """An argument as PyTorch's parser can take it. A number that is not carried is given by its value."""
    if type(thing) in (list, tuple):
        is_for_each = carries and dialect.calls[-1].__name__.startswith("_foreach_")
        return type(thing)([_lowered(dialect, item, is_for_each) for item in thing])
    if type(thing) is slice:
        return slice(*[_lowered(dialect, item, False) for item in (thing.start, thing.stop, thing.step)])
    if isinstance(thing, Traced) and not isinstance(thing, TracedTensor | TracedNumber):
        return _lowered(dialect, _as_tensor(dialect, thing), carries)
    if type(thing) is TracedNumber:
        return scalars.carried(thing.node) if carries and not thing.node.dtype.is_complex else exact_value(thing.node)
    if isinstance(thing, _Tensor):
        require_plain(thing)
        if torch._C._functorch.is_batchedtensor(thing):  # PyTorch's batching rule would wrap a traced result
            return dialect.captured(thing)
    return thing


def _call_builtin(dialect: TorchDialect, function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Without autograd, a composite operator such as matmul reaches us whole. Autocast works on its parts instead."""
    if torch._C._functorch.maybe_current_level() != dialect.functorch_level:
        refuse("A transform of torch.func that closes over a traced tensor", "use ow.grad, or pass the tensor to it")

    def call(carries: bool) -> Any:
        lowered = {name: _lowered(dialect, value, carries) for name, value in options.items()}
        return function(*[_lowered(dialect, value, carries) for value in args], **lowered)

    if active.get():
        args, options = for_pytorch(tuple(args)), {name: for_pytorch(value) for name, value in options.items()}
    is_casting = torch._C._is_any_autocast_enabled()
    records = dialect.records and not torch.is_inference_mode_enabled()
    below = torch.no_grad() if is_casting else without_autograd()
    with dialect.recording(records), plainly(), torch._C._DisableFuncTorch(), below:
        if any(isinstance(x, Traced) and type(x) is not TracedTensor for x in leaves((*args, *options.values()))):
            # Where PyTorch wants more of a number than to pass it on, it gets the value.
            written = len(dialect.trace.written)
            try:
                return call(True)
            except (AttributeError, RuntimeError):
                if len(dialect.trace.written) > written:  # a second call would repeat the write
                    raise
        return call(False)


def _index(dialect: TorchDialect, x: Any, key: Any) -> Any:
    view, rest = subscripts.without_run_time_items(dialect, x, key)
    return _call_builtin(dialect, _Tensor.__getitem__, (view, _lowered(dialect, rest, False)), {})


def _shares_root(x: Any, other: Any) -> bool:
    return type(x) is type(other) is TracedTensor and x.variable.root is other.variable.root


def _is_same_view(x: Any, other: Any) -> bool:
    return _shares_root(x, other) and are_computed_alike(x.node, other.node)


def _assign(dialect: TorchDialect, x: Any, key: Any, value: Any) -> None:
    if _shares_root(x, value) and detachments(x.variable) == detachments(value.variable):  # noqa: SIM102
        if not (dialect.records and value.is_unrecorded) and _is_same_view(_index(dialect, x, key), value):
            return  # `x[key] += y` ends by storing a view in itself
    view, rest = subscripts.without_run_time_items(dialect, x, key)
    if type(value) is TracedNumber:  # PyTorch would read its value
        value = _call_builtin(dialect, torch.scalar_tensor, (value,), {"dtype": x.dtype, "device": x.device})
    _call_builtin(dialect, _Tensor.__setitem__, (view, _lowered(dialect, rest, False), value), {})


def _select(dialect: TorchDialect, input: Any, dim: Any, index: Any) -> Any:
    if subscripts.is_run_time(index):
        return subscripts.select(dialect, input, dim, index)
    return _call_builtin(dialect, torch.select, (input, dim, index), {})


def _narrow(dialect: TorchDialect, input: Any, dim: Any, start: Any, length: Any) -> Any:
    if subscripts.is_run_time(start):
        return subscripts.narrow(dialect, input, dim, start, length)
    return _call_builtin(dialect, torch.narrow, (input, dim, start, length), {})


def _set_data(dialect: TorchDialect, x: Any, value: Any) -> None:
    """`x.data -= y` ends with this. Any other tensor would give x new memory, and leave its views behind."""
    if not _is_same_view(x, value):
        refuse("Assigning to .data", "write x.data.copy_(y), or bind the name to the new tensor")


def _as_index(dialect: TorchDialect, x: TracedTensor) -> Any:
    if x.node.size != 1 or x.node.dtype.is_inexact:
        raise TypeError("only integer tensors of a single element can be converted to an index")
    refuse("Using a traced tensor as a Python integer", "pass a Python integer, or index with ow.take")


def _set_requires_grad(dialect: TorchDialect, x: TracedTensor, requires_grad: bool = True) -> TracedTensor:
    with plainly():
        if requires_grad != x.requires_grad and (x.variable.is_argument or x.grad_fn is not None):
            refuse("Changing requires_grad of an argument or a Function's result", "change that of x.detach()")
        x.requires_grad = requires_grad
    if not requires_grad and x.node.dtype.is_inexact:
        x.variable.latest = stop_gradient(x.node)
    return x


_OWN: dict[Any, Callable[..., Any]] = {
    _Tensor.__getitem__: _index,
    _Tensor.__setitem__: _assign,
    **dict.fromkeys((torch.select, _Tensor.select), _select),
    **dict.fromkeys((torch.narrow, _Tensor.narrow), _narrow),
    _Tensor.data.__set__: _set_data,
    _Tensor.__index__: _as_index,
    _Tensor.requires_grad_: _set_requires_grad,
    _Tensor.requires_grad.__set__: _set_requires_grad,
    _Tensor.detach_: lambda dialect, x: _set_requires_grad(dialect, x, False),
}
