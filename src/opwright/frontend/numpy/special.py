"""NumPy's special functions, and the table of the ufuncs of `scipy.special`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.dtypes import DType
from opwright.frontend.numpy.binding import implements
from opwright.frontend.numpy.operands import Unhandled
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node
from opwright.ops import special_composites
from opwright.ops.arithmetic import where
from opwright.ops.logic import equal
from opwright.ops.special_composites import nan_at_infinity

_OP_NAMES = """
cbrt erf erfc erfcinv erfcx erfinv exp2 expm1 gamma i0e i1e log1p log_ndtr logit ndtr ndtri round xlogy
"""
_COMPOSITE_NAMES = """
beta binom boxcox boxcox1p cosm1 entr exprel gammasgn huber inv_boxcox inv_boxcox1p kl_div pseudo_huber rel_entr xlog1py
"""
SCIPY_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: OPS[name] for name in _OP_NAMES.split()},
    **{name: getattr(special_composites, name) for name in _COMPOSITE_NAMES.split()},
    **{name: nan_at_infinity(OPS[name]) for name in ("i0", "i1")},
    "betaln": special_composites.log_beta,
    "exp10": lambda x: OPS["pow"](10, x),
    "expit": OPS["sigmoid"],
    "gammaln": lambda x: where(equal(x, -math.inf), x, OPS["lgamma"](x)),
    "log_expit": OPS["log_sigmoid"],
    "loggamma": lambda x: where(x < 0, math.nan, OPS["lgamma"](x)),  # the complex one has an imaginary part there
    "psi": OPS["digamma"],
}


@implements(np.i0)
def i0(x: Node, /, *, result_type: DType) -> Node:
    return nan_at_infinity(OPS["i0"])(cast(x, result_type))


@implements(np.sinc, order="K")
def sinc(x: Node, /, *, result_type: DType) -> Any:
    if x.dtype.is_complex:
        raise Unhandled("of complex numbers", "write np.sin(np.pi * z) / (np.pi * z)")
    return OPS["sinc"](cast(x, result_type))
