"""PyTorch tensors, and their autograd."""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor, is_legacy_batchedtensor, unwrap_if_dead
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from opwright import dtypes
from opwright.backends.device import Place
from opwright.backends.vendor.device import VendorDevice
from opwright.backends.vendor.operators import TorchOperators
from opwright.interop import torch_autograd
from opwright.interop.cpu import ExchangeCpu
from opwright.interop.foreign import ForeignHost, ForeignLibrary
from opwright.interop.library import Backward, Transforms
from opwright.ir import promotion
from opwright.ir.nest import Buffer
from opwright.runtime.exchange import Exchange

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TYPES = {dtype: getattr(torch, dtype.name) for dtype in dtypes.WITH_COMPLEX}
_OURS = {theirs: dtype for dtype, theirs in _TYPES.items()}
_copies: dict[int, Any] = {}  # by identity; see `_resolved`
_is_outside_forward_mode = functools.partial(vars(forward_ad).get, "_current_level")  # it is then -1, and inside 0


_probed = functools.partial(
    Exchange,
    _PLAIN,
    [operator.attrgetter("requires_grad"), torch.Tensor.is_neg],
    [_is_outside_forward_mode, torch._C._is_tracing, torch._C._len_torch_dispatch_stack],
    [torch.Tensor.is_conj, torch.Tensor.is_inference],
    [torch.is_grad_enabled, torch.is_inference_mode_enabled],
)
_exchange = _probed()
_function_exchange = _probed([torch.get_default_dtype, torch._C._is_any_autocast_enabled])
if sys.platform == "linux" and torch.backends.openmp.is_available():
    _exchange.borrow_threads(torch._C.__file__)


