"""logsumexp over a Dask array several times the workers' memory limit, beside the same job in Dask's own ops."""

import time

import dask.array as da
import numpy as np
import scipy.special
from distributed import Client, LocalCluster

import opwright as ow

ROWS, COLUMNS, BLOCK_ROWS = 1 << 18, 1 << 12, 1 << 11  # 4 GiB of float32, in blocks of 32 MiB


def block(rows):
    """Cheap to make, as a block that is read from a file is."""
    return np.add.outer(np.sin(rows, dtype=np.float32) * 9, np.cos(np.arange(COLUMNS, dtype=np.float32)))


def with_dask(x):
    """Each block against its own maximum, so that no block has to be kept for a second pass."""
    peaks = x.max(1, keepdims=True)
    rows = peaks[:, 0] + da.log(da.exp(x - peaks).sum(1))
    return rows.max() + da.log(da.exp(rows - rows.max()).sum())


def main():
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "500MiB"}
    with LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as cluster, Client(cluster):
        x = da.arange(ROWS, chunks=BLOCK_ROWS).map_blocks(block, new_axis=1, chunks=(BLOCK_ROWS, COLUMNS), dtype="f4")
        # The terms are an outer sum, so the answer is also the sum of two small ones.
        first = block(np.arange(1))[0].astype(float)
        expected = scipy.special.logsumexp(first) + scipy.special.logsumexp(9 * np.sin(np.arange(ROWS)))
        for name, function in [("Opwright", ow.logsumexp), ("Dask's own ops", with_dask)] * 2:
            start = time.perf_counter()
            result = function(x).compute()
            print(f"{name}: {result:.6f} in {time.perf_counter() - start:.2f} s")
            np.testing.assert_allclose(result, expected, rtol=1e-6)


if __name__ == "__main__":
    main()
