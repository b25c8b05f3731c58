"""Runs a function on nodes, and keeps what it made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.ir import context, shapes, trees
from opwright.ir.context import Check, Reading
from opwright.ir.elementwise import cast, complex_constant, rounded
from opwright.ir.kinds import Composite, External, Item, Map
from opwright.ir.limits import limited
from opwright.ir.node import Node, walk
from opwright.ir.promotion import Promotion
from opwright.ir.simplify import fingerprint
from opwright.symbolic.size import is_integer

OUT = -1  # the position of `out` among the inputs
# A result may go into an `out` of its own kind or a later one.
_KINDS = ("bool", "unsigned", "signed", "float", "complex")


@dataclass(eq=False)
class Output:
    """An array to be computed. The same one may stand in several places of a result."""

    node: Node
    read_only: bool = False
    order: tuple[int, ...] | None = None  # of the axes in memory, outermost first, if the caller can rely on one
    # The position of the input that it is written into, and which then takes its place in a result. Every output is
    # computed from the inputs' old values.
    into: int | None = None


@dataclass
class Operand:
    """An operand of the call, handed back as it is."""

    position: int


@dataclass
class Apply:
    """`function(*items)`, or the tuple of the items."""

    function: Callable[..., Any] | None
    items: Sequence[Any]


def form_of(result: Any, known: Mapping[Node, Output] = {}) -> Any:
    """A result as a tree of `Apply`, whose leaves are `Output`, `Operand` and objects that stand for themselves."""
    leaves, structure = trees.flatten(result)
    pending = (known.get(leaf) or Output(leaf) if isinstance(leaf, Node) else leaf for leaf in leaves)

    def build(branch: trees.Structure) -> Any:
        if branch is None:
            return next(pending)
        return Apply(None if branch.kind is tuple else branch.make, [build(child) for child in branch.children])

    return build(structure)


def _outputs(form: Any) -> Iterator[Output]:
    if isinstance(form, Output):
        yield form
    for item in form.items if isinstance(form, Apply) else ():
        yield from _outputs(item)


def _outline(form: Any, outputs: Sequence[Output]) -> Any:
    if isinstance(form, Apply):
        return [_outline(item, outputs) for item in form.items]
    return outputs.index(form) if isinstance(form, Output) else repr(form) if np.isscalar(form) else None


def with_outputs(form: Any, others: Mapping[Output, Any]) -> Any:
    """The form, with other leaves in place of some outputs."""
    if isinstance(form, Apply):
        return Apply(form.function, [with_outputs(item, others) for item in form.items])
    return others.get(form, form) if isinstance(form, Output) else form


def assembled(form: Any, arrays: Mapping[Output, Any], operands: Sequence[Any]) -> Any:
    if isinstance(form, Output):
        return arrays[form]
    if isinstance(form, Apply):
        items = [assembled(item, arrays, operands) for item in form.items]
        return form.function(*items) if form.function else tuple(items)
    return operands[form.position] if isinstance(form, Operand) else form


@dataclass(eq=False, repr=False)
class Graph:
    """The trace of a whole call. Captured arrays are the inputs after the operands.

    It knows no target, and has its derivative rules, until `compiler/pipeline.py` specialises it.
    """

    form: Any
    outputs: list[Output]
    checks: list[Check] = field(default_factory=list)
    captured: list[Any] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    is_repeatable: bool = True  # whether tracing an equal call would give this graph again
    keys: dict[int, Callable[[], Any]] = field(default_factory=dict)  # see `Trace`

    @property
    def computed(self) -> list[Node]:
        """What every call computes. A check's values are needed only once it has failed."""
        return [*[output.node for output in self.outputs], *[check.bad for check in self.checks]]

    @property
    def written(self) -> list[int]:
        """The positions of the inputs that it writes to."""
        return [output.into for output in self.outputs if output.into is not None]

    def assembled(self, form: Any, arrays: Sequence[Any], operands: Sequence[Any]) -> Any:
        """A call's result, from an array for each output."""
        return assembled(form, dict(zip(self.outputs, arrays, strict=True)), operands)

    @property
    def fingerprint(self) -> Hashable:
        errors = [str(check.error((0,) * check.bad.ndim, 0)) for check in self.checks]  # each names its own op
        results = tuple([(y.read_only, y.order, y.into) for y in self.outputs])
        return fingerprint(self.computed), results, self.is_repeatable, *errors

    @property
    def outline(self) -> Any:
        """Equal for two traces that did the same. Each has its own functions for external nodes and for the result."""
        nodes: Any = fingerprint(self.computed)
        pairs = zip(walk(self.computed), nodes[0], strict=True)
        rows = [row[1:] if isinstance(node, External) else row for node, row in pairs]
        answers = [repr(answer) for _, answer in self.readings]
        return rows, nodes[1], _outline(self.form, self.outputs), answers, self.written


def nodes_of(outputs: Sequence[Output], checks: Sequence[Check]) -> list[Node]:
    """The outputs' nodes, and then the two of each check."""
    return [*[output.node for output in outputs], *[node for check in checks for node in (check.bad, check.values)]]


def require_kind(op: str, name: str, values: Node, target_name: str, target: Node) -> None:
    kind = "unsigned" if is_integer(values.number) else values.dtype.kind  # a number's value is checked instead
    if _KINDS.index(kind) > _KINDS.index(target.dtype.kind):
        raise TypeError(
            f"{op}: {target_name} is {target.dtype} and cannot hold {name} of type {values.dtype}; convert with astype"
        )


def written_to(op: str, result: Any, out: Node, accumulate: bool) -> Node:
    """What `out` holds after a call."""
    if not isinstance(result, Node):
        raise TypeError(f"{op}: out= needs an op with exactly one result")
    if result.shape != out.shape and not (_is_elementwise(result) and shapes.broadcasts(result.shape, out.shape)):
        raise ValueError(f"{op}: the result has shape {result.shape}, but out has shape {out.shape}")
    total = out + result if accumulate else shapes.broadcast_to(result, out.shape)
    require_kind(op, "the result", total, "out", out)
    # By way of float32, a wider result would be rounded twice on its way into a half type.
    return (cast if total.dtype.working is out.dtype.working else rounded)(total, out.dtype)


def _is_elementwise(result: Node) -> bool:
    if isinstance(result, Item) and isinstance(result.compound, Composite):
        return _is_elementwise(result.compound.body.outputs[result.position])
    return isinstance(result, Map)


def record(
    function: Callable[[], Any], operands: Sequence[Any], promotion: Promotion, capture_array: Callable[[Any], Node]
) -> Graph:
    """`capture_array` is given an array that is no operand. It adds it to them, and to the trace's captured arrays."""

    def capture(thing: Any) -> Node:
        if isinstance(thing, np.generic) and thing.dtype.name in dtypes.BY_NAME:
            dtype = dtypes.BY_NAME[thing.dtype.name]
            if dtype.is_complex:
                return complex_constant(complex(thing), dtype)
            return shapes.constant(float(thing) if dtype.is_float else int(thing), dtype)
        return capture_array(thing)

    trace = context.Trace(promotion, capture, operands)
    with context.tracing(trace), limited(len(operands)):
        result = function()
        writes = [Output(node, into=position) for position, node in sorted(trace.writes.items())]
        form = form_of(result, {output.node: output for output in writes})
    outputs = list(dict.fromkeys([*_outputs(form), *writes]))
    for output in outputs:
        output.order = trace.box and trace.box.memory_order(output.node) if output.into is None else None
    keys = trace.keys or {}
    return Graph(form, outputs, list(trace.checks), trace.captured, trace.readings, trace.is_repeatable, keys)
