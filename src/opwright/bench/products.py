"""Plain matrix products of many shapes. torch.compile is left out, since it calls the routine that eager mode does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from opwright.bench.case import Arithmetic, Case, Random, Spellings, about, between, new_seed, one_of
from opwright.bench.interfaces import OURS
from opwright.bench.throughput import centred

Sides = tuple[int, int, int, int]  # the batch, which is 0 for none, and then the rows, the inner axis and the columns

_LAYOUTS = ("a @ b", "a @ b", "a @ b.T", "a.T @ b")
_SPELLINGS: Spellings = {
    OURS: lambda ow: ow.matmul,
    "numpy": lambda numpy: numpy.matmul,
    "torch": lambda torch: torch.matmul,
    "jax": lambda jax: jax.numpy.matmul,
}


def _shapes(random: Random) -> dict[str, list[Sides]]:
    def long(size: int = 2000) -> int:
        return about(random, size)

    def short(low: int = 2, high: int = 32) -> int:
        return between(random, low, high)

    return {
        "square": [(0, n, n, n) for n in (long(200), long(500), one_of(random, [256, 512, 1024]), long(1400))],
        "skinny": [
            (0, short(2, 16), long(768), long(3000)),
            (0, long(4000), long(500), short()),
            (0, long(1500), short(), long(1500)),
            (0, short(8, 64), long(30_000), short(8, 64)),
        ],
        "small": [(0, short(low, high), short(low, high), short(low, high)) for low, high in ((3, 16), (16, 48))]
        + [(0, short(48, 128), short(48, 128), short(48, 128))],
        "batched": [
            (long(5000), short(3, 12), short(3, 12), short(3, 12)),
            (long(300), short(16, 64), short(16, 64), short(16, 64)),
            (long(16), long(256), 64, long(256)),
        ],
        "matrix-vector": [(0, long(300), long(300), 1), (0, long(), long(), 1), (0, 1, long(), long())],
    }


def _half_shapes(random: Random) -> Iterator[Sides]:
    """They are modest, since on some CPUs PyTorch does about a billion operations a second with these types."""
    yield 0, about(random, 400), about(random, 400), about(random, 400)
    yield 0, between(random, 4, 16), about(random, 768), about(random, 3000)
    yield about(random, 16), about(random, 128), 64, about(random, 128)
    yield 0, 1, about(random, 2000), about(random, 2000)


def case(group: str, kind: str, sides: Sides, dtype: str, layout: str, seed: int) -> Case:
    batch, m, k, n = sides

    def arguments() -> list[Any]:
        random = np.random.default_rng(seed)

        def matrix(rows: int, columns: int, is_transposed: bool) -> Any:
            if is_transposed:
                return matrix(columns, rows, False).swapaxes(-1, -2)
            return centred(random, *([batch] if batch else []), rows, columns, dtype=dtype)

        a, b = matrix(m, k, "a.T" in layout), matrix(k, n, "b.T" in layout)
        return [a[0] if m == 1 and not batch else a, b[:, 0] if n == 1 and not batch else b]

    name = f"{kind}, {f'{batch} of ' if batch else ''}{m} x {k} x {n}, {layout}"
    spellings = dict(_SPELLINGS)
    if dtype.endswith("16"):
        del spellings["numpy"]  # It has no BLAS for these, and takes a hundred times as long.
    return Case(group, name, arguments, spellings, arithmetic=Arithmetic(2 * max(batch, 1) * m * k * n, dtype))


def cases(random: Random) -> Iterator[Case]:
    for dtype in "float32", "float64":
        for kind, shapes in _shapes(random).items():
            for sides in shapes:
                yield case(f"{dtype} products", kind, sides, dtype, one_of(random, _LAYOUTS), new_seed(random))
    for dtype in "float16", "bfloat16":
        for sides in _half_shapes(random):
            yield case("half products", dtype, sides, dtype, one_of(random, _LAYOUTS), new_seed(random))
