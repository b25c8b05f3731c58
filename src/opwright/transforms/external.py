"""`@ow.external`: a function that is not traced, and runs on real arrays between two kernels."""

from __future__ import annotations

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from opwright import dtypes, interop
from opwright.dispatch import concrete, tape
from opwright.dispatch.call import NUMBERS
from opwright.dispatch.entry import is_immutable
from opwright.dtypes import BOOL, DType
from opwright.frontend.escapes import holds_traced
from opwright.frontend.operands import is_array
from opwright.frontend.reach import Reach
from opwright.frontend.rebinding import current_reach
from opwright.frontend.retrying import contents_of
from opwright.interop.dynamo import outside_graphs
from opwright.interop.host import Host
from opwright.interop.numpy import NUMPY
from opwright.ir import context, shapes, traced, trees
from opwright.ir.external import RegisteredKernel
from opwright.ir.kinds import Derived, Input
from opwright.ir.kinds.derived import Rule
from opwright.ir.kinds.external import ExternalCall, Tick
from opwright.ir.node import Node, Shape
from opwright.ir.refusals import refuse
from opwright.symbolic.size import pinned
from opwright.transforms.op import Op, fused, is_in_rule
from opwright.transforms.record import Opaque, name_of

_Like = tuple[Shape, DType]

