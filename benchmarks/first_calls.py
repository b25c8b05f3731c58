"""What the fused jobs take to compile from an empty kernel cache, and to plan a new size."""

import os
import tempfile
import time

import numpy as np

import opwright as ow
from opwright.bench import fused, interfaces


def first_call(case):
    arguments = list(case.arguments())
    if case.gradient:
        arguments.append(np.ones_like(case.spellings["opwright"](ow)(*arguments)))
    call, start = interfaces.call_for(interfaces.ours(case), case, arguments), time.perf_counter()
    call()
    middle = time.perf_counter()
    call()
    return 2 * middle - start - time.perf_counter()  # less the work itself


def main():
    ow.negative(np.ones(1))  # compiles the runtime, which start_up.py times
    for cases in zip(*[fused.cases(np.random.default_rng(seed)) for seed in range(6)], strict=True):
        first, *others = map(first_call, cases)
        kind = "its gradient" if cases[0].gradient else "the value"
        print(f"{cases[0].name}, {kind}: first call {first:.2f} s, a new size {1e3 * np.median(others):.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["OPWRIGHT_CACHE_DIR"]:
        main()
