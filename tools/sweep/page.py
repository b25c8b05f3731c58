"""Writes the measured errors into the tables of the accuracy page."""

import math
import re

import numpy as np


def _ulp(found):
    """Rounded up, so that the page never claims too little."""
    if found is None:
        return ""
    ulp = found["ulp"]
    if ulp >= 1000:
        return "over 1,000"
    return f"{math.ceil(ulp * 100) / 100:.2f}" if ulp < 10 else str(math.ceil(ulp))


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _values(results, dtype):
    rows = []
    for name, found in results.items():
        ours = found.get(f"every {dtype}", found[dtype])
        at = ", ".join(str(np.dtype(dtype).type(number)) for number in ours["at"])
        rows.append([f"`{name}`", _ulp(ours), at, *[_ulp(found.get(f"{dtype} {p}")) for p in ("NumPy", "PyTorch")]])
    return _table(["Function", "Worst error", "At", "NumPy, SciPy", "PyTorch"], rows)


def _others(results):
    kinds = ["float16", "bfloat16", "float16 slope", "bfloat16 slope", "float32 slope", "float64 slope"]
    kinds += ["complex64", "complex128"]
    rows = [[f"`{name}`", *[_ulp(found.get(kind)) for kind in kinds]] for name, found in results.items()]
    return _table(["Function", *kinds], rows)


def updated(text, results):
    """Each table follows a comment that names it."""
    tables = {
        "float32": _values(results, "float32"),
        "float64": _values(results, "float64"),
        "others": _others(results),
    }
    return re.sub(r"(<!-- table: (\w+) -->\n)(\|.*\n)*", lambda match: match[1] + tables[match[2]], text)
