"""Rules for random operators. Each draws a key from PyTorch's generator, and makes our own numbers from that."""

from __future__ import annotations

import functools
from typing import Any

import torch

from opwright import random
from opwright.dtypes import FLOAT32, FLOAT64, DType
from opwright.frontend.torch.dialect import current, visiting
from opwright.frontend.torch.made import unseen
from opwright.frontend.torch.rules.table import Unsupported, aten, rule, typed
from opwright.ir import context, shapes
from opwright.ir.context import Check
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Input
from opwright.ir.node import Node
from opwright.ops.arithmetic import where

_WORDS = -(1 << 31), 1 << 31


def new_key(generator: Any = None) -> Node:
    """A trace that may be kept has zeros in its place, and its plan draws on each call."""
    if visiting.get():
        raise Unsupported("which draws PyTorch's random numbers for another library's arrays")
    trace, options = context.current(), {"dtype": torch.int32, "device": current().device}
    draw = functools.partial(torch.randint, *_WORDS, (2,), generator=generator, **options)
    with unseen():
        key = trace.capture(draw() if trace.keys is None else torch.zeros(2, **options))
    assert isinstance(key, Input)
    trace.draws += 1
    if trace.keys is None:
        trace.is_repeatable = False
    else:
        trace.keys[key.position] = draw
    return key


def _truths(p: float, shape: Any, generator: Any = None) -> Any:
    """PyTorch's parser has rounded no probability, but float32 holds all that a mask can show of most."""
    is_extreme = 1 - 2.0**-10 < p < 1
    return random.bernoulli(new_key(generator), shapes.constant(p, FLOAT64 if is_extreme else FLOAT32), shape)


def dropped(x: Node, p: float) -> Any:
    """As in PyTorch, the mask is a factor, so it keeps a NaN."""
    if p in (0, 1):
        return x * 0 if p else x
    return x * where(_truths(1 - p, x.shape), shapes.constant(1 / (1 - p), x.dtype.working), 0)


@rule(aten.dropout, when=lambda x, p, is_training: is_training and p > 0 and x.is_floating_point() and x.numel() > 0)
def _dropout(dtype: DType, x: Node, p: float, _: bool) -> Any:
    return dropped(x, p)


@rule(aten.bernoulli.p)
def _bernoulli(dtype: DType, x: Node, p: float, generator: Any) -> Any:
    return _truths(p, x.shape, generator)


@rule(aten.bernoulli.Tensor)
def _bernoulli_of_each(dtype: DType, x: Node, p: Node, generator: Any) -> Any:
    def error(position: tuple[int, ...], value: float) -> Exception:
        return RuntimeError(f"bernoulli: a probability must be between 0 and 1, but one is {value}")

    context.current().checks.append(Check(~((p >= 0) & (p <= 1)), p, error))
    return random.bernoulli(new_key(generator), p, x.shape)


rule(aten.bernoulli.default)(lambda dtype, p, generator: _bernoulli_of_each(dtype, p, p, generator))


def _sample(sampler: Any, dtype: DType, x: Node, generator: Any = None) -> Any:
    if not dtype.is_float:
        raise Unsupported("of a complex tensor")
    return sampler(new_key(generator), x.shape, dtype)


rule(aten.rand_like.default)(lambda dtype, x, *_: _sample(random.uniform, dtype, x))
rule(aten.randn_like.default)(lambda dtype, x, *_: _sample(random.normal, dtype, x))


@rule(aten.uniform.default)
def _uniform(dtype: DType, x: Node, low: float, high: float, generator: Any) -> Any:
    """A number that rounds up to the end of the range becomes its start, as in PyTorch."""
    drawn = cast(_sample(random.uniform, dtype, x, generator) * (high - low) + low, dtype)
    return where(drawn < typed(high, dtype), drawn, low)


@rule(aten.normal_functional)
def _normal(dtype: DType, x: Node, mean: float, deviation: float, generator: Any) -> Any:
    return _sample(random.normal, dtype, x, generator) * deviation + mean


@rule(aten.randint_like.low_dtype)
def _integers(dtype: DType, x: Node, low: int, high: int, *_: Any) -> Any:
    return random.integers(new_key(), low, high, x.shape)


rule(aten.randint_like.default)(lambda dtype, x, high, *_: _integers(dtype, x, 0, high))
