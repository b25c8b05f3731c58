"""Plain Python loops under `ow.op`, beside `jax.lax.scan` and Numba, and their first calls from an empty cache."""

from __future__ import annotations

import functools
import importlib
import os
import runpy
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

import opwright as ow
from opwright.backends.cpu import loading
from opwright.bench import loop_jobs, loop_jobs_numba
from opwright.bench.case import Function, Random
from opwright.bench.interfaces import OURS
from opwright.bench.loop_jobs import Job
from opwright.bench.timing import Measurement, Trial, assert_agrees, medians, once
from opwright.dispatch.entry import forget_plans


def jobs(random: Random) -> list[Job]:
    """Their file is run as a user's script, since tracing leaves the loops of our own package alone."""
    found: list[Job] = runpy.run_path(loop_jobs.__file__, run_name="programs")["jobs"](random)
    return found


def _ours(job: Job, has_gradient: bool, uses_scan: bool) -> Function:
    function = ow.op(functools.partial(job.by_scan, np, ow.scan) if uses_scan else job.plain)
    return ow.value_and_grad(function, tuple(range(job.differentiated))) if has_gradient else function


def _with_jax(job: Job, has_gradient: bool, arguments: list[Any]) -> Function:
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    function = functools.partial(job.by_scan, jax.numpy, jax.lax.scan, **job.attributes)
    compiled = jax.jit(jax.value_and_grad(function, tuple(range(job.differentiated))) if has_gradient else function)
    placed = list(map(jax.numpy.asarray, arguments))
    return lambda: jax.block_until_ready(compiled(*placed))


def _flat(result: Any) -> tuple[Any, ...]:
    return (result[0], *result[1]) if type(result) is tuple else (result,)


def _race(job: Job, has_gradient: bool, uses_scan: bool) -> Measurement:
    arguments = job.arguments()
    calls: dict[str, Function] = {
        OURS: functools.partial(_ours(job, has_gradient, uses_scan), *arguments, **job.attributes)
    }
    calls["jax"] = _with_jax(job, has_gradient, arguments)
    if not has_gradient:  # Numba has none
        compiled = importlib.import_module("numba").njit(getattr(loop_jobs_numba, job.plain.__name__))
        calls["numba"] = functools.partial(compiled, *arguments, **job.attributes)
    result = _flat(calls[OURS]())
    for peer in calls.keys() - {OURS}:
        assert_agrees(job.name, result, _flat(calls[peer]()), peer)
    return Measurement(medians(calls))


def _first_call(job: Job, uses_scan: bool) -> Measurement:
    """With the gradient, if there is one. It includes the work itself."""
    arguments = job.arguments()
    ow.negative(np.ones(1))  # This loads the runtime, which belongs to the time of start-up.
    forget_plans()
    loading.unload_unused()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, OPWRIGHT_CACHE_DIR=cache):
        function = _ours(job, bool(job.differentiated), uses_scan)
        return Measurement({OURS: once(lambda: function(*arguments, **job.attributes))})


def cases(random: Random) -> Iterator[Trial]:
    for uses_scan, way in enumerate(("plain loops", "ow.scan")):
        for job in jobs(random):
            yield Trial(f"first call, {way}", job.name, functools.partial(_first_call, job, bool(uses_scan)))
            yield Trial(way, f"{job.name}, value", functools.partial(_race, job, False, bool(uses_scan)))
            if job.differentiated:
                yield Trial(way, f"{job.name}, gradient", functools.partial(_race, job, True, bool(uses_scan)))
