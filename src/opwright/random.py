"""Counter-based random numbers. Each is a function of a key and of its own position in the result, and of nothing else.

A key is an array of two uint32. It is an operand like any other, so the numbers are made on its device, and fuse.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from opwright import dtypes
from opwright.dispatch.entry import entry
from opwright.dtypes import BOOL, FLOATING, INT32, INT64, INTEGERS, UINT32, UINT64, DType
from opwright.interop.dynamo import make_compilable
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import Elementwise, RangeError, cast, given, rounded
from opwright.ir.node import Node, Pick, Shape
from opwright.ir.traced import boxed
from opwright.maths import random as maths
from opwright.maths.random import Words, counter, threefry, words
from opwright.maths.scalar import Value, select
from opwright.ops.define import Array

__all__ = ["bernoulli", "bits", "fold_in", "integers", "key", "normal", "split", "uniform"]

_BLOCK_COST = 76  # of `threefry`
_FURTHER_COSTS = {"bits": 1, "uniform": 4, "normal": 48, "bernoulli": 12, "integers": 24}
_UNSIGNED = [dtype for dtype in INTEGERS if dtype.kind == "unsigned"]


def _record(name: str, body: Callable[..., Value], result: DType, cost: int) -> Elementwise:
    """Its operands keep their types, and it has no derivative."""
    return Elementwise(
        name, body, lambda op, nodes: ([x.dtype for x in nodes], result), cost, is_serial=cost >= _BLOCK_COST
    )


def _key_words(op: str, key: Node) -> list[Node]:
    if given(op, key).dtype not in (UINT32, INT32) or key.shape != (2,):
        found = "a Python number" if key.number is not None else f"{key.dtype} of shape {key.shape}"
        advice = "use ow.vmap for several" if key.shape[-1:] == (2,) and key.ndim > 1 else "use ow.random.key(seed)"
        raise TypeError(f"{op}: a key is two uint32, but this is {found}; {advice}")
    return [cast(shapes.view(key, [Pick(word)], ()), UINT32) for word in range(2)]


def _positions(shape: Shape) -> Node:
    """In row-major order."""
    return shapes.reshape(shapes.iota((math.prod(shape),), 0), shape)


def _one_integer(op: str, name: str, x: Node) -> Node:
    if not given(op, x).dtype.is_integer or x.shape:
        raise TypeError(f"{op}: {name} must be one integer, but it is {x.dtype} of shape {x.shape}")
    return x


def _as_operand(op: str, number: Any, as_array: bool = False) -> Any:
    """A Python integer gets a plan for each number of bits, which an array does not; but an array is on the CPU."""
    if type(number) is not int:
        return number
    if not -(1 << 63) <= number < 1 << 64:
        raise RangeError(f"{op}: the integer {number} does not fit 64 bits")
    return np.array(number) if as_array else np.uint64(number) if number >= 1 << 63 else number


def _either(pair: Words, word: Value) -> Value:
    return select(word.eq(0), *pair)


_seeded = _record("random_key", lambda seed, word: _either(words(seed), word), UINT32, 4)
_derived = _record(
    "random_child", lambda a, b, n, word: _either(threefry(Words(a, b), words(n)), word), UINT32, _BLOCK_COST
)


@entry
def _key(seed: Node) -> Node:
    return _seeded(_one_integer("key", "seed", seed), _positions((2,)))


@entry
def _split(key: Node, num: Any) -> Node:
    shape = shapes.checked_shape("split", num)
    return _derived(*_key_words("split", key), _positions((*shape, 1)), _positions((2,)))


@entry
def _fold_in(key: Node, data: Node) -> Node:
    return _derived(*_key_words("fold_in", key), _one_integer("fold_in", "data", data), _positions((2,)))


def key(seed: Array) -> Array:
    """The key of an integer of up to 64 bits. If that is an array, the key is on its device."""
    operand = _as_operand("key", seed, True)
    if type(seed) is int and context.is_tracing() and context.current().box:  # so that what it draws is fused
        return boxed(_key.function(shapes.constant(seed % (1 << 64), UINT64)))
    return _key.call((), None, False, operand)


def split(key: Array, num: int | Sequence[int] = 2) -> Array:
    """So many new keys, along the first axis. Use them in place of `key`, and not beside it."""
    return _split.call((num,), None, False, key)


def fold_in(key: Array, data: Array) -> Array:
    """A new key for each integer, such as the step of a loop. It is `split(key, n)[data]` for any larger n."""
    return _fold_in.call((), None, False, key, _as_operand("fold_in", data, type(key) is np.ndarray))


@functools.cache
def _sampler(name: str, dtype: DType, is_short: bool) -> Elementwise:
    def body(a: Value, b: Value, position: Value, *parameters: Value) -> Value:
        drawn: Value = getattr(maths, name)(Words(a, b), counter(position, is_short), dtype, *parameters)
        return drawn

    label = f"random_{name}_{dtype}" if is_short else f"many_random_{name}_{dtype}"
    return _record(label, body, dtype, _BLOCK_COST + _FURTHER_COSTS[name])


def _drawn(name: str, key: Node, shape: Any, dtype: DType, *parameters: Node) -> Node:
    """Without a shape, there is a number for each element of the parameters."""
    common = shapes.broadcast_shapes(name, [(), *[x.shape for x in parameters]])
    shape = common if shape is None else shapes.checked_shape(name, shape)
    if not shapes.broadcasts(common, shape):
        raise ValueError(f"{name}: parameters of shape {common} do not broadcast to the shape {shape}")
    sampler = _sampler(name, dtype, bool(math.prod(shape) <= INT32.largest))
    # A half type is rounded at once, so that an op computes with the numbers that a call outside it gives.
    return rounded(sampler(*_key_words(name, key), _positions(shape), *parameters), dtype)


def _result_type(op: str, dtype: Any, supported: Sequence[DType]) -> DType:
    chosen = dtypes.parse(op, dtype)
    if chosen not in supported:
        raise TypeError(f"{op}: dtype is {chosen}; it must be one of {', '.join(map(str, supported))}")
    return context.promotion().stored(chosen)


@entry
def _bits(key: Node, shape: Any, dtype: Any) -> Node:
    return _drawn("bits", key, shape, _result_type("bits", dtype, _UNSIGNED))


@entry
def _uniform(key: Node, shape: Any, dtype: Any) -> Node:
    return _drawn("uniform", key, shape, _result_type("uniform", dtype, FLOATING))


@entry
def _normal(key: Node, shape: Any, dtype: Any) -> Node:
    return _drawn("normal", key, shape, _result_type("normal", dtype, FLOATING))


def bits(
    key: Array, shape: Any = (), dtype: Any = "uint32", *, out: Array | None = None, accumulate: bool = False
) -> Array:
    """Unsigned integers whose bits are all random."""
    return _bits.call((shape, dtype), out, accumulate, key)


def uniform(
    key: Array, shape: Any = (), dtype: Any = "float64", *, out: Array | None = None, accumulate: bool = False
) -> Array:
    """Uniform numbers in [0, 1)."""
    return _uniform.call((shape, dtype), out, accumulate, key)


def normal(
    key: Array, shape: Any = (), dtype: Any = "float64", *, out: Array | None = None, accumulate: bool = False
) -> Array:
    """Standard normal numbers."""
    return _normal.call((shape, dtype), out, accumulate, key)


@entry
def _bernoulli(key: Node, p: Node, shape: Any) -> Node:
    if given("bernoulli", p).dtype.is_complex:
        raise TypeError(f"bernoulli: p is {p.dtype}; it must be real")
    return _drawn("bernoulli", key, shape, BOOL, p if p.dtype.is_float else cast(p, dtypes.FLOAT32))


def bernoulli(
    key: Array, p: Array = 0.5, shape: Any = None, *, out: Array | None = None, accumulate: bool = False
) -> Array:
    """True with the probability p, which may be an array. It is never true for p <= 0 or NaN, and always for p >= 1."""
    return _bernoulli.call((shape,), out, accumulate, key, p)


def _no_integer(position: tuple[int, ...], low: int) -> Exception:
    return ValueError(f"integers: low is {low}, and high is not above it")


def _beyond(dtype: DType, position: tuple[int, ...], value: int) -> Exception:
    return RangeError(f"integers: {dtype} cannot hold {value}, which is in the range; choose another dtype")


def _check_bounds(first: Node, last: Node, is_empty: Node, dtype: DType) -> None:
    checks = context.current().checks
    checks.append(Check(is_empty, shapes.broadcast_to(first, is_empty.shape), _no_integer))
    for bound in [x for x in (first, last) if x.dtype is not dtype]:
        bad = (bound < dtype.smallest) | (bound > dtype.largest)
        checks.append(Check(bad, bound, functools.partial(_beyond, dtype)))


@entry
def _integers(
    key: Node, low: Node, high: Node, shape: Any, dtype: Any, bounds: Literal["exclusive", "inclusive", "checked"]
) -> Node:
    chosen = _result_type("integers", dtype, INTEGERS)
    for name, bound in ("low", low), ("high", high):
        if not given("integers", bound).dtype.is_integer:
            raise TypeError(f"integers: {name} is {bound.dtype}; it must hold integers")
    low, high = (cast(x, UINT64 if x.dtype is UINT64 else INT64) for x in (low, high))
    last = high - 1 if bounds == "exclusive" else high
    if bounds != "checked":
        _check_bounds(low, last, low >= high if bounds == "exclusive" else low > last, chosen)
    return _drawn("integers", key, shape, chosen, low, last)


@functools.cache
def _range_of(dtype: DType) -> tuple[int, int]:
    return (dtype.smallest, dtype.largest + 1) if dtype.is_integer else (0, 0)


def integers(
    key: Array,
    low: Array,
    high: Array | None = None,
    shape: Any = None,
    dtype: Any = "int64",
    *,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """Integers from low up to but without high, or without high from 0 up to low. The bounds may be arrays."""
    low, high = (0, low) if high is None else (low, high)
    if type(high) is not int:
        return _integers.call((shape, dtype, "exclusive"), out, accumulate, key, _as_operand("integers", low), high)
    # The last integer is passed, since no type holds the end of the widest range. A tiny call has no time for a check
    # in the kernel.
    least, end = _range_of(dtypes.parse("integers", dtype))
    bounds = "checked" if type(low) is int and type(key) is np.ndarray and least <= low < high <= end else "inclusive"
    first, last = _as_operand("integers", low), _as_operand("integers", high - 1)
    return _integers.call((shape, dtype, bounds), out, accumulate, key, first, last)


for _name in __all__:
    make_compilable(globals()[_name])
