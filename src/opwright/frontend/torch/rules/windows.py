"""Rules for convolutions, pools, and padding with a tensor's own elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwright.dtypes import DType
from opwright.frontend.torch.results import SHRINKERS, miniature
from opwright.frontend.torch.rules.table import Unsupported, aten, overloads, rule
from opwright.frontend.torch.sizes import each_size, shape_of
from opwright.ir import shapes
from opwright.ir.node import Node
from opwright.ops import borders, pooling
from opwright.ops.convolution import conv, conv_transpose
from opwright.ops.windows import Slide, per_axis, windows
from opwright.symbolic.size import pinned, simplest

# With these, a window fits any miniature.
_SMALLEST = {"kernel_size": 1, "stride": 1, "dilation": 1, "padding": 0, "output_padding": 0, "output_size": 2}


def _with_smallest_windows(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: [_SMALLEST[name]] * len(x) if name in _SMALLEST else x for name, x in arguments.items()}


def _with_fewest_channels(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The miniatures of a convolution must agree on the channels of a group, and leave a result with long axes."""
    x, w, bias, is_transposed = (arguments[name] for name in ("input", "weight", "bias", "transposed"))
    if x.ndim != w.ndim or x.ndim < 3 or arguments["groups"] < 1:
        return dict(arguments)
    (count, _, *extents), (first, second, *taps) = shape_of(x), shape_of(w)
    groups, first, second = (pinned(min(n, 2)) for n in (arguments["groups"], first // arguments["groups"], second))
    inputs, outputs = (first, second) if is_transposed else (second, first)
    return _with_smallest_windows(arguments) | {
        "input": miniature(x, [min(count, 2), groups * inputs, *[min(n, 3) for n in extents]]),
        "weight": miniature(w, [groups * first, second, *[min(n, 2) for n in taps]]),
        "bias": None if bias is None else miniature(bias, [groups * outputs]),
        "padding": [int(not is_transposed)] * len(taps),
        "groups": groups,
    }


def _enter(operator: Any, function: Callable[..., Any], shrink: Any = _with_smallest_windows, when: Any = None) -> None:
    """The miniatures cannot show a mistake in the sizes, so our own checks raise PyTorch's kind of error."""

    def checked(dtype: DType, *arguments: Any) -> Any:
        try:
            return function(*[each_size(simplest, x) if type(x) is list else x for x in arguments])
        except ValueError as error:
            raise RuntimeError(str(error)) from None

    rule(operator, when=when)(checked)
    SHRINKERS.update(dict.fromkeys(overloads(operator), shrink))


def _convolution(x: Node, w: Node, bias: Node | None, *options: Any) -> Any:
    stride, padding, dilation, is_transposed, extra, groups = options[:6]
    function = functools.partial(conv_transpose, output_padding=extra) if is_transposed else conv
    return function(x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


def _max_slides(dims: int, x: Node, kernel: Any, stride: Any, *options: Any) -> list[Slide]:
    return pooling.pool_slides(
        "max_pool", x, per_axis("max_pool", "kernel_size", kernel, dims, 1), stride or None, *options
    )


def _max_pool(dims: int, x: Node, *options: Any) -> Node:
    return pooling.greatest(x, _max_slides(dims, x, *options))


def _max_pool_with_indices(dims: int, x: Node, *options: Any) -> Sequence[Node]:
    return pooling.greatest_with_positions(x, _max_slides(dims, x, *options))


def _avg_pool(dims: int, x: Node, kernel: Any, stride: Any, *options: Any) -> Any:
    if not x.dtype.is_float:
        raise Unsupported("which rounds the means of integers")
    return pooling.avg_pool(x, per_axis("avg_pool", "kernel_size", kernel, dims, 1), stride or None, *options)


def _adaptive(function: Callable[..., Any], x: Node, counts: Sequence[int]) -> Any:
    if any(count < 1 for count in counts):
        raise Unsupported("with an empty result")
    return function(x, counts)


def _continued(mode: str, x: Node, padding: Sequence[int]) -> Node:
    """The widths start at the last axis."""
    widths = [(0, 0)] * (x.ndim - len(padding) // 2) + list(zip(padding[::2], padding[1::2], strict=True))[::-1]
    if mode == "reflect" and any(max(pair) >= n > 0 for pair, n in zip(widths, x.shape, strict=True)):
        raise ValueError(f"pad: the padding {padding} must be less than the sizes that it reflects, of {x.shape}")
    return borders.continued(x, widths, mode)


def _columns(x: Node, *options: Sequence[int]) -> Node:
    """Of `F.unfold`: each window of all channels is one."""
    taps, dilations, padding, strides = options
    slides = []
    for extent, *rest in zip(x.shape[-2:], taps, strides, dilations, padding, strict=True):
        slide = Slide(extent, 0, *rest)
        if min(rest[:3]) < 1 or slide.before < 0 or (room := extent + 2 * slide.before - slide.reach) < 0:
            raise ValueError(f"unfold: windows of size {taps} with these options do not fit the shape {x.shape}")
        slides.append(slide._replace(windows=room // slide.stride + 1))
    seen, first = windows(x, slides), x.ndim - 2
    moved = shapes.transpose(seen, [*range(first), first + 2, first + 3, first, first + 1])
    return shapes.reshape(moved, (*x.shape[:-3], math.prod(moved.shape[-5:-2]), math.prod(moved.shape[-2:])))


def _enter_all() -> None:
    for operator in aten.convolution, aten._convolution.default:
        _enter(operator, _convolution, _with_fewest_channels)
    _enter(aten.im2col, _columns)
    for dims in 1, 2, 3:
        _enter(getattr(aten, f"max_pool{dims}d"), functools.partial(_max_pool, dims))
        for name, mode in ("reflection", "reflect"), ("replication", "edge"):
            operator = getattr(aten, f"{name}_pad{dims}d")
            _enter(operator, functools.partial(_continued, mode), when=lambda x, padding: min(padding) >= 0)
    for dims in 2, 3:  # PyTorch takes the others down to two dimensions
        _enter(getattr(aten, f"max_pool{dims}d_with_indices"), functools.partial(_max_pool_with_indices, dims))
        _enter(getattr(aten, f"avg_pool{dims}d"), functools.partial(_avg_pool, dims))
        _enter(getattr(aten, f"adaptive_max_pool{dims}d"), functools.partial(_adaptive, pooling.adaptive_greatest))
        for name in f"adaptive_avg_pool{dims}d", f"_adaptive_avg_pool{dims}d":
            _enter(getattr(aten, name), functools.partial(_adaptive, pooling.adaptive_means))


_enter_all()
