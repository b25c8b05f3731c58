"""Checks a case, and times each library on it in turn."""

from __future__ import annotations

import functools
import math
import statistics
import time
import timeit
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright.bench import interfaces
from opwright.bench.case import Case
from opwright.bench.interfaces import OURS
from opwright.bench.peers import PEERS, Call, Peer

_ROUNDS, _MOST_ROUNDS, _CLOSE = 5, 11, 1.4
_TURN_SECONDS = 0.006
_REST_SECONDS = 0.012  # lets the last library's threads stop spinning, which takes OpenMP's 9 ms
_SHARED_SECONDS = 3e-6  # no library starts threads for less
_HOPELESS = 2.5  # a peer this many times slower than the best peer is not timed again
_TOLERANCE = {2: 2e-2, 4: 1e-4, 8: 1e-9}  # by item size, relative to the largest result
_KEPT = (np.dtype("int32"), np.dtype("int64"), np.dtype(complex))
_MOST_CHECKED = 1 << 20  # elements of a result, evenly spread

OUT, COPY = "out=", "copy"


class Result(NamedTuple):
    group: str
    name: str
    seconds: dict[str, float]  # by library, and for `OUT` and `COPY`

    @property
    def fastest_peer(self) -> str:
        return min(set(self.seconds) - {OURS, OUT, COPY}, key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.fastest_peer] / self.seconds[OURS]


def _wide(thing: Any) -> Any:
    is_floating = isinstance(thing, np.ndarray) and thing.dtype.kind in "fVc"
    return thing.astype(complex if thing.dtype.kind == "c" else float, copy=False) if is_floating else thing


def check(case: Case, arguments: Sequence[Any], result: Any) -> None:
    """Against NumPy or SciPy in double precision. Where that overflows or gives NaN, only the tests can tell."""
    peer, result = PEERS["numpy" if "numpy" in case.spellings else "scipy"](), np.asarray(result)
    arrays = [_wide(peer.held(argument)) for argument in arguments]
    if result.dtype.kind in "fV":  # these would be computed with in float16, or wrap round; indices are left alone
        arrays = [x.astype(float) if isinstance(x, np.ndarray) and x.dtype not in _KEPT else x for x in arrays]
    expected = np.asarray(peer.function(case)(*arrays, *case.attributes))
    if result.shape == expected.shape:
        some = slice(None, None, 1 + 2 * (result.size // _MOST_CHECKED))
        ours, right = _wide(result.flat[some]), _wide(expected.flat[some].astype(result.dtype))
        agrees = (ours == right) | (right != right) | (right == np.inf)
        if result.dtype.kind in "fVc":
            scale = abs(right[np.isfinite(right)]).max(initial=1)
            agrees |= abs(ours - right) <= _TOLERANCE[result.real.itemsize] * scale
        if agrees.all():
            return
    raise AssertionError(f"{case.name}: the result differs from {peer.name}'s")


def turn(call: Call) -> float:
    timer, calls = timeit.Timer(call), 1
    while (spent := timer.timeit(calls)) < _TURN_SECONDS / 4:  # also wakes the threads and fills the caches
        calls *= 4
    if spent > 20 * _TURN_SECONDS:
        return spent / calls
    calls = max(1, round(calls * _TURN_SECONDS / spent))
    return timer.timeit(calls) / calls


def medians(calls: Mapping[str, Call]) -> dict[str, float]:
    """A close race, won or lost, gets more rounds."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    latest = math.inf
    for number in range(_MOST_ROUNDS):
        found = {name: statistics.median(seconds) for name, seconds in times.items() if seconds}
        peers = {name: seconds for name, seconds in found.items() if name not in (OURS, OUT, COPY)}
        if number >= _ROUNDS and not (peers and 1 / _CLOSE < min(peers.values()) / found[OURS] < _CLOSE):
            break
        for name, call in calls.items():
            is_hopeless = name in peers and peers[name] > _HOPELESS * min(peers.values())
            if not is_hopeless and (number < _ROUNDS or name not in (OUT, COPY)):
                time.sleep(_REST_SECONDS * (latest > _SHARED_SECONDS))
                times[name].append(latest := turn(call))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _is_narrower(theirs: Any, ours: Any) -> bool:
    """Such as PyTorch's float32 for a function of int64, where we give float64 as NumPy does."""
    return bool(getattr(getattr(theirs, "dtype", None), "itemsize", 16) < getattr(ours, "itemsize", 0))


def copying(arrays: Sequence[Any]) -> Call:
    """As many bytes as the arrays' elements have, read or written."""
    distinct = [math.prod(n for n, step in zip(x.shape, x.strides, strict=True) if step) * x.itemsize for x in arrays]
    source = np.ones(sum(distinct) // 2 + 1, np.uint8)
    return functools.partial(ow.positive, source, out=np.empty_like(source))


def calls_for(case: Case, peers: Sequence[Peer]) -> dict[str, Call]:
    """Ours, once it has been checked, each peer that can do the work, and the calls to compare with."""
    arguments, numpy, ours = list(case.arguments()), Peer(), interfaces.ours(case)
    plain = functools.partial(case.spellings[OURS](ow), *map(numpy.held, arguments), *case.attributes)
    result = plain()
    touched = [*map(numpy.held, arguments), *(result if type(result) is tuple else [result])]
    if case.gradient:
        touched += [result, *[np.empty(touched[i].shape, touched[i].dtype) for i in case.gradient]]
        arguments.append(np.ones_like(result))
    calls = {OURS: interfaces.call_for(ours, case, arguments)}
    model = calls[OURS]()
    # A sum of results that have been rounded to a half type would be no test of the fused one.
    check(case, arguments[: len(arguments) - bool(case.gradient)], model[0] if case.interface == "ow.grad" else result)
    for peer in peers:
        try:
            call = interfaces.call_for(peer, case, arguments)
            if not _is_narrower(call(), model):
                calls[peer.name] = call
        except Exception:  # it lacks the op, the type, the layout or gradients, and each library says so in its own way
            continue
    if case.shows_out:
        calls[OUT] = ours.into_out(case, arguments)
    return calls | {COPY: copying([x for x in touched if isinstance(x, np.ndarray)])}


def measure(case: Case, peers: Sequence[Peer]) -> Result | None:
    """None if no peer can do the work."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        calls = calls_for(case, peers)
        return Result(case.group, case.name, medians(calls)) if set(calls) - {OURS, OUT, COPY} else None
