"""What a user's function receives in place of an array."""

from __future__ import annotations

import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, Self

import numpy as np

from opwright.graph import context, integers, spellings, trees
from opwright.graph.elementwise import as_node, cast
from opwright.graph.node import OPS, Node, Operators, Shape
from opwright.graph.recording import written_to

_LIBRARIES = {"opwright", "numpy", "scipy", "torch"}


class TraceError(TypeError):
    """Something that needs an array's values while they do not exist yet."""


def refuse(what: str, instead: str) -> NoReturn:
    users = (place for place in traceback.walk_stack(inspect.currentframe()) if _package(place[0]) not in _LIBRARIES)
    where = [f"\n  at {at.filename}:{at.lineno}: {at.line}" for at in traceback.StackSummary.extract(users, limit=1)]
    raise TraceError(f"{what} cannot be traced; {instead}{''.join(where)}")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _in_place(name: str) -> Callable[[Traced, Any], Traced]:
    def update(self: Traced, other: Any) -> Traced:
        result: Traced = self._operate(name, self, other)
        # Python's and NumPy's scalars are immutable, so there the name is only bound anew.
        return result if self.node.number is not None or not self.shape else self.assign(name, result.node)

    return update


class _TorchSize(int):
    """The number of elements, which can also be called as PyTorch's method of that name is."""

    extents: Shape

    def __new__(cls, shape: Shape) -> Self:
        size = super().__new__(cls, math.prod(shape))
        size.extents = shape
        return size

    def __call__(self, dim: int | None = None) -> Any:
        return self.extents if dim is None else self.extents[dim]


