"""An ATen operator that our ops cannot express runs as PyTorch's own, between two of our kernels.

Fake tensors give the shapes of its results. Its derivative is one more such call, in which PyTorch's autograd goes back
through the operator.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree

from opwright import dtypes
from opwright.dtypes import DType
from opwright.frontend.operands import operand
from opwright.frontend.torch.dialect import TorchDialect, order_of, packed_strides, visiting
from opwright.frontend.torch.rules.random import new_key
from opwright.frontend.torch.sizes import each_size, shape_of, strides_of
from opwright.frontend.torch.tensor import TORCH_TYPES, leaves
from opwright.interop.torch import host_at
from opwright.ir.elementwise import cast
from opwright.ir.external import RegisteredKernel
from opwright.ir.kinds import Derived
from opwright.ir.kinds.derived import Closure, Rule
from opwright.ir.kinds.external import ExternalCall
from opwright.ir.node import Node, Shape, Tangents
from opwright.ir.traced import Variable
from opwright.symbolic.size import pinned

_Like = tuple[Shape, DType]


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor among an operator's arguments."""


@dataclass(frozen=True)
class _Operator:
    """A function from the tensors among its arguments to those among its results. A random one also takes a key."""

    operator: Any
    text: str  # of the arguments, which unlike them tells 1 from 1.0
    arguments: Mapping[str, Any] = field(compare=False, repr=False)
    is_random: bool

    @property
    def name(self) -> str:
        return str(self.operator.overloadpacket)

    def result(self, tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        arguments = pytree.tree_map_only(_Slot, lambda _: next(given), dict(self.arguments))
        if self.is_random and (key := next(given, None)) is not None:
            arguments["generator"] = torch.Generator(key.device).manual_seed(int(key.clone().view(torch.int64)))
        return self.operator(**arguments)

    def __call__(self, *tensors: Any) -> list[Any]:
        return [y for y in leaves([self.result(tensors)]) if y is not None]


@dataclass(frozen=True)
class _Gradients:
    """From another function's operands and some results' cotangents to the gradients of the `wanted` operands."""

    forward: _Operator | _Gradients
    results: tuple[int, ...]
    wanted: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"gradient of {self.forward.name}"

    def __call__(self, *tensors: Any) -> list[Any]:
        operands, cotangents = list(tensors[: -len(self.results)]), tensors[-len(self.results) :]
        is_nested = torch.is_grad_enabled()
        with torch.enable_grad():
            for position in self.wanted:
                x = operands[position]
                operands[position] = x if x.requires_grad else x.detach().requires_grad_()
            ys, variables = self.forward(*operands), [operands[position] for position in self.wanted]
            seeds = [(ys[i], ct) for i, ct in zip(self.results, cotangents, strict=True) if ys[i].requires_grad]
            if not seeds:
                return list(map(torch.zeros_like, variables))
            outputs, weights = zip(*seeds, strict=True)
            found = torch.autograd.grad(outputs, variables, weights, create_graph=is_nested, materialize_grads=True)
        return [gradient.to_dense() for gradient in found]


@contextlib.contextmanager
def _as_in_eager_mode(records: bool) -> Iterator[None]:
    """Autograd is within reach again. Autocast has already chosen the operands' types."""
    with torch.inference_mode(False), torch.set_grad_enabled(records), torch._C._DisableAutocast():
        yield


@dataclass(frozen=True)
class _Routine:
    """What a plan calls. On the CPU, it gets and gives NumPy's views of tensors."""

    function: _Operator | _Gradients
    likes: tuple[_Like, ...]

    def __call__(self, *arrays: Any) -> list[Any]:
        cpu, has_views = host_at(torch.device("cpu")).library, not any(map(torch.is_tensor, arrays))
        with _as_in_eager_mode(False):
            tensors = [cpu.from_numpy(np.require(x, None, ["A", "W"])) if has_views else x.detach() for x in arrays]
            taken = {x.untyped_storage().data_ptr() for x in tensors}
            results = [_in_new_memory(y, taken) for y in self.function(*tensors)]
        found = tuple([_like(y) for y in results])
        if found != self.likes:
            raise RuntimeError(f"{self.function.name}: it gave {found}, but its meta function promised {self.likes}")
        return list(map(cpu.to_numpy, results)) if has_views else results


def _in_new_memory(y: Any, taken: set[int]) -> Any:
    """Packed by rows, and apart from all that is `taken`."""
    y = y.resolve_conj().resolve_neg().contiguous()
    y = y.clone() if y.untyped_storage().data_ptr() in taken else y
    taken.add(y.untyped_storage().data_ptr())
    return y


def _like(tensor: Any) -> _Like:
    return tuple(tensor.shape), dtypes.parse("op", tensor.dtype)


class _Call(ExternalCall):
    """It has no effects, so equal calls are merged, and one whose results are not used is left out."""

    __slots__ = ()

    @property
    def is_checked(self) -> bool:
        return False

    def with_args(self, args: tuple[Node, ...]) -> _Call:
        return _Call(self.function, args, self.operands, self.likes, False)


def _results(
    function: _Operator | _Gradients, operands: Sequence[Node], likes: Sequence[_Like], active: Sequence[int] = ()
) -> list[Node]:
    """One call gives the gradients of the `active` operands. Any other has its own, as PyTorch may lack it."""
    kernel = RegisteredKernel(f"PyTorch's {function.name}", _Routine(function, tuple(likes)), False)
    others = [(i,) for i, x in enumerate(operands) if x.dtype.is_inexact and i not in active]
    groups = [tuple(active), *others] if active else others

    def shares(sources: Sequence[Node], cotangents: Tangents) -> Tangents:
        seeds = {i: cast(ct, likes[i][1]) for i, ct in enumerate(cotangents) if ct is not None}
        given, found = [*sources, *seeds.values()], dict[int, Node]()
        for wanted in groups:
            gradients, like_wanted = _Gradients(function, tuple(seeds), wanted), [_like_node(given[i]) for i in wanted]
            found.update(zip(wanted, _results(gradients, given, like_wanted), strict=True))
        return list(map(found.get, range(len(operands))))

    def alone(position: int, node: Derived, cotangent: Node) -> Tangents:
        return shares(node.operands, [*[None] * position, cotangent])

    # Some of PyTorch's derivatives are wrong unless they get all the cotangents at once, as they do in eager mode.
    values, derived = _Call(kernel, operands, len(operands), likes, False).results(), list[Derived | None]()
    has_several = sum(y.dtype.is_inexact for y in values) > 1
    for position, y in enumerate(values):
        vjp = functools.partial(alone, position)
        rule = (
            Closure(vjp=vjp, together=(derived, functools.partial(shares, operands))) if has_several else Rule(vjp=vjp)
        )
        derived.append(Derived(y, operands, rule) if y.dtype.is_inexact else None)
    return [y if ruled is None else ruled for y, ruled in zip(values, derived, strict=True)]


def _like_node(node: Node) -> _Like:
    return node.shape, node.dtype


def _is_function_of_values(operator: Any) -> bool:
    """Whether it gives new tensors, and does nothing else. Batch normalisation's schema hides that it writes."""
    schema = operator._schema
    if operator.namespace not in ("aten", "prims") or schema.is_mutable or not schema.returns:
        return False
    if any(each.name.startswith("running_") for each in schema.arguments) or "as_strided" in operator.__name__:
        return False
    return all("Tensor" in str(each.type) and not each.alias_info for each in schema.returns)


def _is_ordinary(tensor: Any, dialect: TorchDialect) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return bool(is_dense and tensor.dtype in TORCH_TYPES.values() and tensor.device == dialect.device)


def _on_fakes(function: _Operator, tensors: Sequence[Any], active: Sequence[int]) -> Any:
    """None if a shape depends on the data, or if PyTorch cannot tell."""
    layouts = [[each_size(pinned, sizes(x)) for sizes in (shape_of, strides_of)] for x in tensors]
    options = [{"dtype": x.dtype, "device": x.device, "requires_grad": i in active} for i, x in enumerate(tensors)]
    try:
        with _as_in_eager_mode(True), fake_tensor.FakeTensorMode():
            return function.result([torch.empty_strided(*a, **b) for a, b in zip(layouts, options, strict=True)])
    except (
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.UnsupportedOperatorException,
        NotImplementedError,
    ):
        return None


def call(dialect: TorchDialect, operator: Any, arguments: Mapping[str, Any]) -> Any:
    """The operator's traced results, or None if it cannot run in this way."""
    tensors = [x for x in leaves(arguments.values()) if torch.is_tensor(x)]
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if dialect.is_compiled or visiting.get() or not _is_function_of_values(operator):
        return None
    if (is_random and "generator" not in arguments) or not all(_is_ordinary(x, dialect) for x in tensors):
        return None
    fixed = {
        name: each_size(lambda x: _Slot() if torch.is_tensor(x) else pinned(x), value)
        for name, value in arguments.items()
        if name != "generator"
    }
    function, operands = _Operator(operator, repr(fixed), fixed, is_random), list(map(operand, tensors))
    active = [i for i, x in enumerate(operands) if dialect.records and dialect.is_active(x)]
    result = _on_fakes(function, tensors, active) if tensors else None
    fakes = [y for y in leaves([result]) if y is not None]
    if not fakes or not all(_is_ordinary(y, dialect) for y in fakes):
        return None
    operands += [new_key(arguments["generator"])] if is_random else []
    nodes = iter(_results(function, operands, list(map(_like, fakes)), active))

    def traced(fake: Any) -> Any:
        strides = packed_strides(fake.shape, None if fake.is_contiguous() else order_of(fake.stride()))
        return dialect.tensor(Variable(next(nodes)), strides, bool(active) and not fake.requires_grad)

    return pytree.tree_map_only(torch.Tensor, traced, result)
