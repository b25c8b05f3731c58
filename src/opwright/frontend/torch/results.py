"""Asks PyTorch for the types and memory order of an operator's results, by running it on miniatures of its operands.

Its meta functions would give the shapes too, but they take a second to import and ten times as long to run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from opwright import dtypes
from opwright.dtypes import DType
from opwright.frontend.torch.dialect import order_of, packed_strides
from opwright.frontend.torch.scalars import SYMBOLIC
from opwright.frontend.torch.sizes import from_torch, is_size, shape_of, strides_of
from opwright.frontend.torch.tensor import leaves
from opwright.symbolic.size import active, by_example, example, pinned, pinning_on_error

_LONGEST = 3  # elements along an axis; a cross product needs three
_SIZES = {"size", "normalized_shape", "repeats", "pad"}  # the parameters that must shrink with the tensors
_INDICES = {"index", "indices", "target"}  # for which 0 is the one safe value; elsewhere it may be a divisor
_ANY_SHAPE = {"num_groups": 1, "num_classes": 2}  # values that suit every miniature
_PLACES = {"generator", "device", "pin_memory", "non_blocking"}
IDENTITY = -1  # as a miniature's value, it gives identity matrices, which every factorisation takes
# For operators whose arguments must shrink together, what to show PyTorch in their place
SHRINKERS: dict[Any, Callable[[Mapping[str, Any]], dict[str, Any]]] = {}


class Result(NamedTuple):
    dtype: DType
    order: tuple[int, ...] | None  # of the axes in memory, outermost first; None is by rows


class _Miniature(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    value: int


def miniature(tensor: Any, extents: Sequence[int], value: int = 1) -> _Miniature:
    """It has the tensor's type and memory order."""
    shape, strides = tuple(map(pinned, extents)), strides_of(tensor)
    packed = [step * bool(real) for step, real in zip(packed_strides(shape, order_of(strides)), strides, strict=True)]
    return _Miniature(shape, tuple(packed), tensor.dtype, value)


def _shrunk(name: str, thing: Any) -> Any:
    """Hashable, and equal only for arguments that PyTorch treats alike, which 1 and 1.0 are not."""
    if isinstance(thing, torch.Tensor):
        return miniature(thing, [min(n, _LONGEST) for n in shape_of(thing)], int(name not in _INDICES))
    if isinstance(thing, _Miniature):
        return thing
    if isinstance(thing, list | tuple):
        return list, tuple([_shrunk(name, item) for item in thing])
    thing = _ANY_SHAPE.get(name, thing)
    if is_size(thing) and name in _SIZES:
        thing = pinned(max(min(from_torch(thing), _LONGEST), 0))
    if is_size(thing):
        thing = example(from_torch(thing))
    if isinstance(thing, SYMBOLIC):
        thing = 1 if isinstance(thing, torch.SymInt) else 1.0
    return type(thing), max(min(thing, _LONGEST), 0) if name in _SIZES and type(thing) is int else thing


def _grown(shrunk: Any) -> Any:
    if isinstance(shrunk, _Miniature) and shrunk.value == IDENTITY:
        return torch.eye(*shrunk.shape[-2:], dtype=shrunk.dtype, device="cpu").expand(shrunk.shape)
    if isinstance(shrunk, _Miniature):
        memory = torch.full(
            (math.prod([n or 1 for n in shrunk.shape]),), shrunk.value, dtype=shrunk.dtype, device="cpu"
        )
        return memory.as_strided(shrunk.shape, shrunk.strides)
    kind, value = shrunk
    return list(map(_grown, value)) if kind is list else value


@functools.lru_cache(maxsize=4096)
def _asked(operator: Any, arguments: tuple[tuple[str, Any], ...], default_type: Any) -> list[Result]:
    with torch.random.fork_rng([], torch.Tag.nondeterministic_seeded in operator.tags):  # asking must draw nothing
        found = operator(**{name: _grown(shrunk) for name, shrunk in arguments})
    return [
        Result(dtypes.parse(operator.__name__, y.dtype), None if y.is_contiguous() else tuple(order_of(y.stride())))
        for y in leaves([found])
    ]


def on_meta(thing: Any) -> Any:
    """With the sizes of the present call."""
    if isinstance(thing, torch.Tensor):
        shape, strides = (tuple(map(example, sizes)) for sizes in (shape_of(thing), strides_of(thing)))
        return torch.empty_strided(shape, strides, dtype=thing.dtype, device="meta")
    return [*map(on_meta, thing)] if isinstance(thing, list | tuple) else _grown(_shrunk("", thing))


def _guard_ranges(arguments: Mapping[str, Any]) -> None:
    """PyTorch checks the sign of a number, and whether a tensor's type holds it. It is shown only a size's example."""
    given = [*leaves([value for name, value in arguments.items() if name not in _SIZES])]
    for size in map(from_torch, filter(is_size, given)):
        limits = [0]
        for kind in {
            getattr(thing, "dtype", thing) for thing in given if isinstance(thing, torch.Tensor | torch.dtype)
        }:
            if kind.itemsize <= 4 and not kind.is_complex and kind is not torch.bool:
                info = torch.finfo(kind) if kind.is_floating_point else torch.iinfo(kind)
                limits += [info.min, -info.max, info.max]
        for limit in limits:
            _ = size < limit, size > limit  # each comparison leaves a guard


def results_of(operator: Any, arguments: Mapping[str, Any]) -> list[Result]:
    given = {name: value for name, value in arguments.items() if name not in _PLACES}
    if given.get("enable_gqa"):  # A miniature's three heads would not divide into two groups, but they do into one.
        given |= {name: given[name].narrow(-3, 0, 1) for name in ("key", "value")}
    if active.get():
        _guard_ranges(given)
    with by_example():
        shown = SHRINKERS[operator](given) if operator in SHRINKERS else given
        shrunk = tuple([(name, _shrunk(name, x)) for name, x in shown.items()])
    try:
        return _asked(operator, shrunk, torch.get_default_dtype())
    except (RuntimeError, IndexError) as error:
        failure = error
    with pinning_on_error():
        operator(**{name: on_meta(value) for name, value in given.items()})  # its error has the real sizes
        raise failure
