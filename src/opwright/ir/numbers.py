"""Arithmetic on Python numbers that are run-time values. Python's integers never wrap, so neither may these."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from opwright.dtypes import BOOL, INT64, DType
from opwright.ir import context, handlers
from opwright.ir.differentiate import alias, original
from opwright.ir.elementwise import as_node, cast, fits
from opwright.ir.formulas import Applied, level_of
from opwright.ir.kinds import Constant, Map
from opwright.ir.node import OPS, Formula, Node
from opwright.ir.refusals import refuse
from opwright.symbolic.size import Size, is_integer

_MONOTONIC: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "negative": operator.neg,
}  # fmt: skip
# Python's operators, by the names of our ops
OPERATORS: dict[str, Callable[..., Any]] = _MONOTONIC | {
    "divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod, "pow": pow, "abs": abs,
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert, "positive": operator.pos, "matmul": operator.matmul,
    "real": operator.attrgetter("real"), "imag": operator.attrgetter("imag"),
    "equal": operator.eq, "not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le,
    "greater": operator.gt, "greater_equal": operator.ge,
}  # fmt: skip
_MAY_FAIL = ("divide", "floor_divide", "remainder", "pow")


def applied(function: Callable[..., Any], operands: Sequence[Node]) -> Applied:
    """The formula of a function of numbers. Equal ones are one object, so that a call evaluates each reading once."""
    formula = Applied(function, [x.formula or x.number for x in operands])
    if level_of(formula) or any(type(part) is Size for part in formula.parts):
        return formula
    key = function, *[part if callable(part) else repr(part) for part in formula.parts]
    known: Applied = context.current().formulas.setdefault(key, formula)
    return known


def unknown(operands: Sequence[Any]) -> NoReturn:
    """The formula of a number that only a kernel knows, such as the counter of `fori_loop`. It has 64 bits."""
    refuse("Reading a number that changes inside a loop", "use ow.where or ow.cond, and ops such as ow.sin")


def as_unknown(node: Node) -> Node:
    """Marks a new node as such a number."""
    zero: Any = 0j if node.dtype.is_complex else 0.0 if node.dtype.is_float else 0
    node.number, node.formula = zero, unknown
    return node


def are_known(operands: Sequence[Node]) -> bool:
    return all(x.formula is not unknown for x in operands)


def decided(function: Callable[..., Any], *operands: Node) -> Any:
    """A Python function of numbers, called now. The trace then holds for the calls on which it gives the same."""
    if not any(x.formula for x in operands):
        return function(*[x.number for x in operands])
    return context.current().read(applied(function, operands))


def value_of(node: Node) -> Any:
    """The value of a number. The trace then holds for that value alone."""
    return context.current().read(node.formula) if node.formula else node.number


def as_number(node: Node, number: Any, formula: Formula | None) -> Node:
    """A copy that stands for a Python number."""
    copy = node.with_args(node.args)
    copy.number, copy.formula = number, formula
    return copy


def bounds_of(node: Node) -> tuple[int, int]:
    """Over all the calls that share a plan, whose arguments agree in sign and in length."""
    node = original(node)
    if isinstance(node, Constant):
        value: Any = node.value if is_integer(node.value) else int(node.value)  # `int` would pin a size
        return value, value
    if isinstance(node, Map):
        return context.current().bounds.get(node, (INT64.smallest, INT64.largest))
    number, context.current().uses_magnitudes = int(node.number or 0), True
    limit = 1 << max(number, ~number).bit_length()
    return (-limit, ~(limit // 2)) if number < 0 else (limit // 2, limit - 1)


def _holds(dtype: DType, bounds: tuple[int, int]) -> bool:
    return dtype.smallest <= bounds[0] and bounds[1] <= dtype.largest


def _is_negative(node: Node) -> bool:
    low, high = bounds_of(node)
    return low < 0 and (high < 0 or decided(lambda n: n < 0, node))


def _is_complex_power(base: float, exponent: float) -> bool:
    return base < 0 and exponent % 1 > 0


def _fails(function: Callable[..., Any], *numbers: Any) -> bool:
    try:
        function(*numbers)
    except ArithmeticError:
        return True
    return False


def _is_pythons(formula: Applied) -> bool:
    """Whether Python itself would have computed it, and raised its errors, had a loop not been rolled."""
    return level_of(formula) is not None and not formula.reads_operands


def _is_divisor(node: Node) -> bool:
    return not node.formula and node.number != 0


def counted(node: Node, formula: Formula, bounds: tuple[int, int] | None) -> Node:
    """A number that has the value of `node` now, but stands for that of any step of a loop. An integer has bounds."""
    made = as_number(+cast(node, node.dtype), node.number.__class__(), formula)
    if bounds is not None:
        context.current().bounds[made] = bounds
    return made


def operate(name: str, operands: Sequence[Node]) -> Node:
    """An operator on Python numbers, by Python's rules rather than NumPy's."""
    operands = [as_node(int(value_of(x))) if x.dtype is BOOL else x for x in operands]
    if not are_known(operands):
        made = OPS[name](*operands)  # an alias would hide that `i + 2` is 2 more than `i`
        return as_unknown(made if type(made) is Map and made not in operands else alias(made))
    formula, are_integers = applied(OPERATORS[name], operands), all(x.dtype is INT64 for x in operands)
    if not any(x.formula for x in operands) or (are_integers and not all(fits(x, INT64) for x in operands)):
        return as_node(decided(OPERATORS[name], *operands))
    is_watched = name in _MAY_FAIL and (handlers.is_caught(ZeroDivisionError) or handlers.is_caught(OverflowError))
    is_watched |= name in _MAY_FAIL and _is_pythons(formula) and (name == "pow" or not _is_divisor(operands[1]))
    if is_watched and decided(functools.partial(_fails, OPERATORS[name]), *operands):
        formula(context.current().operands)  # raises Python's own error
    if name == "pow" and are_integers and _is_negative(operands[1]):
        operands = [operate("multiply", [operands[0], as_node(1.0)]), operands[1]]
    elif name == "pow" and _may_give_complex(*operands) and decided(_is_complex_power, *operands):
        operands = [operate("add", [operands[0], as_node(0j)]), operands[1]]
    result: Node = OPS[name](*operands)
    if result.dtype.is_integer:
        return _integer_result(name, operands, result, formula)
    return as_number(cast(result, result.dtype), 0j if result.dtype.is_complex else 0.0, formula)


def _may_give_complex(base: Node, exponent: Node) -> bool:
    if base.dtype.is_complex or not exponent.dtype.is_float:
        return False
    is_unsigned = bounds_of(base)[0] >= 0 if base.dtype is INT64 else not base.formula and (base.number or 0) >= 0
    return not is_unsigned and bool(exponent.formula or (exponent.number or 0) % 1)


def _integer_result(name: str, operands: Sequence[Node], result: Node, formula: Formula) -> Node:
    given = list(map(bounds_of, operands))
    if name in _MONOTONIC:
        corners = list(itertools.starmap(_MONOTONIC[name], itertools.product(*given)))
    else:
        sizes = [max(-low, high) for low, high in given]
        most = max(sizes[0], 1) ** min(sizes[1], INT64.bits) if name == "pow" else 2 * max(sizes) + 1
        corners = [-most * any(low < 0 or name == "bitwise_invert" for low, _ in given), most]
    bounds = min(corners), max(corners)
    if not _holds(INT64, bounds):
        return as_node(context.current().read(formula))
    node = as_number(result, 0, formula)
    context.current().bounds[node] = bounds
    return node


def may_overflow(number: Node, dtype: DType) -> bool:
    """Whether it is a computed integer that the type may not hold. For any other, that is known while tracing."""
    is_computed = type(number.number) is int and isinstance(original(number), Map) and number.formula is not unknown
    return is_computed and not _holds(dtype, bounds_of(number))


def settled(operands: Sequence[Node | None]) -> list[Node | None]:
    """A computed integer that an array's type may not hold is told its value, to be checked as an argument is."""
    types = [x.dtype for x in operands if x is not None and x.number is None and x.dtype.is_integer]

    def settle(x: Node | None) -> Node | None:
        return as_node(value_of(x)) if x is not None and any(may_overflow(x, dtype) for dtype in types) else x

    return list(map(settle, operands))
