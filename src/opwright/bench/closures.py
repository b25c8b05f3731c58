"""An objective that closes over its data, as one for scipy.optimize does, beside NumPy and the data as an argument."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import opwright as ow
from opwright.bench.case import Function, Random, about, drawn, new_seed
from opwright.bench.interfaces import OURS
from opwright.bench.timing import Measurement, Trial, assert_agrees, medians

_SIZES = (100, 10_000, 500_000)
_ARGUMENT = "argument"


def _likelihood(p: Any, data: Any) -> Any:
    """Student's t, with four degrees of freedom."""
    return (p[1] + 2.5 * np.log1p(((data - p[0]) * np.exp(-p[1])) ** 2 / 4)).sum()


def _by_hand(p: Any, data: Any) -> tuple[Any, Any]:
    z = (data - p[0]) * np.exp(-p[1])
    slope = 5 * z / (4 + z * z)
    return _likelihood(p, data), np.array([-slope.sum() * np.exp(-p[1]), data.size - slope @ z])


def _from_settings(data: Any) -> Function:
    settings = types.SimpleNamespace(series={"returns": data})
    return lambda p: _likelihood(p, settings.series["returns"])


def _checked(data: Any) -> Function:
    """It needs the values, so each call compares the data with a copy."""
    return lambda p: _likelihood(p, data) if np.isfinite(data).all() else p.sum()


_OBJECTIVES: dict[str, Callable[[Any], Function]] = {
    "closure": lambda data: lambda p: _likelihood(p, data),
    "partial": lambda data: functools.partial(_likelihood, data=data),
    "item of an attribute": _from_settings,
    "closure that branches on its data": _checked,
}


def _measure(make: Callable[[Any], Function], size: int, seed: int) -> Measurement:
    p, data = np.array([0.1, -0.2]), drawn(np.random.default_rng(seed), size, "float64", -3, 3)
    calls = {
        OURS: functools.partial(ow.value_and_grad(make(data)), p),
        "numpy": functools.partial(_by_hand, p, data),
        _ARGUMENT: functools.partial(ow.value_and_grad(_likelihood), p, data),
    }
    for name in (OURS, _ARGUMENT) * 2:  # the second call makes the plan
        assert_agrees("the objective", calls[name](), calls["numpy"](), "numpy")
    seconds = medians(calls)
    return Measurement(seconds, {"times the cost as an argument": seconds[OURS] / seconds.pop(_ARGUMENT)})


def cases(random: Random) -> Iterator[Trial]:
    for name, make in _OBJECTIVES.items():
        for size in (about(random, size) for size in _SIZES):
            measure = functools.partial(_measure, make, size, new_seed(random))
            yield Trial("value and gradient", f"{name}, {size} points", measure)
