"""`x[mask]` for a traced mask. Its length is not known, so it stands for all of x together with the mask."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from opwright.dtypes import BOOL, DType
from opwright.frontend.numpy.arrays import TracedNdarray, boxed
from opwright.frontend.numpy.operands import concrete, our_type, read_type, strong
from opwright.ir import context, shapes, traced
from opwright.ir.elementwise import cast
from opwright.ir.node import OPS, Node
from opwright.ir.refusals import refusal, refuse
from opwright.ir.traced import Variable
from opwright.ops import masked, rearranging

_WHOLE = slice(None)
_ADVICE = "assign it back or reduce it, or use ow.where(mask, x, 0), or ow.nonzero outside"
_REDUCTIONS = {
    function: name for name in masked.REDUCTIONS for function in (getattr(np, name), getattr(np.ndarray, name))
} | {np.amax: "max", np.amin: "min"}
_ELEMENTWISE = {
    np.where, np.clip, np.round, np.around, np.nan_to_num, np.isclose, np.real, np.imag, np.angle, np.copy, np.astype,
    np.zeros_like, np.ones_like, np.full_like, np.empty_like,
    *[getattr(np.ndarray, name) for name in ("clip", "round", "real", "imag", "conj", "conjugate", "copy", "astype")],
}  # fmt: skip


class Selection(TracedNdarray):
    """In `whole`, the mask's own axes stand in place of the selected axis, which is the one at `axis`."""

    __slots__ = ("_refusal", "axis", "is_shared", "mask", "whole")
    is_selection = True

    def __init__(self, whole: Node, mask: Node, axis: int, error: Exception) -> None:
        self.whole, self.mask, self.axis, self._refusal, self._passes_for = whole, mask, axis, error, np.ndarray
        self.is_shared = False  # whether it is or has a view, which a write would have to reach too

    def refuse(self) -> NoReturn:
        """At the line that made the selection, since it may be found out only once the function has returned."""
        context.current().refusal = self._refusal
        raise self._refusal

    @property
    def variable(self) -> NoReturn:  # type: ignore[override]
        self.refuse()

    @property
    def ndim(self) -> int:
        return self.whole.ndim - self.mask.ndim + 1

    @property
    def dtype(self) -> Any:
        return self.whole.dtype.numpy

    @property
    def trailing(self) -> int:
        """How many axes follow the selected one."""
        return self.ndim - self.axis - 1

    @property
    def spread_mask(self) -> Node:
        return shapes.reshape(self.mask, (*self.mask.shape, *(1,) * self.trailing))

    def __repr__(self) -> str:
        return f"Traced(shape=unknown, dtype={self.whole.dtype})"

    def holding(self, whole: Node, axis: int | None = None) -> Selection:
        """By default with as many axes after the selected one."""
        axis = whole.ndim - self.mask.ndim - self.trailing if axis is None else axis
        return Selection(whole, self.mask, axis, self._refusal)

    def __getitem__(self, key: Any) -> Any:
        """It may pick along the other axes, and add some."""
        items = _expanded(key, self.ndim)
        places = [i for i, item in enumerate(items) if item is not None]
        if rearranging.gathers(key) or len(places) != self.ndim or not _is_whole(items[places[self.axis]]):
            self.refuse()
        before, after = items[: places[self.axis]], items[places[self.axis] + 1 :]
        whole = rearranging.subscript(self.whole, (*before, *[_WHOLE] * self.mask.ndim, *after))
        view = self.holding(whole, sum(item is None or type(item) is slice for item in before))
        self.is_shared = view.is_shared = True
        return view


def _is_whole(item: Any) -> bool:
    return type(item) is slice and item.start is None and item.stop is None and item.step is None


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray | np.bool_) and item.dtype == bool


def _expanded(key: Any, ndim: int) -> list[Any]:
    """The items of a key, with slices in place of the ellipsis that it has or implies."""
    items = list(key) if isinstance(key, tuple) else [key]
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    return [*items[:at], *[_WHOLE] * (ndim - used), *items[at + 1 :]]


def traced_mask(key: Any) -> bool:
    return any(traced.is_symbolic(item) and _is_mask(item) for item in (key if isinstance(key, tuple) else (key,)))


