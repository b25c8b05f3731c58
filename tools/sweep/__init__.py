"""Measures the errors that docs/accuracy.md lists."""

import sys
from pathlib import Path

# The references are the tests' own, whose modules import each other by their bare names.
sys.path.append(str(Path(__file__).parents[2] / "tests"))
