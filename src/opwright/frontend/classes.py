"""What can be told of a class from its members: whose it is, and whether its instances can be watched and copied."""

from __future__ import annotations

import abc
import functools
import gc
import typing
from types import FunctionType
from typing import Any

from opwright.frontend.purity import is_pure, package_of
from opwright.frontend.reach import HARMLESS, is_installed, slots_of
from opwright.frontend.usage import home_of

_GENERATORS = ("collections", "namedtuple_", "enum", "dataclasses", "reprlib")  # they write methods for other classes
METHODS = (FunctionType, staticmethod, classmethod, property)
FIELDS = ("member_descriptor", "getset_descriptor", "_tuplegetter")  # they only read a part of an instance


def members_of(kind: type) -> dict[str, Any]:
    """The dictionary itself, of which `vars` gives only a view."""
    members: dict[str, Any] = gc.get_referents(vars(kind))[0]
    return members


def library_bases(kind: type) -> set[type]:
    """Those that are known to be pure, and their own bases."""
    return {inherited for base in kind.__mro__ if is_pure(base) for inherited in base.__mro__}


def is_written_in_python(kind: type) -> bool:
    """A class that is written in C makes its own instances, and we cannot read what it does."""
    members = vars(kind).values()
    is_immutable_type = kind.__flags__ & 1 << 8
    return not is_immutable_type and not any(getattr(m, "__objclass__", None) is kind and callable(m) for m in members)


def is_record(kind: type) -> bool:
    """Whether it is there to hold fields, as a dataclass is, and what `argparse` returns."""
    is_namespace = kind.__module__ == "argparse" and kind.__name__ in ("Namespace", "_AttributeHolder")
    return is_namespace or "__dataclass_fields__" in vars(kind)


def _is_transparent(kind: type) -> bool:
    """A library's other classes may keep state where no search would find it."""
    package = package_of(kind)
    return (not is_installed(package) or (is_record(kind) and package not in HARMLESS)) and is_written_in_python(kind)


@functools.lru_cache(256)
def _is_users_alone(kind: Any) -> bool:
    own = [base for base in kind.__mro__ if base not in (object, abc.ABC, typing.Generic)]
    return bool(own) and all(map(_is_transparent, own))


def is_plain_class(kind: type) -> bool:
    """Whether its instances keep all that they have in their dictionaries, and it is the user's or a mere record."""
    return bool(kind.__dictoffset__) and _is_users_alone(kind) and not slots_of(kind)


def is_slotted_class(kind: type) -> bool:
    """As `is_plain_class`, for instances that have slots and no dictionary."""
    return not kind.__dictoffset__ and hasattr(kind, "__slots__") and _is_users_alone(kind)


def is_generated(member: Any) -> bool:
    """Whether it is a method that the standard library gives a named tuple, an enumeration or a dataclass."""
    function = getattr(member, "__func__", member)
    if type(function) is not FunctionType:
        return False
    is_for_dataclass = function.__name__ == "__hash__" and function.__code__.co_filename == "<string>"
    is_for_namespace = function.__qualname__.startswith(("Namespace.", "_AttributeHolder."))
    return (
        is_for_dataclass
        or (is_for_namespace and home_of(function) == "argparse")
        or home_of(function).startswith(_GENERATORS)
    )


def has_only_fields(kind: type) -> bool:
    """Whether a named tuple or an enumeration has nothing but its fields."""
    return all(
        is_generated(member)
        or (name.startswith("_") and not isinstance(member, METHODS))
        or type(member) is kind
        or type(member).__name__ in FIELDS
        or home_of(type(member)) == "enum"
        for name, member in vars(kind).items()
    )
