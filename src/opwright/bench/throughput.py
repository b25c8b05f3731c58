"""Checks and times a case whose work is matrix products, and gives its rate beside the CPU's peak."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import opwright as ow
from opwright.bench import interfaces, peak
from opwright.bench.case import Case, Random, drawn
from opwright.bench.interfaces import OURS
from opwright.bench.peers import Call, Peer, Torch
from opwright.bench.timing import Measurement, assert_agrees, mebibytes, medians, wait_until_idle

_MOST_SECONDS = 1.5  # for the rounds of one case, beyond the least number of them


def centred(random: Random, *shape: int, scale: float = 1, dtype: str = "float32") -> Any:
    """Values with the mean 0, whose standard deviation is `scale`."""
    return drawn(random, shape, dtype, -scale * 3**0.5, scale * 3**0.5)


def as_arrays(result: Any) -> tuple[Any, ...]:
    """The arrays or tensors of a result, in one flat tuple."""
    if type(result) is tuple:
        return tuple(array for part in result for array in as_arrays(part))
    return (np.asarray(ow.to_numpy(result.detach()) if hasattr(result, "detach") else result),)


def calls_for(case: Case, peers: Sequence[Peer]) -> dict[str, Call]:
    """Ours, once its value and gradients agree with eager PyTorch's, and each peer for which the case is spelled."""
    arguments = case.arguments()

    def call_for(peer: Peer) -> Call:
        return (peer.with_gradient if case.gradient else peer.value)(case, arguments)

    ours = call_for(interfaces.ours(case))
    assert_agrees(case.name, as_arrays(ours()), as_arrays(call_for(Torch())()), "torch")
    calls = {peer.name: call_for(peer) for peer in peers if peer.name in case.spellings}
    for name in calls.keys() & {"jax", "torch.compile"}:
        calls[name]()  # The first call compiles.
    return {OURS: ours} | calls


def rates(operations: float, seconds: float, dtype: Any) -> dict[str, float]:
    """Half types are multiplied in float32."""
    return {"GFLOP/s": operations / seconds / 1e9, "FMA peak": peak.gigaflops(64 if dtype == "float64" else 32)}


def measure(case: Case, peers: Sequence[Peer]) -> Measurement | None:
    """None if no peer can do the work."""
    assert case.arithmetic
    if not any(peer.name in case.spellings for peer in peers):
        return None
    with warnings.catch_warnings(action="ignore"):
        calls = calls_for(case, peers)
        seconds = medians(calls, rest=wait_until_idle, most_seconds=_MOST_SECONDS)
        figures = rates(case.arithmetic.operations, seconds[OURS], case.arithmetic.dtype)
        if case.shows_memory and sys.platform == "linux":
            figures["our MiB"] = mebibytes(calls[OURS])
    return Measurement(seconds, figures)
