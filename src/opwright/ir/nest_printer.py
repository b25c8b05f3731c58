"""Kernel IR as text: for people, and as the key under which compiled code is found."""

from __future__ import annotations

from collections.abc import Sequence

from opwright.ir.nest import Buffer, Nest
from opwright.maths.scalar import Value, walk


def spell_values(roots: Sequence[Value]) -> str:
    """Equal for expressions that compile to the same code."""
    names: dict[Value, int] = {}
    lines = []
    for value in walk(roots):
        attr = "" if value.attr is None else f"[{value.attr}]"
        args = " ".join([f"%{names[arg]}" for arg in value.args])
        lines.append(f"%{len(names)} = {value.op}{attr} {args} : {value.dtype}")
        names[value] = len(names)
    lines.append(" ".join(["->", *[f"%{names[root]}" for root in roots]]))
    return "\n".join(lines)


def spell_buffer(buffer: Buffer, temporaries: dict[Buffer, int]) -> str:
    number = temporaries.setdefault(buffer, len(temporaries)) if buffer.role == "temporary" else buffer.position
    return "out" if buffer.role == "out" else f"{buffer.role}{number}"


def spell_nest(nest: Nest, temporaries: dict[Buffer, int]) -> str:
    """One line: what a nest does, over what, and which ops are fused into it."""
    kind, reducer, combine, phase, record = nest.effect
    box = " x ".join(f"{n}r" if axis in nest.reduced else str(n) for axis, n in enumerate(nest.extents)) or "1"
    ops = dict.fromkeys(str(value.attr) for value in walk(nest.values) if value.op == "call")
    read = dict.fromkeys(spell_buffer(access.buffer, temporaries) for access in nest.reads if access.buffer)
    written = ", ".join(spell_buffer(buffer, temporaries) for buffer in nest.written)
    action = kind if kind == "contract" else f"{kind} {reducer or record or combine or phase}".strip()
    return f"{action} over {box}: {', '.join(read) or '-'} -> {written or '-'}; fused: {', '.join(ops) or '-'}"
