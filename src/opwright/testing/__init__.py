"""Tools for checking ops."""

from opwright.testing.accuracy import sample, ulp_error

__all__ = ["sample", "ulp_error"]
