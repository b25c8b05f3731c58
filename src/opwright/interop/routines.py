"""Factorisations and Fourier transforms, which are not ours: a plan calls those of NumPy, SciPy or PyTorch.

Each library has a table `ROUTINES` in a module of its own. A routine takes stacks of matrices, or arrays with axes that
are counted from the end, so a batch is just one more leading axis.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opwright import interop
from opwright.dtypes import DType
from opwright.interop.foreign import announce_fallback
from opwright.ir.node import Shape

Like = tuple[Shape, DType]


@functools.cache
def _module(library: str) -> Any:
    return importlib.import_module(f"opwright.interop.{library}_routines")


@dataclass(frozen=True)
class Routine:
    """A function from arrays to a list of new arrays, which are packed by rows."""

    library: str
    name: str
    options: tuple[tuple[str, Any], ...]
    likes: tuple[Like, ...] = field(compare=False)  # The shapes are those of the traced call, which only Dask needs.

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        module = _module(self.library)
        if type(arrays[0]) is np.ndarray:
            results = module.on_numpy(self._results, arrays)
            return [np.asarray(y, dtype.numpy, "C") for y, (_, dtype) in zip(results, self.likes, strict=True)]
        if module.takes(arrays[0]):
            return list(module.on_own(self._results, arrays))
        host = interop.host_of(self.name, arrays)
        if host.device.is_lazy:
            return list(importlib.import_module("opwright.interop.dask").in_one_task(self.__call__, arrays, self.likes))
        if not hasattr(arrays[0], "__array_namespace__"):  # as a device's arrays have not, whose memory is elsewhere
            announce_fallback(f"{self.name}: {host.name} has no such routine", "no factorisation and no transform")
        return [host.library.from_numpy(y) for y in self(*map(host.to_numpy, arrays))]

    def _results(self, *arrays: Any) -> Sequence[Any]:
        found = _module(self.library).ROUTINES[self.name](*arrays, **dict(self.options))
        return found if isinstance(found, tuple) else [found]


def matrix_by_matrix(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a routine that takes no stacks. Its operands have the same stack, which is not empty."""

    def stacked(*arrays: Any, **options: Any) -> Any:
        if arrays[0].ndim == 2:
            return function(*arrays, **options)
        found = [stacked(*each, **options) for each in zip(*arrays, strict=True)]
        return tuple(map(np.stack, zip(*found, strict=True))) if isinstance(found[0], tuple) else np.stack(found)

    return stacked
