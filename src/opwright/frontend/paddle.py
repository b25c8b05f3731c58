"""Traced values that pass for Paddle's tensors, and follow its controls of gradients."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle.base.dygraph.math_op_patch import TensorSize

from opwright import dtypes
from opwright.dtypes import DType
from opwright.frontend.arrays import TracedArray
from opwright.frontend.calling import call_traced
from opwright.frontend.eager import Deferral, EagerDialect
from opwright.frontend.methods import LibraryArray, Method, StandIn, computed, stand_in
from opwright.frontend.operands import operand
from opwright.frontend.paddle_methods import COMPUTING, CONVERSIONS, COPIES, VIEWS
from opwright.ir import context, differentiate, shapes
from opwright.ir.elementwise import cast, rounded
from opwright.ir.node import OPS, Node, walk
from opwright.ir.refusals import refuse
from opwright.ir.traced import Variable
from opwright.ops import rearranging

# PyTorch's names for parameters, which Paddle takes too
_OTHER_NAMES = {"dim": "axis", "other": "y", "exponent": "y", "start_dim": "start_axis", "end_dim": "stop_axis"}
_TAKES_SEVERAL = {"reshape", "view", "permute", "expand", "tile", "repeat", "new_zeros", "new_ones"}  # for one list
_GIVES_ITSELF = {"astype", "type_as", "reshape", "t", "contiguous", *CONVERSIONS}  # when there is nothing to change
_NEEDS_FLOATS = {"var", "std", "deg2rad", "rad2deg"}
_NEVER_ASKED = {"axis", "dim", "axis1", "axis2", "offset"}  # no type depends on them, and a bad one can crash Paddle
_IN_PLACE_OF_PYLAYER = "make it an ow.op, and give that its derivative with .vjp"


@functools.lru_cache(maxsize=4096)
def _result_type(real: Method, arguments: tuple[tuple[str, Any], ...], default_type: str) -> tuple[DType, int] | None:
    """With the rank. None where Paddle lacks a kernel, as for half types on the CPU; our own rules then serve."""

    def tiny(x: Any) -> Any:
        if type(x) is not StandIn:
            return list(x) if type(x) is tuple else x
        if x.number_type:
            return x.number_type(1)
        return paddle.to_tensor(np.ones([1] * len(x.shape)), x.dtype.name, paddle.CPUPlace())

    with warnings.catch_warnings(action="ignore"), paddle.amp.auto_cast(enable=False), contextlib.suppress(Exception):
        result = real(**{name: tiny(x) for name, x in arguments})
        return dtypes.parse("paddle", result.dtype), result.ndim
    return None


def _needs_gradient(x: Node) -> bool:
    return x.dtype.is_inexact and not context.current().variables.isdisjoint(walk([x], differentiate.gradient_sources))


def _is_scalar_index(item: Any) -> bool:
    return not (item is None or item is ... or isinstance(item, slice | list | tuple | range)) and not _rank(item)


def _rank(item: Any) -> int:
    return 0 if isinstance(item, int) else len(item.shape if hasattr(item, "shape") else np.shape(item))


def _plain_number(x: Any) -> Any:
    return x.item() if issubclass(type(x), np.generic) else int(x) if type(x) is TensorSize else x


def _position(bound: Any) -> int | None:
    return None if bound is None else int(bound)


def _is_device(target: Any) -> bool:
    return isinstance(target, paddle.base.core.Place) or str(target).startswith(("Place", "cpu", "gpu", "xpu"))


class TracedPaddleTensor(LibraryArray):
    __slots__ = ()
    _computing, _views, _copies = COMPUTING, VIEWS, COPIES
    _operand_names = frozenset(
        ["x", "y", "other", "min", "max", "mask", "value", "mat2", "vec", "index", "indices", "updates"]
    )
    _idle_names = frozenset(["name"])
    _properties: ClassVar = {
        "T": lambda x: x.transpose(list(range(x.ndim))[::-1]) if x.ndim > 1 else x,
        "mT": lambda x: x.matrix_transpose(),
        "itemsize": lambda x: x.node.dtype.itemsize,
        "place": lambda x: context.current().box.place,
        "element_size": lambda x: lambda: x.itemsize,
        "is_floating_point": lambda x: lambda: x.node.dtype.is_float,
        "is_complex": lambda x: lambda: x.node.dtype.is_complex,
        "is_integer": lambda x: lambda: x.node.dtype.is_integer,
        **dict.fromkeys(("dim", "ndimension"), lambda x: lambda: x.ndim),
        "register_hook": lambda x: refuse("A gradient hook", f"register it outside, or {_IN_PLACE_OF_PYLAYER}"),
        "stop_gradient": lambda x: not _needs_gradient(x.node),
        "requires_grad": lambda x: _needs_gradient(x.node),
    }
    __hash__ = object.__hash__  # type: ignore[assignment]

    @property
    def shape(self) -> Any:
        return paddle.Size(self.variable.latest.shape)

    @property
    def size(self) -> Any:
        return TensorSize(self.shape)

    @property
    def dtype(self) -> Any:
        return getattr(paddle, self.variable.latest.dtype.name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in TracedArray.__slots__:
            return super().__setattr__(name, value)
        if name not in ("stop_gradient", "requires_grad"):
            refuse(f"Setting .{name}", "set it on the result, outside the function")
        stops = bool(value) == (name == "stop_gradient")
        if stops == self.stop_gradient:
            return None
        if not stops:
            refuse("Turning on a tensor's gradient", "use ow.grad, or pass the tensor as an argument")
        if self.variable.is_argument:
            refuse(f"Setting .{name} of an argument, which changes the caller's tensor,", "write `x = x.detach()`")
        return super().__setattr__("variable", Variable(differentiate.stop_gradient(self.node), self.variable))

    def _typed(self, real: Method, ours: Method, arguments: dict[str, Any]) -> Any:
        given = tuple([(name, stand_in(x)) for name, x in arguments.items() if name not in _NEVER_ASKED])
        if (found := _result_type(real, given, paddle.get_default_dtype())) is None:
            return ours(**arguments)
        dtype, rank = found
        arrays = {name: x for name, x in arguments.items() if isinstance(x, Node) and x.number is None}
        if dtype.is_integer and {"x", "y"} <= arrays.keys():  # as in a product of integers and floats
            arguments = arguments | {name: cast(arrays[name], dtype) for name in "xy"}
        result = computed(ours, arguments, dtype)
        has_axes = "axis" in arguments or any(x.ndim for x in arrays.values())
        return result if has_axes else shapes.reshape(result, (1,) * rank)  # x // 2 has an axis even if x has none

    def _operate(self, name: str, *operands: Any) -> Any:
        """Paddle reads NumPy's scalars as Python's numbers, except that it may truncate a short float."""
        if not self.node.dtype.is_inexact and {np.float16, np.float32} & set(map(type, operands)):
            refuse("A NumPy float with a tensor of integers", "convert it with float()")
        return super()._operate(name, *map(_plain_number, operands))

    def _spelled(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if name in _TAKES_SEVERAL and args and isinstance(args[0], int):
            args = (args,)
        elif name in ("transpose", "swapaxes", "swapdims") and len(args) == 2 and isinstance(args[0], int):
            a, b = (shapes.checked_axis(name, axis, self.ndim) for axis in args)
            args = ([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)],)
        elif name == "sum" and len(args) == 2 and isinstance(args[1], bool):
            args = (args[0], None, args[1])
        elif name == "view" and args and not isinstance(args[0], list | tuple):
            refuse(".view() as another type", "use .astype() to convert the values")
        elif name in ("gather", "index_select", "index_add") and (
            (isinstance(next(iter(args), 0), int) and args) or "dim" in options
        ):
            refuse(f".{name}() with PyTorch's order of arguments", "pass the index first, or use .take_along_axis()")
        known = inspect.signature(getattr(paddle.Tensor, name)).parameters
        return args, {key if key in known else _OTHER_NAMES.get(key, key): value for key, value in options.items()}

    def _call(self, name: str, /, *args: Any, **options: Any) -> Any:
        """Where Paddle gives the tensor itself, it keeps its gradient even under `no_grad`."""
        if name in _NEEDS_FLOATS and not self.node.dtype.is_float:
            refuse(f".{name}() of {self.node.dtype}, which Paddle works out in that type,", "convert with .astype()")
        if name not in _GIVES_ITSELF:
            return super()._call(name, *args, **options)
        result = self._moved(name, args, options)
        is_same = (result.shape, result.dtype) == (self.node.shape, self.node.dtype) and (name != "t" or self.ndim < 2)
        if name == "reshape":  # Paddle compares the shape as it was given, so 0 and -1 count as changes
            is_same = is_same and self._bound(name, VIEWS[name], args, options)["shape"] == result.shape
        return self if is_same else self._boxed(result, name in VIEWS)

    def to(self, *targets: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
        for target in targets:
            if isinstance(target, paddle.Tensor):
                dtype = target.dtype
            elif _is_device(target):
                device = target
            else:
                dtype = target
        if options or not (device is None or str(device) in (str(self.place), str(self.place)[len("Place(") : -1])):
            refuse(".to() with anything but a type and the tensor's own place", "move the tensor outside the function")
        return self if dtype is None else self.cast(dtype)

    def write(self, op: str, value: Node, accumulate: bool = False) -> None:
        self._require_recorded("out=", value, "drop out=, and use the result")
        super().write(op, value, accumulate)

    def _require_recorded(self, what: str, value: Node, instead: str) -> None:
        """Paddle's own rules for gradients through a write are followed only for a whole tensor that is made here."""
        variable = self.variable
        if _needs_gradient(value) or _needs_gradient(variable.root.read()):
            if not paddle.is_grad_enabled():
                refuse(f"{what} while gradients are off, on tensors that have one,", instead)
            if variable.is_lent or variable.root is not variable or not variable.is_writable:
                refuse(f"{what} with gradients, to an argument or a view,", "write to a .clone()")
            # A view's gradient would go to the old values, so the views stay with a memory that the write loses.
            self.variable = Variable(variable.read())
            self.variable.serial = variable.serial
            self.variable.pair_with(variable)

    def _boxed(self, result: Any, is_view: bool = False) -> Any:
        """Whether one of Paddle's methods gives a view or a copy depends on strides and settings."""
        boxed = super()._boxed(result)
        for each in (boxed if isinstance(boxed, list | tuple) else [boxed]) if is_view else ():
            each.variable.pair_with(self.variable)
        return boxed

    def __setitem__(self, key: Any, value: Any) -> None:
        items, old, new = key if type(key) is tuple else (key,), self.node, operand(_plain_number(value))
        self._require_recorded("An assignment", new, "assign to a .detach().clone()")
        is_mask = isinstance(key, TracedPaddleTensor) and key.node.dtype is dtypes.BOOL
        if is_mask and not new.ndim and key.node.shape == old.shape:
            self.variable.assign(OPS["where"](key.node, rounded(new, old.dtype), old))
            return
        if any(type(item) is bool or (item is not None and len(items) > 1 and _rank(item)) for item in items):
            refuse("An assignment by an index array among other indices", "use one alone, or ow.scatter_nd_add")
        part = rearranging.subscript(old, key)
        Variable(part, self.variable).assign(shapes.broadcast_to(rounded(new, old.dtype), part.shape, "assignment"))

    def __pos__(self) -> Any:
        return self

    def __rdiv__(self, other: Any) -> Any:
        """Paddle's division looks for this name."""
        return self._operate("divide", other, self)

    def _is_left_alone(self, key: Any) -> bool:
        """Whether Paddle skips this indexing, as it does `x[:]`, and so keeps the gradient even under `no_grad`."""
        if paddle.is_grad_enabled():
            return False
        probe = paddle.empty(self.shape)
        probe.stop_gradient = False
        items = key if type(key) is tuple else (key,)
        plain = [
            item if item is ... else slice(*map(_position, (item.start, item.stop, item.step)))
            for item in items
            if item is ... or type(item) is slice
        ]
        return len(plain) == len(items) and not probe[tuple(plain)].stop_gradient

    def __getitem__(self, key: Any) -> Any:
        """Unlike NumPy, Paddle applies integers first, so they do not count among the index arrays."""
        items = key if type(key) is tuple else (key,)
        arrays = [i for i, item in enumerate(items) if item is not None and _rank(item)]
        if not arrays:
            result = super().__getitem__(key)
            is_whole = result.variable.latest.shape == self.variable.latest.shape
            return self if is_whole and self._is_left_alone(key) else result
        if any(item is None for item in items[: arrays[-1]]):
            refuse("None before an index array", "add the axis afterwards, with .unsqueeze()")
        scalars = [item if item is ... or _is_scalar_index(item) else slice(None) for item in items if item is not None]
        rest = tuple([item for item in items if not _is_scalar_index(item)])
        whole = super().__getitem__(tuple(scalars)) if len(rest) < len(items) else self
        return LibraryArray.__getitem__(whole, rest)


