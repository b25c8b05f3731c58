"""Checks a device against the CPU."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opwright.interop.foreign import FallbackWarning
from opwright.placement import host_for


def check_backend(
    device: Any, pattern: str = "", progress: Callable[[Sequence[Any]], Iterable[Any]] = iter
) -> list[str]:
    """Run the cases whose names match `pattern` and whose type the device declares, and give their names.

    Raises AssertionError with every failure. `progress` may wrap the list of cases, to show how far it is.
    """
    from opwright.testing.cases import cases  # most users of this package want only check_op

    host = host_for("check_backend", device)
    chosen = [case for case in cases() if case.dtype in host.capabilities.dtypes and re.search(pattern, case.name)]
    if not chosen:
        raise ValueError(f"check_backend: no case matches {pattern!r}; they are named like 'exp float32'")
    failures = []
    for case in progress(chosen):
        try:
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                case.run(host)
        except Exception as error:
            failures.append(f"{case.name}: {type(error).__name__}: {error}")
    if failures:
        raise AssertionError("\n".join([f"{len(failures)} of {len(chosen)} cases failed on {host.name}", *failures]))
    return [case.name for case in chosen]
