"""Random array programs that run both on NumPy arrays and on traced values."""

import numpy as np
import scipy.special
from layouts import held_somehow, random_shape

import opwright as ow
from opwright.ir.traced import Traced

MOST_ELEMENTS = 150_000


def _either(ours, theirs):
    return lambda x, *args, **options: (ours if isinstance(x, Traced) else theirs)(x, *args, **options)


def _added_at(x, index, updates, axis):
    result = np.array(x)
    np.add.at(np.moveaxis(result, axis, 0), index, np.moveaxis(updates, axis, 0))
    return result


UNARY = [
    np.sin, np.tanh, np.arctan, np.arcsinh, np.negative, scipy.special.expit, lambda x: x * 0.37 + 1.5,
    lambda x: np.exp(-x * x), lambda x: np.sqrt(1 + x**2), lambda x: np.where(x > 0.3, x * x, 0.3 * x),
]  # fmt: skip
BINARY = [np.add, np.subtract, lambda a, b: np.tanh(a) * b, lambda a, b: a / (2 + b * b), np.logaddexp]
REDUCTIONS = [np.sum, np.mean, np.max, np.var, _either(ow.logsumexp, scipy.special.logsumexp)]
SOFTMAXES = [_either(ow.softmax, scipy.special.softmax), _either(ow.log_softmax, scipy.special.log_softmax)]
scatter = _either(ow.scatter_reduce, _added_at)
KINDS = [
    "unary", "binary", "binary", "binary", "outer", "reduce", "reduce", "centre", "softmax", "view", "reshape", "take",
    "pick", "scatter", "join", "product",
]  # fmt: skip


def _choice(random, items):
    return items[random.integers(len(items))]


def _bounded(binary, a, b):
    if np.prod(np.broadcast_shapes(a.shape, b.shape)) > MOST_ELEMENTS:
        raise ValueError("too large")
    return binary(a, b)


def _step(random, values):
    """A function from the values so far to one more."""
    recent = len(values) - 1 - min(int(random.exponential(1.2)), len(values) - 1)
    other = int(random.integers(len(values)))
    x = values[recent]
    axis = int(random.integers(max(x.ndim, 1)))
    axes = tuple(int(a) for a in np.flatnonzero(random.random(x.ndim) < 0.3)) or (axis,)
    kind = _choice(random, KINDS)
    if kind == "unary" or not x.ndim:
        unary = _choice(random, UNARY)
        return lambda v: unary(v[recent])
    binary, reduction = _choice(random, BINARY), _choice(random, REDUCTIONS)
    if kind == "binary":
        return lambda v: _bounded(binary, v[recent], v[other])
    if kind == "outer":
        return lambda v: _bounded(binary, np.expand_dims(v[recent], axis + 1), np.expand_dims(v[other], axis))
    if kind == "reduce":
        return lambda v: reduction(v[recent], axis=axes)
    if kind == "centre":
        return lambda v: binary(v[recent], reduction(v[recent], axis=axes, keepdims=True))
    if kind == "softmax":
        softmax = _choice(random, SOFTMAXES)
        return lambda v: softmax(v[recent], axis=axis)
    if kind == "view":
        parts = [slice(None), slice(None), slice(None, None, -1), slice(1, None), slice(None, None, 2), -1]
        key, order = tuple(_choice(random, parts) for _ in x.shape), random.permutation(x.ndim).tolist()
        return lambda v: np.transpose(v[recent], order)[key]
    if kind == "reshape":
        shape = _choice(random, [(-1,), (x.shape[0], -1), (-1, x.shape[-1]), x.shape[::-1], (2, -1), (-1, 4)])
        return lambda v: v[recent].reshape(shape)
    if kind == "take":
        index = random.integers(-x.shape[axis], x.shape[axis], _choice(random, [1, 5, 40, 500]))
        return lambda v: np.take(v[recent], index, axis)
    if kind == "pick":
        index = random.integers(-x.shape[axis], x.shape[axis], [1 if i == axis else n for i, n in enumerate(x.shape)])
        return lambda v: np.take_along_axis(v[recent], index, axis)
    if kind == "product":
        matrix = random.standard_normal((x.shape[-1], _choice(random, [2, 20, 40]))) / np.sqrt(x.shape[-1])
        return lambda v: v[recent] @ (matrix * np.cos(np.mean(v[other])))
    if kind == "scatter":
        count = _choice(random, [1, 3, 50])
        index, spots = random.integers(0, count, x.shape[axis]), random.integers(0, x.shape[axis], count)
        return lambda v: scatter(np.take(v[recent], spots, axis), index, np.sin(v[recent]), axis)
    return lambda v: np.concatenate([v[recent], np.cos(v[recent])[(slice(None),) * axis + (slice(3),)]], axis)


def random_program(seed, length=9):
    """A function with a tuple of results, and float64 arguments for it."""
    random = np.random.default_rng(seed)
    shape = random_shape(random, random.integers(1, 4), 20_000)
    shapes = [
        shape,
        tuple(n if random.random() < 0.6 else 1 for n in shape),
        (*random_shape(random, 1, 300), *shape[1:]),
    ]
    arguments = [held_somehow(random.standard_normal(each), random) for each in shapes]
    values, steps = list(arguments), []
    while len(steps) < length:
        step = _step(random, values)
        try:
            value = np.asarray(step(values))
        except ValueError:
            continue
        if 0 < value.size <= MOST_ELEMENTS and value.ndim <= 4 and abs(value).max() < 1e3:
            values.append(value)
            steps.append(step)
    returned = sorted({len(values) - 1, *random.integers(len(arguments), len(values), 2).tolist()})

    def program(*given):
        computed = list(given)
        for step in steps:
            computed.append(step(computed))
        return tuple(computed[position] for position in returned)

    return program, arguments
