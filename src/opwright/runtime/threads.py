"""How many threads a call may use."""

from __future__ import annotations

import os
from contextvars import ContextVar

MOST = 256
_chosen: list[int] = []
limit = ContextVar("limit", default=MOST)  # for the plans that are made while it is set


def _default() -> int:
    for name in ("OPWRIGHT_NUM_THREADS", "OMP_NUM_THREADS"):
        text = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP allows a list, for nested regions
        if text.isdecimal() and int(text) > 0:
            return min(int(text), MOST)
        if text and name.startswith("OPWRIGHT"):
            raise ValueError(f"{name} is {text!r}; set it to a positive integer, or leave it unset")
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST)


def count() -> int:
    if not _chosen:
        _chosen.append(_default())
    return min(_chosen[0], limit.get())


def choose(threads: int) -> None:
    _chosen[:] = [threads]
