"""Checks a case, and times each library on it in turn."""

from __future__ import annotations

import functools
import math
import re
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright.bench import interfaces
from opwright.bench.case import Case
from opwright.bench.interfaces import OURS
from opwright.bench.peers import PEERS, Call, Peer

_LEAST_ROUNDS, _ROUNDS, _MOST_ROUNDS, _CLOSE = 3, 5, 11, 1.4
_TURN_SECONDS = 0.006
_REST_SECONDS = 0.012  # lets the last library's threads stop spinning, which takes OpenMP's 9 ms
_MOST_RESTS = 30  # OpenBLAS's threads spin for about ten
_SHARED_SECONDS = 3e-6  # no library starts threads for less
_HOPELESS = 2.5  # a peer this many times slower than the best peer is not timed again
_TOLERANCE = {2: 2e-2, 4: 1e-4, 8: 1e-9}  # by item size, relative to the largest result
_KEPT = (np.dtype("int32"), np.dtype("int64"), np.dtype(complex))
_MOST_CHECKED = 1 << 20  # elements of a result, evenly spread

OUT, COPY = "out=", "copy"


class Measurement(NamedTuple):
    seconds: dict[str, float]  # for ours, for each peer, and for `OUT` and `COPY`
    figures: dict[str, float] | None = None  # anything else, by a title that gives its unit


class Trial(NamedTuple):
    """It takes the place of a `Case` where the work is not one repeated call that any peer may try."""

    group: str
    name: str
    measure: Callable[[], Measurement]


class Result(NamedTuple):
    group: str
    name: str
    seconds: dict[str, float]
    figures: dict[str, float] | None = None

    @property
    def peers(self) -> list[str]:
        return _peers_among(self.seconds)

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.fastest_peer] / self.seconds[OURS]


def _wide(thing: Any) -> Any:
    is_floating = isinstance(thing, np.ndarray) and thing.dtype.kind in "fVc"
    return thing.astype(complex if thing.dtype.kind == "c" else float, copy=False) if is_floating else thing


def _peers_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in (OURS, OUT, COPY)]


def _parts(result: Any) -> list[Any]:
    return [np.asarray(part) for part in (result if type(result) is tuple else [result])]


def _agrees(result: Any, expected: Any) -> bool:
    """Where the reference overflows or gives NaN, only the tests can tell."""
    if result.shape != expected.shape:
        return False
    some = slice(None, None, 1 + 2 * (result.size // _MOST_CHECKED))
    ours, right = _wide(result.flat[some]), _wide(expected.flat[some].astype(result.dtype))
    agrees = (ours == right) | (right != right) | (right == np.inf)
    if result.dtype.kind in "fVc":
        scale = abs(right[np.isfinite(right)]).max(initial=1)
        agrees |= abs(ours - right) <= _TOLERANCE[result.real.itemsize] * scale
    return bool(agrees.all())


def assert_agrees(name: str, result: Any, expected: Any, peer: str) -> None:
    ours, theirs = _parts(result), _parts(expected)
    if len(ours) != len(theirs) or not all(map(_agrees, ours, theirs)):
        raise AssertionError(f"{name}: the result differs from {peer}'s")


def check(case: Case, arguments: Sequence[Any], result: Any) -> None:
    """Against NumPy in double precision, or SciPy or PyTorch where NumPy cannot do the work."""
    peer = next(PEERS[name] for name in ("numpy", "scipy", "torch") if name in case.spellings)()
    arrays = [_wide(Peer().held(argument)) for argument in arguments]
    if _parts(result)[0].dtype.kind in "fV":
        # Narrow integers would be computed with in float16, or wrap round. Indices are left alone.
        arrays = [x.astype(float) if isinstance(x, np.ndarray) and x.dtype not in _KEPT else x for x in arrays]
    assert_agrees(case.name, result, peer.value(case, arrays)(), peer.name)


def once(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def turn(call: Call, clock: Callable[[], float] = time.perf_counter) -> float:
    timer, calls = timeit.Timer(call, timer=clock), 1
    while (spent := timer.timeit(calls)) < _TURN_SECONDS / 4:  # also wakes the threads and fills the caches
        calls *= 4
    if spent > 20 * _TURN_SECONDS:
        return spent / calls
    calls = max(1, round(calls * _TURN_SECONDS / spent))
    return timer.timeit(calls) / calls


def _rest() -> None:
    time.sleep(_REST_SECONDS)


def wait_until_idle() -> None:
    """Rests until no thread of the process is spinning. Those of a BLAS would slow the next library tenfold."""
    for _ in range(_MOST_RESTS):
        before = time.process_time()
        _rest()
        if time.process_time() - before < _REST_SECONDS / 4:
            return


def medians(
    calls: Mapping[str, Call],
    clock: Callable[[], float] = time.perf_counter,
    rest: Callable[[], None] = _rest,
    most_seconds: float = math.inf,
) -> dict[str, float]:
    """A close race, won or lost, gets more rounds, and one that has taken `most_seconds` gets fewer."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    latest, deadline = math.inf, time.perf_counter() + most_seconds
    for number in range(_MOST_ROUNDS):
        found = {name: statistics.median(seconds) for name, seconds in times.items() if seconds}
        peers = {name: found[name] for name in _peers_among(found)}
        if number >= _ROUNDS and not (peers and 1 / _CLOSE < min(peers.values()) / found[OURS] < _CLOSE):
            break
        if number >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            is_hopeless = name in peers and peers[name] > _HOPELESS * min(peers.values())
            if not is_hopeless and (number < _ROUNDS or name not in (OUT, COPY)):
                if latest > _SHARED_SECONDS:
                    rest()
                times[name].append(latest := turn(call, clock))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def mebibytes(call: Call) -> float:
    """The most that the call adds to the resident memory of the process, as Linux counts it."""

    def status(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    call()
    ow.empty_cache()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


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
    check(case, arguments[:-1] if case.gradient else arguments, model[0] if case.interface == "ow.grad" else result)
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


def measure(case: Case, peers: Sequence[Peer]) -> Measurement | None:
    """None if no peer can do the work."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        calls = calls_for(case, peers)
        return Measurement(medians(calls)) if _peers_among(calls) else None
