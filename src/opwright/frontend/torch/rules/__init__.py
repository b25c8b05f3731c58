"""Our own rules for ATen's operators. They keep our ops' accuracy and derivatives, and end PyTorch's decompositions."""

from opwright.frontend.torch.rules import pointwise, reductions, scatters  # noqa: F401  # each enters its rules
from opwright.frontend.torch.rules.creation import FACTORIES, FILLS
from opwright.frontend.torch.rules.table import REWRITES, RULES, Unsupported

__all__ = ["FACTORIES", "FILLS", "REWRITES", "RULES", "Unsupported"]
