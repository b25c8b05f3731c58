"""An op as one node of PyTorch's autograd.

The node saves every operand, the residuals, and the results that can stand in for an operand. PyTorch refuses to hand
back a saved tensor that has been changed in place. The backward pass then gets None for it, and finds out whether it
can do without.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from opwright.interop.library import Backward, Transforms

_CHECKS_PER_CALL = 3  # more than one, so that the queue shrinks faster than it grows
_MOST_WAITING = 1024

_hooks = torch._C._autograd._top_saved_tensors_default_hooks
is_transformed = torch._C._are_functorch_transforms_active
# The nodes with large spare results: each weakly, with how many operands it saved and which of them they are kept for
_waiting: collections.deque[tuple[weakref.ref[Any], int, Sequence[int]]] = collections.deque(maxlen=_MOST_WAITING)
# The first and the last version at which a storage was saved while checkpointing recomputed it
_recomputed: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def _nothing(_: Any) -> Any:
    return torch.empty(0)


def _drop(context: Any, saved: Any) -> None:
    """Release a saved tensor. PyTorch no longer checks its version once it has hooks."""
    context.is_intact = False
    if saved.unpack_hook is None:
        saved.register_hooks(lambda tensor: None, _nothing)


def _holders(tensor: Any) -> tuple[int, int]:
    return sys.getrefcount(tensor), tensor._use_count()


@functools.cache
def _held_once() -> tuple[int, int]:
    """What `_holders` gives for a tensor that one C++ object holds, as a view holds its base."""
    view = torch.empty(1, device="cpu")[:]
    return _holders(view._base)


def _may_change(saved: Any) -> bool:
    """Whether anything besides the node can still reach the tensor's memory."""
    is_view = saved.data._is_view()
    if _holders(saved.data) != _held_once() or (is_view and _holders(saved.data._base) != _held_once()):
        return True
    # Its holders are the tensor, its base, and the storage's Python object.
    return bool(torch._C._storage_Use_Count(saved.data.untyped_storage()._cdata) > 2 + is_view)


def _release_spares() -> None:
    """Drop the results that were kept for operands which nobody has changed, and which nobody can change any more."""
    for _ in range(min(_CHECKS_PER_CALL, len(_waiting))):
        try:
            node, count, positions = entry = _waiting.popleft()
            saved = context._raw_saved_tensors if (context := node()) else ()
            if any(_may_change(saved[position]) for position in positions if saved):
                _waiting.append(entry)
            elif saved and all(_is_unchanged(operand) for operand in saved[:count]):
                for result in saved[count:]:
                    _drop(context, result)
        except (IndexError, RuntimeError):  # another thread took the last one, or the backward pass has freed it all
            continue


def _is_unchanged(saved: Any) -> bool:
    try:
        saved.unpack()
    except RuntimeError:
        return False
    return bool(saved.unpack_hook is None)


def _stamp(context: Any, tensors: Sequence[Any]) -> None:
    """PyTorch checks no versions under saved-tensor hooks, so a change would go unnoticed without these."""
    context.is_intact = False
    context.stamps = [(weakref.ref(tensor.untyped_storage()), tensor._version) for tensor in tensors]
    if torch._C._current_graph_task_id() >= 0:
        for tensor in tensors:
            first, _ = _recomputed.get(tensor.untyped_storage(), (tensor._version, 0))
            _recomputed[tensor.untyped_storage()] = first, tensor._version


def _has_changed(tensor: Any, saved: Any, original: weakref.ref[Any], version: int) -> bool:
    """A hook may hand back the tensor itself, a recomputed one, or a copy."""
    storage = tensor.untyped_storage()
    if storage is original():
        # Checkpointing has just saved it again, perhaps after refilling it.
        is_saved_again = getattr(saved.unpack_hook, "__module__", None) == "torch.utils.checkpoint"
        return bool(tensor._version > version) and not is_saved_again
    if storage not in _recomputed:
        return False
    # Recomputing repeats the versions, except for the inputs of the region if they were copied in between.
    first, last = _recomputed[storage]
    return bool(tensor._version > min(max(version, first), last))


def _surviving(context: Any, count: int) -> list[Any]:
    """The saved tensors, of which the first `count` are operands, with None for each that was changed or dropped."""
    saved = context._raw_saved_tensors
    if context.stamps is not None:
        triples = zip(context.saved_tensors, saved, context.stamps, strict=True)
        return [None if _has_changed(tensor, each, *stamp) else tensor for tensor, each, stamp in triples]
    for position, each in enumerate(saved):  # a result cannot be unpacked alone, but it was new when it was saved
        if each.unpack_hook is None and (not _is_unchanged(each) if position < count else each.data._version):
            _drop(context, each)
    pairs = zip(context.saved_tensors, saved, strict=True)
    return [None if each.unpack_hook is _nothing else tensor for tensor, each in pairs]


