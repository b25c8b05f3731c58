"""Finding devices, and moving arrays between them."""

from __future__ import annotations

from typing import Any

from opwright import interop
from opwright.interop import places
from opwright.interop.places import host_for as host_for


def devices() -> list[str]:
    """The devices that can run ops here. An NPU or XPU is listed once PyTorch has been imported."""
    return places.names()


def to_numpy(x: Any) -> Any:
    """The values of an array on any device, as a NumPy array. It shares the memory if that is the CPU's."""
    host = interop.host_of("to_numpy", [x])
    return host.to_numpy(host.adopt("to_numpy", x))


def to_device(x: Any, device: str) -> Any:
    """x on a device: a PyOpenCL array for OpenCL; for CUDA a CuPy array, or a tensor if x is one or CuPy is missing."""
    return places.moved("to_device", x, device)


def synchronize(device: str = "cpu") -> None:
    """Wait until the device has finished what it was given."""
    host_for("synchronize", device).library.synchronize()
