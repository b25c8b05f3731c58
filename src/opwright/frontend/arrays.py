"""A traced array with Python's operators as our ops. A library's own class adds its methods and its differences."""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, Self

from opwright.frontend.operands import require_plain
from opwright.frontend.rolling.rows import iterate
from opwright.frontend.values import Dispatching, is_written_with_a_dot, op_as_method
from opwright.ir import context
from opwright.ir.node import OPS, Operators, Shape
from opwright.ir.refusals import is_users, package_of, refuse
from opwright.ir.traced import Variable
from opwright.symbolic.size import active, simplest

OUTSIDE = "return the array, and convert it outside the function"
OTHER_OPS = "write it with the ops that `opwright ops` lists, or call it in a function that has @ow.external"
_CONVERTERS = ("_is_being_assigned", "refuse_number", "refuse_conversion", "__float__", "__array__")


def refuse_branch() -> NoReturn:
    refuse(
        "A branch on a traced value",
        "use ow.where or ow.cond, ow.maximum for Python's max, or ow.while_loop for a loop that ends on the data; "
        "or make the parameter keyword-only",
    )


def refuse_real_target() -> NoReturn:
    refuse(
        "Writing a traced value into a concrete array",
        "write to np.array(a), or put @ow.op on the function that makes it",
    )


def _is_being_assigned() -> bool:
    """Whether a real array is converting the value that the user's code assigns to its elements."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outer = next((frame for frame in frames if frame.f_code.co_name not in _CONVERTERS), None)
    return outer is not None and dis.opname[outer.f_code.co_code[outer.f_lasti]] in ("STORE_SUBSCR", "STORE_SLICE")


def refuse_number() -> NoReturn:
    if _is_being_assigned():
        refuse_real_target()
    refuse("Using a traced array as a Python number", "use the op of the same name, such as ow.log for math.log")


def called_at(frame: FrameType) -> str | None:
    """The function that a frame is calling, as its source spells it."""
    place = inspect.getframeinfo(frame, 0).positions
    if not place or not place.lineno or not place.end_lineno:
        return None
    lines = [linecache.getline(frame.f_code.co_filename, n).encode() for n in range(place.lineno, place.end_lineno + 1)]
    lines[-1] = lines[-1][: place.end_col_offset]
    try:
        call = ast.parse(b"".join(lines)[place.col_offset :], mode="eval").body
    except SyntaxError:
        return None
    return ast.unparse(call.func) if isinstance(call, ast.Call) else None


def refuse_conversion() -> NoReturn:
    """Many functions convert their arguments first, so the one that the user called is on the stack."""
    if _is_being_assigned():
        refuse_real_target()
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    users = next((position for position, frame in enumerate(frames) if is_users(frame)), len(frames))
    inside = [frame for frame in frames[:users] if package_of(frame) != "opwright"]
    called = called_at(frames[users]) if users < len(frames) else None
    advice = "use it as it is, with astype, with ow.stack to join several, or with ow.take to index a concrete array"
    if inside:
        name = inside[-1].f_code.co_name
        called = called or f"{package_of(inside[-1])}'s {name}"
        if package_of(inside[-1]) != "numpy":
            advice = OTHER_OPS
    refuse(f"{called}, which needs a real array," if called else "Converting a traced value to a NumPy array", advice)


def in_place(name: str, method: str) -> Callable[[TracedArray, Any], Any]:
    def update(self: TracedArray, other: Any) -> Any:
        if not hasattr(self.__class__, method):  # as for scalars and JAX's arrays, the name is only bound anew
            return self._operate(name, self, other)
        self._update(name, other)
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
        shape = self.variable.latest.shape
        return tuple(map(simplest, shape)) if active.get() else shape

    @property
    def ndim(self) -> int:
        return self.variable.latest.ndim

    @property
    def size(self) -> int:
        size: int = simplest(self.variable.latest.size)
        return size

    @property
    def dtype(self) -> Any:
        return self.variable.latest.dtype.numpy

    def __repr__(self) -> str:
        if context.is_tracing():
            context.current().has_placeholder_text = True
        return f"Traced(shape={self.shape}, dtype={self.variable.latest.dtype})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array of rank 0")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iterate(self, sys._getframe(1))

    def _operate(self, name: str, *operands: Any) -> Any:
        for each in operands:
            require_plain(each)
        return OPS[name](*operands)

    def _update(self, name: str, other: Any) -> None:
        self.write(name, self._operate(name, self, other).node)

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else self._operate("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else self._operate("not_equal", self, other)

    __hash__ = None  # type: ignore[assignment]
    __iadd__, __isub__ = in_place("add", "__iadd__"), in_place("subtract", "__isub__")
    __imul__, __itruediv__ = in_place("multiply", "__imul__"), in_place("divide", "__itruediv__")
    __ipow__, __imatmul__ = in_place("pow", "__ipow__"), in_place("matmul", "__imatmul__")
    __ifloordiv__, __imod__ = in_place("floor_divide", "__ifloordiv__"), in_place("remainder", "__imod__")
    __iand__, __ior__ = in_place("bitwise_and", "__iand__"), in_place("bitwise_or", "__ior__")
    __ixor__ = in_place("bitwise_xor", "__ixor__")

    def __getitem__(self, key: Any) -> Any:
        return OPS["subscript"](self, key)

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
        return self._refused(name, callable(getattr(self._passes_for, name)))

    def _refused(self, name: str, is_method: bool) -> Any:
        """A method is refused only once it is called, so that code may still test whether it is there."""
        if not is_method:
            refuse(f".{name}", OTHER_OPS)
        return lambda *args, **options: refuse(f".{name}()", OUTSIDE if name in _CONVERSIONS else OTHER_OPS)


_CONVERSIONS = {"item", "tolist", "numpy", "tobytes", "compute", "get"}