def _savable(operands: Sequence[Any], error: RuntimeError) -> list[Any]:
    """With copies of the tensors from inference mode, if the error is that those cannot be saved."""
    if is_transformed() or "Inference tensors cannot be saved" not in str(error):
        raise error
    return [x.clone() if torch.is_tensor(x) and x.is_inference() else x for x in operands]


def _picker(positions: Sequence[int]) -> Callable[[Any], Any]:
    """Gives these items of a tuple as a tuple, without running Python."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def with_autograd(
    forward: Callable[..., Any],
    backward: Backward,
    is_tensor: Sequence[bool],
    spares: Sequence[int],
    until: Sequence[int],
    residuals: int,
    transforms: Transforms,
) -> Callable[..., Any]:
    """`spares` are the positions of the results to keep. They go once the operands in `until`, if any, are safe."""
    tensors, numbers = ([i for i, flag in enumerate(is_tensor) if flag is wanted] for wanted in (True, False))
    # Residuals are saved after the operands, and count among them.
    count, watched = len(tensors) + residuals, [tensors.index(position) for position in until]
    pick_tensors, pick_numbers, pick_spares = map(_picker, (tensors, numbers, spares))
    in_order = _picker([[*tensors, *numbers].index(position) for position in range(len(is_tensor))])

    # This and `pulled_back` call as little Python as they can, since they are much of what a small call costs.
    def keeping(compute: Callable[..., Any]) -> Callable[..., Any]:
        def kept_and_run(context: Any, *operands: Any) -> Any:
            results = compute(*operands)
            if numbers:
                context.numbers, operands = pick_numbers(operands), pick_tensors(operands)
            if residuals:
                context.mark_non_differentiable(*results[-residuals:])
                operands += results[-residuals:]
            context.to_save = operands + pick_spares(results) if spares else operands  # all that its setter does
            context.materialize_grads = False
            if _hooks(False):
                _stamp(context, context.to_save)
            elif watched:
                _release_spares()
                _waiting.append((weakref.ref(context), count, watched))
            return results

        return kept_and_run

    def set_up(context: Any, operands: Sequence[Any], results: Sequence[Any]) -> None:
        context.is_intact, context.stamps = True, None  # torch.func makes a class of its own, without our defaults
        keeping(lambda *_: results)(context, *operands)
        context.save_for_forward(*pick_tensors(operands))

    def pushed_forward(context: Any, *tangents: Any) -> Any:
        operands = in_order(context.saved_tensors + context.numbers) if numbers else context.saved_tensors
        return *transforms.tangents(operands, tangents), *[None] * residuals

    def batched(_: Any, axes: Sequence[int | None], *operands: Any) -> Any:
        return transforms.batched(operands, axes)

    def pulled_back(context: Any, *cotangents: Any) -> Any:
        try:
            operands = context.saved_tensors[:count] if context.is_intact else None
        except RuntimeError:
            operands = None
        stand_ins: tuple[Any, ...] = ()
        if operands is None:
            saved = _surviving(context, count)
            operands = tuple(saved[:count])
            if any(operand is None for operand in operands):
                kept = dict(zip(spares, saved[count:], strict=True))
                stand_ins = tuple(map(kept.get, range(len(cotangents))))
        if residuals:
            operands, cotangents = operands[:-residuals], cotangents[:-residuals] + operands[-residuals:]
        if numbers:
            operands = in_order(operands + context.numbers)
        return backward(context.needs_input_grad, operands, cotangents + stand_ins)

    def function(**methods: Any) -> Any:
        static = {name: staticmethod(method) for name, method in methods.items()}
        made: Any = type("Opwright", (torch.autograd.Function,), {**static, "backward": staticmethod(pulled_back)})
        made._backward_cls.apply = pulled_back  # which would otherwise search for it on every call
        made._backward_cls.is_intact, made._backward_cls.stamps = True, None
        return made

    # Without the Python that only torch.func and forward mode need, which makes their form several times slower to call
    quickly = super(torch.autograd.Function, function(forward=keeping(forward))).apply
    transformable = functools.cache(
        lambda: function(forward=lambda *given: forward(*given), setup_context=set_up, jvp=pushed_forward, vmap=batched)
    )
    if forward_ad._current_level >= 0:  # Such a plan serves only calls in forward mode.
        quickly = transformable().apply

    def run(*operands: Any) -> Any:
        try:
            return transformable().apply(*operands) if is_transformed() else quickly(*operands)
        except RuntimeError as error:
            return quickly(*_savable(operands, error))

    def for_one_result(static: Any, out: Any, accumulate: bool, *operands: Any) -> Any:
        try:
            return (transformable().apply(*operands) if is_transformed() else quickly(*operands))[0]
        except RuntimeError as error:
            return quickly(*_savable(operands, error))[0]

    run.direct = for_one_result  # type: ignore[attr-defined]
    return run
