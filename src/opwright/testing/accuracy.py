"""Inputs over a floating type's whole domain, and errors in units in the last place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opwright import dtypes


def sample(dtype: Any, count: int, seed: int = 0) -> Any:
    """Every value of a half type. Otherwise the special values, and about `count` others: random bit patterns,
    ordinary sizes, and neighbours of 1 and of multiples of pi/2.
    """
    kind = dtypes.parse("sample", dtype)
    patterns = dtypes.unsigned(kind.bits).numpy
    if kind.is_half:
        return np.arange(1 << 16, dtype=patterns).view(kind.numpy)
    random, each = np.random.default_rng(seed), count // 5
    limits = np.finfo(kind.numpy)
    edges = [0, 0.5, 1, 2, math.inf, math.nan, limits.max, limits.tiny, limits.smallest_subnormal]
    sizes = [
        2 ** random.uniform(-kind.fraction_bits - 4, 11, each),
        random.uniform(0, 2, each),
        1 + random.choice([-1, 1], each) * 2 ** random.uniform(-kind.fraction_bits, 0, each),
        np.rint(2 ** random.uniform(0, kind.fraction_bits, each // 2)) * (math.pi / 2),
        random.uniform(0, 1.25 * kind.bias, each // 2),
    ]
    signed = np.concatenate(sizes)
    signed = np.concatenate([edges, np.negative(edges), signed * random.choice([-1, 1], signed.size)])
    anything = random.integers(0, 1 << kind.bits, each, patterns).view(kind.numpy)
    return np.concatenate([signed.astype(kind.numpy), anything])


def ulp_error(result: Any, exact: Any) -> Any:
    """How far each result is from the exact value, given in a wider type. A wrong special value is infinitely far.

    Infinity counts as the power of two after the largest finite number.
    """
    kind = dtypes.parse("ulp_error", result.dtype)
    with np.errstate(all="ignore"):
        got = result.astype(kind.working.numpy).astype(exact.dtype)
        beyond = np.ldexp(exact.dtype.type(1), kind.bias + 1)
        clipped = np.clip(exact, -beyond, beyond)
        exponent = np.clip(np.where(exact == 0, -kind.bias, np.frexp(clipped)[1] - 1), 1 - kind.bias, kind.bias)
        error = np.ldexp(abs(np.clip(got, -beyond, beyond) - clipped), kind.fraction_bits - exponent)
        error = np.where(np.isnan(got) & np.isnan(exact), 0, np.nan_to_num(error, nan=np.inf))
        return np.where(np.isinf(exact) & (got != exact), np.maximum(error, 1e9), error).astype(np.float64)
