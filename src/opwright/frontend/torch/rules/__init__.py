"""Our own rules for ATen's operators. They keep our ops' accuracy and derivatives, and end PyTorch's decompositions."""

# Each of these enters its rules.
from opwright.frontend.torch.rules import (  # noqa: F401
    losses,
    ordering,
    pointwise,
    products,
    random,
    reductions,
    scatters,
    special,
    windows,
)
from opwright.frontend.torch.rules.creation import FACTORIES, FILLS
from opwright.frontend.torch.rules.table import CONDITIONS, REWRITES, RULES, Unsupported

__all__ = ["CONDITIONS", "FACTORIES", "FILLS", "REWRITES", "RULES", "Unsupported"]