def _located(x: Node, key: Any) -> tuple[Node, Node, int] | None:
    """The view of x from which a key with one mask and no other array selects, with the mask and its first axis."""
    given = key if isinstance(key, tuple) else (key,)
    items = _expanded(key, x.ndim)
    masks = [i for i, item in enumerate(items) if _is_mask(item)]
    if len(masks) != 1 or rearranging.gathers((*items[: masks[0]], *items[masks[0] + 1 :])):
        return None
    mask, before, after = strong(items[masks[0]]), items[: masks[0]], items[masks[0] + 1 :]
    part = rearranging.subscript(x, (*before, *[_WHOLE] * mask.ndim, *after))
    axis = sum(item is None or type(item) is slice for item in before)
    if part.shape[axis : axis + mask.ndim] != mask.shape:
        raise IndexError(f"a mask of shape {mask.shape} does not fit the array of shape {x.shape} that it indexes")
    # As in NumPy, the selected axis comes first if an integer in the key is not beside the mask.
    advanced = [i for i, item in enumerate(given) if not (item is None or item is ... or type(item) is slice)]
    if advanced[-1] - advanced[0] >= len(advanced) and axis:
        return rearranging.moveaxis(part, range(axis, axis + mask.ndim), range(mask.ndim)), mask, 0
    return part, mask, axis


def select(x: Node, key: Any) -> Selection:
    what = "x[mask], whose shape depends on the data,"
    if not (found := _located(x, key)):
        refuse(what, "use one mask and no other index array")
    return Selection(*found, refusal(what, _ADVICE))


class Positions(Selection):
    """Where a mask holds, along one of its axes. Those of all its axes together index as the mask does."""

    __slots__ = ("along", "count")

    def __init__(self, mask: Node, along: int, error: Exception) -> None:
        self.along, self.count = along, shapes.broadcast_to(shapes.iota(mask.shape, along), mask.shape)
        super().__init__(self.count, mask, 0, error)


def nonzero(label: str, function: Any, x: Any) -> Any:
    """For `np.nonzero`, `np.flatnonzero` and `np.where` with one argument."""
    mask, what = cast(strong(x), BOOL), f"{label}, whose shape depends on the data,"
    error = refusal(what, "use it only as an index or reduce it, or use ow.where(mask, x, 0), or call it outside")
    if function is np.flatnonzero:
        return Positions(shapes.reshape(mask, (mask.size,)), 0, error)
    if not mask.ndim:
        refuse(what, "give the array an axis")
    return tuple([Positions(mask, axis, error) for axis in range(mask.ndim)])


def with_masks(x: Node, items: Sequence[Any]) -> tuple[Any, ...]:
    """A key of x with a mask in place of its positions. Any other selection in it is refused."""
    at, first = next((i, item) for i, item in enumerate(items) if isinstance(item, Selection))
    run = items[at : at + first.mask.ndim]
    unchanged = [p.along for p in run if type(p) is Positions and p.mask is first.mask and p.whole is p.count]
    if unchanged != list(range(first.mask.ndim)):
        first.refuse()
    key = (*items[:at], TracedNdarray(Variable(first.mask), np.ndarray), *items[at + len(run) :])
    try:
        _located(x, key)
    except IndexError:  # Positions would also fit a larger array.
        first.refuse()
    return key


def _aligned(model: Selection, thing: Any, node: Node) -> Node:
    """An operand's node, with axes that line up with the whole of a selection."""
    if isinstance(thing, Selection):
        if thing.trailing != model.trailing or not masked.are_same_mask(thing.mask, model.mask):
            refuse("Combining selections by different masks", "use one mask for both, or ow.where")
        return node
    at = node.ndim - model.trailing - 1
    if at < 0:
        return node
    if node.shape[at] != 1:
        refuse("Combining x[mask] with an array that has an element for each selected one", "use ow.where")
    return shapes.reshape(node, (*node.shape[:at], *(1,) * model.mask.ndim, *node.shape[at + 1 :]))


def assigned(target: TracedNdarray, key: Any, value: Any, as_elements: Callable[[Any, DType], Node]) -> bool:
    """`target[key] = value` as a choice between the old and the new elements. False if it has to be a scatter."""
    has_mask = traced_mask(key) or (_is_mask(key) and not isinstance(value, Selection) and not np.ndim(value))
    if not has_mask or not (found := _located(target.node, key)):
        return False
    place = Selection(*found, TypeError())
    old, given = (
        place.whole,
        TracedNdarray(Variable(value.whole), np.ndarray) if isinstance(value, Selection) else value,
    )
    new = _aligned(place, value, as_elements(given, old.dtype))
    if not shapes.broadcasts(new.shape, old.shape):
        raise ValueError(f"a value of shape {new.shape} does not fit the selected part of the shape {old.shape}")
    Variable(old, target.variable).assign(OPS["where"](place.spread_mask, new, old))
    return True


