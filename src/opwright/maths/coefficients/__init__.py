"""Fitted polynomials and tables, one module for each family. `python -m tools.fit` writes them."""
