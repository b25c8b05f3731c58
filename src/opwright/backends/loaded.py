"""Which kernels are in memory: those that some plan uses, and a few recent ones."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

# A plan that was dropped is often made again soon, and then finds its kernels here. They take about 15 MB on the CPU.
_MOST_RECENT = 256

_Code = TypeVar("_Code")


@dataclass(unsafe_hash=True)
class _Wanted:
    key: Hashable
    load: Callable[[], Any] = field(compare=False)


_in_use: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
loads = 0  # how many kernels have been compiled or read from the disk


@functools.lru_cache(maxsize=_MOST_RECENT)
def _recent(wanted: _Wanted) -> Any:
    global loads
    code = _in_use.get(wanted.key)
    if code is None:
        code = _in_use[wanted.key] = wanted.load()
        loads += 1
    return code


def shared(key: Hashable, load: Callable[[], _Code]) -> _Code:
    """The code that `key` identifies, from `load` if it is not in memory. It stays only while it is referred to."""
    code: _Code = _recent(_Wanted(key, load))
    return code


def forget_recent() -> None:
    _recent.cache_clear()
