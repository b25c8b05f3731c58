"""PyOpenCL arrays."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from opwright.backends.device import Place
from opwright.backends.gpu import opencl
from opwright.backends.gpu.device import Gpu
from opwright.compiler.packing import extremes
from opwright.interop.foreign import ForeignHost, ForeignLibrary
from opwright.interop.numpy import NUMPY
from opwright.ir.nest import Buffer


class PyOpenCLArrays(ForeignLibrary):
    has_matmul = False

    def __init__(self, name: str, queue: Any) -> None:
        self.name, self._queue, self._latest = f"{name} (PyOpenCL)", queue, queue

    def describe(self, op: str, array: Any) -> Buffer:
        return NUMPY.describe(op, array)

    def address(self, array: Any) -> Place:
        return array.base_data, array.offset

    def empty(self, buffer: Buffer, queue: Any) -> Any:
        return cl.array.Array(queue, buffer.shape, buffer.dtype.numpy, strides=buffer.strides)

    def queue(self, *arrays: Any) -> Any:
        queue = self._latest = next((array.queue for array in arrays if array.queue), self._queue)
        cl.enqueue_barrier(queue, wait_for=[event for array in arrays for event in array.events])
        return queue

    def wrote(self, queue: Any, *arrays: Any) -> None:
        done = cl.enqueue_marker(queue)
        for array in arrays:
            array.add_event(done)

    def to_numpy(self, array: Any) -> Any:
        """PyOpenCL's own `get` takes only packed arrays."""
        if not array.size:
            return np.empty(array.shape, array.dtype)
        low, high = extremes(NUMPY.describe("to_numpy", array), array.offset)
        memory = np.empty(high - low, np.uint8)
        cl.enqueue_copy(self.queue(array), memory, array.base_data, src_offset=low)
        return np.ndarray(array.shape, array.dtype, memory, array.offset - low, array.strides)

    def from_numpy(self, array: Any) -> Any:
        result = cl.array.Array(self._queue, array.shape, array.dtype)
        if array.size:
            cl.enqueue_copy(self._queue, result.base_data, array.reshape(-1).view(np.uint8))
        return result

    def copy(self, array: Any) -> Any:
        return array.copy()

    def synchronize(self) -> None:
        self._queue.finish()
        self._latest.finish()


@functools.cache
def _host(context: Any, device: Any) -> ForeignHost:
    driver = opencl.OpenCLDriver(context, device)
    arrays = PyOpenCLArrays(driver.name, cl.CommandQueue(context, device))
    return ForeignHost(arrays, Gpu(driver, arrays))


def host_of(thing: Any) -> ForeignHost | None:
    if not isinstance(thing, cl.array.Array):
        return None
    context: Any = thing.context
    return _host(context, thing.queue.device if thing.queue else context.devices[0])


@functools.cache
def host_at(index: int) -> ForeignHost:
    device = opencl.every_device()[index]
    return _host(cl.Context([device]), device)
