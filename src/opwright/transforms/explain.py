"""Shows what a call would run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opwright import interop
from opwright.dispatch.call import BoundCall, is_bare
from opwright.ir.printer import spell_graph
from opwright.transforms.function import bound_positionally, call_on_nodes, unpacked
from opwright.transforms.record import array_parameters, name_of, record_of


def explain(f: Callable[..., Any], *args: Any, code: bool = False, **attributes: Any) -> str:
    """The backend, the kernels, what was fused and the bytes allocated for f(*args), which is compiled but not run."""
    record = record_of(f)
    name = record.entry.name if record and record.entry else name_of(f)
    arguments, named = bound_positionally(f, args, attributes)
    operands, layout = unpacked(arguments, array_parameters(f))
    host = interop.host_of(name, operands)
    plain = [o if is_bare(o) else host.adopt(name, o) for o in operands]
    call = BoundCall(name, host, None, False, plain)
    graph = call.record(lambda *nodes: call_on_nodes(f, nodes, layout, tuple(named.items())))
    text = f"{name}\n{call.plan(graph, graph.form, True).explain(code)}"
    return f"{text}\ngraph:\n{spell_graph(graph.computed)}" if code else text
