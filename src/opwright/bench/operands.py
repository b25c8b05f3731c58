"""Random shapes, layouts and values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright import dtypes
from opwright.bench.case import Random, View, between, one_of, repeated, weighted

Span = tuple[float, float]

_RANKS = {1: 3, 2: 4, 3: 2, 4: 1}
TYPES: dict[str, float] = {"float32": 16, "float64": 8, "float16": 3, "bfloat16": 3, "complex64": 1, "complex128": 1}
TYPES |= {"bool": 1, "int32": 2, "int64": 2, "uint8": 1}
TYPES |= dict.fromkeys(("int8", "int16", "uint16", "uint32", "uint64"), 0.3)
LAYOUTS = {"packed": 10, "transposed": 3, "stepped": 2, "windowed": 2, "reversed": 1, "broadcast": 1}


def spelled(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "0-d"


def shape_of(random: Random, size: int, least_rank: int = 1) -> tuple[int, ...]:
    """With about `size` elements. One in four has a short last axis."""
    rank = max(weighted(random, _RANKS), least_rank)
    short = [min(between(random, 2, 16), size)] if rank > 1 and random.random() < 0.25 else []
    rest = size // math.prod(short)
    extents = [max(1, round(rest**share)) for share in random.dirichlet([2] * (rank - len(short)))[1:]]
    return (max(1, rest // math.prod(extents)), *extents, *short)


def _numbers(random: Random, size: int, dtype: dtypes.DType, span: Span, kind: str) -> Any:
    if dtype.is_complex and kind != "ones":
        return _numbers(random, 2 * size, dtype.part, span, kind).view(complex)
    if dtype is dtypes.BOOL:
        return random.random(size) < {"sparse": 0.01, "zeros": 0, "ones": 1}.get(kind, 0.5)
    if not dtype.is_float:
        span = max(math.ceil(span[0]), dtype.smallest), math.floor(span[1]) + 1
    values = random.uniform(*span, size)
    values = values if dtype.is_float else np.floor(values)
    if kind == "huge":
        return values * np.exp2(random.uniform(0, dtype.bias - 4, size))
    if kind == "tiny":  # subnormal, or so small that squares are
        return values * np.exp2(random.uniform(-dtype.bias - dtype.fraction_bits / 2, -dtype.bias / 2, size))
    if kind == "underflowing":  # under exp, about as many subnormal results as normal ones and zeros
        exponents = dtype.bias + dtype.fraction_bits * random.uniform(-1, 2, size)
        return -math.log(2) * exponents * (values < span[1] - 0.1)
    share, other = {"-inf": (0.6, -math.inf), "sparse": (0.99, 0), "zeros": (1, 0), "ones": (1, 1)}.get(kind, (0, 0))
    return np.where(random.random(size) < share, other, values)


class Operand(NamedTuple):
    """What is drawn about an array before any memory is touched."""

    shape: tuple[int, ...]
    dtype: str
    span: Span
    values: str = "usual"
    layout: str = "packed"

    def made(self, seed: int, position: int) -> Any:
        """The operands of one case are laid out alike, and differ in their values."""
        random = np.random.default_rng(seed)
        shape, key = list(self.shape), [slice(None)] * len(self.shape)
        order = list(range(len(shape)))
        axis = one_of(random, [*order, order[-1]]) if order else 0
        if self.layout == "transposed":
            order = order[::-1] if random.random() < 0.5 else [*order[1:], order[0]]
        elif self.layout == "stepped":
            step = one_of(random, [2, 2, 3])
            shape[axis], key[axis] = shape[axis] * step, slice(None, None, step)
        elif self.layout == "windowed":
            margins = [between(random, 1, max(n // 4, 1)) for n in shape]
            key = [slice(margin, margin + n) for margin, n in zip(margins, shape, strict=True)]
            shape = [n + margin + 1 for margin, n in zip(margins, shape, strict=True)]
        elif self.layout == "reversed":
            key[axis] = slice(None, None, -1)
        elif self.layout == "broadcast":
            shape[axis] = 1
        values = np.random.default_rng([seed, position])
        base = repeated(
            lambda size: _numbers(values, size, dtypes.BY_NAME[self.dtype], self.span, self.values),
            tuple(shape[i] for i in order),
            self.dtype,
        ).transpose(np.argsort(order))
        return base if self.layout in ("packed", "transposed") else View(base, tuple(key), self.shape)


def made(operands: Sequence[Any], seed: int) -> list[Any]:
    """From `Operand`s, functions of a random generator, and numbers."""
    return [
        x.made(seed, position) if isinstance(x, Operand) else x(np.random.default_rng(seed)) if callable(x) else x
        for position, x in enumerate(operands)
    ]
