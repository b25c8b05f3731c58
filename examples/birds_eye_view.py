"""Pools the features of six cameras into a bird's-eye-view grid, without a stored point cloud. Needs PyTorch."""

import functools

import numpy as np
import torch
from against_pytorch import compare

from opwright.bench.fused import camera_rig
from opwright.recipes import pool_birds_eye_view


def with_pytorch(depth_logits, features, cells, *, grid_cells):
    points, on_grid = depth_logits.softmax(1)[..., None] * features[:, None], cells >= 0
    return features.new_zeros(grid_cells, features.shape[-1]).index_add(0, cells[on_grid], points[on_grid])


def main(depths=59, rows=16, columns=44, channels=80, side=128):
    arguments = [
        torch.from_numpy(a) for a in camera_rig(np.random.default_rng(0), depths, rows, columns, channels, side)
    ]
    ours, theirs = (functools.partial(f, grid_cells=side**2) for f in (pool_birds_eye_view, with_pytorch))
    compare(pool_birds_eye_view, ours, theirs, arguments)


if __name__ == "__main__":
    main()
