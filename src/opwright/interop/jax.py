"""JAX arrays on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax._src.interpreters.pxla import batched_device_put  # `jax.device_put` takes five times as long

from opwright.compiler.nest import Buffer
from opwright.dtypes import DType
from opwright.interop.foreign import result_of
from opwright.interop.host import CompilationUnit, Plan
from opwright.interop.jax_types import JaxHabit, is_marked_weak, origin
from opwright.interop.numpy import NUMPY
from opwright.interop.viewed import ViewedHost, views_for
from opwright.ir.external import Destination
from opwright.ir.graph import Apply, Output


class JaxHost(ViewedHost):
    """There is one for each setting of `jax_enable_x64`, so that the two never share a plan."""

    name, takes_numpy = "cpu (JAX)", True
    destination = Destination("cpu", has_matmul=True, library="jax")
    promotion: JaxHabit

    def __init__(self, x64: bool) -> None:
        self.promotion = JaxHabit(integers_widen_floats=False, x64=x64)

    def adopt(self, op: str, thing: Any) -> Any:
        if isinstance(thing, jax.core.Tracer):
            raise TypeError(
                f"{op}: under jax.jit, jax.grad or jax.vmap an array has no memory for a kernel to read; "
                "call the op outside them, with ow.op to fuse and ow.grad to differentiate"
            )
        if not self.owns(thing):  # JAX narrows a 64-bit operand itself
            return jax.numpy.asarray(NUMPY.adopt(op, thing))
        if len(thing.devices()) != 1 or next(iter(thing.devices())).platform != "cpu":
            raise ValueError(
                f"{op}: a JAX array must be on one CPU, but this is on {thing.devices()}; use jax.device_put"
            )
        return thing

    def adopt_out(self, op: str, out: Any) -> Any:
        raise TypeError(f"{op}: JAX arrays cannot be written; drop out=, and use the result")

    def describe(self, op: str, array: Any) -> Buffer:
        return NUMPY.describe(op, np.asarray(array))

    def address(self, array: Any) -> tuple[object, int]:
        return NUMPY.address(np.asarray(array))

    def plan(self, unit: CompilationUnit) -> Plan:
        return self.plan_on_views(unit, NUMPY.plan)

    def plan_on_views(self, unit: CompilationUnit, planner: Callable[[CompilationUnit], Plan]) -> Plan:
        return _JaxPlan(unit, self, planner)

    def to_numpy(self, array: Any) -> Any:
        return np.asarray(array)

    def viewer(self, dtype: DType) -> Callable[[Any], Any]:
        return np.asarray


@functools.cache
def _sharding_on(device: Any) -> Any:
    """`device` may be any value of `jax.default_device`."""
    is_cpu = getattr(device, "platform", None) == "cpu"
    return jax.sharding.SingleDeviceSharding(device if is_cpu else jax.local_devices(backend="cpu")[0])


def _committed_device(op: str, operands: Sequence[Any]) -> Any:
    """As in JAX, committed arrays decide where the result is, and the others follow. None if there are only those."""
    found = {device for operand in operands if getattr(operand, "committed", False) for device in operand.devices()}
    if len(found) > 1:
        names = " and ".join(sorted(map(str, found)))
        raise ValueError(f"{op}: the arrays are on {names}; move them to one device with jax.device_put")
    return found.pop() if found else None


_abstract = functools.lru_cache(maxsize=1024)(jax.core.ShapedArray)


class _JaxPlan:
    def __init__(self, unit: CompilationUnit, host: JaxHost, planner: Callable[[CompilationUnit], Plan]) -> None:
        self._unit, (self._viewers, captured), checks = unit, views_for(unit, host), list(unit.graph.checks)
        nodes = [output.node for output in unit.graph.outputs]
        # Positions of true elements can only be results, so they are narrowed afterwards.
        outputs = [Output(x if x.op == "compact" else host.promotion.narrowed(x, checks)) for x in nodes]
        graph = replace(unit.graph, outputs=outputs, checks=checks)
        viewed = replace(unit, host=NUMPY, graph=graph, form=Apply(None, outputs), captured=captured)
        self._plan = planner(replace(viewed, packed=len(outputs)))  # JAX would copy any other layout
        self.explain, self._types = self._plan.explain, [host.promotion.stored(x.dtype).numpy for x in nodes]
        # Each result is weak or not, or else is as the operand at some position is.
        self._weakness = [(is_marked_weak(x), x.attr if x.op == "input" else None) for x in map(origin, nodes)]

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        unit = self._unit
        given = (*operands, *unit.captured)
        device = _committed_device(unit.op, given)
        sharding = _sharding_on(device or jax.default_device.value)
        views = [view(operand) if view else operand for view, operand in zip(self._viewers, operands, strict=True)]
        arrays, devices, results = self._plan(static, None, False, *views), list(sharding.device_set), []
        for array, dtype, (is_weak, position) in zip(arrays, self._types, self._weakness, strict=True):
            is_weak = is_weak if position is None else getattr(given[position], "weak_type", False)
            kind, values = _abstract(array.shape, dtype, is_weak), np.asarray(array, dtype)
            results.append(batched_device_put(kind, sharding, [values], devices, device is not None))
        return result_of(unit, results, operands)


_HOSTS = {x64: JaxHost(x64) for x64 in (False, True)}


def host_of(thing: Any) -> JaxHost | None:
    return _HOSTS[bool(jax.enable_x64.value)] if isinstance(thing, jax.Array) else None


def signature(array: Any) -> Hashable:
    is_plain = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return is_plain and (array.sharding, array.shape, np.asarray(array).strides, array.dtype, jax.enable_x64.value)
