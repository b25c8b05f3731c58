"""What all traced values have in common. Each library's own kind of them is in `frontend/`."""

from __future__ import annotations

from typing import Any

from opwright.ir import context, trees
from opwright.ir.elementwise import as_node, cast
from opwright.ir.graph import written_to
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refuse


class Variable:
    """The memory behind a traced value: the node that it holds now, and whose view it is."""

    __slots__ = ("_base", "_trace", "_writes", "is_argument", "latest")

    def __init__(self, node: Node, base: Variable | None = None, is_argument: bool = False) -> None:
        self.latest, self._trace, self.is_argument = node, context.current().identity, is_argument
        self._base: Variable | None = base if base is None or base._base is None else base._base
        self._writes: int = 0 if self._base is None else self._base._writes

    @property
    def is_current(self) -> bool:
        """False for a view of an array that has been written since."""
        return self._base is None or self._base._writes == self._writes

    @property
    def is_writable(self) -> bool:
        return not self.is_argument and self._base is None

    def read(self) -> Node:
        trace = context.current()
        if self._trace is not trace.identity and self._trace not in trace.resumed:
            refuse("A value from another call", "return it from that call, and pass it to this one")
        if not self.is_current:
            refuse("A view of an array that was then changed in place", "write `a = a + b` instead of `a += b`")
        return self.latest

    def require_writable(self) -> None:
        if not self.is_writable:
            target = "an argument" if self.is_argument else "a view"
            refuse(f"Writing to {target}", "write `a = a + b` instead of `a += b`, and return the result")

    def write(self, op: str, value: Node, accumulate: bool = False) -> None:
        self.require_writable()
        self.latest = written_to(op, value, self.read(), accumulate)
        self._writes += 1


class Traced:
    """What a user's function holds in place of an array or a number: a shape and a type, but no values yet.

    It passes for the real thing under `isinstance`, so our own code must test for `Traced` first, or use `type`.
    """

    __slots__ = ()
    variable: Variable
    takes_sizes = True  # a symbolic size leaves an operator to it

    @property
    def node(self) -> Node:
        return self.variable.read()

    def write(self, op: str, value: Node, accumulate: bool = False) -> None:
        """Take the result of one of our ops as `out`."""
        self.variable.write(op, value, accumulate)


def is_symbolic(thing: Any) -> bool:
    return issubclass(type(thing), (Node, Traced))


def unboxed(thing: Any) -> Node:
    """Anything that can be read as an array, as a node."""
    if isinstance(thing, Traced):
        return thing.node
    if isinstance(thing, list | tuple) and any(map(is_symbolic, trees.flatten(thing)[0])):
        stacked: Node = OPS["stack"]([unboxed(item) for item in thing])
        return stacked
    return as_node(thing)


def strong(thing: Any) -> Node:
    """As `unboxed`, with a Python number as an array of rank 0."""
    node = unboxed(thing)
    return cast(node, node.dtype)


def boxed(tree: Any, is_argument: bool = False) -> Any:
    """A tree with each node as a traced value of the library that the call is on."""
    box = context.current().box
    return trees.mapped(lambda leaf: box(Variable(leaf, None, is_argument)) if isinstance(leaf, Node) else leaf, tree)
