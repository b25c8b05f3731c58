"""`run_op`: Paddle's operators by their own names, slots and attributes.

`forward.py` and `backward.py` list the operators, and nothing else is accepted. A name may have several forms, such as
a gradient from X and one from Out. The first form that fits the given slots runs.
"""

from __future__ import annotations

import difflib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opwright.legacy.attributes import FIXED, HINTS
from opwright.legacy.backward import BACKWARD
from opwright.legacy.forward import FORWARD
from opwright.legacy.record import GRAD, REQUIRED, Operator
from opwright.placement import to_numpy

OPERATORS: dict[str, Sequence[Operator]] = {**FORWARD, **BACKWARD}

_NOT_ARRAYS = frozenset([list, tuple, type(None)])


def _needed(form: Operator) -> list[str]:
    return [slot for slot in form.inputs.split() if slot not in form.optional.split()]


def _taken(form: Operator) -> list[str]:
    return [*form.inputs.split(), *form.unread.split(), *form.tensors]


def _form_for(op: str, slots: Collection[str]) -> Operator:
    if op not in OPERATORS:
        close = ", ".join(difflib.get_close_matches(str(op), OPERATORS))
        raise ValueError(f"run_op: there is no op named {op!r}" + (f" (the nearest are {close})" if close else ""))
    form = min(OPERATORS[op], key=lambda form: len({*slots} - {*_taken(form)}) + len({*_needed(form)} - {*slots}))
    if unknown := [slot for slot in slots if slot not in _taken(form)]:
        raise TypeError(f"run_op: {op} has no slot {unknown[0]!r}; its slots are {', '.join(_taken(form)) or 'none'}")
    if missing := [slot for slot in _needed(form) if slot not in slots]:
        raise TypeError(f"run_op: {op} needs the slot {missing[0]}, but got {', '.join(slots) or 'none'}")
    return form


def _is_named(arrays: Any) -> bool:
    """Whether it is a list of (name, array), as Paddle's op tests have."""
    return isinstance(arrays, list | tuple) and type(arrays[0]) is tuple and isinstance(arrays[0][0], str)


def _members(given: Any) -> Sequence[Any]:
    """The arrays in a slot. A list of numbers is one array."""
    if not isinstance(given, list | tuple):
        return [given]
    if _is_named(given):
        return [array for _, array in given]
    return given if hasattr(given[0], "shape") else [np.asarray(given)]


def _numbers(given: Any) -> Any:
    """What a slot says in place of an attribute."""
    found = [(x if type(x) is np.ndarray else to_numpy(x)).reshape(-1).tolist() for x in _members(given)]
    return [number for numbers in found for number in numbers]


class _Call:
    """What follows from the names in a call, which is checked once."""

    def __init__(self, op: str, slots: Collection[str], names: Collection[str]) -> None:
        form = _form_for(op, slots)
        self.op, self.function, self.attributes = op, form.function, form.attributes
        self.inputs, self.outputs, self.lists = form.inputs.split(), form.outputs.split(), form.lists.split()
        self.tensors = [(slot, name) for slot, name in form.tensors.items() if slot in slots]
        replaced = [name for _, name in self.tensors]
        self.read = [name for name in self.attributes if name in names and name not in replaced]
        self.fixed = [name for name in names if name in FIXED]
        if unknown := [name for name in names if name not in (*self.attributes, *HINTS, *FIXED)]:
            raise TypeError(
                f"run_op: {op} got an unexpected keyword argument {unknown[0]!r} among its attributes; "
                f"it has {', '.join(self.attributes) or 'none'}"
            )
        for name, attribute in self.attributes.items():
            if attribute.default is REQUIRED and name not in (*names, *replaced):
                raise TypeError(f"run_op: {op} needs the attribute {name}, which is {attribute.expected}")

    def _value(self, name: str, given: Any) -> Any:
        attribute = self.attributes[name]
        try:
            return attribute.read(given)
        except (TypeError, ValueError, KeyError):
            raise ValueError(f"run_op: {name} of {self.op} is {given!r}; it must be {attribute.expected}") from None

    def _values(self, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
        for name in self.fixed:
            if attributes[name] != FIXED[name]:
                raise ValueError(f"run_op: {name} of {self.op} is {attributes[name]!r}; only {FIXED[name]} is handled")
        values = {name: self._value(name, attributes[name]) for name in self.read}
        for slot, name in self.tensors:
            values[name] = self._value(name, _numbers(inputs[slot]))
        return values

    def _arrays(self, inputs: Mapping[str, Any]) -> Iterator[Any]:
        for slot in self.inputs:
            members = _members(inputs.get(slot))
            if len(members) > 1 and slot not in self.lists:
                raise TypeError(f"run_op: the slot {slot} of {self.op} takes one array, but got {len(members)}")
            yield from members

    def run(self, inputs: Mapping[str, Any], attributes: Mapping[str, Any], has_lists: bool) -> dict[str, Any]:
        arrays = self._arrays(inputs) if has_lists else map(inputs.get, self.inputs)
        if attributes or self.tensors:
            result = self.function(*arrays, **self._values(inputs, attributes))
        else:
            result = self.function(*arrays)
        if self.outputs[0] in self.lists:
            return {self.outputs[0]: _gradients_like(inputs[self.inputs[-1]], result)}
        if len(self.outputs) == 1:
            return {self.outputs[0]: result}
        return {slot: array for slot, array in zip(self.outputs, result, strict=True) if array is not None}


def _gradients_like(given: Any, gradients: Sequence[Any]) -> Any:
    """The gradients of a slot of several arrays, held as the arrays were."""
    if _is_named(given):
        return [(name + GRAD, gradient) for (name, _), gradient in zip(given, gradients, strict=True)]
    return list(gradients) if isinstance(given, list | tuple) else gradients[0]


_call_for = functools.lru_cache(1024)(_Call)


def run_op(op: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run an op as Paddle names it, and give its results by slot. Gradient ops take and give slots such as X@GRAD."""
    has_lists = not _NOT_ARRAYS.isdisjoint(map(type, inputs.values()))
    if has_lists:  # Paddle's descriptions of ops leave a slot that is not used as an empty list.
        inputs = {slot: x for slot, x in inputs.items() if type(x) not in _NOT_ARRAYS or x}
    attributes = attributes or {}
    return _call_for(op, tuple(inputs), tuple(attributes)).run(inputs, attributes, has_lists)
