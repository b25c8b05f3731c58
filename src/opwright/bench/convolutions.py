"""A convolution with its bias and activation, on the layers of ResNet, MobileNet and ConvNeXt, in both memory orders.

torch.compile is left out, since it calls the convolution that eager mode does.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opwright.bench.case import Arithmetic, Case, Function, Random, new_seed, one_of
from opwright.bench.interfaces import OURS
from opwright.bench.throughput import centred


class Layer(NamedTuple):
    side: int
    channels: int
    filters: int
    window: int
    stride: int = 1
    groups: int = 1

    @property
    def padding(self) -> int:
        return 0 if self.window == self.stride else self.window // 2


def _depthwise(side: int, channels: int, window: int, stride: int = 1) -> Layer:
    return Layer(side, channels, channels, window, stride, channels)


_STAGES = ((56, 1), (28, 2), (14, 4), (7, 8))  # the side of the image, and the multiple of the first stage's channels
_BOTTLENECKS = ((112, 16), (56, 24), (28, 32), (14, 64), (14, 96), (7, 160))  # MobileNetV2's sides and channels
# The seed picks one layer from each list.
_NETWORKS = {
    "ResNet": [
        [Layer(224, 3, 64, 7, 2)],
        [Layer(side, 64 * n, 64 * n, 3) for side, n in _STAGES[:2]],
        [Layer(side, 64 * n, 64 * n, 3) for side, n in _STAGES[2:]],
        [Layer(side, 64 * n, 128 * n, 3, 2) for side, n in _STAGES[:3]],
        [Layer(side, 64 * n, 256 * n, 1) for side, n in _STAGES],
        [Layer(side, 256 * n, 64 * n, 1) for side, n in _STAGES],
    ],
    "MobileNet": [
        [Layer(224, 3, 32, 3, 2)],
        [_depthwise(side, 6 * n, 3) for side, n in _BOTTLENECKS[1:]],
        [_depthwise(side, 6 * n, 3, 2) for side, n in _BOTTLENECKS[:-1]],
        [Layer(side, n, 6 * n, 1) for side, n in _BOTTLENECKS],
        [Layer(side, 6 * n, n, 1) for side, n in _BOTTLENECKS[1:]],
    ],
    "ConvNeXt": [
        [Layer(224, 3, 96, 4, 4)],
        [_depthwise(side, 96 * n, 7) for side, n in _STAGES[:2]],
        [_depthwise(side, 96 * n, 7) for side, n in _STAGES[2:]],
        [Layer(side, 96 * n, 192 * n, 2, 2) for side, n in _STAGES[:3]],
        [Layer(side, 96 * n, 384 * n, 1) for side, n in _STAGES],
    ],
}
_ACTIVATIONS = {"ResNet": "relu", "MobileNet": "relu6", "ConvNeXt": "gelu"}


def _with_channels_last(layer: Function) -> Function:
    """The arrays stay as they are in memory, and `layer` sees views that have the channels second."""

    def call(x: Any, w: Any, bias: Any) -> Any:
        permute = type(x).transpose if isinstance(x, np.ndarray) else type(x).permute
        return permute(layer(permute(x, (0, 3, 1, 2)), permute(w, (0, 3, 1, 2)), bias), (0, 2, 3, 1))

    return call


def _ours(layer: Layer, activation: str, is_last: bool, ow: Any) -> Function:
    stride, padding, groups = layer.stride, layer.padding, layer.groups

    def call(x: Any, w: Any, bias: Any) -> Any:
        y = ow.conv(x, w, bias, stride=stride, padding=padding, groups=groups)
        return ow.clip(y, 0, 6) if activation == "relu6" else ow.relu(y) if activation == "relu" else ow.gelu(y)

    fused: Function = ow.op(call)
    return _with_channels_last(fused) if is_last else fused


def _torch(layer: Layer, activation: str, is_last: bool, torch: Any) -> Function:
    functional, options = torch.nn.functional, {} if activation == "gelu" else {"inplace": True}

    def call(x: Any, w: Any, bias: Any) -> Any:
        y = functional.conv2d(x, w, bias, layer.stride, layer.padding, 1, layer.groups)
        return getattr(functional, activation)(y, **options)

    return _with_channels_last(call) if is_last else call


def _jax(layer: Layer, activation: str, is_last: bool, jax: Any) -> Function:
    def call(x: Any, w: Any, bias: Any) -> Any:
        y = jax.lax.conv_general_dilated(
            x,
            w,
            (layer.stride, layer.stride),
            [(layer.padding, layer.padding)] * 2,
            dimension_numbers=("NHWC", "OHWI", "NHWC") if is_last else ("NCHW", "OIHW", "NCHW"),
            feature_group_count=layer.groups,
        )
        y += bias if is_last else bias[:, None, None]
        return jax.nn.gelu(y, approximate=False) if activation == "gelu" else getattr(jax.nn, activation)(y)

    return call


def case(network: str, layer: Layer, batch: int, is_last: bool, seed: int) -> Case:
    """`is_last` says whether the channels are last in memory, in the weight too."""
    side, channels, filters, window, stride, groups = layer
    terms, result_side = channels // groups * window**2, (side + 2 * layer.padding - window) // stride + 1

    def arguments() -> list[Any]:
        def images(count: int, depth: int, width: int, scale: float) -> Any:
            return centred(random, count, *((width, width, depth) if is_last else (depth, width, width)), scale=scale)

        random = np.random.default_rng(seed)
        x, w = images(batch, channels, side, 1), images(filters, channels // groups, window, terms**-0.5)
        return [x, w, centred(random, filters)]

    kind = f"{window} x {window}{' depthwise' if groups > 1 else ''}{f' by {stride}' if stride > 1 else ''}"
    spellings = {OURS: _ours, "torch": _torch, "jax": _jax}
    return Case(
        f"convolutions, channels {'last' if is_last else 'first'}",
        f"{network} {kind}, {batch} of {side} x {side}, {channels} to {filters}",
        arguments,
        {peer: functools.partial(spell, layer, _ACTIVATIONS[network], is_last) for peer, spell in spellings.items()},
        arithmetic=Arithmetic(2 * batch * filters * result_side**2 * terms),
    )


def cases(random: Random) -> Iterator[Case]:
    for network, kinds in _NETWORKS.items():
        for layers in kinds:
            layer, batch, seed = one_of(random, layers), one_of(random, [1, 2, 4, 8]), new_seed(random)
            yield from (case(network, layer, batch, is_last, seed) for is_last in (False, True))
