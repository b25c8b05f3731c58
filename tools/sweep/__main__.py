"""`python -m tools.sweep [FUNCTION ...]` measures errors, and rewrites docs/accuracy.json and the tables from it."""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import numpy as np
from references import COMPLEX, COMPLEX_ULP, FLOATS, SLOPE_ULP, type_name

from tools.sweep import measure, page

_DOCS = Path(__file__).parents[2] / "docs"
_RESULTS, _PAGE = _DOCS / "accuracy.json", _DOCS / "accuracy.md"
_EVERY = "every float32"


def _is_complete(name, found):
    return bool(found) and (name not in measure.EXHAUSTED or found[_EVERY]["blocks"] == measure.BLOCKS)


def _advance(name, found, deadline):
    if not found:
        found |= measure.sampled(name) | (
            {_EVERY: {"ulp": 0, "at": [], "blocks": 0}} if name in measure.EXHAUSTED else {}
        )
    while not _is_complete(name, found) and time.monotonic() < deadline:
        so_far = found[_EVERY]
        latest = measure.float32_block(name, so_far["blocks"])
        so_far |= (latest if latest["ulp"] > so_far["ulp"] else {}) | {"blocks": so_far["blocks"] + 1}


def _beyond_bounds(name, found):
    reference = measure.REFERENCES[name]
    bounds = {_EVERY: reference.ulp32} | {type_name(dtype): reference.bound(dtype) for dtype in FLOATS}
    bounds |= {f"{type_name(dtype)} slope": SLOPE_ULP for dtype in FLOATS}
    bounds |= {type_name(dtype): COMPLEX_ULP for dtype in COMPLEX}
    return [f"{name} {kind}: {found[kind]}" for kind in bounds if kind in found and found[kind]["ulp"] > bounds[kind]]


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FUNCTION", help="default: all")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after about this long")
    parser.add_argument("--resume", action="store_true", help="go on with a sweep that was stopped")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(measure.REFERENCES):
        parser.error(f"there is no reference for {', '.join(unknown)}; there are for {', '.join(measure.REFERENCES)}")
    names, deadline = arguments.names or list(measure.REFERENCES), time.monotonic() + arguments.seconds
    stored = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}
    results = {n: stored.get(n, {}) if arguments.resume or n not in names else {} for n in measure.REFERENCES}
    for name in names:
        if not _is_complete(name, results[name]) and time.monotonic() < deadline:
            with np.errstate(all="ignore"):
                _advance(name, results[name], deadline)
            print(name, results[name].get(_EVERY, ""), flush=True)
        lines = [f"{json.dumps(n)}: {json.dumps(found)}" for n, found in results.items()]
        _RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    failures = [line for name, found in results.items() for line in _beyond_bounds(name, found)]
    if all(_is_complete(*item) for item in results.items()):
        _PAGE.write_text(page.updated(_PAGE.read_text(), results))
    else:
        failures.append("not finished; go on with --resume")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
