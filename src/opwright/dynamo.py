"""Shows torch.compile a way round the generated entry point, which it cannot trace. PyTorch is not imported for it."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

functions: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()

_PREFIX = "_torchdynamo_"


class _Attributes(dict[str, Any]):
    """`functools.wraps` must not copy ours, or torch.compile would skip the wrapper. Nor must pickle."""

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if not name.startswith(_PREFIX))

    def keys(self) -> Any:
        return list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: self[name] for name in self},)


def make_compilable(function: Any) -> None:
    key = id(function)

    def in_graph(*args: Any, **attributes: Any) -> Any:
        from opwright.hosts.compiled import call

        return call(key, *args, **attributes)

    # torch.compile counts its recompilations for each code object.
    code = in_graph.__code__.replace(co_name=function.__name__)
    own = types.FunctionType(code, globals(), function.__name__, None, in_graph.__closure__)
    functions[key] = function
    function.__dict__ = _Attributes(vars(function))
    function._torchdynamo_inline = own  # where compiled code calls it
    function._torchdynamo_orig_callable, function._torchdynamo_wrapper_id = own, key  # where it is compiled itself
