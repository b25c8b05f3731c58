"""Tools for checking ops and devices."""

from opwright.testing.accuracy import sample, ulp_error
from opwright.testing.backend import check_backend
from opwright.testing.operators import check_op

__all__ = ["check_backend", "check_op", "sample", "ulp_error"]
