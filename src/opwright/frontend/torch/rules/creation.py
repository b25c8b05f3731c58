"""Rules for fills, and for operators that join or repeat tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from opwright.dtypes import DType
from opwright.frontend.torch.made import counting
from opwright.frontend.torch.rules.table import Unsupported, aten, rule, stored, typed
from opwright.frontend.torch.scalars import known
from opwright.frontend.torch.tensor import TORCH_TYPES
from opwright.ir import shapes
from opwright.ir.node import OPS, Node
from opwright.ops import composites
from opwright.symbolic.size import is_integer

_FILLS = {"empty": 0, "zeros": 0, "ones": 1}
# Those that make a tensor from nothing
FACTORIES = {aten.full, aten.scalar_tensor, *[getattr(aten, name) for name in _FILLS]}
FILLS = {
    *FACTORIES,
    *[getattr(aten, form.format(name)) for name in (*_FILLS, "full") for form in ("new_{}", "{}_like")],
}


@rule(aten.full.default)
def _full(dtype: DType, shape: Sequence[int], value: Any, *options: Any) -> Node:
    extents = shapes.checked_shape("full", shape)
    if type(value) in (bool, int, float) and not dtype.is_complex:  # the very node that a real fill becomes
        return shapes.constant(torch.full((), value, dtype=TORCH_TYPES[dtype], device="cpu").item(), dtype, extents)
    return shapes.broadcast_to(stored(value, dtype), extents)


@rule(aten.full_like, aten.fill)
def _full_like(dtype: DType, x: Node, value: Any, *options: Any) -> Any:
    return OPS["full_like"](x, stored(value, dtype), dtype)


def _enter() -> None:
    for name, value in _FILLS.items():
        plain = getattr(getattr(aten, name), "memory_format" if name == "empty" else "default")
        rule(plain)(functools.partial(lambda value, dtype, shape, *_: _full(dtype, shape, value), value))
        rule(getattr(aten, f"new_{name}"))(
            functools.partial(lambda n, dtype, x, size, *_: _full(dtype, size, n), value)
        )
        rule(getattr(aten, f"{name}_like"))(functools.partial(lambda n, dtype, x, *_: _full_like(dtype, x, n), value))


_enter()
rule(aten.new_full)(lambda dtype, x, shape, value, *options: _full(dtype, shape, value))
rule(aten.scalar_tensor)(lambda dtype, value, *options: _full(dtype, (), value))
rule(aten.zero)(lambda dtype, x: _full_like(dtype, x, 0))
rule(aten.copy.default)(lambda dtype, x, source, _: shapes.broadcast_to(stored(source, dtype), x.shape, "copy_"))


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _range(dtype: DType, *arguments: Any) -> Node:
    """The last four arguments say where the result is kept."""
    bounds = [known(bound) for bound in arguments[:-4]]
    start, end, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    if not all(map(is_integer, bounds)):
        raise Unsupported("with bounds that are no integers")
    return counting(start, step, -((start - end) // step), dtype)


@rule(aten.cat)
def _concatenate(dtype: DType, pieces: Sequence[Node], dim: int) -> Any:
    """An empty vector goes with any shape."""
    kept = [piece for piece in pieces if piece.shape != (0,)] or pieces[:1]
    return OPS["concatenate"]([typed(piece, dtype) for piece in kept], dim if kept[0].shape != (0,) else 0)


@rule(aten.stack)
def _stack(dtype: DType, pieces: Sequence[Node], dim: int) -> Any:
    return OPS["stack"]([typed(piece, dtype) for piece in pieces], dim)


@rule(aten.constant_pad_nd)
def _pad(dtype: DType, x: Node, pad: Sequence[int], value: Any) -> Any:
    """The widths start at the last axis, and a negative one cuts."""
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    padded = OPS["pad"](x, [(max(before, 0), max(after, 0)) for before, after in widths], stored(value, dtype))
    cuts = [slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(padded.shape, widths, strict=True)]
    return OPS["subscript"](padded, tuple(cuts))


rule(aten.repeat)(lambda dtype, x, counts: +composites.tile(x, counts))
rule(aten.flip)(lambda dtype, x, dims: +OPS["flip"](x, dims if x.ndim else ()))
rule(aten.roll)(lambda dtype, x, shifts, dims: composites.roll(x, shifts, dims or None))
rule(aten.tril)(lambda dtype, x, offset: composites.triangle(x, offset, upper=False))
rule(aten.triu)(lambda dtype, x, offset: composites.triangle(x, offset, upper=True))


@rule(aten.diag_embed)
def _diagonal_matrices(dtype: DType, x: Node, offset: int, rows: int, columns: int) -> Any:
    return OPS["moveaxis"](composites.diagonal_matrix(x, offset), (-2, -1), (rows, columns))
