"""Fits the coefficients in `opwright.maths.coefficients`."""
