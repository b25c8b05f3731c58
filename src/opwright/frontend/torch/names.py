"""The names that users write for PyTorch's functions, for refusals."""

from __future__ import annotations

from typing import Any

import torch

_SYNTAX = {"__getitem__": "This kind of index", "__setitem__": "Assigning to elements"}


def spelling(function: Any) -> str:
    name = getattr(function, "__name__", str(function))
    if name in ("__get__", "__set__"):
        return f".{function.__self__.__name__}"
    if name in _SYNTAX:
        return _SYNTAX[name]
    if getattr(torch.Tensor, name, None) is function:
        return f".{name}()"
    for space in (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft, torch.autograd):
        if found := [key for key, value in vars(space).items() if value is function]:
            return f"{space.__name__}.{name if name in found else found[0]}"
    return name
