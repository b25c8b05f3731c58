"""`np.fft`, whose own routines compute the transforms. SciPy's functions differ only in their further parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opwright.dtypes import DType
from opwright.frontend.numpy.binding import implements
from opwright.ir import shapes
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node
from opwright.ops import composites
from opwright.ops.fourier import Fourier


def _transformed(library: str, kind: str, x: Node, sizes: Any, axes: Any, norm: str | None, dtype: DType) -> Node:
    sizes = None if sizes is None else shapes.integers(kind, "the size", sizes)
    axes = shapes.checked_axes(kind, range(-len(sizes), 0) if axes is None and sizes else axes, x.ndim)
    halves = kind in ("irfft", "hfft")
    if sizes is None:
        sizes = *[x.shape[axis] for axis in axes[:-1]], 2 * (x.shape[axes[-1]] - 1) if halves else x.shape[axes[-1]]
    sizes = [x.shape[axis] if n == -1 else n for axis, n in zip(axes, sizes, strict=True)]
    x = cast(x, dtype.paired if x.dtype.is_complex else dtype.part)
    for axis, n in zip(axes, sizes, strict=True):
        x = composites.resized(x, axis, n // 2 + 1 if halves and axis == axes[-1] else n)
    power = 0.5 if norm == "ortho" else int((norm == "forward") != kind.startswith("i"))
    fourier = Fourier.along(library, x, axes, power)
    if kind in ("fft", "ifft"):
        return fourier.complex(x, kind == "ifft")
    if halves:
        return fourier.to_real(OPS["conj"](x) if kind == "hfft" else x, sizes[-1])
    half: Node = fourier.of_real(x) if kind == "rfft" else OPS["conj"](fourier.of_real(x))
    return half


def _along_one_axis(transformed: Callable[..., Node]) -> Callable[..., Node]:
    def transform(
        x: Node,
        /,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: Any = None,
        *,
        result_type: DType,
    ) -> Node:
        return transformed(x, n, axis, norm, result_type)

    return transform


def _along_several(transformed: Callable[..., Node], default_axes: Any) -> Callable[..., Node]:
    def transform(
        x: Node,
        /,
        s: Any = None,
        axes: Any = default_axes,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: Any = None,
        *,
        result_type: DType,
    ) -> Node:
        return transformed(x, s, axes, norm, result_type)

    return transform


def _shift(sign: int) -> Callable[..., Node]:
    def shifted(x: Node, /, axes: Any = None) -> Node:
        axes = shapes.checked_axes("fftshift", axes, x.ndim)
        return +composites.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)

    return shifted


def implementations(library: str) -> Iterator[tuple[str, Callable[..., Node]]]:
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
        transformed = functools.partial(_transformed, library, kind)
        yield kind, _along_one_axis(transformed)
        if "h" not in kind:
            yield f"{kind}2", _along_several(transformed, (-2, -1))
            yield f"{kind}n", _along_several(transformed, None)
    yield from (("fftshift", _shift(1)), ("ifftshift", _shift(-1)))


for _name, _implementation in implementations("numpy"):
    implements(getattr(np.fft, _name))(_implementation)
