"""The ways in which users call our ops, and what the peers do that is the same work."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import opwright as ow
from opwright.bench.case import Case, Function
from opwright.bench.peers import Call, Peer, Torch, of_arrays
from opwright.ops.define import ELEMENTWISE
from opwright.ops.reduction import REDUCTIONS

OURS = "opwright"


class _OnArrays(Peer):
    name = module = distribution = OURS

    def with_gradient(self, case: Case, arguments: Sequence[Any]) -> Call:
        *arrays, cotangent = map(self.held, arguments)
        forward = functools.partial(ow.vjp, self.function(case), *arrays, *case.attributes)

        def both() -> Any:
            result, pullback = forward()
            return result, pullback(cotangent)

        return both


class _OnTensors(Torch):
    def function(self, case: Case) -> Function:
        return case.spellings[OURS](ow)


class _Fused(_OnArrays):
    def value(self, case: Case, arguments: Sequence[Any]) -> Call:
        return functools.partial(ow.op(of_arrays(self.function(case), case.attributes)), *map(self.held, arguments))

    def with_gradient(self, case: Case, arguments: Sequence[Any]) -> Call:
        """As jax.jit is given it: the two passes fuse, and only the wanted gradients are computed."""
        function, wanted = of_arrays(self.function(case), case.attributes), case.gradient

        @ow.op
        def both(*args: Any) -> Any:
            result, pullback = ow.vjp(function, *args[:-1])
            gradients = pullback(args[-1])
            return result, *[gradients[position] for position in wanted]

        return functools.partial(both, *map(self.held, arguments))


class _ByGrad(_OnArrays):
    def with_gradient(self, case: Case, arguments: Sequence[Any]) -> Call:
        loss = ow.op(of_arrays(self.function(case), case.attributes))
        return functools.partial(ow.value_and_grad(loss, case.gradient), *map(self.held, arguments[:-1]))


class _ByName(_OnArrays):
    def value(self, case: Case, arguments: Sequence[Any]) -> Call:
        return functools.partial(ow.kernel(self.function(case).__name__), *map(self.held, arguments), *case.attributes)

    def gradient_alone(self, case: Case, arguments: Sequence[Any]) -> Call:
        name, (*arrays, cotangent) = self.function(case).__name__, map(self.held, arguments)
        result = super().value(case, arguments[:-1])()
        if name in ELEMENTWISE and ELEMENTWISE[name].takes_result:
            arrays = [result]
        arrays = arrays[1:] if name == "scatter_nd_add" else [*arrays, result] if name in REDUCTIONS else arrays
        return functools.partial(ow.kernel(f"{name}_grad"), *arrays, cotangent, *case.attributes)


_OURS = {
    "NumPy": _OnArrays,
    "out=": _OnArrays,
    "PyTorch": _OnTensors,
    "@ow.op": _Fused,
    "ow.grad": _ByGrad,
    "by name": _ByName,
}


def ours(case: Case) -> Peer:
    return _OURS[case.interface]()


def _from_tensors(peer: Peer, case: Case, arguments: Sequence[Any]) -> Call:
    """NumPy and SciPy take a tensor's memory without a copy, but not for nothing."""
    function, torch, given = peer.function(case), importlib.import_module("torch"), [*map(Torch().held, arguments)]

    def call() -> Any:
        result = function(*[x.numpy() if isinstance(x, torch.Tensor) else x for x in given], *case.attributes)
        return tuple(map(torch.from_numpy, result)) if type(result) is tuple else torch.from_numpy(np.asarray(result))

    return call


def call_for(peer: Peer, case: Case, arguments: Sequence[Any]) -> Call:
    """With a gradient, the last argument is the cotangent."""
    if case.gradient and case.interface == "PyTorch" and not isinstance(peer, Torch):
        raise NotImplementedError("it is no part of PyTorch's autograd")
    if case.gradient:
        return (peer.gradient_alone if case.interface == "by name" else peer.with_gradient)(case, arguments)
    if case.interface == "PyTorch" and peer.name in ("numpy", "scipy"):
        return _from_tensors(peer, case, arguments)
    return (peer.into_out if case.interface == "out=" else peer.value)(case, arguments)
