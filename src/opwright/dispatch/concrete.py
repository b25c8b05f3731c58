"""The real arrays that a function uses while it is traced. Its plan runs later, and must see them as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opwright import dtypes, interop
from opwright.interop.host import Host
from opwright.interop.numpy import NUMPY
from opwright.ir import context
from opwright.ir.node import Node
from opwright.ir.refusals import refuse

SMALL_BYTES = 1 << 18  # copying this much takes about a hundredth of the time of a trace
_CHANGED = "Changing a tensor in place after it has been used", "change a copy, made with .clone()"


class Effects(Protocol):
    """What is known of a user's function before it runs."""

    def may_write(self, array: Any) -> bool: ...

    def may_write_by_name(self, array: Any) -> bool:
        """Whether it may write to an array that it was given, by way of one that it closes over."""

    def refusal(self, what: str, instead: str) -> Exception: ...


class _Use(NamedTuple):
    original: Any  # keeping it alive keeps its key valid
    copy: Any  # None if the plan reads the original
    version: int | None
    node: Node


def _span(array: Any) -> Any:
    """The memory behind an array whose elements overlap, as those of a broadcast one do. Any other is itself."""
    if array.flags.forc or not array.size or any(step < 0 or step % array.itemsize for step in array.strides):
        return array
    last = sum(step * (extent - 1) for step, extent in zip(array.strides, array.shape, strict=True)) // array.itemsize
    return as_strided(array, (last + 1,), (array.itemsize,)) if last + 1 < array.size else array


def _copied(array: Any) -> Any:
    span = _span(array)
    return array.copy("K") if span is array else as_strided(span.copy(), array.shape, array.strides)


def _is_equal(a: Any, b: Any) -> bool:
    """In every bit, so that NaN equals itself and -0.0 does not equal 0.0."""
    if a.strides == b.strides and a.shape == b.shape:
        return bool(a.dtype == b.dtype and _span(a).tobytes() == _span(b).tobytes())
    return bool((a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes()))


def are_equal(host: Host, a: Any, b: Any) -> bool:
    """False too if that cannot be told."""
    return host.library.has_values and (a is b or _is_equal(host.to_numpy(a), host.to_numpy(b)))


class Concrete:
    """`add` makes an array one more input, and gives it as the host has it, with its node."""

    def __init__(self, op: str, host: Host, add: Callable[[Any], tuple[Any, Node]]) -> None:
        self.op, self.host, self._add = op, host, add
        self._uses: dict[Hashable, _Use] = {}
        self.held: list[Node] = []
        self.effects: Effects | None = None  # while a user's function runs

    def capture(self, thing: Any) -> Node:
        if id(thing) in context.current().stand_ins:
            return context.current().stand_ins[id(thing)]
        if not self._is_foreign(thing):
            return self._capture_numpy(thing)
        if self.host is NUMPY:  # the result would be of the wrong kind, and without its gradient
            refuse(f"A {type(thing).__name__} in a call on NumPy's arrays or on numbers", "pass one as an argument")
        use, version = self._uses.get(id(thing)), self.host.library.version(thing)
        if use and use.copy is None and use.version != version:
            refuse(*_CHANGED)
        if use and (use.copy is None or (version is not None and version == use.version and self._holds(use))):
            return use.node
        return self._use(id(thing), thing, self._foreign_copy(thing, version), version)

    def hold(self, array: Any) -> Node:
        """An input that is the array itself, whose elements the plan reads anew on each call."""
        self.held.append(node := self._use(object(), array, None))
        return node

    def _is_foreign(self, thing: Any) -> bool:
        return type(thing) is not np.ndarray and interop.host_of(self.op, [thing]) is not NUMPY

    def _may_write(self, array: Any) -> bool:
        return self.effects is not None and self.effects.may_write(array)

    def _capture_numpy(self, thing: Any) -> Node:
        array = NUMPY.adopt(self.op, thing)
        dtypes.parse(self.op, array.dtype)  # which refuses what holds no numbers
        # A view such as `w.T` is a new object each time, so an array is known by its memory.
        key = (array.ctypes.data, array.shape, array.strides, array.dtype) if array is thing else id(thing)
        use = self._uses.get(key)
        if use and (use.copy is None or _is_equal(array, use.copy)):
            return use.node
        if array is not thing and array.base is None and isinstance(thing, list | tuple):
            return self._use(key, thing, array)
        is_safe = array.nbytes > SMALL_BYTES and not self._may_write(array)
        return self._use(key, thing, None if is_safe else _copied(array))

    def _use(self, key: Hashable, original: Any, copy: Any, version: int | None = None) -> Node:
        array, node = self._add(original if copy is None else copy)
        context.current().captured.append(array)
        self._uses[key] = _Use(original, copy, version, node)
        return node

    def _holds(self, use: _Use) -> bool:
        """A write by way of `.data` or `.numpy()` is not counted, so compare the values where that is cheap."""
        return self.host.device.backend != "cpu" or are_equal(self.host, use.original, use.copy)

    def _foreign_copy(self, thing: Any, version: int | None) -> Any:
        host, library = self.host, self.host.library
        if not (library.is_mutable and library.has_values):
            return None
        array = host.adopt(self.op, thing)
        if host.requires_gradient(array) or host.needs_gradient(array):  # autograd must see the original
            return None
        if version is not None:
            return library.copy(array) if host.describe(self.op, array).nbytes <= SMALL_BYTES else None
        return library.copy(array) if self._may_write(array) else None

    @contextlib.contextmanager
    def running(self, effects: Effects, operands: Sequence[Any]) -> Iterator[None]:
        """Refuses what a user's function changes that was not copied."""
        versions = [(operand, self.host.library.version(operand)) for operand in operands]
        copies = [(x, _copied(x)) for x in operands if type(x) is np.ndarray and effects.may_write_by_name(x)]
        self.effects = effects
        try:
            yield
        finally:
            self.effects = None
        for use in self._uses.values():
            if use.copy is None and use.version is not None and use.version != self.host.library.version(use.original):
                raise effects.refusal(*_CHANGED)
        is_counted = any(
            version is not None and version != self.host.library.version(operand) for operand, version in versions
        )
        if is_counted or not all(_is_equal(*pair) for pair in copies):
            raise effects.refusal("Changing an argument by way of another name", "pass a copy of it")


current: ContextVar[Concrete] = ContextVar("concrete")
