"""`python tools/same_bits.py FILE` records inputs and elementwise results, or compares with them if FILE exists."""

import sys
from pathlib import Path

import numpy as np

import opwright as ow
from opwright.ops.define import ELEMENTWISE


def results(inputs):
    for dtype, x in inputs.items():
        for name, (record, arity, *_) in ELEMENTWISE.items():
            if record.cost > 5 and (dtype != "float16" or name == "exp"):
                y = getattr(ow, name)(*[np.roll(x, shift) for shift in range(arity)])
                yield f"{name} {dtype}", np.where(y != y, y.dtype.type("nan"), y)  # NaN payloads may differ


def main(path):
    types = ("float16", "float32", "float64")
    if not Path(path).exists():
        inputs = {dtype: ow.testing.sample(dtype, 30_000) for dtype in types}
        with open(path, "wb") as file:
            np.savez(file, **inputs, **dict(results(inputs)))
        return
    stored = np.load(path)
    same = {case: y.tobytes() == stored[case].tobytes() for case, y in results({t: stored[t] for t in types})}
    print(f"{sum(same.values())} of {len(same)} cases have the same bits")
    sys.exit(", ".join(case for case in same if not same[case]) or None)


if __name__ == "__main__":
    main(sys.argv[1])
