"""Random cases from everything that exists: any op, gradient, type, size, axes, layout, values and interface."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright import dtypes
from opwright.bench import indexing
from opwright.bench.case import Case, Function, Random, Spellings, between, new_seed, one_of, weighted
from opwright.bench.elementwise import SPANS
from opwright.bench.operands import LAYOUTS, Operand, Span, shape_of, spelled
from opwright.bench.spellings import spellings
from opwright.graph.node import OPS
from opwright.ops.define import ELEMENTWISE
from opwright.ops.reduction import REDUCTIONS
from opwright.registry import kernel_names, supported_types

MOST_ELEMENTS = 1 << 26
_MOST_BYTES = 1 << 28  # of an operand; the peers and the check hold a dozen such

_TYPES = {"float32": 16, "float64": 8, "float16": 3, "bfloat16": 3, "complex64": 1, "complex128": 1, "bool": 1}
_TYPES |= {"int32": 2, "int64": 2, "uint8": 1} | dict.fromkeys(("int8", "int16", "uint16", "uint32", "uint64"), 0.3)  # type: ignore[arg-type]
_INTERFACES = {"NumPy": 6, "PyTorch": 3, "out=": 2, "@ow.op": 2, "ow.grad": 1, "by name": 1}
_GRADIENT_CHANCE = {"out=": 0, "ow.grad": 1, "by name": 0.7}

_SIGNED, _POSITIVE, _UNIT = (-4, 4), (1, 9), (0, 1)
_SPANS = {"floor_divide": [(-100, 100), _POSITIVE], "remainder": [(-100, 100), _POSITIVE], "xlogy": [_POSITIVE] * 2}
_EXTREMES = {
    "huge": "sin cos tan atan asinh acosh log log2 log1p sqrt rsqrt tanh norm",
    "tiny": "sin tan asin atan sinh tanh asinh atanh log log1p expm1 sqrt square multiply norm sum",
    "underflowing": "exp exp2 sigmoid silu softplus logaddexp logsumexp softmax log_softmax",
    "-inf": "exp sigmoid relu maximum logaddexp max argmax logsumexp softmax log_softmax",
}
_VIEWS = ("slice", "strided_slice", "real", "imag")


class _Draw(NamedTuple):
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


class _Work(NamedTuple):
    operands: Sequence[Any]  # `Operand`s, functions of a random generator, and numbers
    attributes: tuple[Any, ...] = ()
    details: str = ""


def _elementwise(draw: _Draw) -> _Work:
    random, op, shape = draw.random, draw.op, draw.shape()
    if op == "astype":
        others = {name: weight for name, weight in _TYPES.items() if name != draw.dtype and "complex" not in name}
        target = "complex128" if draw.dtype == "complex64" else "complex64" if "complex" in draw.dtype else None
        return _Work([draw.operand(shape, (0, 100))], (target or weighted(random, others),))
    spans = _SPANS.get(op) or SPANS.get(op) or [_SIGNED] * (ELEMENTWISE[op].arity if op in ELEMENTWISE else 1)
    if op == "pow" and not dtypes.BY_NAME[draw.dtype].is_inexact:
        spans = [_POSITIVE, (0, 3)]
    operands: list[Any] = [draw.operand(shape, span or _UNIT, dtype=draw.dtype if span else "bool") for span in spans]
    if len(operands) == 1:
        return _Work([*operands, 1, 3]) if op == "clip" else _Work(operands, (3,) * (op == "full_like"))
    companion = weighted(random, {"alike": 4, "packed": 1, "smaller": 3, "number": draw.dtype != "bool"})
    kept = [random.random() < 0.5 for _ in shape]
    smaller = tuple(n if keeps else 1 for n, keeps in zip(shape, kept, strict=True))
    other = {"alike": operands[-1], "number": 3}.get(companion, operands[-1]._replace(layout="packed"))
    operands[-1] = other._replace(shape=smaller) if companion == "smaller" else other
    return _Work(operands, (), {"alike": "", "smaller": f"with {spelled(smaller)}"}.get(companion, f"with {companion}"))


def _reduction(draw: _Draw) -> _Work:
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
    return _Work([draw.operand(shape, span, values=values)], (axis,), values * (values != draw.values))


def _indexing(draw: _Draw) -> _Work:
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
        return _Work([index, updates], (x.shape,), details)
    return _Work([x, index, *[updates] * ("scatter" in op)], () if "_nd" in op else (axis,), details)


def _selection(draw: _Draw) -> _Work:
    values = one_of(draw.random, ["sparse", "usual"])
    return _Work([draw.operand(draw._replace(size=min(draw.size, 1 << 24)).shape(), values=values)], (), values)


def _slicing(draw: _Draw) -> _Work:
    shape = draw.shape()
    axis = int(draw.random.integers(len(shape)))
    lists = [axis], [shape[axis] // 4], [shape[axis]], [2]
    return _Work([draw.operand(shape)], tuple(map(tuple, lists[: 3 if draw.op == "slice" else 4])))


def _creation(draw: _Draw) -> _Work:
    random, op = draw.random, draw.op
    if op == "full":
        return _Work([], (draw.shape(), 1, draw.dtype))
    if op == "pad":
        shape = draw.shape()
        widths = tuple((int(random.integers(min(n, 3) + 1)), int(random.integers(min(n, 3)))) for n in shape)
        return _Work([draw.operand(shape)], (widths,))
    count = one_of(random, [2, 2, 3, 4, 8])
    shape = draw._replace(size=-(-draw.size // count)).shape()
    axis = int(random.integers(len(shape) + (op == "stack")))
    return _Work([draw.operand(shape)] * count, (axis,), f"{count} arrays")


def _product(draw: _Draw) -> _Work:
    m, k, n = (between(draw.random, 1, round(draw.size ** (1 / 2.5)) * 4) for _ in range(3))
    return _Work([draw.operand((m, k), _UNIT), draw.operand((k, n), _UNIT)], (), f"by {k} x {n}")


_Family = tuple[Callable[[_Draw], _Work], Sequence[str]]
_FAMILIES: dict[str, _Family] = {
    "elementwise": (_elementwise, [*ELEMENTWISE, "astype", "astype"]),
    "reductions": (_reduction, sorted({*REDUCTIONS, "argmax", "argmin"})),
    "gathers and scatters": (
        _indexing,
        ["take", "take_along_axis", "gather_nd", "scatter_nd_add", "scatter_nd", "scatter sum", "scatter max"],
    ),
    "selection": (_selection, ["nonzero", "argwhere"]),
    "fills": (_elementwise, ["full_like", "zeros_like", "ones_like"]),
    "joins": (_creation, ["full", "concatenate", "stack", "pad"]),
    "views": (_slicing, ["slice", "strided_slice"]),
    "matrix products": (_product, ["matmul"]),
}
_SHARES = {"elementwise": 44, "reductions": 24, "gathers and scatters": 11, "selection": 2, "fills": 2, "joins": 5}
_SHARES |= {"views": 1, "matrix products": 1, "fused": 10}
_GROUPS = {"selection": "gathers and scatters", "fills": "fills and joins", "joins": "fills and joins"}


def _arguments(operands: Sequence[Any], seed: int) -> list[Any]:
    def made(position: int, operand: Any) -> Any:
        if isinstance(operand, Operand):
            return operand.made(seed + position * (operand not in operands[:position] or operand.layout == "packed"))
        return operand(np.random.default_rng(seed)) if callable(operand) else operand

    return [made(*pair) for pair in enumerate(operands)]


def _summed(spelled_op: Spellings) -> Spellings:
    def loss(spelling: Callable[[Any], Function], library: Any) -> Function:
        function = spelling(library)
        return lambda *args: function(*args).sum()

    return {peer: functools.partial(loss, spelling) for peer, spelling in spelled_op.items()}


def _interface(random: Random, op: str, work: _Work, draw: _Draw) -> tuple[str, tuple[int, ...]]:
    """And the arguments to differentiate."""
    name = op if op in OPS else "scatter_reduce"
    arrays = [i for i, x in enumerate(work.operands) if isinstance(x, Operand) and x.dtype == draw.dtype]
    has_gradient = f"{name}_grad" in kernel_names() or op in ("concatenate", "stack")
    has_gradient &= dtypes.BY_NAME[draw.dtype].is_float and not (op == "astype" and "float" not in work.attributes[0])
    barred = {
        "PyTorch": draw.layout == "reversed" or not arrays,
        "out=": op in ("nonzero", "argwhere"),
        "@ow.op": op in ("nonzero", "argwhere", "full"),
        "ow.grad": not has_gradient,
        "by name": op in ("concatenate", "stack", "scatter max"),
    }
    interface = weighted(random, {key: weight for key, weight in _INTERFACES.items() if not barred.get(key)})
    if not has_gradient or random.random() >= _GRADIENT_CHANCE.get(interface, 0.25):
        return interface, ()
    if interface == "NumPy" and op in ("concatenate", "stack", "scatter max"):
        interface = "@ow.op"  # as it is spelled here, it is a plain function, which would be traced on every call
    return interface, tuple(arrays)


def _single(random: Random, family: str, size: int, layout: str) -> Case:
    make, ops = _FAMILIES[family]
    op = one_of(random, ops)
    types = {str(dtype) for dtype in supported_types(op if op in OPS else "scatter_reduce")}
    if op in ("conj", "imag"):
        types = {"complex64", "complex128"}
    elif op == "positive":
        types -= {"bool"}  # NumPy has no reference for it
    elif op in ("scatter max", "argmax", "argmin", "max", "min"):
        types -= {"complex64", "complex128"}
    dtype = weighted(random, {name: weight for name, weight in _TYPES.items() if name in types})
    extremes = [kind for kind, names in _EXTREMES.items() if op in names.split() and "float" in dtype]
    values = one_of(random, extremes) if extremes and random.random() < 0.35 else "usual"
    draw = _Draw(random, op, min(size, _MOST_BYTES // dtypes.BY_NAME[dtype].itemsize), dtype, values, layout)
    work = make(draw)
    interface, gradient = _interface(random, op, work, draw)
    shape = next((spelled(x.shape) for x in work.operands if isinstance(x, Operand)), "")
    words = [f"{op}{' gradient' * bool(gradient)} {dtype} {shape}", *map(str, work.attributes), work.details]
    words += [layout * (layout != "packed"), values * (values != "usual"), interface]
    group = "views" if op in _VIEWS else _GROUPS.get(family, family)
    return Case(
        f"random {group}",
        ", ".join(filter(None, words)),
        functools.partial(_arguments, work.operands, new_seed(random)),
        _summed(spellings(op)) if interface == "ow.grad" else spellings(op),
        work.attributes,
        gradient,
        interface,
    )


_STEPS = ["tanh", "sigmoid", "sin", "cos", "gelu", "silu", "relu", "softplus", "square", "abs", "atan", "erf", "asinh"]
_JOINS = ("add", "multiply", "subtract", "maximum")
_ENDINGS = ["", "sum", "mean", "logsumexp", "softmax", "log_softmax", "max", "var", "norm"]


def _chain(steps: tuple[str, ...], ending: str, axis: int, peer: str, library: Any) -> Function:
    def find(op: str) -> Function:
        forms = spellings(op)
        return forms[peer](library) if peer in forms else forms["numpy"](np)  # SciPy leaves these to NumPy

    functions, last = tuple(map(find, steps)), ending and find(ending)

    def chain(x: Any, other: Any) -> Any:
        for op, function in zip(steps, functions, strict=True):
            x = function(x, other) if op in _JOINS else function(x)
        return last(x, axis) if last else x

    return chain


def _fused(random: Random, size: int, layout: str) -> Case:
    """A few steps on an array and a smaller one, and perhaps a reduction, with both gradients."""
    draw = _Draw(random, "", min(size, 1 << 24), weighted(random, {"float32": 3, "float64": 1}), "usual", layout)
    shape, ending = draw.shape(2), one_of(random, _ENDINGS)
    other, axis = tuple(n if random.random() < 0.5 else 1 for n in shape), int(random.integers(len(shape)))
    steps = [one_of(random, _JOINS), *[one_of(random, _STEPS) for _ in range(between(random, 1, 4))]]
    steps.insert(random.integers(len(steps)) + 1, one_of(random, _JOINS[:3]))
    operands = [draw.operand(shape, (-1.5, 1.5)), draw.operand(other, (0.2, 1), layout="packed")]
    name = f"{' '.join(steps)}{f' {ending} along {axis}' * bool(ending)}, {draw.dtype} {spelled(shape)}"
    chain = functools.partial(_chain, tuple(steps), ending, axis)
    return Case(
        "random fused, value and gradient",
        f"{name} with {spelled(other)}{f', {layout}' * (layout != 'packed')}",
        functools.partial(_arguments, operands, new_seed(random)),
        {peer: functools.partial(chain, peer) for peer in ("opwright", "scipy", "torch", "jax", "paddle")},
        (),
        (0, 1),
        "@ow.op",
    )


def case(random: Random, most_elements: int = MOST_ELEMENTS) -> Case:
    family, size, layout = weighted(random, _SHARES), between(random, 1, most_elements), weighted(random, LAYOUTS)
    return _fused(random, size, layout) if family == "fused" else _single(random, family, size, layout)
