"""Ops inside jax.jit: the Sinkhorn recipe beside its time outside, and single ops beside JAX's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import opwright as ow
from opwright import recipes
from opwright.bench import fused
from opwright.bench.case import Function, Random, about, drawn
from opwright.bench.interfaces import OURS
from opwright.bench.timing import Measurement, Trial, assert_agrees, medians

_WANTED = (0, 1, 2)
_STEPS = 1000

# Ours, and JAX's own
_SINGLE: dict[str, tuple[Function, Function]] = {
    "exp": (ow.exp, jnp.exp),
    "sin": (ow.sin, jnp.sin),
    "sum along rows": (lambda x: ow.sum(x, 1), lambda x: jnp.sum(x, 1)),
    "softmax along rows": (lambda x: ow.softmax(x, 1), lambda x: jax.nn.softmax(x, 1)),
    "cumsum along rows": (lambda x: ow.cumsum(x, 1), lambda x: jnp.cumsum(x, 1)),
    "sort along rows": (lambda x: ow.sort(x, axis=1), lambda x: jnp.sort(x, 1)),
    "matmul": (lambda x: ow.matmul(x, x), lambda x: x @ x),
    "gradient of logsumexp": (jax.grad(ow.logsumexp), jax.grad(jax.nn.logsumexp)),
}


def _total(*arrays: Any) -> Any:
    return recipes.sinkhorn_step(*arrays).sum()


def _compiled(function: Function, arrays: Sequence[Any]) -> Callable[[], Any]:
    jitted, held = jax.jit(function), list(map(jnp.asarray, arrays))
    return lambda: jax.block_until_ready(jitted(*held))


def _race(name: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any]) -> Measurement:
    assert_agrees(name, tuple(jax.tree.leaves(ours())), tuple(jax.tree.leaves(theirs())), peer)
    return Measurement(medians({OURS: ours, peer: theirs}))


def _beside_outside(name: str, inside: Function, outside: Function, arrays: Sequence[Any]) -> Measurement:
    return _race(name, _compiled(inside, arrays), "outside, on NumPy", functools.partial(outside, *arrays))


def _beside_jax(name: str, functions: Sequence[Function], x: Any) -> Measurement:
    return _race(name, _compiled(functions[0], [x]), "jax", _compiled(functions[1], [x]))


def _repeated(function: Function) -> Function:
    return lambda x: jax.lax.fori_loop(0, _STEPS, lambda _, y: function(y), x)


def cases(random: Random) -> Iterator[Trial]:
    whole = ow.op(_total)
    with_value = ow.value_and_grad(whole, _WANTED)
    ways: dict[str, tuple[Function, Function]] = {
        "value": (recipes.sinkhorn_step, recipes.sinkhorn_step),
        "ow.value_and_grad": (with_value, with_value),
        "jax.grad beside ow.grad": (jax.grad(_total, _WANTED), ow.grad(whole, _WANTED)),
        "jax.value_and_grad beside ow.value_and_grad": (jax.value_and_grad(_total, _WANTED), with_value),
    }
    for points in about(random, 1000), about(random, 4000):
        arrays = fused.clouds(random, points, points)
        for way, functions in ways.items():
            name = f"{way}, {points} points"
            yield Trial("the Sinkhorn step", name, functools.partial(_beside_outside, name, *functions, arrays))
    for group, side in ("small ops", 8), ("large ops", about(random, 1000)):
        x = drawn(random, (side, side), "float32", -3, 3)
        for op, functions in _SINGLE.items():
            yield Trial(group, f"{op}, {side} x {side}", functools.partial(_beside_jax, op, functions, x))
    for op in "sin", "softmax along rows":
        calls = functools.partial(
            _beside_jax, op, [*map(_repeated, _SINGLE[op])], drawn(random, (8, 8), "float32", 0, 1)
        )
        yield Trial(f"{_STEPS} steps of lax.fori_loop", f"{op}, 8 x 8", calls)
