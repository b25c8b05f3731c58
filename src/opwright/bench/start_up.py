"""The time of `import opwright` and a first call, on top of NumPy's import, with an empty and a warm kernel cache."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opwright.bench.case import Random
from opwright.bench.interfaces import OURS
from opwright.bench.timing import Measurement, Trial

_RUNS = 7
_PROGRAM = """
import time, numpy
start = time.perf_counter()
import opwright
opwright.exp(numpy.ones(16, "float32"))
print(time.perf_counter() - start)
"""


def _seconds(cache: Path, bytecode: Path) -> float:
    """Python's own bytecode is kept, as it is for an installed package."""
    settings = {"OPWRIGHT_CACHE_DIR": str(cache), "PYTHONPYCACHEPREFIX": str(bytecode), "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", _PROGRAM], env=os.environ | settings))


def _measure(is_warm: bool) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        warm, bytecode = Path(folder, "warm"), Path(folder, "bytecode")
        _seconds(warm, bytecode)  # This run fills both caches.
        caches = [warm if is_warm else Path(folder, f"empty{run}") for run in range(_RUNS)]
        return Measurement({OURS: statistics.median(_seconds(cache, bytecode) for cache in caches)})


def cases(random: Random) -> Iterator[Trial]:
    yield Trial("import and a first call", "empty kernel cache", functools.partial(_measure, is_warm=False))
    yield Trial("import and a first call", "warm kernel cache", functools.partial(_measure, is_warm=True))
