"""The time of `import opwright` and a first call, on top of NumPy's import, with a cold and a warm kernel cache."""

import os
import statistics
import subprocess
import sys
import tempfile

PROGRAM = """
import time, numpy
start = time.perf_counter()
import opwright
opwright.exp(numpy.ones(16, "float32"))
print(time.perf_counter() - start)
"""


def cold_and_warm(bytecode):
    """Python's own bytecode is kept, as it is for an installed package."""
    with tempfile.TemporaryDirectory() as cache:
        settings = {"OPWRIGHT_CACHE_DIR": cache, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", PROGRAM]
        return [float(subprocess.check_output(command, env=os.environ | settings)) for _ in range(2)]


def main():
    with tempfile.TemporaryDirectory() as bytecode:
        runs = [cold_and_warm(bytecode) for _ in range(8)][1:]
    print("cold {:.3f} s, warm {:.3f} s".format(*map(statistics.median, zip(*runs, strict=True))))


if __name__ == "__main__":
    main()
