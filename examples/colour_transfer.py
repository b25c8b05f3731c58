"""Gives one photo the colours of another, by log-domain Sinkhorn between their pixels. Needs POT and pillow.

The photos are scikit-learn's samples, under CC BY 2.0 (https://creativecommons.org/licenses/by/2.0/): china.jpg by
danielbuechele and flower.jpg by vultilion, both from Flickr. The picture that this writes is a modified copy of them.
"""

import inspect
import sys
import time

import numpy as np
import ot
from PIL import Image
from sklearn.datasets import load_sample_image

import opwright as ow
from opwright.recipes import sinkhorn_step

EPS, STEPS = 0.01, 100


def potentials(x, y):
    f = np.zeros(len(x), x.dtype)
    for _ in range(STEPS):
        g = sinkhorn_step(y, x, f, EPS)
        f = sinkhorn_step(x, y, g, EPS)
    return f, g


@ow.op
def transported(x, y, g):
    """The mean of the points that each point of x is sent to, which is half a step down the potential."""
    return x - 0.5 * ow.grad(lambda x: sinkhorn_step(x, y, g, EPS).sum())(x)


def check_against_pot(x, y):
    x, y = x.astype(np.float64), y.astype(np.float64)
    plan = ot.sinkhorn([], [], ot.dist(x, y), EPS, method="sinkhorn_log", numItermax=STEPS, stopThr=0, warn=False)
    ours = transported(x, y, potentials(x, y)[1])
    np.testing.assert_allclose(ours, len(x) * plan @ y, rtol=1e-10)
    print(f"on {len(x)} x {len(y)} pixels, the map is within {abs(ours - len(x) * plan @ y).max():.1e} of POT's")


def main(path="colour_transfer.jpg", samples=4000, shrink=1):
    print(inspect.getsource(sinkhorn_step))
    photos = [load_sample_image(name)[::shrink, ::shrink] for name in ("china.jpg", "flower.jpg")]
    pixels = [photo.reshape(-1, 3).astype(np.float32) / 255 for photo in photos]
    x, y = (np.random.default_rng(0).choice(cloud, samples) for cloud in pixels)
    check_against_pot(x[:150], y[:200])

    start = time.perf_counter()
    f, g = potentials(x, y)
    recoloured = transported(pixels[0], y, g), transported(pixels[1], x, f)
    seconds = time.perf_counter() - start
    print(
        f"{2 * STEPS} steps on {samples} x {samples} pairs and 2 maps on {len(pixels[0])} x {samples}: {seconds:.2f} s"
    )

    results = [(255 * cloud).round().clip(0, 255).astype(np.uint8).reshape(photos[0].shape) for cloud in recoloured]
    picture = Image.fromarray(np.hstack([photos[0], results[0], photos[1], results[1]]))
    picture.thumbnail((1200, 1200))
    picture.save(path, quality=80)
    print(f"wrote {path}: each photo, and beside it the same in the other's colours")


if __name__ == "__main__":
    main(*sys.argv[1:2])
