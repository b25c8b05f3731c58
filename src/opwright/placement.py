"""Finding devices, and moving arrays between them."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from opwright import interop
from opwright.backends.vendor.tables import TABLES
from opwright.interop import plugins
from opwright.interop.host import Host
from opwright.interop.numpy import NUMPY


def _count(kind: str) -> int:
    if kind == "opencl" and importlib.util.find_spec("pyopencl"):
        from opwright.backends.gpu import opencl

        return len(opencl.every_device())
    if kind == "cuda" and importlib.util.find_spec("cuda"):
        from opwright.backends.gpu import cuda

        return cuda.count()
    if kind in TABLES and (module := getattr(sys.modules.get("torch"), kind, None)):
        return int(module.device_count())
    return len(plugins.devices(kind))


def devices() -> list[str]:
    """The devices that can run ops here. An NPU or XPU is listed once PyTorch has been imported."""
    kinds = ("opencl", "cuda", *TABLES, *plugins.names())
    return ["cpu", *[f"{kind}:{index}" for kind in kinds for index in range(_count(kind))]]


def host_for(op: str, device: Any, library: str = "numpy") -> Any:
    """The host of a device such as "cuda" or "opencl:1", for arrays that come from `library`."""
    if isinstance(device, Host):
        return device
    kind, colon, number = str(device).partition(":")
    is_cpu = kind == "cpu" and number in ("", "0")
    if not is_cpu and not ((number.isdecimal() or not colon) and int(number or 0) < _count(kind)):
        raise ValueError(f"{op}: there is no device {device!r}; there are {', '.join(devices())}")
    index = int(number or 0)
    if kind == "opencl":
        return importlib.import_module("opwright.interop.pyopencl").host_at(index)
    if kind == "cuda" and library != "torch" and importlib.util.find_spec("cupy"):
        return importlib.import_module("opwright.interop.cupy").host_at(index)
    if kind in ("cuda", *TABLES) or (is_cpu and library == "torch"):
        place = importlib.import_module("torch").device("cpu" if is_cpu else f"{kind}:{index}")
        return importlib.import_module("opwright.interop.torch").host_at(place)
    return NUMPY if is_cpu else plugins.host_at(kind, index)


def to_numpy(x: Any) -> Any:
    """The values of an array on any device, as a NumPy array. It shares the memory if that is the CPU's."""
    host = interop.host_of("to_numpy", [x])
    return host.to_numpy(host.adopt("to_numpy", x))


def to_device(x: Any, device: str) -> Any:
    """x on a device: a PyOpenCL array for OpenCL; for CUDA a CuPy array, or a tensor if x is one or CuPy is missing."""
    source = interop.host_of("to_device", [x])
    target = host_for("to_device", device, source.destination.library)
    if target.destination.library == source.destination.library == "torch":
        return x.to(target.library.place)
    return target.adopt("to_device", x if target is source else to_numpy(x))


def synchronize(device: str = "cpu") -> None:
    """Wait until the device has finished what it was given."""
    host_for("synchronize", device).library.synchronize()
