"""Random numbers, alone and fused, beside each library's own generator. NumPy gets its fastest one, SFC64."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import opwright as ow
from opwright.bench.case import Random, between, new_seed
from opwright.bench.interfaces import OURS
from opwright.bench.operands import shape_of, spelled
from opwright.bench.peers import Call, Jax
from opwright.bench.timing import Measurement, Trial, medians

Shape = tuple[int, ...]

_P, _HIGH = 0.9, 1000
_SIZES = {"small": (16, 2000), "medium": (2000, 200_000), "large": (200_000, 8_000_000)}
_DRAWS = [
    *[(name, dtype) for name in ("uniform", "normal") for dtype in ("float32", "float64")],
    ("bernoulli", "bool"),
    ("integers", "int32"),
    ("integers", "int64"),
]
# Of each distribution
_MOMENTS = {
    "uniform": (0.5, 12**-0.5),
    "normal": (0, 1),
    "bernoulli": (_P, math.sqrt(_P * (1 - _P))),
    "integers": ((_HIGH - 1) / 2, _HIGH * 12**-0.5),
    "dropout": (1, math.sqrt((1 - _P) / _P)),
    "noise": (1, 0.1),
}


@ow.op
def _dropout(key: Any, x: Any) -> Any:
    return ow.where(ow.random.bernoulli(key, _P, x.shape), x / _P, 0)


@ow.op
def _noise(key: Any, x: Any) -> Any:
    return x + 0.1 * ow.random.normal(key, x.shape, x.dtype)


def _ours(name: str, shape: Shape, dtype: str, seed: int) -> Call:
    key = ow.random.key(seed)
    if name in ("dropout", "noise"):
        return functools.partial(_dropout if name == "dropout" else _noise, key, np.ones(shape, dtype))
    arguments = {"bernoulli": (_P, shape), "integers": (0, _HIGH, shape, dtype)}.get(name, (shape, dtype))
    return functools.partial(getattr(ow.random, name), key, *arguments)


def _numpy(name: str, shape: Shape, dtype: str, seed: int) -> Call:
    random: Any = np.random.Generator(np.random.SFC64(seed))
    kind, x = np.dtype(dtype), np.ones(shape, dtype)
    calls: dict[str, Call] = {
        "uniform": functools.partial(random.random, shape, kind),
        "normal": functools.partial(random.standard_normal, shape, kind),
        "bernoulli": lambda: random.random(shape, np.float32) < _P,
        "integers": functools.partial(random.integers, 0, _HIGH, shape, kind),
        "dropout": lambda: x * (random.random(shape, np.float32) < _P) / _P,
        "noise": lambda: x + 0.1 * random.standard_normal(shape, kind),
    }
    return calls[name]


def _torch(name: str, shape: Shape, dtype: str, seed: int) -> Call:
    torch = importlib.import_module("torch")
    torch.manual_seed(seed)
    kind = getattr(torch, dtype)
    x = torch.ones(shape, dtype=kind)
    calls: dict[str, Call] = {
        "uniform": functools.partial(torch.rand, shape, dtype=kind),
        "normal": functools.partial(torch.randn, shape, dtype=kind),
        "bernoulli": lambda: torch.empty(shape, dtype=kind).bernoulli_(_P),
        "integers": functools.partial(torch.randint, 0, _HIGH, shape, dtype=kind),
        "dropout": functools.partial(torch.nn.functional.dropout, x, 1 - _P),
        "noise": lambda: torch.add(x, torch.randn_like(x), alpha=0.1),
    }
    return calls[name]


def _jax(name: str, shape: Shape, dtype: str, seed: int) -> Call:
    jax = Jax().library
    random, p = jax.random, np.float32(_P)
    functions: dict[str, Callable[[Any, Any], Any]] = {
        "uniform": lambda key, x: random.uniform(key, shape, dtype),
        "normal": lambda key, x: random.normal(key, shape, dtype),
        "bernoulli": lambda key, x: random.bernoulli(key, p, shape),
        "integers": lambda key, x: random.randint(key, shape, 0, _HIGH, dtype),
        "dropout": lambda key, x: jax.numpy.where(random.bernoulli(key, p, shape), x / _P, 0),
        "noise": lambda key, x: x + 0.1 * random.normal(key, shape, dtype),
    }
    compiled = functools.partial(jax.jit(functions[name]), random.PRNGKey(seed), jax.numpy.ones(shape, dtype))
    return lambda: compiled().block_until_ready()


LIBRARIES = {OURS: _ours, "numpy": _numpy, "torch": _torch, "jax": _jax}


def checked(library: str, name: str, shape: Shape, dtype: str, seed: int) -> Call:
    """The numbers differ between libraries, so their shape, type and mean are checked."""
    call, (mean, deviation) = LIBRARIES[library](name, shape, dtype, seed), _MOMENTS[name]
    drawn = np.asarray(call())
    is_likely = abs(drawn.mean(dtype=float) - mean) < 6 * deviation / math.sqrt(drawn.size)
    if (drawn.shape, drawn.dtype.name) != (shape, dtype) or not is_likely:
        raise AssertionError(f"{name}: {library} does not draw from this distribution")
    return call


def _measured(*draw: Any) -> Measurement:
    present = [library for library in LIBRARIES if importlib.util.find_spec(library)]
    return Measurement(medians({library: checked(library, *draw) for library in present}))


def cases(random: Random) -> Iterator[Trial]:
    def trial(group: str, name: str, dtype: str, sizes: tuple[int, int]) -> Trial:
        shape = shape_of(random, between(random, *sizes), 1)
        measure = functools.partial(_measured, name, shape, dtype, new_seed(random))
        return Trial(group, f"{name} {dtype} {spelled(shape)}", measure)

    for group, sizes in _SIZES.items():
        for name, dtype in _DRAWS * 2:
            yield trial(f"numbers, {group}", name, dtype, sizes)
    for sizes in _SIZES.values():
        for name in ("dropout", "noise"):
            yield trial("numbers, fused", name, "float32", sizes)
