"""Arrays that a function makes for itself, as with `np.zeros`. They are real until a traced value is written to them.

A real ndarray could not take such a write, so the function gets a `MadeArray`, which passes each operation on to the
real array behind it and wraps what that gives. The first traced write turns the memory and its views into variables.

A large array may begin as a formula, such as a constant or a count. The real one is then made only if it is needed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from opwright import dtypes
from opwright.dispatch.call import NUMBERS
from opwright.frontend.numbers import TracedNumber, is_differentiated
from opwright.frontend.numpy import dispatch, layouts
from opwright.frontend.numpy.arrays import NumPyDialect, TracedNdarray
from opwright.frontend.numpy.memory import Formula, Memory, snapshot
from opwright.frontend.numpy.operands import concrete
from opwright.frontend.numpy.writes import FlatKey
from opwright.frontend.reach import Reach
from opwright.frontend.usage import contents
from opwright.ir import context, traced
from opwright.ir.formulas import level_of
from opwright.ir.kinds import Iota, View
from opwright.ir.node import Node, Shape
from opwright.ir.refusals import refuse
from opwright.ir.traced import Variable
from opwright.ops import masked, rearranging
from opwright.symbolic.size import Size, simplest

_MOST_COMPARED = 1 << 20  # elements of a formula that are computed just to see whether they change
_MOST_STEPS = 8  # in a formula, which is computed again wherever it is used
_MOST_LARGE_STEPS = 32  # for an array that is too large to compare, such as the mask of a long attention
_IN_PLACE = ("partition", "place", "resize", "setfield", "byteswap")  # besides those that can be traced
_REALS = (bool, int, float, Size)
_TYPES = (bool, int, float, np.int32, np.int64, np.float32, np.float64)
_INDEX = (int, slice, type(None), type(...), Size)
# With these, a formula gives another that has the bits of NumPy's result.
_EXACT = frozenset([
    operator.add, operator.sub, operator.mul, operator.truediv, operator.neg, operator.pos, operator.abs, operator.lt,
    operator.le, operator.gt, operator.ge, operator.eq, operator.ne, operator.and_, operator.or_, operator.xor,
    operator.invert, np.add, np.subtract, np.multiply, np.negative, np.abs, np.less, np.less_equal, np.greater,
    np.greater_equal, np.equal, np.not_equal, np.ndarray.astype, np.ndarray.copy, np.copy, np.zeros_like, np.ones_like,
    np.empty_like, np.tril, np.triu, np.ndarray.reshape, np.reshape, np.ndarray.T, np.expand_dims,
])  # fmt: skip


def mapped(function: Callable[[Any], Any], thing: Any) -> Any:
    """With `function` applied to each leaf of some arguments."""
    kind = type(thing)
    if kind is tuple or (kind is list and not {int, float}.issuperset(map(type, thing))):
        return kind([mapped(function, item) for item in thing])
    if kind is dict:
        return {name: mapped(function, item) for name, item in thing.items()}
    return slice(*map(function, (thing.start, thing.stop, thing.step))) if kind is slice else function(thing)


def leaves_of(thing: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, thing)
    return found


class Call(NamedTuple):
    function: Any  # which may be a method or a property of NumPy's arrays
    args: tuple[Any, ...]
    options: dict[str, Any]

    def on(self, version: Callable[[MadeArray], Any]) -> Any:
        """With another version of each made array."""
        args, options = mapped(lambda x: version(x) if type(x) is MadeArray else x, (self.args, self.options))
        if getattr(self.function, "__objclass__", None) is not np.ndarray:
            return self.function(*args, **options)
        member = getattr(args[0], self.function.__name__)
        return member(*args[1:], **options) if callable(self.function) else member

    def kept(self) -> Call:
        """To be made again later, when the user's code may have changed a list or the shape of an array."""

        def copied(x: Any) -> Any:
            return x._twin() if type(x) is MadeArray else list(x) if type(x) is list else x

        return Call(self.function, *mapped(copied, (self.args, self.options)))


