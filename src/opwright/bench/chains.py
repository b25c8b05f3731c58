"""Random functions of the kind that users fuse: a few elementwise steps, and perhaps a reduction."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from opwright.bench.case import Case, Function, Random, between, new_seed, one_of, weighted
from opwright.bench.operands import Operand, made, shape_of, spelled
from opwright.bench.spellings import spellings

GROUP = "random fused, value and gradient"
_MOST_ELEMENTS = 1 << 24  # eager peers keep every step
_STEPS = ["tanh", "sigmoid", "sin", "cos", "gelu", "silu", "relu", "softplus", "square", "abs", "atan", "erf", "asinh"]
_JOINS = ("add", "multiply", "subtract", "maximum")
_ENDINGS = ["", "sum", "mean", "logsumexp", "softmax", "log_softmax", "max", "var", "norm"]


def _chain(steps: tuple[str, ...], ending: str, axis: int, peer: str, library: Any) -> Function:
    def find(op: str) -> Function:
        forms = spellings(op)
        return forms[peer](library) if peer in forms else forms["numpy"](np)  # SciPy leaves these to NumPy

    functions, last = tuple(map(find, steps)), ending and find(ending)

    def chain(x: Any, other: Any) -> Any:
        for op, function in zip(steps, functions, strict=True):
            x = function(x, other) if op in _JOINS else function(x)
        return last(x, axis) if last else x

    return chain


def case(random: Random, size: int, layout: str) -> Case:
    """On an array and a smaller one, with both gradients."""
    shape, dtype = shape_of(random, min(size, _MOST_ELEMENTS), 2), weighted(random, {"float32": 3, "float64": 1})
    other, axis = tuple(n if random.random() < 0.5 else 1 for n in shape), int(random.integers(len(shape)))
    steps = [one_of(random, _JOINS), *[one_of(random, _STEPS) for _ in range(between(random, 1, 4))]]
    steps.insert(random.integers(len(steps)) + 1, one_of(random, _JOINS[:3]))
    ending = one_of(random, _ENDINGS)
    operands = [Operand(shape, dtype, (-1.5, 1.5), layout=layout), Operand(other, dtype, (0.2, 1))]
    name = f"{' '.join(steps)}{f' {ending} along {axis}' if ending else ''}, {dtype} {spelled(shape)}"
    chain = functools.partial(_chain, tuple(steps), ending, axis)
    return Case(
        GROUP,
        f"{name} with {spelled(other)}{'' if layout == 'packed' else f', {layout}'}",
        functools.partial(made, operands, new_seed(random)),
        {peer: functools.partial(chain, peer) for peer in ("opwright", "scipy", "torch", "jax", "paddle")},
        gradient=(0, 1),
        interface="@ow.op",
    )
