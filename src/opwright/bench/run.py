"""Runs the cases that were asked for, and reports them."""

from __future__ import annotations

import json
import os
import re
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import opwright as ow
from opwright.backends.cpu.target import host_target
from opwright.bench import anything, chains, elementwise, fused, indexing, peers, reductions
from opwright.bench.interfaces import OURS
from opwright.bench.timing import COPY, OUT, Result, measure

_FAMILIES = (elementwise, reductions, indexing, fused)


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.3g} µs" if seconds < 999e-6 else f"{seconds * 1e3:.4g} ms"


def _details(group: str, results: Sequence[Result]) -> Table:
    table = Table("case", "ours", OUT, COPY, "fastest peer", "its time", "ratio", title=group, box=None)
    for result in sorted(results, key=lambda result: result.ratio):
        ours, out, copy, peer = map(result.seconds.get, (OURS, OUT, COPY, result.fastest_peer))
        cells = result.name, *map(_time, (ours, out, copy)), result.fastest_peer, _time(peer), f"{result.ratio:.2f}"
        table.add_row(*cells, style="red" if result.ratio < 1 else None)
    return table


def with_total(groups: dict[str, list[Result]]) -> dict[str, list[Result]]:
    apart = (anything.VIEWS, chains.GROUP)
    single = [r for rs in groups.values() for r in rs if r.group.startswith("random") and r.group not in apart]
    return groups | ({"random single ops, views aside": single} if single else {})


def _summary(groups: dict[str, list[Result]]) -> Table:
    table = Table("group", "cases", "geometric mean", "worst", "", title="fastest peer's time over ours", box=None)
    for group, results in with_total(groups).items():
        worst, mean = min(results, key=lambda r: r.ratio), statistics.geometric_mean(r.ratio for r in results)
        table.add_row(group, str(len(results)), f"{mean:.2f}", f"{worst.ratio:.2f}", worst.name)
    return table


def run(pattern: str, seed: int, names: Sequence[str] | None, report: Path | None, count: int | None) -> None:
    """With `count`, so many random cases take the place of the fixed families."""
    if count is None:
        everything = [case for family in _FAMILIES for case in family.cases(np.random.default_rng(seed))]
    else:
        everything = [anything.case(np.random.default_rng([seed, number])) for number in range(max(count, 1))]
    cases = [case for case in everything if re.search(pattern, f"{case.group}: {case.name}")]
    if not cases:
        raise ValueError(
            f"bench: no case matches {pattern!r}; they are named like {everything[0].group}: {everything[0].name}"
        )
    os.environ.setdefault("OMP_NUM_THREADS", str(ow.get_num_threads()))  # or Paddle would set it to 1, for all
    os.environ.setdefault("GLOG_minloglevel", "2")  # Paddle would log each promotion of a type
    others = [peers.PEERS[name]() for name in names or peers.installed()]
    versions = {peer.name: metadata.version(peer.distribution) for peer in others}
    setting = {"seed": seed, "threads": ow.get_num_threads(), "cpu": host_target().cpu, "code": host_target().name}
    console = Console(width=max(Console().width, 120))
    console.print(", ".join(f"{name} {value}" for name, value in (setting | versions).items()), highlight=False)
    groups: dict[str, list[Result]] = {}
    # It is redrawn by hand, since a thread that did it would disturb the timing.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for case in cases:
            progress.update(task, description=case.name, refresh=True)
            if result := measure(case, others):
                groups.setdefault(case.group, []).append(result)
            progress.advance(task)
    groups = groups if count is None else dict(sorted(groups.items()))
    for group, results in groups.items():
        console.print(_details(group, results), "")
    console.print(_summary(groups))
    if report:
        rows = [result._asdict() for results in groups.values() for result in results]
        report.write_text(json.dumps({**setting, "versions": versions, "results": rows}, indent=1))
