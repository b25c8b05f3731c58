"""Shows what a call would run."""

from __future__ import annotations

import functools
import importlib
import itertools
import sys
from collections.abc import Callable
from typing import Any

from opwright import interop
from opwright.dispatch.call import BoundCall, is_bare
from opwright.frontend.operands import is_operand
from opwright.ir.graph import Graph
from opwright.ir.printer import spell_graph
from opwright.transforms import closed_over
from opwright.transforms.captures import Captures
from opwright.transforms.function import bound_positionally, call_on_nodes, unpacked
from opwright.transforms.objects import is_object_class, with_objects
from opwright.transforms.record import array_parameters, holding, name_of, record_of


def _is_compiled(f: Any) -> bool:
    """Whether it comes from `torch.compile`, or is a module whose `compile` method has been called."""
    if not (dynamo := sys.modules.get("torch._dynamo")):
        return False
    is_module = isinstance(f, dynamo.OptimizedModule) or getattr(f, "_compiled_call_impl", None) is not None
    return is_module or (hasattr(f, "_torchdynamo_orig_callable") and hasattr(f, "get_compiler_config"))


def explain(f: Callable[..., Any], *args: Any, code: bool = False, **attributes: Any) -> str:
    """The backend, the kernels, what was fused and the bytes allocated for f(*args), which is compiled but not run.

    What `torch.compile` has made is run, since only that shows its graphs.
    """
    record = record_of(f)
    if not record and _is_compiled(f):
        return str(importlib.import_module("opwright.torch_compile").explained(f, args, attributes, code))
    name = record.entry.name if record and record.entry else name_of(f)
    arguments, named = bound_positionally(f, args, attributes)
    are_objects = map(is_object_class, map(type, arguments))
    objects = {i: x for i, x in itertools.compress(enumerate(arguments), are_objects) if not is_operand(x)}
    objects = objects if array_parameters(f) is None else {}
    source, transform = holding(f, *objects.values()), functools.partial(with_objects, call_on_nodes, list(objects))
    operands, layout = unpacked([x for i, x in enumerate(arguments) if i not in objects], array_parameters(f))
    host = interop.host_of(name, operands)
    plain = [o if is_bare(o) else host.adopt(name, o) for o in operands]
    call, captures = BoundCall(name, host, None, False, plain), Captures(source)

    def attempt() -> tuple[BoundCall, Graph]:
        def function(*nodes: Any) -> Any:
            return closed_over.traced(
                explain, source, lambda each: transform(each, nodes, layout, tuple(named.items()))
            )

        return (copy := call.copy()), copy.record(function)

    has_arrays = captures.is_fixed and captures.arrays and Captures((layout, named), watches_classes=False).is_fixed
    closure = closed_over.Closure(
        explain, [source], captures, bool(record and record.entry and record.entry.is_transform)
    )
    call, graph = closure.attempted(attempt, host, is_kept=False) if has_arrays else attempt()
    text = f"{name}\n{call.plan(graph, graph.form, True).explain(code)}"
    return f"{text}\ngraph:\n{spell_graph(graph.computed)}" if code else text
