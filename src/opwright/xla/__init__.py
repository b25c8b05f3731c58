"""Ops under JAX's transforms. A call becomes one primitive, whose plans XLA runs through its foreign interface."""
