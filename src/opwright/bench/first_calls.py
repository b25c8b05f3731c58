"""What the fused jobs take to compile from an empty kernel cache, and to plan a new size."""

from __future__ import annotations

import functools
import os
import statistics
import tempfile
from collections.abc import Iterator
from unittest import mock

import numpy as np

import opwright as ow
from opwright.bench import fused, interfaces
from opwright.bench.case import Case, Random
from opwright.bench.interfaces import OURS
from opwright.bench.timing import Measurement, Trial, once

_NEW_SIZES = 5


def _first_call(case: Case) -> float:
    """The time of the work itself, which a second call takes too, is left out."""
    arguments = list(case.arguments())
    if case.gradient:
        arguments.append(np.ones_like(case.spellings[OURS](ow)(*arguments)))
    call = interfaces.call_for(interfaces.ours(case), case, arguments)
    return once(call) - once(call)


def _measure(first: Case, *resized: Case) -> Measurement:
    ow.negative(np.ones(1))  # This loads the runtime, which belongs to the time of start-up.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, OPWRIGHT_CACHE_DIR=cache):
        seconds = _first_call(first)
        return Measurement({OURS: seconds}, {"a new size, ms": 1e3 * statistics.median(map(_first_call, resized))})


def cases(random: Random) -> Iterator[Trial]:
    draws = [list(fused.cases(random)) for _ in range(1 + _NEW_SIZES)]
    for first, *resized in zip(*draws, strict=True):
        group = "first call, value and gradient" if first.gradient else "first call, value"
        yield Trial(group, first.name, functools.partial(_measure, first, *resized))
