"""Cuts a graph into pieces that we trace, and an outer graph that calls them and runs the rest in PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from opwright.torch_compile.roles import Role, changes_layout, has_items, is_item, role_of, tensors_of, value_of

_REPEATED = (Role.SCALAR, Role.VIEW)


def _extents(nodes: Sequence[Node]) -> dict[Any, tuple[Node, int]]:
    """For each symbolic size, the first tensor that has it, and the axis."""
    tensors = [(node, value_of(node)) for node in reversed(nodes) if torch.is_tensor(value_of(node))]
    sizes = [(n, node, axis) for node, x in tensors for axis, n in enumerate(x.shape) if isinstance(n, torch.SymInt)]
    return {n.node.expr: (node, axis) for n, node, axis in sizes}


class _Piece:
    """The graph of a stretch of nodes. `inputs` and `outputs` are nodes of the whole graph."""

    def __init__(self, whole: Partition, stretch: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.graph, self.inputs, self._whole, self._stretch = Graph(), list[Node](), whole, set(stretch)
        self._copies: dict[Node, Node] = {}
        used = [x for node in stretch for x in node.all_input_nodes if x not in self._stretch]
        self._extents = _extents([*used, *whole.sized])
        for node in stretch:
            if whole.roles[node] is Role.WORK:
                self._copy(node)
        self.graph.output(tuple(map(self._copy, outputs)))

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self._new(node)
            self._copies[node].meta.update(example_value=value_of(node))
        return self._copies[node]

    def _new(self, node: Node) -> Node:
        value = value_of(node)
        if node in self._stretch or self._whole.roles.get(node) is Role.SCALAR:
            return self.graph.node_copy(node, self._copy)
        # As a number, a size would need a plan for each value. As a tensor's extent, it is one of our symbols.
        if isinstance(value, torch.SymInt) and (found := self._extents.get(value.node.expr)):
            return self.graph.call_function(torch.Tensor.size, (self._copy(found[0]), found[1]))
        self.inputs.append(node)
        return self.graph.placeholder(node.name)


class Partition:
    """`outer` does what `graph` does. `compiled` makes a function of each piece's graph, which gives a tuple."""

    def __init__(self, graph: Graph, left: Container[Node], compiled: Callable[[Graph], Callable[..., Any]]) -> None:
        """The nodes in `left` are left to PyTorch, whatever they are."""
        self.outer, self._compiled = Graph(), compiled
        placeholders = graph.find_nodes(op="placeholder", sort=False)
        changed = {id(x) for node in filter(changes_layout, graph.nodes) for x in tensors_of(node)}
        self.sized = [node for node in placeholders if id(value_of(node)) not in changed]
        self.roles: dict[Node, Role] = {}
        self._outside = {node: self.outer.node_copy(node) for node in placeholders}
        self._stretch: list[Node] = []  # the work and the views since PyTorch's latest node
        self._device: Any = None  # of the stretch
        self._holders: dict[int, Node] = {}  # by a fake tensor's identity, the first node that has it
        self._repeats: list[Node] = []  # in the outer graph, which drops those that it does not use
        for node in graph.nodes:
            if torch.is_tensor(value_of(node)):
                self._holders.setdefault(id(value_of(node)), node)
            if node.op != "placeholder":
                is_left = node in left or not changed.isdisjoint(map(id, tensors_of(node, *node.all_input_nodes)))
                self._add(node, Role.EAGER if is_left else role_of(node))
        for node in reversed(self._repeats):
            if not node.users:
                self.outer.erase_node(node)

    def _add(self, node: Node, role: Role) -> None:
        is_ready = all(x in self._outside for x in node.all_input_nodes)
        if role is not Role.EAGER and any(has_items(x) and x in self._outside for x in node.all_input_nodes):
            role = Role.EARLY if is_item(node) else Role.EAGER  # a piece's operands are tensors and numbers
        role = Role.EAGER if role is Role.EARLY and not is_ready else role
        self.roles[node] = role
        devices = [x.device for x in tensors_of(node, *node.all_input_nodes)] if role is not Role.EARLY else []
        if role is Role.EAGER or (devices and devices[0] != self._device):
            self._close()
            self._device = devices[0] if devices else None
        if role in (Role.EAGER, Role.EARLY) or (role is Role.SCALAR and is_ready):
            self._run_outside(node)
        else:
            self._stretch.append(node)

    def _run_outside(self, node: Node) -> None:
        self._outside[node] = self.outer.node_copy(node, self._outside.__getitem__)
        if self.roles[node] in _REPEATED:
            self._repeats.append(self._outside[node])

    def _same_as(self, node: Node) -> Node:
        """The first node that gives this very tensor, as `x.add_(1)` and `x.contiguous()` may give x."""
        return self._holders.get(id(value_of(node)), node) if self.roles[node] is Role.WORK else node

    def _close(self) -> None:
        stretch, inside, self._stretch = self._stretch, set(self._stretch), []
        needed = {node for node in stretch if not inside.issuperset(node.users)}
        for node in reversed(stretch):
            if node in needed and self.roles[node] in _REPEATED:
                needed.update(node.all_input_nodes)
            elif node in needed:
                needed.add(self._same_as(node))
        work = [node for node in stretch if self.roles[node] is Role.WORK]
        outputs = [node for node in work if node in needed and self._same_as(node) is node]
        if work:
            piece = _Piece(self, stretch, outputs)
            call = self.outer.call_function(self._compiled(piece.graph), tuple(map(self._outside.get, piece.inputs)))
            for position, node in enumerate(outputs):
                self._outside[node] = self.outer.call_function(operator.getitem, (call, position))
        for node in [node for node in stretch if node in needed and node not in self._outside]:
            if self.roles[node] is Role.WORK:
                self._outside[node] = self._outside[self._same_as(node)]
            else:
                self._run_outside(node)
