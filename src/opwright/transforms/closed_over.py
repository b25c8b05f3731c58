"""NumPy's arrays that a function closes over.

The function is first traced with a traced value in place of each, so that its plan reads their elements on every call,
as it reads an argument's. If that fails, as `if data[0] > 0` does, it is traced with the real arrays, and its plan
holds only while their contents do. An array that even a copy of the function reaches, as by way of a class, is always
treated in that second way.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from opwright import dtypes
from opwright.dispatch import concrete
from opwright.dispatch.entry import is_immutable
from opwright.frontend.calling import enter_dialect
from opwright.frontend.escapes import Snapshot, new_items
from opwright.frontend.noticing import noticing_output
from opwright.frontend.reach import Reach
from opwright.interop.host import Host
from opwright.interop.numpy import NUMPY
from opwright.ir import context, trees
from opwright.ir.kinds import Input
from opwright.ir.node import walk
from opwright.ir.refusals import TraceError, is_users, refuse
from opwright.ir.shapes import MAX_RANK
from opwright.ir.traced import Variable
from opwright.transforms.captures import Captures
from opwright.transforms.record import strongly

if TYPE_CHECKING:
    from opwright.transforms.substitution import Substitution

_Result = TypeVar("_Result")
_Function = Callable[..., Any]

_current: ContextVar[Closure | None] = ContextVar("closure", default=None)


class _NeedsValues(Exception):
    """The function has failed on traced values, and all that it did has been undone. The cause is its error."""


def may_be_read(out: Any, captures: Captures) -> bool:
    """Whether `out` may share memory with one of the arrays. A call's key says that only of its operands."""
    return issubclass(type(out), np.ndarray) and any(np.may_share_memory(out, each) for each in captures.arrays)


def traced(owner: Hashable, function: _Function, apply: Callable[[_Function], _Result]) -> _Result:
    """`apply(function)`, unless this is the outermost function of an attempt that a `Closure` of `owner` is making."""
    closure = _current.get()
    if closure is None or closure.owner is not owner or concrete.current.get().effects:
        return apply(strongly(function))
    return closure.traced(apply)


class Closure:
    """For one call that has no plan, of a function whose `captures` are fixed."""

    def __init__(self, owner: Hashable, sources: Sequence[_Function], captures: Captures, is_private: bool) -> None:
        """`sources` are the function and its rules. If it `is_private`, its writes must not reach the arrays."""
        self.owner, self._function, self._rules = owner, strongly(sources[0]), sources[1:]
        self._captures, self._is_private, self._is_kept = captures, is_private, False
        self._replaced: Sequence[Any] = ()  # in the present attempt
        self.has_traced = False  # it does not if an earlier plan serves the call

    def attempted(self, attempt: Callable[[], _Result], host: Host, is_kept: bool) -> _Result:
        """`attempt` makes a new trace, which leads to `traced`. Only NumPy's host can read the arrays in place."""
        token, first = _current.set(self), None
        self._is_kept = is_kept
        try:
            if host is NUMPY and not self._captures.uses_torch and (replaceable := self._replaceable()):
                self._replaced = replaceable
                try:
                    return attempt()
                except _NeedsValues as failure:
                    first, self._replaced = failure.__cause__, ()
            try:
                return attempt()
            except TraceError as error:
                if first and _progress(first) > _progress(error):  # real arrays are no way round that one
                    raise first from None
                if first and str(first) != str(error):
                    error.add_note(f"With traced values for the arrays that it closes over, it fails too: {first}")
                raise
        finally:
            _current.reset(token)

    @property
    def has_real_arrays(self) -> bool:
        """Whether the latest attempt had any."""
        return len(self._replaced) < len(self._captures.arrays)

    def _substitution(self, values: Mapping[int, Any]) -> Substitution:
        from opwright.transforms.substitution import Substitution  # a function without arrays starts sooner without it

        return Substitution(self._function, self._captures, values)

    def _replaceable(self) -> list[Any]:
        """The arrays that a copy of the function no longer reaches, not even by way of another view of them."""
        captures = self._captures
        if captures.may_test_identity and Reach(self._function).tests_identity:
            return []  # an argument may be one of them, which `identity.py` can tell only of the real ones
        if captures.replaceable is None:
            arrays = [each for each in captures.arrays if each.dtype.name in dtypes.BY_NAME and each.ndim <= MAX_RANK]
            copy = self._substitution(dict.fromkeys(map(id, arrays))).function
            rest = Captures(copy, *self._rules)
            is_apart = [rest.is_fixed and not _overlaps(each, rest.arrays) for each in arrays]
            captures.replaceable = [each for each, is_free in zip(arrays, is_apart, strict=True) if is_free]
        return captures.replaceable

    def traced(self, apply: Callable[[_Function], _Result]) -> _Result:
        trace, replaced = context.current(), set(map(id, self._replaced))
        self.has_traced = True
        real = [each for each in self._captures.arrays if id(each) not in replaced]
        if real and self._is_kept and not self._captures.watch_contents(real):
            trace.is_repeatable = False
        result = self._on_traced_values(apply, real) if replaced else apply(self._function)
        if trace.writes and concrete.current.get().host is NUMPY:
            for array in real:  # a plan that writes tests all its inputs for overlap
                concrete.current.get().hold(array)
        return result

    def _on_traced_values(self, apply: Callable[[_Function], _Result], real: Sequence[Any]) -> _Result:
        speakers = self._captures.speakers
        values = {id(each): _stand_in(each, self._is_private) for each in self._replaced}
        substitution = self._substitution(values)
        changes = _Changes(self._captures, substitution, real)
        try:
            with noticing_output(speakers, refuses=True) if speakers else contextlib.nullcontext():
                result = apply(substitution.function)
            _require_sound(result)
            _require_scratch([value.variable for value in values.values() if value.variable.is_private])
            changes.commit()
        except Exception as error:
            changes.undo()
            raise _NeedsValues from error
        return result


