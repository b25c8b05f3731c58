"""Programs that are loops: as people write them in NumPy, and with `scan` for a library that has one.

Each takes the arrays to differentiate first, and gives one number, except for the Mandelbrot set.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opwright.bench.case import Function, Random

_DIFFUSION = 0.2  # times the time step, over the square of the grid's spacing


def garch(p: Any, returns: Any) -> Any:
    variance, total = p[0] / (1 - p[1] - p[2]), 0.0
    for t in range(len(returns)):
        total += np.log(variance) + returns[t] ** 2 / variance
        variance = p[0] + p[1] * returns[t] ** 2 + p[2] * variance
    return 0.5 * total


def _garch_by_scan(xp: Any, scan: Function, p: Any, returns: Any) -> Any:
    def step(variance: Any, r: Any) -> Any:
        return p[0] + p[1] * r**2 + p[2] * variance, xp.log(variance) + r**2 / variance

    return 0.5 * scan(step, p[0] / (1 - p[1] - p[2]), returns)[1].sum()


def _kalman_step(xp: Any, model: Any, x: Any, p: Any, y: Any) -> Any:
    motion, noise, sensor = model
    x, p = motion @ x, motion @ p @ motion.T + noise
    surprise, spread = y - sensor @ x, sensor @ p @ sensor + 1
    gain = p @ sensor / spread
    return (x + gain * surprise, p - gain[:, None] * (sensor @ p)), xp.log(spread) + surprise**2 / spread


def kalman(motion: Any, noise: Any, sensor: Any, ys: Any) -> Any:
    x, p, total = np.zeros(len(motion)), np.eye(len(motion)), 0.0
    for y in ys:
        (x, p), term = _kalman_step(np, (motion, noise, sensor), x, p, y)
        total += term
    return 0.5 * total


def _kalman_by_scan(xp: Any, scan: Function, motion: Any, noise: Any, sensor: Any, ys: Any) -> Any:
    first = np.zeros(len(motion)), np.eye(len(motion))
    return (
        0.5
        * scan(lambda state, y: _kalman_step(xp, (motion, noise, sensor), state[0], state[1], y), first, ys)[1].sum()
    )


def _diffused(u: Any, rate: Any) -> Any:
    middle = u[1:-1, 1:-1]
    return middle + rate * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle)


def heat(u: Any, rate: Any, *, steps: int) -> Any:
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = _diffused(u, rate)
    return (u**2).sum()


def _heat_by_scan(xp: Any, scan: Function, u: Any, rate: Any, *, steps: int) -> Any:
    def step(u: Any, _: Any) -> Any:
        if xp is not np:  # JAX's arrays cannot be written
            return u.at[1:-1, 1:-1].set(_diffused(u, rate)), None
        u[1:-1, 1:-1] = _diffused(u, rate)
        return u, None

    return (scan(step, u, None, steps)[0] ** 2).sum()


def _lstm_step(xp: Any, weights: Any, h: Any, c: Any, x: Any) -> Any:
    from_input, from_state, bias = weights
    gates, n = x @ from_input + h @ from_state + bias, h.shape[1]
    keep, admit, show = (1 / (1 + xp.exp(-gates[:, k * n : (k + 1) * n])) for k in range(3))
    c = keep * c + admit * xp.tanh(gates[:, 3 * n :])
    return show * xp.tanh(c), c


def lstm(from_input: Any, from_state: Any, bias: Any, xs: Any) -> Any:
    h = c = np.zeros((xs.shape[1], len(from_state)), xs.dtype)
    outputs = []
    for t in range(len(xs)):
        h, c = _lstm_step(np, (from_input, from_state, bias), h, c, xs[t])
        outputs.append(h)
    return (np.stack(outputs) ** 2).mean()


def _lstm_by_scan(xp: Any, scan: Function, from_input: Any, from_state: Any, bias: Any, xs: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        h, c = _lstm_step(xp, (from_input, from_state, bias), state[0], state[1], x)
        return (h, c), h

    zeros = np.zeros((xs.shape[1], len(from_state)), xs.dtype)
    return (scan(step, (zeros, zeros), xs)[1] ** 2).mean()


def _log_total(xp: Any, x: Any) -> Any:
    peak = x.max(axis=0)
    return peak + xp.log(xp.exp(x - peak).sum(axis=0))


def hidden_markov(moves: Any, emissions: Any, seen: Any) -> Any:
    belief = emissions[:, seen[0]]
    for t in range(1, len(seen)):
        belief = _log_total(np, belief[:, None] + moves) + emissions[:, seen[t]]
    return _log_total(np, belief)


def _hidden_markov_by_scan(xp: Any, scan: Function, moves: Any, emissions: Any, seen: Any) -> Any:
    def step(belief: Any, symbol: Any) -> Any:
        return _log_total(xp, belief[:, None] + moves) + emissions[:, symbol], None

    return _log_total(xp, scan(step, emissions[:, seen[0]], seen[1:])[0])


def _selective_step(xp: Any, decay: Any, h: Any, dt: Any, x: Any, b: Any, c: Any) -> Any:
    h = xp.exp(dt[..., None] * decay) * h + (dt * x)[..., None] * b[:, None]
    return h, (h * c[:, None]).sum(axis=-1)


def selective_scan(decay: Any, dt: Any, x: Any, b: Any, c: Any) -> Any:
    h, outputs = np.zeros((x.shape[1], *decay.shape), x.dtype), []
    for t in range(len(x)):
        h, y = _selective_step(np, decay, h, dt[t], x[t], b[t], c[t])
        outputs.append(y)
    return (np.stack(outputs) ** 2).mean()


def _selective_by_scan(xp: Any, scan: Function, decay: Any, dt: Any, x: Any, b: Any, c: Any) -> Any:
    first = np.zeros((x.shape[1], *decay.shape), x.dtype)
    return (scan(lambda h, row: _selective_step(xp, decay, h, *row), first, (dt, x, b, c))[1] ** 2).mean()


def mandelbrot(c: Any, *, steps: int) -> Any:
    z, counts = np.zeros_like(c), np.zeros(c.shape, np.int64)
    for n in range(steps):
        inside = z.real**2 + z.imag**2 < 4
        counts[inside] = n
        z[inside] = z[inside] * z[inside] + c[inside]
    return counts


def _mandelbrot_by_scan(xp: Any, scan: Function, c: Any, *, steps: int) -> Any:
    def step(state: Any, n: Any) -> Any:
        z, counts = state
        inside = z.real**2 + z.imag**2 < 4
        return (xp.where(inside, z * z + c, z), xp.where(inside, n, counts)), None

    return scan(step, (xp.zeros_like(c), xp.zeros_like(c, np.int64)), np.arange(steps))[0][1]


class Job(NamedTuple):
    name: str
    plain: Function
    by_scan: Function  # it takes a library of NumPy's functions and `scan` first
    arguments: Callable[[], list[Any]]
    differentiated: int  # how many of them
    attributes: dict[str, int] = {}  # noqa: RUF012  # never changed


def jobs(random: Random) -> list[Job]:
    def normal(*shape: int, scale: float = 1, dtype: Any = np.float64) -> Any:
        return (scale * random.normal(size=shape)).astype(dtype)

    def for_lstm(n: int) -> list[Any]:
        shapes = (n // 2, 4 * n), (n, 4 * n), (4 * n,), (200, 32, n // 2)
        return [normal(*shape, scale=0.1 if len(shape) < 3 else 1, dtype=np.float32) for shape in shapes]

    def for_markov(states: int) -> list[Any]:
        tables = [np.log(random.dirichlet(np.ones(n), states)) for n in (states, 50)]
        return [*tables, random.integers(50, size=2000)]

    def for_selective() -> list[Any]:
        shapes = (256, 16), (1024, 4, 256), (1024, 4, 256), (1024, 4, 16), (1024, 4, 16)
        decay, dt, *others = (normal(*shape, dtype=np.float32) for shape in shapes)
        return [-abs(decay), abs(dt) / 10, *others]

    def for_kalman() -> list[Any]:
        return [0.9 * np.eye(4) + normal(4, 4, scale=0.03), 0.1 * np.eye(4), normal(4), normal(5000)]

    def plane() -> list[Any]:
        return [np.linspace(-2.25, 0.75, 600) + 1j * np.linspace(-1.25, 1.25, 500)[:, None]]

    return [
        Job("GARCH, 5000 steps", garch, _garch_by_scan, lambda: [np.array([0.1, 0.1, 0.8]), normal(5000)], 1),
        Job("Kalman filter, 4 states, 5000 steps", kalman, _kalman_by_scan, for_kalman, 3),
        Job(
            "heat, 256 x 256, 500 steps",
            heat,
            _heat_by_scan,
            lambda: [normal(256, 256), np.array(_DIFFUSION)],
            2,
            {"steps": 500},
        ),
        Job("LSTM, 32 x 128, 200 steps", lstm, _lstm_by_scan, lambda: for_lstm(128), 3),
        Job("hidden Markov, 16 states, 2000 steps", hidden_markov, _hidden_markov_by_scan, lambda: for_markov(16), 2),
        Job("selective scan, 4 x 256 x 16, 1024 steps", selective_scan, _selective_by_scan, for_selective, 5),
        Job("Mandelbrot, 500 x 600, 200 steps", mandelbrot, _mandelbrot_by_scan, plane, 0, {"steps": 200}),
    ]
