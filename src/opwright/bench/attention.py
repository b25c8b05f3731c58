"""Attention in ordinary lines under `@ow.op`, on tensors and through autograd, beside each peer's best form.

Eager PyTorch uses `scaled_dot_product_attention` wherever that can do the work. torch.compile would call the same
kernel, so it takes part only where it has another: `flex_attention`, which on a CPU has no gradient, and soft-capping.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from opwright.bench.case import Arithmetic, Case, Function, Random, about, new_seed, one_of
from opwright.bench.dialects import DIALECTS
from opwright.bench.interfaces import OURS
from opwright.bench.throughput import centred

Shape = tuple[int, int, int, int]  # the batch, the heads, the length and the depth

VARIANTS = ("plain", "causal", "bias", "sliding window", "soft-capping")
_LENGTHS, _VARIANT_LENGTHS = (64, 256, 1024, 3000, 8192), (512, 2048)
_TOKENS = 8192  # of all heads together
_LONGEST_STORED = 4096  # JAX stores the scores, and takes seconds beyond this length.
_CAP = 30.0


def _window(length: int) -> int:
    return max(length // 8, 1)


def _in_window(query: Any, key: Any, width: int) -> Any:
    return (key <= query) & (query - key < width)


def ordinary(variant: str, xp: Any) -> Function:
    """With the functions of `xp`."""

    def attention(q: Any, k: Any, v: Any, *bias: Any) -> Any:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if variant == "bias":
            scores = scores + bias[0]
        elif variant == "soft-capping":
            scores = _CAP * xp.tanh(scores / _CAP)
        elif variant != "plain":
            i, j = xp.arange(q.shape[-2])[:, None], xp.arange(k.shape[-2])
            allowed = j <= i if variant == "causal" else _in_window(i, j, _window(q.shape[-2]))
            scores = xp.where(allowed, scores, -np.inf)
        return xp.softmax(scores, -1) @ v

    return attention


def _eager(variant: str, length: int, torch: Any) -> Function:
    kernel = torch.nn.functional.scaled_dot_product_attention
    if variant == "soft-capping":
        return ordinary(variant, torch)
    if variant == "sliding window":
        positions = torch.arange(length)
        mask = torch.where(_in_window(positions[:, None], positions, _window(length)), 0.0, -np.inf)
        return functools.partial(kernel, attn_mask=mask)
    return functools.partial(kernel, is_causal=variant == "causal")


def _flex(variant: str, length: int, torch: Any) -> Function:
    flex, width = importlib.import_module("torch.nn.attention.flex_attention"), _window(length)
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    if variant == "soft-capping":
        return functools.partial(compiled, score_mod=lambda score, *_: _CAP * torch.tanh(score / _CAP))
    blocks = flex.create_block_mask(lambda b, h, i, j: _in_window(i, j, width), None, None, length, length, "cpu")
    return functools.partial(compiled, block_mask=blocks)


def case(variant: str, shape: Shape, has_gradient: bool, seed: int) -> Case:
    """Only the scores that the mask allows count as operations, and the gradient counts as twice the value."""
    batch, heads, length, depth = shape

    def arguments() -> list[Any]:
        random = np.random.default_rng(seed)
        bias = [centred(random, 1, heads, length, length)] if variant == "bias" else []
        q, k, v, cotangent = (centred(random, *shape) for _ in range(4))
        return [q, k, v, *bias, *([cotangent] if has_gradient else [])]

    spellings: dict[str, Function] = {
        OURS: lambda ow: ow.op(ordinary(variant, importlib.import_module("torch"))),
        "torch": functools.partial(_eager, variant, length),
    }
    if length <= _LONGEST_STORED:
        spellings["jax"] = lambda jax: ordinary(variant, DIALECTS["jax"]())
    if variant in ("sliding window", "soft-capping") and not has_gradient:
        spellings["torch.compile"] = functools.partial(_flex, variant, length)
    elif variant == "soft-capping":
        spellings["torch.compile"] = lambda torch: torch.compile(ordinary(variant, torch), dynamic=False)
    width = {"causal": length, "sliding window": _window(length)}.get(variant)
    scores = length**2 if width is None else width * length - width * (width - 1) // 2
    return Case(
        "attention" if variant in ("plain", "causal") else "attention with variations",
        f"{variant}, {'gradient' if has_gradient else 'value'}, {batch} x {heads} heads of {length} x {depth}",
        arguments,
        spellings,
        gradient=(0, 1, 2) if has_gradient else (),
        interface="PyTorch",
        arithmetic=Arithmetic((12 if has_gradient else 4) * batch * heads * scores * depth),
    )


def _shape(random: Random, usual: int) -> Shape:
    """The shortest and longest lengths stay as they are, and others are as often a multiple of 64 as not."""
    length = usual if usual in (_LENGTHS[0], _LENGTHS[-1]) else about(random, usual)
    length = one_of(random, [length, length // 64 * 64])
    sequences = max(_TOKENS // usual, 2)  # With one, PyTorch's backward pass would leave a thread idle.
    heads = min(sequences, one_of(random, [4, 8]))
    return sequences // heads, heads, length, 64 if usual > 2048 else one_of(random, [32, 64, 64, 128])


def cases(random: Random) -> Iterator[Case]:
    for variant in VARIANTS:
        for usual in _LENGTHS if variant in ("plain", "causal") else _VARIANT_LENGTHS:
            shape, seed = _shape(random, usual), new_seed(random)
            yield from (case(variant, shape, has_gradient, seed) for has_gradient in (False, True))
