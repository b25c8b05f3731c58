"""Inside torch.compile. Tensors have no values there, so each plan becomes one call of a generic library op."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch

from opwright import dynamo
from opwright.graph import trees
from opwright.graph.recording import Apply
from opwright.hosts import torch as eager
from opwright.hosts.foreign import result_of
from opwright.hosts.host import Plan, Work
from opwright.kernels.nest import Buffer

_steps: list[_Step] = []  # compiled code refers to them by position, for as long as it likes
# Of results, with ... for each tensor. torch.compile would guard the length of a list, which grows.
_forms = types.SimpleNamespace()
_form_positions: dict[tuple[trees.Structure, str], int] = {}
_is_unchanged: ContextVar[Callable[[], bool]] = ContextVar("is_unchanged", default=lambda: True)


class _Step:
    def __init__(self, work: Work, host: Any, numbers: dict[int, Any]) -> None:
        self.work, self.host, self.numbers, self.is_unchanged = work, host, numbers, _is_unchanged.get()

    @functools.cached_property
    def plan(self) -> Plan:
        plan: Plan = self.host.plan(replace(self.work, host=self.host))
        return plan

    def empty(self, buffer: Buffer) -> Any:
        return eager.empty(buffer, self.host.place)

    def as_planned(self, tensor: Any, buffer: Buffer) -> Any:
        """The compiler may have chosen other strides than it traced with."""
        found = self.host.describe(self.work.op, tensor)
        if (found.shape, found.dtype) != (buffer.shape, buffer.dtype):
            raise ValueError(
                f"{self.work.op}: it was compiled for {buffer.dtype}{buffer.shape}, but got {found.dtype}{found.shape}"
            )
        triples = zip(buffer.shape, found.strides or (), buffer.strides or (), strict=True)
        if not buffer.nbytes or all(n == 1 or a == b for n, a, b in triples):
            return tensor
        copy = self.empty(buffer)
        once = tuple(slice(None if stride else 1) for stride in buffer.strides or ())
        copy[once] = tensor[once]
        return copy


@torch.library.custom_op("opwright::run", mutates_args=())  # type: ignore[untyped-decorator]
def run(tensors: Sequence[torch.Tensor], step: int) -> list[torch.Tensor]:
    found, given = _steps[step], iter(tensors)
    if not found.is_unchanged():
        raise RuntimeError(
            f"{found.work.op}: a variable that it reads has changed since torch.compile; pass it as an argument"
        )
    operands = [
        found.numbers[b.position] if b.position in found.numbers else found.as_planned(next(given), b)
        for b in found.work.inputs
    ]
    return [*map(found.as_planned, found.plan((), None, False, *operands), found.work.job.arrays.values())]


@run.register_fake  # type: ignore[untyped-decorator]
def _(tensors: Sequence[Any], step: int) -> list[Any]:
    return [*map(_steps[step].empty, _steps[step].work.job.arrays.values())]


class CompiledTorch(eager.TorchHost):
    def __init__(self, device: Any) -> None:
        self._real = eager.host_at(device)
        super().__init__(device, self._real.destination.backend)

    def owns(self, thing: Any) -> bool:
        return isinstance(thing, torch.Tensor) and thing.device == self.place

    def adopt_out(self, op: str, out: Any) -> Any:
        raise TypeError(f"{op}: out= is not supported inside torch.compile; use out.copy_(result), which it fuses")

    def from_numpy(self, array: Any) -> Any:
        return torch.tensor(array, device=self.place)

    def plan(self, work: Work) -> Plan:
        return _CompiledPlan(work, self._real)


class _CompiledPlan:
    def __init__(self, work: Work, real: Any) -> None:
        self._work, self._real = work, real

    def __call__(self, static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        work, given = self._work, (*operands, *self._work.captured)
        whole = replace(work, form=Apply(None, work.recording.outputs), captured=())
        if any(buffer.counted for buffer in whole.job.arrays.values()):
            raise TypeError(f"{work.op}: the result's shape depends on the data; call it outside torch.compile")
        _steps.append(_Step(whole, self._real, {position: given[position] for position in work.numbers}))
        tensors = [tensor for position, tensor in enumerate(given) if position not in work.numbers]
        return result_of(work, run(tensors, len(_steps) - 1), operands)

    def explain(self, code: bool) -> str:
        return "backend: one library op in torch.compile's graph"


host_at = functools.cache(CompiledTorch)


def _concrete(leaf: Any) -> Any:
    """Asking for the value makes torch.compile guard it."""
    return int(leaf) if isinstance(leaf, torch.SymInt) else float(leaf) if isinstance(leaf, torch.SymFloat) else leaf


def _carried(result: Any) -> Any:
    """A graph carries only tensors and sequences of them. The length of an empty one says which form they take."""
    leaves, structure = trees.flatten(result)
    if structure is None and isinstance(result, torch.Tensor):
        return result
    others = [... if torch.is_tensor(leaf) else leaf for leaf in leaves]
    position = _form_positions.setdefault((structure, repr(others)), len(_form_positions))
    vars(_forms).setdefault(f"at_{position}", (structure, others))
    return torch.empty(position, 0), *filter(torch.is_tensor, leaves)


def call(key: int, *args: Any, **attributes: Any) -> Any:
    carried = _call(key, *args, **attributes)
    if isinstance(carried, torch.Tensor):
        return carried
    (structure, leaves), tensors = getattr(_forms, f"at_{len(carried[0])}"), iter(carried[1:])
    return trees.unflatten(structure, [next(tensors) if leaf is ... else leaf for leaf in leaves])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(key: int, *args: Any, **attributes: Any) -> Any:
    """torch.compile runs this only while it traces, and sees nothing of what the op reads besides its arguments."""
    function = dynamo.functions[key]
    entry = getattr(getattr(function, "opwright", None), "entry", None)
    captures = entry.refresh() if entry and entry.remembers else None
    if captures and not captures.is_fixed:
        raise TypeError(
            f"{function.__name__}: torch.compile cannot follow mutable objects that it reads; pass them as arguments"
        )
    token = _is_unchanged.set(captures.is_unchanged if captures else lambda: True)
    try:
        return _carried(function(*trees.mapped(_concrete, args), **trees.mapped(_concrete, attributes)))
    finally:
        _is_unchanged.reset(token)
