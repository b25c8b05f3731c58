"""JAX's arrays on the CPU. A call that has one of its tracers is handed on to `xla/`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax._src.interpreters.pxla import batched_device_put  # `jax.device_put` takes five times as long

from opwright import dtypes
from opwright.backends.device import Device, Place, given_arrays, result_of, steps_for
from opwright.backends.steps import StepPlan
from opwright.compiler.packing import row_major
from opwright.dtypes import DType
from opwright.interop.cpu import on_numpy, run_on_views
from opwright.interop.foreign import ForeignHost, ForeignLibrary
from opwright.interop.host import CompilationUnit, Plan, Planner
from opwright.interop.jax_types import JaxPromotion, is_marked_weak, origin
from opwright.interop.numpy import NUMPY
from opwright.ir import context
from opwright.ir.graph import Graph, Output
from opwright.ir.kinds import Compact, Input
from opwright.ir.nest import Buffer


def _primitive_plan(*arguments: Any) -> Any:
    """It is imported when the first tracer arrives."""
    return importlib.import_module("opwright.xla.primitive").PrimitivePlan(*arguments)


class JaxArrays(ForeignLibrary):
    name, dialect, takes_numpy, is_mutable = "cpu (JAX)", "jax", True, False
    has_writes = False

    def __init__(self, promotion: JaxPromotion) -> None:
        self.promotion, self.recorder = promotion, _primitive_plan

    def adopt(self, op: str, thing: Any) -> Any:
        if isinstance(thing, jax.core.Tracer):
            if context.is_tracing():  # the function has closed over it or made it, and it ends with JAX's trace
                context.current().is_repeatable = False
            return thing
        if not self.owns(thing):
            with jax.core.eval_context():  # or jax.jit would make a tracer of it
                return jax.numpy.asarray(NUMPY.adopt(op, thing))  # JAX narrows a 64-bit operand itself
        if len(thing.devices()) != 1 or next(iter(thing.devices())).platform != "cpu":
            raise ValueError(
                f"{op}: a JAX array must be on one CPU, but this is on {thing.devices()}; use jax.device_put"
            )
        return thing

    def adopt_out(self, op: str, out: Any) -> Any:
        raise TypeError(f"{op}: JAX arrays cannot be written; drop out=, and use the result")

    def describe(self, op: str, array: Any) -> Buffer:
        if not isinstance(array, jax.core.Tracer):
            return NUMPY.describe(op, np.asarray(array))
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            raise TypeError(f"{op}: the shape {array.shape} has a symbolic size; give JAX integers for the sizes")
        return row_major(Buffer(array.shape, dtypes.parse(op, array.dtype), None, "input"))

    def needs_gradient(self, thing: Any) -> bool:
        """Every transform of JAX's must see the call, and not only those that differentiate."""
        return isinstance(thing, jax.core.Tracer)

    def address(self, array: Any) -> Place:
        return NUMPY.address(np.asarray(array))

    def to_numpy(self, array: Any) -> Any:
        return np.asarray(array)


@functools.cache
def _sharding_on(device: Any) -> Any:
    """`device` may be any value of `jax.default_device`."""
    is_cpu = getattr(device, "platform", None) == "cpu"
    return jax.sharding.SingleDeviceSharding(device if is_cpu else jax.local_devices(backend="cpu")[0])


def _placement(op: str, *arrays: Any) -> tuple[Any, list[Any], bool]:
    """The results' sharding, its devices, and whether they are committed to it. Committed arrays decide, as in JAX."""
    found = {device for array in arrays if array.committed for device in array.devices()}
    if len(found) > 1:
        names = " and ".join(sorted(map(str, found)))
        raise ValueError(f"{op}: the arrays are on {names}; move them to one device with jax.device_put")
    sharding = _sharding_on(next(iter(found)) if found else jax.default_device.value)
    return sharding, list(sharding.device_set), bool(found)


_abstract = functools.lru_cache(maxsize=1024)(jax.core.ShapedArray)


def _put(dtype: Any, is_weak: bool, placement: tuple[Any, list[Any], bool], values: Any, like: Any = None) -> Any:
    """A JAX array of NumPy's `values`. If there is a `like`, the result is weak just when that operand is."""
    sharding, devices, is_committed = placement
    is_weak = is_weak if like is None else isinstance(like, jax.Array) and like.weak_type
    kind = _abstract(values.shape, dtype, is_weak)
    return batched_device_put(kind, sharding, [np.asarray(values, dtype)], devices, is_committed)


def _viewer(dtype: DType) -> Callable[[Any], Any]:
    return np.asarray


def stored_graph(promotion: JaxPromotion, graph: Graph) -> Graph:
    """With its results in the types that JAX stores. Positions of true elements can only be narrowed afterwards."""
    nodes, checks = [y.node for y in graph.outputs], list(graph.checks)
    outputs = [Output(x if isinstance(x, Compact) else promotion.narrowed(x, checks)) for x in nodes]
    return replace(graph, outputs=outputs, checks=checks)


class _JaxCpu(Device[CompilationUnit]):
    """Plans run on NumPy's views, and JAX then takes over their results."""

    backend = "cpu"

    def __init__(self, promotion: JaxPromotion) -> None:
        self._promotion = promotion

    def plan(self, unit: CompilationUnit) -> Plan:
        return self.plan_stages(unit, NUMPY.plan)

    def plan_stages(self, unit: CompilationUnit, planner: Planner) -> Plan:
        steps, nodes = steps_for(unit), [y.node for y in unit.graph.outputs]
        viewed = on_numpy(unit, stored_graph(self._promotion, unit.graph), _viewer)
        viewed.packed = len(nodes)  # JAX would copy any other layout
        placement = steps.call(functools.partial(_placement, unit.op), *given_arrays(unit, steps))
        arrays = []
        for node, values in zip(nodes, run_on_views(unit, steps, _viewer, planner(viewed)), strict=True):
            source = origin(node)
            put = functools.partial(_put, self._promotion.stored(node.dtype).numpy, is_marked_weak(source))
            like = [steps.inputs[source.position]] if isinstance(source, Input) else []
            arrays.append(steps.call(put, placement, values, *like))
        return StepPlan(steps, result_of(unit, steps, arrays))


def _host(x64: bool) -> ForeignHost:
    promotion = JaxPromotion(integers_widen_floats=False, x64=x64)
    return ForeignHost(JaxArrays(promotion), _JaxCpu(promotion))


_HOSTS = {x64: _host(x64) for x64 in (False, True)}  # the two settings of `jax_enable_x64` never share a plan


def host_of(thing: Any) -> ForeignHost | None:
    return _HOSTS[bool(jax.enable_x64.value)] if isinstance(thing, jax.Array) else None


def signature(array: Any) -> Hashable:
    is_plain = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return is_plain and (array.sharding, array.shape, np.asarray(array).strides, array.dtype, jax.enable_x64.value)
