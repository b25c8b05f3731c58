"""Traced values that pass for NumPy's arrays and scalars, or for the arrays of a library that follows NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from opwright.frontend.arrays import TracedArray
from opwright.frontend.dialect import Dialect
from opwright.frontend.numpy import spellings
from opwright.frontend.values import is_written_with_a_dot, op_as_method
from opwright.graph.traced import Variable
from opwright.request import is_bare


class TracedNdarray(TracedArray):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name in spellings.PROPERTIES:
            return spellings.PROPERTIES[name](self)
        if not hasattr(np.ndarray, name) and not name.startswith("_") and is_written_with_a_dot():
            return op_as_method(self, name)
        function = spellings.find(".", name) if hasattr(np.ndarray, name) and not name.startswith("_") else None
        if function is None:
            return super().__getattr__(name)
        return lambda *args, **options: function(self, *args, **options)


class NumPyDialect(Dialect):
    def __init__(self) -> None:
        super().__init__()
        self._array_type = next((type(x) for x in self.trace.operands if not is_bare(x)), np.ndarray)

    def array(self, variable: Variable, scalar_type: type | None) -> Any:
        node = variable.latest
        is_scalar = self._array_type is np.ndarray and not node.shape and not variable.is_argument
        return TracedNdarray(variable, scalar_type or (node.dtype.numpy.type if is_scalar else self._array_type))


DIALECT = NumPyDialect
