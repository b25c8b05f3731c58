"""Runs the cases that were asked for, and reports them."""

from __future__ import annotations

import importlib
import json
import os
import re
import statistics
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

import opwright as ow
from opwright.backends.cpu.target import host_target
from opwright.bench import anything, chains, elementwise, fused, indexing, peers, reductions, throughput
from opwright.bench.case import Case
from opwright.bench.interfaces import OURS
from opwright.bench.timing import COPY, OUT, Measurement, Result, Trial, measure

_FAMILIES = (elementwise, reductions, indexing, fused)
_MOST_PEER_COLUMNS = 2  # A group with more peers shows only the fastest for each case.


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.3g} µs" if seconds < 999e-6 else f"{seconds * 1e3:.4g} ms"


def _figure(figure: float) -> str:
    return f"{round(figure, 2):.4g}" if abs(figure) < 1000 else f"{figure:.0f}"


def _cells(result: Result, has_few_peers: bool) -> dict[str, str]:
    """By the titles of their columns."""
    cells = {"case": result.name, "ours": _time(result.seconds[OURS])}
    cells |= {name: _time(result.seconds[name]) for name in (OUT, COPY) if name in result.seconds}
    cells |= {title: _figure(figure) for title, figure in (result.figures or {}).items()}
    if has_few_peers:
        cells |= {name: _time(result.seconds[name]) for name in result.peers}
    else:
        cells |= {"fastest peer": result.fastest_peer, "its time": _time(result.seconds[result.fastest_peer])}
    return cells | ({"ratio": f"{result.ratio:.2f}"} if result.peers else {})


def _details(group: str, results: Sequence[Result]) -> Table:
    names = {name for result in results for name in result.peers}
    results = sorted(results, key=lambda result: result.ratio) if names else results
    rows = [_cells(result, len(names) <= _MOST_PEER_COLUMNS) for result in results]
    titles = sorted(dict.fromkeys(title for row in rows for title in row), key=lambda title: title == "ratio")
    table = Table(*[Column(title.replace(", ", ",\n")) for title in titles], title=group, box=None)
    for result, row in zip(results, rows, strict=True):
        table.add_row(*[row.get(title, "") for title in titles], style="red" if names and result.ratio < 1 else None)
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


def _cases(suite: str | None, seed: int, count: int | None) -> list[Case | Trial]:
    if count is not None:
        return [anything.case(np.random.default_rng([seed, number])) for number in range(max(count, 1))]
    modules = [importlib.import_module(f"opwright.bench.{suite.replace('-', '_')}")] if suite else _FAMILIES
    return [case for module in modules for case in module.cases(np.random.default_rng(seed))]


def _setting(suite: str | None, seed: int) -> dict[str, Any]:
    setting = {"seed": seed, "threads": ow.get_num_threads(), "cpu": host_target().cpu, "code": host_target().name}
    return setting | ({"gpu": importlib.import_module("torch").cuda.get_device_name()} if suite == "cuda" else {})


def _measurement(case: Case | Trial, others: Sequence[peers.Peer]) -> Measurement | None:
    if isinstance(case, Trial):
        return case.measure()
    return throughput.measure(case, others) if case.arithmetic else measure(case, others)


def _measured(cases: Sequence[Case | Trial], names: Sequence[str]) -> dict[str, list[Result]]:
    """By group. Only the peers for which some case is spelled are imported."""
    spelled = {name for case in cases if isinstance(case, Case) for name in case.spellings}
    others = [peers.PEERS[name]() for name in names if name in spelled]
    groups: dict[str, list[Result]] = {}
    # The bar is redrawn by hand, since a thread that did it would disturb the timing.
    with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for case in cases:
            progress.update(task, description=case.name, refresh=True)
            if measurement := _measurement(case, others):
                groups.setdefault(case.group, []).append(Result(case.group, case.name, *measurement))
            progress.advance(task)
    return groups


def run(
    suite: str | None, pattern: str, seed: int, names: Sequence[str] | None, report: Path | None, count: int | None
) -> None:
    """A suite, or `count` random cases, or else the fixed families."""
    os.environ.setdefault("OMP_NUM_THREADS", str(ow.get_num_threads()))  # or Paddle would set it to 1, for all
    os.environ.setdefault("GLOG_minloglevel", "2")  # Paddle would log each promotion of a type
    everything = _cases(suite, seed, count)
    cases = [case for case in everything if re.search(pattern, f"{case.group}: {case.name}")]
    if not cases:
        raise ValueError(
            f"bench: no case matches {pattern!r}; they are named like {everything[0].group}: {everything[0].name}"
        )
    if names and isinstance(cases[0], Trial):
        raise ValueError(f"bench: the {suite} cases choose their own peers; leave out --peers")
    setting, names = _setting(suite, seed), names or peers.installed()
    versions = {name: metadata.version(peers.PEERS[name].distribution) for name in names}
    console = Console(width=max(Console().width, 140))
    console.print(", ".join(f"{name} {value}" for name, value in (setting | versions).items()), highlight=False)
    groups = _measured(cases, names)
    groups = groups if count is None else dict(sorted(groups.items()))
    for group, results in groups.items():
        console.print(_details(group, results), "")
    if compared := {group: results for group, results in groups.items() if results[0].peers}:
        console.print(_summary(compared))
    if report:
        rows = [result._asdict() for results in groups.values() for result in results]
        report.write_text(json.dumps({**setting, "versions": versions, "results": rows}, indent=1))
