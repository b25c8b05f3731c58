"""Random calls, good and bad. Each must agree with NumPy in a wider type, or raise a clear error and change nothing.

`python tests/fuzzing.py FIRST_SEED SECONDS` runs it for longer than the tests do.
"""

import itertools
import sys
import time
import warnings

import numpy as np
import scipy.special
from layouts import held_somehow, random_shape
from references import EVERY_TYPE

import opwright as ow
from opwright.testing.operators import TOLERANCES, assert_close


def _scattered(x, index, updates):
    if np.shape(updates) not in ((), index.shape[:-1] + x.shape[index.shape[-1] :]):
        raise ValueError("updates")
    result = x.copy()
    np.add.at(result, tuple(np.moveaxis(index, -1, 0)), updates)
    return result


UNARY = {
    "exp": np.exp, "sin": np.sin, "tanh": np.tanh, "sqrt": np.sqrt, "log1p": np.log1p, "abs": np.abs, "isnan": np.isnan,
    "negative": np.negative, "floor": np.floor, "sigmoid": scipy.special.expit, "square": np.square,
}  # fmt: skip
BINARY = {
    name: getattr(np, name)
    for name in ["add", "subtract", "multiply", "divide", "maximum", "less", "equal", "atan2", "logical_and"]
}
REDUCING = {name: getattr(np, name) for name in ["sum", "mean", "var", "max", "min", "argmax", "any", "all"]}
REDUCING |= {"logsumexp": lambda x, **options: scipy.special.logsumexp(x, **options) if x.ndim else x}
OTHERS = {
    "where": np.where, "take": np.take, "take_along_axis": np.take_along_axis, "concatenate": np.concatenate,
    "stack": np.stack, "pad": np.pad, "argwhere": np.argwhere, "softmax": scipy.special.softmax,
    "gather_nd": lambda x, index: x[tuple(np.moveaxis(index, -1, 0))], "scatter_nd_add": _scattered,
}  # fmt: skip
REFERENCES = UNARY | BINARY | REDUCING | OTHERS
REAL_ONLY = {"maximum", "less", "max", "min", "argmax", "logsumexp", "softmax"}  # NumPy orders complex numbers
JUNK = [
    None,
    "text",
    1 << 70,
    -1.5,
    {},
    [[1], [2, 3]],
    np.array(["a"]),
    np.array([None]),
    np.ones((2, 0, 19)),
    (0, 0),
    99,
    object(),
]


def _choice(random, items):
    return items[random.integers(len(items))]


def _array(random, shape, dtype):
    """Small whole numbers and quarters, which every type holds exactly."""
    kind = np.dtype(dtype).kind
    values = random.integers(0 if kind in "ub" else -8, 2 if kind == "b" else 9, shape) / (1 if kind in "iub" else 4)
    if kind == "c":  # off the branch cuts
        values = values + 1j * (random.integers(-8, 8, shape) + 0.5) / 4
    return held_somehow(np.asarray(values).astype(dtype), random)


