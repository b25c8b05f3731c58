"""Convolution and its two transposes. Each is a product of windows, and has the other two as its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opwright.dispatch.call import input_buffers
from opwright.dispatch.entry import builtin, entry
from opwright.dtypes import BOOL, FLOAT32
from opwright.ir import context, shapes
from opwright.ir.cotangents import Cotangent, gathered
from opwright.ir.differentiate import sum_of
from opwright.ir.elementwise import cast, from_parts, given
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Rule
from opwright.ir.node import Node, Pick, Shape, Tangents
from opwright.ir.orders import lies_inside
from opwright.ops.arithmetic import imag, real, where
from opwright.ops.define import Array
from opwright.ops.matrices import summed_product
from opwright.ops.windows import PerAxis, Phase, Slide, overlap_added, per_axis, windows

# The three arrays, with the channels of each group along an axis of their own
_INPUT = 0  # (examples, groups, channels, *extents)
_WEIGHT = 1  # (groups, filters, channels, *taps)
_OUTPUT = 2  # (examples, groups, filters, *windows)
_MOST_DIMS = 3


@dataclass(frozen=True, eq=False)
class _Convolution:
    """The sum of input * weight * output over all positions is linear in each. Any two of them give the third."""

    slides: Sequence[Slide]
    is_channels_last: bool

    def _product(self, operands: Sequence[tuple[Node, str]], order: str, summed: str, result: str) -> Node:
        """Each letter names an axis, and each capital one for every slide. Memory should have the `order`."""

        def axes(letters: str) -> list[tuple[str, int]]:
            return [(letter, i) for letter in letters for i in range(len(self.slides) if letter.isupper() else 1)]

        def moved(x: Node, old: list[tuple[str, int]], new: list[tuple[str, int]]) -> Node:
            shape = tuple([x.shape[old.index(axis)] if axis in old else 1 for axis in new])
            return shapes.view(x, [Pick(0, new.index(axis) if axis in new else None) for axis in old], shape)

        every = axes(order + summed)
        a, b = (moved(x, axes(letters), every) for x, letters in operands)
        inner = [axis for axis in range(len(axes(order)), len(every)) if a.shape[axis] != 1]
        return moved(cast(summed_product(a, b, inner), a.dtype), every, axes(result))

    def _output(self, x: Node, w: Node) -> Node:
        order, summed = ("nWgf", "Tc") if self.is_channels_last else ("ngfW", "cT")
        return self._product([(windows(x, self.slides), "ngcWT"), (w, "gfcT")], order, summed, "ngfW")

    def _weight(self, x: Node, y: Node) -> Node:
        order = "gfTc" if self.is_channels_last else "gfcT"
        return self._product([(y, "ngfW"), (windows(x, self.slides), "ngcWT")], order, "nW", "gfcT")

    def _input(self, w: Node, y: Node) -> Node:
        order, summed = ("nQRgc", "Tf") if self.is_channels_last else ("ngcQR", "fT")

        def of_phase(phase: Phase) -> Node:
            operands = (phase.of_windows(y), "ngfQRT"), (phase.of_taps(w), "gfcQRT")
            return self._product(operands, order, summed, "ngcQR")

        return overlap_added((*y.shape[:2], w.shape[2]), y.dtype, self.slides, of_phase)

    def third(self, known: dict[int, Node]) -> Node:
        """The array that is not among the two, with its derivatives."""
        (first, a), (second, b) = sorted(known.items(), key=lambda item: item[0])
        own = _INPUT + _WEIGHT + _OUTPUT - first - second

        def tangent(node: Derived, tangents: Tangents) -> Node | None:
            (a, b), (by_a, by_b) = node.operands, tangents
            pairs = (by_a, b), (a, by_b)
            return sum_of([self.third({first: p, second: q}) for p, q in pairs if p is not None and q is not None])

        def shares(operands: Sequence[Node], cotangent: Node) -> list[Node]:
            a, b = operands
            return [self.third({own: cotangent, second: b}), self.third({own: cotangent, first: a})]

        def masked_shares(node: Derived, ct: Cotangent) -> list[Cotangent]:
            assert ct.mask is not None
            masks = [
                self._reached(ct.mask, node, own, role, x)
                for role, x in zip((first, second), node.operands, strict=True)
            ]
            kept = (
                [where(mask, x, 0) for mask, x in zip(masks, node.operands, strict=True)]
                if ct.mask.shape
                else node.operands
            )
            return [Cotangent(where(m, share, 0), m) for m, share in zip(masks, shares(kept, ct.value), strict=True)]

        compute: Callable[[Node, Node], Node] = (self._input, self._weight, self._output)[own]
        rule = Rule(tangent, lambda node, cotangent: shares(node.operands, cotangent), masked_vjp=masked_shares)
        return Derived(compute(a, b), [a, b], rule)

    def _reached(self, mask: Node, result: Node, own: int, role: int, operand: Node) -> Node:
        """Where an operand leads to a part of the result that a `where` has selected. The rest must add exactly 0."""
        if not mask.shape:
            return mask
        mask = shapes.broadcast_to(mask, result.shape)
        if own == _WEIGHT:
            return shapes.reshape(gathered(mask, range(mask.ndim)), ())
        if role == _WEIGHT:
            by_channel = gathered(mask, [0, *range(3, mask.ndim)])
            groups, channels = result.shape[1:3]
            sides = (channels, 1) if own == _OUTPUT else (1, channels)
            return shapes.reshape(by_channel, (groups, *sides, *[1] * len(self.slides)))
        ones = shapes.constant(1, FLOAT32, (operand.shape[1], 1, 1, *[slide.taps for slide in self.slides]))
        reached: Node = self.third({own: cast(gathered(mask, [2]), FLOAT32), _WEIGHT: ones}) > 0
        return reached


def _is_channels_last(x: Node, w: Node) -> bool:
    """The weight's order decides where x has none, as with one channel."""
    for each in x, w:
        long = [axis for axis in range(2, each.ndim) if each.shape[axis] != 1]
        if long and each.shape[1] != 1:
            return lies_inside(each, 1, long[-1], input_buffers.get(()))
    return False


