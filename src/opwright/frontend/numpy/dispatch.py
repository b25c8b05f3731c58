"""Where NumPy's protocols lead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opwright.frontend.arrays import OTHER_OPS
from opwright.frontend.numpy import spellings
from opwright.graph.refusals import refuse
from opwright.graph.traced import Traced


def _spelled(name: str) -> Callable[..., Any]:
    return spellings.find("np.", name) or refuse(f"np.{name}", OTHER_OPS)


def call_ufunc(ufunc: Any, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    if "out" in options:
        (options["out"],) = options["out"]
        if not isinstance(options["out"], Traced):
            refuse("Writing a traced value into a concrete array", "write `a = a + b` instead of `a += b`")
    if method == "at":
        refuse(f"np.{name}, which writes to its argument,", "use ow.scatter_nd_add or ow.scatter_reduce")
    return _spelled(name)(*inputs, **options)


def call_function(function: Any, args: Any, options: dict[str, Any]) -> Any:
    if function.__name__ == "where" and len(args) == 1:
        refuse("np.where(mask), whose shape depends on the data,", "use ow.where(mask, x, 0), or call it outside")
    return _spelled(function.__name__)(*args, **options)
