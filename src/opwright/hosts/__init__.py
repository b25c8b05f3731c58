"""The array libraries. Each has a module here, which is imported when one of its arrays arrives."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable
from typing import Any

from opwright.hosts.host import Host
from opwright.hosts.numpy import NUMPY

_MODULES: dict[str, str] = {}  # by the package that defines the array's type


@functools.cache
def _module_of(kind: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    name = next((_MODULES[package] for package in packages if package in _MODULES), None)
    return name and importlib.import_module(f"{__name__}.{name}")


def host_of(op: str, things: Iterable[Any]) -> Host:
    """Numbers and lists go with any host."""
    found = {module.host_of(thing) for thing in things if (module := _module_of(type(thing)))}  # type: ignore[arg-type]
    if len(found) > 1:
        names = " and ".join(sorted(host.name for host in found))
        raise ValueError(f"{op}: the arrays are on {names}; move them to one device of one library")
    return found.pop() if found else NUMPY
