"""Shows torch.compile a way round the generated entry point, which it cannot trace. PyTorch is not imported for it."""

from __future__ import annotations

import importlib
import itertools
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

functions: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()
uncompiled: list[types.CodeType] = []  # see `outside_graphs`

sources = types.SimpleNamespace()  # Dynamo would guard the length of a dictionary, which grows.
_Function = TypeVar("_Function", bound=Callable[..., Any])
_PREFIX = "_torchdynamo_"
_EXPORT_LOADER = "torch._export.serde.serialize"
_nonce, _serials = os.urandom(16).hex(), itertools.count()


class _Attributes(dict[str, Any]):
    """`functools.wraps` must not copy ours, or torch.compile would skip the wrapper. Nor must pickle."""

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if not name.startswith(_PREFIX))

    def keys(self) -> Any:
        return list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: self[name] for name in self},)


def process_name() -> str:
    """No other process has it, not even a forked one."""
    return f"{_nonce}-{os.getpid()}"


def _in_graph(*args: Any, **attributes: Any) -> Any:
    """Each op has a copy with its key in the code. For a method, Dynamo would look for a cell in the op itself."""
    from opwright.interop import dynamo  # cloudpickle would copy a global along with the op
    from opwright.interop.compiled import call, is_module

    key = "the key"
    if not (args and is_module(args[0])):
        return call(key, *args, **attributes)
    # No graph can pass a module to an op. Unless the op has rules, the backend may as well fuse its function.
    source = getattr(dynamo.sources, key, None)
    return source()(*args, **attributes) if source else _eagerly(key, args, attributes)


def offer_source(function: Any, source: Callable[..., Any] | None) -> None:
    """`source` is a function that the op keeps alive and that means the same, or None if there no longer is one."""
    key, known = getattr(function, "_torchdynamo_key", ""), vars(sources)
    known.pop(key, None)
    if isinstance(source, types.FunctionType):
        known[key] = weakref.ref(source)
        weakref.finalize(function, known.pop, key, None)


def make_compilable(function: Any) -> None:
    # Dynamo's graph calls the function by this key, which matches nothing in another process. No cache may stand in for
    # tracing that graph, since only the trace reads the function's globals and rules, and makes its steps known.
    key = f"op_{process_name()}_{next(_serials)}".replace("-", "_")
    constants = tuple([key if each == "the key" else each for each in _in_graph.__code__.co_consts])
    # torch.compile counts its recompilations for each code object.
    own = types.FunctionType(_in_graph.__code__.replace(co_name=function.__name__, co_consts=constants), globals())
    functions[key] = vars(own)["_owner"] = function  # torch.compile(ow.op(f)) holds only `own`
    function.__dict__ = _Attributes(vars(function))
    function._torchdynamo_key = key
    function._torchdynamo_inline = own  # where compiled code calls it
    function._torchdynamo_orig_callable, function._torchdynamo_wrapper_id = (
        own,
        id(function),
    )  # where it is compiled itself


def outside_graphs(function: _Function) -> _Function:
    """Decorates a function that makes ops or plans. Dynamo cannot trace that, so it breaks its graph there."""

    def in_graph(*args: Any, **attributes: Any) -> Any:
        from opwright.interop.compiled import break_graph

        return break_graph()

    function._torchdynamo_inline = in_graph  # type: ignore[attr-defined]
    uncompiled.append(function.__code__)
    return function


@outside_graphs
def _eagerly(key: str, args: Sequence[Any], attributes: dict[str, Any]) -> Any:
    return functions[key](*args, **attributes)


def _define_operators() -> None:
    importlib.import_module("opwright.interop.torch_operators")


class _ExportWatcher:
    """Finds no module. It only notices that torch.export is about to load a file, which may name our operators."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name == _EXPORT_LOADER:
            _define_operators()


if _EXPORT_LOADER in sys.modules:
    _define_operators()
else:
    sys.meta_path.insert(0, _ExportWatcher)
