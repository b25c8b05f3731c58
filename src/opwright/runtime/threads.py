"""How many threads a call may use."""

from __future__ import annotations

import contextlib
import os
import sys
from contextvars import ContextVar
from pathlib import Path

MOST = 256
_chosen: list[int] = []
limit = ContextVar("limit", default=MOST)  # for the plans that are made while it is set


def _setting(name: str) -> str:
    """Importing Paddle sets OMP_NUM_THREADS to 1 if it is unset, so then only the first environment counts."""
    text = os.environ.get(name, "")
    if (name, text) == ("OMP_NUM_THREADS", "1") and "paddle" in sys.modules:
        with contextlib.suppress(OSError):
            return text if b"OMP_NUM_THREADS=1" in Path("/proc/self/environ").read_bytes().split(b"\0") else ""
    return text


def _default() -> int:
    for name in ("OPWRIGHT_NUM_THREADS", "OMP_NUM_THREADS"):
        text = _setting(name).partition(",")[0].strip()  # OpenMP allows a list, for nested regions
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
