"""CuPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import cupy

from opwright.backends.device import Place
from opwright.backends.gpu import cuda
from opwright.backends.gpu.device import Gpu
from opwright.interop.foreign import ForeignHost, ForeignLibrary
from opwright.interop.numpy import NUMPY
from opwright.ir.nest import Buffer


def _movable(array: Any) -> Any:
    """CuPy cannot copy bfloat16 as such."""
    return array.view("u2") if array.dtype.kind == "V" else array


class CuPyArrays(ForeignLibrary):
    def __init__(self, index: int) -> None:
        self.name, self.place = f"cuda:{index} (CuPy)", index

    def describe(self, op: str, array: Any) -> Buffer:
        return NUMPY.describe(op, array)

    def address(self, array: Any) -> Place:
        return None, array.data.ptr

    def empty(self, buffer: Buffer, queue: Any) -> Any:
        with cupy.cuda.Device(self.place):
            memory = cupy.cuda.alloc(buffer.nbytes)
            return cupy.ndarray(buffer.shape, buffer.dtype.numpy, memory, buffer.strides if buffer.nbytes else None)

    def queue(self, *arrays: Any) -> Any:
        return cupy.cuda.get_current_stream(self.place).ptr

    def to_numpy(self, array: Any) -> Any:
        return _movable(array).get().view(array.dtype)

    def from_numpy(self, array: Any) -> Any:
        with cupy.cuda.Device(self.place):
            return cupy.asarray(_movable(array)).view(array.dtype)

    def copy(self, array: Any) -> Any:
        return array.copy()

    def synchronize(self) -> None:
        cuda.driver_at(self.place).synchronize()


@functools.cache
def host_at(index: int) -> ForeignHost:
    arrays = CuPyArrays(index)
    return ForeignHost(arrays, Gpu(cuda.driver_at(index), arrays))


def host_of(thing: Any) -> ForeignHost | None:
    return host_at(thing.device.id) if isinstance(thing, cupy.ndarray) else None


def signature(array: Any) -> Hashable:
    return array.shape, array.strides, array.dtype, array.device.id, array.data.ptr % array.itemsize
