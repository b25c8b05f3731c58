"""How each library holds arrays, runs a function at its best, and differentiates it."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opwright import dtypes
from opwright.bench.case import Case, Function, View

Call: TypeAlias = Callable[[], Any]


def of_arrays(function: Function, attributes: tuple[Any, ...]) -> Function:
    return (lambda *arrays: function(*arrays, *attributes)) if attributes else function


class Peer:
    """NumPy, and the base of the others. With a gradient, the last argument is the cotangent."""

    name = module = distribution = "numpy"

    def __init__(self) -> None:
        self.library: Any = importlib.import_module(self.module)

    def array(self, values: Any) -> Any:
        return values

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return np.broadcast_to(array, shape)

    def viewed(self, base: Any, view: View) -> Any:
        part = base[view.key]
        return part if tuple(part.shape) == view.shape else self.broadcast(part, view.shape)

    def held(self, argument: Any) -> Any:
        if isinstance(argument, View):
            return self.viewed(self.array(argument.base), argument)
        return self.array(argument) if isinstance(argument, np.ndarray) else argument

    def function(self, case: Case) -> Function:
        return case.spellings[self.name](self.library)

    def value(self, case: Case, arguments: Sequence[Any]) -> Call:
        return functools.partial(self.function(case), *map(self.held, arguments), *case.attributes)

    def into_out(self, case: Case, arguments: Sequence[Any]) -> Call:
        """A function that takes no `out` allocates its result."""
        plain: Function = self.value(case, arguments)
        result = plain()
        call = functools.partial(plain, out=np.array(result) if isinstance(result, np.ndarray | np.generic) else result)
        try:
            call()
        except (TypeError, ValueError):
            return plain
        return call

    def with_gradient(self, case: Case, arguments: Sequence[Any]) -> Call:
        raise NotImplementedError("it does not differentiate")

    def gradient_alone(self, case: Case, arguments: Sequence[Any]) -> Call:
        raise NotImplementedError("it does not differentiate")


class SciPy(Peer):
    name, module, distribution = "scipy", "scipy.special", "scipy"


class Numba(Peer):
    name = module = distribution = "numba"


class _Taped(Peer):
    """A library whose arrays record how they were computed."""

    grad: Function

    def watch(self, array: Any) -> None:
        raise NotImplementedError

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.expand(shape)

    def _recorded(self, case: Case, arguments: Sequence[Any]) -> tuple[Call, list[Any], Any]:
        *arrays, cotangent = map(self.held, arguments)
        for position in case.gradient:
            self.watch(arrays[position])
        forward = functools.partial(self.function(case), *arrays, *case.attributes)
        return forward, [arrays[position] for position in case.gradient], cotangent

    def with_gradient(self, case: Case, arguments: Sequence[Any]) -> Call:
        (forward, variables, cotangent), grad = self._recorded(case, arguments), self.grad
        return lambda: (result := forward(), *grad(result, variables, cotangent))

    def gradient_alone(self, case: Case, arguments: Sequence[Any]) -> Call:
        forward, variables, cotangent = self._recorded(case, arguments)
        return functools.partial(self.grad, forward(), variables, cotangent, retain_graph=True)


class Torch(_Taped):
    name = module = distribution = "torch"

    def __init__(self) -> None:
        super().__init__()
        self.grad = self.library.autograd.grad

    def array(self, values: Any) -> Any:
        if values.dtype.name == "bfloat16":
            return self.library.from_numpy(values.view(np.int16)).view(self.library.bfloat16).clone()
        return self.library.from_numpy(values).clone()

    def watch(self, array: Any) -> None:
        array.requires_grad_()


class CompiledTorch(Torch):
    """It takes part only in the cases that are spelled for it, which call torch.compile themselves."""

    name = "torch.compile"


class Paddle(_Taped):
    name, module, distribution = "paddle", "paddle", "paddlepaddle"

    def __init__(self) -> None:
        super().__init__()
        self.grad = self.library.grad

    def array(self, values: Any) -> Any:
        if values.dtype.name == "bfloat16":
            return self.library.to_tensor(values.astype(dtypes.FLOAT32.numpy)).astype("bfloat16")
        return self.library.to_tensor(np.asarray(values, order="C"))

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        raise NotImplementedError("it has no such view")

    def into_out(self, case: Case, arguments: Sequence[Any]) -> Call:
        return self.value(case, arguments)

    def watch(self, array: Any) -> None:
        array.stop_gradient = False


class Jax(Peer):
    """It has no views, so it takes them inside the compiled function, where they fuse."""

    name = module = distribution = "jax"

    def __init__(self) -> None:
        super().__init__()
        self.library.config.update("jax_enable_x64", True)

    def array(self, values: Any) -> Any:
        return self.library.numpy.array(values)

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        return self.library.numpy.broadcast_to(array, shape)

    def _compiled(self, function: Function, arguments: Sequence[Any]) -> Call:
        """`function` gives a tuple of arrays, which all become ready together."""

        def on_bases(*bases: Any) -> Any:
            pairs = zip(bases, arguments, strict=True)
            return function(*[self.viewed(base, view) if isinstance(view, View) else base for base, view in pairs])

        bases = [self.held(argument.base if isinstance(argument, View) else argument) for argument in arguments]
        compiled = functools.partial(self.library.jit(on_bases), *bases)
        return lambda: compiled()[0].block_until_ready()

    def value(self, case: Case, arguments: Sequence[Any]) -> Call:
        function, leaves = self.function(case), self.library.tree.leaves
        return self._compiled(lambda *arrays: tuple(leaves(function(*arrays, *case.attributes))), arguments)

    into_out = value

    def _both(self, case: Case, *args: Any) -> tuple[Any, ...]:
        def of_wanted(*variables: Any) -> Any:
            given = dict(zip(case.gradient, variables, strict=True))
            return self.function(case)(*[given.get(i, arg) for i, arg in enumerate(args[:-1])], *case.attributes)

        result, pullback = self.library.vjp(of_wanted, *[args[position] for position in case.gradient])
        return result, *pullback(args[-1])

    def with_gradient(self, case: Case, arguments: Sequence[Any]) -> Call:
        return self._compiled(functools.partial(self._both, case), arguments)

    def gradient_alone(self, case: Case, arguments: Sequence[Any]) -> Call:
        return self._compiled(lambda *args: self._both(case, *args)[1:], arguments)


PEERS = {peer.name: peer for peer in (Peer, SciPy, Torch, CompiledTorch, Jax, Paddle, Numba)}


def installed() -> list[str]:
    return [name for name, peer in PEERS.items() if importlib.util.find_spec(peer.module.partition(".")[0])]
