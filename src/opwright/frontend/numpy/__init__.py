"""NumPy and SciPy code: traced arrays, and the functions that take them."""
