"""The kinds of node. Each is a class that holds its fields and all its rules, which `Node` lists.

The kinds are each other's derivatives, and are built by the same helpers that their rules call. So those helpers, and
one kind that needs another, write `kinds.View`, which is looked up only when it is used. Loops and branches
are imported from their own modules, by the first program that has one.
"""

from opwright.ir.kinds.compact import Compact
from opwright.ir.kinds.composite import Composite
from opwright.ir.kinds.compound import Compound, Item
from opwright.ir.kinds.derived import Derived
from opwright.ir.kinds.external import External
from opwright.ir.kinds.leaves import Constant, Input, Iota, Placeholder
from opwright.ir.kinds.map import Map
from opwright.ir.kinds.product import Product
from opwright.ir.kinds.reduce import Reduce, State
from opwright.ir.kinds.reshape import Reshape
from opwright.ir.kinds.rowwise import Cumulate, Rowwise, Search, Select, Sort
from opwright.ir.kinds.scatter import Scatter
from opwright.ir.kinds.view import View

__all__ = [
    "Compact", "Composite", "Compound", "Constant", "Cumulate", "Derived", "External", "Input", "Iota", "Item", "Map",
    "Placeholder", "Product", "Reduce", "Reshape", "Rowwise", "Scatter", "Search", "Select", "Sort", "State", "View",
]  # fmt: skip
