"""Recovers a map of wave speeds from what a ring of microphones hears, by gradient descent through a simulation.

The simulation is ordinary NumPy: a `for` loop that writes to slices. It is written once, and run both with and
without Opwright. The picture has the true map, a wave on its way through it, and the map that was recovered.
"""

import sys
import time

import numpy as np
import scipy.ndimage
import scipy.optimize
from PIL import Image

import opwright as ow

SIZE, STEPS, SOURCES, MICROPHONES = 96, 320, 8, 48
USUAL_SPEED = 0.45  # cells in a step; the simulation is stable up to 0.7
ROWS, COLUMNS = np.indices((SIZE, SIZE)) - (SIZE - 1) / 2
RADIUS = np.hypot(ROWS, COLUMNS)
DAMPING = 1 - 0.002 * np.maximum(RADIUS - 38, 0) ** 1.5  # soaks up the waves before the walls reflect them


def ring(count, radius):
    angles = np.arange(count) * 2 * np.pi / count
    return np.rint(SIZE / 2 + radius * np.array([np.sin(angles), np.cos(angles)])).astype(int)


def simulate(speed, pulse, sources, microphones):
    """What each microphone hears of each source at each step, and the last pressure."""
    shots = np.arange(sources.shape[1])
    pressure, before = np.zeros((len(shots), SIZE, SIZE)), np.zeros((len(shots), SIZE, SIZE))
    heard = np.empty((len(pulse), len(shots), microphones.shape[1]))
    for t in range(len(pulse)):
        middle = pressure[:, 1:-1, 1:-1]
        around = pressure[:, 2:, 1:-1] + pressure[:, :-2, 1:-1] + pressure[:, 1:-1, 2:] + pressure[:, 1:-1, :-2]
        change = middle - before[:, 1:-1, 1:-1] + speed[1:-1, 1:-1] ** 2 * (around - 4 * middle)
        before[:, 1:-1, 1:-1] = middle + DAMPING[1:-1, 1:-1] * change
        before[shots, sources[0], sources[1]] += pulse[t]
        pressure, before = before, pressure
        heard[t] = pressure[:, microphones[0], microphones[1]]
    return heard, pressure


def misfit(speed, recorded, *setting):
    return ((simulate(speed, *setting)[0] - recorded) ** 2).sum()


def true_speed():
    """A face: two fast eyes and a slow mouth."""
    eyes = np.hypot(ROWS + 10, abs(COLUMNS) - 11) < 6
    mouth = (abs(RADIUS - 18) < 3.5) & (ROWS > 7)
    return USUAL_SPEED * (1 + 0.08 * scipy.ndimage.gaussian_filter(1.0 * eyes - mouth, 1))


def recover(recorded, setting, iterations):
    value_and_gradient, unknown = ow.value_and_grad(ow.op(misfit)), RADIUS < 31

    def speed_of(changes):
        speed = np.full((SIZE, SIZE), USUAL_SPEED)
        speed[unknown] += changes / 100
        return speed

    def objective(changes):
        value, gradient = value_and_gradient(speed_of(changes), recorded, *setting)
        return float(value), gradient[unknown] / 100

    first, start = np.zeros(unknown.sum()), time.perf_counter()
    found = scipy.optimize.minimize(objective, first, jac=True, method="L-BFGS-B", options={"maxiter": iterations})
    print(f"{found.nfev} simulations with their gradients, compiling included: {time.perf_counter() - start:.1f} s")
    print(f"misfit: {objective(first)[0]:.3g} at first, {found.fun:.3g} in the end")
    return speed_of(found.x)


def panel(values, limit):
    """Red above 0 and blue below."""
    level = np.clip(values / limit, -1, 1)[..., None]
    colours = 255 - abs(level) * (255 - np.where(level > 0, [178, 24, 43], [33, 102, 172]))
    return np.pad(colours, ((1, 1), (1, 1), (0, 0)), constant_values=128)


def main(path="wave_speed.png", iterations=30):
    phase = (np.pi * (np.arange(STEPS) - 28) / 24) ** 2
    setting = (1 - 2 * phase) * np.exp(-phase), ring(SOURCES, 36), ring(MICROPHONES, 35)  # Ricker's pulse
    truth, fused = true_speed(), ow.op(simulate)
    recorded = simulate(truth, *setting)[0]
    np.testing.assert_allclose(fused(truth, *setting)[0], recorded, atol=1e-12)
    for name, function in ("NumPy", simulate), ("Opwright", fused):
        start = time.perf_counter()
        function(truth, *setting)
        print(f"one simulation with {name}: {(time.perf_counter() - start) * 1e3:.0f} ms")

    found = recover(recorded, setting, iterations)
    error = np.linalg.norm(found - truth) / np.linalg.norm(truth - USUAL_SPEED)
    print(f"error of the map: {error:.0%} of what it was")

    wave = fused(truth, setting[0][:130], *setting[1:])[1][0]
    panels = panel(truth - USUAL_SPEED, 0.04), panel(wave, abs(wave).max()), panel(found - USUAL_SPEED, 0.04)
    picture = Image.fromarray(np.hstack(panels).astype(np.uint8))
    picture.resize((3 * picture.width, 3 * picture.height), Image.Resampling.BICUBIC).save(path)
    print(f"wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