def _is_in_pylayer() -> bool:
    """Whether the function that is being traced has called a `PyLayer`, whose `forward` is running."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    for frame in itertools.takewhile(lambda frame: frame.f_code is not call_traced.__code__, frames):
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if issubclass(type(first), paddle.autograd.PyLayerContext):
                return True
    return False


class PaddleDialect(EagerDialect):
    library, array_class = "paddle", TracedPaddleTensor
    deferral = Deferral([paddle.Tensor], ["truediv", "and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge"])

    def __init__(self) -> None:
        super().__init__()
        self.place = next(x.place for x in self.trace.operands if isinstance(x, paddle.Tensor))
        # Whether anything will differentiate what is traced now: Paddle's autograd, or one of our transforms.
        self._is_watched = paddle.is_grad_enabled()

    @contextlib.contextmanager
    def running(self, differentiates: bool) -> Iterator[None]:
        was_watched, self._is_watched = self._is_watched, self._is_watched or differentiates
        was_enabled = paddle.is_grad_enabled()
        try:
            with super().running(differentiates), paddle.set_grad_enabled(was_enabled or differentiates):
                yield
                if paddle.is_grad_enabled() != (was_enabled or differentiates):
                    refuse("Leaving gradients switched on or off", "use paddle.set_grad_enabled in a `with` statement")
        finally:
            self._is_watched = was_watched

    def array(self, variable: Variable, scalar_type: type | None) -> Any:
        node = variable.latest
        if variable.is_argument:
            return TracedPaddleTensor(variable, paddle.Tensor)
        if not paddle.is_grad_enabled():
            if _is_in_pylayer():
                refuse("A PyLayer", _IN_PLACE_OF_PYLAYER)
            variable.latest = differentiate.stop_gradient(node)
        elif not self._is_watched and _needs_gradient(node):
            refuse("Switching gradients on in an op that is called with them off", "switch them on around the call")
        return TracedPaddleTensor(variable, paddle.Tensor)

    def is_about_traced(self, error: BaseException) -> bool:
        return super().is_about_traced(error) or "PyLayer" in str(error)

    def advice(self, name: str, error: BaseException) -> str:
        if "PyLayer" in str(error):
            return f"for a PyLayer, {_IN_PLACE_OF_PYLAYER}"
        return "use ow.where" if name == "where" else super().advice(name, error)


DIALECT = PaddleDialect