class Traced(Operators):
    """An array that has a shape and a type, but no values yet."""

    __slots__ = ("_base", "_base_node", "_is_argument", "_node", "_trace")
    __array_priority__ = 1000

    def __init__(self, node: Node, base: Traced | None = None, is_argument: bool = False) -> None:
        self._node, self._trace, self._is_argument = node, context.current(), is_argument
        self._base: Traced | None = base if base is None or base._base is None else base._base
        self._base_node = None if self._base is None else self._base._node

    @property
    def node(self) -> Node:
        if self._trace is not context.current():
            refuse("A value from another call", "return it from that call, and pass it to this one")
        if self._base is not None and self._base._node is not self._base_node:
            refuse("A view of an array that was then changed in place", "write `a = a + b` instead of `a += b`")
        return self._node

    def assign(self, op: str, value: Node, accumulate: bool = False) -> Traced:
        if self._is_argument or self._base is not None:
            target = "an argument" if self._is_argument else "a view"
            refuse(f"Writing to {target}", "write `a = a + b` instead of `a += b`, and return the result")
        self._node = written_to(op, value, self.node, accumulate)
        return self

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> int:
        return _TorchSize(self.shape) if spellings.host_is("torch") else math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        """PyTorch's or Paddle's if the call is on its tensors, since only that equals `torch.float32`."""
        dtype, library = self._node.dtype, next(filter(spellings.host_is, ("torch", "paddle")), None)
        return getattr(sys.modules[library], dtype.name) if library else dtype.numpy

    def __repr__(self) -> str:
        return f"Traced(shape={self.shape}, dtype={self._node.dtype})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array of rank 0")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[position] for position in range(len(self)))

    def _operate(self, name: str, *operands: Any) -> Any:
        numbers = [o.node.number if isinstance(o, Traced) else o for o in operands]
        if all(type(number) in (bool, int, float, complex) for number in numbers):
            return Traced(integers.operate(name, list(map(unboxed, operands))))
        return OPS[name](*operands)

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else self._operate("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else self._operate("not_equal", self, other)

    __hash__ = None  # type: ignore[assignment]
    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("subtract"), _in_place("multiply")
    __itruediv__, __ipow__ = _in_place("divide"), _in_place("pow")
    __ifloordiv__, __imod__ = _in_place("floor_divide"), _in_place("remainder")
    __iand__, __ior__, __ixor__ = _in_place("bitwise_and"), _in_place("bitwise_or"), _in_place("bitwise_xor")

    def __getitem__(self, key: Any) -> Traced:
        result: Traced = OPS["subscript"](self, key)
        return result

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        refuse("Assigning to elements", "use ow.where, ow.scatter_nd_add, ow.concatenate or ow.pad")

    def __bool__(self) -> NoReturn:
        refuse("A branch on a traced value", "use ow.where, or make the parameter keyword-only")

    def __index__(self) -> int:
        value = integers.value_of(self.node)
        if value is None:
            refuse("Using a traced value as a Python integer", "make the parameter keyword-only, or use astype")
        return value

    def __float__(self) -> NoReturn:
        refuse("Using a traced value as a Python number", "use the op of the same name, such as ow.log for math.log")

    def __deepcopy__(self, memo: Any) -> Traced:
        return Traced(self.node)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if type(self.node.number) is int and (value := integers.value_of(self.node)) is not None:
            return np.array(value, dtype)  # a count, as in np.arange(n)
        frames = traceback.walk_stack(inspect.currentframe())
        names = [frame.f_code.co_name for frame, _ in frames if _package(frame) == "scipy"]
        match = next((name for name in names if name in OPS), None)
        if match:
            refuse(f"scipy's {match}", f"use ow.{match}")
        refuse(
            "Converting a traced value to a NumPy array",
            "use it as it is, ow.stack to join several, or ow.take to index a concrete array with it",
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        if "out" in options:
            (options["out"],) = options["out"]
            if not isinstance(options["out"], Traced):
                refuse("Writing a traced value into a concrete array", "write `a = a + b` instead of `a += b`")
        if method == "at":
            refuse(f"np.{name}, which writes to its argument,", "use ow.scatter_nd_add or ow.scatter_reduce")
        return _spelled("np.", name)(*inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function.__name__ == "where" and len(args) == 1:
            refuse("np.where(mask), whose shape depends on the data,", "use ow.where(mask, x, 0), or call it outside")
        return _spelled("np.", function.__name__)(*args, **options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        return _spelled("torch.", function.__name__)(*args, **(options or {}))

    def __getattr__(self, name: str) -> Any:
        if name in spellings.PROPERTIES:
            return spellings.PROPERTIES[name](self)
        if name in ("item", "tolist", "numpy"):
            refuse(f".{name}()", "return the array, and convert it outside the function")
        if name.endswith("_") and not name.startswith("_"):
            refuse(f".{name}(), which writes in place,", f"write `x = x.{name[:-1]}(...)`")
        function = None if name.startswith("_") else spellings.find(".", name)
        if function is None:
            raise AttributeError(f"a traced array has no attribute {name!r}; see docs/writing-ops.md for those it has")
        return lambda *args, **options: function(self, *args, **options)


def _spelled(prefix: str, name: str) -> Callable[..., Any]:
    function = spellings.find(prefix, name)
    return function or refuse(f"{prefix}{name}", "write it with the ops that `opwright ops` lists")


def unboxed(thing: Any) -> Node:
    """Anything that can be read as an array, as a node."""
    if isinstance(thing, Traced):
        return thing.node
    if isinstance(thing, list | tuple) and any(isinstance(leaf, Operators) for leaf in trees.flatten(thing)[0]):
        stacked: Node = OPS["stack"]([unboxed(item) for item in thing])
        return stacked
    return as_node(int(thing) if isinstance(thing, _TorchSize) else thing)


def strong(thing: Any) -> Node:
    """As `unboxed`, with a Python number as an array of rank 0."""
    node = unboxed(thing)
    return cast(node, node.dtype)


def boxed(tree: Any, is_argument: bool = False) -> Any:
    return trees.mapped(lambda leaf: Traced(leaf, None, is_argument) if isinstance(leaf, Node) else leaf, tree)
