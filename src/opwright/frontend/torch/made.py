"""The real tensors that traced code makes, such as `torch.zeros(n)`.

They stay real for as long as they can, so that Python may look at their values. When one gets a traced value, it and
all its views turn into traced tensors, under every name that they have.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from opwright import dtypes
from opwright.dispatch.concrete import SMALL_BYTES
from opwright.dtypes import INT64, DType
from opwright.frontend.torch.tensor import TORCH_TYPES, TracedTensor, leaves, plainly, without_autograd
from opwright.ir import shapes
from opwright.ir.elementwise import cast
from opwright.ir.node import Node
from opwright.ir.refusals import refuse
from opwright.ir.sizes import SMALL
from opwright.ir.traced import Variable, next_serial
from opwright.ops.masked import are_same_mask as are_computed_alike

if TYPE_CHECKING:
    from opwright.frontend.torch.dialect import TorchDialect

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXACT = 1 << 24  # every type but the half ones holds the integers up to this, if it is wide enough at all


class _View(NamedTuple):
    """The call that made a view."""

    source: _View | None  # None is the tensor that the memory was made for
    operator: Any
    args: Sequence[Any]  # after the source
    options: Mapping[str, Any]
    position: int  # among the call's results


@dataclass(eq=False)
class _Memory:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    formula: Node | None  # of what it first held, if that was a fill or a range
    serial: int = field(default_factory=next_serial)
    tensors: dict[int, tuple[weakref.ref[Any], _View | None]] = field(default_factory=dict)  # by identity, oldest first
    captured: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # for a tensor: itself, and the plan's alias
    root: Variable | None = None  # once a traced view of it exists
    storage: Any = None  # kept alive along with the root

    def formula_for(self, tensor: Any) -> Node | None:
        """Of what it holds now. The first node is preferred, since a trace with symbolic sizes makes it as early."""
        if self.formula is None or (now := _formula(tensor.as_strided(self.shape, self.strides, 0))) is None:
            return None
        return self.formula if are_computed_alike(self.formula, now) else now


def storage_of(tensor: Any) -> Any:
    """A number that names it while it lives, or False for a tensor that has none."""
    return torch._C._has_storage(tensor) and tensor.untyped_storage()._cdata


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def counting(start: int, step: int, length: int, dtype: DType) -> Node:
    numbers = shapes.iota((length,), 0)
    numbers = numbers if step == 1 else numbers * shapes.constant(step, INT64)
    return cast(numbers if start == 0 else numbers + shapes.constant(start, INT64), dtype)


def _formula(whole: Any) -> Node | None:
    """A node that needs no memory, for a fill or a range. The values decide, since PyTorch does not see every write."""
    dtype = dtypes.parse("op", whole.dtype)
    if whole.numel() <= SMALL or dtype.is_complex:
        return None
    flat = whole.as_strided((whole.numel(),), (1,), 0)
    first, second = flat[:2].tolist()
    if (bits := flat.view(_BITS[dtype.itemsize]))[0] == bits[1]:
        return shapes.constant(first, dtype, tuple(whole.shape)) if bits.min() == bits.max() else None
    if whole.ndim > 1 or dtype.itemsize < 4 or not all(abs(n) < _EXACT and n % 1 == 0 for n in (first, second)):
        return None
    start, step = int(first), int(second - first)
    expected = (torch.arange(len(flat), device=flat.device) * step + start).to(flat.dtype)
    return counting(start, step, len(flat), dtype) if torch.equal(expected.view(bits.dtype), bits) else None


class MadeTensors:
    def __init__(self, dialect: TorchDialect, capture: Callable[[Any], Node]) -> None:
        """`capture` makes an array one more input of the plan."""
        self._dialect, self._capture = dialect, capture
        self._memories: dict[int, _Memory] = {}  # by storage
        self._by_root: dict[Variable, _Memory] = {}

    def add(self, tensor: Any, is_regular: bool) -> None:
        is_plain = type(tensor) is torch.Tensor and tensor.dtype in TORCH_TYPES.values() and storage_of(tensor)
        if is_plain and tensor.device == self._dialect.device and tensor.untyped_storage().nbytes() == tensor.nbytes:
            with unseen():
                formula = _formula(tensor) if is_regular else None
            memory = self._memories[storage_of(tensor)] = _Memory(tuple(tensor.shape), tensor.stride(), formula)
            memory.tensors[id(tensor)] = weakref.ref(tensor), None

    def add_views(self, operator: Any, args: Sequence[Any], options: Mapping[str, Any], result: Any) -> None:
        if memory := self._memory_of(args[0]):
            source = memory.tensors[id(args[0])][1]
            for position, view in enumerate(leaves([result])):
                if view.dtype is args[0].dtype:
                    memory.tensors.pop(id(view), None)  # that of a tensor which has gone
                    memory.tensors[id(view)] = weakref.ref(view), _View(source, operator, args[1:], options, position)

    def _memory_of(self, thing: Any) -> _Memory | None:
        """None too if NumPy has been given it, after which its storage is not resizable."""
        if type(thing) is not torch.Tensor or not self._memories:
            return None
        with unseen():
            memory = self._memories.get(storage_of(thing))
            is_known = memory and id(thing) in memory.tensors and memory.tensors[id(thing)][0]() is thing
            return memory if is_known and thing.untyped_storage().resizable() and not thing.requires_grad else None

    def has(self, thing: Any) -> bool:
        return self._memory_of(thing) is not None

    @contextlib.contextmanager
    def changing(self, tensors: Sequence[Any]) -> Iterator[None]:
        """Around an operator that writes to real tensors."""
        found = [(x, memory) for x in tensors if (memory := self._memories.get(storage_of(x)))]
        layouts = [(storage_of(x), x.shape, x.stride(), x.storage_offset()) for x, _ in found]
        for _, memory in found:
            self._give_copies(memory)
        yield
        for (x, memory), before in zip(found, layouts, strict=True):
            if before != (storage_of(x), x.shape, x.stride(), x.storage_offset()):
                memory.tensors.pop(id(x), None)  # it is no longer the view that it was made as
            if memory.root:
                memory.root.replace(self._contents(memory, x))

    @staticmethod
    def _give_copies(memory: _Memory) -> None:
        """The plan must see the values that its tensors had when they were used."""
        with unseen():
            for _, alias in memory.captured.values():
                layout = alias.storage_offset(), alias.shape, alias.stride()
                alias.data = alias.new_empty(0).set_(alias.untyped_storage().clone(), *layout)
        memory.captured.clear()

    def _captured(self, memory: _Memory, tensor: Any) -> Node:
        """A small tensor is copied when it is captured, and a large one only if it changes afterwards."""
        with unseen():
            if tensor.nbytes > SMALL_BYTES or tensor.is_inference():
                tensor = memory.captured.setdefault(id(tensor), (tensor, tensor.data))[1]
        return self._capture(tensor)

    def _contents(self, memory: _Memory, tensor: Any) -> Node:
        """Of all the memory that a tensor is in."""
        with unseen():
            whole = tensor.data.as_strided(memory.shape, memory.strides, 0)
            formula = memory.formula_for(whole)
            return +self._capture(whole.clone()) if formula is None else formula

    def capture(self, thing: Any) -> Node:
        if not (memory := self._memory_of(thing)):
            return self._capture(thing)
        with unseen():
            formula = memory.formula_for(thing)
        if formula is None:
            return self._captured(memory, thing)
        return self._twin(memory, Variable(formula), memory.tensors[id(thing)][1]).node

    def _twin(self, memory: _Memory, root: Variable, view: _View | None) -> TracedTensor:
        """A traced tensor that is the same view of `root`."""
        dialect, calls = self._dialect, list[_View]()
        while view:
            calls, view = [view, *calls], view.source
        with dialect.recording(True), plainly(), without_autograd():
            twin = dialect.tensor(root, memory.strides)
            for _, operator, args, options, position in calls:
                twin = [*leaves([operator(twin, *args, **options)])][position]
        twin.is_unrecorded = not dialect.records
        return twin

    def _root(self, memory: _Memory, tensor: Any) -> Variable:
        if memory.root is None:
            memory.root, memory.storage = Variable(self._contents(memory, tensor)), tensor.untyped_storage()
            memory.root.serial, self._by_root[memory.root] = memory.serial, memory
        return memory.root

    def viewed(self, tensor: Any) -> Any:
        """What a traced view of a tensor must be taken from, to follow the writes to it."""
        memory = self._memory_of(tensor)
        return self._twin(memory, self._root(memory, tensor), memory.tensors[id(tensor)][1]) if memory else tensor

    def take_over(self, target: Any) -> bool:
        """Before a traced value is written to `target`. False if it is a real tensor that cannot become traced."""
        if type(target) is not TracedTensor:
            memory = self._memory_of(target)
            return memory is not None and self._swap(memory)
        if (memory := self._by_root.get(target.variable.root)) and not self._swap(memory):
            refuse("Writing a traced value into a concrete tensor", "write into a .clone() of it")
        return True

    def _swap(self, memory: _Memory) -> bool:
        self._give_copies(memory)
        live = [(tensor, view) for reference, view in memory.tensors.values() if (tensor := reference()) is not None]
        with unseen():
            if live and not _hold_alone([tensor for tensor, _ in live]):
                return False
            root = self._root(memory, live[0][0]) if live else memory.root
        assert root is not None
        del self._by_root[root], self._memories[memory.storage._cdata]
        memory.tensors.clear()
        for tensor, view in reversed(live):  # a view holds on to its base until it has been swapped
            torch.utils.swap_tensors(tensor, self._twin(memory, root, view))
            self._dialect.tensors[tensor.serial] = tensor
        return True


def _hold_alone(tensors: Sequence[Any]) -> bool:
    """Whether nothing but these tensors can reach their memory, and nothing but Python and each other holds them."""
    storage, bases = tensors[0].untyped_storage(), [id(tensor._base) for tensor in tensors]
    if not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) != len(tensors) + 1:  # and `storage`
        return False
    return all(
        x._use_count() == 1 + bases.count(id(x)) and weakref.getweakrefcount(x) == 1 and not x.requires_grad
        for x in tensors
    )
