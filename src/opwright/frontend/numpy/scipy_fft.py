"""`scipy.fft`, whose own routines compute the transforms."""

from __future__ import annotations

import importlib

from opwright.frontend.numpy import dispatch, fourier
from opwright.frontend.numpy.binding import implements

for _name, _implementation in fourier.implementations("scipy"):
    _function = getattr(importlib.import_module("scipy.fft"), _name)
    implements(_function, order="?")(_implementation)
    dispatch.intercept(_function)
