"""Elementary functions, written once in the scalar IR of `scalar.py`."""
