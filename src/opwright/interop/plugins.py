"""Finds the devices of other packages, and handles their arrays."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from opwright import dtypes, plugin
from opwright.backends.device import Place
from opwright.backends.plugged import PluggedDevice, array_at, place_of
from opwright.compiler.packing import extremes, row_major
from opwright.interop.foreign import ForeignHost, ForeignLibrary
from opwright.interop.numpy import NUMPY
from opwright.ir.nest import Buffer


@functools.cache
def _entry_points() -> dict[str, Any]:
    from importlib import metadata  # slow to import

    return {point.name: point for point in metadata.entry_points(group="opwright.devices")}


def names() -> list[str]:
    return sorted(_entry_points())


@functools.cache
def devices(name: str) -> list[plugin.Device]:
    found = list(_entry_points()[name].load()()) if name in _entry_points() else []
    for device in found:
        if device.version != plugin.VERSION:
            raise ImportError(
                f"the plug-in {name} was written for version {device.version} of the interface, "
                f"but this is version {plugin.VERSION}; upgrade the older of the two"
            )
    return found


class PluginArrays(ForeignLibrary):
    has_matmul = False

    def __init__(self, name: str, device: plugin.Device) -> None:
        self.name, self._device = name, device

    def describe(self, op: str, array: Any) -> Buffer:
        view = self._device.view(array)
        return Buffer(view.shape, dtypes.parse(op, view.dtype), view.strides, "input")

    def address(self, array: Any) -> Place:
        return place_of(self._device, array)

    def to_numpy(self, array: Any) -> Any:
        buffer, (memory, first) = self.describe("to_numpy", array), self.address(array)
        low, high = extremes(buffer, first) if buffer.nbytes else (first, first)
        data = bytearray(self._device.read(memory, low, high - low))
        return np.ndarray(buffer.shape, buffer.dtype.numpy, data, first - low, buffer.strides if data else None)

    def from_numpy(self, array: Any) -> Any:
        memory = self._device.allocate(array.nbytes)
        self._device.write(memory, array.tobytes())
        return array_at(self._device, row_major(NUMPY.describe("to_device", array)), (memory, 0))

    def synchronize(self) -> None:
        self._device.synchronize()


@functools.cache
def host_at(kind: str, index: int) -> ForeignHost:
    name, device = f"{kind}:{index}", devices(kind)[index]
    return ForeignHost(PluginArrays(name, device), PluggedDevice(name, kind, device))


def host_of(thing: Any) -> ForeignHost:
    for kind in names():
        if (device := thing.__opwright_device__) in devices(kind):
            return host_at(kind, devices(kind).index(device))
    raise TypeError(f"no installed plug-in lists the device of this {type(thing).__name__}")