def _split(x: Node, axis: int, groups: int) -> Node:
    return shapes.reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _convolved(x: Node, w: Node, bias: Node | None, slides: Sequence[Slide], groups: int, role: int) -> Node:
    """x has the role of the input, or for a transposed convolution that of the output."""
    operands, is_single = [x, w] if bias is None else [x, w, bias], x.ndim < w.ndim
    dtype = context.promotion().common(operands)
    x, w = cast(shapes.reshape(x, (1, *x.shape)) if is_single else x, dtype), cast(w, dtype)
    convolution = _Convolution(slides, _is_channels_last(x, w))

    def of(x: Node, w: Node) -> Node:
        return convolution.third({role: _split(x, 1, groups), _WEIGHT: _split(w, 0, groups)})

    if dtype.is_complex:
        a, b, c, d = real(x), imag(x), real(w), imag(w)
        y = from_parts(of(a, c) - of(b, d), of(a, d) + of(b, c))
    else:
        y = of(x, w)
    y = shapes.reshape(y, (*y.shape[: 0 if is_single else 1], groups * y.shape[2], *y.shape[3:]))
    if bias is not None:
        bias = shapes.reshape(cast(bias, dtype), (*bias.shape, *[1] * len(slides)))
        y = y | bias if dtype is BOOL else y + bias
    return context.promotion().promoted(y, operands)


def _checked(op: str, x: Node, w: Node, bias: Node | None, groups: Any, is_transposed: bool) -> tuple[Shape, int]:
    """The extents of x along which the windows slide, and the number of groups."""
    x, w, groups = given(op, x), given(op, w), shapes.integer(op, "groups", groups)
    dims, sides = w.ndim - 2, "in, out // groups" if is_transposed else "out, in // groups"
    if not 1 <= dims <= _MOST_DIMS or 0 in w.shape[2:]:
        raise ValueError(f"{op}: w has shape {w.shape}, but it needs ({sides}, *kernel), with 1 to 3 sizes from 1 up")
    if x.ndim not in (dims + 1, dims + 2):
        raise ValueError(
            f"{op}: x has shape {x.shape}, but w of shape {w.shape} needs (batch, channels) or (channels,) "
            f"and then {dims} more"
        )
    if groups < 1 or w.shape[0] % groups:
        raise ValueError(
            f"{op}: groups is {groups}, but it must be from 1 up and divide axis 0 of w, of shape {w.shape}"
        )
    inputs, outputs = (w.shape[0], groups * w.shape[1])[:: 1 if is_transposed else -1]
    if x.shape[-dims - 1] != inputs:
        raise ValueError(
            f"{op}: x of shape {x.shape} has {x.shape[-dims - 1]} channels, but w of shape {w.shape} takes {inputs} "
            f"with groups={groups}; its axes are ({sides}, *kernel)"
        )
    if bias is not None and not shapes.are_equal(bias.shape, (outputs,)):
        raise ValueError(f"{op}: bias has shape {bias.shape}, but it needs ({outputs},), one for each output channel")
    return x.shape[-dims:], groups


