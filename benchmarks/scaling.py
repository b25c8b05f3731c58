"""Streaming work beside a copy, heavy work on one thread and on two, and time and memory at ten times the size."""

import functools
import re
from pathlib import Path

import numpy as np

import opwright as ow
from opwright import recipes
from opwright.bench import fused
from opwright.bench.case import drawn
from opwright.bench.timing import copying, medians, turn

RANDOM = np.random.default_rng(0)
LARGE = 1 << 26


def uniform(*shape, dtype="float32"):
    return drawn(RANDOM, shape, dtype, -3, 3)


def with_gradient(recipe, argnums):
    return ow.value_and_grad(ow.op(lambda *args: recipe(*args).sum()), argnums)


def streaming():
    x, y = uniform(LARGE), uniform(LARGE)
    matrix, half = x.reshape(-1, 1024), uniform(LARGE, dtype="bfloat16")
    return {
        **{name: (getattr(ow, name), x) for name in ("negative", "relu", "exp", "sum", "max", "argmax", "logsumexp")},
        "add": (ow.add, x, y),
        "add to a row": (ow.add, matrix, y[:1024]),
        "where": (ow.where, x > 0, x, y),
        "relu, bfloat16": (ow.relu, half),
        "relu, transposed": (ow.relu, matrix.T),
        "relu, windowed": (ow.relu, matrix[3:, 5:-7]),
        "relu_grad": (ow.kernel("relu_grad"), x, y),
        "astype float16": (ow.astype, x, "float16"),
        "sum along rows": (ow.sum, matrix, 1),
        "sum along columns": (ow.sum, matrix, 0),
        "softmax along rows": (ow.softmax, matrix, 1),
        "concatenate": (lambda *pieces: ow.concatenate(pieces), x[: LARGE // 2], y[: LARGE // 2]),
        "pad": (ow.pad, matrix, 2),
    }


def heavy(scale):
    size = scale << 20
    return {
        "sin": (ow.sin, uniform(size)),
        "asinh, float64": (ow.asinh, uniform(size, dtype="float64")),
        "atan2": (ow.atan2, uniform(size), uniform(size)),
        "logsumexp along rows": (ow.logsumexp, uniform(size // 1024, 1024), 1),
        "logsumexp along columns": (ow.logsumexp, uniform(size // 1024, 1024), 0),
        "Sinkhorn step": (recipes.sinkhorn_step, *fused.clouds(RANDOM, 2000 * scale, 2000)),
        "the same with its gradient": (
            with_gradient(recipes.sinkhorn_step, (0, 1, 2)),
            *fused.clouds(RANDOM, 2000 * scale, 2000),
        ),
    }


def growing(scale):
    size, rows = scale * 12_000_000, scale * 200_000
    index = RANDOM.integers(10_000, size=rows)
    return {
        "exp": (ow.exp, uniform(size)),
        "softmax along rows": (ow.softmax, uniform(size // 1000, 1000), 1),
        "logsumexp with its gradient": (ow.value_and_grad(ow.logsumexp), uniform(size)),
        "scatter": (ow.scatter_reduce, uniform(10_000, 64), index, uniform(rows, 64)),
        "take": (ow.take, uniform(10_000, 64), index, 0),
        "nonzero": (ow.nonzero, uniform(size) > 2),
        "Sinkhorn step with its gradient": (
            with_gradient(recipes.sinkhorn_step, (0, 1, 2)),
            *fused.clouds(RANDOM, 4000 * scale, 4000),
        ),
    }


def on_threads(count, work):
    ow.set_num_threads(count)
    work[0](*work[1:])
    return turn(functools.partial(*work))


def mebibytes(call):
    """The most that it adds to the resident memory of the process, as Linux counts it."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    call()
    ow.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def main():
    for name, (function, *args) in streaming().items():
        arrays = [x for x in (*args, function(*args)) if isinstance(x, np.ndarray)]
        ours, copy = medians({"opwright": functools.partial(function, *args), "copy": copying(arrays)}).values()
        print(f"{name}: {ours * 1e3:.1f} ms, {ours / copy:.2f} times as long as a copy of as many bytes")
    for name, work in heavy(1).items():
        one, two = np.min([[on_threads(count, work) for count in (1, 2)] for _ in range(15)], 0)
        print(f"{name}: {one * 1e3:.2f} ms on one thread, {one / two:.2f} times as fast on two")
    for (name, usual), tenfold in zip(growing(1).items(), growing(10).values(), strict=True):
        calls = functools.partial(*usual), functools.partial(*tenfold)
        memory, times = [*map(mebibytes, calls)], np.median([[*map(turn, calls)] for _ in range(5)], 0)
        print(f"{name}: {times[1] / times[0]:.1f} times the time at ten times the size;", end=" ")
        print(f"{memory[0]:.0f} and {memory[1]:.0f} MiB")


if __name__ == "__main__":
    main()
