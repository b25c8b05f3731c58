"""logsumexp over a Dask array several times the workers' memory limit, beside the same job in Dask's own ops."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np

import opwright as ow
from opwright.bench.case import Random
from opwright.bench.interfaces import OURS
from opwright.bench.peers import Call
from opwright.bench.timing import Measurement, Trial, medians

_ROWS, _COLUMNS, _BLOCK_ROWS = 1 << 18, 1 << 12, 1 << 11  # 4 GiB of float32, in blocks of 32 MiB
_WORKERS = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "500MiB"}


def _block(rows: Any) -> Any:
    """It is cheap to make, as a block that is read from a file is."""
    return np.add.outer(np.sin(rows, dtype=np.float32) * 9, np.cos(np.arange(_COLUMNS, dtype=np.float32)))


def _with_dask(x: Any) -> Any:
    """Each block is shifted by its own maxima, so that no block has to be kept for a second pass."""
    peaks = x.max(1, keepdims=True)
    rows = peaks[:, 0] + da.log(da.exp(x - peaks).sum(1))
    return rows.max() + da.log(da.exp(rows - rows.max()).sum())


def _measure() -> Measurement:
    distributed = importlib.import_module("distributed")
    # The terms are an outer sum, so the answer is also the sum of two small ones.
    expected = np.logaddexp.reduce(np.cos(np.arange(_COLUMNS))) + np.logaddexp.reduce(9 * np.sin(np.arange(_ROWS)))
    cluster = distributed.LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **_WORKERS)
    with cluster, distributed.Client(cluster):
        rows = da.arange(_ROWS, chunks=_BLOCK_ROWS)
        x = rows.map_blocks(_block, new_axis=1, chunks=(_BLOCK_ROWS, _COLUMNS), dtype="float32")
        calls: dict[str, Call] = {OURS: lambda: ow.logsumexp(x).compute(), "dask": lambda: _with_dask(x).compute()}
        for call in calls.values():
            np.testing.assert_allclose(call(), expected, rtol=1e-6)
        return Measurement(medians(calls))


def cases(random: Random) -> Iterator[Trial]:
    yield Trial("beyond memory", "logsumexp of 4 GiB on two workers of 500 MiB", _measure)
