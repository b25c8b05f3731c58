"""Measures the errors that docs/accuracy.md lists."""
