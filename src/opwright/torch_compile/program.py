"""Runs Dynamo's graphs. Each piece is an op, whose function goes through the piece's nodes with traced tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from opwright.dispatch.entry import Entry
from opwright.frontend import rebinding
from opwright.frontend.calling import call_traced
from opwright.frontend.torch import dispatch as dispatch  # which replaces the functions that take sizes
from opwright.frontend.torch.dialect import current
from opwright.frontend.torch.names import spelling
from opwright.interop.overlap import OverlapError
from opwright.ir.refusals import TraceError
from opwright.torch_compile.partition import Partition
from opwright.torch_compile.roles import Role, is_item, role_of, tensors_of
from opwright.transforms.explain import explain

_NAME = "compiled graph"


class _Explanation(NamedTuple):
    texts: list[str]
    has_code: bool


_explanation: ContextVar[_Explanation | None] = ContextVar("explanation", default=None)


class _Untraceable(TraceError):
    def __init__(self, node: Node) -> None:
        super().__init__(node.format_node())
        self.node = node


def _run(node: Node, values: dict[Node, Any], callee: Callable[[Any], Any] = lambda function: function) -> Any:
    args, options = _filled(node.args, values), _filled(node.kwargs, values)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **options)
    return callee(node.target)(*args, **options)


def _filled(argument: Any, values: dict[Node, Any]) -> Any:
    """With plain containers in place of FX's immutable ones."""
    if isinstance(argument, dict):
        return {name: _filled(item, values) for name, item in argument.items()}
    if isinstance(argument, list) or type(argument) is tuple:
        return (tuple if type(argument) is tuple else list)([_filled(item, values) for item in argument])
    return map_arg(argument, values.__getitem__)


def _traced(graph: Graph, operands: Sequence[Any]) -> Any:
    dialect, values = current(), dict(zip(graph.find_nodes(op="placeholder", sort=False), operands, strict=True))
    dialect.is_compiled = True
    *nodes, output = [node for node in graph.nodes if node not in values]
    for node in nodes:
        try:
            values[node] = _run(node, values, rebinding.rebound)
        except Exception as error:  # If it is the user's mistake, PyTorch will raise it again.
            raise _Untraceable(node) from error
        if dialect.trace.refusal or not dialect.trace.is_repeatable:
            raise _Untraceable(node)
    return _filled(output.args[0], values)


class _PieceEntry(Entry):
    def _exchange(self, host: Any) -> Any:
        return host.function_exchange or host.exchange  # its keys have the settings that a trace follows


class _Piece:
    """If one of its nodes turns out not to trace, it becomes a program that leaves that node to PyTorch."""

    __name__ = "piece"  # for the code that FX writes

    def __init__(self, graph: Graph) -> None:
        def function(*operands: Any) -> Any:
            return _traced(graph, operands)

        self._graph, self._function, function.__name__ = graph, function, _NAME
        self._entry = _PieceEntry(_NAME, lambda *nodes: call_traced(function, nodes, {}, keeps_numbers=True))
        self._instead: Callable[..., Any] | None = None
        if not tensors_of(*graph.find_nodes(op="placeholder", sort=False)):  # an op would give NumPy's arrays
            self._instead = self._eager

    @functools.cached_property
    def _eager(self) -> _Program:
        return _Program(self._graph, {}, set(self._graph.nodes))

    def __call__(self, *operands: Any) -> Any:
        if self._instead:
            return self._instead(*operands)
        if torch._C._are_functorch_transforms_active():  # the graph itself has begun one, and wraps what it makes
            return self._eager(*operands)
        try:
            if wanted := _explanation.get():
                wanted.texts.append(explain(self._function, *operands, code=wanted.has_code))
            return self._entry.call((), None, False, *operands)
        except OverlapError:
            return self._eager(*operands)
        except _Untraceable as failure:
            left = failure.node
        except TraceError:  # it is too large for one plan
            work = [node for node in self._graph.nodes if role_of(node) is Role.WORK]
            left = work[len(work) // 2]
        self._instead = _Program(self._graph, {}, {left})
        return self._instead(*operands)


def _computes(node: Node) -> bool:
    return node.op.startswith("call") and bool(tensors_of(node)) and not is_item(node)


def _name(node: Node) -> str:
    return f".{node.target}()" if node.op == "call_method" else spelling(node.target)


class _Program:
    """A graph as pieces and PyTorch's own calls. `root` has the attributes that the graph reads."""

    def __init__(self, graph: Graph, root: Any, left: Container[Node] = ()) -> None:
        partition = Partition(graph, left, _Piece)
        self._run = GraphModule(root, partition.outer).forward
        theirs = [node for node, role in partition.roles.items() if role in (Role.EAGER, Role.EARLY)]
        self._theirs = [_name(node) for node in theirs if _computes(node)]

    def __call__(self, *operands: Any) -> Any:
        if self._theirs and (wanted := _explanation.get()):
            wanted.texts.extend(f"call PyTorch's {name}" for name in self._theirs)
        return self._run(*operands)


def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Nothing is compiled until the graph is called."""
    return _Program(module.graph, module).__call__


def explained(compiled: Callable[..., Any], args: Sequence[Any], attributes: dict[str, Any], code: bool) -> str:
    """Dynamo makes its graphs as it goes, so the function has to run."""
    texts: list[str] = []
    token = _explanation.set(_Explanation(texts, code))
    try:
        compiled(*args, **attributes)
    finally:
        _explanation.reset(token)
    return "\n".join(texts) or "no graph has reached the backend 'opwright'"
