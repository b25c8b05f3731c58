"""The record of one operator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from opwright import dtypes
from opwright.ir.node import OPS
from opwright.legacy.attributes import Reader
from opwright.transforms.op import op

GRAD = "@GRAD"
REQUIRED = inspect.Parameter.empty

ops = SimpleNamespace(**OPS)  # Our ops by name. The views among them, such as reshape, work only inside a fused op.


class Attribute(NamedTuple):
    default: Any
    read: Reader
    expected: str  # in words, for an error


@functools.cache
def _declared(function: Callable[..., Any]) -> dict[str, Attribute]:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return {
        parameter.name: Attribute(parameter.default, *parameter.annotation.__metadata__)
        for parameter in parameters
        if hasattr(parameter.annotation, "__metadata__")
    }


@dataclass(frozen=True)
class Operator:
    """`function` takes the arrays of `inputs` by position and the attributes by name, and gives those of `outputs`.

    A string of slots has spaces between them.
    """

    function: Callable[..., Any]
    inputs: str = "X"
    outputs: str = "Out"
    optional: str = ""  # the inputs that may be left out; the function then gets None
    unread: str = ""  # further slots that may be given, such as the result in a gradient that does not need it
    lists: str = ""  # the slots that hold several arrays; such an input is the last, and is spread over the arguments
    constants: str = ""  # the inputs that get no gradient
    tensors: Mapping[str, str] = field(default_factory=dict)  # slots that replace attributes; a later one wins
    declares: Callable[..., Any] | None = None  # the function that declares the attributes, if it is another

    @property
    def attributes(self) -> dict[str, Attribute]:
        return _declared(self.declares or self.function)

    def respelled(self, spell: Callable[[str], str]) -> Operator:
        """The same operator with other names for its slots."""
        fields = ("inputs", "outputs", "optional", "unread", "lists", "constants")
        changed: dict[str, Any] = {name: " ".join(map(spell, getattr(self, name).split())) for name in fields}
        return replace(self, **changed)


def in_pir(slot: str) -> str:
    """A slot as Paddle's newer graph, PIR, spells it."""
    return slot.replace(GRAD, "_grad").lower()


def fused(name: str, function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """One op of the remaining arguments. `first` must be immutable, or the op would be traced on every call."""
    bound: Any = functools.partial(function, *first)
    bound.__name__ = name
    return op(bound)


def type_of(x: Any) -> dtypes.DType:
    return dtypes.parse("run_op", x.dtype if hasattr(x, "dtype") else type(x))
