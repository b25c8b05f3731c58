"""The same values in the many ways that users hold them."""

import numpy as np

LAYOUTS = ["packed", "transposed", "reversed", "stepped", "windowed", "unaligned", "swapped", "interleaved"]


def held(values, layout, random=None):
    """A writeable array equal to `values`."""
    random = random or np.random.default_rng(0)
    shape, dtype = values.shape, values.dtype
    if layout == "transposed":
        order = random.permutation(values.ndim)
        array = np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))
    elif layout in ("reversed", "stepped"):
        choices = [-1, -1, 1] if layout == "reversed" else [1, 2, 3, -2]
        steps = [int(random.choice(choices)) for _ in shape]
        whole = np.empty([n * abs(step) for n, step in zip(shape, steps, strict=True)], dtype)
        array = whole[(*[slice(None, None, step) for step in steps], ...)]
    elif layout == "windowed":
        array = np.empty([n + 3 for n in shape], dtype)[(*[slice(1, n + 1) for n in shape], ...)]
    elif layout == "unaligned":
        array = np.empty(values.nbytes + 1, np.uint8)[1:].view(dtype).reshape(shape)
    elif layout == "swapped" and dtype.kind != "V":
        array = np.empty(shape, dtype.newbyteorder())
    elif layout == "interleaved":
        array = np.empty(shape, [("value", dtype), ("padding", "u1", int(random.choice([1, 8, 200])))])["value"]
    else:
        array = np.empty(shape, dtype)
    array[...] = values
    return array


def held_somehow(values, random):
    return held(values, random.choice([*LAYOUTS, "packed", "packed", "transposed"]), random)


def random_shape(random, rank, most=60_000):
    while True:
        shape = tuple(int(n) for n in random.choice([1, 2, 3, 4, 7, 16, 17, 24, 33, 100, 300, 2500], rank))
        if np.prod(shape) <= most:
            return shape


def random_values(random, shape, dtype):
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if kind in "iu":
        return np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    return np.asarray(random.standard_normal(shape)).astype(dtype)
