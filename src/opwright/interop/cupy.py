"""CuPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import cupy

from opwright.backends.gpu import cuda
from opwright.compiler.nest import Buffer
from opwright.interop.gpu import GpuHost
from opwright.interop.numpy import NUMPY
from opwright.ir import promotion
from opwright.ir.external import Destination


def _movable(array: Any) -> Any:
    """CuPy cannot copy bfloat16 as such."""
    return array.view("u2") if array.dtype.kind == "V" else array


class CuPyHost(GpuHost):
    promotion = promotion.NUMPY
    destination = Destination("cuda", has_matmul=True)

    def __init__(self, index: int) -> None:
        self.device, self.name, self._index = cuda.device(index), f"cuda:{index} (CuPy)", index

    def describe(self, op: str, array: Any) -> Buffer:
        return self.aligned(op, NUMPY.describe(op, array), array.data.ptr)

    def address(self, array: Any) -> tuple[object, int]:
        return None, array.data.ptr

    def empty(self, buffer: Buffer, queue: Any) -> Any:
        with cupy.cuda.Device(self._index):
            memory = cupy.cuda.alloc(buffer.nbytes)
            return cupy.ndarray(buffer.shape, buffer.dtype.numpy, memory, buffer.strides if buffer.nbytes else None)

    def queue(self, arrays: Sequence[Any]) -> Any:
        return cupy.cuda.get_current_stream(self._index).ptr

    def to_numpy(self, array: Any) -> Any:
        return _movable(array).get().view(array.dtype)

    def from_numpy(self, array: Any) -> Any:
        with cupy.cuda.Device(self._index):
            return cupy.asarray(_movable(array)).view(array.dtype)

    def synchronize(self) -> None:
        cuda.device(self._index).synchronize()


host_at = functools.cache(CuPyHost)


def host_of(thing: Any) -> CuPyHost | None:
    return host_at(thing.device.id) if isinstance(thing, cupy.ndarray) else None


def signature(array: Any) -> Hashable:
    return array.shape, array.strides, array.dtype, array.device.id, array.data.ptr % array.itemsize
