"""Paddle tensors, and their autograd."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import paddle
from paddle.base.layer_helper_base import LayerHelperBase as _Helper

from opwright import dtypes
from opwright.backends.device import Place
from opwright.backends.vendor.device import VendorDevice
from opwright.backends.vendor.operators import PaddleOperators
from opwright.interop.cpu import ExchangeCpu
from opwright.interop.foreign import ForeignHost, ForeignLibrary
from opwright.interop.library import Backward
from opwright.interop.numpy import NUMPY
from opwright.ir import promotion
from opwright.ir.nest import Buffer
from opwright.runtime.exchange import Exchange

_probed = functools.partial(
    Exchange,
    (paddle.Tensor, paddle.base.framework.EagerParamBase),
    [operator.attrgetter("stop_gradient")],
    [paddle.base.core._has_grad],  # `paddle.is_grad_enabled`, without a call to Python
)
_exchange = _probed()
# Generated code tells settings apart by identity, and Paddle's name for its default type may be a new string.
_FLOATING_NAMES = {dtype.name: dtype for dtype in dtypes.FLOATING}
_function_exchange = _probed(settings=[lambda: _FLOATING_NAMES[_Helper._LayerHelperBase__dtype]])


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


class _Recorded(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, forward: Callable[..., Any], backward: Backward, *operands: Any) -> Any:
        tensors = [operand for operand in operands if isinstance(operand, paddle.Tensor)]
        context.backward_of, context.versions = backward, [tensor.inplace_version for tensor in tensors]
        context.others = [... if isinstance(operand, paddle.Tensor) else operand for operand in operands]
        context.needs = [isinstance(o, paddle.Tensor) and not o.stop_gradient and _is_inexact(o) for o in operands]
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        results = forward(*operands)
        context.mark_non_differentiable(*[result for result in results if not _is_inexact(result)])
        return results

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        tensors = context.saved_tensor()
        pairs = zip(tensors, context.versions, strict=True)
        unchanged = (tensor if tensor.inplace_version == version else None for tensor, version in pairs)
        operands = [next(unchanged) if other is ... else other for other in context.others]
        found = zip(
            context.others, context.needs, context.backward_of(context.needs, operands, cotangents), strict=True
        )
        gradients = [(needed, gradient) for other, needed, gradient in found if other is ...]
        return tuple(
            paddle.zeros_like(tensor) if needed and gradient is None else gradient
            for tensor, (needed, gradient) in zip(tensors, gradients, strict=True)
        )


class PaddleTensors(ForeignLibrary):
    dialect, promotion, exchange, function_exchange = "paddle", promotion.TORCH, _exchange, _function_exchange

    def __init__(self, place: Any, kind: str) -> None:
        self.place, self.name, self._is_cpu = place, f"{kind} (Paddle)", kind == "cpu"

    def adopt(self, op: str, thing: Any) -> Any:
        if self.owns(thing) and not (thing.is_dense() and (thing._is_initialized() or not thing.size)):
            raise TypeError(f"{op}: this tensor has no plain memory; pass a dense tensor that holds values")
        return super().adopt(op, thing)

    def describe(self, op: str, array: Any) -> Buffer:
        dtype = dtypes.parse(op, array.dtype)
        return Buffer(
            tuple(array.shape), dtype, tuple([step * dtype.itemsize for step in array.get_strides()]), "input"
        )

    def address(self, array: Any) -> Place:
        return None, array.data_ptr()

    def to_numpy(self, array: Any) -> Any:
        viewer = _exchange.viewer(self.describe("to_numpy", array).dtype)
        return viewer(array if self._is_cpu else array.detach().cpu())

    def from_numpy(self, array: Any) -> Any:
        tensor = _exchange.wrapper(NUMPY.describe("to_device", array).dtype)(array)
        return tensor if self._is_cpu else tensor.to(self.place)

    def copy(self, array: Any) -> Any:
        return array.clone()

    def version(self, thing: Any) -> int | None:
        return thing.inplace_version if isinstance(thing, paddle.Tensor) else None

    def wrote(self, queue: Any, *arrays: Any) -> None:
        for array in arrays:
            array._bump_inplace_version()

    def settings(self) -> Hashable:
        return paddle.get_default_dtype(), paddle.is_grad_enabled()

    def needs_gradient(self, thing: Any) -> bool:
        return self.requires_gradient(thing) and paddle.is_grad_enabled()

    def requires_gradient(self, thing: Any) -> bool:
        return isinstance(thing, paddle.Tensor) and not thing.stop_gradient

    def with_autograd(self, forward: Callable[..., Any], backward: Backward, is_array: Sequence[bool], *_: Any) -> Any:
        """No results are kept, since Paddle cannot tell when it would be safe to release them."""

        def recorded(*operands: Any) -> Any:
            results = _Recorded.apply(forward, backward, *operands)
            return results if isinstance(results, tuple | list) else (results,)

        return recorded


class VendorPaddle(ForeignHost):
    """Any place but the CPU, such as an XPU, runs Paddle's own ops."""

    def __init__(self, place: Any, backend: str) -> None:
        tensors = PaddleTensors(place, backend)
        super().__init__(tensors, VendorDevice(tensors.name, backend, PaddleOperators(paddle, place)))


_on_cpu = PaddleTensors(paddle.CPUPlace(), "cpu")
CPU = ForeignHost(_on_cpu, ExchangeCpu(_exchange, _on_cpu.wrote))


@functools.cache
def _elsewhere(name: str) -> VendorPaddle:
    return VendorPaddle(paddle.device._convert_to_place(name), name.partition(":")[0])


def host_of(thing: Any) -> ForeignHost | None:
    if not isinstance(thing, paddle.Tensor):
        return None
    return CPU if thing.place.is_cpu_place() else _elsewhere(str(thing.place).removeprefix("Place(").removesuffix(")"))
