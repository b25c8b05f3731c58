"""Arrays of any other library that follows the Array API standard."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.backends.vendor.library import Library
from opwright.compiler.nest import Buffer
from opwright.compiler.packing import row_major
from opwright.interop.vendor import VendorHost
from opwright.ir import promotion
from opwright.ir.external import Destination

_CPU = 1  # DLPack's device type


class StandardHost(VendorHost):
    promotion = promotion.NUMPY

    def __init__(self, module: Any, device: Any) -> None:
        self.name = f"{device} ({module.__name__})"
        self.destination = Destination(module.__name__, has_matmul=True)
        self.use(Library(module, device))

    def describe(self, op: str, array: Any) -> Buffer:
        """The standard hides strides, and a library's ops do not need them."""
        return row_major(Buffer(array.shape, dtypes.parse(op, array.dtype), None, "input"))

    def address(self, array: Any) -> tuple[object, int]:
        """Results are complete before `out` is written, so no overlap matters."""
        return object(), 0

    def to_numpy(self, array: Any) -> Any:
        """Asking for a device takes NumPy 2.1."""
        return np.from_dlpack(array) if array.__dlpack_device__()[0] == _CPU else np.from_dlpack(array, device="cpu")

    def from_numpy(self, array: Any) -> Any:
        return self.library.module.asarray(array, device=self.library.device)


_host = functools.cache(StandardHost)


def host_of(thing: Any) -> StandardHost:
    return _host(thing.__array_namespace__(), thing.device)
