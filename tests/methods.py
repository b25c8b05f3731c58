"""Compares expressions inside an op with the same expressions on a library's real arrays.

By default each is tried on one seeded kind of operands. With OPWRIGHT_TEST_FULL=1 it is tried on all of them.
"""

import itertools
import os
import re

import numpy as np

SHAPES = [(3, 4), (), (4,), (2, 3, 4)]
TRIES_ALL = bool(os.environ.get("OPWRIGHT_TEST_FULL"))


def expressions(text):
    return [part.strip() for part in re.split(r"[;\n]", text) if part.strip()]


def operations(signs, forms):
    """Each sign in each form, or by default in one of them."""
    pairs = itertools.product(signs, forms) if TRIES_ALL else zip(signs, itertools.cycle(forms))
    return [form.format(sign) for sign, form in pairs]


def methods_in(texts):
    return {name for text in texts for name in re.findall(r"\.(\w+)\(", text)}


def values(shape, dtype, seed):
    """Distinct multiples of 1/8, which every floating type holds. None is 0, and x and y have no value in common."""
    random, size = np.random.default_rng(seed), int(np.prod(shape))
    whole = ((random.permutation(size) * 2 + 1 + seed) * random.choice([-1, 1], size)).reshape(shape)
    if dtype == "bool":
        return np.asarray(whole > 0)
    if "int" in dtype:
        return np.asarray(abs(whole) if dtype == "uint8" else whole).astype(dtype)
    return np.asarray(whole / 8 + (1j * np.cos(whole) if "complex" in dtype else 0))


def kinds(text, dtypes):
    """Shapes with the types of x and y, in an order that depends on the expression alone."""
    mixed = [("float32", "int32"), ("int32", "float32"), ("float32", "float64"), ("float32", "float16")]
    pairs = [(dtype, dtype) for dtype in dtypes] + (mixed if re.search(r"\by\b", text) else [])
    found = [*itertools.product(SHAPES[:1], pairs), *itertools.product(SHAPES[1:], [("float32", "float32")])]
    random = np.random.default_rng(list(text.encode()))
    return found if TRIES_ALL or random.random() < 0.5 else [found[i] for i in random.permutation(len(found))]


def leaves(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def assert_close(ours, theirs, is_half, label):
    assert ours.shape == theirs.shape, label
    tolerance = 2e-2 if is_half else 2e-5
    np.testing.assert_allclose(ours.astype(complex), theirs.astype(complex), tolerance, tolerance / 10, err_msg=label)
