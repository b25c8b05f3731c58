"""Gives the nodes that are stored their buffers, and decides in which order they are computed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from opwright.compiler.overwritten import is_write
from opwright.compiler.packing import is_row_major, keeps_order, row_major
from opwright.compiler.products import better_innermost
from opwright.compiler.roots import choose_roots, read_before_writes
from opwright.ir import recomputing
from opwright.ir.elementwise import is_cast
from opwright.ir.kinds import Constant, Cumulate, Input, Product, Reduce, Rowwise, Scatter, Select, Sort, State
from opwright.ir.nest import Buffer
from opwright.ir.node import Node, walk


class Storage:
    """`results` may have buffers of `inputs`. With `whole`, no node is stored on the way to them."""

    def __init__(
        self, inputs: Sequence[Buffer], results: Sequence[tuple[Node, Buffer]], faults: Sequence[Node], whole: bool
    ) -> None:
        results = [(x, buffer) for x, buffer in results if not _is_unchanged(x, buffer, inputs)]
        # An input's new value has a buffer of its own, until `in_place` finds that it needs none.
        self.finals = {buffer: Buffer(buffer.shape, buffer.dtype) for _, buffer in results if buffer.role == "input"}
        self._written = {buffer.position: node for node, buffer in results if buffer in self.finals}
        self._inputs = inputs
        self._wanted = [*faults, *[node for node, _ in results]]
        self.order = walk(self._wanted)
        if self.finals and faults:  # every check comes before the first write to an input
            self.order = list(dict.fromkeys([*walk(faults), *self.order]))
        self.has_writes = bool(self.finals) or any(map(is_write, self.order))
        self._uses = Counter([*self._wanted, *[arg for node in self.order for arg in node.args]])
        bases = {node.base: node for node in self.order if type(node) is Scatter and self._uses[node.base] == 1}
        roots, self._too_large = (set[Node](), set[Node]()) if whole else self._roots(bases)
        # A scatter works in the buffer of its base if nothing else needs that.
        self.taken_over = {base: node for base, node in bases.items() if base in roots}
        self._rounded = self._versions_of_inputs()
        self.early: dict[Node, list[Buffer]] = {}  # results that are stored as soon as they can be, ahead of writes
        self.late: list[tuple[Node, Buffer]] = []  # those that are stored at the end
        self.own = self._buffers(roots, self._offered(results, roots))  # of each root

    def _roots(self, bases: Iterable[Node]) -> tuple[set[Node], set[Node]]:
        """The roots, and the nodes that are too large to store whole."""
        order, wanted = self.order, self._wanted
        reduced: list[Node] = [node.reduction for node in wanted if type(node) is State]
        operands = {x for node in order for x in node.best_stored()}
        reduced += [product for product in map(_product_under, wanted) if product is not None]
        too_large, checkpoints = recomputing.choose(order, {*wanted, *reduced, *bases, *operands})
        # Whatever reads an input's new value must not compute it again, from old values that are gone by then.
        stored = {node for node in self._written.values() if node.args and type(node) is not State}
        stored |= {x for node in order if type(node) is Product for x in node.sources}
        roots = choose_roots(order, wanted, too_large, stored | operands | checkpoints)
        if self.has_writes:
            roots |= read_before_writes(order, wanted, roots - too_large, too_large, self._written)
        return roots, too_large

    def _versions_of_inputs(self) -> set[Node]:
        """The inputs that are written, and the writes to them. These keep their type, even if it is a half type."""
        found: set[Node] = set()
        for node in self.order if self.finals else ():
            if node.position in self._written if type(node) is Input else is_write(node) and node.args[0] in found:
                found.add(node)
        return found

    def _can_hold(self, buffer: Buffer, node: Node) -> bool:
        """Whether a result's buffer can be the root's own, so that nothing is copied."""
        if buffer.role in ("input", "out") and isinstance(node, Reduce | Select):
            return False  # partial states are merged as packed arrays
        if isinstance(node, Product):  # so are partial products, and the lanes follow their innermost axis
            is_packed = buffer.strides is None or (is_row_major(buffer) and not buffer.swapped)
            has_its_order = is_packed and node.ends_in_a_side and not better_innermost(node, self._inputs)
            return has_its_order and buffer.role != "input" and buffer.dtype is node.dtype
        if not buffer.dtype.is_half or node in self._rounded:
            return True
        has_set = False
        while isinstance(node, Scatter) and self._uses[node] == 1:  # nothing may read what is rounded
            if node.combine not in ("place", "set"):
                return False
            has_set, node = has_set or node.combine == "set", node.base
        return has_set or isinstance(node, Constant)

    def _is_rounded_as_written(self, node: Node) -> bool:
        """Whether it is all that reads the one result of a cumulative op or a sort, and only gives that a half type."""
        state = node.args[0] if node.dtype.is_half and is_cast(node) else None
        if type(state) is not State or not isinstance(state.reduction, Cumulate | Sort):
            return False
        is_alone = self._uses[node] == self._uses[state] == len(state.reduction.state_types) == 1
        return is_alone and state.dtype is node.dtype.working and not self.finals

    def _offered(
        self, results: Sequence[tuple[Node, Buffer]], roots: Container[Node]
    ) -> dict[tuple[Node, int], Buffer]:
        """The results' buffers that are some root's own, by that and its item. The others become `early` or `late`."""
        offered: dict[tuple[Node, int], Buffer] = {}
        for node, given in results:
            root, _ = item = (node.reduction, node.position) if type(node) is State else (node, 0)
            buffer = self.finals.get(given, given)
            product = _product_under(node)
            if product is not None and (product, 0) not in offered and self._can_hold(given, product):
                if given.strides is None:
                    given.lay_out()
                offered[product, 0] = row_major(replace(given, shape=product.shape))
                continue
            if self._is_rounded_as_written(node):
                offered[node.args[0].args[0], 0] = buffer
                continue
            if root in roots and buffer.dtype is node.dtype and self._can_hold(given, root) and item not in offered:
                offered[item] = buffer
            elif self.has_writes and (node.args or given not in self.finals):
                self.early.setdefault(node, []).append(buffer)
            else:
                self.late.append((node, buffer))
        return offered

    def _buffers(self, roots: Container[Node], offered: dict[tuple[Node, int], Buffer]) -> dict[Node, list[Buffer]]:
        own: dict[Node, list[Buffer]] = {}
        for node in reversed(self.order):
            if node in self.taken_over:
                own[node] = own[self.taken_over[node]]
            elif node in roots:
                kept = node.dtype if node in self._rounded else node.dtype.working
                own[node] = [
                    offered.get((node, item)) or Buffer(node.shape, dtype, recomputed=node in self._too_large)
                    for item, dtype in enumerate(node.state_types if isinstance(node, Reduce | Rowwise) else [kept])
                ]
                if type(node) is Product:
                    own[node][0].innermost = better_innermost(node, self._inputs)
        return own


def _is_unchanged(node: Node, buffer: Buffer, inputs: Sequence[Buffer]) -> bool:
    return type(node) is Input and buffer.role == "input" and inputs[node.position] is buffer


def _product_under(result: Node) -> Product | None:
    """The product whose elements a result has in the same order, so that the two can share their memory."""
    source = result.args[0] if keeps_order(result) else None
    return source if type(source) is Product else None
