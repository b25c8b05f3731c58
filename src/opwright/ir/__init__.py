"""The array graph: nodes and their rules, tracing, differentiation, batching and simplification."""

from opwright.ir import kinds as kinds  # first, since the modules below it refer back to it
