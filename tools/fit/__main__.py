"""`python -m tools.fit [FAMILY ...]` rewrites the modules of `opwright.maths.coefficients`.

A family is a module beside this one. Its `FITS` maps each name to a function from a type to a tuple of
numbers (or to such a tuple of tuples), and the module written has `NAME = {FLOAT32: ..., FLOAT64: ...}`.
"""

from __future__ import annotations

import importlib
import pkgutil
import sys
from pathlib import Path

from opwright.dtypes import FLOAT32, FLOAT64
from opwright.maths import coefficients

_HEADER = '''"""Written by `python -m tools.fit {family}`; tools/fit/{family}.py defines each entry."""

from opwright.dtypes import FLOAT32, FLOAT64, DType

# fmt: off
'''
_NUMBERS_PER_LINE = 4


def _spell(numbers: tuple, indent: str) -> str:
    inner = indent + "    "
    if numbers and isinstance(numbers[0], tuple):
        lines = [_spell(row, inner) for row in numbers]
    elif len(numbers) < _NUMBERS_PER_LINE:
        return repr(numbers)
    else:
        starts = range(0, len(numbers), _NUMBERS_PER_LINE)
        lines = [", ".join(map(repr, numbers[start : start + _NUMBERS_PER_LINE])) for start in starts]
    return "(\n" + "".join(f"{inner}{line},\n" for line in lines) + indent + ")"


def _annotation(numbers: tuple) -> str:
    nested = numbers and isinstance(numbers[0], tuple)
    return f"tuple[{_annotation(numbers[0]) if nested else 'float'}, ...]"


def write(family: str) -> None:
    entries = []
    for name, fit in importlib.import_module(f"{__package__}.{family}").FITS.items():
        print(name)
        single, double = fit(FLOAT32), fit(FLOAT64)
        entries.append(
            f"{name}: dict[DType, {_annotation(single or double)}] = {{\n"
            f"    FLOAT32: {_spell(single, '    ')},\n    FLOAT64: {_spell(double, '    ')},\n}}\n"
        )
    path = Path(coefficients.__file__).with_name(f"{family}.py")
    path.write_text(_HEADER.format(family=family) + "\n".join(entries))


if __name__ == "__main__":
    modules = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
    for family in sys.argv[1:] or sorted(modules - {"__main__", "minimax", "pieces"}):
        write(family)
