"""Cases for the one-input functions, alone and with their gradients."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from opwright.bench.case import Case, Random, about, between, drawn

_RANGES = {
    "exp": (-10, 10), "exp2": (-10, 10), "relu": (-3, 3), "sin": (-10, 10), "cos": (-10, 10), "tan": (-1.5, 1.5),
    "asin": (-0.99, 0.99), "acos": (-0.99, 0.99), "atan": (-10, 10), "sinh": (-5, 5), "cosh": (-5, 5),
    "asinh": (-10, 10), "acosh": (1.05, 10), "atanh": (-0.99, 0.99),
}  # fmt: skip
_WIDE, _EVERY = ("float32", "float64"), ("float32", "float64", "float16", "bfloat16")
_LARGE = 16_000_000


def _case(group: str, op: str, dtype: str, size: int, seed: int, gradient: bool = False) -> Case:
    spellings = {name: lambda library: getattr(library, op) for name in ("opwright", "numpy", "torch", "paddle")}
    spellings["jax"] = lambda jax: getattr(jax.numpy, op)
    if op == "relu":
        spellings["numpy"] = lambda numpy: lambda x: numpy.maximum(x, 0)
        spellings["jax"] = lambda jax: jax.nn.relu
        spellings["paddle"] = lambda paddle: paddle.nn.functional.relu
    if op == "exp2":
        spellings["paddle"] = lambda paddle: lambda x: paddle.exp(x * 0.6931471805599453)
    return Case(
        group,
        f"{op} {dtype} {size}",
        lambda: [drawn(np.random.default_rng(seed), size, dtype, *_RANGES[op])],
        spellings,
        [0] * gradient,
    )


def cases(random: Random) -> Iterator[Case]:
    def group(
        name: str, types: tuple[str, ...], sizes: list[tuple[int, int]], gradient: bool = False
    ) -> Iterator[Case]:
        for op in _RANGES:
            for dtype in types:
                for low, high in sizes:
                    size = between(random, low, high) if low < high else about(random, low)
                    yield _case(name, op, dtype, size, int(random.integers(1 << 30)), gradient)

    yield from group("elementwise, 16 to 1,000", _WIDE, [(16, 100), (100, 1000)])
    yield from group("elementwise, 10^5 to 10^6", _EVERY, [(100_000, 300_000), (300_000, 1_000_000)])
    yield from group("elementwise, 16 million", _WIDE, [(_LARGE, _LARGE)])
    yield from group("value and gradient, small", _WIDE, [(16, 1000)], True)
    yield from group("value and gradient, large", ("float32",), [(100_000, 1_000_000), (_LARGE, _LARGE)], True)