_counters: weakref.WeakKeyDictionary[context.Trace, Iterator[int]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Slot:
    """Stands for a traced argument, which was an instance of `kind`."""

    kind: type


@dataclass(frozen=True)
class _Invocation:
    """One call in a trace, as a function from its operands to a list of arrays. The last of those is `False`."""

    host: Host
    likes: tuple[_Like, ...]
    is_single: bool
    has_effects: bool  # a call in a derivative rule is taken to have none
    identity: Hashable  # equal for the same call in another trace, so that the two can share a plan
    body: Callable[..., Any] = field(compare=False)
    structure: trees.Structure = field(compare=False)  # of (args, attributes)
    leaves: Sequence[Any] = field(compare=False)
    shared: Sequence[Any] = field(compare=False)  # the arrays that the body might change, and the op uses too

    def __call__(self, *operands: Any) -> list[Any]:
        run = functools.partial(self._run, operands)
        return tape.results_of(self, run, self._copy) if self.has_effects else tape.outside(run)

    def _copy(self, array: Any) -> Any:
        return array.copy() if type(array) is np.ndarray else self.host.library.copy(array)

    def _run(self, operands: Sequence[Any]) -> list[Any]:
        values = iter(operands)
        leaves = [self._given(next(values), leaf.kind) if type(leaf) is _Slot else leaf for leaf in self.leaves]
        args, attributes = trees.unflatten(self.structure, leaves)
        before = list(map(contents_of, self.shared))
        returned = self.body(*args, **attributes)
        if before != list(map(contents_of, self.shared)):
            raise TypeError(
                f"{name_of(self.body)}: it has changed an array that the op which calls it uses too, and the op "
                "cannot tell when; return the new values, and assign them in the op"
            )
        results = [returned] if self.is_single else () if returned is None else returned
        if not isinstance(results, tuple | list) or len(results) != len(self.likes):
            found = f"{len(results)} results" if isinstance(results, tuple | list) else f"a {type(returned).__name__}"
            raise TypeError(f"{name_of(self.body)}: it returned {found}, but result= declares {len(self.likes)}")
        return [*map(self._taken, results, self.likes), np.zeros((), bool)]

    def _given(self, value: Any, kind: type) -> Any:
        """An array is a copy, so the body can neither change a buffer of the plan nor see it change later."""
        if kind in NUMBERS:
            return kind(value if type(value) in NUMBERS else self._on_cpu(value).item())
        if kind is list:
            return self._on_cpu(value).tolist()
        if issubclass(kind, np.generic):
            return kind(self._on_cpu(value)[()])
        if not isinstance(value, np.ndarray | np.generic | int | float | complex):
            return self.host.library.copy(value)
        copy = np.array(value)
        if self.host is not NUMPY:  # on the CPU, a plan works on NumPy's views of any library's arrays
            return self.host.adopt(name_of(self.body), copy)
        copy.flags.writeable = False  # a write would be lost, so it had better be an error
        return copy

    def _on_cpu(self, array: Any) -> Any:
        return np.asarray(interop.host_of(name_of(self.body), [array]).to_numpy(array))

    def _taken(self, result: Any, like: _Like) -> Any:
        """A copy, since the body may keep the array that it returns, and a plan may write to its own buffers."""
        name, (shape, dtype) = name_of(self.body), like
        if type(result) in NUMBERS and np.result_type(result, dtype.numpy) == dtype.numpy:
            result = np.array(result, dtype.numpy)
        if not (is_array(result) or type(result) in NUMBERS):
            raise TypeError(f"{name}: it returned a {type(result).__name__}, but result= declares an array")
        host = interop.host_of(name, [result])
        array = host.adopt(name, result)
        found = tuple(array.shape), dtypes.parse(name, array.dtype)
        if found != like:
            raise TypeError(
                f"{name}: it returned {found[1]} of shape {found[0]}, but result= declares {dtype} of shape {shape}; "
                "correct result=, or convert what the function returns"
            )
        if host.device.backend == "cpu" or self.host.device.backend == "cpu":
            return np.array(host.to_numpy(array), order="C")
        return host.library.copy(array)


def _is_like(declared: Any) -> bool:
    return isinstance(declared, tuple | list) and len(declared) == 2 and not isinstance(declared[1], tuple | list)


def _parsed(name: str, declared: Any) -> _Like:
    if not _is_like(declared):
        raise TypeError(f"{name}: result= must give (shape, dtype), or a tuple of those, but it gave {declared!r}")
    shape = shapes.integers(name, "the shape that result= gives", declared[0])
    if any(extent < 0 for extent in shape):
        raise ValueError(f"{name}: result= gave the shape {shape}, but no extent may be negative")
    return shape, context.promotion().stored(dtypes.parse(name, declared[1]))


def _named_parameters(function: Callable[..., Any]) -> set[str] | None:
    """None if it takes any keyword."""
    parameters = inspect.signature(function).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else set(parameters)


def _identity(leaf: Any) -> Any:
    """The plan keeps the leaf alive, so no other object can come to have its address."""
    return leaf if type(leaf) is _Slot else (type(leaf), repr(leaf)) if is_immutable(leaf) else id(leaf)


def _never_fails(position: tuple[int, ...], value: Any) -> Exception:
    return AssertionError("this check only keeps the call of an external function in the graph")


def _is_among(array: Any, others: Iterable[Any]) -> bool:
    is_numpys = type(array) is np.ndarray
    return any(x is array or (is_numpys and type(x) is np.ndarray and np.shares_memory(x, array)) for x in others)


def _shared_arrays(body: Callable[..., Any], leaves: Sequence[Any]) -> list[Any]:
    """A plan keeps no order between its own use of an array and one that the body makes by another name."""
    trace = context.current()
    reach = Reach(body, *[leaf for leaf in leaves if type(leaf) is not _Slot])
    if not reach.arrays:
        return []
    written = [trace.operands[before.position] for _, before in trace.written if isinstance(before, Input)]
    if any(_is_among(array, written) for array in reach.arrays):
        refuse(f"Writing to an array that {name_of(body)} then finds by itself", "pass it the array as an argument")
    used = [*trace.operands, *current_reach().arrays]
    return [array for array in reach.arrays if reach.may_write(array) and _is_among(array, used)]


class _Caller(Opaque):
    """What is traced in place of the body. It only adds the call to the graph."""

    def __call__(self, /, *args: Any, **attributes: Any) -> Any:
        name, trace, names = name_of(self.body), context.current(), _named_parameters(self.result)
        declared = self.result(*args, **{key: x for key, x in attributes.items() if names is None or key in names})
        is_single = _is_like(declared) or not isinstance(declared, tuple | list)
        likes = tuple([_parsed(name, each) for each in ([declared] if is_single else declared)])
        given, structure = trees.flatten((args, attributes))
        operands = [leaf.node for leaf in given if isinstance(leaf, traced.Traced)]
        leaves = [_Slot(leaf.__class__) if isinstance(leaf, traced.Traced) else pinned(leaf) for leaf in given]
        arrays = concrete.current.get()
        # Beside closed-over arrays, an object may be a copy that leads to their traced values.
        may_be_copy = arrays.held and not all(type(leaf) is _Slot or is_immutable(leaf) for leaf in leaves)
        if may_be_copy or holds_traced(leaves):
            refuse(f"Giving {name} traced values inside an object", "pass them alone, or in tuples, lists or dicts")
        # A backward pass has the calls of the forward pass beside its own, and another name.
        serial = next(_counters.setdefault(trace, itertools.count()))
        identity = id(self.body), arrays.op, serial, repr(structure), *map(_identity, leaves)
        has_effects = not is_in_rule.get()
        shared = _shared_arrays(self.body, leaves)
        invocation = _Invocation(
            arrays.host, likes, is_single, has_effects, identity, self.body, structure, leaves, shared
        )
        kernel, tick = RegisteredKernel(name, invocation, False), Tick()
        call = ExternalCall(kernel, [*operands, tick], len(operands), [*likes, ((), BOOL)], has_effects)
        *results, never = call.results()
        # Checks are always computed, so the body runs even if no result is used. A rule runs only for what it gives.
        if has_effects:
            trace.checks.append(context.Check(never, tick, _never_fails))
        lacking = functools.partial(_refuse_derivative, name)
        derived: list[Node] = [Derived(result, operands, Rule(lacking, lacking)) for result in results]
        return traced.boxed(derived[0] if is_single else tuple(derived) or None)


def _refuse_derivative(name: str, *_: Any) -> NoReturn:
    raise TypeError(
        f"{name}: an external function has no derivative until it is given one; "
        f"define it with @{name}.jvp or @{name}.vjp, or wrap the arguments in ow.stop_gradient"
    )


@outside_graphs
def external(*misused: Any, result: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Op]:
    """Makes an op of a function that needs real arrays, such as one of SciPy's. Its body runs on every call.

    `result` is given the arguments as traced values, and returns `(shape, dtype)`, or a tuple of those.
    """
    if misused or not callable(result):
        raise TypeError("external: say what it returns, as in @ow.external(result=lambda x: (x.shape, x.dtype))")

    def decorate(body: Callable[..., Any]) -> Op:
        if not callable(body):
            raise TypeError(f"external: it decorates a function, but got {type(body).__name__}")
        return fused(_Caller(body, result), None)

    return decorate
