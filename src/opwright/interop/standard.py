"""Arrays of any other library that follows the Array API standard."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.backends.device import Place
from opwright.backends.vendor.device import VendorDevice
from opwright.backends.vendor.operators import Operators
from opwright.compiler.packing import row_major
from opwright.interop.foreign import ForeignHost, ForeignLibrary
from opwright.ir.nest import Buffer

_CPU = 1  # DLPack's device type


class StandardArrays(ForeignLibrary):
    def __init__(self, module: Any, place: Any) -> None:
        self._module, self.place, self.name = module, place, f"{place} ({module.__name__})"

    def describe(self, op: str, array: Any) -> Buffer:
        """The standard hides strides, and a library's ops do not need them."""
        return row_major(Buffer(array.shape, dtypes.parse(op, array.dtype), None, "input"))

    def address(self, array: Any) -> Place:
        """The standard hides memory, so an array is known to overlap only itself."""
        return id(array), 0

    def to_numpy(self, array: Any) -> Any:
        """Asking for a device takes NumPy 2.1."""
        return np.from_dlpack(array) if array.__dlpack_device__()[0] == _CPU else np.from_dlpack(array, device="cpu")

    def from_numpy(self, array: Any) -> Any:
        return self._module.asarray(array, device=self.place)


@functools.cache
def _host(module: Any, place: Any) -> ForeignHost:
    arrays = StandardArrays(module, place)
    return ForeignHost(arrays, VendorDevice(arrays.name, module.__name__, Operators(module, place)))


def host_of(thing: Any) -> ForeignHost:
    return _host(thing.__array_namespace__(), thing.device)
