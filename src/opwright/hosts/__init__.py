"""The array libraries. Each has a module here, which is imported when one of its arrays arrives.

A module has `host_of(thing)`, which is None for what can go with any host, and may have `signature(array)`.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable, Iterable
from typing import Any

from opwright.hosts.host import Host
from opwright.hosts.numpy import NUMPY

# By the package that defines the array's type
_MODULES = {"numpy": "numpy", "torch": "torch", "cupy": "cupy", "pyopencl": "pyopencl"}
# Failing that, by an attribute of the type
_MARKED = {"__opwright_device__": "plugins", "__array_namespace__": "standard"}


@functools.cache
def module_of(kind: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    name = next((_MODULES[package] for package in packages if package in _MODULES), None)
    name = name or next((module for mark, module in _MARKED.items() if hasattr(kind, mark)), None)
    return name and importlib.import_module(f"{__name__}.{name}")


def host_of(op: str, things: Iterable[Any]) -> Host:
    """Numbers, lists and NumPy's scalars go with any host."""
    found: set[Host] = {module.host_of(thing) for thing in things if (module := module_of(type(thing)))} - {None}  # type: ignore[arg-type]
    if len(found) > 1:
        raise mixed(op, found)
    return found.pop() if found else NUMPY


def mixed(op: str, found: Iterable[Host]) -> Exception:
    names = " and ".join(sorted(host.name for host in found))
    return ValueError(f"{op}: the arrays are on {names}; move them to one device of one library")


def signatures(operands: Iterable[Any]) -> list[Hashable] | None:
    """Equal for operands that can share a plan, or None if a closer look is needed. It must be quick."""
    found: list[Hashable] = []
    for operand in operands:
        kind: Any = type(operand)
        if kind is int:
            found.append((operand < 0, (~operand if operand < 0 else operand).bit_length()))
        elif kind is float or kind is bool or operand is None:
            found.append(kind)
        elif (signer := _signer(kind)) and (signature := signer(operand)):
            found.append(signature)
        else:
            return None
    return found


@functools.cache
def _signer(kind: type) -> Any:
    return getattr(module_of(kind), "signature", None)
