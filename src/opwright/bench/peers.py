"""How each library holds arrays, runs a function at its best, and differentiates it."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import opwright as ow
from opwright import dtypes

Function = Callable[..., Any]


class Peer:
    """NumPy, and the base of the others. `library` is what a case's function for this peer is given first."""

    name = module = distribution = "numpy"

    def __init__(self) -> None:
        self.library: Any = importlib.import_module(self.module)

    def array(self, values: Any) -> Any:
        return values

    def value(self, function: Function) -> Function:
        return function

    def with_gradient(self, function: Function, wanted: Sequence[int]) -> Function:
        """A function of the arguments and then a cotangent, which returns the value and the gradients."""
        raise NotImplementedError("it does not differentiate")


class SciPy(Peer):
    name, module, distribution = "scipy", "scipy.special", "scipy"


class Ours(Peer):
    name = module = distribution = "opwright"

    def with_gradient(self, function: Function, wanted: Sequence[int]) -> Function:
        vjp = ow.vjp

        def both(*args: Any) -> Any:
            result, pullback = vjp(function, *args[:-1])
            return result, pullback(args[-1])

        def in_one_call(*args: Any) -> Any:
            """As jax.jit is given it: the two passes fuse, and only the wanted gradients are computed."""
            result, pullback = ow.vjp(function, *args[:-1])
            gradients = pullback(args[-1])
            return result, *[gradients[position] for position in positions]

        positions = tuple(wanted)
        return ow.op(in_one_call) if hasattr(function, "__wrapped__") else both


class Torch(Peer):
    name = module = distribution = "torch"

    def array(self, values: Any) -> Any:
        if values.dtype.name == "bfloat16":
            return self.library.from_numpy(values.view(np.int16)).view(self.library.bfloat16).clone()
        return self.library.from_numpy(np.asarray(values)).clone()

    def with_gradient(self, function: Function, wanted: Sequence[int]) -> Function:
        grad = self.library.autograd.grad

        def both(*args: Any) -> Any:
            variables = [args[position].requires_grad_() for position in wanted]
            result = function(*args[:-1])
            return result, grad(result, variables, args[-1])

        return both


class CompiledTorch(Torch):
    """It takes part only in the cases that are spelled for it, which call torch.compile themselves."""

    name = "torch.compile"


class Numba(Peer):
    name = module = distribution = "numba"


class Jax(Peer):
    name = module = distribution = "jax"

    def __init__(self) -> None:
        super().__init__()
        self.library.config.update("jax_enable_x64", True)

    def array(self, values: Any) -> Any:
        return self.library.numpy.array(values)

    def value(self, function: Function) -> Function:
        compiled = self.library.jit(function)
        return lambda *args: compiled(*args).block_until_ready()

    def with_gradient(self, function: Function, wanted: Sequence[int]) -> Function:
        def both(*args: Any) -> Any:
            def of_wanted(*variables: Any) -> Any:
                given = dict(zip(wanted, variables, strict=True))
                return function(*[given.get(position, arg) for position, arg in enumerate(args[:-1])])

            result, pullback = self.library.vjp(of_wanted, *[args[position] for position in wanted])
            return result, *pullback(args[-1])

        compiled = self.library.jit(both)
        return lambda *args: compiled(*args)[-1].block_until_ready()


class Paddle(Peer):
    name, module, distribution = "paddle", "paddle", "paddlepaddle"

    def array(self, values: Any) -> Any:
        if values.dtype.name == "bfloat16":
            return self.library.to_tensor(values.astype(dtypes.FLOAT32.numpy)).astype("bfloat16")
        return self.library.to_tensor(values)

    def with_gradient(self, function: Function, wanted: Sequence[int]) -> Function:
        def both(*args: Any) -> Any:
            variables = [args[position] for position in wanted]
            for variable in variables:
                variable.stop_gradient = False
            result = function(*args[:-1])
            return result, self.library.grad(result, variables, args[-1])

        return both


PEERS = {peer.name: peer for peer in (Peer, SciPy, Torch, CompiledTorch, Jax, Paddle, Numba)}


def installed() -> list[str]:
    return [name for name, peer in PEERS.items() if importlib.util.find_spec(peer.module.partition(".")[0])]
