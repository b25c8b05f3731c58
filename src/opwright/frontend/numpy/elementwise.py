"""NumPy's elementwise functions that are no ufuncs, with copies and fills."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opwright.dtypes import BOOL, DType
from opwright.frontend.numpy.binding import Weak, implements
from opwright.frontend.numpy.operands import Unhandled, promoted
from opwright.ir import context, shapes
from opwright.ir.elementwise import as_node, cast, rounded
from opwright.ir.node import OPS, Node
from opwright.ops import composites


@implements(np.where, order="K")
def where(condition: Node, x: Weak, y: Weak, /, *, result_type: DType) -> Any:
    return OPS["where"](condition, *promoted(result_type, [x, y]))


@implements(np.ndarray.clip, like=lambda a, /, min=None, max=None, out=None, **options: None, order="K")
@implements(np.clip, order="K")
def clip(
    a: Node,
    /,
    a_min: Weak | None = None,
    a_max: Weak | None = None,
    min: Weak | None = None,
    max: Weak | None = None,
    *,
    result_type: DType,
) -> Any:
    limits = (min if a_min is None else a_min), (max if a_max is None else a_max)
    x, *given = promoted(result_type, [a, *[limit for limit in limits if limit is not None]])
    return OPS["clip"](x, *[None if limit is None else given.pop(0) for limit in limits])


@implements(np.round, np.around, np.ndarray.round)
def round_to(a: Node, /, decimals: int = 0, *, result_type: DType) -> Any:
    return OPS["round"](cast(a, result_type), int(decimals))


@implements(np.nan_to_num)
def nan_to_num(x: Node, /, nan: Weak | None = None, posinf: Weak | None = None, neginf: Weak | None = None) -> Node:
    if not x.dtype.is_inexact:
        return +x
    given = [None if y is None else shapes.broadcast_to(cast(y, x.dtype.part), x.shape) for y in (nan, posinf, neginf)]
    return composites.nan_to_num(x, 0.0 if given[0] is None else given[0], *given[1:])


@implements(np.isclose)
def isclose(a: Weak, b: Weak, /, rtol: Weak | None = None, atol: Weak | None = None, equal_nan: bool = False) -> Node:
    if b.number is not None:
        b = rounded(b, context.promotion().quotient(context.promotion().common([a, b])))
    return composites.isclose(a, b, 1e-5 if rtol is None else rtol, 1e-8 if atol is None else atol, equal_nan)


@implements(np.allclose)
def allclose(a: Weak, b: Weak, /, rtol: Weak | None = None, atol: Weak | None = None, equal_nan: bool = False) -> Any:
    return OPS["all"](isclose(a, b, rtol, atol, equal_nan))


@implements(np.array_equal)
def array_equal(a: Node, b: Node, /, equal_nan: bool = False) -> Any:
    if not shapes.are_equal(a.shape, b.shape):
        return shapes.constant(False, BOOL)
    are_equal = OPS["equal"](a, b)
    return OPS["all"](are_equal | (OPS["isnan"](a) & OPS["isnan"](b)) if equal_nan else are_equal)


implements(np.fix)(lambda x, /, *, result_type: OPS["trunc"](cast(x, result_type)))
implements(np.isreal)(lambda x, /: OPS["equal"](OPS["imag"](x), 0))
implements(np.iscomplex)(lambda x, /: OPS["not_equal"](OPS["imag"](x), 0))
implements(np.isposinf)(lambda x, /: OPS["isinf"](x) & (x > 0))
implements(np.isneginf)(lambda x, /: OPS["isinf"](x) & (x < 0))
implements(np.real, np.ndarray.real, views=True)(lambda x, /: OPS["real"](x) if x.dtype.is_complex else x)
implements(np.imag, np.ndarray.imag, views=True)(lambda x, /: OPS["imag"](x))
implements(np.ndarray.conj, np.ndarray.conjugate, like=lambda x, /: None)(lambda x, /: OPS["conj"](x))


@implements(np.angle)
def angle(z: Node, /, deg: bool = False, *, result_type: DType) -> Any:
    radians = OPS["atan2"](*[cast(OPS[part](z), result_type) for part in ("imag", "real")])
    return radians * (180 / math.pi) if deg else radians


@implements(np.ndarray.copy, like=lambda a, /, order="C": None, order="C")
@implements(np.copy, order="K")
def copy(a: Node, /, order: str = "K", subok: bool = False) -> Node:
    return +a


@implements(
    np.ndarray.astype, like=lambda a, /, dtype, order="K", casting="unsafe", subok=True, copy=True: None, order="K"
)
@implements(np.astype, order="K")
def astype(
    x: Node,
    dtype: DType,
    /,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
    device: Any = None,
) -> Any:
    if not copy and order != "K" and dtype is x.dtype:
        raise Unhandled("with copy=False and an order, which may or may not copy,", "leave one of them out")
    if casting == "same_value":
        raise Unhandled("with casting='same_value'", "leave it out")
    return OPS["astype"](x, dtype)


@implements(np.full_like, order="K")
def full_like(
    a: Node,
    fill_value: Weak,
    /,
    dtype: DType | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    device: Any = None,
) -> Any:
    if shape is None:
        return OPS["full_like"](a, fill_value, dtype or a.dtype)
    return shapes.broadcast_to(rounded(fill_value, dtype or a.dtype), shapes.checked_shape("full_like", shape))


def _filled_with(number: int) -> Any:
    def filled(
        a: Node,
        /,
        dtype: DType | None = None,
        order: str = "K",
        subok: bool = True,
        shape: Any = None,
        device: Any = None,
    ) -> Any:
        return full_like(a, as_node(number), dtype, shape=shape)

    return filled


implements(np.zeros_like, np.empty_like, order="K")(_filled_with(0))
implements(np.ones_like, order="K")(_filled_with(1))
