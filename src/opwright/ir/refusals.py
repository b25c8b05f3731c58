"""Errors for what cannot be traced. Each points at the user's line and says what to write instead."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NoReturn

from opwright.ir import context

_LIBRARIES = {"opwright", "numpy", "scipy", "pandas", "xarray", "torch", "paddle", "jax", "dask", "cupy"}
_LIBRARIES |= sys.stdlib_module_names
BENCHMARKS = "opwright.bench."  # their code is treated as a user's is


class TraceError(TypeError):
    """The function does something that an op cannot do, such as reading values that do not exist yet."""


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_library(space: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that is not the user's."""
    name = str(space.get("__name__"))
    return name.partition(".")[0] in _LIBRARIES and not name.startswith(BENCHMARKS)


def is_users(frame: FrameType) -> bool:
    return not is_library(frame.f_globals)


def refusal(what: str, instead: str, places: Iterable[tuple[FrameType, int]] | None = None) -> TraceError:
    """`places` are frames with their lines, innermost first. By default they are those of the current stack."""
    places = traceback.walk_stack(inspect.currentframe()) if places is None else places
    found = traceback.StackSummary.extract((place for place in places if is_users(place[0])), limit=1)
    where = "".join(f"\n  at {at.filename}:{at.lineno}: {at.line}" for at in found)
    return TraceError(f"{what} cannot be traced; {instead}{where}")


def refuse(what: str, instead: str) -> NoReturn:
    """Call it only where real arrays would have worked.

    The whole trace is then refused even if the error is caught, because whatever catches it goes on along a path that
    real arrays would not have taken.
    """
    error = refusal(what, instead)
    if context.is_tracing():
        context.current().refusal = error
    raise error
