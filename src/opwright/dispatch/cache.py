"""The plans of one op, and the keys under which calls find them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from opwright.interop.host import Plan, directly
from opwright.runtime.native import runtime
from opwright.runtime.plan import CpuPlan
from opwright.runtime.state import MOST_PLANS, Holder

_MOST_VARIANTS = 64  # a call on new sizes tries them in turn, at a few nanoseconds each

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def remember(items: dict[_Key, _Item], key: _Key, item: _Item, most: int = MOST_PLANS) -> _Item:
    """Adds to a dictionary, and drops its oldest items once it is full."""
    items[key] = item
    for oldest in list(items)[:-most] if len(items) > most else ():
        items.pop(oldest, None)
    return item


def holder_of(plan: Plan, key: bytes, kept_alive: Any) -> tuple[Any, ...]:
    """A plan as generated code runs it; see `Holder`."""
    items: list[Any] = list(plan.holder) if isinstance(plan, CpuPlan) else [directly(plan), *[None] * (len(Holder) - 1)]
    items[Holder.KEY], items[Holder.KEPT_ALIVE] = key, (plan, kept_alive)
    return tuple(items)


def plan_in(holder: tuple[Any, ...]) -> Plan:
    plan: Plan = holder[Holder.KEPT_ALIVE][0]
    return plan


class Dependencies(Protocol):
    """What a function reads besides its arguments; see `Captures`."""

    is_fixed: bool
    tensors: list[Any]
    is_unchanged: Callable[[], bool]

    def witness(self) -> Callable[[], bool]: ...

    def noticing(self) -> AbstractContextManager[Any]: ...


class PlanCache:
    """An entry's plans, and what they depend on.

    Forgetting replaces it whole. A plan goes into the one that its call began with, so one that was being made during a
    change is dropped with the rest.

    A plan may have several keys. Generated code makes and looks up those that are bytes. Python makes the others, for
    the calls that generated code cannot describe, or cannot tell to be alike.
    """

    def __init__(self, dependencies: Dependencies | None = None) -> None:
        self.dependencies: Any = dependencies  # a user's op has `Captures` here
        self.plans: dict[Hashable, tuple[Any, ...]] = {}
        self.variants: list[tuple[Any, ...]] = []  # the plans for many sizes, latest first
        self.instances: dict[bytes, tuple[Any, ...]] = {}  # generated code fills and empties it
        self.histories: dict[Hashable, Any] = {}  # which sizes have varied, in each family of calls

    def find(self, key: Hashable) -> Plan | None:
        holder = self.plans.get(key)
        return holder and plan_in(holder)  # type: ignore[return-value]

    def add(self, key: Hashable, plan: Plan, attributes: Any = None) -> None:
        """A key may hold the addresses of the `attributes`, so they live as long as it does."""
        holder = holder_of(plan, key if type(key) is bytes else b"", attributes)
        remember(self.plans, key, holder)

    def add_variant(self, pattern: bytes, guards: bytes, plan: Plan, attributes: Any, key: bytes) -> bool:
        """False if it cannot serve even the call that it was made for, since some expression outgrows 64 bits."""
        variant = pattern, guards, holder_of(plan, b"", attributes)
        if not runtime().first_serving([variant], key):
            return False
        self.variants.insert(0, variant)
        del self.variants[_MOST_VARIANTS:]
        return True
