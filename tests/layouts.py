"""The same values in the many ways that users hold them."""

import ctypes
import mmap

import ml_dtypes
import numpy as np

FLOATS = [np.dtype(name) for name in ("float32", "float64", "float16", ml_dtypes.bfloat16)]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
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


def random_axes(random, rank):
    """As a user might spell them: None, one axis or a tuple in any order, counted from either end."""
    axes = [int(axis) - rank * int(random.integers(2)) for axis in random.permutation(rank) if random.random() < 0.5]
    if len(axes) == 1:
        return axes[0]
    return tuple(axes) if axes or random.random() < 0.2 else None


def fenced(values, side):
    """A packed copy of `values` with an inaccessible page right "before" or "after" it."""
    page = mmap.PAGESIZE
    inner = -(-max(values.nbytes, 1) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    first = page if side == "before" else page + inner - values.nbytes
    array = memory[first : first + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def assert_same(found, expected):
    """The same type, shape and values, with the same signs of zero."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype.newbyteorder("="), expected.shape)
    if found.dtype.kind not in "biu":
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))
    np.testing.assert_array_equal(found, expected)


def assert_close(found, exact, dtype, ulps=4, scale=None):
    """Within `ulps` of the type's epsilon times `scale`, by default the exact value. A half type rounds once."""
    exact, dtype = np.asarray(exact), np.dtype(dtype)
    assert (found.dtype, found.shape) == (dtype, exact.shape)
    info, working = ml_dtypes.finfo(dtype), np.finfo(np.float64 if dtype.itemsize == 8 else np.float32)
    with np.errstate(all="ignore"):
        allowed = ulps * float(working.eps) * abs(exact if scale is None else scale) + float(info.smallest_subnormal)
        allowed += (dtype.itemsize == 2) * 0.5 * float(info.eps) * abs(exact)
        wide, nearest = found.astype(np.float64), exact.astype(np.float64).astype(dtype).astype(np.float64)
        right = (wide == nearest) | (np.isnan(wide) & np.isnan(nearest))
        right |= np.isfinite(exact) & (abs(wide - exact) <= allowed)
    assert right.all(), f"{wide[~right][:4]} instead of {exact[~right][:4]} at {np.argwhere(~right)[:4].tolist()}"
