"""`python -m tools.manual [RANDOM FAMILIES AVX2]` rewrites the generated parts of the manual.

The op reference and the table of what traces come from the package. The chart and the tables of speed come from the
JSON files of the three runs of `opwright bench` that the performance page describes.
"""

import importlib
import inspect
import json
import math
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

import numpy as np
import scipy

import opwright as ow
from opwright import dtypes
from opwright.bench.anything import VIEWS
from opwright.bench.run import with_total
from opwright.bench.timing import Result
from opwright.frontend.numpy import dispatch, ufuncs
from opwright.frontend.rebinding import enter_scipy, is_replaced

DOCS = Path(__file__).parent.parent / "docs"
BACKENDS = ("cpu", "cuda", "opencl", "npu", "xpu")
TYPE_SETS = {
    "complex": dtypes.COMPLEX,
    "real": dtypes.ALL,
    "floats": dtypes.FLOATING,
    "integers": dtypes.INTEGERS,
    "signed": dtypes.SIGNED,
}


def _short(names):
    words = []
    for word, members in TYPE_SETS.items():
        if {dtype.name for dtype in members} <= set(names):
            words.append(word)
            names = [name for name in names if dtypes.BY_NAME[name] not in members]
    return " ".join([*words, *names]) or "none"


def _call(name):
    signature = inspect.signature(getattr(ow, name))
    plain = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name not in ("out", "accumulate")
    ]
    return f"{name}{signature.replace(parameters=plain, return_annotation=signature.empty)}"


def reference():
    lines = ["# Reference", "", "Written by `python -m tools.manual`. Every op with one new array as its result also"]
    lines += ["takes `out=` and `accumulate=`. Axes may be negative; `None` is all of them, and `()` is none."]
    families = defaultdict(list)
    for name in ow.__all__:
        module = getattr(ow, name).__module__
        families[module.rpartition(".")[2].capitalize() if ".ops." in module else "~"].append(name)
    for family, names in sorted(families.items()):
        lines += ["", f"## {family.replace('~', 'Functions')}", "", "| Call | Gives |", "|---|---|"]
        texts = {name: " ".join(inspect.getdoc(getattr(ow, name)).split()).replace("|", "\\|") for name in names}
        lines += [f"| `{_call(name)}` | {text} |" for name, text in texts.items()]
    types = defaultdict(lambda: defaultdict(list))
    for row in ow.support():
        types[row.op][row.backend] += [row.dtype] * (row.layout == "any")
    alike = defaultdict(list)
    for op, found in types.items():
        alike[tuple(_short(found[backend]) for backend in BACKENDS)].append(op)
    lines += [
        "",
        "## Support",
        "",
        "In any layout. Real includes bool and the integers. `opwright ops` adds the rows of plug-ins.",
        "",
    ]
    lines += [f"| Kernels | {' | '.join(BACKENDS)} |", "|---" * (len(BACKENDS) + 1) + "|"]
    return "\n".join([*lines, *[f"| {' '.join(ops)} | {' | '.join(cells)} |" for cells, ops in alike.items()], ""])


def _traced_rows(module, prefix):
    """The names of what traces, with the parameters that must keep their defaults, and the names of the rest."""
    traced, refused, seen = [], [], set()
    others = [*ufuncs.UFUNCS, *dispatch.QUERIES, *dispatch.WRITERS, *dispatch.POSITIONS]
    for name in sorted(name for name in dir(module) if not name.startswith("_")):
        function = getattr(module, name)
        rule = dispatch.rule_for(function) if isinstance(function, Hashable) else None
        is_known = rule or is_replaced(function) or any(function is each for each in others)
        takes_arrays = isinstance(function, np.ufunc | type(np.sum)) or (prefix == "." and callable(function))
        if is_known:
            traced.append(f"{name}({', '.join(rule.unhandled)})" if rule and rule.unhandled else name)
        elif takes_arrays and id(function) not in seen:
            refused.append(name)
        seen.add(id(function))
    return traced, refused


