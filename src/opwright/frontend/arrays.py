"""A traced array with Python's operators as our ops. A library's own class adds its methods and its differences."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from opwright.frontend.operands import require_plain
from opwright.frontend.values import Dispatching, is_written_with_a_dot, op_as_method
from opwright.graph.node import OPS, Operators, Shape
from opwright.graph.refusals import package_of, refuse
from opwright.graph.traced import Variable

OUTSIDE = "return the array, and convert it outside the function"
OTHER_OPS = "write it with the ops that `opwright ops` lists"


def refuse_branch() -> NoReturn:
    refuse("A branch on a traced value", "use ow.where, or make the parameter keyword-only")


def refuse_number() -> NoReturn:
    refuse("Using a traced array as a Python number", "use the op of the same name, such as ow.log for math.log")


def refuse_conversion() -> NoReturn:
    """SciPy's functions convert their arguments first, so the one that the user called is on the stack."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None) if package_of(frame) == "scipy"]
    if match := next((name for name in names if name in OPS), None):
        refuse(f"scipy's {match}", f"use ow.{match}")
    refuse(
        "Converting a traced value to a NumPy array",
        "use it as it is, ow.stack to join several, or ow.take to index a concrete array with it",
    )


def _in_place(name: str, method: str) -> Callable[[TracedArray, Any], Any]:
    def update(self: TracedArray, other: Any) -> Any:
        result = self._operate(name, self, other)
        if not hasattr(self.__class__, method):  # as for scalars and JAX's arrays, the name is only bound anew
            return result
        self.write(name, result.node)
        return self

    return update


class TracedArray(Dispatching, Operators):
    __slots__ = ("_passes_for", "variable")
    __array_priority__ = 1000

    def __init__(self, variable: Variable, passes_for: type) -> None:
        self.variable, self._passes_for = variable, passes_for

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._passes_for

    @property
    def shape(self) -> Shape:
        return self.variable.latest.shape

    @property
    def ndim(self) -> int:
        return self.variable.latest.ndim

    @property
    def size(self) -> int:
        return self.variable.latest.size

    @property
    def dtype(self) -> Any:
        return self.variable.latest.dtype.numpy

    def __repr__(self) -> str:
        return f"Traced(shape={self.shape}, dtype={self.variable.latest.dtype})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array of rank 0")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def _operate(self, name: str, *operands: Any) -> Any:
        for each in operands:
            require_plain(each)
        return OPS[name](*operands)

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else self._operate("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else self._operate("not_equal", self, other)

    __hash__ = None  # type: ignore[assignment]
    __iadd__, __isub__ = _in_place("add", "__iadd__"), _in_place("subtract", "__isub__")
    __imul__, __itruediv__ = _in_place("multiply", "__imul__"), _in_place("divide", "__itruediv__")
    __ipow__, __imatmul__ = _in_place("pow", "__ipow__"), _in_place("matmul", "__imatmul__")
    __ifloordiv__, __imod__ = _in_place("floor_divide", "__ifloordiv__"), _in_place("remainder", "__imod__")
    __iand__, __ior__ = _in_place("bitwise_and", "__iand__"), _in_place("bitwise_or", "__ior__")
    __ixor__ = _in_place("bitwise_xor", "__ixor__")

    def __getitem__(self, key: Any) -> Any:
        return OPS["subscript"](self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        refuse("Assigning to elements", "use ow.where, ow.scatter_nd_add, ow.concatenate or ow.pad")

    def __bool__(self) -> NoReturn:
        refuse_branch()

    def __index__(self) -> NoReturn:
        if self.shape or not self.variable.latest.dtype.is_integer:
            raise TypeError("only an integer array of rank 0 can be used as an index")
        refuse("Using a traced array as a Python integer", "pass a Python integer, or index with ow.take")

    def __float__(self) -> NoReturn:
        refuse_number()

    __int__ = __complex__ = __float__

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        refuse_conversion()

    def __deepcopy__(self, memo: Any = None) -> Self:
        return type(self)(Variable(self.node), self._passes_for)

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse("Pickling a traced value", OUTSIDE)

    def __getattr__(self, name: str) -> Any:
        """A library's class is asked first, so this serves only the names that it does not handle."""
        if name.startswith("_") or not (hasattr(self._passes_for, name) or is_written_with_a_dot()):
            raise AttributeError(name)
        if not hasattr(self._passes_for, name):
            return op_as_method(self, name)
        if not callable(getattr(self._passes_for, name)):
            refuse(f".{name}", OTHER_OPS)
        return lambda *args, **options: refuse(f".{name}()", OUTSIDE if name in _CONVERSIONS else OTHER_OPS)


_CONVERSIONS = {"item", "tolist", "numpy", "tobytes", "compute", "get"}
