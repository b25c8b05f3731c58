"""Lists of arrays that Python keeps for a plan, since a loop without a length has no stacks.

A graph knows a log by a number, which it stores and passes on like any other value. A log lasts until the call that
began it returns, unless that call hands its logs over to a pullback.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.dtypes import INT32, DType
from opwright.ir import shapes
from opwright.ir.external import RegisteredKernel
from opwright.ir.kinds.external import ExternalCall
from opwright.ir.node import Node, Shape

_EMPTY = 0  # the number of a log that has not been begun


class _Log(list[Any]):
    """Unlike a plain list, it can be referred to weakly."""


_serials = itertools.count()
_logs: weakref.WeakValueDictionary[int, _Log] = weakref.WeakValueDictionary()
_begun: ContextVar[list[_Log] | None] = ContextVar("begun", default=None)  # by the call that is running
_handed_over: dict[int, list[_Log]] = {}


def _new_number() -> int:
    return next(_serials) % INT32.largest + 1


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Round a plan that uses logs. That of a loop's step leaves them to the plan round it."""
    if _begun.get() is not None:
        yield
        return
    begun: list[_Log] = []
    token = _begun.set(begun)
    try:
        yield
    except BaseException:
        for number in [number for number, logs in list(_handed_over.items()) if logs is begun]:
            del _handed_over[number]
        raise
    finally:
        _begun.reset(token)


def _current() -> list[_Log]:
    begun = _begun.get()
    assert begun is not None
    return begun


def _found(number: int) -> _Log:
    if (log := _logs.get(number)) is None:
        raise TypeError(
            "while_loop: its gradient needs what an external function returned in each step, which cannot be kept "
            "on Dask or for torch.compile's backward pass; use ow.fori_loop or ow.scan with a fixed number of steps"
        )
    return log


def _append(given: Any, value: Any) -> list[Any]:
    if (number := int(given)) == _EMPTY:
        _current().append(log := _Log())
        _logs[number := _new_number()] = log
    _found(number).append(copy.deepcopy(value))
    return [np.array(number, np.int32)]


@dataclass(frozen=True)
class _Read:
    shape: Shape
    dtype: DType

    def __call__(self, number: Any, position: Any) -> list[Any]:
        """Under vmap, an example that has finished goes on with positions that are out of range."""
        if int(number) == _EMPTY:
            return [np.zeros(self.shape, self.dtype.numpy)]
        log = _found(int(number))
        return [copy.deepcopy(log[min(max(int(position), 0), len(log) - 1)])]


def _hand_over() -> list[Any]:
    _handed_over[number := _new_number()] = _current()
    return [np.array(number, np.int32)]


def _call(function: Any, args: list[Node], like: tuple[Shape, DType] = ((), INT32)) -> Node:
    return ExternalCall(RegisteredKernel("log", function, False), args, len(args), [like], False).results()[0]


def empty() -> Node:
    return shapes.constant(_EMPTY, INT32)


def appended(log: Node, value: Node) -> Node:
    """The log with one more item. Nothing else may be appended to the one that it is given."""
    return _call(_append, [log, value])


def item(log: Node, position: Node, like: Node) -> Node:
    return _call(_Read(like.shape, like.dtype), [log, position], (like.shape, like.dtype))


def receipt() -> Node:
    """A number that must be given to `collected` once the plan has run."""
    return _call(_hand_over, [])


def collected(number: Any) -> object:
    """What keeps the logs of a call alive."""
    return _handed_over.pop(int(number))


def is_begun_by(call: ExternalCall) -> bool:
    return getattr(call.function, "function", None) in (_append, _hand_over)
