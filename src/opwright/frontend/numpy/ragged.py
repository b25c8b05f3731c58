"""Slices whose length changes between the steps of a rolled loop, such as `a[i, :j]`.

Each is padded to what all the steps together cover, and has a mask for its own part. Elementwise functions, products,
sums and assignments work on that. Anything else gets the plain slice of the present step, with a guard on its length.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright.dtypes import BOOL
from opwright.frontend.numpy.arrays import TracedNdarray
from opwright.frontend.rolling.values import formula_of, is_number, varies
from opwright.ir import numbers, shapes
from opwright.ir.formulas import level_of
from opwright.ir.node import OPS, Node
from opwright.ir.traced import Variable, strong
from opwright.ops import masked, rearranging

_PRODUCTS = (np.matmul, np.dot, np.ndarray.dot)
_REDUCTIONS = {getattr(home, name): name for name in ("sum", "mean", "max", "min") for home in (np, np.ndarray)}
_WHOLE = slice(None)


class Span(NamedTuple):
    """The part of a padded axis that a step has. Each end is an integer, which may be traced."""

    start: Any
    stop: Any


Spans = Mapping[int, Span]  # by axis, counted from the end


def _key(parts: Mapping[int, slice], ndim: int) -> tuple[slice, ...]:
    return tuple([parts.get(axis, _WHOLE) for axis in range(-ndim, 0)])


def _mask(spans: Spans, shape: tuple[int, ...]) -> Node:
    tests = []
    for axis, (start, stop) in spans.items():
        position = shapes.iota(shape, len(shape) + axis)
        tests += [position >= strong(start)] if varies(start) or start > 0 else []
        tests += [position < strong(stop)] if varies(stop) or stop < shape[axis] else []
    return functools.reduce(operator.and_, tests) if tests else shapes.constant(True, BOOL)


def _plain(node: Node) -> TracedNdarray:
    return TracedNdarray(Variable(node), np.ndarray)


class Ragged(TracedNdarray):
    __slots__ = ("_variable", "padded", "spans")
    is_ragged = True

    def __init__(self, padded: Any, spans: Spans) -> None:
        self.padded, self.spans, self._passes_for = padded, spans, np.ndarray
        self._variable: Variable | None = None

    @property
    def variable(self) -> Variable:  # type: ignore[override]
        if self._variable is None:
            key = _key({axis: slice(*span) for axis, span in self.spans.items()}, self.ndim)
            self._variable = Variable(rearranging.subscript(self.padded.node, key), self.padded.variable)
        return self._variable

    @property
    def ndim(self) -> int:
        return int(self.padded.ndim)

    @property
    def dtype(self) -> Any:
        return self.padded.dtype


def _changes_length(item: Any) -> bool:
    """Two ends that follow the same counter are taken for a window, which needs no mask."""
    if type(item) is not slice or item.step is not None:
        return False
    start, stop = (level_of(formula_of(end)) if varies(end) else None for end in (item.start, item.stop))
    return start is not stop


def _padded(part: slice, extent: int) -> tuple[slice, Span] | None:
    if any(varies(end) and numbers.bounds_of(end.node)[0] < 0 and end < 0 for end in (part.start, part.stop)):
        return None
    fixed = slice(*[None if varies(end) else end for end in (part.start, part.stop)]).indices(extent)
    start: Any
    stop: Any
    start, stop = (end if varies(end) else other for end, other in zip((part.start, part.stop), fixed, strict=False))
    low = max(numbers.bounds_of(start.node)[0], 0) if varies(start) else start
    high = min(numbers.bounds_of(stop.node)[1], extent) if varies(stop) else stop
    if low >= high or (low and varies(stop) and stop < low):
        return None
    return slice(low, high), Span(start - low, stop - low) if low else Span(start, stop)


def sliced(x: TracedNdarray, items: Sequence[Any]) -> Ragged | None:
    """`x[items]`, if that is such a slice."""
    is_basic = all(type(item) in (slice, int) or varies(item) for item in items)
    if not is_basic or not any(map(_changes_length, items)) or len(items) > x.ndim:
        return None
    key, spans, axis = list(items), {}, sum([type(item) is not slice for item in items]) - x.ndim
    for position, item in enumerate(items):
        if _changes_length(item):
            if (found := _padded(item, x.shape[position])) is None:
                return None
            key[position], spans[axis] = found
        axis += type(item) is slice
    return Ragged(x[tuple(key)], spans)


def _are_equal(a: Span, b: Span) -> bool:
    return all(first is second or first == second for first, second in zip(a, b, strict=True))


def _common(along: Sequence[tuple[Any, int]]) -> tuple[Span, int] | None:
    """The one span that some operands have, each along its axis, and an extent that they can all be cut to."""
    if not all(type(x) is Ragged and axis in x.spans for x, axis in along):
        return None
    spans, extents = [x.spans[axis] for x, axis in along], [x.padded.shape[axis] for x, axis in along]
    is_common = all(_are_equal(spans[0], span) for span in spans[1:])
    return (spans[0], min(extents)) if is_common and (len(set(extents)) == 1 or spans[0].stop <= min(extents)) else None


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(x.padded.shape if type(x) is Ragged else () if is_number(x) else np.shape(x))


def _cut(x: Any, extents: Mapping[int, int]) -> Any:
    if type(x) is not Ragged:
        return x
    parts = {axis: slice(n) for axis, n in extents.items() if axis in x.spans and n < x.padded.shape[axis]}
    return x.padded[_key(parts, x.ndim)] if parts else x.padded


def _aligned(operands: Sequence[Any]) -> tuple[list[Any], Spans] | None:
    """Plain arrays that broadcast together as the operands do, with the spans of the result."""
    spans, extents = {}, {}
    for axis in {axis for x in operands if type(x) is Ragged for axis in x.spans}:
        long = [x for x in operands if (type(x) is Ragged and axis in x.spans) or _shape(x)[axis:][:1] != (1,)]
        if (found := _common([(x, axis) for x in long if len(_shape(x)) >= -axis])) is None:
            return None
        spans[axis], extents[axis] = found
    return [_cut(x, extents) for x in operands], spans


def _store(target: Any, new: Any, spans: Spans) -> None:
    old = target.node
    target.variable.assign(OPS["where"](_mask(spans, old.shape), new.node, old))


def assigned(target: Ragged, value: Any) -> bool:
    found = _aligned([target, value])
    if not found or found[1].keys() != target.spans.keys() or len(_shape(value)) > target.ndim:
        return False
    (padded, given), spans = found
    new = padded.copy()
    new[...] = given
    _store(padded, new, spans)
    return True


def _elementwise(ufunc: np.ufunc, args: Sequence[Any], outs: Sequence[Any]) -> Any:
    found = _aligned([*args, *outs])
    if not found or any(type(out) is not Ragged or out.spans.keys() != found[1].keys() for out in outs):
        return NotImplemented
    operands, spans = found
    with masked.checking_only(_mask(spans, np.broadcast_shapes(*map(_shape, operands)))):
        result = ufunc(*operands[: len(args)], **({"out": operands[-1].copy()} if outs else {}))
    if not outs:
        return Ragged(result, spans)
    _store(operands[-1], result, spans)
    return outs[0]


def _product(a: Any, b: Any) -> Any:
    """Both operands are 0 outside the span, since either may be infinite there."""
    ranks = len(_shape(a)), len(_shape(b))
    if not {*ranks} <= {1, 2}:
        return NotImplemented
    operands, inner = [a, b], [(a, -1), (b, -ranks[1])]
    if any(type(x) is Ragged and axis in x.spans for x, axis in inner):
        if (found := _common(inner)) is None:
            return NotImplemented
        operands = [Ragged(_cut(x, {axis: found[1]}), x.spans) for x, axis in inner]
    outer = {-ranks[1]: a.spans[-2]} if type(a) is Ragged and -2 in a.spans else {}
    outer |= {-1: b.spans[-1]} if type(b) is Ragged and -1 in b.spans and ranks[1] == 2 else {}
    plain: list[Any] = [_zeroed(x) if type(x) is Ragged else x for x in operands]
    result = np.matmul(*plain)
    return Ragged(result, outer) if outer else result


def _zeroed(x: Ragged) -> TracedNdarray:
    node = x.padded.node
    return _plain(OPS["where"](_mask(x.spans, node.shape), node, shapes.constant(0, node.dtype)))


def _reduced(name: str, x: Ragged) -> Any:
    node = x.padded.node
    if name == "sum":
        return _zeroed(x).sum()
    if not node.dtype.is_float or node.dtype.is_half:
        return NotImplemented
    return _plain(masked.reduced(name, node, _mask(x.spans, node.shape), range(node.ndim), False))[()]


def call(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """One of NumPy's functions or ufuncs on some such slices. NotImplemented leaves it to the plain ones."""
    if any(getattr(type(x), "is_selection", False) or isinstance(x, list | tuple) for x in args):
        return NotImplemented
    if function in _PRODUCTS and len(args) == 2 and not options:
        return _product(*args)
    if function in _REDUCTIONS and len(args) == 1 and not options:
        return _reduced(_REDUCTIONS[function], args[0])
    is_elementwise = isinstance(function, np.ufunc) and not function.signature and function.nout == 1
    if is_elementwise and options.keys() <= {"out"}:
        return _elementwise(function, args, options.get("out", ()))
    return NotImplemented
