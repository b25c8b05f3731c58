"""Devices by name, and the way to them."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from opwright import interop
from opwright.backends.vendor.tables import TABLES
from opwright.interop import plugins
from opwright.interop.host import Host
from opwright.interop.numpy import NUMPY
from opwright.ir import traced
from opwright.ir.external import destination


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


def names() -> list[str]:
    kinds = ("opencl", "cuda", *TABLES, *plugins.names())
    return ["cpu", *[f"{kind}:{index}" for kind in kinds for index in range(_count(kind))]]


def host_for(op: str, device: Any, library: str = "numpy") -> Any:
    """The host of a device such as "cuda" or "opencl:1", for arrays that come from `library`."""
    if isinstance(device, Host):
        return device
    kind, colon, number = str(device).partition(":")
    is_cpu = kind == "cpu" and number in ("", "0")
    if not is_cpu and not ((number.isdecimal() or not colon) and int(number or 0) < _count(kind)):
        raise ValueError(f"{op}: there is no device {device!r}; there are {', '.join(names())}")
    index = int(number or 0)
    if kind == "opencl":
        return importlib.import_module("opwright.interop.pyopencl").host_at(index)
    if kind == "cuda" and library != "torch" and importlib.util.find_spec("cupy"):
        return importlib.import_module("opwright.interop.cupy").host_at(index)
    if kind in ("cuda", *TABLES) or (is_cpu and library == "torch"):
        place = importlib.import_module("torch").device("cpu" if is_cpu else f"{kind}:{index}")
        return importlib.import_module("opwright.interop.torch").host_at(place)
    return NUMPY if is_cpu else plugins.host_at(kind, index)


def moved(op: str, x: Any, device: Any, library: str | None = None) -> Any:
    """x on a device, as an array of the given library or of its own, if the device has such arrays."""
    source = interop.host_of(op, [x])
    target = host_for(op, device, library or source.destination.library)
    if target.destination.library == source.destination.library == "torch":
        return x.to(target.library.place)
    return target.adopt(op, x if target is source else source.to_numpy(source.adopt(op, x)))


def placed(op: str, x: Any, device: Any) -> Any:
    """For the parameter `device` of the Array API standard. It takes a name, PyTorch's devices, and that of x."""
    if device is None:
        return x
    if isinstance(x, traced.Traced):
        if type(device) is str and device.partition(":")[0] != destination.get().backend:
            raise ValueError(f"{op}: all the arrays of an op are on one device, which is not {device!r}; leave it out")
        return x
    if type(device) is type(getattr(x, "device", None)) and device == x.device:
        return x
    return moved(op, x, device, "torch" if type(device).__module__ == "torch" else None)
