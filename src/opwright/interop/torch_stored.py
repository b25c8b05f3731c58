"""Stored graphs in PyTorch's programs: how a call becomes one, and how one runs on tensors."""

from __future__ import annotations

import hashlib
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from opwright.backends import cache
from opwright.interop import torch_operators
from opwright.interop.host import CompilationUnit
from opwright.ir.nest import Buffer
from opwright.symbolic.size import example, unguarded, without_scope


def _format() -> Any:
    """It is written in terms of the ops, which lie above this package."""
    return importlib.import_module("opwright.stored")


def contents(tensor: Any) -> str:
    """A digest of its elements."""
    elements = tensor.cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
    return hashlib.sha256(elements.view(torch.uint8).numpy()).hexdigest()


def are_equal(a: Any, b: Any) -> bool:
    if is_fake(a) or is_fake(b):
        return a is b
    with _disable_current_modes():
        return (a.shape, a.dtype, contents(a)) == (b.shape, b.dtype, contents(b))


def spelled(is_saved: bool, unit: CompilationUnit) -> str:
    """For the sizes of the present call, and whatever its numbers are."""
    with unguarded() as scope:
        case = _format().Case(scope, unit.graph, range(len(unit.inputs)))
        return str(_format().store(unit.op, [case], unit.inputs, dict.fromkeys(unit.numbers, 0), is_saved).text)


def _in_order(tensor: Any, order: Sequence[int]) -> Any:
    """Our kernels have laid it out so already, but a library that has done the work may not have."""
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class StoredStep:
    """`constants` has the tensors that no call passes, by their positions among the graph's inputs."""

    def __init__(self, text: str, constants: Mapping[int, Any] = {}) -> None:
        self._program, self._constants = _format().Program(text), sorted(constants.items())

    def _inputs(self, tensors: Sequence[Any]) -> list[Any]:
        inputs = list(tensors)
        for position, constant in self._constants:
            inputs.insert(position, constant)
        return inputs

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        return list(map(_in_order, self._program(*self._inputs(tensors)), self._program.orders))

    def empty_results(self, tensors: Sequence[Any]) -> list[Any]:
        from opwright.interop.torch_sizes import SIZE_OPS  # It imports SymPy, which running a program does not need.

        return [
            torch.empty_permuted(y.shape, y.order, dtype=getattr(torch, y.dtype.name), device=tensors[0].device)
            for y in self._program.results([x.shape for x in self._inputs(tensors)], SIZE_OPS)
        ]


def _place_of(tensor: Any, buffer: Buffer, inputs: list[Any], buffers: list[Buffer]) -> int:
    """Of a tensor that one case has captured. It joins the inputs unless they have it already."""
    place = next((i for i, x in enumerate(inputs) if torch.is_tensor(x) and are_equal(x, tensor)), len(inputs))
    if place == len(inputs):
        inputs.append(tensor)
        buffers.append(buffer)
    return place


def record(scope: Any, unit: CompilationUnit, others: Sequence[Any], is_saved: bool, *given: Any) -> Any:
    """Adds a call to PyTorch's graph. Unless that `is_saved`, it names the stored graph by a digest.

    `others` has a scope and a unit for each further case.
    """
    inputs, buffers, stored = list(given), list(unit.inputs), _format()
    cases = [stored.Case(scope, unit.graph, range(len(inputs)))]
    for own_scope, own in others:
        operands = len(own.inputs) - len(own.captured)
        places = [_place_of(*pair, inputs, buffers) for pair in zip(own.captured, own.inputs[operands:], strict=True)]
        cases.append(stored.Case(own_scope, own.graph, [*range(operands), *places]))
    numbers = {position: inputs[position] for position in unit.numbers}
    text, positions, sizes = stored.store(unit.op, cases, buffers, numbers, is_saved)
    shapes = [*[buffers[position].shape for position in positions], *[(size, 0) for size in sizes]]
    # What could not be read must fail now, and not when the program runs.
    without_scope(stored.Program(text).validate, [list(map(example, shape)) for shape in shapes])
    tensors = [inputs[position] for position in positions]
    extents = [scope.given[size.serial] for size in sizes]
    extents += [] if extents or any(map(is_fake, tensors)) else [0]  # Some tensor must say where the results go.
    tensors += [torch.empty(extent, 0, device=unit.host.library.place) for extent in extents]
    with _disable_current_modes():
        constants = {position: x.detach().clone() for position, x in enumerate(tensors) if not is_fake(x)}
        digest = cache.digest(repr((text, [(position, contents(x)) for position, x in constants.items()])))
    if is_saved:  # PyTorch saves the constants itself.
        return torch_operators.graph([constants.get(position, x) for position, x in enumerate(tensors)], text)
    if digest not in torch_operators.steps:
        torch_operators.steps[digest] = StoredStep(text, constants)
    return torch_operators.step([*filter(is_fake, tensors)], unit.op, digest)
