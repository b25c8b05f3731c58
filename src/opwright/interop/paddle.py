"""Paddle tensors, and their autograd."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import paddle
from paddle.base.layer_helper_base import LayerHelperBase as _Helper

from opwright import dtypes
from opwright.backends.vendor.library import PaddleLibrary
from opwright.compiler.nest import Buffer
from opwright.interop.foreign import Backward, ForeignHost
from opwright.interop.numpy import NUMPY
from opwright.interop.vendor import VendorHost
from opwright.interop.viewed import ViewedHost
from opwright.ir import promotion
from opwright.ir.external import Destination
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


class _Paddle(ForeignHost):
    promotion, exchange, function_exchange = promotion.TORCH, _exchange, _function_exchange

    def __init__(self, place: Any, backend: str) -> None:
        self.place, self.name = place, f"{backend} (Paddle)"
        self.destination = Destination(backend, has_matmul=True, library="paddle")

    def adopt(self, op: str, thing: Any) -> Any:
        if self.owns(thing) and not (thing.is_dense() and (thing._is_initialized() or not thing.size)):
            raise TypeError(f"{op}: this tensor has no plain memory; pass a dense tensor that holds values")
        return super().adopt(op, thing)

    def describe(self, op: str, array: Any) -> Buffer:
        dtype = dtypes.parse(op, array.dtype)
        return Buffer(
            tuple(array.shape), dtype, tuple([step * dtype.itemsize for step in array.get_strides()]), "input"
        )

    def address(self, array: Any) -> tuple[object, int]:
        return None, array.data_ptr()

    def wrote(self, arrays: Sequence[Any], queue: Any) -> None:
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


class CpuPaddle(_Paddle, ViewedHost):
    def to_numpy(self, array: Any) -> Any:
        return self.viewer(self.describe("to_numpy", array).dtype)(array)


class VendorPaddle(_Paddle, VendorHost):
    """Any other place, such as an XPU, runs Paddle's own ops."""

    def __init__(self, place: Any, backend: str) -> None:
        super().__init__(place, backend)
        self.use(PaddleLibrary(paddle, place))

    def detached(self, array: Any) -> Any:
        return array.detach()

    def assign(self, out: Any, values: Any) -> None:
        if out.ndim:
            out[...] = values
        else:
            paddle.assign(values, out)

    def to_numpy(self, array: Any) -> Any:
        return CPU.to_numpy(array.detach().cpu())

    def from_numpy(self, array: Any) -> Any:
        return _exchange.wrapper(NUMPY.describe("to_device", array).dtype)(array).to(self.place)


CPU = CpuPaddle(paddle.CPUPlace(), "cpu")


@functools.cache
def _elsewhere(name: str) -> VendorPaddle:
    return VendorPaddle(paddle.device._convert_to_place(name), name.partition(":")[0])


def host_of(thing: Any) -> ForeignHost | None:
    if not isinstance(thing, paddle.Tensor):
        return None
    return CPU if thing.place.is_cpu_place() else _elsewhere(str(thing.place).removeprefix("Place(").removesuffix(")"))
