"""Rules for special functions. Most of `torch.special` are aliases of these."""

from __future__ import annotations

from typing import Any

from opwright.dtypes import DType
from opwright.frontend.torch.rules.pointwise import promoted
from opwright.frontend.torch.rules.table import aten, rule, typed
from opwright.ir.node import OPS, Node
from opwright.ops import exponents, special_composites
from opwright.ops.arithmetic import where
from opwright.ops.special_composites import nan_at_infinity

_PREFIXED = ("erfcx", "i0e", "i1e", "log_ndtr", "ndtr", "ndtri")
_FUNCTIONS: dict[Any, Any] = {
    **{getattr(aten, name): OPS[name] for name in ("digamma", "erfc", "erfinv", "lgamma", "sinc")},
    **{getattr(aten, f"special_{name}"): OPS[name] for name in _PREFIXED},
    aten.i0: nan_at_infinity(OPS["i0"]),
    aten.special_i1: nan_at_infinity(OPS["i1"]),
    aten.logaddexp2: special_composites.logaddexp2,
    aten.frexp: exponents.frexp,
    # The decompositions of these lose the gradient, or turn it into NaN, at the ends of their domains.
    aten.special_entr: special_composites.entr,
    aten.special_xlog1py: special_composites.xlog1py,
}
for _operator, _function in _FUNCTIONS.items():
    rule(_operator)(promoted(_function))


@rule(aten.polygamma)
def _polygamma(dtype: DType, n: int, x: Node) -> Any:
    return OPS["polygamma"](n, typed(x, dtype))


@rule(aten.logit)
def _logit(dtype: DType, x: Node, eps: float | None) -> Any:
    p = typed(x, dtype) if eps is None else OPS["clip"](typed(x, dtype), min(eps, 1 - eps), 1 - eps)
    return OPS["logit"](p if eps is None or eps <= 0.5 else where(x < eps, eps, p))
