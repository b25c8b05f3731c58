"""The array graph: nodes, tracing, shape and type rules, differentiation, simplification."""
