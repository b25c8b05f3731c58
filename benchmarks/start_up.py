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


def main():
    runs = []
    for _ in range(7):
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"OPWRIGHT_CACHE_DIR": cache}
            runs.append(
                [float(subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)) for _ in "cw"]
            )
    print("cold {:.3f} s, warm {:.3f} s".format(*map(statistics.median, zip(*runs, strict=True))))


if __name__ == "__main__":
    main()
