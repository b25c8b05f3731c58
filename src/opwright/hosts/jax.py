"""JAX arrays on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from opwright.dtypes import DType
from opwright.graph import promotion
from opwright.graph.external import Destination
from opwright.hosts.host import Plan, Work
from opwright.hosts.numpy import NUMPY
from opwright.hosts.viewed import ViewedHost
from opwright.kernels.nest import Buffer


class JaxHost(ViewedHost):
    name, habit, takes_numpy = "cpu (JAX)", promotion.TORCH, True
    destination = Destination("cpu", has_matmul=True, library="jax")

    def adopt(self, op: str, thing: Any) -> Any:
        if isinstance(thing, jax.core.Tracer):
            raise TypeError(
                f"{op}: under jax.jit, jax.grad or jax.vmap an array has no memory for a kernel to read; "
                "call the op outside them, with ow.op to fuse and ow.grad to differentiate"
            )
        if not self.owns(thing):  # JAX narrows a 64-bit operand itself
            return jax.numpy.asarray(NUMPY.adopt(op, thing))
        if len(thing.devices()) != 1 or thing.device.platform != "cpu":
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

    def plan(self, work: Work) -> Plan:
        return self.plan_on_views(work, NUMPY.plan)

    def plan_on_views(self, work: Work, planner: Callable[[Work], Plan]) -> Plan:
        return super().plan_on_views(replace(work, packed=len(work.recording.outputs)), planner)  # JAX copies any other

    def to_numpy(self, array: Any) -> Any:
        return np.asarray(array)

    def viewer(self, dtype: DType) -> Callable[[Any], Any]:
        return np.asarray

    def wrapper(self, dtype: DType) -> Callable[[Any], Any]:
        def wrap(array: Any) -> Any:
            if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
                raise TypeError(
                    f"the result is {dtype}, which JAX would narrow silently; "
                    "turn on jax_enable_x64, or convert it inside an ow.op with astype"
                )
            return jax.device_put(array, _cpu, may_alias=True)

        return wrap


JAX, _cpu = JaxHost(), jax.devices("cpu")[0]


def host_of(thing: Any) -> JaxHost | None:
    return JAX if isinstance(thing, jax.Array) else None


def signature(array: Any) -> Hashable:
    is_plain = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.device is _cpu
    return is_plain and ("jax", array.shape, np.asarray(array).strides, array.dtype)
