"""Cases for users' own ops: the five jobs of the examples, and six more functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opwright import recipes
from opwright.bench.case import Case, Function, Random, about, drawn, new_seed
from opwright.bench.dialects import translated

_GRID = 128


def _normal(random: Random, *shape: int) -> Any:
    return random.standard_normal(shape, np.float32)


def clouds(random: Random, n: int, m: int) -> Sequence[Any]:
    x, y, g = (drawn(random, shape, "float32", 0, 1) for shape in ((n, 3), (m, 3), m))
    return x, y, 0.1 * g, np.array(0.05, np.float32)


def markov_model(random: Random, steps: int, sequences: int, states: int) -> Sequence[Any]:
    """A third of the transitions cannot happen."""
    allowed = (random.random((states, states)) > 1 / 3) | np.eye(states, dtype=bool)
    weights = random.uniform(0.1, 1, (states, states)) * allowed
    with np.errstate(divide="ignore"):
        log_transition = np.log(weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return np.full(states, -math.log(states), np.float32), log_transition, _normal(random, steps, sequences, states) - 2


def _tokens(random: Random, rows: int, vocabulary: int, dtype: str) -> Sequence[Any]:
    return drawn(random, (rows, vocabulary), dtype, -8, 8), random.integers(0, vocabulary, rows)


def graph(random: Random, nodes: int, edges: int, features: int) -> Sequence[Any]:
    return _normal(random, nodes, features), _normal(random, edges), *random.integers(0, nodes, (2, edges))


def camera_rig(random: Random, depths: int, rows: int, columns: int, channels: int, grid: int = _GRID) -> Sequence[Any]:
    """Six cameras in a ring at the centre of the grid. Rays leave it at the side, or pass above or below it."""
    camera, depth, row, column = np.ogrid[:6, :depths, :rows, :columns]
    angle, distance = (camera + 1.15 * column / columns) * math.pi / 3, (1 + depth) / depths * 0.6 * grid
    east, north = (np.floor(grid / 2 + distance * wave(angle)).astype(np.int64) for wave in (np.cos, np.sin))
    inside = (np.minimum(east, north) >= 0) & (np.maximum(east, north) < grid)
    cells = np.where(inside & (distance * abs(row / rows - 0.5) < 0.15 * grid), north * grid + east, -1)
    return _normal(random, *cells.shape), _normal(random, 6, rows, columns, channels), cells


def _mixture(random: Random, points: int, components: int, dimensions: int) -> Sequence[Any]:
    log_weights, shape = np.full(components, -math.log(components), np.float32), (components, dimensions)
    variances = drawn(random, shape, "float32", 0.5, 2)
    return _normal(random, points, dimensions), log_weights, _normal(random, *shape), variances


def _regression(random: Random, rows: int, features: int) -> Sequence[Any]:
    return random.standard_normal(features) / 4, random.standard_normal((rows, features)), random.random(rows).round()


def _labelled(random: Random, rows: int, classes: int) -> Sequence[Any]:
    return _normal(random, rows, classes), np.where(random.random(rows) < 0.1, -100, random.integers(0, classes, rows))


def _segments(random: Random, rows: int, heads: int, count: int) -> Sequence[Any]:
    return _normal(random, rows, heads), random.integers(0, count, rows)


def _image(random: Random, side: int, channels: int, points: int) -> Sequence[Any]:
    return _normal(random, side, side, channels), drawn(random, (points, 2), "float32", -2, side + 1)


def _torch_sinkhorn(torch: Any) -> Function:
    """Eager PyTorch is fastest with the cost as a matrix product."""

    def step(x: Any, y: Any, g: Any, eps: Any) -> Any:
        scores = torch.addmm((g - (y * y).sum(1)) / eps, x * (2 / eps), y.T)
        return (x * x).sum(1) - eps * (scores.logsumexp(1) - math.log(len(y)))

    return step


def _numba_sinkhorn(numba: Any) -> Function:
    prange = numba.prange

    def step(x: Any, y: Any, g: Any, eps: Any) -> Any:
        result, (red, green, blue), scale = np.empty(len(x), x.dtype), y.T.copy(), np.float32(1 / eps[()])
        for i in prange(len(x)):
            scores, peak, total = np.empty_like(g), np.float32(-3e38), np.float32(0)
            for j in range(len(g)):
                cost = (x[i, 0] - red[j]) ** 2 + (x[i, 1] - green[j]) ** 2 + (x[i, 2] - blue[j]) ** 2
                scores[j] = (g[j] - cost) * scale
                peak = max(peak, scores[j])
            for j in range(len(g)):
                total += np.exp(scores[j] - peak)
            result[i] = -(peak + np.log(total / len(g))) / scale
        return result

    compiled: Function = numba.njit(parallel=True, fastmath=True)(step)
    return compiled


def _looped_hmm(library: Any) -> Function:
    """JAX scans over the steps, and torch.compile compiles one of them; unrolled, they take minutes to compile."""
    logsumexp = library.nn.logsumexp if library.__name__ == "jax" else library.logsumexp

    def step(alpha: Any, log_transition: Any, emission: Any) -> Any:
        return logsumexp(alpha[:, :, None] + log_transition, 1) + emission

    compiled = step if library.__name__ == "jax" else library.compile(step, dynamic=False)

    def forward(log_start: Any, log_transition: Any, log_emission: Any) -> Any:
        alpha = log_start + log_emission[0]
        if library.__name__ == "jax":
            alpha = library.lax.scan(lambda a, e: (step(a, log_transition, e), None), alpha, log_emission[1:])[0]
        else:
            for emission in log_emission[1:]:
                alpha = compiled(alpha, log_transition, emission)
        return logsumexp(alpha, 1)

    return forward


def _torch_messages(torch: Any) -> Function:
    """index_select has a faster gradient than indexing."""
    return lambda nodes, weights, sources, targets: torch.zeros_like(nodes).index_add_(
        0, targets, (nodes.index_select(0, sources) * weights[:, None]).relu_()
    )


def _torch_bilinear(torch: Any) -> Function:
    def sample(image: Any, points: Any) -> Any:
        grid = points.flip(1)[None, None] * (2 / (len(image) - 1)) - 1
        return torch.nn.functional.grid_sample(image.permute(2, 0, 1)[None], grid, align_corners=True)[0, :, 0].T

    return sample


# Where a peer has a faster form than the recipe's own code
_BEST: dict[Function, dict[str, Callable[[Any], Function]]] = {
    recipes.sinkhorn_step: {"torch": _torch_sinkhorn, "numba": _numba_sinkhorn},
    recipes.hmm_log_likelihood: {"jax": _looped_hmm, "torch.compile": _looped_hmm},
    recipes.pass_messages: {"torch": _torch_messages},
    recipes.rms_norm: {"torch": lambda torch: lambda x, gain: torch.rms_norm(x, gain.shape, gain, 1e-6)},
    recipes.cross_entropy: {
        "torch": lambda torch: functools.partial(torch.nn.functional.cross_entropy, label_smoothing=0.1)
    },
    recipes.sample_bilinear: {"torch": _torch_bilinear},
}


def _spellings(recipe: Function, attributes: dict[str, Any]) -> dict[str, Callable[[Any], Function]]:
    def given(function: Function) -> Function:
        return functools.partial(function, **attributes) if attributes else function

    def ours(ow: Any) -> Function:
        fixed = tuple(attributes.items())
        function: Function = ow.op(lambda *arrays: recipe(*arrays, **dict(fixed))) if attributes else recipe
        return function

    return {
        "opwright": ours,
        "numpy": lambda _: given(translated(recipe, "numpy")),
        "jax": lambda _: given(translated(recipe, "jax")),
        "torch": lambda _: given(translated(recipe, "torch")),
        "torch.compile": lambda torch: given(torch.compile(translated(recipe, "torch"), dynamic=False)),
        **_BEST.get(recipe, {}),
    }


def cases(random: Random, scale: float = 1) -> Iterator[Case]:
    def both(
        group: str, recipe: Function, gradient: tuple[int, ...], make: Function, *sizes: Any, **attributes: Any
    ) -> Iterator[Case]:
        seed, name = new_seed(random), f"{recipe.__name__} {' x '.join(map(str, sizes))}"

        def arguments() -> Any:
            return make(np.random.default_rng(seed), *sizes)

        for kind, wanted in ("value", ()), ("value and gradient", gradient):
            spellings, interface = _spellings(recipe, attributes), "@ow.op" if wanted else "NumPy"
            yield Case(f"{group}, {kind}", name, arguments, spellings, (), wanted, interface)

    def near(size: int) -> int:
        return max(2, round(scale * about(random, size)))

    job, other = functools.partial(both, "fused jobs"), functools.partial(both, "other fused functions")
    yield from job(recipes.sinkhorn_step, (0, 1, 2), clouds, near(4000), near(4000))
    for sequences, states in (512, 8), (64, 64), (16, 256):
        yield from job(recipes.hmm_log_likelihood, (0, 1, 2), markov_model, 50, near(sequences), states)
    yield from job(recipes.token_log_probabilities, (0,), _tokens, near(256), 50_257, "float32")
    yield from job(recipes.token_log_probabilities, (0,), _tokens, near(128), 128_256, "bfloat16")
    yield from job(recipes.pass_messages, (0, 1), graph, near(20_000), near(300_000), 64)
    yield from job(recipes.pool_birds_eye_view, (0, 1), camera_rig, near(59), 16, 44, 80, grid_cells=_GRID**2)

    def rows(random: Random, count: int, width: int) -> Sequence[Any]:
        return _normal(random, count, width), _normal(random, width)

    yield from other(recipes.mixture_log_likelihood, (1, 2, 3), _mixture, near(50_000), near(32), 8)
    yield from other(recipes.logistic_loss, (0,), _regression, near(100_000), near(30))
    yield from other(recipes.rms_norm, (0, 1), rows, near(2048), 1024)
    yield from other(recipes.cross_entropy, (0,), _labelled, near(4096), 1000)
    yield from other(recipes.segment_softmax, (0,), _segments, near(300_000), 8, 20_000, count=20_000)
    yield from other(recipes.sample_bilinear, (0, 1), _image, near(128), 32, near(100_000))