class MadeArray(TracedNdarray):
    __slots__ = ("_formula", "_latest", "_memory", "_origin", "_real", "_variable")

    def __init__(self, memory: Memory, origin: tuple[Call, int | None] | None = None, real: Any = None) -> None:
        """A view has the call that gave it as its `origin`, with its position if that gave several."""
        self._memory, self._origin, self._real, self._passes_for = memory, origin, real, np.ndarray
        self._formula = memory.formula
        self._latest: Node | None = None
        self._variable: Variable | None = None

    @property
    def is_concrete(self) -> bool:  # type: ignore[override]
        return self._memory.is_concrete

    @property
    def ordered_variable(self) -> Variable | None:
        variable = self._traced().variable if self._memory.formula or not self.is_concrete else None
        return None if variable and self.is_concrete and layouts.strides_of(variable) == layouts.UNKNOWN else variable

    def concrete_contents(self) -> Any:
        """Its memory as the last concrete write left it. A huge formula is known by a number instead."""
        memory = self._memory
        if not memory.formula or memory.first is None:
            return memory.array
        return id(memory.formula) if memory.first.size > _MOST_COMPARED else memory.formula.make()

    def _again(self, version: Callable[[MadeArray], Any]) -> Any:
        assert self._origin is not None
        call, position = self._origin
        return call.on(version) if position is None else call.on(version)[position]

    def real_array(self) -> Any:
        """For our own use. Unlike a lease, it must not be kept."""
        if self._real is None:
            whole = self._memory.real()
            self._real = self._again(MadeArray.real_array) if self._origin else whole
        if not self._memory.is_locked:
            return self._real
        locked = self._real.view()
        locked.flags.writeable = False
        return locked

    def _released(self) -> Any:
        self.real_array()
        return self._real

    def _traced(self) -> TracedNdarray:
        """The memory has a root."""
        if self._variable is None or self._variable.root is not self._memory.root:
            view = self._again(MadeArray._rooted).variable if self._origin else self._memory.root
            if view is None or view.root is not self._memory.root:
                refuse("A write to an array of which this is a view", "use a copy")
            self._variable = view
        return TracedNdarray(self._variable, np.ndarray)

    def _rooted(self) -> TracedNdarray:
        if self._memory.root is None:
            self._memory.freeze()
        return self._traced()

    @property
    def variable(self) -> Variable:  # type: ignore[override]
        """From now on, every write to the memory is traced."""
        self._memory.freeze()
        return self._traced().variable

    @property
    def node(self) -> Node:
        memory = self._memory
        if memory.root is not None and (memory.is_current or not memory.is_concrete):
            return self._traced().node
        real = self.real_array()
        node = snapshot(real)
        # Whoever was given a node may ask again, to see whether it is this array's.
        self._latest = self._latest if self._latest is not None and masked.are_same_mask(node, self._latest) else node
        return self._latest

    @property
    def shape(self) -> Shape:
        if self._real is not None or self._memory.array is not None:
            return tuple(self.real_array().shape)
        return tuple(map(simplest, self._traced().variable.latest.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self.real_array().size) if self._memory.array is not None else self._traced().size

    @property
    def dtype(self) -> Any:
        return (self.real_array() if self._memory.array is not None else self._traced()).dtype

    @property
    def strides(self) -> Any:
        return self.real_array().strides if self.is_concrete else self._refused("strides", False)

    def _lease(self) -> Any:
        return self._memory.leased(self.real_array())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._lease(), dtype, copy=copy) if self.is_concrete else super().__array__()

    def __buffer__(self, flags: int) -> memoryview:
        """Python looks for this from 3.12 on."""
        return np.asarray(self).data

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        call = Call(ufunc if method == "__call__" else getattr(ufunc, method), inputs, options)
        result = attempted(call, inputs[:1] if method == "at" else ())
        return dispatch.call_ufunc(ufunc, method, inputs, options) if result is NotImplemented else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _function(function, args, options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        call = Call(function, tuple(args), options or {})
        if any(map(traced.is_symbolic, leaves_of(call[1:]))):
            return super().__torch_function__(function, types, args, options)
        return call.on(np.asarray)

    def _call(self, function: Any, /, *args: Any, **options: Any) -> Any:
        return _function(function, (self, *args), options)

    def __getitem__(self, key: Any) -> Any:
        result = attempted(Call(operator.getitem, (self, key), {}))
        if result is not NotImplemented:
            return result
        if self.is_concrete and not _gives_view(self, key):  # so the memory need not be frozen
            return TracedNdarray(Variable(self.node), np.ndarray)[key]
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is FlatKey and not self._memory.is_locked and _are_concrete((key.key, value)):
            self.real_array().flat[key.key] = value
            _count_write(self)
        elif attempted(Call(operator.setitem, (self, key, value), {}), [self]) is NotImplemented:
            super().__setitem__(key, value)

    def __getattr__(self, name: str) -> Any:
        member = getattr(np.ndarray, name, None)
        if member is None or not self.is_concrete or name.startswith("__array"):
            return super().__getattr__(name)
        if name == "base" and self.real_array().base is None:  # a lease is always a view
            return None
        if name in ("base", "ctypes", "data", "flags") or name.startswith("_"):
            return getattr(self._lease(), name)
        return functools.partial(self._call, member) if callable(member) else self._call(member)

    def _take_shape(self, shape: Any) -> None:
        call = Call(np.ndarray.reshape, (self, concrete(shape)), {}).kept()
        after = call.on(lambda x: x)
        if after._memory is not self._memory if self.is_concrete else after.variable.root is not self.variable.root:
            refuse("Assigning to .shape", "make a new array, as reshape does")
        self._origin, self._real, self._variable, self._taken = (call, None), None, None, None
        self._formula = getattr(after, "_formula", None)

    def _twin(self) -> MadeArray:
        twin = MadeArray(self._memory, self._origin, self._real)
        twin._formula, twin._variable = self._formula, self._variable
        return twin

    def as_index(self) -> Any:
        """A copy of the real array, unless it is known to count from 0, which an index need not read."""
        node = self._traced().node if self._memory.formula else None
        while isinstance(node, View) and node.size == node.source.size and all(p.step == 1 for p in node.picks):
            node = node.source
        return rearranging.Counting(self.shape) if isinstance(node, Iota) else np.array(self.real_array())


def _count_write(array: MadeArray) -> None:
    if array._memory.is_current:
        context.current().box.real_writes += 1


def _are_concrete(things: Any) -> bool:
    return not any(map(traced.is_symbolic, leaves_of(things)))


def _function(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if function not in dispatch.QUERIES or not context.is_tracing():
        written = args[:1] if function in dispatch.WRITERS else ()
        if (result := attempted(Call(function, tuple(args), options), written)) is not NotImplemented:
            return result
    return dispatch.call_function(function, args, options)


def _with_values(call: Call) -> Call:
    """With the value of each traced number that could not be a run-time value anyway, such as an axis or a length."""

    def value(x: Any) -> Any:
        return concrete(x) if type(x) is TracedNumber and not level_of(x.node.formula) else x

    function = call.function
    if function in (operator.getitem, operator.setitem):
        items = call.args[1] if type(call.args[1]) is tuple else (call.args[1],)
        key = tuple([mapped(value, item) if type(item) is slice else item for item in items])
        return call._replace(args=(call.args[0], key if type(call.args[1]) is tuple else key[0], *call.args[2:]))
    is_array_function = type(function) is type(np.sum) or getattr(function, "__objclass__", None) is np.ndarray
    numbers = [x for x in leaves_of(call[1:]) if type(x) is TracedNumber]
    if not is_array_function or function in dispatch.WRITERS or any(is_differentiated(x.node) for x in numbers):
        return call
    if any(isinstance(x, float) for x in numbers) and dispatch.rule_for(function):
        return call
    return Call(function, *mapped(value, (call.args, call.options)))


def attempted(call: Call, written: Sequence[Any] = ()) -> Any:
    """What NumPy gives, or NotImplemented if the call has to be traced. It writes to `written`, and to its `out`."""
    leaves = leaves_of(call[1:])
    if TracedNumber in map(type, leaves) and all(x.is_concrete for x in leaves if type(x) is MadeArray):
        call = _with_values(call)
        leaves = leaves_of(call[1:])
    targets = [x for x in (*written, *leaves_of(call.options.get("out"))) if type(x) is MadeArray]
    if any(map(traced.is_symbolic, leaves)) or any(target._memory.is_locked for target in targets):
        return NotImplemented
    arrays = [x for x in leaves if type(x) is MadeArray]
    if not targets and _keeps_formula(call, leaves, arrays):
        return _formula_of(call.kept())
    if targets or getattr(call.function, "__name__", "") in _IN_PLACE:
        _count_write(arrays[0])
    return wrapped(call.on(MadeArray.real_array), call, leaves)


def _keeps_formula(call: Call, leaves: Sequence[Any], arrays: Sequence[MadeArray]) -> bool:
    formulas = [x._formula for x in arrays if x._formula and x._memory.formula and x._memory.is_current]
    if len(formulas) < len(arrays):
        return False
    steps = sum(formula.steps for formula in formulas)
    if steps >= _MOST_STEPS and (steps >= _MOST_LARGE_STEPS or all(x.size <= _MOST_COMPARED for x in arrays)):
        return False
    others = [x for x in leaves if type(x) is not MadeArray]
    if call.function is operator.getitem:
        return len(arrays) == 1 and all(type(x) in _INDEX for x in others) and _gives_view(*call.args)
    if call.function is operator.truediv and (type(call.args[1]) not in NUMBERS or not call.args[1]):
        return False  # NumPy may warn
    is_plain = all(type(x) in _REALS or any(x is kind for kind in _TYPES) for x in others)
    has_plain_types = all(x.dtype.kind != "c" and x.dtype.itemsize != 2 for x in arrays)
    return call.function in _EXACT and is_plain and has_plain_types and call.options.keys() <= {"dtype", "k", "axis"}


def _gives_view(array: MadeArray, key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    is_element = len(items) == array.ndim and not any(x is None or x is ... or type(x) is slice for x in items)
    return not (is_element or rearranging.gathers(key))


def _formula_of(call: Call) -> Any:
    result, arrays = call.on(MadeArray._traced), [x for x in leaves_of(call[1:]) if type(x) is MadeArray]
    make = functools.partial(call.on, lambda x: x._formula and x._formula.make())
    formula = Formula(make, 1 + sum(x._formula.steps for x in arrays if x._formula))
    if result.variable.root is arrays[0]._memory.root:
        view = MadeArray(arrays[0]._memory, (call, None))
        view._formula, view._variable = formula, result.variable
        return view
    if not result.ndim:
        return make()
    return from_formula(result.node, formula, result.variable.strides)


def from_formula(node: Node, formula: Formula, strides: tuple[int, ...] | None = None) -> MadeArray:
    memory = Memory(formula=formula)
    memory.start(node).strides = strides
    return MadeArray(memory)


def _is_wrappable(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype.name in dtypes.BY_NAME and array.dtype.isnative


def wrapped(result: Any, call: Call, leaves: Sequence[Any], position: int | None = None) -> Any:
    """What a real call has given, with each array as the made one that it is, a view of one, or a new one."""
    if type(result) in (tuple, list) and position is None and any(type(item) is np.ndarray for item in result[:1]):
        return type(result)([wrapped(item, call, leaves, i) for i, item in enumerate(result)])
    if not issubclass(type(result), np.ndarray):
        return result
    for x in leaves:
        if type(x) is MadeArray and result is x._real:
            return x
    for x in leaves:
        if type(x) is MadeArray and np.may_share_memory(result, x._real):
            if _is_wrappable(result):
                writable = result if not x._memory.is_frozen else _unlocked(call, position)
                return MadeArray(x._memory, (call.kept(), position), writable)
            return x._memory.leased(result)
    is_new = result.flags.writeable and not any(_may_own(x, result) for x in leaves)
    is_new = is_new and (result.base is None or (type(result.base) is np.ndarray and not position))
    is_ours = context.is_tracing() and isinstance(context.current().box, NumPyDialect) and _is_wrappable(result)
    return MadeArray(Memory(result), real=result) if is_new and is_ours else result


def _may_own(argument: Any, result: Any) -> bool:
    """Whether a result may lie in the memory of an argument that is no made array."""
    if type(argument) is np.ndarray:
        return argument is result or bool(np.may_share_memory(result, argument))
    is_array = hasattr(type(argument), "__array__") or hasattr(argument, "__array_interface__")
    return is_array and not isinstance(argument, traced.Traced | Size | np.generic | type)


def _unlocked(call: Call, position: int | None) -> Any:
    """The same view of a frozen memory, without the lock that `real_array` puts on it."""
    result = call.on(lambda x: x._real)
    return result if position is None else result[position]


def release(reach: Reach) -> None:
    """Once the function has returned, puts the real arrays in place of those that it has left in the user's objects."""
    for holder, _ in reach.holders if reach.stores or reach.runs_other_code else ():
        if type(holder) is CellType and _is_releasable(held := contents(holder)):
            holder.cell_contents = held._released()
        elif isinstance(holder, dict | list) and not reach.is_passed_over(holder):
            for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if _is_releasable(item):
                    holder[key] = item._released()


def _is_releasable(thing: Any) -> bool:
    return type(thing) is MadeArray and thing.is_concrete


def _forwarded(name: str, function: Callable[..., Any], is_reflected: bool = False, writes: bool = False) -> None:
    otherwise = getattr(TracedNdarray, name, TracedNdarray.__array__)  # which refuses

    def method(self: MadeArray, *args: Any) -> Any:
        call = Call(function, (*args, self) if is_reflected else (self, *args), {})
        if (result := attempted(call, [self] if writes else ())) is not NotImplemented:
            return result
        return otherwise(self, *args)

    setattr(MadeArray, name, method)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    _forwarded(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _forwarded(f"__r{_name}__", getattr(operator, f"__{_name}__"), is_reflected=True)
    _forwarded(f"__i{_name}__", getattr(operator, f"__i{_name}__"), writes=True)
for _name in "lt le gt ge eq ne neg pos abs invert contains index".split():  # noqa: SIM905
    _forwarded(f"__{_name}__", getattr(operator, f"__{_name}__"))
for _builtin in (bool, int, float, complex, repr, str, bytes, format, divmod):
    _forwarded(f"__{_builtin.__name__}__", _builtin)
_forwarded("__rdivmod__", divmod, is_reflected=True)
for _name in ("__copy__", "__deepcopy__", "__reduce_ex__"):
    _forwarded(_name, getattr(np.ndarray, _name))
