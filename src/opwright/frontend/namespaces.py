"""What `__array_namespace__` gives for a traced array, so that code for the Array API standard can be traced."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import numpy as np

from opwright.frontend.opacity import tests_identity
from opwright.frontend.rebinding import current_reach, rebound
from opwright.ir import context


class _Namespace(ModuleType):
    """A module whose functions take traced values, even where a library calls them and no name is rebound."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        self._module = module

    def __getattr__(self, name: str) -> Any:
        member = getattr(np if name in ("linalg", "fft") else self._module, name)
        return member if isinstance(member, type) else rebound(member)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._module

    def __hash__(self) -> int:
        return hash(self._module)


_NUMPY, _OURS = _Namespace(np), _Namespace(importlib.import_module("opwright"))


def of(kind: type) -> Any:
    """For an array that passes for this type. The functions of libraries other than NumPy take no traced value."""
    if hasattr(kind, "__array_namespace__") and not issubclass(kind, np.ndarray | np.generic):
        return _OURS
    # The user's code may be about to ask whether `xp is np`.
    return np if context.is_tracing() and tests_identity(current_reach().functions) else _NUMPY