def empty(buffer: Buffer, device: torch.device) -> Any:
    strides = [stride // buffer.dtype.itemsize for stride in buffer.strides or ()]
    return torch.empty_strided(buffer.shape, strides, dtype=_TYPES[buffer.dtype], device=device)


def _resolved(copy: Any) -> Any:
    """Notes a copy that takes the place of a lazy tensor in a call."""
    _copies[id(copy)] = weakref.finalize(copy, _copies.pop, id(copy))
    return copy


def _require_callers(written: Sequence[Any]) -> None:
    if any(id(tensor) in _copies for tensor in written):
        raise ValueError("an op cannot write to a lazily negated or conjugated view; pass a .clone() of it")


class TorchTensors(ForeignLibrary):
    dialect, promotion = "torch", promotion.TORCH
    exchange: Exchange | None = _exchange
    function_exchange: Exchange | None = _function_exchange
    keeps_residuals = True

    def __init__(self, place: torch.device) -> None:
        self.place, self.name = place, f"{place} (PyTorch)"

    def adopt(self, op: str, thing: Any) -> Any:
        if not self.owns(thing):
            return super().adopt(op, thing)
        thing = unwrap_if_dead(thing)  # the pullback of torch.func.vjp runs after its transform has ended
        if thing.layout is not torch.strided or thing.is_nested or (thing._python_dispatch and not is_fake(thing)):
            raise TypeError(f"{op}: this {type(thing).__name__} has no plain memory; pass a dense, ordinary tensor")
        if is_legacy_batchedtensor(thing):
            raise TypeError(
                f"{op}: vectorize=True and is_grads_batched=True use PyTorch's old vmap, which has no place for our "
                "rules; use torch.func.jacrev, torch.func.jacfwd or torch.vmap"
            )
        if _is_traced_by_example(thing):
            raise TypeError(f"{op}: torch.jit.trace or make_fx would keep this result as a constant; use torch.compile")
        if thing._is_zerotensor():  # autograd makes these, and they have no memory
            return _resolved(thing.clone())
        if self.place.type in ("cpu", "cuda") and _is_freed(thing):
            raise ValueError(f"{op}: the tensor's storage has been freed; gather or allocate it first")
        return _resolved(thing.resolve_neg().resolve_conj()) if thing.is_neg() or thing.is_conj() else thing

    def adopt_out(self, op: str, out: Any) -> Any:
        if super().adopt_out(op, out) is not out:
            raise ValueError(f"{op}: out is a lazily negated or conjugated view; pass out.resolve_neg().resolve_conj()")
        if is_functorch_wrapped_tensor(out):
            raise ValueError(f"{op}: torch.func's transforms cannot record a write to out; use out.copy_(result)")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(f"{op}: out was made in inference mode and cannot be written outside it; clone it")
        return out

    def describe(self, op: str, array: Any) -> Buffer:
        dtype = _OURS.get(array.dtype) or dtypes.parse(op, array.dtype)
        return Buffer(
            tuple(map(int, array.shape)), dtype, tuple([int(n) * dtype.itemsize for n in array.stride()]), "input"
        )

    def unwrapped(self, array: Any) -> Any:
        while is_functorch_wrapped_tensor(array):
            array = get_unwrapped(array)
        return array

    def address(self, array: Any) -> Place:
        return None, array.data_ptr()

    def empty(self, buffer: Buffer, queue: Any) -> Any:
        return empty(buffer, self.place)

    def queue(self, *arrays: Any) -> Any:
        """CUDA's current stream."""
        return torch._C._cuda_getCurrentRawStream(self.place.index)  # the public way builds an object for each call

    def to_numpy(self, array: Any) -> Any:
        if array.dtype is torch.bfloat16:
            return array.view(torch.int16).numpy(force=True).view(dtypes.BFLOAT16.numpy)
        return array.numpy(force=True)

    def from_numpy(self, array: Any) -> Any:
        if array.dtype.kind == "V":
            return torch.from_numpy(array.view("int16")).view(torch.bfloat16).to(self.place)
        return torch.from_numpy(array).to(self.place)

    def copy(self, array: Any) -> Any:
        return array.clone()

    def version(self, thing: Any) -> int | None:
        try:
            return thing._version if isinstance(thing, torch.Tensor) else None
        except RuntimeError:  # PyTorch counts no writes to a tensor that was made in inference mode
            return None

    def wrote(self, queue: Any, *arrays: Any) -> None:
        torch._C._increment_version(arrays)  # the public wrapper takes as long again
        if _copies:
            _require_callers(arrays)

    def synchronize(self) -> None:
        torch.get_device_module(self.place).synchronize(self.place)

    def needs_gradient(self, thing: Any) -> bool:
        return isinstance(thing, torch.Tensor) and _is_watched(thing)

    def requires_gradient(self, thing: Any) -> bool:
        if not isinstance(thing, torch.Tensor):
            return False
        # A plan's key does not say which tensors have tangents.
        return bool(thing.requires_grad or (forward_ad._current_level >= 0 and _is_inexact(thing)))

    def settings(self) -> Hashable:
        # Under a transform every tensor is watched, so nothing else shows whether gradients are on.
        level = forward_ad._current_level
        transform = (level, torch.is_grad_enabled()) if level >= 0 or torch_autograd.is_transformed() else None
        return torch.get_default_dtype(), torch._C._is_any_autocast_enabled(), transform

    def recorded_copy(self, op: str, array: Any) -> Any:
        return array.new_empty_strided(array.shape, array.stride()).copy_(array)

    def recorded_write(self, op: str, array: Any, values: Any, passes_gradient: bool) -> None:
        _require_callers([array])
        with torch.set_grad_enabled(passes_gradient and torch.is_grad_enabled()):
            array.copy_(values)

    def with_autograd(
        self,
        forward: Callable[..., Any],
        backward: Backward,
        is_array: Sequence[bool],
        spares: Sequence[int],
        until: Sequence[int],
        residuals: int,
        transforms: Transforms,
    ) -> Any:
        return torch_autograd.with_autograd(forward, backward, is_array, spares, until, residuals, transforms)


def _is_traced_by_example(tensor: Any) -> bool:
    proxies = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return bool(torch._C._is_tracing() or (proxies and not is_fake(tensor)))


def _is_freed(tensor: Any) -> bool:
    is_real = not (is_fake(tensor) or is_functorch_wrapped_tensor(tensor))
    return bool(is_real and tensor.numel() and not tensor.untyped_storage().nbytes())


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _is_watched(tensor: Any) -> bool:
    """Forward mode and `vmap` also find our rules by way of autograd."""
    wanted = tensor.requires_grad and torch.is_grad_enabled()
    return bool(wanted or forward_ad._current_level >= 0 or is_functorch_wrapped_tensor(tensor))


class VendorTorch(ForeignHost):
    """A device that PyTorch drives, such as an NPU by way of torch_npu."""

    def __init__(self, place: torch.device, backend: str) -> None:
        tensors = TorchTensors(place)
        super().__init__(tensors, VendorDevice(tensors.name, backend, TorchOperators(torch, place)))


@functools.cache
def host_at(place: torch.device) -> ForeignHost:
    if place.type == "meta":
        raise TypeError("a tensor on the meta device has no values; move it to a real device")
    tensors = TorchTensors(place)
    if place.type == "cpu":
        return ForeignHost(tensors, ExchangeCpu(_exchange, tensors.wrote))
    if place.type == "cuda" and torch.version.cuda:  # AMD's GPUs have the same name
        from opwright.backends.gpu import cuda, device

        return ForeignHost(tensors, device.Gpu(cuda.driver_at(place.index), tensors))
    return VendorTorch(place, place.type)


def is_plain(kind: type) -> bool:
    """Whether PyTorch's functions treat the type as an ordinary tensor."""
    handler = inspect.getattr_static(kind, "__torch_function__")
    return any(handler is inspect.getattr_static(plain, "__torch_function__") for plain in _PLAIN)


def host_of(thing: Any) -> ForeignHost | None:
    if not isinstance(thing, torch.Tensor):
        return None
    # While a compiler traces, a real tensor is a constant that goes with its fake ones.
    is_compiled = is_fake(thing) or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    find = importlib.import_module("opwright.interop.compiled").host_at if is_compiled else host_at
    return find(thing.device)
