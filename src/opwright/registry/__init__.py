"""Kernels by name, and the registration of hand-tuned ones."""
