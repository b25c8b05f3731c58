"""NumPy's statistics: reductions that leave NaN out, covariances and histograms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.dtypes import BOOL, FLOAT64, INT64, DType
from opwright.frontend.numpy import reductions
from opwright.frontend.numpy.binding import Bins, Correction, Limits, Weak, implements
from opwright.frontend.numpy.operands import Unhandled, weak
from opwright.frontend.numpy.rearranging import with_rank
from opwright.ir import context, shapes
from opwright.ir.elementwise import cast
from opwright.ir.kinds.derived import with_tangent
from opwright.ir.node import OPS, Node
from opwright.ops import histograms, nans
from opwright.ops.arithmetic import on_parts
from opwright.ops.composites import choose, diagonal, diff, fail_if, flatten, outer
from opwright.ops.rearranging import squeeze, transpose


def _as_identity(fold: Callable[..., Node], identity: int) -> Callable[..., Node]:
    def without_nans(
        a: Node,
        /,
        axis: Any = None,
        dtype: DType | None = None,
        keepdims: bool = False,
        initial: Weak | None = None,
        where: Node | None = None,
        *,
        result_type: DType,
    ) -> Node:
        a = a if a.dtype.name == "bfloat16" else nans.without_nans(a, identity)  # NumPy looks only at its own types.
        return fold(a, axis, dtype, keepdims, initial, where, result_type=result_type)

    return without_nans


implements(np.nansum)(_as_identity(reductions.folded("sum", "add", 0, None), 0))
implements(np.nanprod)(_as_identity(reductions.folded("prod", "multiply", 1, None), 1))


def _own(a: Node, where: Node | None = None) -> Node:
    """With NaN where it is left out."""
    if a.dtype.name == "bfloat16":
        raise Unhandled("of bfloat16, in which NumPy does not look for NaN,", "convert the array to float32")
    if where is not None and not a.dtype.is_inexact:
        raise Unhandled("of integers with where", "use the function without nan in its name")
    return a if where is None else choose(shapes.broadcast_to(where, a.shape), a, math.nan)


@implements(np.nanmean, fill=1)
def nanmean(
    a: Node, /, axis: Any = None, dtype: DType | None = None, keepdims: bool = False, where: Node | None = None
) -> Any:
    mean = nans.nanmean if a.dtype.is_inexact else OPS["mean"]
    return mean(_own(a, where), reductions.axes_of(a, axis), keepdims=bool(keepdims), dtype=dtype)


def _spread(op: Callable[..., Any]) -> Callable[..., Any]:
    def spread(
        a: Node,
        /,
        axis: Any = None,
        dtype: DType | None = None,
        ddof: Correction = 0,
        keepdims: bool = False,
        where: Node | None = None,
        correction: Correction = 0,
    ) -> Any:
        if a.dtype.is_complex and dtype is not None and not dtype.is_complex:
            raise Unhandled("of complex numbers with a real dtype", "leave dtype out")
        axes = reductions.axes_of(a, axis)
        return op(_own(a, where), axes, keepdims=bool(keepdims), ddof=float(ddof or correction), dtype=dtype)

    return spread


def _along(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, /, axis=None, keepdims=False: op(_own(a), reductions.axes_of(a, axis), keepdims=bool(keepdims))


implements(np.nanvar)(_spread(nans.nanvar))
implements(np.nanstd)(_spread(nans.nanstd))
for _name in ("nanmax", "nanmin", "nanargmax", "nanargmin"):
    implements(getattr(np, _name))(_along(getattr(nans, _name)))


def _variables(m: Node, y: Node | None, rowvar: bool, dtype: DType) -> Node:
    """A row for each variable."""

    def rows(x: Node) -> Node:
        if not rowvar and x.ndim == 2 and x.shape[0] == 1:
            raise Unhandled("of one row with rowvar=False, on which versions of NumPy differ,", "pass its transpose")
        return cast(transpose(x) if x.ndim == 2 and not rowvar else with_rank(x, 2), dtype)

    if not rows(m).shape[0]:
        raise Unhandled("of no variable", "pass at least one")
    return rows(m) if y is None else OPS["concatenate"]([rows(m), rows(y)])


def _weights(frequencies: Node | None, importances: Node | None, count: int) -> Node | None:
    given = [cast(w, FLOAT64) for w in (frequencies, importances) if w is not None]
    if any(w.shape != (count,) for w in given):
        raise ValueError("cov: each observation needs one weight")
    if frequencies is not None and frequencies.dtype.is_inexact:
        fail_if(~OPS["equal"](given[0], OPS["floor"](given[0])), TypeError, "cov: fweights must be integers")
    for w in given:
        fail_if(w < 0, ValueError, "cov: no weight may be negative")
    return functools.reduce(OPS["multiply"], given) if given else None


@implements(np.cov, fill=1)
def cov(
    m: Node,
    /,
    y: Node | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Correction | None = None,
    fweights: Node | None = None,
    aweights: Node | None = None,
    dtype: DType | None = None,
    *,
    result_type: DType,
) -> Node:
    if (dtype is not None and not dtype.is_inexact) or (ddof is not None and ddof != int(ddof)):
        raise ValueError("cov: dtype must be floating, and ddof an integer")
    x, ddof = _variables(m, y, rowvar, dtype or result_type), int(not bias) if ddof is None else ddof
    w = _weights(fweights, aweights, x.shape[1])
    mean, total = reductions.average(x, 1, w, returned=True, keepdims=True, result_type=result_type)
    total, centred = OPS["real"](total), x - mean
    taken = ddof if w is None or aweights is None else ddof * OPS["sum"](w * aweights) / total
    products = centred @ transpose(OPS["conj"](centred if w is None else centred * w))
    freedom = OPS["maximum"]((x.shape[1] if w is None else total) - taken, 0)
    return squeeze(on_parts(lambda part: part / freedom, products))


@implements(np.corrcoef, fill=1)
def corrcoef(
    x: Node, /, y: Node | None = None, rowvar: bool = True, dtype: DType | None = None, *, result_type: DType
) -> Any:
    c = cov(x, y, rowvar, dtype=dtype, result_type=result_type)
    if not c.shape:
        return c / c
    scales = OPS["sqrt"](OPS["real"](diagonal(c)))

    def clipped(part: Node) -> Node:
        """Only rounding takes it beyond 1, so the derivative is left as it is."""
        ratio = part / shapes.reshape(scales, (scales.size, 1)) / scales
        return with_tangent(OPS["clip"](ratio, -1, 1), ratio, lambda t, *_: t)

    return on_parts(clipped, c)


@implements(np.bincount)
def bincount(x: Node, /, weights: Node | None = None, minlength: int = 0) -> Any:
    if not minlength:
        raise Unhandled("without minlength, whose shape depends on the data,", "pass the number of bins as minlength")
    return histograms.bincount(x, weights, minlength) if x.size else histograms.bincount(x, length=minlength)


def _bins(bins: Any, *samples: Node) -> Any:
    if isinstance(bins, str):
        raise Unhandled(f"with bins={bins!r}, whose shape depends on the data,", "pass a number of bins")
    if any(x.dtype.is_half or x.dtype is BOOL for x in samples):
        raise Unhandled(f"of {samples[0].dtype}", "convert the array to float32")
    return bins


@implements(np.histogram, fill=1)
def histogram(
    a: Node, /, bins: Bins = 10, range: Limits | None = None, density: bool = False, weights: Node | None = None
) -> Any:
    if weights is not None and (weights.dtype is BOOL or (isinstance(bins, Node) and weights.dtype.is_half)):
        raise Unhandled(f"with weights of {weights.dtype}", "convert them to a wider type")
    return histograms.histogram(a, _bins(bins, a), range, bool(density), weights)


@implements(np.histogram_bin_edges, fill=1)
def histogram_bin_edges(a: Node, /, bins: Bins = 10, range: Limits | None = None) -> Node:
    return histograms.binned("histogram_bin_edges", a, _bins(bins, a), *range or (None, None))[1]


@implements(np.histogram2d, fill=1)
def histogram2d(
    x: Node, y: Node, /, bins: Any = 10, range: Any = None, density: bool = False, weights: Node | None = None
) -> list[Node]:
    if x.ndim != 1 or x.shape != y.shape or np.shape(bins) not in ((), (2,)):
        raise Unhandled("with these samples or bins", "pass two rows of one length, and the numbers of the bins")
    dtype = context.promotion().common([x, y])
    counts, ranges = np.broadcast_to(bins, 2).tolist(), [None, None] if range is None else range
    found = []
    for sample, count, limits in zip((x, y), counts, ranges, strict=True):
        sample, ends = cast(sample, dtype), (None, None) if limits is None else map(weak, limits)
        sample = sample if limits is None and sample.size else cast(sample, FLOAT64)
        found.append(histograms.binned("histogram2d", sample, _bins(count, x, y), *ends))
    (rows, x_edges), (columns, y_edges) = found
    cells = choose((rows >= 0) & (columns >= 0), cast(rows, INT64) * counts[1] + columns, -1)
    areas = flatten(outer(diff(x_edges), diff(y_edges))) if density else None
    weights = None if weights is None else cast(weights, FLOAT64)
    table = histograms.counted("histogram2d", cells, weights, math.prod(counts), areas)
    return [shapes.reshape(table, tuple(counts)), x_edges, y_edges]


@implements(np.interp, fill=1)
def interp(
    x: Node, xp: Node, fp: Node, /, left: Weak | None = None, right: Weak | None = None, period: Weak | None = None
) -> Any:
    return histograms.interp(x, xp, fp, left, right, period)
