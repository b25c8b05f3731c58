"""What `__array_namespace__` gives for a traced array, so that code for the Array API standard can be traced."""

from __future__ import annotations

import dis
import importlib
import itertools
from types import ModuleType
from typing import Any

import numpy as np

from opwright.frontend.rebinding import current_reach, rebound
from opwright.ir import context
from opwright.ir.handlers import codes_in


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


def _tests_identity() -> bool:
    """Whether the user's code might write `xp is np`."""
    codes = (code for function in current_reach().functions for code in codes_in(function.__code__))
    steps = (pair for code in codes for pair in itertools.pairwise(dis.get_instructions(code)))
    return any(step.opname == "IS_OP" and before.opname != "LOAD_CONST" for before, step in steps)


def of(kind: type) -> Any:
    """For an array that passes for this type. The functions of libraries other than NumPy take no traced value."""
    if hasattr(kind, "__array_namespace__") and not issubclass(kind, np.ndarray | np.generic):
        return _OURS
    return np if context.is_tracing() and _tests_identity() else _NUMPY
