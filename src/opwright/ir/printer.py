"""A graph as text, with a line for each node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opwright.ir.kinds import Placeholder
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import Node, Pick, walk
from opwright.ir.subgraph import Subgraph


def _spell_pick(pick: Pick) -> str:
    """`i0` is the position along the first axis, and `*` is the value of an index array."""
    if pick.indirect or pick.axis is None:
        return "*" if pick.indirect else str(pick.offset)
    along = f"i{pick.axis}" if pick.step == 1 else f"{pick.step}*i{pick.axis}"
    return f"{along}{int(pick.offset):+}" if pick.offset else along


def _spell_field(field: Any) -> str:
    if isinstance(field, Pick):
        return _spell_pick(field)
    if isinstance(field, Rule):
        return " ".join([name for name in ("jvp", "vjp") if getattr(field, name)]) or "constant"
    if isinstance(field, tuple):
        return f"({_spell_fields(field)})"
    return str(getattr(field, "name", None) or getattr(field, "__name__", field))


def _spell_fields(label: Any) -> str:
    if not isinstance(label, tuple):
        return _spell_field(label)
    names = [f"{name}=" for name in label._fields] if hasattr(label, "_fields") else [""] * len(label)
    fields = zip(names, label, strict=True)
    return ", ".join([name + _spell_field(field) for name, field in fields if not isinstance(field, Subgraph)])


def names_of(roots: Sequence[Node], prefix: str = "%") -> dict[Node, str]:
    return {node: f"{prefix}{position}" for position, node in enumerate(walk(roots))}


def _lines(inputs: Sequence[Node], roots: Sequence[Node], prefix: str) -> list[str]:
    names, lines = names_of([*inputs, *roots], prefix), []
    for node, name in names.items():
        fields = "" if node.label is None or isinstance(node, Placeholder) else f"[{_spell_fields(node.label)}]"
        call = " ".join([node.kind + fields, *[names[arg] for arg in node.args]])
        lines.append(f"{name} = {call} : {node.dtype}[{', '.join(map(str, node.shape))}]")
        for body in node.subgraphs():
            lines += [f"    {line}" for line in _lines(body.inputs, body.outputs, f"{name}.")]
    return [*lines, " ".join([*[names[x] for x in inputs], "->", *[names[root] for root in roots]])]


def spell_graph(roots: Sequence[Node]) -> str:
    """A subgraph is indented under its node."""
    return "\n".join(_lines((), roots, "%"))
