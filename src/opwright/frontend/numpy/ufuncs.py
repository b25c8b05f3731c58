"""NumPy's and SciPy's ufuncs. NumPy chooses the types to compute in, and one of our ops does the rest."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.dtypes import BOOL, DType
from opwright.frontend.numpy.operands import Unhandled, converted, our_type, promoted
from opwright.ir import shapes
from opwright.ir.elementwise import cast
from opwright.ir.kinds import Constant
from opwright.ir.node import OPS, Node
from opwright.ops import composites, exponents, rearranging, special_composites

# NumPy has each of these under the name of our op.
_OP_NAMES = """
abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or
bitwise_right_shift bitwise_xor cbrt ceil conj copysign cos cosh divide equal exp exp2 expm1 floor floor_divide fmax
fmin fmod greater greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and
logical_not logical_or logical_xor matmul maximum minimum multiply negative nextafter not_equal positive remainder sign
signbit sin sinh sqrt square subtract tan tanh trunc
"""
_COMPOSITE_NAMES = "deg2rad heaviside rad2deg"


def _op(name: str, *operands: Node) -> Any:
    return OPS[name](*operands)


def _power(x: Node, y: Node) -> Any:
    """Our op has its quick forms for Python's own numbers. NumPy takes the root, which differs from pow at -inf."""
    if not x.size or not y.size:  # then no exponent is negative
        return x * y
    if not isinstance(y, Constant) or y.number is None:
        return OPS["pow"](x, y)
    return OPS["sqrt"](x) if y.number == 0.5 and x.shape else OPS["pow"](x, y.number)


def _reciprocal(x: Node) -> Any:
    if not x.dtype.is_inexact:
        raise Unhandled("of integers", "write 1 / x or 1 // x")
    return 1 / x


def _matvec(a: Node, b: Node) -> Node:
    if a.ndim < 2 or not b.ndim:
        raise ValueError(f"matvec: the shapes {a.shape} and {b.shape} are not those of matrices and vectors")
    return rearranging.squeeze(a @ rearranging.expand_dims(b, -1), -1)


def _vecmat(a: Node, b: Node) -> Node:
    return _matvec(rearranging.swapaxes(b, -1, -2), OPS["conj"](a))


UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    **{getattr(np, name): functools.partial(_op, name) for name in _OP_NAMES.split()},
    **{getattr(np, name): getattr(composites, name) for name in _COMPOSITE_NAMES.split()},
    np.rint: OPS["round"],
    np.fabs: OPS["abs"],
    np.radians: composites.deg2rad,
    np.degrees: composites.rad2deg,
    np.logaddexp2: special_composites.logaddexp2,
    np.frexp: exponents.frexp,
    np.ldexp: exponents.ldexp,
    np.modf: exponents.modf,
    np.power: _power,
    np.float_power: _power,
    np.reciprocal: _reciprocal,
    np.divmod: lambda x, y: (x // y, x % y),
    np.vecdot: composites.vecdot,
}
if hasattr(np, "matvec"):  # from NumPy 2.2
    UFUNCS.update({np.matvec: _matvec, np.vecmat: _vecmat})


def enter_scipy() -> None:
    """Whoever calls one of SciPy's ufuncs has imported it, so we never have to."""
    if not (special := sys.modules.get("scipy.special")):
        return
    for name, implementation in importlib.import_module(f"{__package__}.special").SCIPY_UFUNCS.items():
        if isinstance(ufunc := getattr(special, name, None), np.ufunc):
            UFUNCS[ufunc] = implementation


def _kind(x: Node) -> Any:
    return x.dtype if x.number is None or x.dtype is BOOL else x.number.__class__


@functools.cache
def _loop(ufunc: np.ufunc, kinds: tuple[Any, ...], dtype: DType | None, casting: Any) -> list[DType]:
    """The type of each operand and each result in the loop that NumPy would run. It raises NumPy's errors too."""
    given = [kind.numpy if isinstance(kind, DType) else kind for kind in kinds]
    if all(kind is int for kind in given[: ufunc.nin]):  # NumPy would compare these as Python objects
        given[0] = np.dtype(np.int64)
    options: dict[str, Any] = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype.numpy,) * ufunc.nout}
    casting = "no" if casting == "equiv" else casting  # the same for native types, and NumPy crashes on the other
    return [our_type(found) for found in ufunc.resolve_dtypes(tuple(given), casting=casting, **options)]


def check_options(ufunc: np.ufunc, nodes: Sequence[Node], options: dict[str, Any]) -> None:
    """Raises what NumPy would for these options on such operands."""
    with np.errstate(all="ignore"):
        ufunc(
            *[np.ones((1, 1), x.dtype.numpy) if x.number is None else x.number.__class__(1) for x in nodes], **options
        )


def computed(
    ufunc: np.ufunc,
    nodes: Sequence[Node],
    targets: Sequence[Node | None],
    dtype: DType | None = None,
    casting: Any = "same_kind",
    **options: Any,
) -> list[Node]:
    """The results of a ufunc. Each of `targets` is what the array that takes a result holds now, or None."""
    kinds = (*map(_kind, nodes), *[None if target is None else target.dtype for target in targets])
    try:
        loop = _loop(ufunc, kinds, dtype, casting)
    except TypeError:
        if dtype is None or any(x.number is None for x in nodes) or any(target is not None for target in targets):
            raise
        check_options(ufunc, nodes, {"dtype": dtype.numpy, "casting": casting})  # NumPy 2.0 casts numbers freely
        raise Unhandled(f"of Python numbers with dtype={dtype}", "convert the result with astype") from None
    if loop[0] is loop[len(nodes) - 1] and BOOL not in (loop[0], *kinds) and dtype is None:
        nodes = promoted(loop[0], nodes)
    else:
        nodes = [converted(x, wanted) for x, wanted in zip(nodes, loop, strict=False)]
    try:
        found = UFUNCS[ufunc](*nodes, **options)
    except TypeError:
        if not loop[0].is_complex:
            raise
        raise Unhandled("of complex numbers", "take their real, imag or abs first") from None
    results = found if ufunc.nout > 1 else (found,)
    return [cast(result, wanted) for result, wanted in zip(results, loop[len(nodes) :], strict=True)]


def stored(ufunc: np.ufunc, result: Node, target: Node, mask: Node | None) -> Node:
    """What the array that takes a result holds afterwards."""
    if ufunc.signature and result.shape != target.shape:
        raise Unhandled(f"with a result of shape {result.shape} for an array of {target.shape}", "write `a = a @ b`")
    result = (cast if result.dtype.working is target.dtype.working else converted)(result, target.dtype)
    if mask is not None:
        if mask.dtype is not BOOL and mask.number is None:
            raise TypeError(f"{ufunc.__name__}: where must hold bools, but it is {mask.dtype}")
        result = OPS["where"](mask, result, target)
    return shapes.broadcast_to(result, target.shape, f"{ufunc.__name__} with out")
