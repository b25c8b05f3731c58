"""What the rest of the package needs from an array library. How a graph is computed is the device's business."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from opwright.backends.device import Place
from opwright.backends.steps import Plan
from opwright.ir import promotion
from opwright.ir.nest import Buffer
from opwright.runtime.exchange import Exchange
from opwright.symbolic.scope import Scope

# (which operands need a gradient, the operands, the results' cotangents or None) -> a gradient or None for each operand
Backward = Callable[[Sequence[bool], Sequence[Any], Sequence[Any]], Sequence[Any]]


class Transforms(NamedTuple):
    """An op's rules for forward mode and for `vmap`. Each takes the operands, and a second item for each of them."""

    tangents: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]  # from tangents or None, to those of the results
    batched: Callable[[Sequence[Any], Sequence[int | None]], Any]  # from mapped axes, to the results and their own


class Opening(NamedTuple):
    """How a library's compiler takes a call as a stored graph; see `dispatch/open_calls.py`."""

    scope: Any  # an `OpenScope`
    is_saved: bool  # whether the program goes into a file, and so can hold nothing else
    plan: Callable[[Any, Sequence[Any]], Any]  # from a `CompilationUnit`, and further ones with their scopes
    spelled: Callable[[Any], str]  # A unit as text, which is equal for those that compute the same
    are_equal: Callable[[Any, Any], bool]  # for two captured arrays


def _no_recorded_writes(op: str) -> Exception:
    return TypeError(f"{op}: it writes to an argument while gradients are recorded; write to a copy, and return that")


class ArrayLibrary:
    """A library's arrays in one place, such as PyTorch's on the second GPU."""

    name: str  # for messages, with the place
    place: Any = None  # the library's own name for it
    dialect = "numpy"  # whose methods the traced values imitate
    promotion = promotion.NUMPY
    has_matmul = True  # whether its arrays support `@`
    takes_numpy = False  # whether its own functions take NumPy's arrays beside its own
    has_values = True  # while PyTorch compiles, its tensors cannot be read or copied
    is_mutable = True
    has_writes = True  # whether a kernel can write to its arrays, as it cannot to lazy ones
    keeps_residuals = False  # whether its autograd can keep what is neither an operand nor a result
    exchange: Exchange | None = None  # if generated code can look at its arrays
    function_exchange: Exchange | None = None  # a second one for users' functions, which depend on more settings
    # For a library whose transforms take a whole graph: (call, graph, entry_for) -> the plan of a call that they see
    recorder: Callable[..., Plan] | None = None

    def adopt(self, op: str, thing: Any) -> Any:
        """`thing` as a plain array in this place; the very same object if it is one."""
        raise NotImplementedError

    def adopt_out(self, op: str, out: Any) -> Any:
        """As `adopt`, for an array that will be written."""
        raise NotImplementedError

    def is_writeable(self, array: Any) -> bool:
        return True

    def describe(self, op: str, array: Any) -> Buffer:
        raise NotImplementedError

    def unwrapped(self, array: Any) -> Any:
        """The array inside one that the library's own transforms have wrapped, which has no address itself."""
        return array

    def address(self, array: Any) -> Place:
        """The memory that an array is in, and where in it the first element is."""
        raise NotImplementedError

    def to_numpy(self, array: Any) -> Any:
        raise NotImplementedError

    def from_numpy(self, array: Any) -> Any:
        """A new array from one that is packed by rows."""
        raise NotImplementedError

    def copy(self, array: Any) -> Any:
        return self.from_numpy(self.to_numpy(array).copy("C"))

    def version(self, thing: Any) -> int | None:
        """How often an array has been written, if the library counts that for its autograd."""
        return None

    def wrote(self, queue: Any, *arrays: Any) -> None:
        """Tell the library that a kernel writes to these."""

    def synchronize(self) -> None:
        """Wait for the work that has been queued."""

    def opening(self, leaves: Sequence[Any], forward: Scope | None) -> Opening | None:
        """For a call without values, given all its operands and attributes, and the scope of its forward pass."""
        return None

    def settings(self) -> Hashable:
        """The library's global settings that change what a user's function does."""
        return None

    def needs_gradient(self, thing: Any) -> bool:
        """Whether the library's autograd must see a call with this operand."""
        return False

    def requires_gradient(self, thing: Any) -> bool:
        """Whether an operand is marked as wanting a gradient, whether or not gradients are on."""
        return False

    def recorded_copy(self, op: str, array: Any) -> Any:
        """A copy with the same strides, through which the library's autograd passes gradients."""
        raise _no_recorded_writes(op)

    def recorded_write(self, op: str, array: Any, values: Any, passes_gradient: bool) -> None:
        """Write as the library's own operators do, with its gradients on if the write `passes_gradient`."""
        raise _no_recorded_writes(op)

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
        """A function like `forward`, from operands to a tuple of arrays, that is one step of the library's autograd.

        It may keep the results at `spares`, to stand in for operands, until those at `until` can no longer change.
        The last `residuals` results have no gradient. `backward` gets their values, or None, in place of cotangents.
        """
        raise NotImplementedError
