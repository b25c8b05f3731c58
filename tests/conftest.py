"""Every graph and every nest that any test compiles is verified after each pass."""

from opwright.compiler import pipeline
from opwright.ir.nest_verify import verify_nests
from opwright.ir.node import Node
from opwright.ir.verify import verify_graph
from opwright.symbolic.size import unguarded


def _verify(name, ir):
    with unguarded():
        (verify_graph if ir and isinstance(ir[0], Node) else verify_nests)(ir, name)


pipeline.observers.append(_verify)
