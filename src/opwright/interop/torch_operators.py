"""The operators that stand for our plans in PyTorch's compiled and exported graphs.

Such a graph outlives its process. One in Inductor's cache names each `step` by a digest of all that the step does. One
in a file holds each `graph` itself. Files name these operators, so their names and parameters can never change.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

_MOST_GRAPHS = 4096  # that keep their plans

steps: dict[str, Any] = {}  # compiled code refers to them for as long as it likes


def _found(op: str, digest: str) -> Any:
    if digest not in steps:
        raise RuntimeError(
            f"{op}: this process does not know the step {digest}, and the program holds only that digest; "
            "export it again with this release of Opwright"
        )
    return steps[digest]


@torch.library.custom_op("opwright::step", mutates_args=())  # type: ignore[untyped-decorator]
def step(tensors: Sequence[torch.Tensor], op: str, digest: str) -> list[torch.Tensor]:
    results: list[torch.Tensor] = _found(op, digest).run(tensors)
    return results


step.register_fake(lambda tensors, op, digest: _found(op, digest).empty_results(tensors))


@functools.lru_cache(_MOST_GRAPHS)
def _loaded(text: str) -> Any:
    return importlib.import_module("opwright.interop.torch_stored").StoredStep(text)


@torch.library.custom_op("opwright::graph", mutates_args=())  # type: ignore[untyped-decorator]
def graph(tensors: Sequence[torch.Tensor], text: str) -> list[torch.Tensor]:
    results: list[torch.Tensor] = _loaded(text).run(tensors)
    return results


def _refuse_gradient(*_: Any) -> NoReturn:
    raise RuntimeError(
        "an exported program holds no gradients of Opwright's ops; train the module that it came from, "
        "and compile the program under torch.no_grad()"
    )


graph.register_fake(lambda tensors, text: _loaded(text).empty_results(tensors))
graph.register_autograd(_refuse_gradient)


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "this program was exported with an earlier Opwright, which did not save which ops it calls; export it again"
    )


# Files with this operator hold a counter, which could stand for any op.
torch.library.define("opwright::run", "(Tensor[] tensors, SymInt step) -> Tensor[]")
torch.library.impl("opwright::run", "CompositeImplicitAutograd", _refuse)
