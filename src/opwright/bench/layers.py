"""A linear layer with cross-entropy over a large vocabulary, and an MLP block, each with all its gradients.

Ours is PyTorch's own code under `@ow.op`, through autograd. The loss is also timed with `ow.value_and_grad` on NumPy's
arrays, where the two passes are one plan.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.nn import functional

from opwright.bench.case import Arithmetic, Case, Function, Random, about, new_seed
from opwright.bench.dialects import DIALECTS
from opwright.bench.interfaces import OURS
from opwright.bench.throughput import centred

_VOCABULARY = 50_000
_LOSSES = ((256, 768), (512, 256), (1024, 128))  # tokens and features
_BLOCKS = ((64, 768), (512, 512), (4096, 128))


def ordinary_loss(xp: Any) -> Function:
    """With the functions of `xp`."""

    def loss(x: Any, weight: Any, labels: Any) -> Any:
        logits = x @ weight.T
        return (xp.logsumexp(logits, axis=1) - xp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]).sum()

    return loss


def _loss(x: Any, weight: Any, labels: Any) -> Any:
    return functional.cross_entropy(functional.linear(x, weight), labels, reduction="sum")


def _block(x: Any, up: Any, up_bias: Any, down: Any, down_bias: Any) -> Any:
    return x + functional.linear(functional.gelu(functional.linear(x, up, up_bias)), down, down_bias)


def _jax_block(x: Any, up: Any, up_bias: Any, down: Any, down_bias: Any) -> Any:
    return x + importlib.import_module("jax.nn").gelu(x @ up.T + up_bias, approximate=False) @ down.T + down_bias


def _on_tensors(function: Function) -> dict[str, Function]:
    return {
        OURS: lambda ow: ow.op(function),
        "torch": lambda torch: function,
        "torch.compile": lambda torch: torch.compile(function, dynamic=False),
    }


def loss_case(tokens: int, features: int, vocabulary: int, on_tensors: bool, seed: int) -> Case:
    def arguments() -> list[Any]:
        random = np.random.default_rng(seed)
        x, weight = centred(random, tokens, features), centred(random, vocabulary, features, scale=features**-0.5)
        return [x, weight, random.integers(vocabulary, size=tokens), np.ones((), np.float32)]

    spellings = _on_tensors(_loss) | {"jax": lambda jax: ordinary_loss(DIALECTS["jax"]())}
    return Case(
        "linear and cross-entropy",
        f"{'autograd' if on_tensors else 'value_and_grad'}, {tokens} x {features} x {vocabulary}",
        arguments,
        spellings if on_tensors else spellings | {OURS: ordinary_loss},
        gradient=(0, 1),
        interface="PyTorch" if on_tensors else "ow.grad",
        arithmetic=Arithmetic(6 * tokens * features * vocabulary),
        shows_memory=True,
    )


def block_case(tokens: int, features: int, seed: int) -> Case:
    hidden = 4 * features

    def arguments() -> list[Any]:
        random = np.random.default_rng(seed)
        up, down = (centred(random, m, n, scale=n**-0.5) for m, n in ((hidden, features), (features, hidden)))
        x, cotangent = centred(random, tokens, features), centred(random, tokens, features)
        return [x, up, centred(random, hidden), down, centred(random, features), cotangent]

    return Case(
        "MLP block",
        f"{tokens} x {features} x {hidden}",
        arguments,
        _on_tensors(_block) | {"jax": lambda jax: _jax_block},
        gradient=(0, 1, 2, 3, 4),
        interface="PyTorch",
        arithmetic=Arithmetic(12 * tokens * features * hidden),
    )


def cases(random: Random) -> Iterator[Case]:
    for number, (usual, features) in enumerate(_LOSSES):
        tokens, vocabulary = about(random, usual), _VOCABULARY + int(random.integers(500))
        for on_tensors in (True, False) if number == 1 else (True,):
            yield loss_case(tokens, features, vocabulary, on_tensors, new_seed(random))
    for usual, features in _BLOCKS:
        yield block_case(about(random, usual), features, new_seed(random))
