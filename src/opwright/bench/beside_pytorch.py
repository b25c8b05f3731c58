"""What a call costs on PyTorch's tensors, and whether our threads and its threads get in each other's way."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import opwright as ow
from opwright.bench.case import Function, Random
from opwright.bench.interfaces import OURS
from opwright.bench.timing import Measurement, Trial, assert_agrees, medians

_SMALL: dict[str, Function] = {
    "exp": lambda library, x: functools.partial(library.exp, x),
    "add": lambda library, x: functools.partial(library.add, x, x),
    "softmax": lambda library, x: functools.partial(library.softmax, x, 0),
}
_MIXED: dict[str, Function] = {
    "our exp, then its sin": lambda library, x: lambda: torch.sin(library.exp(x)),
    "our relu, then its add": lambda library, x: lambda: library.relu(x) + x,
}


def _trial(group: str, name: str, bind: Function, x: Any) -> Trial:
    def measure() -> Measurement:
        calls = {OURS: bind(ow, x), "torch": bind(torch, x)}
        assert_agrees(name, calls[OURS]().detach(), calls["torch"]().detach(), "torch")
        return Measurement(medians(calls))

    return Trial(group, name, measure)


def cases(random: Random) -> Iterator[Trial]:
    small, large = (torch.from_numpy(random.standard_normal(size, np.float32)).clone() for size in (16, 1 << 20))
    for name, bind in _SMALL.items():
        yield _trial("tensors of 16", name, bind, small)
        yield _trial("tensors of 16, with requires_grad", name, bind, small.clone().requires_grad_())
    for name, bind in _MIXED.items():
        yield _trial("both libraries' threads, on 2^20 elements", name, bind, large)
