"""Cases for the elementwise ops: fourteen one-input functions in depth, and the rest more briefly."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from opwright.bench.case import Case, Random, about, between, drawn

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
_OPERANDS: dict[str, Sequence[Any]] = {**{op: [span] for op, span in _RANGES.items()}, **_FUNCTIONS, **_ARITHMETIC}
_ARITHMETIC_OF_TWO = ("add", "multiply", "divide")
_COMPLEX = [*_ARITHMETIC_OF_TWO, "abs", "log", "sqrt", "tanh", "sum", *[op for op in _RANGES if op != "relu"]]
_WIDE, _EVERY = ("float32", "float64"), ("float32", "float64", "float16", "bfloat16")
_LARGE = 16_000_000

Spellings = dict[str, Callable[[Any], Callable[..., Any]]]

_PLAIN = {"opwright": "{}", "numpy": "{}", "torch": "{}", "paddle": "{}", "jax": "numpy.{}"}
_NEURAL = {"opwright": "{}", "torch": "nn.functional.{}", "paddle": "nn.functional.{}", "jax": "nn.{}"}
_NOT_IN_NUMPY = {"opwright": "{}", "torch": "{}", "paddle": "{}", "jax": "lax.{}"}
_IRREGULAR: dict[str, Spellings] = {
    "relu": {"numpy": lambda numpy: lambda x: numpy.maximum(x, 0)},
    "exp2": {"paddle": lambda paddle: lambda x: paddle.exp(x * math.log(2))},
    "rsqrt": {"numpy": lambda numpy: lambda x: 1 / numpy.sqrt(x)},
    "softplus": {"numpy": lambda numpy: lambda x: numpy.logaddexp(x, 0)},
    "sigmoid": {"scipy": lambda special: special.expit},
    "silu": {"scipy": lambda special: lambda x: x * special.expit(x)},
    "erf": {"scipy": lambda special: special.erf},
    "gelu": {
        "scipy": lambda special: lambda x: x * special.ndtr(x),
        "jax": lambda jax: functools.partial(jax.nn.gelu, approximate=False),
    },
    "astype": {
        "numpy": lambda _: lambda x: x.astype("float16"),
        "opwright": lambda ow: lambda x, **out: ow.astype(x, "float16", **out),
        "torch": lambda torch: torch.Tensor.half,
        "paddle": lambda _: lambda x: x.astype("float16"),
        "jax": lambda _: lambda x: x.astype("float16"),
    },
}


def _clipping(find: Callable[[Any], Any]) -> Callable[[Any], Callable[..., Any]]:
    def spelling(library: Any) -> Callable[..., Any]:
        clip = find(library)
        return lambda x, **out: clip(x, -1.0, 1.0, **out)

    return spelling


def _spellings(op: str) -> Spellings:
    is_neural = op in ("relu", "sigmoid", "silu", "softplus", "gelu")
    paths = _NEURAL if is_neural else _NOT_IN_NUMPY if op in ("erf", "rsqrt") else _PLAIN
    found: Spellings = {peer: operator.attrgetter(path.format(op)) for peer, path in paths.items()}
    return {peer: _clipping(find) for peer, find in found.items()} if op == "clip" else found | _IRREGULAR.get(op, {})


def _complex_case(op: str, dtype: str, size: int, seed: int) -> Case:
    def arguments() -> list[Any]:
        random, part = np.random.default_rng(seed), np.finfo(dtype).dtype.name
        return [
            drawn(random, 2 * size, part, *_SIGNED).view(dtype) for _ in range(2 if op in _ARITHMETIC_OF_TWO else 1)
        ]

    return Case("complex, 1 million", f"{op} {dtype} {size}", arguments, _spellings(op))


def _case(group: str, op: str, dtype: str, size: int, seed: int, gradient: bool) -> Case:
    def arguments() -> list[Any]:
        random = np.random.default_rng(seed)
        return [drawn(random, size, dtype, *span) if span else random.random(size) < 0.5 for span in _OPERANDS[op]]

    return Case(group, f"{op} {dtype} {size}", arguments, _spellings(op), [0] * gradient)


def cases(random: Random) -> Iterator[Case]:
    def group(
        name: str, ops: Iterable[str], types: Sequence[str], sizes: list[tuple[int, int]], gradient: bool = False
    ) -> Iterator[Case]:
        for op in ops:
            for dtype in types:
                for low, high in sizes:
                    size = between(random, low, high) if low < high else about(random, low)
                    yield _case(name, op, dtype, size, int(random.integers(1 << 30)), gradient)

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
            yield _complex_case(op, dtype, about(random, 1_000_000), int(random.integers(1 << 30)))
