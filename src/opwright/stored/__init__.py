"""Graphs as JSON text, which every later release must be able to run. `docs/stored-graphs.md` describes the format.

The text names nothing of the IR. `vocabulary.py` ties its names to today's ops, and `reading.py` builds today's nodes.
"""

from opwright.stored.program import Program
from opwright.stored.writing import Case, store

__all__ = ["Case", "Program", "store"]