def what_traces():
    modules = {"np": np, "np.linalg": np.linalg, "np.fft": np.fft, ".": np.ndarray}
    modules |= {f"scipy.{part}": importlib.import_module(f"scipy.{part}") for part in ("linalg", "fft", "special")}
    for name in modules:
        enter_scipy(name)
    ufuncs.enter_scipy()
    lines = [
        "# NumPy and SciPy, function by function",
        "",
        f"Written by `python -m tools.manual`, with NumPy {np.__version__} and SciPy {scipy.__version__}.",
        "A parameter in parentheses must keep its default. [What can be traced](tracing.md) has the other limits.",
    ]
    for prefix, module in modules.items():
        traced, refused = _traced_rows(module, prefix)
        rest = "all others" if prefix.startswith("scipy") else f"`{' '.join(refused)}`" if refused else "none"
        lines += ["", f"## {'Methods' if prefix == '.' else prefix}", "", "| Inside an op | Functions |", "|---|---|"]
        lines += [f"| Traced | `{' '.join(traced)}` |", f"| Refused | {rest} |"]
    return "\n".join([*lines, ""])


def chart(groups):
    """A bar up to each group's geometric mean, and a dot for each case, on a logarithmic axis."""

    def at(ratio):
        return round(330 + 72 * math.log2(min(max(ratio, 0.5), 64)), 1)

    height = 22 * len(groups) + 56
    title = "Times as fast as the fastest peer (geometric mean; a dot for each case)"
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="-40 0 870 {height}" width="870"']
    parts += ['font-family="sans-serif" font-size="12">', '<rect x="-40" width="100%" height="100%" fill="white"/>']
    parts += [f'<text x="330" y="16" font-weight="bold">{title}</text>']
    for tick in (0.5, 1, 2, 4, 8, 16, 32, 64):
        parts += [f'<path d="M{at(tick)} 26V{height - 22}" stroke="{"#444" if tick == 1 else "#ddd"}"/>']
        parts += [f'<text x="{at(tick)}" y="{height - 8}" text-anchor="middle">{tick}x</text>']
    for row, (group, results) in enumerate(groups.items()):
        y, mean = 42 + 22 * row, statistics.geometric_mean(result.ratio for result in results)
        parts += [f'<text x="250" y="{y + 4}" text-anchor="end">{group}</text>']
        parts += [f'<path d="M{at(1)} {y}H{at(mean)}" stroke="#8fb8e8" stroke-width="14"/>']
        dots = "".join(f"M{at(result.ratio)} {y}h0" for result in results)
        parts += [f'<path d="{dots}" stroke="#1b3f6b" stroke-opacity="0.5" stroke-width="3" stroke-linecap="round"/>']
        parts += [f'<text x="822" y="{y + 4}" text-anchor="end" font-weight="bold">{mean:.1f}x</text>']
    return "\n".join([*parts, "</svg>", ""])


def _groups(run):
    groups = defaultdict(list)
    for row in run["results"]:
        groups[row["group"]].append(Result(**row))
    return groups


def tables(run):
    groups, versions = _groups(run), ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    lines = [f"Seed {run['seed']}, {run['threads']} threads, {run['cpu']} with {run['code']} code; {versions}.", ""]
    lines += ["| Group | Cases | Geometric mean | Worst | Under 0.9 |", "|---|--:|--:|--:|--:|"]
    for group, results in with_total(groups).items():
        ratios = [result.ratio for result in results]
        mean, behind = statistics.geometric_mean(ratios), sum(ratio < 0.9 for ratio in ratios)
        lines.append(f"| {group} | {len(ratios)} | {mean:.2f} | {min(ratios):.2f} | {behind} |")
    losses = sorted((r for results in groups.values() for r in results if r.ratio < 1), key=lambda r: r.ratio)
    lines += ["", f"<details><summary>Every case that lost ({len(losses)})</summary>", ""]
    lines += ["| Case | Ours, µs | Fastest peer | Ratio |", "|---|--:|---|--:|"]
    for result in losses:
        cells = result.name, f"{result.seconds['opwright'] * 1e6:.4g}", result.fastest_peer, f"{result.ratio:.2f}"
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", "</details>"])


def main(*reports):
    (DOCS / "reference.md").write_text(reference())
    (DOCS / "numpy-functions.md").write_text(what_traces())
    if reports:
        runs, page = [json.loads(Path(report).read_text()) for report in reports], DOCS / "performance.md"
        charted = _groups(runs[0]) | _groups(runs[1])
        (DOCS / "images" / "speed.svg").write_text(chart({g: rs for g, rs in charted.items() if g != VIEWS}))
        sections = (f"<!-- generated -->\n{tables(run)}\n<!-- end -->" for run in runs)
        text = re.sub(r"<!-- generated -->.*?<!-- end -->", lambda _: next(sections), page.read_text(), flags=re.S)
        page.write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
