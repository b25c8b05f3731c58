"""Cases for the elementwise ops: fourteen one-input functions in depth, and the rest more briefly."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from opwright.bench.case import Case, Random, about, between, drawn, new_seed
from opwright.bench.spellings import spellings

_RANGES = {
    "exp": (-10, 10), "exp2": (-10, 10), "relu": (-3, 3), "sin": (-10, 10), "cos": (-10, 10), "tan": (-1.5, 1.5),
    "asin": (-0.99, 0.99), "acos": (-0.99, 0.99), "atan": (-10, 10), "sinh": (-5, 5), "cosh": (-5, 5),
    "asinh": (-10, 10), "acosh": (1.05, 10), "atanh": (-0.99, 0.99),
}  # fmt: skip
_POSITIVE, _SIGNED, _TRUTHS = (0.01, 10), (-4, 4), None
_FUNCTIONS: dict[str, Sequence[Any]] = {
    **{op: [_POSITIVE] for op in ("log", "log2", "log1p", "sqrt", "rsqrt")},
    **{op: [_SIGNED] for op in ("expm1", "tanh", "sigmoid", "silu", "softplus", "erf", "gelu")},
    **{op: [_SIGNED, _SIGNED] for op in ("atan2", "logaddexp")},
    "pow": [_POSITIVE, _SIGNED],
}
_ARITHMETIC: dict[str, Sequence[Any]] = {
    **{op: [_SIGNED, _SIGNED] for op in ("add", "multiply", "maximum", "less")},
    **{op: [_SIGNED] for op in ("abs", "clip", "astype")},
    "divide": [_SIGNED, _POSITIVE],
    "where": [_TRUTHS, _SIGNED, _SIGNED],
}
SPANS: dict[str, Sequence[Any]] = {**{op: [span] for op, span in _RANGES.items()}, **_FUNCTIONS, **_ARITHMETIC}
_ARITHMETIC_OF_TWO = ("add", "multiply", "divide")
_COMPLEX = [*_ARITHMETIC_OF_TWO, "abs", "log", "sqrt", "tanh", "sum", *[op for op in _RANGES if op != "relu"]]
_WIDE, _EVERY = ("float32", "float64"), ("float32", "float64", "float16", "bfloat16")
_LARGE = 16_000_000

_ATTRIBUTES = {"astype": ("float16",), "clip": (-1.0, 1.0), "sum": (None,)}


def _complex_case(op: str, dtype: str, size: int, seed: int) -> Case:
    def arguments() -> list[Any]:
        random, part = np.random.default_rng(seed), np.finfo(dtype).dtype.name
        return [
            drawn(random, 2 * size, part, *_SIGNED).view(dtype) for _ in range(2 if op in _ARITHMETIC_OF_TWO else 1)
        ]

    return Case("complex, 1 million", f"{op} {dtype} {size}", arguments, spellings(op), _ATTRIBUTES.get(op, ()))


def _case(group: str, op: str, dtype: str, size: int, seed: int, gradient: bool) -> Case:
    def arguments() -> list[Any]:
        random = np.random.default_rng(seed)
        return [drawn(random, size, dtype, *span) if span else random.random(size) < 0.5 for span in SPANS[op]]

    name, attributes = f"{op} {dtype} {size}", _ATTRIBUTES.get(op, ())
    return Case(group, name, arguments, spellings(op), attributes, (0,) if gradient else (), shows_out=not gradient)


def cases(random: Random) -> Iterator[Case]:
    def group(
        name: str, ops: Iterable[str], types: Sequence[str], sizes: list[tuple[int, int]], gradient: bool = False
    ) -> Iterator[Case]:
        for op in ops:
            for dtype in types:
                for low, high in sizes:
                    size = between(random, low, high) if low < high else about(random, low)
                    yield _case(name, op, dtype, size, new_seed(random), gradient)

    small, medium, large = (16, 1000), (100_000, 1_000_000), (_LARGE, _LARGE)
    yield from group("elementwise, 16 to 1,000", _RANGES, _WIDE, [(16, 100), (100, 1000)])
    yield from group("elementwise, 10^5 to 10^6", _RANGES, _EVERY, [(100_000, 300_000), (300_000, 1_000_000)])
    yield from group("elementwise, 16 million", _RANGES, _WIDE, [large])
    yield from group("value and gradient, small", _RANGES, _WIDE, [small], True)
    yield from group("value and gradient, large", _RANGES, ["float32"], [medium, large], True)
    yield from group("other functions, 16 to 1,000", _FUNCTIONS, ["float32"], [small])
    yield from group("other functions, 10^5 to 10^6", _FUNCTIONS, [*_WIDE, "bfloat16"], [medium])
    yield from group("arithmetic, 16 to 1,000", _ARITHMETIC, ["float32"], [small])
    yield from group("arithmetic, 10^5 to 10^6", _ARITHMETIC, [*_WIDE, "bfloat16"], [medium])
    for op in _COMPLEX:
        for dtype in ("complex64", "complex128"):
            yield _complex_case(op, dtype, about(random, 1_000_000), new_seed(random))
