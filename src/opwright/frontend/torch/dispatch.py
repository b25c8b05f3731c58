"""Calls of PyTorch's Python functions and methods on traced values. PyTorch itself takes them down to ATen."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any
from weakref import getweakrefcount

import torch

from opwright.dtypes import BOOL
from opwright.frontend.arrays import OTHER_OPS, OUTSIDE, refuse_branch, refuse_conversion, refuse_number
from opwright.frontend.numbers import TracedList, TracedNumber, exact_value
from opwright.frontend.operands import operand, require_plain
from opwright.frontend.torch import aten, scalars
from opwright.frontend.torch.dialect import TorchDialect, as_python_number, current, packed_strides, visiting
from opwright.frontend.torch.names import spelling
from opwright.frontend.torch.sizes import each_size, for_pytorch, for_users
from opwright.frontend.torch.tensor import TracedTensor, leaves, plainly
from opwright.ir import context, numbers, trees
from opwright.ir.differentiate import stop_gradient
from opwright.ir.node import OPS
from opwright.ir.refusals import refuse
from opwright.ir.traced import Traced, Variable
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
    _Tensor.data.__set__: "bind the name to the new tensor",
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
    if args and type(args[0]) is _Tensor and aten.is_in_place(function):
        _take_over(dialect, args[0])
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


def _take_over(dialect: TorchDialect, real: Any) -> None:
    """A new tensor that gets traced values, as a running total does, becomes a traced one under all its names."""
    storage = real.untyped_storage()
    is_new = storage._cdata in dialect.new_memory and storage.resizable()  # that of a NumPy array is not resizable
    # The storage's holders are the tensor and its own Python object.
    is_alone = real._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2 and not getweakrefcount(real)
    if is_new and is_alone and not real.requires_grad and all(real is not used for used in dialect.trace.captured):
        torch.utils.swap_tensors(real, dialect.tensor(Variable(+operand(real.detach())), real.stride()))
        dialect.tensors[-1] = real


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
    if not isinstance(thing, Traced) or type(thing) in (TracedTensor, TracedNumber):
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
        return type(thing)([_lowered(dialect, item, False) for item in thing])
    if type(thing) is slice:
        return slice(*[_lowered(dialect, item, False) for item in (thing.start, thing.stop, thing.step)])
    if isinstance(thing, Traced) and type(thing) not in (TracedTensor, TracedNumber):
        return _lowered(dialect, _as_tensor(dialect, thing), carries)
    if type(thing) is TracedNumber:
        return scalars.carried(thing.node) if carries and not thing.node.dtype.is_complex else exact_value(thing.node)
    if isinstance(thing, _Tensor):
        require_plain(thing)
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
    outer, dialect.grad_mode = dialect.grad_mode, dialect.records and not torch.is_inference_mode_enabled()
    try:
        with plainly(), torch._C._DisableFuncTorch(), torch.no_grad() if is_casting else aten.without_autograd():
            if any(isinstance(x, Traced) and type(x) is not TracedTensor for x in leaves((*args, *options.values()))):
                # Where PyTorch wants more of a number than to pass it on, it gets the value.
                with contextlib.suppress(AttributeError, RuntimeError):
                    return call(True)
            return call(False)
    finally:
        dialect.grad_mode = outer


def _is_run_time_index(item: Any) -> bool:
    return isinstance(item, Traced) and not item.node.shape and item.node.dtype.is_integer


def _axes_taken(item: Any) -> int:
    """By one item of an index, other than an ellipsis."""
    if item is None or isinstance(item, bool):
        return 0
    if isinstance(item, Traced):
        return item.node.ndim if item.node.dtype is BOOL else 1
    array = torch.as_tensor(item) if not isinstance(item, int | slice) else None
    return int(array.ndim) if array is not None and array.dtype in (torch.bool, torch.uint8) else 1


def _index(dialect: TorchDialect, x: Any, key: Any) -> Any:
    """PyTorch would read the value of an index of rank 0, so those are taken first, as it does."""
    items = list(key) if type(key) is tuple else [key]
    for position in reversed([i for i, item in enumerate(items) if _is_run_time_index(item)]):
        if any(item is ... for item in items[:position]):
            axis = x.ndim - sum(map(_axes_taken, items[position:]))
        else:
            axis = sum(map(_axes_taken, items[:position]))
        node = OPS["take"](operand(x), numbers.settled([items.pop(position).node])[0], axis)
        base = x.variable if isinstance(x, TracedTensor) else Variable(node)
        strides = [stride for i, stride in enumerate(x.stride()) if i != axis]
        x, key = dialect.tensor(Variable(node, base), strides), tuple(items)
    return _call_builtin(dialect, _Tensor.__getitem__, (x, _lowered(dialect, key, False)), {})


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
    _Tensor.__index__: _as_index,
    _Tensor.requires_grad_: _set_requires_grad,
    _Tensor.requires_grad.__set__: _set_requires_grad,
    _Tensor.detach_: lambda dialect, x: _set_requires_grad(dialect, x, False),
}