def elementwise(call: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    """`call` on whole arrays. What it gives for the elements that are left out is never used."""
    outs, options = options.get("out") or (), {name: value for name, value in options.items() if name != "out"}
    model = next(thing for thing in (*args, *options.values(), *outs) if isinstance(thing, Selection))

    def whole(thing: Any) -> Any:
        if not isinstance(thing, Selection) and (
            not isinstance(thing, np.ndarray | list | tuple) or not np.ndim(thing)
        ):
            return thing
        node = _aligned(model, thing, thing.whole if isinstance(thing, Selection) else strong(thing))
        return TracedNdarray(Variable(node), np.ndarray)

    named = {name: whole(value) for name, value in options.items()}
    if outs:
        if type(outs) is not tuple or len(outs) != 1 or type(outs[0]) is not Selection or outs[0].is_shared:
            model.refuse()
        named["out"] = (whole(outs[0]),)
    given = list(map(whole, args))
    with masked.checking_only(model.spread_mask):
        result = call(*given, **named)
    if outs:
        outs[0].whole = result.node
        return outs[0]
    if type(result) is tuple:
        return tuple([model.holding(each.node) for each in result])
    found = model.holding(result.node)
    if model is args[0] and result.variable.root is given[0].variable:  # as for `.real`
        model.is_shared = found.is_shared = True
    return found


def _reduced(function: Any, a: Any, axis: Any = None, **options: Any) -> Any:
    name, options = _REDUCTIONS[function], {key: concrete(value) for key, value in options.items()}
    if not isinstance(a, Selection) or not options.keys() <= {"dtype", "keepdims", "ddof"}:
        refuse(f"{name} of x[mask] with these arguments", "pass only axis, dtype, keepdims and ddof")
    axes, rank = shapes.checked_axes(name, concrete(axis), a.ndim), a.mask.ndim
    others = [i if i < a.axis else i + rank - 1 for i in axes if i != a.axis]
    keepdims = bool(options.pop("keepdims", False))
    if a.axis not in axes:
        result = getattr(np, name)(boxed(a.whole, (), False), tuple(others), keepdims=keepdims, **options)
        return a.holding(result.node, a.axis if keepdims else a.axis - sum(i < a.axis for i in axes))
    ddof = options.pop("ddof", 0) if name in ("var", "std") else 0
    dtype = our_type(getattr(np, name)(np.ones(2, a.dtype), **options).dtype)
    typed = None if options.get("dtype") is None else read_type(options["dtype"])
    along = [*others, *range(a.axis, a.axis + rank)]
    found = cast(masked.reduced(name, a.whole, a.spread_mask, along, False, typed, ddof), dtype)
    found = rearranging.expand_dims(found, axes) if keepdims else found
    return boxed(found, (), not found.shape)


def _dot(a: Any, b: Any) -> Any:
    if not all(isinstance(x, Selection) and x.ndim == 1 for x in (a, b)):
        (a if isinstance(a, Selection) else b).refuse()
    product = a * b
    return product.any() if product.whole.dtype is BOOL else product.sum(dtype=product.dtype)


def call_ufunc(ufunc: np.ufunc, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if ufunc.signature:
        return call_function(np.dot if ufunc is np.matmul and not options else ufunc, args, options)
    return elementwise(ufunc, args, options)


def call_function(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    selection = next(thing for thing in (*args, *options.values()) if isinstance(thing, Selection))
    if function in _ELEMENTWISE and "shape" not in options and (function is not np.where or len(args) == 3):
        if not hasattr(function, "__objclass__"):
            return elementwise(function, args, options)
        return elementwise(functools.partial(_member, function), args, options)
    if function in _REDUCTIONS and len(args) <= 2:
        return _reduced(function, *args, **options)
    if function in (np.dot, np.inner, np.ndarray.dot) and len(args) == 2 and not options:
        return _dot(*args)
    if len(args) == 1 and not options:
        if function is np.ndim:
            return selection.ndim
        if function is np.count_nonzero:
            return (selection != 0).sum()
        if function is np.linalg.norm:  # which the zeros do not change
            return function(boxed(OPS["where"](selection.spread_mask, selection.whole, 0), (), False))
    selection.refuse()


def _member(member: Any, x: Any, *args: Any, **options: Any) -> Any:
    found = getattr(x, member.__name__)
    return found(*args, **options) if callable(member) else found