def _progress(error: BaseException) -> list[int]:
    """The user's lines on the way to an error, outermost first."""
    return [line for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]


def _overlaps(array: Any, others: Sequence[Any]) -> bool:
    return any(other is array or np.may_share_memory(array, other) for other in others)


def _stand_in(array: Any, is_private: bool) -> Any:
    enter_dialect()
    variable = Variable(concrete.current.get().hold(array), None, is_argument=True)
    value = context.current().box(variable)
    if array.flags.writeable:
        variable.is_lent, variable.is_private = not is_private, is_private
    return value


def _require_scratch(private: Sequence[Variable]) -> None:
    """A transform drops its writes. If none owes anything to the arguments, as a count does not, NumPy makes them."""
    held = concrete.current.get().held
    values = [before for root, before in context.current().written if root in private]
    if values and all(node in held for node in walk(values) if isinstance(node, Input)):
        refuse("Keeping a count in an array, under a transform,", "keep it in a Python number")


def _require_sound(result: Any) -> None:
    """Refuses what real arrays would have done otherwise. A function in the result would go on using the copies."""
    trace = context.current()
    if any(map(callable, trees.flatten(result)[0])):
        refuse("Returning a function", "return arrays")
    if trace.has_placeholder_text:
        refuse("The text of a traced value", "return the value, and format it outside")
    arrays = {position: each for position, each in enumerate(trace.operands) if type(each) is np.ndarray}
    first = len(trace.operands) - len(trace.captured)
    written = {before.position for _, before in trace.written if isinstance(before, Input)}
    for position in written.union(trace.writes).intersection(arrays):
        others = [each for at, each in arrays.items() if at != position and max(at, position) >= first]
        if any(np.shares_memory(arrays[position], other) for other in others):
            refuse("Writing to an array that the function also has by another name", "use one name, or pass a copy")


class _Changes:
    """What a function does to the user's objects in an attempt, such as counting its calls, must be done only once."""

    def __init__(self, captures: Captures, substitution: Substitution, real: Sequence[Any]) -> None:
        self._substitution, holders, self._arrays = substitution, [(each, "") for each in substitution.holders], []
        if captures.has_stores or captures.has_containers or real:
            reach = Reach(substitution.function)
            holders += reach.holders if captures.has_stores or reach.runs_other_code else ()
            self._arrays = [(each, each.copy()) for each in real if each.flags.writeable and reach.may_write(each)]
        self._snapshot = Snapshot(holders)

    def commit(self) -> None:
        """Only plain values may be stored, since anything else might refer to the copies."""
        changes = self._snapshot.changes()
        stored = [item for holder, _, before in changes for item in new_items(holder, before)]
        if not all(map(is_immutable, stored)):
            refuse("Keeping an object that outlives the call", "return it, and store it outside the function")
        for holder, _, _ in changes:
            self._substitution.write_back(holder)

    def undo(self) -> None:
        self._snapshot.restore()
        for array, before in self._arrays:
            array[...] = before
