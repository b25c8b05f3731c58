"""For each kind of op, random operands and attributes of a given size, type and layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright import dtypes
from opwright.bench import indexing
from opwright.bench.case import Random, between, one_of, weighted
from opwright.bench.elementwise import SPANS
from opwright.bench.operands import TYPES, Operand, Span, shape_of, spelled
from opwright.bench.special import RANGES
from opwright.ops.define import ELEMENTWISE
from opwright.ops.reduction import REDUCTIONS

_SIGNED, _POSITIVE, _UNIT = (-4, 4), (1, 9), (0, 1)
_SPANS: dict[str, Sequence[Any]] = dict.fromkeys(("floor_divide", "remainder", "fmod"), ((-100, 100), _POSITIVE))
_SPANS |= {op: ranges[:1] for op, ranges in RANGES.items()} | {"betaln": [(1, 10)] * 2, "log10": [_POSITIVE]}
_SPANS["xlogy"] = [_POSITIVE] * 2
_MOST_SELECTED = 1 << 24  # elements; each may give a row of int64


class Draw(NamedTuple):
    """What all families have in common."""

    random: Random
    op: str
    size: int
    dtype: str
    values: str
    layout: str

    def operand(self, shape: Sequence[int], span: Any = _SIGNED, **changes: Any) -> Operand:
        return Operand(tuple(shape), self.dtype, span, self.values, self.layout)._replace(**changes)

    def shape(self, least_rank: int = 1) -> tuple[int, ...]:
        return shape_of(self.random, self.size, 2 if self.layout in ("transposed", "broadcast") else least_rank)


class Work(NamedTuple):
    operands: Sequence[Any]  # see `operands.made`
    attributes: tuple[Any, ...] = ()
    details: str = ""


def _elementwise(draw: Draw) -> Work:
    random, op, shape = draw.random, draw.op, draw.shape()
    if op == "astype":
        others = {name: weight for name, weight in TYPES.items() if name != draw.dtype and "complex" not in name}
        target = "complex128" if draw.dtype == "complex64" else "complex64" if "complex" in draw.dtype else None
        return Work([draw.operand(shape, (0, 100))], (target or weighted(random, others),))
    spans = _SPANS.get(op) or SPANS.get(op) or [_SIGNED] * (ELEMENTWISE[op].arity if op in ELEMENTWISE else 1)
    if op == "pow" and not dtypes.BY_NAME[draw.dtype].is_inexact:
        spans = [_POSITIVE, (0, 3)]
    operands: list[Any] = [draw.operand(shape, span or _UNIT, dtype=draw.dtype if span else "bool") for span in spans]
    if len(operands) == 1:
        return Work([*operands, 1, 3]) if op == "clip" else Work(operands, (3,) if op == "full_like" else ())
    companion = weighted(random, {"alike": 4, "packed": 1, "smaller": 3, "number": draw.dtype != "bool"})
    kept = [random.random() < 0.5 for _ in shape]
    smaller = tuple(n if keeps else 1 for n, keeps in zip(shape, kept, strict=True))
    other = {"alike": operands[-1], "number": 3}.get(companion, operands[-1]._replace(layout="packed"))
    operands[-1] = other._replace(shape=smaller) if companion == "smaller" else other
    return Work(operands, (), {"alike": "", "smaller": f"with {spelled(smaller)}"}.get(companion, f"with {companion}"))


def _reduction(draw: Draw) -> Work:
    random, op, shape = draw.random, draw.op, draw.shape()
    axis: Any = int(random.integers(len(shape)))
    if random.random() < 0.2:
        axis = None
    elif len(shape) > 2 and random.random() < 0.4 and not op.startswith("arg"):
        axis = tuple(sorted(random.choice(len(shape), random.integers(2, len(shape)), False).tolist()))
    span: Span
    span, values = (-100, 100) if op.startswith("arg") else _SIGNED, draw.values
    if op == "prod":  # near enough to 1 that neither the result nor its error runs away
        count = np.prod(shape if axis is None else np.take(shape, axis))
        span, values = (0.98, 1.02), "ones" if count > 2000 or "complex" in draw.dtype else values
    elif op in ("any", "all"):
        values = one_of(random, ["usual", "zeros" if op == "any" else "ones"])
    return Work([draw.operand(shape, span, values=values)], (axis,), values * (values != draw.values))


def _indexing(draw: Draw) -> Work:
    """The draw's shape is that of what is gathered or scattered."""
    random, op, moved = draw.random, draw.op, draw.shape()
    axis = 0 if "_nd" in op or random.random() < 0.5 else int(random.integers(len(moved)))
    slots = max(moved[axis] // between(random, 1, 30), 2)
    extents = [slots]
    if "_nd" in op and random.random() < 0.5:
        extents = [-(-slots // (columns := between(random, 2, 50))), columns]
    pattern, kind = one_of(random, indexing.PATTERNS), weighted(random, {"int64": 4, "int32": 1})

    def index(values: Random) -> Any:
        flat = indexing.indices(values, slots, math.prod(moved) if "along" in op else moved[axis], pattern)
        found = np.stack(np.unravel_index(flat, extents), -1) if "_nd" in op else flat
        return (found.reshape(moved) if "along" in op else found).astype(kind)

    x, updates = draw.operand((*moved[:axis], *extents, *moved[axis + 1 :])), draw.operand(moved)
    details = f"{spelled(moved)} by {pattern} {kind} indices"
    if op == "scatter_nd":
        return Work([index, updates], (x.shape,), details)
    return Work([x, index, updates] if "scatter" in op else [x, index], () if "_nd" in op else (axis,), details)


def _selection(draw: Draw) -> Work:
    values = one_of(draw.random, ["sparse", "usual"])
    return Work([draw.operand(draw._replace(size=min(draw.size, _MOST_SELECTED)).shape(), values=values)], (), values)


def _slicing(draw: Draw) -> Work:
    shape = draw.shape()
    axis = int(draw.random.integers(len(shape)))
    lists = [axis], [shape[axis] // 4], [shape[axis]], [2]
    return Work([draw.operand(shape)], tuple(map(tuple, lists[: 3 if draw.op == "slice" else 4])))


def _creation(draw: Draw) -> Work:
    random, op = draw.random, draw.op
    if op == "full":
        return Work([], (draw.shape(), 1, draw.dtype))
    if op == "pad":
        shape = draw.shape()
        widths = tuple((int(random.integers(min(n, 3) + 1)), int(random.integers(min(n, 3)))) for n in shape)
        return Work([draw.operand(shape)], (widths,))
    count = one_of(random, [2, 2, 3, 4, 8])
    shape = draw._replace(size=-(-draw.size // count)).shape()
    axis = int(random.integers(len(shape) + (op == "stack")))
    return Work([draw.operand(shape)] * count, (axis,), f"{count} arrays")


def _product(draw: Draw) -> Work:
    m, k, n = (between(draw.random, 1, round(draw.size ** (1 / 2.5)) * 4) for _ in range(3))
    return Work([draw.operand((m, k), _UNIT), draw.operand((k, n), _UNIT)], (), f"by {k} x {n}")


class Family(NamedTuple):
    group: str
    work: Callable[[Draw], Work]
    ops: tuple[str, ...]


_MOVING = ("take", "take_along_axis", "gather_nd", "scatter_nd_add", "scatter_nd", "scatter sum", "scatter max")
# With their shares of the cases
FAMILIES = {
    Family("elementwise", _elementwise, (*ELEMENTWISE, "astype")): 44,
    Family("reductions", _reduction, (*REDUCTIONS, "argmax", "argmin")): 24,
    Family("gathers, scatters and nonzero", _indexing, _MOVING): 11,
    Family("gathers, scatters and nonzero", _selection, ("nonzero", "argwhere")): 2,
    Family("fills and joins", _elementwise, ("full_like", "zeros_like", "ones_like")): 2,
    Family("fills and joins", _creation, ("full", "concatenate", "stack", "pad")): 5,
    Family("views", _slicing, ("slice", "strided_slice")): 1,
    Family("matrix products", _product, ("matmul",)): 1,
}
