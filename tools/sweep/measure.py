"""The worst error of a function, on every float32 input or on samples."""

import importlib.util
import math

import numpy as np
from references import (
    ACTIVATIONS,
    BINARY,
    COMPLEX,
    COMPLEX_FUNCTIONS,
    FLOATS,
    UNARY,
    complex_error,
    complex_sample,
    floored_error,
    operand_pairs,
    slope,
    type_name,
    widened,
)
from scipy import special
from special_references import SPECIAL, special_sample

import opwright as ow
from opwright.testing import sample, ulp_error

REFERENCES = UNARY | BINARY | ACTIVATIONS | SPECIAL
EXHAUSTED = UNARY | SPECIAL  # on every float32
BLOCK = 1 << 15  # its temporaries fit the second-level cache, and it lies within one binade
BLOCKS = (1 << 32) // BLOCK
_OFFSETS = np.arange(BLOCK, dtype=np.uint32)
_EXPONENT_BITS = 0x7FF << 52
_SAMPLES, _SAMPLES_FOR_MPMATH = 1_000_000, 20_000
_SAMPLES_OF_SPECIAL = 5000  # in float64; mpmath takes up to a millisecond for each
_BELOW_ANY_WORST = 1.5  # ULP; no floor is computed for a block that is within this without one
_CLIMBS, _CLIMBERS = 4, 200


def worst(errors, *inputs):
    position = errors.argmax()
    return {"ulp": float(errors[position]), "at": [float(x[position]) for x in inputs]}


def float32_block(name, block):
    """The worst error among `BLOCK` neighbouring bit patterns, against NumPy in float64.

    SciPy would take hours over the special functions, so our own float64 serves, which `sampled` checks against mpmath.
    """
    reference, x = (
        getattr(ow, name) if name in SPECIAL else UNARY[name].value,
        (_OFFSETS + np.uint32(block * BLOCK)).view(np.float32),
    )
    result, ends = getattr(ow, name)(x), reference(widened(x[[1, -1]]))
    # References are slowest outside their domain and where they overflow, and there one value stands for all.
    is_undefined = np.isnan(ends).all() and np.isnan(result[1:]).all()
    if is_undefined or (ends[0] == ends[1] and (result[1:] == result[1]).all()):
        return worst(ulp_error(result[:2], reference(widened(x[:2]))), x)
    exact = reference(x.astype(np.float64))
    binades = np.maximum((exact.view(np.int64) & _EXPONENT_BITS).view(np.float64), np.finfo(np.float32).tiny)
    found = worst(abs(result - exact) / binades, x)
    if (floor := EXHAUSTED[name].floor) and x[0] < 0 and not found["ulp"] * 2**23 <= _BELOW_ANY_WORST:
        return worst(floored_error(result, exact, floor(widened(x))), x)
    return found | {"ulp": found["ulp"] * 2**23} if math.isfinite(found["ulp"]) else worst(ulp_error(result, exact), x)


def _climbed(errors_at, inputs):
    """Sample again and again, ever closer around the worst inputs so far."""
    random, errors = np.random.default_rng(0), errors_at(*inputs)
    for climb in range(_CLIMBS if inputs[0].itemsize > 2 else 0):
        leaders, repeats = np.argsort(errors)[-_CLIMBERS:], max(2, min(errors.size // _CLIMBERS // 2, 1000))
        nudges = 1 + random.standard_normal((len(inputs), repeats, _CLIMBERS)) * 0.02 / 4**climb
        nudges[:, 0] = 1
        inputs = [(x[leaders] * nudge).astype(x.dtype).ravel() for x, nudge in zip(inputs, nudges, strict=True)]
        errors = errors_at(*inputs)
    return worst(errors, *inputs)


def _peers(name):
    theirs = {"lgamma": "gammaln"}.get(name, name)
    found = {"NumPy": getattr(np, name)} if hasattr(np, name) else {}
    found = {"NumPy": getattr(special, theirs)} if name in SPECIAL else found
    if importlib.util.find_spec("torch"):
        import torch

        if (
            function := getattr(torch, name, None)
            or getattr(torch.special, name, None)
            or getattr(torch.nn.functional, name, None)
        ):
            found["PyTorch"] = lambda *inputs: function(*map(torch.from_numpy, inputs)).numpy()
    return found


def complex_sampled(name):
    found = {}
    for dtype in COMPLEX:
        z = complex_sample(name, dtype, _SAMPLES // 8)
        errors = complex_error(getattr(ow, name)(z), COMPLEX_FUNCTIONS[name](z.astype(np.clongdouble)))
        found[type_name(dtype)] = worst(errors, z.real, z.imag)
    return found


def sampled(name):
    """Values and slopes in each type. The peers get our first sample, and no search for their worst inputs."""
    reference, op, found = REFERENCES[name], getattr(ow, name), {}

    def value_errors(*inputs):
        return reference.errors(op(*inputs), *inputs)

    def slope_errors(x):
        return reference.slope_errors(slope(op, x), x)

    for dtype in FLOATS:
        count = _SAMPLES_FOR_MPMATH if name in ("erf", "gelu") and dtype is np.float64 else _SAMPLES
        count = _SAMPLES_OF_SPECIAL if name in SPECIAL and dtype is np.float64 else count
        drawn = special_sample(name, dtype, count) if name in SPECIAL else sample(dtype, count)
        inputs = operand_pairs(name, dtype, count // 2) if name in BINARY else [drawn]
        found[type_name(dtype)] = _climbed(value_errors, inputs)
        if name not in (*BINARY, "silu", "gelu"):  # an error in ULP is unbounded next to the zeros of these slopes
            found[f"{type_name(dtype)} slope"] = _climbed(slope_errors, inputs)
        if dtype in (np.float32, np.float64):
            wide = [widened(x) for x in inputs]
            exact, floor = reference.value(*wide), reference.floor and reference.floor(*wide)
            for peer, function in _peers(name).items():
                found[f"{type_name(dtype)} {peer}"] = worst(floored_error(function(*inputs), exact, floor), *inputs)
    return found | (complex_sampled(name) if name in COMPLEX_FUNCTIONS else {})
