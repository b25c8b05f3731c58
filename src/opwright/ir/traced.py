"""What all traced values have in common. Each library's own kind of them is in `frontend/`."""

from __future__ import annotations

import itertools
from typing import Any

from opwright.ir import aliasing, context, trees
from opwright.ir.aliasing import Access, Step
from opwright.ir.differentiate import alias
from opwright.ir.elementwise import as_node, cast
from opwright.ir.graph import written_to
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refuse

_IN_DOUBT = (
    "Reading an array after a write to another, which may share its memory,",
    "copy one of them first, as with x.copy().reshape(-1)",
)

next_serial = itertools.count().__next__  # a variable with a lower serial is older


class Variable:
    """The memory behind a traced value. Only a root holds a value; a view is read from its root again after a write.

    `node` is what it holds now. A view whose node only rearranges that of its base needs no `access`.
    """

    __slots__ = (
        "_access",
        "_base",
        "_root",
        "_seen",
        "_steps",
        "_trace",
        "is_argument",
        "is_lent",
        "is_private",
        "is_read_only",
        "latest",
        "serial",
        "strides",
        "twins",
    )

    def __init__(
        self, node: Node, base: Variable | None = None, is_argument: bool = False, access: Access | None = None
    ) -> None:
        self.latest, self.is_argument = node, is_argument
        self._trace: object = context.current().identity  # None once its value is lost
        self.is_lent = False  # whether it is an argument that may be written, since its owner will learn of that
        self.is_private = False  # whether it is an argument whose owner must never learn of a write
        self.is_read_only: bool = base is not None and base.is_read_only  # as a broadcast array is
        self.strides: tuple[int, ...] | None = None  # of a root in its library, unless it is packed by rows
        self.twins: list[Variable] | None = None  # with itself, the roots whose memory it may or may not share
        self.serial = next_serial()
        self._base, self._root = base, base and base.root
        self._steps: list[Step] | None = None
        if base is not None:
            self._access = access or (base.read(), node)
            self._seen = base.root.latest  # from which `latest` was read

    @property
    def root(self) -> Variable:
        return self._root or self

    @property
    def is_current(self) -> bool:
        """False for a view whose root has been written since it was last read."""
        return self._root is None or self._seen is self._root.latest

    @property
    def is_writable(self) -> bool:
        root = self.root
        return (root.is_lent or root.is_private or not root.is_argument) and not self.is_read_only

    @property
    def steps(self) -> list[Step]:
        """From its root to it. They are found on first use, since most views never meet a write."""
        pending, variable = [], self
        while variable._base is not None and variable._steps is None:
            pending.append(variable)
            variable = variable._base
        steps = variable._steps or []
        for view in reversed(pending):
            own = [view._access] if isinstance(view._access, Access) else aliasing.steps_between(*view._access)
            steps = view._steps = aliasing.joined(steps, own)
        return steps

    def read(self) -> Node:
        trace = context.current()
        if self._trace is not trace.identity and self._trace not in trace.resumed:
            if self._trace is None:
                refuse(*_IN_DOUBT)
            refuse("A value from another call", "return it from that call, and pass it to this one")
        if self._root is not None and self._seen is not self._root.latest:
            self.latest, self._seen = aliasing.read(self.steps, self._root.read()), self._root.latest
        return self.latest

    def require_writable(self) -> None:
        if self.is_read_only:
            raise ValueError("assignment destination is read-only")
        if not self.is_writable:
            refuse("Writing to an array that belongs to the caller, at this point,", "write to a copy, and return it")

    def assign(self, value: Node) -> None:
        """`value` has its shape and type."""
        self.require_writable()
        root = self.root
        root.replace(aliasing.written(self.steps, root.read(), value))

    def replace(self, value: Node) -> None:
        """Give a root another value, and log that."""
        if value is not self.latest:
            context.current().written.append((self, self.latest))
            self.latest = value
            for twin in self.twins or ():
                if twin is not self and twin.is_lent:
                    refuse("Writing to an array that may or may not be a view of an argument", "write to a copy")
                if twin is not self:  # with another node, so that its views find out too
                    twin._trace, twin.latest = None, alias(twin.latest)
            self.twins = None

    def pair_with(self, other: Variable) -> None:
        """For a new root that may be a view of `other` in its library. Once one is written, the other is lost."""
        root = other.root
        self.twins = root.twins = root.twins or [root]
        self.twins.append(self)

    def write(self, op: str, value: Node, accumulate: bool = False) -> None:
        self.assign(written_to(op, value, self.read(), accumulate))


class Traced:
    """What a user's function holds in place of an array or a number: a shape and a type, but no values yet.

    It passes for the real thing under `isinstance`, so our own code must test for `Traced` first, or use `type`.
    """

    __slots__ = ()
    variable: Variable
    takes_sizes = True  # a symbolic size leaves an operator to it
    is_concrete = False  # true for an array that the function has made, until a traced value is written to it

    @property
    def node(self) -> Node:
        return self.variable.read()

    @property
    def ordered_variable(self) -> Variable | None:
        """The variable that knows its order in memory, or None if only a real array does."""
        return self.variable

    def as_index(self) -> Any:
        """What indexes in its place while it `is_concrete`."""
        raise NotImplementedError

    def write(self, op: str, value: Node, accumulate: bool = False) -> None:
        """Take the result of one of our ops as `out`."""
        self.variable.write(op, value, accumulate)


def is_symbolic(thing: Any) -> bool:
    kind = type(thing)
    return issubclass(kind, Node) or (issubclass(kind, Traced) and not thing.is_concrete)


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
    trace = context.current()

    def box(leaf: Any) -> Any:
        if not isinstance(leaf, Node):
            return leaf
        return (
            trace.handed_back.pop(leaf) if leaf in trace.handed_back else trace.box(Variable(leaf, None, is_argument))
        )

    return trees.mapped(box, tree)
