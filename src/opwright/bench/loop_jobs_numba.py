"""The programs of `loop_jobs` as Numba likes them best: element by element, with no temporary arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def garch(p: Any, returns: Any) -> Any:
    variance, total = p[0] / (1 - p[1] - p[2]), 0.0
    for r in returns:
        total += math.log(variance) + r * r / variance
        variance = p[0] + p[1] * r * r + p[2] * variance
    return 0.5 * total


def kalman(motion: Any, noise: Any, sensor: Any, ys: Any) -> Any:
    n, total = len(motion), 0.0
    x, p, moved, half, column, row = np.zeros(n), np.eye(n), np.empty(n), np.empty((n, n)), np.empty(n), np.empty(n)
    for y in ys:
        for i in range(n):
            moved[i] = 0
            for j in range(n):
                moved[i] += motion[i, j] * x[j]
                inner = 0.0
                for k in range(n):
                    inner += motion[i, k] * p[k, j]
                half[i, j] = inner
        for i in range(n):
            for j in range(n):
                inner = noise[i, j]
                for k in range(n):
                    inner += half[i, k] * motion[j, k]
                p[i, j] = inner
        surprise, spread = y, 1.0
        for i in range(n):
            column[i] = row[i] = 0
            for j in range(n):
                column[i] += p[i, j] * sensor[j]
                row[i] += sensor[j] * p[j, i]
            surprise, spread = surprise - sensor[i] * moved[i], spread + sensor[i] * column[i]
        for i in range(n):
            gain = column[i] / spread
            x[i] = moved[i] + gain * surprise
            for j in range(n):
                p[i, j] -= gain * row[j]
        total += math.log(spread) + surprise * surprise / spread
    return 0.5 * total


def heat(first: Any, given_rate: Any, steps: int) -> Any:
    u, new, rate = first.copy(), first.copy(), given_rate[()]
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                new[i, j] = u[i, j] + rate * (u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1] - 4 * u[i, j])
        u, new = new, u
    return (u**2).sum()


def lstm(from_input: Any, from_state: Any, bias: Any, xs: Any) -> Any:
    n, one, total = len(from_state), np.float32(1), 0.0
    h, c = np.zeros((xs.shape[1], n), xs.dtype), np.zeros((xs.shape[1], n), xs.dtype)
    for t in range(len(xs)):
        gates = xs[t] @ from_input + h @ from_state + bias
        for i in range(len(h)):
            for j in range(n):
                keep, admit = one / (one + np.exp(-gates[i, j])), one / (one + np.exp(-gates[i, n + j]))
                c[i, j] = keep * c[i, j] + admit * np.tanh(gates[i, 3 * n + j])
                h[i, j] = np.tanh(c[i, j]) / (one + np.exp(-gates[i, 2 * n + j]))
                total += h[i, j] ** 2
    return total / (len(xs) * h.size)


def hidden_markov(moves: Any, emissions: Any, seen: Any) -> Any:
    belief, new = emissions[:, seen[0]].copy(), np.empty(len(moves))
    for symbol in seen[1:]:
        for j in range(len(moves)):
            peak, total = -np.inf, 0.0
            for i in range(len(moves)):
                peak = max(peak, belief[i] + moves[i, j])
            for i in range(len(moves)):
                total += math.exp(belief[i] + moves[i, j] - peak)
            new[j] = peak + math.log(total) + emissions[j, symbol]
        belief, new = new, belief
    return belief.max() + math.log(np.exp(belief - belief.max()).sum())


def selective_scan(decay: Any, dt: Any, x: Any, b: Any, c: Any) -> Any:
    h, total = np.zeros((x.shape[1], decay.shape[0], decay.shape[1]), x.dtype), 0.0
    for t in range(len(x)):
        for i in range(x.shape[1]):
            for d in range(x.shape[2]):
                y, step, taken = np.float32(0), dt[t, i, d], dt[t, i, d] * x[t, i, d]
                for n in range(decay.shape[1]):
                    h[i, d, n] = np.exp(step * decay[d, n]) * h[i, d, n] + taken * b[t, i, n]
                    y += h[i, d, n] * c[t, i, n]
                total += float(y * y)
    return total / x.size


def mandelbrot(c: Any, steps: int) -> Any:
    counts = np.zeros(c.shape, np.int64)
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            z = 0j
            for n in range(steps):
                if z.real**2 + z.imag**2 >= 4:
                    break
                counts[i, j], z = n, z * z + c[i, j]
    return counts
