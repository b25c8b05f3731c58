"""A library's tensors as NumPy arrays and back, in a tenth of the time that its Python methods take."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from opwright.backends.cpu import jit
from opwright.dtypes import BFLOAT16, DType
from opwright.runtime.interpreter import METH_FASTCALL, METH_O, Functions, capsule_address, numpy_symbols

_CONVENTIONS = {"view": METH_O, "wrap": METH_O} | dict.fromkeys(("key", "shortcut", "converting"), METH_FASTCALL)
_TYPE_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "bool": 6}
_BFLOAT_CODE = 4


class Shortcut(IntEnum):
    """The items of the tuple that `key` and `shortcut` are bound to."""

    SETTINGS = 0
    CLASS = 1
    SUBCLASS = 2
    FLAGS = 3
    MODES = 4
    PLANS = 5  # by key, each as a tuple that starts with it
    OTHERWISE = 6


@functools.cache
def _functions() -> Functions:
    def build() -> Any:
        from opwright.runtime import dlpack  # not needed while the cache on disk is warm

        return dlpack.module()

    functions = Functions(jit.load("dlpack", build, [*_CONVENTIONS], numpy_symbols()), _CONVENTIONS)
    jit.keep_forever(functions)
    return functions


def converting(function: Any, finish: Any, conversions: Sequence[Any]) -> Callable[..., Any]:
    """`finish(function(...))`, with each argument first converted, unless its conversion is None."""
    return _functions().bind("converting", (function, finish, *conversions))


class Exchange:
    """For a class with `__dlpack_c_exchange_api__`, and one subclass that behaves as it does.

    Calls share a plan only if the truths of `flags(tensor)` and of `modes()` agree. Viewers and wrappers check nothing.
    """

    def __init__(self, kinds: tuple[Any, Any], flags: Sequence[Any], modes: Sequence[Any]) -> None:
        settings = functools.partial(
            struct.pack, "QQ", capsule_address(kinds[0].__dlpack_c_exchange_api__, b"dlpack_exchange_api")
        )
        self._state = (settings(0), *kinds, tuple(flags), tuple(modes))
        self.key = _functions().bind("key", self._state)
        self.viewer = functools.cache(lambda dtype: _functions().bind("view", settings(id(dtype.numpy))))
        self.wrapper = functools.cache(lambda dtype: _functions().bind("wrap", settings(_type_word(dtype))))

    def shortcut(self, plans: dict[Any, Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """What an entry's generated function calls when the operands are not NumPy's."""
        return _functions().bind("shortcut", (*self._state, plans, otherwise))


def _type_word(dtype: DType) -> int:
    return (_BFLOAT_CODE if dtype is BFLOAT16 else _TYPE_CODES[dtype.kind]) | dtype.bits << 8 | 1 << 16
