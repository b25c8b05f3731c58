"""What generated code needs to take a library's tensors and make new ones, and to borrow its threads."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

from opwright.backends.cpu import jit
from opwright.dtypes import BFLOAT16, DType
from opwright.runtime.interpreter import METH_FASTCALL, METH_O, Functions, capsule_address, numpy_symbols
from opwright.runtime.native import runtime
from opwright.runtime.state import KeyFormat
from opwright.runtime.words import Library

_CONVENTIONS = {"view": METH_O, "wrap": METH_O, "key": METH_FASTCALL}
_HELPERS = {Library.FIND: "find_data", Library.MAKE: "make_tensor", Library.DESCRIBE: "describe_tensors"}
_OPENMP = {
    Library.PARALLEL: "GOMP_parallel",
    Library.THREAD: "omp_get_thread_num",
    Library.TEAM: "omp_get_num_threads",
    Library.MOST_THREADS: "omp_get_max_threads",
}
_TYPE_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "bool": 6}
_BFLOAT_CODE = 4
_PAUSE_SOFTLY = 1  # settings are kept; libgomp ends only the calling thread's team
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags for a process


class Probes(IntEnum):
    """The items of a library's tuple; see `Exchange`."""

    CLASS = 0
    SUBCLASS = 1
    FLAGS = 2
    MORE_FLAGS = 3
    MODES = 4
    MORE_MODES = 5
    SETTINGS = 6


@functools.cache
def _functions() -> Functions:
    def build() -> Any:
        from opwright.runtime import dlpack  # not needed while the cache on disk is warm

        return dlpack.module()

    imports = numpy_symbols() | {"pool_release": runtime().release_address}
    functions = Functions(jit.load("dlpack", build, [*_CONVENTIONS, *_HELPERS.values()], imports), _CONVENTIONS)
    jit.keep_forever(functions)
    return functions


def _is_forked() -> bool:
    return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


class Exchange:
    """For a class with `__dlpack_c_exchange_api__`, and one subclass that behaves as it does.

    Calls share a plan only if the truths of `flags(tensor)` and of `modes()` agree; for `out` and complex tensors those
    of `more_flags(tensor)` too; and if any flag is set, those of `more_modes()`. Each of `settings()` must give the
    very same object, and one that lives for ever. Viewers and wrappers check nothing.
    """

    def __init__(
        self,
        kinds: tuple[Any, Any],
        flags: Sequence[Any],
        modes: Sequence[Any],
        more_flags: Sequence[Any] = (),
        more_modes: Sequence[Any] = (),
        settings: Sequence[Any] = (),
    ) -> None:
        interface, functions = capsule_address(kinds[0].__dlpack_c_exchange_api__, b"dlpack_exchange_api"), _functions()
        self._words = (ctypes.c_uint64 * len(Library))(interface)
        for position, name in _HELPERS.items():
            self._words[position] = functions.library[name]
        self.address = ctypes.addressof(self._words)
        words = functools.partial(struct.pack, "QQ", interface)
        self._probes = (*kinds, tuple(flags), (*flags, *more_flags), tuple(modes), tuple(more_modes), tuple(settings))
        self._words[Library.PROBES] = id(self._probes)
        self.key = functions.bind("key", struct.pack("Q", self.address))
        self.key_format = KeyFormat(4 + len(settings), 4, False)
        self.viewer = functools.cache(lambda dtype: functions.bind("view", words(id(dtype.numpy))))
        self.wrapper = functools.cache(lambda dtype: functions.bind("wrap", words(self.type_word(dtype))))

    @staticmethod
    def type_word(dtype: DType) -> int:
        return (_BFLOAT_CODE if dtype is BFLOAT16 else _TYPE_CODES[dtype.kind]) | dtype.bits << 8 | 1 << 16

    def borrow_threads(self, extension: str) -> None:
        """Work on the threads of the OpenMP that a shared library links on Linux. They spin, and would hold up ours.

        A forked child has lost them without OpenMP's knowing, and would wait for them for ever. So a child does not
        borrow, and they are ended before a fork, or our use of them would hang the library's own ops there.
        """
        try:
            library = ctypes.CDLL(extension)
            functions = {} if _is_forked() else {position: library[name] for position, name in _OPENMP.items()}
            pause = library["omp_pause_resource_all"]
        except (OSError, AttributeError):  # /proc is not mounted, or OpenMP is old or hidden
            return
        for position, function in functions.items():
            self._words[position] = ctypes.cast(function, ctypes.c_void_p).value or 0
        os.register_at_fork(
            before=lambda: self._words[Library.PARALLEL] and pause(_PAUSE_SOFTLY),
            after_in_child=functools.partial(self._words.__setitem__, Library.PARALLEL, 0),
        )
