"""The array libraries. Each has a module here, which is imported when one of its arrays arrives.

A module has `host_of(thing)`, which is None for what can go with any host, and may have `signature(array)` and
`is_plain(type)`.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from opwright.interop.host import Host
from opwright.interop.numpy import NUMPY
from opwright.ir.traced import Traced

# By the package that defines the array's type
_MODULES = {name: name for name in ("numpy", "torch", "cupy", "pyopencl", "paddle", "jax", "dask")} | {"jaxlib": "jax"}
# Failing that, by an attribute of the type
_MARKED = {"__opwright_device__": "plugins", "__array_namespace__": "standard"}
# The libraries whose slices are views, and whether those with a negative step are too
_VIEWS_BACKWARDS = {"torch": False, "paddle": False, "cupy": True, "pyopencl": True}

_Found = TypeVar("_Found")


def _by_type(function: Callable[[type], _Found]) -> Callable[[type], _Found]:
    return functools.cache(function)


@_by_type
def module_of(kind: type) -> Any:
    if issubclass(kind, Traced):
        return None
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    name = next((_MODULES[package] for package in packages if package in _MODULES), None)
    name = name or next((module for mark, module in _MARKED.items() if hasattr(kind, mark)), None)
    return name and importlib.import_module(f"{__name__}.{name}")


def host_of(op: str, things: Iterable[Any]) -> Host:
    """Numbers, lists and NumPy's scalars go with any host."""
    found: set[Host] = {module.host_of(thing) for thing in things if (module := module_of(type(thing)))} - {None}
    if any(host.library.takes_numpy for host in found):
        found.discard(NUMPY)
    if len(found) > 1:
        raise mixed(op, [host.name for host in found])
    return found.pop() if found else NUMPY


def mixed(op: str, names: Iterable[str]) -> Exception:
    return ValueError(f"{op}: the arrays are on {' and '.join(sorted(names))}; move them to one device of one library")


@_by_type
def _views_backwards(kind: type) -> bool | None:
    return _VIEWS_BACKWARDS.get(getattr(module_of(kind), "__name__", "").rpartition(".")[2])


def sliced(array: Any, key: Sequence[slice]) -> Any:
    """A view by the array's own library, or None if it has no such view."""
    backwards, plain = _views_backwards(type(array)), []
    if backwards is None:
        return None
    for extent, part in zip(array.shape, key, strict=True):
        taken = range(extent)[part]
        taken = range(taken.start, taken.start + 1) if len(taken) == 1 else taken
        if not taken or (taken.step < 0 and not backwards):
            return None
        plain.append(slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step))
    return array[tuple(plain)] if key else array


def signatures(operands: Sequence[Any]) -> Hashable:
    """Equal for operands that can share a plan, or None if a closer look is needed. It must be quick."""
    if len(operands) == 1:
        return _signer(type(operands[0]))(operands[0])
    found = tuple([_signer(type(operand))(operand) for operand in operands])
    return found if all(found) else None


def number_class(number: Any) -> Hashable:
    """Equal for Python numbers that can share a plan: floats, integers that the same types hold, and equal bools."""
    if type(number) is int:
        return number < 0, max(number, ~number).bit_length()
    return type(number).__name__, number is True


@_by_type
def is_plain(kind: type) -> bool:
    """Whether the type is an array library's own, or a subclass that does not change what its operators mean."""
    module = module_of(kind)
    return bool(module) and getattr(module, "is_plain", bool)(kind)


@_by_type
def _signer(kind: type) -> Callable[[Any], Hashable]:
    if kind in (int, bool):
        return number_class
    if kind in (float, type(None)):
        return type
    return getattr(module_of(kind), "signature", lambda array: None)
