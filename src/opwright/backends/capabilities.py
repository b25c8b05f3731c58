"""What a device declares about itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opwright import dtypes
from opwright.dtypes import DType

# The shapes of their results depend on the data, so plug-ins and vendor libraries leave them to the CPU.
COMPACTING_OPS = ("nonzero", "argwhere")


@dataclass(frozen=True)
class Capabilities:
    """Work in any other type falls back to the CPU. `check_backend` holds the device to the rest."""

    dtypes: Sequence[DType] = dtypes.ALL
    subnormals: bool = True
    # The error of an elementwise op in ULP, by the type's name. Without one, the bits are the CPU's.
    tolerances: Mapping[str, float] = field(default_factory=dict)