def _widths(op: str, padding: Any, dims: int) -> list[tuple[int, int]]:
    """(before, after) for each axis."""
    if isinstance(padding, tuple | list) and len(padding) == dims:
        return [(ends[0], ends[1]) for ends in (per_axis(op, "padding", each, 2, 0) for each in padding)]
    return [(n, n) for n in per_axis(op, "padding", padding, dims, 0)]


def _named_widths(padding: str, reaches: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    if padding not in ("same", "valid"):
        raise ValueError(f"conv: padding is {padding!r}; give 'same', 'valid' or integers")
    if padding == "same" and any(stride != 1 for stride in strides):
        raise ValueError(f"conv: padding='same' needs a stride of 1, not {strides}; give (before, after) for each axis")
    return [((reach - 1) // 2, reach // 2) if padding == "same" else (0, 0) for reach in reaches]


@entry
def _conv(x: Node, w: Node, bias: Node | None, stride: Any, padding: Any, dilation: Any, groups: Any) -> Node:
    extents, groups = _checked("conv", x, w, bias, groups, False)
    strides = per_axis("conv", "stride", stride, len(extents), 1)
    dilations = per_axis("conv", "dilation", dilation, len(extents), 1)
    reaches = [(taps - 1) * step + 1 for taps, step in zip(w.shape[2:], dilations, strict=True)]
    is_named = isinstance(padding, str)
    widths = _named_widths(padding, reaches, strides) if is_named else _widths("conv", padding, len(extents))
    slides = []
    for axis, (before, after) in enumerate(widths):
        if (room := before + extents[axis] + after - reaches[axis]) < 0:
            raise ValueError(
                f"conv: the kernel spans {tuple(reaches)} with its dilation, which does not fit x of shape {x.shape} "
                f"with the padding {padding!r}"
            )
        count = room // strides[axis] + 1
        slides.append(Slide(extents[axis], count, w.shape[2 + axis], strides[axis], dilations[axis], before))
    return _convolved(x, w, bias, slides, groups, _INPUT)


@builtin(3)
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | Sequence[PerAxis] | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """PyTorch's convolution of x (batch, in, *sizes) with w (out, in // groups, *kernel), in 1 to 3 dimensions."""
    return _conv.call((stride, padding, dilation, groups), out, accumulate, x, w, bias)


@entry
def _conv_transpose(
    x: Node, w: Node, bias: Node | None, stride: Any, padding: Any, output_padding: Any, dilation: Any, groups: Any
) -> Node:
    op = "conv_transpose"
    counts, groups = _checked(op, x, w, bias, groups, True)
    strides, dilations = (
        per_axis(op, *option, len(counts), 1) for option in (("stride", stride), ("dilation", dilation))
    )
    extras, slides = per_axis(op, "output_padding", output_padding, len(counts), 0), []
    for axis, (before, after) in enumerate(_widths(op, padding, len(counts))):
        slide = Slide(0, counts[axis], w.shape[2 + axis], strides[axis], dilations[axis], before)
        if extras[axis] >= max(slide.stride, slide.dilation):
            raise ValueError(
                f"{op}: output_padding is {output_padding!r}, but it must be below the stride or the dilation"
            )
        slides.append(slide._replace(extent=slide.after - after + extras[axis]))
    if 0 in counts or any(slide.extent < 1 for slide in slides):
        raise ValueError(
            f"{op}: x of shape {x.shape} and w of shape {w.shape} leave nothing inside the padding {padding!r}"
        )
    return _convolved(x, w, bias, slides, groups, _OUTPUT)


@builtin(3)
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | Sequence[PerAxis] = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Array | None = None,
    accumulate: bool = False,
) -> Array:
    """The transpose of `conv`, as in PyTorch: x is (batch, in, *sizes) and w is (in, out // groups, *kernel)."""
    return _conv_transpose.call((stride, padding, output_padding, dilation, groups), out, accumulate, x, w, bias)
