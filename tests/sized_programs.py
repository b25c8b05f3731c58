"""Random programs that take arrays of many sizes, for NumPy's arrays or PyTorch's tensors."""

import numpy as np

import opwright as ow

MOST_ELEMENTS = 400_000


def _choice(random, items):
    return items[random.integers(len(items))]


def _along(x, axis, key):
    return x[(slice(None),) * axis + (key,)]


def _backwards(x, axis):
    return _along(x, axis, slice(None, None, -1)) if isinstance(x, np.ndarray) else x.flip(axis)


def _steps(axis, other_axis):
    """Each is a function of a value and an earlier one. Those that look at a size do it as users' code does."""
    return [
        lambda x, y: ow.tanh(x) * y,
        lambda x, y: x + ow.sin(y),
        lambda x, y: ow.where(x > 0.2, x, y * 0.5),
        lambda x, y: x.sum(axis),
        lambda x, y: x.sum() * 1e-3 + y,
        lambda x, y: x - ow.mean(x, axis, keepdims=True),
        lambda x, y: ow.var(x, axis),
        lambda x, y: ow.max(x, axis),
        lambda x, y: ow.logsumexp(x, axis),
        lambda x, y: ow.softmax(x, axis),
        lambda x, y: x.sum(axis) / x.shape[axis],
        lambda x, y: x * (len(y) / (len(x) + 1)),
        lambda x, y: x if x.shape[axis] % 2 else -x,
        lambda x, y: x * 2 if len(x) > 90 else x[1:],
        lambda x, y: _along(x, axis, slice(1, None)) - _along(x, axis, slice(-1)),
        lambda x, y: _along(x, axis, slice(None, None, 2)),
        lambda x, y: _along(x, axis, slice(40)),
        lambda x, y: _along(x, axis, slice(x.shape[axis] // 2, None)),
        lambda x, y: _along(x, axis, -1),
        lambda x, y: _backwards(x, axis) + x,
        lambda x, y: x.swapaxes(axis, other_axis),
        lambda x, y: x.reshape(-1),
        lambda x, y: x.reshape(x.shape[0], -1),
        lambda x, y: x.reshape(-1, x.shape[-1]),
        lambda x, y: ow.exp(-((x.reshape(len(x), -1)[:, :1] - y.reshape(len(y), -1)[:, 0]) ** 2)),
        lambda x, y: ow.concatenate([x, ow.cos(x)], axis),
        lambda x, y: ow.take(x, ow.argmax(x, axis).reshape(-1), axis),
        lambda x, y: ow.scatter_reduce(x, ow.argmax(x.swapaxes(0, axis).reshape(x.shape[axis], -1), 1) % 2, x, axis),
        lambda x, y: x.reshape(len(x), -1).T @ y.reshape(len(y), -1),
    ]


def _held(array, layout):
    if layout == "columns":
        return np.asfortranarray(array)
    return np.repeat(array, 2, -1)[..., : array.shape[-1]] if layout == "padded" else array


def sized_program(seed, length=6):
    """A function with a tuple of results, and one that gives its float32 arguments for two sizes."""
    random = np.random.default_rng(seed)
    extents = [_choice(random, ["n", "n", "m", 3, 24, 64]) for _ in range(random.integers(1, 4))]
    extents[random.integers(len(extents))] = "n"
    extents = extents if len(extents) < 3 else [*extents[:2], 5]
    shapes = [extents, [each if random.random() < 0.6 else 1 for each in extents]]
    layouts = [_choice(random, ["rows", "rows", "columns", "padded"]) for _ in shapes]

    def arguments(n, m):
        values = np.random.default_rng(n)
        sized = [[{"n": n, "m": m}.get(each, each) for each in shape] for shape in shapes]
        return [_held(values.standard_normal(s, np.float32), way) for s, way in zip(sized, layouts, strict=True)]

    steps, examples = [], [[np.broadcast_to(0, x.shape) for x in arguments(*sizes)] for sizes in ((23, 37), (120, 50))]
    while len(steps) < length:
        recent = len(steps) + 1 - min(int(random.exponential(0.7)), len(steps) + 1)
        other, rank = int(random.integers(len(steps) + 2)), examples[0][recent].ndim
        step = _choice(random, _steps(*random.integers(rank, size=2).tolist()))
        try:
            shapes_now = [_shape(step, values[recent], values[other]) for values in examples]
        except (ValueError, IndexError):
            continue
        if all(shape and 0 < np.prod(shape) <= MOST_ELEMENTS for shape in shapes_now):
            steps.append((step, recent, other))
            for values, shape in zip(examples, shapes_now, strict=True):
                values.append(np.broadcast_to(0, shape))
    steps = tuple(steps)

    def program(*given):
        values = [*given]
        for step, recent, other in steps:
            values += [step(values[recent], values[other])]
        return values[-1], values[-3]

    return program, arguments


class _Found(Exception):
    pass


def _shape(step, x, y):
    """Of a step's result, without compiling it."""

    def stop(x, y):
        raise _Found(tuple(step(x, y).shape))

    try:
        ow.op(stop)(*[np.broadcast_to(np.float32(0), each.shape) for each in (x, y)])
    except _Found as found:
        return found.args[0]
