"""The operators that stand for our plans in PyTorch's compiled and exported graphs.

Such a graph outlives its process, in Inductor's cache or in a file, so it names a step by a digest of all that the step
does. An operator that takes anything else, such as the step itself, must have another name: files that name this one
hold the digest alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

steps: dict[str, Any] = {}  # compiled code refers to them for as long as it likes


def _found(op: str, digest: str) -> Any:
    if digest not in steps:
        raise RuntimeError(
            f"{op}: this process does not know the step {digest}, and an exported program holds only that digest; "
            "export it again in this process, with the same ops, shapes and version of Opwright"
        )
    return steps[digest]


@torch.library.custom_op("opwright::step", mutates_args=())  # type: ignore[untyped-decorator]
def step(tensors: Sequence[torch.Tensor], op: str, digest: str) -> list[torch.Tensor]:
    results: list[torch.Tensor] = _found(op, digest).run(tensors)
    return results


step.register_fake(lambda tensors, op, digest: _found(op, digest).empty_results())


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "this program was exported with an earlier Opwright, which did not save which ops it calls; export it again"
    )


# Files with this operator hold a counter, which could stand for any op.
torch.library.define("opwright::run", "(Tensor[] tensors, SymInt step) -> Tensor[]")
torch.library.impl("opwright::run", "CompositeImplicitAutograd", _refuse)