def _good_call(random):
    name, dtype = (
        _choice(random, list(REFERENCES)),
        _choice(random, [*EVERY_TYPE, *[np.float32] * 6, *[np.float64] * 3, np.complex64, np.complex128]),
    )
    shape = tuple(n * (random.random() > 0.03) for n in random_shape(random, random.integers(name in OTHERS, 5)))
    x, axis = _array(random, shape, dtype), int(random.integers(-len(shape), len(shape))) if shape else None

    def companion(kind=None):
        if kind is None and random.random() < 0.15:
            return _choice(random, [2, 0.25, True])
        other = [n if random.random() < 0.7 else 1 for n in shape[random.integers(len(shape) + 1) // 2 :]]
        return _array(random, other, kind or (dtype if random.random() < 0.7 else _choice(random, EVERY_TYPE)))

    def indices(extents, of):
        picked = [random.integers(-n, max(n, 1), extents) for n in of]
        return held_somehow(np.stack(picked, -1).astype(_choice(random, [np.int16, np.int32, np.int64])), random)

    if name in UNARY or name == "argwhere":
        return name, [x], {}
    if name in BINARY:
        return name, [x, companion()][:: _choice(random, [1, -1])], {}
    if name in REDUCING:
        several = tuple(np.flatnonzero(random.random(len(shape)) < 0.5).tolist()) or None
        return (
            name,
            [x],
            {
                "axis": axis if name == "argmax" else _choice(random, [axis, several]),
                "keepdims": bool(random.integers(2)),
            },
        )
    index = indices(random_shape(random, random.integers(3), 40), shape[: random.integers(1, len(shape) + 1)])
    arguments = {
        "where": lambda: [companion(np.bool_), x, companion()],
        "take": lambda: [x, indices(index.shape[:-1], [shape[axis]])[..., 0], axis],
        "take_along_axis": lambda: [x, indices([*shape[:-1], 5], shape[-1:])[..., 0], -1],
        "pad": lambda: [x, random.integers(0, 4, (len(shape), 2)).tolist()],
        "softmax": lambda: [x, axis],
        "gather_nd": lambda: [x, index],
        "scatter_nd_add": lambda: [x, index, _array(random, index.shape[:-1] + shape[index.shape[-1] :], dtype)],
    }
    return name, arguments.get(name, lambda: [[x, _array(random, shape, dtype)], axis])(), {}


def _widened(thing, dtype):
    """Floating types go to double precision, and so do the others if the result is floating."""
    if isinstance(thing, list):
        return [_widened(item, dtype) for item in thing]
    is_data = isinstance(thing, np.ndarray) and thing.dtype.kind in "biufVc"
    if is_data and (thing.dtype.name in TOLERANCES or dtype.name in TOLERANCES):
        return thing.astype(complex if thing.dtype.kind == "c" else float)
    return thing.copy() if is_data else thing


def _expected(name, args, options, dtype):
    indexes = {"take": 1, "take_along_axis": 1, "gather_nd": 1, "scatter_nd_add": 1, "pad": 1}.get(name)
    wide = [arg if i == indexes else _widened(arg, dtype) for i, arg in enumerate(args)]
    return np.asarray(REFERENCES[name](*wide, **options))


def _is_clear(error, name):
    return isinstance(error, TypeError | ValueError | IndexError) and name in str(error)


def _check_out(random, name, args, options, result, expected):
    """Into an array of its own, or over the first operand or its mirror image."""
    out, accumulate = _array(random, result.shape, result.dtype), bool(random.integers(2))
    if getattr(args[0], "shape", None) == result.shape and args[0].dtype == result.dtype and random.random() < 0.6:
        out = args[0][::-1] if result.ndim and random.random() < 0.5 else args[0]
    wanted = (
        _widened(out, out.dtype) + (expected if result.dtype.name in TOLERANCES else result) if accumulate else expected
    )
    assert getattr(ow, name)(*args, **options, out=out, accumulate=accumulate) is out
    scale = 8 * TOLERANCES.get(result.dtype.name, 0)
    if accumulate and scale and wanted.size == 1 and 0 < abs(wanted).sum() < np.inf:  # a lone sum may cancel
        scale *= max(1, abs(expected).sum() / abs(wanted).sum() / 8)
    assert_close("out", np.asarray(out.astype(result.dtype)), np.asarray(wanted), scale)


def _check_spoiled(random, name, args, options, model):
    args, options, out = list(args), dict(options), np.ones_like(model)
    if options and random.random() < 0.4:
        options["axis"] = _choice(random, JUNK)
    else:
        args[random.integers(len(args))] = _choice(random, JUNK)
    try:
        getattr(ow, name)(*args, **options, **({} if name == "argwhere" else {"out": out}))
    except Exception as error:
        assert _is_clear(error, name), f"unclear for {args}, {options}: {error!r}"
        assert (out == 1).all()


def fuzz(seed):
    random = np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore"):
        name, args, options = _good_call(random)
        try:
            result = np.asarray(getattr(ow, name)(*args, **options))
        except Exception as error:
            assert _is_clear(error, name), repr(error)
            if name in REAL_ONLY and "complex" in str(error):
                return
            try:
                REFERENCES[name](*args, **options)
            except (TypeError, ValueError, IndexError):
                return
            assert isinstance(error, IndexError), f"NumPy takes it, but: {error!r}"  # it skips checks for empty results
            return
        is_void = name in ("logsumexp", "softmax") and not args[0].size  # SciPy refuses these
        expected = np.full(result.shape, -np.inf) if is_void else _expected(name, args, options, result.dtype)
        assert_close(name, result, expected, TOLERANCES.get(result.dtype.name, 0))
        if random.random() < 0.5:
            _check_spoiled(random, name, args, options, result)
        if name != "argwhere" and random.random() < 0.5:
            _check_out(random, name, args, options, result, expected)


if __name__ == "__main__":
    first, deadline = int(sys.argv[1]), time.monotonic() + float(sys.argv[2])
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(first)):
        try:
            fuzz(seed)
        except Exception as error:
            print(f"seed {seed}: {_good_call(np.random.default_rng(seed))[0]}: {repr(error)[-300:]}")
    print(f"seeds {first} to {seed}")
