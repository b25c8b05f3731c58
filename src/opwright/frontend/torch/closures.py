"""Tensors that an op closes over, as further arguments of it, so that its trace can be kept."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opwright.ir import trees


class StandingIn(TorchFunctionMode):  # type: ignore[misc]
    """Gives each of PyTorch's functions a traced tensor in place of a real one, which it knows by its identity."""

    def __init__(self, identities: Container[int], stand_in: Callable[[Any], Any], exempt: Any = None) -> None:
        super().__init__()
        self._identities, self._stand_in, self._exempt = identities, stand_in, exempt

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        given = args, options or {}
        if function == self._exempt or not any(id(leaf) in self._identities for leaf in trees.flatten(given)[0]):
            return function(*args, **given[1])
        if function is torch.Tensor.is_neg:
            # Generated code asks this before it reads a tensor's memory, and after an error leaves the call to Python.
            raise TypeError("a tensor that is being traced has no memory")
        args, options = trees.mapped(self._stand_in, given)
        return function(*args, **options)
