"""Checks a case, and times each library on it in turn."""

from __future__ import annotations

import functools
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright.bench.case import Case
from opwright.bench.peers import PEERS, Ours, Peer

_ROUNDS = 5
_TURN_SECONDS = 0.008
_REST_SECONDS = 0.012  # lets the last library's threads stop spinning, which takes OpenMP's 9 ms
_HOPELESS = 4  # a peer this many times slower than the best peer is not timed again
_TOLERANCE = {2: 2e-2, 4: 1e-4, 8: 1e-9}  # by item size, relative to the largest result

OUT, COPY = "out=", "copy"


class Result(NamedTuple):
    group: str
    name: str
    seconds: dict[str, float]  # by library, and for `OUT` and `COPY`

    @property
    def fastest_peer(self) -> str:
        return min(set(self.seconds) - {Ours.name, OUT, COPY}, key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.fastest_peer] / self.seconds[Ours.name]


def _wide(array: Any) -> Any:
    return array if array.dtype.kind in "biu" else array.astype(complex if array.dtype.kind == "c" else float)


def _check(case: Case, arguments: Sequence[Any], result: Any) -> None:
    """Against NumPy or SciPy in float64."""
    name = "numpy" if "numpy" in case.spellings else "scipy"
    expected = np.asarray(case.spellings[name](PEERS[name]().library)(*map(_wide, arguments)))
    result = np.asarray(result)
    tolerance = 0 if result.dtype.kind in "biu" else _TOLERANCE[result.real.itemsize] * abs(expected).max(initial=0)
    if result.shape != expected.shape or not abs(_wide(result) * 1 - expected).max(initial=0) <= tolerance:
        raise AssertionError(f"{case.name}: the result differs from {name}'s")


def _call(case: Case, peer: Peer, arguments: Sequence[Any]) -> Callable[[], Any]:
    function = case.spellings[peer.name](peer.library)
    function = peer.with_gradient(function, case.gradient) if case.gradient else peer.value(function)
    call = functools.partial(function, *map(peer.array, arguments))
    call()
    return call


def _turn(call: Callable[[], Any]) -> float:
    time.sleep(_REST_SECONDS)
    timer, calls = timeit.Timer(call), 1
    while (spent := timer.timeit(calls)) < _TURN_SECONDS / 4:  # also wakes the threads and fills the caches
        calls *= 4
    calls = max(1, round(calls * _TURN_SECONDS / spent))
    return timer.timeit(calls) / calls


def _medians(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        peers = {name: min(found) for name, found in times.items() if found and name not in (Ours.name, OUT, COPY)}
        for name, call in calls.items():
            if name not in peers or peers[name] < _HOPELESS * min(peers.values()):
                times[name].append(_turn(call))
    return {name: statistics.median(found) for name, found in times.items()}


def measure(case: Case, peers: Sequence[Peer]) -> Result | None:
    """None if no peer can do the work."""
    ours, arguments = Ours(), list(case.arguments())
    function = case.spellings[ours.name](ow)
    result = function(*arguments)
    _check(case, arguments, result)
    if case.gradient:
        arguments.append(np.ones_like(result))
    calls = {ours.name: _call(case, ours, arguments)}
    for peer in peers:
        try:
            with warnings.catch_warnings(action="ignore"):
                calls[peer.name] = _call(case, peer, arguments)
        except (KeyError, NotImplementedError, RuntimeError, TypeError):
            continue  # it lacks the op, the type or gradients
    if len(calls) == 1:
        return None
    if not case.gradient and isinstance(result, np.ndarray) and case.takes_out:
        calls[OUT] = functools.partial(function, *arguments, out=result)
    touched = sum(array.nbytes for array in (*arguments, np.asarray(result))) * (1.5 if case.gradient else 1)
    source = np.ones(int(touched) // 2, np.uint8)
    calls[COPY] = functools.partial(ow.positive, source, out=np.empty_like(source))
    return Result(case.group, case.name, _medians(calls))
