"""The special functions, over shapes, types and the ranges of arguments that models give them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opwright.bench.case import Case, Function, Random, Spellings, between, drawn, new_seed, one_of
from opwright.bench.operands import shape_of, spelled
from opwright.bench.spellings import spellings

_COUNTS, _PROBABILITIES = [(0.05, 10), (0.5, 200), (1, 1e5)], [(1e-6, 1 - 1e-6), (1e-9, 0.05)]
_SCORES, _CONCENTRATIONS = [(-4, 4), (-10, 10)], [(0, 8), (-20, 20), (0, 80)]
RANGES: dict[str, Sequence[tuple[float, float]]] = {
    "lgamma": [*_COUNTS, (-10, 10)],
    "gamma": [(0.05, 8), (0.5, 30), (-8, 8)],
    "digamma": [*_COUNTS, (-10, 10)],
    "polygamma": _COUNTS,
    "betaln": _COUNTS,
    **dict.fromkeys(("erfc", "ndtr", "log_sigmoid", "sinc"), _SCORES),
    "erfcx": [(-3, 3), (0, 50)],
    "log_ndtr": [*_SCORES, (-40, 5)],
    "erfinv": [(-0.999, 0.999)],
    **dict.fromkeys(("erfcinv", "ndtri", "logit"), _PROBABILITIES),
    **dict.fromkeys(("i0", "i1", "i0e", "i1e"), _CONCENTRATIONS),
}
_SIZES = {"small": (16, 2000), "medium": (2000, 200_000), "large": (200_000, 8_000_000)}
_HALVES = ("float16", "bfloat16")


def _of_order(n: int) -> Spellings:
    def bound(spelling: Callable[[Any], Function], library: Any) -> Function:
        return functools.partial(spelling(library), n)

    return {peer: functools.partial(bound, spelling) for peer, spelling in spellings("polygamma").items()}


def case(random: Random, group: str, op: str, dtype: str, size: int, gradient: bool = False) -> Case:
    shape, span, seed = shape_of(random, size, 1), one_of(random, RANGES[op]), new_seed(random)
    order, arity = one_of(random, (1, 1, 2, 3)), 2 if op == "betaln" else 1
    span = (span[0], min(span[1], 1000)) if dtype == "float16" else span

    def arguments() -> list[Any]:
        values = np.random.default_rng(seed)
        return [drawn(values, shape, dtype, *span) for _ in range(arity)]

    label, forms = (f"{op} {order}", _of_order(order)) if op == "polygamma" else (op, spellings(op))
    forms = {peer: form for peer, form in forms.items() if peer != "paddle"}
    if op == "betaln":  # PyTorch lacks it. Its users write this, which is right for positive operands of like size.
        forms["torch"] = lambda torch: lambda x, y: x.lgamma() + y.lgamma() - (x + y).lgamma()
    name = f"{label} {dtype} {spelled(shape)} in [{span[0]:g}, {span[1]:g}]"
    return Case(group, name, arguments, forms, gradient=tuple(range(arity)) if gradient else ())


def cases(random: Random) -> Iterator[Case]:
    for group, sizes in _SIZES.items():
        for op in RANGES:
            for dtype in ("float32", "float64"):
                yield case(random, f"special, {group}", op, dtype, between(random, *sizes))
    for op in RANGES:
        yield case(random, "special, half types", op, one_of(random, _HALVES), between(random, 100, 4_000_000))
    for op in RANGES:
        dtype = one_of(random, ("float32", "float64"))
        yield case(random, "special, with gradient", op, dtype, between(random, 100, 4_000_000), True)
