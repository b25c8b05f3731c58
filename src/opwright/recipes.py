"""Fused ops for whole jobs, written as a user would write them. The examples run them and the benchmark times them."""

from __future__ import annotations

import math

import numpy as np

import opwright as ow
from opwright.ops.define import Array


@ow.op
def sinkhorn_step(x: Array, y: Array, g: Array, eps: Array) -> Array:
    """The dual potential on the points x, given the potential g on the equally weighted points y."""
    cost = ((x[:, None, :] - y[None, :, :]) ** 2).sum(-1)
    return -eps * (ow.logsumexp((g - cost) * (1 / eps), axis=1) - math.log(len(y)))


@ow.op
def hmm_log_likelihood(log_start: Array, log_transition: Array, log_emission: Array) -> Array:
    """The forward algorithm on emissions of shape (steps, sequences, states). Its gradient there is the posterior."""
    alpha = log_start + log_emission[0]
    for emission in log_emission[1:]:
        alpha = ow.logsumexp(alpha[:, :, None] + log_transition, axis=1) + emission
    return ow.logsumexp(alpha, axis=1)


@ow.op
def token_log_probabilities(logits: Array, tokens: Array) -> Array:
    """The float32 log-probability of one token in each row of logits."""
    return ow.take_along_axis(ow.log_softmax(ow.astype(logits, "float32"), axis=1), tokens[:, None], axis=1)[:, 0]


@ow.op
def pass_messages(nodes: Array, weights: Array, sources: Array, targets: Array) -> Array:
    """For each node, the sum over its incoming edges of relu(weight * the source's features)."""
    return ow.scatter_reduce(ow.zeros_like(nodes), targets, ow.relu(nodes[sources] * weights[:, None]))


@ow.op
def pool_birds_eye_view(depth_logits: Array, features: Array, cells: Array, *, grid_cells: int) -> Array:
    """Spreads each pixel's features along its ray, and adds them up by grid cell; the cell -1 is off the grid.

    Depth logits and cells have the shape (cameras, depths, rows, columns); features (cameras, rows, columns, channels).
    """
    points = ow.softmax(depth_logits, axis=1)[..., None] * features[:, None]
    return ow.scatter_nd(cells[..., None], points, (grid_cells, features.shape[-1]), mode="skip")


@ow.op
def mixture_log_densities(x: Array, log_weights: Array, means: Array, variances: Array) -> Array:
    """log(weight * density) of each point under each Gaussian with a diagonal covariance."""
    squares = ((x[:, None, :] - means) ** 2 / variances).sum(-1)
    return log_weights - 0.5 * (squares + ow.log(2 * math.pi * variances).sum(-1))


@ow.op
def mixture_log_likelihood(x: Array, log_weights: Array, means: Array, variances: Array) -> Array:
    """The mean log-likelihood of the points under a Gaussian mixture."""
    return ow.logsumexp(mixture_log_densities(x, log_weights, means, variances), axis=1).mean()


@ow.op
def mixture_em_step(x: Array, log_weights: Array, means: Array, variances: Array) -> tuple[Array, Array, Array]:
    """The log-weights, means and variances after one step of expectation and maximisation."""
    shares = ow.softmax(mixture_log_densities(x, log_weights, means, variances), axis=1)[:, :, None]
    counts = shares.sum(0)
    means = (shares * x[:, None, :]).sum(0) / counts
    return ow.log(counts[:, 0] / len(x)), means, (shares * (x[:, None, :] - means) ** 2).sum(0) / counts


@ow.op
def logistic_loss(coefficients: Array, x: Array, y: Array) -> Array:
    """The negative log-likelihood of a logistic regression with labels of 0 and 1."""
    logits = x @ coefficients
    return (ow.softplus(logits) - y * logits).sum()


@ow.op
def rms_norm(x: Array, gain: Array) -> Array:
    """Each row over its root mean square, times the gain."""
    return x * ow.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


@ow.op
def cross_entropy(logits: Array, labels: Array, *, ignored: int = -100, smoothing: float = 0.1) -> Array:
    """The mean loss over the rows whose label is not `ignored`, with label smoothing."""
    counted, log_p = labels != ignored, ow.log_softmax(logits, axis=1)
    chosen = ow.take_along_axis(log_p, ow.where(counted, labels, 0)[:, None], axis=1)[:, 0]
    losses = -(1 - smoothing) * chosen - smoothing * log_p.mean(1)
    return ow.where(counted, losses, 0).sum() / ow.astype(counted.sum(), losses.dtype)


@ow.op
def segment_softmax(scores: Array, segments: Array, *, count: int) -> Array:
    """The softmax over the rows of scores that belong to each of `count` segments."""
    lowest = ow.full((count, *scores.shape[1:]), -np.inf, scores.dtype)
    peaks = ow.scatter_reduce(lowest, segments, ow.stop_gradient(scores), reduce="max")
    weights = ow.exp(scores - peaks[segments])
    return weights / ow.scatter_reduce(ow.zeros_like(lowest), segments, weights)[segments]


@ow.op
def sample_bilinear(image: Array, points: Array) -> Array:
    """An image of shape (rows, columns, channels) at (row, column) points, with zeros outside it."""
    corner = ow.floor(points)
    fraction, total = points - corner, 0
    for down, right in (0, 0), (0, 1), (1, 0), (1, 1):
        index = ow.stack([corner[:, 0] + down, corner[:, 1] + right], axis=1)
        weight = (fraction[:, :1] if down else 1 - fraction[:, :1]) * (
            fraction[:, 1:] if right else 1 - fraction[:, 1:]
        )
        total = total + weight * ow.gather_nd(image, ow.astype(index, "int32"), mode="skip")
    return total
